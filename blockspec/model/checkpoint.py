"""Writes a checkpoint: `spec.yaml`, `model.safetensors`, and the tokenizer if there is one."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from blockspec.atomic_output import (
    check_output_directory,
    read_manifest,
    reserve_output_directory,
    stage_output_directory,
)
from blockspec.errors import BlockspecError
from blockspec.formats import FORMAT_VERSIONS
from blockspec.model.plugin_defaults import build_manifest_details
from blockspec.model.replacement import OVERWRITE_HINT, require_no_foreign_model
from blockspec.model.source import SPEC_FILE, WEIGHTS_FILE, Source
from blockspec.spec import Spec

if TYPE_CHECKING:
    from blockspec.weights import Weights


def import_spec(spec: Spec, directory: Path, overwrite: bool) -> list[str]:
    """Write only `spec`, and return the names of the files written."""
    path = directory / SPEC_FILE
    with reserve_output_directory(directory, "spec"):  # kind "spec" cannot replace a checkpoint's weights
        check_output_directory(directory, "spec", [SPEC_FILE])
        if not overwrite and path.exists() and path.read_text("utf-8", errors="replace") != spec.to_yaml():
            raise BlockspecError(f"{path} was edited or describes another model; {OVERWRITE_HINT}")
        with stage_output_directory(directory, "spec") as staging:
            write_spec_and_assets(staging, spec, {})
    return [SPEC_FILE]


def import_checkpoint(source: Source, directory: Path, seed: int, init_missing: bool, overwrite: bool) -> list[str]:
    """Write `source` as a checkpoint, and return the names of the files written."""
    with reserve_output_directory(directory, "checkpoint"):
        require_no_foreign_model(directory)
        if not overwrite and WEIGHTS_FILE in (read_manifest(directory) or {}).get("files", ()):
            raise BlockspecError(
                f"{directory} already holds a checkpoint, whose weights would be lost; {OVERWRITE_HINT}"
            )
        if source.open_weights is None:
            logging.getLogger("blockspec").warning("%s has no weights of its own: these are random", source.spec.name)
        weights, assets = source.resolve_weights(seed, init_missing), source.open_assets()
        write_checkpoint(directory, source.spec, weights, assets)
    return [SPEC_FILE, WEIGHTS_FILE, *assets]


def write_checkpoint(directory: Path, spec: Spec, weights: "Weights", assets: Mapping[str, bytes]) -> None:
    from blockspec.weights import count_stored_bytes, write_safetensors

    with stage_output_directory(
        directory, "checkpoint", build_manifest_details(spec), size=count_stored_bytes(weights)
    ) as staging:
        write_spec_and_assets(staging, spec, assets)
        write_safetensors(staging / WEIGHTS_FILE, weights, {"blockspec": str(FORMAT_VERSIONS["checkpoint"])})


def write_spec_and_assets(directory: Path, spec: Spec, assets: Mapping[str, bytes]) -> None:
    (directory / SPEC_FILE).write_text(spec.to_yaml(), encoding="utf-8")
    for name, content in assets.items():
        (directory / name).write_bytes(content)
