"""Each setting of attention and of the FFN against its formula."""

import math

import numpy as np
import pytest
import torch

from blockspec import Cache
from tests.nn.formulas import (
    D_MODEL,
    HEAD_COUNT,
    LENGTH,
    TOLERANCE,
    X,
    apply_attention,
    apply_ffn,
    apply_rope,
    build_model,
    compute_attention,
    compute_frequencies,
    gelu,
    layer_norm,
    linear,
    normalize_rms,
    run_model,
    sigmoid,
    softmax,
    split_heads,
    standardize,
)
from tests.support import compute_relative_error

HEAD_DIM = D_MODEL // HEAD_COUNT


def build_sublayer(kind, settings, **spec_keys):
    """Build a model that computes x + f(x) for one sublayer f. Return it and the weights of f."""
    sections = (
        {"attention": {"heads": HEAD_COUNT} | settings} if kind == "attention" else {"attention": None, "ffn": settings}
    )
    model, params = build_model(block={"order": [kind], "norm_placement": "none"}, **sections, **spec_keys)
    return model, params / "layers.0" / kind


def branch_matches(model, expected, x=X, **inputs):
    return compute_relative_error(run_model(model, x, **inputs) - x, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "causal", "options"),
    [
        ({}, True, {}),
        ({"fused_qkv": False}, True, {}),
        ({}, False, {"is_visible": lambda i, j: True}),
        ({"window": 4}, True, {"is_visible": lambda i, j: j in (i, i - 1, i - 2, i - 3)}),
        ({"radius": 2}, False, {"is_visible": lambda i, j: abs(i - j) <= 2}),
        ({"chunk": 5}, True, {"is_visible": lambda i, j: i - i % 5 <= j <= i}),
        ({"chunk": 5}, False, {"is_visible": lambda i, j: i // 5 == j // 5}),
        ({"kv_heads": 1, "head_dim": 5}, True, {"kv_heads": 1}),
        ({"heads": 6, "kv_heads": 2}, True, {"heads": 6, "kv_heads": 2}),
        ({"score_scale": "inv_sqrt_d_model"}, True, {"scale": D_MODEL**-0.5}),
        (
            {"heads": 6, "kv_heads": 2, "softcap": 1.5},
            True,
            {"heads": 6, "kv_heads": 2, "adjust_score": lambda s, *_: 1.5 * math.tanh(s / 1.5)},
        ),
        ({"qkv_clip": 0.7}, True, {"prepare": lambda _, x: x.clip(-0.7, 0.7)}),
        (
            {"query_temperature": {"step": 4, "strength": 0.3}},
            True,
            {"adjust_score": lambda s, h, i, j: s * (1 + 0.3 * math.log(1 + (i + 1) // 4))},
        ),
    ],
)
def test_attention(settings, causal, options):
    model, params = build_sublayer("attention", settings, causal=causal)
    assert branch_matches(model, apply_attention(params, X, **options))


def test_sinks_and_head_gains():
    model, params = build_sublayer("attention", {"sinks": True, "head_gain": True, "bias": {"out": False}})
    y = compute_attention(*(split_heads(linear(params / name, X)) for name in "qkv"), sinks=params["sinks"])
    assert branch_matches(model, linear(params / "out", y * np.repeat(params["head_gain"], HEAD_DIM), bias=False))


@pytest.mark.parametrize("settings", [{}, {"softcap": 1e9}])
def test_pair_mask_intersects_the_pattern_and_may_mask_a_whole_query(settings):
    pair_mask = np.random.default_rng(3).random((LENGTH, LENGTH)) < 0.5
    pair_mask[4] = False
    model, params = build_sublayer("attention", {"window": 6} | settings)
    assert branch_matches(
        model,
        apply_attention(params, X, is_visible=lambda i, j: 0 <= i - j < 6 and pair_mask[i, j]),
        pair_mask=pair_mask,
    )


@pytest.mark.parametrize("after_rope", [False, True])
@pytest.mark.parametrize("scope", ["head", "each_head", "projection"])
def test_qk_norm(scope, after_rope):
    model, params = build_sublayer(
        "attention", {"qk_norm": {"type": "rms", "scope": scope, "after_rope": after_rope}}, position="rope"
    )

    def prepare(name, x):
        def apply_qk_norm(x):
            return (
                normalize_rms(x.reshape(LENGTH, -1) if scope == "projection" else x) * params[f"{name}_norm.weight"]
            ).reshape(x.shape)

        frequencies = compute_frequencies(10000, HEAD_DIM)
        return (
            x
            if name == "v"
            else apply_qk_norm(apply_rope(x, frequencies))
            if after_rope
            else apply_rope(apply_qk_norm(x), frequencies)
        )

    assert (
        params["q_norm.weight"].shape
        == {"head": (HEAD_DIM,), "each_head": (HEAD_COUNT, HEAD_DIM), "projection": (D_MODEL,)}[scope]
    )
    assert branch_matches(model, apply_attention(params, X, prepare=prepare))


def create_rope_transform(*arguments, **keywords):
    return lambda name, x: x if name == "v" else apply_rope(x, *arguments, **keywords)


@pytest.mark.parametrize("layout", ["split", "interleaved"])
@pytest.mark.parametrize("fraction", [1, 0.5])
def test_rope_with_default_and_explicit_positions(layout, fraction):
    model, params = build_sublayer(
        "attention", {}, position={"type": "rope", "theta": 50, "layout": layout, "fraction": fraction}
    )
    frequencies, position_ids = compute_frequencies(50, int(HEAD_DIM * fraction)), np.arange(LENGTH) * 5 % 11
    assert branch_matches(
        model, apply_attention(params, X, prepare=create_rope_transform(frequencies, layout == "interleaved"))
    )
    expected = apply_attention(
        params, X, prepare=create_rope_transform(frequencies, layout == "interleaved", positions=position_ids)
    )
    assert branch_matches(model, expected, position_ids=position_ids)


def scale_llama3_frequency(frequency, factor=8, low=1, high=4, original=64):
    wavelength = 2 * math.pi / frequency
    if wavelength < original / high:
        return frequency
    if wavelength > original / low:
        return frequency / factor
    smooth = (original / wavelength - low) / (high - low)
    return (1 - smooth) * frequency / factor + smooth * frequency


def compute_yarn_frequencies(low, high, factor=4):
    ramp = np.clip((np.arange(8) - low) / (high - low), 0, 1)
    return compute_frequencies(100, 16) * (1 - ramp + ramp / factor)


# With theta 100 and 8 pairs, pair p makes 64 / (2 pi 100^(p/8)) rotations in 64 positions.
YARN_LOW_INDEX, YARN_HIGH_INDEX = (8 * math.log(64 / (2 * math.pi * rotation_count), 100) for rotation_count in (4, 1))
YARN = {"type": "yarn", "factor": 4, "original_positions": 64, "beta_fast": 4}


@pytest.mark.parametrize(
    ("scaling", "frequencies", "magnitude"),
    [
        ({"type": "linear", "factor": 3}, compute_frequencies(100, 16) / 3, 1),
        (
            {"type": "llama3", "factor": 8, "original_positions": 64},
            [scale_llama3_frequency(f) for f in compute_frequencies(100, 16)],
            1,
        ),
        (YARN, compute_yarn_frequencies(1, 5), 1 + 0.1 * math.log(4)),
        (YARN | {"truncate": False, "magnitude": 1.3}, compute_yarn_frequencies(YARN_LOW_INDEX, YARN_HIGH_INDEX), 1.3),
    ],
)
def test_rope_scalings(scaling, frequencies, magnitude):
    model, params = build_sublayer(
        "attention", {"head_dim": 16}, position={"type": "rope", "theta": 100, "scaling": scaling}
    )
    assert branch_matches(
        model, apply_attention(params, X, prepare=create_rope_transform(frequencies, magnitude=magnitude))
    )


SHORT_FACTORS, LONG_FACTORS = [1, 1.1, 1.2, 1.3], [2, 3, 4, 5]
LONGROPE = {"type": "longrope", "original_positions": 8, "short_factors": SHORT_FACTORS, "long_factors": LONG_FACTORS}


def build_longrope_model():
    model, params = build_sublayer("attention", {}, max_positions=32, position={"type": "rope", "scaling": LONGROPE})
    magnitude = math.sqrt(1 + math.log(32 / 8) / math.log(8))
    apply_short_rope, apply_long_rope = (
        create_rope_transform(compute_frequencies(10000, HEAD_DIM) / factors, magnitude=magnitude)
        for factors in (SHORT_FACTORS, LONG_FACTORS)
    )
    return model, params, apply_short_rope, apply_long_rope


def test_longrope_switches_each_row_by_its_own_length():
    model, params, apply_short_rope, apply_long_rope = build_longrope_model()
    token_mask = torch.tensor([[1] * 8 + [0] * 6, [0] * 6 + [1] * 8, [0] * 5 + [1] * 9]).bool()
    x = torch.tensor(X).expand(3, -1, -1)
    for y, row_mask, rope_transform in zip(
        model(x, token_mask) - x, token_mask, (apply_short_rope, apply_short_rope, apply_long_rope), strict=True
    ):
        assert (
            compute_relative_error(y[row_mask], apply_attention(params, X[row_mask.numpy()], prepare=rope_transform))
            < TOLERANCE
        )


def test_cached_keys_are_kept_across_the_longrope_switch():
    model, params, apply_short_rope, apply_long_rope = build_longrope_model()
    x, cache = torch.tensor(X)[None], Cache()
    model(x[:, :8], cache=cache)
    actual = (model(x[:, 8:], cache=cache) - x[:, 8:])[0]
    expected = apply_attention(
        params, X, prepare=lambda name, x: np.concatenate([apply_short_rope(name, x)[:8], apply_long_rope(name, x)[8:]])
    )
    assert compute_relative_error(actual, expected[8:]) < TOLERANCE
    assert compute_relative_error(actual, apply_attention(params, X, prepare=apply_long_rope)[8:]) > 0.01


@pytest.mark.parametrize("causal", [True, False])
def test_alibi(causal):
    model, params = build_sublayer("attention", {"heads": 6}, causal=causal, position={"type": "alibi", "scale": 2})
    slopes = [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
    options = {
        "is_visible": lambda i, j: j <= i or not causal,
        "adjust_score": lambda s, h, i, j: s - 2 * slopes[h] * abs(i - j),
    }
    assert branch_matches(model, apply_attention(params, X, heads=6, kv_heads=6, **options))


@pytest.mark.parametrize("causal", [True, False])
def test_relative_buckets(causal):
    model, params = build_sublayer(
        "attention", {}, causal=causal, position={"type": "relative", "buckets": 8, "max_distance": 11}
    )
    # By distance d: exact for half of a direction's buckets, then half + floor(half * log(d / half) / log(11 / half)).
    buckets = [0, 1, 2, 3, 4, 4, 5, 6, 6, 7, 7, 7, 7, 7] if causal else [0, 1, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3]
    table = params.arrays["relative_bias.weight"]

    def adjust_score(s, h, i, j):
        return s + table[buckets[abs(i - j)] + 4 * (j > i), h]

    assert branch_matches(
        model, apply_attention(params, X, is_visible=lambda i, j: j <= i or not causal, adjust_score=adjust_score)
    )


@pytest.mark.parametrize("q_rank", [None, 7])
def test_latent_attention(q_rank):
    latent = {"q_rank": q_rank, "kv_rank": 6, "rope_dim": 4, "value_dim": 5, "eps": 0.01}
    model, params = build_sublayer("attention", {"head_dim": 10, "latent": latent}, position="rope")
    compressed = linear(params / "latent.kv", X)
    c_kv, k_rope = layer_norm(params / "latent.kv_norm", compressed[:, :6], 0.01), compressed[:, None, 6:]
    c_q = layer_norm(params / "latent.q_norm", linear(params / "latent.q", X), 0.01) if q_rank else X
    q, k, v = (
        split_heads(linear(params / name, c, bias=False)) for name, c in zip("qkv", (c_q, c_kv, c_kv), strict=True)
    )
    q = np.dstack([q[..., :6], apply_rope(q[..., 6:], compute_frequencies(10000, 4))])
    k = np.dstack([k, apply_rope(k_rope, compute_frequencies(10000, 4)).repeat(HEAD_COUNT, axis=1)])
    assert v.shape[2] == 5 and branch_matches(model, linear(params / "out", compute_attention(q, k, v)))


ACTIVATIONS = {
    "gelu": gelu,
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x * sigmoid(x),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_plain_and_gated_ffns(name):
    model, params = build_sublayer("ffn", {"activation": name})
    assert branch_matches(model, apply_ffn(params, X, ACTIVATIONS[name]))
    model, params = build_sublayer(
        "ffn", {"activation": name, "gated": True, "hidden_norm": True, "bias": False, "width": "8/3x"}
    )
    hidden = ACTIVATIONS[name](linear(params / "gate", X, False)) * linear(params / "up", X, False)
    normalized = standardize(hidden) * params["hidden_norm.weight"] + params["hidden_norm.bias"]
    assert hidden.shape[1] == 64 and branch_matches(model, linear(params / "down", normalized, False))


def test_clamped_gate():
    model, params = build_sublayer(
        "ffn", {"activation": "silu", "gated": True, "gate_limit": 1, "gate_slope": 1.7, "up_offset": 1}
    )
    gate, up = np.minimum(linear(params / "gate", X), 1), linear(params / "up", X).clip(-1, 1)
    assert branch_matches(model, linear(params / "down", gate * sigmoid(1.7 * gate) * (up + 1)))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"renormalize": False, "shared_width": 9, "shared_gate": True, "router_bias": True},
        {
            "router": "sigmoid",
            "selection_bias": True,
            "groups": 3,
            "active_groups": 1,
            "scale": 2.5,
            "shared_width": "1x",
        },
        {"router": "sigmoid", "renormalize": False, "weight_input": True, "balance_loss": 0.5},
    ],
)
def test_mixture_output_and_balance_loss(settings):
    model, params = build_sublayer("ffn", {"width": 10, "experts": {"count": 9, "active": 2} | settings})
    logits = linear(params / "router", X, settings.get("router_bias"))
    scores = sigmoid(logits) if "router" in settings else softmax(logits)
    expected, selection_counts = np.zeros_like(X), np.zeros(9)
    for token, x in enumerate(X):
        selection_scores = scores[token] + (params["selection_bias"] if "selection_bias" in settings else 0)
        groups = np.arange(9).reshape(settings.get("groups", 1), -1)
        best_group = max(
            groups, key=lambda group, selection_scores=selection_scores: sum(sorted(selection_scores[group])[-2:])
        )
        expert_indices = sorted(best_group, key=selection_scores.__getitem__)[-2:]
        selection_counts[expert_indices] += 1
        weights = scores[token, expert_indices] / (
            scores[token, expert_indices].sum() if settings.get("renormalize", True) else 1
        )
        for expert, weight in zip(expert_indices, weights * settings.get("scale", 1), strict=True):
            expert_params = params / "experts" / expert
            expected[token] += (
                apply_ffn(expert_params, weight * x)
                if "weight_input" in settings
                else weight * apply_ffn(expert_params, x)
            )
    if "shared_width" in settings:
        gate = sigmoid(linear(params / "shared_gate", X, False)) if "shared_gate" in settings else 1
        expected += gate * apply_ffn(params / "shared", X)
    assert branch_matches(model, expected)

    expected_loss = 9 * (selection_counts / selection_counts.sum()) @ (scores / scores.sum(1, keepdims=True)).mean(0)
    padded, token_mask = torch.tensor(np.vstack([X[:3], X]))[None], torch.tensor([[0] * 3 + [1] * LENGTH])
    actual_loss = model.train().features(padded, token_mask).balance_loss
    assert actual_loss.item() == pytest.approx(settings.get("balance_loss", 0.01) * expected_loss)
