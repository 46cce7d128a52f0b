"""The per-token heads that transformers has for some decoders."""

from dataclasses import replace

from blockspec.hub.family import QUESTION_ANSWERING, TOKEN_CLASSIFIER, TOKEN_LABELS, Family, Head, key

SCORE_HEAD = Head(
    "ForTokenClassification",
    [TOKEN_CLASSIFIER, *TOKEN_LABELS, key("token_classification_bias", True, "head.bias")],
    {"head": "score"},
)
CLASSIFIER_HEAD = Head("ForTokenClassification", [TOKEN_CLASSIFIER, *TOKEN_LABELS], {"head": "classifier"})
FAMILIES_BY_HEAD = (
    (
        SCORE_HEAD,
        "llama mistral qwen2 qwen3 phi3 phi gemma gemma2 stablelm starcoder2 smollm3 glm4 exaone4 nemotron mixtral "
        "qwen2_moe qwen3_moe gpt_oss deepseek_v3",
    ),
    (CLASSIFIER_HEAD, "gpt2 gpt_neox gpt_neo gpt_bigcode bloom mpt falcon"),
    (QUESTION_ANSWERING, "mistral mixtral qwen2_moe gpt2 gpt_neox gptj gpt_neo opt bloom mpt falcon"),
    (replace(QUESTION_ANSWERING, prefix="transformer"), "llama qwen2 qwen3 qwen3_moe smollm3 exaone4 nemotron"),
)


def add_token_heads(family: Family) -> Family:
    heads = [head for head, names in FAMILIES_BY_HEAD if family.model_type in names.split()]
    return replace(family, heads=[*family.heads, *heads])
