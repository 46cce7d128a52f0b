"""Compute parameter counts, FLOPs and memory from a Plan. FLOPs count matrix multiplications, two per multiply-add."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from blockspec.errors import BlockspecError
from blockspec.ops import Trace
from blockspec.ops.operations import Attend, Lookup, RunExperts
from blockspec.ops.positions import Pattern
from blockspec.ops.trace import Operation
from blockspec.plan import Plan
from blockspec.plan.structure import Layer, Stack
from blockspec.plan.target import DTYPE_BYTES

BUILTIN_PARTS = ("embedding", "attention", "cross-attention", "attention scores", "ffn", "experts", "norms", "head")
DEFAULT_LENGTH = 1024


@dataclass(frozen=True)
class Costs:
    batch: int
    length: int  # in an encoder-decoder model, the length of both inputs
    dtype: str
    parameters: int  # trainable; tied and shared ones count once
    active_parameters: int  # excludes the experts that a token is not routed to
    non_embedding_parameters: int  # excludes the embedding tables and the vocabulary output matrix
    parameters_by_part: dict[str, int]
    prefill_flops: int  # one forward pass over the batch, with all attention scores and all positions' outputs
    prefill_flops_by_part: dict[str, int]
    masked_flops: int  # the part of prefill_flops spent on masked scores, which a kernel may skip
    decode_flops: int | None  # one token per row, with the preceding tokens cached
    training_flops: int  # forward and backward over the batch
    weight_bytes: int
    kv_cache_bytes: int | None  # every position's keys and values, and any fixed-size state
    least_kv_cache_bytes: int | None  # storing only keys within the window or chunk, and latents instead of heads


def get_default_length(*plans: Plan, limit: int = DEFAULT_LENGTH) -> int:
    return min([limit, *(stack.max_positions for plan in plans for stack in plan.stacks)])


def check_workload(plan: Plan, batch: int, length: int) -> None:
    if batch < 1 or length < 1:
        raise BlockspecError(f"batch and length must be 1 or more; got {batch} and {length}")
    if length > (max_length := get_default_length(plan, limit=length)):
        raise BlockspecError(f"{plan.name} has max_positions {max_length}, so the length cannot be {length}")


def compute_costs(plan: Plan, batch: int = 1, length: int | None = None, dtype: str = "fp32") -> Costs:
    """Return the costs of `plan`. `length` defaults to the smaller of 1,024 and `max_positions`."""
    length = get_default_length(plan) if length is None else length
    check_workload(plan, batch, length)
    if dtype not in DTYPE_BYTES:
        raise BlockspecError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPE_BYTES)}")

    flops: Counter[str] = Counter()
    masked_flops = decode_flops = state_size = min_state_size = 0
    for stack in plan.stacks:
        flops["embedding"] += length * stack.embedding_trace.flops
        for layer, use_count in _count_layers(stack.layers):
            for part, trace in _list_parts(layer):
                flops[part] += use_count * length * trace.flops
            decode_flops += use_count * layer.trace.flops * (stack is plan.stack)
            for attend in layer.trace.find_operations(Attend).values():
                pair_flops = use_count * 2 * attend.heads * (attend.head_dim + attend.value_dim)
                flops["attention scores"] += length**2 * pair_flops
                masked_flops += (length**2 - count_visible_pairs(attend.pattern, length)) * pair_flops
                cached_flops = use_count * attend.memory.flops if attend.memory else 0
                decode_flops += (_count_visible_keys(attend, length) * pair_flops - cached_flops) * (
                    stack is plan.stack
                )
    for layer, use_count in _count_layers(plan.stack.layers):
        for _, operation in layer.trace.walk():
            size, min_size = _count_state_values(operation, length)
            state_size, min_state_size = state_size + use_count * size, min_state_size + use_count * min_size
    head_flops = plan.features_trace.flops + plan.output_trace.flops
    flops["head"] = (1 if plan.head.pool else length) * head_flops
    flops["norms"] = length * sum(_count_norm_flops(stack) for stack in plan.stacks)
    decode_flops += plan.stack.embedding_trace.flops + plan.stack.final_trace.flops + head_flops

    mixtures = [
        (mixture, owner_count)
        for layer, owner_count in _count_owners(plan)
        for mixture in layer.trace.find_operations(RunExperts).values()
    ]
    buffer_size = sum(count * mixture.count for mixture, count in mixtures if mixture.selection_bias)
    inactive_size = sum(count * (mixture.count - mixture.active) * mixture.expert.size for mixture, count in mixtures)
    prefill_flops, value_bytes = batch * sum(flops.values()), DTYPE_BYTES[dtype]
    return Costs(
        batch=batch,
        length=length,
        dtype=dtype,
        parameters=plan.size,
        active_parameters=plan.size - inactive_size,
        non_embedding_parameters=plan.size - _count_embedding_parameters(plan),
        parameters_by_part=_count_parameters_by_part(plan),
        prefill_flops=prefill_flops,
        prefill_flops_by_part={part: batch * flops[part] for part in sort_parts(+flops)},
        masked_flops=batch * masked_flops,
        decode_flops=batch * decode_flops if plan.generates else None,
        training_flops=3 * prefill_flops,
        weight_bytes=value_bytes * (plan.size + buffer_size),
        kv_cache_bytes=value_bytes * batch * state_size if plan.generates else None,
        least_kv_cache_bytes=value_bytes * batch * min_state_size if plan.generates else None,
    )


def sort_parts(parts: Iterable[str]) -> list[str]:
    """Sort `parts` in BUILTIN_PARTS order, with plug-in kinds after the built-in sublayers."""
    plugin_rank = BUILTIN_PARTS.index("experts")
    return sorted(
        parts, key=lambda part: (BUILTIN_PARTS.index(part), "") if part in BUILTIN_PARTS else (plugin_rank, part)
    )


def count_visible_pairs(pattern: Pattern, length: int) -> int:
    """Count the (query, key) pairs that the mask of `pattern` allows among `length` tokens."""
    if pattern.chunk is not None and length > pattern.chunk:
        chunk_count, remainder = divmod(length, pattern.chunk)
        return chunk_count * count_visible_pairs(pattern, pattern.chunk) + count_visible_pairs(pattern, remainder)
    max_distance = pattern.window - 1 if pattern.window else pattern.radius
    max_distance = max(0, length - 1 if max_distance is None else min(max_distance, length - 1))
    pairs_per_side = max_distance * length - max_distance * (max_distance + 1) // 2
    return length + (pairs_per_side if pattern.causal else 2 * pairs_per_side)


def _count_visible_keys(attend: Attend, length: int) -> int:
    return min(length, attend.pattern.window or length, attend.pattern.chunk or length)


def _count_state_values(operation: Operation, length: int) -> tuple[int, int]:
    """Return the state size of `operation` for `length` tokens, in values: as stored, and the theoretical minimum."""
    size = sum(math.prod(state.shape) * (length if state.grows else 1) for state in operation.get_states())
    if isinstance(operation, Attend):
        return size, _count_visible_keys(operation, length) * (operation.latent_width or size // length)
    return size, size


def _count_layers(layers: Iterable[Layer]) -> Iterator[tuple[Layer, int]]:
    """Yield each distinct object in `layers` with its count. Compares by id, since hashing a deep stack is slow."""
    layers = list(layers)
    counts = Counter(map(id, layers))
    return ((layer, counts[key]) for key, layer in {id(layer): layer for layer in layers}.items())


def _count_owners(plan: Plan) -> Iterator[tuple[Layer, int]]:
    """Yield each distinct layer with its number of parameter sets."""
    for stack in plan.stacks:
        yield from _count_layers(dict(zip(stack.owners, stack.layers, strict=True)).values())


def _list_parts(layer: Layer) -> list[tuple[str, Trace]]:
    return [(layer.summarize(branch).category, layer.sublayer_traces[branch.name]) for branch in layer.branches]


def _count_norm_flops(stack: Stack) -> int:
    """Count the per-token FLOPs of the residual stream's norms. Only plug-in norms can contain matmuls."""
    return stack.final_trace.flops + sum(
        use_count * (layer.trace.flops - sum(trace.flops for trace in layer.sublayer_traces.values()))
        for layer, use_count in _count_layers(stack.layers)
    )


def _count_parameters_by_part(plan: Plan) -> dict[str, int]:
    sizes = Counter(head=plan.features_trace.size + plan.output_trace.size)
    sizes["embedding"] = sum(stack.embedding_trace.size for stack in plan.stacks)
    sizes["embedding"] += sum(table.size for table in plan.bias_tables.values())
    for layer, owner_count in _count_owners(plan):
        for branch, (part, trace) in zip(layer.branches, _list_parts(layer), strict=True):
            sizes[part] += owner_count * (trace.size + (branch.learned_scale_width or 0))
    sizes["norms"] = plan.size - sum(sizes.values())  # residual stream norms; others count with their sublayer
    return {part: sizes[part] for part in sort_parts(+sizes)}


def _count_embedding_parameters(plan: Plan) -> int:
    lookups = (lookup for stack in plan.stacks for lookup in stack.embedding_trace.find_operations(Lookup).values())
    output_size = plan.output_trace.size if plan.head.kind in ("lm", "masked_lm") else 0
    return output_size + sum(lookup.size for lookup in lookups)
