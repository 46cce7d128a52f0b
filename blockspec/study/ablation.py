"""`ablate`: train the pending runs of a study, and report on all of its runs."""

import logging
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from blockspec.atomic_output import reserve_output_directory
from blockspec.compare.measurements import Spread
from blockspec.errors import BlockspecError
from blockspec.progress import show_progress
from blockspec.study.data import Corpus, open_corpus
from blockspec.study.design import Design, StudyLike, load_design
from blockspec.study.executors import open_dask_executor, open_process_pool
from blockspec.study.history import History
from blockspec.study.plugins import serialize_plugins
from blockspec.study.report import StudyResult
from blockspec.study.resources import check_device
from blockspec.study.results import VariantResult
from blockspec.study.runs import Run, execute_run, resolve_device
from blockspec.study.store import open_store, update_store
from blockspec.terminal import escape_line

BENCHMARK_GROUP_SIZE = 8  # variants benchmarked round-robin, each in its own process

logger = logging.getLogger("blockspec")


def ablate(
    study: StudyLike,
    output: str | Path | None = None,
    *,
    device: str = "auto",
    workers: int | None = None,
    scheduler: Any = None,
    latency: bool = True,
) -> StudyResult:
    """Train every variant of `study` (a path or a mapping) on every seed, and compare each with the baseline.

    Finished runs are stored in `output` (default: `out/<file stem>`) and are never repeated. Runs execute on `workers`
    local processes, or on the Dask `scheduler`: an address or a Client. If `latency` is set, each variant is then
    benchmarked in onnxruntime on the local CPU.
    """
    check_device(device)
    if workers is not None and (workers < 1 or scheduler is not None):
        raise BlockspecError("workers (the local process count) must be at least 1, and cannot be used with scheduler")
    design = load_design(study)
    stem = "study" if isinstance(study, Mapping) else Path(study).stem
    output_directory = Path("out", stem) if output is None else Path(output).expanduser()
    vocab_size = design.variants[0].plan.head.outputs
    corpus = open_corpus(design.training, design.length, vocab_size, design.masked, design.base.open_assets())
    with reserve_output_directory(output_directory, "study"):
        return _run_study(design, corpus, output_directory, device, workers, scheduler, latency)


def _run_study(
    design: Design,
    corpus: Corpus,
    output_directory: Path,
    device: str,
    workers: int | None,
    scheduler: Any,
    latency: bool,
) -> StudyResult:
    with ExitStack() as exit_stack:
        cluster = None if scheduler is None else exit_stack.enter_context(open_dask_executor(scheduler))
        device = resolve_device(device) if cluster is None else cluster.submit(resolve_device, device).result()
        plugins = serialize_plugins(variant.spec for variant in design.variants)
        runs = {
            (variant.name, lr, seed): Run(
                variant.spec, design.training.create_recipe(lr), corpus, variant.steps, seed, device, plugins
            )
            for seed in design.seeds
            for lr in design.training.lr
            for variant in design.variants
        }
        histories = open_store(output_directory)
        histories |= {run.key: histories[run.format_1_key] for run in runs.values() if run.format_1_key in histories}
        labels = {
            run.key: f"{escape_line(name)}, seed {seed}, lr {lr:g}" for (name, lr, seed), run in reversed(runs.items())
        }
        pending_runs = {run.key: run for run in runs.values() if run.key not in histories}
        if pending_runs:
            executor = cluster or exit_stack.enter_context(
                open_process_pool(list(pending_runs.values()), len(labels), workers)
            )
            logger.info(
                "%d of %d runs to train; the results are kept in %s.", len(pending_runs), len(labels), output_directory
            )
            histories |= _execute_runs(executor, pending_runs, labels, output_directory)
        else:
            logger.info("All %d runs are already finished in %s.", len(labels), output_directory)

    latencies = _measure_latencies(design) if latency else {}
    outcomes = [
        VariantResult(
            variant,
            {lr: [histories[runs[variant.name, lr, seed].key] for seed in design.seeds] for lr in design.training.lr},
            latencies.get(variant.name),
        )
        for variant in design.variants
    ]
    result = StudyResult(design, outcomes, device, len(pending_runs), corpus.digest)
    update_store(output_directory, {}, result.to_json())
    return result


def _execute_runs(
    executor: Executor, pending_runs: Mapping[str, Run], labels: Mapping[str, str], output_directory: Path
) -> dict[str, History]:
    futures, histories = {executor.submit(execute_run, run): key for key, run in pending_runs.items()}, {}
    with show_progress("Training", len(futures)) as advance:
        for future in as_completed(futures):
            key = futures[future]
            try:
                histories[key] = history = future.result()
            except BrokenExecutor:
                hint = "if memory ran out, use fewer workers. Finished runs are kept, and the same command resumes"
                raise BlockspecError(f"a worker was killed; {hint}") from None
            update_store(output_directory, {key: history})
            advance(1)
            status = f"diverged at step {history.step}" if history.diverged else f"held-out loss {history.loss:.4f}"
            logger.info("[%d/%d] %s: %s", len(histories), len(futures), labels[key], status)
    return histories


def _measure_latencies(design: Design) -> dict[str, Spread]:
    from blockspec.compare.bench import bench

    latencies: dict[str, Spread] = {}
    for start in range(0, len(design.variants), BENCHMARK_GROUP_SIZE):
        group = design.variants[start : start + BENCHMARK_GROUP_SIZE]
        names, specs = [variant.name for variant in group], [variant.spec for variant in group]
        try:
            timings = bench(*specs, names=names, device="cpu", length=design.length, new_tokens=0).timings
        except BlockspecError as error:  # the losses are still reported
            logger.warning("Latency was not measured: %s", error)
            return {}
        latencies |= {name: timing.prefill_ms for name, timing in zip(names, timings, strict=True)}
    return latencies
