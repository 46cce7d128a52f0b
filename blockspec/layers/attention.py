"""Self-attention, latent attention and cross-attention."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, cast

from pydantic import BeforeValidator

from blockspec.fields import (
    Count,
    Dimension,
    Flag,
    Index,
    Positive,
    Scale,
    Section,
    SmallCount,
    define_field,
    parse_flag,
    resolve_scale,
)
from blockspec.layers.norm import Norm, QkNorm
from blockspec.layers.sublayer import Fact, Sublayer, Summary
from blockspec.ops import Ops, Symbol, Trace
from blockspec.ops.operations import Attend


class AttentionBias(Section):
    """Which of attention's projections have a bias."""

    qkv: Flag = define_field(True, "The query, key and value projections.")
    out: Flag = define_field(True, "The output projection.")

    @classmethod
    def expand_short_form(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"qkv": parse_flag(data), "out": parse_flag(data)}

    def to_short_form(self, written: dict[str, Any]) -> Any:
        return self.qkv if written == {"qkv": self.qkv, "out": self.qkv} else written


class QueryTemperature(Section):
    """Multiplies the query at position p by 1 + strength * ln(1 + floor((p + 1) / step))."""

    step: Count = define_field(8192, "Positions for each rise.")
    strength: Positive = define_field(0.1, "The size of the rise.")

    def to_short_form(self, written: dict[str, Any]) -> Any:
        return written or True


class Latent(Section):
    """Projects queries, keys and values through narrow, normalised latents."""

    q_rank: Dimension | None = define_field(
        None, "The query latent's width. Default: queries come straight from the input."
    )
    kv_rank: Dimension | None = define_field(None, "The key and value latent's width. Required.")
    rope_dim: Dimension | None = define_field(
        None, "The last channels of each head, which alone are rotated; all heads share that part of the key. Required."
    )
    value_dim: Dimension | None = define_field(None, "A value head's width. Default: head_dim - rope_dim.")
    eps: Positive | None = define_field(None, "The latent norms' eps. Default: that of `norm`.")


def _parse_optional_section(value: Any) -> Any:
    """`true` turns a section on with its defaults, and `false` turns it off."""
    try:
        return {} if parse_flag(value) else None
    except ValueError:
        return value


