"""The attention primitive, emitted with the operator that the Plan selected."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from blockspec.ops.operations import Attend, Normalize, NormOperation
from blockspec.plan.kernels import GROUP_QUERY_OPERATOR, STANDARD_OPERATOR
from blockspec_onnx.activations import apply_softcap
from blockspec_onnx.graph import MICROSOFT, Type, Value, concat
from blockspec_onnx.positions import AttentionContext
from blockspec_onnx.scope import Scope
from blockspec_onnx.tokens import QUERY_BLOCK, AttentionView, DecodeLayout, PaddedLayout, QueryBlock

KeyValuePair = tuple[Value, Value]  # keys and values, [batch, kv_heads, length, width]
type ApplyNorm = Callable[[NormOperation, Value], Value]


def split_heads(x: Value, heads: int) -> Value:
    return x.reshape(0, 0, heads, -1).transpose(0, 2, 1, 3)


def clip_qkv(x: Value, plan: Attend) -> Value:
    return x if plan.clip is None else x.clip(-plan.clip, plan.clip)


def normalize_heads(x: Value, norm: NormOperation | None, apply_norm: ApplyNorm) -> Value:
    """Apply `norm` to each head of `x`, [batch, new, heads * head_dim]. A custom norm requires a 2-D input."""
    if norm is None:
        return x
    if isinstance(norm, Normalize):
        return apply_norm(norm, x.reshape(0, 0, -1, norm.shape[-1])).reshape(0, 0, -1)
    return apply_norm(norm, x.reshape(-1, norm.shape[-1])).op("Reshape", x.op("Shape"))


def prepare_memory(plan: Attend, k: Value, v: Value, apply_norm: ApplyNorm) -> KeyValuePair:
    """Return cross-attention's keys and values from `k` and `v`, which are [batch, length, width]."""
    k, v = clip_qkv(normalize_heads(k, plan.k_norm, apply_norm), plan), clip_qkv(v, plan)
    return split_heads(k, plan.kv_heads), split_heads(v, plan.kv_heads)


