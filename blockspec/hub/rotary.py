"""RoPE rules for the config keys of transformers 4 (`rope_theta`, `rope_scaling`) and 5 (`rope_parameters`)."""

import math
from collections.abc import Mapping

from blockspec.hub.config import Config, flatten_tree
from blockspec.hub.family import Rule
from blockspec.hub.settings import FlatValues, Settings, where

ThetaKey = tuple[str | None, float]  # the legacy config key, if any, and the default value

ORIGINAL_POSITIONS_KEY = "original_max_position_embeddings"
SCALING_KEYS = {  # by rope_type: config key -> spec key
    "linear": {"factor": "factor"},
    "dynamic": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_frequency_factor",
        "high_freq_factor": "high_frequency_factor",
    },
    "yarn": {
        "factor": "factor",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
        "truncate": "truncate",
        "attention_factor": "magnitude",
    },
    "longrope": {
        "factor": "factor",
        "short_factor": "short_factors",
        "long_factor": "long_factors",
        "attention_factor": "magnitude",
    },
}


def compute_yarn_magnitude(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def get_rope_section(config: Config) -> str:
    return "rope_scaling" if config.get_section("rope_scaling") else "rope_parameters"


def rope(
    theta: float = 10000.0,
    fraction: float | None = None,
    layout: str = "split",
    *,
    legacy_keys: tuple[str, str] = ("rope_theta", "partial_rotary_factor"),
    type_aliases: Mapping[str, str] | None = None,
    original_positions: int | None = None,
    default_section: FlatValues | None = None,
) -> Rule:
    """Return the rule for RoPE with the same parameters in every layer.

    `fraction` and `original_positions` are defaults, given only for families that have those keys. `default_section`
    applies if the config has no RoPE section, and `type_aliases` translates its rope_type.
    """

    def read(config: Config, spec: Settings) -> FlatValues:
        section = get_rope_section(config)
        if section == "rope_scaling":
            config.ignore_keys("rope_parameters")
        elif default_section and not config.get_section(section):
            config.values |= flatten_tree({section: default_section})
        if original_positions:
            config.values.setdefault(ORIGINAL_POSITIONS_KEY, original_positions)
        rotary_fraction = config.get(f"{legacy_keys[1]}|{section}.partial_rotary_factor") or fraction or 1
        if fraction is None and rotary_fraction != 1:
            config.raise_error(f"partial_rotary_factor = {rotary_fraction!r} is not supported in this family")
        base = config.get(f"{legacy_keys[0]}|{section}.rope_theta") or theta
        position = {"type": "rope", "theta": base, "fraction": rotary_fraction, "layout": layout}
        scaling = _read_scaling(config, section, spec["max_positions"], type_aliases or {})
        return flatten_tree({"position": position | {"scaling": scaling}}) | _extend_max_positions(spec, scaling)

    def write(spec: Settings) -> FlatValues:
        """Write both forms, since a transformers 4 reader would silently use the default theta."""
        parameters, rotary_fraction = _write_rope_parameters(spec), spec["position.fraction"] or 1.0
        config: FlatValues = {legacy_keys[0]: parameters["rope_theta"]}
        if parameters["rope_type"] != "default":
            config["rope_scaling"] = {name: value for name, value in parameters.items() if name != "rope_theta"}
        if fraction is not None:
            config[legacy_keys[1]] = parameters["partial_rotary_factor"] = rotary_fraction
        if original_positions:
            config[ORIGINAL_POSITIONS_KEY] = spec["position.scaling.original_positions"] or spec["max_positions"]
        return flatten_tree(config | {"rope_parameters": parameters})

    return Rule(read, write)


def make_layer_type_rope_rule(full: ThetaKey, local: ThetaKey, scales_local: bool = False) -> Rule:
    """Return the rule for separate RoPE parameters in global and local layers. It must follow the window rule."""

    def read_layer_type(
        config: Config, spec: Settings, kind: str, legacy_theta: ThetaKey, is_scaled: bool
    ) -> FlatValues:
        section = f"rope_parameters.{kind}"
        theta = config.get("|".join(filter(None, (legacy_theta[0], f"{section}.rope_theta")))) or legacy_theta[1]
        if is_scaled and config.get_section("rope_scaling"):
            config.require_value(f"{section}.rope_type", "default")
            section = "rope_scaling"
        config.require_value(f"{section}.truncate", True)  # transformers ignores this key here
        scaling = _read_scaling(config, section, spec["max_positions"], {}, by_layer_type=True)
        return flatten_tree({"position": {"type": "rope", "theta": theta, "scaling": scaling}})

    def read(config: Config, spec: Settings) -> FlatValues:
        local_settings = read_layer_type(config, spec, "sliding_attention", local, scales_local)
        return where(_get_local_mask(spec), local_settings, read_layer_type(config, spec, "full_attention", full, True))

    def write(spec: Settings) -> FlatValues:
        kinds = {"sliding_attention": True, "full_attention": False}
        sections = {
            kind: _write_rope_parameters(spec.find_first_layer(_get_local_mask(spec), is_local))
            for kind, is_local in kinds.items()
        }
        return flatten_tree({"rope_parameters": sections})

    return Rule(read, write)


def restrict_rope(spec: Settings, rope_mask: list[bool]) -> FlatValues:
    return where(rope_mask, spec.get_section("position"), {"position.type": "none"})


def _get_local_mask(spec: Settings) -> list[bool]:
    return spec.get_layer_mask("attention.radius" if spec["causal"] is False else "attention.window")


def _read_scaling(
    config: Config, section: str, max_positions: int, type_aliases: Mapping[str, str], by_layer_type: bool = False
) -> FlatValues:
    """Return `position.scaling`. transformers ignores the top-level ORIGINAL_POSITIONS_KEY if `by_layer_type`."""
    kind = config.get(f"{section}.type|{section}.rope_type") or "default"
    kind = type_aliases.get(kind, kind)
    names = [f"{section}.{ORIGINAL_POSITIONS_KEY}", ORIGINAL_POSITIONS_KEY]
    config.ignore_keys(*names)
    original_positions = config.get("|".join(names[: 1 if by_layer_type else 2])) or max_positions
    if kind == "default":
        return {}
    if kind == "dynamic":  # transformers scales from max_position_embeddings and ignores the original length
        original_positions = max_positions
    if kind not in SCALING_KEYS:
        config.raise_error(f"{section}: rotary scaling of type {kind!r} is not supported")
    scaling: FlatValues = {
        spec_key: config.get(f"{section}.{config_key}") for config_key, spec_key in SCALING_KEYS[kind].items()
    }
    if kind in ("yarn", "longrope"):  # resolved now, so that a later change to max_positions cannot alter it
        factor = scaling["factor"] = scaling["factor"] or max_positions / original_positions
    if kind == "yarn":
        config.ignore_keys(f"{section}.finetuned")
        mscale, all_dim = config.get(f"{section}.mscale"), config.get(f"{section}.mscale_all_dim")
        if scaling["magnitude"] is None and mscale and all_dim:
            scaling["magnitude"] = compute_yarn_magnitude(factor, mscale) / compute_yarn_magnitude(factor, all_dim)
    return {"type": kind, **scaling} | ({} if kind == "linear" else {"original_positions": original_positions})


def _extend_max_positions(spec: Settings, scaling: FlatValues) -> FlatValues:
    """Raise max_positions to the YaRN-scaled length, since model cards add YaRN without updating it."""
    if scaling.get("type") != "yarn":
        return {}
    return {"max_positions": max(spec["max_positions"], int(scaling["factor"] * scaling["original_positions"]))}


def _write_rope_parameters(spec: Settings) -> FlatValues:
    kind = spec["position.scaling.type"]
    keys = SCALING_KEYS.get(kind, {}) | {ORIGINAL_POSITIONS_KEY: "original_positions"}
    scaling = {config_key: spec[f"position.scaling.{spec_key}"] for config_key, spec_key in keys.items()}
    if scaling.get("truncate"):
        del scaling["truncate"]
    non_null = {name: value for name, value in scaling.items() if value is not None}
    return {"rope_type": kind or "default", "rope_theta": spec["position.theta"] or 10000.0, **non_null}
