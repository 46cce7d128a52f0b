"""Error and quality metrics of a graph's outputs against the module's, and their tolerances."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blockspec.parity.expected import Arrays, compute_sketch, gather_log_probs, subtract_mean
from blockspec.plan.interface import HeadInterface
from blockspec.runtime.sampling import log_softmax
from blockspec.weights import Array

MIN_TOP1_MARGIN = 0.1  # in probability; with a smaller margin, rounding alone can change the top token


@dataclass(frozen=True)
class Tolerance:
    error: float  # maximum relative L2 error, in any case
    kl: float | None = None  # maximum mean KL divergence from fp32, in nats
    agreement: float | None = None  # minimum top-1 agreement, where the margin is at least MIN_TOP1_MARGIN
    cosine: float | None = None  # minimum cosine similarity of an embedding


TOLERANCES = {
    "fp32": Tolerance(1e-4),
    "fp16": Tolerance(2e-2, kl=1e-3, agreement=0.99, cosine=0.9995),
    "bf16": Tolerance(1e-1, kl=2e-2, agreement=0.97, cosine=0.995),
    # These limit quality loss. Correctness is checked separately, at fp32's tolerance, on the dequantised weights.
    "int8": Tolerance(0.2, kl=2e-2, agreement=0.97, cosine=0.99),
    "int4": Tolerance(0.6, kl=0.2, agreement=0.85, cosine=0.97),
}


def compute_relative_error(
    actual: Array, expected: Array, min_mean_square: float = 0.0, use_median: bool = False
) -> float:
    """Return the relative L2 error over [tokens, width], or NaN if either array is not finite.

    `min_mean_square` is the minimum mean square to divide by. `use_median` takes the median token's error:
    rounding changes expert routing wherever two experts nearly tie, and those few tokens do not indicate a wrong graph.
    """
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return float("nan")
    errors = np.square(compute_sketch(actual, expected.shape[-1]) - expected, dtype=np.float64).mean(axis=-1)
    scale = max(np.square(expected, dtype=np.float64).mean(), min_mean_square, 1e-60)
    return float(np.sqrt((np.median(errors) if use_median else errors.mean()) / scale))


def concatenate_field(values: Sequence[Arrays], name: str) -> Array:
    return np.concatenate([row_values[name] for row_values in values])


def get_max_error(errors: Sequence[float]) -> float:
    return float(np.max(errors))  # unlike max(), this propagates NaN


def compute_case_error(
    head: HeadInterface, actual: Sequence[Arrays], expected: Sequence[Arrays], min_mean_square: float, use_median: bool
) -> float:
    errors = [
        compute_relative_error(
            concatenate_field(actual, "output"), concatenate_field(expected, "output"), min_mean_square, use_median
        )
    ]
    if "hidden" in actual[0]:
        errors.append(
            compute_relative_error(
                concatenate_field(actual, "hidden"), concatenate_field(expected, "hidden"), use_median=use_median
            )
        )
    if head.kind in ("lm", "masked_lm"):
        expected_centred = (
            concatenate_field(expected, "centred")
            if "centred" in expected[0]
            else subtract_mean(concatenate_field(expected, "output"))
        )
        errors.append(
            compute_relative_error(
                subtract_mean(concatenate_field(actual, "output")), expected_centred, use_median=use_median
            )
        )
    return get_max_error(errors)


def compute_quality_metrics(
    head: HeadInterface, actual: Sequence[Arrays], expected: Sequence[Arrays]
) -> dict[str, float]:
    """Return KL divergence and top-1 agreement for logits, or cosine similarity for embeddings."""
    actual_output, expected_output = concatenate_field(actual, "output"), concatenate_field(expected, "output")
    if not head.has_logits:
        norms = np.linalg.norm(actual_output, axis=-1) * np.linalg.norm(expected_output, axis=-1)
        cosines = np.where(norms == 0, 1, (actual_output * expected_output).sum(axis=-1) / np.maximum(norms, 1e-30))
        return {"cosine": float(cosines.min() if head.pool else cosines.mean())}
    if head.outputs == 1:
        actual_output, expected_output = _pair_scores(actual_output), _pair_scores(expected_output)
    if "top_tokens" in expected[0]:  # stored outputs merge the unlikely tokens, so this KL is a lower bound
        tokens, log_p = concatenate_field(expected, "top_tokens"), concatenate_field(expected, "top_log_probabilities")
        log_q, p = gather_log_probs(actual_output, tokens), np.exp(log_p[:, :-1])
        expected_top_tokens = np.take_along_axis(tokens, p.argmax(axis=-1)[:, None], axis=-1)[:, 0]
    else:
        log_p, log_q = log_softmax(expected_output), log_softmax(actual_output)
        p, expected_top_tokens = np.exp(log_p), expected_output.argmax(axis=-1)
    second_probability, top_probability = np.partition(p, -2, axis=-1)[:, -2:].T
    agrees, has_margin = (
        actual_output.argmax(axis=-1) == expected_top_tokens,
        top_probability - second_probability >= MIN_TOP1_MARGIN,
    )
    return {
        "kl": float((np.exp(log_p) * (log_p - log_q)).sum(axis=-1, dtype=np.float64).mean()),
        "top1_agreement": float(agrees.mean()),
        **({"clear_top1_agreement": float(agrees[has_margin].mean())} if has_margin.any() else {}),
    }


def _pair_scores(scores: Array) -> Array:
    """[rows, 1] -> [pairs, 2]. A single score is used to rank, so each pair of rows counts as one choice."""
    indices = np.stack(np.triu_indices(len(scores), 1), axis=1)
    return np.asarray(scores[indices, 0]) if len(indices) else np.zeros((1, 2))


def find_tolerance_violations(metrics: dict[str, float], tolerance: Tolerance) -> list[str]:
    """Return a message for each of `metrics` that violates `tolerance`. NaN counts as a violation."""
    violations = []
    if tolerance.kl is not None and not metrics.get("kl", 0) <= tolerance.kl:
        violations.append(f"KL divergence {metrics['kl']:.3g} is above {tolerance.kl:g}")
    if tolerance.agreement is not None and not metrics.get("clear_top1_agreement", 1) >= tolerance.agreement:
        violations.append(
            f"clear top-1 agreement {metrics['clear_top1_agreement']:.3f} is below {tolerance.agreement:g}"
        )
    if tolerance.cosine is not None and not metrics.get("cosine", 1) >= tolerance.cosine:
        violations.append(f"cosine {metrics['cosine']:.5f} is below {tolerance.cosine:g}")
    return violations
