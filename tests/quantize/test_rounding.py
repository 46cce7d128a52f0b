import numpy as np
import pytest
import torch

from blockspec.quantize.formats import Format, QuantizedModel, pack_codes, unpack_codes
from blockspec.quantize.rounding import Hessian, round_to_nearest, round_with_gptq
from blockspec.weights import Tensor
from tests.support import compute_relative_error

FORMATS = [Format(4, 16), Format(4, 64), Format(8, 32), Format(8, None)]


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def dequantize_matrix(matrix, matrix_format, weight, directory):
    result = QuantizedModel(directory, {"w": Tensor.from_array(weight.numpy())}, {"w": matrix_format})
    result["w"] = matrix
    return torch.tensor(result.dequantize_matrix("w").read())


def test_first_code_of_a_pair_is_in_the_low_nibble():
    assert pack_codes(np.array([[1, 2, 15, 0]], np.uint8), 4).tolist() == [[0x21, 0x0F]]
    assert unpack_codes(np.array([[0x21]], np.uint8), 4).tolist() == [[1, 2]]


@pytest.mark.parametrize("matrix_format", FORMATS[:-1], ids=str)
@pytest.mark.parametrize("column_count", [1, 70, 128])
def test_round_to_nearest_is_within_one_step(matrix_format, column_count, tmp_path):
    weight = sample_normal(9, column_count)
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 5, weight[2] * 1e-8
    matrix = round_to_nearest(weight, matrix_format)
    steps = np.repeat(abs(matrix.scales), matrix_format.get_block_layout(column_count)[1], axis=1)[:, :column_count]
    dequantized = dequantize_matrix(matrix, matrix_format, weight, tmp_path)
    assert ((dequantized - weight).abs().numpy() <= steps).all()
    assert not dequantized[0].any()
    assert compute_relative_error(dequantized[3:], weight[3:]) < (0.12 if matrix_format.bits == 4 else 0.02)


@pytest.mark.parametrize("matrix_format", FORMATS, ids=str)
def test_gptq_halves_the_error_on_held_out_correlated_inputs(matrix_format, tmp_path):
    weight, mixing = sample_normal(40, 200), sample_normal(200, 200, seed=1) * torch.logspace(0, -4, 200)[:, None]
    calibration_inputs = sample_normal(2000, 200, seed=2) @ mixing
    held_out_inputs = sample_normal(500, 200, seed=3) @ mixing
    smoothing = sample_normal(200, seed=4).mul(0.1).exp()
    matrix, dequantized = round_with_gptq(weight, matrix_format, Hessian.from_inputs(calibration_inputs), smoothing)
    assert (
        compute_relative_error(dequantize_matrix(matrix, matrix_format, weight, tmp_path) / smoothing, dequantized)
        < 1e-5
    )
    _, baseline = round_with_gptq(weight, matrix_format, Hessian(torch.eye(200)), smoothing)  # no error feedback
    expected = held_out_inputs @ weight.T
    assert compute_relative_error(held_out_inputs @ dequantized.T, expected) < 0.5 * compute_relative_error(
        held_out_inputs @ baseline.T, expected
    )


@pytest.mark.parametrize("x", [torch.zeros(0, 40), torch.zeros(5, 40), torch.ones(5, 40), sample_normal(2, 40) * 1e6])
def test_error_is_bounded_with_few_or_degenerate_inputs(x):
    """An expert to which few tokens are routed has such inputs."""
    weight = sample_normal(30, 40, seed=1)
    _, dequantized = round_with_gptq(weight, Format(4, 16), Hessian.from_inputs(x), torch.ones(40))
    assert compute_relative_error(dequantized, weight) < 0.2


def test_no_pair_of_products_can_saturate_without_vnni():
    weight, x = sample_normal(64, 97).sign(), sample_normal(300, 8, seed=1) @ sample_normal(8, 97, seed=2)
    matrix, _ = round_with_gptq(weight, Format(8, None), Hessian.from_inputs(x), torch.ones(97))
    signed_codes = matrix.codes[:, 0].astype(int) - 128
    pairs = signed_codes[:, :-1].reshape(64, -1, 2)
    assert 255 * max(pairs.clip(min=0).sum(axis=-1).max(), -pairs.clip(max=0).sum(axis=-1).min()) < 2**15
