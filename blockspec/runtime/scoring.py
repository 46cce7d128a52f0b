"""`Session.embed` and `Session.classify`: texts in, vectors or labels out."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from blockspec.errors import BlockspecError
from blockspec.runtime.engine import Engine
from blockspec.runtime.feeds import Rows, pad_rows
from blockspec.runtime.forward import run_forward
from blockspec.runtime.generation_config import GenerationConfig
from blockspec.runtime.labels import label_row
from blockspec.runtime.prompts import Prompts, require_positive_integer
from blockspec.runtime.sampling import require_finite
from blockspec.runtime.text import TextProcessor
from blockspec.runtime.tokenization import tokenize_for_scoring
from blockspec.weights import Array

BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}  # by device; on the CPU, activations then fit in the processor's cache


class Scorer:
    """The `options` of each method are keyword arguments for `tokenize_for_scoring`."""

    def __init__(self, engine: Engine, text: TextProcessor) -> None:
        self.engine, self.interface, self.text = engine, engine.interface, text
        self.decoder_start = GenerationConfig(text.assets).decoder_start[0]

    def embed(self, texts: Any, dimensions: int | None, **options: Any) -> Array:
        head = self.interface.head
        if head.kind != "pooled":
            raise BlockspecError(f"embedding needs a pooled head, not {head.kind}; export with --set head=pooled")
        require_positive_integer("dimensions", dimensions)
        if dimensions and dimensions > head.outputs:
            raise BlockspecError(f"dimensions is {dimensions}, but the embedding has only {head.outputs}")
        prompts = tokenize_for_scoring(self.text, texts, self.interface.stacks[0].max_positions, **options)
        vectors = np.array(self._compute_outputs(prompts), np.float32).reshape(-1, head.outputs)
        vectors = np.ascontiguousarray(vectors[:, : dimensions or self.text.sentence_settings.truncate_dim])
        return vectors if prompts.is_batch else vectors[0]

    def classify(self, texts: Any, **options: Any) -> Any:
        head = self.interface.head
        if head.kind not in ("classifier", "token_classifier", "masked_lm"):
            raise BlockspecError(f"a head of type {head.kind} gives no labels; Session.run gives its raw output")
        prompts = tokenize_for_scoring(self.text, texts, self.interface.stacks[0].max_positions, **options)
        outputs = self._compute_outputs(prompts)
        results = [label_row(head, self.text, prompts, row, logits) for row, logits in enumerate(outputs)]
        return results if prompts.is_batch else results[0]

    def _compute_outputs(self, prompts: Prompts) -> list[Array]:
        """Return the head's output for each row of `prompts`, in their order."""
        outputs: dict[int, Array] = {}
        for indices in _batch_by_length(prompts.rows, BATCH_TOKENS[self.engine.device]):
            rows = [prompts.rows[index] for index in indices]
            extras: dict[str, Any] = {"prompt_length": prompts.prompt_length} if self.interface.head.skip_prompt else {}
            if prompts.encodings and self.text.uses_token_types and self.interface.stacks[0].token_types:
                extras["token_type_ids"] = pad_rows([prompts.encodings[index].type_ids for index in indices])[0]
            if self.interface.encoder:  # the decoder's input is the same row, shifted right
                shifted = pad_rows([[self.decoder_start, *row[:-1]] for row in rows])
                extras |= dict(zip(("decoder_input_ids", "decoder_attention_mask"), shifted, strict=True))
            output = run_forward(self.engine, *pad_rows(rows), **extras)
            require_finite(bool(np.isfinite(output).all()))
            outputs |= zip(indices, output, strict=True)
        return [outputs[index] for index in range(len(prompts.rows))]


def _batch_by_length(rows: Rows, max_token_count: int) -> Iterator[list[int]]:
    """Yield row indices by ascending length, in batches of one row or at most `max_token_count` padded tokens."""
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        if batch and (len(batch) + 1) * len(rows[index]) > max_token_count:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
