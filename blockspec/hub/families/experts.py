"""Llama-like decoders whose FFNs are mixtures of experts."""

import math
from collections.abc import Callable
from dataclasses import replace

from blockspec.hub.config import Config, flatten_tree
from blockspec.hub.families.common import (
    ATTENTION_BIAS,
    is_even_layer,
    make_layer_window_rule,
    read_local_mask,
    write_layer_types,
)
from blockspec.hub.families.llama import (
    BIAS,
    CLIP,
    GATED,
    NO_BIAS,
    NO_ROPE_LAYERS,
    PROJECTION_QK_NORM,
    QK_NORM,
    llama_like,
    make_window_rule,
    read_rope_mask,
)
from blockspec.hub.family import (
    Rule,
    Stored,
    TensorNames,
    choice,
    fixed,
    ignored,
    key,
    list_candidates,
    make_causal_heads,
    only,
    prefix_names,
)
from blockspec.hub.rotary import compute_yarn_magnitude, get_rope_section, rope
from blockspec.hub.settings import FlatValues, Settings, where
from blockspec.plan import Plan

EXPERT_COUNT = "ffn.experts.count"
EPS = ("rms_norm_eps", 1e-5)


def map_stacked_experts(module: str, gate_up: Stored, down: Stored) -> TensorNames:
    return prefix_names("ffn.experts.#", f"{module}.experts", {"gate": gate_up, "up": gate_up, "down": down})


def map_separate_experts(module: str, names: TensorNames = GATED) -> TensorNames:
    """Map experts to one tensor each, as published, or else to transformers 5's stacked in-memory layout."""
    per_expert_names = {
        **prefix_names("ffn.experts.#", f"{module}.experts.#", names),
        **prefix_names("ffn", module, {"router": "gate"}),
    }
    stacked_names = map_stacked_experts(
        "mlp", Stored("gate_up_proj", is_raw_parameter=True), Stored("down_proj", is_raw_parameter=True)
    )
    stacked_names = {**stacked_names, **prefix_names("ffn", "mlp", {"router": "gate"})}
    return {
        name: tuple(dict.fromkeys((*list_candidates(candidates), *list_candidates(stacked_names[name]))))
        for name, candidates in per_expert_names.items()
    }


def make_routing_rules(names: str, count: int, active: int) -> list[Rule]:
    return [key(names, count, EXPERT_COUNT), key("num_experts_per_tok", active, "ffn.experts.active")]


def make_renormalize_rule(default: bool) -> Rule:
    return key("norm_topk_prob", default, "ffn.experts.renormalize")


def make_sparse_layer_rule(
    is_sparse_layer: Callable[[Config, int], object],
    write_sparse_mask: Callable[[list[bool]], FlatValues],
    dense: tuple[str, int],
    sparse: tuple[str, int],
) -> Rule:
    """Restrict experts to the layers for which `is_sparse_layer` is true. It must follow the routing rules.

    `dense` and `sparse` are the (config key, default) pairs of the two FFN widths.
    """

    def read(config: Config, spec: Settings) -> FlatValues:
        sparse_mask = [is_sparse_layer(config, index) for index in range(spec["n_layers"])]
        mixture = spec.get_section("ffn.experts") | {"ffn.width": config.get(*sparse)}
        return where(sparse_mask, mixture, {"ffn.width": config.get(*dense)})

    def write(spec: Settings) -> FlatValues:
        sparse_mask = spec.get_layer_mask(EXPERT_COUNT)
        widths = {
            name: spec.find_first_layer(sparse_mask, kind)["ffn.width"]
            for (name, _), kind in ((dense, False), (sparse, True))
        }
        return widths | write_sparse_mask(sparse_mask)

    return Rule(read, write)


