"""A graph's inputs and outputs for the state of its operations: caches, and the encoder's keys and values."""

from collections.abc import Iterator

from blockspec.ops.operations import Attend, Mixer
from blockspec.ops.trace import State
from blockspec_onnx.graph import Graph, Value
from blockspec_onnx.job import Job

BATCH_AXIS = "batch_size"

type States = dict[str, tuple[Value, ...]]  # by the name of the operation


def _list_states(job: Job, cross: bool) -> Iterator[tuple[str, int, tuple[State, ...]]]:
    """Yield each stateful operation's name, its index among operations with the same state names, and its states."""
    counts: dict[str, int] = {}
    for name, operation in job.plan.stack.find_operations(Mixer).items():
        if (states := operation.get_states()) and cross == (isinstance(operation, Attend) and operation.pattern.cross):
            counts[states[0].name] = index = counts.get(states[0].name, -1) + 1
            yield name, index, states


def _get_shape(state: State, length: str) -> tuple[int | str, ...]:
    return (BATCH_AXIS, state.shape[0], length, *state.shape[1:]) if state.grows else (BATCH_AXIS, *state.shape)


def _get_name(state: State, index: int, prefix: str) -> str:
    """As `past_key_values.0.key` and `present.0.key`, or for a fixed state, `past_conv.0` and `present_conv.0`."""
    return f"{prefix}.{index}.{state.name}" if state.grows else f"{prefix.partition('_')[0]}_{state.name}.{index}"


def add_state_inputs(job: Job, graph: Graph, prefix: str, length: str) -> States:
    """`prefix` is past_key_values or cross, and `length` names the token axis."""
    return {
        name: tuple(
            graph.add_input(_get_name(state, index, prefix), job.get_dtype(name), *_get_shape(state, length))
            for state in states
        )
        for name, index, states in _list_states(job, prefix == "cross")
    }


def add_state_outputs(job: Job, graph: Graph, prefix: str, length: str, values: States) -> None:
    """`prefix` is present or cross."""
    for name, index, states in _list_states(job, prefix == "cross"):
        for state, value in zip(states, values[name], strict=True):
            graph.add_output(_get_name(state, index, prefix), value, *_get_shape(state, length))
