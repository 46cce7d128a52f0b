"""Training's optimized kernels match the reference implementations."""

import pytest
import torch
import torch.nn.functional as F

import blockspec
from blockspec.nn import kernels
from blockspec.study import loss
from blockspec.study.data import IGNORE_INDEX
from tests.study.support import MASKED_SPEC, TINY_SPEC
from tests.support import compute_relative_error, create_random_source

LLAMA_SPEC = TINY_SPEC | {"d_model": 128, "norm": "rms", "position": "rope", "ffn": {"width": 136, "gated": True}}


@pytest.fixture(autouse=True)
def _force_onednn(monkeypatch):
    monkeypatch.setattr(kernels, "ONEDNN_IS_FASTER", True)
    torch.manual_seed(0)


def compute_gradients(model, output):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(output, list(model.parameters()))])


def test_training_mode_matches_eval_outputs_and_gradients(monkeypatch):
    model, ids, calls, conv2d = (
        blockspec.build(create_random_source(LLAMA_SPEC)),
        torch.randint(256, (8, 64)),
        [],
        F.conv2d,
    )
    monkeypatch.setattr(F, "conv2d", lambda *args, **kwargs: calls.append(1) or conv2d(*args, **kwargs))
    expected = model(ids)
    assert not calls
    actual = model.train()(ids)
    assert len(calls) == 14
    assert compute_relative_error(actual, expected) < 1e-5
    assert (
        compute_relative_error(
            compute_gradients(model, actual.square().mean()), compute_gradients(model, expected.square().mean())
        )
        < 1e-5
    )


def test_rms_norm_supports_forward_reverse_batched_and_second_derivatives():
    inputs = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 5), (5,))]

    def apply_rms_norm(x, gain):
        return kernels._RmsNorm.apply(x, gain, 0.1)

    assert torch.allclose(apply_rms_norm(*inputs), F.rms_norm(inputs[0], (5,), inputs[1], 0.1))
    assert torch.autograd.gradcheck(apply_rms_norm, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(apply_rms_norm, inputs)
    row_gradients = torch.func.vmap(torch.func.grad(lambda x: apply_rms_norm(x, inputs[1]).sum()))(inputs[0])
    assert torch.allclose(row_gradients, torch.autograd.grad(apply_rms_norm(*inputs).sum(), inputs[0])[0])


def test_training_mode_applies_hooks_and_parametrizations():
    model, ids = blockspec.build(create_random_source(LLAMA_SPEC)), torch.randint(256, (8, 64))
    original_output = model(ids)
    model.layers[0].attention.q.register_forward_hook(lambda module, inputs, output: 2 * output)
    torch.nn.utils.parametrize.register_parametrization(model.layers[1].ffn.up, "weight", torch.nn.ReLU())
    assert (
        compute_relative_error(model.train()(ids), model.eval()(ids))
        < 1e-5
        < 0.1
        < compute_relative_error(model(ids), original_output)
    )


@pytest.mark.parametrize(
    "spec",
    [
        TINY_SPEC,
        TINY_SPEC | {"head": {"tied": True, "bias": True, "softcap": 2, "logit_scale": 1.5}},
        TINY_SPEC | {"embedding": {"width": 8}, "head": {"tied": True}},
        MASKED_SPEC,
    ],
)
@pytest.mark.parametrize("scored_fraction", [1, 0.3, 0])
def test_chunked_loss_matches_cross_entropy(spec, scored_fraction, monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK_ROWS", 7)
    monkeypatch.setattr(loss, "CPU_TILE_WIDTH", 100)
    model, (ids, targets) = (
        blockspec.build(create_random_source(spec), dtype=torch.float64),
        torch.randint(256, (2, 3, 11)),
    )
    targets[torch.rand(3, 11) >= scored_fraction] = IGNORE_INDEX
    expected = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten(), reduction="sum")
    actual, _ = loss.Objective(model)(ids, targets)
    assert torch.allclose(actual, expected)
    assert torch.allclose(compute_gradients(model, 0.3 * actual), compute_gradients(model, 0.3 * expected))
    with torch.no_grad():
        assert torch.allclose(loss.Objective(model)(ids, targets)[0], expected)


def test_chunked_loss_accumulates_gradients_under_bf16_autocast(monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK_ROWS", 7)
    model, (ids, targets) = blockspec.build(create_random_source(TINY_SPEC)), torch.randint(256, (2, 3, 11))
    with torch.autocast("cpu", torch.bfloat16):
        actual = loss.Objective(model)(ids, targets)[0]
    with torch.autocast("cpu", torch.bfloat16):
        expected = F.cross_entropy(model(ids).flatten(0, 1).float(), targets.flatten(), reduction="sum")
    # The tolerance is the machine epsilon of bf16.
    assert compute_relative_error(compute_gradients(model, actual), compute_gradients(model, expected)) < 2**-7
