"""Install third-party tools in separate virtual environments, since their onnxruntime would replace blockspec's."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

TORCH = "torch==2.16.0"
REQUIREMENTS = {
    "genai": [
        TORCH,
        "onnxruntime-genai==0.20.0",
        "mobius-onnx==0.1.0",
        "transformers==5.27.1",
        "sentence-transformers==6.4.0",
        "x-transformers==2.37.0",
    ],
    "optimum": [TORCH, "optimum-onnx[onnxruntime]==0.1.0"],  # it needs an older transformers
    "openvino": ["--no-deps", "openvino==2026.5.1", "numpy"],  # its other dependency only sends telemetry
}


def get_default_root() -> Path:
    return Path(os.environ.get("BLOCKSPEC_PEERS") or Path(__file__).parents[1] / ".venv-peers")


def prepare_interpreter(name: str, root: Path) -> Path:
    """Return the Python executable of the environment `name` under `root`, installing it on first use."""
    directory = (root / name).absolute()
    python = Path(sysconfig.get_path("scripts", "venv", {"base": str(directory)})) / Path(sys.executable).name
    incomplete_marker = directory.with_suffix(".unfinished")
    if not python.exists() or incomplete_marker.exists():
        print(f"Installing {name} in {directory}", file=sys.stderr)
        root.mkdir(parents=True, exist_ok=True)
        incomplete_marker.touch()
        venv.create(directory, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]], stdout=sys.stderr, check=True)
        incomplete_marker.unlink()
    return python
