"""Confidence intervals for a mean, by Student's t."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

CONFIDENCE = 0.95


def compute_confidence_interval(values: Sequence[float], confidence: float = CONFIDENCE) -> tuple[float, float] | None:
    """Return the interval for the mean of `values`, or None for a single value, which has no sample variance."""
    if len(values) < 2:
        return None
    mean, margin = (
        fmean(values),
        compute_t_quantile(confidence, len(values) - 1) * stdev(values) / math.sqrt(len(values)),
    )
    return mean - margin, mean + margin


def compute_t_quantile(confidence: float, degrees_of_freedom: int) -> float:
    """Return the t for which P(|T| < t) is `confidence`, by bisection on atan(t / sqrt(degrees_of_freedom))."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if _compute_central_probability(middle, degrees_of_freedom) < confidence else (low, middle)
        )
    return math.sqrt(degrees_of_freedom) * math.tan(low)


def _compute_central_probability(angle: float, degrees_of_freedom: int) -> float:
    """Return P(|T| < sqrt(n) tan(angle)), a finite series in cos(angle) for integer `degrees_of_freedom` n."""
    parity, cos = degrees_of_freedom % 2, math.cos(angle)
    total, term = 0.0, cos**parity
    for power in range(parity, degrees_of_freedom - 1, 2):
        total += term
        term *= cos**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if parity else math.sin(angle) * total
