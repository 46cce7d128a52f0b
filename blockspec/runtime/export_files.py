"""An export's manifest, and the digests of the files that it lists."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from blockspec.atomic_output import read_manifest
from blockspec.errors import BlockspecError
from blockspec.model.source import SPEC_FILE
from blockspec.plan import make_plan
from blockspec.plan.files import DATA_FILE
from blockspec.plan.interface import ModelInterface
from blockspec.spec import load_spec

DIGESTS_KEY = "xxh3_128"  # the manifest's key for the digest of each file


def read_export(directory: Path) -> dict[str, Any]:
    """Return the manifest of `directory`. Raise BlockspecError unless it is an export with all of its files."""
    manifest = read_manifest(directory) if directory.is_dir() else None
    if manifest is None or manifest["kind"] != "export":
        raise BlockspecError(f"{directory} is not an export directory; make one with `blockspec export MODEL -o DIR`")
    if missing_names := [name for name in manifest["files"] if not (directory / name).is_file()]:
        raise BlockspecError(f"{directory} lacks {', '.join(missing_names)}; copy the whole directory")
    if (size := (directory / DATA_FILE).stat().st_size) != manifest["data_bytes"]:
        raise BlockspecError(f"{directory / DATA_FILE} is truncated: {size:,} bytes of {manifest['data_bytes']:,}")
    return manifest


def read_interface(directory: Path, manifest: Mapping[str, Any]) -> ModelInterface:
    if manifest.get("format") == 1:  # its manifest does not describe the model, and its spec uses no plug-in
        return make_plan(load_spec(directory / SPEC_FILE)).interface
    try:
        return TypeAdapter(ModelInterface).validate_python(manifest.get("model"))
    except ValidationError as error:
        location = ".".join(map(str, ("model", *error.errors()[0]["loc"])))
        raise BlockspecError(f"the manifest of {directory} is damaged: {location} is invalid") from None


def compute_digests(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """Return XXH3-128 digests by file name. They detect corruption at memory speed, but do not authenticate."""
    from xxhash import xxh3_128

    digests = {}
    for name in names:
        with (directory / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, xxh3_128).hexdigest()
    return digests


def find_modified_files(directory: Path, manifest: Mapping[str, Any]) -> list[str]:
    """Return the listed files whose contents differ from the manifest's digests."""
    actual = compute_digests(directory, manifest["files"])
    return [name for name, digest in actual.items() if digest != manifest[DIGESTS_KEY].get(name)]
