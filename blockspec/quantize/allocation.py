"""Mixed-precision allocation: selects the format of each matrix."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from blockspec.plan import Plan
from blockspec.quantize.formats import Format, QuantizedModel
from blockspec.quantize.linear_groups import find_plan_linear_groups, get_format_sharing_key, list_vocabulary_matrices
from blockspec.weights import Weights

PER_ROW_INT8 = Format(8, None)
FLOAT_BITS = 32.0
BLOCKWISE_SLOWDOWN = 1.8  # matmul time of a blockwise format relative to a per-row one, on many tokens
DEFAULT_INT4_BITS = 4.5  # mean bits per weight, scales included; the excess over 4 goes to sensitive matrices
# Target maximum (KL divergence, cosine distance) on the calibration text, by quantisation type.
LOSS_TARGETS = {"int8": (0.008, 0.002), "int4": (0.1, 0.006)}


def list_candidate_formats(
    plan: Plan, model: QuantizedModel, quantization_type: str, allow_per_row: bool
) -> dict[str, list[Format]]:
    """Return each matrix's candidate formats, from cheapest to most precise. The final fallback is floating point."""
    candidates = {}
    vocabulary_names = [
        partition for name in list_vocabulary_matrices(plan) for partition in model.partitions.get(name, [name])
    ]
    for name in [*vocabulary_names, *(name for group in find_plan_linear_groups(plan) for name in group.matrix_names)]:
        column_count = model.float_weights[name].shape[1]
        block_size = 64 if column_count % 64 == 0 else 32 if column_count > 16 else 16
        cheapest = (
            [Format(4, block_size)]
            if quantization_type == "int4"
            else [PER_ROW_INT8]
            if allow_per_row and name not in vocabulary_names
            else []
        )
        candidates[name] = [*cheapest, Format(8, block_size)]
    return candidates


def _get_loss_target(plan: Plan, quantization_type: str) -> float:
    divergence, distance = LOSS_TARGETS[quantization_type]
    if plan.head.has_logits and plan.head.outputs > 1:
        return divergence
    if plan.mixtures:  # gradients miss the large error of a token that is rerouted to another expert
        return distance / 4
    # Half of a pooled model's sensitivity batch is single tokens, which have less int4 error than phrases.
    return distance / 2 if plan.head.pool and quantization_type == "int4" else distance


def allocate_formats(
    plan: Plan,
    weights: Weights,
    quantization_type: str,
    candidates: Mapping[str, Sequence[Format]],
    losses: Mapping[str, Mapping[Format, float]],
    bits: float | None,
) -> dict[str, Format]:
    """Upgrade formats greedily by loss reduction per unit cost, to fill the bit budget and meet the loss target.

    An explicit `bits` is a hard limit on the mean bits per weight, regardless of the loss.
    """
    names_by_key: dict[str, list[str]] = defaultdict(list)
    # Per-row matrices that share an input are one fused matmul; splitting it would cost more time than it saves.
    first_group_members = {
        name: group.matrix_names[0]
        for group in find_plan_linear_groups(plan)
        for name in group.matrix_names
        if PER_ROW_INT8 in candidates[name]
    }
    sharing_keys = {name: get_format_sharing_key(first_group_members.get(name, name)) for name in candidates}
    for name, key in sharing_keys.items():
        names_by_key[key].append(name)

    def list_levels(names: list[str]) -> list[tuple[float, float]]:
        """Return the (cost, loss) of each precision level. Cost models file size for int4, and latency for int8."""
        formats, column_count = candidates[names[0]], weights[names[0]].shape[1]
        weight_count = sum(weights[name].shape[0] for name in names) * column_count
        slowdown = BLOCKWISE_SLOWDOWN if PER_ROW_INT8 in formats else 1
        costs = [
            matrix_format.get_bits_per_weight(column_count) * (slowdown if matrix_format.block else 1)
            for matrix_format in formats
        ]
        level_losses = [sum(losses[name][matrix_format] for name in names) for matrix_format in formats]
        return [
            (weight_count * cost, loss) for cost, loss in zip([*costs, FLOAT_BITS], [*level_losses, 0.0], strict=True)
        ]

    levels_by_key = {key: list_levels(names) for key, names in names_by_key.items()}
    level_indices = dict.fromkeys(levels_by_key, 0)

    def get_next_upgrade(key: str) -> tuple[float, str, float, float]:
        """Return the heap entry of the next upgrade of `key`: (priority, key, added cost, loss reduction)."""
        (cost, loss), (next_cost, next_loss) = levels_by_key[key][level_indices[key] : level_indices[key] + 2]
        return (next_loss - loss) / max(next_cost - cost, 1), key, next_cost - cost, loss - next_loss

    total_cost, total_loss = (sum(levels[0][index] for levels in levels_by_key.values()) for index in (0, 1))
    budget = (
        (bits or DEFAULT_INT4_BITS) * sum(math.prod(weights[name].shape) for name in candidates)
        if quantization_type == "int4"
        else 0
    )
    loss_target = math.inf if bits else _get_loss_target(plan, quantization_type)
    queue = sorted(map(get_next_upgrade, levels_by_key))
    while queue:
        _, key, cost, loss_reduction = heapq.heappop(queue)
        if total_cost + cost <= budget or total_loss > loss_target:
            total_cost += cost
            total_loss -= loss_reduction
            level_indices[key] += 1
            if level_indices[key] + 1 < len(levels_by_key[key]):
                heapq.heappush(queue, get_next_upgrade(key))
    return {
        name: formats[level_indices[sharing_keys[name]]]
        for name, formats in candidates.items()
        if level_indices[sharing_keys[name]] < len(formats)
    }
