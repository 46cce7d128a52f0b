"""Estimates the output loss from quantising each matrix, with one backward pass.

Noise d in any activation adds about (g · d)² / 2 to the KL divergence, where g is that activation's gradient of the
log-likelihood of outputs sampled from the model. For an embedding model, g comes from a random direction, and the sum
is the cosine distance.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from blockspec.model import Source
from blockspec.nn import Transformer
from blockspec.nn.building import to_torch
from blockspec.nn.kernels import apply_linear
from blockspec.nn.stack import Layer
from blockspec.quantize.calibration import Batch
from blockspec.quantize.formats import Format, QuantizedModel
from blockspec.quantize.lazy_module import concatenate_matrices, create_lazy_module
from blockspec.quantize.linear_groups import LinearGroup, get_head_matrix_name
from blockspec.quantize.rounding import EPSILON, Hessian, estimate_output_error, search_smoothing, split_into_blocks

HEAD_CHUNK_SIZE = 256  # positions whose logits are in memory at once
VOCABULARY_SAMPLE_SIZE = 1024


class VocabularySettings(NamedTuple):
    """Settings for quantising a matrix with a row per token, as (row - centre) * smoothing."""

    hessian: Hessian
    centre: Tensor  # the rows' common offset, which would otherwise waste the code range
    smoothing: Tensor


class _ObservedLinear(torch.autograd.Function):
    """Computes x Wᵀ without saving W, and reports x and the output gradient to the estimator in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, estimator: "SensitivityEstimator", group: LinearGroup, name: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.arguments = estimator, group, name
        return apply_linear(x, to_torch(estimator.weights[name]), None)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, None, None]:
        estimator, group, name = ctx.arguments
        return estimator.backpropagate_linear(group, name, *ctx.saved_tensors, output_grad), None, None, None


