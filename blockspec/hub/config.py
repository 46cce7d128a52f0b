"""A `config.json` wrapper that tracks which keys were read, so that unknown keys can be refused."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from blockspec.errors import BlockspecError
from blockspec.spec.generation import KNOWN_KEYS

# Keys that cannot change a trained model's output, unless a rule of its family or head reads them.
INERT_KEYS = re.compile(
    r"""(
      _.* | .*_version | architectures | model_type | model_name | name_or_path | auto_map | custom_pipelines
    | transformers\.js_config | unsloth_\w+ | sentence_transformers | sbert_\w+ | finetuning_task | problem_type
    | (torch_)?dtype | torchscript | use_bfloat16 | quantization_config | chunk_size_feed_forward
    | use_cache | cache_implementation | attn_implementation | use_flash_attn | gradient_checkpointing
    | use_flash_attention\w* | pretraining_tp | base_model_(tp|pp|ep)_plan | tensor_parallel\w* | sequence_parallel
    | return_dict | return_dict_in_generate | output_(attentions|hidden_states|scores|logits|router_logits|past)
    | is_encoder_decoder | is_decoder | cross_attention_hidden_size | function_to_apply
    | (\w+_)?loss(_\w+)? | label_smoothing\w* | weight_decay | learning_rate | (\w+_)?init_(method|fn|device|range)\w*
    | \w*(dropout|pdrop|layerdrop)\w* | initializer_\w+ | init_std | router_jitter_noise
    | id2label | label2id | num_labels | summary_\w+ | tie_word_embeddings | tie_weights_
    | \w+_token_ids? | tokenizer_class | model_max_length | task_specific_params | prefix
    | (max|min)_(length|new_tokens) | do_sample | temperature | top_[kp] | typical_p | early_stopping
    | num_beam\w+ | num_return_sequences | \w+_penalty | \w*no_repeat_ngram_size | bad_words_ids
    | \w*suppress_tokens | remove_invalid_values | renormalize_logits | xla_device
    | name | language | replacing_rate | total_flos | save_step
    )(\..*)?""",
    re.VERBOSE,
)

# Keys that other frameworks and families use for what transformers hard-codes in this family. transformers reads them
# only where a rule here reads them too, so they can affect only a repository's custom code (auto_map).
DESCRIPTIVE_KEYS = (
    *("norm_type", "layer_norm_type", "normalization", "normalization_function", "rope_style", "rope_interleaved"),
    *("position_embedding_type", "attention_type", "mlp_type", "ffn_type", "attention_bias", "mlp_bias", "use_bias"),
    *("hidden_act", "hidden_activation", "activation", "activation_function", "activation_type"),
    *("layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps", "norm_eps", "norm_epsilon"),
    *("n_ctx", "seq_length", "max_seq_length", "max_sequence_length", "context_length", "max_window_layers"),
    *("attention_softmax_in_fp32", "residual_in_fp32", "multiple_of", "ffn_dim_multiplier", "padded_vocab_size"),
)


def flatten_tree(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten_tree(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def unflatten_tree(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, leaf = path.split(".")
        section = tree
        for name in parents:
            section = section.setdefault(name, {})
        section[leaf] = value
    return tree


class Config:
    """A flattened JSON object, whose nested keys are dotted paths. `origin` prefixes its error messages."""

    def __init__(self, data: Mapping[str, Any], origin: str) -> None:
        self.values, self.origin = flatten_tree(data), origin
        self.read_keys: set[str] = set()
        self.last_key = ""  # the key to report if a value has an invalid type

    def get(self, names: str, default: Any = None) -> Any:
        """Mark `names` as read and return the value; JSON null gives None, not `default`.

        `names` may list aliases, as in `n_embd|hidden_size`; the last one present takes precedence.
        """
        value = default
        for name in names.split("|"):
            self.read_keys.add(name)
            if name in self.values:
                value, self.last_key = self.values[name], name
        return value

    def get_section(self, section: str) -> dict[str, Any]:
        """Return the values under `section` by relative key, without marking them as read."""
        prefix = f"{section}."
        return {name.removeprefix(prefix): value for name, value in self.values.items() if name.startswith(prefix)}

    def ignore_keys(self, *names: str) -> None:
        """Mark `names`, and the keys nested under them, as read."""
        for name in names:
            self.read_keys |= {name, *(f"{name}.{child}" for child in self.get_section(name))}

    def require_value(self, name: str, *allowed: Any) -> None:
        """Raise BlockspecError unless the key `name` is absent, null or one of `allowed`."""
        if (value := self.get(name)) is not None and value not in allowed:
            self.raise_error(f"{name} = {value!r} is not supported")

    def raise_error(self, reason: str) -> NoReturn:
        raise BlockspecError(f"{self.origin}: {reason}")

    def reject_unknown_keys(self, inert_keys: re.Pattern[str] = INERT_KEYS) -> None:
        """Raise BlockspecError for any unread, non-null key that does not match `inert_keys`."""
        non_null_keys = (name for name, value in self.values.items() if value is not None)
        # config.json may also hold generation keys.
        known_keys = self.read_keys | (KNOWN_KEYS if inert_keys is INERT_KEYS else set())
        if unknown_keys := [
            name for name in non_null_keys if name not in known_keys and not inert_keys.fullmatch(name)
        ]:
            self.raise_error(
                f"blockspec does not know what {', '.join(map(repr, unknown_keys))} would change. "
                "If the model does not depend on that, remove it from a local copy of the file"
            )
