"""Published checkpoints give their own library's ids and results."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import blockspec
from blockspec import BlockspecError
from blockspec.model import open_model
from blockspec.runtime.text import TextProcessor
from tests.tokenizer_files import write_files

pytestmark = pytest.mark.downloads

LONG_TEXT = " ".join(f"Sentence {index} is about something else entirely." for index in range(100))
TEXTS = [
    "The capital of France is Paris.",
    "Fill <extra_id_0> in <extra_id_1>. Or <mask> and [MASK].",
    " leading and trailing  whitespace \n\t ",
    "Ünïcödé, ﬁ ligature, e\N{COMBINING ACUTE ACCENT}, 中文, 🙂 and\N{NO-BREAK SPACE}a\N{ZERO WIDTH SPACE}b",
    "</s> <s> <|endoftext|> <|im_end|> [SEP] 1234567",
    "",
    LONG_TEXT,
]
PAIRS = [["How many people live in Berlin?", text] for text in TEXTS] + [[LONG_TEXT, LONG_TEXT]]
TOKENIZERS = [
    *("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google/flan-t5-small", "google-t5/t5-small"),
    *("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-cased", "dslim/bert-base-NER"),
    *("sentence-transformers/all-mpnet-base-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    *("facebook/bart-large-cnn", "distilbert/distilbert-base-uncased"),
]


def export_session(repo, output_directory):
    blockspec.export(repo, output_directory, verify=False)
    return blockspec.Session(output_directory, "cpu")


@pytest.mark.parametrize("repo", TOKENIZERS)
def test_ids_match_auto_tokenizer_and_the_stored_files_load_in_it(repo, tmp_path):
    assets = open_model(repo).open_assets()
    text = TextProcessor(assets)
    write_files(tmp_path, {name: content.decode() for name, content in assets.items()})
    transformers.AutoConfig.from_pretrained(repo).save_pretrained(tmp_path)
    for tokenizer in map(transformers.AutoTokenizer.from_pretrained, (repo, tmp_path)):
        assert [encoding.ids for encoding in text.encode(TEXTS)] == tokenizer(TEXTS).input_ids
        encodings = text.encode(list(map(tuple, PAIRS)), truncate_to=32)
        expected = tokenizer(PAIRS, truncation=True, max_length=32)
        assert [encoding.ids for encoding in encodings] == expected.input_ids
        token_types = [encoding.type_ids for encoding in encodings] if text.uses_token_types else None
        assert token_types == expected.get("token_type_ids")
        assert text.special_tokens == tokenizer.special_tokens_map


@pytest.mark.parametrize("repo", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embed_matches_sentence_transformer(repo, tmp_path):
    session, reference = export_session(repo, tmp_path), SentenceTransformer(repo, device="cpu")
    np.testing.assert_allclose(session.embed(TEXTS, truncate=True), reference.encode(TEXTS), atol=1e-5)
    with pytest.raises(BlockspecError, match=rf"row 6 has \d+ tokens, but .* is {reference.max_seq_length}"):
        session.embed(TEXTS)


def test_classify_matches_cross_encoder(tmp_path):
    repo = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = CrossEncoder(repo, device="cpu").predict(PAIRS, activation_fn=torch.nn.Identity())
    results = export_session(repo, tmp_path).classify(PAIRS, truncate=True)
    np.testing.assert_allclose([labels[0]["score"] for labels in results], expected, atol=1e-4)


def test_classify_matches_the_token_classification_pipeline(tmp_path):
    repo, texts = "dslim/bert-base-NER", ["Wolfgang lives in Berlin.", TEXTS[3], LONG_TEXT]
    pipeline = transformers.pipeline("token-classification", repo, device="cpu", ignore_labels=[])
    results = export_session(repo, tmp_path).classify(texts, truncate=True)
    for actual, expected in zip(results, pipeline(texts), strict=True):
        spans = [(token["start"], token["end"], token["label"]) for token in actual]
        assert spans == [(token["start"], token["end"], token["entity"]) for token in expected]
        assert [token["score"] for token in actual] == pytest.approx([token["score"] for token in expected], abs=1e-4)


def test_chat_matches_the_text_generation_pipeline(tmp_path):
    repo, question = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"role": "user", "content": "What is the capital of France?"},
    )
    session = export_session(repo, tmp_path)
    pipeline = transformers.pipeline("text-generation", repo, device="cpu", dtype="float32")
    expected_ids = pipeline.tokenizer.apply_chat_template([question], add_generation_prompt=True).input_ids
    assert session.tokenize(question["content"], chat=True) == expected_ids

    (expected,) = pipeline([question], max_new_tokens=16, do_sample=False, return_full_text=False)
    assert session.generate([question], 16) == expected["generated_text"]
    prefill = [question, {"role": "assistant", "content": "It is"}]
    (expected,) = pipeline(prefill, max_new_tokens=8, do_sample=False, return_full_text=False)
    actual = session.generate(prefill, 8, chat_template_kwargs={"continue_final_message": True})
    assert actual == expected["generated_text"]


def test_flan_t5_generates_from_text_as_transformers_does(tmp_path):
    repo, prompts = "google/flan-t5-small", ["The <extra_id_0> walks in the park. ", "Translate to German: Good day "]
    session, tokenizer = export_session(repo, tmp_path), transformers.AutoTokenizer.from_pretrained(repo)
    assert session.tokenize(prompts) == tokenizer(prompts).input_ids
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    output_ids = transformers.AutoModelForSeq2SeqLM.from_pretrained(repo).generate(**inputs, max_new_tokens=12)
    assert session.generate(prompts, 12) == tokenizer.batch_decode(output_ids, skip_special_tokens=True)
