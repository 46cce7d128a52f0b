"""Convert Settings to a minimal Spec: defaults are omitted, and per-layer values become overrides."""

import math
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from blockspec.errors import BlockspecError
from blockspec.fields import Section
from blockspec.hub.config import unflatten_tree
from blockspec.hub.settings import FlatValues, PerLayer, Settings
from blockspec.plan import Plan, make_plan
from blockspec.spec import Spec, SpecError, load_spec
from blockspec.spec.expand import NORM_AFTER, expand_spec
from blockspec.spec.explain import explain_validation_error
from blockspec.spec.merge import Tree, remove_paths, select_keys
from blockspec.spec.structure import Encoder, Fragment, LayerSettings, StackSettings

UNSIMPLIFIED_SECTIONS = (
    "bias",
    "branch_scale",
    "qk_norm",
    "shared_layers",
)  # shorter in their scalar form, or with inherited defaults
KEPT_EMPTY_SECTIONS = ("encoder", "shared_layers")  # top-level sections that have an effect even when empty


def simplify_spec(settings: Settings) -> Spec:
    """Return the shortest spec for `settings`. Raise BlockspecError if its Plan differs from the unsimplified one."""
    per_layer_values = [value for value in settings.values.values() if isinstance(value, PerLayer)]
    layer_keys = [repr(values) for values in zip(*per_layer_values, strict=True)] or [""]
    example_indices = {layer_key: index for index, layer_key in enumerate(layer_keys)}
    layers = {layer_key: _drop_nulls(settings.get_layer(index).values) for layer_key, index in example_indices.items()}
    trees = {layer_key: _simplify_stack(flat, Fragment) for layer_key, flat in layers.items()}
    tree = _factor_overrides([trees[layer_key] for layer_key in layer_keys])
    if encoder_values := settings.get_section("encoder"):
        inherited = {
            path: value for path, value in settings.values.items() if path.split(".")[0] in Encoder.model_fields
        }
        encoder = _drop_nulls(
            inherited | {path.removeprefix("encoder."): value for path, value in encoder_values.items()}
        )
        decoder = {name: value for name, value in select_keys(tree, StackSettings.model_fields).items() if value != {}}
        tree["encoder"] = _compute_patch(decoder, _simplify_stack(encoder, Encoder))
    spec = _load_used_keys(tree)
    _check_plan(make_plan(spec), layer_keys, layers)
    return spec


def _check_plan(plan: Plan, layer_keys: list[str], layers: dict[str, FlatValues]) -> None:
    """Compare `plan` with one resolved from the unsimplified `layers`, where layer i is `layers[layer_keys[i]]`."""

    def resolve_verbatim(flat: FlatValues) -> Plan:
        return make_plan(_load_used_keys(Fragment.model_validate(unflatten_tree(flat)).dump_written_keys()))

    expected = resolve_verbatim(layers[layer_keys[0]])
    if len(layers) > 1:
        resolved = {
            layer_key: resolve_verbatim(flat | {"n_layers": 1}).stack.layers[0] for layer_key, flat in layers.items()
        }
        expected = replace(expected, stack=replace(expected.stack, layers=tuple(map(resolved.__getitem__, layer_keys))))
    if plan != expected or plan.head.labels != expected.head.labels:
        raise BlockspecError("simplifying the imported spec changed its architecture, which is a bug in blockspec")


def _load_used_keys(tree: Tree) -> Spec:
    """Load `tree` without the keys that have no effect, which a spec may not have."""
    unused_paths = {problem.path for problem in expand_spec(tree)[1] if problem.kind == "unused"}
    used_tree = remove_paths(tree, unused_paths)
    return load_spec({name: value for name, value in used_tree.items() if value != {} or name in KEPT_EMPTY_SECTIONS})


def _drop_nulls(flat: FlatValues) -> FlatValues:
    """Drop None values, and a score_scale that equals the default to within rounding."""
    values = {path: value for path, value in flat.items() if value is not None}
    if scale := values.get("attention.score_scale"):
        head_dim = values.get("attention.head_dim") or values["d_model"] / values["attention.heads"]
        if math.isclose(scale, head_dim**-0.5):
            del values["attention.score_scale"]
    return values


