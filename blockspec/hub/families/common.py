"""Rules that several families share."""

from collections.abc import Callable

from blockspec.hub.config import Config
from blockspec.hub.family import Rule, key
from blockspec.hub.settings import FlatValues, Settings, where

DEFAULT_MAX_POSITIONS = 32768  # max_positions, in a family that has no limit of its own
ATTENTION_BIAS = ("attention.bias.qkv", "attention.bias.out")
SIZE_PATHS = ("vocab_size", "d_model", "n_layers", "attention.heads", "ffn.width", "max_positions")
DEFAULT_SIZE_KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers"),
    *("num_attention_heads", "intermediate_size", "max_position_embeddings"),
)


def make_size_rules(*defaults: int | None, names: tuple[str | None, ...] = DEFAULT_SIZE_KEYS) -> list[Rule]:
    """Return a rule for each of SIZE_PATHS, from its config key in `names` (None to skip) and its default."""
    return [key(name, default, path) for name, default, path in zip(names, defaults, SIZE_PATHS, strict=True) if name]


def read_layer_list(
    config: Config, spec: Settings, name: str, default_factory: Callable[[int], object]
) -> list[object]:
    """Return the per-layer list `name`. If it is absent, build it from `default_factory(layer_index)`."""
    layer_count = spec["n_layers"]
    entries = config.get(name) or [default_factory(index) for index in range(layer_count)]
    if len(entries) < layer_count:
        config.raise_error(f"{name} has {len(entries)} entries for {layer_count} layers")
    return list(entries[:layer_count])


def read_local_mask(
    config: Config, spec: Settings, default_factory: Callable[[int], object], local_type: str = "sliding_attention"
) -> list[bool]:
    types = read_layer_list(
        config, spec, "layer_types", lambda index: local_type if default_factory(index) else "full_attention"
    )
    if unknown_types := [layer_type for layer_type in types if layer_type not in (local_type, "full_attention")]:
        config.raise_error(f"layer_types has {unknown_types[0]!r}, which is not supported in this family")
    return [layer_type == local_type for layer_type in types]


def write_layer_types(is_local: list[bool], local_type: str = "sliding_attention") -> FlatValues:
    return {"layer_types": [local_type if local else "full_attention" for local in is_local]}


def make_layer_window_rule(
    default: int | None, pattern: Callable[[Config, int], object], enable_key: str | None = None
) -> Rule:
    """Apply sliding_window to the layers that `layer_types` marks or, without it, those that `pattern` selects.

    `enable_key` names a boolean config key that must also be true.
    """

    def read(config: Config, spec: Settings) -> FlatValues:
        window, is_enabled = config.get("sliding_window", default), enable_key is None or config.get(enable_key, False)
        pattern(config, 0)  # marks its keys as read, even if layer_types takes precedence
        is_local = read_local_mask(config, spec, lambda index: is_enabled and window and pattern(config, index))
        if any(is_local) and not (is_enabled and window):
            config.raise_error("layer_types has sliding layers, but sliding_window is unset or disabled")
        return where(is_local, {"attention.window": window})

    def write(spec: Settings) -> FlatValues:
        window = spec["attention.window"]
        enable_values = {enable_key: window is not None} if enable_key else {}
        return {
            "sliding_window": window or default,
            **enable_values,
            **write_layer_types(spec.get_layer_mask("attention.window")),
        }

    return Rule(read, write)


def make_periodic_pattern(period: int) -> Callable[[Config, int], object]:
    """Return a layer predicate that is false for every `period`-th layer, which has global attention."""

    def is_local(config: Config, index: int) -> object:
        configured = config.get("sliding_window_pattern") or period
        return (index + 1) % (len(configured) if isinstance(configured, str) else configured)  # EXAONE uses "LLLG"

    return is_local


def is_even_layer(_: Config, index: int) -> bool:
    return index % 2 == 0
