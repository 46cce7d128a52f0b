"""The head, which maps the last hidden states to the model's output."""

import math

import torch
from torch import Tensor, nn

from blockspec.layers.head import OutputLayer
from blockspec.nn.leaf_modules import promote_to_fp32
from blockspec.nn.torch_ops import TorchOps
from blockspec.nn.traced import attach_parameters
from blockspec.plan import Plan


class Head(nn.Module):
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.features_trace, self.output_trace = plan.head, plan.features_trace, plan.output_trace
        attach_parameters(self, plan.features_trace)
        attach_parameters(self, plan.output_trace)
        for name in {"weight", "bias"} - plan.output_trace.parameters.keys():
            self.register_parameter(name, None)

    def forward(
        self, x: Tensor, token_mask: Tensor | None, tied_weight: Tensor | None, prompt_length: int = 0
    ) -> Tensor:
        x = self.apply_transforms(x if self.plan.pool is None else self.pool_tokens(x, token_mask, prompt_length))
        return TorchOps(self, None, tied_weight=tied_weight).replay(self.output_trace, x)

    def apply_transforms(self, x: Tensor) -> Tensor:
        return TorchOps(self, None).replay(self.features_trace, x)

    def pool_tokens(self, x: Tensor, token_mask: Tensor | None, prompt_length: int = 0) -> Tensor:
        """[batch, length, width] -> [batch, modes * width]. A row with no token to pool gives zeros."""
        mask = (torch.ones_like(x[..., 0], dtype=torch.bool) if token_mask is None else token_mask)[..., None]
        ordinals = mask.cumsum(dim=1)  # 1 at a row's first non-padding token
        mask, states = mask & (ordinals > prompt_length), promote_to_fp32(x)

        def pool_with_mode(mode: str) -> Tensor:
            if mode == "max":
                return states.masked_fill(~mask, -math.inf).amax(dim=1).masked_fill(~mask.any(dim=1), 0)
            selected = mask
            if mode in ("first", "last"):
                selected = mask & (ordinals == (prompt_length + 1 if mode == "first" else ordinals[:, -1:]))
            weights = (selected * ordinals if mode == "weighted_mean" else selected).to(states.dtype)
            total, divisor = (states.masked_fill(~selected, 0) * weights).sum(dim=1), weights.sum(dim=1).clamp(min=1)
            return total / (divisor.sqrt() if mode == "mean_sqrt_length" else divisor)

        return torch.cat([pool_with_mode(mode) for mode in self.plan.pool_modes], dim=-1).to(x.dtype)


def count_pooled_tokens(plan: OutputLayer, input_ids: Tensor, mask: Tensor) -> Tensor:
    """Count each row's non-padding tokens up to the one that `pool_token` or `pool_skip_token` selects: [batch, 1]."""
    ordinals = mask.cumsum(dim=1)
    if plan.pool_token is None:
        return (ordinals * (mask & (input_ids != plan.pool_skip_token))).amax(dim=1, keepdim=True).clamp(min=1)
    selected = (ordinals * (mask & (input_ids == plan.pool_token))).amax(dim=1, keepdim=True)
    return torch.where(selected > 0, selected, ordinals[:, -1:])
