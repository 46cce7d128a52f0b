"""The `run` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import blockspec
from blockspec.cli.common import Device, Json, command, print_generated, print_json, print_text
from blockspec.cli.parsing import pair_prompts, parse_generation_settings, parse_token_ids
from blockspec.errors import BlockspecError
from blockspec.terminal import escape_line

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "do_sample")
GENERATION_OPTIONS = (*SAMPLING_OPTIONS, "seed", "chat", "max_new_tokens", "repetition_penalty", "stop", "with")
CLASSIFICATION_OPTIONS = ("pair", "truncate", "max_length", "prompt_name")
EMBEDDING_OPTIONS = (*CLASSIFICATION_OPTIONS, "dimensions")
TEXT_ONLY_OPTIONS = (*CLASSIFICATION_OPTIONS, "chat")


@command()
def run(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="An export directory.")],
    prompt: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Repeat it for a batch.")] = None,
    ids: Annotated[list[str] | None, typer.Option(metavar="1,2,3", help="Token ids, instead of text.")] = None,
    pair: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A second text: one for each --prompt, or many for one.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Wrap the prompt in the model's chat template.")] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=0, help="Default: the checkpoint's limit or 128, or as many as fit.")
    ] = None,
    do_sample: Annotated[bool, typer.Option("--do-sample", help="Sample, with the checkpoint's settings.")] = False,
    temperature: Annotated[float | None, typer.Option(help="Sample, at this temperature.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the likeliest tokens with this mass.")] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Sample among tokens with at least this fraction of the top probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Seeds the sampling.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Default: the checkpoint's; 1 disables it.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End generation before this text. Repeatable.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            metavar="KEY=VALUE",
            help="Any other generation option, as JSON. KEY=null disables a setting of the checkpoint. Repeatable.",
        ),
    ] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Truncate text that exceeds --max-length.")] = False,
    max_length: Annotated[
        int | None, typer.Option(min=1, help="The token limit to embed or label. Default: the checkpoint's limit.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Prepend this sentence-transformers prompt, such as query.")
    ] = None,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Keep this many components of an embedding.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Generate, embed or classify, as the export's head implies."""
    if bool(prompt) == bool(ids):
        raise BlockspecError("give either --prompt TEXT or --ids 1,2,3")
    values = {
        "pair": pair or None,
        "chat": chat or None,
        "max_new_tokens": max_new_tokens,
        "do_sample": do_sample or None,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "repetition_penalty": repetition_penalty,
        "stop": stop or None,
        "with": parse_generation_settings(settings or []) or None,
        "truncate": truncate or None,
        "max_length": max_length,
        "prompt_name": prompt_name,
        "dimensions": dimensions,
    }
    options: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    batch: list[Any] = prompt or [parse_token_ids(row) for row in ids or ()]
    if prompt and pair:
        batch = pair_prompts(prompt, pair)
    session = blockspec.Session(directory, device)
    generates, head_kind = session.interface.generates, session.interface.head.kind
    _reject_unused_options(options, generates, head_kind, has_ids=bool(ids))
    options.pop("pair", None)
    extra_options = options.pop("with", {})
    if repeated_names := options.keys() & extra_options.keys():
        raise BlockspecError(f"{min(repeated_names)} was given twice, as its own option and in --with")
    options |= extra_options
    _reject_unused_seed(options)

    if generates and prompt and len(batch) == 1 and not as_json:
        for piece in session.stream(batch[0], **options):
            print_generated(piece, end="")
        print_generated("")
        return
    if generates:
        results = session.generate(batch, **options)
    elif head_kind == "pooled":
        results = session.embed(batch, **options).tolist()
    else:
        results = session.classify(batch, **options)
    if as_json:
        print_json(results)
    elif generates and prompt:
        print_generated("\n".join(results))
    else:
        print_text("\n".join(map(_format_result, results)))


def _reject_unused_options(options: dict[str, Any], generates: bool, head_kind: str, has_ids: bool) -> None:
    scoring_options = EMBEDDING_OPTIONS if head_kind == "pooled" else CLASSIFICATION_OPTIONS
    for name in options:
        flag = f"--{name.replace('_', '-')}"
        if name not in (GENERATION_OPTIONS if generates else scoring_options):
            raise BlockspecError(f"{flag} has no effect with a head of type {head_kind}")
        if has_ids and name in TEXT_ONLY_OPTIONS:
            raise BlockspecError(f"{flag} has no effect with --ids")


def _reject_unused_seed(options: dict[str, Any]) -> None:
    from blockspec.spec.generation import SAMPLING_KEYS

    if "seed" in options and all(options.get(name) is None for name in (*SAMPLING_KEYS, "do_sample")):
        raise BlockspecError("--seed has no effect on greedy decoding; add --do-sample or --temperature to sample")


def _format_result(result: list[Any]) -> str:
    """Format one input's labels as tab-separated rows, or its ids or embedding as one line."""
    if result and isinstance(result[0], dict):
        rows = (
            [f"{value:.4f}" if isinstance(value, float) else escape_line(str(value)) for value in row.values()]
            for row in result
        )
        return "\n".join(map("\t".join, rows))
    return " ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in result)
