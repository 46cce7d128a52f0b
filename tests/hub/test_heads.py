"""From text to scores and embeddings, against transformers' pipelines and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import blockspec
from tests.hub import tiny
from tests.hub.oracle import TOLERANCE
from tests.support import compute_relative_error
from tests.tokenizer_files import update_json

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "yes", "no", "red", "green", "blue", "cat", "dog", "runs"]
TEXTS = ["red cat runs green dog", "blue dog"]
PAIRS = [("red cat", "blue dog runs"), ("dog", "cat")]


def write_model(directory, family, class_name, **changes):
    """Save a tiny model with a word-level tokenizer."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    roles = {f"{role}_token": word for role, word in zip(("bos", "pad", "eos", "unk", "mask"), WORDS, strict=False)}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(directory)
    torch.manual_seed(0)
    tiny.write_tiny_model(family, directory, getattr(transformers, class_name), vocab_size=len(WORDS), **changes)
    return str(directory)


def open_session(model, directory):
    blockspec.export(model, directory / "export", verify=False)
    return blockspec.Session(directory / "export", "cpu")


def get_scores(results):
    return [[entry["score"] for entry in sorted(row, key=lambda entry: entry["label"])] for row in results]


@pytest.mark.parametrize(
    ("family", "class_name", "changes"),
    [
        ("bert", "Bert", {"num_labels": 3}),
        ("bert", "Bert", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("bert", "Bert", {"num_labels": 1, "problem_type": "multi_label_classification"}),
        ("modernbert", "ModernBert", {"num_labels": 2, "problem_type": "regression"}),
        ("gpt2", "GPT2", {"num_labels": 1, "problem_type": "regression", "pad_token_id": 2}),
        ("bart", "Bart", {"num_labels": 3}),
        ("t5", "T5", {"num_labels": 3}),
    ],
)
def test_text_classification(family, class_name, changes, tmp_path):
    model = write_model(tmp_path / "model", family, f"{class_name}ForSequenceClassification", **changes)
    expected = get_scores(transformers.pipeline("text-classification", model)(TEXTS, top_k=None))
    assert compute_relative_error(get_scores(open_session(model, tmp_path).classify(TEXTS)), expected) < TOLERANCE

    blockspec.save(model, tmp_path / "saved", format="hf")
    saved = transformers.pipeline("text-classification", str(tmp_path / "saved"))
    assert saved.model.config.problem_type == changes.get("problem_type")
    assert compute_relative_error(get_scores(saved(TEXTS, top_k=None)), expected) < 1e-6


@pytest.mark.parametrize("generation_config", [{"bos_token_id": 5}, {"decoder_start_token_id": 6}])
def test_bart_classifier_takes_its_decoder_start_token_from_config_json(generation_config, tmp_path):
    model = write_model(tmp_path / "model", "bart", "BartForSequenceClassification", decoder_start_token_id=2)
    update_json(tmp_path / "model/generation_config.json", generation_config)
    expected = get_scores(transformers.pipeline("text-classification", model)(TEXTS, top_k=None))
    assert compute_relative_error(get_scores(open_session(model, tmp_path).classify(TEXTS)), expected) < 1e-6
    blockspec.save(model, tmp_path / "saved", format="hf")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "saved").decoder_start_token_id == 2


def test_token_classification(tmp_path):
    model = write_model(tmp_path / "model", "bert", "BertForTokenClassification", id2label={0: "start", 1: "end"})
    expected = transformers.pipeline("token-classification", model)(TEXTS)
    for actual_row, expected_row in zip(open_session(model, tmp_path).classify(TEXTS), expected, strict=True):
        assert [(entry["label"], entry["start"], pytest.approx(entry["score"], rel=1e-4)) for entry in actual_row] == [
            (entry["entity"], entry["start"], float(entry["score"])) for entry in expected_row
        ]


def test_fill_mask(tmp_path):
    model = write_model(tmp_path / "model", "bert", "BertForMaskedLM")
    expected = transformers.pipeline("fill-mask", model)("red <mask> runs")
    actual = open_session(model, tmp_path).classify("red <mask> runs")
    assert [entry["label"] for entry in actual] == [entry["token_str"] for entry in expected]
    assert (
        compute_relative_error(
            get_scores([actual]), get_scores([[{"label": entry["token_str"]} | entry for entry in expected]])
        )
        < 1e-4
    )


