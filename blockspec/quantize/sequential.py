"""Quantises each matrix in execution order, during one forward pass.

The batch holds every row twice: first for the float model, then for the partly quantised one. Each matrix is first
refitted to map the quantised model's inputs to the float model's outputs, so errors are corrected, not compounded.
"""

from collections.abc import Callable
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from blockspec.model import Source
from blockspec.nn.building import to_torch
from blockspec.nn.kernels import apply_linear
from blockspec.ops.operations import Linear
from blockspec.quantize.calibration import Batch
from blockspec.quantize.formats import QuantizedMatrix, QuantizedModel
from blockspec.quantize.lazy_module import concatenate_matrices, create_lazy_module
from blockspec.quantize.linear_groups import LinearGroup
from blockspec.quantize.rounding import EPSILON, Hessian, compute_gram_matrix, round_with_gptq, search_smoothing
from blockspec.quantize.sensitivity import VocabularySettings
from blockspec.weights import Array, Weights
from blockspec.weights import Tensor as StoredTensor
from blockspec.weights.tensor import decode_floats, encode_floats

CHUNK_WEIGHT_COUNT = 1 << 25  # weights of a vocabulary matrix that are quantised at once
CORRECTION_SHRINKAGE = 0.5  # a full correction overfits the calibration text


def _fit_correction(residual: Tensor, x: Tensor, hessian: Hessian) -> Tensor:
    """Fit a matrix from `x` to `residual` by least squares, shrunk by the fraction of the fit expected by chance."""
    cross_moments = compute_gram_matrix(residual, x) / len(x)
    fit = hessian.solve_rows(cross_moments)
    chance_variance = residual.square().mean(dim=0) * x.shape[1] / len(x)
    signal_fraction = (1 - chance_variance / ((fit * cross_moments).sum(dim=1) + EPSILON)).clamp(min=0)
    return CORRECTION_SHRINKAGE * fit * signal_fraction[:, None]


