"""Benchmark prefill, decode and encoding on one GPU against transformers and torch.onnx; run by `python -m tests.gpu`.

Each backend has its own process and the same random fp16 weights. Backends are timed round-robin, from token ids on
the host to results on the host, and their outputs must match blockspec's.
"""

import multiprocessing
import statistics
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np

from tests.gpu.backends import BACKENDS, SHAPES, SMALL_SHAPES, create_workload

ROUNDS = 5
TOLERANCE = 0.03  # relative L2, between two fp16 implementations


def run_worker(pipe, backend, shape, device, small):
    """Build `backend`, send its output for comparison, then time each task whose name arrives on `pipe`."""
    try:
        with tempfile.TemporaryDirectory() as temp_directory:
            settings = (SMALL_SHAPES if small else SHAPES)[shape]
            output, tasks = BACKENDS[backend](settings, create_workload(settings, small), device, Path(temp_directory))
            for task in [*tasks.values()] * 3:
                task()
            pipe.send((output, list(tasks)))
            while name := pipe.recv():
                tasks[name]()  # warm up the idle GPU
                start = time.perf_counter()
                tasks[name]()
                pipe.send(time.perf_counter() - start)
    except Exception:
        pipe.send((None, traceback.format_exc()))


class Benchmark:
    def __init__(self, device, backends=tuple(BACKENDS)):
        context, self.small, self.pipes, self.processes = multiprocessing.get_context("spawn"), device == "cpu", {}, []
        self.device = device
        for shape in SMALL_SHAPES if self.small else SHAPES:
            for backend in backends:
                self.pipes[shape, backend], worker_pipe = context.Pipe()
                self.processes.append(
                    context.Process(target=run_worker, args=(worker_pipe, backend, shape, device, self.small))
                )
                self.processes[-1].start()
                worker_pipe.close()

    def run(self):
        """Print the results table. Return False if a backend failed or differed from blockspec."""
        ready, passed = {key: pipe.recv() for key, pipe in self.pipes.items()}, True
        for (shape, backend), (output, detail) in list(ready.items()):
            expected = ready.get((shape, "blockspec"), (None,))[0]
            if output is not None and expected is not None:
                error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
                output, detail = (
                    (output, detail) if error < TOLERANCE else (None, f"differs from blockspec by {error:.3f}")
                )
            if output is None:
                print(f"FAILED {backend} on {shape}: {detail}")
                passed = False
                del ready[shape, backend]
        seconds = {}
        for _ in range(ROUNDS):
            for (shape, backend), (_, tasks) in ready.items():
                for task in tasks:
                    self.pipes[shape, backend].send(task)
                    seconds.setdefault((shape, task), {}).setdefault(backend, []).append(
                        self.pipes[shape, backend].recv()
                    )
        for key in ready:
            self.pipes[key].send(None)
        for process in self.processes:
            process.join(timeout=10)
            process.kill()
        self.print_table(
            {
                row: {name: statistics.median(samples) for name, samples in times.items()}
                for row, times in seconds.items()
            }
        )
        return passed

    def print_table(self, medians):
        from blockspec.runtime.providers import get_gpu_name, ort

        device = get_gpu_name() if self.device == "cuda" else "CPU"
        print(f"\n{device}, onnxruntime {ort.__version__}: ms, and ratio to blockspec")
        print("| Work |", " | ".join(BACKENDS), "|\n|" + "---|" * (1 + len(BACKENDS)))
        for (shape, task), times in medians.items():
            if task == "decode":  # generating includes the first token
                step_count = (
                    create_workload((SMALL_SHAPES if self.small else SHAPES)[shape], self.small)["new_tokens"] - 1
                )
                prefill_times = medians[shape, "prefill"]
                times, task = (
                    {name: (seconds - prefill_times[name]) / step_count for name, seconds in times.items()},
                    "decode, per token",
                )
            baseline = times.get("blockspec", float("nan"))
            cells = [
                f"{1e3 * times[name]:.2f} ({times[name] / baseline:.1f}x)" if name in times else "failed"
                for name in BACKENDS
            ]
            print(f"| {shape}, {task} |", " | ".join(cells), "|")
