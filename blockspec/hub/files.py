"""A model's files, in a local directory or on the hub. Only JSON, text and safetensors files are ever opened."""

import glob
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from blockspec.errors import BlockspecError

if TYPE_CHECKING:
    from blockspec.weights import Tensor

CONFIG, ADAPTER_CONFIG, MODULES = "config.json", "adapter_config.json", "modules.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG_FILENAMES = (CONFIG, ADAPTER_CONFIG, MODULES)
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
CHUNK_BYTES = 1 << 20
MAX_TIMEOUT_SECONDS = 2_000_000  # about 2**31 ms; the hub client raises OverflowError on a longer timeout
MAX_JSON_BYTES = 100_000_000  # the largest shard indexes have about 15 MB


@dataclass(frozen=True)
class TensorExtent:
    """The byte range and shape of a tensor in a safetensors file."""

    path: Path
    offset: int
    byte_count: int
    shape: tuple[int, ...]

    def has_same_bytes(self, other: "TensorExtent") -> bool:
        if (self.shape, self.byte_count) != (other.shape, other.byte_count):
            return False
        if any(extent.offset + extent.byte_count > extent.path.stat().st_size for extent in (self, other)):
            return False
        with self.path.open("rb") as file, other.path.open("rb") as other_file:
            file.seek(self.offset)
            other_file.seek(other.offset)
            sizes = (min(CHUNK_BYTES, self.byte_count - start) for start in range(0, self.byte_count, CHUNK_BYTES))
            return all(file.read(size) == other_file.read(size) for size in sizes)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a hub repository, in the local cache."""

    repo: str
    directory: Path  # named for the commit
    filenames: frozenset[str] | None  # every file of the commit; None if offline and the listing is not cached

    @classmethod
    def open(cls, repo: str, revision: str | None, prefix: str) -> "Snapshot":
        """Resolve `revision` with one request, and download the CONFIG_FILENAMES under `prefix`."""
        from huggingface_hub import errors, get_cached_repo_tree

        directory = _download_files(repo, revision, [prefix + name for name in CONFIG_FILENAMES])
        try:
            filenames = frozenset(entry.path for entry in get_cached_repo_tree(repo, revision=directory.name))
        except errors.CachedRepoTreeNotFoundError:
            filenames = None
        return cls(repo, directory, filenames)

    def is_known_absent(self, filename: str) -> bool:
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        if self.filenames is not None:
            return filename not in self.filenames
        return try_to_load_from_cache(self.repo, filename, revision=self.directory.name) is _CACHED_NO_EXIST

    def fetch_files(self, filenames: Sequence[str], show_progress: bool) -> None:
        """Raise BlockspecError unless each file ends up cached, or is known not to exist at this commit."""

        def find_uncached() -> list[str]:
            return [name for name in filenames if not ((self.directory / name).is_file() or self.is_known_absent(name))]

        if uncached := find_uncached():
            _download_files(self.repo, self.directory.name, uncached, show_progress)
        if uncached := find_uncached():
            raise _make_uncached_error(self.repo, uncached)


@dataclass(frozen=True)
class Files:
    """A model directory. Immutable, so thread-safe; a hub repository's files are downloaded on first use."""

    directory: Path
    snapshot: Snapshot | None = None
    prefix: str = ""  # the subfolder within the snapshot, with a trailing slash

    @classmethod
    def open(cls, location: str | Path, revision: str | None = None, subfolder: str | None = None) -> "Files":
        """Open `location`, which is a local directory if it is a Path, and a hub id if it is a str."""
        path = PureWindowsPath(subfolder or "")  # Windows' rules cover both separators, and drives
        if path.anchor or ".." in path.parts:
            raise BlockspecError(f"subfolder must be a relative path inside {location}, not {subfolder!r}")
        prefix = "".join(f"{part}/" for part in path.parts)
        if isinstance(location, str):
            snapshot = Snapshot.open(location, revision, prefix)
            return cls(snapshot.directory / prefix, snapshot, prefix)
        if revision is not None:
            raise BlockspecError(f"revision applies only to a hub id, and {location} is a local directory")
        if not (location / prefix).is_dir():
            raise BlockspecError(f"{location} has no subfolder {subfolder!r}")
        return cls(location / prefix)

    def __str__(self) -> str:
        return f"{self.repo}/{self.prefix}".rstrip("/") if self.repo else str(self.directory)

    @property
    def repo(self) -> str | None:
        return self.snapshot.repo if self.snapshot else None

    @property
    def name(self) -> str:
        return self.repo.split("/")[-1] if self.repo else self.directory.resolve().name

    def fetch_files(self, *names: str, show_progress: bool = False) -> None:
        """Download, in parallel, the files in `names` that exist."""
        if self.snapshot:
            self.snapshot.fetch_files([self.prefix + name for name in names], show_progress)

    def has_file(self, name: str) -> bool:
        """Return whether the file `name` exists, downloading it if necessary."""
        self.fetch_files(name)
        return self.is_local(name)

    def is_local(self, name: str) -> bool:
        return (self.directory / name).is_file()

    def read_bytes(self, name: str) -> bytes:
        self.fetch_files(name)
        path = self.directory / name
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise BlockspecError(f"{path} exceeds the limit of {MAX_JSON_BYTES // 10**6} MB")
            return path.read_bytes()
        except OSError as error:
            raise BlockspecError(f"cannot read {path}: {error.strerror or error}") from None

    def read_json(self, name: str, expected_type: type = dict) -> Any:
        """Parse the file `name`, which must hold an `expected_type`. Return an empty one if the file is absent."""
        try:
            data = json.loads(self.read_bytes(name)) if self.has_file(name) else expected_type()
        except (ValueError, RecursionError) as error:
            raise BlockspecError(f"{self.directory / name} is truncated, or is not JSON: {error}") from None
        if not isinstance(data, expected_type):
            raise BlockspecError(
                f"{self.directory / name} must hold a JSON {'object' if expected_type is dict else 'list'}"
            )
        return data

    def validate_filename(self, name: Any, named_by: str) -> str:
        """Return `name`, read from the file `named_by`, or raise BlockspecError if it has a directory or drive part.

        PureWindowsPath recognises both separators, and drives.
        """
        if not isinstance(name, str) or name in ("", "..") or PureWindowsPath(name).name != name:
            raise BlockspecError(
                f"{self.directory / named_by} names {name!r}, which is not a filename in the same directory"
            )
        return name

    def list_shards(self) -> list[str]:
        """Return the filenames of the weights, using only the files already on disk."""
        if self.is_local(WEIGHTS) or not self.is_local(INDEX):
            return [WEIGHTS] if self.is_local(WEIGHTS) else []
        if not isinstance(weight_map := self.read_json(INDEX).get("weight_map"), dict):
            raise BlockspecError(f"{self.directory / INDEX} has no weight_map")
        return sorted({self.validate_filename(name, INDEX) for name in weight_map.values()})

    def fetch_weights(self, filename: str | None = None) -> list[str]:
        """Download the model's safetensors files, or only `filename`, and return the names of those that exist."""
        self.fetch_files(filename or WEIGHTS, show_progress=True)
        if self.is_local(filename or WEIGHTS):
            return [filename or WEIGHTS]
        shards = self.list_shards() if filename is None and self.has_file(INDEX) else []
        self.fetch_files(*shards, show_progress=True)
        return shards

    def read_tensors(self, filename: str | None = None) -> dict[str, "Tensor"]:
        """Return lazy tensors by name, from all shards or only from `filename`."""
        from blockspec.weights import read_safetensors

        if not (shards := self.fetch_weights(filename)):
            pickle_names = sorted(path.name for path in (self.directory / (filename or WEIGHTS)).parent.glob("*"))
            pickle_names = [name for name in pickle_names if name.endswith(PICKLE_SUFFIXES)]
            raise BlockspecError(
                f"{self} has no {filename or WEIGHTS}. "
                f"Pickled weights ({', '.join(pickle_names) or 'pytorch_model.bin'}) can "
                "run code, so they are never opened; convert them to safetensors"
            )
        tensors: dict[str, Tensor] = {}
        for shard in shards:
            if not self.has_file(shard):
                raise BlockspecError(f"{self} lacks {shard}, which its {INDEX} names")
            shard_tensors = read_safetensors(self.directory / shard)
            if duplicates := shard_tensors.keys() & tensors.keys():
                raise BlockspecError(f"{self}: {min(duplicates)} is in {shard} and in another shard too")
            tensors |= shard_tensors
        return tensors

    def locate_tensors(self, filename: str | None = None) -> dict[str, TensorExtent]:
        """Read the safetensors headers on disk, without numpy. Skip corrupt files, which `read_tensors` reports."""
        extents = {}
        for path in (self.directory / shard for shard in ([filename] if filename else self.list_shards())):
            try:
                with path.open("rb") as file:
                    size = min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES)
                    header = json.loads(file.read(size))
                header.pop("__metadata__", None)
                for name, entry in header.items():
                    start, stop = (max(int(offset), 0) for offset in entry["data_offsets"])
                    extents[name] = TensorExtent(path, 8 + size + start, stop - start, tuple(map(int, entry["shape"])))
            except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
                continue
        return extents


