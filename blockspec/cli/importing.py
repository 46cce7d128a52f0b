"""The `import` command."""

from typing import Annotated

import typer

from blockspec.cli.common import (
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


@command("import")
def import_model(
    model: Model,
    output: Output,
    spec_only: Annotated[bool, typer.Option("--spec-only", help="Write only spec.yaml; no weights are read.")] = False,
    changes: Set = None,
    init_missing: InitMissing = False,
    seed: Seed = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the checkpoint or spec that DIR holds.")
    ] = False,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Write a model as a checkpoint, with a short, readable spec."""
    from blockspec.model import open_model
    from blockspec.model.checkpoint import import_checkpoint, import_spec

    if spec_only and (seed is not None or init_missing):
        raise BlockspecError("--seed and --init-missing have no effect with --spec-only, which writes no weights")
    source = open_model(model, changes or (), revision=revision, subfolder=subfolder, needs_weights=not spec_only)
    output = output.expanduser()
    source.check_initialization(seed, init_missing)
    if spec_only:
        files = import_spec(source.spec, output, overwrite)
    else:
        files = import_checkpoint(source, output, seed or 0, init_missing, overwrite)
    if as_json:
        print_json({"folder": str(output), "name": source.plan.name, "parameters": source.plan.size, "files": files})
    else:
        print_text(f"{output}: {source.plan.name}, {source.plan.size:,} parameters ({', '.join(files)})")
