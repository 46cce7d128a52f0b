"""The causal convolution primitive, as a sum of shifted products, which does not require cuDNN."""

import numpy as np

from blockspec.ops.operations import CausalConv
from blockspec.weights import Tensor
from blockspec_onnx.graph import END, Value, concat
from blockspec_onnx.scope import Scope
from blockspec_onnx.tokens import DecodeLayout, PaddedLayout, TokenLayout


def emit_causal_conv(
    scope: Scope, conv: CausalConv, x: Value, layout: TokenLayout, past: Value | None
) -> tuple[Value, Value | None]:
    """Return the output and, if a `past` state of [batch, kernel_size - 1, width] is given, the next state."""
    history_length, grid, present = conv.kernel_size - 1, layout.to_grid(x), None
    if past is None:
        window = grid.op("Pad", scope.graph.build_int_vector([0, history_length, 0, 0, 0, 0]))
    else:
        assert isinstance(layout, PaddedLayout | DecodeLayout)
        # A row with no earlier tokens starts from zeros, whatever its state holds.
        has_past = layout.memoize("has past", lambda: ~layout.past_lengths.equals(0).unsqueeze(2))
        window = concat([past.where(has_past, 0), grid], axis=1)
        if isinstance(layout, PaddedLayout):  # padding is at the end of each row, and must not enter the state
            indices = (layout.token_counts + scope.graph.constant(np.arange(history_length))).unsqueeze(2)
            present = window.op("GatherElements", indices.expand(1, 1, conv.width), axis=1)
        else:
            present = window.slice(1, 1)
    weight = scope.read_tensor("weight")
    taps = Tensor((conv.kernel_size, conv.width), lambda start, stop: weight.read()[:, 0, start:stop].T)
    stored_taps = scope.store_tensor(f"{scope.prefix}taps", taps, x.dtype)
    terms = [
        window.slice(1, tap, tap - history_length or END) * stored_taps.take(tap) for tap in range(conv.kernel_size)
    ]
    y = layout.from_grid(sum(terms[1:], terms[0]), conv.width)
    return y + (scope.emit_parameter(x.dtype, "bias") if conv.bias else 0), present
