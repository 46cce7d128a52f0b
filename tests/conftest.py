import os
from types import SimpleNamespace

import pytest

from blockspec.hub.files import MAX_TIMEOUT_SECONDS
from blockspec.layers.norm import NORM_PLUGINS
from blockspec.layers.sublayer import SUBLAYER_PLUGINS

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and the tests run in parallel
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # transformers downloads the reference models by itself
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), MAX_TIMEOUT_SECONDS))


@pytest.fixture
def cli(capsys):
    """A function that runs the command line in this process, and returns its exit code, stdout and stderr."""
    from blockspec.cli import main

    def run_cli(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code or 0, out=captured.out, err=captured.err)

    return run_cli


@pytest.fixture(autouse=True)
def empty_registries(monkeypatch):
    for registry in (SUBLAYER_PLUGINS, NORM_PLUGINS):
        monkeypatch.setattr(registry, "classes", {})
