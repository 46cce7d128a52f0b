"""Opens any MODEL argument as a Source: a spec, with optional weights and tokenizer files."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blockspec.atomic_output import read_manifest
from blockspec.errors import BlockspecError
from blockspec.model.locations import (
    HUB_PREFIX,
    check_hub_options,
    find_weight_files,
    is_hub_directory,
    locate_model,
)
from blockspec.model.locations import SPEC_FILE as SPEC_FILE
from blockspec.model.plugin_defaults import PLUGIN_DEFAULTS_KEY, require_unchanged_defaults
from blockspec.plan import Plan, make_plan
from blockspec.spec import Changes, Spec, list_builtin_specs, load_spec
from blockspec.spec.document import read_document

if TYPE_CHECKING:
    from blockspec.weights import Weights

WEIGHTS_FILE, RECORD_FILE, OPTIMIZER_FILE = "model.safetensors", "training.json", "optimizer.safetensors"
ASSET_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")


@dataclass(frozen=True)
class Source:
    """A spec with lazily opened weights and assets, so that reading an architecture loads neither."""

    spec: Spec
    open_weights: "Callable[[], Weights] | None" = None  # None if the model has no stored weights
    open_assets: Callable[[], Mapping[str, bytes]] = field(default=dict)  # contents of its ASSET_FILES, by name
    file: str | None = None  # the path, if the model is a standalone spec file
    directory: Path | None = None  # the local directory that holds the weights
    plugin_defaults: Mapping[str, Any] = field(default_factory=dict)  # those with which the weights were saved

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.spec)

    def resolve_weights(self, seed: int = 0, init_missing: bool = False) -> "Weights":
        """Return a tensor for every parameter: the stored weights, or seeded ones if there are none."""
        from blockspec.model.weight_matching import match_weights
        from blockspec.weights import create_seeded_weights

        if self.open_weights is None:
            return create_seeded_weights(self.plan, seed)
        require_unchanged_defaults(self.spec, self.plugin_defaults)
        return match_weights(self.open_weights(), self.plan, seed, init_missing)

    def check_initialization(self, seed: int | None, init_missing: bool) -> None:
        """Raise BlockspecError if `seed` or `init_missing` was given but can affect no weight."""
        name, has_weights = self.spec.name, self.open_weights is not None
        if init_missing and not has_weights:
            raise BlockspecError(f"--init-missing (init_missing=True) has no effect: {name} has no weights to keep")
        if seed is not None and has_weights and not init_missing:
            raise BlockspecError(f"--seed (seed=) has no effect: {name} has its own weights, and none is initialised")


ModelLike = str | Path | Spec | Source | Mapping[str, Any]


def open_model(
    model: ModelLike,
    changes: Changes = (),
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    needs_weights: bool = True,
) -> Source:
    """Open a built-in name, a spec file, a checkpoint, a Hugging Face directory or config.json, or a hub id.

    `revision` is a branch, tag or commit of a hub id. `subfolder` is a path within a hub id or a directory.
    With `needs_weights=False`, opening a hub id downloads no weights; see `open_hub`.
    """
    if not isinstance(model, str | Path | Spec | Source | Mapping):
        raise BlockspecError(f"a model is a name, a path, a Spec or a mapping, not a {type(model).__name__}")
    location = locate_model(model) if isinstance(model, str | Path) else model
    check_hub_options(location, revision, subfolder)
    if isinstance(location, Spec | Mapping):
        return Source(load_spec(location, changes))
    if isinstance(location, Source):
        source = location
    elif isinstance(location, str):
        source = _open_hub(location.removeprefix(HUB_PREFIX), revision, subfolder, needs_weights)
    elif location.is_dir():
        source = _open_directory(location / (subfolder or ""))
    elif _is_hub_config(location):
        source = _open_hub(location)
    else:  # load_spec reads a bare name as a built-in one
        file = f"./{location}" if str(location) in list_builtin_specs() else str(location)
        return Source(load_spec(file, changes), file=file)
    return replace(source, spec=load_spec(source.spec, changes)) if changes else source


def load(model: ModelLike, changes: Changes = (), *, revision: str | None = None, subfolder: str | None = None) -> Spec:
    """Return the spec of `model`, merged with `changes` such as `["norm.eps=1e-6"]` or `{"n_layers": 2}`."""
    return open_model(model, changes, revision=revision, subfolder=subfolder, needs_weights=False).spec


def _is_hub_config(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    return path.name == "config.json" or (isinstance(data := read_document(path).data, dict) and "model_type" in data)


def _open_hub(
    location: str | Path, revision: str | None = None, subfolder: str | None = None, needs_weights: bool = False
) -> Source:
    from blockspec.hub import open_hub

    hub_model = open_hub(location, revision, subfolder, needs_weights=needs_weights)
    return Source(hub_model.spec, hub_model.open_weights, hub_model.open_assets)


def _open_directory(directory: Path) -> Source:
    """Open `directory`. The result has seeded weights only if the directory has no weights in any format."""
    if not directory.is_dir():
        raise BlockspecError(f"there is no directory {directory}")
    manifest = read_manifest(directory) or {"kind": None, "files": []}
    if not (directory / SPEC_FILE).is_file():
        if manifest["kind"] in ("checkpoint", "export"):
            raise BlockspecError(f"{directory} lacks {SPEC_FILE}, which its manifest lists")
        return replace(_open_hub(directory), directory=directory)
    spec = load_spec(directory / SPEC_FILE)
    has_listed_weights = manifest["kind"] in ("checkpoint", "export")
    if not has_listed_weights and is_hub_directory(directory):  # spec.yaml then edits the model, as --set does
        open_source = cache(lambda: _open_hub(directory))

        def open_hub_weights() -> "Weights":
            open_stored = open_source().open_weights
            assert open_stored is not None  # None only for a standalone config file
            return open_stored()

        return Source(spec, open_hub_weights, lambda: open_source().open_assets(), directory=directory)
    weight_files = [WEIGHTS_FILE] if has_listed_weights else find_weight_files(directory)

    def open_weights() -> "Weights":
        from blockspec.weights import read_safetensors

        if manifest["kind"] == "export":
            raise BlockspecError(
                f"{directory} is an export, whose weights cannot be read back; name its source instead"
            )
        if WEIGHTS_FILE not in weight_files:
            raise BlockspecError(
                f"{directory} has {', '.join(weight_files[:3])}, but weights are read only from {WEIGHTS_FILE} or "
                f"through a config.json; for seeded weights, name {directory / SPEC_FILE}"
            )
        return read_safetensors(directory / WEIGHTS_FILE)

    return Source(
        spec,
        open_weights if weight_files else None,
        lambda: read_assets(directory),
        directory=directory,
        plugin_defaults=manifest.get(PLUGIN_DEFAULTS_KEY) or {},
    )


def read_assets(directory: Path) -> dict[str, bytes]:
    """Read the ASSET_FILES that the manifest of `directory` lists or, without a manifest, those that exist."""
    names = [name for name in ASSET_FILES if (directory / name).is_file()]
    if manifest := read_manifest(directory):
        if unlisted_names := [name for name in names if name not in manifest["files"]]:
            message = "Ignoring %s in %s: not listed in its blockspec.json, so not part of the model"
            logging.getLogger("blockspec").warning(message, ", ".join(unlisted_names), directory)
        names = [name for name in ASSET_FILES if name in manifest["files"]]
    try:
        return {name: (directory / name).read_bytes() for name in names}
    except OSError as error:
        raise BlockspecError(f"cannot read {error.filename}: {error.strerror}") from None
