"""Every family as ONNX against transformers: padded on either side, and generating from a cache."""

import pytest

import blockspec
from tests.hub import tiny
from tests.hub.oracle import TOLERANCE, compute_padded_error, create_random_rows, generate_greedy, make_module_runner

ROWS = create_random_rows()
CASES = [
    pytest.param(name, target, marks=[] if target == "cpu" and name in tiny.FAMILIES else pytest.mark.slow)
    for name in (*tiny.FAMILIES, *tiny.VARIANTS)
    for target in ("cpu", "portable")
]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_matches_transformers(name, target, tmp_path):
    model = tiny.write_tiny_model(name, tmp_path / "in")
    blockspec.export(tmp_path / "in", tmp_path / "out", target=target)  # parity compares cached logits too
    session = blockspec.Session(tmp_path / "out", device="cpu", threads=1)
    assert compute_padded_error(session.run, model, ROWS) < TOLERANCE
    if session.interface.generates:
        assert session.generate(ROWS, max_new_tokens=6, stop_tokens=()) == [
            generate_greedy(model, row, 6) for row in ROWS
        ]


def test_longrope_selects_factors_per_row(tmp_path):
    model = tiny.write_tiny_model("phi3", tmp_path / "in")
    rows = create_random_rows(lengths=(40, 33, 32, 6))  # the long factors apply beyond 32 tokens
    blockspec.export(tmp_path / "in", tmp_path / "out", verify=False)
    for run in (make_module_runner(blockspec.build(tmp_path / "in")), blockspec.Session(tmp_path / "out", "cpu").run):
        assert compute_padded_error(run, model, rows) < TOLERANCE
