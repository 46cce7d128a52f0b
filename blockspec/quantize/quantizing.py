"""The quantisation pipeline: estimate sensitivities, allocate formats, quantise the matrices."""

import math
from pathlib import Path

import numpy as np
import torch

from blockspec.errors import BlockspecError
from blockspec.model import Source
from blockspec.plan import Target
from blockspec.progress import show_progress
from blockspec.quantize.allocation import allocate_formats, list_candidate_formats
from blockspec.quantize.calibration import build_batch, build_sensitivity_batch
from blockspec.quantize.formats import QuantizedMatrix, QuantizedModel
from blockspec.quantize.linear_groups import list_vocabulary_matrices
from blockspec.quantize.rounding import round_to_nearest
from blockspec.quantize.sensitivity import SensitivityEstimator
from blockspec.quantize.sequential import SequentialQuantizer
from blockspec.weights import Array, Weights

# Frequent tokens have low ids, so the first eighth of a large vocabulary may get more bits than the rest.
MIN_SPLIT_VOCAB_SIZE, COMMON_TOKEN_DIVISOR = 8192, 8


def quantize_model(
    source: Source,
    weights: Weights,
    quantization_type: str,
    target: Target,
    directory: Path,
    rows: Array,
    decoder_start_id: int = 0,
    bits: float | None = None,
) -> QuantizedModel:
    """Quantise `weights`, calibrating on `rows` of token ids. The result stores its matrices in `directory`."""
    plan, on_cpu = source.plan, target.name == "cpu"
    result = QuantizedModel(directory, dict(weights))
    for name in list_vocabulary_matrices(plan):
        if quantization_type == "int4" and (row_count := weights[name].shape[0]) >= MIN_SPLIT_VOCAB_SIZE:
            result.split_rows(name, row_count // COMMON_TOKEN_DIVISOR // 64 * 64)
    weights = dict(result.float_weights)
    candidates = list_candidate_formats(
        plan, result, quantization_type, allow_per_row=on_cpu and target.dtype == "fp32"
    )
    weight_count = sum(math.prod(weights[name].shape) for name in candidates)
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            show_progress("Quantising", weight_count) as advance_progress,
        ):
            estimator = SensitivityEstimator(source, result, candidates, quantizes_inputs=on_cpu)
            estimator.estimate_losses(build_sensitivity_batch(plan, rows, decoder_start_id))
            result.formats = allocate_formats(plan, weights, quantization_type, candidates, estimator.losses, bits)
            quantizer = SequentialQuantizer(source, weights, result, advance_progress)
            for name, settings in estimator.vocabulary_settings.items():
                if name in result.formats:
                    quantizer.quantize_vocabulary(name, settings)
            quantizer.quantize_layers(build_batch(plan, rows, decoder_start_id))
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        raise BlockspecError(f"cannot quantise {plan.name}: its activations or gradients are not finite") from None
    return result


def quantize_round_to_nearest(
    source: Source, weights: Weights, quantization_type: str, directory: Path
) -> QuantizedModel:
    """Round every weight to its nearest code, without calibration."""
    result = QuantizedModel(directory, dict(weights))
    result.formats = formats = {
        name: candidates[0]
        for name, candidates in list_candidate_formats(
            source.plan, result, quantization_type, allow_per_row=False
        ).items()
    }
    with show_progress("Quantising", sum(source.plan.parameters[name].size for name in formats)) as advance_progress:
        for name, matrix_format in formats.items():
            chunks = [round_to_nearest(torch.tensor(rows), matrix_format) for rows in weights[name].iterate_chunks()]
            result[name] = QuantizedMatrix(*map(np.concatenate, zip(*chunks, strict=True)))
            advance_progress(source.plan.parameters[name].size)
    return result
