"""From token ids to the first hidden states."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from blockspec.fields import (
    Dimension,
    Flag,
    Index,
    Scale,
    Section,
    create_choice_validator,
    define_field,
    resolve_scale,
)
from blockspec.layers.norm import Norm
from blockspec.layers.position import Position, compute_frequencies
from blockspec.ops import Symbol
from blockspec.ops.operations import Dropout, Lookup, Sinusoid, Tap
from blockspec.ops.shape_ops import ShapeOps


class Embedding(Section):
    """From token ids to the first hidden states."""

    scale: Scale = define_field(1.0, "Multiplies the token vectors.")
    norm: Flag = define_field(False, "A norm after positions and token types are added.")
    token_types: Index = define_field(0, "Rows of a table of segment vectors.")
    width: Dimension | None = define_field(
        None, "The table's width, projected to d_model. Default: d_model, not projected."
    )
    project: Annotated[Literal["first", "last"], create_choice_validator("first", "last")] = define_field(
        "last", "With `width`: project the token vectors `first`, or `last`, after positions and the norm."
    )
    projection_bias: Flag = define_field(True, "With `width`: a bias on the projection.")


@dataclass(frozen=True)
class InputLayer:
    """A stack's embedding, resolved. A bare stack has no `vocab_size`, and its input is hidden states."""

    vocab_size: int | None
    owns_tokens: bool  # false in a bare stack, and in an encoder that reads the decoder's table
    scale: float
    position_count: int | None  # of learned positions
    position_offset: int
    skip_token: int | None
    sinusoid: Sinusoid | None
    token_types: int
    norm: Norm | None = field(compare=False)
    narrow_width: int | None  # the token table's width, if it is projected to d_model
    project_first: bool
    projection_bias: bool

    @classmethod
    def resolve(
        cls,
        settings: Embedding,
        position: Position | None,
        norm: Norm,
        *,
        vocab_size: int | None,
        owns_tokens: bool,
        d_model: int,
        max_positions: int,
    ) -> "InputLayer":
        project_first = settings.width is not None and settings.project == "first"
        learned = position if position and position.type == "learned" else None
        sinusoid = None
        if position and position.type == "sinusoidal":
            frequencies = compute_frequencies(position.theta, d_model if project_first else settings.width or d_model)
            sinusoid = Sinusoid(frequencies, position.layout != "split", position.theta)
        return cls(
            vocab_size=vocab_size,
            owns_tokens=owns_tokens,
            scale=resolve_scale(settings.scale, d_model),
            position_count=max_positions if learned else None,
            position_offset=learned.offset if learned else 0,
            skip_token=learned.skip_token if learned else None,
            sinusoid=sinusoid,
            token_types=settings.token_types,
            norm=norm if settings.norm else None,
            narrow_width=settings.width,
            project_first=project_first,
            projection_bias=settings.width is not None and settings.projection_bias,
        )

    def forward(self, ops: ShapeOps, x: Symbol) -> Symbol:
        d_model, create_table = ops.context.d_model, ops.context.initializer.create_table

        def project(x: Symbol) -> Symbol:
            return ops.linear(x, "projection", d_model, self.projection_bias) if self.narrow_width else x

        if self.vocab_size is not None:
            width = self.narrow_width or d_model
            table = create_table(self.vocab_size, width) if self.owns_tokens else None
            x = ops.apply_operation(Lookup(table, name="tokens"), x, width=width)
        x = project(x * self.scale) if self.project_first else x * self.scale
        if self.token_types:
            lookup = Lookup(create_table(self.token_types, x.width), name="token_types")
            x = x + ops.apply_operation(lookup, width=x.width)
        if self.position_count:
            table = create_table(self.position_count + self.position_offset, x.width)
            x = x + ops.apply_operation(Lookup(table, self.position_offset, name="positions"), width=x.width)
        if self.sinusoid:
            x = x + ops.apply_operation(self.sinusoid, width=x.width)
        x = ops.normalize(x, "norm", self.norm) if self.norm else x
        x = ops.apply_operation(Dropout(), x if self.project_first else project(x))
        return ops.apply_operation(Tap(name="stream"), x)
