"""Resolves a name to a local path, a built-in spec or a hub id."""

import logging
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path, PureWindowsPath
from typing import Any, TypedDict

from blockspec.atomic_output import read_manifest
from blockspec.errors import BlockspecError
from blockspec.spec import list_builtin_specs

SPEC_FILE = "spec.yaml"
HUB_PREFIX = "hf://"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_MARKER_FILES = ("config.json", "adapter_config.json", "modules.json")
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".pkl", ".gguf", ".h5", ".msgpack", ".onnx")
FILE_SUFFIXES = (*WEIGHT_SUFFIXES, ".bin", ".yaml", ".yml", ".json", ".txt", ".model", ".npy", ".npz")
# `*.bin` alone would match token files. An index, an adapter's config and modules.json name weights stored elsewhere.
WEIGHT_PATTERNS = (
    *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES),
    *("*model*.bin", "*weights*.bin", "*.index.json", "adapter_config.json", "modules.json"),
)


class HubOptions(TypedDict):
    revision: str | None
    subfolder: str | None


def locate_model(name: str | Path, base_directory: Path = Path()) -> Path | str:
    """Return the path that `name` denotes, which may not exist, or else a hub id that starts with HUB_PREFIX.

    A local model takes precedence over a built-in spec, and a name that looks like a path is never a hub id.
    """
    path = join_path(base_directory, name)
    if isinstance(name, Path):
        return path
    if name.startswith(HUB_PREFIX):
        if not HUB_ID.fullmatch(name.removeprefix(HUB_PREFIX)):
            raise BlockspecError(f"{name!r} is not {HUB_PREFIX}OWNER/NAME; see also --revision and --subfolder")
        return name
    if not name:
        raise BlockspecError("the model's name is empty")
    if name in list_builtin_specs():
        is_local = _is_local_model(path)
        warn_of_name_clash(name, path, is_local)
        return path if is_local else list_builtin_specs()[name]
    if os.path.lexists(path) or not HUB_ID.fullmatch(name) or name.lower().endswith(FILE_SUFFIXES):
        return path
    owner = name.partition("/")[0]
    if local_entries := [entry for entry in (base_directory / owner, Path(owner)) if os.path.lexists(entry)]:
        raise BlockspecError(
            f"there is no file or directory {path}. Since {local_entries[0]} exists locally, {name!r} is read as a "
            f"path; for the hub model of that name, write {HUB_PREFIX}{name}"
        )
    return HUB_PREFIX + name


def join_path(base_directory: Path, name: str | Path) -> Path:
    return base_directory / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def warn_of_name_clash(name: str, path: Path, uses_path: bool) -> None:
    """If `path` exists, log whether it or the built-in `name` is used."""
    if os.path.lexists(path):
        local_name = f"./{path}" if str(path) == name else path
        choice = f"{local_name}, not the built-in" if uses_path else f"the built-in, not {local_name}"
        logging.getLogger("blockspec").warning("%r is both a built-in name and a local path; using %s", name, choice)


def _is_local_model(path: Path) -> bool:
    """Return whether `path` can be a model's source. An export cannot, so `export gpt2 -o gpt2` is repeatable."""
    if not path.is_dir():
        return os.path.lexists(path)
    if manifest := read_manifest(path):
        return manifest["kind"] not in ("export", "study")
    return any((path / name).exists() for name in (SPEC_FILE, *HUB_MARKER_FILES)) or bool(find_weight_files(path))


def find_weight_files(directory: Path) -> list[str]:
    """Return the names of the files in `directory` that hold or refer to weights, in any format."""
    names = (path.name for path in directory.glob("*"))
    return sorted(name for name in names if any(fnmatch(name.lower(), pattern) for pattern in WEIGHT_PATTERNS))


def is_hub_directory(directory: Path) -> bool:
    """Return whether `directory` holds a Hugging Face model with weights."""
    return any((directory / name).is_file() for name in HUB_MARKER_FILES) and bool(find_weight_files(directory))


def check_hub_options(location: Any, revision: str | None, subfolder: str | None) -> None:
    """Raise BlockspecError if `revision` or `subfolder` is malformed or cannot apply to `location`."""
    for option, value in (("revision", revision), ("subfolder", subfolder)):
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise BlockspecError(f"{option} must be a non-empty string; got {value!r}")
    model_label = location if isinstance(location, Path) else "this model"
    if revision is not None and not isinstance(location, str):
        raise BlockspecError(f"--revision (revision=) has no effect on {model_label}: it requires a hub id")
    if subfolder is not None and not _accepts_subfolder(location):
        raise BlockspecError(
            f"--subfolder (subfolder=) has no effect on {model_label}: it requires a hub id or directory"
        )
    if subfolder is not None and (PureWindowsPath(subfolder).anchor or ".." in PureWindowsPath(subfolder).parts):
        raise BlockspecError(f"subfolder must be a relative path without '..'; got {subfolder!r}")


def _accepts_subfolder(location: Any) -> bool:
    return isinstance(location, str) or (isinstance(location, Path) and location.is_dir())


def assign_hub_options(
    models: Sequence[Any], revision: str | None, subfolder: str | None
) -> list[tuple[Any, HubOptions]]:
    """Pair each of `models` with the options that apply to it. Raise BlockspecError if an option applies to none."""
    if revision is None and subfolder is None:
        return [(model, HubOptions(revision=None, subfolder=None)) for model in models]
    locations = [locate_model(model) if isinstance(model, str | Path) else model for model in models]
    check_hub_options(max(locations, key=lambda location: isinstance(location, str)), revision, None)
    check_hub_options(max(locations, key=_accepts_subfolder), None, subfolder)
    return [
        (
            location,
            HubOptions(
                revision=revision if isinstance(location, str) else None,
                subfolder=subfolder if _accepts_subfolder(location) else None,
            ),
        )
        for location in locations
    ]
