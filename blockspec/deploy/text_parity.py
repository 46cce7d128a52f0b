"""Compare what an export and its reference model do outside the graph: tokenising, decoding and scoring.

Settings are compared by their effective values, so a key without effect, or one set to its default, is no difference.
"""

import reprlib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from blockspec.deploy.reference_model import ReferenceModel
from blockspec.errors import BlockspecError
from blockspec.hub.sentence_settings import SentenceSettings
from blockspec.parity.cases import read_paragraphs
from blockspec.parity.report import Report
from blockspec.plan.interface import ModelInterface
from blockspec.runtime.detokenizer import FORCE_BPE_CLEANUP
from blockspec.runtime.engine import Engine
from blockspec.runtime.generation_config import GenerationConfig
from blockspec.runtime.text import TextProcessor
from blockspec.spec.generation import APPLIED_KEYS, GenerationSettings

# The keys of tokenizer_config.json that a Session reads as they are. Import builds the others into tokenizer.json.
TOKENIZER_DEFAULTS = {
    "truncation_side": "right",
    "split_special_tokens": False,
    "clean_up_tokenization_spaces": False,
    FORCE_BPE_CLEANUP: False,
    "sanitize_control_tokens": False,
    "additional_special_tokens": [],
}
# Inputs on which normalisers, pre-tokenisers and post-processors differ, though they agree on English prose.
EDGE_CASE_TEXTS: tuple[str | tuple[str, str], ...] = (
    "UPPER Case lower",
    " leading,  double and trailing whitespace \n\t ",
    "caf\u00e9 cafe\u0301 \ufb01 \u4e2d\u6587 \U0001f642 a\u00a0b 1234567",
    ("the first text", "the second text"),
)


def compare_text_handling(engine: Engine, reference: ReferenceModel, report: Report) -> None:
    """Add to `report` a failure for each difference. A `reference` without assets, such as a spec, has only its head.

    Format 1 stored fewer settings, and unresolved. There, a setting that only one side has is a note.
    """
    name, is_format_1 = reference.plan.name or "the reference model", engine.manifest.get("format") == 1
    actual_text, expected_text = TextProcessor(engine.assets), reference.text
    if engine.interface.head.labels != reference.plan.head.labels:
        report.failures.append(f"the labels, or their order, differ from those of {name}")

    unrecorded_names = []
    has_tokenizer, expects_tokenizer = ("tokenizer.json" in text.assets for text in (actual_text, expected_text))
    if has_tokenizer and expects_tokenizer:
        matches_on_prose = _encode_prose(actual_text) == _encode_prose(expected_text)
        if not matches_on_prose or _encode_edge_cases(actual_text) != _encode_edge_cases(expected_text):
            if matches_on_prose and is_format_1:
                unrecorded_names.append("the tokenizer class's rules")
            else:
                report.failures.append(_describe_tokenizer_mismatch(actual_text, expected_text, name))
    elif expects_tokenizer:
        report.failures.append(f"the export has no tokenizer, but {name} has one")
    elif has_tokenizer:
        report.notes.append(f"The tokenizer and its settings were not compared: {name} has no tokenizer.")

    def collect_settings(text: TextProcessor, interface: ModelInterface) -> dict[str, Any]:
        settings = {"head.scores": interface.head.scores, "head.skip_prompt": interface.head.skip_prompt}
        if has_tokenizer and expects_tokenizer:
            settings |= _iterate_text_settings(text, interface)
        if expected_text.assets:
            settings |= _iterate_generation_settings(GenerationConfig(text.assets), interface)
        return settings

    actual = collect_settings(actual_text, engine.interface)
    expected = collect_settings(expected_text, reference.plan.interface)
    for key in actual | expected:
        if actual.get(key) == expected.get(key):
            continue
        if is_format_1 and (key not in actual or key not in expected):
            unrecorded_names.append(key)
        else:
            values = [reprlib.repr(settings[key]) if key in settings else "unset" for settings in (actual, expected)]
            report.failures.append(f"{key} differs: {values[0]} in the export, {values[1]} in {name}")
    if unrecorded_names:
        report.notes.append(
            f"This export has format 1, and may differ from {name} in {', '.join(unrecorded_names)}; export again."
        )


def _encode_prose(text: TextProcessor) -> object:
    return text.tokenizer.get_vocab(), [encoding.ids for encoding in text.encode(read_paragraphs())]


def _encode_edge_cases(text: TextProcessor) -> list[object]:
    """Return the ids, token types and decoded text of EDGE_CASE_TEXTS and of each added token, in context."""
    added_tokens = sorted(token.content for token in text.tokenizer.get_added_tokens_decoder().values())
    results: list[object] = []
    for sample in (*EDGE_CASE_TEXTS, *(f"a {token} a{token}a" for token in added_tokens)):
        try:
            (encoding,) = text.encode([sample])
        except BlockspecError:  # such as a vocabulary without an unknown token
            results.append(None)
        else:
            results.append((encoding.ids, encoding.type_ids, text.tokenizer.decode(encoding.ids)))
    return results


def _describe_tokenizer_mismatch(actual: TextProcessor, expected: TextProcessor, model_name: str) -> str:
    keys = [key for key in actual.config | expected.config if actual.config.get(key) != expected.config.get(key)]
    detail = f"; tokenizer_config.json differs in {', '.join(keys)}" if keys else ""
    return f"tokenizer.json gives other token ids or decoded text than the tokenizer of {model_name}{detail}"


def _iterate_text_settings(text: TextProcessor, interface: ModelInterface) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each template, special token and non-default text setting."""
    stack = interface.stacks[0]
    yield from ((f"chat template {name!r}", source) for name, source in text.chat_templates.items())
    yield from ((f"special token {name}", token) for name, token in text.special_tokens.items())
    for key, default in TOKENIZER_DEFAULTS.items():
        if text.config.get(key) not in (None, default):
            yield f"{key} in tokenizer_config.json", text.config[key]
    limit = text.config.get("model_max_length")
    if isinstance(limit, int | float) and 0 < limit < stack.max_positions:
        yield "max_seq_length or model_max_length", limit
    if stack.token_types and not text.uses_token_types:
        yield "model_input_names in tokenizer_config.json", "no token_type_ids"
    defaults, settings = asdict(SentenceSettings()), asdict(text.sentence_settings)
    settings["prompts"] = {name: prompt for name, prompt in settings["prompts"].items() if prompt}
    del settings["tokenizer_overrides"]  # import has applied them to the tokenizer and its config
    for key, value in settings.items():
        if value != defaults[key]:
            yield f"sentence-transformers setting {key}", value


def _iterate_generation_settings(config: GenerationConfig, interface: ModelInterface) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each non-default key that a Session applies or refuses."""
    if interface.encoder:
        yield "decoder_start_token_id in generation_config.json", config.decoder_start[0]
    if not interface.generates:
        return
    for key in sorted(APPLIED_KEYS - {"decoder_start_token_id"}):
        if (value := config.settings.get(key)) is None:
            continue
        try:
            settings = GenerationSettings.model_validate({key: value}).model_dump(exclude_defaults=True)
        except ValidationError:  # Session.generate reports an invalid value
            settings = {key: value}
        if settings:
            yield (
                f"{key} in generation_config.json",
                sorted(config.stop_tokens) if key == "eos_token_id" else settings[key],
            )
    for key, values in config.disabling_values.items():
        if config.settings.get(key) not in values:
            yield f"{key} in generation_config.json", config.settings[key]
