"""A batch being decoded: one preallocated cache, updated in place."""

from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from blockspec.plan.files import DECODE_FILE, MODEL_FILE
from blockspec.runtime.engine import (
    CACHE_TYPES,
    Engine,
    Feeds,
    get_present_name,
    run_on_device_thread,
    run_with_binding,
)
from blockspec.runtime.providers import ort
from blockspec.weights import Array

INT64 = 7  # ONNX's TensorProto.INT64
CAPTURE_IDS = count(1)


class Snapshot(NamedTuple):
    lengths: Array
    fixed_states: dict[str, Array]


class DecodingState:
    """The cache holds non-padding tokens only. A row of length 0 ignores the contents of its buffers."""

    def __init__(self, engine: Engine, batch: int, capacity: int) -> None:
        self.engine, self.batch, self.capacity = engine, batch, capacity
        self.cache = engine.allocate_cache(batch, capacity)
        self.lengths = np.zeros(batch, np.int64)
        self.memory: Feeds = {}
        self.binding = self._bind_cache(MODEL_FILE)

    def reset_rows(self, memory: Feeds | None = None) -> None:
        """Empty every row. `memory` is the encoder's output, for a model that has one."""
        self.lengths[:] = 0
        if memory:
            self.memory = memory
            self.release_graph_runner()

    @run_on_device_thread
    def _bind_cache(self, file: str) -> Any:
        binding = self.engine.get_graph(file).io_binding()
        for name, value in self.cache.items():
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(get_present_name(name), value)
        return binding

    @run_on_device_thread
    def feed_tokens(
        self, ids: Array, mask: Array, logits_count: int = 1, best_only: bool = False, **extras: Array
    ) -> Array:
        """Append each row's non-padding tokens, and return the last logits, [batch, logits_count, vocabulary].

        With `best_only`, only each column's largest logit is guaranteed to be exact.
        """
        past_mask = np.arange(self.lengths.max()) < self.lengths[:, None]
        feeds = {
            "input_ids": ids,
            "attention_mask": np.concatenate([past_mask, mask], axis=1, dtype=np.int64),
            **extras,
        }
        feeds = self.engine.add_default_inputs(MODEL_FILE, feeds) | self.engine.build_optional_feeds(
            logits_from=-logits_count, best_only=best_only
        )
        logits = np.empty((self.batch, logits_count, self.engine.interface.head.outputs), np.float32)
        self.binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        run_with_binding(self.engine.get_graph(MODEL_FILE), self.binding, feeds | self.memory)
        self.lengths += mask.sum(axis=1)
        return logits

    @run_on_device_thread
    def take_snapshot(self) -> Snapshot:
        """Return the state that `roll_back` restores. Call this before feeding tokens that may be rejected."""
        return Snapshot(self.lengths.copy(), {name: self.read_state(name) for name in self.engine.fixed_state_names})

    @run_on_device_thread
    def roll_back(self, snapshot: Snapshot, row: int, length: int) -> None:
        """Shorten `row` to `length`. With fixed-size state, which cannot be truncated, return it to `snapshot`."""
        self.lengths[row] = snapshot.lengths[row] if snapshot.fixed_states else length
        for name, saved_state in snapshot.fixed_states.items():
            state = self.read_state(name)
            state[row] = saved_state[row]
            self.write_state(name, state)

    @run_on_device_thread
    def read_state(self, name: str) -> Array:
        """Copy the buffer `name` to the host. numpy has no bf16, so that type is returned as uint16."""
        value = self.cache[name]
        onnx_type, bits_dtype = CACHE_TYPES[value.data_type()]
        array = np.empty(value.shape(), bits_dtype)
        ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx_type).update_inplace(value)
        return array

    @run_on_device_thread
    def write_state(self, name: str, array: Array) -> None:
        value = self.cache[name]
        value.update_inplace(ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, CACHE_TYPES[value.data_type()][0]))

    @cached_property
    def can_use_cuda_graph(self) -> bool:
        """decode.onnx copies each row's active experts, which is faster only while that is fewer than all experts."""
        return DECODE_FILE in self.engine.files and self.batch <= (self.engine.interface.sparsity or self.batch)

    @cached_property
    def graph_runner(self) -> "CudaGraphRunner":
        return self.engine.dispatch(CudaGraphRunner, self, self._bind_cache(DECODE_FILE))

    @run_on_device_thread
    def release_graph_runner(self) -> None:
        """Free the captured graph, which holds the addresses of this cache and of the encoder's output."""
        if runner := self.__dict__.pop("graph_runner", None):
            runner.release_graph()

    @run_on_device_thread
    def close(self) -> None:
        """Free the device memory. Garbage collection would do so on any thread."""
        self.release_graph_runner()
        self.cache, self.memory, self.binding = {}, {}, None


class CudaGraphRunner:
    """Runs decode.onnx as a CUDA graph: its inputs keep their addresses, so one captured step is replayed.

    Every row must get exactly one non-padding token, and have a free position in the cache.
    """

    def __init__(self, decoding: DecodingState, binding: Any) -> None:
        engine, batch = decoding.engine, decoding.batch
        self.engine, self.lengths, self.binding, self.graph = (
            engine,
            decoding.lengths,
            binding,
            engine.get_graph(DECODE_FILE),
        )
        self.state = engine.copy_to_device(np.zeros((2, batch), np.int64), INT64)
        self.next_tokens = engine.copy_to_device(np.zeros(batch, np.int64), INT64)
        self.logits = engine.copy_to_device(
            np.zeros((batch, engine.interface.head.outputs), np.float32), CACHE_TYPES["tensor(float)"][0]
        )
        self.memory = {
            name: engine.copy_to_device(value, INT64) if isinstance(value, np.ndarray) else value
            for name, value in decoding.memory.items()
        }
        for name, value in {"state": self.state, **self.memory}.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output("logits", self.logits)
        binding.bind_ortvalue_output("next_tokens", self.next_tokens)
        self.capture_id, self.options = next(CAPTURE_IDS), ort.RunOptions()
        self.options.add_run_config_entry("gpu_graph_id", str(self.capture_id))

    @run_on_device_thread
    def run_step(self, ids: Array) -> Array:
        """Append `ids`, one for each row, and return the greedy next ids. The logits stay on the device."""
        self.state.update_inplace(np.stack([ids, self.lengths]))
        run_with_binding(self.graph, self.binding, {}, self.options)
        self.lengths += 1
        token_ids: Array = self.next_tokens.numpy().copy()
        return token_ids

    @run_on_device_thread
    def read_logits(self) -> Array:
        """Copy the last step's logits, [batch, vocabulary], to the host."""
        logits: Array = self.logits.numpy()
        return logits if self.engine.device == "cuda" else logits.copy()  # on the CPU it is a view

    def release_graph(self) -> None:
        if self.engine.device == "cuda":
            self.graph.release_captured_graph(self.capture_id)
