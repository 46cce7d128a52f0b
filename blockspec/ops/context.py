"""What a `forward` inherits from the layer and the stack around it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from blockspec.ops.positions import Alibi, Buckets, Rotary
from blockspec.ops.trace import Parameter

# (heads, head_dim, the trailing channels of each head to rotate or None for the spec's fraction) -> the encoding
type PositionResolver = Callable[[int, int, int | None], tuple[Rotary | None, Alibi | Buckets | None]]


@dataclass(frozen=True)
class Initializer:
    type: str  # normal, xavier or depth_scaled
    std: float
    gain: float = 1.0  # DeepNorm's, on a sublayer's matrices
    output_gain: float = 1.0  # on the matrices that a sublayer ends with

    def create_matrix(self, outputs: int, inputs: int, scaled: bool = True) -> Parameter:
        std = math.sqrt(2 / (inputs + outputs)) if self.type == "xavier" else self.std
        return Parameter((outputs, inputs), std * self.gain if scaled else std)

    def create_table(self, rows: int, width: int) -> Parameter:
        return Parameter((rows, width), self.std)


@dataclass(frozen=True)
class TraceContext[Norm]:
    initializer: Initializer
    norm: Norm  # the default for `ops.normalize`
    d_model: int
    causal: bool
    memory_width: int = 0  # the encoder's d_model, in a decoder that has one
    resolve_positions: PositionResolver | None = None
    allows_mixing: bool = False
