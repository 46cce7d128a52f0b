"""The worker process for `bench`. Replies to each JSON request line on stdin with one round's measurements."""

import json
import logging
import statistics
import sys
import time
from typing import Any

import numpy as np
import psutil

from blockspec.compare.measurements import Workload
from blockspec.errors import BlockspecError
from blockspec.runtime.session import Session

MIN_ROUND_SECONDS = 0.1  # minimum duration; faster workloads are repeated and report their median
IDLE_POLL_SECONDS, MAX_IDLE_POLLS = 0.02, 25


class BenchmarkWorker:
    def __init__(self, directory: str, device: str, workload: Workload) -> None:
        self.workload, self.process = workload, psutil.Process()
        self.baseline_rss = self.process.memory_info().rss
        self.session = Session(directory, device=device, threads=workload.threads)
        rng, shape = np.random.default_rng(0), (workload.batch, workload.length)
        self.inputs = [
            rng.integers(stack.vocab_size, size=shape)
            if stack.vocab_size
            else rng.standard_normal((*shape, stack.d_model), np.float32)
            for stack in self.session.interface.stacks
        ]

    def measure_once(self) -> tuple[float, float | None]:
        """Return the prefill time and the mean time per decoding step (None without decoding), in seconds."""
        session, steps = self.session, self.workload.new_tokens
        if not (session.interface.generates and steps):
            start = time.perf_counter()
            session.run(self.inputs[0], decoder_input_ids=self.inputs[1] if session.interface.encoder else None)
            return time.perf_counter() - start, None
        # Disable speculative decoding: its speedup depends on the text, and random weights give repetitive output.
        start, tokens = time.perf_counter(), session.stream(self.inputs[0], steps + 1, stop_tokens=(), draft=False)
        first, *_, last = (time.perf_counter() for row, _ in tokens if row == 0)
        return first - start, (last - first) / steps

    def measure_round(self) -> dict[str, Any]:
        deadline = time.perf_counter() + MIN_ROUND_SECONDS
        samples = [self.measure_once()]
        while time.perf_counter() < deadline:
            samples.append(self.measure_once())
        decode_times = [decode for _, decode in samples if decode is not None]
        _wait_until_idle()
        return {
            "device": self.session.device,
            "prefill_ms": 1000 * statistics.median(prefill for prefill, _ in samples),
            "decode_ms": 1000 * statistics.median(decode_times) if decode_times else None,
            "memory_bytes": self.process.memory_info().rss - self.baseline_rss,
        }


def _wait_until_idle() -> None:
    """Wait for onnxruntime's threads to stop spin-waiting, which would slow the next model's round."""
    for _ in range(MAX_IDLE_POLLS):
        start_cpu_time = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - start_cpu_time < IDLE_POLL_SECONDS / 4:
            return


def main() -> None:
    logging.basicConfig(format="%(message)s")
    worker = None
    for line in sys.stdin:
        request = json.loads(line)
        try:
            worker = worker or BenchmarkWorker(request["directory"], request["device"], Workload(**request["workload"]))
            print(json.dumps(worker.measure_round()), flush=True)
        except BlockspecError as error:
            print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    main()