def test_question_answering_takes_its_softmax_over_positions(tmp_path):
    model = write_model(tmp_path / "model", "bert", "BertForQuestionAnswering")
    reference = transformers.BertForQuestionAnswering.from_pretrained(model)
    for pair, row in zip(PAIRS, open_session(model, tmp_path).classify(PAIRS), strict=True):
        input_ids = transformers.AutoTokenizer.from_pretrained(model)(*pair, return_tensors="pt").input_ids
        expected = torch.stack(reference(input_ids)[:2], dim=-1).softmax(dim=1)[input_ids > 2]
        assert (
            compute_relative_error([[entry["scores"]["start"], entry["scores"]["end"]] for entry in row], expected)
            < 1e-4
        )
        assert compute_relative_error([entry["score"] for entry in row], expected.amax(dim=1)) < 1e-4


def make_layer_norm(width):
    module = LayerNorm(width)
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


@pytest.mark.parametrize(
    ("family", "class_name", "make_modules"),
    [
        ("bert", "BertModel", lambda: [Pooling(32, Pooling.POOLING_MODES), Dense(192, 24), Normalize()]),
        ("t5", "T5EncoderModel", lambda: [Pooling(32), Dense(32, 16, False, torch.nn.Identity()), Normalize()]),
        (
            "qwen3",
            "Qwen3ForCausalLM",
            lambda: [
                *(Pooling(32, "weightedmean"), Normalize(), Dense(32, 32, use_residual=True), Dropout()),
                *(Dense(32, 8, activation_function=torch.nn.GELU(), use_residual=True), make_layer_norm(8)),
            ],
        ),
    ],
)
def test_sentence_transformer_modules(family, class_name, make_modules, tmp_path):
    transformer = Transformer(write_model(tmp_path / "base", family, class_name))
    SentenceTransformer(modules=[transformer, *make_modules()]).save(str(tmp_path / "model"), create_model_card=False)
    expected = SentenceTransformer(str(tmp_path / "model")).encode(TEXTS)
    assert compute_relative_error(open_session(tmp_path / "model", tmp_path).embed(TEXTS), expected) < TOLERANCE


def make_scoring_modules(base, activation):
    scorer = Dense(32, 1, activation_function=activation, module_output_name="scores")
    return {"modules": [Transformer(base), Pooling(32, "cls"), Dense(32, 32), make_layer_norm(32), scorer]}


@pytest.mark.parametrize(
    ("family", "class_name", "make_options"),
    [
        ("bert", "BertForSequenceClassification", lambda base: {"model_name_or_path": base}),
        ("bert", "BertModel", lambda base: make_scoring_modules(base, None) | {"activation_fn": torch.nn.Identity()}),
        ("bert", "BertModel", lambda base: make_scoring_modules(base, torch.nn.Tanh())),
        ("qwen3", "Qwen3ForCausalLM", lambda base: {"model_name_or_path": base}),
    ],
)
def test_cross_encoder(family, class_name, make_options, tmp_path):
    base = write_model(tmp_path / "base", family, class_name, num_labels=1)
    CrossEncoder(**make_options(base)).save(str(tmp_path / "model"), create_model_card=False)
    expected = CrossEncoder(str(tmp_path / "model")).predict(PAIRS)
    actual = get_scores(open_session(tmp_path / "model", tmp_path).classify(PAIRS))
    assert compute_relative_error(np.ravel(actual), expected) < TOLERANCE


@pytest.mark.parametrize(("family", "class_name", "label_count"), [("bert", "Bert", 1), ("llama", "Llama", 3)])
def test_saved_cross_encoder_keeps_its_settings(family, class_name, label_count, tmp_path):
    base = write_model(tmp_path / "base", family, f"{class_name}ForSequenceClassification", num_labels=label_count)
    if family == "llama":
        (tmp_path / "base/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} no {% endfor %}")
    original = CrossEncoder(base, max_length=8, prompts={"query": "yes "}, default_prompt_name="query")
    original.save(str(tmp_path / "model"), create_model_card=False)
    blockspec.save(tmp_path / "model", tmp_path / "checkpoint")
    blockspec.save(tmp_path / "checkpoint", tmp_path / "saved", format="hf")
    expected = original.predict(PAIRS)
    assert compute_relative_error(CrossEncoder(base).predict(PAIRS), expected) > TOLERANCE
    assert compute_relative_error(CrossEncoder(str(tmp_path / "saved")).predict(PAIRS), expected) < 1e-6
    actual = get_scores(open_session(tmp_path / "saved", tmp_path).classify(PAIRS, truncate=True))
    assert compute_relative_error(np.ravel(actual), np.ravel(expected)) < TOLERANCE


