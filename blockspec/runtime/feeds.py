"""A caller's arrays and rows of token ids, as validated graph inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blockspec.errors import BlockspecError
from blockspec.plan.inputs import check_shapes, check_values
from blockspec.plan.interface import StackInterface
from blockspec.runtime.engine import Feeds
from blockspec.weights import Array

Rows = Sequence[Sequence[int]]


def pad_rows(rows: Rows, pad_left: bool = False) -> tuple[Array, Array]:
    """Return the padded ids and the attention mask, each [batch, max length]."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if pad_left else mask
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = [token for row in rows for token in row]
    return ids, mask.astype(np.int64)


def build_feeds(stack: StackInterface, inputs: Any, mask: Any, *extras: Any) -> Feeds:
    """Validate the inputs of `stack`, and return them with the graph's input names and dtypes."""
    try:
        arrays = [None if array is None else np.asarray(array) for array in (inputs, mask, *extras)]
    except ValueError:
        raise BlockspecError(
            "rows must be equally long; pad them, and mark non-padding tokens in attention_mask"
        ) from None
    check_shapes(stack, 0, *arrays)
    for name, array in zip(("input_ids", "attention_mask"), arrays, strict=False):
        if array is not None and array.dtype.kind in "OSUc":
            raise BlockspecError(f"{name} must be integers, not {array.dtype}")
    check_values(stack, 0, *arrays)
    input_type: Mapping[str, Any] = (
        {"hidden_states": np.float32} if stack.vocab_size is None else {"input_ids": np.int64}
    )
    dtypes = {
        **input_type,
        "attention_mask": np.int64,
        "token_type_ids": np.int64,
        "position_ids": np.int64,
        "pair_mask": bool,
    }
    feeds = {
        name: array.astype(dtypes[name], copy=False)
        for name, array in zip(dtypes, arrays, strict=False)
        if array is not None
    }
    return {"attention_mask": np.ones(np.shape(inputs)[:2], np.int64)} | feeds
