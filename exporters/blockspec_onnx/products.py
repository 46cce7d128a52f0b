"""Matrix products and table lookups, on float or quantised weights."""

from collections.abc import Sequence
from itertools import groupby

from blockspec.ops.operations import Linear
from blockspec_onnx.graph import Type, Value, concat
from blockspec_onnx.quantized import QuantizedMatrices
from blockspec_onnx.scope import Scope, StackedScope


def emit_linears(scope: Scope, x: Value, linears: Sequence[Linear]) -> Value:
    """Emit x Wᵀ + b on [tokens, width] as one product with concatenated outputs. All or no `linears` have a bias."""
    bias = scope.emit_parameter(x.dtype, *(f"{linear.name}.bias" for linear in linears)) if linears[0].bias else None
    return emit_product(scope, x, [f"{linear.name}.weight" for linear in linears], bias)


def emit_product(scope: Scope, x: Value, matrices: list[str], bias: Value | None) -> Value:
    """Gemm reads `matrices` in checkpoint layout, so export transposes nothing and tied weights are stored once."""
    if isinstance(scope, StackedScope):
        if scope.get_expert_scope(0).is_quantized(matrices[0]):
            prefixes = [scope.get_expert_scope(index).prefix for index in range(scope.expert_count)]
            stack = QuantizedMatrices(
                scope, [[prefix + name for name in matrices] for prefix in prefixes], scope.select_experts
            )
            return (
                stack.multiply_per_row(x) + (bias or 0)
                if scope.shared_expert_index is None
                else stack.multiply(x, bias)
            )
        if scope.shared_expert_index is None:
            return (scope.emit_parameter(x.dtype, *matrices) @ x.unsqueeze(2)).squeeze(2) + (bias or 0)
    elif any(map(scope.is_quantized, matrices)):
        return _emit_quantized_product(scope, x, matrices, bias)
    product = x.op("Gemm", scope.emit_parameter(x.dtype, *matrices), transB=1)
    return product + (bias or 0)  # the CPU's Gemm is 1.5 times slower with a fused bias


def _emit_quantized_product(scope: Scope, x: Value, matrices: list[str], bias: Value | None) -> Value:
    """Emit a separate product for each quantisation format among `matrices`, and for each vocabulary partition."""
    quantized = scope.job.quantized
    assert quantized is not None
    groups = [list(names) for _, names in groupby(matrices, lambda name: quantized.formats.get(scope.prefix + name))]
    groups = [[piece] for piece in quantized.partitions.get(matrices[0], ())] or groups
    if len(groups) > 1:
        return concat([emit_product(scope, x, names, None) for names in groups], axis=1) + (bias or 0)
    return QuantizedMatrices(scope, [[scope.prefix + name for name in matrices]]).multiply(x, bias)


def emit_lookup(root: Scope, matrix: str, ids: Value, dtype: Type) -> Value:
    """Gather the rows `ids` of the table whose full name is `matrix`."""
    quantized = root.job.quantized
    if quantized is None or not root.is_quantized(matrix):
        return root.emit_parameter(dtype, matrix).take(ids)
    if matrix not in quantized.partitions:
        return QuantizedMatrices(root, [[matrix]]).emit_lookup(ids, dtype)
    common, rare = quantized.partitions[matrix]
    common_count = quantized.float_weights[common].shape[0]
    common_rows = emit_lookup(root, common, ids.clip(high=common_count - 1), dtype)
    rare_rows = emit_lookup(root, rare, (ids - common_count).clip(low=0), dtype)
    return common_rows.where((ids < common_count).unsqueeze(1), rare_rows)
