"""Invariants of every spec, checked on random specs."""

import copy
import io
import itertools

import pytest
import torch

from blockspec import Cache, build
from tests.random_specs import create_random_spec
from tests.support import compute_relative_error, create_random_source

# Unpadded, left-padded, right-padded, with gaps, and all padding.
TOKEN_MASK = torch.tensor([[1] * 16, [0] * 5 + [1] * 11, [1] * 7 + [0] * 9, [0, 1, 1, 0] * 4, [0] * 16]).bool()


def create_model_and_inputs(seed, dtype=torch.float64, changes=()):
    model = build(create_random_source(create_random_spec(seed), changes), dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    if model.plan.stack.vocab_size is None:
        return model, torch.randn(*TOKEN_MASK.shape, model.plan.stack.d_model, generator=generator, dtype=dtype)
    return model, torch.randint(37, TOKEN_MASK.shape, generator=generator)


def run_model(model, x, token_mask=None, encoder_inputs=None, **inputs):
    """Run `model` on `x`. An encoder gets `encoder_inputs`, which default to the decoder's inputs."""
    if model.plan.encoder is None:
        return model(x, token_mask, **inputs)
    return model(*(encoder_inputs or (x, token_mask)), decoder_input_ids=x, decoder_attention_mask=token_mask, **inputs)


def select_non_padding(model, y):
    return y[:-1] if model.plan.head.pool else y[TOKEN_MASK]


@pytest.mark.parametrize("seed", range(150))
@torch.no_grad()
def test_padding_and_caching_do_not_change_outputs(seed):
    model, x = create_model_and_inputs(seed)
    corrupted_x = x.masked_fill(~TOKEN_MASK, -100) if x.ndim == 2 else x.masked_fill(~TOKEN_MASK[..., None], torch.nan)
    batch_output = run_model(model, corrupted_x, TOKEN_MASK)
    assert batch_output.isfinite().all()
    for y, row, token_mask in zip(batch_output[:-1], x, TOKEN_MASK, strict=False):
        assert (
            compute_relative_error(
                y if model.plan.head.pool else y[token_mask], run_model(model, row[token_mask][None])[0]
            )
            < 1e-9
        )

    has_rope_switch = any(attention.rotary and attention.rotary.switch for attention in model.plan.stack.attentions)
    if model.plan.stack.causal and not model.plan.head.pool:
        boundaries = [0, 4, 5, 6, 10, 12] if has_rope_switch else [0, 4, 5, 6, 10, 11, 16]  # LongRoPE's switch is at 12
        full_output = run_model(
            model, corrupted_x[:, : boundaries[-1]], TOKEN_MASK[:, : boundaries[-1]], (x, TOKEN_MASK)
        )
        cache = Cache()
        encoder_inputs = (x, TOKEN_MASK)
        chunk_outputs = [
            run_model(model, corrupted_x[:, start:stop], TOKEN_MASK[:, :stop], encoder_inputs, cache=cache)
            for start, stop in itertools.pairwise(boundaries)
        ]
        token_mask = TOKEN_MASK[:, : boundaries[-1]]
        assert compute_relative_error(torch.cat(chunk_outputs, 1)[token_mask], full_output[token_mask]) < 1e-9
        cache = Cache()
        unmasked_outputs = [
            run_model(model, x[:1, start:stop], None, (x[:1], None), cache=cache)
            for start, stop in itertools.pairwise(boundaries)
        ]
        assert compute_relative_error(torch.cat(unmasked_outputs, 1), full_output[:1]) < 1e-9


@pytest.mark.parametrize("seed", range(150))
def test_every_parameter_gets_a_finite_gradient_even_with_an_empty_row(seed):
    model, x = create_model_and_inputs(seed, torch.float32)
    assert {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()} == {
        name: parameter.shape for name, parameter in model.plan.parameters.items()
    }
    assert sum(parameter.numel() for parameter in model.parameters()) == model.plan.size
    torch.manual_seed(seed)
    y = run_model(model.train(), x, TOKEN_MASK)
    (y * torch.randn_like(y)).sum().backward()
    assert [
        name
        for name, parameter in model.named_parameters()
        if parameter.grad is None or not parameter.grad.isfinite().all()
    ] == []


@pytest.mark.parametrize("seed", range(24))
def test_copies_dtypes_and_the_meta_device_are_consistent(seed):
    model, x = create_model_and_inputs(seed, torch.float32)
    expected, buffer = run_model(model, x, TOKEN_MASK), io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    reloaded = build(model.spec, seed=1)
    reloaded.load_state_dict(model.state_dict())
    for model_copy in (copy.deepcopy(model), torch.load(buffer, weights_only=False), reloaded):
        assert torch.equal(run_model(model_copy, x, TOKEN_MASK), expected)
    assert run_model(build(model.spec, device="meta"), x.to("meta"), TOKEN_MASK.to("meta")).shape == expected.shape

    fp16_output = run_model(copy.deepcopy(model).half(), x.half() if x.ndim == 3 else x, TOKEN_MASK)
    assert (
        fp16_output.dtype == torch.float16
        and compute_relative_error(select_non_padding(model, fp16_output), select_non_padding(model, expected)) < 0.05
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert (
            compute_relative_error(
                select_non_padding(model, run_model(model, x, TOKEN_MASK).float()), select_non_padding(model, expected)
            )
            < 0.25
        )
        loss = run_model(model.train(), x, TOKEN_MASK).float().square().mean()
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def compiled_matches_eager(model, x, backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, token_mask: run_model(model, x, token_mask), fullgraph=True, backend=backend)
    results = []
    for function in (compiled, lambda x, token_mask: run_model(model, x, token_mask)):
        y = select_non_padding(model, function(x, TOKEN_MASK))
        gradients = torch.autograd.grad(y.sin().sum(), list(model.parameters()))
        results.append((y, torch.cat([gradient.flatten() for gradient in gradients])))
    return all(compute_relative_error(actual, expected) < 1e-4 for actual, expected in zip(*results, strict=True))


MIXTURE_CHANGES = ["n_layers=1", "ffn.experts={count: 4, active: 2, groups: 2, active_groups: 1, shared_width: 8}"]


@pytest.mark.parametrize("seed", [0, 1, 3, 5, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_model_compiles_into_one_graph(seed):
    model, x = create_model_and_inputs(seed, torch.float32, ["dropout=0"])
    assert compiled_matches_eager(model.train(), x, "aot_eager")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_mixture_compiles_into_one_graph(backend):
    assert compiled_matches_eager(
        build(create_random_source("pre-norm", MIXTURE_CHANGES)).train(), torch.arange(80).view(5, 16), backend
    )
