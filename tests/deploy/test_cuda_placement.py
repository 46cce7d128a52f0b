"""The real CUDA provider, on stub libraries. Kernels compute nothing, so this tests node placement, not parity."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import blockspec
from blockspec.spec.builtin import BUILTIN_SPEC_DIRECTORY
from tests.hub.tiny import FAMILIES, write_tiny_model

TOOL = shutil.which(os.environ.get("CUDA_DRY_RUN", "cuda-dry-run"))
HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
pytestmark = pytest.mark.skipif(
    not (TOOL and HEADERS.is_dir()),
    reason="needs the CUDA headers, and the cuda-dry-run tool on PATH or in CUDA_DRY_RUN",
)

BUILTIN_NAMES = [path.stem for path in sorted(BUILTIN_SPEC_DIRECTORY.glob("*.yaml"))]
SHAPE_ARITHMETIC = {"Add", "Cast", "Concat", "Gather", "Max", "Min", "Mul", "Slice", "Squeeze", "Sub", "Unsqueeze"}


def check_placement(directories):
    environment = os.environ | {"ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO": "1"}
    command = [TOOL, sys.executable, Path(__file__).with_name("placement.py"), *directories]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr[-2000:]
    results = dict(json.loads(line) for line in process.stdout.splitlines() if line.startswith('["'))
    assert list(results) == [directory.name for directory in directories]
    errors = []
    for name, graphs in results.items():
        if "error" in graphs:
            errors.append((name, graphs["error"]))
            continue
        for file, placement in graphs.items():
            errors += [(name, file, "on the CPU", op) for op in set(placement["on_cpu"]) - SHAPE_ARITHMETIC]
            # The general graphs may copy a size to the device once, ahead of the layers.
            copies_in_layers = [value for value in placement["copied"] if "layers." in value or file == "decode.onnx"]
            errors += [(name, file, "copies", value) for value in copies_in_layers]
    errors += [part[:200] for part in process.stderr.split("\nmodel ") if "during capture" in part]
    assert not errors, "\n".join(map(str, errors))
    return process.stdout


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_builtin_specs_are_placed_on_cuda_and_captured(dtype, tmp_path):
    for name in BUILTIN_NAMES:
        blockspec.export(name, tmp_path / name, target="cuda", dtype=dtype, verify=False)
    stdout = check_placement([tmp_path / name for name in BUILTIN_NAMES])
    kernels = {word.partition("=")[2] for word in stdout.split() if word.startswith("SdpaKernel=")}
    if dtype != "fp32":
        assert kernels
        assert "MATH" not in kernels


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_families_are_placed_on_cuda_and_captured(dtype, tmp_path):
    for family in FAMILIES:
        write_tiny_model(family, tmp_path / "sources" / family)
        blockspec.export(tmp_path / "sources" / family, tmp_path / family, target="cuda", dtype=dtype, verify=False)
    check_placement([tmp_path / family for family in FAMILIES])
