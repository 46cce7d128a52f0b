"""Quantises one matrix to minimise the error of its outputs, not of its entries (GPTQ, Frantar et al. 2022)."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from blockspec.nn.kernels import apply_linear
from blockspec.quantize.formats import PAIR_LIMIT, Format, QuantizedMatrix, pack_codes

CLIP_RATIOS = (1.0, 0.94, 0.88, 0.82, 0.75)  # of a block's range; clipping outliers shrinks the step size
PANEL_WIDTH = 128  # columns whose errors are propagated in one matmul
# Candidate exponents of the (input, weight column) magnitudes.
SMOOTHING_EXPONENTS = ((0, 0), (0.25, 0.25), (0.25, 0.5), (0.4, 0.6), (0.5, 0.5), (0.5, 0.25))
SMOOTHING_SAMPLE_SIZE = 256  # weight rows and tokens on which the candidates are evaluated
EPSILON = 1e-30


def compute_gram_matrix(a: Tensor, b: Tensor) -> Tensor:
    """Compute aᵀb for two tensors of [tokens, width]."""
    left = a.T.contiguous()
    return apply_linear(left, left if b is a else b.T.contiguous(), None) if len(a) else left @ b


@dataclass
class Hessian:
    """H, the second moment of a layer's inputs. A weight error E has the loss trace(E H Eᵀ)."""

    moments: Tensor

    @classmethod
    def from_inputs(cls, x: Tensor, damping: float = 0.0) -> "Hessian":
        """Estimate XᵀX/n from `x`, with diagonal damping against overfitting; `damping` adds to the default."""
        token_count, width = x.shape
        moments = compute_gram_matrix(x, x) / max(token_count, 1)
        diagonal = moments.diagonal()
        variances = (diagonal - (x.sum(dim=0) / max(token_count, 1)).square()).clamp(min=0)
        min_damping = 0.2 * variances.median() + 1e-6 * diagonal.mean() + EPSILON
        diagonal += (damping + 0.1 + 0.3 * width / max(token_count, 1)) * variances + 1e-3 * diagonal + min_damping
        return cls(moments)

    @cached_property
    def column_order(self) -> Tensor:
        """Column indices by ascending diagonal; GPTQ quantises them in reverse (act-order)."""
        return self.moments.diagonal().argsort(stable=True)

    @cached_property
    def cholesky_factor(self) -> Tensor:
        factor: Tensor = torch.linalg.cholesky(self.moments[self.column_order[:, None], self.column_order])
        return factor

    @cached_property
    def column_costs(self) -> Tensor:
        """The loss per unit of squared error in each column, after later columns compensate for it."""
        return self.cholesky_factor.diagonal().square()[self.column_order.argsort()]

    def solve_rows(self, rows: Tensor) -> Tensor:
        """Compute `rows` H⁻¹."""
        return torch.cholesky_solve(rows[:, self.column_order].T, self.cholesky_factor).T[
            :, self.column_order.argsort()
        ]


def split_into_blocks(x: Tensor, matrix_format: Format) -> Tensor:
    block_count, block_size = matrix_format.get_block_layout(x.shape[-1])
    padding = block_count * block_size - x.shape[-1]
    return torch.unflatten(F.pad(x, (0, padding)) if padding else x, -1, (block_count, block_size))


def compute_scales(blocks: Tensor, matrix_format: Format, clip_ratio: float = 1.0) -> Tensor:
    """Return the scale of each block, such that its codes span `clip_ratio` of the block's range."""
    negative_peak, positive_peak = -blocks.amin(dim=-1, keepdim=True), blocks.amax(dim=-1, keepdim=True)
    peak, (min_code, max_code) = torch.maximum(negative_peak, positive_peak), matrix_format.code_range
    if matrix_format.block is None and blocks.shape[-1] > 1:
        pair_sums = blocks[..., :-1:2] + blocks[..., 1::2]
        peak = torch.maximum(peak, pair_sums.abs_().amax(dim=-1, keepdim=True))
    steps = torch.maximum(
        peak / (matrix_format.zero_point - min_code),
        torch.minimum(negative_peak, positive_peak) / (max_code - matrix_format.zero_point),
    )
    scales = (clip_ratio * steps).clamp(min=EPSILON).bfloat16().float()
    # 4 bits have one more negative code than positive ones; the scale's sign gives it to the larger extreme.
    return scales.where(negative_peak >= positive_peak, -scales) if matrix_format.bits == 4 else scales


def round_to_codes(values: Tensor, scales: Tensor, matrix_format: Format) -> Tensor:
    """Return the nearest signed codes: the stored codes minus the zero point."""
    min_code, max_code = matrix_format.code_range
    return (values / scales).round_().clamp_(min_code - matrix_format.zero_point, max_code - matrix_format.zero_point)


def search_scales(blocks: Tensor, matrix_format: Format, column_costs: Tensor) -> Tensor:
    if matrix_format.bits == 8:
        return compute_scales(blocks, matrix_format)
    candidate_scales = torch.stack([compute_scales(blocks, matrix_format, clip_ratio) for clip_ratio in CLIP_RATIOS])
    errors = [
        round_to_codes(blocks, scales, matrix_format)
        .mul_(scales)
        .sub_(blocks)
        .square_()
        .mul_(column_costs)
        .sum(-1, True)
        for scales in candidate_scales
    ]
    return candidate_scales.gather(0, torch.stack(errors).min(dim=0, keepdim=True).indices)[0]


def _pack_matrix(signed_codes: Tensor, scales: Tensor, matrix_format: Format) -> QuantizedMatrix:
    return QuantizedMatrix(
        pack_codes((signed_codes.short() + matrix_format.zero_point).byte().numpy(), matrix_format.bits),
        scales[..., 0].numpy(),
    )


