import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from blockspec.errors import BlockspecError
from blockspec.plan import Parameter, make_plan
from blockspec.spec import load_spec
from blockspec.weights import (
    Tensor,
    concatenate,
    count_stored_bytes,
    create_seeded_tensor,
    create_seeded_weights,
    read_safetensors,
    tensor,
    write_safetensors,
)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
LARGE_PARAMETER = Parameter((700, 301), std=0.5, mean=2)  # rows span the boundaries of several random streams


def test_seeded_rows_are_independent_of_chunking(monkeypatch):
    seeded = create_seeded_tensor("a", LARGE_PARAMETER, 0)
    all_rows = seeded.read()
    for start, stop in ((0, 1), (217, 218), (216, 500), (699, 700), (5, 5)):
        assert np.array_equal(seeded.read_rows(start, stop), all_rows[start:stop])
    monkeypatch.setattr(tensor, "CHUNK_VALUES", 10_000)
    chunks = list(seeded.iterate_chunks())
    assert max(chunk.size for chunk in chunks) <= 10_000 and np.array_equal(np.concatenate(chunks), all_rows)


def test_seeded_values_are_normal_and_independent():
    baseline, other_name, other_seed = (
        create_seeded_tensor(name, LARGE_PARAMETER, seed).read().ravel()
        for name, seed in (("a", 0), ("b", 0), ("a", 1))
    )
    assert (baseline.dtype, baseline.mean(), baseline.std()) == (
        np.float32,
        pytest.approx(2, abs=0.01),
        pytest.approx(0.5, abs=0.01),
    )
    assert np.mean(abs(baseline - 2) < 0.5) == pytest.approx(0.683, abs=0.005)
    streams = [values[: 1 << 16] for values in (baseline, baseline[1 << 16 :], other_name, other_seed)]
    assert abs(np.corrcoef(streams) - np.eye(4)).max() < 0.02


def test_variants_share_common_seeded_weights():
    pre, parallel = (create_seeded_weights(make_plan(load_spec(name)), 0) for name in ("pre-norm", "parallel"))
    common = pre.keys() & parallel.keys()
    assert len(common) > 40 and all(np.array_equal(pre[name].read(), parallel[name].read()) for name in common)


def test_concatenate_reads_across_tensor_boundaries():
    arrays = [np.arange(rows * 2.0).reshape(rows, 2) + rows for rows in (3, 1, 4)]
    joined = concatenate([Tensor.from_array(array) for array in arrays])
    for start in range(8):
        for stop in range(start + 1, 9):
            assert np.array_equal(joined.read_rows(start, stop), np.concatenate(arrays)[start:stop])


def test_safetensors_io_matches_the_library_and_torch_rounding(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor, "CHUNK_VALUES", 64)
    values = torch.randn(37, 9, generator=torch.Generator().manual_seed(0))
    values[0, :6] = torch.tensor([torch.inf, -torch.inf, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -0.0])
    expected = {name: values.to(dtype) for name, dtype in DTYPES.items()}
    weights_by_dtype = {
        name: Tensor((37, 9), Tensor.from_array(values.numpy()).read_rows, name) for name in reversed(DTYPES)
    }
    write_safetensors(tmp_path / "actual", weights_by_dtype, {"note": "größe"})
    assert count_stored_bytes(weights_by_dtype) == 37 * 9 * 8
    assert all(torch.equal(value, expected[name]) for name, value in load_file(tmp_path / "actual").items())
    save_file(expected, tmp_path / "expected")
    for name, stored in read_safetensors(tmp_path / "expected").items():
        assert stored.dtype == name and np.array_equal(
            np.concatenate(list(stored.iterate_chunks())), expected[name].float()
        )


def test_nan_stays_nan_in_bf16():
    nans = np.array([0x7FC00000, 0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(tensor.decode_floats(tensor.encode_floats(nans, "bf16"), "bf16")).all()


def test_bf16_conversion_is_bit_exact_at_every_rounding_boundary():
    patterns = np.arange(1 << 16, dtype=np.uint32)
    decoded = tensor.decode_floats(patterns.astype(np.uint16), "bf16")
    assert np.array_equal(decoded.view(np.uint32), patterns << 16)
    bits = (patterns[:, None] << 16) | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = bits.view(np.float32)
    expected = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    actual = tensor.encode_floats(values, "bf16")
    assert actual.dtype == np.uint16 and np.array_equal(actual, expected)


def test_unreadable_files_raise_descriptive_errors(tmp_path):
    save_file({"a": torch.ones(8), "packed": torch.ones(8, dtype=torch.int8)}, file := tmp_path / "model.safetensors")
    weights = read_safetensors(file)
    for operation in (weights["packed"].read, lambda: count_stored_bytes(weights)):
        with pytest.raises(BlockspecError, match=r"packed.* is I8"):
            operation()
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(BlockspecError, match="changed while"):
        weights["a"].read()
    with pytest.raises(BlockspecError, match="truncated"):
        read_safetensors(file)
    file.unlink()
    for operation in (weights["a"].read, lambda: read_safetensors(file)):
        with pytest.raises(BlockspecError, match="cannot read"):
            operation()
