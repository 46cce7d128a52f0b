"""Exports loaded directly by onnx and onnxruntime, without blockspec's runtime."""

import sys

import onnx
import pytest

import blockspec
from tests.consumers.support import (
    BUILTIN_SPEC_NAMES,
    create_source,
    export_for_example,
    read_doc_example,
    run_json_command,
)


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_doc_example_matches_module(tmp_path, target):
    expected = export_for_example(tmp_path / "out" / "decoder", target)
    block_imports = "import sys; sys.modules.update(blockspec=None, torch=None, onnx=None)\n"
    assert (
        run_json_command([sys.executable, "-c", block_imports + read_doc_example("onnxruntime and numpy")], tmp_path)
        == expected
    )


@pytest.mark.parametrize("model", [*BUILTIN_SPEC_NAMES, *range(80)])
def test_portable_is_standard_onnx(tmp_path, model):
    source, seed = create_source(model), model if isinstance(model, int) else 0
    inputs = ["position_ids"] * (seed % 4 == 1 and source.plan.stacks[0].interface.reads_positions) + ["pair_mask"] * (
        seed % 5 == 2
    )
    dtype = "fp16" if seed % 10 == 3 else "fp32"
    blockspec.export(source, tmp_path / "out", target="portable", dtype=dtype, inputs=inputs, verify=False)
    files = list((tmp_path / "out").glob("*.onnx"))
    assert len(files) == len(source.plan.stacks)
    for file in files:
        onnx.checker.check_model(file, full_check=True)
        assert [(opset.domain, opset.version) for opset in onnx.load(file).opset_import] == [("", 18)]


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_portable_is_standard_onnx(tmp_path, quantize):
    blockspec.export(create_source("pre-norm"), tmp_path / "out", target="portable", quantize=quantize, verify=False)
    onnx.checker.check_model(tmp_path / "out" / "model.onnx", full_check=True)
    assert [opset.domain for opset in onnx.load(tmp_path / "out" / "model.onnx").opset_import] == [""]
