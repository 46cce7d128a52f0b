import csv
import errno
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import psutil
import pytest
import torch
import yaml

import blockspec
from blockspec import BlockspecError
from blockspec.study import ablation, store
from blockspec.study.trainer import Trainer
from tests.study.support import FAST_SETTINGS, STUDY, TINY_SPEC, read_directory_files, start_cli_process, wait_until

INJECTION_TEXT = '=1+1 <script>alert("$x$")</script> \x1b[31m'


@pytest.fixture
def thread_executor(monkeypatch):
    """Execute runs on a thread, to avoid the startup time of worker processes."""
    monkeypatch.setattr(ablation, "open_process_pool", lambda *_: ThreadPoolExecutor(1))


def run_study(output_directory, scheduler=None, **changes):
    return blockspec.ablate(STUDY | changes, output_directory, device="cpu", latency=False, scheduler=scheduler)


def write_study_file(directory, **changes):
    (directory / "study.yaml").write_text(yaml.safe_dump(STUDY | changes, sort_keys=False))
    return directory / "study.yaml"


def test_equivalent_specs_have_zero_loss_difference(tmp_path, thread_executor):
    # QKV fusion changes only the Plan, so those runs have their own keys and are trained, not reused.
    variants = {"same": {}, "again": {"norm": "layer"}, "unfused": {"attention.fused_qkv": False}}
    result = run_study(tmp_path, base=TINY_SPEC | {"dropout": 0.1}, variants=variants)
    assert result.trained == 4 and len(set(result.outcomes[0].losses)) == 2
    assert [(contrast.verdict, contrast.mean, contrast.low, contrast.high) for contrast in result.contrasts[1:]] == [
        ("identical", 0, 0, 0)
    ] * 2


def test_variants_share_initial_weights_and_batches(tmp_path, thread_executor, monkeypatch):
    snapshots, original_run = [], Trainer.run

    def record_and_run(self):
        snapshots.append(
            (
                {name: tensor.clone() for name, tensor in self.model.state_dict().items()},
                self.batches.sample_training_batch(2),
            )
        )
        return original_run(self)

    monkeypatch.setattr(Trainer, "run", record_and_run)
    run_study(tmp_path, seeds=[5], variants={"other": {"block.norm_placement": "sandwich", "n_layers": 3}})
    (base, base_batch), (other, other_batch) = snapshots
    assert all(torch.equal(value, other[name]) for name, value in base.items()) and len(other) > len(base)
    assert (base_batch.inputs == other_batch.inputs).all()


def test_modified_study_trains_only_new_runs(tmp_path, thread_executor):
    text_file, output_directory = tmp_path / "a.txt", tmp_path / "out"
    text_file.write_text("some words " * 50)
    training = FAST_SETTINGS | {"data": str(text_file)}
    assert run_study(output_directory, training=training).trained == 4
    assert run_study(output_directory, training=training, variants={"renamed": STUDY["variants"]["post"]}).trained == 0
    assert run_study(output_directory, training=training, variants={"new": {"norm": "rms"}}).trained == 2
    assert run_study(output_directory, training=training, seeds=3).trained == 2
    assert run_study(output_directory, training=training | {"lr": [1e-3, 1e-2]}).trained == 4
    assert run_study(output_directory, training=training | {"clip": 0.1}).trained == 4
    first_digest = json.loads((output_directory / "result.json").read_text())["data_digest"]
    text_file.write_text("more words " * 50)
    result = run_study(output_directory, training=training)
    assert result.trained == 4 and result.to_json()["data_digest"] != first_digest
    assert result.data_digest in result.to_csv() and result.data_digest[:12] in str(result)


def test_concurrent_study_is_rejected(tmp_path, thread_executor, monkeypatch):
    execute_run, errors = ablation.execute_run, []

    def start_second_study(run):
        with pytest.raises(BlockspecError, match="another blockspec is writing") as raised:
            run_study(tmp_path, seeds=[7])
        errors.append(raised.value)
        return execute_run(run)

    monkeypatch.setattr(ablation, "execute_run", start_second_study)
    assert run_study(tmp_path, seeds=1).trained == len(errors) == 2


def test_divergence_is_reported_in_the_result(tmp_path, thread_executor):
    sweep_result = run_study(tmp_path, training=FAST_SETTINGS | {"lr": [1e-2, 1e6]})
    assert (
        sweep_result.outcomes[1].lr == 1e-2
        and "2 diverged" in str(sweep_result)
        and "end of the sweep" in str(sweep_result)
    )
    diverged_result = run_study(tmp_path, training=FAST_SETTINGS | {"lr": 1e6})
    assert (
        diverged_result.trained == 0
        and "diverged in 2 of 2" in str(diverged_result)
        and "diverged in 2" in diverged_result._repr_html_()
    )
    assert (
        json.loads(json.dumps(diverged_result.to_json(), allow_nan=False))["variants"][1]["runs"][0]["diverged_at"] > 0
    )


