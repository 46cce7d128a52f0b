"""Converts pydantic's validation errors into Problems that suggest a fix."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from blockspec.fields import FIX_HINTS, format_value
from blockspec.layers.registry import PLUGIN_HINT
from blockspec.spec.problems import KeyPath, Problem

# Each spec key, with its names in other libraries.
KEY_ALIASES = {
    "d_model": "hidden_size n_embd dim embed_dim model_dim hidden_dim",
    "n_layers": "num_hidden_layers num_layers n_layer depth layers",
    "max_positions": "max_position_embeddings n_positions max_seq_len context_length block_size n_ctx",
    "attention.heads": "num_attention_heads num_heads n_heads n_head nhead",
    "attention.kv_heads": "num_key_value_heads num_kv_heads n_kv_heads",
    "attention.window": "sliding_window window_size",
    "ffn.width": "intermediate_size d_ff ffn_dim dim_feedforward n_inner hidden_size hidden_dim",
    "ffn.activation": "hidden_act activation_function",
    "ffn": "mlp feed_forward feedforward",
    "ffn.experts": "moe num_experts num_local_experts",
    "norm.eps": "epsilon rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps",
    "position.theta": "rope_theta base",
    "head.tied": "tie_word_embeddings tie_embeddings tie_weights",
    "overrides.layers.every": "step stride",
    "overrides.layers.stop": "end",
    "blockspec": "version",
}
EXPECTED_TYPES = {
    "model_type": "a mapping of keys",
    "dict_type": "a mapping of keys",
    "list_type": "a list",
    "string_type": "text",
}


def explain_validation_error(error: ValidationError, root: type[BaseModel]) -> list[Problem]:
    problems = []
    for detail in error.errors(include_url=False)[:200]:
        path, kind = tuple(detail["loc"]), detail["type"]
        if kind == "extra_forbidden":
            problems.append(Problem(path, f"unknown key; {_suggest_key(path, root)}", "unknown"))
        elif kind == "missing":
            problems.append(Problem(path, "is required", "missing"))
        elif kind in EXPECTED_TYPES:
            problems.append(Problem(path, f"expected {EXPECTED_TYPES[kind]}, not {format_value(detail['input'])}"))
        else:
            message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
            problems.append(Problem(path, message))
    return problems


def _iterate_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iterate_models(argument)


def _get_subsections(model: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {
        name: subsection
        for name, field in model.model_fields.items()
        for subsection in _iterate_models(field.annotation)
    }


def _suggest_key(path: KeyPath, root: type[BaseModel]) -> str:
    model = root
    for name in path[:-1]:
        model = _get_subsections(model).get(str(name), model)
    unknown_key, keys = str(path[-1]).lower().replace("-", "_")[:60], list(model.model_fields)
    if unknown_key.isdigit():
        return "a comma splits a number here; write decimals with a point, and thousands with no separator"
    if ":" in unknown_key:
        return "put a space after the colon"
    alias_targets = [spec_key for spec_key, aliases in KEY_ALIASES.items() if unknown_key in aliases.split()]
    local_matches = [name for spec_key in alias_targets if (name := spec_key.rpartition(".")[2]) in keys]
    nested_matches = [
        f"{name}.{unknown_key}"
        for name, subsection in _get_subsections(model).items()
        if unknown_key in subsection.model_fields
    ]
    global_matches = [
        spec_key for spec_key in alias_targets if spec_key.partition(".")[0] in root.model_fields.keys() - {"overrides"}
    ]
    if (
        matches := local_matches
        or global_matches
        or nested_matches
        or get_close_matches(unknown_key, keys, n=1, cutoff=0.8)
    ):
        return f"did you mean {matches[0]!r}?"
    if unknown_key in root.model_fields:
        return "it belongs at the top level"
    if matches := get_close_matches(unknown_key, keys, n=1):
        return f"did you mean {matches[0]!r}?"
    hint = f"; {PLUGIN_HINT}" if "ffn" in keys else ""
    return FIX_HINTS.get(unknown_key) or f"the keys here are {', '.join(keys)}{hint}"
