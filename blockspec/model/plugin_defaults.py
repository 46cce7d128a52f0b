"""The defaults of plug-ins that a spec relies on. A checkpoint records them, because a plug-in can change later."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from blockspec.errors import BlockspecError
from blockspec.fields import Section
from blockspec.layers.norm import BUILTIN_NORMS, get_norm_keys
from blockspec.layers.sublayer import BUILTIN_SUBLAYERS
from blockspec.spec import Spec

PLUGIN_DEFAULTS_KEY = "plugin_defaults"  # in a checkpoint's manifest


def _iterate_plugin_sections(spec: Spec) -> Iterator[tuple[str, Section, set[str]]]:
    """Yield (kind, section, the keys that it reads) for each use of a plug-in in `spec`."""
    expanded = spec.expand()
    for stack in filter(None, (expanded.stack, expanded.encoder)):
        steps = [step for layer in {id(layer): layer for layer in stack.layers}.values() for step in layer]
        norms = [stack.norm, *(step.norm for step in steps)]
        for branch in (branch for step in steps for branch in step.branches):
            norms.append(branch.norm)
            if branch.kind not in BUILTIN_SUBLAYERS:
                yield branch.kind, branch.sublayer, set(type(branch.sublayer).model_fields)
            elif qk_norm := getattr(branch.sublayer, "qk_norm", None):
                norms.append(qk_norm)
        for norm in norms:
            if norm.type not in BUILTIN_NORMS:
                yield norm.type, norm.resolve(), get_norm_keys(norm.type)


def collect_plugin_defaults(spec: Spec) -> dict[str, Any]:
    """Return the value of each plug-in key that `spec` leaves unset somewhere, by `kind.key`."""
    return {
        f"{kind}.{key}": to_jsonable_python(
            getattr(section, key), inf_nan_mode="strings", fallback=lambda value: type(value).__name__
        )
        for kind, section, keys in _iterate_plugin_sections(spec)
        for key in sorted(keys - section.model_fields_set)
    }


def build_manifest_details(spec: Spec) -> dict[str, Any]:
    defaults = collect_plugin_defaults(spec)
    return {PLUGIN_DEFAULTS_KEY: defaults} if defaults else {}


def require_unchanged_defaults(spec: Spec, recorded: Mapping[str, Any]) -> None:
    """Raise BlockspecError if `spec` relies on a default that differs from the one in `recorded`."""
    for key, value in collect_plugin_defaults(spec).items() if recorded else ():
        if recorded.get(key, value) != value:
            raise BlockspecError(
                f"the default of {key} was {recorded[key]!r} when this checkpoint was saved, and is now {value!r}; "
                "give the key a value, with --set or in the checkpoint's spec.yaml"
            )
