"""Adapters that PEFT saved, against PEFT loading them."""

import dataclasses
import json

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import blockspec
from blockspec.model import open_model
from blockspec.runtime.text import TextProcessor
from tests.hub import tiny
from tests.hub.oracle import TOLERANCE, compute_padded_error, create_random_rows, make_module_runner
from tests.support import compute_relative_error
from tests.tokenizer_files import build_word_level_files, write_files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CAUSAL_LM, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
TOKEN_CLASSIFIER, ANSWERER = transformers.AutoModelForTokenClassification, transformers.AutoModelForQuestionAnswering


def write_adapter(directory, family, auto_class, options, label_count=2, vocab_size=None):
    """Save a base and a randomly trained adapter, and return the model that PEFT loads from them."""
    tiny.write_tiny_model(family, directory / "base")

    def load_base():
        model = auto_class.from_pretrained(str(directory / "base"), num_labels=label_count, attn_implementation="eager")
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return model

    torch.manual_seed(0)
    model = peft.get_peft_model(load_base(), peft.LoraConfig(r=4, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    model.save_pretrained(directory / "adapter")
    return peft.PeftModel.from_pretrained(load_base(), directory / "adapter").get_base_model().eval()


@pytest.mark.parametrize(
    ("family", "auto_class", "options", "sizes"),
    [
        ("qwen3", CLASSIFIER, {"task_type": "SEQ_CLS"}, {"label_count": 5}),
        ("llama", CLASSIFIER, {"task_type": "SEQ_CLS", "target_modules": "all-linear"}, {"label_count": 1}),
        ("roberta", CLASSIFIER, {"task_type": "SEQ_CLS", "bias": "all"}, {"label_count": 3}),
        ("distilbert", CLASSIFIER, {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]}, {"label_count": 3}),
        ("gpt2", CLASSIFIER, {"modules_to_save": ["score"]}, {"label_count": 3}),
        ("bert", TOKEN_CLASSIFIER, {"task_type": "TOKEN_CLS"}, {"label_count": 7}),
        ("llama", TOKEN_CLASSIFIER, {"task_type": "TOKEN_CLS"}, {"label_count": 7}),
        ("bert", ANSWERER, {"task_type": "QUESTION_ANS"}, {}),
        ("llama", transformers.AutoModel, {"task_type": "FEATURE_EXTRACTION"}, {}),
        ("t5", transformers.AutoModelForSeq2SeqLM, {"task_type": "SEQ_2_SEQ_LM"}, {}),
        ("llama", CAUSAL_LM, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 3}}, {}),
        ("qwen3", CAUSAL_LM, {"task_type": "CAUSAL_LM", "target_modules": ".*(embed_tokens|q_proj)"}, {}),
        ("qwen3", CAUSAL_LM, {"task_type": "CAUSAL_LM"}, {"vocab_size": 80}),
        ("qwen3", CAUSAL_LM, {"target_modules": ["embed_tokens"]}, {"vocab_size": 80}),
        ("qwen3", CAUSAL_LM, {"modules_to_save": ["embed_tokens"]}, {}),
        ("qwen3", CAUSAL_LM, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {}),
        ("qwen3", CAUSAL_LM, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, {}),
    ],
)
def test_matches_peft(family, auto_class, options, sizes, tmp_path):
    model = write_adapter(tmp_path, family, auto_class, options, **sizes)
    assert (
        compute_padded_error(make_module_runner(blockspec.build(tmp_path / "adapter")), model, create_random_rows())
        < TOLERANCE
    )


@pytest.mark.parametrize(
    ("adapter_files", "source"),
    [
        (build_word_level_files(chat_template=[{"name": "default", "template": "w20 </s>"}]), "adapter"),
        (build_word_level_files(), "adapter"),
        ({"tokenizer_config.json": {"truncation_side": "right"}}, "base"),
        ({"chat_template.jinja": "w20"}, "base"),
    ],
)
def test_tokenizer_and_templates_come_from_one_source(adapter_files, source, tmp_path, caplog):
    write_adapter(tmp_path, "llama", CAUSAL_LM, {"task_type": "CAUSAL_LM"})
    write_files(tmp_path / "base", build_word_level_files(truncation_side="left") | {"chat_template.jinja": "w10"})
    write_files(tmp_path / "adapter", adapter_files)
    text = TextProcessor(open_model(tmp_path / "adapter").open_assets())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / source)
    assert text.encode(["w5 w6 w7"], 4)[0].ids == tokenizer("w5 w6 w7", truncation=True, max_length=4).input_ids
    assert text.chat_templates.get("default") == (tokenizer.chat_template and tokenizer.get_chat_template())
    assert ("has no vocabulary" in caplog.text) == (source == "base")


