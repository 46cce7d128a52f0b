"""Input validation shared by the torch module and Session. Arguments may be torch tensors or numpy arrays."""

from typing import Any

from blockspec.errors import BlockspecError
from blockspec.plan.interface import StackInterface


def check_shapes(
    stack: StackInterface,
    past_length: int,
    inputs: Any,
    attention_mask: Any,
    token_type_ids: Any = None,
    position_ids: Any = None,
    pair_mask: Any = None,
) -> None:
    if stack.vocab_size is None:
        if inputs.ndim != 3 or inputs.shape[2] != stack.d_model:
            raise BlockspecError(f"a bare stack takes [batch, length, {stack.d_model}], not {list(inputs.shape)}")
    elif inputs.ndim != 2:
        raise BlockspecError(f"input_ids must be [batch, length], not {list(inputs.shape)}")
    batch_size, new_length = inputs.shape[:2]
    if batch_size == 0 or new_length == 0:
        raise BlockspecError("the input is empty")
    if token_type_ids is not None and not stack.token_types:
        raise BlockspecError("this model has no token types, so it takes no token_type_ids")
    if position_ids is not None and not stack.reads_positions:
        raise BlockspecError(
            "this model takes no position_ids: they require learned, sinusoidal or rope positions, or query_temperature"
        )
    for name, value, shape in (
        ("attention_mask", attention_mask, (batch_size, past_length + new_length)),
        ("token_type_ids", token_type_ids, (batch_size, new_length)),
        ("position_ids", position_ids, (batch_size, new_length)),
        ("pair_mask", pair_mask, (batch_size, new_length, past_length + new_length)),
    ):
        if value is not None and tuple(value.shape) != shape:
            raise BlockspecError(f"{name} must be {list(shape)}, not {list(value.shape)}")


def check_values(
    stack: StackInterface,
    past_length: int,
    inputs: Any,
    attention_mask: Any,
    token_type_ids: Any = None,
    position_ids: Any = None,
    pair_mask: Any = None,
) -> None:
    if attention_mask is not None and bool(((attention_mask != 0) & (attention_mask != 1)).any()):
        raise BlockspecError("attention_mask must hold 1 for non-padding tokens and 0 for padding")
    if pair_mask is not None and "bool" not in str(pair_mask.dtype):
        raise BlockspecError(f"pair_mask must be boolean (true may attend), not {pair_mask.dtype}")
    if stack.vocab_size is not None:
        _check_range(
            "input_ids",
            inputs if attention_mask is None else inputs * (attention_mask[:, past_length:] != 0),
            stack.vocab_size,
        )
    if token_type_ids is not None and stack.token_types:
        _check_range("token_type_ids", token_type_ids, stack.token_types)
    if position_ids is not None:
        _check_range("position_ids", position_ids, stack.max_positions)
    elif (length := past_length + inputs.shape[1]) > stack.max_positions:
        length = length if attention_mask is None else int((attention_mask != 0).sum(1).max())
        if length > stack.max_positions:
            raise BlockspecError(
                f"the input has {length} tokens, but the model's max_positions is {stack.max_positions}"
            )


def _check_range(name: str, ids: Any, count: int) -> None:
    if "int" not in str(ids.dtype):
        raise BlockspecError(f"{name} must be integers, not {ids.dtype}")
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high >= count:
        raise BlockspecError(f"{name} must be from 0 to {count - 1}, but has {low if low < 0 else high}")
