"""An export directory, opened on one device."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil

from blockspec.atomic_output import read_manifest
from blockspec.errors import BlockspecError
from blockspec.memory import require_memory
from blockspec.model.source import ASSET_FILES
from blockspec.plan.files import DATA_FILE, DECODE_FILE, ENCODER_FILE, MODEL_FILE, TENSORS_FILE
from blockspec.runtime.cuda_thread import CUDA_THREAD
from blockspec.runtime.export_files import read_export, read_interface
from blockspec.runtime.providers import get_cuda_error, open_graph, ort, resolve_device
from blockspec.weights import Array

# ONNX's type code for each cache type, and a numpy type of the same size.
CACHE_TYPES = {
    "tensor(float)": (1, np.float32),
    "tensor(float16)": (10, np.float16),
    "tensor(bfloat16)": (16, np.uint16),
}

Feeds = dict[str, Any]  # numpy arrays, or OrtValues


def run_on_device_thread[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method that uses the device, of an Engine or of an object with an `engine`."""

    @wraps(method)
    def dispatch_method(self: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(self, "engine", self).dispatch(method, self, *arguments, **options)

    return cast(Method, dispatch_method)


class Engine:
    """Reads only the files that the manifest lists, and never those of two exports.

    `manifest` describes a directory that is still being staged. `models` replaces some graph files, by name.
    """

    def __init__(
        self,
        directory: Path,
        device: str = "auto",
        threads: int | None = None,
        manifest: Mapping[str, Any] | None = None,
        models: Mapping[str, bytes] | None = None,
    ) -> None:
        self.directory, self.threads, self.models = directory.absolute(), threads, models or {}
        self.manifest, self.is_staged = manifest or read_export(directory), manifest is not None
        self.files = frozenset(self.manifest["files"])
        with self.guard_file_reads():
            self.interface = read_interface(directory, self.manifest)
            self.assets = {name: (directory / name).read_bytes() for name in ASSET_FILES if name in self.files}
        self.device = resolve_device(device, self.manifest["target"])
        if self.device == "cpu" and self.manifest["dtype"] == "bf16":
            reason = f" ({get_cuda_error()})" if device == "auto" else ""
            raise BlockspecError(f"this export is bf16, which onnxruntime runs only on CUDA{reason}")
        self.graph_files = [name for name in (MODEL_FILE, ENCODER_FILE, DECODE_FILE) if name in self.files]
        self.graphs: dict[str, Any] = {}
        self.session_config: dict[str, str] = {}
        if self.interface.encoder:  # or the idle graph's threads would spin against the busy one's
            self.session_config["session.force_spinning_stop"] = "1"
        if self.device == "cpu" and 2 * self.manifest["data_bytes"] > psutil.virtual_memory().available:
            self.session_config["session.disable_prepacking"] = "1"  # weights then stay mapped from the file

    @contextmanager
    def guard_file_reads(self) -> Iterator[None]:
        """Raise BlockspecError on exit if another export has replaced this one, whatever else went wrong.

        The old manifest leaves the directory before any new file arrives, so an equal manifest implies equal files.
        """
        try:
            yield
        finally:
            if not self.is_staged and read_manifest(self.directory) != self.manifest:
                raise BlockspecError(f"{self.directory} was exported again while it was being read; open it again")

    def dispatch[Result](self, function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        """Call `function`, on the CUDA thread if it would use the GPU there."""
        if "cuda" in (self.device, self.manifest["target"]):  # a `cuda` export takes the same path on the CPU
            return CUDA_THREAD.call(function, *arguments, **options)
        return function(*arguments, **options)

    def load_graphs(self) -> None:
        """Load every graph now. Afterwards the engine reads no file, and may be shared between threads."""
        for file in self.graph_files:
            self.get_graph(file)

    def get_graph(self, file: str) -> Any:
        if file not in self.graphs:
            with self.guard_file_reads():
                graph = self.dispatch(self._open_graph, file)
            self.graphs[file] = graph
        return self.graphs[file]

    def _open_graph(self, file: str) -> Any:
        on_gpu = self.device == "cuda"
        model = self.models.get(file) or self.directory / file
        capture, shared_weights = on_gpu and file == DECODE_FILE, self.shared_weights if on_gpu else None
        return open_graph(
            model, self.directory, self.device, self.threads, capture, shared_weights, self.session_config
        )

    @cached_property
    def shared_weights(self) -> dict[str, Any]:
        """The weights by name, copied to the GPU once and shared by all graphs."""
        if TENSORS_FILE not in self.files:
            return {}
        data, shared_weights = np.memmap(self.directory / DATA_FILE, np.uint8, "r"), {}
        for name, (onnx_type, shape, offset, length) in json.loads(
            (self.directory / TENSORS_FILE).read_bytes()
        ).items():
            bits = data[offset : offset + length].view(f"u{length // math.prod(shape)}").reshape(shape)
            # add_initializer accepts only an OrtValue that does not own its memory.
            shared_weights[name] = ort.OrtValue.from_dlpack(self.copy_to_device(bits, onnx_type))
        return shared_weights

    @run_on_device_thread
    def copy_to_device(self, array: Array, onnx_type: int) -> Any:
        """Return an OrtValue on the device that interprets the bits of `array` as `onnx_type`."""
        host = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx_type)
        if self.device == "cpu":
            return host
        try:
            value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), onnx_type, "cuda")
        except Exception as error:  # onnxruntime's exceptions have no common base
            raise BlockspecError(f"cannot allocate {array.nbytes:,} bytes on the GPU: {error}") from None
        if array.size:
            value.update_inplace(host)
        return value

    @cached_property
    def cache_inputs(self) -> list[Any]:
        return [state for state in self.get_graph(MODEL_FILE).get_inputs() if state.name.startswith("past_")]

    @cached_property
    def fixed_state_names(self) -> list[str]:
        """The cache inputs that have no token axis."""
        return [state.name for state in self.cache_inputs if not state.name.startswith("past_key_values.")]

    @cached_property
    def optional_input_names(self) -> set[str]:
        """The main graph's optional inputs."""
        return {initializer.name for initializer in self.get_graph(MODEL_FILE).get_overridable_initializers()}

    def build_optional_feeds(self, **values: int) -> Feeds:
        """Return feeds for those `values` that are optional inputs of the main graph."""
        return {name: np.array([value]) for name, value in values.items() if name in self.optional_input_names}

    @run_on_device_thread
    def allocate_cache(self, batch: int, capacity: int) -> Feeds:
        arrays: dict[str, Array] = {}
        for state in self.cache_inputs:  # after the batch, only the token axis is symbolic
            shape = [size if isinstance(size, int) else capacity for size in state.shape[1:]]
            arrays[state.name] = np.zeros((batch, *shape), CACHE_TYPES[state.type][1])
        if capacity and self.device == "cpu":
            require_memory(sum(array.nbytes for array in arrays.values()), f"a cache for {batch} x {capacity} tokens")
        return {
            state.name: self.copy_to_device(arrays[state.name], CACHE_TYPES[state.type][0])
            for state in self.cache_inputs
        }

    @run_on_device_thread
    def run_graph(
        self, file: str, feeds: Feeds, output_names: Sequence[str], device_prefix: str | None = None
    ) -> Feeds:
        """Return the `output_names` as numpy arrays, and those with `device_prefix` as OrtValues."""
        graph = self.get_graph(file)
        device_names = [
            output.name for output in graph.get_outputs() if device_prefix and output.name.startswith(device_prefix)
        ]
        binding = graph.io_binding()
        for name in (*output_names, *device_names):
            binding.bind_output(name, self.device if name in device_names else "cpu")
        run_with_binding(graph, binding, feeds)
        outputs = dict(zip((*output_names, *device_names), binding.get_outputs(), strict=True))
        return {name: value if name in device_names else value.numpy() for name, value in outputs.items()}

    def add_default_inputs(self, file: str, feeds: Feeds) -> Feeds:
        """Return `feeds` plus defaults for the inputs that the graph `file` requires and a caller may omit."""
        stack = self.interface.encoder if file == ENCODER_FILE and self.interface.encoder else self.interface.stack
        extra_inputs = self.manifest["inputs"] if stack is self.interface.stacks[0] else ()
        if unknown_names := [
            name for name in ("position_ids", "pair_mask") if name in feeds and name not in extra_inputs
        ]:
            raise BlockspecError(
                f"this export has no {unknown_names[0]} input; export it with --inputs {unknown_names[0]}"
            )
        mask, inputs = feeds["attention_mask"], feeds["hidden_states" if stack.vocab_size is None else "input_ids"]
        batch, new_length = inputs.shape[:2]
        defaults = {}
        if stack.token_types and stack is self.interface.stacks[0]:
            defaults["token_type_ids"] = np.zeros((batch, new_length), np.int64)
        if "position_ids" in extra_inputs:
            skip_token = stack.skip_token
            position_mask = mask if skip_token is None else mask * (inputs != skip_token)
            defaults["position_ids"] = (position_mask.cumsum(axis=1) * position_mask - 1)[:, -new_length:]
        if "pair_mask" in extra_inputs:
            defaults["pair_mask"] = np.ones((batch, new_length, mask.shape[1]), bool)
        return defaults | feeds

    @run_on_device_thread
    def compute_head_output(self, feeds: Feeds) -> Array:
        """Run the main graph with an empty cache, and return only the head's output."""
        name = self.interface.head.output_name
        feeds = self.add_default_inputs(MODEL_FILE, feeds) | self.build_optional_feeds(pooled_only=True)
        output: Array = self.run_graph(
            MODEL_FILE, feeds | self.allocate_cache(len(feeds["attention_mask"]), 0), [name]
        )[name]
        return output

    def run_encoder(self, feeds: Feeds, output_names: Sequence[str] = ()) -> Feeds:
        """Run the encoder, and return the decoder's cross-attention inputs plus the `output_names`."""
        outputs = self.run_graph(
            ENCODER_FILE, self.add_default_inputs(ENCODER_FILE, feeds), output_names, device_prefix="cross."
        )
        return outputs | {"encoder_attention_mask": feeds["attention_mask"]}


def run_with_binding(graph: Any, binding: Any, feeds: Feeds, options: Any = None) -> None:
    """Add `feeds` to `binding`, and run `graph`."""
    # A binding does not keep its arrays alive, so this dict does until the run ends.
    values = {
        name: ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(value)) if isinstance(value, np.ndarray) else value
        for name, value in feeds.items()
    }
    try:
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        graph.run_with_iobinding(binding, options)
    except RuntimeError as error:
        raise BlockspecError(f"onnxruntime failed: {error}") from None


def get_present_name(past_name: str) -> str:
    return past_name.replace("past_key_values", "past").replace("past", "present")
