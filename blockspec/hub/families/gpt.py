"""GPT-2-style decoders: LayerNorm, an ungated FFN, and usually fused projections."""

from blockspec.hub.config import INERT_KEYS, Config
from blockspec.hub.families.common import ATTENTION_BIAS, DEFAULT_MAX_POSITIONS, make_size_rules
from blockspec.hub.family import (
    Family,
    Rule,
    Stored,
    TensorNames,
    activation,
    choice,
    fixed,
    ignored,
    key,
    make_causal_heads,
    make_dropout_rule,
    map_fused_qkv,
    only,
    prefix_names,
    switch,
)
from blockspec.hub.rotary import rope
from blockspec.hub.settings import FlatValues, Settings, make_parallel_order, merge_layers, where
from blockspec.plan import Plan

GPT2_SIZES = (
    *("vocab_size", "n_embd|hidden_size", "n_layer|num_hidden_layers"),
    *("n_head|num_attention_heads", "n_inner", "n_positions|max_position_embeddings"),
)
EPS = key("layer_norm_epsilon", 1e-5, "norm.eps")
GELU_NEW = activation("activation_function", "gelu_new")
LEARNED = fixed({"position.type": "learned"})
GPT2_TOP_LEVEL: TensorNames = {"embedding.tokens": "wte", "embedding.positions": "wpe", "final_norm": "ln_f"}
GPT2_NORMS: TensorNames = {"attention.norm_in": "ln_1", "parallel.norm_in": "ln_1", "ffn.norm_in": "ln_2"}
GPT2_FFN: TensorNames = {"ffn.up": "mlp.c_fc", "ffn.down": "mlp.c_proj"}
SEPARATE_QKV: TensorNames = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "out": "out_proj"}


def map_gpt2_tensors(layer: TensorNames) -> TensorNames:
    return {**GPT2_TOP_LEVEL, **prefix_names("layers.#", "h.#", {**GPT2_NORMS, **layer})}


def map_megatron_layer(attention: str) -> TensorNames:
    return {
        **map_fused_qkv(Stored(f"{attention}.query_key_value", interleaved="kv_heads")),
        "attention.out": f"{attention}.dense",
        "attention.norm_in": "input_layernorm",
        "parallel.norm_in": "input_layernorm",
        "ffn.norm_in": "post_attention_layernorm",
        "ffn.up": "mlp.dense_h_to_4h",
        "ffn.down": "mlp.dense_4h_to_h",
    }


