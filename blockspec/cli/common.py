"""Options and output functions that the commands share."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from blockspec.cli.parsing import StrictCommand, check_changes
from blockspec.terminal import escape_controls

app = typer.Typer(
    help="Compile a YAML spec of a transformer into a PyTorch module and a verified ONNX graph.",
    no_args_is_help=True,
    rich_markup_mode=None,  # rich would double the time that --help takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
command = partial(app.command, cls=StrictCommand)


def _load_plugins(ctx: typer.Context, files: list[Path] | None) -> list[Path] | None:
    if files and not ctx.resilient_parsing:  # shell completion must run no code
        from blockspec.layers import load_plugin

        for file in files:
            load_plugin(file)
    return files


MODEL_HELP = "A built-in name, a spec file, a checkpoint, a Hugging Face directory or config.json, or a hub id."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help=MODEL_HELP)]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", callback=check_changes, help="Change the spec, as norm.eps=1e-6."),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE.py", callback=_load_plugins, help="Add the sublayers and norms of a file."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The output directory.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Seeds the weights that the model lacks. Default: 0.")]
Revision = Annotated[str | None, typer.Option(metavar="REF", help="A hub id's branch, tag or commit.")]
Subfolder = Annotated[str | None, typer.Option(metavar="PATH", help="The model's path within a hub id or directory.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="The device to run on.")]
InitMissing = Annotated[
    bool, typer.Option("--init-missing", help="After --set, initialise new weights and drop those that are unused.")
]


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))  # ASCII, with every control character escaped


def print_text(text: object) -> None:
    print(escape_controls(str(text)))


def print_generated(text: str, end: str = "\n") -> None:
    """Print a model's `text`: escaped on a terminal, and exact in a pipe or a file."""
    print(escape_controls(text) if sys.stdout.isatty() else text, end=end, flush=True)


def print_note(message: str) -> None:
    print(escape_controls(message), file=sys.stderr)
