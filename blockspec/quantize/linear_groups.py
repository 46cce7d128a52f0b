"""The matrices that are quantised, grouped by the input that they share. The groups come from the traces."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from blockspec.ops import Trace, operations
from blockspec.ops.analysis import find_linear_groups, find_sole_consumer
from blockspec.ops.trace import Call, join_names
from blockspec.plan import Plan
from blockspec.quantize.formats import Format


@dataclass(frozen=True)
class LinearGroup:
    """Linear layers that share an input. Smoothing divides that input's channels, and multiplies their columns."""

    layer_names: tuple[str, ...]
    producer: str | None = None  # the norm or linear layer that absorbs the division; its output has no other use
    gain_offset: float = 0.0  # of the producer, if that is a norm
    heads: tuple[int, int] = (1, 1)  # the producer's head count, and how often the input repeats each head
    adds_to_stream: bool = False  # whether the output is added to the residual stream unchanged

    @property
    def matrix_names(self) -> list[str]:
        return [f"{name}.weight" for name in self.layer_names]

    def is_smoothed(self, matrix_format: Format) -> bool:
        """Return whether to smooth. Without a producer, only a per-row format justifies an extra Mul in the graph."""
        return self.producer is not None or matrix_format.block is None


UNSCALABLE = LinearGroup(())  # for a value that no parameter can rescale


def find_plan_linear_groups(plan: Plan) -> list[LinearGroup]:
    return [group for prefix, trace in plan.traces for group in _find_groups(trace, prefix, UNSCALABLE, False)]


def _find_groups(trace: Trace, prefix: str, input_source: LinearGroup, adds_to_stream: bool) -> Iterator[LinearGroup]:
    """Yield the groups in `trace`.

    `input_source` can rescale the trace's input. With `adds_to_stream`, the trace's output is added to the residual
    stream unchanged.
    """
    for index, calls in find_linear_groups(trace).items():
        names = tuple(join_names(prefix, call.operation.name) for call in calls)
        source = _find_scale_source(trace, prefix, index, input_source, len(calls))
        is_output = len(calls) == 1 and calls[0].outputs == trace.outputs and trace.count_uses(trace.outputs[0]) == 1
        yield replace(source, layer_names=names, adds_to_stream=adds_to_stream and is_output)
    for call in trace.calls:
        operation, name = call.operation, join_names(prefix, call.operation.name)
        if isinstance(operation, operations.RunSublayer):
            source = _find_scale_source(trace, prefix, call.inputs[0], UNSCALABLE)
            yield from _find_groups(operation.trace, name, source, _is_added_to_stream(trace, call))
        elif not isinstance(operation, operations.CustomNorm):
            for suffix, subtrace in operation.get_subtraces().items():
                yield from _find_groups(subtrace, join_names(name, suffix), UNSCALABLE, False)


def _find_scale_source(
    trace: Trace, prefix: str, index: int, input_source: LinearGroup, use_count: int = 1
) -> LinearGroup:
    """Find the producer whose parameters scale value `index` per channel and affect nothing else.

    Return UNSCALABLE if there is none, or if the value does not have exactly `use_count` uses.
    """
    if trace.count_uses(index) != use_count or index in trace.constants:
        return UNSCALABLE
    if (call := trace.producers.get(index)) is None:
        return input_source
    name = join_names(prefix, call.operation.name)
    match call.operation:
        case operations.Linear():
            return LinearGroup((), name)
        case operations.Normalize(weight=weight, gain_offset=gain_offset) if weight:
            return LinearGroup((), name, gain_offset)
        case operations.Arithmetic(operator="mul"):
            factors = [factor for factor in reversed(call.inputs) if trace.widths[factor] == trace.widths[index]]
            sources = (_find_scale_source(trace, prefix, factor, input_source) for factor in factors)
            return next((source for source in sources if source.producer), UNSCALABLE)
        case operations.Attend(clip=None, memory=memory, heads=heads, kv_heads=kv_heads):
            if memory is None:
                source = _find_scale_source(trace, prefix, call.inputs[2], input_source)
            else:
                source = _find_scale_source(memory, name, memory.outputs[1], UNSCALABLE)
            if source.producer and source.heads == UNSCALABLE.heads:
                return replace(source, heads=(kv_heads, heads // kv_heads))
    return UNSCALABLE


def _is_added_to_stream(trace: Trace, call: Call) -> bool:
    """Return whether the output of `call` is added unchanged to the layer's input or the previous step's result."""
    consumer = find_sole_consumer(trace, call.outputs[0])
    if consumer is None or consumer.operation != operations.Arithmetic("add"):
        return False
    skip = trace.producers.get(consumer.inputs[0])
    return skip is None or (isinstance(skip.operation, operations.Tap) and skip.operation.name.endswith(".stream"))


def get_head_matrix_name(plan: Plan) -> str | None:
    """Return the name of the LM head's matrix, or None for other heads, which are too small to quantise."""
    if plan.head.kind not in ("lm", "masked_lm"):
        return None
    return f"{plan.stack.token_table}.weight" if plan.head.tied else "head.weight"


def list_vocabulary_matrices(plan: Plan) -> list[str]:
    tables = [f"{stack.token_table}.weight" for stack in plan.stacks if stack.vocab_size is not None]
    return [name for name in dict.fromkeys([*tables, get_head_matrix_name(plan)]) if name]


def get_format_sharing_key(name: str) -> str:
    """Return a key that is equal for matrices that must share a format.

    Experts may be stacked into one tensor, with their gate and up matrices concatenated.
    """
    return re.sub(r"\.experts\.\d+\.(gate\.|up\.)?", ".experts.", name)
