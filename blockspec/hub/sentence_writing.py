"""Write sentence-transformers' settings back to the files from which it loads them."""

import json
from collections.abc import Mapping

from blockspec.errors import BlockspecError
from blockspec.hub.assets import encode_json
from blockspec.hub.family import ACTIVATION_SCORES
from blockspec.hub.files import MODULES
from blockspec.hub.sentence_settings import MODEL_KEY, MODULE_KEY
from blockspec.hub.tokenizer import TOKENIZER_CONFIG
from blockspec.plan import Plan

TRANSFORMER_MODULE = {
    "idx": 0,
    "name": "0",
    "path": "",
    "type": "sentence_transformers.base.modules.transformer.Transformer",
}


def build_sentence_files(assets: Mapping[str, bytes], plan: Plan) -> dict[str, bytes]:
    """Return modules.json, both configs and a tokenizer_config.json without them; {} if `assets` has no such settings.

    The only module is the Transformer: a CrossEncoder's if `plan` has a classifier head, else one that returns token
    embeddings. Pooled heads are refused earlier, when the family is selected.
    """
    tokenizer_config = json.loads(assets.get(TOKENIZER_CONFIG, b"{}"))
    if MODEL_KEY not in tokenizer_config:
        return {}
    model_config, module_config = tokenizer_config.pop(MODEL_KEY), tokenizer_config.pop(MODULE_KEY, {})
    is_classifier = plan.head.kind == "classifier"
    was_classifier = module_config.get("transformer_task") == "sequence-classification"
    if is_classifier and not was_classifier and plan.head.pool == "last" and plan.head.pool_skip_token is None:
        raise BlockspecError(
            f"modules that score the last token (LogitScore, or Pooling and Dense) cannot be written to {MODULES}. "
            "To save a ForSequenceClassification model, which skips trailing padding, set head.pool_skip_token to "
            "the tokenizer's pad_token_id"
        )

    model_type = "CrossEncoder" if is_classifier else "SentenceTransformer"
    if model_config.pop("activation_fn", None) or model_config.get("model_type") != model_type:
        activations = {scores: f"torch.nn.{name}" for name, scores in ACTIVATION_SCORES.items()}
        model_config |= {"activation_fn": activations[plan.head.scores]} if is_classifier else {}
    model_config["model_type"] = model_type
    module_config["transformer_task"] = "sequence-classification" if is_classifier else "feature-extraction"
    if "modality_config" in module_config:
        module_config["module_output_name"] = "scores" if is_classifier else "token_embeddings"
        for modality in module_config["modality_config"].values():
            modality["method_output_name"] = "logits" if is_classifier else "last_hidden_state"
    return {
        MODULES: encode_json([TRANSFORMER_MODULE]),
        f"{MODEL_KEY}.json": encode_json(model_config),
        f"{MODULE_KEY}.json": encode_json(module_config),
        TOKENIZER_CONFIG: encode_json(tokenizer_config),
    }