@dataclass
class Attention:
    scope: Scope
    plan: Attend
    operator: str
    attention_context: AttentionContext
    past: KeyValuePair | None  # the cache, or for cross-attention the encoder's keys and values
    apply_norm: ApplyNorm
    zeroes_keys: bool
    present: KeyValuePair | None = None

    def emit(self, inputs: list[Value]) -> Value:
        """Map `inputs` (q, k and v; for cross-attention, only q) to [tokens, heads * value_dim]."""
        plan = self.plan
        if (split := inputs[0].split_from) and list(map(id, split[1])) == list(map(id, inputs)):
            inputs = [split[0]]  # GroupQueryAttention accepts packed QKV

        def attend_view(view: AttentionView) -> Value:
            y = self.attend([view.arrange(x) for x in inputs], view)
            has_visible_key = self.attention_context.emit_has_visible_key(plan.pattern)
            return y if has_visible_key is None else y.where(has_visible_key, 0)

        return self.attention_context.layout.attend(attend_view, plan.heads * plan.value_dim, inputs[0].dtype)

    @property
    def fuses_rotary(self) -> bool:
        """Whether GroupQueryAttention can apply the rotation itself."""
        plan, rotary = self.plan, self.plan.rotary
        if (
            rotary is None
            or self.operator != GROUP_QUERY_OPERATOR
            or self.past is None
            or not self.attention_context.has_default_positions
        ):
            return False
        aligned = plan.head_dim % 16 == rotary.width % 16 == rotary.start == 0
        return aligned and rotary.switch is None and not plan.norm_after_rotary

    def prepare_query_or_key(self, x: Value, name: str, view: AttentionView) -> Value:
        """Normalise, clip and rotate `x`. `name` is "q" or "k"."""
        plan = self.plan
        heads, norm = (plan.heads, plan.q_norm) if name == "q" else (plan.kv_heads, plan.k_norm)
        x = clip_qkv(x if plan.norm_after_rotary else normalize_heads(x, norm, self.apply_norm), plan)
        if plan.rotary and not self.fuses_rotary:
            x = self.attention_context.rotate(x, heads, plan.head_dim, plan.rotary, view)
        x = normalize_heads(x, norm, self.apply_norm) if plan.norm_after_rotary else x
        if name == "q" and plan.temperature:
            step, strength = plan.temperature
            step_counts = view.arrange(((self.attention_context.positions + 1) / step).unsqueeze(1)).to(Type.FLOAT)
            x = x * ((step_counts + 1).op("Log") * strength + 1).to(x.dtype)
        return x

    def attend(self, projected: list[Value], view: AttentionView) -> Value:
        plan = self.plan
        if plan.pattern.cross and self.past:
            return self.attend_over_heads(self.prepare_query_or_key(projected[0], "q", view), *self.past, view)
        can_stay_packed = not (plan.q_norm or plan.clip or plan.temperature or (plan.rotary and not self.fuses_rotary))
        if self.operator == GROUP_QUERY_OPERATOR and len(projected) == 1 and can_stay_packed:
            return self.attend_grouped(projected[0], None, None, view)
        widths = [plan.heads * plan.head_dim, plan.kv_heads * plan.head_dim, plan.kv_heads * plan.value_dim]
        q, k, v = projected[0].split(widths) if len(projected) == 1 else projected
        q, k, v = self.prepare_query_or_key(q, "q", view), self.prepare_query_or_key(k, "k", view), clip_qkv(v, plan)
        if self.operator == GROUP_QUERY_OPERATOR:
            return self.attend_grouped(q, k, v, view)
        if self.zeroes_keys and isinstance(layout := self.attention_context.layout, PaddedLayout):
            k, v = (x.where(view.arrange(layout.is_token), 0) for x in (k, v))
        if (length := view.length) is None or not self.attention_context.has_long_rows:
            return self.attend_unblocked(q, k, v, view)
        return q.graph.emit_if(
            length <= QUERY_BLOCK,
            lambda: [self.attend_unblocked(q, k, v, view)],
            lambda: [self.attend_in_blocks(q, k, v, view, length)],
        )[0]

    def attend_in_blocks(self, q: Value, k: Value, v: Value, view: AttentionView, length: Value) -> Value:
        """Attend over one row of `length` tokens, giving each block of queries only the keys that it can see."""
        pattern = self.plan.pattern
        max_distance = min(filter(None, (pattern.window, pattern.radius, pattern.chunk)), default=None)

        def attend_block(index: Value) -> Value:
            start = index.unsqueeze(0) * QUERY_BLOCK
            stop = (start + QUERY_BLOCK).op("Min", length)
            key_start = q.graph.constant([0]) if max_distance is None else (start - max_distance).clip(low=0)
            key_stop = (
                stop if pattern.causal else length if max_distance is None else (stop + max_distance).op("Min", length)
            )
            keys, values = (x.slice(1, key_start, key_stop) for x in (k, v))
            block_view = replace(view, block=QueryBlock(start, stop, key_start, key_stop))
            return self.attend_unblocked(q.slice(1, start, stop), keys, values, block_view).squeeze(0)

        block_count = (length + (QUERY_BLOCK - 1)) / QUERY_BLOCK
        return q.graph.emit_concat_loop(block_count, attend_block, q.dtype).unsqueeze(0)

    def attend_unblocked(self, q: Value, k: Value, v: Value, view: AttentionView) -> Value:
        plan = self.plan
        if self.operator == STANDARD_OPERATOR and self.past is None:
            return self.attend_standard(q, k, v, view, q_num_heads=plan.heads, kv_num_heads=plan.kv_heads)
        k, v = split_heads(k, plan.kv_heads), split_heads(v, plan.kv_heads)
        if self.past is not None:
            self.present = k, v = self.append_to_cache(self.past[0], k), self.append_to_cache(self.past[1], v)
            if isinstance(layout := self.attention_context.layout, PaddedLayout):
                k, v = k.slice(2, 0, layout.total_length), v.slice(2, 0, layout.total_length)
        return self.attend_over_heads(q, k, v, view)

    def append_to_cache(self, past: Value, new: Value) -> Value:
        """Write each row's `new` entries after its non-padding `past` ones, growing the cache only if needed."""
        layout = self.attention_context.layout
        assert isinstance(layout, PaddedLayout | DecodeLayout)
        if isinstance(layout, PaddedLayout):
            extra_length = (layout.total_length - past.size(2)).clip(low=0)
            past = past.op("Pad", layout.graph.build_int_vector([0, 0, 0, 0, 0, 0, extra_length, 0]))
        if self.scope.is_portable:
            return past.op(
                "ScatterElements", layout.query_indices.unsqueeze(1, 3).op("Expand", new.op("Shape")), new, axis=2
            )
        return past.op("TensorScatter", new, layout.past_lengths.squeeze(1), axis=2)

    def attend_grouped(self, q: Value, k: Value | None, v: Value | None, view: AttentionView) -> Value:
        plan, attention_context, layout = self.plan, self.attention_context, self.attention_context.layout
        last_indices = layout.memoize("last", lambda: (layout.row_lengths - 1).squeeze(1).to(Type.INT32))
        total_length = layout.memoize("total", lambda: layout.total_length.squeeze(0).to(Type.INT32))
        counts = None
        if isinstance(layout, PaddedLayout) and self.past is not None:
            counts = layout.memoize("counts", lambda: layout.new_counts.squeeze(1).to(Type.INT32))
        rotary = plan.rotary if self.fuses_rotary else None
        y, present_k, present_v = layout.graph.emit_node(
            "GroupQueryAttention",
            *(q, k, v, *(self.past or (None, None)), last_indices, total_length),
            *(attention_context.emit_rotary_tables(rotary, q.dtype) if rotary else (None, None)),
            None,
            attention_context.emit_bias(plan.pattern, q.dtype)
            if attention_context.requires_bias(plan.pattern)
            else None,
            self.scope.emit_parameter(q.dtype, "sinks") if plan.sinks else None,
            *(None, None, None, None, counts),
            outputs=3,
            domain=MICROSOFT,
            num_heads=plan.heads,
            kv_num_heads=plan.kv_heads,
            scale=self.scale,
            causal=None if plan.pattern.causal else 0,
            local_window_size=plan.pattern.window,
            softcap=plan.softcap and float(plan.softcap),
            do_rotary=1 if rotary else None,
            rotary_interleaved=1 if rotary and rotary.interleaved else None,
        )
        self.present = present_k, present_v
        return y

    @property
    def scale(self) -> float:
        return float(self.plan.scale)

    def attend_standard(self, q: Value, k: Value, v: Value, view: AttentionView, **heads: int) -> Value:
        pattern = self.plan.pattern
        unpadded = view.length is not None or (pattern.causal and self.past is None)
        is_offset = pattern.causal and view.block is not None  # is_causal aligns the first query with the first key
        needs_no_bias = (
            unpadded and pattern.window is None and not self.attention_context.requires_bias(pattern) and not is_offset
        )
        causal = 1 if needs_no_bias and pattern.causal else None
        softcap = self.plan.softcap and float(self.plan.softcap)

        def emit_attention(bias: Value | None) -> Value:
            return q.op("Attention", k, v, bias, is_causal=causal, scale=self.scale, softcap=softcap, **heads)

        return (
            emit_attention(None)
            if needs_no_bias
            else self.attention_context.emit_with_bias(pattern, q.dtype, view, emit_attention)
        )

    def attend_over_heads(self, q: Value, k: Value, v: Value, view: AttentionView) -> Value:
        """`q` is [batch, new, heads * head_dim]; keys and values are [batch, kv_heads, total, width]."""
        q = split_heads(q, self.plan.heads)
        y = (
            self.attend_standard(q, k, v, view)
            if self.operator == STANDARD_OPERATOR
            else self.attend_unfused(q, k, v, view)
        )
        return y.transpose(0, 2, 1, 3).reshape(0, 0, -1)

    def attend_unfused(self, q: Value, k: Value, v: Value, view: AttentionView) -> Value:
        """Attend with MatMul and Softmax. Each group's queries form one matrix, so `k` and `v` are not repeated."""
        plan, new_length, total_length = self.plan, q.size(2), k.size(2)
        scores = (q * self.scale).reshape(0, plan.kv_heads, -1, plan.head_dim) @ k.transpose(0, 1, 3, 2)
        scores = apply_softcap(scores.reshape(0, plan.heads, new_length, total_length).to(Type.FLOAT), plan.softcap)
        scores = self.attention_context.emit_with_bias(plan.pattern, Type.FLOAT, view, lambda bias: scores + bias)
        if plan.sinks:
            sinks = (
                self.scope.emit_parameter(Type.FLOAT, "sinks").reshape(1, -1, 1, 1).expand(q.size(0), 1, new_length, 1)
            )
            weights = concat([scores, sinks], axis=3).op("Softmax").slice(3, 0, -1)
        else:
            weights = scores.op("Softmax")
        return (weights.to(v.dtype).reshape(0, plan.kv_heads, -1, total_length) @ v).reshape(
            0, plan.heads, new_length, -1
        )
