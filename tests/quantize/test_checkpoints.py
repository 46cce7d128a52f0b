import calendar
import keyword

import numpy as np
import pytest

import blockspec

BERT = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CHECKPOINTS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    MINILM,
    "openai-community/gpt2",
    "EleutherAI/pythia-70m",
    BERT,
    "google-t5/t5-small",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]


@pytest.mark.downloads
@pytest.mark.parametrize("quantization_type", ["int8", "int4"])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_trained_models_pass_the_quality_gates_by_default(checkpoint, quantization_type, tmp_path):
    assert blockspec.export(checkpoint, tmp_path, quantize=quantization_type).passed


@pytest.mark.downloads
@pytest.mark.parametrize(("quantization_type", "min_cosine"), [("int8", 0.99), ("int4", 0.97)])
@pytest.mark.parametrize("checkpoint", [BERT, MINILM])
def test_embedder_meets_the_cosine_threshold_on_single_words(checkpoint, quantization_type, min_cosine, tmp_path):
    """Single words are the worst case, because pooling averages few tokens."""
    options = {"changes": {"head": "pooled"}, "init_missing": True} if checkpoint == BERT else {}
    blockspec.export(checkpoint, tmp_path / "float", verify=False, **options)
    assert blockspec.export(checkpoint, tmp_path / "quantized", quantize=quantization_type, **options).passed
    words = [*keyword.kwlist, *calendar.month_name[1:]]
    expected, actual = (blockspec.Session(tmp_path / name).embed(words) for name in ("float", "quantized"))
    cosines = (expected * actual).sum(axis=1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    assert cosines.min() >= min_cosine
