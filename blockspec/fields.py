"""The value types of spec fields, their parsers, and the base class of every section."""

import math
import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from difflib import get_close_matches
from fractions import Fraction
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    WithJsonSchema,
    model_serializer,
    model_validator,
)

INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,30}")
SCIENTIFIC_INTEGER = re.compile(r"[-+]?[0-9]{1,9}(\.[0-9]{1,9})?[eE]\+?[0-9]{1,2}")
FLOAT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
KEYWORD_VALUES = {"": None, "~": None, "null": None, "true": True, "false": False}
SPECIAL_FLOATS = {".nan": float("nan"), ".inf": float("inf"), "-.inf": float("-inf")}

BOOLEAN_VALUES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NAMED_SCALES = ("sqrt_d_model", "inv_sqrt_d_model")
WIDTH_MULTIPLE_PATTERN = r"^([0-9]{1,4}(\.[0-9]{1,20})?|[0-9]{1,4}/[1-9][0-9]{0,3})x$"

# Aliases of choice values, normalised to lower-case letters and digits.
SYNONYMS = {
    "rmsnorm": "rms",
    "layernorm": "layer",
    "ln": "layer",
    "rotary": "rope",
    "swish": "silu",
    "gelunew": "gelu_tanh",
    "gelupytorchtanh": "gelu_tanh",
    "squaredrelu": "relu2",
    "prenorm": "pre",
    "preln": "pre",
    "postnorm": "post",
    "postln": "post",
    "cls": "first",
}
FIX_HINTS = {
    "swiglu": "write `activation: silu` and `gated: true`",
    "geglu": "write `activation: gelu` and `gated: true`",
    "reglu": "write `activation: relu` and `gated: true`",
    "mlp": "did you mean 'ffn'?",
    "feedforward": "did you mean 'ffn'?",
    "selfattention": "did you mean 'attention'?",
}


def parse_scalar(text: str) -> Any:
    """Parse unquoted YAML `text` as a number, a boolean or null; otherwise return it unchanged."""
    if INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if FLOAT.fullmatch(text):
        number = float(text.replace("_", ""))
        return int(number) if SCIENTIFIC_INTEGER.fullmatch(text) and number.is_integer() else number
    return (KEYWORD_VALUES | SPECIAL_FLOATS).get(text.lower(), text)


