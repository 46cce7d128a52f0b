"""The forms that a caller's input can take: text, pairs, chats and token ids, alone or in a batch."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from blockspec.errors import BlockspecError

Kind = Literal["text", "chat", "ids"]
INPUT_FORMS = "a string, a (text, text) pair, a list of integer token ids or a list of messages"


@dataclass
class Prompts:
    """Tokenised inputs."""

    rows: Sequence[Sequence[int]]
    is_batch: bool
    is_text: bool
    encodings: Sequence[Any] = ()  # the tokenizer's, with token types and offsets
    is_chat: bool = False  # rendered by the chat template
    prompt_length: int = 0  # how many leading tokens of each row come from a sentence-transformers prompt


@dataclass
class Inputs:
    """Validated inputs of one kind. Those of kind `text` are strings, or tuples of two strings."""

    items: list[Any]
    kind: Kind
    is_batch: bool

    def describe_row(self, index: int) -> str:
        return f"row {index}" if self.is_batch else "the input"


def parse_inputs(user_input: Any, chat: bool = False) -> Inputs:
    """Parse one input, or a list of them. With `chat`, wrap each string as a user's message."""
    require_bool("chat", chat)
    user_input = _to_list(user_input)
    if not isinstance(user_input, str | list | tuple):
        raise BlockspecError(f"expected {INPUT_FORMS}, or a list of those; got {type(user_input).__name__}")
    is_single = isinstance(user_input, str) or (isinstance(user_input, tuple) and is_pair(user_input))
    is_single = is_single or (
        len(user_input) > 0
        and (_is_message(user_input[0]) or isinstance(user_input[0], int | float | np.number | np.bool_))
    )
    inputs = Inputs([], "text", is_batch=not is_single)
    for index, item in enumerate([user_input] if is_single else user_input):
        kind, item = _parse_item(_to_list(item), inputs.describe_row(index), chat)
        if index and kind != inputs.kind:
            raise BlockspecError(f"row {index} is {kind} but row 0 is {inputs.kind}; a batch must be of one kind")
        inputs.kind = kind
        inputs.items.append(item)
    return inputs


def require_bool(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise BlockspecError(f"{name} must be True or False, not {value!r}")


def require_positive_integer(name: str, value: Any) -> None:
    """None is accepted, as the default of an optional parameter."""
    if value is not None and not (_is_integer(value) and value > 0):
        raise BlockspecError(f"{name} must be a positive integer, not {value!r}")


def to_plain_data(value: Any) -> Any:
    """Return a deep copy made of built-in types, so that a template cannot call methods of the caller's objects."""
    if isinstance(value, np.generic):
        value = value.item()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "model_dump") and not isinstance(value, type):  # a pydantic model
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {to_plain_data(key): to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(to_plain_data, value))
    if isinstance(value, str | int | float | None):
        return json.loads(json.dumps(value)) if type(value) not in (str, int, float) else value  # enums, subclasses
    return f"<{type(value).__name__}>"


def _parse_item(item: Any, row_name: str, chat: bool) -> tuple[Kind, Any]:
    if not isinstance(item, str | list | tuple):
        raise BlockspecError(f"{row_name} must be {INPUT_FORMS}, not {item!r:.40}")
    if not item and (chat or not isinstance(item, str)):
        raise BlockspecError(f"{row_name} is empty")
    if isinstance(item, str) or is_pair(item):
        try:
            "".join(item if not isinstance(item, str) else [item]).encode()
        except UnicodeEncodeError as error:
            raise BlockspecError(f"{row_name} is not valid Unicode: {error.reason}") from None
        if not chat:
            return "text", item if isinstance(item, str) else tuple(item)
        if not isinstance(item, str):
            raise BlockspecError(f"chat=True applies to a string, but {row_name} is a pair; a batch is a list")
        return "chat", [{"role": "user", "content": item}]
    if _is_message(item[0]):
        messages = to_plain_data(list(item))
        for index, message in enumerate(messages):
            if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
                raise BlockspecError(
                    f"message {index} of {row_name} must be a dict with a 'role', not {message!r:.60}; "
                    "a pair of texts is a tuple, (text, text)"
                )
        return "chat", messages
    if isinstance(item[0], str):
        raise BlockspecError(f"{row_name} must be a string or a pair of two strings, not {item!r:.60}")
    for token in item:
        if not _is_integer(token) or abs(int(token)) >= 1 << 62:
            raise BlockspecError(f"token ids must be 64-bit integers, but {row_name} has {token!r:.40}")
    if chat:
        raise BlockspecError("chat=True applies to text, not to token ids")
    return "ids", [int(token) for token in item]


def _to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_pair(value: Sequence[Any]) -> bool:
    return len(value) == 2 and all(isinstance(part, str) for part in value)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) or dataclasses.is_dataclass(value) or hasattr(value, "model_dump")
