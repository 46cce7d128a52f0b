"""Measure latency, throughput and memory in onnxruntime.

Each model runs in a separate worker process, which isolates its memory usage. Rounds are interleaved, so that
background load affects all models equally.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from blockspec.atomic_output import read_manifest
from blockspec.compare import views
from blockspec.compare.cost import check_workload, get_default_length
from blockspec.compare.measurements import Spread, Timing, Workload, to_json_dict
from blockspec.compare.page import Page, Section
from blockspec.compare.report import Report, open_named_sources
from blockspec.errors import BlockspecError
from blockspec.model import ModelLike
from blockspec.plan import Plan
from blockspec.progress import show_progress
from blockspec.spec import Changes

DEFAULT_LENGTH, DEFAULT_NEW_TOKENS = 128, 32
MAX_DECODER_PROMPT_LENGTH = 2  # maximum length of the decoder prompt in an encoder-decoder model

Measurement = dict[str, Any]  # the result of `BenchmarkWorker.measure_round`


@dataclass(frozen=True, repr=False)
class BenchResult(Report):
    workload: Workload
    rounds: int
    timings: list[Timing]

    def to_records(self) -> list[dict[str, Any]]:
        return [to_json_dict(timing) | asdict(self.workload) | {"rounds": self.rounds} for timing in self.timings]

    def build_page(self, terminal: bool = False) -> Page:
        workload = self.workload
        details = [f"batch {workload.batch:,}", f"length {workload.length:,}"]
        details += [f"{workload.new_tokens:,} new tokens"] if any(timing.decode_ms for timing in self.timings) else []
        details += [f"{workload.threads} thread{'s' * (workload.threads > 1)}"] if workload.threads else []
        note = f"{', '.join(details)}; median and range of {self.rounds} interleaved rounds"
        section = Section("Measured in onnxruntime", [views.build_timing_table(self.timings)], note)
        return Page(" vs ".join(timing.name for timing in self.timings), "", [section])


def bench(
    *models: ModelLike,
    names: Sequence[str] | None = None,
    changes: Changes = (),
    device: str = "auto",
    target: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    batch: int = 1,
    length: int | None = None,
    new_tokens: int | None = None,
    threads: int | None = None,
    rounds: int = 7,
    revision: str | None = None,
    subfolder: str | None = None,
) -> BenchResult:
    """Benchmark `models`. An export directory is run unchanged.

    Any other model is first exported, with seeded weights, to a temporary directory.
    """
    from blockspec.deploy.exporting import export
    from blockspec.runtime.providers import resolve_device

    # Passing a Path stops an export directory named like a built-in spec from resolving to that spec.
    resolved_models = [_find_export(model) or model for model in models]
    sources = open_named_sources(resolved_models, changes, names, revision, subfolder)
    export_directories = [_find_export(source.directory) for source in sources.values()]
    if (changes and any(export_directories)) or ((target or dtype or quantize) and all(export_directories)):
        raise BlockspecError("an export's spec, target and precision cannot be changed; pass its source model instead")
    if rounds < 1 or (threads is not None and threads < 1):
        raise BlockspecError("rounds and threads must be 1 or more")
    workload = _resolve_workload([source.plan for source in sources.values()], batch, length, new_tokens, threads)
    target = target or ("cuda" if device == "cuda" else "cpu")
    resolve_device(device, target)  # fail on a missing GPU before the slow exports

    with ExitStack() as cleanup, show_progress("Measuring", len(sources) * (rounds + 1)) as advance:
        temporary_directory, directories, workers = (
            Path(cleanup.enter_context(TemporaryDirectory(prefix="blockspec-"))),
            {},
            {},
        )
        for index, ((name, source), export_directory) in enumerate(
            zip(sources.items(), export_directories, strict=True)
        ):
            directories[name] = export_directory or temporary_directory / str(index)
            if export_directory is None:
                export(source.spec, directories[name], target=target, dtype=dtype, quantize=quantize, verify=False)
            workers[name] = cleanup.enter_context(_start_worker(name, directories[name], device, workload))
            next(workers[name])  # load and warm up
            advance(1)
        measurements: dict[str, list[Measurement]] = {name: [] for name in sources}
        for round_index in range(rounds):
            for name in list(sources)[:: -1 if round_index % 2 else 1]:
                measurements[name].append(next(workers[name]))
                advance(1)
        return BenchResult(
            workload,
            rounds,
            [_summarize_measurements(name, directories[name], measurements[name], workload) for name in sources],
        )


def _find_export(model: ModelLike | None) -> Path | None:
    if not isinstance(model, str | Path) or not (directory := Path(model).expanduser()).is_dir():
        return None
    return directory if (read_manifest(directory) or {}).get("kind") == "export" else None


def _resolve_workload(
    plans: list[Plan], batch: int, length: int | None, new_tokens: int | None, threads: int | None
) -> Workload:
    if length is None:
        length = max(1, min(DEFAULT_LENGTH, get_default_length(*plans) // 2))
    for plan in plans:
        check_workload(plan, batch, length)
    token_limits = (
        plan.stack.max_positions - 1 - (MAX_DECODER_PROMPT_LENGTH if plan.encoder else length)
        for plan in plans
        if plan.generates
    )
    max_new_tokens = max(0, min(token_limits, default=0))
    if new_tokens is not None and not 0 <= new_tokens <= max_new_tokens:
        cause = "max_positions allows" if any(plan.generates for plan in plans) else "no model generates, which allows"
        raise BlockspecError(
            f"cannot time {new_tokens} new tokens at length {length}: {cause} at most {max_new_tokens}"
        )
    return Workload(
        batch, length, min(DEFAULT_NEW_TOKENS, max_new_tokens) if new_tokens is None else new_tokens, threads
    )


@contextmanager
def _start_worker(name: str, directory: Path, device: str, workload: Workload) -> Iterator[Iterator[Measurement]]:
    """Yield an iterator that measures one round per item in a worker process.

    Uses subprocess, because multiprocessing would re-execute the caller's script in each worker.
    """
    command = [sys.executable, "-P", "-m", "blockspec.compare.benchmark_worker"]
    request = json.dumps({"directory": str(directory), "device": device, "workload": asdict(workload)})

    def iterate_measurements() -> Iterator[Measurement]:
        assert process.stdin and process.stdout
        while True:
            with suppress(OSError):  # a dead worker is detected by the empty read below
                process.stdin.write(f"{request}\n".encode())
            if not (line := process.stdout.readline()):
                raise BlockspecError(f"running {name} ended with status {process.wait()}; is there enough memory?")
            if "error" in (measurement := json.loads(line)):
                raise BlockspecError(f"{name}: {measurement['error']}")
            yield measurement

    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield iterate_measurements()
        finally:
            process.kill()


def _summarize_measurements(name: str, directory: Path, measurements: list[Measurement], workload: Workload) -> Timing:
    manifest = read_manifest(directory) or {}
    prefill = Spread.from_values(measurement["prefill_ms"] for measurement in measurements)
    decode = (
        None
        if measurements[0]["decode_ms"] is None
        else Spread.from_values(measurement["decode_ms"] for measurement in measurements)
    )
    return Timing(
        name=name,
        device=measurements[0]["device"],
        target=manifest["target"],
        dtype=manifest["dtype"],
        quantize=None if manifest["precision"] == manifest["dtype"] else manifest["precision"],
        prefill_ms=prefill,
        prefill_tokens_per_s=1000 * workload.batch * workload.length / prefill.median,
        decode_ms=decode,
        decode_tokens_per_s=1000 * workload.batch / decode.median if decode else None,
        memory_bytes=max(measurement["memory_bytes"] for measurement in measurements),
        file_bytes=sum((directory / file).stat().st_size for file in manifest["files"] if ".onnx" in file),
    )
