"""Lazy tensors that are read by row range, so that no model has to fit in memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

Array = NDArray[Any]

CHUNK_VALUES = 1 << 20  # 4 MB of fp32, which stays in the processor's cache between steps
BF16_NAN_BITS = np.uint16(0x7FC0)


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    read_rows: Callable[[int, int], Array]  # [start, stop) of the first axis, as read-only fp32
    dtype: str = "fp32"  # the narrowest of fp32, fp16 and bf16 known to hold the values exactly

    @classmethod
    def from_array(cls, array: Array) -> "Tensor":
        return cls(array.shape, lambda start, stop: np.asarray(array[start:stop], np.float32))

    def read(self) -> Array:
        return self.read_rows(0, self.shape[0])

    def slice_rows(self, start: int, stop: int) -> "Tensor":
        """Return a lazy view of rows [`start`, `stop`)."""
        return Tensor(
            (stop - start, *self.shape[1:]), lambda first, last: self.read_rows(start + first, start + last), self.dtype
        )

    def add_leading_axis(self) -> "Tensor":
        """Return a lazy view with a new leading axis of size 1, for stacking."""
        return Tensor((1, *self.shape), lambda start, stop: self.read()[None], self.dtype)

    def iterate_chunks(self) -> Iterator[Array]:
        rows_per_chunk = max(1, CHUNK_VALUES // max(1, math.prod(self.shape[1:])))
        for start in range(0, self.shape[0], rows_per_chunk):
            yield self.read_rows(start, min(start + rows_per_chunk, self.shape[0]))


Weights = Mapping[str, Tensor]


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` lazily along the first axis."""
    offsets = np.cumsum([0, *(tensor.shape[0] for tensor in tensors)]).tolist()

    def read_rows(start: int, stop: int) -> Array:
        arrays = [
            tensor.read_rows(max(start - offset, 0), min(stop - offset, tensor.shape[0]))
            for tensor, offset in zip(tensors, offsets, strict=False)
            if offset < stop and start < offset + tensor.shape[0]
        ]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    dtypes = {tensor.dtype for tensor in tensors}
    return Tensor((offsets[-1], *tensors[0].shape[1:]), read_rows, dtypes.pop() if len(dtypes) == 1 else "fp32")


def encode_floats(values: Array, dtype: str) -> Array:
    """Round fp32 `values` to `dtype`, ties to even. bf16 is returned as uint16, with every NaN as BF16_NAN_BITS."""
    values = np.ascontiguousarray(values, np.float32)
    if dtype == "bf16":
        with np.errstate(invalid="ignore"):  # set by signalling NaNs
            return np.where(np.isnan(values), BF16_NAN_BITS, values.astype(bfloat16).view(np.uint16))
    with np.errstate(over="ignore"):
        return values.astype(np.float16) if dtype == "fp16" else values


def decode_floats(stored: Array, dtype: str) -> Array:
    """Convert `stored`, in the representation that `encode_floats` returns for `dtype`, to fp32."""
    return (stored.view(bfloat16) if dtype == "bf16" else stored).astype(np.float32, copy=False)
