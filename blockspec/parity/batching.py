"""Convert rows to a batch of named inputs, which is the same for the module and for a graph."""

from collections.abc import Sequence

import numpy as np

from blockspec.parity.cases import VECTOR_COUNT, Row
from blockspec.plan.interface import ModelInterface, StackInterface
from blockspec.weights import Array


def scatter_rows(values: Sequence[Array], mask: Array, fill_value: float = 0) -> Array:
    """Scatter each row's `values` to the true entries of `mask`, with `fill_value` elsewhere."""
    concatenated = np.concatenate(values)
    result = np.full((*mask.shape, *concatenated.shape[1:]), fill_value, concatenated.dtype)
    result[mask] = concatenated
    return result


def build_stack_inputs(
    interface: ModelInterface,
    stack: StackInterface,
    rows: Sequence[Row | None],
    mask: Array,
    vectors: Array,
    extra_inputs: Sequence[str],
) -> dict[str, Array]:
    """Return the inputs of all of a case's calls, concatenated. `fresh` is the input of isolated sublayers."""
    nonempty_rows = [row for row in rows if row is not None]
    row_ids = [row.source if stack is interface.encoder else row.ids for row in nonempty_rows]
    table = vectors[:, : stack.d_model].astype(np.float32)
    inputs = {"attention_mask": mask.astype(np.int64)}
    if stack.vocab_size is None:
        inputs["hidden_states"] = scatter_rows([table[ids % VECTOR_COUNT] for ids in row_ids], mask, fill_value=7)
    else:
        inputs["input_ids"] = scatter_rows(row_ids, mask, fill_value=stack.vocab_size - 1)
    inputs["fresh"] = scatter_rows([table[(ids + 3 * np.arange(len(ids))) % VECTOR_COUNT] for ids in row_ids], mask)
    if stack is not interface.stacks[0]:
        return inputs
    if stack.token_types:
        inputs["token_type_ids"] = scatter_rows([row.token_types for row in nonempty_rows], mask)
    if "position_ids" in extra_inputs:
        inputs["position_ids"] = scatter_rows([row.positions for row in nonempty_rows], mask)
    if "pair_mask" in extra_inputs:
        inputs["pair_mask"] = np.ones((*mask.shape, mask.shape[1]), bool)
        for pair_mask, row_mask, row in zip(inputs["pair_mask"], mask, rows, strict=True):
            if row is not None:
                pair_mask[np.ix_(row_mask, row_mask)] = row.build_pair_mask()
    return inputs


def get_scored_columns(mask: Array, row: Row) -> Array:
    """Return the columns of `row`'s compared tokens in the 1-D `mask`. They repeat if an encoder's row is too short."""
    token_columns = np.flatnonzero(mask)
    return token_columns[np.arange(-row.scored, 0) % len(token_columns)]
