"""OnnxOps: replays a trace as ONNX nodes on [tokens, width]. Its optimisations depend only on the trace."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blockspec.ops import Trace, operations
from blockspec.ops.analysis import find_linear_groups, may_produce_nan
from blockspec.ops.trace import Call, join_names
from blockspec.plan.kernels import GROUP_QUERY_OPERATOR
from blockspec_onnx import activations
from blockspec_onnx.attention import Attention
from blockspec_onnx.convolution import emit_causal_conv
from blockspec_onnx.experts import emit_experts
from blockspec_onnx.graph import Type, Value, concat
from blockspec_onnx.norms import emit_norm
from blockspec_onnx.positions import build_sinusoid_table
from blockspec_onnx.products import emit_linears, emit_lookup
from blockspec_onnx.scope import Scope
from blockspec_onnx.stack_state import StackState
from blockspec_onnx.tokens import DecodeLayout

OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div"}


@dataclass(frozen=True)
class OnnxOps:
    scope: Scope
    dtype: Type  # of parameters and products
    state: StackState
    name: str = ""  # the scope's name by depth, which differs from its prefix in shared layers
    prunes: bool = False  # true if no later trace mixes tokens, so that unneeded tokens can be pruned
    zeroes_keys: bool = False  # whether attention must zero its keys and values at padding

    def replay(self, trace: Trace, x: Value) -> list[Value]:
        groups, merged_outputs = find_linear_groups(trace), dict[int, Value]()

        def is_pruned(call: Call) -> bool:
            return (
                self.prunes and trace.mixer_inputs.isdisjoint(call.outputs) and call.outputs[0] not in trace.constants
            )

        def run_call(call: Call, inputs: list[Value]) -> list[Value]:
            operation, prunes = call.operation, is_pruned(call)
            if prunes and not call.mixes_tokens:
                pairs = zip(call.inputs, inputs, strict=True)
                inputs = [x if index in trace.constants else self.state.prune(x) for index, x in pairs]
            if isinstance(operation, operations.Linear) and call.outputs[0] not in merged_outputs:
                siblings = [other for other in groups.get(call.inputs[0], ()) if is_pruned(other) == prunes]
                merged_outputs.update(self.emit_merged_linears(trace, call, siblings, inputs[0]))
            if call.outputs[0] in merged_outputs:
                result = merged_outputs.pop(call.outputs[0])
            else:
                ops = self if prunes and call.mixes_tokens else all_tokens_ops
                result = getattr(ops, operation.kind)(operation, *inputs)
            outputs = result if isinstance(result, list) else [result]
            if _is_residual_sum(trace, call):
                outputs[0].addends = inputs[0], inputs[1]
            if prunes and call.mixes_tokens:
                return [self.state.prune(y) for y in outputs]
            for y in outputs if prunes else ():
                y.pruned = y
            return outputs

        all_tokens_ops = replace(self, prunes=False)
        return trace.replay(run_call, x)

    def emit_merged_linears(self, trace: Trace, call: Call, siblings: list[Call], x: Value) -> dict[int, Value]:
        """Return the outputs of `call` and of the `siblings` that can be merged into its product, by trace index."""
        linear: Any = call.operation
        linears: dict[int, Any] = {other.outputs[0]: other.operation for other in siblings}
        linears = {
            index: other
            for index, other in linears.items()
            if other.mergeable and bool(other.bias) == bool(linear.bias)
        }
        # On the CPU, splitting a merged product costs more than a second call, unless attention reads the parts.
        feeds_attention = any(
            index in trace.outputs
            or any(isinstance(consumer.operation, operations.Attend) for consumer in trace.consumers[index])
            for index in linears
        )
        if call.outputs[0] not in linears or not (self.scope.is_cuda or feeds_attention):
            linears = {call.outputs[0]: linear}
        product = emit_linears(self.scope, x.to(Type.FLOAT if linear.precise else self.dtype), list(linears.values()))
        parts = product.split([other.outputs for other in linears.values()])
        parts[0].split_from = product, parts
        return dict(zip(linears, parts, strict=True))

    def enter_scope(self, name: str, **changes: Any) -> "OnnxOps":
        return replace(self, scope=self.scope.get_child(name), name=join_names(self.name, name), **changes)

    def apply_arithmetic(self, operation: operations.Arithmetic, x: Value, other: Value | None = None) -> Value:
        other = other or self.scope.graph.constant(operation.scalar, x.dtype)
        operands = [x, other] if x.dtype == other.dtype else [x.to(Type.FLOAT), other.to(Type.FLOAT)]
        return self.scope.graph.op(OPERATORS[operation.operator], *operands[:: -1 if operation.is_scalar_first else 1])

    def activate(self, operation: operations.Activate, x: Value) -> Value:
        return activations.activate(self.scope, x, operation.function, operation.slope)

    def clip(self, operation: operations.Clip, x: Value) -> Value:
        return x.clip(operation.low, operation.high)

    def average(self, operation: operations.Mean, x: Value) -> Value:
        return x.to(Type.FLOAT).reduce("Mean", -1).to(x.dtype)

    def split(self, operation: operations.Split, x: Value) -> list[Value]:
        return x.split(operation.widths)

    def concat(self, operation: operations.Concat, *tensors: Value) -> Value:
        tensors = tuple(x.to(self.dtype) for x in tensors)
        if operation.groups == 1:
            return concat(tensors, axis=-1)
        pairs = zip(tensors, operation.widths, strict=True)  # an expert may have no rows, so widths are explicit
        return concat([x.reshape(-1, operation.groups, width) for x, width in pairs], axis=2).op("Flatten")

    def repeat(self, operation: operations.Repeat, x: Value) -> Value:
        if not operation.interleave:
            return concat([x] * operation.count, axis=-1)
        return x.take(self.scope.graph.constant(np.arange(operation.width).repeat(operation.count)), axis=-1)

    def get_parameter(self, operation: operations.GetParameter) -> Value:
        return self.scope.emit_parameter(self.dtype, operation.name)

    def normalize(self, operation: operations.Normalize, x: Value) -> Value:
        return emit_norm(self.scope, operation, x)

    def normalize_length(self, operation: operations.UnitNormalize, x: Value) -> Value:
        x = x.to(Type.FLOAT)
        return x / (x * x).reduce("Sum", 1).op("Sqrt").clip(low=1e-12)

    def run_custom_norm(self, operation: operations.CustomNorm, x: Value) -> Value:
        return (
            self.enter_scope(operation.name, dtype=Type.FLOAT).replay(operation.trace, x.to(Type.FLOAT))[0].to(x.dtype)
        )

    def apply_norm(self, norm: operations.NormOperation, x: Value) -> Value:
        return self.normalize(norm, x) if isinstance(norm, operations.Normalize) else self.run_custom_norm(norm, x)

    def call(self, operation: operations.Subtrace, x: Value) -> Value:
        return self.enter_scope(operation.name).replay(operation.trace, x)[0]

    def run_sublayer(self, operation: operations.RunSublayer, x: Value) -> Value:
        state, name = self.state, join_names(self.name, operation.name)
        self.scope.graph.scope, dtype, is_pruned = name, self.scope.job.get_dtype(name), x.pruned is x
        # Parity checks can replace this Identity's input; onnxruntime removes the node at load.
        x = state.add_tap(f"{name}.input", x.to(dtype).op("Identity"), is_pruned)
        # An attention weight of 0 does not mask a NaN in the padding. Zeroing the input takes one node, but only
        # suffices if no later operation can turn zeros into NaN.
        attentions = operation.trace.find_operations(operations.Attend, name)
        zeroes_keys = bool(attentions) and may_produce_nan(operation.trace)
        if not zeroes_keys and any(
            state.kernels[key].operator != GROUP_QUERY_OPERATOR and not attend.pattern.cross
            for key, attend in attentions.items()
        ):
            x = state.attention_context.layout.zero_padding(x)
        return self.enter_scope(operation.name, dtype=dtype, zeroes_keys=zeroes_keys).replay(operation.trace, x)[0]

    def attend(self, operation: operations.Attend, *inputs: Value) -> Value:
        inner, state = self.enter_scope(operation.name, prunes=False), self.state
        operator, past = state.kernels[inner.name].operator, state.pasts.get(inner.name)
        pair = None if past is None else (past[0], past[1])
        attention = Attention(
            inner.scope, operation, operator, state.attention_context, pair, inner.apply_norm, self.zeroes_keys
        )
        y = attention.emit([x.to(self.dtype) for x in inputs])
        if attention.present and past:
            state.presents[inner.name] = attention.present
        return y

    def convolve(self, operation: operations.CausalConv, x: Value) -> Value:
        inner, state = self.enter_scope(operation.name), self.state
        (past,) = state.pasts.get(inner.name) or (None,)
        y, present = emit_causal_conv(inner.scope, operation, x.to(self.dtype), state.attention_context.layout, past)
        if present:
            state.presents[inner.name] = (present,)
        return y

    def run_experts(self, operation: operations.RunExperts, x: Value, logits: Value) -> Value:
        def run_expert(scope: Scope, rows: Value) -> Value:
            return replace(self, scope=scope).replay(operation.expert, rows)[0].to(self.dtype)

        fixed_shapes = isinstance(self.state.attention_context.layout, DecodeLayout)
        return emit_experts(self.scope, operation, x.to(self.dtype), logits, run_expert, fixed_shapes)

    def look_up(self, operation: operations.Lookup, ids: Value | None = None) -> Value:
        attention_context, job, graph = self.state.attention_context, self.scope.job, self.scope.graph
        if ids is not None:
            matrix = f"{attention_context.stack.token_table}.weight"
            return emit_lookup(Scope(job, graph), matrix, ids, job.get_dtype("embedding")).to(self.dtype)
        ids = (
            attention_context.positions
            if operation.name == "positions"
            else self.state.token_types or graph.constant(0)
        )
        return self.scope.emit_parameter(self.dtype, f"{operation.name}.weight").take(ids + operation.offset)

    def encode_positions(self, operation: operations.Sinusoid) -> Value:
        attention_context = self.state.attention_context
        table = build_sinusoid_table(operation, attention_context.stack.max_positions)
        return self.scope.store_tensor(f"{self.scope.prefix}sinusoids", table, self.dtype).take(
            attention_context.positions
        )

    def drop_out(self, operation: operations.Dropout, x: Value) -> Value:
        return x

    def cast_to_stream(self, operation: operations.CastToStream, x: Value) -> Value:
        return x.to(self.state.stream_dtype)

    def tap(self, operation: operations.Tap, x: Value) -> Value:
        if operation.name.endswith(".sum"):  # a norm may fuse this sum
            return x
        return self.state.add_tap(join_names(self.name, operation.name), x, x.pruned is x)


def _is_residual_sum(trace: Trace, call: Call) -> bool:
    is_sum = isinstance(call.operation, operations.Arithmetic) and call.operation.operator == "add"
    return is_sum and any(
        isinstance(consumer.operation, operations.Tap) for consumer in trace.consumers[call.outputs[0]]
    )
