"""Pickles plug-ins by value for a study's workers, which then need neither their files nor an installed copy."""

import pickle
import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from blockspec.layers.norm import NORM_PLUGINS
from blockspec.layers.registry import Registry
from blockspec.layers.sublayer import SUBLAYER_PLUGINS
from blockspec.spec import Spec

REGISTRIES: tuple[Registry[Any], ...] = (SUBLAYER_PLUGINS, NORM_PLUGINS)


def serialize_plugins(specs: Iterable[Spec]) -> bytes:
    """Pickle the plug-in classes whose kinds appear in `specs`."""
    import cloudpickle

    identifiers = set(re.findall(r"\w+", " ".join(spec.to_yaml() for spec in specs)))
    classes = [{kind: cls for kind, cls in registry.classes.items() if kind in identifiers} for registry in REGISTRIES]
    module_names = {cls.__module__ for by_kind in classes for cls in by_kind.values()} & sys.modules.keys()
    with ExitStack() as registrations:
        for name in module_names - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registrations.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return bytes(cloudpickle.dumps(classes))


def install_plugins(serialized: bytes) -> None:
    for registry, classes in zip(REGISTRIES, pickle.loads(serialized), strict=True):
        registry.get_classes().update(classes)
