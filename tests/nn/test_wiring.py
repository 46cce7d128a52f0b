"""Norm placements, sublayer orders, embeddings and heads, each against its formula."""

import numpy as np
import pytest
import torch

import blockspec
from tests.nn.formulas import (
    D_MODEL,
    HEAD_COUNT,
    LENGTH,
    TOLERANCE,
    X,
    apply_attention,
    apply_ffn,
    build_model,
    compute_frequencies,
    gelu,
    layer_norm,
    linear,
    normalize_rms,
    run_model,
    softmax,
    standardize,
)
from tests.support import compute_relative_error

INPUT_IDS = np.random.default_rng(1).integers(0, 30, LENGTH)
PLACEMENTS = {
    "pre": lambda sublayer, norm, x: x + sublayer(norm("norm_in", x)),
    "post": lambda sublayer, norm, x: norm("norm_after", x + sublayer(x)),
    "sandwich": lambda sublayer, norm, x: x + norm("norm_out", sublayer(norm("norm_in", x))),
    "output": lambda sublayer, norm, x: x + norm("norm_out", sublayer(x)),
    "deepnorm": lambda sublayer, norm, x: norm("norm_after", (2 * 2) ** 0.25 * x + sublayer(x)),  # two layers
    "none": lambda sublayer, norm, x: x + sublayer(x),
}


def apply_step(params, name, x, formula=PLACEMENTS["pre"]):
    sublayer = apply_ffn if name.startswith("ffn") else apply_attention
    return formula(lambda x: sublayer(params / name, x), lambda role, x: layer_norm(params / name / role, x), x)


def output_matches(model, expected, row=X, **inputs):
    return compute_relative_error(run_model(model, row, **inputs), expected) < TOLERANCE


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("names", ["attention ffn", "ffn attention", "ffn ffn_2", "attention attention_2"])
def test_placements_and_orders(placement, names):
    order = [name.removesuffix("_2") for name in names.split()]
    model, params = build_model(
        n_layers=2,
        block={"norm_placement": placement, "order": order},
        **({} if "attention" in order else {"attention": None}),
    )
    x = X
    for layer in ("layers.0", "layers.1"):
        for name in names.split():
            x = apply_step(params / layer, name, x, PLACEMENTS[placement])
    assert output_matches(model, x)


@pytest.mark.parametrize(
    ("placement", "input_norm"),
    [
        ("pre", "shared"),
        ("pre", "separate"),
        ("sandwich", "shared"),
        ("sandwich", "separate"),
        ("post", None),
        ("output", None),
    ],
)
def test_parallel_groups(placement, input_norm):
    group = {"parallel": ["attention", "ffn"], "input_norm": input_norm}
    model, params = build_model(block={"norm_placement": placement, "order": [group]})
    params, total = params / "layers.0", X
    for name, sublayer in (("attention", apply_attention), ("ffn", apply_ffn)):
        y = sublayer(
            params / name,
            layer_norm(params / ("parallel" if input_norm == "shared" else name) / "norm_in", X) if input_norm else X,
        )
        total = total + (layer_norm(params / name / "norm_out", y) if placement in ("sandwich", "output") else y)
    assert output_matches(model, layer_norm(params / "parallel.norm_after", total) if placement == "post" else total)


def test_residual_scales_and_normalised_skip():
    order = [
        {"ffn": {}, "branch_scale": 0.5, "skip_scale": "sqrt_d_model"},
        {"attention": {}, "branch_scale": {"learned": True, "per_channel": True}, "skip_normed": True},
        {"ffn": {}, "branch_scale": {"learned": True}, "norm_placement": "output"},
    ]
    model, params = build_model(block={"order": order})
    params = params / "layers.0"
    x = apply_step(params, "ffn", X, lambda sublayer, norm, x: D_MODEL**0.5 * x + 0.5 * sublayer(norm("norm_in", x)))
    x = apply_step(
        params,
        "attention",
        x,
        lambda sublayer, norm, x: norm("norm_in", x) + params["attention.branch_scale"] * sublayer(norm("norm_in", x)),
    )
    assert output_matches(
        model,
        apply_step(
            params,
            "ffn_2",
            x,
            lambda sublayer, norm, x: x + params["ffn_2.branch_scale"] * norm("norm_out", sublayer(x)),
        ),
    )
    assert (params["attention.branch_scale"].shape, params["ffn_2.branch_scale"].shape) == ((D_MODEL,), (1,))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("gain", ["plain", "one_plus", "none"])
