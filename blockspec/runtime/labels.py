"""Convert a row's logits to labels and scores."""

from typing import Any

import numpy as np

from blockspec.errors import BlockspecError
from blockspec.plan.interface import HeadInterface
from blockspec.runtime.prompts import Prompts
from blockspec.runtime.sampling import log_softmax
from blockspec.runtime.text import TextProcessor
from blockspec.weights import Array

MASK_CANDIDATE_COUNT = 5
DEFAULT_MASK_TOKENS = ("[MASK]", "<mask>")


def compute_scores(function: str, logits: Array) -> Array:
    """Apply `head.scores` to one row's logits, which are [labels] or, without padding, [length, labels]."""
    if function == "none":
        return logits
    if function == "sigmoid":
        log_scores = -np.logaddexp(0, -logits)
    else:
        log_scores = log_softmax(logits.T).T if function == "position_softmax" else log_softmax(logits)
    return np.asarray(np.exp(log_scores))


def label_row(head: HeadInterface, text: TextProcessor, prompts: Prompts, row: int, logits: Array) -> list[Any]:
    """Return labels and scores for `prompts.rows[row]`, whose per-token `logits` may be padded on the right."""
    ids = prompts.rows[row]
    scores = compute_scores(head.scores, logits if head.pool else logits[: len(ids)])

    def get_label(index: int) -> str:
        return head.labels[index] if head.labels else text.tokenizer.decode([index], skip_special_tokens=False).strip()

    def rank_labels(scores: Array, count: int | None) -> list[dict[str, Any]]:
        indices = np.argsort(-scores, kind="stable")[:count].tolist()
        return [{"label": get_label(index), "score": float(scores[index])} for index in indices]

    def label_token(position: int) -> dict[str, Any]:
        """Under `position_softmax` the labels are independent, so `scores` has every label's."""
        best = rank_labels(scores[position], 1)[0]
        if head.scores == "position_softmax":
            best["scores"] = dict(zip(head.labels, scores[position].tolist(), strict=True))
        return best

    if head.kind == "classifier":
        return rank_labels(scores, None)
    if head.kind == "masked_lm":
        mask_tokens = [text.special_tokens.get("mask_token", ""), *DEFAULT_MASK_TOKENS]
        mask_token = next(
            (token for token in mask_tokens if text.tokenizer.token_to_id(token) is not None), "a mask token"
        )
        if not (
            positions := [
                position for position, token in enumerate(ids) if token == text.tokenizer.token_to_id(mask_token)
            ]
        ):
            raise BlockspecError(f"there is nothing to fill in; put {mask_token} in the text")
        return [
            {"position": position, **candidate}
            for position in positions
            for candidate in rank_labels(scores[position], MASK_CANDIDATE_COUNT)
        ]
    if not prompts.encodings:
        return [{"token": token, **label_token(position)} for position, token in enumerate(ids)]
    encoding = prompts.encodings[row]
    spans = zip(encoding.tokens, encoding.sequence_ids, encoding.offsets, encoding.special_tokens_mask, strict=True)
    is_pair = encoding.n_sequences == 2
    return [
        {
            "token": token,
            **({"sequence": sequence} if is_pair else {}),
            "start": start,
            "end": end,
            **label_token(position),
        }
        for position, (token, sequence, (start, end), is_special) in enumerate(spans)
        if not is_special
    ]
