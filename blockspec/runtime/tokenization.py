"""A caller's input as the token ids that transformers and sentence-transformers would feed the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from blockspec.errors import BlockspecError
from blockspec.runtime.prompts import Inputs, Prompts, parse_inputs, require_bool, require_positive_integer
from blockspec.runtime.text import TextProcessor

STRUCTURED_TEMPLATE = re.compile(r"""content\[0]|\.type|'type'|"type"|message\.content\[""")


def tokenize_for_generation(
    text: TextProcessor,
    user_input: Any,
    max_positions: int,
    *,
    chat: bool = False,
    tools: Any = None,
    chat_template_kwargs: Any = None,
) -> Prompts:
    inputs = parse_inputs(user_input, chat)
    if not inputs.items:
        raise BlockspecError("the prompt is empty")
    if "" in inputs.items:
        raise BlockspecError(f"{inputs.describe_row(inputs.items.index(''))} is empty")
    variables = _merge_template_variables(inputs, tools, chat_template_kwargs)
    variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
    prompts = _encode_inputs(text, inputs, variables)
    _validate_lengths(prompts, inputs, max_positions, "the model's max_positions")
    return prompts


def tokenize_for_scoring(
    text: TextProcessor,
    user_input: Any,
    max_positions: int,
    *,
    truncate: bool = False,
    max_length: int | None = None,
    prompt_name: str | None = None,
) -> Prompts:
    """Tokenise for `embed` or `classify`. A row over the limit is an error, unless `truncate`."""
    require_bool("truncate", truncate)
    require_positive_integer("max_length", max_length)
    if max_length and max_length > max_positions:
        raise BlockspecError(f"max_length is {max_length}, but the model's max_positions is {max_positions}")
    inputs, settings = parse_inputs(user_input), text.sentence_settings
    if not inputs.items:
        return Prompts([], is_batch=True, is_text=True)
    if inputs.kind == "ids":
        for name, value in {"truncate": truncate, "max_length": max_length, "prompt_name": prompt_name}.items():
            if value:
                raise BlockspecError(f"{name} applies to text, not to token ids, which are fed as they are")
        prompts = _encode_inputs(text, inputs, {})
        _validate_lengths(prompts, inputs, max_positions, "the model's max_positions")
        return prompts

    prompt = _get_prompt(text, prompt_name)
    inputs = _apply_prompt_and_format(text, inputs, prompt)
    variables = settings.chat_template_kwargs
    limit, limit_name = (int(max_length), "max_length") if max_length else _get_length_limit(text, max_positions)
    options: dict[str, Any] = {"add_special_tokens": settings.add_special_tokens}
    if truncate:
        options |= {"truncate_to": limit, "strategy": settings.truncation or "longest_first"}
    prompts = _encode_inputs(text, inputs, variables, **options)
    hint = "" if truncate else "; pass truncate=True (--truncate) to truncate it"
    if limit < max_positions and not truncate:
        hint += f", or max_length= to raise the limit as far as {max_positions}"
    _validate_lengths(prompts, inputs, limit, limit_name, hint)

    if inputs.kind == "text" and prompt:
        prompts.prompt_length = _count_prompt_tokens(text, prompt, options)
    elif settings.message_format:
        _validate_pair_roles(text, inputs, variables)
        if truncate and settings.restore_suffix:
            prompts.rows = [
                _restore_template_suffix(text, row, messages, variables) if len(row) == limit else row
                for row, messages in zip(prompts.rows, inputs.items, strict=True)
            ]
    return prompts


def _merge_template_variables(inputs: Inputs, tools: Any, chat_template_kwargs: Any) -> dict[str, Any]:
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise BlockspecError(f"chat_template_kwargs must be a dict, not {type(chat_template_kwargs).__name__}")
    variables = dict(chat_template_kwargs or {}) | ({} if tools is None else {"tools": tools})
    if variables and inputs.kind != "chat":
        name = "chat_template_kwargs" if tools is None else "tools"
        raise BlockspecError(f"{name} applies only to a chat: pass messages, or text with chat=True")
    return variables


def _encode_inputs(text: TextProcessor, inputs: Inputs, variables: Mapping[str, Any], **options: Any) -> Prompts:
    """`options` are keyword arguments for TextProcessor.encode."""
    if inputs.kind == "ids":
        return Prompts(inputs.items, inputs.is_batch, is_text=False)
    if inputs.kind == "text":
        encodings = text.encode(inputs.items, **options)
        return Prompts([encoding.ids for encoding in encodings], inputs.is_batch, True, encodings)
    rendered = [text.render_chat(messages, variables) for messages in inputs.items]
    options["add_special_tokens"] = False  # the template writes them
    encodings = text.encode(rendered, **options)
    return Prompts([encoding.ids for encoding in encodings], inputs.is_batch, True, is_chat=True)


def _validate_lengths(prompts: Prompts, inputs: Inputs, limit: int, limit_name: str, hint: str = "") -> None:
    for index, row in enumerate(prompts.rows):
        if not row:
            raise BlockspecError(f"{inputs.describe_row(index)} is empty: it has no tokens")
        if len(row) > limit:
            raise BlockspecError(
                f"{inputs.describe_row(index)} has {len(row)} tokens, but {limit_name} is {limit}{hint}"
            )


def _get_length_limit(text: TextProcessor, max_positions: int) -> tuple[int, str]:
    """Return the maximum token count of a text, and the name of the setting that it comes from."""
    settings = text.sentence_settings
    limit, name = text.config.get("model_max_length"), "the checkpoint's max_seq_length or model_max_length"
    if settings.max_length:
        limit, name = settings.max_length, "the checkpoint's max_length in processing_kwargs"
    if settings.truncation and isinstance(limit, int | float) and 0 < limit < max_positions:
        return int(limit), name
    return max_positions, "the model's max_positions"


def _get_prompt(text: TextProcessor, prompt_name: str | None) -> str:
    settings = text.sentence_settings
    name = settings.default_prompt_name if prompt_name is None else prompt_name
    if name is None:
        return ""
    if not isinstance(name, str) or name not in settings.prompts:
        raise BlockspecError(f"prompt_name is {name!r}, but the checkpoint's prompts are {list(settings.prompts)}")
    return settings.prompts[name]


def _apply_prompt_and_format(text: TextProcessor, inputs: Inputs, prompt: str) -> Inputs:
    """Prepend `prompt` to each input, and convert texts to messages if the checkpoint has a message format."""
    if inputs.kind == "text" and not text.sentence_settings.message_format:
        items = [prompt + item if isinstance(item, str) else (prompt + item[0], item[1]) for item in inputs.items]
        return replace(inputs, items=items)
    chats = inputs.items if inputs.kind == "chat" else [_convert_to_messages(text, item) for item in inputs.items]
    system_messages = [_build_message(text, "system", prompt)] if prompt else []
    return replace(inputs, items=[system_messages + messages for messages in chats], kind="chat")


def _convert_to_messages(text: TextProcessor, item: str | tuple[str, str]) -> list[dict[str, Any]]:
    if isinstance(item, str):
        return [_build_message(text, "user", item)]
    return [_build_message(text, "query", item[0]), _build_message(text, "document", item[1])]


def _build_message(text: TextProcessor, role: str, content: str) -> dict[str, Any]:
    message_format = text.sentence_settings.message_format
    is_structured = message_format == "structured"
    if message_format == "auto":  # inferred from the template's source, if there is exactly one
        sources = list(text.chat_templates.values())
        is_structured = len(sources) != 1 or bool(STRUCTURED_TEMPLATE.search(sources[0]))
    return {"role": role, "content": [{"type": "text", "text": content}] if is_structured else content}


def _validate_pair_roles(text: TextProcessor, inputs: Inputs, variables: Mapping[str, Any]) -> None:
    """Raise BlockspecError if a row is a pair and the chat template omits either of its roles."""
    if any({"query", "document"} <= {message["role"] for message in messages} for messages in inputs.items):
        pairs = [("a", "b"), ("c", "b"), ("a", "d")]
        baseline, *variants = (text.render_chat(_convert_to_messages(text, pair), variables) for pair in pairs)
        if baseline in variants:
            raise BlockspecError("the chat template omits the role 'query' or 'document', so it cannot take a pair")


def _count_prompt_tokens(text: TextProcessor, prompt: str, options: Mapping[str, Any]) -> int:
    """Count the tokens of `prompt` when encoded alone, less a trailing special token."""
    ids = text.encode([prompt], **options)[0].ids
    special_tokens = [*text.special_tokens.values(), *text.config.get("additional_special_tokens", ())]
    return len(ids) - (bool(ids) and ids[-1] in map(text.tokenizer.token_to_id, special_tokens))


def _restore_template_suffix(
    text: TextProcessor, row: Sequence[int], messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> list[int]:
    """Overwrite the end of a truncated `row` with the tokens that the template emits after any content."""

    def encode_with_content(placeholder: str) -> list[int]:
        blocks = [{"type": "text", "text": placeholder}]
        filled_messages = [
            message
            if message["role"] == "system"
            else {**message, "content": blocks if isinstance(message.get("content"), list) else placeholder}
            for message in messages
        ]
        return list(text.encode([text.render_chat(filled_messages, variables)], add_special_tokens=False)[0].ids)

    first, second = encode_with_content("0"), encode_with_content("1 2 3 4")
    common_tail = takewhile(lambda tokens: tokens[0] == tokens[1], zip(first[::-1], second[::-1], strict=False))
    suffix_length = len(list(common_tail))
    if suffix_length in (0, len(first), len(second)):  # no suffix, or a template that ignores the content
        return list(row)
    return [*row[:-suffix_length], *first[-suffix_length:]][-len(row) :]
