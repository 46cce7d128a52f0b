import itertools
import json
import tempfile
from contextlib import contextmanager

import pytest

import blockspec
from blockspec.compare import bench, benchmark_worker
from blockspec.compare.measurements import Spread, Workload

TINY = {"d_model": 32, "n_layers": 1, "attention.heads": 2}


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    blockspec.export("pre-norm", directory, changes=TINY, target="portable", verify=False)
    return directory


def test_bench_accepts_specs_and_exports_together(cli, export_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = cli(
        "bench", export_directory, "single-block", "--batch", 2, "--length", 16, "--rounds", 2, "--threads", 1, "--json"
    )
    decoder, block = json.loads(result.out)["models"]
    assert (decoder["target"], block["target"], block["device"], block["quantize"]) == ("portable", "cpu", "cpu", None)
    assert decoder["decode_tokens_per_s"] == pytest.approx(2000 / decoder["decode_ms"]["median"])
    assert block["prefill_tokens_per_s"] == pytest.approx(32_000 / block["prefill_ms"]["median"])
    assert block["decode_ms"] is None
    assert block["memory_bytes"] > block["file_bytes"] > 4 * 190_000
    assert list(tmp_path.iterdir()) == []


def test_compare_benches_an_encoder_decoder():
    changes = TINY | {"encoder": {"n_layers": 1}, "block.order": None}
    comparison = blockspec.compare_models("pre-norm", changes=changes, length=512, bench=True, threads=1)
    assert comparison.to_json()["models"][0]["bench"]["new_tokens"] == 32
    assert "Decode, ms a step" in str(comparison) and "Decode, ms a step" in comparison.to_html()


def test_rounds_are_interleaved_and_exclude_warm_up(monkeypatch):
    order = []

    @contextmanager
    def start_fake_worker(name, *_):
        def iterate_measurements():
            for milliseconds in (1000, 3, 1, 8):
                order.append(name)
                yield {"device": "cpu", "prefill_ms": milliseconds, "decode_ms": None, "memory_bytes": 1}

        yield iterate_measurements()

    monkeypatch.setattr(bench, "_start_worker", start_fake_worker)
    result = blockspec.bench("pre-norm", "parallel", names=["a", "b"], changes=TINY, length=512, rounds=3)
    assert "".join(order) == "ab" + "abbaab"
    assert [timing.prefill_ms for timing in result.timings] == [Spread(3, 1, 8)] * 2
    assert result.workload.new_tokens == 0  # the input fills max_positions


def test_decode_time_is_averaged_over_decoding_steps(export_directory, monkeypatch):
    worker, ticks = (
        benchmark_worker.BenchmarkWorker(str(export_directory), "cpu", Workload(3, 8, 5, 1)),
        itertools.count(),
    )
    monkeypatch.setattr(benchmark_worker.time, "perf_counter", lambda: next(ticks))
    assert worker.measure_once() == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--length", 500, "--new-tokens", 20], "at most 11"),
        (["--length", 600], "max_positions 512"),
        (["--device", "tpu"], "unknown device"),
        (["--dtype", "bf16"], "cannot run bf16"),
    ],
)
def test_invalid_options_are_rejected(cli, arguments, message):
    result = cli("bench", "pre-norm", *arguments)
    assert result.code == 2 and message in result.err


def test_an_export_cannot_be_changed(cli, export_directory):
    result = cli("bench", export_directory, "--quantize", "int8")
    assert result.code == 2 and "cannot be changed" in result.err


def test_worker_reports_truncated_export(cli, tmp_path):
    blockspec.export("pre-norm", tmp_path, changes=TINY, verify=False)
    (tmp_path / "model.onnx.data").write_bytes(b"")
    result = cli("bench", tmp_path)
    assert result.code == 2 and "truncated" in result.err