@pytest.mark.parametrize("bias", [True, False])
def test_norms(kind, gain, bias, training):
    model, params = build_model(
        norm={"type": kind, "gain": gain, "bias": bias, "eps": 0.1}, block={"order": ["ffn"]}, attention=None
    )
    norm_params = params / "layers.0.ffn.norm_in"
    x = (normalize_rms if kind == "rms" else standardize)(X, 0.1)
    x = x * (1 if gain == "none" else norm_params["weight"] + (gain == "one_plus")) + (
        norm_params["bias"] if bias else 0
    )
    assert output_matches(model.train(training), X + apply_ffn(params / "layers.0.ffn", x))


@pytest.mark.parametrize(("pattern", "sets"), [("consecutive", "0011"), ("cycle", "0101")])
def test_shared_layers(pattern, sets):
    model, params = build_model(n_layers=4, shared_layers={"sets": 2, "pattern": pattern}, final_norm=True)
    x = X
    for owner in sets:
        x = apply_step(params / "layers" / owner, "ffn", apply_step(params / "layers" / owner, "attention", x))
    assert output_matches(model, layer_norm(params / "final_norm", x))


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_layer_matches_torch_transformer_encoder_layer(placement):
    model, params = build_model(causal=False, block={"norm_placement": placement})
    params, norm_name = params / "layers.0", "norm_in" if placement == "pre" else "norm_after"
    layer = torch.nn.TransformerEncoderLayer(
        D_MODEL, HEAD_COUNT, 4 * D_MODEL, 0, "gelu", batch_first=True, norm_first=placement == "pre"
    )
    names = {"self_attn.out_proj": "attention.out", "linear1": "ffn.up", "linear2": "ffn.down"}
    names |= {"norm1": f"attention.{norm_name}", "norm2": f"ffn.{norm_name}"}
    state = {}
    for part in ("weight", "bias"):
        state |= {
            f"{torch_name}.{part}": params[f"{blockspec_name}.{part}"] for torch_name, blockspec_name in names.items()
        }
        state[f"self_attn.in_proj_{part}"] = np.concatenate([params[f"attention.{name}.{part}"] for name in "qkv"])
    layer.double().load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    x, token_mask = torch.tensor(X).view(2, 7, D_MODEL), torch.tensor([[1] * 7, [0, 0, 1, 1, 1, 1, 0]]).bool()
    assert (
        compute_relative_error(model(x, token_mask)[token_mask], layer(x, src_key_padding_mask=~token_mask)[token_mask])
        < 1e-12
    )


@pytest.mark.parametrize("projected", [True, False])
def test_single_block_matches_the_reference_formula(projected):
    rng, changes = np.random.default_rng(2), {"attention.qkv_projection": projected}
    shapes = {
        name: value.shape for name, value in blockspec.build("single-block", changes=changes).state_dict().items()
    }
    params = {name: rng.normal(size=shape) / shape[-1] ** (0.5 * (len(shape) - 1)) for name, shape in shapes.items()}
    x, mask = rng.normal(size=(2, 9, 128)), (rng.random((2, 9, 9)) < 0.6) | np.eye(9, dtype=bool)
    model = blockspec.build("single-block", changes=changes, weights=params)
    actual = model(torch.tensor(x).float(), pair_mask=torch.tensor(mask))

    def apply_dense(name, x):
        return x @ params[f"layers.0.{name}.weight"].T + params[f"layers.0.{name}.bias"]

    def apply_norm(name, x):
        return standardize(x) * params[f"layers.0.{name}.norm_in.weight"] + params[f"layers.0.{name}.norm_in.bias"]

    hidden = apply_norm("attention", x)
    q, k, v = (
        (apply_dense(f"attention.{name}", hidden) if projected else hidden).reshape(2, 9, 4, 32).swapaxes(1, 2)
        for name in "qkv"
    )
    scores = np.where(mask[:, None], q @ k.swapaxes(2, 3) / np.sqrt(32), -np.inf)
    x = x + apply_dense("attention.out", (softmax(scores) @ v).swapaxes(1, 2).reshape(2, 9, 128))
    x = x + apply_dense("ffn.down", gelu(apply_dense("ffn.up", apply_norm("ffn", x))))
    assert compute_relative_error(actual, x) < 1e-5


def run_embedding(model, **inputs):
    steps = model.steps(
        torch.tensor(INPUT_IDS)[None], **{name: torch.tensor(value)[None] for name, value in inputs.items()}
    )
    return steps["embedding.stream"][0]


