"""EquationOps: replays a trace as equations."""

import itertools
import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from blockspec.ops import Trace, operations
from blockspec.ops.operations import ACTIVATION_LABELS
from blockspec.ops.positions import Alibi
from blockspec.ops.trace import Call


class Precedence(IntEnum):
    SUM = 0
    ELEMENTWISE = 1  # a ⊙ b, a/b
    PRODUCT = 2  # W·a
    ATOM = 3


@dataclass(frozen=True)
class Expression:
    text: str
    precedence: Precedence = Precedence.ATOM

    def __str__(self) -> str:
        return self.text

    def parenthesize(self, precedence: Precedence) -> str:
        """Return the text, in parentheses if it binds less tightly than `precedence`."""
        return self.text if self.precedence >= precedence else f"({self.text})"


def apply_function(name: str, *arguments: object) -> Expression:
    return Expression(f"{name}({', '.join(map(str, arguments))})")


def scale_expression(factor: float | str, x: Expression) -> Expression:
    if factor == 1:
        return x
    return Expression(
        f"{factor if isinstance(factor, str) else f'{factor:.4g}'}·{x.parenthesize(Precedence.PRODUCT)}",
        Precedence.PRODUCT,
    )


def add_term(x: Expression, term: object, sign: str = "+") -> Expression:
    return Expression(f"{x} {sign} {term}", Precedence.SUM)


def _apply_matrix(matrix: str, x: Expression, has_bias: bool) -> Expression:
    return add_term(scale_expression(matrix, x), "b") if has_bias else scale_expression(matrix, x)


