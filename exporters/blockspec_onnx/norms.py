"""LayerNorm and RMSNorm. Every variant accumulates in fp32."""

import numpy as np

from blockspec.ops.operations import Normalize
from blockspec.weights import Tensor
from blockspec_onnx.graph import MICROSOFT, Type, Value
from blockspec_onnx.scope import Scope, StackedScope


def emit_norm(scope: Scope, norm: Normalize, x: Value) -> Value:
    scope = scope.get_child(norm.name)
    gain = scope.emit_parameter(x.dtype, "weight", offset=norm.gain_offset) if norm.weight else None
    bias = scope.emit_parameter(x.dtype, "bias") if norm.bias else None
    if len(norm.shape) == 1 and not isinstance(scope, StackedScope):  # fused operators take one gain for all rows
        return _emit_fused_norm(scope, norm, x, gain, bias)
    return _emit_fused_norm(scope, norm, x, None, None) * (gain or 1) + (bias or 0)


def _emit_fused_norm(scope: Scope, norm: Normalize, x: Value, gain: Value | None, bias: Value | None) -> Value:
    if norm.rms and scope.is_portable:
        fp32 = x.to(Type.FLOAT)
        y = (fp32 / ((fp32 * fp32).reduce("Mean", -1) + norm.eps).op("Sqrt")).to(x.dtype)
        return y * (gain or 1) + (bias or 0)
    gain = gain or scope.store_tensor(f"ones.{norm.shape[-1]}", Tensor.from_array(np.ones(norm.shape[-1])), x.dtype)
    fused_bias, added_bias = (None, bias) if norm.rms else (bias, None)
    if scope.is_cuda and x.addends:  # on the CPU, the Skip operators are slower than a separate Add
        operator = "SkipSimplifiedLayerNormalization" if norm.rms else "SkipLayerNormalization"
        y, mean, inverse_std, residual_sum = scope.graph.emit_node(
            operator, *x.addends, gain, fused_bias, outputs=4, epsilon=norm.eps, domain=MICROSOFT
        )
        mean.ir.name = inverse_std.ir.name = ""
        x.ir, x.addends = residual_sum.ir, None
    else:
        y = x.op("RMSNormalization" if norm.rms else "LayerNormalization", gain, fused_bias, epsilon=norm.eps)
    return y + (added_bias or 0)
