"""The layouts of a batch's tokens inside a graph.

Position-wise layers work on [tokens, width]. For attention each row is compacted: non-padding tokens come first, in
order, so that a token's index is its position. Caches are compacted in the same way, which lets a fused operator
that requires right padding accept any mask.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from blockspec_onnx.graph import Graph, Type, Value

QUERY_BLOCK = 512  # a longer row attends in blocks of this many queries, so its scores take memory linear in length


@dataclass
class QueryBlock:
    """A range of one row's queries, and the range of keys that they can see. Each bound is int64[1]."""

    query_start: Value
    query_stop: Value
    key_start: Value
    key_stop: Value


@dataclass
class AttentionView:
    """The tokens as attention reads them: [batch, new, ...]."""

    arrange: Callable[[Value], Value]  # maps [tokens, width] to this view
    length: Value | None = None  # set if the view is one whole row, which has no padding
    block: QueryBlock | None = None  # set if only part of that row attends


@dataclass
class TokenLayout(ABC):
    graph: Graph
    batch_size: Value  # int64[1]
    new_length: Value  # int64[1]
    total_length: Value  # int64[1]: the keys that attention is given, cached ones and padding included
    memo: dict[object, Value] = field(default_factory=dict, init=False)  # values that layers share

    source_indices: Value = field(init=False)  # [tokens]: each token's index in the flattened input
    output_slots: Value = field(init=False)  # [batch, new]: each input token's index in this layout
    positions: Value = field(init=False)  # [tokens]: preceding non-padding tokens in the row; 0 for padding
    row_lengths: Value = field(init=False)  # [batch, 1]: non-padding tokens, cached ones included; at least 1
    query_indices: Value = field(init=False)  # [batch or 1, new]: each query's index among the keys

    def memoize(self, key: object, emit_value: Callable[[], Value]) -> Value:
        if key not in self.memo:
            with self.graph.emit_into(self.graph.root):
                self.memo[key] = emit_value()
        return self.memo[key]

    @cached_property
    def columns(self) -> Value:
        return self.graph.arange(self.new_length).unsqueeze(0)

    @cached_property
    def row_starts(self) -> Value:
        return (self.graph.arange(self.batch_size) * self.new_length).unsqueeze(1)

    def gather(self, x: Value, *width: int) -> Value:
        """Gather `x`, which is [batch, new, ...] in input order, into this layout."""
        return x.reshape(-1, *width).take(self.source_indices)

    def to_grid(self, x: Value) -> Value:
        return x.reshape(self.batch_size, self.new_length, -1)

    def from_grid(self, x: Value, width: int) -> Value:
        return x.reshape(-1, width)

    def attend(self, attention: Callable[[AttentionView], Value], width: int, dtype: Type) -> Value:
        return self.from_grid(attention(AttentionView(self.to_grid)), width)

    @abstractmethod
    def zero_padding(self, x: Value) -> Value:
        """Return `x` with zeros at padding, where kernels may leave arbitrary values."""


def compute_compacted_indices(mask: Value, columns: Value) -> Value:
    """Return each token's index after a row's non-padding tokens are moved ahead of its padding."""
    cumulative_counts = mask.cumsum(1)
    return (cumulative_counts - 1).where(mask.to(Type.BOOL), mask.reduce("Sum", 1) + columns - cumulative_counts)


def invert_permutation(permutation: Value, identity: Value) -> Value:
    return permutation.op("ScatterElements", permutation, identity, axis=-1)


class PaddedLayout(TokenLayout):
    """Every row keeps its full width, with the padding moved to its end. No shape is data-dependent."""

    def __init__(self, inputs: Value, mask: Value) -> None:
        super().__init__(mask.graph, inputs.size(0), inputs.size(1), mask.size(1))
        new_mask = mask.slice(1, self.total_length - self.new_length)
        count, length = new_mask.reduce("Sum", 1), mask.reduce("Sum", 1)
        self.past_lengths, self.token_counts = length - count, count
        self.row_lengths = length.clip(low=1)  # kernels require one token, so an empty row counts its first
        self.new_counts = self.row_lengths - self.past_lengths
        self.output_slots = compute_compacted_indices(new_mask, self.columns) + self.row_starts
        self.source_indices = invert_permutation(
            self.output_slots.reshape(-1), self.graph.arange(self.batch_size * self.new_length)
        )
        self.query_indices = self.past_lengths + self.columns
        self.is_token = (self.columns < count).reshape(-1, 1)
        self.positions = self.query_indices.reshape(-1).where(self.is_token.squeeze(1), 0)

    def zero_padding(self, x: Value) -> Value:
        return x.where(self.is_token, 0)


class DecodeLayout(TokenLayout):
    """One non-padding token for each row, after `past_lengths` cached ones. Device-only, as CUDA graphs require."""

    def __init__(self, past_lengths: Value, capacity: Value) -> None:
        super().__init__(past_lengths.graph, past_lengths.size(0), past_lengths.graph.constant([1]), capacity)
        self.positions = past_lengths
        self.past_lengths = self.query_indices = past_lengths.unsqueeze(1)
        self.row_lengths = self.past_lengths + 1

    def gather(self, x: Value, *width: int) -> Value:
        return x

    def to_grid(self, x: Value) -> Value:
        return x.unsqueeze(1)

    def zero_padding(self, x: Value) -> Value:
        return x


class PackedLayout(TokenLayout):
    """Only non-padding tokens, row after row. Attention runs on one row at a time, or on re-padded rows."""

    def __init__(self, inputs: Value, mask: Value, row_by_row: bool) -> None:
        super().__init__(mask.graph, inputs.size(0), inputs.size(1), inputs.size(1))
        self.row_by_row = row_by_row
        is_empty = mask.reduce("Sum", 1).equals(0)
        kept_mask = mask + (is_empty & self.columns.equals(0)).to(Type.INT64)  # an empty row counts its first token
        self.source_indices = kept_mask.reshape(-1).op("NonZero").squeeze(0)
        self.is_token = self.gather(mask, 1).to(Type.BOOL)
        self.row_lengths = kept_mask.reduce("Sum", 1)
        self.stops = self.row_lengths.cumsum(0)
        self.starts = self.stops - self.row_lengths
        rank = (kept_mask.cumsum(1) - 1).clip(low=0)
        self.output_slots, self.positions, self.query_indices = self.starts + rank, self.gather(rank), self.columns
        self.padding_indices = (self.starts + self.columns).op("Min", self.stops - 1)
        self.unpadding_indices = self.gather(rank + self.row_starts)

    def to_grid(self, x: Value) -> Value:
        return x.take(self.padding_indices)

    def from_grid(self, x: Value, width: int) -> Value:
        return x.reshape(-1, width).take(self.unpadding_indices)

    def attend(self, attention: Callable[[AttentionView], Value], width: int, dtype: Type) -> Value:
        if not self.row_by_row:
            return super().attend(attention, width, dtype)

        def attend_row(row: Value) -> Value:
            start, stop = self.starts.take(row), self.stops.take(row)
            return attention(AttentionView(lambda x: x.slice(0, start, stop).unsqueeze(0), stop - start)).squeeze(0)

        return self.graph.emit_concat_loop(self.batch_size, attend_row, dtype)

    def zero_padding(self, x: Value) -> Value:
        return x
