"""Tiny random transformers models of every family, with settings away from their defaults.

Windows and chunks are shorter than the inputs, and gains, biases and routers are random, since neutral ones would hide
a mistake in the names.
"""

import copy
from pathlib import Path

import torch
import transformers

VOCAB, POSITIONS = 67, 64
TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": POSITIONS}
DENSE = SIZES | {"intermediate_size": 40}
LLAMA = DENSE | {"num_key_value_heads": 2}
RMS = LLAMA | {"rms_norm_eps": 0.01}
WIDE_HEADS = RMS | {"head_dim": 16}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 40, "n_positions": POSITIONS, "layer_norm_epsilon": 0.01}
BERT = DENSE | {"layer_norm_eps": 0.01, "hidden_act": "silu"}
FALCON = SIZES | {"ffn_hidden_size": 40, "layer_norm_epsilon": 0.01}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 40, "num_heads": 4, "num_layers": 2, "layer_norm_epsilon": 0.01}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10, "decoder_start_token_id": 0}
BART = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 3, "encoder_ffn_dim": 40, "decoder_ffn_dim": 48}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "max_position_embeddings": POSITIONS}
BART |= {"decoder_start_token_id": 0, "forced_eos_token_id": None}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DEEPSEEK = RMS | {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "kv_lora_rank": 12}
DEEPSEEK |= {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
DEEPSEEK |= {"moe_intermediate_size": 24, "first_k_dense_replace": 1}
FOUR_LAYERS = {"num_hidden_layers": 4}


def make_rope_config(kind="default", theta=300.0, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **keys}}


def make_layer_type_rope_config(**scaling):
    local, full = make_rope_config(theta=50.0), make_rope_config(theta=700.0, **scaling)
    return {
        "rope_parameters": {"sliding_attention": local["rope_parameters"], "full_attention": full["rope_parameters"]}
    }


