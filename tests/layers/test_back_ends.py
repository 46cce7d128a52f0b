"""A plug-in against independent formulas, and then on every back end."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import blockspec
from blockspec.runtime.request import Request
from blockspec.testing import check_sublayer
from tests.support import compute_relative_error, create_random_source

pytestmark = pytest.mark.usefixtures("plugins")

BASE = {"vocab_size": 64, "d_model": 32, "n_layers": 2, "max_positions": 64, "position": "rope"}
HYBRID = BASE | {"attention": {"heads": 2}, "block": {"order": ["attention", {"gated_conv": {"width": 48}}]}}
EXPERTS = {"width": 16, "hidden_norm": True, "experts": {"count": 3, "active": 2, "shared_width": 16}}
MODELS = {
    "hybrid": HYBRID,
    "no attention": BASE | {"position": "learned", "block": {"order": ["gated_conv", "elementwise"]}},
    "two mixers": BASE | {"norm": "scaled_rms", "block": {"order": [{"conv_attention": {"heads": 2}}]}},
    "parallel": HYBRID
    | {"block": {"order": [{"parallel": ["gated_conv", "attention", "ffn"], "input_norm": "shared"}]}},
    "classifier": HYBRID | {"causal": False, "head": {"type": "classifier", "labels": 3}},
    "encoder-decoder": HYBRID | {"encoder": {}, "block": {"order": ["gated_conv", "attention", "cross_attention"]}},
    "division": BASE | {"block": {"order": ["cosine_attention"]}},
    "pooled division": BASE | {"causal": False, "head": "pooled", "block": {"order": ["cosine_attention"]}},
    "own cross-attention": BASE
    | {"norm": "gated_rms", "attention": {"heads": 2, "qk_norm": True}}
    | {
        "block": {"order": ["attention", "gated_cross_attention"]},
        "encoder": {"block": {"order": ["cosine_attention"]}},
    },
    "norm everywhere": BASE
    | {"norm": {"type": "dyt", "alpha": 0.8}, "attention": {"heads": 2, "qk_norm": True}, "ffn": EXPERTS}
    | {"block": {"norm_placement": "sandwich"}, "embedding": {"norm": True}, "head": {"dense": True, "norm": True}},
}


def compute_gated_conv(x, parameters):
    weight = parameters["conv.weight"]
    up = F.pad(parameters["up.weight"] @ x.T, (weight.shape[-1] - 1, 0))
    hidden = F.conv1d(up, weight, groups=len(weight)).T
    return (hidden * F.silu(x @ parameters["gate.weight"].T) * parameters["gain"]) @ parameters["down.weight"].T


def compute_elementwise(x, parameters):
    left, right = F.linear(x, parameters["inner.up.weight"], parameters["inner.up.bias"]).split([8, 16], dim=1)
    positive = right.exp().log1p() + 0.5
    right = positive.log() - 2 * positive**-0.5 + 1 / positive.exp()
    left = 1 - left.clamp(-1, 0.5).erf() * left.abs().softmax(dim=1)
    left, right = torch.hstack([left, left]), right - right.mean(dim=1, keepdim=True)
    joined = torch.hstack([half[:, start : start + 4] for start in range(0, 16, 4) for half in (left, right)])
    return (joined * parameters["scale"][torch.arange(32) // 4]) @ parameters["down.weight"].T


@pytest.mark.parametrize(("kernel_size", "causal"), [(1, True), (4, True), (3, False)])
def test_convolution_matches_conv1d(kernel_size, causal):
    check_sublayer("gated_conv", compute_gated_conv, {"kernel_size": kernel_size}, causal=causal)


def test_elementwise_operations_match_their_formulas():
    check_sublayer("elementwise", compute_elementwise)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x, parameters: compute_gated_conv(x.flip(0), parameters).flip(0), "13 tokens: relative error"),
        (lambda x, parameters: x[:, :3], "the reference gives"),
    ],
)
def test_check_sublayer_rejects_another_function(reference, message):
    with pytest.raises(blockspec.ParityError, match=message):
        check_sublayer("gated_conv", reference)


def test_norm_matches_its_formula():
    module = blockspec.build(create_random_source(HYBRID, {"norm": {"type": "dyt", "alpha": 0.8}}), dtype=torch.float64)
    steps, norm = module.steps(torch.arange(9)[None]), module.final_norm
    expected = torch.tanh(norm.alpha * steps["layers.1.gated_conv.stream"]) * norm.weight + norm.bias
    assert compute_relative_error(steps["final_norm.stream"], expected) < 1e-12
    assert blockspec.build(HYBRID, changes={"norm": {"type": "dyt", "alpha": 0.25}}).final_norm.alpha.item() == 0.25


def test_parameters_and_flops_come_from_the_trace():
    module = blockspec.build(MODELS["no attention"])
    names = {name.removeprefix("layers.0.gated_conv.") for name in module.state_dict() if "0.gated_conv." in name}
    assert names == {"gain", "norm_in.bias", *(f"{name}.weight" for name in ("up", "gate", "down", "conv", "norm_in"))}
    with FlopCounterMode(display=False) as counter:
        module(torch.arange(10)[None])
    costs, convolution_flops = blockspec.describe(MODELS["no attention"], length=10).costs, 2 * 10 * 2 * 3 * 64
    assert costs.prefill_flops == counter.get_total_flops() + convolution_flops  # torch counts no elementwise product
    assert costs.parameters == sum(parameter.numel() for parameter in module.parameters())
    assert costs.kv_cache_bytes == 2 * 2 * 64 * 4


def test_module_state_ignores_padding_and_compiles():
    module, ids = blockspec.build(create_random_source(MODELS["two mixers"])), torch.arange(1, 11).repeat(2, 1)
    mask = torch.tensor([[1, 0, 1, 1, 0, 0, 1, 0, 1, 1], [0, 0, 0, 1, 1, 1, 0, 0, 0, 1]])
    cache = blockspec.Cache()
    chunks = [module(ids[:, start:stop], mask[:, :stop], cache=cache) for start, stop in ((0, 3), (3, 6), (6, 10))]
    compiled = torch.compile(module, fullgraph=True, backend="eager")(ids, mask)
    for row, is_token in enumerate(mask.bool()):
        expected = module(ids[row, is_token][None])[0]
        assert compute_relative_error(torch.cat(chunks, dim=1)[row, is_token], expected) < 1e-5
        assert compute_relative_error(compiled[row, is_token], expected) < 1e-5


@pytest.mark.parametrize("target", ["cpu", "cuda", "portable"])
@pytest.mark.parametrize("name", MODELS)
def test_every_model_passes_parity(name, target, tmp_path):
    assert blockspec.export(create_random_source(MODELS[name]), tmp_path, target=target).passed


@pytest.mark.parametrize(
    "options",
    [{"target": "cuda", "dtype": "bf16"}, {"target": "portable", "dtype": "fp16"}]
    + [{"target": target, "quantize": width} for target in ("cpu", "cuda", "portable") for width in ("int8", "int4")],
    ids=str,
)
def test_every_precision_passes_parity(options, tmp_path):
    assert blockspec.export(create_random_source(HYBRID, {"norm": "dyt"}), tmp_path, **options).passed


def generate_without_cache(module, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(module(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(("name", "target"), [("hybrid", "cpu"), ("no attention", "portable"), ("two mixers", "cuda")])
def test_state_is_reset_and_rolled_back(name, target, tmp_path, monkeypatch):
    source, prompts = create_random_source(MODELS[name]), [[5, 6, 7, 5, 6, 7, 5], [9], [3, 1, 4, 1]]
    blockspec.export(source, tmp_path, target=target, dtype="fp32", verify=False)
    continuations = [generate_without_cache(blockspec.build(source), prompt, 57) for prompt in prompts]
    correct_counts = itertools.cycle([2, 0, 4, 1, 3])

    def propose_partly_correct_draft(request, limit):
        row = next(index for index, prompt in enumerate(prompts) if request.tokens[0] == prompt[0])
        upcoming = continuations[row][len(request.tokens) - len(prompts[row]) :]
        return [*upcoming[: next(correct_counts)], 0, 0, 0, 0][: max(min(4, limit, len(upcoming) - 1), 0)]

    monkeypatch.setattr(Request, "propose_draft", propose_partly_correct_draft)
    session = blockspec.Session(tmp_path, "cpu")
    for _ in range(2):  # the second call reuses the buffers
        assert session.generate(prompts, 57) == continuations
    assert [session.generate(prompt, 57) for prompt in prompts] == continuations


def test_export_runs_and_verifies_without_the_plugin(tmp_path):
    source = create_random_source(HYBRID, {"norm": "dyt"})
    blockspec.export(source, tmp_path, quantize="int8")
    assert not (tmp_path / "genai_config.json").exists()  # onnxruntime-genai would not carry the convolution's state
    command = [sys.executable, "-m", "blockspec"]
    subprocess.run([*command, "verify", tmp_path], check=True)
    output = subprocess.check_output([*command, "run", tmp_path, "--ids", "1,2,3", "--max-new-tokens", "5", "--json"])
    assert np.array_equal(json.loads(output), [blockspec.Session(tmp_path).generate([1, 2, 3], 5)])


def test_padding_gives_no_nan_gradient():
    module = blockspec.build(MODELS["division"])
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 0, 0]]).bool()
    module(torch.arange(8).reshape(2, 4), mask)[mask].square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters() if parameter.grad is not None)


def test_norm_with_a_linear_runs_in_bf16():
    source, ids = create_random_source(HYBRID, {"norm": "gated_rms"}), torch.arange(9)[None]
    actual = blockspec.build(source, dtype="bf16")(ids)
    assert actual.dtype == torch.bfloat16
    assert compute_relative_error(actual.float(), blockspec.build(source)(ids)) < 0.05


@pytest.mark.parametrize("target", ["cpu", "cuda", "portable"])
def test_expert_without_rows_runs_every_elementwise_operation(target, tmp_path):
    source = create_random_source(BASE | {"block": {"order": ["cosine_attention", "mixture"]}})
    assert blockspec.export(source, tmp_path, target=target, dtype="fp32").passed
