"""Training data. A batch depends only on the seed and the step, so resuming is exact and variants are comparable."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockspec.errors import BlockspecError
from blockspec.study import text
from blockspec.study.recipe import BUILT_IN_DATA, Recipe
from blockspec.study.token_file import DTYPE_HINT, TOKEN_FILE_SUFFIXES, TokenFile, TokenIds, open_token_file

IGNORE_INDEX = -100  # a target that is excluded from the loss
HELD_OUT_FRACTION, MAX_HELD_OUT_TOKENS = 0.1, 1 << 22
RECALL_KEY_COUNT, RECALL_VALUE_COUNT = 16, 32
SCAN_CHUNK_SIZE = 1 << 22  # tokens per read

logger = logging.getLogger("blockspec")


class Batch(NamedTuple):
    inputs: TokenIds  # [rows, length]
    targets: TokenIds


@dataclass(frozen=True)
class Corpus:
    tokens: TokenIds | TokenFile | None  # None for the recall task, which is generated for each batch
    digest: str
    length: int
    id_limit: int  # exclusive upper bound of the token ids
    mask_token: int | None  # None for causal modelling
    assets: Mapping[str, bytes]  # tokenizer files to save with the trained model


def open_corpus(recipe: Recipe, length: int, vocab_size: int, masked: bool, assets: Mapping[str, bytes]) -> Corpus:
    """Load and validate `recipe.data`. The tokenizer is `recipe.tokenizer`, or else that in the model's `assets`."""
    recipe.check_unused_settings(masked)
    if recipe.data == "recall":
        if masked or vocab_size < RECALL_KEY_COUNT + RECALL_VALUE_COUNT or length < 2 * (RECALL_KEY_COUNT + 1):
            requirement = (
                f"a vocabulary of {RECALL_KEY_COUNT + RECALL_VALUE_COUNT} and a length of {2 * (RECALL_KEY_COUNT + 1)}"
            )
            raise BlockspecError(f"the recall task needs a causal model, and at least {requirement}")
        return Corpus(None, "recall", length, RECALL_KEY_COUNT + RECALL_VALUE_COUNT, None, assets)
    try:
        assets = text.read_tokenizer_assets(recipe.tokenizer) if recipe.tokenizer else assets
        tokens, assets = _read_tokens(recipe, vocab_size, masked, assets)
    except OSError as error:
        hint = f"data is {', '.join(BUILT_IN_DATA)}, a text file or a token file"
        raise BlockspecError(f"cannot read {error.filename}: {error.strerror}; {hint}") from None
    ids = tokens.open() if isinstance(tokens, TokenFile) else tokens
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise BlockspecError(f"{recipe.data} holds {ids.dtype} of shape {list(ids.shape)}, not one row of integers")
    if len(ids) < (min_token_count := 2 * (length + 1)):
        raise BlockspecError(
            f"{recipe.data} has {len(ids):,} tokens; a length of {length} needs at least {min_token_count:,}"
        )
    digest, min_id, max_id = _scan_ids(ids)
    if min_id < 0 or max_id >= vocab_size:
        invalid_id = min_id if min_id < 0 else max_id
        message = f"{recipe.data} has the token id {invalid_id}, but the model's vocab_size is {vocab_size}"
        if isinstance(tokens, TokenFile) and tokens.dtype:
            message += f". It was read as {tokens.dtype}; if that is wrong, {DTYPE_HINT}"
        raise BlockspecError(message)
    mask_token = _resolve_mask_token(recipe, assets, max_id, vocab_size) if masked else None
    return Corpus(tokens, digest, length, max_id + 1, mask_token, assets)


def _read_tokens(
    recipe: Recipe, vocab_size: int, masked: bool, assets: Mapping[str, bytes]
) -> tuple[TokenIds | TokenFile, Mapping[str, bytes]]:
    path, tokenizer_json = Path(recipe.data).expanduser(), assets.get(text.TOKENIZER_FILE)
    tokenizer = None if tokenizer_json is None else text.parse_tokenizer(tokenizer_json)
    min_vocab_size = 256 if tokenizer is None else max(tokenizer.get_vocab().values(), default=0) + 1
    is_token_file = path.suffix.lower() in TOKEN_FILE_SUFFIXES
    if min_vocab_size > vocab_size and (tokenizer is not None or not is_token_file):
        subject = "text is read as bytes, which need" if tokenizer is None else "the tokenizer needs"
        raise BlockspecError(f"{subject} a vocab_size of {min_vocab_size}, but the model's is {vocab_size}")
    if is_token_file:
        return open_token_file(path, recipe.token_dtype, vocab_size), assets
    corpus_text = text.load_english_text() if recipe.data == "english" else text.read_text(path)
    if tokenizer is not None and tokenizer_json != text.create_byte_tokenizer(masked):
        return text.tokenize_text(corpus_text, tokenizer), assets
    if tokenizer is None and vocab_size > 2 * min_vocab_size:
        logger.warning("With no tokenizer, text is read as bytes: 256 of the model's %s tokens.", f"{vocab_size:,}")
    return np.frombuffer(corpus_text.encode(), np.uint8), {text.TOKENIZER_FILE: text.create_byte_tokenizer(masked)}


def _scan_ids(ids: TokenIds) -> tuple[str, int, int]:
    """Return the SHA-256 digest, the minimum and the maximum of `ids`."""
    digest, min_id, max_id = hashlib.sha256(ids.dtype.str.encode()), 0, 0
    for start in range(0, len(ids), SCAN_CHUNK_SIZE):
        chunk = ids[start : start + SCAN_CHUNK_SIZE]
        digest.update(chunk.tobytes())
        min_id, max_id = min(min_id, int(chunk.min())), max(max_id, int(chunk.max()))
    return digest.hexdigest(), min_id, max_id


