"""The generation loop: a batch of requests on one cache."""

from collections.abc import Iterator, Sequence

import numpy as np

from blockspec.runtime.decoding import DecodingState
from blockspec.runtime.feeds import pad_rows
from blockspec.runtime.request import Output, Request
from blockspec.runtime.sampling import require_finite

# Chunks bound attention's memory. On the CPU, small ones also skip most of the masked half of the scores.
PREFILL_CHUNK_SIZES = {"cpu": 256, "cuda": 2048}
MAX_DRAFTING_BATCH = 4  # beyond this, a step is compute-bound, so rejected drafts cost time

RowOutputs = list[tuple[int, Output]]


class GenerationLoop:
    """Row i of `decoding` holds `requests[i]`. A finished request keeps its row, whose results are ignored."""

    def __init__(self, decoding: DecodingState, requests: Sequence[Request]) -> None:
        self.decoding, self.requests = decoding, requests
        self.rope_switches = decoding.engine.interface.stack.rope_switches
        self.can_draft = len(requests) <= MAX_DRAFTING_BATCH and not self.rope_switches

    def __iter__(self) -> Iterator[tuple[int, Output]]:
        """Yield (row, output) until every request has finished, or an unfinished one has filled the cache."""
        is_cache_empty = True
        while running := {row: request for row, request in enumerate(self.requests) if not request.is_finished}:
            lengths = [len(request.tokens) for request in running.values()]
            if max(lengths) >= self.decoding.capacity:
                return
            # LongRoPE changes every position's angle when a row passes the switch, so its cache is stale from then on.
            if is_cache_empty or any(length - 1 in self.rope_switches for length in lengths):
                yield from self._run_prefill(running)
            elif self.decoding.can_use_cuda_graph:
                yield from self._run_cuda_graph(running)
            else:
                yield from self._run_step(running)
            is_cache_empty = False

    def _run_prefill(self, running: dict[int, Request]) -> RowOutputs:
        self.decoding.reset_rows()
        rows = [request.tokens[-1:] if request.is_finished else request.tokens for request in self.requests]
        ids, mask = pad_rows(rows, pad_left=True)
        needs_logits = any(request.needs_logits() for request in running.values())
        chunk_size = ids.shape[1] if self.rope_switches else PREFILL_CHUNK_SIZES[self.decoding.engine.device]
        for start in range(0, ids.shape[1], chunk_size):
            columns, is_last = slice(start, start + chunk_size), start + chunk_size >= ids.shape[1]
            logits = self.decoding.feed_tokens(
                ids[:, columns], mask[:, columns], best_only=not (is_last and needs_logits)
            )
        return [(row, request.append_token(request.select_token(logits[row, 0]))) for row, request in running.items()]

    def _run_cuda_graph(self, running: dict[int, Request]) -> RowOutputs:
        """Run decode.onnx, whose logits are copied from the device only if its own argmax does not suffice."""
        runner = self.decoding.graph_runner
        best_ids = runner.run_step(np.array([request.tokens[-1] for request in self.requests]))
        require_finite(best_ids.min() >= 0)
        self.decoding.lengths -= [request.is_finished for request in self.requests]  # or they would outgrow the cache
        token_ids = best_ids.tolist()
        if rows := [row for row, request in running.items() if request.needs_logits()]:
            logits = runner.read_logits()
            for row in rows:
                token_ids[row] = running[row].select_token(logits[row])
        return [(row, request.append_token(token_ids[row])) for row, request in running.items()]

    def _run_step(self, running: dict[int, Request]) -> RowOutputs:
        """Feed each running row its uncached tokens and its draft, and accept the draft while it matches the selection.

        A row has one uncached token, or several after a rollback to a snapshot, which it then feeds without a draft.
        """
        decoding = self.decoding
        uncached = {row: request.tokens[decoding.lengths[row] :] for row, request in running.items()}
        free_count = decoding.capacity - int(decoding.lengths.max()) - 1  # every row keeps one free position
        if max(map(len, uncached.values())) > free_count + 1:  # padding to the longest chunk would overrun another row
            return self._run_prefill(running)
        max_draft_length = free_count - 1
        chunks: list[list[int]] = [[] for _ in self.requests]
        for row, request in running.items():
            can_draft = self.can_draft and request.can_draft and len(uncached[row]) == 1
            chunks[row] = [*uncached[row], *(request.propose_draft(max_draft_length) if can_draft else [])]
        needs_logits = any(
            request.needs_logits(len(chunks[row]) - len(uncached[row])) for row, request in running.items()
        )
        ids, mask = pad_rows(chunks)
        snapshot = decoding.take_snapshot() if ids.shape[1] > 1 else None
        logits = decoding.feed_tokens(ids, mask, logits_count=ids.shape[1], best_only=not needs_logits)
        outputs = []
        for row, request in running.items():
            for column in range(len(uncached[row]) - 1, len(chunks[row])):
                if snapshot and (request.is_finished or chunks[row][column] != request.tokens[-1]):
                    decoding.roll_back(snapshot, row, int(snapshot.lengths[row]) + column)
                    break
                outputs.append((row, request.append_token(request.select_token(logits[row, column]))))
        return outputs
