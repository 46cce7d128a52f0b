"""Builds the calibration batches for quantisation."""

import json
import os
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from blockspec.errors import BlockspecError
from blockspec.plan import Plan, structure
from blockspec.weights import Array

Calibration = str | os.PathLike[str] | Sequence[str] | Sequence[Sequence[int]]  # a text file, texts, or rows of ids
Encode = Callable[[Sequence[str], int], list[list[int]]]  # (texts, max length) -> ids with special tokens
Batch = dict[str, torch.Tensor]

CALIBRATION_TOKEN_COUNTS = {"int8": 4096, "int4": 8192}
SENSITIVITY_TOKEN_COUNT = 2048
ROW_LENGTH = 256
POOLED_ROW_LENGTH = 64  # pooled models mostly take single sentences
PHRASE_LENGTH = 3  # odd, or the power-of-two sampling stride in smoothing would select only first tokens
MIN_TOKEN_COUNT = 256
CHARACTERS_PER_TOKEN = 8  # above any tokenizer's average, so that each excerpt fills its row


def read_default_text() -> str:
    """Read the default calibration text: varied short passages, mostly English, disjoint from the parity text."""
    return files(__package__).joinpath("calibration.txt").read_text("utf-8")


def tokenize_calibration_rows(
    plan: Plan, calibration: Calibration | None, encode: Encode | None, token_count: int
) -> Array | None:
    """Return token ids, [rows, length], sampled evenly from `calibration` or the default text.

    Return None if `calibration` is None and the model has no tokenizer or no vocabulary.
    """
    vocab_size = min(stack.vocab_size or 0 for stack in plan.stacks)
    length = min(POOLED_ROW_LENGTH if plan.head.pool else ROW_LENGTH, *(stack.max_positions for stack in plan.stacks))
    if calibration is None and not (encode and vocab_size):
        return None
    if not vocab_size:
        raise BlockspecError("this model reads hidden states, not tokens, so it cannot use calibration text")
    items = (
        [read_default_text()]
        if calibration is None
        else [_read_text_file(calibration)]
        if isinstance(calibration, str | os.PathLike)
        else calibration
    )
    if texts := [item for item in items if isinstance(item, str)]:
        if encode is None:
            raise BlockspecError("this model has no tokenizer, so calibration= must be rows of token ids, not text")
        text, row_count = "\n\n".join(texts), token_count // length
        starts = range(0, len(text), max(len(text) // row_count, 3 * length))[:row_count]
        items = encode(
            [text[start : start + CHARACTERS_PER_TOKEN * length].split(" ", 1)[-1] for start in starts], length
        )
    ids = np.concatenate([np.ravel(item) for item in items if np.size(item)] or [np.zeros(0, np.int64)])
    if len(ids) < MIN_TOKEN_COUNT:
        raise BlockspecError(f"calibration needs at least {MIN_TOKEN_COUNT} tokens, and was given {len(ids)}")
    if ids.dtype.kind not in "iu" or (not texts and not 0 <= ids.min() <= ids.max() < vocab_size):
        raise BlockspecError(f"calibration ids must be integers from 0 to {vocab_size - 1}")
    rows = ids[: len(ids) // length * length].reshape(-1, length).astype(np.int64) % vocab_size
    return subsample_rows(rows, token_count)


def subsample_rows(rows: Array, token_count: int) -> Array:
    """Return evenly spaced `rows` that total at most `token_count` tokens, and at least one row."""
    row_count = min(len(rows), max(token_count // rows.shape[1], 1))
    return np.asarray(rows[np.arange(row_count) * len(rows) // row_count])


def build_sensitivity_batch(plan: Plan, rows: Array, decoder_start_id: int) -> Batch:
    """Build the batch for sensitivity estimation.

    Pooling averages errors out, so a pooled model gets its worst-case inputs: short phrases and single tokens.
    """
    if plan.head.pool:
        return build_batch(
            plan,
            subsample_rows(_split_into_phrases(rows), SENSITIVITY_TOKEN_COUNT),
            decoder_start_id,
            isolation_stride=2,
        )
    return build_batch(plan, subsample_rows(rows, SENSITIVITY_TOKEN_COUNT), decoder_start_id)


def _split_into_phrases(rows: Array) -> Array:
    """Split each row into phrases of PHRASE_LENGTH tokens, each wrapped in the row's first and last (special) token."""
    phrase_count = (rows.shape[1] - 2) // PHRASE_LENGTH
    if phrase_count < 2:
        return rows
    first_tokens, last_tokens = (rows[:, [column]].repeat(phrase_count, axis=0) for column in (0, -1))
    return np.hstack(
        [first_tokens, rows[:, 1 : 1 + phrase_count * PHRASE_LENGTH].reshape(-1, PHRASE_LENGTH), last_tokens]
    )


def _read_text_file(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        raise BlockspecError(f"cannot read the calibration text {str(path)[:200]!r} as a UTF-8 file: {error}") from None


def create_random_rows(plan: Plan) -> Array:
    """Return random token ids, which suffice to reveal outlier channels and correlations between channels."""
    length = min(POOLED_ROW_LENGTH, *(stack.max_positions for stack in plan.stacks))
    token_count = min(max(2048, 8 * plan.stack.d_model), CALIBRATION_TOKEN_COUNTS["int8"])
    vocab_size = min(stack.vocab_size or 1 for stack in plan.stacks)
    return np.random.default_rng(1).integers(vocab_size, size=(-(-token_count // length), length))


def build_batch(plan: Plan, rows: Array, decoder_start_id: int, isolation_stride: int = 4) -> Batch:
    """Build the module's inputs from `rows`. A decoder is teacher-forced to copy the encoder's input.

    In a bidirectional or pooled model without an encoder, the first token of every `isolation_stride`-th row attends
    only to itself.
    """

    def create_inputs(stack: structure.Stack, ids: Array) -> torch.Tensor:
        if stack.vocab_size is not None:
            return torch.tensor(ids)
        return torch.from_numpy(np.random.default_rng(1).standard_normal((*ids.shape, stack.d_model), np.float32))

    batch = {"input_ids": create_inputs(plan.stacks[0], rows)}
    if plan.encoder:
        shifted = np.pad(rows[:, :-1], ((0, 0), (1, 0)), constant_values=decoder_start_id)
        batch["decoder_input_ids"] = create_inputs(plan.stack, shifted)
    if plan.stacks[0].embedding.token_types > 1:  # every fourth row is a sentence pair
        row, column = np.indices(rows.shape)
        batch["token_type_ids"] = torch.tensor((row % 4 == 3) & (2 * column >= rows.shape[1])).long()
    if (plan.head.pool or not plan.stack.causal) and not plan.encoder:
        # A causal model's first token attends only to itself, and has outlier activations. Reproduce that in some rows.
        batch["pair_mask"] = torch.ones(*rows.shape, rows.shape[1], dtype=torch.bool)
        batch["pair_mask"][::isolation_stride, 0, 1:] = False
    return batch