def check_unchanged(corpus: Corpus) -> None:
    """Raise BlockspecError if a token file, sent to this process as a path, does not match `corpus.digest`."""
    if isinstance(corpus.tokens, TokenFile) and _scan_ids(corpus.tokens.open())[0] != corpus.digest:
        raise BlockspecError(f"{corpus.tokens.path} has changed, or has different content on the worker's machine")


def _resolve_mask_token(recipe: Recipe, assets: Mapping[str, bytes], max_id: int, vocab_size: int) -> int:
    mask_id = recipe.mask_token
    if mask_id is None and (tokenizer_json := assets.get(text.TOKENIZER_FILE)):
        vocabulary = text.parse_tokenizer(tokenizer_json).get_vocab()
        mask_id = next((vocabulary[name] for name in text.MASK_TOKEN_NAMES if name in vocabulary), None)
    if mask_id is None and max_id == vocab_size - 1:
        raise BlockspecError("no id is free for the mask; set mask_token, or increase vocab_size by 1")
    if mask_id is not None and mask_id >= vocab_size:
        raise BlockspecError(f"mask_token is {mask_id}, but the model's vocab_size is {vocab_size}")
    return vocab_size - 1 if mask_id is None else mask_id


class BatchSampler:
    """Samples rows at random offsets in the corpus. Its tail is the held-out split, the same for every seed."""

    def __init__(self, corpus: Corpus, recipe: Recipe, seed: int) -> None:
        self.corpus, self.recipe, self.seed = corpus, recipe, seed
        self.ids = corpus.tokens.open() if isinstance(corpus.tokens, TokenFile) else corpus.tokens
        self.window_length = corpus.length + 1  # causal targets are shifted by one token
        token_count = 0 if self.ids is None else len(self.ids)
        self.held_out_start = token_count - max(
            min(int(HELD_OUT_FRACTION * token_count), MAX_HELD_OUT_TOKENS), self.window_length
        )

    def sample_training_batch(self, step: int) -> Batch:
        rng = np.random.default_rng([0, self.seed, step])
        if self.ids is None:
            return self._generate_recall_batch(self.recipe.batch, rng)
        return self._build_batch(
            self.ids, rng.integers(0, self.held_out_start - self.window_length + 1, self.recipe.batch), rng
        )

    def iterate_held_out_batches(self) -> Iterator[Batch]:
        """Yield batches of non-overlapping rows, evenly spaced over the held-out split."""
        length, batch_size = self.corpus.length, self.recipe.batch
        row_count = max(self.recipe.eval_tokens // length, 1)
        if self.ids is not None:
            available_rows = (len(self.ids) - self.held_out_start - 1) // length
            row_count = min(row_count, available_rows)
            starts = self.held_out_start + np.arange(row_count) * available_rows // row_count * length
        for row_offset in range(0, row_count, batch_size):
            rng = np.random.default_rng([1, 0, row_offset])
            if self.ids is None:
                yield self._generate_recall_batch(min(batch_size, row_count - row_offset), rng)
            else:
                yield self._build_batch(self.ids, starts[row_offset : row_offset + batch_size], rng)

    def _build_batch(self, ids: TokenIds, starts: TokenIds, rng: np.random.Generator) -> Batch:
        window = np.asarray(ids[starts[:, None] + np.arange(self.window_length)], np.int64)
        if self.corpus.mask_token is None:
            return Batch(window[:, :-1], window[:, 1:])
        # As in BERT: of the selected tokens, 80% are masked, 10% are replaced at random and 10% are unchanged.
        original, mask_draws = window[:, :-1], rng.random((len(starts), self.corpus.length))
        selected_count = max(round(self.recipe.mask_rate * self.corpus.length), 1)
        is_selected = rng.random(original.shape).argsort(axis=1) < selected_count
        random_ids = rng.integers(0, self.corpus.id_limit, original.shape)
        corrupted = np.select([mask_draws < 0.8, mask_draws < 0.9], [self.corpus.mask_token, random_ids], original)
        return Batch(np.where(is_selected, corrupted, original), np.where(is_selected, original, IGNORE_INDEX))

    def _generate_recall_batch(self, row_count: int, rng: np.random.Generator) -> Batch:
        """Generate key-value sequences, with a new mapping in each row. A value is scored only after its first use."""
        pair_count = (self.window_length + 1) // 2
        # Zipf-distributed keys: with uniform keys, a small model stays on the initial loss plateau far longer.
        frequency = 1 / np.arange(1, RECALL_KEY_COUNT + 1)
        keys = rng.choice(RECALL_KEY_COUNT, (row_count, pair_count), p=frequency / frequency.sum())
        value_table = RECALL_KEY_COUNT + rng.integers(0, RECALL_VALUE_COUNT, (row_count, RECALL_KEY_COUNT))
        values = np.take_along_axis(value_table, keys, axis=1)
        occurrence_counts = (keys[..., None] == np.arange(RECALL_KEY_COUNT)).cumsum(axis=1)
        is_repeated = np.take_along_axis(occurrence_counts, keys[..., None], axis=2)[..., 0] > 1

        def interleave_ids(even_ids: TokenIds, odd_ids: TokenIds) -> TokenIds:
            return np.stack([even_ids, odd_ids], axis=2).reshape(row_count, -1)[:, : self.corpus.length]

        value_targets = np.where(is_repeated, values, IGNORE_INDEX)
        return Batch(interleave_ids(keys, values), interleave_ids(value_targets, np.full_like(keys, IGNORE_INDEX)))
