"""Data, training and ablations. Imports are lazy, so that an invalid study is rejected without importing torch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockspec.study.ablation import ablate as ablate
    from blockspec.study.training import train as train
else:

    def __getattr__(name):
        if (module_name := {"train": "training", "ablate": "ablation"}.get(name)) is None:
            raise AttributeError(f"module 'blockspec.study' has no attribute {name!r}")
        return getattr(import_module(f"blockspec.study.{module_name}"), name)
