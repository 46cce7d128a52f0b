"""One sequence being generated: its tokens, settings and stopping state. Independent of batches and caches."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from blockspec.runtime.detokenizer import StopStringMatcher, TextStream
from blockspec.runtime.drafting import Drafter
from blockspec.runtime.logits_processors import LogitsProcessor
from blockspec.runtime.sampling import Sampler, require_finite
from blockspec.spec.generation import GenerationOptions
from blockspec.weights import Array


class Output(NamedTuple):
    token_id: int
    text: str  # the text that this token finalises; empty for a request without a text stream


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        max_length: int,
        options: GenerationOptions,
        sampler: Sampler,
        processors: Sequence[LogitsProcessor],
        text_stream: TextStream | None = None,
        stop_matchers: Sequence[StopStringMatcher] = (),
        draft_source: Sequence[int] = (),
    ) -> None:
        """`prompt` starts the decoder's sequence, and counts towards `max_length`.

        Drafts are copied from that sequence and from `draft_source`.
        """
        self.tokens, self.max_length = list(prompt), max_length
        self.sampler, self.processors = sampler, processors
        self.text_stream, self.stop_matchers, self.draft_source = text_stream, stop_matchers, draft_source
        self.stop_tokens = frozenset(options.eos_token_id)
        self.can_draft = options.draft and sampler.is_greedy
        self.deadline = math.inf if options.max_time is None else time.monotonic() + options.max_time
        self.is_finished = len(self.tokens) >= max_length

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter([*self.draft_source, *self.tokens], self.stop_tokens)

    def propose_draft(self, max_count: int) -> list[int]:
        """Return at most `max_count` draft tokens."""
        self.drafter.append_tokens(self.tokens[len(self.drafter.tokens) - len(self.draft_source) :])
        return self.drafter.propose_draft(min(max_count, self.max_length - len(self.tokens) - 1))

    def needs_logits(self, draft_length: int = 0) -> bool:
        """Return False if the model's argmax is certain to be selected, now and after `draft_length` more tokens."""
        return not self.sampler.is_greedy or any(
            processor.is_active(self.tokens, draft_length) for processor in self.processors
        )

    def select_token(self, logits: Array) -> int:
        """Return the next token for `logits`, [vocabulary], which are not modified."""
        if not self.needs_logits():
            token_id = int(logits.argmax())  # the first NaN, if there is one
            require_finite(math.isfinite(logits[token_id]))
            return token_id
        require_finite(math.isfinite(logits.max()))
        logits = logits.copy()
        with np.errstate(all="ignore"):  # an extreme penalty saturates
            for processor in self.processors:
                processor.apply(self.tokens, logits)
        return self.sampler.select_token(logits)

    def append_token(self, token_id: int) -> Output:
        """Append `token_id`, and set `is_finished` if any stopping criterion is met."""
        self.tokens.append(token_id)
        is_stop_token = token_id in self.stop_tokens
        self.is_finished = (
            is_stop_token
            or len(self.tokens) >= self.max_length
            or time.monotonic() > self.deadline
            or any(matcher.match_token(token_id) for matcher in self.stop_matchers)
        )
        if self.text_stream is None:
            return Output(token_id, "")
        text = self.text_stream.decode_tokens([] if is_stop_token else [token_id], is_final=self.is_finished)
        self.is_finished |= self.text_stream.is_stopped
        return Output(token_id, text)