class CrossAttention(Sublayer):
    """Attention over the encoder's output. It inherits from `attention`, less windows and positions."""

    heads: SmallCount | None = define_field(None, "Query heads. Required.")
    kv_heads: SmallCount | None = define_field(None, "Key and value heads. Default: heads.")
    head_dim: SmallCount | None = define_field(None, "A head's width. Default: d_model / heads.")
    bias: AttentionBias = define_field(AttentionBias.model_construct(), "true, false, or `{qkv, out}`.")
    fused_qkv: Flag = define_field(True, "One matrix product for queries, keys and values. The function is the same.")
    score_scale: Scale | None = define_field(None, "Multiplies the scores. Default: 1 / sqrt(head_dim).")
    head_gain: Flag = define_field(False, "A learned gain on each head's output.")
    qk_norm: Annotated[QkNorm | None, BeforeValidator(_parse_optional_section)] = define_field(
        None, "true, a norm's type, or its settings."
    )
    qkv_clip: Positive | None = define_field(
        None, "Clips queries, keys and values to this size, before they are rotated."
    )
    softcap: Positive | None = define_field(None, "Bounds scores as softcap * tanh(score / softcap).")
    sinks: Flag = define_field(False, "A learned score for each head that joins the softmax and has no value.")

    def forward(self, ops: Ops, x: Symbol) -> Symbol:
        head_dim, kv_heads = self.get_head_dim(x.width), self.kv_heads or self.head_count

        def project_memory(ops: Ops, memory: Symbol) -> tuple[Symbol, Symbol]:
            return self._project_keys_and_values(ops, memory, kv_heads * head_dim, kv_heads * head_dim, self.bias.qkv)

        q = self._project_queries(ops, x, self.head_count * head_dim, self.bias.qkv)
        heads = ops.cross_attention(q, project_memory, self.head_count, **self._get_options(x.width))
        return self._project_output(ops, heads, x.width)

    @property
    def head_count(self) -> int:
        return self.heads or 1

    def get_head_dim(self, d_model: int) -> int:
        return self.head_dim or d_model // self.head_count

    def _project_queries(self, ops: Ops, x: Symbol, width: int, bias: bool) -> Symbol:
        return ops.linear(x, "q", width, bias, scaled_init=False, mergeable=self.fused_qkv)

    def _project_keys_and_values(
        self, ops: Ops, x: Symbol, key_width: int, value_width: int, bias: bool
    ) -> tuple[Symbol, Symbol]:
        k = ops.linear(x, "k", key_width, bias, scaled_init=False, mergeable=self.fused_qkv)
        return k, ops.linear(x, "v", value_width, bias, mergeable=self.fused_qkv)

    def _project_output(self, ops: Ops, heads: Symbol, d_model: int) -> Symbol:
        if self.head_gain:
            gain = ops.get_parameter("head_gain", (self.head_count,), init=1.0)
            heads = heads * ops.repeat(gain, heads.width // self.head_count, interleave=True)
        return ops.linear(heads, "out", d_model, self.bias.out)

    def _get_options(self, d_model: int) -> dict[str, Any]:
        options: dict[str, Any] = {"softcap": self.softcap, "sinks": self.sinks, "clip": self.qkv_clip}
        if self.score_scale is not None:
            options["scale"] = resolve_scale(self.score_scale, d_model)
        if norm := self.qk_norm:
            options |= {"qk_norm": norm.resolve(), "qk_norm_scope": norm.scope, "norm_after_rotary": norm.after_rope}
        return options

    def summarize(self, kind: str, trace: Trace) -> Summary:
        attend = trace.find_operations(Attend)[""]
        features = {"latent": attend.latent_width, "QK norm": attend.q_norm, "head gains": self.head_gain}
        details = (attend.describe_heads(), *attend.pattern.describe_limits(), *filter(features.get, features))
        if attend.pattern.cross:
            return Summary("Cross-attention", "CrossAttn", "cross-attention", details)
        return Summary("Attention", "Attn", "attention", details)

    def describe(self, kind: str, trace: Trace) -> Iterator[Fact]:
        return ((f"cross-attention {topic}", value) for topic, value in self._describe_heads(trace))

    def _describe_heads(self, trace: Trace) -> Iterator[Fact]:
        attend = trace.find_operations(Attend)[""]
        yield "heads", attend.heads
        yield "KV heads", "one per head" if attend.kv_heads == attend.heads else attend.kv_heads
        yield "head width", attend.head_dim
        if "q.weight" in trace.parameters:
            yield "QKV bias", self.bias.qkv
        yield "attention output bias", self.bias.out
        yield "fused QKV", self.fused_qkv
        yield "QK norm", attend.q_norm is not None
        if norm := attend.q_norm:
            each = "each head, with its own gain" if len(norm.shape) > 1 else "each head"
            yield "QK norm scope", each if norm.shape[-1] == attend.head_dim else "all heads together"
            yield "QK norm order", "after rotation" if attend.norm_after_rotary else "before rotation"
        yield "QKV clipping", attend.clip
        yield "score scale", "1/√head width" if attend.scale == 1 / math.sqrt(attend.head_dim) else attend.scale
        yield "score softcap", attend.softcap
        yield "attention sinks", self.sinks
        yield "head gains", self.head_gain


class Attention(CrossAttention):
    """Self-attention."""

    qkv_projection: Flag = define_field(True, "false attends over the input itself.")
    window: Count | None = define_field(None, "Causal: the keys that a query sees, itself included. Default: all.")
    radius: Index | None = define_field(None, "Bidirectional: the keys seen to each side. Default: all.")
    chunk: Count | None = define_field(None, "Attend only within consecutive chunks of this many tokens.")
    query_temperature: Annotated[QueryTemperature | None, BeforeValidator(_parse_optional_section)] = define_field(
        None, "Sharpens attention at later positions."
    )
    latent: Latent | None = define_field(None, "Multi-head latent attention.")

    def forward(self, ops: Ops, x: Symbol) -> Symbol:
        options = self._get_options(x.width)
        options |= {"window": self.window, "radius": self.radius, "chunk": self.chunk}
        if temperature := self.query_temperature:
            options["temperature"] = temperature.step, temperature.strength
        if latent := self.latent:
            options |= {"rope_dim": latent.rope_dim, "latent_width": (latent.kv_rank or 0) + (latent.rope_dim or 0)}
        q, k, v = self._project_inputs(ops, x)
        return self._project_output(ops, ops.attention(q, k, v, self.head_count, **options), x.width)

    def _project_inputs(self, ops: Ops, x: Symbol) -> tuple[Symbol, Symbol, Symbol]:
        if not self.qkv_projection:
            return x, x, x
        head_dim, kv_heads, bias = self.get_head_dim(x.width), self.kv_heads or self.head_count, self.bias.qkv
        if (latent := self.latent) is None:
            q = self._project_queries(ops, x, self.head_count * head_dim, bias)
            return q, *self._project_keys_and_values(ops, x, kv_heads * head_dim, kv_heads * head_dim, bias)

        norm = cast(Norm, ops.context.norm)
        norm = norm.model_copy(update={"eps": latent.eps or norm.eps})
        kv_rank, rope_dim, q_latent = latent.kv_rank or 0, latent.rope_dim or 0, x
        compress = partial(ops.linear, x, bias=bias, scaled_init=False, mergeable=False)
        if latent.q_rank:
            q_latent = ops.normalize(compress("latent.q", latent.q_rank), "latent.q_norm", norm)
        kv_latent, shared_key = ops.split(compress("latent.kv", kv_rank + rope_dim), [kv_rank, rope_dim])
        kv_latent = ops.normalize(kv_latent, "latent.kv_norm", norm)
        key_dim = head_dim - rope_dim
        q = self._project_queries(ops, q_latent, self.head_count * head_dim, bias=False)
        value_width = kv_heads * (latent.value_dim or key_dim)
        k, v = self._project_keys_and_values(ops, kv_latent, kv_heads * key_dim, value_width, bias=False)
        return q, ops.concat([k, ops.repeat(shared_key, kv_heads)], groups=kv_heads), v

    def describe(self, kind: str, trace: Trace) -> Iterator[Fact]:
        temperature = self.query_temperature
        yield from self._describe_heads(trace)
        yield "QKV projection", self.qkv_projection
        yield "sliding window", self.window
        yield "attention radius", self.radius
        yield "attention chunks", self.chunk
        yield "query temperature", temperature and f"strength {temperature.strength:,.7g}, step {temperature.step:,}"
        yield "latent attention", self.latent and f"KV rank {self.latent.kv_rank:,}"
        if self.latent:
            yield "query latent", self.latent.q_rank
            yield "shared key width", self.latent.rope_dim
            yield "value width", trace.find_operations(Attend)[""].value_dim
