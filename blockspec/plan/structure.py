"""The Plan: a model's layers with every default resolved, and their traces."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property

from blockspec.layers.embedding import InputLayer
from blockspec.layers.head import OutputLayer
from blockspec.layers.norm import Norm
from blockspec.layers.residual import Branch, ResidualStep
from blockspec.layers.sublayer import Summary
from blockspec.ops import Parameter, Trace
from blockspec.ops.operations import Attend, RunExperts, RunSublayer
from blockspec.ops.trace import Operation, State, join_names
from blockspec.plan.interface import HeadInterface, ModelInterface, StackInterface


@dataclass(frozen=True)
class Layer:
    """`trace` is the computation, and `steps` its structure, for reports."""

    steps: tuple[ResidualStep, ...]
    trace: Trace

    @property
    def branches(self) -> list[Branch]:
        return [branch for step in self.steps for branch in step.branches]

    @cached_property
    def sublayer_traces(self) -> dict[str, Trace]:
        """Each sublayer's trace, by branch name."""
        operations = (call.operation for call in self.trace.calls)
        return {operation.name: operation.trace for operation in operations if isinstance(operation, RunSublayer)}

    def summarize(self, branch: Branch) -> Summary:
        return branch.sublayer.summarize(branch.kind, self.sublayer_traces[branch.name])


@dataclass(frozen=True)
class Stack:
    prefix: str  # "" or "encoder."
    vocab_size: int | None
    d_model: int
    max_positions: int
    causal: bool
    embedding: InputLayer
    embedding_trace: Trace
    bias_tables: tuple[tuple[str, Parameter], ...]  # of relative positions, which the layers share
    layers: tuple[Layer, ...]  # equal layers are usually the same object
    owners: tuple[int, ...]  # layer i uses the parameters named layers.<owners[i]>
    final_norm: Norm | None = field(compare=False)
    final_trace: Trace

    @cached_property
    def traces(self) -> list[tuple[str, Trace]]:
        """Each trace that has parameters of its own, with the prefix of their names."""
        layers = {f"layers.{owner}": layer.trace for owner, layer in zip(self.owners, self.layers, strict=True)}
        traces = {"embedding": self.embedding_trace, **layers, "": self.final_trace}
        return [(f"{self.prefix}{name}".removesuffix("."), trace) for name, trace in traces.items()]

    @cached_property
    def distinct_layers(self) -> list[Layer]:
        return list({id(layer): layer for layer in self.layers}.values())

    @property
    def token_table(self) -> str:
        return f"{self.prefix if self.embedding.owns_tokens else ''}embedding.tokens"

    def iterate_branches(self) -> Iterator[tuple[str, Trace]]:
        """Every sublayer's trace in order of use, named by its depth, as `layers.3.attention`."""
        for depth, layer in enumerate(self.layers):
            for name, trace in layer.sublayer_traces.items():
                yield f"{self.prefix}layers.{depth}.{name}", trace

    def find_operations[Kind: Operation](self, kind: type[Kind]) -> dict[str, Kind]:
        """Every use of a `kind` of operation in the layers, in order, named by its depth."""
        return {
            name: operation
            for depth, layer in enumerate(self.layers)
            for name, operation in layer.trace.find_operations(kind, f"{self.prefix}layers.{depth}").items()
        }

    @cached_property
    def attentions(self) -> list[Attend]:
        """The attention operations of the distinct layers."""
        return [attend for layer in self.distinct_layers for attend in layer.trace.find_operations(Attend).values()]

    @cached_property
    def interface(self) -> StackInterface:
        embedding, attentions = self.embedding, self.attentions
        states = {id(layer): _list_self_states(layer.trace) for layer in self.distinct_layers}
        cache_sizes = {
            key: sum(math.prod(state.shape) for state in layer_states if state.grows)
            for key, layer_states in states.items()
        }
        has_added_positions = bool(embedding.position_count or embedding.sinusoid)
        return StackInterface(
            prefix=self.prefix,
            vocab_size=self.vocab_size,
            d_model=self.d_model,
            max_positions=self.max_positions,
            token_types=embedding.token_types,
            skip_token=embedding.skip_token,
            owns_tokens=embedding.owns_tokens,
            reads_positions=has_added_positions or any(attend.rotary or attend.temperature for attend in attentions),
            attention_limits=tuple(sorted({limit for attend in attentions for limit in attend.get_limits()})),
            rope_switches=tuple(
                sorted({attend.rotary.switch for attend in attentions if attend.rotary and attend.rotary.switch})
            ),
            cache_values_per_token=sum(cache_sizes[id(layer)] for layer in self.layers),
            has_fixed_state=any(not state.grows for layer_states in states.values() for state in layer_states),
        )


def _list_self_states(trace: Trace) -> list[State]:
    """Return the states in `trace`, excluding those of cross-attention."""
    operations = (
        operation for _, operation in trace.walk() if not (isinstance(operation, Attend) and operation.memory)
    )
    return [state for operation in operations for state in operation.get_states()]


@dataclass(frozen=True)
class Plan:
    """A resolved model. Equivalent specs give equal Plans."""

    name: str = field(compare=False)
    description: str = field(compare=False)
    encoder: Stack | None
    stack: Stack  # the decoder, where there is an encoder
    head: OutputLayer
    features_trace: Trace  # of the head, after pooling
    output_trace: Trace
    dropout: float
    init: str = field(compare=False)  # the name of the initialiser that set the parameters' `std`

    @property
    def stacks(self) -> list[Stack]:
        return [self.encoder, self.stack] if self.encoder else [self.stack]

    @property
    def traces(self) -> list[tuple[str, Trace]]:
        """Each trace that has parameters of its own, with the prefix of their names."""
        head_traces = [("head", self.features_trace), ("head", self.output_trace)]
        return [*(entry for stack in self.stacks for entry in stack.traces), *head_traces]

    @property
    def bias_tables(self) -> dict[str, Parameter]:
        return {f"{stack.prefix}{name}.weight": table for stack in self.stacks for name, table in stack.bias_tables}

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The parameter table: the names and shapes of `state_dict()` and of checkpoints."""
        return {
            join_names(prefix, name): parameter
            for prefix, trace in self.traces
            for name, parameter in trace.parameters.items()
        } | self.bias_tables

    @cached_property
    def size(self) -> int:
        """The number of trainable values. Tied and shared parameters count once."""
        return sum(trace.size for _, trace in self.traces) + sum(table.size for table in self.bias_tables.values())

    @cached_property
    def mixtures(self) -> list[RunExperts]:
        """The mixtures of the distinct layers."""
        traces = (layer.trace for stack in self.stacks for layer in stack.distinct_layers)
        return [mixture for trace in traces for mixture in trace.find_operations(RunExperts).values()]

    @property
    def generates(self) -> bool:
        """Whether it predicts the next token, and so has a cache when exported."""
        return self.stack.causal and self.head.kind == "lm"

    @cached_property
    def interface(self) -> ModelInterface:
        step_names = [name for stack in self.stacks for name, _ in stack.iterate_branches()]
        step_names += [step.name for stack in self.stacks for layer in stack.layers for step in layer.steps]
        return ModelInterface(
            name=self.name,
            size=self.size,
            generates=self.generates,
            encoder=self.encoder.interface if self.encoder else None,
            stack=self.stack.interface,
            head=HeadInterface(**{entry.name: getattr(self.head, entry.name) for entry in fields(HeadInterface)}),
            sparsity=min((mixture.count // mixture.active for mixture in self.mixtures), default=None),
            steps_digest=hashlib.sha256(" ".join(step_names).encode()).hexdigest()[:16],
        )
