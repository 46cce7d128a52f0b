"""Process timing, interleaved rounds and the results table."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import psutil

COOLDOWN_SECONDS = 0.05  # idle thread pools spin-wait briefly, which would slow the next backend
Call = Callable[..., tuple[Any, float]]


@dataclass
class Result:
    """One table row; the field names are JSON keys. `ours` is blockspec's value and `theirs` is the peer's.

    `at_least` is the minimum `ratio`, where above 1 favours blockspec; `at_most` is the maximum of `ours`.
    """

    work: str
    unit: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    agrees: bool = True

    @property
    def ratio(self) -> float | None:
        if self.theirs is None:
            return None
        return self.ours / self.theirs if self.unit.endswith("/s") else self.theirs / self.ours

    @property
    def met(self) -> bool:
        meets_ratio = self.at_least is None or (self.ratio or 0) >= self.at_least
        return self.agrees and meets_ratio and (self.at_most is None or self.ours <= self.at_most)

    def format_cells(self) -> list[str]:
        def format_value(value: float) -> str:
            return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"

        goal = (
            f"{self.at_least:g}x" if self.at_least else f"at most {format_value(self.at_most)}" if self.at_most else ""
        )
        status = "**outputs differ**" if not self.agrees else "" if not goal else "yes" if self.met else "**no**"
        peer_cells = (
            ["", "", ""] if self.theirs is None else [self.peer, format_value(self.theirs), f"{self.ratio:.2f}x"]
        )
        return [self.work, format_value(self.ours), *peer_cells, goal, status, self.note]


def print_row(cells: Sequence[str], header: bool = False) -> None:
    print(f"| {' | '.join(cells)} |" + f"\n{'|---' * len(cells)}|" * header, flush=True)


def run_interleaved[T](backends: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    results: dict[str, list[T]] = {name: [] for name in backends}
    for round_index in range(rounds):
        for name in reversed(list(backends)) if round_index % 2 else backends:
            time.sleep(COOLDOWN_SECONDS)
            results[name].append(backends[name]())
    return results


def create_process_error(command: Sequence[object], log: IO[bytes]) -> RuntimeError:
    log.seek(0)
    return RuntimeError(f"{' '.join(map(str, command))} failed:\n{log.read()[-2000:].decode(errors='replace')}")


def run_process(command: Sequence[str], environ: Mapping[str, str], cwd: Path) -> tuple[float, float]:
    """Run `command`. Return its wall-clock seconds and peak resident megabytes, sampled every 10 ms."""
    with TemporaryFile() as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=log, stderr=log, env=environ, cwd=cwd)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        if process.returncode:
            raise create_process_error(command, log)
        return time.perf_counter() - start, peak / 1e6


@contextmanager
def start_engine_process(python: str, arguments: Sequence[object], environ: Mapping[str, str]) -> Iterator[Call]:
    """Start an engine worker. Yield a function that calls an engine method and returns (result, seconds)."""
    command = [python, "-P", os.fspath(Path(__file__).with_name("engines.py")), *map(str, arguments)]
    with (
        TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environ) as process,
    ):

        def call(method: str, *method_arguments: object) -> tuple[Any, float]:
            assert process.stdin and process.stdout
            try:
                pickle.dump((method, method_arguments), process.stdin)
                process.stdin.flush()
                reply: tuple[Any, float] = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError):
                raise create_process_error(command, log) from None
            return reply

        yield call


def flush_disk() -> None:
    """Flush pending disk writes, so that they do not slow the next measurement."""
    if sys.platform != "win32":
        os.sync()
