"""Atomic replacement of an output directory's managed files: those that its manifest lists. No others are touched.

New files are written to a staging directory inside the output directory. Renaming it is the commit point: before the
rename, the old contents are intact; after it, the next process to open the directory completes the move. All old files
are moved out before any new file is moved in, so no other program can load a new graph with old weights. Staged files
are flushed to disk before the rename, so this also holds after a power failure.
"""

import itertools
import logging
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from blockspec.atomic_file import sync_directory, sync_file
from blockspec.errors import BlockspecError
from blockspec.formats import FORMAT_VERSIONS
from blockspec.manifest import (
    EDITABLE_DIGESTS,
    EDITABLE_SUFFIXES,
    MANIFEST_FILE,
    find_edited_files,
    hash_file,
    parse_manifest,
    write_json,
)
from blockspec.memory import format_size

STAGING_DIRECTORY, COMMITTED_DIRECTORY, LOCK_FILE = ".blockspec-staging", ".blockspec-committed", ".blockspec-lock"
REPLACED_DIRECTORY = ".blockspec-replaced"  # inside COMMITTED_DIRECTORY

_reservations: set[tuple[int, Path]] = set()  # (thread id, directory) of each reservation that is not being written to


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest of `directory`, or None if it has none. A pending commit is completed first."""
    try:
        while os.path.lexists(directory / COMMITTED_DIRECTORY):  # its writer is about to finish, or was killed
            with suppress(TimeoutError), _lock_directory(directory, timeout=0.05):
                _complete_commit(directory)
        return parse_manifest(directory / MANIFEST_FILE)
    except OSError as error:
        raise BlockspecError(f"cannot open {directory}: {_format_os_error(error)}") from None


@contextmanager
def stage_output_directory(
    directory: Path, kind: str, details: dict[str, Any] | None = None, size: int = 0
) -> Iterator[Path]:
    """Yield an empty staging directory, whose files replace the managed files of `directory` if the block succeeds.

    `details` are read when the block exits, and added to the manifest; `size` is the number of bytes to be written. A
    managed file that the user has edited is kept as a backup.
    """
    with _acquire_directory(directory, kind, size):
        staging = directory / STAGING_DIRECTORY
        try:
            staging.mkdir()
            yield staging
            files = sorted(path.name for path in staging.iterdir() if path.name != MANIFEST_FILE)
            _reject_unmanaged_files(directory, files)
            digests = {name: hash_file(staging / name) for name in files if name.endswith(EDITABLE_SUFFIXES)}
            manifest = {"format": FORMAT_VERSIONS[kind], "kind": kind, **(details or {}), EDITABLE_DIGESTS: digests}
            write_json(staging / MANIFEST_FILE, manifest | {"files": files})
            for name in (*files, MANIFEST_FILE):
                sync_file(staging / name)
            sync_directory(staging)
            for name in find_edited_files(directory):
                back_up_file(directory / name)
            staging.rename(directory / COMMITTED_DIRECTORY)
            sync_directory(directory)
            _complete_commit(directory)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def check_output_directory(directory: Path, kind: str, files: Iterable[str], size: int = 0) -> None:
    """Raise, before any long-running work, the error that `stage_output_directory` would raise for `files`.

    That is, if `directory` is locked, holds another `kind`, has under `size` bytes free, or holds unmanaged `files`.
    """
    with _acquire_directory(directory, kind, size):
        _reject_unmanaged_files(directory, files)


@contextmanager
def reserve_output_directory(directory: Path, kind: str) -> Iterator[None]:
    """Hold the lock on `directory` for the whole block, in which only this thread can write output to it."""
    reservation = _get_reservation(directory)
    with _acquire_directory(directory, kind, 0):
        _reservations.add(reservation)
        try:
            yield
        finally:
            _reservations.discard(reservation)


def _get_reservation(directory: Path) -> tuple[int, Path]:
    return threading.get_ident(), Path(os.path.realpath(directory))


def back_up_file(path: Path) -> None:
    """Copy `path` to the first unused name of NAME.1.bak, NAME.2.bak, ..., and log that name."""
    candidates = (path.with_name(f"{path.name}.{index}.bak") for index in itertools.count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    shutil.copyfile(path, backup_path)
    sync_file(backup_path)
    logging.getLogger("blockspec").warning("The earlier %s is kept as %s", path.name, backup_path)


@contextmanager
def _acquire_directory(directory: Path, kind: str, size: int) -> Iterator[None]:
    """Create and lock `directory`, and check its `kind` and free space. If it is new and stays empty, remove it."""
    created_directories: list[Path] = []
    is_locked = False
    try:
        if directory.exists() and not directory.is_dir():
            raise BlockspecError(f"{directory} is a file; the output must be a directory")
        created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        for path in created_directories:
            sync_directory(path.parent)
        with _lock_directory(directory, timeout=0):
            is_locked = True
            _complete_commit(directory)
            if (previous_manifest := parse_manifest(directory / MANIFEST_FILE)) and previous_manifest["kind"] != kind:
                raise BlockspecError(
                    f"{directory} holds a blockspec {previous_manifest['kind']}; choose another directory"
                )
            shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)  # left by a killed run
            if size > (free_bytes := shutil.disk_usage(directory).free):
                raise BlockspecError(
                    f"this needs {format_size(size)} in {directory}, but {format_size(free_bytes)} is free"
                )
            yield
    except OSError as error:
        if isinstance(error, TimeoutError) and not is_locked:
            raise BlockspecError(f"another blockspec is writing to {directory}") from None
        raise BlockspecError(f"cannot write to {directory}: {_format_os_error(error)}") from error
    finally:
        with suppress(OSError):
            for path in created_directories:
                path.rmdir()


@contextmanager
def _lock_directory(directory: Path, timeout: float) -> Iterator[None]:
    from filelock import FileLock

    if (reservation := _get_reservation(directory)) in _reservations:
        _reservations.remove(reservation)  # a nested write must still be rejected
        try:
            yield
        finally:
            _reservations.add(reservation)
        return
    with FileLock(directory / LOCK_FILE, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # fails on Windows, where filelock removes the file
                (directory / LOCK_FILE).unlink()


def _reject_unmanaged_files(directory: Path, files: Iterable[str]) -> None:
    managed_files = _list_managed_files(directory)
    if unmanaged_files := [name for name in files if name not in managed_files and os.path.lexists(directory / name)]:
        raise BlockspecError(
            f"{directory} has {', '.join(unmanaged_files)}, which blockspec did not write; choose another directory"
        )


def _list_managed_files(directory: Path) -> list[str]:
    """Return the manifest's files. blockspec writes no subdirectories, so a name that is now one is unmanaged."""
    return [
        name
        for name in (parse_manifest(directory / MANIFEST_FILE) or {"files": []})["files"]
        if not (directory / name).is_dir()
    ]


def _complete_commit(directory: Path) -> None:
    """Move committed files into `directory`. Idempotent, since each manifest moves after the files that it lists."""
    committed = directory / COMMITTED_DIRECTORY
    if not os.path.lexists(committed):
        return
    if committed.is_symlink() or (committed / REPLACED_DIRECTORY).is_symlink() or not committed.is_dir():
        raise BlockspecError(f"{committed} was not created by blockspec; remove it")
    if new_manifest := parse_manifest(committed / MANIFEST_FILE):
        (committed / REPLACED_DIRECTORY).mkdir(exist_ok=True)  # renaming is fast, whereas deleting gigabytes is slow
        _move_files([*_list_managed_files(directory), MANIFEST_FILE], directory, committed / REPLACED_DIRECTORY)
        _move_files([*new_manifest["files"], MANIFEST_FILE], committed, directory)
        sync_directory(directory)
    shutil.rmtree(committed)


def _move_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        with suppress(FileNotFoundError):
            (source / name).replace(target / name)


def _format_os_error(error: OSError) -> str:
    return f"{error.strerror}: {error.filename}" if error.filename else str(error.strerror or error)
