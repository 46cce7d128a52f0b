"""The `export` and `verify` commands."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import blockspec
from blockspec.cli.common import (
    MODEL_HELP,
    Device,
    InitMissing,
    Json,
    Model,
    Output,
    Plugins,
    Revision,
    Seed,
    Set,
    Subfolder,
    command,
    print_json,
    print_text,
)
from blockspec.errors import BlockspecError

if TYPE_CHECKING:
    from blockspec.parity.report import Report

ExportDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="An export directory.")]


@command()
def export(
    model: Model,
    output: Output,
    target: Annotated[str, typer.Option(metavar="cpu|cuda|portable", help="The operator set to use.")] = "cpu",
    dtype: Annotated[
        str | None, typer.Option(metavar="fp32|fp16|bf16", help="Default: fp16 for cuda, otherwise fp32.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(metavar="int8|int4", help="Quantise the matrices.")] = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text like the model's input. Default: built in.")
    ] = None,
    bits: Annotated[float | None, typer.Option(help="int4's mean bits per weight, scales included.")] = None,
    inputs: Annotated[
        list[str] | None, typer.Option(metavar="position_ids,pair_mask", help="Additional inputs for the graph.")
    ] = None,
    seed: Seed = None,
    verify: Annotated[bool, typer.Option(help="Check the graph against the PyTorch module.")] = True,
    changes: Set = None,
    init_missing: InitMissing = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Write a model as ONNX, and check that it computes the same function."""
    from blockspec.model import open_model

    if quantize:  # read when torch starts; without huge pages, its large temporaries cost more to map than to fill
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    source = open_model(model, changes or (), revision=revision, subfolder=subfolder)
    source.check_initialization(seed, init_missing)
    report = blockspec.export(
        source,
        output,
        target=target,
        dtype=dtype,
        quantize=quantize,
        calibration=calibration,
        bits=bits,
        inputs=[name.strip() for names in inputs or () for name in names.split(",")],
        seed=seed or 0,
        verify=verify,
        init_missing=init_missing,
    )
    _print_report(report, as_json)


@command()
def verify(
    directory: ExportDirectory,
    against: Annotated[str | None, typer.Option(metavar="MODEL", help=MODEL_HELP)] = None,
    device: Device = "auto",
    changes: Set = None,
    seed: Annotated[int | None, typer.Option(min=0, help="For a MODEL without weights. Default: the export's.")] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Check an export on this machine, against its stored reference outputs or a model."""
    from blockspec.model import open_model

    source = None
    if against is not None:
        source = open_model(against, changes or (), revision=revision, subfolder=subfolder)
        source.check_initialization(seed, init_missing=False)
    elif any(value is not None for value in (changes or None, seed, revision, subfolder)):
        raise BlockspecError("--set, --seed, --revision and --subfolder apply to the model given with --against")
    report = blockspec.verify(directory, source, device=device, seed=seed)
    _print_report(report, as_json)
    if not report.passed:
        raise typer.Exit(1)


def _print_report(report: "Report", as_json: bool) -> None:
    if as_json:
        print_json(report.to_json())
    else:
        print_text(report)
