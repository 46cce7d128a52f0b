"""Quantised exports. Verification also compares each with the module on its dequantised weights, at fp32 tolerance."""

import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch

import blockspec
from blockspec.errors import BlockspecError, ParityError
from blockspec.parity import checking
from blockspec.quantize import allocation
from blockspec_onnx import quantized as emitter
from tests.quantize.support import SPECS, create_source, create_token_ids
from tests.random_specs import create_random_spec
from tests.support import compute_relative_error, create_random_source

QUANTIZATION_TYPES = ("int8", "int4")


@pytest.fixture(scope="module", params=QUANTIZATION_TYPES)
def llama_export(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("quantized") / request.param
    blockspec.export(create_source("llama"), directory, quantize=request.param)
    return directory


def load_graph(directory):
    return ir.load(directory / "model.onnx").graph


@pytest.mark.parametrize("quantization_type", QUANTIZATION_TYPES)
@pytest.mark.parametrize("target", ["cpu", "cuda", "portable"])
@pytest.mark.parametrize("name", SPECS)
def test_every_kind_of_model_exports_to_every_target(name, target, quantization_type, tmp_path):
    report = blockspec.export(create_source(name), tmp_path, target=target, quantize=quantization_type)
    assert report.passed and report.precision.split()[0] == quantization_type
    assert {"kl", "top1_agreement"} <= set(report.quality) or "cosine" in report.quality
    if target == "portable":
        assert {node.domain for node in load_graph(tmp_path)} == {""}
    else:
        assert {"MatMulNBits", "MatMulIntegerToFloat"} & {node.op_type for node in load_graph(tmp_path)}


@pytest.mark.parametrize("seed", range(24))
def test_random_specs(seed, tmp_path):
    target = ("cpu", "cuda", "portable", "cpu")[seed // 2 % 4]
    assert blockspec.export(
        create_random_source(create_random_spec(seed)), tmp_path, target=target, quantize=QUANTIZATION_TYPES[seed % 2]
    ).passed


@pytest.mark.parametrize(
    ("target", "dtype"), [("cpu", "fp16"), ("cuda", "bf16"), ("cuda", "fp32"), ("portable", "fp16")]
)
def test_other_activation_dtypes(target, dtype, tmp_path):
    assert blockspec.export(create_source("mixture"), tmp_path, target=target, dtype=dtype, quantize="int4").passed


@pytest.mark.parametrize("target", ["cpu", "cuda", "portable"])
@pytest.mark.parametrize("name", ["llama", "gpt"])
def test_large_vocabulary_is_quantised_in_two_partitions(name, target, tmp_path):
    assert blockspec.export(
        create_source(name, vocab_size=8200, n_layers=1), tmp_path, target=target, quantize="int4"
    ).passed
    partitions = {
        initializer_name.split(".")[3]
        for initializer_name in load_graph(tmp_path).initializers
        if initializer_name.startswith("embedding.tokens")
    }
    assert partitions == {"common", "rare"}


def test_activation_quantisation_error_is_small(monkeypatch, tmp_path):
    """Covers the 8-bit activations, which the check on dequantised weights disables."""
    from blockspec.quantize import quantizing

    dequantized_weights, original_quantize = {}, quantizing.quantize_model

    def quantize_and_record(*arguments):
        result = original_quantize(*arguments)
        dequantized_weights.update({name: tensor.read().copy() for name, tensor in result.weights.items()})
        return result

    monkeypatch.setattr(quantizing, "quantize_model", quantize_and_record)
    for quantization_type in QUANTIZATION_TYPES:
        blockspec.export(source := create_source("gpt"), tmp_path, quantize=quantization_type, verify=False)
        expected = blockspec.build(source, weights=dequantized_weights)(torch.tensor(create_token_ids()))
        assert compute_relative_error(blockspec.Session(tmp_path).run(create_token_ids()), expected) < 0.02


def test_error_within_the_quality_gates_fails_the_dequantised_check(monkeypatch, tmp_path):
    original_method = emitter.QuantizedMatrices.multiply

    def multiply_with_error(self, x, bias):
        return original_method(self, x, bias) * (1.01 if self.name == "layers.1.ffn.down.weight" else 1)

    monkeypatch.setattr(emitter.QuantizedMatrices, "multiply", multiply_with_error)
    with pytest.raises(ParityError, match=r"first difference: layers\.1\.ffn") as failure:
        blockspec.export(create_source("llama"), tmp_path / "out", quantize="int4")
    assert "is above" not in str(failure.value) and "on the dequantised weights" in str(failure.value)
    assert not (tmp_path / "out").exists()


def test_low_quality_export_is_rejected_and_default_bits_avoid_it(tmp_path):
    low_entropy_source = create_source("llama", head={"type": "lm", "tied": True, "logit_scale": 8})
    with pytest.raises(ParityError, match=r"KL divergence .* is above"):
        blockspec.export(low_entropy_source, tmp_path / "out", quantize="int4", bits=4)
    assert not (tmp_path / "out").exists()
    assert blockspec.export(low_entropy_source, tmp_path / "out", quantize="int4").passed


def test_row_output_is_independent_of_the_batch(llama_export):
    session, ids = blockspec.Session(llama_export), create_token_ids()
    modified_ids = np.concatenate([ids[:1], ids[1:] // 7])
    np.testing.assert_array_equal(session.run(ids)[0], session.run(modified_ids)[0])
    assert compute_relative_error(session.run(ids[:1])[0], session.run(ids)[0]) < 1e-5


def test_speculative_decoding_preserves_greedy_output(llama_export):
    session, prompt = blockspec.Session(llama_export), create_token_ids()[0, :6].tolist() * 3
    assert session.generate(prompt, 30, draft=True) == session.generate(prompt, 30, draft=False)


def test_a_tied_table_is_stored_once_and_the_file_is_small(llama_export):
    tables = [
        initializer
        for name, initializer in load_graph(llama_export).initializers.items()
        if name.startswith("embedding.tokens")
    ]
    size = create_source("llama").plan.size
    assert sum(initializer.const_value.nbytes for initializer in tables) < 1.15 * 200 * 64
    matrices = [
        initializer
        for initializer in load_graph(llama_export).initializers.values()
        if initializer.name.endswith((".codes", ".bf16"))
    ]
    assert (
        sum(initializer.const_value.nbytes for initializer in matrices)
        < size * {"int8": 1.05, "int4": 0.7}[llama_export.name]
    )
    assert (llama_export / "model.onnx.data").stat().st_size < 1.35 * size


def test_export_verifies_later_and_has_no_temporary_files(llama_export):
    assert blockspec.verify(llama_export).passed and blockspec.verify(llama_export, create_source("llama")).passed
    assert not blockspec.verify(llama_export, create_random_source(create_source("llama").spec, seed=1)).passed
    assert not [path for path in llama_export.iterdir() if path.is_dir() or path.name.endswith(".codes.npy")]


INFERENCE_SCRIPT = """
import sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1] + "/model.onnx", providers=["CPUExecutionProvider"])
ids = np.arange(48).reshape(2, 24)
feeds = {value.name: np.zeros((2, 2, 0, 16), "f") for value in session.get_inputs()}
np.save(sys.argv[2], session.run(["logits"], feeds | {"input_ids": ids, "attention_mask": ids * 0 + 1})[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user on x86")
def test_cpu_without_vnni_matches_the_native_output(llama_export, tmp_path):
    for name, emulator in {"native": [], "avx2": ["qemu-x86_64", "-cpu", "Haswell"]}.items():
        subprocess.run([*emulator, sys.executable, "-c", INFERENCE_SCRIPT, llama_export, tmp_path / name], check=True)
    native, emulated = np.load(tmp_path / "native.npy"), np.load(tmp_path / "avx2.npy")
    errors = np.linalg.norm(native - emulated, axis=-1) / np.linalg.norm(native, axis=-1)
    assert np.median(errors) < 1e-5 and errors.max() < 1e-2  # a 1-ulp difference can change an activation's code


def test_large_seeded_model_skips_calibration_only_without_verification(monkeypatch, tmp_path):
    monkeypatch.setattr("blockspec.deploy.quantizing.MAX_CALIBRATED_RANDOM_PARAMETERS", 0)
    assert "Calibrated on" in str(blockspec.export("pre-norm", tmp_path, quantize="int8"))
    assert "Calibrated on" in str(blockspec.export(create_source("gpt"), tmp_path, quantize="int8", verify=False))
    assert "without calibration" in str(blockspec.export("pre-norm", tmp_path, quantize="int8", verify=False))
    assert blockspec.verify(tmp_path).passed


def test_matrix_too_sensitive_for_int8_stays_unquantised(monkeypatch, tmp_path):
    monkeypatch.setitem(allocation.LOSS_TARGETS, "int8", (2e-5, 0))
    report = blockspec.export(create_source("gpt"), tmp_path, quantize="int8")
    assert report.quality["kl"] < 1e-4
    initializer_names = [
        name for name in load_graph(tmp_path).initializers if name.startswith("layers.") and "norm" not in name
    ]
    assert any(name.endswith(".weight") for name in initializer_names) and any(
        name.endswith(".codes") for name in initializer_names
    )


def test_export_is_deterministic_even_in_inference_mode(tmp_path):
    blockspec.export(create_source("gpt"), tmp_path / "a", quantize="int4", verify=False)
    with torch.inference_mode():
        blockspec.export(create_source("gpt"), tmp_path / "b", quantize="int4", verify=False)
    blockspec.export(
        create_source("gpt"), tmp_path / "c", quantize="int4", verify=False, calibration=create_token_ids(8, 64)
    )
    first, repeated, recalibrated = ((tmp_path / name / "model.onnx.data").read_bytes() for name in "abc")
    assert first == repeated != recalibrated


def test_non_finite_weights_are_rejected(tmp_path):
    module = blockspec.build("pre-norm", changes=["n_layers=1"])
    module.get_parameter("layers.0.ffn.up.weight").data[0, 0] = torch.nan
    with pytest.raises(BlockspecError, match="not finite"):
        blockspec.export(module, tmp_path / "out", quantize="int8", verify=False)


def test_the_command_reports_quality(cli, tmp_path):
    result = cli(
        "export", "pre-norm", "-o", tmp_path, "--set", "n_layers=1", "--quantize", "int4", "--bits", 6, "--json"
    )
    assert result.code == 0 and {"kl", "top1_agreement"} <= set(json.loads(result.out)["quality"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quantize", "int3"], "choose from int8, int4"),
        (["--calibration", "text.txt"], "no effect without --quantize"),
        (["--quantize", "int8", "--bits", "6"], "int4 alone"),
        (["--quantize", "int4", "--bits", "2"], "from 4 to 32"),
        (["--quantize", "int4", "--calibration", "missing.txt"], "cannot read"),
    ],
)
def test_invalid_options_are_rejected(options, message, cli, tmp_path):
    result = cli("export", "pre-norm", "-o", tmp_path / "out", *options)
    assert result.code == 2 and message in " ".join(result.err.split())
    assert not (tmp_path / "out").exists()


def test_error_at_long_positions_fails_a_quantized_export(tmp_path, monkeypatch):
    run_long_context = checking.run_long_context

    def run_with_error(engine, expected):
        return {name: values * 1.001 for name, values in run_long_context(engine, expected).items()}

    monkeypatch.setattr(checking, "run_long_context", run_with_error)
    with pytest.raises(blockspec.ParityError, match=r"dequantised weights, decoding after \d+ cached tokens"):
        blockspec.export("pre-norm", tmp_path, quantize="int8", changes={"n_layers": 1})
