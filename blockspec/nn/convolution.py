"""The causal convolution primitive."""

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve_causally(
    x: Tensor, weight: Tensor, bias: Tensor | None, token_mask: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Convolve the non-padding tokens of `x`, [batch, new, width], after those in `state`.

    Return the output and the next state: the last kernel_size - 1 inputs, [batch, kernel_size - 1, width].
    """
    new_length, history_length = x.shape[1], weight.shape[2] - 1
    if token_mask is not None:  # move each row's padding to its end, where it affects no other token
        order = (~token_mask).to(torch.int8).argsort(dim=1, stable=True)[..., None].expand_as(x)
        x = x.gather(1, order)
    window = F.pad(x, (0, 0, history_length, 0)) if state is None else torch.cat([state, x], dim=1)
    taps = weight[:, 0].to(x.dtype)
    y = window[:, history_length:] * taps[:, history_length]
    for tap in range(history_length):
        y = torch.addcmul(y, window[:, tap : tap + new_length], taps[:, tap])
    y = y if bias is None else y + bias.to(y.dtype)
    if token_mask is None:
        return y, window[:, new_length:]
    state_indices = token_mask.sum(dim=1, keepdim=True) + torch.arange(history_length, device=x.device)
    return y.scatter(1, order, y), window.gather(1, state_indices[..., None].expand(-1, -1, x.shape[2]))
