"""The structural sections of a spec: steps, blocks, overrides and stacks."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from blockspec.fields import (
    Count,
    Dimension,
    Flag,
    Integer,
    Positive,
    Section,
    SmallCount,
    create_choice_validator,
    create_union_validator,
    define_field,
    format_value,
    parse_choice,
    parse_integer,
    parse_number,
)
from blockspec.formats import FORMAT_VERSIONS
from blockspec.layers.attention import Attention, CrossAttention
from blockspec.layers.embedding import Embedding
from blockspec.layers.ffn import Ffn
from blockspec.layers.head import Head
from blockspec.layers.norm import Norm
from blockspec.layers.position import Position
from blockspec.layers.registry import PLUGIN_HINT
from blockspec.layers.residual import Wiring
from blockspec.layers.sublayer import BUILTIN_SUBLAYERS, SUBLAYER_PLUGINS, is_sublayer_kind

FORMAT_VERSION = FORMAT_VERSIONS["spec"]
MAX_OVERRIDES = 500


class Init(Section):
    """Weight initialisation. Biases start at 0 and gains at 1."""

    short_form_key = "type"

    type: (
        Annotated[
            Literal["normal", "xavier", "depth_scaled"], create_choice_validator("normal", "xavier", "depth_scaled")
        ]
        | None
    ) = define_field(
        None,
        "`depth_scaled` divides each branch's last matrix by sqrt(sublayers). "
        "Default: `normal`; `xavier` with `deepnorm`.",
    )
    std: Positive = define_field(0.02, "The standard deviation of tables, and of matrices unless `xavier`.")


class SublayerSettings(Section):
    """A section in which each kind of sublayer is a key."""

    @classmethod
    def accepts_extra_key(cls, name: str, value: Any) -> bool:
        is_plugin = name in SUBLAYER_PLUGINS.get_classes()
        if is_plugin and not isinstance(value, dict | None):
            raise ValueError(f"{name} takes a mapping of its keys, not {format_value(value)}")
        return is_plugin


class Step(Wiring, SublayerSettings):
    """A sublayer's name, a name with settings of its own, or a parallel group."""

    attention: Attention | None = define_field(None, "This step is self-attention, with these settings.")
    cross_attention: CrossAttention | None = define_field(
        None, "This step attends over the encoder, with these settings."
    )
    ffn: Ffn | None = define_field(None, "This step is an FFN, with these settings.")
    parallel: Annotated[list["Step"], Field(min_length=2, max_length=100)] | None = define_field(
        None, "Sublayers that read the same input, and whose outputs are summed."
    )
    input_norm: Annotated[Literal["shared", "separate"], create_choice_validator("shared", "separate")] | None = (
        define_field(None, "A parallel group's input norm: one for all, or one each. Required where there is one.")
    )
    norm: Norm | None = define_field(None, "This step's norms.")

    @classmethod
    def expand_short_form(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            plugins = () if data in BUILTIN_SUBLAYERS else SUBLAYER_PLUGINS.get_classes()
            return {parse_choice(data, (*BUILTIN_SUBLAYERS, *plugins), PLUGIN_HINT): {}}
        return {name: {} if value is None and is_sublayer_kind(name) else value for name, value in data.items()}

    def to_short_form(self, written: dict[str, Any]) -> Any:
        if list(written.values()) == [{}]:
            return next(iter(written))
        return {name: written[name] for name in written if name == "parallel" or is_sublayer_kind(name)} | written

    @model_validator(mode="after")
    def _require_exactly_one_kind(self) -> Self:
        given_kinds = [name for name in (*BUILTIN_SUBLAYERS, "parallel") if getattr(self, name) is not None]
        given_kinds += self._extras
        if len(given_kinds) != 1:
            hint = "give each its own `- `, or group them under `parallel`" if given_kinds else "name one"
            kinds = ", ".join([*BUILTIN_SUBLAYERS, *SUBLAYER_PLUGINS.classes])
            raise ValueError(f"a step is exactly one of {kinds} or parallel; {hint}")
        if any(branch.parallel for branch in self.parallel or ()):
            raise ValueError("a parallel group cannot hold another")
        return self


class Block(Wiring):
    """The steps of a layer, and their wiring."""

    order: Annotated[list[Step], Field(min_length=1, max_length=1000)] | None = define_field(
        None, "Default: `[attention, ffn]`, with `cross_attention` between them after an encoder."
    )


class LayerSlice(Section):
    """Layers chosen as by a Python slice."""

    start: Integer | None = define_field(None, "The first layer. Default: 0.")
    stop: Integer | None = define_field(None, "The layer after the last. Default: the end.")
    every: Count = define_field(1, "The stride.")


def _parse_layer_selector(value: Any) -> list[int] | LayerSlice:
    if isinstance(value, dict | LayerSlice):
        return LayerSlice.model_validate(value)
    try:
        return [parse_integer(index) for index in (value if isinstance(value, list | tuple | range) else [value])]
    except ValueError as error:
        raise ValueError(f"{error}; layers are a list of indices, or a range as {{start: 1, stop: 5}}") from None


LAYER_SELECTOR_SCHEMAS: tuple[dict[str, Any], ...] = (
    {"type": "integer"},
    {"type": "array", "items": {"type": "integer"}, "minItems": 1},
    {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            name: {"type": ["integer", "null"], "description": field.description}
            for name, field in LayerSlice.model_fields.items()
        },
    },
)


