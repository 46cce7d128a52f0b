"""Edits to one sequence's logits that apply to greedy decoding too, in transformers' order and with its semantics.

`tokens` is always the decoder's whole sequence, prompt included. It only grows between calls, so a processor indexes
each token once.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from blockspec.spec.generation import GenerationSettings
from blockspec.weights import Array


class LogitsProcessor(ABC):
    def is_active(self, tokens: Sequence[int], draft_length: int) -> bool:
        """Return False only if no argmax can change, after `tokens` or after up to `draft_length` further tokens."""
        return True

    @abstractmethod
    def apply(self, tokens: Sequence[int], logits: Array) -> None:
        """Edit `logits`, [vocabulary], in place."""


class SequenceBias(LogitsProcessor):
    """Adds a bias to the last token of each sequence whose other tokens have just occurred."""

    def __init__(self, biases: Mapping[tuple[int, ...], float]) -> None:
        groups: defaultdict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for sequence, bias in biases.items():
            groups[sequence[:-1]][sequence[-1]] = bias
        self.biases_by_prefix = {
            prefix: (np.array(list(group)), np.array(list(group.values()))) for prefix, group in groups.items()
        }
        self.prefix_lengths = sorted({len(prefix) for prefix in groups})

    def _find_biases(self, tokens: Sequence[int]) -> list[tuple[Array, Array]]:
        suffixes = (tuple(tokens[len(tokens) - length :]) for length in self.prefix_lengths if length <= len(tokens))
        return [self.biases_by_prefix[suffix] for suffix in suffixes if suffix in self.biases_by_prefix]

    def is_active(self, tokens: Sequence[int], draft_length: int) -> bool:
        return draft_length > 0 or bool(self._find_biases(tokens))

    def apply(self, tokens: Sequence[int], logits: Array) -> None:
        for token_ids, biases in self._find_biases(tokens):
            logits[token_ids] += biases


class RepetitionPenalty(LogitsProcessor):
    """Penalises each token of `source`, or of the sequence itself if `source` is None."""

    def __init__(self, penalty: float, source: Sequence[int] | None = None) -> None:
        self.penalty, self.source = penalty, source
        self.token_ids = np.zeros(0, np.int64)
        self.seen: set[int] = set()
        self.indexed_count = 0

    def apply(self, tokens: Sequence[int], logits: Array) -> None:
        source = tokens if self.source is None else self.source
        if new_ids := set(source[self.indexed_count :]) - self.seen:
            self.seen |= new_ids
            self.token_ids = np.append(self.token_ids, list(new_ids))
        self.indexed_count = len(source)
        scores = logits[self.token_ids]
        logits[self.token_ids] = np.where(scores < 0, scores * self.penalty, scores / self.penalty)


class NGramBlocker(LogitsProcessor):
    """Bans each token that would complete an n-gram of `source`, or of the sequence itself if `source` is None."""

    def __init__(self, ngram_size: int, source: Sequence[int] | None = None) -> None:
        self.prefix_length, self.source = ngram_size - 1, source
        self.continuations: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self.indexed_count = 0

    def _find_banned_ids(self, tokens: Sequence[int]) -> Collection[int]:
        source, length = tokens if self.source is None else self.source, self.prefix_length
        for index in range(max(self.indexed_count, length), len(source)):
            self.continuations[tuple(source[index - length : index])].add(source[index])
        self.indexed_count = len(source)
        return self.continuations.get(tuple(tokens[max(0, len(tokens) - length) :]), ())

    def is_active(self, tokens: Sequence[int], draft_length: int) -> bool:
        return draft_length > 0 or bool(self._find_banned_ids(tokens))

    def apply(self, tokens: Sequence[int], logits: Array) -> None:
        logits[[token_id for token_id in self._find_banned_ids(tokens) if token_id < len(logits)]] = -np.inf


@dataclass
class LengthRangeProcessor(LogitsProcessor):
    """Acts on `token_ids` while the sequence's length is in `lengths`."""

    token_ids: list[int]
    lengths: range

    def is_active(self, tokens: Sequence[int], draft_length: int) -> bool:
        return max(len(tokens), self.lengths.start) < min(len(tokens) + draft_length + 1, self.lengths.stop)


