"""Compile a YAML spec of a transformer into a PyTorch module and a verified ONNX graph.

Names are imported on first use, so that checking a spec does not load torch, nor does running an export.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from blockspec.display import HTML_RENDERERS

if TYPE_CHECKING:
    from blockspec.compare import compare_models as compare_models
    from blockspec.compare import describe as describe
    from blockspec.compare.bench import bench as bench
    from blockspec.compare.probes import probe as probe
    from blockspec.deploy.exporting import export as export
    from blockspec.deploy.verifying import verify as verify
    from blockspec.errors import BlockspecError as BlockspecError
    from blockspec.errors import ParityError as ParityError
    from blockspec.model import load as load
    from blockspec.nn import Cache as Cache
    from blockspec.nn import build as build
    from blockspec.nn.saving import save as save
    from blockspec.runtime.session import Session as Session
    from blockspec.spec import Spec as Spec
    from blockspec.spec import SpecError as SpecError
    from blockspec.spec import lint as lint
    from blockspec.study import ablate as ablate
    from blockspec.study import train as train

__version__ = "0.1.0"

_MODULE_BY_NAME = {
    "BlockspecError": "errors",
    "ParityError": "errors",
    "Spec": "spec",
    "SpecError": "spec",
    "lint": "spec",
    "load": "model",
    "Cache": "nn",
    "build": "nn",
    "save": "nn.saving",
    "Session": "runtime.session",
    "export": "deploy.exporting",
    "verify": "deploy.verifying",
    "describe": "compare",
    "compare_models": "compare",
    "probe": "compare.probes",
    "bench": "compare.bench",
    "train": "study",
    "ablate": "study",
}


def _render_spec(spec: "Spec") -> str:
    from blockspec.compare import describe

    return describe(spec)._repr_html_()


HTML_RENDERERS["Spec"] = _render_spec


def __dir__() -> list[str]:
    return [*_MODULE_BY_NAME, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'blockspec' has no attribute {name!r}")
        return getattr(import_module(f"blockspec.{_MODULE_BY_NAME[name]}"), name)
