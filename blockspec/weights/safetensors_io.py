"""Reads and writes safetensors files in chunks.

The safetensors library only validates the file: it can only map a whole file, or write tensors that are all in memory,
so the I/O is done here.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from blockspec.errors import BlockspecError
from blockspec.plan.target import DTYPE_BYTES
from blockspec.weights.tensor import Array, Tensor, Weights, decode_floats, encode_floats

DTYPE_CODES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
STORAGE_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Return lazy tensors. A non-float tensor has its safetensors code as `dtype`, and raises only when read."""
    try:
        with safe_open(path, "np"), path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header, file_signature = json.loads(file.read(header_size)), _get_file_signature(file)
    except SafetensorError as error:
        raise BlockspecError(f"{path} is truncated, or is not a safetensors file ({error})") from None
    except OSError as error:
        raise BlockspecError(f"cannot read {path}: {error.strerror or error}") from None
    header.pop("__metadata__", None)
    return {
        name: _create_lazy_tensor(path.absolute(), file_signature, name, entry, 8 + header_size)
        for name, entry in header.items()
    }


def _get_file_signature(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _create_lazy_tensor(
    path: Path, file_signature: tuple[int, int], name: str, entry: dict[str, Any], data_start: int
) -> Tensor:
    code, shape = entry["dtype"], tuple(entry["shape"]) or (1,)
    dtype = {code: dtype for dtype, code in DTYPE_CODES.items()}.get(code, "fp32" if code in STORAGE_DTYPES else code)
    row_size = math.prod(shape[1:])

    def read_rows(start: int, stop: int) -> Array:
        if code not in STORAGE_DTYPES:
            raise BlockspecError(f"{name} in {path} is {code}; pre-quantised weights cannot be read")
        storage_dtype = np.dtype(STORAGE_DTYPES[code])
        offset = data_start + entry["data_offsets"][0] + start * row_size * storage_dtype.itemsize
        try:
            with path.open("rb") as file:
                if _get_file_signature(file) != file_signature:
                    raise BlockspecError(f"{path} changed while it was being read; try again")
                stored = np.fromfile(file, storage_dtype, (stop - start) * row_size, offset=offset)
        except OSError as error:
            raise BlockspecError(f"cannot read {path}: {error.strerror or error}") from None
        return decode_floats(stored, dtype).reshape(stop - start, *shape[1:])

    return Tensor(shape, read_rows, dtype)


def write_safetensors(path: Path, weights: Weights, metadata: Mapping[str, str]) -> None:
    """Write `weights` to `path`, each tensor in its own dtype."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    ordered = sorted(weights.items(), key=lambda item: -_get_item_size(*item))  # largest item size first, for alignment
    end = 0
    for name, tensor in ordered:
        start, end = end, end + math.prod(tensor.shape) * DTYPE_BYTES[tensor.dtype]
        header[name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with path.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for _, tensor in ordered:
            for chunk in tensor.iterate_chunks():
                file.write(encode_floats(chunk, tensor.dtype).data)


def count_stored_bytes(weights: Weights) -> int:
    return sum(math.prod(tensor.shape) * _get_item_size(name, tensor) for name, tensor in weights.items())


def _get_item_size(name: str, tensor: Tensor) -> int:
    if tensor.dtype not in DTYPE_BYTES:
        raise BlockspecError(f"{name} is {tensor.dtype}; pre-quantised weights cannot be read")
    return DTYPE_BYTES[tensor.dtype]