class SequentialQuantizer:
    def __init__(
        self, source: Source, weights: Weights, result: QuantizedModel, advance_progress: Callable[[float], None]
    ) -> None:
        self.source, self.weights, self.result, self.advance_progress = source, weights, result, advance_progress
        self.pending_weights: dict[str, Tensor] = {}  # dequantised weights of a group's matrices, until first use
        self.smoothings: dict[LinearGroup, Array] = {}
        self.visited_groups: set[LinearGroup] = set()
        self.stream = torch.zeros(0)  # the residual stream after the latest step
        self.shares_layers = any(len(set(stack.owners)) < len(stack.owners) for stack in source.plan.stacks)

    def quantize_vocabulary(self, name: str, settings: VocabularySettings) -> None:
        tensor, matrix_format = self.weights[name], self.result.formats[name]
        self.result.centres[name] = settings.centre.numpy()
        self.result.input_gains[name] = 1 / settings.smoothing.numpy()
        (row_count, width), chunks = tensor.shape, []
        for start in range(0, row_count, step := max(CHUNK_WEIGHT_COUNT // width, 1)):
            rows = torch.tensor(tensor.read_rows(start, min(start + step, row_count)))
            chunks.append(
                round_with_gptq(rows - settings.centre, matrix_format, settings.hessian, settings.smoothing)[0]
            )
            self.advance_progress(rows.numel())
        self.result[name] = QuantizedMatrix(*map(np.concatenate, zip(*chunks, strict=True)))

    def quantize_layers(self, batch: Batch) -> None:
        model = create_lazy_module(self.source, self.weights, self.apply_matrix)

        def create_lookup_hook(name: str) -> Callable[..., Tensor]:
            def replace_lookups(_: object, inputs: tuple[Tensor], vectors: Tensor) -> Tensor:
                dequantized = to_torch(self.result.weights[name])[inputs[0].chunk(2)[1]]
                return torch.cat([vectors.chunk(2)[0], dequantized])

            return replace_lookups

        linears = (
            entry for prefix, trace in model.plan.traces for entry in trace.find_operations(Linear, prefix).items()
        )
        router_names = {name for name, linear in linears if linear.precise}
        for name, module in model.named_modules():
            if name in router_names:  # route both halves identically, so that each expert's input rows stay paired
                module.register_forward_hook(lambda _, __, logits: torch.cat([logits.chunk(2)[0]] * 2))
            elif name.endswith("embedding.tokens"):
                module.register_forward_hook(create_lookup_hook(f"{name}.weight"))
        doubled_batch = {name: torch.cat([tensor, tensor]) for name, tensor in batch.items()}
        hidden = model.features(**doubled_batch, tap=self.record_stream).hidden  # type: ignore[arg-type]
        model.head.apply_transforms(hidden if model.plan.head.pool is None else model.head.pool_tokens(hidden, None))
        for group, smoothing in self.smoothings.items():
            self.fold_smoothing(group, smoothing)

    def record_stream(self, name: str, x: Tensor) -> None:
        if name.endswith(".stream"):
            self.stream = x.flatten(0, 1)

    def apply_matrix(self, group: LinearGroup, name: str, x: Tensor) -> Tensor:
        float_inputs, quantized_inputs = x[: len(x) // 2], x[len(x) // 2 :]
        if group not in self.visited_groups:
            self.visited_groups.add(group)
            self.quantize_group(group, float_inputs, quantized_inputs)
        weight = to_torch(self.weights[name])
        dequantized = self.pending_weights.pop(name, None)
        if dequantized is None and name in self.result.formats:  # a shared layer's later call
            dequantized = to_torch(self.result.dequantize_matrix(name)) / torch.tensor(self.smoothings.get(group, 1.0))
        return torch.cat(
            [
                apply_linear(float_inputs, weight, None),
                apply_linear(quantized_inputs, weight if dequantized is None else dequantized, None),
            ]
        )

    def quantize_group(self, group: LinearGroup, float_inputs: Tensor, quantized_inputs: Tensor) -> None:
        formats = self.result.formats
        if not (names := [name for name in group.matrix_names if name in formats]):
            return
        stream_error = None
        if group.adds_to_stream:  # scale errors by the residual stream's norm, and correct the stream's error too
            float_stream, quantized_stream = self.stream.chunk(2)
            stream_norms = float_stream.norm(dim=1, keepdim=True) + EPSILON
            token_weights = (2 * stream_norms.median() / stream_norms).clamp(max=1)
            float_inputs = float_inputs * token_weights
            quantized_inputs = quantized_inputs * token_weights
            stream_error = (float_stream - quantized_stream) * token_weights
        # A shared layer's later calls have different inputs, so add damping.
        weight = concatenate_matrices(self.weights, names)
        hessian = Hessian.from_inputs(quantized_inputs, damping=float(self.shares_layers))
        coarsest_format = min(
            (formats[name] for name in names), key=lambda candidate: candidate.get_bits_per_weight(weight.shape[1])
        )
        smoothing = torch.ones(weight.shape[1])
        if group.is_smoothed(coarsest_format):
            smoothing = search_smoothing(weight, quantized_inputs, hessian.column_costs, coarsest_format, group.heads)
            self.smoothings[group] = smoothing.numpy()
        if len(quantized_inputs) > weight.shape[1] and not self.shares_layers:  # else the fit is underdetermined
            residual = apply_linear(float_inputs - quantized_inputs, weight, None)
            weight += _fit_correction(
                residual if stream_error is None else residual.add_(stream_error), quantized_inputs, hessian
            )
        for matrix_format, name_iterator in groupby(names, formats.get):
            assert matrix_format is not None
            format_names = list(name_iterator)
            stops = np.cumsum([self.weights[name].shape[0] for name in format_names]).tolist()
            matrix, dequantized = round_with_gptq(weight[: stops[-1]], matrix_format, hessian, smoothing)
            for name, start, stop in zip(format_names, [0, *stops], stops, strict=False):
                self.result[name] = QuantizedMatrix(*(array[start:stop] for array in matrix))
                self.pending_weights[name] = dequantized[start:stop].contiguous()
            weight = weight[stops[-1] :]
            self.advance_progress(dequantized.numel())

    def fold_smoothing(self, group: LinearGroup, smoothing: Array) -> None:
        """Divide the input of `group` by `smoothing`: in its producer's parameters, or else in the graph."""
        result, float_weights = self.result, self.result.float_weights

        def scale_parameter(name: str, gain: Array, offset: float = 0.0) -> None:
            original = float_weights[name]
            gains = np.broadcast_to(gain, original.shape)
            float_weights[name] = StoredTensor(
                original.shape, lambda *span: (original.read_rows(*span) + offset) * gains[slice(*span)] - offset
            )

        if group.producer is None:
            result.input_gains |= {name: 1 / smoothing for name in group.matrix_names if name in result.formats}
            return
        for name in group.matrix_names:
            scale_parameter(name, smoothing)
        gain, name = 1 / smoothing.reshape(*group.heads, -1)[:, 0].ravel(), f"{group.producer}.weight"
        if name in result.formats:
            result.save_array(
                name,
                "scales",
                decode_floats(encode_floats(result.load_array(name, "scales") * gain[:, None], "bf16"), "bf16"),
            )
        scale_parameter(name, gain[:, None] if len(float_weights[name].shape) == 2 else gain, group.gain_offset)
        if f"{group.producer}.bias" in float_weights:
            scale_parameter(f"{group.producer}.bias", gain)
