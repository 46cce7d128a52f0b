"""Bidirectional encoders."""

from collections.abc import Sequence
from dataclasses import replace

from blockspec.hub.config import Config
from blockspec.hub.families.common import ATTENTION_BIAS, make_size_rules, read_local_mask, write_layer_types
from blockspec.hub.family import (
    BASE_MODEL,
    QUESTION_ANSWERING,
    SEQUENCE_LABELS,
    TOKEN_CLASSIFIER,
    TOKEN_LABELS,
    Family,
    Head,
    Rule,
    Stored,
    TensorNames,
    activation,
    choice,
    fixed,
    ignored,
    key,
    make_dropout_rule,
    make_tying_rule,
    map_fused_qkv,
    only,
    prefix_names,
)
from blockspec.hub.rotary import make_layer_type_rope_rule
from blockspec.hub.settings import FlatValues, Settings, where
from blockspec.plan import Plan

POST_NORM = fixed({"causal": False, "position.type": "learned", "embedding.norm": True, "block.norm_placement": "post"})
TOKEN_TYPES = key(
    "type_vocab_size", 2, "embedding.token_types", to_config=lambda row_count: row_count or 1
)  # always has a table
SAME_ACTIVATION = Rule(lambda _, spec: {"head.activation": spec["ffn.activation"]})
EMBEDDINGS = prefix_names(
    "embedding",
    "embeddings",
    {
        "tokens": "word_embeddings",
        "positions": "position_embeddings",
        "token_types": "token_type_embeddings",
        "norm": "LayerNorm",
    },
)
FFN: TensorNames = {"ffn.up": "intermediate.dense", "ffn.down": "output.dense", "ffn.norm_after": "output.LayerNorm"}
ATTENTION: TensorNames = {
    **{"q": "self.query", "k": "self.key", "v": "self.value"},
    **{"out": "output.dense", "norm_after": "output.LayerNorm"},
}
UNUSED_PATTERN = r"pooler\..*|cls\.seq_relationship\..*|sop_classifier\..*|(cls\.predictions|predictions|lm_head)\.bias"


def map_bert_tensors(attention: TensorNames = ATTENTION) -> TensorNames:
    return {
        **EMBEDDINGS,
        **prefix_names("layers.#", "encoder.layer.#", {**prefix_names("attention", "attention", attention), **FFN}),
    }


