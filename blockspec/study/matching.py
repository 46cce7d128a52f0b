"""Matches a variant's cost to the baseline's by scaling the width of every FFN."""

from collections.abc import Callable
from typing import Any

from blockspec.errors import BlockspecError
from blockspec.fields import resolve_width
from blockspec.plan import Plan, make_plan
from blockspec.spec import Spec, SpecError, load_spec

TOLERANCE = 0.005
WIDTH_MULTIPLE = 8  # preferred, since kernels are faster on aligned widths


def match_cost(spec: Spec, compute_cost: Callable[[Plan], int], target_cost: int) -> Spec:
    """Return `spec` with FFN widths scaled so that its cost is within TOLERANCE of `target_cost`.

    Tries `spec` unchanged, then multiples of WIDTH_MULTIPLE, and otherwise returns the nearest integer widths.
    """

    def compute_cost_error(candidate: Spec) -> float:
        return compute_cost(make_plan(candidate)) / target_cost - 1

    if abs(initial_error := compute_cost_error(spec)) <= TOLERANCE:
        return spec
    # Costs are linear in the width.
    if (slope := compute_cost_error(_scale_ffn_widths(spec, 2, 1)) - initial_error) == 0:
        raise BlockspecError("it has no FFN to adjust")
    if (factor := 1 - initial_error / slope) <= 0:
        raise BlockspecError("it costs more than the baseline even with no FFN")
    rounded = _scale_ffn_widths(spec, factor, WIDTH_MULTIPLE)
    return rounded if abs(compute_cost_error(rounded)) <= TOLERANCE else _scale_ffn_widths(spec, factor, 1)


def _scale_ffn_widths(spec: Spec, factor: float, multiple: int) -> Spec:
    def scale_width(original_width: int | str) -> int:
        return multiple * max(round(factor * resolve_width(original_width, spec.d_model or 0) / multiple), 1)

    def scale_nested_widths(value: Any, name: str = "") -> Any:
        if isinstance(value, list):
            return [scale_nested_widths(item) for item in value]
        if isinstance(value, dict):
            if name == "ffn" and "width" in value:
                return value | {"width": scale_width(value["width"] or default_width)}
            return {key: scale_nested_widths(item, key) for key, item in value.items()}
        return value

    default_width = type(spec.ffn).model_fields["width"].default
    scaled = load_spec(scale_nested_widths(spec.dump_written_keys()))
    try:
        return load_spec(scaled, {"ffn.width": scale_width(spec.ffn.width)})
    except SpecError:  # ffn.width is unused: every FFN sets its own width, or there is no FFN
        return scaled
