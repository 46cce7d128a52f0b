"""State shared by the operations of one stack during emission."""

from dataclasses import dataclass, field

from blockspec.plan.kernels import Kernel
from blockspec_onnx.graph import Type, Value
from blockspec_onnx.positions import AttentionContext


@dataclass
class StackState:
    """Operations are keyed by depth, as `layers.3.attention`."""

    attention_context: AttentionContext
    kernels: dict[str, Kernel]
    stream_dtype: Type
    token_types: Value | None
    pasts: dict[str, tuple[Value, ...]]  # each operation's states; for cross-attention, the encoder's keys and values
    output_indices: Value | None  # the tokens whose outputs are needed; None for all
    presents: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    taps: dict[str, tuple[Value, bool]] = field(default_factory=dict)  # name: (value, is_pruned)

    def prune(self, x: Value) -> Value:
        """Return the rows `output_indices` of `x`."""
        assert self.output_indices is not None
        if x.pruned is None:
            x.pruned = x.take(self.output_indices)
            x.pruned.pruned = x.pruned
        return x.pruned

    def add_tap(self, name: str, x: Value, is_pruned: bool) -> Value:
        self.taps[name] = x, is_pruned
        return x
