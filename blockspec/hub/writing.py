"""Save a model in Hugging Face format.

Each family proposes a config for the spec, and that config is imported again. The family can express the spec if this
round trip preserves every setting; otherwise the error lists the mismatches.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockspec.atomic_output import stage_output_directory
from blockspec.errors import BlockspecError
from blockspec.hub.assets import encode_json
from blockspec.hub.config import Config
from blockspec.hub.families import FAMILIES
from blockspec.hub.family import INVALID_VALUE_ERRORS, Family, Head
from blockspec.hub.files import CONFIG, WEIGHTS
from blockspec.hub.generation import GENERATION, TOKEN_IDS
from blockspec.hub.layout import Layout
from blockspec.hub.reading import build_spec
from blockspec.hub.sentence_writing import build_sentence_files
from blockspec.hub.settings import Settings, find_differences, resolve_settings
from blockspec.hub.tensors import pack_weights
from blockspec.plan import make_plan
from blockspec.spec import Spec
from blockspec.spec.generation import UNKNOWN_KEYS_ENTRY
from blockspec.weights import Weights, count_stored_bytes, write_safetensors

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
MAX_REPORTED_FAMILIES = 3


@dataclass(frozen=True)
class ConfigProposal:
    family: Family
    head: Head
    config: dict[str, Any]
    mismatches: list[str]


def write_hub(
    output_directory: Path, spec: Spec, weights: Weights, assets: Mapping[str, bytes], family: str | None
) -> None:
    """Write a model that transformers loads. If `family` is None, the one that it was imported from is tried first."""
    generation = json.loads(assets.get(GENERATION, b"{}"))
    source_family = generation.pop("model_type", None)
    generation.pop(UNKNOWN_KEYS_ENTRY, None)
    if family is not None and family not in FAMILIES:
        raise BlockspecError(f"unknown family {family!r}; choose from {', '.join(FAMILIES)}")
    names = [family] if family else sorted(FAMILIES, key=lambda name: name != source_family)
    proposal, plan = _select_proposal(spec, [FAMILIES[name] for name in names]), make_plan(spec)
    stored = pack_weights(weights, Layout(proposal.family, proposal.head, plan), plan)
    dtypes = {tensor.dtype for tensor in weights.values()}
    token_ids = dict.fromkeys(TOKEN_IDS[:3]) | {name: generation[name] for name in TOKEN_IDS[:4] if name in generation}
    if plan.encoder:
        token_ids.setdefault("decoder_start_token_id", 0)
    config = token_ids | proposal.config | {"dtype": DTYPES[dtypes.pop() if len(dtypes) == 1 else "fp32"]}
    files = {name: content for name, content in assets.items() if name != GENERATION} | {CONFIG: encode_json(config)}
    files |= build_sentence_files(assets, plan)
    if generation and plan.generates:
        files[GENERATION] = encode_json(generation)
    with stage_output_directory(output_directory, "Hugging Face model", size=count_stored_bytes(stored)) as staging:
        for name, content in files.items():
            (staging / name).write_bytes(content)
        write_safetensors(staging / WEIGHTS, stored, {"format": "pt"})


def _select_proposal(spec: Spec, families: list[Family]) -> ConfigProposal:
    if spec.vocab_size is None:
        raise BlockspecError(f"{spec.name} has no vocab_size; every Hugging Face family takes tokens")
    settings, failed_proposals = resolve_settings(spec), []
    for family in families:
        proposals = [proposal for head in family.heads if (proposal := _propose_config(family, head, settings))]
        if best := min(
            proposals, key=lambda proposal: (len(proposal.mismatches), _is_mismatched_task_head(proposal)), default=None
        ):
            if not best.mismatches:
                return best
            failed_proposals.append(best)
    nearest = sorted(failed_proposals, key=lambda proposal: len(proposal.mismatches))[:MAX_REPORTED_FAMILIES]
    lines = "".join(f"\n  as {proposal.family.model_type}: {'; '.join(proposal.mismatches)}" for proposal in nearest)
    subject = "no Hugging Face family can" if len(families) > 1 else f"{families[0].model_type} cannot"
    raise BlockspecError(f"{subject} express {spec.name}" + (f". These settings differ:{lines}" if lines else ""))


def _is_mismatched_task_head(proposal: ConfigProposal) -> bool:
    """Tie-breaker: if no head matches, report the mismatches of the base model."""
    return bool(proposal.mismatches) and not proposal.head.is_base


def _propose_config(family: Family, head: Head, actual: Settings) -> ConfigProposal | None:
    try:
        config_values = family.write(actual, head)
        config = Config(config_values, family.model_type)
        round_tripped = resolve_settings(build_spec(family.read(config, head), config))
    except (BlockspecError, *INVALID_VALUE_ERRORS):  # the spec lacks a setting that the family's rules require
        return None
    mismatches = [
        f"{path} is {_format_setting(actual.values.get(path))}, not {_format_setting(round_tripped.values.get(path))}"
        for path in find_differences(actual, round_tripped)
    ]
    return ConfigProposal(family, head, config_values, mismatches)


def _format_setting(value: Any) -> str:
    if isinstance(value, tuple):
        return " or ".join(dict.fromkeys(map(_format_setting, value)))
    return "unset" if value is None else json.dumps(value).replace('"', "")
