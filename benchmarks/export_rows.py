"""Benchmarks of export time and peak memory, measured over the whole process."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.models import Workspace
from benchmarks.texts import InputBuilder
from benchmarks.timing import Result, flush_disk, run_interleaved, run_process

DEPTHS = (10, 100, 1000)


def measure_commands(
    workspace: Workspace, commands: Mapping[str, list[str]], output: Path, rounds: int
) -> dict[str, list[float]]:
    """Return the median seconds and median peak megabytes of each of `commands`."""

    def measure_once(command: list[str]) -> tuple[float, float]:
        flush_disk()
        try:
            return run_process(command, workspace.environ, output.parent)
        finally:
            shutil.rmtree(output, ignore_errors=True)

    runs = run_interleaved(
        {name: partial(measure_once, command) for name, command in commands.items()}, workspace.rounds or rounds
    )
    return {name: [median(values) for values in zip(*samples, strict=True)] for name, samples in runs.items()}


def benchmark_export(
    workspace: Workspace,
    model: str,
    peers: list[str],
    goals: dict[str, float],
    rounds: int = 3,
    memory_limit: float | None = None,
) -> Iterator[Result]:
    """Time exports of `model`. `goals` maps blockspec variants to minimum speedups; `memory_limit` is in MB."""
    with TemporaryDirectory(dir=workspace.directory) as temporary_directory:
        output = Path(temporary_directory) / "export"
        commands = {tool: workspace.build_export_command(tool, model, output) for tool in (*goals, *peers)}
        if workspace.prepare_only:
            return
        medians = measure_commands(workspace, commands, output, rounds)
    peer = min(peers, key=lambda tool: medians[tool][0])
    for tool, goal in goals.items():
        (seconds, peak), (peer_seconds, peer_peak) = medians[tool], medians[peer]
        label = f"Export {model}, {'parity checked' if tool == 'blockspec-checked' else 'unchecked'}"
        yield Result(label, "s", seconds, peer, peer_seconds, goal, note=f"{peak:,.0f} MB against {peer_peak:,.0f}")
        if memory_limit:
            yield Result(f"{label}: peak memory", "MB", peak, peer, peer_peak, at_most=memory_limit)


def benchmark_large_export(workspace: Workspace) -> Iterator[Result]:
    """Time exports of llama-1b, and compare their outputs, since no other row runs this model."""
    prompts, tokens = InputBuilder(workspace.prepare_checkpoint("llama-1b")).tokenize_licence(1, 16), []
    for tool in ("blockspec", "genai"):
        with workspace.start_engines("llama-1b", [tool]) as engines:
            tokens += [call("generate", prompts, 4, False)[0]["tokens"] for call in engines.values()]
    for result in benchmark_export(workspace, "llama-1b", ["genai"], {"blockspec": 2}, rounds=2, memory_limit=500):
        result.agrees = tokens[0] == tokens[1]
        yield result


def benchmark_export_depth(workspace: Workspace, name: str, settings: list[str]) -> Iterator[Result]:
    """Time exports at each of DEPTHS. If scaling is linear, the time per added layer is constant."""
    if workspace.prepare_only:
        return
    with TemporaryDirectory(dir=workspace.directory) as temporary_directory:
        output = Path(temporary_directory) / "export"

        def build_command(layer_count: int) -> list[str]:
            changes = [*settings, f"n_layers={layer_count // 2}", f"encoder.n_layers={layer_count // 2}"]
            options = ["-o", str(output), "--no-verify", *(f"--set={change}" for change in changes)]
            return [sys.executable, "-m", "blockspec", "export", "deepnet-1000", *options]

        medians = measure_commands(
            workspace, {str(layer_count): build_command(layer_count) for layer_count in DEPTHS}, output, rounds=3
        )
    for previous_count, layer_count in zip((None, *DEPTHS), DEPTHS, strict=False):
        seconds, peak = medians[str(layer_count)]
        note = f"{peak:,.0f} MB"
        if previous_count:
            seconds_per_layer = (seconds - medians[str(previous_count)][0]) / (layer_count - previous_count)
            note += f"; {1000 * seconds_per_layer:.1f} ms for each added layer"
        yield Result(f"Export {name} at {layer_count:,} layers, unchecked", "s", seconds, note=note)


def benchmark_large_quantization(workspace: Workspace, memory_limit: float) -> Iterator[Result]:
    """Export a 7B checkpoint to int8 with parity checks, then `verify` it. A failed check fails the row."""
    with TemporaryDirectory(dir=workspace.directory) as temporary_directory:
        output = Path(temporary_directory) / "export"
        commands = {
            "Export llama-7b, int8, checked": workspace.build_export_command("blockspec-int8", "llama-7b", output),
            "Verify that export": [sys.executable, "-m", "blockspec", "verify", str(output)],
        }
        if workspace.prepare_only:
            return
        for label, command in commands.items():
            seconds, peak = run_process(command, workspace.environ, workspace.directory)
            yield Result(f"{label}: peak memory", "MB", peak, at_most=memory_limit, note=f"{seconds:,.0f} s")
        report = json.loads((output / "parity.json").read_bytes())
    limit, note = report["tolerance"]["kl"], " ".join(report["notes"])
    yield Result("KL divergence, llama-7b int8", "nats", report["quality"]["kl"], at_most=limit, note=note)