def test_saving_an_embedder_refuses_its_pooling_and_keeps_its_transformer_settings(tmp_path):
    modules = [Transformer(write_model(tmp_path / "base", "bert", "BertModel")), Pooling(32)]
    original = SentenceTransformer(modules=modules, prompts={"query": "yes "}, default_prompt_name="query")
    original.save(str(tmp_path / "model"), create_model_card=False)
    update_json(tmp_path / "model/sentence_bert_config.json", {"max_seq_length": 6})
    with pytest.raises(blockspec.BlockspecError, match=r"head\.type is pooled"):
        blockspec.save(tmp_path / "model", tmp_path / "saved", format="hf")

    blockspec.save(tmp_path / "model", tmp_path / "saved", format="hf", changes={"head": "none"})
    saved = SentenceTransformer(str(tmp_path / "saved")).append(Pooling(32))
    expected = SentenceTransformer(str(tmp_path / "model")).encode(TEXTS)
    assert compute_relative_error(saved.encode(TEXTS), expected) < 1e-6


def test_saving_a_logit_score_reranker_needs_a_padding_token(tmp_path):
    base = write_model(tmp_path / "base", "qwen3", "Qwen3ForCausalLM")
    CrossEncoder(base).save(str(tmp_path / "model"), create_model_card=False)
    with pytest.raises(blockspec.BlockspecError, match=r"LogitScore.*pool_skip_token"):
        blockspec.save(tmp_path / "model", tmp_path / "saved", format="hf")

    blockspec.save(tmp_path / "model", tmp_path / "saved", format="hf", changes={"head.pool_skip_token": 1})
    actual, expected = (CrossEncoder(str(tmp_path / name)).predict(PAIRS) for name in ("saved", "model"))
    assert compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("changes", "scores"),
    [
        ({}, "none"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}, "sigmoid"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}, "sigmoid"),
    ],
)
def test_a_single_label_is_a_logit_unless_the_config_names_an_activation(changes, scores, tmp_path):
    tiny.write_tiny_model("bert", tmp_path, transformers.BertForSequenceClassification, num_labels=1, **changes)
    assert blockspec.build(tmp_path).plan.head.scores == scores


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"temperature": 2}, "temperature"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Softplus"}, "Softplus"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"bias": False}, "linear.bias"),
    ],
)
def test_unsupported_module_settings_are_refused(file, changes, message, tmp_path):
    modules = [Transformer(write_model(tmp_path / "base", "bert", "BertModel")), Pooling(32), Dense(32, 8)]
    SentenceTransformer(modules=modules).save(str(tmp_path / "model"), create_model_card=False)
    path = tmp_path / "model" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(blockspec.BlockspecError, match=message):
        blockspec.build(tmp_path / "model")


@pytest.mark.downloads
@pytest.mark.parametrize(
    "repo", ["facebook/bart-large-mnli", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
)
def test_published_text_classifiers(repo, tmp_path):
    pairs = [("The film was a delight from start to end.", "Someone enjoyed a film."), ("It rains.", "It is dry.")]
    inputs = [{"text": text, "text_pair": text_pair} for text, text_pair in pairs]
    expected = transformers.pipeline("text-classification", repo)(inputs, top_k=None)
    actual = open_session(repo, tmp_path).classify(pairs)
    assert [row[0]["label"] for row in actual] == [row[0]["label"] for row in expected]
    assert compute_relative_error(get_scores(actual), get_scores(expected)) < TOLERANCE


@pytest.mark.downloads
def test_a_published_reranker(tmp_path):
    repo, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [("Where is Oslo?", "Oslo is in Norway."), ("Why?", "A cat.")]
    actual = get_scores(open_session(repo, tmp_path).classify(pairs))
    assert compute_relative_error(np.ravel(actual), CrossEncoder(repo).predict(pairs)) < TOLERANCE


@pytest.mark.downloads
def test_a_published_token_classifier(tmp_path):
    repo, text = "dslim/bert-base-NER", "Ada Lovelace met Charles Babbage in London."
    expected = transformers.pipeline("token-classification", repo, ignore_labels=[])(text)
    actual = open_session(repo, tmp_path).classify(text)
    assert [(entry["label"], entry["end"]) for entry in actual] == [
        (entry["entity"], entry["end"]) for entry in expected
    ]
    assert compute_relative_error(*([entry["score"] for entry in row] for row in (actual, expected))) < TOLERANCE


@pytest.mark.downloads
def test_a_published_question_answerer(tmp_path):
    repo, pair = "distilbert/distilbert-base-cased-distilled-squad", ("Where does Ada live?", "Ada lives in London.")
    inputs = transformers.AutoTokenizer.from_pretrained(repo)(*pair, return_tensors="pt")
    start_logits = transformers.AutoModelForQuestionAnswering.from_pretrained(repo)(inputs.input_ids).start_logits
    best = max(open_session(repo, tmp_path).classify(pair), key=lambda entry: entry["scores"]["start"])
    assert best["token"] == "London"
    assert best["scores"]["start"] == pytest.approx(start_logits.softmax(dim=1).max().item(), rel=1e-4)
