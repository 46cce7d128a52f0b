"""Resolves the overrides and the parameter set of each layer."""

from collections import Counter
from collections.abc import Sequence

from blockspec.layers.sublayer import SUBLAYER_PLUGINS
from blockspec.spec.diagnostics import DiagnosticCollector
from blockspec.spec.merge import Tree, get_section, merge, select_keys, untag_leaves
from blockspec.spec.problems import KeyPath, Problem, SpecError
from blockspec.spec.structure import MAX_OVERRIDES, LayerSettings, SharedLayers

MAX_SUBLAYERS = 50_000
MAX_COMPLEXITY = 5_000  # applied overrides plus sublayers, summed over distinct layers

OverrideIndices = tuple[int, ...]  # of the overrides that apply to one layer


def merge_layer_settings(
    stack: Tree, default_order: Sequence[str], base_path: KeyPath, diagnostics: DiagnosticCollector
) -> tuple[list[OverrideIndices], dict[OverrideIndices, Tree]]:
    """Return each layer's override indices, and the merged settings of each distinct combination of them.

    Limits are checked before any expensive work.
    """
    overrides = stack.get("overrides") or []
    require_within_limit(len(overrides) <= MAX_OVERRIDES, (*base_path, "overrides"), f"{MAX_OVERRIDES} overrides")
    indices_by_layer: list[list[int]] = [[] for _ in range(untag_leaves(stack["n_layers"]))]
    for override_index, override in enumerate(overrides):
        for layer_index in _select_layers(
            untag_leaves(override["layers"]),
            len(indices_by_layer),
            (*base_path, "overrides", override_index, "layers"),
            diagnostics,
        ):
            indices_by_layer[layer_index].append(override_index)
    combinations = [tuple(indices) for indices in indices_by_layer]

    distinct_settings: dict[OverrideIndices, Tree] = {}
    total_sublayers = complexity = 0
    for indices, layer_count in Counter(combinations).items():
        settings = select_keys(stack, {*LayerSettings.model_fields, "cross_attention", *SUBLAYER_PLUGINS.classes})
        for override_index in indices:
            settings = merge(settings, overrides[override_index])
        block = get_section(settings, "block")
        order = block.get("order") or [{kind: {}} for kind in default_order]
        distinct_settings[indices] = settings | {"block": block | {"order": order}}
        sublayer_count = sum(len(step.get("parallel") or [step]) for step in order)
        total_sublayers, complexity = (
            total_sublayers + layer_count * sublayer_count,
            complexity + len(indices) + sublayer_count,
        )
        require_within_limit(total_sublayers <= MAX_SUBLAYERS, (*base_path, "n_layers"), f"{MAX_SUBLAYERS:,} sublayers")
        limit = f"{MAX_COMPLEXITY:,} sublayers and overrides, summed over the layers that differ"
        require_within_limit(complexity <= MAX_COMPLEXITY, (*base_path, "overrides" if overrides else "block"), limit)
    return combinations, distinct_settings


def require_within_limit(is_within_limit: bool, path: KeyPath, limit: str) -> None:
    if not is_within_limit:
        raise SpecError([Problem(path, f"the stack exceeds the limit of {limit}")])


def _select_layers(
    selector: list[int] | Tree, layer_count: int, path: KeyPath, diagnostics: DiagnosticCollector
) -> set[int] | range:
    selected: set[int] | range
    if isinstance(selector, dict):
        selected = range(layer_count)[selector.get("start") : selector.get("stop") : selector.get("every")]
    else:
        selected = {index % layer_count for index in selector}
        if out_of_range := [index for index in selector if not -layer_count <= index < layer_count]:
            diagnostics.add_error(
                path, f"there is no layer {out_of_range[0]}: the {layer_count} layers are 0 to {layer_count - 1}"
            )
    if not selected:
        diagnostics.add_error(path, f"selects none of the {layer_count} layers")
    return selected


def assign_parameter_sets(
    stack: Tree, layers: Sequence[object], base_path: KeyPath, diagnostics: DiagnosticCollector
) -> tuple[int, ...]:
    """Return the index of each layer's parameter set."""
    layer_count, path = len(layers), (*base_path, "shared_layers")
    if stack.get("shared_layers") is None:
        return tuple(range(layer_count))
    shared = SharedLayers.model_validate(untag_leaves(stack["shared_layers"]))
    if shared.sets > layer_count:
        diagnostics.add_error(path, f"{shared.sets} sets of parameters are more than the {layer_count} layers")
    is_cyclic = shared.pattern == "cycle"
    set_indices = tuple(
        index % shared.sets if is_cyclic else index * shared.sets // layer_count for index in range(layer_count)
    )
    first_layers: dict[int, int] = {}
    for index, owner in enumerate(set_indices):
        if layers[index] != layers[first_layers.setdefault(owner, index)]:
            diagnostics.add_error(
                path, f"layers {first_layers[owner]} and {index} share parameters, but their settings differ"
            )
            break
    return set_indices
