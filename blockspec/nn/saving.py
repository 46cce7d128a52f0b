"""Saves a module, or any MODEL, as a checkpoint or in Hugging Face format."""

from pathlib import Path
from typing import Literal

from torch import nn

from blockspec.atomic_output import back_up_file, read_manifest, reserve_output_directory
from blockspec.errors import BlockspecError
from blockspec.model import ModelLike, open_model
from blockspec.model.checkpoint import write_checkpoint
from blockspec.model.replacement import get_directory_state, require_no_foreign_model, require_replaceable
from blockspec.model.source import RECORD_FILE
from blockspec.nn.building import extract_source, get_checkpoint_states
from blockspec.spec import Changes

MANIFEST_KINDS = {"blockspec": "checkpoint", "hf": "Hugging Face model"}


def save(
    model: nn.Module | ModelLike,
    folder: str | Path,
    format: Literal["blockspec", "hf"] = "blockspec",
    *,
    family: str | None = None,
    changes: Changes = (),
    seed: int = 0,
    init_missing: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
) -> None:
    """Write the spec, weights and tokenizer to `folder`. A model without stored weights gets seeded ones.

    `format="hf"` writes a directory that transformers loads, as `family` or as any family that can express the spec.

    Without `overwrite`, weights in `folder` are replaced only if the module was built from them or saved them, if the
    new weights include them, or if they are seeded ones.
    """
    if format not in MANIFEST_KINDS:
        raise BlockspecError(f"unknown format {format!r}; choose from blockspec, hf")
    if family is not None and format != "hf":
        raise BlockspecError('`family` needs format="hf"')
    known_states = get_checkpoint_states(model) if isinstance(model, nn.Module) else set()
    model = extract_source(model) if isinstance(model, nn.Module) else model
    source = open_model(model, changes, revision=revision, subfolder=subfolder)
    source.check_initialization(seed or None, init_missing)
    directory, weights = Path(folder).expanduser(), source.resolve_weights(seed, init_missing)
    contents = (directory, source.spec, weights, source.open_assets())
    with reserve_output_directory(directory, MANIFEST_KINDS[format]):
        require_no_foreign_model(directory)
        if not overwrite:  # `init_missing` may drop weights that the module still has
            require_replaceable(directory, weights, seed, () if init_missing else known_states)
            if RECORD_FILE in (read_manifest(directory) or {}).get("files", ()) and (directory / RECORD_FILE).exists():
                back_up_file(directory / RECORD_FILE)
        if format == "hf":
            from blockspec.hub.writing import write_hub

            write_hub(*contents, family)
        else:
            write_checkpoint(*contents)
        known_states.add(get_directory_state(directory))