def round_to_nearest(weight: Tensor, matrix_format: Format) -> QuantizedMatrix:
    assert matrix_format.block is not None
    blocks = split_into_blocks(weight, matrix_format)
    scales = compute_scales(blocks, matrix_format)
    return _pack_matrix(round_to_codes(blocks, scales, matrix_format), scales, matrix_format)


def round_with_gptq(
    weight: Tensor, matrix_format: Format, hessian: Hessian, smoothing: Tensor
) -> tuple[QuantizedMatrix, Tensor]:
    """Return the GPTQ codes of `weight * smoothing`, and the dequantised, unsmoothed weight."""
    order, width = hessian.column_order, weight.shape[1]
    scales = search_scales(
        split_into_blocks(weight * smoothing, matrix_format),
        matrix_format,
        split_into_blocks(hessian.column_costs / smoothing**2, matrix_format),
    )
    steps = scales[..., 0].T.contiguous()  # [blocks, rows]
    feedback = (hessian.cholesky_factor / hessian.cholesky_factor.diagonal()).T  # [column, previously quantised column]
    errors = weight.T[order].contiguous()  # each column is replaced by its error once quantised
    codes, inverse_order = torch.empty(errors.shape, dtype=torch.int8), order.argsort()
    pair_indices = inverse_order[(order ^ 1).clamp(max=width - 1)].tolist()
    for stop in range(width, 0, -PANEL_WIDTH):
        start = max(stop - PANEL_WIDTH, 0)
        block_indices = order[start:stop] // matrix_format.get_block_layout(width)[1]
        panel_steps = steps[block_indices] / smoothing[order[start:stop], None]
        compensated = torch.addmm(errors[start:stop], feedback[start:stop, stop:], errors[stop:])
        panel_feedback, panel = feedback[start:stop, start:stop].contiguous(), errors[start:stop]
        for index in reversed(range(stop - start)):
            code = round_to_codes(
                compensated[index].addmv_(panel[index + 1 :].T, panel_feedback[index, index + 1 :]),
                panel_steps[index],
                matrix_format,
            )
            if matrix_format.block is None and (pair_index := pair_indices[start + index]) > start + index:
                pair_code = codes[pair_index].float()
                code.clamp_(-PAIR_LIMIT - pair_code, PAIR_LIMIT - pair_code)
            codes[start + index] = code
            panel[index].addcmul_(code, panel_steps[index], value=-1)
    return _pack_matrix(
        split_into_blocks(codes[inverse_order].T.contiguous(), matrix_format), scales, matrix_format
    ), weight - errors[inverse_order].T


def estimate_output_error(weight: Tensor, matrix_format: Format, column_costs: Tensor) -> Tensor:
    """Return each output's expected squared error. Rounding with step s has variance s² / 12."""
    return (
        compute_scales(split_into_blocks(weight, matrix_format), matrix_format)[..., 0].square()
        @ split_into_blocks(column_costs, matrix_format).sum(dim=-1)
        / 12
    )


def search_smoothing(
    weight: Tensor, x: Tensor, column_costs: Tensor, matrix_format: Format, heads: tuple[int, int]
) -> Tensor:
    """Return per-channel factors that multiply the columns of `weight` and divide `x`, to reduce outliers in both.

    As in SmoothQuant (Xiao et al. 2022) and AWQ (Lin et al. 2023), the best of SMOOTHING_EXPONENTS is selected.
    """
    # Row lengths are powers of two, so a power-of-two stride samples every first token. GPT-2 needs their outliers.
    stride = 2 ** (max(len(x) // SMOOTHING_SAMPLE_SIZE, 1).bit_length() - 1)
    weight, x = weight[:: -(-len(weight) // SMOOTHING_SAMPLE_SIZE)], x[::stride]

    def compute_log_magnitudes(squares: Tensor) -> Tensor:
        grouped = squares.view(*heads, -1)
        floored = grouped.mean(dim=1, keepdim=True) + 0.05 * squares.median() + EPSILON
        log_magnitudes = floored.expand_as(grouped).flatten().log() / 2
        return log_magnitudes - log_magnitudes.median()

    def compute_normalized_squares(rows: Tensor) -> Tensor:
        """Return each column's mean square over normalised `rows`: each has its own scale, so all count equally."""
        squares = rows.square()
        return (1 / (squares.mean(dim=1) + EPSILON)) @ squares / max(len(rows), 1)

    def estimate_loss(smoothing: Tensor) -> float:
        smoothed = weight * smoothing
        squared_steps = split_into_blocks(x / smoothing, matrix_format).abs().amax(dim=-1).div(127).square()
        # The clamp limits the effect of first-token outliers.
        mean_squared_steps = squared_steps.clamp(max=10 * squared_steps.sum(dim=1).median()).mean(dim=0)
        input_loss = (
            mean_squared_steps @ split_into_blocks(smoothed.square().sum(dim=0), matrix_format).sum(dim=-1) / 12
        )
        return float(estimate_output_error(smoothed, matrix_format, column_costs / smoothing**2).sum() + input_loss)

    if not len(x):
        return torch.ones(len(column_costs))
    log_inputs = compute_log_magnitudes(compute_normalized_squares(x) if matrix_format.block is None else column_costs)
    log_columns = compute_log_magnitudes(compute_normalized_squares(weight))
    return min(
        (
            (input_exponent * log_inputs - column_exponent * log_columns).exp().clamp(1 / 8, 32)
            for input_exponent, column_exponent in SMOOTHING_EXPONENTS
        ),
        key=estimate_loss,
    )