def _simplify_stack(flat: FlatValues, section_type: type[Section]) -> Tree:
    values = {path: value for path, value in flat.items() if not path.startswith("encoder.")}
    try:
        section_type.model_validate(unflatten_tree(values))
    except ValidationError as error:
        raise SpecError(explain_validation_error(error, section_type)) from None
    return _drop_constant_defaults(section_type.model_validate(unflatten_tree(_drop_implied_defaults(values))))


def _drop_implied_defaults(flat: FlatValues) -> FlatValues:
    """Drop the values that equal a default derived from other keys."""
    d_model, heads = flat["d_model"], flat["attention.heads"]
    implied = {
        "attention.kv_heads": heads,
        "attention.head_dim": d_model / heads,
        "ffn.width": 4 * d_model,
        "norm.bias": flat.get("norm.type") != "rms",
        "final_norm": flat.get("block.norm_placement") not in NORM_AFTER,
        "block.order": ["attention", "ffn"],
        "position.layout": "split" if flat.get("position.type") == "rope" else "interleaved",
    }
    return {path: value for path, value in flat.items() if path not in implied or value != implied[path]}


def _drop_constant_defaults(section: Section) -> Tree:
    """Return `section` as a tree, without the values that equal a constant default."""
    tree = {}
    for name, dumped_value in section.dump_written_keys().items():
        value, default = getattr(section, name), type(section).model_fields[name].default
        if not isinstance(value, Section):
            if value != default:
                tree[name] = dumped_value
        elif (subtree := _drop_constant_defaults(value)) or default is None:
            tree[name] = dumped_value if name in UNSIMPLIFIED_SECTIONS else subtree
    return tree


def _factor_overrides(layers: list[Tree]) -> Tree:
    """Merge `layers` into one tree: each section's most common value is the default, and the rest are overrides."""
    tree = {name: value for name, value in layers[0].items() if name not in LayerSettings.model_fields}
    overrides: dict[tuple[int, ...], Tree] = {}
    for name in LayerSettings.model_fields:
        indices_by_value: dict[str, list[int]] = {}
        for index, layer in enumerate(layers):
            indices_by_value.setdefault(repr(layer.get(name, {})), []).append(index)
        most_common, *other_values = sorted(
            indices_by_value, key=lambda value_repr: (-len(indices_by_value[value_repr]), len(value_repr))
        )
        tree[name] = layers[indices_by_value[most_common][0]].get(name, {})
        for indices in (indices_by_value[value_repr] for value_repr in other_values):
            overrides.setdefault(tuple(indices), {})[name] = _compute_patch(
                tree[name], layers[indices[0]].get(name, {})
            )
    patterns = [
        {"layers": _build_layer_selector(indices, len(layers)), **patch} for indices, patch in sorted(overrides.items())
    ]
    if patterns := tree.get("overrides", []) + patterns:
        tree["overrides"] = patterns
    return tree


def _compute_patch(base: Any, other: Any) -> Any:
    """Return the patch that turns `base` into `other` when merged. An empty section differs from an absent one."""
    if not (isinstance(base, dict) and isinstance(other, dict)) or base.get("type") != other.get("type"):
        return other
    differing = (name for name in {**base, **other} if base.get(name) != other.get(name))
    return {name: _compute_patch(base.get(name), other.get(name)) for name in differing}


def _build_layer_selector(indices: tuple[int, ...], layer_count: int) -> Tree | list[int]:
    if len(indices) < 3 or indices != tuple(range(indices[0], indices[-1] + 1, step := indices[1] - indices[0])):
        return list(indices)
    stop = indices[-1] + 1 if indices[-1] + step < layer_count else None
    pattern = {"start": indices[0] or None, "stop": stop, "every": step if step > 1 else None}
    return {name: value for name, value in pattern.items() if value is not None}
