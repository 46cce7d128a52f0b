"""The checks that need a GPU: `python -m tests.gpu`, which also works in a source tree that is not installed."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

# Emulate the installed package mapping. A worker process inherits sys.path, but not sys.modules.
if find_spec("blockspec_onnx") is None:
    sys.path.append(str(Path(__file__).parents[2] / "exporters"))
if find_spec("blockspec.specs") is None:
    sys.modules["blockspec.specs"] = import_module("specs")
