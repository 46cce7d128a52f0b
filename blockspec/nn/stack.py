"""A stack of layers, from its inputs to its last hidden states."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockspec.nn.context import Cache, Context, Tap, build_attention_mask, compute_rotation
from blockspec.nn.leaf_modules import create_table
from blockspec.nn.torch_ops import TorchOps
from blockspec.nn.traced import TracedModule, attach_parameters
from blockspec.ops.positions import Buckets
from blockspec.plan import structure


class Layer(nn.ModuleDict):
    """Sublayers by name. Each also holds its residual step's norms and scale, to match the parameter names."""

    def __init__(self, plan: structure.Layer) -> None:
        super().__init__()
        self.plan, self.trace = plan, plan.trace
        attach_parameters(self, plan.trace)

    def forward(self, x: Tensor, context: Context, name: str) -> Tensor:
        return TorchOps(self, context, name).replay(self.trace, x)


class Stack(nn.Module):
    def __init__(self, plan: structure.Stack, dropout: float) -> None:
        super().__init__()
        self.stack_plan, self.interface, self.dropout = plan, plan.interface, dropout
        self.patterns = {attend.mask_key: attend.pattern for attend in plan.attentions}
        self.rotaries = {attend.rotary_key: attend.rotary for attend in plan.attentions if attend.rotary}
        self.embedding = TracedModule(plan.embedding_trace)
        for name, table in plan.bias_tables:
            self.add_module(name, create_table(table))
        layers = dict(zip(plan.owners, plan.layers, strict=True))
        self.layers = nn.ModuleList(Layer(layers[owner]) for owner in sorted(layers))
        attach_parameters(self, plan.final_trace)

    def get_token_table(self) -> nn.Embedding | None:
        return getattr(self.embedding, "tokens", None)

    def run_layers(
        self,
        inputs: Tensor,
        token_table: nn.Embedding | None,
        mask: Tensor | None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        pair_mask: Tensor | None = None,
        memory: tuple[Tensor, Tensor | None] | None = None,
        cache: Cache | None = None,
        tap: Tap | None = None,
    ) -> tuple[Tensor, Context]:
        """Return the last hidden states and the context.

        `mask` is boolean, [batch, past + new]; `memory` is the encoder's output and mask.
        """
        plan, new_length = self.stack_plan, inputs.shape[1]
        past_length = 0 if cache is None else cache.length
        if mask is None and cache is not None and cache.mask is not None:
            mask = F.pad(cache.mask, (0, new_length), value=True)
        if mask is None:
            token_indices, token_mask = torch.arange(past_length + new_length, device=inputs.device)[None], None
        else:
            token_indices, token_mask = (mask.cumsum(dim=1) - 1).clamp(min=0), mask[:, past_length:]
        positions = token_indices[:, past_length:] if position_ids is None else position_ids
        if plan.embedding.skip_token is not None and position_ids is None:
            is_counted = inputs != plan.embedding.skip_token
            positions = (is_counted if token_mask is None else is_counted & token_mask).cumsum(dim=1) * is_counted - 1
        context = Context(
            positions=positions,
            token_mask=token_mask,
            token_type_ids=token_type_ids,
            token_table=token_table,
            memory=None if memory is None else memory[0],
            cache=cache,
            tap=tap,
            dtype=inputs.dtype if token_table is None else token_table.weight.dtype,
            dropout=self.dropout if self.training else 0.0,
            rotations={key: compute_rotation(rotary, positions, token_mask) for key, rotary in self.rotaries.items()},
        )

        base_mask = None if mask is None else mask[:, None, None, :]
        if pair_mask is not None:
            base_mask = pair_mask[:, None] if base_mask is None else base_mask & pair_mask[:, None]
        for key, pattern in self.patterns.items():
            is_global = pattern.window is None and pattern.chunk is None and pattern.bias is None
            if pattern.cross:
                context.masks[key] = None if memory is None or memory[1] is None else memory[1][:, None, None, :]
            elif pattern.causal and is_global and base_mask is None and past_length == 0:
                context.masks[key] = None  # the attention kernel applies the causal mask
            else:
                bias_table = getattr(self, pattern.bias.table).weight if isinstance(pattern.bias, Buckets) else None
                context.masks[key] = build_attention_mask(
                    pattern, token_indices[:, past_length:], token_indices, base_mask, bias_table
                )

        if token_mask is not None:  # values at padded positions, even NaN or -100, must not propagate
            inputs = inputs.masked_fill(~token_mask if token_table is not None else ~token_mask[..., None], 0)
        x = self.embedding(inputs, context, f"{plan.prefix}embedding")
        for depth, owner in enumerate(plan.owners):
            x = self.layers[owner](x, context, f"{plan.prefix}layers.{depth}")
        if cache is not None:
            cache.length, cache.mask = past_length + new_length, mask
        return TorchOps(self, context, plan.prefix.removesuffix(".")).replay(plan.final_trace, x), context