@pytest.mark.parametrize("project", ["first", "last"])
def test_factorised_embeddings_with_token_types_and_position_offset(project):
    embedding = {"scale": "sqrt_d_model", "norm": True, "token_types": 2, "width": 10, "project": project}
    model, params = build_model(vocab_size=30, embedding=embedding, position={"offset": 2})
    params, types = params / "embedding", INPUT_IDS % 2
    x = D_MODEL**0.5 * params["tokens.weight"][INPUT_IDS]
    x = linear(params / "projection", x) if project == "first" else x
    x = layer_norm(
        params / "norm", x + params["token_types.weight"][types] + params["positions.weight"][2 : 2 + LENGTH]
    )
    expected = x if project == "first" else linear(params / "projection", x)
    assert compute_relative_error(run_embedding(model, token_type_ids=types), expected) < TOLERANCE


def test_skip_token_does_not_advance_positions():
    model, params = build_model(vocab_size=30, causal=False, position={"offset": 2, "skip_token": int(INPUT_IDS[3])})
    rows = np.where(INPUT_IDS[3] == INPUT_IDS, 1, 1 + np.cumsum(INPUT_IDS[3] != INPUT_IDS))
    expected = params["embedding.tokens.weight"][INPUT_IDS] + params["embedding.positions.weight"][rows]
    assert compute_relative_error(run_embedding(model), expected) < TOLERANCE


@pytest.mark.parametrize("layout", [None, "split"])
def test_sinusoids(layout):
    model, params = build_model(vocab_size=30, position={"type": "sinusoidal", "layout": layout})
    angles = np.outer(np.arange(LENGTH), compute_frequencies(10000, D_MODEL))
    table = np.hstack([np.sin(angles), np.cos(angles)]) if layout else np.dstack([np.sin(angles), np.cos(angles)])
    assert (
        compute_relative_error(
            run_embedding(model), params["embedding.tokens.weight"][INPUT_IDS] + table.reshape(LENGTH, D_MODEL)
        )
        < TOLERANCE
    )


HEADS_AND_FORMULAS = [
    ({"type": "lm"}, lambda params, hidden: hidden @ params["head.weight"].T),
    (
        {"tied": True, "logit_scale": 0.5, "softcap": 2},
        lambda params, hidden: 2 * np.tanh(hidden @ params["embedding.tokens.weight"].T / 4),
    ),
    (
        {"type": "masked_lm", "bias": True},
        lambda params, hidden: linear(
            params / "head", layer_norm(params / "head.norm", gelu(linear(params / "head.dense", hidden)))
        ),
    ),
    ({"type": "classifier", "labels": 3}, lambda params, hidden: params["head.weight"] @ hidden[-1]),
    (
        {"type": "classifier", "labels": 3, "pool": "first", "dense": True, "bias": True},
        lambda params, hidden: linear(params / "head", np.tanh(linear(params / "head.dense", hidden[0]))),
    ),
    ({"type": "token_classifier", "labels": ["a", "b"]}, lambda params, hidden: hidden @ params["head.weight"].T),
    ({"type": "pooled"}, lambda params, hidden: hidden.mean(0)),
    ({"type": "pooled", "normalize": True}, lambda params, hidden: hidden.mean(0) / np.linalg.norm(hidden.mean(0))),
    ({"type": "none"}, lambda params, hidden: hidden),
]


@pytest.mark.parametrize(("head", "formula"), HEADS_AND_FORMULAS)
def test_heads(head, formula):
    model, params = build_model(vocab_size=30, position="none", head=head)
    x = apply_step(
        params / "layers.0",
        "ffn",
        apply_step(params / "layers.0", "attention", params["embedding.tokens.weight"][INPUT_IDS]),
    )
    assert output_matches(model, formula(params, layer_norm(params / "final_norm", x)), INPUT_IDS)


def test_an_encoder_decoder():
    model, params = build_model(vocab_size=30, position="none", encoder={})
    table, encoder, decoder = params["embedding.tokens.weight"], params / "encoder.layers.0", params / "layers.0"

    def apply_bidirectional_step(params, x, memory=None):
        return x + apply_attention(params, layer_norm(params / "norm_in", x), memory, is_visible=lambda i, j: True)

    memory = layer_norm(
        params / "encoder.final_norm",
        apply_step(encoder, "ffn", apply_bidirectional_step(encoder / "attention", table[INPUT_IDS])),
    )
    x = apply_step(
        decoder,
        "ffn",
        apply_bidirectional_step(
            decoder / "cross_attention", apply_step(decoder, "attention", table[INPUT_IDS[5:]]), memory
        ),
    )
    assert output_matches(
        model,
        layer_norm(params / "final_norm", x) @ params["head.weight"].T,
        INPUT_IDS,
        decoder_input_ids=INPUT_IDS[5:],
    )