def make_qwen_layer_rule(dense: int, sparse: int) -> Rule:
    def is_sparse(config: Config, index: int) -> bool:
        step, dense_only = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
        return (index + 1) % step == 0 and index not in dense_only

    def write(sparse_mask: list[bool]) -> FlatValues:
        return {"mlp_only_layers": [index for index, is_sparse in enumerate(sparse_mask) if not is_sparse]}

    return make_sparse_layer_rule(is_sparse, write, ("intermediate_size", dense), ("moe_intermediate_size", sparse))


def _read_qwen3_window(config: Config, _: Settings) -> FlatValues:
    window = config.get("sliding_window", 4096)
    return {"attention.window": window if config.get("use_sliding_window") else None}


def _read_latent(config: Config, spec: Settings) -> FlatValues:
    nope_dim, rope_dim = config.get("qk_nope_head_dim", 128), config.get("qk_rope_head_dim", 64)
    scale, section = (nope_dim + rope_dim) ** -0.5, get_rope_section(config)
    if spec["position.scaling.type"] == "yarn" and (strength := config.get(f"{section}.mscale_all_dim")):
        scale *= compute_yarn_magnitude(spec["position.scaling.factor"], strength) ** 2
    if spec["attention.kv_heads"] not in (None, spec["attention.heads"]):
        config.raise_error("num_key_value_heads must equal num_attention_heads in latent attention")
    value_dim = config.get("v_head_dim", 128)
    latent = {"rope_dim": rope_dim, "value_dim": None if value_dim == nope_dim else value_dim}
    latent["eps"] = None if spec["norm.eps"] == 1e-6 else 1e-6  # hard-coded in transformers
    return flatten_tree({"attention": {"head_dim": nope_dim + rope_dim, "score_scale": scale, "latent": latent}})


def _write_latent(spec: Settings) -> FlatValues:
    width, rope_dim = spec["attention.head_dim"], spec["attention.latent.rope_dim"]
    config = {"qk_nope_head_dim": width - rope_dim, "qk_rope_head_dim": rope_dim}
    config["v_head_dim"] = spec["attention.latent.value_dim"]
    if spec["position.scaling.type"] == "yarn":
        gain = math.sqrt(spec["attention.score_scale"] * math.sqrt(width))
        strength = (gain - 1) / (0.1 * math.log(spec["position.scaling.factor"]))
        config |= {f"{section}.mscale_all_dim": strength for section in ("rope_scaling", "rope_parameters")}
    return config


def _map_deepseek_query(plan: Plan) -> TensorNames:
    has_latent = "attention.latent.q.weight" in plan.stack.layers[0].trace.parameters
    return prefix_names("layers.#.attention", "layers.#.self_attn", {"q": "q_b_proj" if has_latent else "q_proj"})


def _is_llama4_sparse(config: Config, index: int) -> bool:
    sparse_indices, step = config.get("moe_layers"), config.get("interleave_moe_layer_step", 1)
    return bool((index + 1) % step == 0 if sparse_indices is None else index in sparse_indices)


def _read_llama4_attention(config: Config, spec: Settings) -> FlatValues:
    rope_mask, chunk = read_rope_mask(config, spec), config.get("attention_chunk_size", 8192)
    is_chunked = read_local_mask(config, spec, lambda index: rope_mask[index] and chunk, "chunked_attention")
    qk_norm_settings = {"qk_norm": {"gain": "none", "after_rope": True}} if config.get("use_qk_norm", True) else {}
    temperature = {"step": config.get("floor_scale", 8192), "strength": config.get("attn_scale", 0.1)}
    temperature_settings = {"query_temperature": temperature} if config.get("attn_temperature_tuning", True) else {}
    by_rotation = where(
        rope_mask, flatten_tree({"attention": qk_norm_settings}), flatten_tree({"attention": temperature_settings})
    )
    return by_rotation | where(is_chunked, {"attention.chunk": chunk})


def _write_llama4_attention(spec: Settings) -> FlatValues:
    step = spec["attention.query_temperature.step"]
    return {
        "use_qk_norm": spec["attention.qk_norm.type"] is not None,
        "attn_temperature_tuning": step is not None,
        "floor_scale": step or 8192,
        "attn_scale": spec["attention.query_temperature.strength"] or 0.1,
        "attention_chunk_size": spec["attention.chunk"] or 8192,
        **write_layer_types(spec.get_layer_mask("attention.chunk"), "chunked_attention"),
    }


