"""Building a module, validating its inputs, and extracting its spec."""

import numpy as np
import pytest
import torch
from torch import nn

from blockspec import BlockspecError, Cache, build
from blockspec.model import open_model
from blockspec.model.checkpoint import write_checkpoint
from blockspec.nn import extract_source

INPUT_IDS = torch.arange(12).view(2, 6)


def have_same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def test_seeded_weights_are_identical_across_construction_paths(tmp_path):
    model, source = build("pre-norm", seed=3), open_model("pre-norm")
    write_checkpoint(tmp_path, source.spec, source.resolve_weights(3), {})
    arrays = {name: tensor.read() for name, tensor in source.resolve_weights(3).items()}
    unfused = build("pre-norm", seed=3, changes=["attention.fused_qkv=false"])
    for rebuilt in (build(tmp_path), build(source.spec, weights=arrays), build(extract_source(model)), unfused):
        assert have_same_weights(model, rebuilt) and torch.equal(rebuilt(INPUT_IDS), model(INPUT_IDS))
    assert not have_same_weights(model, build("pre-norm", seed=4))


def test_build_preserves_the_global_rng_state():
    before = torch.get_rng_state()
    build("pre-norm")
    assert torch.equal(before, torch.get_rng_state())


def test_explicit_weights_are_copied_and_shape_checked():
    weights = build("single-block").state_dict()
    with torch.no_grad():
        build("single-block", weights=weights).layers[0].ffn.up.weight.zero_()
    assert weights["layers.0.ffn.up.weight"].any()
    with pytest.raises(BlockspecError, match=r"up.weight \[128, 512\] -> \[512, 128\]"):
        build("single-block", weights=weights | {"layers.0.ffn.up.weight": np.zeros((128, 512))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "fp8"}, "unknown dtype"),
        ({"dtype": torch.int8}, "unknown dtype"),
        ({"device": "gpu"}, "cannot use the device"),
        ({"seed": -1}, "0 or more"),
        ({"changes": {"d_model": 1 << 16, "n_layers": 1000}}, "GB of memory"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(BlockspecError, match=message):
        build("pre-norm", **options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": INPUT_IDS + 250}, "from 0 to 255, but has 261"),
        ({"input_ids": INPUT_IDS - 1}, "but has -1"),
        ({"input_ids": INPUT_IDS.float()}, "integers"),
        ({"input_ids": INPUT_IDS[0]}, r"\[batch, length\]"),
        ({"input_ids": INPUT_IDS[:, :0]}, "empty"),
        ({"input_ids": INPUT_IDS.numpy()}, "takes tensors"),
        ({"input_ids": INPUT_IDS.repeat(1, 86)}, "516 tokens"),
        ({"attention_mask": torch.ones(2, 5)}, r"must be \[2, 6\]"),
        ({"attention_mask": torch.full((2, 6), -1e9)}, "1 for non-padding tokens"),
        ({"pair_mask": torch.zeros(2, 6, 6)}, "boolean"),
        ({"position_ids": INPUT_IDS + 510}, "from 0 to 511"),
        ({"token_type_ids": INPUT_IDS * 0}, "no token types"),
        ({"decoder_input_ids": INPUT_IDS}, "encoder-decoder"),
    ],
)
def test_invalid_inputs_are_rejected(inputs, message):
    with pytest.raises(BlockspecError, match=message):
        build("pre-norm")(**{"input_ids": INPUT_IDS} | inputs)


def test_padding_does_not_count_towards_max_positions():
    model = build("pre-norm", changes={"max_positions": 4, "position": "learned"})
    assert torch.allclose(model(INPUT_IDS[1:], INPUT_IDS[1:] > 7)[:, 2:], model(INPUT_IDS[1:, 2:]), atol=1e-5)


@pytest.mark.parametrize("changes", [{"causal": False}, {"head": "pooled"}])
def test_cache_is_rejected_for_bidirectional_and_pooled_models(changes):
    with pytest.raises(BlockspecError, match="cache"):
        build("pre-norm", changes=changes)(INPUT_IDS, cache=Cache())


def test_cache_retains_the_padding_mask_across_calls():
    model, cache, token_mask = build("pre-norm"), Cache(), INPUT_IDS > 1
    model(INPUT_IDS[:, :4], token_mask[:, :4], cache=cache)
    assert torch.allclose(model(INPUT_IDS[:, 4:], cache=cache), model(INPUT_IDS, token_mask)[:, 4:], atol=1e-5)


def test_dropout_applies_only_in_training():
    model = build("pre-norm", changes={"dropout": 0.5})
    assert torch.equal(model(INPUT_IDS), build("pre-norm")(INPUT_IDS))
    assert not torch.equal(model.train()(INPUT_IDS), model(INPUT_IDS))


def test_steps_returns_intermediate_tensors():
    steps = build("post-norm").steps(INPUT_IDS)
    assert torch.allclose(steps["layers.0.ffn.sum"], steps["layers.0.attention.stream"] + steps["layers.0.ffn.output"])


ALTERATIONS = {
    "a layer removed": lambda model: model.layers.pop(1),
    "a norm removed": lambda model: setattr(model, "final_norm", nn.Identity()),
    "a bias removed": lambda model: setattr(model.layers[0].ffn.up, "bias", None),
    "a wrapper": lambda model: setattr(model.layers[0].ffn, "up", nn.Sequential(model.layers[0].ffn.up)),
    "a module added": lambda model: model.add_module("adapter", nn.Linear(2, 2)),
    "a new shape": lambda model: setattr(model.head, "weight", nn.Parameter(torch.zeros(3, 128))),
    "a new forward": lambda model: setattr(model.layers[0].ffn, "forward", lambda x, *_: x),
    "another spec": lambda model: setattr(model, "spec", open_model("pre-norm", ["position.theta=5"]).spec),
    "a hook": lambda model: model.layers[2].ffn.register_forward_hook(lambda *call: 2 * call[2]),
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_an_altered_structure_is_detected(name):
    ALTERATIONS[name](model := build("pre-norm"))
    with pytest.raises(BlockspecError, match="the spec"):
        extract_source(model)


def test_extract_source_accepts_new_values_dtypes_and_wrappers():
    model = build("pre-norm").train().bfloat16()
    nn.init.constant_(model.head.weight, 0.25)
    head = extract_source(torch.compile(model, backend="eager")).resolve_weights()["head.weight"]
    assert head.dtype == "bf16" and (head.read() == 0.25).all()
    for module, message in ((nn.Linear(2, 2), "has no spec"), (build("pre-norm", device="meta"), "no weights")):
        with pytest.raises(BlockspecError, match=message):
            extract_source(module)