YARN = {"factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.3}
LONGROPE = {"short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0], "partial_rotary_factor": 0.5}

FAMILIES = {
    "gpt2": GPT2 | {"scale_attn_by_inverse_layer_idx": True},
    "gptj": GPT2 | {"rotary_dim": 4},
    "gpt_neox": DENSE | make_rope_config(partial_rotary_factor=0.5) | {"layer_norm_eps": 0.01},
    "gpt_neo": DENSE | {"attention_types": [[["global", "local"], 1]], "window_size": 4, "layer_norm_epsilon": 0.01},
    "gpt_bigcode": GPT2,
    "opt": SIZES | {"ffn_dim": 40},
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 6, "layer_norm_epsilon": 0.01},
    "mpt": {"d_model": 48, "n_layers": 2, "n_heads": 6, "max_seq_len": POSITIONS, "layer_norm_epsilon": 0.01}
    | {"attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.5}},
    "falcon": FALCON | make_rope_config() | {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
    "phi": LLAMA | make_rope_config(partial_rotary_factor=0.75) | {"qk_layernorm": True, "layer_norm_eps": 0.01},
    "phi3": RMS
    | make_rope_config("longrope", **LONGROPE)
    | {"original_max_position_embeddings": 32, "sliding_window": 4},
    "llama": WIDE_HEADS
    | make_rope_config(
        "llama3", factor=4.0, low_freq_factor=0.5, high_freq_factor=2.0, original_max_position_embeddings=16
    )
    | {"attention_bias": True, "mlp_bias": True},
    "mistral": WIDE_HEADS | make_rope_config("linear", factor=2.0) | {"sliding_window": 4},
    "qwen2": RMS
    | make_rope_config("yarn", **YARN)
    | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": WIDE_HEADS | make_rope_config() | {"attention_bias": True, "tie_word_embeddings": True},
    "gemma": WIDE_HEADS | make_rope_config() | {"attention_bias": True},
    "gemma2": WIDE_HEADS
    | {"sliding_window": 4, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WIDE_HEADS
    | make_layer_type_rope_config(kind="linear", factor=2.0)
    | {"sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9, "final_logit_softcapping": 3.0},
    "olmo": LLAMA | make_rope_config() | {"clip_qkv": 1.0},
    "olmo2": RMS | make_rope_config() | {"attention_bias": True},
    "olmo3": RMS | FOUR_LAYERS | make_layer_type_rope_config(kind="yarn", **YARN) | {"sliding_window": 4},
    "cohere": LLAMA | make_rope_config() | {"use_qk_norm": True, "logit_scale": 0.3, "layer_norm_eps": 0.01},
    "cohere2": LLAMA
    | FOUR_LAYERS
    | make_rope_config()
    | {"sliding_window": 4, "logit_scale": 0.3, "attention_bias": True},
    "granite": RMS
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 5.0},
    "stablelm": LLAMA | make_rope_config(partial_rotary_factor=0.5) | {"use_qkv_bias": True, "qk_layernorm": True},
    "starcoder2": LLAMA | make_rope_config() | {"sliding_window": 4, "norm_epsilon": 0.01},
    "smollm3": RMS | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    "glm4": WIDE_HEADS,
    "exaone4": RMS | make_rope_config() | {"sliding_window": 4, "sliding_window_pattern": 2},
    "nemotron": LLAMA | {"head_dim": 16, "norm_eps": 0.01, "mlp_bias": True},
    "mixtral": WIDE_HEADS | {"num_local_experts": 4, "sliding_window": 4},
    "qwen2_moe": RMS
    | EXPERTS
    | {
        "shared_expert_intermediate_size": 16,
        "decoder_sparse_step": 2,
        "use_sliding_window": True,
        "sliding_window": 4,
    },
    "qwen3_moe": WIDE_HEADS
    | EXPERTS
    | {"norm_topk_prob": True, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 4},
    "olmoe": RMS | {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 1.0},
    "gpt_oss": WIDE_HEADS
    | make_rope_config("yarn", truncate=False, **YARN)
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4, "swiglu_limit": 1.0},
    "deepseek_v3": DEEPSEEK
    | make_rope_config("yarn", mscale=0.7, mscale_all_dim=1.3, **YARN)
    | {"q_lora_rank": 20, "v_head_dim": 8, "n_shared_experts": 2, "attention_bias": True},
    "llama4_text": WIDE_HEADS
    | FOUR_LAYERS
    | {"intermediate_size_mlp": 48, "num_local_experts": 4, "interleave_moe_layer_step": 2}
    | {"no_rope_layer_interval": 3, "attention_chunk_size": 4, "floor_scale": 3, "attn_scale": 0.5},
    "bert": BERT | {"type_vocab_size": 3},
    "roberta": BERT,
    "xlm-roberta": BERT | {"pad_token_id": 3},
    "distilbert": SIZES | {"hidden_dim": 40, "activation": "relu"},
    "electra": BERT | {"embedding_size": 16},
    "albert": BERT | FOUR_LAYERS | {"embedding_size": 16, "num_hidden_groups": 2, "inner_group_num": 2},
    "mpnet": BERT,
    "modernbert": DENSE
    | FOUR_LAYERS
    | make_layer_type_rope_config()
    | {"local_attention": 4, "norm_eps": 0.01, "norm_bias": True, "cls_token_id": 0, "sep_token_id": 2},
    "t5": T5 | {"num_decoder_layers": 3},
    "bart": BART | {"scale_embedding": True},
    "marian": BART | {"activation_function": "swish", "scale_embedding": True},
}

# Other architectures and tensor layouts within a family, named `family:variant`.
VARIANTS = {
    "gpt2:unscaled": GPT2 | {"scale_attn_weights": False, "tie_word_embeddings": False},
    "gpt_neox:sequential": DENSE | {"use_parallel_residual": False, "attention_bias": False},
    "gpt_bigcode:multi-head": GPT2 | {"multi_query": False, "scale_attn_weights": False},
    "opt:narrow": SIZES | {"ffn_dim": 40, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
    "opt:bare": SIZES | {"ffn_dim": 40, "enable_bias": False, "layer_norm_elementwise_affine": False},
    "bloom:normed-skip": FAMILIES["bloom"] | {"apply_residual_connection_post_layernorm": True},
    "falcon:multi-query": FALCON,
    "falcon:sequential": FALCON | {"multi_query": False, "parallel_attn": False},
    "falcon:one-norm": FAMILIES["falcon"] | {"num_ln_in_parallel_attn": 1},
    "llama:dynamic": RMS | make_rope_config("dynamic", factor=2.0),
    "gemma3_text:bidirectional": FAMILIES["gemma3_text"] | {"use_bidirectional_attention": True},
    "stablelm:parallel": LLAMA | {"use_parallel_residual": True},
    "exaone4:no-window": RMS | {"sliding_window": None, "layer_types": ["full_attention"] * 2},
    "deepseek_v3:direct-query": DEEPSEEK | {"q_lora_rank": None, "v_head_dim": 16, "rope_interleave": False},
    "bert:untied": BERT | {"tie_word_embeddings": False},
    "albert:one-group": BERT | FOUR_LAYERS | {"embedding_size": 16},
    "llama:equal-factors": WIDE_HEADS
    | make_rope_config(
        "llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=1.0, original_max_position_embeddings=16
    ),
    "electra:wide": BERT | {"embedding_size": 32},
    "t5:gated": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "marian:two-vocabularies": BART | {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": VOCAB + 4},
}
ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "electra", "albert", "mpnet", "modernbert")


def get_auto_class(family):
    if family in ("t5", "bart", "marian"):
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForMaskedLM if family in ENCODERS else transformers.AutoModelForCausalLM


def create_tiny_config(name, **changes):
    """Return the config of `name`, a key of FAMILIES or VARIANTS, with `changes` applied."""
    keys = {"vocab_size": VOCAB, **TOKENS, **(FAMILIES | VARIANTS)[name], **changes}
    return transformers.AutoConfig.for_model(name.partition(":")[0], **copy.deepcopy(keys))


def create_tiny_model(name, model_class=None, **changes):
    config = create_tiny_config(name, **changes)
    config._attn_implementation = "eager"
    model = (model_class or get_auto_class(config.model_type).from_config)(config).eval()
    generator = torch.Generator().manual_seed(0)
    buffers = [
        (key, buffer) for key, buffer in model.named_buffers() if key.endswith(("correction_bias", "logits_bias"))
    ]
    with torch.no_grad():
        for key, values in [*model.named_parameters(), *buffers]:
            noise = torch.randn(values.shape, generator=generator)
            if config.model_type == "marian" and "embed_positions" in key:
                continue  # sinusoids, which are not saved
            is_matrix = values.ndim > 1 and "norm" not in key.lower()
            values.copy_(noise * 0.2 if is_matrix else values + noise * 0.2)
    return model


def write_tiny_model(name, directory, model_class=None, **changes):
    """Save a tiny model with save_pretrained, and return it."""
    model = create_tiny_model(name, model_class, **changes)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(Path(directory))
    return model
