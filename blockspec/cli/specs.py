"""Commands for writing specs: list, init, schema and check."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from blockspec.cli.common import (
    Json,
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
    from blockspec.model.locations import HubOptions
    from blockspec.spec import Problem


@command("list")
def list_specs(as_json: Json = False) -> None:
    """List the built-in specs."""
    from blockspec.plan import make_plan
    from blockspec.spec import list_builtin_specs, load_spec

    plans = {name: make_plan(load_spec(path)) for name, path in list_builtin_specs().items()}
    if as_json:
        print_json(
            [{"name": name, "parameters": plan.size, "description": plan.description} for name, plan in plans.items()]
        )
        return
    width = max(map(len, plans))
    print_text(f"{'name':<{width}}  {'parameters':>15}  description")
    for name, plan in plans.items():
        print_text(f"{name:<{width}}  {plan.size:>15,}  {plan.description}")


@command()
def init(name: Annotated[str, typer.Argument(metavar="NAME", help="The new file; .yaml is added if missing.")]) -> None:
    """Write a commented starter spec."""
    from blockspec.atomic_file import write_file
    from blockspec.spec.starter import STARTER

    path = Path(name if name.lower().endswith((".yaml", ".yml")) else f"{name}.yaml")
    if not path.name.rpartition(".")[0]:
        raise BlockspecError("give the spec a name, as in `blockspec init my-model`")
    write_file(path, STARTER, overwrite=False)
    print_text(path)


@command()
def schema(plugins: Plugins = None) -> None:
    """Print the JSON Schema of a spec file, for editors."""
    from blockspec.spec.schema import build_json_schema

    print_json(build_json_schema())


@command()
def check(
    models: Models,
    changes: Set = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    as_json: Json = False,
    plugins: Plugins = None,
) -> None:
    """Validate and lint specs. Errors exit with 2; warnings and hints do not."""
    from blockspec.model.locations import assign_hub_options
    from blockspec.spec import Problem, SpecError

    results: list[dict[str, Any]] = []
    for model, (location, options) in zip(models, assign_hub_options(models, revision, subfolder), strict=True):
        try:
            parameters, problems = _lint_model(location, changes or [], options)
        except BlockspecError as error:
            parameters, problems = None, error.problems if isinstance(error, SpecError) else [Problem((), str(error))]
        problem_dicts = [problem.as_dict() for problem in problems]
        results.append(
            {"model": model, "valid": parameters is not None, "parameters": parameters, "problems": problem_dicts}
        )
        if not as_json:
            if problems:
                print_note(str(SpecError(problems)))
            print_text(f"{model}: not valid" if parameters is None else f"{model}: valid, {parameters:,} parameters")
    if as_json:
        print_json(results)
    if not all(result["valid"] for result in results):
        raise typer.Exit(2)


def _lint_model(model: str | Path, changes: list[str], options: "HubOptions") -> tuple[int, "list[Problem]"]:
    from blockspec.model import load, open_model
    from blockspec.spec import lint

    source = open_model(model, changes, needs_weights=False, **options)
    if source.file is not None:
        return source.plan.size, lint(source.spec, source.file, changes)
    inherited_problems = lint(
        load(model, **options) if changes else source.spec
    )  # the checkpoint's own settings are fixed
    return source.plan.size, [problem for problem in lint(source.spec) if problem not in inherited_problems]
