"""A checkpoint's tokenizer files, resolved by transformers and validated key by key."""

import fnmatch
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from blockspec.errors import BlockspecError
from blockspec.hub import auto_tokenizer
from blockspec.hub.config import Config
from blockspec.hub.files import Files

TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
VOCABULARIES = (
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
)
UNSUPPORTED_KEY = "unsupported_tokenizer"  # in the stored tokenizer_config.json: why there is no tokenizer.json

# transformers applies these while it builds the backend, for the classes that have them; or the runtime applies them.
APPLIED_KEYS = r"""
      tokenizer_class | auto_map | \w+_token | added_tokens_decoder | (additional|extra|model_specific)_special_tokens
    | add_prefix_space | trim_offsets | legacy | extra_ids | fix_mistral_regex | (src|tgt)_lang
    | do_lower_case | strip_accents | keep_accents | tokenize_chinese_chars
    | model_max_length | max_len | truncation_side | split_special_tokens | model_input_names
    | clean_up_tokenization_spaces\w* | chat_template | sanitize_control_tokens | chat_control_tokens
    | sentence_bert_config | config_sentence_transformers
"""
# AutoTokenizer stores these without effect on one row's ids: loading options, arguments of a past call, padding,
# and the options of tokenizer classes that are implemented in Python.
INERT_KEYS = r"""
      _.* | name_or_path | model_(name|type) | \w+_file | \w+_token_ids? | \w+_version | vocab_size | unsloth_\w+
    | backend | is_local | local_files_only | from_slow | use_fast | trust_remote_code | revision | subfolder | token
    | cache_dir | force_download | device(_map)? | (torch_)?dtype | verbose | processor_class | slow_tokenizer_class
    | max_(seq_)?length | stride | truncation(_strategy)? | padding(_side)? | pad_to_multiple_of | pad_token_type_id
    | return_\w+ | add_special_tokens | response_(schema|template) | tool_parser_type | use_default_system_prompt
    | do_basic_tokenize | never_split | errors | sp_model_kwargs | remove_space | spaces_between_special_tokens
    | lowercase | clean_text | handle_chinese_chars | wordpieces_prefix | (source|target)_lang | separate_vocabs
"""
KNOWN_KEYS = re.compile(rf"({APPLIED_KEYS}|{INERT_KEYS})(\..*)?", re.VERBOSE | re.DOTALL)


def has_vocabulary(files: Files) -> bool:
    """Return whether `files` has a tokenizer.json, or a vocabulary file from which to build one."""
    if files.has_file(TOKENIZER):
        return True
    files.fetch_files(*VOCABULARIES)
    return any(map(files.has_file, VOCABULARIES))


def read_tokenizer(
    files: Files, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[bytes | None, dict[str, Any]]:
    """Return the tokenizer.json that AutoTokenizer builds, or None, and the matching tokenizer_config.json.

    `config` is the model's config.json, and `overrides` are keyword arguments for AutoTokenizer.
    """
    files.fetch_files(TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, "added_tokens.json")
    declared, special_tokens = files.read_json(TOKENIZER_CONFIG), files.read_json(SPECIAL_TOKENS)
    if not has_vocabulary(files):
        return None, {UNSUPPORTED_KEY: f"it has no {TOKENIZER} and no vocabulary file"} if declared else {}
    listed_names = [name.removeprefix(files.prefix) for name in (files.snapshot and files.snapshot.filenames) or ()]
    files.fetch_files(*fnmatch.filter(listed_names, NAMED_TEMPLATES))

    # Keys are validated before transformers sees them, if they could make it read a file outside the checkpoint.
    sources = {TOKENIZER_CONFIG: declared, SPECIAL_TOKENS: special_tokens, "processor_kwargs": overrides}
    configs = [Config(values, f"{files}/{name}") for name, values in sources.items()]
    for source in configs:
        source.require_value("init_inputs", [])
        for name in ("gguf_file", "fast_tokenizer_files", "vocab", "merges"):
            source.require_value(name)

    class_keys = {
        "model_type": config["model_type"],
        "model_name": config.get("model_name"),
        "tokenizer_class": declared.get("tokenizer_class") or config.get("tokenizer_class"),
        "_name_or_path": files.repo or str(files.directory),
    }
    result = _call_auto_tokenizer(directory=str(files.directory), config=class_keys, overrides=dict(overrides))
    if "unsupported" in result:
        return None, {UNSUPPORTED_KEY: result["unsupported"]}
    try:
        if "error" in result:
            raise BlockspecError(f"{files}: transformers cannot load the tokenizer's files: {result['error']}")
        for source in configs:
            source.ignore_keys(*result["parameters"])
            source.reject_unknown_keys(KNOWN_KEYS)
    except BlockspecError:
        if _declares_custom_tokenizer(declared) or _declares_custom_tokenizer(config):
            return None, {UNSUPPORTED_KEY: "its tokenizer needs custom code (auto_map), which blockspec never runs"}
        raise
    settings = declared | dict(overrides) | result["settings"]
    settings.pop("auto_map", None)  # the code that it names is not stored
    return result["tokenizer"].encode(), settings


def _declares_custom_tokenizer(config: Mapping[str, Any]) -> bool:
    """Return whether `auto_map` names a tokenizer class. In its legacy form, it is just that list of classes."""
    auto_map = config.get("auto_map")
    return bool(auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map)


def _call_auto_tokenizer(**arguments: Any) -> dict[str, Any]:
    """Run `build_tokenizer`, in a child process unless AutoTokenizer is already imported.

    The child imports transformers without torch, which takes a fraction of the time, and does not hold this
    process's GIL, so that other threads can stream weights meanwhile.
    """
    if auto_tokenizer.MODULE_NAME in sys.modules:
        return auto_tokenizer.build_tokenizer(**arguments)
    child = subprocess.run(
        [sys.executable, "-P", auto_tokenizer.__file__],  # -P keeps the script's directory off sys.path
        input=json.dumps(arguments).encode(),
        capture_output=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # numpy's idle BLAS threads would spin
    )
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise BlockspecError(f"the process that loads the tokenizer exited with code {child.returncode}: {last_line}")
    return dict(json.loads(child.stdout))
