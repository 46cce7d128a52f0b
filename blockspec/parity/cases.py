"""Parity cases: a few rows, chosen from the model's interface, then padded and split into calls in many ways.

However a row is padded or split, its non-padding tokens must give the module's outputs for that row.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files

import numpy as np

from blockspec.plan.interface import ModelInterface, StackInterface
from blockspec.runtime.text import TextProcessor
from blockspec.weights import Array

SHORT_LENGTHS = (1, 5, 11, 18)
SOURCE_LENGTHS = (7, 1, 13, 4)  # the corresponding encoder inputs' lengths
LIMIT_OVERSHOOT = 6  # tokens by which a long row exceeds an attention limit
SCORED_POSITIONS = 10  # the positions compared at the end of a long row
TEXT_LENGTH = 192
# A stack without a cache reads one row of LONG_ROW_BUDGET / parameters tokens, within these bounds and max_positions.
MIN_LONG_ROW, MAX_LONG_ROW, LONG_ROW_BUDGET = 512, 4096, 2 * 10**11
QUERY_WORDS = 7
VECTOR_COUNT = 31  # rows in the table of inputs for stacks without embeddings, and for isolated sublayers


@dataclass(frozen=True)
class Row:
    """With an encoder, `source` is its input, and `token_types`, `positions` and the pair mask apply to it."""

    ids: Array
    source: Array
    token_types: Array
    positions: Array
    scored: int  # how many of the last positions are compared

    @property
    def first_stack_ids(self) -> Array:
        return self.source if len(self.source) else self.ids

    def build_pair_mask(self) -> Array:
        """Return an irregular mask, in which every seventh query has no visible key."""
        query, key = np.ogrid[: len(self.first_stack_ids), : len(self.first_stack_ids)]
        return np.asarray(((3 * query + 5 * key) % 4 != 1) & (query % 7 != 3))


@dataclass(frozen=True)
class Case:
    name: str
    rows: tuple[int | None, ...]  # row indices; None is a row of only padding
    call_lengths: tuple[tuple[int, ...], ...]  # for each call, the tokens that each row contributes
    padding_side: str = "right"  # right, left or scattered
    mode: str = "growing"  # the cache: growing, in place or replayed; or, without one, pooled only
    logit_count: int | None = None  # how many of the last columns' logits are requested

    def build_masks(self) -> list[Array]:
        return [build_mask(lengths, self.padding_side) for lengths in self.call_lengths]


def build_mask(counts: Sequence[int], padding_side: str) -> Array:
    """Return a mask with `counts` non-padding tokens in its rows."""
    width = max(*counts, 1) + (2 if padding_side == "scattered" else 0)
    mask = np.arange(width) < np.array(counts)[:, None]
    if padding_side == "scattered":
        return np.asarray(mask[:, np.argsort(np.arange(width) * 0.618 % 1)[::-1]])
    return mask[:, ::-1] if padding_side == "left" else mask


def get_attention_limits(stack: StackInterface) -> set[int]:
    """Return the lengths above which attention behaves differently."""
    return {
        limit for limit in stack.attention_limits if max(SHORT_LENGTHS) - LIMIT_OVERSHOOT < limit < stack.max_positions
    }


def read_paragraphs() -> list[str]:
    return files(__package__).joinpath("passage.txt").read_text("utf-8").splitlines()


def choose_rows(interface: ModelInterface, text: TextProcessor, lossy: bool) -> list[Row]:
    """Return the rows, short ones first. With a tokenizer they are English text, as a trained model expects."""
    rng, first_stack = np.random.default_rng(0), interface.stacks[0]
    paragraphs = read_paragraphs()

    def choose_token_ids(stack: StackInterface, length: int, start: int) -> Array:
        length, vocab_size = min(length, stack.max_positions), stack.vocab_size or VECTOR_COUNT
        if "tokenizer.json" not in text.assets:
            return rng.integers(vocab_size, size=length)
        paragraph_index = start % len(paragraphs)
        (encoding,) = text.encode([" ".join(paragraphs[paragraph_index:] + paragraphs[:paragraph_index])])
        ids = np.resize(np.array(encoding.ids or [0]), length)
        if length > 1 and encoding.special_tokens_mask[-1:] == [1]:  # truncate as the tokenizer does, keeping [SEP]
            ids[-1] = encoding.ids[-1]
        return np.asarray(ids % vocab_size)

    def build_row(start: int, length: int, source_length: int, scored: int | None = None) -> Row:
        ids = choose_token_ids(interface.stack, length, start)
        source = choose_token_ids(interface.encoder, source_length, start) if interface.encoder else ids[:0]
        token_count = len(source) or len(ids)
        # The last tokens have type 0, as generated ones do.
        token_types = (np.arange(token_count) < (token_count - 2) // 2) * max(first_stack.token_types - 1, 0)
        positions = np.minimum(
            np.arange(token_count) + np.arange(token_count) // 4 + start, first_stack.max_positions - 1
        )
        return Row(ids, source, token_types, positions, min(len(ids), scored or len(ids)))

    rows = [build_row(index, *lengths) for index, lengths in enumerate(zip(SHORT_LENGTHS, SOURCE_LENGTHS, strict=True))]
    rows += [
        build_row(0, limit + LIMIT_OVERSHOOT, 9, SCORED_POSITIONS)
        for limit in sorted(get_attention_limits(interface.stack))
    ]
    if interface.generates and len(rows) == len(SHORT_LENGTHS):  # a row for `logits_from` to slice, like a long row
        rows.append(build_row(4, SCORED_POSITIONS + LIMIT_OVERSHOOT, 9, SCORED_POSITIONS))
    if interface.encoder:
        rows += [build_row(0, 9, limit + LIMIT_OVERSHOOT) for limit in sorted(get_attention_limits(interface.encoder))]
    if interface.encoder or not interface.generates:  # `long_context` covers a stack that has a cache
        length = min(first_stack.max_positions, max(MIN_LONG_ROW, min(MAX_LONG_ROW, LONG_ROW_BUDGET // interface.size)))
        if length > max(len(existing.first_stack_ids) for existing in rows):
            rows.append(
                build_row(0, 9, length) if interface.generates else build_row(0, length, length, SCORED_POSITIONS)
            )
    if (
        lossy
        and interface.head.kind == "classifier"
        and interface.head.outputs == 1
        and "tokenizer.json" in text.assets
    ):
        rows += _build_ranking_rows(interface, text, paragraphs)
    if lossy:  # KL divergence and agreement need many positions, or many rows where the head pools
        starts, length = (range(len(paragraphs)), 40) if interface.head.pool else ((0, 4), TEXT_LENGTH)
        rows += [build_row(start, length, length) for start in starts]
    return rows


def _build_ranking_rows(interface: ModelInterface, text: TextProcessor, paragraphs: Sequence[str]) -> Iterator[Row]:
    """(query, passage) pairs of graded relevance. A reranker gives single texts almost equal scores."""
    pairs = []
    for index, paragraph in enumerate(paragraphs):
        words = paragraph.split()
        query, unrelated = " ".join(words[:QUERY_WORDS]), paragraphs[index - 1]
        passages = (words, words[QUERY_WORDS // 2 :], words[QUERY_WORDS:], unrelated.split())
        pairs += [(query, " ".join(passage)) for passage in passages]
    stack = interface.stacks[0]
    type_count = stack.token_types or 1
    for encoding in text.encode(
        pairs, truncate_to=min(stack.max_positions, interface.stack.max_positions, TEXT_LENGTH)
    ):
        ids = np.array(encoding.ids or [0]) % (stack.vocab_size or VECTOR_COUNT)
        token_types = np.minimum(encoding.type_ids or [0], type_count - 1)
        yield Row(
            ids,
            ids if interface.encoder else ids[:0],
            token_types,
            np.arange(len(ids)),
            min(len(ids), SCORED_POSITIONS),
        )


def choose_cases(
    interface: ModelInterface, rows: Sequence[Row], inputs: Collection[str], has_decode_graph: bool
) -> Iterator[Case]:
    """`inputs` names the graph's extra and optional inputs."""

    def build_single_call(name: str, row_indices: tuple[int | None, ...], padding_side: str = "right") -> Case:
        lengths = tuple(0 if row_index is None else len(rows[row_index].ids) for row_index in row_indices)
        return Case(name, row_indices, (lengths,), padding_side)

    def build_multiple_calls(
        name: str, row_indices: tuple[int, ...], later_calls: list[tuple[int, ...]], padding_side: str = "left"
    ) -> Case:
        """Each of `later_calls` takes up to its given token counts, and the first call takes the remainder."""
        remaining = [
            len(rows[row_index].ids) - _get_min_first_call_length(interface, rows[row_index], "position_ids" in inputs)
            for row_index in row_indices
        ]
        call_lengths = []
        for requested in later_calls:
            call_lengths.append(tuple(min(pair) for pair in zip(requested, remaining, strict=True)))
            remaining = [count - taken for count, taken in zip(remaining, call_lengths[-1], strict=True)]
        first_lengths = tuple(
            len(rows[row_index].ids) - sum(lengths[batch_index] for lengths in call_lengths)
            for batch_index, row_index in enumerate(row_indices)
        )
        return Case(name, row_indices, (first_lengths, *call_lengths), padding_side)

    # Session never passes a pair mask, nor caches padding.
    can_update_in_place = interface.encoder or "pair_mask" not in inputs
    yield build_single_call("one token", (0,))
    yield build_single_call("no padding", (3,))
    yield build_single_call("a ragged batch, padded on the right", (2, 0, 3, 1))
    yield build_single_call("a ragged batch, padded on the left", (1, 3, 0, 2), "left")
    yield (scattered_case := build_single_call("gaps, and a row of padding alone", (2, None, 1), "scattered"))
    if "pooled_only" in inputs:
        yield replace(scattered_case, name="finishing the pooled token alone", mode="pooled only")
    if interface.generates:
        decode_case = build_multiple_calls("cached decoding", (3, 1, 2), [(1, 1, 1)] * 3)
        chunk_case = build_multiple_calls(
            "padded later chunks and idle rows", (3, 2, 1), [(4, 0, 2), (0, 3, 0), (2, 1, 0)], "scattered"
        )
        yield from (decode_case, chunk_case)
        if can_update_in_place:
            yield replace(chunk_case, name="a cache updated in place", mode="in place")
        if has_decode_graph and all(0 not in lengths for lengths in decode_case.call_lengths):
            yield replace(decode_case, name="replayed decode steps", mode="replayed")
    for index, row in list(enumerate(rows))[len(SHORT_LENGTHS) :]:
        name = f"{len(row.first_stack_ids)} tokens (row {index})"
        if interface.generates and row.scored < len(row.ids):
            yield (long_case := replace(build_multiple_calls(name, (index,), [(1,)] * 3), logit_count=SCORED_POSITIONS))
            if can_update_in_place:
                mode = "replayed" if has_decode_graph and (0,) not in long_case.call_lengths else "in place"
                yield replace(long_case, name=f"{name}, {mode}", mode=mode)
        else:
            yield build_single_call(name, (index,))


def _get_min_first_call_length(interface: ModelInterface, row: Row, has_position_ids: bool) -> int:
    """Return the minimum length of a row's first call. A cache that crosses LongRoPE's switch is always stale."""
    positions = row.positions if has_position_ids and not interface.encoder else np.arange(len(row.ids))
    return max([1, *(int(np.argmax(positions >= switch)) + 1 for switch in interface.stack.rope_switches)])
