"""The mixture-of-experts primitive."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockspec.nn.context import Context
from blockspec.nn.leaf_modules import promote_to_fp32
from blockspec.ops.operations import RunExperts


def run_experts(
    mixture: RunExperts,
    x: Tensor,
    logits: Tensor,
    experts: Iterable[nn.Module],
    selection_bias: Tensor | None,
    context: Context,
) -> Tensor:
    tokens, logits = x.flatten(0, 1), promote_to_fp32(logits.flatten(0, 1))
    scores = logits.sigmoid() if mixture.sigmoid else logits.softmax(dim=-1)  # [tokens, experts]
    expert_indices = _select_experts(mixture, logits, scores, selection_bias)  # [tokens, active]
    weights = scores.gather(1, expert_indices)
    if mixture.renormalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    weights = (mixture.scale * weights).to(x.dtype)
    if mixture.balance_loss:
        context.balance_losses.append(
            mixture.balance_loss * _compute_balance_loss(scores, expert_indices, context.token_mask)
        )

    if x.is_meta:  # meta tensors have no values for routing
        return torch.empty_like(x)
    y = torch.zeros_like(tokens)
    for index, expert in enumerate(experts):
        token_indices, slot_indices = torch.nonzero(expert_indices == index, as_tuple=True)
        weight, inputs = weights[token_indices, slot_indices, None], tokens[token_indices]
        output = expert(weight * inputs, context) if mixture.weight_input else weight * expert(inputs, context)
        y.index_add_(0, token_indices, output.to(y.dtype))
    return y.view_as(x)


def _select_experts(mixture: RunExperts, logits: Tensor, scores: Tensor, selection_bias: Tensor | None) -> Tensor:
    if selection_bias is None and mixture.groups == 1:
        return logits.topk(mixture.active).indices  # ranked like the scores, which can saturate into ties
    biased_scores = scores if selection_bias is None else scores + selection_bias
    if mixture.groups > 1:
        group_scores = biased_scores.unflatten(-1, (mixture.groups, -1))
        top_groups = group_scores.topk(2).values.sum(dim=-1).topk(mixture.active_groups).indices
        is_eligible = F.one_hot(top_groups, mixture.groups).any(dim=1)
        biased_scores = group_scores.masked_fill(~is_eligible[..., None], -torch.inf).flatten(1)
    return biased_scores.topk(mixture.active).indices


def _compute_balance_loss(scores: Tensor, expert_indices: Tensor, token_mask: Tensor | None) -> Tensor:
    """Return the Switch Transformer's load-balancing loss over non-padding tokens, which is 1 for uniform routing.

    The loss is expert count * sum(fraction of selections * mean probability).
    """
    token_weights = torch.ones_like(scores[:, :1]) if token_mask is None else token_mask.reshape(-1, 1).to(scores.dtype)
    token_weights = token_weights / token_weights.sum().clamp(min=1)
    load = (torch.zeros_like(scores).scatter(1, expert_indices, 1 / expert_indices.shape[1]) * token_weights).sum(dim=0)
    probability = (scores / (scores.sum(dim=-1, keepdim=True) + 1e-20) * token_weights).sum(dim=0)
    return scores.shape[1] * (load * probability).sum()
