"""Formats lists of tensor names for error messages."""

from collections.abc import Mapping, Sequence

MAX_LISTED_NAMES = 12


def format_name_lists(groups: Mapping[str, Sequence[str]]) -> str:
    """Return one line for each non-empty group in `groups`, with at most MAX_LISTED_NAMES names."""

    def format_names(names: Sequence[str]) -> str:
        omitted_count = len(names) - MAX_LISTED_NAMES
        return ", ".join(names[:MAX_LISTED_NAMES]) + (f", and {omitted_count} more" if omitted_count > 0 else "")

    return "".join(f"\n  {len(names)} {label}: {format_names(names)}" for label, names in groups.items() if names)
