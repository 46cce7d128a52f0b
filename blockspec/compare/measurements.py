"""Result dataclasses for probes and benchmarks."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Spread:
    """The median, minimum and maximum over seeds or rounds. Overflowed values, including NaN, are infinite."""

    median: float
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Self:
        ordered = sorted(math.inf if math.isnan(value) else value for value in values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])


@dataclass(frozen=True)
class LayerProbe:
    name: str  # layers.3, or encoder.layers.3
    stream: Spread  # RMS of the layer's output
    diversity: Spread  # fraction of that RMS that varies across a row's tokens; 0 on rank collapse
    gradient: Spread  # L2 norm over the layer's parameters; summed over all uses of shared parameters
    query_gradient: Spread  # L2 norm over the query matrices only: whether attention patterns can be learned
    change: Spread  # relative change in the output after one update of the sublayers' matrices


@dataclass(frozen=True)
class BranchProbe:
    name: str  # layers.3.attention
    write: Spread  # RMS of the branch output that is added to the residual stream
    sum: Spread  # RMS of the residual sum, before any following norm
    share: Spread  # write / sum
    output_gradient: Spread  # L2 norm over the output matrix, or the experts' output matrices


@dataclass(frozen=True)
class Probe:
    name: str
    seeds: int
    batch: int
    length: int
    learning_rate: float
    layers: list[LayerProbe]
    branches: list[BranchProbe]
    gradient: Spread  # L2 norm over all parameters
    matrix_update: Spread  # the relative change in the last hidden states, after an update of the sublayers' matrices
    update: Spread  # the same, after an update of every parameter

    def to_json(self) -> dict[str, Any]:
        return to_json_dict(self)


@dataclass(frozen=True)
class Workload:
    batch: int
    length: int
    new_tokens: int  # decoding steps; if 0, every model is timed on one forward pass
    threads: int | None


@dataclass(frozen=True)
class Timing:
    name: str
    device: str
    target: str
    dtype: str
    quantize: str | None
    prefill_ms: Spread  # time to first token; for a non-generative model, one forward pass
    prefill_tokens_per_s: float
    decode_ms: Spread | None  # per subsequent token
    decode_tokens_per_s: float | None
    memory_bytes: int  # increase in the worker's resident memory from loading and running the model
    file_bytes: int


def to_json_dict(result: Any) -> dict[str, Any]:
    """Convert the dataclass `result` to a dict. Infinity becomes None, since JSON cannot represent it."""
    return asdict(
        result, dict_factory=lambda items: {key: None if value == math.inf else value for key, value in items}
    )
