"""Position encodings: their spec fields, and the frequencies, slopes and buckets that those resolve to."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from blockspec.fields import (
    Count,
    Flag,
    Index,
    Positive,
    Section,
    SmallCount,
    create_choice_validator,
    define_field,
    parse_integer,
    parse_number,
)
from blockspec.ops.positions import Alibi, Rotary

Factors = Annotated[list[Positive], Field(max_length=512)]
SCALINGS = ("linear", "llama3", "yarn", "longrope", "dynamic")


class RopeScaling(Section):
    """Stretches rotary positions over a longer context."""

    short_form_key = "type"

    type: (
        Annotated[Literal["linear", "llama3", "yarn", "longrope", "dynamic"], create_choice_validator(*SCALINGS)] | None
    ) = define_field(
        None, "The rule that slows the frequencies. `dynamic` is supported only up to original_positions. Required."
    )
    factor: Positive | None = define_field(
        None, "The stretch. Required, but `longrope` defaults to max_positions / original_positions."
    )
    original_positions: Count | None = define_field(
        None, "The context before stretching. Required, except for `linear`."
    )
    low_frequency_factor: Positive = define_field(
        1.0, "`llama3`: waves with fewer turns in the original context are slowed."
    )
    high_frequency_factor: Positive = define_field(
        4.0, "`llama3`: waves with more turns in the original context are kept."
    )
    beta_fast: Positive = define_field(32.0, "`yarn`: waves with more turns in the original context are kept.")
    beta_slow: Positive = define_field(1.0, "`yarn`: waves with fewer turns in the original context are slowed.")
    truncate: Flag = define_field(True, "`yarn`: round the ends of the blend to whole channels.")
    magnitude: Positive | None = define_field(
        None, "`yarn`, `longrope`: multiplies cos and sin. Default: the paper's rule."
    )
    short_factors: Factors | None = define_field(None, "`longrope`: divisors for rows within original_positions.")
    long_factors: Factors | None = define_field(None, "`longrope`: divisors for longer rows.")


POSITIONS = ("learned", "none", "sinusoidal", "rope", "alibi", "relative")


class Position(Section):
    """The position encoding. `learned` and `sinusoidal` add to the embedding; the others act in attention."""

    short_form_key = "type"

    type: (
        Annotated[
            Literal["learned", "none", "sinusoidal", "rope", "alibi", "relative"], create_choice_validator(*POSITIONS)
        ]
        | None
    ) = define_field(None, "Default: `learned`, but `none` in a bare stack.")
    theta: Annotated[float, Field(gt=1), BeforeValidator(parse_number)] = define_field(
        10000.0, "`rope`, `sinusoidal`: the base of the wavelengths."
    )
    fraction: Annotated[float, Field(gt=0, le=1), BeforeValidator(parse_number)] = define_field(
        1.0, "`rope`: the leading share of each head that is rotated."
    )
    layout: Annotated[Literal["split", "interleaved"], create_choice_validator("split", "interleaved")] | None = (
        define_field(
            None, "Pair channel i with i + half, or with its neighbour. Default: `split` for rope, else `interleaved`."
        )
    )
    scaling: RopeScaling | None = define_field(None, "`rope`: stretching for a longer context.")
    offset: Index = define_field(0, "`learned`: the table's rows ahead of position 0.")
    skip_token: Index | None = define_field(
        None, "`learned`, bidirectional: a token id that is not counted, and takes the row before position 0."
    )
    scale: Positive = define_field(1.0, "`alibi`: multiplies the slopes.")
    buckets: Annotated[int, Field(ge=4, le=10_000), BeforeValidator(parse_integer)] = define_field(
        32, "`relative`: learned biases for each head, shared by the stack's layers."
    )
    max_distance: SmallCount = define_field(128, "`relative`: distances from here on share the last bucket.")

    def get_rotary_width(self, head_dim: int, rope_dim: int | None) -> int:
        return int(head_dim * self.fraction + 1e-9) if rope_dim is None else rope_dim

    def validate_rotary_width(self, width: int) -> Iterator[tuple[str, str]]:
        """(key, message) for each reason why `width` channels of a head cannot be rotated."""
        if width % 2 or width < 2:
            key = "fraction" if self.fraction < 1 else "type"
            yield key, f"rope turns pairs of channels, but would be given {width} of each head's"
        for name in ("short_factors", "long_factors"):
            if (factors := getattr(self.scaling, name, None)) is not None and len(factors) != width // 2:
                yield f"scaling.{name}", f"needs {width // 2} numbers, one for each rotated pair, not {len(factors)}"


def compute_frequencies(theta: float, width: int) -> tuple[float, ...]:
    return tuple(theta ** (-channel / width) for channel in range(0, width, 2))


def resolve_rotary(position: Position, width: int, start: int, max_positions: int) -> Rotary:
    base = compute_frequencies(position.theta, width)
    short, long, switch, magnitude = base, None, None, 1.0
    if (scaling := position.scaling) and scaling.type != "dynamic":  # which is plain RoPE at every supported length
        original = scaling.original_positions or max_positions
        factor = scaling.factor or max_positions / original
        if scaling.type == "longrope":
            short = tuple(f / divisor for f, divisor in zip(base, scaling.short_factors or (), strict=True))
            long = tuple(f / divisor for f, divisor in zip(base, scaling.long_factors or (), strict=True))
            switch, magnitude = original, math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        else:
            weights = _compute_interpolation_weights(scaling, base, position.theta, original)
            short = tuple(f * (1 - weight) + f / factor * weight for f, weight in zip(base, weights, strict=True))
            magnitude = 1 + 0.1 * math.log(max(factor, 1)) if scaling.type == "yarn" else 1.0
        magnitude = scaling.magnitude or magnitude
    return Rotary(
        frequencies=short,
        interleaved=position.layout == "interleaved",
        start=start,
        magnitude=magnitude,
        long_frequencies=long,
        switch=switch,
        theta=position.theta,
        scaling=scaling.type if scaling else None,
    )


def _compute_interpolation_weights(
    scaling: RopeScaling, base: tuple[float, ...], theta: float, original: int
) -> list[float]:
    """For each frequency: 0 to keep it, 1 to divide it by the factor, or a blend."""
    if scaling.type == "linear":
        return [1.0] * len(base)
    if scaling.type == "llama3":
        rotations = [original * f / math.tau for f in base]
        if scaling.low_frequency_factor == scaling.high_frequency_factor:
            return [float(count < scaling.low_frequency_factor) for count in rotations]
        return [
            1 - _compute_ramp(count, scaling.low_frequency_factor, scaling.high_frequency_factor) for count in rotations
        ]

    def find_pair_index(rotations: float) -> float:
        return len(base) * math.log(original / (rotations * math.tau)) / math.log(theta)

    low, high = find_pair_index(scaling.beta_fast), find_pair_index(scaling.beta_slow)
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    return [_compute_ramp(pair, max(low, 0), min(high, 2 * len(base) - 1)) for pair in range(len(base))]


def _compute_ramp(x: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (x - low) / ((high - low) or 1e-3)))


def resolve_alibi(heads: int, scale: float) -> Alibi:
    """A geometric series for the largest power of two of heads; the rest take values in between (Press et al.)."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [*range(1, power + 1), *(extra + 0.5 for extra in range(heads - power))]
    return Alibi(tuple(scale * 2 ** (-8 * exponent / power) for exponent in exponents))


@lru_cache(maxsize=16)
def compute_buckets(count: int, max_distance: int, causal: bool) -> tuple[int, ...]:
    """The bucket of each key - query in [-max_distance, max_distance]: exact nearby, logarithmic beyond (T5)."""
    per_side = count if causal else count // 2
    exact = per_side // 2

    def compute_bucket(distance: int) -> int:
        if distance < exact:
            return distance
        fraction = math.log(distance / exact) / math.log(max_distance / exact)
        return min(per_side - 1, exact + int(fraction * (per_side - exact) + 1e-9))

    past_buckets = [compute_bucket(distance) for distance in range(max_distance, -1, -1)]
    future_buckets = [0 if causal else per_side + compute_bucket(distance) for distance in range(1, max_distance + 1)]
    return (*past_buckets, *future_buckets)
