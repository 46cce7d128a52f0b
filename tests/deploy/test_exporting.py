import json
import shutil
import subprocess
import sys
import time

import pytest
import torch

import blockspec
from blockspec import BlockspecError, ParityError
from blockspec.runtime.providers import get_cuda_error
from blockspec.spec.builtin import BUILTIN_SPEC_DIRECTORY
from blockspec_onnx import activations
from tests.hub.tiny import write_tiny_model
from tests.support import compute_relative_error, create_overflowing_source, create_random_source

without_gpu = pytest.mark.skipif(get_cuda_error() is None, reason="describes a machine without CUDA")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize("name", [path.stem for path in sorted(BUILTIN_SPEC_DIRECTORY.glob("*.yaml"))])
def test_builtin_spec_exports_and_verifies_after_a_move(name, tmp_path, cli):
    result = cli("export", name, "-o", tmp_path / "out")
    assert (result.code, "parity passed" in result.out, "weights are random" in result.out) == (0, True, True)
    shutil.move(tmp_path / "out", tmp_path / "mövéd here")
    assert cli("verify", tmp_path / "mövéd here").code == 0
    stored = json.loads((tmp_path / "mövéd here" / "parity.json").read_text())
    assert (stored["format"], stored["passed"], stored["precision"]) == (1, True, "fp32")
    assert stored["provider"] == "CPUExecutionProvider"
    assert {"onnxruntime", "torch", "blockspec"} <= set(stored["versions"])


def test_parity_failure_writes_nothing(tmp_path, monkeypatch, cli):
    blockspec.export("pre-norm", tmp_path / "out")
    before = read_files(tmp_path / "out")
    monkeypatch.setattr(activations, "activate", lambda scope, x, *_: x.op("Relu"))
    with pytest.raises(ParityError, match=r"first difference: layers\.0\.ffn"):
        blockspec.export("post-norm", tmp_path / "out")
    assert read_files(tmp_path / "out") == before
    assert cli("export", "post-norm", "-o", tmp_path / "new").code == 1
    assert not (tmp_path / "new").exists()


def test_killed_export_leaves_the_previous_export_intact(tmp_path):
    blockspec.export("pre-norm", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = read_files(tmp_path)
    process = subprocess.Popen([sys.executable, "-m", "blockspec", "export", "post-norm", "-o", tmp_path])
    while not list(tmp_path.glob(".*/model.onnx.data")):
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert read_files(tmp_path) == before
    blockspec.export("post-norm", tmp_path)
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(".")]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_module_exports_its_current_weights_and_keeps_training_mode(tmp_path):
    model, ids = blockspec.build("pre-norm", changes={"dropout": 0.3}).train(), torch.arange(8)[None]
    model(ids).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    blockspec.export(model, tmp_path)
    assert model.training
    assert compute_relative_error(blockspec.Session(tmp_path).run(ids), model.eval()(ids)) < 1e-5


def test_altered_module_is_refused_without_verification(tmp_path):
    model = blockspec.build("pre-norm")
    del model.layers[3]
    with pytest.raises(BlockspecError, match="altered after build"):
        blockspec.export(model, tmp_path / "out", verify=False)
    assert not (tmp_path / "out").exists()


def test_large_model_is_checked_one_layer_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("blockspec.parity.oracle.STREAMING_THRESHOLD", 0)
    changes = {
        "encoder.n_layers": 2,
        "shared_layers": 2,
        "ffn.experts": {"count": 2, "active": 1, "selection_bias": True},
    }
    assert blockspec.export(create_random_source("pre-norm", changes), tmp_path, target="cuda").passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dtype", "bf16"], "bf16"),
        (["--target", "tpu"], "portable"),
        (["--inputs", "mask"], "pair_mask"),
        (["--inputs", "position_ids", "--set", "position=alibi"], "position_ids"),
        (["--set", "d_model=200000", "--set", "n_layers=999", "--set", "attention.heads=1000"], "GB"),
    ],
)
def test_invalid_export_options_are_refused(options, message, tmp_path, cli):
    result = cli("export", "pre-norm", "-o", tmp_path / "out", *options)
    assert (result.code, message in result.err, (tmp_path / "out").exists()) == (2, True, False)


def test_residual_stream_that_overflows_fp16_stays_in_fp32(tmp_path):
    source = create_overflowing_source()
    assert max(x.abs().max() for x in blockspec.build(source).steps(torch.arange(200)[None]).values()) > 1e5
    report = blockspec.export(source, tmp_path, target="cuda")
    assert report.passed
    assert "limit" in report.kept_in_fp32["stream"]
    assert "head" not in report.kept_in_fp32


