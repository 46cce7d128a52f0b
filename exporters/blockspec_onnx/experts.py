"""The mixture-of-experts primitive, on [tokens, width]. Each token runs only the experts that it selects."""

import math
from collections.abc import Callable

import numpy as np

from blockspec.ops.operations import RunExperts
from blockspec_onnx.graph import Type, Value, concat
from blockspec_onnx.scope import Scope, StackedScope

type RunExpert = Callable[[Scope, Value], Value]


def emit_experts(
    scope: Scope, mixture: RunExperts, x: Value, logits: Value, run_expert: RunExpert, fixed_shapes: bool
) -> Value:
    expert_indices, weights = _route_tokens(scope, mixture, logits.to(Type.FLOAT))  # [tokens, active]
    expert_indices, weights, width = (
        expert_indices.reshape(-1),
        weights.to(x.dtype).reshape(-1, 1),
        mixture.expert.widths[0],
    )
    inputs = concat([x] * mixture.active, axis=1).reshape(-1, width)  # [tokens * active, width]
    inputs = inputs * weights if mixture.weight_input else inputs
    if fixed_shapes:
        outputs = run_expert(
            StackedScope(scope.job, scope.graph, "", scope.prefix, mixture.count, expert_indices), inputs
        )
    else:
        outputs = _run_each_expert(scope, mixture.count, inputs, expert_indices, run_expert)
    outputs = outputs if mixture.weight_input else outputs * weights
    terms = outputs.reshape(-1, mixture.active * width).split([width] * mixture.active)
    return sum(terms[1:], terms[0])


def _route_tokens(scope: Scope, mixture: RunExperts, logits: Value) -> tuple[Value, Value]:
    scores = logits.op("Sigmoid") if mixture.sigmoid else logits.op("Softmax")
    ranking_scores = scores if mixture.selection_bias or mixture.groups > 1 else logits
    if mixture.selection_bias:
        ranking_scores = ranking_scores + scope.emit_parameter(Type.FLOAT, "selection_bias")
    if mixture.groups > 1:
        grouped = ranking_scores.reshape(0, mixture.groups, -1)
        group_scores = grouped.op("GatherElements", grouped.topk_indices(2), axis=2).reduce("Sum", 2).squeeze(2)
        group_indices = scope.graph.constant(np.arange(mixture.groups)[:, None])
        is_top_group = group_scores.topk_indices(mixture.active_groups).unsqueeze(1).equals(group_indices)
        ranking_scores = grouped.where(is_top_group.any(), -math.inf).reshape(0, -1)
    expert_indices = ranking_scores.topk_indices(mixture.active)
    weights = scores.op("GatherElements", expert_indices, axis=1)
    if mixture.renormalize:
        weights = weights / (weights.reduce("Sum", 1) + 1e-20)
    return expert_indices, weights * mixture.scale


def _run_each_expert(
    scope: Scope, expert_count: int, inputs: Value, expert_indices: Value, run_expert: RunExpert
) -> Value:
    """Run each expert once, on the rows of `inputs` that `expert_indices` routes to it."""
    row_indices = [expert_indices.equals(index).op("NonZero").squeeze(0) for index in range(expert_count)]
    zero = expert_indices.size(0).clip(high=0)  # not a constant, to prevent constant folding of each expert's slice
    outputs = []
    for index, rows in enumerate(row_indices):
        expert_scope = scope.get_child(f"experts.{index}")
        if scope.is_cuda:  # the decode graph requires stacked experts, and weights are stored only once
            expert_scope = StackedScope(scope.job, scope.graph, "", scope.prefix, expert_count, None, zero + index)
        outputs.append(run_expert(expert_scope, inputs.take(rows)))
    order = concat(row_indices, axis=0)
    return concat(outputs, axis=0).take(order.op("ScatterElements", order, scope.graph.arange(order.size(0))))
