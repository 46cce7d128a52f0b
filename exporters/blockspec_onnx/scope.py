"""A prefix of parameter names, with access to the parameters under it."""

from dataclasses import dataclass, replace
from typing import Self

from blockspec.weights import Tensor, concatenate
from blockspec_onnx.graph import Graph, Type, Value
from blockspec_onnx.job import Job


@dataclass(frozen=True)
class Scope:
    job: Job
    graph: Graph
    prefix: str = ""

    def get_child(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    @property
    def is_portable(self) -> bool:
        return self.job.target.name == "portable"

    @property
    def is_cuda(self) -> bool:
        return self.job.target.name == "cuda"

    def store_tensor(self, name: str, tensor: Tensor, dtype: Type) -> Value:
        return self.graph.add_initializer(self.job.store.reserve_floats(name, tensor, dtype))

    def read_tensor(self, *names: str, offset: float = 0.0) -> Tensor:
        """Return the parameters `names`, concatenated along axis 0, plus `offset`."""
        concatenated = concatenate([self.job.weights[self.prefix + name] for name in names])
        return (
            Tensor(concatenated.shape, lambda start, stop: concatenated.read_rows(start, stop) + offset)
            if offset
            else concatenated
        )

    def emit_parameter(self, dtype: Type, *names: str, offset: float = 0.0) -> Value:
        return self.store_tensor(self.prefix + "+".join(names), self.read_tensor(*names, offset=offset), dtype)

    def is_quantized(self, matrix: str) -> bool:
        quantized, name = self.job.quantized, self.prefix + matrix
        return quantized is not None and (name in quantized.formats or name in quantized.partitions)


@dataclass(frozen=True)
class StackedScope(Scope):
    """Experts' parameters, stacked along axis 0. `prefix` is relative to one expert.

    Either `expert_indices` gives each row's expert, or all rows use `shared_expert_index`.
    """

    mixture_prefix: str = ""
    expert_count: int = 0
    expert_indices: Value | None = None
    shared_expert_index: Value | None = None

    def get_expert_scope(self, index: int) -> Scope:
        return Scope(self.job, self.graph, f"{self.mixture_prefix}experts.{index}.{self.prefix}")

    def emit_parameter(self, dtype: Type, *names: str, offset: float = 0.0) -> Value:
        tensors = [
            self.get_expert_scope(index).read_tensor(*names, offset=offset) for index in range(self.expert_count)
        ]
        name = f"{self.mixture_prefix}experts.{self.prefix}{'+'.join(names)}"
        return self.select_experts(
            self.store_tensor(name, concatenate([tensor.add_leading_axis() for tensor in tensors]), dtype)
        )

    def select_experts(self, stack: Value) -> Value:
        if self.shared_expert_index is not None:
            return stack.slice(0, self.shared_expert_index, self.shared_expert_index + 1).squeeze(0)
        return stack.op("Gather", self.expert_indices)
