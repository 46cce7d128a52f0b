import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from blockspec.errors import BlockspecError
from blockspec.runtime.providers import resolve_device
from tests.gpu.benchmark import Benchmark
from tests.gpu.trials import list_trials, run_trial


def run_parity_trials(device, keywords):
    trials = [
        trial
        for trial in list_trials()
        if not keywords or any(keyword in " ".join(map(str, trial)) for keyword in keywords)
    ]
    worker_count, pass_counts, max_errors, failure_count = min(10, os.cpu_count()), Counter(), Counter(), 0
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        for trial, error, failure in pool.map(partial(run_trial, device=device), trials):
            if failure:
                failure_count += 1
                print("FAILED", *trial, failure, flush=True)
            else:
                pass_counts[trial[2]] += 1
                max_errors[trial[2]] = max(max_errors[trial[2]], error)
    for precision, count in pass_counts.items():
        print(f"{precision}: {count} exports passed on {device}, worst relative error {max_errors[precision]:.1e}")
    print(f"{pass_counts.total()} passed, {failure_count} failed", flush=True)
    return failure_count == 0


def main():
    parser = argparse.ArgumentParser(description="Parity on the CUDA provider, then benchmarks on the same GPU.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tests only the control flow")
    parser.add_argument("--only", nargs="+", help="run the parity trials whose names have one of these words")
    parser.add_argument("--skip", choices=["parity", "benchmarks"])
    arguments, start_time = parser.parse_args(), time.monotonic()
    try:
        resolve_device(arguments.device, "cuda")
    except BlockspecError as error:
        sys.exit(str(error))
    os.environ["OMP_NUM_THREADS"] = "1"
    # The other backends take minutes to compile and export, so they start before the parity checks.
    benchmark = None if arguments.skip == "benchmarks" else Benchmark(arguments.device)
    passed = arguments.skip == "parity" or run_parity_trials(arguments.device, arguments.only)
    passed &= benchmark is None or benchmark.run()
    print(f"Finished in {time.monotonic() - start_time:.0f} s.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
