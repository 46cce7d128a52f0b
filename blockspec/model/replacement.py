"""Checks that writing a checkpoint loses nothing in its output directory. Callers hold the directory's lock."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from blockspec.atomic_output import read_manifest
from blockspec.errors import BlockspecError
from blockspec.manifest import find_edited_files
from blockspec.model.locations import is_hub_directory
from blockspec.model.source import OPTIMIZER_FILE, WEIGHTS_FILE, open_model

if TYPE_CHECKING:
    from blockspec.weights import Weights

OVERWRITE_HINT = "choose another directory, or pass --overwrite (overwrite=True)"

# The name, size, modification time and inode of each file that a manifest lists.
DirectoryState = tuple[tuple[str, int, int, int], ...]


def get_directory_state(directory: Path) -> DirectoryState:
    """Return a value that changes whenever a file in the manifest of `directory` is rewritten."""
    names = (read_manifest(directory) or {}).get("files", ())
    statuses = {name: (directory / name).stat() for name in names if (directory / name).exists()}
    return tuple((name, status.st_size, status.st_mtime_ns, status.st_ino) for name, status in statuses.items())


def require_unedited(directory: Path) -> None:
    if edited_files := find_edited_files(directory):
        raise BlockspecError(f"{directory} has edits to {', '.join(edited_files)}; {OVERWRITE_HINT}")


def require_no_foreign_model(directory: Path) -> None:
    """Raise BlockspecError if a new model.safetensors would hide the shards or adapter in `directory`."""
    if WEIGHTS_FILE not in (read_manifest(directory) or {}).get("files", ()) and is_hub_directory(directory):
        raise BlockspecError(f"{directory} holds a model that blockspec did not write; choose another directory")


def require_replaceable(
    directory: Path, weights: "Weights", seed: int, known_states: Collection[DirectoryState]
) -> None:
    """Raise BlockspecError if writing `weights` to `directory` would lose trained weights, edits or a run.

    `known_states` are those of the checkpoints that the module was built from or saved to.
    """
    files = (read_manifest(directory) or {}).get("files", ())
    if OPTIMIZER_FILE in files:
        raise BlockspecError(f"{directory} holds an unfinished training run; {OVERWRITE_HINT}")
    if get_directory_state(directory) in known_states:
        return
    require_unedited(directory)
    if WEIGHTS_FILE in files and (directory / WEIGHTS_FILE).exists() and not _is_reproducible(directory, weights, seed):
        raise BlockspecError(f"{directory} holds other weights, which would be lost; {OVERWRITE_HINT}")


def _is_reproducible(directory: Path, weights: "Weights", seed: int) -> bool:
    """Return whether each tensor in `directory` is also in `weights`, or all are those of seed 0 or `seed`."""
    import numpy as np

    from blockspec.weights import create_seeded_weights

    def includes_weights(candidate: "Weights", stored: "Weights") -> bool:
        return all(
            name in candidate
            and candidate[name].shape == tensor.shape
            and all(map(np.array_equal, candidate[name].iterate_chunks(), tensor.iterate_chunks()))
            for name, tensor in stored.items()
        )

    try:
        source = open_model(directory)
        stored = source.resolve_weights()
    except BlockspecError:  # weights that cannot be compared are not known to be reproducible
        return False
    return includes_weights(weights, stored) or any(
        includes_weights(create_seeded_weights(source.plan, value), stored) for value in {0, seed}
    )
