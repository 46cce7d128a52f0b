"""Prompt-lookup speculative decoding: draft tokens are copied from an earlier occurrence of the sequence's suffix.

Verifying a few tokens in one call costs little more than generating one, since both read every weight once.
"""

from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np

MAX_MATCH_LENGTH = 16
MAX_DRAFT_LENGTH = 47
MAX_EDIT_LENGTH = 4  # tokens that a copy may skip and still resume
MIN_ACCEPTANCE_PROBABILITY = 0.17  # a draft token adds about this fraction of a step's time
PRIOR_WEIGHT = 4  # pseudo-count of the prior: a match of length m continues with probability m / (m + 3)


class Drafter:
    """Estimates online how often matches of each length continue, so drafts shorten after rejections."""

    def __init__(self, prompt: Sequence[int], stop_tokens: Collection[int] = ()) -> None:
        self.tokens, self.stop_tokens = np.array(prompt, np.int64), stop_tokens
        # A match often ends at an edit, so the indices just after its end get a length bonus, which decays.
        self.match_bonuses = np.zeros(len(prompt), np.int64)
        # For each index, the length of the common suffix of tokens[:index] and tokens.
        self.match_lengths = np.zeros(len(prompt), np.int64)
        is_matching = np.ones(len(prompt), bool)
        for offset in range(1, min(MAX_MATCH_LENGTH, len(prompt) - 1) + 1):
            is_matching[:offset] = False
            is_matching[offset:] &= self.tokens[:-offset] == self.tokens[-offset]
            self.match_lengths += is_matching
        self.hit_counts = [PRIOR_WEIGHT * length / (length + 3) for length in range(MAX_MATCH_LENGTH + 1)]
        self.trial_counts = [float(PRIOR_WEIGHT)] * (MAX_MATCH_LENGTH + 1)

    def find_longest_match(self) -> tuple[int, int]:
        """Return the index to copy from, after the latest of the longest matches, and that match's length."""
        index = len(self.match_lengths) - 1 - int(self.match_lengths[::-1].argmax())
        return index, int(self.match_lengths[index])

    def append_tokens(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            index, length = self.find_longest_match()
            for similar_length in range(length, min(2 * length, MAX_MATCH_LENGTH + 1)):
                self.trial_counts[similar_length] += 1
                self.hit_counts[similar_length] += self.tokens[index] == token
            if self.tokens[index] != token:
                bonuses = self.match_bonuses[index : index + MAX_EDIT_LENGTH]
                bonuses[:] = np.maximum(bonuses, length // 2)
            extended_lengths = np.minimum(np.maximum(self.match_lengths, self.match_bonuses) + 1, MAX_MATCH_LENGTH)
            self.match_lengths = np.append(0, extended_lengths * (self.tokens == token))
            self.tokens, self.match_bonuses = np.append(self.tokens, token), np.append(self.match_bonuses - 1, 0)

    def propose_draft(self, max_count: int) -> list[int]:
        index, length = self.find_longest_match()
        count, probability = 0, 1.0
        while count < min(max_count, MAX_DRAFT_LENGTH):
            match_length = min(length + count, MAX_MATCH_LENGTH)
            if (
                probability := probability * self.hit_counts[match_length] / self.trial_counts[match_length]
            ) < MIN_ACCEPTANCE_PROBABILITY:
                break
            count += 1
        token_ids = np.resize(self.tokens[index : index + count], count).tolist()  # resize repeats a periodic suffix
        return list(takewhile(lambda token: token not in self.stop_tokens, token_ids))