def test_head_stays_in_fp32_only_with_a_large_bias(tmp_path):
    assert blockspec.export(create_random_source("pre-norm"), tmp_path, target="cuda").kept_in_fp32 == {}
    weights = {
        name: tensor.read().copy()
        for name, tensor in create_random_source("pre-norm", ["head.bias=true"]).resolve_weights().items()
    }
    weights["head.bias"] += 1000
    model = blockspec.build("pre-norm", changes=["head.bias=true"], weights=weights)
    assert list(blockspec.export(model, tmp_path, target="cuda").kept_in_fp32) == ["head"]


def test_half_precision_parity_fails_without_fp32_modules(tmp_path, monkeypatch):
    monkeypatch.setattr("blockspec.deploy.precision.find_fp32_modules", lambda *_: {})
    with pytest.raises(ParityError, match="KL divergence"):
        blockspec.export(create_overflowing_source(), tmp_path, target="cuda")


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("model", "dtype", "module_name"),
    [
        ("google/flan-t5-small", "fp16", "encoder.stream"),
        ("EleutherAI/pythia-70m", "fp16", "head"),
        ("EleutherAI/pythia-70m", "bf16", "head"),
    ],
)
def test_published_checkpoints_keep_sensitive_modules_in_fp32(model, dtype, module_name, tmp_path):
    report = blockspec.export(model, tmp_path, target="cuda", dtype=dtype)
    assert module_name in report.kept_in_fp32
    assert report.quality["top1_agreement"] > 0.95


@without_gpu
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_cuda_export_without_a_gpu_reports_the_cpu_fallback(dtype, tmp_path, cli):
    result = cli("export", "pre-norm", "-o", tmp_path, "--target", "cuda", "--dtype", dtype)
    assert result.code == 0
    assert "CUDA itself is unverified" in result.out
    assert f"blockspec verify {tmp_path} --device cuda" in result.out
    for command in (["verify", tmp_path], ["run", tmp_path, "--ids", "1,2"]):
        refused = cli(*command, "--device", "cuda")
        assert (refused.code, "CUDA is not available" in refused.err) == (2, True)
    automatic = cli("run", tmp_path, "--ids", "1,2")
    assert (automatic.code, "made for cuda" in automatic.err) == ((0, True) if dtype == "fp16" else (2, False))


@pytest.mark.parametrize(
    ("corrupt_export", "message"),
    [
        (lambda directory: (directory / "model.onnx.data").write_bytes(b"x"), "truncated"),
        (lambda directory: (directory / "model.onnx").unlink(), "model.onnx"),
        (lambda directory: (directory / "model.onnx").write_bytes(b"x"), "cannot load"),
        (lambda directory: (directory / "reference.npz").write_bytes(b"PK"), "reference.npz"),
        (lambda directory: (directory / "blockspec.json").unlink(), "not an export"),
    ],
)
def test_verify_reports_a_corrupt_export(corrupt_export, message, tmp_path, cli):
    blockspec.export("single-block", tmp_path)
    corrupt_export(tmp_path)
    result = cli("verify", tmp_path)
    assert (result.code, message in result.err) == (2, True)


def test_external_data_outside_the_directory_is_refused(tmp_path):
    blockspec.export("single-block", tmp_path / "out")
    shutil.copy(tmp_path / "out" / "model.onnx.data", tmp_path / "outside.data")
    graph = tmp_path / "out" / "model.onnx"
    graph.write_bytes(graph.read_bytes().replace(b"model.onnx.data", b"../outside.data"))
    with pytest.raises(BlockspecError, match="cannot load"):
        blockspec.Session(tmp_path / "out")


def test_export_into_a_hugging_face_checkpoint_is_refused(tmp_path, cli):
    write_tiny_model("llama", tmp_path)
    (tmp_path / "generation_config.json").unlink(missing_ok=True)  # an export has this file, so it is refused anyway
    expected = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    for model in (tmp_path, "pre-norm"):
        result = cli("export", model, "-o", tmp_path, "--no-verify")
        assert result.code == 2 and "holds a Hugging Face checkpoint (model.safetensors)" in result.err
        assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_export_beside_a_users_config_json_can_be_replaced(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for name in ("pre-norm", "post-norm"):
        blockspec.export(name, tmp_path, verify=False)
    assert blockspec.Session(tmp_path).interface.name == "post-norm"
