"""Pooling and the output head."""

import math
from dataclasses import dataclass

from blockspec.layers.head import OutputLayer
from blockspec.ops.operations import Logits
from blockspec_onnx.graph import Type, Value, concat
from blockspec_onnx.onnx_ops import OnnxOps
from blockspec_onnx.products import emit_product
from blockspec_onnx.scope import Scope
from blockspec_onnx.shortlist import Shortlist, has_shortlist
from blockspec_onnx.stack_state import StackState


@dataclass(frozen=True)
class _HeadOps(OnnxOps):
    is_token: Value | None = None

    def compute_logits(self, operation: Logits, x: Value) -> Value:
        root, x = Scope(self.scope.job, self.scope.graph), x.to(self.dtype)
        matrix = "head.weight" if operation.weight else f"{root.job.plan.stack.token_table}.weight"
        bias = self.scope.emit_parameter(self.dtype, "bias") if operation.bias else None
        if self.is_token is not None and has_shortlist(root, matrix):
            return Shortlist(root, matrix, bias).emit_logits(x, self.is_token)
        return emit_product(root, x, [matrix], bias).to(Type.FLOAT)


def emit_head(state: StackState, x: Value, is_token: Value | None = None) -> Value:
    """Apply the head to `x`, [rows, width], pooled if the head pools. `is_token` is [rows, 1]. Returns fp32."""
    job, graph = state.attention_context.scope.job, state.attention_context.scope.graph
    graph.scope = "head"
    ops = _HeadOps(Scope(job, graph, "head."), job.get_dtype("head"), state, is_token=is_token)
    (features,) = ops.replay(job.plan.features_trace, x.to(ops.dtype))
    return ops.replay(job.plan.output_trace, features)[0].to(Type.FLOAT)


def emit_pooling(plan: OutputLayer, hidden: Value, mask: Value) -> Value:
    """[batch, length, width] -> [batch, modes * width], over the tokens in `mask`. A row with none gives zeros."""
    ordinals = mask.cumsum(1)  # 1 at a row's first non-padding token
    if plan.skip_prompt:
        prompt_length = mask.graph.add_input("prompt_length", Type.INT64, 1, default=[0])
        mask = mask * (prompt_length < ordinals).to(Type.INT64)

    def emit_pooling_mode(mode: str) -> Value:
        if mode == "max":  # on CUDA, ReduceMax requires cuDNN and TopK does not
            masked = hidden.where(mask.unsqueeze(2).to(Type.BOOL), -math.inf)
            largest, _ = mask.graph.emit_node("TopK", masked, mask.graph.build_int_vector([1]), outputs=2, axis=1)
            return largest.squeeze(1).where(mask.any(), 0)
        weights = mask * ordinals if mode == "weighted_mean" else mask
        if mode in ("first", "last"):
            weights = _select_token(mask, mode)
        numerator, divisor = weights.to(Type.FLOAT), weights.reduce("Sum", 1).clip(low=1).to(Type.FLOAT)
        normalized_weights = numerator / (divisor.op("Sqrt") if mode == "mean_sqrt_length" else divisor)
        return (normalized_weights.unsqueeze(1) @ hidden).squeeze(1)

    return concat([emit_pooling_mode(mode) for mode in plan.pool_modes], axis=1)


def _select_token(mask: Value, mode: str) -> Value:
    """Return `mask` with only each row's first or last 1 kept, as `mode` says."""
    return mask * mask.cumsum(1).equals(1 if mode == "first" else mask.reduce("Sum", 1)).to(Type.INT64)


def count_pooled_tokens(plan: OutputLayer, input_ids: Value, mask: Value) -> Value:
    """[batch, 1]: each row's non-padding tokens up to the one that `pool_token` or `pool_skip_token` selects."""

    def count_until_last(matches: Value) -> Value:
        return (_select_token(mask * matches.to(Type.INT64), "last") * mask.cumsum(1)).reduce("Sum", 1)

    if plan.pool_skip_token is not None:
        return count_until_last(~input_ids.equals(plan.pool_skip_token)).clip(low=1)
    assert plan.pool_token is not None
    count = count_until_last(input_ids.equals(plan.pool_token))
    return mask.reduce("Sum", 1).where(count.equals(0), count).clip(low=1)
