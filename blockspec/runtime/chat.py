"""Render chat templates with transformers' variables and Jinja environment. Templates are untrusted, so sandboxed."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from blockspec.errors import BlockspecError
from blockspec.runtime.prompts import to_plain_data

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # synonyms, by precedence
END_MARKER = "CONTINUE_FINAL_MESSAGE_TAG "  # locates the end of the final message in the rendered text
# Arguments of apply_chat_template that are not template variables.
RESERVED_NAMES = {
    *("messages", "conversation", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "sanitize_control_tokens"),
}


def render_chat(templates: Mapping[str, str], messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
    """Return the text that apply_chat_template renders, given `variables` as its keyword arguments."""
    if reserved_names := RESERVED_NAMES & variables.keys():
        raise BlockspecError(f"chat_template_kwargs cannot set {min(reserved_names)!r}")
    context = {"tools": None, "documents": None, "add_generation_prompt": False} | to_plain_data(variables)
    for name in ("tools", "documents"):
        items = context[name]
        if items is not None and not (isinstance(items, list | tuple) and all(type(item) is dict for item in items)):
            raise BlockspecError(f"{name} must be a list of dicts, such as JSON schemas, not {items!r:.80}")
    context["tools"] = context["tools"] and list(context["tools"])
    source = _select_template(templates, context.pop("chat_template", None), context["tools"] is not None)
    context["messages"] = [_normalize_message(message) for message in to_plain_data(messages)]
    if not (continued_field := context.pop("continue_final_message", False)):
        return _render_template(source, context)

    if context["add_generation_prompt"]:
        raise BlockspecError("continue_final_message and add_generation_prompt cannot both be true")
    _append_end_marker(context["messages"][-1], continued_field if isinstance(continued_field, str) else "content")
    text, marker, remainder = _render_template(source, context).rpartition(END_MARKER.strip())
    if not marker:
        raise BlockspecError("continue_final_message is set, but the chat template omits the final message")
    return text if remainder.startswith(" ") else text.rstrip()  # a template that trims the marker trims the text


def _select_template(templates: Mapping[str, str], requested: Any, has_tools: bool) -> str:
    """`requested` is None, a template's name, or a template's source."""
    if requested is not None:
        return templates.get(str(requested), str(requested))
    name = "tool_use" if has_tools and "tool_use" in templates else "default"
    if not (names := list(templates)):
        raise BlockspecError("this model has no chat template; give it plain text")
    if name not in templates:
        raise BlockspecError(
            f"this model has no default chat template; in chat_template_kwargs, set chat_template to one of {names}"
        )
    return templates[name]


def _normalize_message(message: dict[str, Any]) -> dict[str, Any]:
    """Drop fields that are None, and expose reasoning under both names that templates read."""
    message = {name: value for name, value in message.items() if value is not None}
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _append_end_marker(message: dict[str, Any], field: str) -> None:
    content = message.get(field)
    if isinstance(content, str):
        for name in REASONING_FIELDS if field in REASONING_FIELDS else (field,):
            if message.get(name) == content:
                message[name] += END_MARKER
    elif isinstance(content, list | tuple) and (blocks := [block for block in content if _is_text_block(block)]):
        blocks[-1]["text"] += END_MARKER
    else:
        raise BlockspecError(f"continue_final_message is set, but the final message has no text in {field!r}")


def _is_text_block(block: Any) -> bool:
    return isinstance(block, dict) and isinstance(block.get("text"), str)


def _render_template(source: str, context: Mapping[str, Any]) -> str:
    try:
        return _compile_template(source).render(context)
    except Exception as error:  # a template is a program, and can raise any type
        raise BlockspecError(f"the chat template failed: {error}") from None


@lru_cache(maxsize=16)
def _compile_template(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _dump_json
    sandbox.globals |= {"raise_exception": _raise_error, "strftime_now": lambda format: datetime.now().strftime(format)}
    return sandbox.from_string(source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training. Its body renders unchanged, in its own scope."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render_body"), [], [], body).set_lineno(line_number)

    def _render_body(self, caller: Callable[[], str]) -> str:
        return caller()


def _dump_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_error(message: str) -> NoReturn:
    raise ValueError(message)