class LayerSettings(SublayerSettings):
    position: Position = define_field(Position.model_construct(), "The position encoding.")
    norm: Norm = define_field(Norm.model_construct(), "Every norm, unless a step overrides it.")
    block: Block = define_field(Block.model_construct(), "The steps of a layer, and their wiring.")
    attention: Attention = define_field(Attention.model_construct(), "Self-attention.")
    ffn: Ffn = define_field(Ffn.model_construct(), "The feed-forward sublayer.")


class Override(LayerSettings):
    """Settings for some layers. Later overrides win."""

    layers: Annotated[
        list[int] | LayerSlice, *create_union_validator(_parse_layer_selector, *LAYER_SELECTOR_SCHEMAS)
    ] = Field(description="Indices from 0 (negative ones count from the end), or `{start, stop, every}`.")
    cross_attention: CrossAttention | None = define_field(None, "Attention over the encoder's output.")


class SharedLayers(Section):
    """Layers reuse fewer sets of parameters, named `layers.0` to `layers.<sets - 1>`."""

    short_form_key = "sets"

    sets: SmallCount = define_field(1, "Distinct sets of parameters.")
    pattern: Annotated[Literal["consecutive", "cycle"], create_choice_validator("consecutive", "cycle")] = define_field(
        "consecutive", "Layers use sets as 0 0 1 1, or as 0 1 0 1."
    )


class StackSettings(LayerSettings):
    vocab_size: Count | None = define_field(
        None, "Tokens. Without it the model is a bare stack: hidden states in and out."
    )
    d_model: Dimension | None = define_field(None, "The residual stream's width. Required.")
    n_layers: SmallCount | None = define_field(None, "Layers. Required.")
    max_positions: Count = define_field(2048, "The maximum sequence length, excluding padding.")
    embedding: Embedding = define_field(Embedding.model_construct(), "From token ids to the first hidden states.")
    final_norm: Flag | None = define_field(
        None, "Default: true, but false after `post` and `deepnorm` and in a bare stack."
    )
    shared_layers: SharedLayers | None = define_field(None, "A count of parameter sets, or `{sets, pattern}`.")
    overrides: Annotated[list[Override], Field(max_length=MAX_OVERRIDES)] = define_field(
        [], "Settings for some layers."
    )


class Encoder(StackSettings):
    """Makes the model an encoder-decoder. It is bidirectional, and inherits all but overrides and cross-attention."""

    own_tokens: Flag = define_field(False, "A token table of its own, even where the decoder's has the same shape.")


def parse_version(value: Any) -> int:
    if parse_number(value) != FORMAT_VERSION:
        raise ValueError(
            f"format version {format_value(value)} is unknown: this blockspec reads version {FORMAT_VERSION}"
        )
    return FORMAT_VERSION


class Fragment(StackSettings):
    """The contents of one file or one `--set`. Only the merged spec has to be complete."""

    blockspec: Annotated[Literal[1], BeforeValidator(parse_version)] = define_field(
        FORMAT_VERSION, "The format's version."
    )
    name: str = define_field("model", "Default: the file's stem.")
    description: str = define_field("", "Free text.")
    extends: str | None = define_field(None, "A built-in spec's name, or a path relative to this file.")
    causal: Flag = define_field(True, "Tokens see only earlier ones; false is bidirectional.")
    dropout: Annotated[float, Field(ge=0, lt=1), BeforeValidator(parse_number)] = define_field(
        0.0, "In training: on the embedding, on attention weights and on each branch."
    )
    cross_attention: CrossAttention | None = define_field(None, "Attention over the encoder's output.")
    head: Head = define_field(Head.model_construct(), "From the last hidden states to the output.")
    init: Init = define_field(Init.model_construct(), "Weight initialisation.")
    encoder: Encoder | None = define_field(None, "The encoder's settings, where they differ from the decoder's.")