def _make_uncached_error(repo: str, filenames: Sequence[str]) -> BlockspecError:
    return BlockspecError(
        f"{repo}: {', '.join(filenames)} may exist on the hub but is not cached, and the hub is offline or "
        "unreachable. Run the command once with network access, or name a local directory"
    )


def _download_files(repo: str, revision: str | None, filenames: Sequence[str], show_progress: bool = False) -> Path:
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class ProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            is_shown = show_progress and sys.stderr.isatty()
            super().__init__(*arguments, **options | {"disable": not is_shown, "leave": False})  # type: ignore[no-untyped-call]

    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:  # an explicit setting takes precedence
        constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    patterns = [glob.escape(name) for name in filenames]
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=ProgressBar))
    except errors.IncompleteSnapshotError as error:  # Snapshot.fetch_files names the files that are needed
        return Path(error.snapshot_path)
    except errors.LocalEntryNotFoundError:
        raise _make_uncached_error(repo, filenames) from None
    except errors.RevisionNotFoundError:
        raise BlockspecError(f"{repo} has no revision {revision!r}") from None
    except errors.GatedRepoError:
        raise BlockspecError(f"{repo} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise BlockspecError(f"there is no file, directory or public hub model called {repo!r}") from None
    except Exception as error:  # the client propagates errors from its HTTP library, which varies
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise BlockspecError(
            f"{repo!r} is not a file or directory, and cannot be fetched from the hub: {reason}"
        ) from None