def compute_head_dim(spec: Settings) -> int:
    return int(spec["d_model"] // spec["attention.heads"])


def _read_score_scale(config: Config, spec: Settings) -> FlatValues:
    scale = compute_head_dim(spec) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    scales_by_depth = config.get("scale_attn_by_inverse_layer_idx")
    return merge_layers(
        {"attention.score_scale": scale / (index + 1 if scales_by_depth else 1)} for index in range(spec["n_layers"])
    )


def _write_score_scale(spec: Settings) -> FlatValues:
    scales = spec.get_layer_values("attention.score_scale")
    return {"scale_attn_weights": scales[0] != 1, "scale_attn_by_inverse_layer_idx": scales[0] != scales[-1]}


def _read_neo_windows(config: Config, spec: Settings) -> FlatValues:
    runs = config.get("attention_types") or [[["global", "local"], 12]]
    kinds = [kind for pattern, repeats in runs for kind in pattern * min(repeats, spec["n_layers"] + 1)]
    kinds = config.get("attention_layers") or kinds
    if len(kinds) != spec["n_layers"] or not set(kinds) <= {"global", "local"}:
        config.raise_error(f"attention_types must make each of the {spec['n_layers']} layers global or local")
    return where((kind == "local" for kind in kinds), {"attention.window": config.get("window_size", 256)})


def _write_neo_windows(spec: Settings) -> FlatValues:
    kinds = ["local" if is_local else "global" for is_local in spec.get_layer_mask("attention.window")]
    return {"attention_types": [[kinds, 1]], "window_size": spec["attention.window"] or 256}


def _read_opt_embedding(config: Config, spec: Settings) -> FlatValues:
    if (width := config.get("word_embed_proj_dim")) in (None, spec["d_model"]):
        return {}
    return {"embedding.width": width, "embedding.project": "first", "embedding.projection_bias": False}


def _read_opt_norms(config: Config, _: Settings) -> FlatValues:
    is_pre_norm, removes_final_norm = config.get("do_layer_norm_before", True), config.get("_remove_final_layer_norm")
    norm_settings = (
        {} if config.get("layer_norm_elementwise_affine", True) else {"norm.gain": "none", "norm.bias": False}
    )
    return {
        "block.norm_placement": "pre" if is_pre_norm else "post",
        "final_norm": is_pre_norm and not removes_final_norm,
        **norm_settings,
    }


def _write_opt_norms(spec: Settings) -> FlatValues:
    is_pre_norm = spec["block.norm_placement"] == "pre"
    return {
        "do_layer_norm_before": is_pre_norm,
        "_remove_final_layer_norm": is_pre_norm and not spec["final_norm"],
        "layer_norm_elementwise_affine": spec["norm.gain"] != "none",
    }


def _read_falcon_block(config: Config, _: Settings) -> FlatValues:
    is_new_architecture, is_parallel = config.get("new_decoder_architecture"), config.get("parallel_attn", True)
    norm_count, kv_heads = (
        config.get("num_ln_in_parallel_attn") or (2 if is_new_architecture else 1),
        config.get("num_kv_heads"),
    )
    if (is_new_architecture and not is_parallel) or (
        is_parallel and norm_count not in ((1, 2) if is_new_architecture else (1,))
    ):
        config.raise_error("new_decoder_architecture, parallel_attn and num_ln_in_parallel_attn contradict each other")
    multi_query = config.get("multi_query", True)
    return {
        "attention.kv_heads": kv_heads if is_new_architecture else 1 if multi_query else None,
        "block.order": make_parallel_order("separate" if norm_count == 2 else "shared") if is_parallel else None,
    }


def _write_falcon_block(spec: Settings) -> FlatValues:
    kv_heads, is_separate = spec["attention.kv_heads"], spec["block.order"] == make_parallel_order("separate")
    is_parallel = is_separate or spec["block.order"] == make_parallel_order("shared")
    return {
        "new_decoder_architecture": is_separate or (is_parallel and kv_heads not in (1, spec["attention.heads"])),
        "parallel_attn": is_parallel,
        "num_ln_in_parallel_attn": 2 if is_separate else 1,
        "multi_query": kv_heads == 1,
        "num_kv_heads": kv_heads,
    }


def _map_falcon_norms(plan: Plan) -> TensorNames:
    has_separate_norms = plan.stack.layers[0].branches[0].norm_in is not None
    return (
        prefix_names("layers.#", "h.#", {"attention.norm_in": "ln_attn", "ffn.norm_in": "ln_mlp"})
        if has_separate_norms
        else {}
    )


def _read_mpt_attention(config: Config, _: Settings) -> FlatValues:
    """transformers ignores these keys, so refuse any value other than the behaviour that it hard-codes."""
    hard_coded = {"alibi": True, "alibi_bias_max": 8, "qk_ln": False, "prefix_lm": False}
    for name, value in (hard_coded | {"attn_type": "multihead_attention"}).items():
        config.require_value(f"attn_config.{name}", value)
    config.require_value("norm_type", "low_precision_layernorm", "layernorm")
    inert_keys = (name for name in config.get_section("attn_config") if INERT_KEYS.fullmatch(name))
    config.ignore_keys(*(f"attn_config.{name}" for name in ("attn_impl", "attn_uses_sequence_id", *inert_keys)))
    return {}


def map_fairseq_norms(name: str) -> TensorNames:
    """Map each sublayer's norm `name` to its fairseq tensor, which has the same name in pre-norm and post-norm."""
    norms = {
        "attention": "self_attn_layer_norm",
        "cross_attention": "encoder_attn_layer_norm",
        "ffn": "final_layer_norm",
    }
    return {f"{sublayer}.{name}": tensor_name for sublayer, tensor_name in norms.items()}


FAIRSEQ_LAYER: TensorNames = {
    **prefix_names("attention", "self_attn", SEPARATE_QKV),
    **prefix_names("cross_attention", "encoder_attn", SEPARATE_QKV),
    **map_fairseq_norms("norm_in"),
    **map_fairseq_norms("norm_after"),
    "ffn.up": "fc1",
    "ffn.down": "fc2",
}
MEGATRON_TOP_LEVEL: TensorNames = {
    "embedding.tokens": "word_embeddings",
    "embedding.norm": "word_embeddings_layernorm",
    "final_norm": "ln_f",
}
MEGATRON_TENSORS: TensorNames = {
    **MEGATRON_TOP_LEVEL,
    **prefix_names("layers.#", "h.#", map_megatron_layer("self_attention")),
}

FAMILIES = [
    Family(
        "gpt2", "GPT2", "transformer",
        [
            *make_size_rules(50257, 768, 12, 12, None, 1024, names=GPT2_SIZES), LEARNED, EPS, GELU_NEW,
            Rule(_read_score_scale, _write_score_scale),
            make_dropout_rule("resid_pdrop", 0.1, "embd_pdrop", "attn_pdrop"),
            ignored("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn"),
        ],
        map_gpt2_tensors({
            **map_fused_qkv(Stored("attn.c_attn", transposed=True)),
            "attention.out": Stored("attn.c_proj", transposed=True),
            "ffn.up": Stored("mlp.c_fc", transposed=True),
            "ffn.down": Stored("mlp.c_proj", transposed=True),
        }),
        make_causal_heads(True, suffix="LMHeadModel"),
    ),
    Family(
        "gpt_neox", "GPTNeoX", "gpt_neox",
        [
            *make_size_rules(50432, 6144, 44, 64, 24576, 2048), key("layer_norm_eps", 1e-5, "norm.eps"),
            rope(fraction=0.25, legacy_keys=("rotary_emb_base", "rotary_pct")), activation("hidden_act", "gelu"),
            switch("use_parallel_residual", True, {"block.order": make_parallel_order("separate")}),
            key("attention_bias", True, *ATTENTION_BIAS), make_dropout_rule("hidden_dropout", 0.0, "attention_dropout"),
            ignored("is_decoder", "rope_theta", "partial_rotary_factor"),  # the last two are copies of the old keys
        ],
        {
            "embedding.tokens": "embed_in",
            "final_norm": "final_layer_norm",
            **prefix_names("layers.#", "layers.#", map_megatron_layer("attention")),
        },
        make_causal_heads(False, tensors={"head": ("embed_out", "lm_head")}),
    ),
    Family(
        "gptj", "GPTJ", "transformer",
        [
            *make_size_rules(50400, 4096, 28, 16, None, 2048, names=GPT2_SIZES), EPS, GELU_NEW,
            fixed({
                "position.type": "rope", "position.layout": "interleaved", "block.order": make_parallel_order("shared"),
            }),
            fixed(dict.fromkeys(ATTENTION_BIAS, False)),
            make_dropout_rule("resid_pdrop", 0.0, "embd_pdrop", "attn_pdrop"),
            Rule(
                lambda config, spec: {"position.fraction": config.get("rotary_dim", 64) / compute_head_dim(spec)},
                lambda spec: {"rotary_dim": round((spec["position.fraction"] or 1) * compute_head_dim(spec))},
            ),
            only(rotary=True, scale_attn_weights=True), ignored("n_ctx"),
        ],
        map_gpt2_tensors({
            **prefix_names("attention", "attn", SEPARATE_QKV), "ffn.up": "mlp.fc_in", "ffn.down": "mlp.fc_out",
        }),
        make_causal_heads(False, fixed({"head.bias": True})),
    ),
    Family(
        "gpt_neo", "GPTNeo", "transformer",
        [
            *make_size_rules(50257, 2048, 24, 16, None, 2048, names=(
                "vocab_size", "hidden_size", "num_layers|num_hidden_layers", "num_heads|num_attention_heads",
                "intermediate_size", "max_position_embeddings",
            )),
            LEARNED, EPS, GELU_NEW, fixed({"attention.score_scale": 1, "attention.bias.qkv": False}),
            Rule(_read_neo_windows, _write_neo_windows),
            make_dropout_rule("resid_dropout", 0.0, "embed_dropout", "attention_dropout"),
        ],
        map_gpt2_tensors({**prefix_names("attention", "attn.attention", SEPARATE_QKV), **GPT2_FFN}),
        make_causal_heads(True),
    ),
    Family(
        "gpt_bigcode", "GPTBigCode", "transformer",
        [
            *make_size_rules(50257, 768, 12, 12, None, 1024, names=GPT2_SIZES), LEARNED, EPS,
            activation("activation_function", "gelu_pytorch_tanh"),
            switch("multi_query", True, {"attention.kv_heads": 1}),
            choice("scale_attn_weights", True, "attention.score_scale", {True: None, False: 1}),
            make_dropout_rule("resid_pdrop", 0.1, "embd_pdrop", "attn_pdrop"),
            ignored("num_key_value_heads", "attention_softmax_in_fp32", "scale_attention_softmax_in_fp32"),
            ignored("inference_runner", "max_batch_size", "max_sequence_length", "pad_key_length"),
            ignored("pre_allocate_kv_cache", "validate_runner_input"),
        ],
        map_gpt2_tensors({
            **map_fused_qkv(Stored("attn.c_attn", interleaved="kv_heads")), "attention.out": "attn.c_proj", **GPT2_FFN,
        }),
        make_causal_heads(True),
    ),
    Family(
        "opt", "OPT", "model",
        [
            *make_size_rules(50272, 768, 12, 12, 3072, 2048, names=(
                "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "ffn_dim",
                "max_position_embeddings",
            )),
            LEARNED, fixed({"position.offset": 2}), activation("activation_function", "relu"),
            key("enable_bias", True, "ffn.bias", *ATTENTION_BIAS), Rule(_read_opt_norms, _write_opt_norms),
            Rule(_read_opt_embedding, lambda spec: {"word_embed_proj_dim": spec["embedding.width"] or spec["d_model"]}),
            make_dropout_rule("dropout", 0.1),
        ],
        {
            **prefix_names("embedding", "decoder", {"tokens": "embed_tokens", "positions": "embed_positions"}),
            **prefix_names("layers.#", "decoder.layers.#", FAIRSEQ_LAYER),
            "embedding.projection": "decoder.project_in",
            "head.dense": "decoder.project_out",
            "final_norm": "decoder.final_layer_norm",
        },
        make_causal_heads(True, fixed({"head.dense_bias": False})),
        token_ids={"pad_token_id": 1},
    ),
    Family(
        "bloom", "Bloom", "transformer",
        [
            *make_size_rules(250880, 64, 2, 8, None, None, names=(
                "vocab_size", "hidden_size|n_embed", "n_layer|num_hidden_layers", "n_head|num_attention_heads",
                None, None,
            )),
            fixed({"max_positions": DEFAULT_MAX_POSITIONS, "position.type": "alibi", "embedding.norm": True}),
            fixed({"ffn.activation": "gelu_tanh"}), EPS, make_dropout_rule("hidden_dropout", 0.0, "attention_dropout"),
            key("apply_residual_connection_post_layernorm", False, "block.skip_normed"),
            only(slow_but_exact=False),  # true omits biases
            ignored("attention_softmax_in_fp32", "masked_softmax_fusion", "offset_alibi", "seq_length"),
            ignored("skip_bias_add", "skip_bias_add_qkv"),
        ],
        MEGATRON_TENSORS,
        make_causal_heads(True),
    ),
    Family(
        "mpt", "Mpt", "transformer",
        [
            *make_size_rules(50368, 2048, 24, 16, None, 2048, names=(
                "vocab_size", "d_model|hidden_size", "n_layers|num_hidden_layers", "n_heads|num_attention_heads", None,
                "max_seq_len",
            )),
            fixed({"position.type": "alibi", **dict.fromkeys(("norm.bias", "ffn.bias", *ATTENTION_BIAS), False)}), EPS,
            key("attn_config.clip_qkv", None, "attention.qkv_clip"),
            key("attn_config.softmax_scale", None, "attention.score_scale"),
            Rule(_read_mpt_attention), only(expansion_ratio=4, no_bias=True),
            ignored("learned_pos_emb", "embedding_fraction", "init_config", "init_device", "verbose", "tokenizer_name"),
        ],
        {
            "embedding.tokens": "wte",
            "final_norm": "norm_f",
            **prefix_names("layers.#", "blocks.#", {
                **map_fused_qkv("attn.Wqkv"), "attention.out": "attn.out_proj", "attention.norm_in": "norm_1",
                "ffn.up": "ffn.up_proj", "ffn.down": "ffn.down_proj", "ffn.norm_in": "norm_2",
            }),
        },
        make_causal_heads(True),
    ),
    Family(
        "falcon", "Falcon", "transformer",
        [
            *make_size_rules(65024, 4544, 32, 71, None, 2048, names=(
                "vocab_size", "hidden_size|n_embed", "num_hidden_layers", "num_attention_heads", "ffn_hidden_size",
                "max_position_embeddings",
            )),
            only(alibi=False, apply_residual_connection_post_layernorm=False),  # its ALiBi is rounded to bf16
            rope(), EPS, activation("activation", "gelu"), key("bias", False, "ffn.bias", *ATTENTION_BIAS),
            Rule(_read_falcon_block, _write_falcon_block),
            make_dropout_rule("hidden_dropout", 0.0, "attention_dropout"),
            ignored("num_key_value_heads"),
        ],
        MEGATRON_TENSORS,
        make_causal_heads(True),
        get_plan_tensors=_map_falcon_norms,
    ),
]  # fmt: skip
