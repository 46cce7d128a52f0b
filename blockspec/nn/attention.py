"""The attention primitive. Norms, clipping and RoPE use the layout [batch, length, heads, head_dim]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from blockspec.nn.context import Context, apply_rotation
from blockspec.nn.leaf_modules import apply_softcap, promote_to_fp32
from blockspec.ops.operations import Attend, NormOperation

type ApplyNorm = Callable[[NormOperation, Tensor], Tensor]


def prepare_queries(attend: Attend, q: Tensor, context: Context, apply_norm: ApplyNorm) -> Tensor:
    """[batch, new, heads * head_dim] -> [batch, heads, new, head_dim]."""
    q = _prepare_heads(attend, q.unflatten(-1, (attend.heads, -1)), attend.q_norm, context, apply_norm)
    if attend.temperature is not None:
        step, strength = attend.temperature
        q = (q * (1 + strength * torch.log1p((context.positions + 1) // step))[:, :, None, None]).to(q.dtype)
    return q.transpose(1, 2)


def prepare_keys_and_values(
    attend: Attend, k: Tensor, v: Tensor, context: Context, apply_norm: ApplyNorm
) -> tuple[Tensor, Tensor]:
    k, v = k.unflatten(-1, (attend.kv_heads, -1)), v.unflatten(-1, (attend.kv_heads, -1))
    k = _prepare_heads(attend, k, attend.k_norm, context, apply_norm)
    return k.transpose(1, 2), _clip_projection(attend, v).transpose(1, 2)


def _clip_projection(attend: Attend, x: Tensor) -> Tensor:
    return x if attend.clip is None else x.clamp(-attend.clip, attend.clip)


def _prepare_heads(
    attend: Attend, x: Tensor, norm: NormOperation | None, context: Context, apply_norm: ApplyNorm
) -> Tensor:
    """Normalise, clip and rotate queries or keys."""

    def normalize_heads(x: Tensor) -> Tensor:
        return x if norm is None else apply_norm(norm, x.reshape(*x.shape[:2], -1, norm.shape[-1])).reshape(x.shape)

    x = _clip_projection(attend, x if attend.norm_after_rotary else normalize_heads(x))
    if attend.rotary is not None:
        x = apply_rotation(x, attend.rotary, *context.rotations[attend.rotary_key])
    return normalize_heads(x) if attend.norm_after_rotary else x


def compute_attention(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, context: Context
) -> Tensor:
    """Compute softmax(softcap(scale * q kᵀ) + mask) v. A causal pattern without a mask is lower triangular."""
    mask, dropout = context.masks[attend.mask_key], context.dropout
    if context.observe_range is not None:  # |q| |k| is an upper bound on each score
        context.observe_range(attend.scale * q.norm(dim=-1).max() * k.norm(dim=-1).max())
    is_causal = attend.pattern.causal and mask is None
    if attend.softcap is None and sinks is None and attend.scale > 0:  # SDPA scales its mask too
        mask = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        is_grouped = attend.kv_heads != attend.heads
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=attend.scale, enable_gqa=is_grouped)
    else:
        k, v = (x.repeat_interleave(attend.heads // attend.kv_heads, dim=1) for x in (k, v))
        scores = apply_softcap(attend.scale * promote_to_fp32(q @ k.mT), attend.softcap)
        if is_causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
        scores = scores.clamp(min=torch.finfo(scores.dtype).min)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
        y = F.dropout(scores.softmax(dim=-1)[..., : k.shape[2]], dropout).to(v.dtype) @ v
    if mask is None:
        return y
    has_visible_key = (mask > -torch.inf if mask.is_floating_point() else mask).any(dim=-1, keepdim=True)
    return y.masked_fill(~has_visible_key, 0)  # kernels differ on fully masked queries
