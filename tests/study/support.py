"""Tiny models and studies, and subprocess helpers."""

import subprocess
import sys
import time
from pathlib import Path

TINY_SPEC = {"vocab_size": 256, "d_model": 16, "n_layers": 2, "max_positions": 64, "attention": {"heads": 2}}
MASKED_SPEC = TINY_SPEC | {"causal": False, "head": "masked_lm"}
# Random sentences from a small grammar. The default text differs between Python versions, so no loss may depend on it.
CORPUS_PATH = Path(__file__).with_name("corpus.txt")
FAST_SETTINGS = {"data": str(CORPUS_PATH), "batch": 4, "length": 16, "eval_tokens": 128}
STUDY = {
    "base": TINY_SPEC,
    "variants": {"pre": {}, "post": {"block.norm_placement": "post"}},
    "seeds": 2,
    "budget": {"steps": 4},
    "training": FAST_SETTINGS,
}


def start_cli_process(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "blockspec", *map(str, arguments)], stderr=subprocess.PIPE, text=True
    )


def wait_until(condition, process=None):
    for _ in range(30_000):
        if condition():
            return
        assert process is None or process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    raise AssertionError("timed out waiting for the condition")


def read_directory_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file() and path.name[0] != "."}
