"""Device selection and memory management for a training run."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from blockspec.errors import BlockspecError
from blockspec.memory import format_size, require_memory
from blockspec.ops.operations import Attend
from blockspec.ops.positions import Buckets
from blockspec.plan import Plan
from blockspec.plan.target import DEVICES
from blockspec.study.recipe import Recipe

if TYPE_CHECKING:
    import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def check_device(name: str) -> None:
    if name not in DEVICES:
        raise BlockspecError(f"unknown device {name!r}; choose from {', '.join(DEVICES)}")


def choose_device(name: str, index: int | None = None) -> "torch.device":
    import torch

    check_device(name)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (index or 0) >= (device_count := torch.cuda.device_count()):
        raise BlockspecError(f"torch finds {device_count or 'no'} CUDA devices, which is too few; use --device cpu")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def estimate_training_bytes(plan: Plan, recipe: Recipe, length: int, world_size: int = 1, value_bytes: int = 4) -> int:
    """Estimate the bytes of fp32 weights, gradients and two moments, plus the activations saved for backward."""
    values_per_token = sum(layer.trace.saved_values for layer in plan.stack.layers)
    for attend in plan.stack.find_operations(Attend).values():
        if attend.softcap or attend.sinks or isinstance(attend.pattern.bias, Buckets):  # no fused kernel applies
            values_per_token += 2 * attend.heads * length
    micro_batch_size = -(-recipe.batch // (recipe.accumulate * world_size))
    return 16 * plan.size + value_bytes * values_per_token * micro_batch_size * length


def require_training_memory(
    plan: Plan, recipe: Recipe, length: int, device: "torch.device", world_size: int = 1
) -> None:
    import torch

    purpose = f"training {plan.name} on batches of {recipe.batch} x {length}"
    if device.type == "cpu":
        return require_memory(estimate_training_bytes(plan, recipe, length, world_size), purpose)
    required_bytes = estimate_training_bytes(plan, recipe, length, world_size, 4 if recipe.precision == "fp32" else 2)
    torch.cuda.empty_cache()
    if required_bytes > (free_bytes := torch.cuda.mem_get_info(device)[0]):
        raise BlockspecError(
            f"{purpose} needs {format_size(required_bytes)} on the GPU, but {format_size(free_bytes)} is free"
        )


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning freed activations to the OS: the page faults cost about 10% of the next step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 << 20)
    mallopt(M_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        mallopt(M_TRIM_THRESHOLD, 64 << 20)  # 64 and 32 MiB are the maxima of glibc's dynamic thresholds
