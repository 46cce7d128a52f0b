"""`Session.generate` and `Session.stream`: options in, text or token ids out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from blockspec.errors import BlockspecError
from blockspec.runtime.decoding import DecodingState
from blockspec.runtime.detokenizer import StopStringMatcher, TextStream, Vocabulary
from blockspec.runtime.engine import Engine, Feeds
from blockspec.runtime.feeds import build_feeds, pad_rows
from blockspec.runtime.generation import GenerationLoop
from blockspec.runtime.generation_config import GenerationConfig
from blockspec.runtime.logits_processors import build_logits_processors
from blockspec.runtime.prompts import Prompts
from blockspec.runtime.request import Request
from blockspec.runtime.sampling import Sampler
from blockspec.runtime.text import TextProcessor
from blockspec.spec.generation import GenerationOptions

DEFAULT_NEW_TOKENS = 128
CAPACITY_STEP = 256  # caches come in few sizes, so that one, and its captured graph, serves many calls
# A checkpoint's own limit can be its whole context window, so the cache then reserves only this many new tokens.
INITIAL_RESERVATION = 1024


class Generator:
    def __init__(self, engine: Engine, text: TextProcessor) -> None:
        self.engine, self.interface, self.text = engine, engine.interface, text
        self.config = GenerationConfig(text.assets)
        self._idle_decodings: list[DecodingState] = []

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.text.tokenizer, self.text.read_json_asset("tokenizer_config.json"))

    def generate(self, prompts: Prompts, options: Mapping[str, Any]) -> Any:
        pieces: list[list[Any]] = [[] for _ in prompts.rows]
        for row, piece in self._start_generation(prompts, options):
            pieces[row].append(piece)
        results = ["".join(row_pieces) for row_pieces in pieces] if prompts.is_text else pieces
        return results if prompts.is_batch else results[0]

    def stream(self, prompts: Prompts, options: Mapping[str, Any]) -> Iterator[Any]:
        pieces = self._start_generation(prompts, options)
        return pieces if prompts.is_batch else (piece for _, piece in pieces)

    def _start_generation(self, prompts: Prompts, given_options: Mapping[str, Any]) -> Iterator[tuple[int, Any]]:
        """Validate `prompts` and `given_options` now, and return a lazy iterator of (row, text or token id)."""
        if not self.interface.generates:
            raise BlockspecError(
                f"only a causal model with an lm head generates; this head is {self.interface.head.kind}"
            )
        eos_token = self.text.special_tokens.get("eos_token") if prompts.is_chat else None
        chat_stop_token = self.text.tokenizer.token_to_id(eos_token) if eos_token else None
        options = self.config.resolve_options(given_options, self.interface.head.outputs, chat_stop_token)
        if (options.stop or options.stop_strings) and "tokenizer.json" not in self.text.assets:
            raise BlockspecError(
                "stop and stop_strings need a tokenizer, and this model has none; pass stop_strings=None to disable "
                "the checkpoint's, and stop_tokens to stop at token ids"
            )
        feeds = build_feeds(self.interface.stacks[0], *pad_rows(prompts.rows))
        is_limit_given = given_options["max_new_tokens"] is not None or given_options.get("max_length") is not None
        # Equal prompts get different random streams; any other row draws what it would draw alone.
        occurrences: Counter[tuple[int, ...]] = Counter()
        requests = []
        for source in map(tuple, prompts.rows):
            sampler = Sampler(options, stream_index=occurrences[source])
            requests.append(self._build_request(source, prompts, options, sampler, is_limit_given))
            occurrences[source] += 1
        reservation = self.interface.stack.max_positions if is_limit_given else INITIAL_RESERVATION
        return self._run_requests(requests, feeds, reservation, prompts.is_text)

    def _build_request(
        self,
        source: Sequence[int],
        prompts: Prompts,
        options: GenerationOptions,
        sampler: Sampler,
        is_limit_given: bool,
    ) -> Request:
        """Return the request for `source`, one row of `prompts`."""
        encoder = self.interface.encoder
        prompt = [options.decoder_start_token_id] if encoder else source
        max_length = self._resolve_max_length(options, len(prompt), is_limit_given)
        processors = build_logits_processors(options, source, len(prompt), max_length, self.interface.head.outputs)
        # A continuation keeps the space that separates it from its prompt. A reply or a translation starts a new text.
        context = () if encoder or prompts.is_chat else prompt
        text_stream = TextStream(self.vocabulary, context, options.stop) if prompts.is_text or options.stop else None
        stop_matchers = [
            StopStringMatcher(self.vocabulary, strings, preceding_ids)
            for strings, preceding_ids in ((options.stop_strings, prompt), (options.stop, ()))
            if strings
        ]
        draft_source = source if encoder and not encoder.owns_tokens else ()  # if it shares the vocabulary
        return Request(prompt, max_length, options, sampler, processors, text_stream, stop_matchers, draft_source)

    def _resolve_max_length(self, options: GenerationOptions, prompt_length: int, is_limit_given: bool) -> int:
        """Return the length, prompt included, at which a sequence ends. Only a default is clamped to max_positions."""
        max_positions = self.interface.stack.max_positions
        if options.max_new_tokens is not None:
            new_token_count = options.max_new_tokens
        elif options.max_length is not None and options.max_length > prompt_length:
            new_token_count = options.max_length - prompt_length
        elif is_limit_given:
            raise BlockspecError(f"max_length={options.max_length} must exceed the prompt's {prompt_length} tokens")
        else:
            new_token_count = DEFAULT_NEW_TOKENS
        if not is_limit_given:
            new_token_count = max(1, min(new_token_count, max_positions - prompt_length))
        if prompt_length + new_token_count > max_positions:
            raise BlockspecError(
                f"a prompt of {prompt_length} tokens and max_new_tokens={new_token_count} exceed the model's "
                f"max_positions, {max_positions}"
            )
        return prompt_length + new_token_count

    def _run_requests(
        self, requests: Sequence[Request], feeds: Feeds, reservation: int, is_text: bool
    ) -> Iterator[tuple[int, Any]]:
        """Run on a cache that reserves `reservation` new tokens. When it fills, prefill one at least twice as large."""
        while running := [request for request in requests if not request.is_finished]:
            length = max(min(request.max_length, len(request.tokens) + reservation) for request in running)
            reservation = length
            capacity = min(self.interface.stack.max_positions, -(-length // CAPACITY_STEP) * CAPACITY_STEP)
            decoding = self._acquire_decoding(len(requests), capacity)
            decoding.reset_rows(self.engine.run_encoder(feeds) if self.interface.encoder else None)
            try:
                for row, output in GenerationLoop(decoding, requests):
                    if output.text or not is_text:
                        yield row, output.text if is_text else output.token_id
            except GeneratorExit:
                self._idle_decodings.append(decoding)
                raise
            self._idle_decodings.append(decoding)  # not after an error, which may have left NaN in the cache

    def _acquire_decoding(self, batch: int, capacity: int) -> DecodingState:
        """Reuse an idle cache of this size, or allocate one. An open stream or another thread keeps its own."""
        with suppress(IndexError):
            while ((idle := self._idle_decodings.pop()).batch, idle.capacity) != (batch, capacity):
                idle.close()
            return idle
        return DecodingState(self.engine, batch, capacity)
