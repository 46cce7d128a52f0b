"""The built-in specs."""

from importlib import import_module
from pathlib import Path

BUILTIN_SPEC_DIRECTORY = Path(import_module("blockspec.specs").__path__[0])
PUBLISHED_SPEC_DIRECTORY = BUILTIN_SPEC_DIRECTORY / "published"


def list_builtin_specs() -> dict[str, Path]:
    """Return the path of each built-in spec by name: the small wiring specs, then the published models."""
    return {
        path.stem: path
        for directory in (BUILTIN_SPEC_DIRECTORY, PUBLISHED_SPEC_DIRECTORY)
        for path in sorted(directory.glob("*.yaml"))
    }
