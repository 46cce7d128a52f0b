"""Rows longer than QUERY_BLOCK match the module, and use memory linear in their length."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import blockspec
from blockspec_onnx.tokens import QUERY_BLOCK
from tests.support import compute_relative_error, create_random_source

ENCODER = {"vocab_size": 50, "d_model": 32, "n_layers": 1, "causal": False, "position": "rope", "head": "pooled"}
ENCODER |= {"attention": {"heads": 4}, "max_positions": 16384}
PATTERNS = {
    "full": {},
    "radius": {"attention.radius": 70},
    "alibi": {"position": "alibi"},
    "relative": {"position": "relative"},
    "sinks": {"attention.sinks": True, "attention.kv_heads": 2},
    "causal": {"causal": True},
    "window": {"causal": True, "attention.window": 70, "position": "relative"},
    "chunk": {"causal": True, "attention.chunk": 300},
}
PEAK_MEMORY_SCRIPT = """
import sys, blockspec
def get_peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
session = blockspec.Session(sys.argv[1], threads=1)
session.embed([1])
baseline = get_peak()
for length in (1500, 6000):
    session.embed([1] * length)
    print(get_peak() - baseline)
"""


@pytest.mark.parametrize("pattern", PATTERNS)
def test_blockwise_attention_matches_module(pattern, tmp_path):
    source = create_random_source(ENCODER, PATTERNS[pattern] | {"head": "none"})
    blockspec.export(source, tmp_path, verify=False)
    lengths = np.array([2 * QUERY_BLOCK + 37, 5, QUERY_BLOCK, QUERY_BLOCK + 1])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.random.default_rng(0).integers(50, size=mask.shape)
    with torch.no_grad():
        expected = blockspec.build(source)(torch.tensor(ids), torch.tensor(mask)).numpy()
    actual = blockspec.Session(tmp_path).run(ids, mask.astype(np.int64))
    for row, length in enumerate(lengths):
        assert compute_relative_error(actual[row, :length], expected[row, :length]) < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
@pytest.mark.parametrize("pattern", ["full", "relative"])
def test_memory_is_linear_in_length(pattern, tmp_path):
    blockspec.export(ENCODER, tmp_path, changes=PATTERNS[pattern], verify=False)
    short_peak, long_peak = map(
        int, subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, tmp_path]).split()
    )
    assert long_peak < 8 * short_peak  # 4 times the length; quadratic growth would give 16
