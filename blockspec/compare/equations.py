"""Format a Plan as equations. `x` is the residual stream, and `h` is a sublayer's input."""

from blockspec.compare.expressions import EquationOps, Expression
from blockspec.layers.head import OutputLayer
from blockspec.layers.residual import Branch
from blockspec.ops.operations import CustomNorm
from blockspec.plan import Plan
from blockspec.plan.structure import Layer, Stack


def get_symbol(layer: Layer, branch: Branch) -> str:
    """Return the function name of `branch` in equations, such as `Attn` or `FFN2`."""
    return layer.summarize(branch).symbol + branch.name.removeprefix(branch.kind).removeprefix("_")


def format_wiring(layer: Layer) -> list[str]:
    """Return the equations by which the steps of `layer` update the residual stream."""
    ops = EquationOps({branch.name: get_symbol(layer, branch) for branch in layer.branches}, shared_name="h")
    ops.replay(layer.trace, Expression("x"))
    return ops.lines


def format_definitions(layer: Layer) -> list[str]:
    """Return the equations that define each sublayer and plug-in norm of `layer`."""
    ops = EquationOps()
    for branch in layer.branches:
        ops.define_function(get_symbol(layer, branch), layer.sublayer_traces[branch.name])
        if width := branch.learned_scale_width:
            ops.lines.append(f"  λ is learned{' for each channel' * (width > 1)}, from {branch.scale:.4g}")
    for label, norm in {norm.label: norm for norm in layer.trace.find_operations(CustomNorm).values()}.items():
        ops.define_function(label, norm.trace)
    return ops.lines


def format_input(stack: Stack) -> list[str]:
    return [f"x = {EquationOps().replay(stack.embedding_trace, Expression('input'))[0]}"]


def format_output(plan: Plan, stack: Stack) -> list[str]:
    ops, head = EquationOps(), plan.head
    (x,) = ops.replay(stack.final_trace, Expression("x"))
    if stack is plan.encoder:
        return [f"memory = {x}"]
    (x,) = ops.replay(plan.features_trace, Expression(_format_pooling(head, x.text)) if head.pool else x)
    return [*ops.lines, f"{head.output_name} = {ops.replay(plan.output_trace, x)[0]}"]


def _format_pooling(head: OutputLayer, x: str) -> str:
    conditions = {
        "after the prompt": head.skip_prompt,
        f"where id = {head.pool_token}": head.pool_token is not None,
        f"where id ≠ {head.pool_skip_token}": head.pool_skip_token is not None,
    }
    x = " ".join([x, *(condition for condition, applies in conditions.items() if applies)])
    terms = [f"{mode}_token({x})" if mode in ("first", "last") else f"{mode}({x})" for mode in head.pool_modes]
    return terms[0] if len(terms) == 1 else f"concat({', '.join(terms)})"
