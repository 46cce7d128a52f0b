"""Executors for a study's runs: a local process pool or a Dask cluster."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Executor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from blockspec.errors import BlockspecError
from blockspec.memory import require_memory
from blockspec.plan import make_plan
from blockspec.study.resources import estimate_training_bytes
from blockspec.study.runs import Run

PROCESS_OVERHEAD_BYTES = 400_000_000  # memory overhead of Python and torch


@contextmanager
def open_process_pool(runs: Sequence[Run], total_run_count: int, workers: int | None) -> Iterator[Executor]:
    """Yield a pool of `workers` processes: by default one per GPU, or one per core as far as memory allows.

    The thread count is derived from `total_run_count`, not from the pending `runs`, because it affects floating-point
    rounding. loky, unlike the standard pool, does not re-execute the caller's script, and can kill running tasks.
    """
    from loky import ProcessPoolExecutor, cpu_count
    from loky.backend import get_context

    core_count, gpu_count = cpu_count(only_physical_cores=True), 0
    if runs[0].device == "cuda":
        import torch

        gpu_count = torch.cuda.device_count()
        workers = min(workers or gpu_count, total_run_count)
    else:
        worker_bytes = PROCESS_OVERHEAD_BYTES + max(
            estimate_training_bytes(make_plan(run.spec), run.recipe, run.corpus.length) for run in runs
        )
        workers = min(
            workers or max(min(core_count, psutil.virtual_memory().available // worker_bytes), 1), total_run_count
        )
        require_memory(workers * worker_bytes, f"training {workers} at a time")
    gpu_queue = get_context().SimpleQueue()
    for gpu_index in range(gpu_count) if gpu_count else [None]:
        gpu_queue.put(gpu_index)
    worker_arguments = (os.getpid(), max(core_count // workers, 1), gpu_queue)
    pool = ProcessPoolExecutor(min(workers, len(runs)), initializer=_initialize_worker, initargs=worker_arguments)
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int, thread_count: int, gpu_queue: Any) -> None:
    def watch_parent_process() -> None:
        with suppress(psutil.Error):
            parent_process = psutil.Process(parent_pid)
            while parent_process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=watch_parent_process, daemon=True).start()
    import torch

    torch.set_num_threads(min(thread_count, torch.get_num_threads()))  # OMP_NUM_THREADS may set a lower limit
    gpu_queue.put(gpu_index := gpu_queue.get())  # assigns GPUs round-robin
    if gpu_index is not None:
        torch.cuda.set_device(gpu_index)


@contextmanager
def open_dask_executor(scheduler: Any) -> Iterator[Executor]:
    """Yield an executor for `scheduler`: an address or a `distributed.Client`."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise BlockspecError("a Dask cluster needs the dask extra: pip install 'blockspec[dask]'") from None
    with ExitStack() as exit_stack:
        try:
            client = scheduler
            if not isinstance(scheduler, Client):
                client = exit_stack.enter_context(Client(scheduler, timeout=10, set_as_default=False))  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise BlockspecError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
        if not client.nthreads():
            logging.getLogger("blockspec").warning("The cluster has no workers yet; waiting for one.")
        executor = client.get_executor(pure=False)
        exit_stack.callback(executor.shutdown, wait=False)  # cancels unfinished runs
        try:
            yield executor
        except (KilledWorker, CancelledError) as error:
            hint = "Finished runs are kept, and the same command resumes"
            raise BlockspecError(f"the cluster lost a run ({error!r}). {hint}") from None
