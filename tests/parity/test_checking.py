"""Parity checks detect injected errors, and report the first sublayer that differs."""

import json

import numpy as np
import onnx
import pytest

import blockspec
from blockspec.parity.metrics import (
    TOLERANCES,
    compute_quality_metrics,
    compute_relative_error,
    find_tolerance_violations,
)
from blockspec.runtime.export_files import DIGESTS_KEY, compute_digests
from tests.support import create_random_source

WINDOWED = {"overrides": [{"layers": [2], "attention": {"window": 40}}]}
NARROW = {"d_model": 16, "attention.heads": 2, "ffn.width": 16, "vocab_size": 50}


def edit_graph(export_directory, modify_graph):
    model = onnx.load(export_directory / "model.onnx", load_external_data=False)
    modify_graph(model.graph)
    (export_directory / "model.onnx").write_bytes(model.SerializeToString())


def find_node(graph, sublayer, op_type):
    return next(node for node in graph.node if node.name.startswith(f"{sublayer}/") and node.op_type == op_type)


def set_attribute(node, name, value):
    other_attributes = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*other_attributes, onnx.helper.make_attribute(name, value)])


def read_initializers(directory):
    graphs = [onnx.load(path, load_external_data=False).graph for path in directory.glob("*.onnx")]
    return {tensor.name: tensor for graph in graphs for tensor in graph.initializer}


def corrupt_weight(export_directory, weight, value, index=5):
    """Overwrite element `index` of the tensor `weight` with `value`."""
    external_data = {entry.key: entry.value for entry in read_initializers(export_directory)[weight].external_data}
    with (export_directory / "model.onnx.data").open("r+b") as file:
        file.seek(int(external_data["offset"]) + 4 * index)
        file.write(np.float32(value).tobytes())


def drop_mask(sublayer):
    """Return an edit of a portable graph that removes the attention bias before `sublayer`'s Softmax."""

    def remove_bias(graph):
        softmax = find_node(graph, sublayer, "Softmax")
        softmax.input[0] = next(node for node in graph.node if softmax.input[0] in node.output).input[0]

    return remove_bias


def verify_numerics(directory, **options):
    """Update the digests of the edited files and verify, so that only numerical checks can fail."""
    manifest = json.loads((directory / "blockspec.json").read_text())
    manifest[DIGESTS_KEY] = compute_digests(directory, manifest["files"])
    (directory / "blockspec.json").write_text(json.dumps(manifest))
    return blockspec.verify(directory, **options)


def get_failure_location(export_directory, **options):
    report = verify_numerics(export_directory, **options)
    assert not report.passed
    return report.first_difference


@pytest.mark.parametrize(
    ("weight", "value", "location"),
    [
        ("layers.1.ffn.down.weight", 1.0, "layers.1.ffn"),
        ("layers.3.attention.out.weight", np.nan, "layers.3.attention"),
        ("head.weight", 1.0, "head"),
    ],
)
def test_corrupted_weight_is_located(weight, value, location, tmp_path, cli):
    source = create_random_source("pre-norm")
    blockspec.export(source, tmp_path)
    assert cli("verify", tmp_path).code == 0
    corrupt_weight(tmp_path, weight, value)
    assert get_failure_location(tmp_path, against=source) == location
    result = cli("verify", tmp_path, "--json")
    assert (result.code, json.loads(result.out)["first_difference"]) == (1, location)


def test_wrong_gelu_is_detected_despite_large_logit_offset(tmp_path):
    weights = {
        name: tensor.read().copy()
        for name, tensor in create_random_source("pre-norm", ["head.bias=true"]).resolve_weights().items()
    }
    weights["head.bias"] += 100
    blockspec.export(blockspec.build("pre-norm", changes=["head.bias=true"], weights=weights), tmp_path)
    edit_graph(
        tmp_path,
        lambda graph: [set_attribute(node, "approximate", "tanh") for node in graph.node if node.op_type == "Gelu"],
    )
    assert get_failure_location(tmp_path) == "layers.0.ffn"


@pytest.mark.parametrize("window", [39, 41])
def test_off_by_one_window_is_detected(window, tmp_path):
    blockspec.export(create_random_source("pre-norm", WINDOWED), tmp_path)
    edit_graph(
        tmp_path,
        lambda graph: set_attribute(
            find_node(graph, "layers.2.attention", "GroupQueryAttention"), "local_window_size", window
        ),
    )
    assert get_failure_location(tmp_path) == "layers.2.attention"


@pytest.mark.parametrize("causal", [True, False])
def test_missing_mask_is_detected(causal, tmp_path):
    blockspec.export(create_random_source("pre-norm", {"causal": causal}), tmp_path, target="portable")
    edit_graph(tmp_path, drop_mask("layers.1.attention"))
    assert get_failure_location(tmp_path) == "layers.1.attention"


