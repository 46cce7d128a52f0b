"""blockspec.json: the list of the files that blockspec wrote to a directory."""

import hashlib
import json
from pathlib import Path
from typing import Any

from blockspec.errors import BlockspecError
from blockspec.formats import require_readable_version

MANIFEST_FILE = "blockspec.json"
EDITABLE_SUFFIXES = (".yaml", ".json", ".jinja")
EDITABLE_DIGESTS = "editable_sha256"  # the manifest's key for the digests of files with EDITABLE_SUFFIXES


def parse_manifest(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version, kind, files = manifest["format"], manifest["kind"], manifest["files"]
        if not isinstance(files, list) or any(Path(name).name != name or name in ("", "..") for name in files):
            raise ValueError("it lists files outside its directory")
        if not isinstance(manifest.get(EDITABLE_DIGESTS, {}), dict):
            raise ValueError(f"{EDITABLE_DIGESTS} is not an object")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BlockspecError(f"{path} is damaged, or is not blockspec's: {error}") from None
    require_readable_version(str(kind), version, path)
    return manifest


def find_edited_files(directory: Path) -> list[str]:
    """Return the names of the editable files in `directory` that differ from their digests in its manifest."""
    manifest = parse_manifest(directory / MANIFEST_FILE) or {"files": []}
    digests = manifest.get(EDITABLE_DIGESTS, {})
    paths = (directory / name for name in manifest["files"] if name in digests)
    return [path.name for path in paths if path.is_file() and hash_file(path) != digests[path.name]]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, data: Any) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")
