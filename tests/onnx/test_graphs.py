"""The contents of exported files: operators, input and output names, and deduplicated weights."""

import gc
from collections import Counter

import numpy as np
import onnx
import pytest

import blockspec
from blockspec.runtime.providers import ort
from tests.support import compute_relative_error, create_random_source


def iterate_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g)


def count_operators(export_directory):
    return Counter(
        node.op_type
        for node in iterate_nodes(onnx.load(export_directory / "model.onnx", load_external_data=False).graph)
    )


def test_inputs_and_outputs_have_conventional_names(tmp_path):
    blockspec.export("pre-norm", tmp_path, changes={"n_layers": 1, "attention.kv_heads": 2})
    session = ort.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert {value.name: value.shape for value in session.get_inputs()} == {
        "input_ids": ["batch_size", "sequence_length"],
        "attention_mask": ["batch_size", "total_sequence_length"],
        "past_key_values.0.key": ["batch_size", 2, "past_sequence_length", 32],
        "past_key_values.0.value": ["batch_size", 2, "past_sequence_length", 32],
    }
    assert [value.name for value in session.get_outputs()] == [
        "logits",
        "present.0.key",
        "present.0.value",
        "last_hidden_state",
    ]
    assert [value.name for value in session.get_overridable_initializers()] == ["logits_from"]


def test_fallback_is_per_layer_and_reported(tmp_path):
    changes = {"overrides": [{"layers": [1], "attention": {"head_dim": 12}}]}
    report = blockspec.export(create_random_source("pre-norm", changes), tmp_path)
    assert report.fallbacks == {"layers.1.attention": "attention.head_dim is not a multiple of 8"}
    assert (count_operators(tmp_path)["GroupQueryAttention"], count_operators(tmp_path)["Attention"]) == (3, 1)


def test_portable_has_standard_operators_at_opset_18(tmp_path):
    blockspec.export("sandwich-norm", tmp_path, target="portable", changes=["norm=rms"])
    model = onnx.load(tmp_path / "model.onnx")
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]


def test_fused_qkv_uses_one_gemm_with_equal_outputs(tmp_path):
    ids, outputs, gemm_counts = np.arange(12).reshape(2, 6), [], []
    for fused in (True, False):
        blockspec.export("pre-norm", tmp_path, changes={"attention.fused_qkv": fused}, seed=3)
        outputs.append(blockspec.Session(tmp_path).run(ids))
        gemm_counts.append(count_operators(tmp_path)["Gemm"])
    assert gemm_counts[1] - gemm_counts[0] == 2 * 4
    assert compute_relative_error(*outputs) < 1e-6


@pytest.mark.parametrize(
    ("changes", "target"),
    [
        ({"head.tied": True}, "cpu"),
        ({"head.tied": True, "encoder.n_layers": 1}, "cpu"),
        ({"shared_layers": 1}, "portable"),
        ({"head.tied": True, "ffn.experts": {"count": 4, "active": 2}}, "cuda"),
    ],
)
def test_every_weight_is_stored_once(changes, target, tmp_path):
    changes = changes | {"vocab_size": 4000, "position": "none"}
    blockspec.export("pre-norm", tmp_path, changes=changes, target=target, dtype="fp32", verify=False)
    weight_bytes = 4 * blockspec.build("pre-norm", changes=changes, device="meta").plan.size
    assert weight_bytes <= (tmp_path / "model.onnx.data").stat().st_size < 1.01 * weight_bytes


@pytest.mark.parametrize("target", ["cpu", "portable", "cuda"])
def test_only_selected_experts_run(target, tmp_path):
    """The weights of an unselected expert are NaN, which would propagate if that expert ran."""
    changes = {"n_layers": 1, "ffn.experts": {"count": 4, "active": 2, "router_bias": True}}
    weights = {
        name: tensor.read().copy()
        for name, tensor in create_random_source("pre-norm", changes).resolve_weights().items()
    }
    weights["layers.0.ffn.router.bias"][3] = -1e4
    weights["layers.0.ffn.experts.3.down.weight"][:] = np.nan
    model = blockspec.build("pre-norm", changes=changes, weights=weights)
    assert blockspec.export(model, tmp_path, target=target, dtype="fp32").passed


@pytest.mark.parametrize("scale", [0, -0.3])
def test_non_positive_score_scale_passes_parity(scale, tmp_path):
    assert blockspec.export(create_random_source("pre-norm", {"attention.score_scale": scale}), tmp_path).passed


@pytest.mark.parametrize(
    "changes", [{"block.order": ["ffn"], "attention": None, "position": "learned"}, {"max_positions": 1}]
)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_degenerate_models_export(changes, target, tmp_path):
    assert blockspec.export(create_random_source("pre-norm", changes), tmp_path, target=target).passed


def test_gc_is_reenabled_after_interrupted_export(tmp_path, monkeypatch):
    def raise_interrupt(job):
        assert not gc.isenabled()
        raise KeyboardInterrupt

    monkeypatch.setattr("blockspec_onnx.emit_models", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        blockspec.export("pre-norm", tmp_path)
    assert gc.isenabled()
