"""Checks that work fits in memory."""

from blockspec.errors import BlockspecError


def format_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"


def require_memory(size: int, purpose: str) -> None:
    import psutil

    if size > (available := psutil.virtual_memory().available):
        raise BlockspecError(
            f"{purpose} needs {format_size(size)} of memory, but {format_size(available)} is available"
        )
