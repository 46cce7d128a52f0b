"""`embed` and `classify` match sentence-transformers and transformers' pipelines, from text to result."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

import blockspec
from blockspec import BlockspecError
from tests.hub import tiny
from tests.tokenizer_files import build_word_level_files, join_words, update_json, write_files

MODULE_CONFIG, MODEL_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
LONG_TEXT = join_words(range(10, 40))
TEXTS = ["w9 W4 W10", LONG_TEXT, ""]
PAIRS = [["w7 w8", "w9"], ["w7 w8", LONG_TEXT]]
MESSAGES = [{"role": "user", "content": "w9"}, {"role": "assistant", "content": LONG_TEXT}]
PROMPTS = {"prompts": {"query": "w6 w7 ", "passage": "w8 ", "empty": None}, "default_prompt_name": "query"}
TOKEN_TYPES = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
ROLE_TOKENS = "{{ dict(system='w50', user='w51', assistant='w52', query='w53', document='w54')[message.role] }} "
FLAT_TEMPLATE = (
    "{% for message in messages %}" + ROLE_TOKENS + "{{ message.content }} w5 {% endfor %}"
    "{{ closing }} {% if add_generation_prompt %}w20{% endif %}"
)
STRUCTURED_TEMPLATE = FLAT_TEMPLATE.replace("message.content", "message.content[0].text")


def build_message_config(output_name="last_hidden_state", template_kwargs=None, **message_keys):
    text = {"method": "forward", "method_output_name": output_name}
    return {
        "modality_config": {"text": text, "message": text | message_keys},
        "module_output_name": "scores" if output_name == "logits" else "token_embeddings",
        "processing_kwargs": {"chat_template": template_kwargs or {}},
    }


def write_embedder(directory, module=(), model=(), tokenizer=(), pooling=()):
    tiny.write_tiny_model("bert", directory, transformers.AutoModel.from_config)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"name": name, "path": path, "type": f"sentence_transformers.models.{name}"} for name, path in paths.items()
        ],
        "1_Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": "mean"} | dict(pooling),
        MODULE_CONFIG: {"max_seq_length": 12} | dict(module),
        MODEL_CONFIG: dict(model),
    }
    return write_files(directory, build_word_level_files(**dict(tokenizer)) | files)


def write_classifier(directory, **tokenizer):
    tiny.write_tiny_model("bert", directory, transformers.AutoModelForSequenceClassification.from_config, num_labels=1)
    return write_files(directory, build_word_level_files(**{"model_max_length": 16} | tokenizer))


def export_session(model_directory):
    blockspec.export(model_directory, model_directory.with_name("export"), verify=False)
    return blockspec.Session(model_directory.with_name("export"), "cpu", threads=1)


EMBEDDERS = {
    "max_seq_length": {},
    "truncation_side": {"tokenizer": {"truncation_side": "left"}},
    "model_max_length": {"module": {"max_seq_length": None}, "tokenizer": {"model_max_length": 9}},
    "do_lower_case": {"module": {"do_lower_case": True}},
    "tokenizer_args": {"module": {"tokenizer_args": {"model_max_length": 7, "add_eos_token": True}}},
    "prompts": {"model": PROMPTS | {"truncate_dim": 8}},
    "include_prompt": {"model": PROMPTS, "pooling": {"include_prompt": False}},
    "include_prompt_cls": {"model": PROMPTS, "pooling": {"include_prompt": False, "pooling_mode": "cls"}},
    "processing_kwargs": {
        "module": {"processing_kwargs": {"text": {"max_length": 5}, "common": {"max_length": 20}}, "query_length": 3}
    },
    "no_truncation": {"module": {"processing_kwargs": {"text": {"truncation": False}}}},
    "template_without_message_modality": {"tokenizer": {"chat_template": FLAT_TEMPLATE}},
    "flat_messages": {
        "module": build_message_config(template_kwargs={"add_generation_prompt": True, "closing": "w21"}),
        "model": PROMPTS,
        "tokenizer": {"chat_template": FLAT_TEMPLATE},
        "pooling": {"include_prompt": False},
    },
    "structured_messages": {
        "module": build_message_config(template_kwargs={"restore_suffix": False, "max_length": 14}),
        "model": PROMPTS,
        "tokenizer": {"chat_template": STRUCTURED_TEMPLATE},
    },
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embed_matches_sentence_transformer(name, tmp_path):
    model_directory = write_embedder(tmp_path / "model", **EMBEDDERS[name])
    session, reference = export_session(model_directory), SentenceTransformer(str(model_directory), device="cpu")
    for prompt_name in (None, *reference.prompts):
        expected = reference.encode(TEXTS, prompt_name=prompt_name)
        np.testing.assert_allclose(session.embed(TEXTS, truncate=True, prompt_name=prompt_name), expected, atol=1e-5)
    np.testing.assert_allclose(session.embed("w9", dimensions=16), reference.encode("w9", truncate_dim=16), atol=1e-5)


def test_add_special_tokens_in_processing_kwargs(tmp_path):
    module_config = {"processing_kwargs": {"text": {"add_special_tokens": False}}}
    session = export_session(write_embedder(tmp_path / "model", module_config))
    expected = SentenceTransformer(str(tmp_path / "model"), device="cpu").encode(TEXTS[:2])
    np.testing.assert_allclose(session.embed(TEXTS[:2], truncate=True), expected, atol=1e-5)
    with pytest.raises(BlockspecError, match="row 2 is empty"):
        session.embed(TEXTS, truncate=True)


def test_text_over_max_seq_length_is_an_error_that_names_its_row(tmp_path):
    session = export_session(write_embedder(tmp_path / "model"))
    for method in (session.embed, session.tokenize):
        with pytest.raises(BlockspecError, match=r"row 1 has 32 tokens, but .*max_seq_length.* is 12; pass truncate"):
            method(TEXTS)
    assert session.tokenize(LONG_TEXT, truncate=True) == [1, *range(10, 20), 2]
    assert session.tokenize(LONG_TEXT, max_length=32) == [1, *range(10, 40), 2]
    assert np.array_equal(session.embed(LONG_TEXT, max_length=32), session.embed([1, *range(10, 40), 2]))


CROSS_ENCODERS = {  # tokenizer settings, sentence_bert_config.json, config_sentence_transformers.json
    "no_config": (TOKEN_TYPES, None, None),
    "no_token_types": ({"truncation_side": "left"}, None, None),
    "prompts": (TOKEN_TYPES, {"max_seq_length": 11}, PROMPTS),
    "only_second": ({}, {"processing_kwargs": {"text": {"truncation": "only_second", "max_length": 6}}}, {}),
    "messages": ({"chat_template": FLAT_TEMPLATE}, build_message_config("logits", format="flat"), PROMPTS),
}


def write_cross_encoder(directory, tokenizer, module_config, model_config):
    write_classifier(directory, **tokenizer)
    if module_config is not None:
        files = {
            "modules.json": [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}],
            MODULE_CONFIG: {"transformer_task": "sequence-classification"} | module_config,
            MODEL_CONFIG: {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Identity"} | model_config,
        }
        write_files(directory, files)
    return directory


@pytest.mark.parametrize("name", CROSS_ENCODERS)
def test_classify_matches_cross_encoder(name, tmp_path):
    model_directory = write_cross_encoder(tmp_path / "model", *CROSS_ENCODERS[name])
    session, reference = export_session(model_directory), CrossEncoder(str(model_directory), device="cpu")
    for prompt_name in (None, *reference.prompts):
        expected = reference.predict(PAIRS, prompt_name=prompt_name, activation_fn=torch.nn.Identity())
        results = session.classify(PAIRS, truncate=True, prompt_name=prompt_name)
        np.testing.assert_allclose([labels[0]["score"] for labels in results], expected, atol=1e-5)


def test_language_model_reranker_saved_by_cross_encoder_matches_it(tmp_path):
    tiny.write_tiny_model("qwen3", tmp_path / "base")
    write_files(tmp_path / "base", build_word_level_files(chat_template=FLAT_TEMPLATE, model_max_length=16))
    processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    transformer = Transformer(
        str(tmp_path / "base"), transformer_task="text-generation", processing_kwargs=processing_kwargs
    )
    reference = CrossEncoder(modules=[transformer, LogitScore(30, 31)], device="cpu", **PROMPTS)
    reference.save(str(tmp_path / "model"), create_model_card=False)
    results = export_session(tmp_path / "model").classify(PAIRS, truncate=True)
    np.testing.assert_allclose([labels[0]["score"] for labels in results], reference.predict(PAIRS), atol=1e-5)


def test_pair_is_refused_if_the_template_omits_one_of_its_texts(tmp_path):
    tokenizer = {"chat_template": "{{ messages[0].content }}"}
    session = export_session(write_cross_encoder(tmp_path / "model", tokenizer, build_message_config("logits"), {}))
    with pytest.raises(BlockspecError, match="omits the role"):
        session.classify(PAIRS[:1])


@pytest.mark.parametrize("truncation_side", ["left", "right"])
def test_plain_classifier_matches_the_pipeline_and_apply_chat_template(truncation_side, tmp_path):
    settings = {"chat_template": FLAT_TEMPLATE, "truncation_side": truncation_side} | TOKEN_TYPES
    session = export_session(write_classifier(tmp_path / "model", **settings))
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "model"), device="cpu")
    inputs = [*TEXTS, *({"text": first, "text_pair": second} for first, second in PAIRS)]
    expected = [result["score"] for result in pipeline(inputs, truncation=True, function_to_apply="none")]
    actual = [labels[0]["score"] for labels in session.classify(TEXTS + PAIRS, truncate=True)]
    np.testing.assert_allclose(actual, expected, atol=1e-5)

    token_ids = pipeline.tokenizer.apply_chat_template(MESSAGES, truncation=True).input_ids
    assert session.tokenize(MESSAGES, truncate=True) == token_ids
    assert session.classify(MESSAGES, truncate=True) == session.classify(token_ids)
    with pytest.raises(BlockspecError, match="has 35 tokens"):
        session.classify(MESSAGES)


def test_legacy_module_config_names_are_read_and_both_configs_need_modules_json(tmp_path):
    model_directory = write_embedder(tmp_path / "model", model=PROMPTS)
    (model_directory / MODULE_CONFIG).rename(model_directory / "sentence_roberta_config.json")
    for _ in ("with modules.json", "without"):
        reference = SentenceTransformer(str(model_directory), device="cpu")
        expected = reference.preprocess([LONG_TEXT], reference.prompts.get(reference.default_prompt_name))
        assert export_session(model_directory).tokenize([LONG_TEXT], truncate=True) == expected["input_ids"].tolist()
        (model_directory / "modules.json").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("filename", "values", "message"),
    [
        (MODULE_CONFIG, {"reverse_words": True}, "'reverse_words'"),
        (MODULE_CONFIG, {"max_seq_length": "12"}, "max_seq_length must be a positive integer"),
        (MODULE_CONFIG, {"tokenizer_name_or_path": "other"}, "'tokenizer_name_or_path'"),
        (MODULE_CONFIG, {"config_args": {"num_hidden_layers": 1}}, "'config_args.num_hidden_layers'"),
        (MODULE_CONFIG, {"tokenizer_args": {"reverse_words": True}}, "'reverse_words'"),
        (MODULE_CONFIG, {"processing_kwargs": {"text": {"is_split_into_words": True}}}, "is_split_into_words"),
        (MODULE_CONFIG, {"processing_kwargs": {"text": {"padding": "max_length"}}}, "padding = 'max_length'"),
        (MODULE_CONFIG, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        (MODULE_CONFIG, {"query_expansion": {"length": 32}}, "query_expansion"),
        (MODEL_CONFIG, {"reverse_words": True}, "'reverse_words'"),
        (MODEL_CONFIG, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL_CONFIG, {"default_prompt_name": "absent"}, "default_prompt_name = 'absent'"),
        (MODEL_CONFIG, {"prompts": ["w6"]}, "prompts must be an object"),
        (MODEL_CONFIG, {"truncate_dim": 0}, "truncate_dim must be a positive integer"),
    ],
)
def test_unknown_keys_and_invalid_values_are_refused(filename, values, message, tmp_path):
    update_json(write_embedder(tmp_path / "model") / filename, values)
    with pytest.raises(BlockspecError, match=message):
        export_session(tmp_path / "model")


def test_settings_survive_a_blockspec_checkpoint(tmp_path):
    model_directory = write_embedder(tmp_path / "model", {"do_lower_case": True}, PROMPTS | {"truncate_dim": 8})
    expected = SentenceTransformer(str(model_directory), device="cpu").encode(TEXTS)
    blockspec.save(model_directory, tmp_path / "checkpoint")
    np.testing.assert_allclose(export_session(tmp_path / "checkpoint").embed(TEXTS, truncate=True), expected, atol=1e-5)
    assert json.loads((tmp_path / "export/tokenizer_config.json").read_text())["model_max_length"] == 12
