"""State shared by the layers of one forward pass: masks, rotations, the cache and the encoder's output."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from blockspec.ops.positions import Alibi, Buckets, Pattern, Rotary

Tap = Callable[[str, Tensor], object]


class Cache:
    """The KV cache and other state of past tokens. Pass the same instance to each call of a causal model."""

    def __init__(self) -> None:
        self.length = 0  # number of past tokens, padding included
        self.entries: dict[str, tuple[Tensor, Tensor]] = {}  # [batch, kv_heads, length, width]
        self.fixed_states: dict[str, Tensor] = {}  # [batch, ...]
        self.mask: Tensor | None = None  # True at non-padding tokens; None if there is no padding
        self.memory: Tensor | None = None  # the encoder's output

    def extend(self, name: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if name in self.entries:
            past_k, past_v = self.entries[name]
            k, v = torch.cat([past_k, k], dim=2), torch.cat([past_v, v], dim=2)
        self.entries[name] = (k, v)
        return k, v


@dataclass
class Context:
    positions: Tensor  # [batch or 1, new]
    token_mask: Tensor | None  # [batch, new], True at non-padding tokens; None if there is no padding
    token_type_ids: Tensor | None
    token_table: nn.Module | None
    memory: Tensor | None
    cache: Cache | None
    tap: Tap | None
    dtype: torch.dtype  # of the embedding
    dropout: float  # 0 outside training
    masks: dict[str, Tensor | None] = field(default_factory=dict)  # by `Attend.mask_key`
    rotations: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by `Attend.rotary_key`
    balance_losses: list[Tensor] = field(default_factory=list)
    observe_range: Callable[[Tensor], object] | None = None  # receives each value that an export must represent

    def report_tap(self, name: str, x: Tensor) -> Tensor:
        if self.tap is not None:
            self.tap(name, x)
        return x


def build_attention_mask(
    pattern: Pattern, query_indices: Tensor, key_indices: Tensor, base_mask: Tensor | None, bias_table: Tensor | None
) -> Tensor | None:
    """Return a boolean mask or an additive bias, [batch or 1, heads or 1, new, total].

    `query_indices` and `key_indices` count non-padding tokens only.
    """
    if not pattern.causal and pattern.radius is None and pattern.chunk is None and pattern.bias is None:
        return base_mask  # a [new, total] mask would take memory quadratic in length
    query_indices, key_indices = query_indices[:, None, :, None], key_indices[:, None, None, :]
    distance = key_indices - query_indices
    constraints = [] if base_mask is None else [base_mask]
    if pattern.causal:
        constraints.append(distance <= 0)
    if pattern.window is not None:
        constraints.append(distance > -pattern.window)
    if pattern.radius is not None:
        constraints.append(distance.abs() <= pattern.radius)
    if pattern.chunk is not None:
        constraints.append(key_indices // pattern.chunk == query_indices // pattern.chunk)
    mask = None
    for constraint in constraints:
        mask = constraint if mask is None else mask & constraint

    if isinstance(pattern.bias, Alibi):
        bias = -torch.tensor(pattern.bias.slopes, device=key_indices.device)[:, None, None] * distance.abs()
    elif isinstance(pattern.bias, Buckets) and bias_table is not None:
        max_distance = pattern.bias.reach
        bucket_indices = torch.tensor(pattern.bias.bucket, device=key_indices.device)[
            distance[:, 0].clamp(-max_distance, max_distance) + max_distance
        ]
        bias = bias_table[bucket_indices].permute(0, 3, 1, 2)
    else:
        return mask
    return bias if mask is None else torch.where(mask, bias, -torch.inf)


def compute_rotation(rotary: Rotary, positions: Tensor, token_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return cos and sin, [batch or 1, new, 1, pairs]. Angles are fp32 products, as published models were trained."""
    frequencies = torch.tensor(rotary.frequencies, device=positions.device, dtype=torch.float32)
    if rotary.switch is not None:
        max_positions = (positions if token_mask is None else positions * token_mask).amax(dim=1)
        long_frequencies = torch.tensor(rotary.long_frequencies, device=positions.device, dtype=torch.float32)
        frequencies = torch.where(max_positions[:, None, None, None] >= rotary.switch, long_frequencies, frequencies)
    angles = positions[:, :, None, None] * frequencies
    return rotary.magnitude * angles.cos(), rotary.magnitude * angles.sin()


def apply_rotation(x: Tensor, rotary: Rotary, cos: Tensor, sin: Tensor) -> Tensor:
    start, stop = rotary.start, rotary.start + rotary.width
    is_full_width = rotary.width == x.shape[-1]
    rotated = x if is_full_width else x[..., start:stop]
    pair_axis = -1 if rotary.interleaved else -2
    a, b = rotated.unflatten(-1, (-1, 2) if rotary.interleaved else (2, -1)).unbind(pair_axis)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=pair_axis).flatten(-2).to(x.dtype)
    return rotated if is_full_width else torch.cat([x[..., :start], rotated, x[..., stop:]], dim=-1)