@pytest.mark.parametrize("depth", [70, pytest.param(1000, marks=pytest.mark.slow)])
def test_isolated_sublayer_check_locates_errors_in_deep_stack(depth, tmp_path):
    source = create_random_source("post-norm", NARROW | {"n_layers": depth, "attention.window": 6})
    blockspec.export(source, tmp_path)
    original_bytes = (tmp_path / "model.onnx").read_bytes()

    def widen_window(graph):
        set_attribute(find_node(graph, "layers.3.attention", "GroupQueryAttention"), "local_window_size", 7)

    def locate_failure():
        report = verify_numerics(tmp_path)
        assert not report.passed
        assert depth < 1000 or len(report.failures) == 1  # only the isolated sublayer check fails
        return report.first_difference

    for modify_graph, location in [
        (widen_window, "layers.3.attention"),
        (lambda graph: set_attribute(find_node(graph, "layers.4.ffn", "Gelu"), "approximate", "tanh"), "layers.4.ffn"),
        (lambda graph: corrupt_weight(tmp_path, "layers.5.ffn.up.weight", 1.0), "layers.5.ffn"),
    ]:
        (tmp_path / "model.onnx").write_bytes(original_bytes)
        edit_graph(tmp_path, modify_graph)
        assert locate_failure() == location
    blockspec.export(source, tmp_path, target="portable")
    edit_graph(tmp_path, drop_mask("layers.6.attention"))
    assert locate_failure() == "layers.6.attention"


def test_encoder_error_is_located(tmp_path):
    source = create_random_source("pre-norm", {"encoder.n_layers": 2})
    blockspec.export(source, tmp_path)
    assert (
        get_failure_location(tmp_path, against=source, changes=["encoder.ffn.activation=relu"])
        == "encoder.layers.0.ffn"
    )


def test_nan_never_passes():
    ones = np.ones((2, 4))
    assert not compute_relative_error(ones * np.nan, ones * np.nan) <= 1
    assert not compute_relative_error(ones * np.inf, ones) <= 1


def test_verify_fails_against_different_seed_or_spec(tmp_path, cli):
    blockspec.export("pre-norm", tmp_path, seed=1, verify=False)
    assert cli("verify", tmp_path).code == 0  # seeded weights can be regenerated
    assert cli("verify", tmp_path, "--against", "pre-norm").code == 0
    assert cli("verify", tmp_path, "--against", "pre-norm", "--seed", 2).code == 1
    assert cli("verify", tmp_path, "--against", "macaron").code == 1


def test_missing_window_in_decode_graph_is_detected(tmp_path):
    blockspec.export(create_random_source("pre-norm", WINDOWED), tmp_path, target="cuda")
    model = onnx.load(tmp_path / "decode.onnx", load_external_data=False)
    set_attribute(find_node(model.graph, "layers.2.attention", "GroupQueryAttention"), "local_window_size", -1)
    (tmp_path / "decode.onnx").write_bytes(model.SerializeToString())
    assert get_failure_location(tmp_path) == "the cache, when replayed"


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_small_error_is_detected_in_half_precision(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("blockspec_onnx.activations.activate", lambda _, x, *__: x.op("Gelu", approximate="tanh"))
    with pytest.raises(blockspec.ParityError, match="without rounding") as failure:
        blockspec.export(create_random_source("pre-norm"), tmp_path, target="cuda", dtype=dtype)
    assert "first difference: layers.0.ffn" in str(failure.value)


@pytest.mark.parametrize(
    ("changes", "table"),
    [
        ({}, "embedding.positions.weight"),
        ({"causal": False}, "embedding.positions.weight"),
        ({"position": "rope"}, ".cos"),
        ({"encoder.n_layers": 1}, "encoder.embedding.positions.weight"),
    ],
)
def test_error_at_last_position_is_detected(changes, table, tmp_path):
    source = create_random_source("pre-norm", {"n_layers": 1, "max_positions": 1500, "position": "learned"} | changes)
    blockspec.export(source, tmp_path)
    (tensor,) = (tensor for name, tensor in read_initializers(tmp_path).items() if name.endswith(table))
    corrupt_weight(tmp_path, tensor.name, 3.0, index=1499 * tensor.dims[1])
    assert not verify_numerics(tmp_path).passed


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_verify_repeats_dequantized_check(quantize, tmp_path):
    blockspec.export(create_random_source("pre-norm", {"n_layers": 1}), tmp_path, quantize=quantize)
    assert "On the dequantised weights" in str(verify_numerics(tmp_path))
    edit_graph(tmp_path, lambda graph: set_attribute(find_node(graph, "layers.0.ffn", "Gelu"), "approximate", "tanh"))
    failures = verify_numerics(tmp_path).failures
    assert failures and all(failure.startswith("on the dequantised weights") for failure in failures)


def test_verify_against_model_repeats_fp32_check(tmp_path):
    source = create_random_source("pre-norm", {"n_layers": 1})
    blockspec.export(source, tmp_path, target="cuda")
    assert "was not repeated" in str(blockspec.verify(tmp_path))
    assert blockspec.verify(tmp_path, source).passed
    failures = blockspec.verify(tmp_path, source, changes=["ffn.activation=gelu_tanh"]).failures
    assert failures and all(failure.startswith("without rounding") for failure in failures)


def test_single_score_quality_depends_on_row_ranking():
    head = blockspec.build("pre-norm", changes=["head={type: classifier, labels: 1}"], device="meta").plan.head
    scores = 100 + np.linspace(-3, 3, 20, dtype=np.float32)

    def find_violations(actual):
        rows = ([{"output": score.reshape(1, 1)} for score in values] for values in (actual, scores))
        return find_tolerance_violations(compute_quality_metrics(head, *rows), TOLERANCES["int8"])

    assert find_violations(scores + 0.01 * np.cos(np.arange(20))) == []
    assert compute_relative_error(scores[::-1, None], scores[:, None]) < TOLERANCES["int8"].error
    assert len(find_violations(scores[::-1])) == 2
