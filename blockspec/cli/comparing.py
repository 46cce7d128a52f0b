"""`show`, `compare` and `bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockspec.atomic_file import check_output_file, write_file
from blockspec.cli.common import (
    MODEL_HELP,
    Device,
    Json,
    Model,
    Models,
    Plugins,
    Revision,
    Set,
    Subfolder,
    command,
    print_json,
    print_note,
    print_text,
)
from blockspec.errors import BlockspecError

if TYPE_CHECKING:
    from blockspec.compare.report import Report

Batch = Annotated[int, typer.Option(min=1, help="Rows in a batch.")]
Length = Annotated[int | None, typer.Option(min=1, help="Tokens in a row. Default: 1024, or max_positions if less.")]
Dtype = Annotated[str | None, typer.Option(metavar="fp32|fp16|bf16", help="Of weights and cache. Default: fp32.")]
Threads = Annotated[int | None, typer.Option(min=1, help="onnxruntime's threads. Default: one for each core.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page.")]
Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the JSON's values as a table.")]


@command()
def show(
    model: Model,
    changes: Set = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Rows in a batch. Default: 1.")] = None,
    length: Length = None,
    dtype: Dtype = None,
    as_json: Json = False,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print only the diagram, as Mermaid.")] = False,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the diagram.")] = None,
    html: Html = None,
    csv: Csv = None,
    plugins: Plugins = None,
) -> None:
    """Show a model's equations, diagram and costs."""
    from blockspec.compare import describe

    if mermaid and as_json:
        raise BlockspecError("--mermaid and --json both go to stdout; choose one")
    if mermaid and not (html or csv) and (batch or length or dtype):
        raise BlockspecError("--batch, --length and --dtype have no effect with --mermaid, which prints no costs")
    files = _check_output_files(html=html, csv=csv, svg=svg)
    description = describe(
        model,
        batch=batch or 1,
        length=length,
        dtype=dtype or "fp32",
        changes=changes or (),
        revision=revision,
        subfolder=subfolder,
    )
    _output_report(description, files, as_json, description.to_mermaid() if mermaid else None)


@command()
def compare(
    models: Models,
    changes: Set = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    batch: Batch = 1,
    length: Length = None,
    dtype: Dtype = None,
    probe: Annotated[bool, typer.Option("--probe", help="Measure signals and gradients at initialisation.")] = False,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="With --probe: how many initialisations. Default: 3.")
    ] = None,
    bench: Annotated[bool, typer.Option("--bench", help="Export each, and measure it in onnxruntime.")] = False,
    device: Annotated[str | None, typer.Option(metavar="auto|cpu|cuda", help="With --bench: where to run.")] = None,
    threads: Threads = None,
    as_json: Json = False,
    html: Html = None,
    csv: Csv = None,
    plugins: Plugins = None,
) -> None:
    """Compare models with the first: what differs, and what it costs. --set changes them all."""
    from blockspec.compare import compare_models

    files = _check_output_files(html=html, csv=csv)
    comparison = compare_models(
        *models,
        batch=batch,
        length=length,
        dtype=dtype,
        changes=changes or (),
        probe=probe,
        seeds=seeds,
        bench=bench,
        device=device,
        threads=threads,
        revision=revision,
        subfolder=subfolder,
    )
    _output_report(comparison, files, as_json)


@command("bench")
def bench_models(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=f"{MODEL_HELP} Or an export.")],
    changes: Set = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    device: Device = "auto",
    target: Annotated[str | None, typer.Option(metavar="cpu|cuda|portable", help="Default: the device's.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="fp32|fp16|bf16", help="Default: the target's.")] = None,
    quantize: Annotated[str | None, typer.Option(metavar="int8|int4", help="Quantise the weights.")] = None,
    batch: Batch = 1,
    length: Annotated[int | None, typer.Option(min=1, help="Input tokens in a row. Default: 128.")] = None,
    new_tokens: Annotated[int | None, typer.Option(min=0, help="Decoding steps to time. Default: 32.")] = None,
    threads: Threads = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timing rounds, each of which runs every model.")] = 7,
    as_json: Json = False,
    html: Html = None,
    csv: Csv = None,
    plugins: Plugins = None,
) -> None:
    """Measure latency, throughput and memory in onnxruntime."""
    from blockspec.compare.bench import bench

    files = _check_output_files(html=html, csv=csv)
    result = bench(
        *models,
        changes=changes or (),
        device=device,
        target=target,
        dtype=dtype,
        quantize=quantize,
        batch=batch,
        length=length,
        new_tokens=new_tokens,
        threads=threads,
        rounds=rounds,
        revision=revision,
        subfolder=subfolder,
    )
    _output_report(result, files, as_json)


def _check_output_files(**paths: Path | None) -> dict[str, Path]:
    """Return the `paths` that are set, by format. Call this before any slow work."""
    files = {file_format: path for file_format, path in paths.items() if path is not None}
    for file_format, path in files.items():
        check_output_file(path, f".{file_format}")
    return files


def _output_report(report: "Report", files: dict[str, Path], as_json: bool, text: str | None = None) -> None:
    if as_json:
        print_json(report.to_json())
    else:
        print_text(text or report)
    for file_format, path in files.items():
        write_file(path, getattr(report, f"to_{file_format}")(), overwrite=True)
        print_note(f"wrote {path}")
