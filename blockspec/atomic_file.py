"""Durable writes: flushing to disk, and single output files that are replaced atomically."""

import errno
import os
import shutil
from pathlib import Path

from blockspec.errors import BlockspecError

# File systems that cannot flush a directory, such as some network and FUSE mounts, report one of these.
SYNC_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOTSUP)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:  # Windows flushes only a handle that is open for writing
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory`, which makes the renames in it durable."""
    if os.name == "nt" or not os.access(directory, os.R_OK):  # no descriptor can be opened
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in SYNC_UNSUPPORTED_ERRNOS:
            raise
    finally:
        os.close(descriptor)


def check_output_file(path: Path, *suffixes: str) -> None:
    """Raise BlockspecError unless `path` is writable and ends in one of `suffixes`.

    The suffix check keeps `--html a.yaml b.yaml` from replacing a spec.
    """
    if path.suffix.lower() not in suffixes:
        raise BlockspecError(f"will not write {path}: the file's name must end in {' or '.join(suffixes)}")
    target = Path(os.path.realpath(path))
    exists = os.path.lexists(target)
    if exists and not target.is_file():
        raise BlockspecError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise BlockspecError(f"cannot write {path}: there is no directory {target.parent}")
    if not os.access(target.parent, os.W_OK) or (exists and not os.access(target, os.W_OK)):
        raise BlockspecError(f"cannot write {path}: {os.strerror(errno.EACCES)}")


def write_file(path: Path, text: str, *, overwrite: bool) -> None:
    """Write `text` to `path` atomically, following a symlink and keeping an existing file's permissions."""
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".blockspec-{os.urandom(8).hex()}")
    try:
        file = temporary_path.open("xb")
        try:
            with file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                file.write(text.encode(errors="backslashreplace"))
                file.flush()
                os.fsync(file.fileno())
            if not overwrite:
                target.touch(exist_ok=False)  # reserves the name, since rename cannot refuse an existing file
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
        sync_directory(target.parent)
    except FileExistsError:
        raise BlockspecError(f"{path} already exists; choose another name") from None
    except OSError as error:
        raise BlockspecError(f"cannot write {path}: {error.strerror or error}") from error
