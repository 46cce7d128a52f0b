from types import SimpleNamespace

import pytest

from blockspec.runtime import providers


def get_simulated_cuda_error(monkeypatch, gpu_build=True, wheels=(), libraries=(), status=0, version=13_000):
    def load_library(name):
        if name not in libraries:
            raise OSError(name)
        return SimpleNamespace(
            cuInit=lambda flags: status, cudaDriverGetVersion=lambda pointer: pointer.__setitem__(0, version)
        )

    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: [providers.CUDA] * gpu_build)
    monkeypatch.setattr(providers.ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(providers.metadata, "distributions", lambda: [SimpleNamespace(name=name) for name in wheels])
    monkeypatch.setattr(providers.ctypes, "CDLL", load_library)
    return providers.get_cuda_error.__wrapped__()


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"gpu_build": False, "wheels": ["onnxruntime"]}, "CPU build"),
        ({"gpu_build": False, "wheels": ["onnxruntime", "onnxruntime-gpu"]}, "both onnxruntime wheels"),
        ({}, "no NVIDIA driver"),
        ({"libraries": [providers.DRIVER], "status": 100}, "no usable GPU"),
        ({"libraries": [providers.DRIVER, *providers.LIBRARIES], "version": 12_040}, "update the driver"),
        ({"libraries": [providers.DRIVER]}, "onnxruntime-gpu[cuda,cudnn]"),
    ],
)
def test_cuda_error_names_its_cause_or_fix(machine, message, monkeypatch):
    assert message in get_simulated_cuda_error(monkeypatch, **machine)
