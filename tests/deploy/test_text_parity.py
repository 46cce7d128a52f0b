"""`verify` against a model fails on each setting that changes results outside the graph, and on no other."""

import json
import shutil
from dataclasses import replace

import pytest
import transformers

import blockspec
from blockspec.model import open_model
from tests.hub.tiny import write_tiny_model
from tests.tokenizer_files import build_word_level_files, build_wordpiece_files, update_json, write_files

TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
MODULE_CONFIG, MODEL_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with three checkpoints, each beside its export."""
    root = tmp_path_factory.mktemp("text_parity")
    write_tiny_model("llama", root / "decoder")
    write_files(root / "decoder", build_word_level_files(chat_template="w5 {{ messages[0].content }}"))
    update_json(root / "decoder" / GENERATION_CONFIG, {"eos_token_id": 2})
    write_tiny_model("bert", root / "classifier", transformers.AutoModelForSequenceClassification.from_config)
    write_files(root / "classifier", build_wordpiece_files() | {TOKENIZER_CONFIG: {"do_lower_case": False}})
    write_tiny_model("bert", root / "embedder", transformers.AutoModel.from_config)
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{name}"} for name, path in paths.items()
        ],
        "1_Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": "mean"},
        MODULE_CONFIG: {"max_seq_length": 12},
        MODEL_CONFIG: {"prompts": {"query": "w6 "}},
    }
    write_files(root / "embedder", build_word_level_files() | files)
    for name in ("decoder", "classifier", "embedder"):
        blockspec.export(root / name, root / f"{name}-export", verify=False)
    return root


def verify_edited_copy(root, name, filename, values, tmp_path):
    directory = shutil.copytree(root / name, tmp_path / "model")
    update_json(directory / filename, values)
    return blockspec.verify(root / f"{name}-export", directory, device="cpu")


@pytest.mark.parametrize(
    ("name", "filename", "values", "message"),
    [
        ("classifier", "config.json", {"problem_type": "multi_label_classification"}, "head.scores differs: 'softmax'"),
        ("classifier", TOKENIZER_CONFIG, {"strip_accents": True}, "tokenizer_config.json differs in strip_accents"),
        ("classifier", TOKENIZER_CONFIG, {"model_input_names": ["input_ids"]}, "model_input_names"),
        ("decoder", TOKENIZER_CONFIG, {"chat_template": "w9"}, "chat template 'default' differs"),
        ("decoder", TOKENIZER_CONFIG, {"eos_token": "<unk>"}, "eos_token differs: '</s>' in the export, '<unk>' in"),
        ("decoder", TOKENIZER_CONFIG, {"truncation_side": "left"}, "truncation_side"),
        ("decoder", GENERATION_CONFIG, {"eos_token_id": 9}, "eos_token_id in generation_config.json differs: [2]"),
        ("decoder", GENERATION_CONFIG, {"repetition_penalty": 2.0}, "differs: unset in the export, 2.0 in"),
        ("decoder", GENERATION_CONFIG, {"future_penalty": 2}, "future_penalty"),
        ("embedder", MODULE_CONFIG, {"max_seq_length": 8}, "max_seq_length or model_max_length differs: 12"),
        ("embedder", MODEL_CONFIG, {"prompts": {"query": "w7 "}}, "prompts differs: {'query': 'w6 '}"),
        ("embedder", MODEL_CONFIG, {"truncate_dim": 8}, "truncate_dim"),
        ("embedder", "1_Pooling/config.json", {"include_prompt": False}, "head.skip_prompt"),
    ],
)
def test_differing_setting_is_the_only_failure(name, filename, values, message, root, tmp_path):
    (failure,) = verify_edited_copy(root, name, filename, values, tmp_path).failures
    assert message in failure


@pytest.mark.parametrize(
    ("name", "filename", "values"),
    [
        ("decoder", GENERATION_CONFIG, {"eos_token_id": [2], "repetition_penalty": 1.0, "use_cache": False}),
        ("classifier", TOKENIZER_CONFIG, {"padding_side": "left", "truncation_side": "right"}),
        ("embedder", MODEL_CONFIG, {"similarity_fn_name": "dot"}),
    ],
)
def test_inert_and_default_values_pass(name, filename, values, root, tmp_path):
    assert verify_edited_copy(root, name, filename, values, tmp_path).failures == []


def test_format_1_export_fails_only_on_settings_that_it_stores(root, tmp_path):
    source = open_model(root / "decoder")
    assets = {name: content for name, content in source.open_assets().items() if name != TOKENIZER_CONFIG}
    blockspec.export(replace(source, open_assets=lambda: assets), tmp_path / "export", verify=False)
    assert not blockspec.verify(tmp_path / "export", source, device="cpu").passed
    update_json(tmp_path / "export" / "blockspec.json", {"format": 1})
    report = blockspec.verify(tmp_path / "export", source, device="cpu")
    assert report.passed and "special token eos_token" in " ".join(report.notes)

    edited_assets = source.open_assets() | {GENERATION_CONFIG: json.dumps({"eos_token_id": 9}).encode()}
    (failure,) = blockspec.verify(tmp_path / "export", replace(source, open_assets=lambda: edited_assets)).failures
    assert "eos_token_id" in failure
