"""The flat form of a spec that family rules use: dotted keys, each with one value or one value per layer."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from blockspec.fields import Section
from blockspec.hub.config import flatten_tree
from blockspec.layers.norm import Norm
from blockspec.layers.position import Position
from blockspec.ops import Trace
from blockspec.ops.operations import Attend, Linear, RunExperts
from blockspec.ops.positions import Rotary
from blockspec.plan import make_plan, structure
from blockspec.spec import Spec, rules
from blockspec.spec.expand import BranchSettings, ExpandedStack, StepSettings

FlatValues = dict[str, Any]


class PerLayer(tuple[Any, ...]):
    """One value per layer; None where a layer does not have the setting."""


class Settings:
    def __init__(self) -> None:
        self.values: FlatValues = {}

    def __getitem__(self, path: str) -> Any:
        """Return the value of `path` in the first layer that has one, or None."""
        value = self.values.get(path)
        return (
            next((layer_value for layer_value in value if layer_value is not None), None)
            if isinstance(value, PerLayer)
            else value
        )

    def get_layer_values(self, path: str) -> list[Any]:
        value = self.values.get(path)
        return list(value) if isinstance(value, PerLayer) else [value] * self["n_layers"]

    def get_layer_mask(self, path: str) -> list[bool]:
        return [value is not None for value in self.get_layer_values(path)]

    def get_layer(self, index: int) -> "Settings":
        settings = Settings()
        settings.values = {
            path: value[index] if isinstance(value, PerLayer) else value for path, value in self.values.items()
        }
        return settings

    def find_first_layer(self, layer_mask: list[bool], expected: bool = True) -> "Settings":
        """Return the settings of the first layer whose `layer_mask` entry is `expected`, or of layer 0 if none is."""
        return self.get_layer(layer_mask.index(expected) if expected in layer_mask else 0)

    def get_section(self, name: str) -> FlatValues:
        return {path: value for path, value in self.values.items() if path.startswith(f"{name}.")}


def merge_layers(layers: Iterable[Mapping[str, Any]]) -> FlatValues:
    layers = list(layers)
    paths = dict.fromkeys(path for layer in layers for path in layer)
    return {path: _collapse_values([layer.get(path) for layer in layers], PerLayer) for path in paths}


def where(layer_mask: Iterable[object], selected: FlatValues, unselected: FlatValues | None = None) -> FlatValues:
    """Assign `selected` to the layers whose `layer_mask` entry is true, and `unselected` to the rest."""
    layers = [selected if is_selected else unselected or {} for is_selected in layer_mask]
    return dict.fromkeys([*selected, *(unselected or {})]) | merge_layers(layers)


def make_parallel_order(input_norm: str) -> list[FlatValues]:
    return [{"parallel": ["attention", "ffn"], "input_norm": input_norm}]


def _collapse_values(values: list[Any], tuple_type: type[tuple[Any, ...]] = tuple) -> Any:
    return values[0] if all(value == values[0] for value in values) else tuple_type(values)


def resolve_settings(spec: Spec) -> Settings:
    """Return every setting of `spec` that affects the output, in canonical form with defaults resolved."""
    expanded, plan, settings = spec.expand(), make_plan(spec), Settings()
    settings.values = _resolve_stack(expanded.stack, plan.stack)
    if expanded.encoder and plan.encoder:
        own_tokens = {"own_tokens": plan.encoder.embedding.owns_tokens}
        settings.values |= flatten_tree({"encoder": _resolve_stack(expanded.encoder, plan.encoder) | own_tokens})
    head = plan.head
    resolved: FlatValues = {
        "pool": head.pool,
        "dense": bool(head.dense_width),
        "activation": head.activation,
        "norm": bool(head.norm),
    }
    resolved |= {"logit_scale": head.scale, "labels": list(head.labels) or None}
    resolved_head = (
        _flatten_fields(expanded.head) | resolved | {"scores": head.scores, "given_scores": expanded.head.scores}
    )
    resolved_head["transforms"] = [
        transform.dump_written_keys() for transform in expanded.head.transforms or ()
    ] or None
    settings.values |= flatten_tree({"head": resolved_head, "dropout": plan.dropout})
    return settings


def _flatten_fields(section: Section) -> FlatValues:
    fields = {name: getattr(section, name) for name in type(section).model_fields}
    if isinstance(section, Norm) and section.bias is None:
        fields["bias"] = section.type == "layer"
    return flatten_tree(
        {name: _flatten_fields(value) if isinstance(value, Section) else value for name, value in fields.items()}
    )


def _resolve_stack(stack: ExpandedStack, plan: structure.Stack) -> FlatValues:
    values: FlatValues = {name: getattr(stack, name) for name in ("vocab_size", "d_model", "max_positions", "causal")}
    values |= {"n_layers": len(stack.layers), "final_norm": stack.final_norm}
    values["shared_layers"] = list(stack.owners) if len(set(stack.owners)) < len(stack.owners) else None
    values["embedding"] = _flatten_fields(stack.embedding) | {"scale": plan.embedding.scale}
    if stack.position:
        values["position"] = _resolve_position(stack.position, None, 0)
    distinct_layers = {id(steps): (steps, layer) for steps, layer in zip(stack.layers, plan.layers, strict=True)}
    layers = {key: _resolve_layer(steps, layer, stack) for key, (steps, layer) in distinct_layers.items()}
    return flatten_tree(values) | merge_layers(layers[id(steps)] for steps in stack.layers)


def _resolve_layer(steps: tuple[StepSettings, ...], plan: structure.Layer, stack: ExpandedStack) -> FlatValues:
    layer: FlatValues = {"block.order": []}
    residual_settings, norms = [], [stack.norm]
    for step, step_plan in zip(steps, plan.steps, strict=True):
        kinds = [branch.kind for branch in step.branches]
        group = {"parallel": kinds, "input_norm": "separate" if step.separate_norms else "shared"}
        layer["block.order"].append(kinds[0] if len(kinds) == 1 else group)
        for branch, branch_plan in zip(step.branches, step_plan.branches, strict=True):
            scale = _flatten_fields(branch.scale) if branch.scale.learned else branch_plan.scale
            residual = {"norm_placement": step_plan.placement, "skip_normed": step_plan.skip_normed}
            residual_settings.append(residual | {"skip_scale": step_plan.skip_scale, "branch_scale": scale})
            norms += [step.norm, branch.norm]
            trace = plan.sublayer_traces[branch_plan.name]
            layer |= flatten_tree(
                {branch_plan.name: _flatten_fields(branch.sublayer) | _resolve_sublayer(branch, trace)}
            )
            for unused_key in ("fused_qkv", "experts.balance_loss"):
                layer.pop(f"{branch_plan.name}.{unused_key}", None)
            if branch.position and (attention := trace.find_operations(Attend).get("")):
                is_first = branch_plan.name == "attention" and stack.position is None
                position = _resolve_position(branch.position, attention.rotary, attention.head_dim)
                layer |= flatten_tree({"position" if is_first else f"{branch_plan.name}.position": position})
    for name, sections in (("block", residual_settings), ("norm", [_flatten_fields(norm) for norm in norms])):
        layer |= {f"{name}.{key}": _collapse_values([section[key] for section in sections]) for key in sections[0]}
    return layer


def _resolve_sublayer(branch: BranchSettings, trace: Trace) -> FlatValues:
    """Return the values of the keys whose defaults depend on other keys."""
    fields, linears = _flatten_fields(branch.sublayer), trace.find_operations(Linear)
    resolved: FlatValues = {}
    if attend := trace.find_operations(Attend).get(""):
        resolved |= {"kv_heads": attend.kv_heads, "head_dim": attend.head_dim, "score_scale": attend.scale}
        if attend.latent_width:
            resolved |= {
                "latent.value_dim": attend.value_dim,
                "latent.eps": fields.get("latent.eps") or branch.norm.eps,
            }
    if up := linears.get("up") or linears.get("experts.0.up"):
        resolved["width"] = up.outputs
    if mixture := trace.find_operations(RunExperts).get(""):
        shared_width = linears["shared.up"].outputs if "shared.up" in linears else None
        resolved |= {"experts.groups": mixture.groups, "experts.active_groups": mixture.active_groups}
        resolved["experts.shared_width"] = shared_width
    return resolved


def _resolve_position(position: Position, rotary: Rotary | None, head_dim: int) -> FlatValues:
    type_keys = rules.POSITION_KEYS.get(position.type or "", ())
    fields: FlatValues = {name: getattr(position, name) for name in ("type", *type_keys) if name != "scaling"}
    if position.type == "sinusoidal":
        fields["layout"] = position.layout or "interleaved"
    if rotary:
        fields |= {"layout": position.layout or "split", "fraction": 1 if rotary.start else rotary.width / head_dim}
    if rotary and (scaling := position.scaling):
        scaling_fields = {name: getattr(scaling, name) for name in ("type", *rules.SCALING_KEYS[scaling.type or ""])}
        if "magnitude" in scaling_fields:
            scaling_fields["magnitude"] = rotary.magnitude
        if scaling.type == "longrope":
            del scaling_fields["factor"]  # it only sets the magnitude
        if scaling.type == "dynamic":
            del scaling_fields["original_positions"]  # it only bounds max_positions
        fields["scaling"] = scaling_fields
    return fields


def find_differences(actual: Settings, expected: Settings) -> list[str]:
    """Return the paths at which `actual` and `expected` differ. A section that differs entirely counts once."""
    has_position_table = actual["position.type"] in ("learned", "sinusoidal")
    ignored_paths = (
        "dropout",
        "head.given_scores",
        *(() if has_position_table else ("max_positions", "encoder.max_positions")),
    )
    paths = (path for path in {**actual.values, **expected.values} if path not in ignored_paths)
    differing_paths = [
        path for path in paths if not _are_values_close(actual.values.get(path), expected.values.get(path))
    ]
    retyped_sections = [path.removesuffix("type") for path in differing_paths if path.endswith(".type")]
    shared_sections = set.intersection(*(_list_sections(settings) for settings in (actual, expected)))
    reported_paths: dict[str, str] = {}  # keyed by the outermost section that has another type or is on one side only
    for path in sorted(differing_paths, key=lambda path: not path.endswith(".type")):
        sections = [path[: index + 1] for index, character in enumerate(path) if character == "."]
        differing_sections = (
            section for section in sections if section in retyped_sections or section not in shared_sections
        )
        reported_paths.setdefault(next(differing_sections, path), path)
    return list(reported_paths.values())


def _list_sections(settings: Settings) -> set[str]:
    return {path[: path.rfind(".") + 1] for path in settings.values} | {"encoder."}


def _are_values_close(actual: Any, expected: Any) -> bool:
    if isinstance(actual, tuple) and isinstance(expected, tuple):
        return len(actual) == len(expected) and all(map(_are_values_close, actual, expected))
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=1e-9)
    return bool(actual == expected)
