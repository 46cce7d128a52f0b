"""Collect a checkpoint's tokenizer, template and generation settings into the four files that an export stores."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from blockspec.hub.config import Config
from blockspec.hub.files import Files
from blockspec.hub.generation import GENERATION, read_generation_config
from blockspec.hub.sentence_settings import parse_sentence_settings, read_sentence_configs
from blockspec.hub.tokenizer import (
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    UNSUPPORTED_KEY,
    has_vocabulary,
    read_tokenizer,
)
from blockspec.plan import Plan

PROCESSOR_TEMPLATE = "chat_template.json"

logger = logging.getLogger("blockspec")


def read_assets(
    files: Files, adapter_files: Files | None, sentence_files: Files, config: Mapping[str, Any], plan: Plan
) -> dict[str, bytes]:
    """Return the assets' contents by filename. Thread-safe; `config` is the model's config.json.

    The tokenizer with its templates has one source, and so has the generation config: `adapter_files` if it is there,
    otherwise `files`. The sentence-transformers configs come from `sentence_files`.
    """
    generation_files = adapter_files if adapter_files and adapter_files.has_file(GENERATION) else files
    tokenizer_files = _select_tokenizer_files(files, adapter_files)
    tokenizer_files.fetch_files(TOKENIZER, TOKENIZER_CONFIG, PROCESSOR_TEMPLATE, GENERATION)
    assets = {GENERATION: encode_json(read_generation_config(generation_files, config, plan))}

    sentence_configs = read_sentence_configs(sentence_files, config["model_type"])
    overrides = parse_sentence_settings(sentence_configs, str(sentence_files)).tokenizer_overrides
    tokenizer, settings = read_tokenizer(tokenizer_files, config, overrides)
    settings |= sentence_configs
    if tokenizer:
        assets[TOKENIZER] = tokenizer
        templates = settings.pop("chat_template") or _read_processor_template(tokenizer_files)
        if isinstance(templates, str):
            assets[TEMPLATE] = templates.encode()
        elif templates:  # transformers ignores this key if chat_template.jinja exists
            settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    elif UNSUPPORTED_KEY in settings:
        logger.warning("%s will take token ids but not text: %s", tokenizer_files, settings[UNSUPPORTED_KEY])
    if settings:
        assets[TOKENIZER_CONFIG] = encode_json(settings)
    return assets


def encode_json(data: Any) -> bytes:
    return (json.dumps(data, indent=2) + "\n").encode()


def _select_tokenizer_files(files: Files, adapter_files: Files | None) -> Files:
    """Return `adapter_files` if AutoTokenizer could load a vocabulary from them, otherwise the base's `files`."""
    if adapter_files is None:
        return files
    if has_vocabulary(adapter_files):
        return adapter_files
    if ignored_names := list(filter(adapter_files.has_file, (TOKENIZER_CONFIG, TEMPLATE, PROCESSOR_TEMPLATE))):
        message = "Ignoring %s in %s, which has no vocabulary; the tokenizer and chat templates come from %s"
        logger.warning(message, ", ".join(ignored_names), adapter_files, files)
    return files


def _read_processor_template(files: Files) -> Any:
    """Return the template of a checkpoint that was saved by a processor, or None."""
    config = Config(files.read_json(PROCESSOR_TEMPLATE), f"{files}/{PROCESSOR_TEMPLATE}")
    template = config.get("chat_template")
    config.reject_unknown_keys()
    return template
