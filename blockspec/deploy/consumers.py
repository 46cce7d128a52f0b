"""Write tensors.json for a Session on CUDA, and genai_config.json for onnxruntime-genai."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from blockspec.manifest import write_json
from blockspec.ops.operations import Attend
from blockspec.plan.files import MODEL_FILE, TENSORS_FILE
from blockspec.runtime.generation_config import GenerationConfig
from blockspec.spec.generation import GenerationSettings
from blockspec_onnx import Job


def write_consumer_files(job: Job, generation: GenerationConfig, directory: Path) -> None:
    if job.target.name == "cuda" and (job.plan.generates or job.plan.encoder):  # several graphs, one copy on the GPU
        tensors = job.store.tensors.items()
        write_json(
            directory / TENSORS_FILE,
            {
                name: [tensor.dtype.value, tensor.shape.numpy(), tensor.offset, tensor.length]
                for name, tensor in tensors
            },
        )
    if config := _build_genai_config(job, generation):
        write_json(directory / "genai_config.json", config)


def _build_genai_config(job: Job, generation: GenerationConfig) -> dict[str, object] | None:
    """Return None unless the model is a decoder with no extra inputs, and one shape and dtype for all caches."""
    plan, stack = job.plan, job.plan.stack
    attention = stack.find_operations(Attend)
    cache_layouts = {
        (attend.kv_heads, attend.head_dim, attend.value_dim, job.get_dtype(name)) for name, attend in attention.items()
    }
    if (
        not plan.generates
        or plan.encoder
        or job.target.inputs
        or stack.embedding.token_types
        or len(cache_layouts) != 1
    ):
        return None
    first_attend = next(iter(attention.values()))
    if first_attend.head_dim != first_attend.value_dim or plan.interface.stack.has_fixed_state:
        return None
    settings = generation.settings
    # genai requires a stop token. The last id suits a byte-level model, since byte 255 never occurs in UTF-8.
    stop_ids = sorted(generation.stop_tokens) or [plan.head.outputs - 1]
    rope_switches = [attend.rotary.switch for attend in attention.values() if attend.rotary and attend.rotary.switch]
    decoder = {
        "filename": MODEL_FILE,
        "head_size": first_attend.head_dim,
        "hidden_size": stack.d_model,
        "num_attention_heads": first_attend.heads,
        "num_key_value_heads": first_attend.kv_heads,
        "num_hidden_layers": len(attention),
        "session_options": {"provider_options": [{"cuda": {"use_tf32": "0"}}] if job.target.name == "cuda" else []},
    }
    return {
        "model": {
            "type": "decoder",
            "context_length": stack.max_positions,
            "vocab_size": stack.vocab_size,
            "bos_token_id": settings.get("bos_token_id") or 0,
            "eos_token_id": stop_ids,
            "pad_token_id": stop_ids[0] if settings.get("pad_token_id") is None else settings["pad_token_id"],
            "decoder": decoder,
        },
        "search": {
            "max_length": min([stack.max_positions, *rope_switches]),  # it would not prefill again at LongRoPE's switch
            "past_present_share_buffer": True,
            **_select_search_settings(generation, job.target.name),
        },
    }


def _select_search_settings(generation: GenerationConfig, target: str) -> dict[str, object]:
    """Return the checkpoint's settings that change greedy results and that onnxruntime-genai implements."""
    names = ["repetition_penalty"]
    if generation.settings.get("min_new_tokens") is None:  # which takes precedence, and has no equivalent there
        names.append("min_length")
    if target != "cuda":  # its CUDA search raises an error for this setting
        names.append("no_repeat_ngram_size")
    selected: dict[str, object] = {}
    for name in names:
        with suppress(ValidationError):  # an invalid value is reported by Session.generate, and does not block export
            settings = GenerationSettings.model_validate({name: generation.settings.get(name)})
            selected |= settings.model_dump(exclude_defaults=True)
    return selected
