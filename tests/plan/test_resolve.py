"""Defaults, parameter names and initialisers."""

import pytest

from blockspec.plan import make_plan
from blockspec.spec import load_spec
from tests.spec.support import build_plan

WIRINGS = (
    "post-norm",
    "sandwich-norm",
    "output-norm",
    "deepnorm",
    "parallel",
    "macaron",
    "normformer",
    "sandwich-order",
)


def test_defaults_match_the_documentation():
    explicit_plan = build_plan(
        max_positions=2048,
        causal=True,
        dropout=0,
        embedding={"scale": 1, "norm": False, "token_types": 0},
        position="learned",
        norm={"type": "layer", "eps": 1e-5, "bias": True, "gain": "plain"},
        block={"order": ["attention", "ffn"], "norm_placement": "pre", "branch_scale": 1, "skip_scale": 1},
        attention={
            "heads": 4,
            "kv_heads": 4,
            "head_dim": 8,
            "bias": True,
            "fused_qkv": True,
            "score_scale": 1 / 8**0.5,
        },
        ffn={"width": 128, "activation": "gelu", "gated": False, "bias": True},
        final_norm=True,
        head={"type": "lm", "tied": False, "bias": False, "logit_scale": 1},
        init={"type": "normal", "std": 0.02},
    )
    assert explicit_plan == build_plan() != build_plan("norm.eps=1e-6")
    assert build_plan(vocab_size=None) == build_plan(vocab_size=None, position="none", final_norm=False, head="none")
    assert build_plan(norm="rms") == build_plan(norm={"type": "rms", "bias": False})
    assert build_plan(block={"norm_placement": "post"}).stack.final_norm is None


def test_parameter_names():
    order = [
        {"parallel": ["attention", "ffn"], "input_norm": "shared"},
        {"ffn": {"gated": True}, "norm_placement": "sandwich"},
        {"parallel": ["ffn", "ffn"], "norm_placement": "post"},
    ]
    bias_free_settings = {
        "norm": "rms",
        "attention": {"heads": 4, "kv_heads": 1, "bias": False},
        "ffn": {"bias": False},
    }
    parameters = build_plan(n_layers=1, final_norm=True, block={"order": order}, **bias_free_settings).parameters
    layer_names = (
        "parallel.norm_in attention.q attention.k attention.v attention.out ffn.up ffn.down ffn_2.norm_in ffn_2.gate "
    )
    layer_names += "ffn_2.up ffn_2.down ffn_2.norm_out ffn_3.up ffn_3.down ffn_4.up ffn_4.down parallel_2.norm_after"
    names = [
        "embedding.tokens",
        "embedding.positions",
        *(f"layers.0.{suffix}" for suffix in layer_names.split()),
        "final_norm",
        "head",
    ]
    assert list(parameters) == [f"{name}.weight" for name in names]
    assert parameters["layers.0.attention.k.weight"].shape == (8, 32)


def test_tied_and_shared_weights_count_once():
    assert build_plan().size - build_plan(head={"tied": True}).size == 50 * 32
    assert build_plan(n_layers=12, shared_layers=2).size == build_plan().size
    assert "encoder.embedding.tokens.weight" not in build_plan(encoder={}).parameters
    assert "encoder.embedding.tokens.weight" in build_plan(encoder={"own_tokens": True}).parameters


@pytest.mark.parametrize("name", WIRINGS)
def test_the_small_specs_differ_in_wiring_alone(name):
    def count_matrix_values(name):
        return sum(
            parameter.size for parameter in make_plan(load_spec(name)).parameters.values() if len(parameter.shape) == 2
        )

    assert count_matrix_values(name) == count_matrix_values("pre-norm")
    assert make_plan(load_spec(name)) != make_plan(load_spec("pre-norm"))


def compute_gains(model_plan, prefix, base_std):
    """Return the standard deviation of each matrix in the first layer, divided by `base_std(outputs, inputs)`."""
    layer_prefix = f"{prefix}layers.0."
    matrices = {
        name: parameter
        for name, parameter in model_plan.parameters.items()
        if name.startswith(layer_prefix) and len(parameter.shape) == 2
    }
    return {
        name.removeprefix(layer_prefix).removesuffix(".weight"): parameter.std / base_std(*parameter.shape)
        for name, parameter in matrices.items()
    }


def compute_xavier_std(outputs, inputs):
    return (2 / (outputs + inputs)) ** 0.5


@pytest.mark.parametrize(
    ("keys", "stack_index", "alpha", "beta"),
    [
        ({"n_layers": 12}, 0, 2.2134, 0.3195),
        ({"n_layers": 6, "encoder": {}}, 0, 1.4179, 0.4970),
        ({"n_layers": 6, "encoder": {}}, 1, 2.0598, 0.3433),
        ({"n_layers": 2, "encoder": {"n_layers": 10}}, 0, 0.81 * 20000 ** (1 / 16), 0.87 / 20000 ** (1 / 16)),
    ],
)
def test_deepnorm_constants_match_the_paper(keys, stack_index, alpha, beta):
    model_plan = build_plan(block={"norm_placement": "deepnorm"}, **keys)
    stack = model_plan.stacks[stack_index]
    assert all(step.skip_scale == pytest.approx(alpha, abs=1e-4) for step in stack.layers[0].steps)
    for name, gain in compute_gains(model_plan, stack.prefix, compute_xavier_std).items():
        assert gain == pytest.approx(1 if name.endswith((".q", ".k")) else beta, abs=1e-4), name


def test_xavier_normal_and_depth_scaled_initializers():
    assert set(compute_gains(build_plan(init="xavier"), "", compute_xavier_std).values()) == {1}
    assert set(compute_gains(build_plan(init={"std": 0.1}), "", lambda *_: 0.1).values()) == {1}
    scaled = compute_gains(build_plan(n_layers=8, init="depth_scaled"), "", lambda *_: 0.02)
    assert {name: gain for name, gain in scaled.items() if gain != 1} == {"attention.out": 0.25, "ffn.down": 0.25}


def test_initial_gains_and_biases_are_the_identity():
    parameters = build_plan(
        final_norm=True, block={"order": ["attention", {"ffn": {}, "norm": {"gain": "one_plus"}}]}
    ).parameters
    vectors = {
        name: (parameter.mean, parameter.std) for name, parameter in parameters.items() if len(parameter.shape) == 1
    }
    ones = {"layers.0.attention.norm_in.weight", "layers.1.attention.norm_in.weight", "final_norm.weight"}
    assert vectors == {name: (name in ones, 0) for name in vectors}