class SuppressTokens(LengthRangeProcessor):
    def apply(self, tokens: Sequence[int], logits: Array) -> None:
        if len(tokens) in self.lengths:
            logits[self.token_ids] = -np.inf


class ForceTokens(LengthRangeProcessor):
    def apply(self, tokens: Sequence[int], logits: Array) -> None:
        if len(tokens) in self.lengths:
            logits[:] = -np.inf
            logits[self.token_ids] = 0


@dataclass
class ExponentialDecay(LengthRangeProcessor):
    """Raises the logits of `token_ids`, by a fraction of their magnitude that grows by `factor` at each step."""

    factor: float

    def apply(self, tokens: Sequence[int], logits: Array) -> None:
        if len(tokens) in self.lengths:
            scores = logits[self.token_ids]
            fraction = np.float32(np.float64(self.factor) ** (len(tokens) - self.lengths.start + 1) - 1)
            logits[self.token_ids] = np.where(np.isfinite(scores), scores + abs(scores) * fraction, scores)


class ClampInfinities(LogitsProcessor):
    """Makes finite the infinities that earlier processors wrote."""

    def is_active(self, tokens: Sequence[int], draft_length: int) -> bool:
        return False

    def apply(self, tokens: Sequence[int], logits: Array) -> None:
        np.nan_to_num(logits, copy=False)


def build_logits_processors(
    settings: GenerationSettings, source: Sequence[int], prompt_length: int, max_length: int, vocab_size: int
) -> list[LogitsProcessor]:
    """Return the processors of one sequence, which grows from `prompt_length` to at most `max_length` tokens.

    `source` is the encoder's input. As in transformers, a model without an encoder passes its prompt.
    """
    stop_ids = settings.eos_token_id
    min_length = settings.min_length if settings.min_new_tokens is None else prompt_length + settings.min_new_tokens
    begin_index = prompt_length + (prompt_length == 1 and bool(settings.forced_bos_token_id))
    bad_words = [word for word in settings.bad_words_ids if len(word) > 1 or word[0] not in stop_ids]

    processors: list[LogitsProcessor] = []
    if settings.sequence_bias:
        processors.append(SequenceBias({tuple(sequence): bias for sequence, bias in settings.sequence_bias}))
    if settings.encoder_repetition_penalty != 1:
        shared_ids = [token_id for token_id in source if token_id < vocab_size]  # the encoder's table may be larger
        processors.append(RepetitionPenalty(1 / settings.encoder_repetition_penalty, shared_ids))
    if settings.repetition_penalty != 1:
        processors.append(RepetitionPenalty(settings.repetition_penalty))
    if settings.no_repeat_ngram_size:
        processors.append(NGramBlocker(settings.no_repeat_ngram_size))
    if settings.encoder_no_repeat_ngram_size:
        processors.append(NGramBlocker(settings.encoder_no_repeat_ngram_size, source))
    if bad_words:
        processors.append(SequenceBias(dict.fromkeys(map(tuple, bad_words), -np.inf)))
    if stop_ids and min_length > prompt_length:
        processors.append(SuppressTokens(stop_ids, range(min_length)))
    if settings.forced_bos_token_id:
        processors.append(ForceTokens(settings.forced_bos_token_id, range(1, 2)))
    if settings.forced_eos_token_id:
        processors.append(ForceTokens(settings.forced_eos_token_id, range(max_length - 1, max_length)))
    if settings.remove_invalid_values:
        processors.append(ClampInfinities())
    if settings.exponential_decay_length_penalty and stop_ids:
        start_index, factor = settings.exponential_decay_length_penalty
        processors.append(ExponentialDecay(stop_ids, range(prompt_length + start_index + 1, max_length), factor))
    if settings.suppress_tokens:
        processors.append(SuppressTokens(settings.suppress_tokens, range(max_length)))
    if settings.begin_suppress_tokens:
        processors.append(SuppressTokens(settings.begin_suppress_tokens, range(begin_index, begin_index + 1)))
    return processors
