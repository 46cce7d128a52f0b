"""Encoder-decoders. A key without `encoder.` is the decoder's, and the encoder inherits it."""

from blockspec.hub.config import Config
from blockspec.hub.families.common import ATTENTION_BIAS, DEFAULT_MAX_POSITIONS
from blockspec.hub.families.gpt import FAIRSEQ_LAYER
from blockspec.hub.family import (
    ACTIVATIONS,
    QUESTION_ANSWERING,
    SEQUENCE_LABELS,
    Family,
    Head,
    Rule,
    Stored,
    TensorNames,
    activation,
    fixed,
    ignored,
    key,
    make_dropout_rule,
    only,
    prefix_names,
    switch,
)
from blockspec.hub.settings import FlatValues, Settings
from blockspec.plan import Plan

T5_ATTENTION: TensorNames = {"q": "q", "k": "k", "v": "v", "out": "o"}
T5_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias"
SHARED_EMBEDDING_NAMES = ("shared", "decoder.embed_tokens", "encoder.embed_tokens")


def _read_t5_ffn(config: Config, _: Settings) -> FlatValues:
    kind = config.get("feed_forward_proj", "relu")
    activation_name = config.get("dense_act_fn") or (
        "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    )
    if activation_name not in ACTIVATIONS:
        config.raise_error(f"feed_forward_proj: the activation {activation_name!r} is not supported")
    return {
        "ffn.activation": ACTIVATIONS[activation_name],
        "ffn.gated": config.get("is_gated_act", kind.startswith("gated-")),
    }


def _write_t5_ffn(spec: Settings) -> FlatValues:
    activation_name = spec["ffn.activation"]
    if not spec["ffn.gated"]:
        return {"feed_forward_proj": "gelu_new" if activation_name == "gelu_tanh" else activation_name}
    return {
        "feed_forward_proj": "gated-"
        + {"gelu_tanh": "gelu", "gelu": "gelu_python"}.get(activation_name, activation_name)
    }


def _read_t5_head(config: Config, _: Settings) -> FlatValues:
    """transformers 5 saves every T5 as tied, and keeps the old meaning of that flag in scale_decoder_outputs."""
    is_tied = config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
    return {"head.type": "lm", "head.tied": is_tied, "head.logit_scale": "inv_sqrt_d_model" if is_tied else None}


def _read_t5_encoder(_: Config, spec: Settings) -> FlatValues:
    """Make T5's encoder the only stack."""
    return {"head.type": "none", "causal": False, "n_layers": spec.values.pop("encoder.n_layers", None)}


def _map_t5_layers(plan: Plan) -> TensorNames:
    is_gated = "ffn.gate.weight" in plan.stack.layers[0].trace.parameters
    sublayers = {
        "attention": ("SelfAttention", T5_ATTENTION),
        "cross_attention": ("EncDecAttention", T5_ATTENTION),
        "ffn": ("DenseReluDense", {"gate": "wi_0", "up": "wi_1" if is_gated else "wi", "down": "wo"}),
    }
    names: TensorNames = {}
    for stack in plan.stacks:
        for index, branch in enumerate(stack.layers[0].branches):
            parameter_prefix = f"{stack.prefix}layers.#.{branch.name}"
            tensor_prefix = f"{'decoder' if stack.causal else 'encoder'}.block.#.layer.{index}"
            module, tensor_names = sublayers[branch.name]
            names = {
                **names,
                **prefix_names(parameter_prefix, f"{tensor_prefix}.{module}", tensor_names),
                f"{parameter_prefix}.norm_in": f"{tensor_prefix}.layer_norm",
            }
    return names


def _read_marian_embeddings(config: Config, spec: Settings) -> FlatValues:
    decoder_vocab_size = config.get("decoder_vocab_size") or spec["vocab_size"]
    if config.get("share_encoder_decoder_embeddings", True):
        return {}
    return {"vocab_size": decoder_vocab_size, "encoder.vocab_size": spec["vocab_size"], "encoder.own_tokens": True}


def _write_marian_embeddings(spec: Settings) -> FlatValues:
    sizes = {"vocab_size": spec["encoder.vocab_size"], "decoder_vocab_size": spec["vocab_size"]}
    return sizes | {"share_encoder_decoder_embeddings": not spec["encoder.own_tokens"]}


def _map_marian_embeddings(plan: Plan) -> TensorNames:
    if plan.encoder and plan.encoder.embedding.owns_tokens:
        return {"embedding.tokens": "decoder.embed_tokens", "encoder.embedding.tokens": "encoder.embed_tokens"}
    return {}


def make_bart_rules(vocab_size: int) -> list[Rule]:
    return [
        key("vocab_size", vocab_size, "vocab_size"),
        key("d_model", 1024, "d_model"),
        key("max_position_embeddings", 1024, "max_positions"),
        *(
            key(f"{stack}_{name}", default, prefix + path)
            for stack, prefix in (("decoder", ""), ("encoder", "encoder."))
            for name, default, path in (
                ("layers", 12, "n_layers"),
                ("attention_heads", 16, "attention.heads"),
                ("ffn_dim", 4096, "ffn.width"),
            )
        ),
        fixed({"block.norm_placement": "post"}),
        activation("activation_function", "gelu"),
        Rule(
            switch("scale_embedding", False, {"embedding.scale": "sqrt_d_model"}).read,
            lambda spec: {"scale_embedding": spec["embedding.scale"] != 1},
        ),
        make_dropout_rule("dropout", 0.1),
        only(tie_word_embeddings=True, is_decoder=False, normalize_before=False),
        only(add_bias_logits=False, add_final_layer_norm=False, do_blenderbot_90_layernorm=False),
        ignored("num_hidden_layers", "force_bos_token_to_be_generated", "extra_pos_embeddings"),
    ]


def make_bart_lm_heads(suffix: str) -> list[Head]:
    tensors: TensorNames = {"head": "lm_head", "head.bias": Stored("final_logits_bias", is_optional_row=True)}
    return [Head(suffix, [fixed({"head.type": "lm", "head.tied": True, "head.bias": True})], tensors)]


def make_eos_classifier(prefix: str | None = None) -> Head:
    """Return a head that pools the decoder at the position of the encoder input's last EOS."""
    layers = fixed({"head.type": "classifier", "head.dense": True, "head.bias": True})
    rules = [layers, *SEQUENCE_LABELS, key("eos_token_id", None, "head.pool_token")]
    tensors = {"head.dense": "classification_head.dense", "head": "classification_head.out_proj"}
    return Head("ForSequenceClassification", rules, tensors, prefix=prefix)


T5_ENCODER = Head(
    "EncoderModel",
    [Rule(_read_t5_encoder, lambda spec: {"num_layers": spec["n_layers"]})],
    {"relative_bias": f"encoder.{T5_BIAS}", "final_norm": "encoder.final_layer_norm"},
    unused_pattern=r"decoder\..*",
)
BART_EMBEDDING: TensorNames = {"positions": "embed_positions", "norm": "layernorm_embedding"}
BART_TENSORS: TensorNames = {
    "embedding.tokens": SHARED_EMBEDDING_NAMES,
    **prefix_names("embedding", "decoder", BART_EMBEDDING),
    **prefix_names("layers.#", "decoder.layers.#", FAIRSEQ_LAYER),
    **prefix_names("encoder.embedding", "encoder", BART_EMBEDDING),
    **prefix_names("encoder.layers.#", "encoder.layers.#", FAIRSEQ_LAYER),
}

FAMILIES = [
    Family(
        "t5", "T5", "",
        [
            key("vocab_size", 32128, "vocab_size"), key("d_model", 512, "d_model"), key("d_ff", 2048, "ffn.width"),
            key("num_heads", 8, "attention.heads"), key("d_kv", 64, "attention.head_dim"),
            key("num_layers", 6, "encoder.n_layers"),
            Rule(
                lambda config, spec: {"n_layers": config.get("num_decoder_layers") or spec["encoder.n_layers"]},
                lambda spec: {"num_decoder_layers": spec["n_layers"]},
            ),
            fixed({"max_positions": DEFAULT_MAX_POSITIONS, "position.type": "relative", "norm.type": "rms"}),
            fixed({"attention.score_scale": 1, **dict.fromkeys(("ffn.bias", *ATTENTION_BIAS), False)}),
            key("relative_attention_num_buckets", 32, "position.buckets"),
            key("relative_attention_max_distance", 128, "position.max_distance"),
            key("layer_norm_epsilon", 1e-6, "norm.eps"), Rule(_read_t5_ffn, _write_t5_ffn),
            make_dropout_rule("dropout_rate", 0.1), only(is_decoder=False), ignored("n_positions"),
        ],
        {
            "embedding.tokens": SHARED_EMBEDDING_NAMES,
            "relative_bias": f"decoder.{T5_BIAS}", "final_norm": "decoder.final_layer_norm",
            "encoder.relative_bias": f"encoder.{T5_BIAS}", "encoder.final_norm": "encoder.final_layer_norm",
        },
        [
            Head(
                suffix, [Rule(_read_t5_head, lambda spec: {"tie_word_embeddings": spec["head.tied"]})],
                {"head": "lm_head"}, falls_back_to_embedding=True,
            )
            for suffix in ("ForConditionalGeneration", "WithLMHeadModel")
        ] + [T5_ENCODER, make_eos_classifier("transformer")],
        r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
        _map_t5_layers,
        {"eos_token_id": 1},
    ),
    Family(
        "bart", "Bart", "model",
        [
            *make_bart_rules(50265), fixed({"position.type": "learned", "position.offset": 2, "embedding.norm": True}),
            only(normalize_embedding=True, static_position_embeddings=False),
        ],
        BART_TENSORS,
        [
            # The base models are released as BartModel.
            *make_bart_lm_heads("ForConditionalGeneration"), *make_bart_lm_heads("Model"),
            make_eos_classifier(), QUESTION_ANSWERING,
        ],
        r"(en|de)coder\.version",
        token_ids={"eos_token_id": 2, "decoder_start_token_id": 2},
    ),
    Family(
        "marian", "Marian", "model",
        [
            *make_bart_rules(58101), fixed({"position.type": "sinusoidal", "position.layout": "split"}),
            Rule(_read_marian_embeddings, _write_marian_embeddings),
            only(normalize_embedding=False, static_position_embeddings=True),
        ],
        BART_TENSORS,
        make_bart_lm_heads("MTModel"),
        r"(en|de)coder\.embed_positions\.weight",  # the sinusoids
        _map_marian_embeddings,
    ),
]  # fmt: skip
