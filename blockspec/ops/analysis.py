"""What optimisations read from a trace."""

from blockspec.ops.operations import Activate, Arithmetic, Attend, CustomNorm, Linear, PassThrough, Subtrace
from blockspec.ops.trace import Call, Trace, join_names


def find_linear_groups(trace: Trace) -> dict[int, list[Call]]:
    """The calls of linears that can be merged or quantised together, by the input that they share.

    A precise linear, or one with a single output, selects or gates, so it is left out.
    """
    groups: dict[int, list[Call]] = {}
    for call in trace.calls:
        if isinstance(linear := call.operation, Linear) and not linear.precise and linear.outputs > 1:
            groups.setdefault(call.inputs[0], []).append(call)
    return groups


def find_sole_consumer(trace: Trace, index: int) -> Call | None:
    """The one call that reads value `index`, past any that are the identity in inference."""
    while trace.count_uses(index) == 1 and trace.consumers[index]:
        (call,) = trace.consumers[index]
        if not isinstance(call.operation, PassThrough):
            return call
        index = call.outputs[0]
    return None


def find_query_linears(trace: Trace, prefix: str = "") -> set[str]:
    """The full names of the linears from which a sublayer's attention computes its queries."""
    names, query_values = set[str](), set[int]()
    for call in reversed(trace.calls):
        operation, name = call.operation, join_names(prefix, call.operation.name)
        if isinstance(operation, Subtrace):
            names |= find_query_linears(operation.trace, name)
        if isinstance(operation, Attend):
            query_values.add(call.inputs[0])
        elif query_values.intersection(call.outputs):
            query_values.update(call.inputs)
            names.update(key for key, inner in operation.walk(prefix) if isinstance(inner, Linear))
    return names


def may_produce_nan(trace: Trace) -> bool:
    """Whether a sublayer could feed attention a NaN for a token whose input is zero, as in 0/0 or log 0."""
    return len(trace.find_operations(Attend)) > 1 or any(
        isinstance(operation, Activate | CustomNorm)
        or (isinstance(operation, Arithmetic) and operation.operator == "truediv")
        for _, operation in trace.walk()
    )