def write_sentence_base(directory):
    """Add a tokenizer, mean pooling, a default prompt and a length limit to the model in `directory`."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    files = {
        "modules.json": [
            {"name": name, "path": path, "type": f"sentence_transformers.models.{name}"} for name, path in paths.items()
        ],
        "1_Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": "mean"},
        "sentence_bert_config.json": {"max_seq_length": 6},
        "config_sentence_transformers.json": {"prompts": {"query": "w30 "}, "default_prompt_name": "query"},
    }
    return write_files(directory, build_word_level_files() | files)


def test_adapter_with_a_tokenizer_keeps_the_sentence_settings_of_its_base(tmp_path):
    write_adapter(tmp_path, "bert", transformers.AutoModel, {"task_type": "FEATURE_EXTRACTION"})
    write_files(tmp_path / "adapter", build_word_level_files())
    reference, texts = SentenceTransformer(str(write_sentence_base(tmp_path / "base"))), ["w5 w6 w7 w8 w9", "w7"]
    reference.load_adapter(str(tmp_path / "adapter"))
    blockspec.export(tmp_path / "adapter", tmp_path / "export", verify=False)
    actual = blockspec.Session(tmp_path / "export", "cpu").embed(texts, truncate=True)
    assert compute_relative_error(actual, reference.encode(texts)) < TOLERANCE


def test_classifier_adapter_ignores_the_sentence_settings_of_its_base(tmp_path):
    write_adapter(tmp_path, "roberta", CLASSIFIER, {"task_type": "SEQ_CLS"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_sentence_base(tmp_path / "base"))
    blockspec.export(tmp_path / "adapter", tmp_path / "export", verify=False)
    actual = blockspec.Session(tmp_path / "export", "cpu").tokenize("w5 w6 w7 w8 w9")
    assert actual == tokenizer("w5 w6 w7 w8 w9").input_ids


def test_a_trained_head_is_not_dropped(tmp_path):
    write_adapter(tmp_path, "llama", CLASSIFIER, {"task_type": "SEQ_CLS"})
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task_type": "FEATURE_EXTRACTION"}))
    with pytest.raises(blockspec.BlockspecError, match=r"trained score\.weight.*task_type"):
        blockspec.build(tmp_path / "adapter")


def test_a_trained_pooler_that_never_runs_is_reported(tmp_path, caplog):
    options = {"task_type": "FEATURE_EXTRACTION", "target_modules": ["query"], "modules_to_save": ["pooler"]}
    write_adapter(tmp_path, "bert", transformers.AutoModel, options)
    blockspec.build(tmp_path / "adapter")
    assert "pooler.dense.weight cannot affect the output" in caplog.text


def test_every_unsupported_option_is_refused_by_name(tmp_path):
    write_adapter(tmp_path, "llama", CAUSAL_LM, {})
    path, accepted = tmp_path / "adapter/adapter_config.json", set()
    saved = json.loads(path.read_text())
    for name in (field.name for field in dataclasses.fields(peft.LoraConfig)):
        path.write_text(json.dumps(saved | {name: [1]}))
        try:
            blockspec.load(path.parent)
            accepted.add(name)
        except blockspec.BlockspecError as error:
            message = str(error)
        assert name in accepted or name in message
    assert accepted == {
        *("auto_mapping", "peft_version", "inference_mode", "r", "rank_pattern", "alpha_pattern", "use_rslora", "bias"),
        *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
        *("lora_dropout", "fan_in_fan_out", "megatron_core", "eva_config", "qalora_group_size", "runtime_config"),
        "ensure_weight_tying",
    }
