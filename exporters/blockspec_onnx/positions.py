"""Positions and masks: rotary tables, sinusoids and the additive attention bias."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from blockspec.ops.operations import Sinusoid
from blockspec.ops.positions import Alibi, Buckets, Pattern, Rotary
from blockspec.plan.structure import Stack
from blockspec.weights import Array, Tensor, concatenate
from blockspec_onnx.graph import MICROSOFT, Type, Value, concat
from blockspec_onnx.scope import Scope
from blockspec_onnx.tokens import QUERY_BLOCK, AttentionView, QueryBlock, TokenLayout

# Low enough to give 0 after softmax. Scores that could reach the fp16 value are computed in fp32.
MASK_VALUES = {Type.FLOAT: -1e30, Type.BFLOAT16: -1e30, Type.FLOAT16: -65504.0}
EXTRA_TABLE_ROWS = 256  # GroupQueryAttention requires a rotary table row for each mask column, padding included
KEY_RUN_LENGTH = 32  # consecutive keys whose relative biases are gathered together; Gather is slow on scalars


def _compute_angles(frequencies: tuple[float, ...], start: int, stop: int) -> Array:
    return np.arange(start, stop, dtype=np.float32)[:, None] * np.asarray(frequencies, np.float32)


def build_sinusoid_table(plan: Sinusoid, length: int) -> Tensor:
    def compute_rows(start: int, stop: int) -> Array:
        angles = _compute_angles(plan.frequencies, start, stop)
        return np.stack([np.sin(angles), np.cos(angles)], axis=2 if plan.interleaved else 1).reshape(stop - start, -1)

    return Tensor((length, 2 * len(plan.frequencies)), compute_rows)


@dataclass
class AttentionContext:
    """The token layout, positions and masks that a stack's attention layers share."""

    scope: Scope  # the stack's
    stack: Stack
    layout: TokenLayout
    positions: Value  # [tokens]
    has_default_positions: bool  # whether each position is the count of preceding non-padding tokens
    pair_mask: Value | None  # [batch, new, total], compacted on both axes
    memory_mask: Value | None  # boolean, [batch, encoder length]

    @property
    def table_length(self) -> int:
        return self.stack.max_positions + EXTRA_TABLE_ROWS

    def emit_rotary_tables(self, rotary: Rotary, dtype: Type) -> list[Value]:
        """Return cos and sin, [positions, pairs]. LongRoPE's long table follows its short one."""
        length = self.table_length
        digest = hashlib.sha256(repr((rotary.frequencies, rotary.long_frequencies, rotary.magnitude, length)).encode())

        def build_table(trig_function: np.ufunc, frequencies: tuple[float, ...]) -> Tensor:
            return Tensor(
                (length, len(frequencies)),
                lambda start, stop: rotary.magnitude * trig_function(_compute_angles(frequencies, start, stop)),
            )

        frequency_sets = [rotary.frequencies, *([rotary.long_frequencies] if rotary.long_frequencies else [])]
        return [
            self.scope.store_tensor(
                f"rotary.{digest.hexdigest()[:12]}.{trig_function.__name__}",
                concatenate([build_table(trig_function, frequencies) for frequencies in frequency_sets]),
                dtype,
            )
            for trig_function in (np.cos, np.sin)
        ]

    def emit_table_indices(self, rotary: Rotary) -> Value:
        """Return each token's row index in the rotary tables, [tokens, 1]."""
        layout, positions = self.layout, self.positions.unsqueeze(1)
        if rotary.switch is None:
            return positions
        grid = layout.to_grid(positions)
        is_long = (~(grid.squeeze(2) < rotary.switch)).any().unsqueeze(2)
        return layout.from_grid(grid + is_long.to(Type.INT64) * self.table_length, 1)

    def rotate(self, x: Value, heads: int, head_dim: int, rotary: Rotary, view: AttentionView) -> Value:
        """Apply `rotary` to `x`, [batch, new, heads * head_dim]."""
        rows = view.arrange(self.layout.memoize(("rows", rotary), lambda: self.emit_table_indices(rotary))).squeeze(2)
        cos, sin = self.emit_rotary_tables(rotary, x.dtype)
        if not self.scope.is_portable and rotary.start == 0:
            settings = {
                "interleaved": int(rotary.interleaved),
                "num_heads": heads,
                "rotary_embedding_dim": rotary.width,
            }
            return x.op("RotaryEmbedding", rows, cos, sin, domain=MICROSOFT, **settings)
        widths = {"before": rotary.start, "rotated": rotary.width, "after": head_dim - rotary.start - rotary.width}
        widths = {name: width for name, width in widths.items() if width}
        segments = dict(zip(widths, x.reshape(0, 0, heads, head_dim).split(list(widths.values())), strict=True))
        pair_count = rotary.width // 2
        cos, sin = (
            trig_function.take(rows).unsqueeze(2, 4) if rotary.interleaved else trig_function.take(rows).unsqueeze(2)
            for trig_function in (cos, sin)
        )
        if rotary.interleaved:
            a, b = segments["rotated"].reshape(0, 0, heads, pair_count, 2).split([1, 1])
        else:
            a, b = segments["rotated"].split([pair_count, pair_count])
        segments["rotated"] = concat([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(0, 0, heads, rotary.width)
        return concat(list(segments.values()), axis=-1).reshape(0, 0, -1)

    def requires_bias(self, pattern: Pattern) -> bool:
        """Return whether `pattern` needs an explicit bias, beyond causal, window and padding masking."""
        return any(setting is not None for setting in (pattern.bias, pattern.chunk, pattern.radius, self.pair_mask))

    @property
    def has_long_rows(self) -> bool:
        return self.stack.max_positions > QUERY_BLOCK

    def emit_bias(self, pattern: Pattern, dtype: Type) -> Value:
        """Return the additive bias of the scores: [batch or 1, heads or 1, new, total]."""
        return self.layout.memoize((pattern, dtype), lambda: self._build_bias(pattern, dtype, None, padded=True))

    def emit_with_bias(
        self, pattern: Pattern, dtype: Type, view: AttentionView, use_bias: Callable[[Value], Value]
    ) -> Value:
        """Call `use_bias` with the bias of `view`. Single-block rows share one bias; the longest uses it unsliced."""
        if view.length is None:
            return use_bias(self.emit_bias(pattern, dtype))
        if view.block is not None:
            return use_bias(self._build_bias(pattern, dtype, view.block))
        layout, graph = self.layout, self.layout.graph
        size, shared_block = layout.new_length, None
        if self.has_long_rows:
            size, zero = (
                layout.memoize("bias size", lambda: layout.new_length.clip(high=QUERY_BLOCK)),
                graph.constant([0]),
            )
            shared_block = QueryBlock(zero, size, zero, size)
        bias = layout.memoize(("row bias", pattern, dtype), lambda: self._build_bias(pattern, dtype, shared_block))
        slice_bounds = [graph.build_int_vector(bounds) for bounds in ([0, 0], [view.length] * 2, [2, 3])]
        return graph.emit_if(
            view.length.equals(size), lambda: [use_bias(bias)], lambda: [use_bias(bias.op("Slice", *slice_bounds))]
        )[0]

    def emit_has_visible_key(self, pattern: Pattern) -> Value | None:
        """Return [batch, new or 1, 1]: false for a query whose keys are all masked, whose output must be zero."""
        if not pattern.cross and self.pair_mask is None:
            return None

        def emit_visibility() -> Value:
            allowed = self._emit_allowed_mask(pattern, *self._get_indices(None), padded=True)
            assert allowed is not None
            return allowed.any().squeeze(1)

        return self.layout.memoize(("sees", pattern), emit_visibility)

    def _get_indices(self, block: QueryBlock | None) -> tuple[Value, Value]:
        """Query indices, [batch or 1, 1, queries, 1], and key indices, [keys], of `block` or else of the batch."""
        layout, graph = self.layout, self.layout.graph
        if block is None:
            return layout.query_indices.unsqueeze(1, 3), layout.memoize(
                "keys", lambda: graph.arange(layout.total_length)
            )
        queries = graph.arange(block.query_stop, block.query_start).unsqueeze(0, 1, 3)
        return queries, graph.arange(block.key_stop, block.key_start)

    def _emit_allowed_mask(self, pattern: Pattern, query: Value, key: Value, padded: bool) -> Value | None:
        if pattern.cross and self.memory_mask is not None:
            return self.memory_mask.unsqueeze(1, 2)
        conditions = []
        if pattern.causal:
            conditions.append(key <= query)
        elif padded:
            conditions.append(
                (key < self.layout.row_lengths.unsqueeze(2, 3)) | key.equals(query)
            )  # no row is fully masked
        if pattern.window is not None:
            conditions.append(query - pattern.window < key)
        if pattern.radius is not None:
            conditions.append((key - query).op("Abs") <= pattern.radius)
        if pattern.chunk is not None:
            conditions.append((key / pattern.chunk).equals(query / pattern.chunk))
        if self.pair_mask is not None:
            conditions.append(self.pair_mask.unsqueeze(1))
        allowed = None
        for condition in conditions:
            allowed = condition if allowed is None else allowed & condition
        return allowed

    def _build_bias(self, pattern: Pattern, dtype: Type, block: QueryBlock | None, padded: bool = False) -> Value:
        graph, (query, key) = self.layout.graph, self._get_indices(block)
        allowed = self._emit_allowed_mask(pattern, query, key, padded)
        if isinstance(pattern.bias, Alibi):
            slopes = graph.constant(-np.asarray(pattern.bias.slopes)[:, None, None], Type.FLOAT)
            bias = (key - query).op("Abs").to(Type.FLOAT) * slopes
        elif isinstance(pattern.bias, Buckets):
            start, stop = (None, self.layout.total_length) if block is None else (block.key_start, block.key_stop)
            bias = self._emit_bucket_bias(pattern.bias, query, graph.arange(stop, start, KEY_RUN_LENGTH))
            bias = bias.slice(3, 0, stop if start is None else stop - start)
        else:
            bias = graph.constant(0, Type.FLOAT)
        if allowed is not None:
            bias = bias.where(allowed, MASK_VALUES[dtype])
        elif pattern.bias is None:
            sizes = (
                (self.layout.new_length, self.layout.total_length) if block is None else (query.size(2), key.size(0))
            )
            bias = bias.expand(1, 1, *sizes)
        return (bias.expand(1, 1, self.layout.new_length, 1) if pattern.cross else bias).to(dtype)

    def _emit_bucket_bias(self, buckets: Buckets, query: Value, first_keys: Value) -> Value:
        """Return [batch or 1, heads, queries, keys rounded up to KEY_RUN_LENGTH]. `first_keys` are the runs' starts."""
        graph, max_distance = self.layout.graph, buckets.reach
        table = self.scope.emit_parameter(Type.FLOAT, f"{buckets.table}.weight")
        head_count = self.scope.read_tensor(f"{buckets.table}.weight").shape[1]
        starts = np.arange(
            -max_distance - KEY_RUN_LENGTH, max_distance + 1
        )  # first keys' distances; the bias is constant beyond these
        distances = (graph.constant(starts[:, None]) + graph.constant(np.arange(KEY_RUN_LENGTH))).clip(
            -max_distance, max_distance
        )
        runs = table.transpose(1, 0).take(graph.constant(buckets.bucket).take(distances + max_distance), axis=1)
        offsets = graph.constant(len(starts) * np.arange(head_count)[:, None, None] - starts[0])
        return (
            runs.reshape(-1, KEY_RUN_LENGTH)
            .take((first_keys - query).clip(int(starts[0]), max_distance) + offsets)
            .reshape(0, 0, 0, -1)
        )
