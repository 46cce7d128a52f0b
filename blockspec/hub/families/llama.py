"""Llama, and the dense decoders that are declared as variations of it."""

from collections.abc import Sequence
from dataclasses import replace

from blockspec.hub.config import Config
from blockspec.hub.families.common import (
    ATTENTION_BIAS,
    is_even_layer,
    make_layer_window_rule,
    make_periodic_pattern,
    make_size_rules,
    read_layer_list,
    read_local_mask,
    write_layer_types,
)
from blockspec.hub.family import (
    ACTIVATIONS,
    Family,
    Head,
    Rule,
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
from blockspec.hub.rotary import make_layer_type_rope_rule, restrict_rope, rope
from blockspec.hub.settings import FlatValues, Settings, make_parallel_order, where

GATED: TensorNames = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
LAYER: TensorNames = {
    **prefix_names("attention", "self_attn", {"q": "q_proj", "k": "k_proj", "v": "v_proj", "out": "o_proj"}),
    **prefix_names("attention", "self_attn", {"q_norm": "q_norm", "k_norm": "k_norm"}),
    **prefix_names("ffn", "mlp", GATED),
    "attention.norm_in": "input_layernorm",
    "parallel.norm_in": "input_layernorm",
    "ffn.norm_in": "post_attention_layernorm",
}
OUTPUT_NORMS: TensorNames = {  # here post_attention_layernorm normalises the attention's output
    "attention.norm_out": "post_attention_layernorm",
    "ffn.norm_in": "pre_feedforward_layernorm",
    "ffn.norm_out": "post_feedforward_layernorm",
}
GATE_UP: TensorNames = {"ffn.gate": "mlp.gate_up_proj", "ffn.up": "mlp.gate_up_proj"}
BASE = {"norm.type": "rms", "ffn.gated": True, "ffn.bias": False, **dict.fromkeys(ATTENTION_BIAS, False)}

SILU = activation("hidden_act", "silu")
BIAS, MLP_BIAS = key("attention_bias", False, *ATTENTION_BIAS), key("mlp_bias", False, "ffn.bias")
NO_BIAS = only(attention_bias=False, mlp_bias=False)
CLIP = key("clip_qkv", None, "attention.qkv_clip")
QK_NORM = fixed({"attention.qk_norm.type": "rms"})
PROJECTION_QK_NORM = fixed({"attention.qk_norm.type": "rms", "attention.qk_norm.scope": "projection"})
OUTPUT_NORM_PLACEMENT, SANDWICH_NORM_PLACEMENT = (
    fixed({"block.norm_placement": placement}) for placement in ("output", "sandwich")
)


def llama_like(
    model_type: str,
    class_prefix: str,
    default_sizes: Sequence[int | None],
    *rules: Rule,
    eps: tuple[str, float] | None = ("rms_norm_eps", 1e-6),
    activation_rule: Rule = SILU,
    layer_tensors: TensorNames | None = None,
    heads: Sequence[Head] | None = None,
    pad_token_id: int | None = None,
) -> Family:
    """Return a Llama variant with additional `rules`.

    `default_sizes` holds the defaults of SIZE_PATHS, then of num_key_value_heads, then of head_dim if the family uses
    that key.
    """
    optional = zip(("num_key_value_heads", "head_dim"), default_sizes[6:], ("kv_heads", "head_dim"), strict=False)
    base = [
        *make_size_rules(*default_sizes[:6]),
        *(key(name, default, f"attention.{path}") for name, default, path in optional),
    ]
    base += [fixed(BASE), activation_rule, *([key(*eps, "norm.eps")] if eps else [])]
    layers = prefix_names("layers.#", "layers.#", {**LAYER, **(layer_tensors or {})})
    tensors = {"embedding.tokens": "embed_tokens", "final_norm": "norm", **layers}
    token_ids = {} if pad_token_id is None else {"pad_token_id": pad_token_id}
    heads = heads or make_causal_heads(False)
    return Family(model_type, class_prefix, "model", [*base, *rules], tensors, heads, token_ids=token_ids)


def make_window_rule(default: int | None) -> Rule:
    return key("sliding_window", default, "attention.window")


def _read_gemma3_windows(config: Config, spec: Settings) -> FlatValues:
    settings = make_layer_window_rule(4096, make_periodic_pattern(6)).read(config, spec)
    if not config.get("use_bidirectional_attention"):
        return settings
    is_local = read_local_mask(config, spec, lambda index: make_periodic_pattern(6)(config, index))
    return {"causal": False, **where(is_local, {"attention.radius": config.get("sliding_window", 4096) // 2})}


def _write_gemma3_windows(spec: Settings) -> FlatValues:
    if spec["causal"]:
        return make_layer_window_rule(4096, make_periodic_pattern(6)).write(spec)
    window = {"sliding_window": 2 * (spec["attention.radius"] or 2048), "use_bidirectional_attention": True}
    return window | write_layer_types(spec.get_layer_mask("attention.radius"))


def read_rope_mask(config: Config, spec: Settings) -> list[bool]:
    """Return whether each layer uses RoPE. Despite its name, 1 in `no_rope_layers` means that it does."""
    period = config.get("no_rope_layer_interval", 4)
    return [bool(flag) for flag in read_layer_list(config, spec, "no_rope_layers", lambda index: (index + 1) % period)]


def _is_smollm3_local(config: Config, index: int) -> bool:
    flags = config.get("no_rope_layers")
    return not (flags[index] if flags else (index + 1) % config.get("no_rope_layer_interval", 4))


NO_ROPE_LAYERS = Rule(
    lambda config, spec: restrict_rope(spec, read_rope_mask(config, spec)),
    lambda spec: {"no_rope_layers": [int(kind == "rope") for kind in spec.get_layer_values("position.type")]},
)
ROPE_IN_LOCAL_LAYERS = Rule(lambda _, spec: restrict_rope(spec, spec.get_layer_mask("attention.window")))
QWEN_WINDOWS = make_layer_window_rule(
    4096, lambda config, index: index >= config.get("max_window_layers", 28), "use_sliding_window"
)

GEMMA = (fixed({"norm.gain": "one_plus", "embedding.scale": "sqrt_d_model"}), BIAS)
GEMMA_2 = (
    *GEMMA,
    SANDWICH_NORM_PLACEMENT,
    key(
        "query_pre_attn_scalar",
        256,
        "attention.score_scale",
        to_setting=lambda value: value**-0.5,
        to_config=lambda value: round(value**-2),
    ),
    ignored("hidden_act", "sliding_window_size"),
)
# The first releases say `gelu` for the tanh form. It comes last, so that it is never written.
GEMMA_1_ACTIVATIONS = {name: value for name, value in ACTIVATIONS.items() if name != "gelu"} | {"gelu": "gelu_tanh"}
GEMMA_GELU = activation("hidden_activation", "gelu_pytorch_tanh")
COHERE = (fixed({"norm.type": "layer", "norm.bias": False, "block.order": make_parallel_order("shared")}), BIAS)
COHERE_HEADS = make_causal_heads(True, key("logit_scale", 0.0625, "head.logit_scale"), has_classifier=False)
LAYER_NORM = fixed({"norm.type": "layer"})
PHI = llama_like(
    "phi",
    "Phi",
    (51200, 2048, 24, 32, 8192, 2048, None),
    rope(fraction=0.5),
    LAYER_NORM,
    fixed({"block.order": make_parallel_order("shared"), "ffn.gated": False, "ffn.bias": True}),
    fixed(dict.fromkeys(ATTENTION_BIAS, True)),
    switch("qk_layernorm", False, {"attention.qk_norm.type": "layer"}),
    make_dropout_rule("resid_pdrop", 0.0),
    eps=("layer_norm_eps", 1e-5),
    activation_rule=activation("hidden_act", "gelu_new"),
    layer_tensors={
        **prefix_names("attention", "self_attn", {"out": "dense", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}),
        **prefix_names("ffn", "mlp", {"up": "fc1", "down": "fc2"}),
    },
    heads=make_causal_heads(False, fixed({"head.bias": True})),
)

FAMILIES = [
    llama_like(
        "llama", "Llama", (32000, 4096, 32, 32, 11008, 2048, None, None),
        rope(), BIAS, MLP_BIAS, only(rope_interleaved=False), ignored("is_llama_config", "max_sequence_length"),
    ),
    llama_like(
        "mistral", "Mistral", (32000, 4096, 32, 32, 14336, 131072, 8, None), rope(), make_window_rule(4096), NO_BIAS,
    ),
    llama_like(
        "qwen2", "Qwen2", (151936, 4096, 32, 32, 22016, 32768, 32, None),
        rope(), fixed({"attention.bias.qkv": True}), QWEN_WINDOWS, only(use_mrope=False),
    ),
    llama_like("qwen3", "Qwen3", (151936, 4096, 32, 32, 22016, 32768, 32, 128), rope(), BIAS, QK_NORM, QWEN_WINDOWS),
    llama_like(
        "phi3", "Phi3", (32064, 3072, 32, 32, 8192, 4096, None, None),
        rope(fraction=1, type_aliases={"su": "longrope", "yarn": "longrope"}, original_positions=4096),
        make_window_rule(None), make_dropout_rule("resid_pdrop", 0.0),
        NO_BIAS, only(lm_head_bias=False, interpolate_factor=1), ignored("full_attn_mod"),
        eps=("rms_norm_eps", 1e-5),
        layer_tensors={**map_fused_qkv("self_attn.qkv_proj"), **GATE_UP},
        pad_token_id=32000,
    ),
    replace(PHI, tensors={**PHI.tensors, "final_norm": "final_layernorm"}),
    llama_like(
        "gemma", "Gemma", (256000, 3072, 28, 16, 24576, 8192, 16, 256),
        rope(), *GEMMA, only(use_bidirectional_attention=False, hidden_activation="gelu_pytorch_tanh"),
        activation_rule=choice("hidden_act", "gelu", "ffn.activation", GEMMA_1_ACTIVATIONS),
        heads=make_causal_heads(True),
        pad_token_id=0,
    ),
    llama_like(
        "gemma2", "Gemma2", (256000, 2304, 26, 8, 9216, 8192, 4, 256),
        rope(), *GEMMA_2, make_layer_window_rule(4096, is_even_layer),
        key("attn_logit_softcapping", 50.0, "attention.softcap"),
        only(use_bidirectional_attention=False),
        activation_rule=GEMMA_GELU,
        layer_tensors=OUTPUT_NORMS,
        heads=make_causal_heads(True, key("final_logit_softcapping", 30.0, "head.softcap")),
        pad_token_id=0,
    ),
    llama_like(
        "gemma3_text", "Gemma3", (262208, 2304, 26, 8, 9216, 131072, 4, 256),
        *GEMMA_2, QK_NORM, Rule(_read_gemma3_windows, _write_gemma3_windows),
        make_layer_type_rope_rule(("rope_theta", 1e6), ("rope_local_base_freq", 1e4)),
        ignored("attn_logit_softcapping"),  # stored, but never applied
        activation_rule=GEMMA_GELU,
        layer_tensors=OUTPUT_NORMS,
        heads=make_causal_heads(True, key("final_logit_softcapping", None, "head.softcap"), infix="Text"),
        pad_token_id=0,
    ),
    llama_like(
        "olmo", "Olmo", (50304, 4096, 32, 32, 11008, 2048, None, None),
        rope(), BIAS, CLIP, fixed({"norm.type": "layer", "norm.bias": False, "norm.gain": "none"}),
        eps=None,
        pad_token_id=1,
    ),
    llama_like(
        "olmo2", "Olmo2", (50304, 4096, 32, 32, 11008, 2048, None, None),
        rope(), BIAS, OUTPUT_NORM_PLACEMENT, PROJECTION_QK_NORM,
        eps=("rms_norm_eps", 1e-5),
        layer_tensors=OUTPUT_NORMS,
        pad_token_id=1,
    ),
    llama_like(
        "olmo3", "Olmo3", (50304, 4096, 32, 32, 11008, 2048, None, None),
        BIAS, OUTPUT_NORM_PLACEMENT, PROJECTION_QK_NORM, make_layer_window_rule(4096, lambda _, index: (index + 1) % 4),
        make_layer_type_rope_rule(("rope_theta", 5e5), (None, 5e5)),
        eps=("rms_norm_eps", 1e-5),
        layer_tensors=OUTPUT_NORMS,
        pad_token_id=1,
    ),
    llama_like(
        "cohere", "Cohere", (256000, 8192, 40, 64, 22528, 8192, None, None),
        rope(5e5, layout="interleaved"), *COHERE,
        switch("use_qk_norm", False, {"attention.qk_norm.scope": "each_head"}),
        eps=("layer_norm_eps", 1e-5),
        heads=COHERE_HEADS,
    ),
    llama_like(
        "cohere2", "Cohere2", (256000, 8192, 40, 64, 22528, 8192, None),
        rope(layout="interleaved"), *COHERE, make_layer_window_rule(4096, make_periodic_pattern(4)),
        ROPE_IN_LOCAL_LAYERS,
        only(position_embedding_type="rope_gptj", rotary_pct=1, order_of_interleaved_layers="local_attn_first"),
        only(use_gated_activation=True, use_parallel_block=True, use_qk_norm=False),
        ignored("head_dim", "layer_switch", "use_embedding_sharing", "use_parallel_embedding"),
        eps=("layer_norm_eps", 1e-5),
        heads=COHERE_HEADS,
    ),
    llama_like(
        "granite", "Granite", (32000, 4096, 32, 32, 11008, 2048, None, None),
        rope(), BIAS, MLP_BIAS,
        key("embedding_multiplier", 1.0, "embedding.scale"),
        key("residual_multiplier", 1.0, "block.branch_scale"),
        key("attention_multiplier", 1.0, "attention.score_scale"),
        heads=make_causal_heads(
            False,
            key(
                "logits_scaling", 1.0, "head.logit_scale",
                to_setting=lambda value: 1 / value, to_config=lambda value: 1 / value,
            ),
            has_classifier=False,
        ),
    ),
    llama_like(
        "stablelm", "StableLm", (50304, 2560, 32, 32, 6912, 4096, 32),
        rope(fraction=0.25), LAYER_NORM, key("use_qkv_bias", False, "attention.bias.qkv"),
        switch("use_parallel_residual", False, {"block.order": make_parallel_order("shared")}),
        switch("qk_layernorm", False, {"attention.qk_norm.scope": "each_head", "attention.qk_norm.bias": False}),
        make_dropout_rule("hidden_dropout", 0.0), only(rotary_scaling_factor=1),
        eps=("layer_norm_eps", 1e-5),
        layer_tensors=prefix_names("attention", "self_attn", {
            "q_norm": "q_layernorm.norms.#", "k_norm": "k_layernorm.norms.#",
        }),
    ),
    llama_like(
        "starcoder2", "Starcoder2", (49152, 3072, 30, 24, 12288, 4096, 2, None),
        rope(), LAYER_NORM, fixed({"ffn.gated": False}), key("use_bias", True, "ffn.bias", *ATTENTION_BIAS),
        make_window_rule(None), make_dropout_rule("residual_dropout", 0.0, "embedding_dropout", "attention_dropout"),
        only(mlp_type="default", norm_type="layer_norm"),
        eps=("norm_epsilon", 1e-5),
        activation_rule=activation("hidden_act", "gelu_pytorch_tanh"),
        layer_tensors=prefix_names("ffn", "mlp", {"up": "c_fc", "down": "c_proj"}),
        heads=make_causal_heads(True),
    ),
    llama_like(
        "smollm3", "SmolLM3", (128256, 2048, 36, 16, 11008, 32768, 4, None),
        rope(2e6), BIAS, MLP_BIAS, NO_ROPE_LAYERS,
        make_layer_window_rule(None, _is_smollm3_local, "use_sliding_window"),
        ignored("max_window_layers"),
        heads=make_causal_heads(True),
        pad_token_id=128004,
    ),
    llama_like(
        "glm4", "Glm4", (151552, 4096, 40, 32, 13696, 131072, 2, 128),
        rope(fraction=0.5, layout="interleaved"), SANDWICH_NORM_PLACEMENT,
        key("attention_bias", True, "attention.bias.qkv"),
        eps=("rms_norm_eps", 1.5625e-7),
        layer_tensors={
            **GATE_UP, "attention.norm_out": "post_self_attn_layernorm", "ffn.norm_out": "post_mlp_layernorm",
        },
        pad_token_id=151329,
    ),
    llama_like(
        "exaone4", "Exaone4", (102400, 4096, 32, 32, 16384, 2048, 32, None),
        rope(), OUTPUT_NORM_PLACEMENT, QK_NORM, make_layer_window_rule(4096, make_periodic_pattern(4)),
        Rule(
            lambda config, spec: ROPE_IN_LOCAL_LAYERS.read(config, spec) if config.get("sliding_window", 4096) else {},
            lambda spec: {"sliding_window": spec["attention.window"]},
        ),
        eps=("rms_norm_eps", 1e-5),
        layer_tensors=OUTPUT_NORMS,
    ),
    llama_like(
        "nemotron", "Nemotron", (256000, 6144, 32, 48, 24576, 4096, None, None),
        rope(fraction=0.5), BIAS, MLP_BIAS, fixed({"norm.type": "layer", "norm.gain": "one_plus", "ffn.gated": False}),
        ignored("kv_channels"),
        eps=("norm_eps", 1e-5),
        activation_rule=activation("hidden_act", "relu2"),
    ),
]  # fmt: skip
