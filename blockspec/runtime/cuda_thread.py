"""The one thread of a process that makes CUDA calls.

onnxruntime forbids running a captured CUDA graph from several threads, and while any session captures one, an
allocation or a copy on another thread invalidates the capture.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any


class CudaThread:
    """A daemon, so that it still serves `atexit` handlers and threads that outlive the main one."""

    def __init__(self) -> None:
        self._reset_state()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_state)

    def _reset_state(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve_tasks, name="blockspec-cuda", daemon=True)
        self._start_lock = threading.Lock()

    def _serve_tasks(self) -> None:
        while True:
            _run_task(*self._tasks.get())

    def call[Result](self, function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        """Run `function` on this thread, and return its result or raise its exception."""
        if threading.current_thread() is self._thread:
            return function(*arguments, **options)
        with self._start_lock:
            if self._thread.ident is None:
                self._thread.start()
        reply: SimpleQueue[tuple[Result, BaseException | None]] = SimpleQueue()
        self._tasks.put((partial(function, *arguments, **options), reply))
        result, error = reply.get()
        if error is not None:
            raise error
        return result


def _run_task(task: Callable[[], Any], reply: SimpleQueue[Any]) -> None:
    try:
        reply.put((task(), None))
    except BaseException as error:
        reply.put((None, error))


CUDA_THREAD = CudaThread()
