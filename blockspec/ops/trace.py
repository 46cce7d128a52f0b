"""A trace: the operations that one `forward` recorded, in order."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar


def join_names(*names: str) -> str:
    """Join the non-empty `names` with dots."""
    return ".".join([name for name in names if name])


@dataclass(frozen=True)
class Parameter:
    """A tensor whose initial values are normally distributed, or constant where `std` is 0."""

    shape: tuple[int, ...]
    std: float = 0.0
    mean: float = 0.0
    trainable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class State:
    """What an operation keeps of a row's earlier tokens, in the dtype of its activations.

    A state that grows has `shape` for each token, and is rolled back by truncation. A fixed one has `shape` for the
    whole row, and is rolled back from a snapshot.
    """

    name: str
    shape: tuple[int, ...]
    grows: bool


@dataclass(frozen=True)
class Operation:
    """One operator with its static settings. A back end implements it in the method that `kind` names."""

    kind: ClassVar[str]
    mixes_tokens: ClassVar[bool] = False
    saves_inputs: ClassVar[bool] = True  # for the backward pass

    name: str = field(default="", kw_only=True)  # the prefix of its parameters' names

    def get_parameters(self) -> Mapping[str, Parameter]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Parameter)}

    def get_subtraces(self) -> Mapping[str, "Trace"]:
        """The traces that it runs, by the prefix of their parameters' names."""
        return {}

    def get_operations(self) -> tuple["Operation", ...]:
        """The single operations that it applies to values of its own, such as attention's QK norms."""
        return ()

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Operation"]]:
        """This operation and all that it contains, with their full names."""
        name = join_names(prefix, self.name)
        yield name, self
        for operation in self.get_operations():
            yield from operation.walk(name)
        for suffix, trace in self.get_subtraces().items():
            yield from trace.walk(join_names(name, suffix))

    @property
    def size(self) -> int:
        """The count of trainable values, those of all that it contains included."""
        own = sum(parameter.size for parameter in self.get_parameters().values() if parameter.trainable)
        nested = sum(operation.size for operation in self.get_operations())
        return own + nested + sum(trace.size for trace in self.get_subtraces().values())

    def get_states(self) -> tuple[State, ...]:
        return ()

    def count_flops(self) -> int:
        """FLOPs of products for each token, at two for each multiply-add. Attention scores are counted apart."""
        return sum(trace.flops for trace in self.get_subtraces().values())

    def count_saved_values(self) -> int:
        """Values for each token that the backward pass keeps, besides this operation's inputs."""
        return sum(trace.saved_values for trace in self.get_subtraces().values())


@dataclass(frozen=True)
class Call:
    """Values are numbered: a trace's inputs first, then each call's outputs."""

    operation: Operation
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    last_uses: tuple[int, ...] = field(default=(), compare=False)  # the values that no later call reads

    @cached_property
    def mixes_tokens(self) -> bool:
        subtraces = self.operation.get_subtraces().values()
        return self.operation.mixes_tokens or any(trace.mixes_tokens for trace in subtraces)


@dataclass(frozen=True)
class Trace:
    calls: tuple[Call, ...]
    outputs: tuple[int, ...]
    widths: tuple[int, ...]  # the last axis of each value
    constants: frozenset[int]  # the values that depend on parameters alone, and so have no token axis

    def replay[Value](self, run: Callable[[Call, list[Value]], Sequence[Value]], *inputs: Value) -> list[Value]:
        """Compute the outputs from `inputs`, with `run` computing each call. A value is dropped after its last use."""
        values = dict(enumerate(inputs))
        for call in self.calls:
            values.update(zip(call.outputs, run(call, [values[index] for index in call.inputs]), strict=True))
            for index in call.last_uses:
                del values[index]
        return [values[index] for index in self.outputs]

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Operation]]:
        """Every operation, those of subtraces included, with its full name."""
        for call in self.calls:
            yield from call.operation.walk(prefix)

    def find_operations[Kind: Operation](self, kind: type[Kind], prefix: str = "") -> dict[str, Kind]:
        """The operations of one `kind`, by full name."""
        if kind not in self._operations_by_kind:
            self._operations_by_kind[kind] = [entry for entry in self.walk() if isinstance(entry[1], kind)]
        return {join_names(prefix, name): operation for name, operation in self._operations_by_kind[kind]}

    @cached_property
    def _operations_by_kind(self) -> dict[type, list[tuple[str, Any]]]:
        return {}

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {
            join_names(name, suffix): parameter
            for name, operation in self.walk()
            for suffix, parameter in operation.get_parameters().items()
        }

    @cached_property
    def size(self) -> int:
        return sum(call.operation.size for call in self.calls)

    @cached_property
    def flops(self) -> int:
        return sum(call.operation.count_flops() for call in self.calls)

    @cached_property
    def saved_values(self) -> int:
        saved = {index for call in self.calls if call.operation.saves_inputs for index in call.inputs} - self.constants
        nested = sum(call.operation.count_saved_values() for call in self.calls)
        return nested + sum(self.widths[index] for index in saved)

    @cached_property
    def mixes_tokens(self) -> bool:
        return any(call.mixes_tokens for call in self.calls)

    @cached_property
    def producers(self) -> dict[int, Call]:
        return {index: call for call in self.calls for index in call.outputs}

    @cached_property
    def consumers(self) -> dict[int, list[Call]]:
        """For each value, one entry for each time that a call reads it."""
        consumers: dict[int, list[Call]] = {index: [] for index in range(len(self.widths))}
        for call in self.calls:
            for index in call.inputs:
                consumers[index].append(call)
        return consumers

    def count_uses(self, index: int) -> int:
        return len(self.consumers[index]) + self.outputs.count(index)

    @cached_property
    def mixer_inputs(self) -> frozenset[int]:
        """The values that a token-mixing call depends on, which are therefore needed for every token."""
        needed: set[int] = set()
        for call in reversed(self.calls):
            if call.mixes_tokens or needed.intersection(call.outputs):
                needed.update(call.inputs)
        return frozenset(needed)
