"""Published checkpoints against transformers, as module and as ONNX."""

import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import blockspec
from blockspec.hub.files import Files
from blockspec.model import open_model
from tests.hub.oracle import TOLERANCE, compute_padded_error, make_module_runner, run_reference
from tests.support import compute_relative_error

pytestmark = pytest.mark.downloads

TEXTS = ["Ada Lovelace wrote the first program for an engine in London that was never built.", "It rains today."]
EDGE_CASE_TEXTS = [*TEXTS, "  Café  naïve 東京 don't\ttab\n", "a [MASK] b <mask> c <|endoftext|></s>", "🙂 3.14"]
GENERATORS = {
    "openai-community/gpt2": "The capital of France is",
    "EleutherAI/pythia-70m": "The capital of France is",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "The capital of France is",
    "google-t5/t5-small": "translate English to German: The house is wonderful.",
    "google/flan-t5-small": "Translate to German: How old are you?",
}
EMBEDDERS = {"sentence-transformers/all-MiniLM-L6-v2": 256, "sentence-transformers/all-mpnet-base-v2": 384}
ENCODERS = [
    "FacebookAI/roberta-base",
    "google-bert/bert-base-uncased",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]


def load_reference(repo):
    class_name = transformers.AutoConfig.from_pretrained(repo).architectures[0]
    model_class = transformers.AutoModel if repo in EMBEDDERS else getattr(transformers, class_name)
    model = model_class.from_pretrained(repo, dtype=torch.float32, attn_implementation="eager").eval()
    return model, transformers.AutoTokenizer.from_pretrained(repo)


def compute_normalized_mean(hidden):
    return hidden.mean(0) / np.linalg.norm(hidden.mean(0))


@pytest.mark.parametrize("repo", [*GENERATORS, *EMBEDDERS, *ENCODERS])
def test_matches_transformers(repo, tmp_path, cli):
    model, tokenizer = load_reference(repo)
    rows = tokenizer(TEXTS).input_ids
    expected = [
        compute_normalized_mean(run_reference(model, row)) if repo in EMBEDDERS else run_reference(model, row)
        for row in rows
    ]
    module_error = compute_padded_error(make_module_runner(blockspec.build(repo)), model, rows, expected)
    blockspec.export(repo, tmp_path / "out")
    session = blockspec.Session(tmp_path / "out", device="cpu")
    onnx_error = compute_padded_error(session.run, model, rows, expected)
    assert max(module_error, onnx_error) < TOLERANCE

    if repo in EMBEDDERS:
        with torch.no_grad():  # text inputs have one token type, whereas `rows` had two
            vectors = [compute_normalized_mean(model(torch.tensor([row]))[0][0].numpy()) for row in rows]
        assert compute_relative_error(session.embed(TEXTS), np.stack(vectors)) < TOLERANCE
        assert json.loads((tmp_path / "out/tokenizer_config.json").read_text())["model_max_length"] == EMBEDDERS[repo]
    if prompt := GENERATORS.get(repo):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0]
        new_ids = ids if model.config.is_encoder_decoder else ids[inputs.input_ids.shape[1] :]
        printed = cli("run", tmp_path / "out", "--prompt", prompt, "--max-new-tokens", 16, "--device", "cpu").out
        assert printed.strip() == tokenizer.decode(new_ids, skip_special_tokens=True).strip()
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        new_ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs.input_ids.shape[1] :]
        assert session.generate(prompt, 16, chat=True) == tokenizer.decode(new_ids, skip_special_tokens=True)


@pytest.mark.parametrize("repo", [*ENCODERS, "openai-community/gpt2"])
def test_tokenizer_built_from_vocabulary_files_matches_auto_tokenizer(repo, tmp_path):
    files = Files.open(repo)
    names = ["config.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt", "vocab.json", "merges.txt"]
    files.fetch_files(*names)
    for name in filter(files.has_file, names):
        (tmp_path / name).write_bytes(files.read_bytes(name))
    actual = Tokenizer.from_str(open_model(tmp_path).open_assets()["tokenizer.json"].decode())
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)  # the same files; tokenizer.json may say more
    assert [actual.encode(text).ids for text in EDGE_CASE_TEXTS] == expected(EDGE_CASE_TEXTS).input_ids
    assert actual.encode(*TEXTS).ids == expected(*TEXTS).input_ids
    ids = expected(TEXTS[0]).input_ids
    assert actual.decode(ids) == expected.backend_tokenizer.decode(ids)


def test_hf_save_preserves_tokenizer_and_dtype(tmp_path):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    blockspec.save(repo, tmp_path / "checkpoint")
    blockspec.save(tmp_path / "checkpoint", tmp_path / "saved", format="hf")
    saved, original = (
        transformers.AutoModelForCausalLM.from_pretrained(location) for location in (tmp_path / "saved", repo)
    )
    assert saved.dtype == torch.bfloat16
    assert all(torch.equal(value, saved.state_dict()[name]) for name, value in original.state_dict().items())
    assert saved.generation_config.eos_token_id == original.generation_config.eos_token_id
    chat = [{"role": "user", "content": "Hello"}]
    saved, original = (transformers.AutoTokenizer.from_pretrained(location) for location in (tmp_path / "saved", repo))
    assert saved.apply_chat_template(chat).input_ids == original.apply_chat_template(chat).input_ids
