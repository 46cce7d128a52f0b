"""The keys of generation_config.json (transformers' GenerationConfig): applied, ignored or unsupported."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, ValidationInfo

# The entry in which import records unknown keys. They raise an error at generation time, not earlier.
UNKNOWN_KEYS_ENTRY = "_unknown_keys"

SAMPLING_KEYS = ("temperature", "top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")

# Settings that change the tokens and are not implemented, each with the values that disable it.
UNSUPPORTED_KEYS: Mapping[str, tuple[Any, ...]] = {
    "guidance_scale": (None, 1),
    "penalty_alpha": (None, 0),
    "token_healing": (None, False),
    "is_assistant": (None, False),
    "watermarking_config": (None,),
    "dola_layers": (None,),
    "constraints": (None,),
    "force_words_ids": (None,),
    "assistant_ensemble_weight": (None,),
}

IGNORED_KEYS = frozenset(
    {
        # The search strategy, which only the caller selects.
        *("do_sample", "num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
        *("num_return_sequences", "low_memory"),
        # Lossless speculative decoding.
        *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind"),
        # Caching and compilation.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
        # Outputs other than the tokens.
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        *("renormalize_logits", "pad_token_id", "bos_token_id", "transformers_version"),
    }
)


def _check_token_id(token_id: int, info: ValidationInfo) -> int:
    if info.context and not 0 <= token_id < info.context["vocab_size"]:
        raise ValueError(f"token ids must be from 0 to {info.context['vocab_size'] - 1}, not {token_id}")
    return token_id


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


Count = Annotated[int, Field(strict=True, ge=0)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
TokenId = Annotated[int, Field(strict=True), AfterValidator(_check_token_id)]
TokenIds = Annotated[list[TokenId], BeforeValidator(_wrap_scalar)]
TokenSequence = Annotated[list[TokenId], Field(min_length=1)]
Bias = Annotated[float, Field(strict=True, lt=float("inf"))]
Strings = Annotated[list[Annotated[str, Field(strict=True, min_length=1)]], BeforeValidator(_wrap_scalar)]


class GenerationSettings(BaseModel):
    """The applied keys. Token ids are checked against `vocab_size` in the validation context."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    max_new_tokens: Count | None = None
    max_length: Count | None = None
    max_time: Annotated[Number, Field(ge=0)] | None = None
    eos_token_id: TokenIds = []
    stop_strings: Strings = []
    decoder_start_token_id: TokenId = 0

    sequence_bias: list[tuple[TokenSequence, Bias]] = []
    encoder_repetition_penalty: Positive = 1.0
    repetition_penalty: Positive = 1.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    bad_words_ids: list[TokenSequence] = []
    min_length: Count = 0
    min_new_tokens: Count | None = None
    forced_bos_token_id: TokenIds = []
    forced_eos_token_id: TokenIds = []
    remove_invalid_values: StrictBool = False
    exponential_decay_length_penalty: tuple[Annotated[int, Field(strict=True)], Positive] | None = None
    suppress_tokens: TokenIds = []
    begin_suppress_tokens: TokenIds = []

    temperature: Annotated[Number, Field(ge=0)] = 1.0
    top_h: Fraction = 0.0
    top_k: Count = 0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    min_p: Fraction = 0.0
    typical_p: Annotated[Positive, Field(le=1)] = 1.0
    epsilon_cutoff: Fraction = 0.0
    eta_cutoff: Fraction = 0.0


class GenerationOptions(GenerationSettings):
    """The settings of one call, with those that only a caller can give."""

    do_sample: StrictBool = False
    seed: Count | None = None
    stop: Strings = []
    draft: StrictBool = True


APPLIED_KEYS = frozenset(GenerationSettings.model_fields)
KNOWN_KEYS = APPLIED_KEYS | IGNORED_KEYS | frozenset(UNSUPPORTED_KEYS)
