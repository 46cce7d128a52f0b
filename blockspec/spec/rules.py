"""Validation rules for merged settings (`validate_*`), and rules that find keys with no effect (`find_unused_*`).

Each rule yields (key, message), where the key is dotted and relative to its section.
"""

from collections.abc import Iterable

from blockspec.fields import resolve_width
from blockspec.layers.attention import Attention
from blockspec.layers.embedding import Embedding
from blockspec.layers.ffn import Ffn
from blockspec.layers.head import Head, get_pool_modes, has_dense
from blockspec.layers.norm import Norm, get_norm_keys
from blockspec.layers.position import Position

Findings = Iterable[tuple[str, str]]
REQUIRED_MESSAGE = "is required"

POSITION_KEYS = {
    "learned": ("offset", "skip_token"),
    "sinusoidal": ("theta", "layout"),
    "rope": ("theta", "fraction", "layout", "scaling"),
    "alibi": ("scale",),
    "relative": ("buckets", "max_distance"),
}
SCALING_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "original_positions", "low_frequency_factor", "high_frequency_factor"),
    "yarn": ("factor", "original_positions", "beta_fast", "beta_slow", "truncate", "magnitude"),
    "longrope": ("original_positions", "short_factors", "long_factors", "factor", "magnitude"),
    "dynamic": ("factor", "original_positions"),
}
REQUIRED_SCALING_KEY_COUNTS = {"linear": 1, "llama3": 2, "yarn": 2, "longrope": 3, "dynamic": 2}  # leading SCALING_KEYS
DENSE_KEYS = ("dense_bias", "activation", "norm")
LOGIT_KEYS = ("dense", *DENSE_KEYS, "bias", "logit_scale", "softcap")
POOL_TOKEN_KEYS = ("pool_token", "pool_skip_token")
POOL_KEYS = ("pool", *POOL_TOKEN_KEYS, "skip_prompt", "transforms")
HEAD_KEYS = {
    "lm": ("tied", *LOGIT_KEYS),
    "masked_lm": ("tied", *LOGIT_KEYS),
    "classifier": ("labels", "scores", *POOL_KEYS, *LOGIT_KEYS),
    "token_classifier": ("labels", "scores", *LOGIT_KEYS),
    "pooled": (*POOL_KEYS, "normalize", "dense", *DENSE_KEYS),
}


def _report_keys(keys: Iterable[str], reason: str) -> Findings:
    return ((name, reason) for name in keys)


def _report_other_keys(written: set[str], allowed_keys: Iterable[str], reason: str, prefix: str = "") -> Findings:
    return _report_keys((prefix + name for name in written - {"type", *allowed_keys}), reason)


def find_unused_wiring_keys(has_single_input_norm: bool) -> Findings:
    if not has_single_input_norm:
        yield "skip_normed", "without one input norm"


def find_unused_scale_keys(learned: bool) -> Findings:
    if not learned:
        yield "per_channel", "unless the scale is learned"


def find_unused_norm_keys(norm: Norm) -> Findings:
    allowed_keys = {*get_norm_keys(norm.type), *(type(norm).model_fields.keys() - Norm.model_fields.keys())}
    yield from _report_other_keys(set(norm.dump_written_keys()), allowed_keys, f"in a norm of type {norm.type}")


def find_unused_qk_norm_keys(has_rope: bool) -> Findings:
    if not has_rope:
        yield "after_rope", "without rope"


def find_unused_position_keys(
    position: Position, causal: bool, latent: bool = False, is_bare: bool = False
) -> Findings:
    yield from _report_other_keys(
        position.model_fields_set, POSITION_KEYS.get(position.type or "", ()), f"under {position.type}"
    )
    if (scaling := position.scaling) and scaling.type:
        reason = f"under {scaling.type} scaling"
        yield from _report_other_keys(scaling.model_fields_set, SCALING_KEYS[scaling.type], reason, "scaling.")
    if causal or is_bare:
        yield "skip_token", "in a causal stack" if causal else "in a bare stack, which has no tokens"
    if latent:
        yield "fraction", "with latent attention, whose rope_dim says what is rotated"


def validate_absolute_position(position: Position, width: int) -> Findings:
    if position.type == "sinusoidal" and width % 2:
        yield "type", f"sinusoidal positions need an even width, not {width}"
    if position.skip_token is not None and position.offset < 1:
        yield "skip_token", "needs an offset of at least 1, since that token takes the row before position 0"


def validate_attention_position(position: Position, attention: Attention, d_model: int, causal: bool) -> Findings:
    if position.type == "rope":
        rope_dim = attention.latent.rope_dim or 0 if attention.latent else None
        yield from position.validate_rotary_width(position.get_rotary_width(attention.get_head_dim(d_model), rope_dim))
    yield from validate_position(position, causal)


def validate_position(position: Position, causal: bool) -> Findings:
    """Apply the position rules that do not depend on head_dim."""
    if position.type == "relative" and position.max_distance <= (
        exact_bucket_count := position.buckets // (2 if causal else 4)
    ):
        yield "max_distance", f"must exceed {exact_bucket_count}, the distances that have a bucket each"
    if position.type != "rope" or (scaling := position.scaling) is None:
        return
    if scaling.type is None:
        yield "scaling.type", REQUIRED_MESSAGE
        return
    required_keys = SCALING_KEYS[scaling.type][: REQUIRED_SCALING_KEY_COUNTS[scaling.type]]
    yield from _report_keys(
        (f"scaling.{name}" for name in required_keys if getattr(scaling, name) is None), REQUIRED_MESSAGE
    )
    if scaling.original_positions == 1:
        yield "scaling.original_positions", "must be at least 2"
    if scaling.high_frequency_factor < scaling.low_frequency_factor:
        yield "scaling.high_frequency_factor", "must be at least low_frequency_factor"


