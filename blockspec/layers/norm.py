"""Norms: the built-in two, and the base class of those that plug-ins add."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, WithJsonSchema

from blockspec.errors import BlockspecError
from blockspec.fields import SYNONYMS, Flag, Positive, Section, create_choice_validator, define_field, parse_choice
from blockspec.layers.registry import PLUGIN_HINT, Registry
from blockspec.ops import Ops, Symbol

BUILTIN_NORMS = {"layer": "LayerNorm", "rms": "RMSNorm"}


def _parse_type(value: Any) -> str:
    try:
        return parse_choice(value, tuple(BUILTIN_NORMS))
    except ValueError:
        return parse_choice(value, (*BUILTIN_NORMS, *NORM_PLUGINS.get_classes()), PLUGIN_HINT)


class Norm(Section):
    """A norm over the last axis."""

    short_form_key = "type"

    type: Annotated[str, BeforeValidator(_parse_type), WithJsonSchema({"enum": list(BUILTIN_NORMS)})] = define_field(
        "layer", "`layer` subtracts the mean first; `rms` does not. A plug-in may add other types."
    )
    eps: Positive = define_field(1e-5, "Added to the variance.")
    bias: Flag | None = define_field(None, "A learned shift. Default: true for `layer`, false for `rms`.")
    gain: Annotated[Literal["plain", "one_plus", "none"], create_choice_validator("plain", "one_plus", "none")] = (
        define_field("plain", "Multiply by the learned weight, by 1 + the weight, or by nothing.")
    )

    @classmethod
    def accepts_extra_key(cls, name: str, value: Any) -> bool:
        plugins = NORM_PLUGINS.get_classes().values()
        return cls not in plugins and any(name in plugin.model_fields for plugin in plugins)

    def resolve(self) -> "Norm":
        """These settings as an instance of the class that `type` names."""
        keys = get_norm_keys(self.type)
        return get_norm_class(self.type)(
            **{name: value for name, value in self.dump_written_keys().items() if name in keys}
        )

    def get_settings(self) -> tuple[tuple[str, object], ...]:
        keys = get_norm_keys(self.type) - {"type"}
        return tuple((name, value) for name, value in self if name in keys)

    def get_label(self) -> str:
        return BUILTIN_NORMS.get(self.type) or self.type.title().replace("_", "")

    def forward(self, ops: Ops, x: Symbol) -> Symbol:
        return ops.standardize(
            x,
            rms=self.type == "rms",
            eps=self.eps,
            gain=self.gain != "none",
            bias=self.type == "layer" if self.bias is None else self.bias,
            gain_offset=float(self.gain == "one_plus"),
        )


class QkNorm(Norm):
    """A norm on queries and keys. It inherits from `norm`."""

    scope: Annotated[
        Literal["head", "each_head", "projection"], create_choice_validator("head", "each_head", "projection")
    ] = define_field(
        "head", "Normalise each head with one shared gain, each head with its own gain, or all heads together."
    )
    after_rope: Flag = define_field(False, "Normalise after rotating, not before.")

    def to_short_form(self, written: dict[str, Any]) -> Any:
        return super().to_short_form(written) or True


def _validate_norm_class(cls: type[Norm]) -> None:
    """Refuse a field that gives a built-in key another meaning, since a spec is parsed as `Norm` or `QkNorm` first."""
    conflicts = cls.model_fields.keys() & (QkNorm.model_fields.keys() - Norm.model_fields.keys())
    other_types = {"gain": (bool, int, float), "bias": (int, float, str)}
    conflicts |= {name for name, types in other_types.items() if cls.model_fields[name].annotation in types}
    if conflicts:
        raise BlockspecError(f"{cls.__name__}.{min(conflicts)} conflicts with a built-in norm key; rename the field")


NORM_PLUGINS = Registry(Norm, (*BUILTIN_NORMS, *SYNONYMS), _validate_norm_class)


def register_norm[Class: type[Norm]](kind: str) -> Callable[[Class], Class]:
    """A class decorator that makes `kind` a value of `norm.type`."""
    return NORM_PLUGINS.create_decorator(kind)


def get_norm_class(kind: str) -> type[Norm]:
    return Norm if kind in BUILTIN_NORMS else NORM_PLUGINS.classes[kind]


def get_norm_keys(kind: str) -> set[str]:
    """The keys that a norm of type `kind` reads. A plug-in has `bias` and `gain` only if it declares them again."""
    cls, builtin_fields = get_norm_class(kind), Norm.model_fields
    inherited = {
        name for name in ("bias", "gain") if cls.model_fields[name].description == builtin_fields[name].description
    }
    return set(cls.model_fields) if cls is Norm else cls.model_fields.keys() - inherited
