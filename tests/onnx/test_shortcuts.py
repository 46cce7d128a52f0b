"""The optional inputs `best_only` and `pooled_only` skip computation without changing the result."""

from dataclasses import replace

import numpy as np
import pytest

import blockspec
from blockspec.runtime.decoding import DecodingState
from blockspec.weights import Tensor
from blockspec_onnx import shortlist
from tests.support import compute_relative_error, create_random_source

SMALL = {"n_layers": 1, "d_model": 48, "attention.heads": 2, "vocab_size": 3000}
IDS = np.random.default_rng(0).integers(3000, size=(40, 1))


@pytest.fixture(autouse=True)
def partitioned_shortlist(monkeypatch):
    monkeypatch.setattr(shortlist, "MIN_SHORTLIST_WEIGHTS", 0)
    monkeypatch.setattr(shortlist, "PARTITION_SIZE", 1 << 15)


def create_edited_source(changes, **edits):
    source = create_random_source("pre-norm", SMALL | changes)
    weights = dict(source.resolve_weights())
    for name, edit in edits.items():
        weights[name] = Tensor.from_array(edit(weights[name].read().copy()))
    return replace(source, open_weights=lambda: weights)


def compute_logits(export_directory, ids, best_only):
    """Run one row at a time, so that each row has its own shortlist."""
    decoding, rows = DecodingState(blockspec.Session(export_directory).engine, 1, 8), []
    for row in ids:
        decoding.reset_rows()
        rows.append(decoding.feed_tokens(row[None], np.ones((1, len(row)), np.int64), len(row), best_only)[0])
    return np.concatenate(rows)


def make_near_duplicates(table):
    """Make pairs of rows differ by far less than a quantisation step, so that only exact logits distinguish them."""
    table[1::2] = table[::2] * (1 + 1e-3 * np.random.default_rng(1).standard_normal(table[::2].shape))
    return table


HEADS = {
    "plain": ({}, {}),
    "tied": ({"head.tied": True}, {}),
    "biased and scaled": ({"head.bias": True, "head.logit_scale": 0.25}, {}),
    "rms": ({"norm": {"type": "rms", "gain": "one_plus"}}, {}),
    "no final norm": ({"block.norm_placement": "post", "final_norm": False}, {}),
    "narrow embedding": ({"embedding.width": 24, "head.tied": True}, {}),
    "near-duplicate rows": ({}, {"head.weight": make_near_duplicates}),
    "large row mean": ({}, {"head.weight": lambda weight: weight + 5}),
    "outlier channel": ({}, {"final_norm.bias": lambda weight: weight + 100 * (np.arange(48) == 7)}),
    "zero channel": ({}, {"final_norm.weight": lambda weight: weight * (np.arange(48) != 7)}),
}


@pytest.mark.parametrize("head", HEADS)
def test_max_logit_is_exact_and_upper_bounds_hold(head, tmp_path, monkeypatch):
    model = create_edited_source(HEADS[head][0], **HEADS[head][1])
    assert blockspec.export(model, tmp_path).passed
    exact, shortlisted = (compute_logits(tmp_path, IDS, best_only) for best_only in (False, True))
    tolerance = 2e-6 * abs(exact).max()
    assert (shortlisted.argmax(axis=1) == exact.argmax(axis=1)).all()
    assert abs(shortlisted.max(axis=1) - exact.max(axis=1)).max() < tolerance
    assert (shortlisted < exact - 1).mean() > 0.9  # most logits were skipped
    monkeypatch.setattr(shortlist.Shortlist, "emit_logits", lambda self, x, is_token: self.emit_upper_bounds(x))
    blockspec.export(model, tmp_path, verify=False)
    assert (compute_logits(tmp_path, IDS, False) > exact - tolerance).all()


