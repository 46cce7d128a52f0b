import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import blockspec
from blockspec import BlockspecError
from blockspec.runtime.scoring import BATCH_TOKENS
from tests.support import compute_relative_error, create_random_source

TEMPLATE = "{{ bos_token }}{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{% endfor %}<assistant>"
TEXTS = ["short", "a somewhat longer text, with ünïcödé", "x" * 40]


def build_assets(template=TEMPLATE, **generation):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["[MASK]"])
    tokenizer.enable_truncation(8)  # published tokenizers do this, and it must be ignored
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"bos_token": {"content": "^"}}),
        "generation_config.json": json.dumps(generation),
        "chat_template.jinja": template,
    }
    return {name: content.encode() for name, content in files.items()}


def export_and_build(output_directory, changes=(), **generation):
    source = create_random_source("pre-norm", {"n_layers": 1, "max_positions": 96, "vocab_size": 257} | dict(changes))
    source = replace(source, open_assets=lambda: build_assets(**generation))
    blockspec.export(source, output_directory)
    return blockspec.Session(output_directory, "cpu", threads=1), blockspec.build(source)


def encode_text(session, text):
    return session.text.encode([text])[0].ids


def test_stream_and_cli_match_generate(tmp_path, cli):
    session, _ = export_and_build(tmp_path)
    for prompt in TEXTS:
        text = session.generate(prompt, 30)
        assert text == session.text.tokenizer.decode(session.generate(encode_text(session, prompt), 30))
        assert "".join(session.stream(prompt, 30)) == text
    assert cli("run", tmp_path, "--prompt", TEXTS[2], "--max-new-tokens", 30).out == f"{text}\n"
    batch = cli("run", tmp_path, "--prompt", TEXTS[0], "--prompt", TEXTS[1], "--json")
    assert json.loads(batch.out) == session.generate(TEXTS[:2])
    assert cli("run", tmp_path, "--prompt", "").code == 2


def test_stop_token_ends_the_text_and_is_omitted(tmp_path):
    session, _ = export_and_build(tmp_path)
    unstopped_ids = session.generate(encode_text(session, "short"), 20)
    session, _ = export_and_build(tmp_path, eos_token_id=[unstopped_ids[5], 999])
    assert session.generate("short", 20) == session.text.tokenizer.decode(
        unstopped_ids[: unstopped_ids.index(unstopped_ids[5])]
    )


def test_chat_template_does_not_evaluate_user_text(tmp_path):
    session, _ = export_and_build(tmp_path)
    expected = session.generate("^<user>{{ 1 + 1 }}<assistant>", 10)
    assert session.generate("{{ 1 + 1 }}", 10, chat=True) == expected
    assert session.generate([{"role": "user", "content": "{{ 1 + 1 }}"}], 10) == expected


def test_embed_preserves_order_and_truncates_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setitem(BATCH_TOKENS, "cpu", 50)
    session, model = export_and_build(tmp_path, {"causal": False, "head": {"type": "pooled", "normalize": True}})
    expected = torch.cat([model(torch.tensor([encode_text(session, text)])) for text in TEXTS[::-1]])
    assert compute_relative_error(session.embed(TEXTS[::-1]), expected) < 1e-5
    assert (session.embed(TEXTS[0]).shape, session.embed([]).shape) == ((128,), (0, 128))
    with pytest.raises(BlockspecError, match="max_positions"):
        session.embed("x" * 97)
    assert np.array_equal(session.embed("x" * 97, truncate=True), session.embed("x" * 96))


def test_classifier_ranks_its_labels(tmp_path, cli):
    session, model = export_and_build(tmp_path, {"head": {"type": "classifier", "labels": ["no", "yes", "maybe"]}})
    probabilities = model(torch.tensor([encode_text(session, "short")])).softmax(-1)[0].tolist()
    ranked = session.classify("short")
    assert {entry["label"]: entry["score"] for entry in ranked} == pytest.approx(
        dict(zip(["no", "yes", "maybe"], probabilities, strict=True)), abs=1e-5
    )
    assert ranked[0]["score"] == max(entry["score"] for entry in ranked)
    assert cli("run", tmp_path, "--prompt", "short").out.startswith(f"{ranked[0]['label']}\t")


def test_tokens_are_labelled_and_masks_filled(tmp_path):
    session, model = export_and_build(tmp_path, {"causal": False, "head": {"type": "token_classifier", "labels": 3}})
    best = model(torch.tensor([encode_text(session, "short")])).argmax(-1)[0].tolist()
    assert [(entry["start"], entry["label"]) for entry in session.classify(TEXTS)[0]] == [
        (index, f"LABEL_{label_id}") for index, label_id in enumerate(best)
    ]

    session, model = export_and_build(tmp_path, {"causal": False, "head": "masked_lm"})
    probabilities = model(torch.tensor([encode_text(session, "ab[MASK]c")])).softmax(-1)[0, 2]
    candidates = session.classify("ab[MASK]c")
    assert (candidates[0]["position"], candidates[0]["score"]) == (
        2,
        pytest.approx(probabilities.max().item(), abs=1e-5),
    )
    with pytest.raises(BlockspecError, match="nothing to fill"):
        session.classify("abc")


def test_option_without_effect_is_refused(tmp_path, cli):
    export_and_build(tmp_path, {"head": "pooled"})
    result = cli("run", tmp_path, "--prompt", "short", "--temperature", 1)
    assert (result.code, "--temperature has no effect" in result.err) == (2, True)
