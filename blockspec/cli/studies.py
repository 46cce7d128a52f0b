"""The `train` and `ablate` commands."""

from pathlib import Path
from typing import Annotated

import typer

import blockspec
from blockspec.atomic_file import check_output_file, write_file
from blockspec.cli.common import (
    Device,
    InitMissing,
    Json,
    Model,
    Plugins,
    Revision,
    Set,
    Subfolder,
    command,
    print_json,
    print_text,
)
from blockspec.errors import BlockspecError


@command()
def train(
    model: Model,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="The checkpoint. Default: out/NAME-trained.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="english (default), recall, a text file, or a .npy or .bin token file."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="FILE|MODEL", help="For text. Default: the model's own, or else bytes.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Updates.")] = 300,
    batch: Annotated[int | None, typer.Option(help="Rows in a step, over all ranks. Default: 16.")] = None,
    length: Annotated[int | None, typer.Option(help="Tokens in a row. Default: 128.")] = None,
    lr: Annotated[
        float | None, typer.Option(help="The peak learning rate. Default: 1e-3, or 1e-4 from trained weights.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            metavar="KEY=VALUE",
            help="Any other setting: warmup, decay, decay_to, weight_decay, beta1, beta2, clip, accumulate, precision, "
            "compile, eval_every, eval_tokens, mask_rate, mask_token, token_dtype.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds new weights, the batches and dropout.")] = 0,
    device: Device = "auto",
    save_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Default: about once a minute.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run's checkpoint in DIR.")] = False,
    changes: Set = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    init_missing: InitMissing = False,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Train a language model. The same command resumes; under torchrun, ranks share each batch."""
    from blockspec.study.recipe import parse_settings

    named_options = {"data": data, "tokenizer": tokenizer, "batch": batch, "length": length, "lr": lr}
    named_options = {name: value for name, value in named_options.items() if value is not None}
    recipe = parse_settings(settings or [])
    if repeated_names := named_options.keys() & recipe.keys():
        raise BlockspecError(f"{min(repeated_names)} was given twice, as --{min(repeated_names)} and in --with")
    trained = blockspec.train(
        model,
        output or Path("out", f"{Path(model).name.removesuffix('.yaml')}-trained"),
        steps=steps,
        seed=seed,
        device=device,
        changes=changes or (),
        init_missing=init_missing,
        save_every=save_every,
        overwrite=overwrite,
        revision=revision,
        subfolder=subfolder,
        **named_options | recipe,
    )
    if trained.rank == 0 and as_json:
        print_json(trained.to_json())
    elif trained.rank == 0:
        print_text(trained)
    if trained.history.diverged:
        raise typer.Exit(1)


@command()
def ablate(
    study: Annotated[Path, typer.Argument(metavar="STUDY.yaml", help="A base, its variants, seeds and a budget.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="Keeps finished runs. Default: out/STUDY.")
    ] = None,
    device: Device = "auto",
    workers: Annotated[
        int | None, typer.Option(min=1, help="Local processes. Default: one for each core, or for each GPU.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Send the runs to a Dask cluster.")] = None,
    latency: Annotated[bool, typer.Option(help="Time each variant in onnxruntime.")] = True,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row for each run.")] = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Run a controlled study of variants. The same command resumes, and reruns only what has changed."""
    if html:
        check_output_file(html, ".html", ".htm")
    if csv:
        check_output_file(csv, ".csv")
    result = blockspec.ablate(study, output, device=device, workers=workers, scheduler=scheduler, latency=latency)
    if as_json:
        print_json(result.to_json())
    else:
        print_text(result)
    if html:
        write_file(html, result.to_html(), overwrite=True)
    if csv:
        write_file(csv, result.to_csv(), overwrite=True)
