import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import blockspec
from blockspec.compare.cost import compute_costs, count_visible_pairs
from blockspec.model import open_model
from blockspec.nn.context import build_attention_mask
from blockspec.ops.positions import Pattern
from tests.random_specs import create_random_spec

BATCH, LENGTH = 2, 11


def compute_model_costs(model, changes=(), **options):
    return compute_costs(open_model(model, changes).plan, **options)


def count_flops(function):
    """Count the FLOPs of `function`. Forces unfused attention, since FlopCounterMode misses the fused kernel."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def create_inputs(plan, length=LENGTH):
    def create_input(stack, length):
        return torch.full((BATCH, length), 2) if stack.vocab_size else torch.ones(BATCH, length, stack.d_model)

    if plan.encoder:
        return {"input_ids": create_input(plan.encoder, LENGTH), "decoder_input_ids": create_input(plan.stack, length)}
    return {"input_ids": create_input(plan.stack, length)}


@pytest.mark.parametrize("seed", range(64))
def test_parameters_and_flops_match_module(seed):
    module = blockspec.build(create_random_spec(seed))
    actual = compute_costs(module.plan, BATCH, LENGTH)
    assert (
        actual.parameters
        == sum(parameter.numel() for parameter in module.parameters())
        == sum(actual.parameters_by_part.values())
    )
    assert actual.weight_bytes == sum(tensor.nbytes for tensor in module.state_dict().values())
    assert actual.prefill_flops == count_flops(lambda: module(**create_inputs(module.plan)))


@pytest.mark.parametrize("seed", [seed for seed in range(48) if open_model(create_random_spec(seed)).plan.generates])
def test_decode_flops_and_cache_size_match_module(seed):
    module, cache = blockspec.build(create_random_spec(seed)), blockspec.Cache()
    actual = compute_costs(module.plan, BATCH, LENGTH)
    module(**create_inputs(module.plan, LENGTH - 1), cache=cache)
    flops = count_flops(lambda: module(**create_inputs(module.plan, 1), cache=cache))
    assert actual.kv_cache_bytes == sum(k.nbytes + v.nbytes for k, v in cache.entries.values())
    if any(attention.pattern.window or attention.pattern.chunk for attention in module.plan.stack.attentions):
        assert actual.decode_flops < flops  # the module also computes scores for masked keys
    else:
        assert actual.decode_flops == flops


def test_training_flops_match_forward_and_backward():
    module = blockspec.build("pre-norm")
    flops = count_flops(lambda: module(**create_inputs(module.plan)).sum().backward())
    assert compute_costs(module.plan, BATCH, LENGTH).training_flops == flops


def test_attention_score_flops_match_published_value():
    actual = compute_model_costs("single-block", {"d_model": 768, "attention.heads": 12}, length=64)
    assert actual.prefill_flops_by_part["attention scores"] == 12_582_912
    assert (actual.masked_flops, actual.decode_flops, actual.kv_cache_bytes) == (0, None, None)


@pytest.mark.parametrize("chunk", [None, 1, 4, 30])
@pytest.mark.parametrize("limits", [{}, {"window": 1}, {"window": 3}, {"window": 30}, {"radius": 0}, {"radius": 2}])
def test_visible_pair_count_matches_mask(limits, chunk):
    pattern, index = Pattern("radius" not in limits, chunk=chunk, **limits), torch.arange(LENGTH)[None]
    assert count_visible_pairs(pattern, LENGTH) == build_attention_mask(pattern, index, index, None, None).sum()


def test_windows_and_latents_reduce_minimum_cache_size():
    windowed = compute_model_costs("pre-norm", {"attention.window": 16}, length=64, dtype="fp16")
    assert (windowed.kv_cache_bytes, windowed.least_kv_cache_bytes) == (4 * 64 * 256 * 2, 4 * 16 * 256 * 2)
    latent = compute_model_costs("pre-norm", {"attention.latent": {"kv_rank": 20, "rope_dim": 8}}, length=64)
    assert latent.least_kv_cache_bytes == 4 * 64 * 28 * 4


def test_published_active_and_non_embedding_counts():
    assert compute_model_costs("mixtral-8x7b").active_parameters == 12_879_925_248
    assert compute_model_costs("pythia-70m").non_embedding_parameters == 18_915_328


def test_reordering_and_sharing_preserve_flops():
    base, reordered, shared = (
        compute_model_costs("pre-norm"),
        compute_model_costs("sandwich-order"),
        compute_model_costs("pre-norm", ["shared_layers=1"]),
    )
    assert reordered == base
    assert shared.prefill_flops == base.prefill_flops
    assert shared.parameters_by_part["ffn"] * 4 == base.parameters_by_part["ffn"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"length": 513}, "max_positions 512"), ({"batch": 0}, "1 or more"), ({"dtype": "int3"}, "fp16")],
)
def test_invalid_workloads_are_rejected(options, message):
    with pytest.raises(blockspec.BlockspecError, match=message):
        compute_model_costs("pre-norm", **options)