def validate_max_positions(position: Position, max_positions: int) -> Findings:
    scaling = position.scaling
    if scaling and scaling.type == "dynamic" and max_positions > (scaling.original_positions or max_positions):
        yield (
            "max_positions",
            f"exceeds the {scaling.original_positions} original_positions of dynamic RoPE scaling, beyond which its "
            "frequencies depend on the input length. That is not supported; set position.scaling to another type",
        )


def find_unused_attention_keys(attention: Attention, causal: bool, has_rope: bool) -> Findings:
    if causal:
        yield "radius", "in causal attention; use `window`"
    else:
        yield "window", "in bidirectional attention; use `radius`"
    if not attention.qkv_projection:
        yield from _report_keys(("fused_qkv", "latent"), "without QKV projections")
    yield from ((f"qk_norm.{name}", reason) for name, reason in find_unused_qk_norm_keys(has_rope))


def validate_attention(attention: Attention, d_model: int) -> Findings:
    if (heads := attention.heads) is None:
        yield "heads", REQUIRED_MESSAGE
        return
    kv_heads, head_dim = attention.kv_heads or heads, attention.get_head_dim(d_model)
    if attention.head_dim is None and d_model % heads:
        yield "heads", f"d_model {d_model} does not divide into {heads} heads; change either, or set head_dim"
    elif not attention.qkv_projection and (kv_heads != heads or heads * head_dim != d_model):
        yield "qkv_projection", "attending over the input itself needs kv_heads = heads and head_dim = d_model / heads"
    if heads % kv_heads:
        yield "kv_heads", f"{heads} heads do not divide into {kv_heads} equal groups"
    if latent := attention.latent:
        yield from _report_keys(
            (f"latent.{name}" for name in ("kv_rank", "rope_dim") if not getattr(latent, name)), REQUIRED_MESSAGE
        )
        if (latent.rope_dim or 0) >= head_dim:
            yield "latent.rope_dim", f"must be less than head_dim, {head_dim}, which includes it"


def find_unused_ffn_keys(ffn: Ffn) -> Findings:
    if not (ffn.gated and ffn.activation == "silu"):
        yield from _report_keys(("gate_limit", "gate_slope", "up_offset"), "unless the FFN is gated and uses silu")
    if ffn.experts and ffn.experts.shared_width is None:
        yield "experts.shared_gate", "without a shared_width"


def validate_ffn(ffn: Ffn, d_model: int) -> Findings:
    experts = ffn.experts
    for name, width in (("width", ffn.width), ("experts.shared_width", experts and experts.shared_width)):
        if isinstance(width, str) and resolve_width(width, d_model) < 1:
            yield name, f"{width} of {d_model} leaves no channels"
    if experts is None:
        return
    if experts.count is None or experts.active is None:
        yield from _report_keys(
            (f"experts.{name}" for name in ("count", "active") if not getattr(experts, name)), REQUIRED_MESSAGE
        )
        return
    active_groups = experts.active_groups or experts.groups
    if experts.count % experts.groups or (experts.groups > 1 and experts.count < 2 * experts.groups):
        yield "experts.groups", f"{experts.count} experts do not divide into {experts.groups} groups of two or more"
    elif active_groups > experts.groups:
        yield "experts.active_groups", f"exceeds the {experts.groups} groups"
    elif experts.active > (eligible := experts.count // experts.groups * active_groups):
        yield "experts.active", f"exceeds the {eligible} experts that can be chosen"


def find_unused_embedding_keys(embedding: Embedding, is_bare: bool) -> Findings:
    if is_bare:
        yield from _report_keys(("token_types", "width"), "in a bare stack, which has no vocab_size")
    if is_bare or embedding.width is None:
        yield from _report_keys(("project", "projection_bias"), "without `width`")


def find_unused_head_keys(head: Head, embedding: Embedding, causal: bool, is_bare: bool) -> Findings:
    yield from _report_other_keys(
        head.model_fields_set, HEAD_KEYS.get(head.type or "", ()), f"in a head of type {head.type}"
    )
    if not has_dense(head, embedding):
        yield from _report_keys(DENSE_KEYS, "without `dense: true`")
    if "pool" in HEAD_KEYS.get(head.type or "", ()) and (is_bare or get_pool_modes(head, causal) != ("last",)):
        yield from _report_keys(
            POOL_TOKEN_KEYS, "in a bare stack, which has no tokens" if is_bare else "without `pool: last`"
        )


def validate_head(head: Head, embedding: Embedding, d_model: int, is_bare: bool) -> Findings:
    if is_bare and head.type in ("lm", "masked_lm"):
        yield "type", f"a head of type {head.type} needs a vocab_size"
    if head.type in ("classifier", "token_classifier") and head.labels is None:
        yield "labels", REQUIRED_MESSAGE
    if head.scores == "position_softmax" and head.type != "token_classifier":
        yield "scores", "position_softmax requires a head of type token_classifier"
    if head.pool_token is not None and head.pool_skip_token is not None:
        yield "pool_skip_token", "cannot be combined with pool_token"
    for index, transform in enumerate(head.transforms or ()):
        if transform.type != "dense" and (unused := sorted(transform.model_fields_set - {"type"})):
            yield "transforms", f"item {index} is of type {transform.type}, which takes no {', '.join(unused)}"
    if head.tied and not has_dense(head, embedding) and (embedding.width or d_model) != d_model:
        yield "dense", "must be true, to reach the tied table's width"