def test_padding_does_not_lengthen_the_shortlist(tmp_path):
    blockspec.export(create_edited_source({}), tmp_path, verify=False)
    engine, mask = blockspec.Session(tmp_path).engine, np.array([[1, 1], [0, 0], [1, 0]])
    exact, shortlisted = (
        DecodingState(engine, 3, 8).feed_tokens(IDS[:6].reshape(3, 2), mask, 2, best_only)[mask == 1]
        for best_only in (False, True)
    )
    assert (shortlisted.argmax(axis=1) == exact.argmax(axis=1)).all()
    assert (shortlisted < exact - 1).mean() > 0.9


def test_long_shortlist_falls_back_to_full_head(tmp_path):
    blockspec.export(
        create_edited_source({}, **{"head.weight": lambda weight: weight[np.arange(3000) % 2]}), tmp_path, verify=False
    )
    assert np.array_equal(*(compute_logits(tmp_path, IDS, best_only) for best_only in (False, True)))


@pytest.mark.parametrize("row", [3, 900])  # outside and inside the sample that sets the coordinates
def test_nan_row_is_detected(row, tmp_path):
    nan_edit = {"head.weight": lambda weight: np.where(np.arange(3000)[:, None] == row, np.nan, weight)}
    blockspec.export(create_edited_source({}, **nan_edit), tmp_path, verify=False)
    with pytest.raises(blockspec.BlockspecError, match="not finite"):
        blockspec.Session(tmp_path).generate([1, 2, 3], 2)


@pytest.mark.parametrize("changes", [{"head.softcap": 3}, {"encoder.n_layers": 1, "head.tied": True}])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 0}])
def test_generation_is_the_same_with_and_without_a_shortlist(changes, options, tmp_path, monkeypatch):
    model, prompts = create_edited_source(changes), [[5, 6, 7] * 100, [9]]
    blockspec.export(model, tmp_path / "with")
    monkeypatch.setattr(shortlist, "MIN_SHORTLIST_WEIGHTS", np.inf)
    blockspec.export(model, tmp_path / "without", verify=False)
    sessions = [blockspec.Session(tmp_path / name) for name in ("with", "without")]
    assert ["best_only" in session.engine.optional_input_names for session in sessions] == [True, False]
    assert sessions[0].generate(prompts, 30, **options) == sessions[1].generate(prompts, 30, **options)


def test_parity_fails_when_the_shortlist_misses_the_best_token(tmp_path, monkeypatch):
    monkeypatch.setattr(
        shortlist.Shortlist, "compute_codes", lambda self, start, stop: [np.ones((48, stop - start), np.int8)]
    )
    with pytest.raises(blockspec.ParityError, match="choice of the best token"):
        blockspec.export(create_edited_source({}), tmp_path)


@pytest.mark.parametrize(("pool", "causal"), [("first", False), ("last", True)])
@pytest.mark.parametrize("order", [["attention", "ffn"], ["ffn"]])
def test_pooled_only_matches_full_computation(pool, causal, order, tmp_path):
    changes = {"causal": causal, "head": {"type": "pooled", "pool": pool}, "block.order": order}
    model = create_random_source(
        "pre-norm", changes | {"position": "learned"} | ({} if "attention" in order else {"attention": None})
    )
    assert "finishing the pooled token alone" in blockspec.export(model, tmp_path).errors
    engine, names = blockspec.Session(tmp_path).engine, ["sentence_embedding", "last_hidden_state"]
    feeds = {"input_ids": np.arange(10).reshape(2, 5), "attention_mask": np.array([[0, 1, 1, 1, 0], [1, 1, 1, 1, 1]])}
    full_outputs, pruned_outputs = (
        engine.run_graph("model.onnx", feeds | engine.build_optional_feeds(pooled_only=pooled_only), names)
        for pooled_only in (False, True)
    )
    assert compute_relative_error(pruned_outputs["sentence_embedding"], full_outputs["sentence_embedding"]) < 1e-6
    pooled = full_outputs["last_hidden_state"][[0, 1], [1, 0] if pool == "first" else [3, 4]]
    assert compute_relative_error(pruned_outputs["last_hidden_state"], pooled[:, None]) < 1e-6