def _write_shared_experts(spec: Settings) -> FlatValues:
    return {
        "n_shared_experts": spec["ffn.experts.shared_width"]
        // spec.find_first_layer(spec.get_layer_mask(EXPERT_COUNT))["ffn.width"]
    }


DEEPSEEK = llama_like(
    "deepseek_v3", "DeepseekV3", (129280, 7168, 61, 128, 18432, 4096, 128),
    rope(), choice("rope_interleave", True, "position.layout", {True: "interleaved", False: "split"}), BIAS,
    key("q_lora_rank", 1536, "attention.latent.q_rank"), key("kv_lora_rank", 512, "attention.latent.kv_rank"),
    Rule(_read_latent, _write_latent),
    *make_routing_rules("n_routed_experts|num_local_experts", 256, 8), make_renormalize_rule(True),
    fixed({"ffn.experts.router": "sigmoid", "ffn.experts.selection_bias": True}),
    key("routed_scaling_factor", 2.5, "ffn.experts.scale"),
    key("n_group", 8, "ffn.experts.groups"), key("topk_group", 4, "ffn.experts.active_groups"),
    Rule(
        lambda config, _: {
            "ffn.experts.shared_width": config.get("n_shared_experts", 1) * config.get("moe_intermediate_size", 2048)
        },
        _write_shared_experts,
    ),
    make_sparse_layer_rule(
        lambda config, index: index >= config.get("first_k_dense_replace", 3),
        lambda sparse_mask: {"first_k_dense_replace": sparse_mask.count(False)},
        ("intermediate_size", 18432), ("moe_intermediate_size", 2048),
    ),
    only(moe_layer_freq=1, scoring_func="sigmoid", topk_method="noaux_tc"),
    ignored("head_dim", "qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux"),
    ignored("num_nextn_predict_layers", "num_mtp_layers"),
    layer_tensors={
        **prefix_names("attention", "self_attn", {
            "latent.q": "q_a_proj", "latent.q_norm": "q_a_layernorm",
            "latent.kv": "kv_a_proj_with_mqa", "latent.kv_norm": "kv_a_layernorm",
            **dict.fromkeys("kv", Stored("kv_b_proj", interleaved="kv_heads")),
        }),
        **map_separate_experts("mlp"), **prefix_names("ffn.shared", "mlp.shared_experts", GATED),
        "ffn.selection_bias": "mlp.gate.e_score_correction_bias",
    },
)  # fmt: skip

