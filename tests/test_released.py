"""Folders that a released version wrote still open. Those under released/ are never regenerated."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import blockspec
from blockspec.model import open_model
from blockspec.study import ablation
from tests.support import compute_relative_error

STORED = Path(__file__).parent / "released" / "1"
RESULTS = json.loads((STORED / "results.json").read_text())  # what the release gave for those files


def test_a_stored_export_verifies_against_its_references_and_its_checkpoint():
    assert blockspec.verify(STORED / "decoder").passed
    assert blockspec.verify(STORED / "decoder", STORED / "checkpoint").passed


def test_a_stored_export_runs_as_a_new_one_does(tmp_path):
    blockspec.export(STORED / "checkpoint", tmp_path)
    old, new = blockspec.Session(STORED / "decoder"), blockspec.Session(tmp_path)
    assert compute_relative_error(old.run([[1, 2, 3]]), new.run([[1, 2, 3]])) < 1e-6
    assert old.generate([1, 2, 3], 8) == new.generate([1, 2, 3], 8) == [7, 7, 7, 18, 6, 7, 7, 7]


@pytest.mark.parametrize("name", ["portable", "cuda", "int8", "int4", "experts", "encoder", "encoder-decoder"])
def test_stored_export_gives_its_recorded_results(name):
    session, expected = blockspec.Session(STORED / name, "cpu"), RESULTS[name]
    output = session.run([[1, 2, 3]], decoder_input_ids=[[0, 4]] if session.interface.encoder else None)
    # Processors differ in the last bit, which can move a rounded activation to its next code.
    tolerance = 1e-2 if name in ("cuda", "int8", "int4") else 1e-5
    assert compute_relative_error(output.reshape(-1, output.shape[-1])[-1], expected["output"]) < tolerance
    assert "tokens" not in expected or session.generate([1, 2, 3], 8) == expected["tokens"]
    assert blockspec.verify(STORED / name, device="cpu").passed


@pytest.fixture
def stored_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def test_interrupted_run_resumes_to_its_recorded_loss(stored_copy, caplog):
    caplog.set_level("INFO", "blockspec")
    options = {"data": "tokens.npy", "batch": 4, "length": 8, "eval_tokens": 64, "lr": 0.01}
    trained = blockspec.train("interrupted/spec.yaml", "interrupted", steps=8, device="cpu", **options)
    assert "Resuming from step 4" in caplog.text
    assert trained.to_json()["loss"] == pytest.approx(RESULTS["interrupted"]["loss"], abs=1e-5)


def test_stored_study_reuses_its_runs_and_training_again_repeats_them(stored_copy, monkeypatch):
    def list_losses(result):
        return [run["loss"] for variant in result["variants"] for run in variant["runs"]]

    expected = list_losses(json.loads(Path("study/result.json").read_text()))
    monkeypatch.setattr(ablation, "open_process_pool", None)
    assert list_losses(blockspec.ablate("study.yaml", "study", device="cpu", latency=False).to_json()) == expected
    monkeypatch.setattr(ablation, "open_process_pool", lambda *_: ThreadPoolExecutor(1))
    retrained = blockspec.ablate("study.yaml", "retrained", device="cpu", latency=False)
    assert list_losses(retrained.to_json()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", RESULTS["seeded_weights"])
def test_seeded_weights_and_parameter_names_are_unchanged(name):
    digest = hashlib.sha256()
    for parameter_name, tensor in sorted(open_model(name).resolve_weights().items()):
        digest.update(parameter_name.encode() + tensor.read().tobytes())
    assert digest.hexdigest()[:16] == RESULTS["seeded_weights"][name]
