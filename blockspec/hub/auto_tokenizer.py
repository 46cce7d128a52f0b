"""Build a tokenizer with transformers' AutoTokenizer, and serialise it.

This is the only module that imports transformers. It also runs as a script, with keyword arguments as JSON on stdin
and the result as JSON on stdout, so it imports nothing from blockspec.
"""

import gc
import inspect
import json
import os
import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

MODULE_NAME = "transformers.models.auto.tokenization_auto"
MAX_REASON_LENGTH = 200  # some of transformers' messages list every model
RESOLVED_ATTRIBUTES = ("model_input_names", "truncation_side", "split_special_tokens", "clean_up_tokenization_spaces")


def build_tokenizer(directory: str, config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `tokenizer` (the text of tokenizer.json), resolved `settings` and the class's constructor `parameters`.

    Return only `unsupported`, a reason, if the tokenizer has no such form, or only `error` if its files are invalid.
    `config` holds the model config's keys that select the class. `overrides` take precedence over the files.
    """
    from transformers import AutoConfig, AutoTokenizer, TokenizersBackend
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    has_tokenizer_json = Path(directory, "tokenizer.json").is_file()
    try:
        model_config = AutoConfig.for_model(config["model_type"])
        model_config.update(config)
        tokenizer: Any = AutoTokenizer.from_pretrained(
            directory,
            config=model_config,
            trust_remote_code=False,
            local_files_only=True,
            mistral_format=False,
            **overrides,
        )
        if tokenizer.is_fast:
            tokenizer("")  # sets multilingual classes' source language, and clears stored truncation and padding
    except Exception as error:  # transformers and tokenizers raise many types, including Exception itself
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", MAX_REASON_LENGTH)
        declared_name = config["tokenizer_class"] or TOKENIZER_MAPPING_NAMES.get(config["model_type"])
        declared_class = declared_name and tokenizer_class_from_name(str(declared_name))
        if declared_class and not issubclass(declared_class, TokenizersBackend):
            return {"unsupported": f"{declared_class.__name__} is implemented only in Python"}
        return {"error": reason} if has_tokenizer_json else {"unsupported": f"AutoTokenizer failed with {reason}"}

    class_name = type(tokenizer).__name__
    if not isinstance(tokenizer, TokenizersBackend):
        return {"unsupported": f"{class_name} is implemented only in Python"}
    filenames = sorted({"tokenizer.json", "tokenizer.model", *tokenizer.vocab_files_names.values()})
    if not any(Path(directory, filename).is_file() for filename in filenames):  # the vocabulary would be empty
        return {"unsupported": f"{class_name} needs one of {', '.join(filenames)}"}
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "settings": _get_resolved_settings(tokenizer),
        "parameters": list(inspect.signature(type(tokenizer)).parameters),
    }


def _get_resolved_settings(tokenizer: Any) -> dict[str, Any]:
    """Return the settings that transformers applies outside the backend, under tokenizer_config.json's keys."""
    class_name = type(tokenizer).__name__
    standard_names = type(tokenizer).SPECIAL_TOKENS_ATTRIBUTES
    special_tokens = tokenizer.special_tokens_map
    return {
        **{name: getattr(tokenizer, name) for name in RESOLVED_ATTRIBUTES},
        **{name: special_tokens.get(name) for name in standard_names},
        "extra_special_tokens": {name: token for name, token in special_tokens.items() if name not in standard_names},
        "additional_special_tokens": list(map(str, tokenizer.extra_special_tokens)),
        "model_max_length": tokenizer.model_max_length,
        "chat_template": tokenizer.chat_template,
        # Other runtimes know the generic class only by its transformers 4 name.
        "tokenizer_class": "PreTrainedTokenizerFast" if class_name == "TokenizersBackend" else class_name,
    }


if __name__ == "__main__":
    gc.disable()
    sys.modules.update(dict.fromkeys(("torch", "torchvision", "PIL")))  # type: ignore[arg-type]  # None: not installed
    with redirect_stdout(sys.stderr):
        result = build_tokenizer(**json.load(sys.stdin))
    print(json.dumps(result), flush=True)
    os._exit(0)  # skip the teardown of several hundred modules
