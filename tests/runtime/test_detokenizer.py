"""Incremental detokenising, against transformers' `decode` of the whole sequence."""

import random
import re

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from blockspec.runtime.detokenizer import CONTEXT_LENGTH, FORCE_BPE_CLEANUP, TextStream, Vocabulary

PIECES = ["a", "b", ".", ",", "?", "'", "s", "n", "t", "n't", "'s", "'re", "ve", "é", "猫"]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SPACED_PIECES = ["▁", "▁▁", *PIECES, *(f"▁{piece}" for piece in PIECES)]
CHARACTERS = "a é猫🙂▁\ufffd\n"
KINDS = ["byte_level", "byte_fallback", "metaspace", "wordpiece", "suffixed", "no_decoder"]


def build_tokenizer(kind):
    llama_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokens, decoder = {
        "byte_level": ([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ.", "aç", "Į«ç", "Į«"], decoders.ByteLevel()),
        "byte_fallback": ([*BYTE_TOKENS, *SPACED_PIECES], decoders.Sequence(llama_steps)),
        "metaspace": (SPACED_PIECES, decoders.Metaspace()),
        "wordpiece": ([*PIECES, *(f"##{piece}" for piece in PIECES)], decoders.WordPiece()),
        "suffixed": ([*PIECES, *(f"{piece}</w>" for piece in PIECES)], decoders.BPEDecoder()),
        "no_decoder": (PIECES, None),
    }[kind]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    is_bpe = kind in ("byte_level", "byte_fallback", "suffixed")
    tokenizer = Tokenizer(models.BPE(vocabulary, []) if is_bpe else models.WordLevel(vocabulary, "a"))
    if decoder:
        tokenizer.decoder = decoder
    if kind == "byte_level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_tokens(["<plain>"])
    tokenizer.add_special_tokens(["<special>"])
    return tokenizer


def draw_token_ids(rng, kind, tokenizer, count, allow_invalid):
    """Return ids of pieces, special and unassigned tokens, whole characters as bytes and, if allowed, stray bytes."""
    token_ids, has_bytes = [], kind.startswith("byte")
    for _ in range(count):
        if has_bytes and rng.random() < 0.5:
            character = rng.choice(CHARACTERS)
            token_ids += tokenizer.encode(character).ids if kind == "byte_level" else character.encode()
        elif kind != "byte_level" or allow_invalid:
            first_id = 256 if has_bytes and not (allow_invalid and rng.random() < 0.3) else 0
            token_ids.append(rng.randrange(first_id, tokenizer.get_vocab_size() + 1))
    return token_ids


def stream_text(vocabulary, token_ids, context=(), stop=()):
    stream, pieces = TextStream(vocabulary, context, stop), []
    for index, token_id in enumerate(token_ids):
        pieces.append(stream.decode_tokens([token_id], is_final=index == len(token_ids) - 1))
        if stream.is_stopped:
            break
    return "".join(pieces)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cleanup", [[], ["clean_up_tokenization_spaces"], ["clean_up_tokenization_spaces", "force"]])
def test_streamed_pieces_join_to_the_decoded_text(kind, cleanup):
    settings = {FORCE_BPE_CLEANUP if name == "force" else name: True for name in cleanup}
    tokenizer, rng = build_tokenizer(kind), random.Random(0)
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)
    vocabulary = Vocabulary(tokenizer, settings)
    for _ in range(150):
        token_ids = draw_token_ids(rng, kind, tokenizer, 20, allow_invalid=kind != "byte_fallback")
        expected = reference.decode(token_ids, skip_special_tokens=True)
        assert stream_text(vocabulary, token_ids) == expected
        start = rng.randrange(len(expected))
        stop = expected[start : start + 3]
        assert stream_text(vocabulary, token_ids, stop=[stop, "a-"]) == expected[: expected.index(stop)]


@pytest.mark.parametrize("kind", KINDS)
def test_prompt_and_continuation_join_to_the_decoded_text(kind):
    tokenizer, rng = build_tokenizer(kind), random.Random(1)
    vocabulary = Vocabulary(tokenizer, {})
    for _ in range(150):
        prompt = draw_token_ids(rng, kind, tokenizer, rng.randrange(12), allow_invalid=False)
        token_ids = draw_token_ids(rng, kind, tokenizer, 8, allow_invalid=kind != "byte_fallback")
        actual = tokenizer.decode(prompt) + stream_text(vocabulary, token_ids, prompt)
        assert actual == tokenizer.decode(prompt + token_ids)


def test_byte_fallback_keeps_every_complete_character():
    tokenizer, rng = build_tokenizer("byte_fallback"), random.Random(2)
    vocabulary, prompt = Vocabulary(tokenizer, {}), list("鬱鬱蔥".encode())
    assert stream_text(vocabulary, list("猫が好".encode()[:8]), prompt) == "猫が\ufffd\ufffd"
    assert stream_text(vocabulary, [*"猫が".encode()[:4], tokenizer.token_to_id("▁a")], prompt) == "猫\ufffd a"
    for _ in range(200):
        data = bytes(byte for byte in "".join(rng.choices(CHARACTERS, k=12)).encode() if rng.random() < 0.85)
        expected = re.sub("[\udc80-\udcff]", "\ufffd", data.decode(errors="surrogateescape"))
        assert stream_text(vocabulary, list(data), prompt) == expected


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_token_is_decoded_with_a_bounded_context(kind, monkeypatch):
    tokenizer, lengths = build_tokenizer(kind), []
    vocabulary = Vocabulary(tokenizer, {})
    join_tokens = vocabulary.join_tokens
    monkeypatch.setattr(vocabulary, "join_tokens", lambda tokens: lengths.append(len(tokens)) or join_tokens(tokens))
    token_ids = [*draw_token_ids(random.Random(3), kind, tokenizer, 500, allow_invalid=True), *[0xA0] * 500]
    stream_text(vocabulary, token_ids, context=token_ids)
    assert max(lengths) <= 4 * (CONTEXT_LENGTH + 1)
    assert len(lengths) <= 2 * (len(token_ids) + CONTEXT_LENGTH)
