"""Select a token from one sequence's logits."""

from collections.abc import Callable

import numpy as np

from blockspec.errors import BlockspecError
from blockspec.spec.generation import GenerationOptions
from blockspec.weights import Array

MIN_TEMPERATURE = float(np.finfo(np.float32).tiny)  # anything lower is greedy decoding
MAX_TEMPERATURE = 1e30  # already uniform; any higher, and float32 would lose the order of the logits
TOP_H_CANDIDATE_COUNT = 100  # fixed in transformers


def require_finite(is_finite: bool) -> None:
    if not is_finite:
        raise BlockspecError("the model's outputs are not finite; its weights are damaged, or it overflowed")


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _compute_entropy(log_probs: Array) -> float:
    return float(-(np.exp(log_probs) * log_probs).sum())


# Each filter takes finite scores and its setting, and returns the mask of the tokens to keep, which is never empty.


def _filter_top_h(scores: Array, entropy_fraction: float) -> Array:
    sorted_scores = np.sort(scores)[::-1][:TOP_H_CANDIDATE_COUNT]
    log_probs = log_softmax(sorted_scores)
    entropies = np.cumsum(-np.exp(log_probs) * log_probs)
    return np.asarray(scores >= sorted_scores[max(1, (entropies <= entropy_fraction * entropies[-1]).sum()) - 1])


def _filter_top_k(scores: Array, count: int) -> Array:
    index = max(0, len(scores) - count)
    return np.asarray(scores >= np.partition(scores, index)[index])


def _filter_top_p(scores: Array, mass: float) -> Array:
    sorted_scores = np.sort(scores)[::-1]
    cumulative = np.exp(sorted_scores - sorted_scores[0]).cumsum(dtype=np.float64)
    return np.asarray(scores >= sorted_scores[np.searchsorted(cumulative, mass * cumulative[-1])])


def _filter_min_p(scores: Array, min_ratio: float) -> Array:
    return np.asarray(scores - scores.max() >= np.log(min_ratio))


def _filter_typical(scores: Array, mass: float) -> Array:
    log_probs = log_softmax(scores)
    distances = abs(log_probs + _compute_entropy(log_probs))
    order = distances.argsort()
    cumulative = np.exp(log_probs[order]).cumsum(dtype=np.float64)
    return np.asarray(distances <= distances[order[np.searchsorted(cumulative, mass * cumulative[-1])]])


def _filter_epsilon(scores: Array, cutoff: float) -> Array:
    probabilities = np.exp(log_softmax(scores))
    return np.asarray(probabilities >= min(cutoff, probabilities.max()))


def _filter_eta(scores: Array, cutoff: float) -> Array:
    return _filter_epsilon(scores, min(cutoff, np.sqrt(cutoff) * np.exp(-_compute_entropy(log_softmax(scores)))))


# In transformers' order: the setting, its filter, and the values that disable it.
FILTERS: tuple[tuple[str, Callable[..., Array], tuple[int, ...]], ...] = (
    ("top_h", _filter_top_h, (0,)),
    ("top_k", _filter_top_k, (0,)),
    ("top_p", _filter_top_p, (1,)),
    ("min_p", _filter_min_p, (0,)),
    ("typical_p", _filter_typical, (1,)),
    ("epsilon_cutoff", _filter_epsilon, (0, 1)),
    ("eta_cutoff", _filter_eta, (0, 1)),
)


class Sampler:
    """Selects tokens for one sequence. Samplers with one seed and different `stream_index` draw independently."""

    def __init__(self, options: GenerationOptions, stream_index: int = 0) -> None:
        self.temperature = min(options.temperature, MAX_TEMPERATURE)
        self.is_greedy = not options.do_sample or options.temperature < MIN_TEMPERATURE
        if not self.is_greedy:
            self.filters = [
                (function, value)
                for name, function, disabling_values in FILTERS
                if (value := getattr(options, name)) not in disabling_values
            ]
            self.rng = np.random.default_rng(None if options.seed is None else [options.seed, stream_index])

    def compute_distribution(self, logits: Array) -> tuple[Array, Array]:
        """Return the ids that can be drawn, in ascending order, and their unnormalised probabilities."""
        with np.errstate(over="ignore", invalid="ignore"):
            scores = (logits - logits.max()) / self.temperature
        token_ids = np.flatnonzero(scores > -np.inf)
        if not len(token_ids):
            raise BlockspecError("no token can be sampled: the generation settings ban every token, or overflow")
        scores = scores[token_ids]
        for function, value in self.filters:
            indices = np.flatnonzero(function(scores, value))
            token_ids, scores = token_ids[indices], scores[indices]
        return token_ids, np.exp(scores - scores.max())

    def select_token(self, logits: Array) -> int:
        """Return a token id for `logits`, [vocabulary]."""
        if self.is_greedy:
            return int(logits.argmax())
        token_ids, weights = self.compute_distribution(logits)
        cumulative = weights.cumsum(dtype=np.float64)
        return int(token_ids[np.searchsorted(cumulative[:-1], self.rng.random() * cumulative[-1], side="right")])
