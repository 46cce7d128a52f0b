"""The command line. Each command parses, calls the Python API and prints; slow imports are deferred until it runs."""

import atexit
import gc
import io
import logging
import sys
from importlib import import_module
from typing import Annotated

import typer

import blockspec
from blockspec.cli.common import app, print_note, print_text
from blockspec.errors import BlockspecError, ParityError

# In the order that --help lists them.
COMMAND_MODULES = ("specs", "importing", "exports", "running", "comparing", "studies")

for _name in COMMAND_MODULES:
    import_module(f"blockspec.cli.{_name}")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_text(f"blockspec {blockspec.__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a redirected stream may default to one that lacks most characters


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr for each record, since a progress bar redirects it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print_note(self.format(record))


def _skip_final_collection() -> None:
    """Save about 0.1 s of a command that needs no numpy. Native libraries would report their objects as leaked."""
    if "numpy" not in sys.modules:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 on success, 1 if a numerical check fails, and 2 on invalid input."""
    if arguments is None:  # the process ends with the command
        atexit.register(_skip_final_collection)
    logger, handler = logging.getLogger("blockspec"), _StderrHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        app(arguments, prog_name="blockspec")
    except BlockspecError as error:
        print_note(str(error) if hasattr(error, "problems") else f"error: {error}")
        sys.exit(1 if isinstance(error, ParityError) else 2)
    finally:
        logger.removeHandler(handler)
