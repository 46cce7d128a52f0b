"""Format numbers and layer indices for display."""

from collections.abc import Sequence
from itertools import groupby


def format_with_unit(value: float, units: Sequence[str]) -> str:
    """Format `value` to three significant digits in the largest fitting unit. `units` increase by factors of 1,000."""
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g} {units[power]}".strip()


def format_count(value: float) -> str:
    return format_with_unit(value, ("", "k", "M", "B", "T"))


def format_flops(value: float) -> str:
    return format_with_unit(value, [f"{prefix}FLOP" for prefix in ("", *"kMGTPEZY")])


def format_bytes(value: float) -> str:
    return format_with_unit(value, ("B", "kB", "MB", "GB", "TB", "PB"))


def find_repeating_prefix[T](items: Sequence[T]) -> Sequence[T]:
    """Return the shortest prefix that generates `items` when repeated at least twice, or `items` if there is none."""
    for size in range(1, len(items) // 2 + 1):
        if all(items[index] == items[index - size] for index in range(size, len(items))):
            return items[:size]
    return items


def format_layers(layers: Sequence[int]) -> str:
    """Format the indices `layers`, such as `layer 3`, `layers 0–5, 7` or `layers 0, 2, …, 24`."""
    if len(layers) == 1:
        return f"layer {layers[0]}"
    stride = layers[1] - layers[0]
    if stride > 1 and len(layers) > 4 and list(layers) == list(range(layers[0], layers[-1] + 1, stride)):
        return f"layers {layers[0]}, {layers[1]}, …, {layers[-1]}"
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return "layers " + ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