class SensitivityEstimator:
    """`losses[name][format]` is the expected KL divergence or cosine distance from quantising only that matrix."""

    def __init__(
        self, source: Source, model: QuantizedModel, candidates: Mapping[str, Sequence[Format]], quantizes_inputs: bool
    ):
        self.source = source
        self.weights = model.float_weights
        self.candidates = candidates
        self.quantizes_inputs = quantizes_inputs
        self.partitions = model.partitions
        self.losses: dict[str, dict[Format, float]] = defaultdict(lambda: defaultdict(float))
        self.vocabulary_settings: dict[str, VocabularySettings] = {}
        self.uses: dict[str, list[tuple[Tensor, Hessian]]] = defaultdict(list)  # (row importance, Hessian)
        self.head_inputs: tuple[Tensor, Tensor] | None = None  # (inputs, their gradient)
        self.generator = torch.Generator().manual_seed(0)
        self.group_cache: tuple[LinearGroup, int, Tensor, Tensor] | None = None

    def estimate_losses(self, batch: Batch) -> None:
        model = create_lazy_module(
            self.source, self.weights, lambda group, name, x: _ObservedLinear.apply(x, self, group, name)
        )
        lookups: list[tuple[str, Tensor, Tensor]] = []

        def record_lookup(name: str, _: nn.Module, inputs: tuple[Tensor], vectors: Tensor) -> None:
            lookups.append((name, inputs[0], vectors.requires_grad_()))

        for name, module in model.named_modules():
            if isinstance(module, Layer):  # activation checkpointing: save only each layer's input
                module.forward = partial(checkpoint, module.forward, use_reentrant=False)  # type: ignore[method-assign]
            elif name.endswith("embedding.tokens"):
                module.register_forward_hook(partial(record_lookup, f"{name}.weight"))
        inputs = {name: tensor.clone().requires_grad_(tensor.is_floating_point()) for name, tensor in batch.items()}
        with torch.enable_grad():
            hidden = model.features(**inputs).hidden  # type: ignore[arg-type]
            # For a pooled head, a first token that attends only to itself is a single-token input.
            self.backpropagate_head(model, hidden, batch["pair_mask"][:, 0] if "pair_mask" in batch else None)
        for name, ids, vectors in lookups:
            if vectors.grad is not None:
                counts = torch.bincount(ids.flatten(), minlength=self.weights[name].shape[0]).float()
                self.uses[name].append((counts, Hessian.from_inputs(vectors.grad.flatten(0, 1))))
        for name, uses in self.uses.items():
            stop = 0
            for partition in self.partitions.get(name, [name]):
                row_range = slice(stop, stop := stop + self.weights[partition].shape[0])
                self.add_vocabulary_loss(
                    partition,
                    model.get_parameter(name)[row_range],
                    [(importance[row_range] + 1e-9, hessian) for importance, hessian in uses],
                )
            if self.head_inputs and name == get_head_matrix_name(model.plan):
                first_partition = self.partitions.get(name, [name])[0]
                smoothing = self.vocabulary_settings[first_partition].smoothing
                self.add_input_loss(first_partition, self.head_inputs[0] / smoothing, self.head_inputs[1] * smoothing)

    def backpropagate_head(self, model: Transformer, hidden: Tensor, pool_mask: Tensor | None) -> None:
        plan, name = model.plan.head, get_head_matrix_name(model.plan)
        if name is None:
            output = model.output(hidden, pool_mask).flatten(0, -2)
            output = output if plan.has_logits else F.normalize(output, dim=-1)
            output.backward(self.sample_output_grad(output.detach(), plan.has_logits) / len(output) ** 0.5)
            return
        x, weight = model.head.apply_transforms(hidden).flatten(0, 1), model.get_parameter(name)
        input_grad, row_importance = [], torch.zeros(len(weight))
        with torch.no_grad():
            for rows in x.split(HEAD_CHUNK_SIZE):
                logits = plan.scale * F.linear(rows, weight, model.head.bias)
                softcap_derivative = 1 - (logits / plan.softcap).tanh().square() if plan.softcap else 1
                logits = plan.softcap * (logits / plan.softcap).tanh() if plan.softcap else logits
                output_grad = self.sample_output_grad(logits, True).mul_(
                    softcap_derivative * plan.scale / len(x) ** 0.5
                )
                input_grad.append(output_grad @ weight)
                row_importance += output_grad.square_().sum(dim=0)
        self.head_inputs = x.detach(), torch.cat(input_grad)
        self.uses[name].append((row_importance, Hessian.from_inputs(x.detach())))
        x.backward(self.head_inputs[1])

    def sample_output_grad(self, output: Tensor, is_logits: bool) -> Tensor:
        """Sample a gradient whose covariance is the Hessian of the quality metric with respect to `output`."""
        if not is_logits or output.shape[1] == 1:
            noise = torch.randn(output.shape, generator=self.generator)
            return noise / (output.square().sum(dim=1).mean().sqrt() + EPSILON)
        probabilities = output.softmax(dim=1)
        sampled_ids = torch.searchsorted(
            probabilities.cumsum(dim=1), torch.rand(len(probabilities), 1, generator=self.generator)
        )
        return probabilities.scatter_add_(
            1, sampled_ids.clamp(max=probabilities.shape[1] - 1), -torch.ones(len(probabilities), 1)
        )

    def backpropagate_linear(self, group: LinearGroup, name: str, x: Tensor, output_grad: Tensor) -> Tensor:
        weight = to_torch(self.weights[name])
        input_grad = apply_linear(output_grad, weight.T.contiguous(), None)
        if self.group_cache is None or self.group_cache[:2] != (group, x.data_ptr()):
            column_costs, matrix_format = Hessian.from_inputs(x).column_costs, self.candidates[name][0]
            smoothing = torch.ones(())
            if group.is_smoothed(matrix_format):
                smoothing = search_smoothing(
                    concatenate_matrices(self.weights, group.matrix_names), x, column_costs, matrix_format, group.heads
                )
            self.group_cache = group, x.data_ptr(), column_costs, smoothing
        column_costs, smoothing = self.group_cache[2:]
        self.add_weight_loss(name, weight * smoothing, output_grad.square().sum(dim=0), column_costs / smoothing**2)
        self.add_input_loss(name, x / smoothing, input_grad * smoothing)
        return input_grad

    def add_weight_loss(self, name: str, weight: Tensor, row_importance: Tensor, column_costs: Tensor) -> None:
        for matrix_format in self.candidates[name]:
            self.losses[name][matrix_format] += (
                float(row_importance @ estimate_output_error(weight, matrix_format, column_costs)) / 2
            )

    def add_input_loss(self, name: str, x: Tensor, input_grad: Tensor) -> None:
        """Add the loss from activation quantisation: CPU kernels round `x` to 8 bits, in the matrix's blocks."""
        for matrix_format in self.candidates[name] if self.quantizes_inputs else ():
            blocks = split_into_blocks(x, matrix_format)
            step = blocks.abs().amax(dim=-1, keepdim=True) / 127 + EPSILON
            errors = (blocks / step).round_().mul_(step).sub_(blocks)
            self.losses[name][matrix_format] += (
                float(errors.mul_(split_into_blocks(input_grad, matrix_format)).square_().sum()) / 2
            )

    def add_vocabulary_loss(self, name: str, weight: Tensor, uses: list[tuple[Tensor, Hessian]]) -> None:
        """Select the settings of table `name` and add its loss, summed over its `uses` (lookup and tied head)."""
        hessian = Hessian(
            torch.stack([row_importance.sum() * use_hessian.moments for row_importance, use_hessian in uses]).sum(dim=0)
        )
        row_importance = (
            torch.stack([row_importance * use_hessian.column_costs.sum() for row_importance, use_hessian in uses])
            .sum(dim=0)
            .double()
        )
        rows = weight[
            torch.multinomial(
                row_importance + EPSILON, VOCABULARY_SAMPLE_SIZE, replacement=True, generator=self.generator
            )
        ]
        centre, column_costs = (rows.mean(dim=0) + weight.mean(dim=0)) / 2, hessian.column_costs
        # A synthetic one-token input: only the channel magnitudes matter here.
        smoothing = search_smoothing(
            rows - centre, column_costs.sqrt()[None], column_costs, self.candidates[name][0], (1, 1)
        )
        self.vocabulary_settings[name] = VocabularySettings(hessian, centre, smoothing)
        self.add_weight_loss(
            name, (rows - centre) * smoothing, torch.full((len(rows),), 1 / len(rows)), column_costs / smoothing**2
        )