@dataclass
class EquationOps:
    """`lines` collects the definitions of intermediate variables, and `notes` collects dimensions."""

    symbols: dict[str, str] = field(default_factory=dict)  # function symbol by sublayer name
    shared_name: str | None = None  # variable name for all reused values; None gives each a unique name
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def replay(self, trace: Trace, x: Expression) -> list[Expression]:
        def run_call(call: Call, inputs: list[Expression]) -> list[Expression]:
            operation = call.operation
            result = getattr(self, operation.kind)(operation, *inputs)
            if isinstance(result, list):
                return result
            if trace.count_uses(call.outputs[0]) > 1 and not result.text.isidentifier():
                if self.shared_name:
                    return [self.define(self.shared_name, result)]
                return [self.define_unique(operation.name.replace(".", "_") or f"t{len(self.lines) + 1}", result)]
            return [result]

        return trace.replay(run_call, x)

    def define(self, name: str, x: Expression) -> Expression:
        if x.text != name:
            self.lines.append(f"{name} = {x}")
        return Expression(name)

    def define_unique(self, name: str, x: Expression) -> Expression:
        """Define `x` as `name`, with a numeric suffix if that already names another value."""
        defined = {line.partition(" = ")[0] for line in self.lines} - {x.text}
        candidates = (f"{name}{index}" for index in itertools.count(2))
        return self.define(next(filter(lambda key: key not in defined, itertools.chain([name], candidates))), x)

    def define_function(self, name: str, trace: Trace) -> None:
        inner = EquationOps()
        (result,) = inner.replay(trace, Expression("h"))
        self.lines += [f"{name}(h) = {result}", *(f"  {line}" for line in inner.lines + inner.notes)]

    def apply_arithmetic(
        self, operation: operations.Arithmetic, x: Expression, other: Expression | None = None
    ) -> Expression:
        if operation.operator == "mul" and (other is None or x.text == "λ"):
            return scale_expression(operation.scalar or 0, x) if other is None else scale_expression("λ", other)
        other = other or Expression(f"{operation.scalar:g}")
        left, right = (other, x) if operation.is_scalar_first else (x, other)
        if operation.operator in ("add", "sub"):
            is_sum = operation.operator == "add"
            return add_term(
                left, right if is_sum else right.parenthesize(Precedence.ELEMENTWISE), "+" if is_sum else "−"
            )
        symbol, precedence = (" ⊙ ", Precedence.ELEMENTWISE) if operation.operator == "mul" else ("/", Precedence.ATOM)
        return Expression(
            f"{left.parenthesize(Precedence.ELEMENTWISE)}{symbol}{right.parenthesize(precedence)}",
            Precedence.ELEMENTWISE,
        )

    def activate(self, operation: operations.Activate, x: Expression) -> Expression:
        label = ACTIVATION_LABELS[operation.function] if operation.slope == 1 else f"Swish_{operation.slope:g}"
        return apply_function(label, x)

    def clip(self, operation: operations.Clip, x: Expression) -> Expression:
        low, high = operation.low, operation.high
        if low is None or high is None:
            return apply_function("min" if low is None else "max", x, f"{high if low is None else low:g}")
        return apply_function("clip", x, f"±{high:g}" if low == -high else f"{low:g}, {high:g}")

    def average(self, operation: operations.Mean, x: Expression) -> Expression:
        return apply_function("mean", x)

    def split(self, operation: operations.Split, x: Expression) -> list[Expression]:
        names = [f"t{len(self.lines) + 1}_{index + 1}" for index in range(len(operation.widths))]
        self.lines.append(f"[{', '.join(names)}] = {x}, {' and '.join(map(str, operation.widths))} wide")
        return [Expression(name) for name in names]

    def concat(self, operation: operations.Concat, *tensors: Expression) -> Expression:
        return Expression(f"[{', '.join(map(str, tensors))}]")

    def get_parameter(self, operation: operations.GetParameter) -> Expression:
        return Expression("λ" if operation.name.endswith(".branch_scale") else operation.name)

    def linear(self, operation: operations.Linear, x: Expression) -> Expression:
        if operation.is_output and not self.notes:
            self.notes.append(f"width {operation.inputs:,}")
        return _apply_matrix(f"W_{operation.name.replace('.', '_')}", x, operation.bias is not None)

    def normalize(self, operation: operations.NormOperation | None, x: Expression) -> Expression:
        if isinstance(operation, operations.Normalize):
            return apply_function("RMS" if operation.rms else "LN", x)
        return x if operation is None else apply_function(operation.label, x)

    def normalize_length(self, operation: operations.UnitNormalize, x: Expression) -> Expression:
        return apply_function("unit", x)

    def call(self, operation: operations.Subtrace, x: Expression) -> Expression:
        if not operation.name.isidentifier():  # an element of a module list
            return self.replay(operation.trace, self.define("v", x))[0]
        self.define_function(name := operation.name.title(), operation.trace)
        return apply_function(name, x)

    def run_sublayer(self, operation: operations.RunSublayer, x: Expression) -> Expression:
        return apply_function(self.symbols[operation.name], x)

    def attend(self, attend: operations.Attend, q: Expression, *keys_and_values: Expression) -> Expression:
        def clip(x: Expression) -> Expression:
            return x if attend.clip is None else apply_function("clip", x, f"±{attend.clip:g}")

        def prepare_heads(x: Expression, norm: operations.NormOperation | None) -> Expression:
            x = clip(x if attend.norm_after_rotary else self.normalize(norm, x))
            x = apply_function("RoPE", x) if attend.rotary else x
            return self.normalize(norm, x) if attend.norm_after_rotary else x

        k, v = keys_and_values if attend.memory is None else self.replay(attend.memory, Expression("memory"))
        q, pattern, rotary = prepare_heads(q, attend.q_norm), attend.pattern, attend.rotary
        if attend.temperature:
            step, strength = attend.temperature
            q = scale_expression(f"(1 + {strength:g}·ln(1 + ⌊(i + 1)/{step}⌋))", q)
        values = {"q": q, "k": prepare_heads(k, attend.k_norm), "v": clip(v)}
        q, k, v = (self.define_unique(name, value) for name, value in values.items())
        product = f"{q}·{k}ᵀ"

        has_default_scale = attend.scale == 1 / math.sqrt(attend.head_dim)
        scores = (
            f"{product}/√{attend.head_dim}"
            if has_default_scale
            else str(scale_expression(attend.scale, Expression(product)))
        )
        scores = scores if attend.softcap is None else f"{attend.softcap:g}·tanh({scores}/{attend.softcap:g})"
        if pattern.bias:
            scores += " − slope·|i − j|" if isinstance(pattern.bias, Alibi) else " + B[bucket(j − i)]"
        mask = ", ".join([*(["causal"] if pattern.causal else []), *pattern.describe_limits()])
        notes = [f"{attend.describe_heads()}, {attend.head_dim} wide", *([f"mask: {mask}"] if mask else [])]
        if rotary:
            channel_note = f" on {rotary.width} channels" if rotary.width < attend.head_dim else ""
            notes.append(
                f"RoPE θ {rotary.theta:,.10g}{channel_note}{f', {rotary.scaling} scaling' if rotary.scaling else ''}"
            )
        self.notes.append("; ".join(notes))
        arguments = f"{scores}{' + mask' if mask else ''}{', sink' if attend.sinks else ''}"
        return Expression(f"softmax({arguments})·{v}", Precedence.ELEMENTWISE)

    def convolve(self, operation: operations.CausalConv, x: Expression) -> Expression:
        y = apply_function(f"Conv{operation.kernel_size}", x)
        return add_term(y, "b") if operation.bias else y

    def run_experts(self, mixture: operations.RunExperts, x: Expression, logits: Expression) -> Expression:
        ranking = "s + offset" if mixture.selection_bias else "s"
        groups = f", within the best {mixture.active_groups} of {mixture.groups} groups" if mixture.groups > 1 else ""
        self.lines.append(
            f"e runs over the {mixture.active} of {mixture.count} experts with the highest {ranking}{groups}"
        )
        self.define("s", apply_function("sigmoid" if mixture.sigmoid else "softmax", logits))
        self.define("w_e", scale_expression(mixture.scale, Expression("s_e/Σ s" if mixture.renormalize else "s_e")))
        self.define_function("Expert", mixture.expert)
        term = f"Expert_e({scale_expression('w_e', x)})" if mixture.weight_input else f"w_e·Expert_e({x})"
        return Expression(f"Σ {term}", Precedence.SUM)

    def look_up(self, operation: operations.Lookup, *ids: Expression) -> Expression:
        offset = f" + {operation.offset}" if operation.offset else ""
        tables = {"tokens": "E[token]", "token_types": "T[token type]", "positions": f"P[position{offset}]"}
        return Expression(tables[operation.name])

    def encode_positions(self, operation: operations.Sinusoid) -> Expression:
        return apply_function("sinusoid", "position")

    def compute_logits(self, operation: operations.Logits, x: Expression) -> Expression:
        return _apply_matrix("W_head" if operation.weight else "E", x, operation.bias is not None)

    def tap(self, operation: operations.Tap, x: Expression) -> Expression:
        if self.symbols and operation.name.endswith(".stream"):
            return self.define("x", x)
        return x

    def _pass_through(self, operation: Any, x: Expression) -> Expression:
        return x

    run_custom_norm = normalize
    drop_out = cast_to_stream = repeat = _pass_through  # the equations leave broadcasting implicit