def format_value(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return str(value).lower() if isinstance(value, bool) else repr(value)[:60]


def _normalize_choice(text: str) -> str:
    return re.sub(r"[\s_-]", "", text.lower())


def parse_choice(value: Any, options: tuple[str, ...], hint: str = "") -> str:
    """Return the option that matches `value`, ignoring case. The error ends with `hint` if no option is close."""
    normalized = _normalize_choice(value) if isinstance(value, str) else ""
    for option in options:
        if normalized == _normalize_choice(option) or SYNONYMS.get(normalized) == option:
            return option
    matches = get_close_matches(normalized[:60], options, n=1)
    suggestion = FIX_HINTS.get(normalized) or (f"did you mean {matches[0]!r}?" if matches else hint)
    raise ValueError(
        f"{format_value(value)} is not one of {', '.join(options)}" + (f"; {suggestion}" if suggestion else "")
    )


def create_choice_validator(*options: str) -> BeforeValidator:
    return BeforeValidator(lambda value: parse_choice(value, options))


def parse_number(value: Any) -> float:
    parsed = parse_scalar(value.strip()) if isinstance(value, str) else value
    if isinstance(parsed, bool) or not isinstance(parsed, Real):
        has_comma = isinstance(value, str) and re.fullmatch(r"[-+]?[0-9]+(,[0-9]+)+([eE][-+]?[0-9]+)?", value)
        hint = "; write decimals with a point, and thousands with no separator" if has_comma else ""
        raise ValueError(f"expected a number, not {format_value(value)}{hint}")
    if not math.isfinite(parsed):
        raise ValueError(f"expected a finite number, not {parsed}")
    return int(parsed) if isinstance(parsed, Integral) else float(parsed)


def parse_integer(value: Any) -> int:
    parsed = parse_number(value)
    if not isinstance(parsed, int):  # 32.000 may mean thirty-two thousand
        raise ValueError(f"expected a whole number with no point or separator, not {format_value(value)}")
    return parsed


def parse_flag(value: Any) -> bool:
    parsed = BOOLEAN_VALUES.get(value.lower()) if isinstance(value, str) else value
    if not isinstance(parsed, bool):
        raise ValueError(f"expected true or false, not {format_value(value)}")
    return parsed


def _parse_scale(value: Any) -> float | str:
    is_named = isinstance(value, str) and value[:1].isalpha()
    return parse_choice(value, NAMED_SCALES) if is_named else parse_number(value)


def _parse_width(value: Any) -> int | str:
    if isinstance(value, str) and re.fullmatch(
        WIDTH_MULTIPLE_PATTERN, multiple := value.lower().replace(" ", "").replace("×", "x")
    ):
        return multiple
    if isinstance(value, str) and isinstance(parse_scalar(value), str) and "," not in value:
        raise ValueError(f"expected a count, or a multiple of d_model such as 4x or 8/3x, not {format_value(value)}")
    if not 1 <= (count := parse_integer(value)) <= 1 << 30:
        raise ValueError(f"must be from 1 to {1 << 30:,}, not {count}")
    return count


def create_union_validator(
    parse: Callable[[Any], Any], *schemas: dict[str, Any]
) -> tuple[PlainValidator, WithJsonSchema]:
    """Validate a union type with `parse`, which gives one error where a pydantic union gives one per member."""
    return PlainValidator(parse), WithJsonSchema({"anyOf": list(schemas)})


SCALE_SCHEMAS: tuple[dict[str, Any], ...] = ({"type": "number"}, {"enum": list(NAMED_SCALES)})

Flag = Annotated[bool, BeforeValidator(parse_flag)]
Integer = Annotated[int, BeforeValidator(parse_integer)]
Index = Annotated[int, Field(ge=0, le=1 << 30), BeforeValidator(parse_integer)]
Count = Annotated[int, Field(ge=1, le=1 << 30), BeforeValidator(parse_integer)]
SmallCount = Annotated[int, Field(ge=1, le=10_000), BeforeValidator(parse_integer)]
Dimension = Annotated[int, Field(ge=1, le=1 << 18), BeforeValidator(parse_integer)]
Number = Annotated[float, BeforeValidator(parse_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(parse_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(parse_number)]
Scale = Annotated[float | str, *create_union_validator(_parse_scale, *SCALE_SCHEMAS)]
Width = Annotated[
    int | str,
    *create_union_validator(
        _parse_width, {"type": "integer", "minimum": 1}, {"type": "string", "pattern": WIDTH_MULTIPLE_PATTERN}
    ),
]


def define_field(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    """A mapping in a spec. It records which keys were written, including `null` ones, since merging depends on that."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    short_form_key: ClassVar[str | None] = None  # the key that a scalar short form sets
    _nulls: tuple[str, ...] = PrivateAttr(())
    _extras: dict[str, Any] = PrivateAttr({})  # the keys that plug-ins add, as written; they are validated once merged

    @classmethod
    def accepts_extra_key(cls, name: str, value: Any) -> bool:
        """Whether a plug-in has added the key `name` to this section."""
        return False

    @classmethod
    def expand_short_form(cls, data: Any) -> Any:
        """Return the mapping that the short form `data` abbreviates."""
        return {cls.short_form_key: data} if cls.short_form_key and not isinstance(data, dict | list) else data

    def to_short_form(self, written: dict[str, Any]) -> Any:
        """The inverse of `expand_short_form`."""
        value = written.get(self.short_form_key or "")
        return value if value is not None and len(written) == 1 else written

    @model_validator(mode="wrap")
    @classmethod
    def _record_nulls(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        if isinstance(data, cls) or not isinstance(data := cls.expand_short_form(data), dict):
            return validate(data)
        nulls = tuple(name for name, value in data.items() if value is None and name in cls.model_fields)
        unknown = {name: value for name, value in data.items() if name not in cls.model_fields}
        extras = {name: value for name, value in unknown.items() if cls.accepts_extra_key(name, value)}
        section = validate({name: value for name, value in data.items() if name not in nulls and name not in extras})
        section._nulls, section._extras = nulls, extras
        return section

    def dump_written_keys(self, short: bool = False) -> dict[str, Any]:
        """Return the explicitly written keys as plain data, using short forms if `short`."""

        def dump_value(value: Any) -> Any:
            if isinstance(value, Section):
                return value.to_short_form(value.dump_written_keys(short)) if short else value.dump_written_keys()
            return [dump_value(item) for item in value] if isinstance(value, list) else value

        written = {name: dump_value(getattr(self, name)) for name in self.model_fields_set} | dict.fromkeys(self._nulls)
        return {name: written[name] for name in type(self).model_fields if name in written} | deepcopy(self._extras)

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return self.dump_written_keys(short=True).items()

    @model_serializer
    def _serialize_section(self) -> dict[str, Any]:
        return self.dump_written_keys(short=True)  # an explicit default could be rejected as an unused key


def resolve_scale(scale: float | str, d_model: int) -> float:
    named = {"sqrt_d_model": math.sqrt(d_model), "inv_sqrt_d_model": 1 / math.sqrt(d_model)}
    return named[scale] if isinstance(scale, str) else float(scale)


def resolve_width(width: int | str, d_model: int) -> int:
    return width if isinstance(width, int) else round(Fraction(width.removesuffix("x")) * d_model)
