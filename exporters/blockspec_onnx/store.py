"""The external data file. Graphs reserve byte ranges in it; the data is streamed afterwards, in chunks."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx_ir as ir

from blockspec.atomic_file import sync_file
from blockspec.plan.files import DATA_FILE
from blockspec.progress import show_progress
from blockspec.weights import Array, Tensor
from blockspec.weights.tensor import encode_floats
from blockspec_onnx.graph import FLOAT_NAMES, Type

ALIGNMENT = 64
MAX_WRITERS = 8
BATCH_BYTES, SYNC_INTERVAL_BYTES = 1 << 20, 1 << 26

ChunkReader = Callable[[], Iterable[Array]]


class ExternalDataStore:
    """Shared by all of an export's graphs, so that each tensor is stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, ir.ExternalTensor] = {}
        self.chunk_readers: dict[str, ChunkReader] = {}
        self.size = 0

    def reserve(self, name: str, dtype: Type, shape: tuple[int, ...], chunks: ChunkReader) -> ir.ExternalTensor:
        """Reserve a byte range for `name`. `chunks` yields the tensor's data in order, when the file is written."""
        if name not in self.tensors:
            offset, length = self.size + -self.size % ALIGNMENT, math.ceil(math.prod(shape) * dtype.itemsize)
            self.tensors[name] = ir.ExternalTensor(DATA_FILE, offset, length, dtype, shape=ir.Shape(shape), name=name)
            self.chunk_readers[name], self.size = chunks, offset + length
        return self.tensors[name]

    def reserve_floats(self, name: str, tensor: Tensor, dtype: Type) -> ir.ExternalTensor:
        if name in self.tensors and self.tensors[name].dtype != dtype:
            name = f"{name}.{FLOAT_NAMES[dtype]}"
        return self.reserve(
            name, dtype, tensor.shape, lambda: (encode_floats(x, FLOAT_NAMES[dtype]) for x in tensor.iterate_chunks())
        )

    def write(self, output_directory: Path) -> None:
        path = output_directory / DATA_FILE
        with path.open("wb") as file:
            file.truncate(self.size)

        def write_batch(names: list[str]) -> int:
            byte_count = 0
            with path.open("r+b") as file:
                for name in names:
                    file.seek(self.tensors[name].offset or 0)
                    chunks = self.chunk_readers[name]()
                    byte_count += sum(file.write(np.ascontiguousarray(chunk).data) for chunk in chunks)
            return byte_count

        batches = groupby(self.tensors, lambda name: (self.tensors[name].offset or 0) // BATCH_BYTES)
        # Reading, converting and writing all release the GIL.
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_WRITERS))
        try:
            with show_progress("Writing weights", self.size) as advance:
                unsynced_bytes = 0
                for byte_count in pool.map(write_batch, [list(names) for _, names in batches]):
                    advance(byte_count)
                    if (unsynced_bytes := unsynced_bytes + byte_count) >= SYNC_INTERVAL_BYTES:
                        sync_file(path)  # while the writers continue, so that the final sync has little left
                        unsynced_bytes = 0
        finally:
            pool.shutdown(cancel_futures=True)
