"""Resolved position encodings and attention masks."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rotary:
    """Rotates channels [start, start + width) of each head by position * frequency."""

    frequencies: tuple[float, ...]
    interleaved: bool
    start: int
    magnitude: float
    long_frequencies: tuple[float, ...] | None  # LongRoPE: for rows of more than `switch` positions
    switch: int | None
    theta: float = field(compare=False)  # these two only describe the frequencies
    scaling: str | None = field(compare=False)

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Alibi:
    """Adds -slope * |distance| to each head's scores."""

    slopes: tuple[float, ...]


@dataclass(frozen=True)
class Buckets:
    """Adds table[bucket[clip(key - query, -reach, reach) + reach], head] to the scores."""

    table: str  # its name in `Stack.bias_tables`
    bucket: tuple[int, ...]

    @property
    def reach(self) -> int:
        return len(self.bucket) // 2


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, and what distance adds to their scores. Distances count non-padding tokens."""

    causal: bool
    window: int | None = None
    radius: int | None = None
    chunk: int | None = None
    bias: Alibi | Buckets | None = None
    cross: bool = False

    def describe_limits(self) -> list[str]:
        limits = {"window": self.window, "radius": self.radius, "chunks of": self.chunk}
        return [f"{name} {limit:,}" for name, limit in limits.items() if limit is not None]
