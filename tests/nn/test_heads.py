"""Pooling and head transforms, as module and as graph, against float64 formulas."""

import numpy as np
import pytest
import torch

import blockspec
from tests.nn.formulas import WeightView, layer_norm, linear
from tests.support import compute_relative_error, create_random_source

SPEC = {"vocab_size": 30, "d_model": 32, "n_layers": 1, "attention": {"heads": 2}, "max_positions": 64}
INPUT_IDS = np.array([[5, 9, 5, 8, 7, 5, 5], [3, 4, 6, 7, 8, 5, 5], [5, 5, 5, 5, 5, 5, 5]])
MASK = np.array([[0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 0]])
POOLING_FORMULAS = {
    "mean": lambda states, start: states[start:].mean(0),
    "first": lambda states, start: states[start],
    "last": lambda states, start: states[-1],
    "max": lambda states, start: states[start:].max(0),
    "mean_sqrt_length": lambda states, start: states[start:].sum(0) / np.sqrt(len(states) - start),
    "weighted_mean": lambda states, start: np.average(states[start:], 0, np.arange(start, len(states)) + 1),
}
TRANSFORMS = ["normalize", {"width": 48, "activation": "tanh", "residual": True}, "layer_norm"]
TRANSFORMS += [{"bias": False, "residual": True}]


def run_module(source, **inputs):
    """Return the float64 output, and each row's non-padding hidden states."""
    module, tensors = blockspec.build(source, dtype=torch.float64), (torch.tensor(INPUT_IDS), torch.tensor(MASK))
    prompt_length = inputs.pop("prompt_length", 0)
    inputs = {name: torch.tensor(value) for name, value in inputs.items()}
    with torch.no_grad():
        hidden = module.features(*tensors, **inputs).hidden.numpy()
        output = module(*tensors, prompt_length=prompt_length, **inputs).numpy()
    masks = inputs.get("decoder_attention_mask", MASK)
    return output, [states[np.asarray(mask) == 1] for states, mask in zip(hidden, masks, strict=True)]


@pytest.mark.parametrize("target", ["cpu", "portable", "cuda"])
def test_pooling_modes_skip_the_prompt(target, tmp_path):
    source = create_random_source(
        SPEC | {"head": {"type": "pooled", "pool": list(POOLING_FORMULAS), "skip_prompt": True}}
    )
    blockspec.export(source, tmp_path, target=target, dtype="fp32", verify=False)
    engine = blockspec.Session(tmp_path, "cpu").engine
    for prompt_length in (0, 2, 7):
        output, rows = run_module(source, prompt_length=prompt_length)
        feeds = {"input_ids": INPUT_IDS, "attention_mask": MASK} | engine.build_optional_feeds(
            prompt_length=prompt_length
        )
        if prompt_length == 7:
            assert not output.any()
            assert not engine.compute_head_output(feeds).any()
            continue
        expected = [np.hstack([pool(row, prompt_length) for pool in POOLING_FORMULAS.values()]) for row in rows]
        assert compute_relative_error(output, expected) < 1e-12
        assert compute_relative_error(engine.compute_head_output(feeds), expected) < 1e-5


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("encoder", [None, {}])
@pytest.mark.parametrize(("key", "indices"), [("pool_token", [4, 4, 3]), ("pool_skip_token", [2, 4, 0])])
def test_pooling_by_token_id(key, indices, encoder, target, tmp_path):
    source = create_random_source(SPEC | {"encoder": encoder, "head": {"type": "pooled", "pool": "last", key: 5}})
    inputs = {} if encoder is None else {"decoder_input_ids": INPUT_IDS + 1, "decoder_attention_mask": 1 + 0 * MASK}
    output, rows = run_module(source, **inputs)
    expected = [row[index] for row, index in zip(rows, indices, strict=True)]
    blockspec.export(source, tmp_path, target=target, verify=False)
    assert compute_relative_error(output, expected) < 1e-12
    assert compute_relative_error(blockspec.Session(tmp_path, "cpu").run(INPUT_IDS, MASK, **inputs), expected) < 1e-5


def test_transforms():
    source = create_random_source(SPEC | {"head": {"type": "pooled", "transforms": TRANSFORMS}})
    output, rows = run_module(source)
    weights = WeightView({name: tensor.read().astype(np.float64) for name, tensor in source.resolve_weights().items()})
    weights = weights / "head.transforms"
    x = np.stack([row.mean(0) / np.linalg.norm(row.mean(0)) for row in rows])
    x = np.tanh(linear(weights / "1.dense", x)) + linear(weights / "1.residual", x, bias=False)
    x = layer_norm(weights / "2.norm", x)
    assert compute_relative_error(output, x + linear(weights / "3.dense", x, bias=False)) < 1e-12


def test_a_quantised_export_keeps_its_transforms(tmp_path):
    source = create_random_source(
        SPEC | {"head": {"type": "pooled", "pool": ["max", "mean"], "transforms": TRANSFORMS}}
    )
    assert blockspec.export(source, tmp_path, quantize="int8").passed
    assert compute_relative_error(blockspec.Session(tmp_path, "cpu").run(INPUT_IDS, MASK), run_module(source)[0]) < 0.05


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"type": "pooled", "pool_token": 2}, "without `pool: last`"),
        ({"type": "pooled", "pool": []}, "pooling modes"),
        ({"type": "pooled", "transforms": [{"type": "normalize", "width": 4}]}, "takes no width"),
        ({"type": "classifier", "labels": 2, "scores": "position_softmax"}, "token_classifier"),
        ({"type": "classifier", "labels": 2, "pool_token": 1, "pool_skip_token": 2}, "cannot be combined"),
    ],
)
def test_invalid_heads_are_rejected(head, message):
    with pytest.raises(blockspec.BlockspecError, match=message):
        blockspec.load(SPEC | {"head": head})
