"""onnxruntime execution providers: select a device, and open a graph on it without fallback."""

import ctypes
import logging
import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from importlib import metadata
from io import StringIO
from pathlib import Path
from typing import Any

from blockspec.errors import BlockspecError
from blockspec.plan.target import DEVICES

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported

import onnxruntime as ort

__all__ = ["CPU", "CUDA", "get_cuda_error", "get_gpu_name", "log_device_choice", "open_graph", "ort", "resolve_device"]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
LIBRARIES = [
    f"{name}64_13.dll" if sys.platform == "win32" else f"lib{name}.so.13" for name in ("cudart", "cublasLt", "cublas")
]
INSTALL_COMMAND = 'pip install "onnxruntime-gpu[cuda,cudnn]"'


def resolve_device(device: str, target: str) -> str:
    """Return cpu or cuda. `auto` selects cuda only if `target` is cuda and CUDA is available."""
    if device not in DEVICES:
        raise BlockspecError(f"unknown device {device!r}; choose from {', '.join(DEVICES)}")
    if device == "auto":
        return "cuda" if target == "cuda" and get_cuda_error() is None else "cpu"
    if device == "cuda" and (cuda_error := get_cuda_error()):
        raise BlockspecError(f"CUDA is not available: {cuda_error}")
    return device


def log_device_choice(directory: str | Path, target: str, requested_device: str, device: str) -> None:
    """Warn if `device` is not the one for the export's `target`; otherwise log what `auto` selected."""
    logger = logging.getLogger("blockspec")
    if target == "cuda" and device == "cpu":
        reason = (
            f"CUDA is not available: {get_cuda_error()}" if requested_device == "auto" else "--target cpu is faster"
        )
        logger.warning(f"Running on cpu, but {directory} was made for cuda. {reason}.")
    elif target == "cpu" and device == "cuda":
        logger.warning(f"{directory} was made for cpu, where some of its operators will still run; use --target cuda.")
    elif requested_device == "auto":
        logger.info(f"Running on {device}.")


@cache
def get_cuda_error() -> str | None:
    """Return why CUDA is unavailable and the fix, or None. onnxruntime would only log and fall back to the CPU."""
    if CUDA not in ort.get_available_providers():
        installed_names = {distribution.name for distribution in metadata.distributions()}
        if {"onnxruntime", "onnxruntime-gpu"} <= installed_names:
            fix = "pip uninstall -y onnxruntime onnxruntime-gpu, then pip install onnxruntime-gpu"
            return f"both onnxruntime wheels are installed, and the CPU one has overwritten the other; {fix}"
        return "this is the CPU build of onnxruntime; pip uninstall onnxruntime, then pip install onnxruntime-gpu"
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        return f"there is no NVIDIA driver ({DRIVER}); install one for CUDA 13, or use --device cpu"
    if (status := driver.cuInit(0)) != 0:
        return f"the NVIDIA driver finds no usable GPU (CUDA error {status}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    _preload_libraries()
    try:
        runtime, *_ = [ctypes.CDLL(library) for library in LIBRARIES]
    except OSError as error:
        return f"a CUDA 13 library is missing ({error}); {INSTALL_COMMAND}"
    version = ctypes.c_int(0)
    runtime.cudaDriverGetVersion(ctypes.pointer(version))
    if version.value < 13_000:
        return f"the NVIDIA driver supports CUDA {version.value // 1000}, but 13 is needed; update the driver"
    return None


def _preload_libraries() -> None:
    """Load the CUDA libraries that pip installed, and suppress the list of missing ones that onnxruntime prints."""
    with redirect_stdout(StringIO()):
        ort.preload_dlls()


def get_gpu_name() -> str:
    name = ctypes.create_string_buffer(256)
    ctypes.CDLL(DRIVER).cuDeviceGetName(name, len(name), 0)
    return name.value.decode()


def open_graph(
    model: Path | bytes,
    directory: Path,
    device: str,
    threads: int | None = None,
    capture: bool = False,
    shared_weights: Mapping[str, Any] | None = None,
    session_config: Mapping[str, str] | None = None,
) -> Any:
    """Return an InferenceSession. `shared_weights` are already on the device; `capture` enables CUDA graphs."""
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors are raised as exceptions
    options.intra_op_num_threads = threads or 0
    options.enable_mem_pattern = device == "cuda"  # one plan is cached per shape, and shapes seldom recur
    if isinstance(model, bytes):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(directory))
    for key, value in (session_config or {}).items():
        options.add_session_config_entry(key, value)
    for name, value in (shared_weights or {}).items():
        options.add_initializer(name, value)
    # TF32 has 10 mantissa bits, which would round the modules that an export keeps in fp32.
    cuda_provider = (CUDA, {"use_tf32": "0", "enable_cuda_graph": str(int(capture))})
    providers = [cuda_provider, CPU] if device == "cuda" else [CPU]
    try:
        session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's exceptions have no common base
        raise BlockspecError(f"onnxruntime cannot load {directory} on {device}: {error}") from None
    if device == "cuda" and session.get_providers()[0] != CUDA:
        raise BlockspecError(f"onnxruntime's CUDA provider did not start; it needs CUDA 13: {INSTALL_COMMAND}")
    return session
