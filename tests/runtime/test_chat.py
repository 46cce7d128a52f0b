"""Chats give the ids that transformers' apply_chat_template gives."""

from dataclasses import dataclass
from http import HTTPMethod

import numpy as np
import pytest
from transformers import AutoTokenizer

import blockspec
from blockspec import BlockspecError
from blockspec.model import open_model
from blockspec.runtime.text import TextProcessor
from tests.hub import tiny
from tests.tokenizer_files import build_byte_level_files, write_files

# Prints every variable that it can see, so that any difference from transformers changes the ids.
TEMPLATE = """{{ bos_token }} {{ eos_token }} {{ picture }} {{ pad_token is defined }}
{{ tools is none }} {{ documents is none }} {{ tools | tojson(indent=1, sort_keys=true) }}
{{ documents | tojson(true) }}
{{ enable_thinking | default('unset') }} {{ strftime_now(format='%Y') | length }}
{% set state = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'skipped' %}{% continue %}{% endif %}
    {% set state.count = state.count + 1 %}{% set label = 'outer' %}
    {% generation %}{% set label = 'inner' %}{{ message.keys() | list }}{% endgeneration %}{{ label }}
    {{ message.tool_calls }} {{ message.thinking }} {{ message.reasoning_content }}
    {{ message.content | trim if trims else message.content }}<end>
{% endfor %}
{{ state.count }}{% if add_generation_prompt %}<assistant>{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "météo", "parameters": {"b": "<1>", "a": None}}}]
QUESTION = {"role": "user", "content": "Hi {{ 1 + 1 }}"}
PREFILL = [QUESTION, {"role": "assistant", "content": "It is "}]


@dataclass
class Message:
    role: str
    content: str
    tool_calls: list | None = None


def write_checkpoint(directory, files=(), **settings):
    tiny.write_tiny_model("gpt2", directory, vocab_size=270, n_positions=1024)
    config = {"extra_special_tokens": {"picture": "<image>"}} | settings
    return write_files(directory, build_byte_level_files() | {"tokenizer_config.json": config} | dict(files))


def export_checkpoint(directory, files=(), **settings):
    write_checkpoint(directory / "model", files, **settings)
    blockspec.export(directory / "model", directory / "export", verify=False)
    return blockspec.Session(directory / "export", "cpu", 1), AutoTokenizer.from_pretrained(directory / "model")


@pytest.fixture(scope="module")
def session_and_tokenizer(tmp_path_factory):
    return export_checkpoint(tmp_path_factory.mktemp("chat"), chat_template=TEMPLATE)


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([QUESTION], {}),
        ([QUESTION], {"tools": TOOLS}),
        ([QUESTION], {"tools": []}),
        ([QUESTION], {"documents": [{"title": "é"}], "enable_thinking": False, "bos_token": "^"}),
        ([QUESTION], {"add_generation_prompt": False}),
        ([QUESTION], {"chat_template": "{{ messages[0].content }}"}),
        ([QUESTION], {"enable_thinking": [np.int64(3), HTTPMethod.GET, (1.5, True), object()]}),
        ([{"role": "skipped"}, {"role": "assistant", "content": None, "tool_calls": TOOLS}], {}),
        ([QUESTION, {"role": "assistant", "content": "a", "tool_calls": None, "reasoning": "b"}], {}),
        ([{"role": "assistant", "content": "a", "thinking": "b", "reasoning_content": "c"}], {}),
        ([Message("user", "Hi"), Message("assistant", "", TOOLS)], {}),
        (PREFILL, {"continue_final_message": True}),
        (PREFILL, {"continue_final_message": True, "trims": True}),
        ([{"role": "assistant", "thinking": "so"}], {"continue_final_message": "thinking"}),
        ([{"role": "assistant", "content": [{"type": "text", "text": "a"}]}], {"continue_final_message": True}),
    ],
)
def test_chat_ids_match_apply_chat_template(messages, options, session_and_tokenizer):
    session, tokenizer = session_and_tokenizer
    defaults = {"add_generation_prompt": "continue_final_message" not in options}
    expected = tokenizer.apply_chat_template(messages, **defaults | options).input_ids
    variables = {name: value for name, value in options.items() if name != "tools"}
    assert session.tokenize(messages, tools=options.get("tools"), chat_template_kwargs=variables) == expected


def test_generate_and_stream_feed_what_tokenize_returns(session_and_tokenizer):
    session, tokenizer = session_and_tokenizer
    options = {"chat": True, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    token_ids = session.tokenize(QUESTION["content"], **options)
    assert token_ids == session.tokenize([QUESTION], **options | {"chat": False})
    expected = tokenizer.decode(session.generate(token_ids, 6), skip_special_tokens=True)
    assert session.generate(QUESTION["content"], 6, **options) == expected
    assert "".join(session.stream(QUESTION["content"], 6, **options)) == expected


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"chat_template.jinja": "file"}, {"chat_template": "stale"}),
        ({"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"}, {}),
        ({}, {"chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "list"}]}),
    ],
)
def test_templates_are_selected_as_in_transformers_also_after_saving(files, settings, tmp_path):
    session, tokenizer = export_checkpoint(tmp_path, files, **settings)
    blockspec.save(tmp_path / "model", tmp_path / "saved", format="hf")
    for reference in (tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        for tools in (None, TOOLS):
            expected = reference.apply_chat_template([QUESTION], tools=tools).input_ids
            assert session.tokenize([QUESTION], tools=tools) == expected


def test_processors_template_is_used_if_the_tokenizer_has_none(tmp_path):
    write_checkpoint(tmp_path, {"chat_template.json": {"chat_template": "processor"}})
    assert TextProcessor(open_model(tmp_path).open_assets()).render_chat([QUESTION], {}) == "processor"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [print]}, "tools must be a list of dicts"),
        ({"tools": TOOLS[0]}, "tools must be a list of dicts"),
        ({"chat_template_kwargs": "{}"}, "must be a dict"),
        ({"chat_template_kwargs": {"max_length": 3}}, "cannot set 'max_length'"),
        ({"chat_template_kwargs": {"continue_final_message": True, "add_generation_prompt": True}}, "cannot both"),
        ({"chat_template_kwargs": {"continue_final_message": True, "chat_template": "content"}}, "omits the final"),
        ({"chat_template_kwargs": {"chat_template": "{{ raise_exception('no system role') }}"}}, "no system role"),
    ],
)
def test_invalid_chat_options_are_refused(options, message, session_and_tokenizer):
    with pytest.raises(BlockspecError, match=message):
        session_and_tokenizer[0].stream([QUESTION], **options)


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ messages.pop() }}", "{% if"]
)
def test_templates_run_in_a_sandbox(template):
    with pytest.raises(BlockspecError, match="chat template failed"):
        TextProcessor({"chat_template.jinja": template.encode()}).render_chat([QUESTION], {})


def test_sanitize_control_tokens_is_refused_for_chats_only(tmp_path):
    session, tokenizer = export_checkpoint(tmp_path, chat_template=TEMPLATE, sanitize_control_tokens=True)
    assert session.tokenize("the cat") == tokenizer("the cat").input_ids
    with pytest.raises(BlockspecError, match="sanitize_control_tokens"):
        session.tokenize([QUESTION])
