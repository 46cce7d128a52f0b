"""Matching a checkpoint's weights to an edited spec."""

import numpy as np
import pytest

import blockspec
from blockspec.model import open_model
from tests.support import create_random_source

SPEC = {"vocab_size": 20, "d_model": 16, "n_layers": 2, "max_positions": 8, "attention": {"heads": 2}}


@pytest.fixture
def checkpoint(tmp_path):
    blockspec.save(create_random_source(SPEC), tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def read_arrays(model, changes=(), **options):
    return {name: tensor.read() for name, tensor in open_model(model, changes).resolve_weights(**options).items()}


def test_an_edit_without_parameters_keeps_every_weight(checkpoint):
    before, after = read_arrays(checkpoint), read_arrays(checkpoint, ["attention.window=3", "norm.eps=1e-3"])
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("n_layers=1", "16 would be lost: .*layers.1"),
        ("ffn.gated=true", "4 would be new: layers.0.ffn.gate.weight"),
        ("ffn.width=8", r"would change shape: layers.0.ffn.up.weight \[64, 16\] -> \[8, 16\]"),
        ("head.tied=true", "--set head.tied=false"),
    ],
)
def test_weight_mismatch_requires_init_missing(checkpoint, change, message):
    with pytest.raises(blockspec.BlockspecError, match=f"(?s){message}.*--init-missing"):
        read_arrays(checkpoint, [change])


def test_init_missing_seeds_only_new_weights_and_warns(checkpoint, caplog):
    before, after = read_arrays(checkpoint), read_arrays(checkpoint, ["ffn.gated=true"], init_missing=True, seed=3)
    seeded = read_arrays(SPEC, ["ffn.gated=true"], seed=3)
    assert all(np.array_equal(values, before.get(name, seeded[name])) for name, values in after.items())
    assert "4 initialised: layers.0.ffn.gate.weight" in caplog.text


def test_a_resized_table_keeps_its_first_rows(checkpoint):
    changes = ["vocab_size=25", "max_positions=5"]
    before = read_arrays(checkpoint)
    after = read_arrays(checkpoint, changes, init_missing=True)
    seeded = read_arrays(SPEC, changes)
    for name in ("embedding.tokens.weight", "head.weight"):
        assert np.array_equal(after[name], np.concatenate([before[name], seeded[name][20:]]))
    assert np.array_equal(after["embedding.positions.weight"], before["embedding.positions.weight"][:5])
