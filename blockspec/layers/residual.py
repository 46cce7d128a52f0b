"""The residual formula, which arranges sublayers and norms into a layer."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from blockspec.fields import Flag, Scale, Section, create_choice_validator, define_field
from blockspec.layers.norm import Norm
from blockspec.layers.sublayer import Sublayer
from blockspec.ops import Symbol
from blockspec.ops.context import Initializer, PositionResolver
from blockspec.ops.operations import CastToStream, Dropout, Tap
from blockspec.ops.shape_ops import ShapeOps

PLACEMENTS = ("pre", "post", "sandwich", "output", "deepnorm", "none")
Placement = Annotated[
    Literal["pre", "post", "sandwich", "output", "deepnorm", "none"], create_choice_validator(*PLACEMENTS)
]


class BranchScale(Section):
    """Multiplies a sublayer's output: a constant, or `{learned: true, init: 0}`."""

    short_form_key = "init"

    learned: Flag = define_field(False, "Train the scale (ReZero).")
    init: Scale = define_field(1.0, "The scale, or its first value if learned.")
    per_channel: Flag = define_field(False, "Learned: one scale for each channel (LayerScale).")

    @classmethod
    def expand_short_form(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"learned": False, "init": data}

    def to_short_form(self, written: dict[str, Any]) -> Any:
        return self.init if written == {"learned": False, "init": self.init} else written


class Wiring(Section):
    """x = norm_after(skip_scale * x + sum of branch_scale * norm_out(f(norm_in(x))))."""

    norm_placement: Placement = define_field("pre", "Which of the formula's three norms exist.")
    branch_scale: BranchScale = define_field(BranchScale.model_construct(), "A scale, or `{learned: true, init: 0}`.")
    skip_scale: Scale | None = define_field(None, "Multiplies the skip path. Default: 1, or alpha under `deepnorm`.")
    skip_normed: Flag = define_field(False, "The skip path carries norm_in(x), not x.")


@dataclass(frozen=True)
class Branch:
    """scale * norm_out(sublayer(norm_in(x))). The fields that are not compared show in the layer's trace."""

    name: str  # attention, ffn_2, ...
    kind: str
    sublayer: Sublayer = field(compare=False)
    norm: Norm = field(compare=False)  # the default for the sublayer's own norms
    norm_in: Norm | None = field(
        compare=False
    )  # only in a parallel group with separate norms; otherwise the step has it
    norm_out: Norm | None = field(compare=False)
    scale: float  # the initial value, if it is learned
    learned_scale_width: int | None
    initializer: Initializer = field(compare=False)
    resolve_positions: PositionResolver | None = field(compare=False)

    def forward(self, ops: ShapeOps, x: Symbol) -> Symbol:
        x = _apply_norm(ops, x, f"{self.name}.norm_in", self.norm_in)
        context = {"norm": self.norm, "initializer": self.initializer, "resolve_positions": self.resolve_positions}
        y = ops.run_sublayer(x, self.name, self.sublayer.forward, **context)
        y = ops.apply_operation(CastToStream(), _apply_norm(ops, y, f"{self.name}.norm_out", self.norm_out))
        if self.learned_scale_width:
            y = ops.get_parameter(f"{self.name}.branch_scale", (self.learned_scale_width,), init=self.scale) * y
        else:
            y = y * self.scale
        return ops.apply_operation(Tap(name=f"{self.name}.output"), ops.apply_operation(Dropout(), y))


@dataclass(frozen=True)
class ResidualStep:
    """norm_after(skip_scale * x + the sum of the branches at norm_in(x))."""

    name: str  # its one branch's, or parallel, parallel_2, ...
    placement: str = field(compare=False)  # the word for which norms exist
    norm_in: Norm | None = field(compare=False)
    branches: tuple[Branch, ...]
    skip_scale: float
    skip_normed: bool
    norm_after: Norm | None = field(compare=False)

    def forward(self, ops: ShapeOps, x: Symbol) -> Symbol:
        normed = _apply_norm(ops, x, f"{self.name}.norm_in", self.norm_in)
        terms = [branch.forward(ops, normed) for branch in self.branches]
        if self.skip_scale:
            terms.insert(0, (normed if self.skip_normed else x) * self.skip_scale)
        x = ops.apply_operation(Tap(name=f"{self.name}.sum"), sum(terms[1:], terms[0]))
        x = _apply_norm(ops, x, f"{self.name}.norm_after", self.norm_after)
        return ops.apply_operation(Tap(name=f"{self.name}.stream"), x)


def _apply_norm(ops: ShapeOps, x: Symbol, name: str, norm: Norm | None) -> Symbol:
    return x if norm is None else ops.normalize(x, name, norm)