def test_output_formats_agree_and_escape_variant_names(tmp_path, thread_executor, cli):
    study = write_study_file(tmp_path, description=INJECTION_TEXT, variants={INJECTION_TEXT: {"norm": "rms"}})
    command = ("ablate", study, "-o", tmp_path / "out", "--device", "cpu")
    completed = cli(*command, "--json", "--html", tmp_path / "a.html", "--csv", tmp_path / "a.csv")
    data = json.loads(completed.out)
    variant, page = data["variants"][1], (tmp_path / "a.html").read_text(encoding="utf-8")
    assert data == json.loads((tmp_path / "out" / "result.json").read_text())
    assert variant["name"] == INJECTION_TEXT and 0 < variant["latency_low_ms"] <= variant["latency_ms"]

    rows = list(csv.DictReader((tmp_path / "a.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert rows[-1]["name"].startswith("'=") and float(rows[-1]["difference"]) == variant["difference"]
    assert [float(row["run_loss"]) for row in rows[2:]] == [run["loss"] for run in variant["runs"]]

    parser, tags = HTMLParser(), []
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(page)
    assert "script" not in tags and "img" in tags and "Loss against measured latency" in page
    printed = cli(*command, "--no-latency").out
    assert f"{variant['difference']:+.4f}" in printed and f"{variant['difference']:+.4f}" in page
    assert "\x1b" not in printed + completed.err


def test_killed_study_leaves_no_workers_and_resumes(tmp_path, thread_executor):
    output_directory, larger_study = tmp_path / "out", {"seeds": 4, "budget": 40}
    run_study(output_directory)
    previous_result = read_directory_files(output_directory)["result.json"]
    with start_cli_process(
        "ablate", write_study_file(tmp_path, **larger_study), "-o", output_directory, "--workers", 2, "--device", "cpu"
    ) as process:
        assert any(line.startswith("[2/8]") for line in process.stderr)
        workers = psutil.Process(process.pid).children()
        process.kill()
    wait_until(lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers))
    assert len(workers) >= 2 and read_directory_files(output_directory)["result.json"] == previous_result
    resumed, uninterrupted = run_study(output_directory, **larger_study), run_study(tmp_path / "whole", **larger_study)
    assert 0 < resumed.trained <= 6
    assert [outcome.loss for outcome in resumed.outcomes] == pytest.approx(
        [outcome.loss for outcome in uninterrupted.outcomes], rel=1e-5
    )


def test_full_disk_preserves_the_stored_study(tmp_path, thread_executor, monkeypatch):
    def raise_disk_full(path, _):
        path.write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")

    run_study(tmp_path)
    before = read_directory_files(tmp_path)
    monkeypatch.setattr(store, "write_json", raise_disk_full)
    with pytest.raises(BlockspecError, match="No space left"):
        run_study(tmp_path, seeds=3)
    assert read_directory_files(tmp_path) == before


def test_script_needs_no_main_guard(tmp_path):
    call = f"blockspec.ablate({STUDY!r}, workers=1, device='cpu', latency=False)"
    (tmp_path / "script.py").write_text(f"import blockspec\nprint('began')\nprint({call})")
    completed = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (completed.returncode, completed.stderr, completed.stdout.count("began")) == (0, "", 1)
    assert "post has more than one change" in completed.stdout and (tmp_path / "out/study/result.json").exists()


def test_dask_result_matches_local_result(tmp_path, thread_executor):
    distributed = pytest.importorskip("distributed")
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, **cluster_options) as cluster:
        remote = run_study(tmp_path / "remote", cluster.scheduler_address, base=TINY_SPEC | {"dropout": 0.1})
    assert remote.trained == 4
    assert remote.to_json() == run_study(tmp_path / "local", base=TINY_SPEC | {"dropout": 0.1}).to_json()


def test_invalid_study_is_rejected_before_any_run(tmp_path, cli):
    def get_error_output(*options, **changes):
        completed = cli(
            "ablate", write_study_file(tmp_path, **changes), "-o", tmp_path / "out", "--device", "cpu", *options
        )
        assert completed.code == 2 and "[1/" not in completed.err
        return completed.err

    assert "GB of memory" in get_error_output(variants={"huge": {"d_model": 65536, "n_layers": 100}})
    assert "must end in .html" in get_error_output("--html", tmp_path / "study.yaml")
    assert "cannot read" in get_error_output(training={"data": "absent.txt"})
    assert not (tmp_path / "out").exists()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "result.json").write_text("mine")
    assert "which blockspec did not write" in get_error_output()


def test_corrupt_runs_file_is_named_in_the_error(tmp_path, thread_executor):
    run_study(tmp_path)
    (tmp_path / "runs.json").write_text("{")
    with pytest.raises(BlockspecError, match=r"runs\.json is damaged"):
        run_study(tmp_path)
    (tmp_path / "runs.json").unlink()
    assert run_study(tmp_path).trained == 4