FAMILIES = [
    llama_like(
        "mixtral", "Mixtral", (32000, 4096, 32, 32, 14336, 131072, 8, None),
        rope(1e6), make_window_rule(None), NO_BIAS, *make_routing_rules("num_local_experts|num_experts", 8, 2),
        eps=EPS,
        layer_tensors=map_separate_experts("block_sparse_moe", {"gate": "w1", "up": "w3", "down": "w2"}),
    ),
    llama_like(
        "qwen2_moe", "Qwen2Moe", (151936, 2048, 24, 16, 5632, 32768, 16, None),
        rope(), key("qkv_bias", True, "attention.bias.qkv"),
        make_layer_window_rule(
            4096, lambda config, index: index in range(0, config.get("max_window_layers", 28), 2),
            "use_sliding_window",
        ),
        *make_routing_rules("num_experts", 60, 4), make_renormalize_rule(False),
        fixed({"ffn.experts.shared_gate": True}),
        key("shared_expert_intermediate_size", 5632, "ffn.experts.shared_width"), make_qwen_layer_rule(5632, 1408),
        layer_tensors={
            **map_separate_experts("mlp"), **prefix_names("ffn.shared", "mlp.shared_expert", GATED),
            "ffn.shared_gate": "mlp.shared_expert_gate",
        },
    ),
    llama_like(
        "qwen3_moe", "Qwen3Moe", (151936, 2048, 24, 32, 6144, 32768, 4, None),
        rope(), BIAS, QK_NORM, ignored("max_window_layers"),
        only(qkv_bias=False, use_qk_norm=True, shared_expert_intermediate_size=0),
        Rule(_read_qwen3_window, lambda spec: make_window_rule(None).write(spec) | {"use_sliding_window": True}),
        *make_routing_rules("num_experts|num_local_experts", 128, 8), make_renormalize_rule(False),
        make_qwen_layer_rule(6144, 768),
        layer_tensors=map_separate_experts("mlp"),
    ),
    llama_like(
        "olmoe", "Olmoe", (50304, 2048, 16, 16, 2048, 4096, None),
        rope(), BIAS, PROJECTION_QK_NORM, CLIP, *make_routing_rules("num_experts|num_local_experts", 64, 8),
        make_renormalize_rule(False),
        eps=EPS,
        layer_tensors=map_separate_experts("mlp"),
        heads=make_causal_heads(False, has_classifier=False),
    ),
    llama_like(
        "gpt_oss", "GptOss", (201088, 2880, 36, 64, 2880, 131072, 8, 64),
        rope(1.5e5, default_section={
            "rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096,
        }),
        key("attention_bias", True, *ATTENTION_BIAS), make_layer_window_rule(128, is_even_layer),
        *make_routing_rules("num_local_experts|num_experts", 128, 4),
        fixed({"attention.sinks": True, "ffn.bias": True, "ffn.up_offset": 1, "ffn.experts.router_bias": True}),
        key("swiglu_alpha", 1.702, "ffn.gate_slope"), key("swiglu_limit", 7.0, "ffn.gate_limit"),
        ignored("hidden_act", "experts_per_token", "initial_context_length"),
        eps=EPS,
        activation_rule=fixed({"ffn.activation": "silu"}),
        layer_tensors={
            **map_stacked_experts(
                "mlp",
                Stored("gate_up_proj", interleaved="rows", transposed=True, is_raw_parameter=True),
                Stored("down_proj", transposed=True, is_raw_parameter=True),
            ),
            "ffn.router": "mlp.router", "attention.sinks": "self_attn.sinks",
        },
    ),
    # The extra layer is for multi-token prediction.
    replace(DEEPSEEK, get_plan_tensors=_map_deepseek_query, unused_pattern=r"layers\.{n_layers}\..*"),
    llama_like(
        "llama4_text", "Llama4", (202048, 5120, 48, 40, 8192, 131072, 8, 128),
        rope(5e5, layout="interleaved"), BIAS, NO_ROPE_LAYERS, Rule(_read_llama4_attention, _write_llama4_attention),
        *make_routing_rules("num_local_experts", 16, 1),
        fixed({"ffn.experts.router": "sigmoid", "ffn.experts.renormalize": False, "ffn.experts.weight_input": True}),
        Rule(lambda _, spec: {"ffn.experts.shared_width": spec["ffn.width"]}),
        make_sparse_layer_rule(
            _is_llama4_sparse,
            lambda sparse_mask: {"moe_layers": [index for index, is_sparse in enumerate(sparse_mask) if is_sparse]},
            ("intermediate_size_mlp", 16384), ("intermediate_size", 8192),
        ),
        only(for_llm_compressor=False),
        eps=EPS,
        layer_tensors={
            **prefix_names("ffn", "feed_forward", {**GATED, "router": "router"}),
            **prefix_names("ffn.shared", "feed_forward.shared_expert", GATED),
            **map_stacked_experts(
                "feed_forward",
                Stored("gate_up_proj", transposed=True, is_raw_parameter=True),
                Stored("down_proj", transposed=True, is_raw_parameter=True),
            ),
        },
        heads=make_causal_heads(False, infix="Text", has_classifier=False),
    ),
]  # fmt: skip
