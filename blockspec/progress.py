"""Progress bars on stderr, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from blockspec.terminal import escape_line


@contextmanager
def show_progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar by a given amount, out of `total`."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(escape_line(description)), total=total)
        yield lambda amount: bar.advance(task, amount)
