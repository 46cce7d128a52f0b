"""Chunked cross-entropy, which never materializes the full logits.

Each chunk of rows runs the forward and backward pass of the output projection together, so only the gradients are
saved. On a CPU the vocabulary is also split into tiles, which fit in the cache and are served from the allocator's
pool.
"""

from typing import Any

import torch
from torch import Tensor, nn

from blockspec.layers.head import OutputLayer
from blockspec.nn import Transformer
from blockspec.nn.kernels import apply_linear
from blockspec.nn.leaf_modules import apply_softcap, promote_to_fp32
from blockspec.study.data import IGNORE_INDEX

CPU_CHUNK_ROWS, CPU_TILE_WIDTH = 512, 2048
GPU_CHUNK_LOGITS = 1 << 27  # logits per chunk


class Objective(nn.Module):
    """The model and its loss as one module, for DistributedDataParallel to wrap."""

    def __init__(self, model: Transformer, compiled: bool = False) -> None:
        super().__init__()
        self.model = model
        self.features = torch.compile(model.features) if compiled else model.features

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy summed over `targets` other than IGNORE_INDEX, and the MoE load-balancing loss."""
        model, is_scored = self.model, targets != IGNORE_INDEX
        hidden, _, balance_loss = (self.features if self.training else model.features)(inputs)
        x = hidden.flatten(0, 1) if is_scored.all() else hidden[is_scored]
        token_table = model.get_token_table()
        weight = token_table.weight if model.plan.head.tied and token_table is not None else model.head.weight
        arguments = (model.head.apply_transforms(x), weight, model.head.bias, targets[is_scored], model.plan.head)
        return _ChunkedLoss.apply(*arguments, torch.is_grad_enabled()), balance_loss


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: OutputLayer,
        requires_grad: bool,
    ) -> Tensor:
        chunk_rows, tile_width = (
            (CPU_CHUNK_ROWS, CPU_TILE_WIDTH) if x.is_cpu else (max(GPU_CHUNK_LOGITS // len(weight), 1), len(weight))
        )

        def split_into_leaves(tensor: Tensor, split_size: int) -> tuple[list[Tensor], Tensor | None]:
            """Split `tensor` into leaf tensors whose gradients accumulate in place, in views of one gradient tensor."""
            leaves = [leaf.detach().requires_grad_(requires_grad) for leaf in tensor.split(split_size)]
            if not requires_grad:
                return leaves, None
            gradient = torch.zeros_like(tensor, memory_format=torch.contiguous_format)
            for leaf, gradient_view in zip(leaves, gradient.split(split_size), strict=True):
                leaf.grad = gradient_view
            return leaves, gradient

        (chunks, x_gradient), (weights, weight_gradient) = (
            split_into_leaves(x, chunk_rows),
            split_into_leaves(weight, tile_width),
        )
        biases, bias_gradient = ([None] * len(weights), None) if bias is None else split_into_leaves(bias, tile_width)
        ctx.save_for_backward(x_gradient, weight_gradient, bias_gradient)
        total_loss = promote_to_fp32(x.new_zeros(()))
        for chunk, chunk_targets in zip(chunks, targets.split(chunk_rows), strict=True):
            with torch.set_grad_enabled(requires_grad):
                tiles = [_compute_logits(chunk, *tile, head) for tile in zip(weights, biases, strict=True)]
            log_normalizer = torch.stack([tile.logsumexp(dim=1, keepdim=True) for tile in tiles]).logsumexp(dim=0)
            for index, tile in enumerate(tiles):
                in_tile = (chunk_targets // tile_width == index)[:, None].to(tile.dtype)
                column = (chunk_targets % tile_width).clamp(max=tile.shape[1] - 1)[:, None]
                total_loss += (in_tile * (log_normalizer - tile.gather(1, column))).sum()
                if requires_grad:  # softmax minus the one-hot target
                    tile.backward((tile - log_normalizer).exp_().scatter_add_(1, column, -in_tile))
            del tiles
        return total_loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (
            *(None if gradient is None else gradient.mul_(output_gradient) for gradient in ctx.saved_tensors),
            None,
            None,
            None,
        )


def _compute_logits(x: Tensor, weight: Tensor, bias: Tensor | None, head: OutputLayer) -> Tensor:
    logits = promote_to_fp32(apply_linear(x, weight, bias))
    return apply_softcap(logits if head.scale == 1 else head.scale * logits, head.softcap)
