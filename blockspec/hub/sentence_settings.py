"""sentence-transformers' pre- and post-processing: prompts, length limits, message formatting and output width.

Its two config files are stored verbatim inside an export's tokenizer_config.json, each under its file's stem. Parsing
them validates every key at import, and gives the runtime its settings.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from blockspec.hub.config import Config
from blockspec.hub.files import MODULES, Files

MODULE_KEY, MODEL_KEY = "sentence_bert_config", "config_sentence_transformers"
MODULE_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
LOADING_OPTIONS = ("trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only")
FLAT_MESSAGE_FAMILIES = ("deepseek_v3", "gpt_oss")

# query_length and document_length apply only to encode_query and encode_document, whereas `embed` matches encode.
INERT_MODULE_KEYS = re.compile(
    rf"""
      backend | cache_dir | unpad_inputs | (query|document)_length
    | (model|config)_(kw)?args\.({"|".join(LOADING_OPTIONS)}|(torch_)?dtype|attn_implementation|device_map|use_cache)
    | processing_kwargs\.((audio|image|video)\..*|(text|common)\.(padding_side|return_tensors|verbose|logits_to_keep))
    """,
    re.VERBOSE,
)
# activation_fn is read with the head.
INERT_MODEL_KEYS = re.compile(
    r"(__version__|requirements|similarity_fn_name|keep_in_fp32_modules|activation_fn)(\..*)?"
)


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults describe a checkpoint that sentence-transformers did not save."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    do_lower_case: bool = False
    tokenizer_overrides: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments for AutoTokenizer
    max_length: int | None = None  # takes precedence over the tokenizer's model_max_length
    truncation: str | None = "longest_first"  # the strategy; None if only the model's max_positions limits the length
    add_special_tokens: bool = True
    message_format: str | None = None  # flat, structured or auto: every input goes through the chat template
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    restore_suffix: bool = False  # whether a truncated chat keeps the template's closing tokens


def read_sentence_configs(files: Files, family: str) -> dict[str, Any]:
    """Return both configs by storage key. Like sentence-transformers, ignore them if there is no modules.json."""
    if not files.has_file(MODULES):
        return {}
    files.fetch_files(MODULE_FILES[0], f"{MODEL_KEY}.json")
    module_config: dict[str, Any] = next(filter(None, map(files.read_json, MODULE_FILES)), {})
    if family in FLAT_MESSAGE_FAMILIES and "message" in module_config.get("modality_config", {}):
        module_config["modality_config"]["message"].setdefault("format", "flat")
    return {MODULE_KEY: module_config, MODEL_KEY: files.read_json(f"{MODEL_KEY}.json")}


def parse_sentence_settings(stored: Mapping[str, Any], origin: str) -> SentenceSettings:
    """Parse the configs under MODULE_KEY and MODEL_KEY. Raise BlockspecError for an unknown key or invalid value."""
    if MODEL_KEY not in stored:
        return SentenceSettings()
    return SentenceSettings(
        **_parse_model_config(stored[MODEL_KEY], f"{origin}/{MODEL_KEY}.json"),
        **_parse_module_config(stored.get(MODULE_KEY, {}), f"{origin}/{MODULE_KEY}.json"),
    )


def _parse_model_config(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    config = Config(values, origin)
    config.require_value("model_type", "SentenceTransformer", "CrossEncoder")
    prompts = {} if config.get("model_type") == "CrossEncoder" else {"query": "", "document": ""}
    for name, prompt in _get_section(config, values, "prompts").items():
        if not isinstance(prompt, str | None):
            config.raise_error(f"prompts.{name} must be a string, not {prompt!r}")
        prompts[name] = prompt or ""
    config.require_value("default_prompt_name", *prompts)
    settings = {
        "prompts": prompts,
        "default_prompt_name": config.get("default_prompt_name"),
        "truncate_dim": _get_length(config, "truncate_dim"),
    }
    config.reject_unknown_keys(INERT_MODEL_KEYS)
    return settings


def _parse_module_config(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    config = Config(values, origin)
    config.require_value("transformer_task", "feature-extraction", "sequence-classification", "text-generation")
    config.require_value("module_output_name", "token_embeddings", "scores", "causal_logits")
    for modality in ("text", "message"):
        config.require_value(f"modality_config.{modality}.method", "forward")
        config.require_value(f"modality_config.{modality}.method_output_name", "last_hidden_state", "logits")
    config.require_value("modality_config.message.format", "flat", "structured", "auto")
    uses_messages = bool(config.get_section("modality_config.message"))

    overrides = _get_section(config, values, "processor_kwargs")
    overrides = _get_section(config, values, "tokenizer_args") or overrides
    if max_seq_length := _get_length(config, "max_seq_length"):
        overrides.setdefault("model_max_length", max_seq_length)

    def list_paths(name: str) -> str:
        """Return the keys that can set the tokenizer's call argument `name`, by rising precedence."""
        sections = ("common", "text", "chat_template") if uses_messages else ("text", "common")
        return "|".join(f"processing_kwargs.{section}.{name}" for section in sections)

    config.require_value(list_paths("padding"), True, False, "longest", "do_not_pad")
    config.require_value(
        list_paths("truncation"), True, False, "longest_first", "only_first", "only_second", "do_not_truncate"
    )
    truncation = config.get(list_paths("truncation"), True)
    template_kwargs = _get_section(config, values.get("processing_kwargs") or {}, "processing_kwargs.chat_template")
    restore_suffix = template_kwargs.pop("restore_suffix", True)
    for name in ("padding", "truncation", "max_length", "return_tensors"):
        template_kwargs.pop(name, None)
    settings = {
        "do_lower_case": bool(config.get("do_lower_case")),
        "tokenizer_overrides": {name: value for name, value in overrides.items() if name not in LOADING_OPTIONS},
        "max_length": _get_length(config, list_paths("max_length")),
        "truncation": {True: "longest_first", False: None, "do_not_truncate": None}.get(truncation, truncation),
        "add_special_tokens": bool(config.get(list_paths("add_special_tokens"), True)),
        "message_format": config.get("modality_config.message.format", "auto") if uses_messages else None,
        "chat_template_kwargs": template_kwargs,
        "restore_suffix": uses_messages and bool(restore_suffix),
    }
    config.reject_unknown_keys(INERT_MODULE_KEYS)
    return settings


def _get_section(config: Config, parent: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return a copy of the unflattened object at `path`, a child of `parent`, and mark its keys as read."""
    section = parent.get(path.rpartition(".")[2]) or {}
    if not isinstance(section, dict):
        config.raise_error(f"{path} must be an object, not {section!r}")
    config.ignore_keys(path)
    return dict(section)


def _get_length(config: Config, names: str) -> int | None:
    length = config.get(names)
    if length is not None and (type(length) is not int or length < 1):
        config.raise_error(f"{config.last_key} must be a positive integer, not {length!r}")
    return length
