"""Read a checkpoint's generation settings from the same file as transformers does."""

import re
from collections.abc import Mapping
from typing import Any

from blockspec.hub.files import Files
from blockspec.plan import Plan
from blockspec.spec.generation import KNOWN_KEYS, UNKNOWN_KEYS_ENTRY

GENERATION = "generation_config.json"
TOKEN_IDS = tuple(f"{role}_token_id" for role in ("bos", "eos", "pad", "decoder_start"))

# Keys outside GenerationConfig that publishers add, and that nothing reads while generating.
METADATA_KEYS = re.compile(
    r"""_.* | .*_version | model_type | (torch_)?dtype | trust_remote_code | attn_implementation | use_flash_attn
    | chat_format | max_window_size | return_legacy_cache | generation_kwargs | force_bos_token_to_be_generated
    | transformers\.js_config | unsloth_\w+ | (unk|sep|cls|mask|user|assistant)_token_id""",
    re.VERBOSE,
)


def read_generation_config(files: Files, config: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    """Return generation_config.json or, only if there is none, the generation keys of `config` (config.json).

    No key is refused here, since the model may never generate.
    """
    if files.has_file(GENERATION):
        stored = files.read_json(GENERATION)
        legacy = stored if stored.get("_from_model_config") else {}
    else:
        stored, legacy = {name: value for name, value in config.items() if name in KNOWN_KEYS}, dict(config)
    generation = {name: value for name, value in stored.items() if value is not None and name != UNKNOWN_KEYS_ENTRY}
    if legacy.get("force_bos_token_to_be_generated"):
        generation["forced_bos_token_id"] = generation.get("bos_token_id")
    if plan.encoder:
        names = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        candidates = [*map(generation.get, names[:2]), *map(config.get, names), 0]
        if not plan.generates:  # a classifier's forward reads config.json; only generate reads generation_config.json
            candidates.insert(0, config.get("decoder_start_token_id"))
        generation["decoder_start_token_id"] = next(token_id for token_id in candidates if token_id is not None)
    if unknown_keys := [name for name in generation if name not in KNOWN_KEYS and not METADATA_KEYS.fullmatch(name)]:
        generation[UNKNOWN_KEYS_ENTRY] = unknown_keys
    # Saving in Hugging Face format writes these back to config.json, and prefers this family.
    saved = {name: config[name] for name in ("bos_token_id", "pad_token_id") if config.get(name) is not None}
    return saved | generation | {"model_type": config["model_type"]}