def make_bert_rules(*default_sizes: int, activation_name: str = "gelu", dropout_rate: float = 0.1) -> list[Rule]:
    return [
        *make_size_rules(*default_sizes),
        POST_NORM,
        key("layer_norm_eps", 1e-12, "norm.eps"),
        activation("hidden_act", activation_name),
        make_dropout_rule("hidden_dropout_prob", dropout_rate, "attention_probs_dropout_prob"),
        only(position_embedding_type="absolute", is_decoder=False),
        ignored("directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
        ignored("pooler_size_per_head", "pooler_type"),
    ]


def make_masked_lm_head(dense: str, norm: str, output: str, *rules: Rule, bias: str | None = None) -> Head:
    """Return the masked LM head. `bias` is an alias of the output bias, and its only name in a tied checkpoint."""
    tensors: TensorNames = {"head.dense": dense, "head.norm": norm, "head": output}
    tensors = {**tensors, "head.bias": (f"{output}.bias", Stored(bias, is_required_alias=True))} if bias else tensors
    return Head(
        "ForMaskedLM", [fixed({"head.type": "masked_lm", "head.bias": True}), make_tying_rule(True), *rules], tensors
    )


def make_classifier_head(dense: str, output: str, activation_name: str = "tanh") -> Head:
    settings = {"head.type": "classifier", "head.dense": True, "head.bias": True}
    rules = [
        fixed(settings | {"head.activation": None if activation_name == "tanh" else activation_name}),
        *SEQUENCE_LABELS,
    ]
    return Head("ForSequenceClassification", rules, {"head.dense": dense, "head": output})


TOKEN_HEADS: Sequence[Head] = (
    QUESTION_ANSWERING,
    Head("ForTokenClassification", [TOKEN_CLASSIFIER, *TOKEN_LABELS], {"head": "classifier"}),
)
BERT_LM = make_masked_lm_head(
    "cls.predictions.transform.dense",
    "cls.predictions.transform.LayerNorm",
    "cls.predictions.decoder",
    SAME_ACTIVATION,
    bias="cls.predictions.bias",
)
POOLER = Head(  # used only for saving: an imported base model returns its hidden states
    "Model", [fixed({"head.type": "pooled", "head.pool": "first", "head.dense": True})], {"head.dense": "pooler.dense"}
)
ROBERTA_CLASSIFIER = make_classifier_head("classifier.dense", "classifier.out_proj")
ROBERTA_HEADS = [
    make_masked_lm_head("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", bias="lm_head.bias"),
    *(BASE_MODEL, POOLER, ROBERTA_CLASSIFIER, *TOKEN_HEADS),
]
ALBERT_LM = make_masked_lm_head(
    "predictions.dense", "predictions.LayerNorm", "predictions.decoder", SAME_ACTIVATION, bias="predictions.bias"
)


def make_padding_offset_rule(fixed_pad_token_id: int | None = None) -> Rule:
    """Number only non-padding tokens, starting at position pad_token_id + 1."""

    def read(config: Config, spec: Settings) -> FlatValues:
        pad_token_id = config.get("pad_token_id", 1) if fixed_pad_token_id is None else fixed_pad_token_id
        return {
            "position.skip_token": pad_token_id,
            "position.offset": pad_token_id + 1,
            "max_positions": spec["max_positions"] - pad_token_id - 1,
        }

    def write(spec: Settings) -> FlatValues:
        pad_token_id = spec["position.skip_token"]
        return {"pad_token_id": pad_token_id, "max_position_embeddings": spec["max_positions"] + pad_token_id + 1}

    return Rule(read, write)


def _read_embedding_width(config: Config, spec: Settings) -> FlatValues:
    width = config.get("embedding_size", 128)
    return {"embedding.width": None if width == spec["d_model"] else width}


def _read_albert_groups(config: Config, spec: Settings) -> FlatValues:
    group_count, inner_group_count = config.get("num_hidden_groups", 1), config.get("inner_group_num", 1)
    if not 0 < inner_group_count <= 500:
        config.raise_error("inner_group_num must be from 1 to 500")
    return {
        "shared_layers": None if group_count == spec["n_layers"] else group_count,
        "block.order": ["attention", "ffn"] * inner_group_count,
    }


def _write_albert_groups(spec: Settings) -> FlatValues:
    group_count = len(set(spec["shared_layers"] or range(spec["n_layers"])))
    return {"num_hidden_groups": group_count, "inner_group_num": len(spec["block.order"]) // 2}


def _map_albert_layers(plan: Plan) -> TensorNames:
    attention = {"q": "query", "k": "key", "v": "value", "out": "dense", "norm_after": "LayerNorm"}
    ffn = {"up": "ffn", "down": "ffn_output", "norm_after": "full_layer_layer_norm"}
    names: TensorNames = {}
    for index, branch in enumerate(plan.stack.layers[0].branches):
        block = f"encoder.albert_layer_groups.#.albert_layers.{index // 2}"
        tensor_names = (block, ffn) if index % 2 else (f"{block}.attention", attention)
        names = {**names, **prefix_names(f"layers.#.{branch.name}", *tensor_names)}
    return names


def _read_modernbert_windows(config: Config, spec: Settings) -> FlatValues:
    period = config.get("global_attn_every_n_layers", 3)
    is_local = read_local_mask(config, spec, lambda index: index % period)
    return where(is_local, {"attention.radius": config.get("local_attention", 128) // 2})


def _write_modernbert_windows(spec: Settings) -> FlatValues:
    return {
        "local_attention": 2 * (spec["attention.radius"] or 64),
        **write_layer_types(spec.get_layer_mask("attention.radius")),
    }


def _skip_first_attention_norm(_: Config, spec: Settings) -> FlatValues:
    order = [{"attention": {}, "norm_placement": "none"}, "ffn"]  # the embedding has just been normalised
    return where((index == 0 for index in range(spec["n_layers"])), {"block.order": order})


def make_modernbert_head(suffix: str, kind: str, output: str, *rules: Rule) -> Head:
    dense = [
        fixed({"head.type": kind, "head.bias": True} | ({} if kind == "masked_lm" else DENSE_AND_NORM)),
        key("classifier_bias", False, "head.dense_bias"),
        activation("classifier_activation", "gelu", "head.activation"),
    ]
    return Head(suffix, [*dense, *rules], {"head.dense": "head.dense", "head.norm": "head.norm", "head": output})


DENSE_AND_NORM = {"head.dense": True, "head.norm": True}
ROBERTA = Family(
    "roberta", "Roberta", "roberta",
    [*make_bert_rules(50265, 768, 12, 12, 3072, 512), TOKEN_TYPES, make_padding_offset_rule()],
    map_bert_tensors(), ROBERTA_HEADS, UNUSED_PATTERN,
)  # fmt: skip

FAMILIES = [
    Family(
        "bert", "Bert", "bert",
        [*make_bert_rules(30522, 768, 12, 12, 3072, 512), TOKEN_TYPES],
        map_bert_tensors(),
        [
            BERT_LM, replace(BERT_LM, suffix="ForPreTraining"), BASE_MODEL, POOLER,
            make_classifier_head("bert.pooler.dense", "classifier"), *TOKEN_HEADS,
        ],
        UNUSED_PATTERN,
    ),
    ROBERTA,
    replace(
        ROBERTA, model_type="xlm-roberta", class_prefix="XLMRoberta",
        rules=[*ROBERTA.rules, key("vocab_size", 30522, "vocab_size")],
    ),
    Family(
        "distilbert", "DistilBert", "distilbert",
        [
            *make_size_rules(30522, 768, 6, 12, 3072, 512, names=(
                "vocab_size", "dim|hidden_size", "n_layers|num_hidden_layers", "n_heads|num_attention_heads",
                "hidden_dim", "max_position_embeddings",
            )),
            POST_NORM, fixed({"norm.eps": 1e-12}), activation("activation", "gelu"),
            make_dropout_rule("dropout", 0.1, "attention_dropout"),
            ignored("sinusoidal_pos_embds"),  # it affects only the table's initialisation
        ],
        {
            **EMBEDDINGS,
            **prefix_names("layers.#", "transformer.layer.#", {
                **prefix_names("attention", "attention", {part: f"{part}_lin" for part in ("q", "k", "v", "out")}),
                "attention.norm_after": "sa_layer_norm",
                "ffn.up": "ffn.lin1", "ffn.down": "ffn.lin2", "ffn.norm_after": "output_layer_norm",
            }),
        },
        [
            make_masked_lm_head("vocab_transform", "vocab_layer_norm", "vocab_projector", SAME_ACTIVATION), BASE_MODEL,
            make_classifier_head("pre_classifier", "classifier", "relu"), *TOKEN_HEADS,
        ],
    ),
    Family(
        "electra", "Electra", "electra",
        [
            *make_bert_rules(30522, 256, 12, 4, 1024, 512), TOKEN_TYPES,
            Rule(_read_embedding_width, lambda spec: {"embedding_size": spec["embedding.width"] or spec["d_model"]}),
        ],
        {**map_bert_tensors(), "embedding.projection": "embeddings_project"},
        [
            make_masked_lm_head("generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head"),
            Head(
                "ForPreTraining",
                [TOKEN_CLASSIFIER, fixed({"head.labels": ["replaced"], "head.dense": True}), SAME_ACTIVATION],
                {"head.dense": "discriminator_predictions.dense", "head": "discriminator_predictions.dense_prediction"},
            ),
            BASE_MODEL, make_classifier_head("classifier.dense", "classifier.out_proj", "gelu"), *TOKEN_HEADS,
        ],
        r"embeddings_project\..*",  # released base models carry one that is never run
    ),
    Family(
        "albert", "Albert", "albert",
        [
            *make_bert_rules(30000, 4096, 12, 64, 16384, 512, activation_name="gelu_new", dropout_rate=0.0),
            TOKEN_TYPES,
            key("embedding_size", 128, "embedding.width"), Rule(_read_albert_groups, _write_albert_groups),
            only(down_scale_factor=1, gap_size=0, net_structure_type=0, num_memory_blocks=0, layers_to_keep=[]),
        ],
        {**EMBEDDINGS, "embedding.projection": "encoder.embedding_hidden_mapping_in"},
        [
            ALBERT_LM, replace(ALBERT_LM, suffix="ForPreTraining"), BASE_MODEL,
            make_classifier_head("albert.pooler", "classifier"), *TOKEN_HEADS,
        ],
        UNUSED_PATTERN,
        _map_albert_layers,
    ),
    Family(
        "mpnet", "MPNet", "mpnet",
        [
            *make_bert_rules(30527, 768, 12, 12, 3072, 512), make_padding_offset_rule(1),
            only(relative_attention_num_buckets=32),
            fixed({"overrides": [{"layers": {"every": 1}, "position": "relative"}]}),
        ],
        {
            **map_bert_tensors({
                "q": "attn.q", "k": "attn.k", "v": "attn.v", "out": "attn.o", "norm_after": "LayerNorm",
            }),
            "relative_bias": "encoder.relative_attention_bias",
        },
        ROBERTA_HEADS,
        UNUSED_PATTERN,
    ),
    Family(
        "modernbert", "ModernBert", "model",
        [
            *make_size_rules(50368, 768, 22, 12, 1152, 8192),
            fixed({"causal": False, "embedding.norm": True, "ffn.gated": True}),
            key("norm_eps", 1e-5, "norm.eps"), key("norm_bias", False, "norm.bias"),
            key("attention_bias", False, *ATTENTION_BIAS), key("mlp_bias", False, "ffn.bias"),
            activation("hidden_activation", "gelu"), Rule(_skip_first_attention_norm),
            Rule(_read_modernbert_windows, _write_modernbert_windows),
            make_layer_type_rope_rule(("global_rope_theta", 1.6e5), ("local_rope_theta", 1e4), scales_local=True),
            ignored("layer_norm_eps", "position_embedding_type", "deterministic_flash_attn", "reference_compile"),
            ignored("sparse_prediction", "sparse_pred_ignore_index", "repad_logits_with_grad"),
        ],
        {
            **prefix_names("embedding", "embeddings", {"tokens": "tok_embeddings", "norm": "norm"}),
            **prefix_names("layers.#", "layers.#", {
                **map_fused_qkv("attn.Wqkv"), "attention.out": "attn.Wo", "attention.norm_in": "attn_norm",
                "ffn.gate": "mlp.Wi", "ffn.up": "mlp.Wi", "ffn.down": "mlp.Wo", "ffn.norm_in": "mlp_norm",
            }),
            "final_norm": "final_norm",
        },
        [
            make_modernbert_head(
                "ForMaskedLM", "masked_lm", "decoder", make_tying_rule(True), key("decoder_bias", True, "head.bias"),
            ),
            BASE_MODEL,
            make_modernbert_head(
                "ForSequenceClassification", "classifier", "classifier", *SEQUENCE_LABELS,
                choice("classifier_pooling", "cls", "head.pool", {"cls": "first", "mean": "mean"}),
            ),
            make_modernbert_head("ForTokenClassification", "token_classifier", "classifier", *TOKEN_LABELS),
            make_modernbert_head("ForQuestionAnswering", "token_classifier", "classifier", *QUESTION_ANSWERING.rules),
        ],
    ),
]  # fmt: skip
