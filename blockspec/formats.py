"""The version that this release writes of each stored format. It reads that version and every earlier one."""

from typing import Any

from blockspec.errors import BlockspecError

FORMAT_VERSIONS = {
    "checkpoint": 1,
    "export": 2,  # 2: the manifest describes the model, and graphs may have fixed-size state
    "Hugging Face model": 1,
    "parity report": 1,
    "reference outputs": 1,
    "spec": 1,
    "study": 2,  # 2: runs are identified by their traces
    "training record": 2,  # 2: likewise
    "training result": 1,
}


def require_readable_version(kind: str, version: Any, origin: object) -> None:
    """Raise BlockspecError unless this release reads `version` of the format `kind`."""
    if kind not in FORMAT_VERSIONS:
        raise BlockspecError(f"{origin} is of an unknown kind, {kind!r}; it may need a newer blockspec")
    if version not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise BlockspecError(
            f"{origin} has format version {version}; this blockspec reads up to version {FORMAT_VERSIONS[kind]}"
        )
