"""Builds a module from any MODEL, and extracts the spec and weights from a module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from blockspec.errors import BlockspecError
from blockspec.memory import require_memory
from blockspec.model import ModelLike, Source, open_model
from blockspec.model.replacement import DirectoryState, get_directory_state
from blockspec.nn.transformer import Transformer
from blockspec.spec import Changes
from blockspec.weights import Array, Tensor

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
STRUCTURAL_ATTRIBUTES = (
    "plan",
    "stack_plan",
    "trace",
    "features_trace",
    "output_trace",
    "patterns",
    "rotaries",
    "max_norm",
    "forward",
)


def build(
    model: ModelLike,
    *,
    seed: int = 0,
    weights: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str | None = None,
    changes: Changes = (),
    init_missing: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Transformer:
    """Build a module in eval mode, with `weights` (arrays by name), the model's stored weights, or seeded ones."""
    source = open_model(model, changes, revision=revision, subfolder=subfolder)
    if weights is not None:
        explicit_weights = {name: _convert_to_tensor(value) for name, value in weights.items()}
        source = replace(source, open_weights=lambda: explicit_weights, directory=None)
    source.check_initialization(seed or None, init_missing)
    torch_dtype = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    if torch_dtype not in (*DTYPES.values(), torch.float64) or torch_dtype is None:
        raise BlockspecError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
    dtype, device = torch_dtype, _resolve_device(device)
    if device.type == "cpu":
        require_memory(source.plan.size * dtype.itemsize, f"building {source.plan.name}")
    module = build_meta_module(source).to(dtype)
    if device.type != "meta":
        directory_state = get_directory_state(source.directory) if source.directory else None
        tensors = source.resolve_weights(seed, init_missing)
        is_exact = dtype.itemsize >= 4 or all(DTYPES.get(tensor.dtype) == dtype for tensor in tensors.values())
        if directory_state and is_exact and not init_missing:
            get_checkpoint_states(module).add(directory_state)
        state = {name: to_torch(tensor, dtype, device) for name, tensor in tensors.items()}
        for name, value in state.items():  # load_state_dict takes time quadratic in the depth
            assign_parameter(module, name, value)
        module.assets = dict(source.open_assets())
    return module


def get_checkpoint_states(module: nn.Module) -> set[DirectoryState]:
    """Return the mutable set of checkpoints that `module` was losslessly built from, or was saved to."""
    states: set[DirectoryState] = vars(unwrap_module(module)).setdefault("_checkpoint_states", set())
    return states


def _resolve_device(device: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # CPU-only torch raises AssertionError
        raise BlockspecError(f"cannot use the device {str(device)!r}: {error}") from None


def build_meta_module(source: Source) -> Transformer:
    """Build the module on the meta device, without allocating its parameters."""
    with torch.device("meta"):
        return Transformer(source.spec, source.plan).eval()


def assign_parameter(module: nn.Module, name: str, value: torch.Tensor) -> None:
    path, _, attribute_name = name.rpartition(".")
    owner = module.get_submodule(path)
    setattr(
        owner,
        attribute_name,
        nn.Parameter(value) if isinstance(getattr(owner, attribute_name), nn.Parameter) else value,
    )


def to_torch(tensor: Tensor, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> torch.Tensor:
    result, row_offset = torch.empty(tensor.shape, dtype=dtype, device=device), 0
    for chunk in tensor.iterate_chunks():
        result[row_offset : row_offset + len(chunk)] = torch.from_numpy(np.require(chunk, requirements=["C", "W"]))
        row_offset += len(chunk)
    return result


def _convert_to_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, torch.Tensor):
        return Tensor.from_array(np.atleast_1d(value))

    def read_rows(start: int, stop: int) -> Array:
        return value[start:stop].detach().float().cpu().numpy()

    return Tensor(
        tuple(value.shape), read_rows, {dtype: name for name, dtype in DTYPES.items()}.get(value.dtype, "fp32")
    )


def unwrap_module(module: nn.Module) -> Transformer:
    """Return the Transformer inside any torch.compile, DataParallel or DistributedDataParallel wrappers."""
    while not isinstance(module, Transformer):
        is_data_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        inner_module = module.module if is_data_parallel else getattr(module, "_orig_mod", None)
        if not isinstance(inner_module, nn.Module):
            raise BlockspecError(
                f"a {type(module).__name__} has no spec; pass the module that blockspec.build returned"
            )
        module = inner_module
    return module


def extract_source(module: nn.Module) -> Source:
    """Return the spec and current weights of `module`. Raise BlockspecError if it no longer matches the spec."""
    model = unwrap_module(module)
    state = model.state_dict()
    source = Source(
        model.spec, lambda: {name: _convert_to_tensor(value) for name, value in state.items()}, lambda: model.assets
    )
    actual, expected = _describe_structure(model), _describe_structure(build_meta_module(source))
    if altered_names := [
        name or "the model" for name in {**expected, **actual} if actual.get(name) != expected.get(name)
    ]:
        raise BlockspecError(
            f"{altered_names[0]} was altered after build, so the spec no longer describes this module; "
            "change the spec instead, and pass the weights to blockspec.build"
        )
    if hooked_names := [
        name or "the model"
        for name, submodule in model.named_modules()
        if submodule._forward_hooks or submodule._forward_pre_hooks
    ]:
        raise BlockspecError(
            f"{hooked_names[0]} has a forward hook, which the spec cannot describe; remove the hook first"
        )
    if any(value.is_meta for value in state.values()):
        raise BlockspecError("this module is on the meta device, and has no weights")
    return source


def _describe_structure(model: nn.Module) -> dict[str, object]:
    def describe_module(module: nn.Module) -> object:
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        attributes = [vars(module).get(name) for name in STRUCTURAL_ATTRIBUTES]
        return type(module), attributes, {name: value.shape for name, value in tensors}

    return {name: describe_module(module) for name, module in model.named_modules(remove_duplicate=False)}
