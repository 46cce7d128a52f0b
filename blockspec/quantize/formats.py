"""Storage formats of quantised matrices, and the container of a quantised model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockspec.weights import Array, Tensor, Weights, concatenate

QUANTIZATION_TYPES = ("int8", "int4")
INT8_ZERO_POINT = 128
# Without VNNI, x86 multiplies columns 2k and 2k + 1 by inputs of up to 255, and saturates their sum at 16 bits.
PAIR_LIMIT = 128  # maximum magnitude of the sum of such a pair's signed codes, in a per-row format


@dataclass(frozen=True)
class Format:
    """Symmetric quantisation: weight = scale * (code - zero point), with a scale for each block of a row.

    A zero point per block would reduce the error, but slows onnxruntime's 4-bit matmuls by a sixth on AVX2.
    """

    bits: int
    block: int | None  # None: one scale per row, for integer matmuls on inputs with one scale per token

    @property
    def zero_point(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def code_range(self) -> tuple[int, int]:
        return (0, 15) if self.bits == 4 else (1, 255)

    def get_block_layout(self, column_count: int) -> tuple[int, int]:
        """Return the number of blocks per row and the block size. The last block may be padded."""
        return (1, column_count) if self.block is None else (-(-column_count // self.block), self.block)

    def get_bits_per_weight(self, column_count: int) -> float:
        """Return the stored bits per weight, scales included."""
        block_count, block_size = self.get_block_layout(column_count)
        return block_count * (block_size * self.bits + 16) / column_count

    def __str__(self) -> str:
        return f"{self.bits} bits " + ("by row" if self.block is None else f"in blocks of {self.block}")


class QuantizedMatrix(NamedTuple):
    codes: Array  # uint8 [rows, blocks, bytes]; 4-bit codes are packed in pairs, the first in the low nibble
    scales: Array  # [rows, blocks]; exactly representable in bf16, and signed in 4-bit formats


def pack_codes(codes: Array, bits: int) -> Array:
    """Pack pairs of 4-bit `codes` into bytes along the last axis. 8-bit codes are returned unchanged."""
    return codes if bits == 8 else np.asarray(codes[..., ::2] | codes[..., 1::2] << 4)


def unpack_codes(codes: Array, bits: int) -> Array:
    return codes if bits == 8 else np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)


@dataclass
class QuantizedModel:
    """A model's quantised matrices, stored in `directory` so that the model need not fit in memory."""

    directory: Path
    float_weights: dict[str, Tensor]  # every unquantised parameter, with any smoothing folded in
    formats: dict[str, Format] = field(default_factory=dict)
    input_gains: dict[str, Array] = field(default_factory=dict)  # smoothing that could not be folded into a parameter
    centres: dict[str, Array] = field(default_factory=dict)  # added to every row
    partitions: dict[str, list[str]] = field(default_factory=dict)  # matrix name -> names of its row ranges

    def split_rows(self, name: str, row_index: int) -> None:
        tensor = self.float_weights[name]
        self.partitions[name] = common, rare = [f"{name}.common", f"{name}.rare"]
        self.float_weights[common], self.float_weights[rare] = (
            tensor.slice_rows(0, row_index),
            tensor.slice_rows(row_index, tensor.shape[0]),
        )

    def __setitem__(self, name: str, matrix: QuantizedMatrix) -> None:
        for field_name, array in matrix._asdict().items():
            self.save_array(name, field_name, array)

    def save_array(self, name: str, field_name: str, array: Array) -> None:
        np.save(self.directory / f"{name}.{field_name}.npy", array)

    def load_array(self, name: str, field_name: str) -> Array:
        return np.asarray(np.load(self.directory / f"{name}.{field_name}.npy", mmap_mode="r"))

    def dequantize_matrix(self, name: str) -> Tensor:
        shape, matrix_format = self.float_weights[name].shape, self.formats[name]

        def read_rows(start: int, stop: int) -> Array:
            codes, scales = (self.load_array(name, field_name)[start:stop] for field_name in QuantizedMatrix._fields)
            values = (
                np.subtract(unpack_codes(codes, matrix_format.bits), matrix_format.zero_point, dtype=np.float32)
                * scales[..., None]
            )
            values = values.reshape(len(codes), -1)[:, : shape[1]]
            if name in self.input_gains:
                values = values * self.input_gains[name] + self.centres.get(name, 0)
            return np.asarray(values)

        return Tensor(shape, read_rows)

    @property
    def weights(self) -> Weights:
        """Equivalent float weights: they compute the same function, except for activation quantisation."""
        weights = self.float_weights | {name: self.dequantize_matrix(name) for name in self.formats}
        for name, partitions in self.partitions.items():
            weights[name] = concatenate([weights.pop(partition) for partition in partitions])
        return weights
