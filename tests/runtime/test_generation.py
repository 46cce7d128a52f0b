import numpy as np
import pytest
import torch

import blockspec
from blockspec import BlockspecError
from blockspec.runtime import generation
from blockspec.runtime.decoding import DecodingState
from blockspec.runtime.drafting import Drafter
from blockspec.runtime.request import Request
from blockspec.runtime.sampling import Sampler
from blockspec.spec.generation import GenerationOptions
from tests.support import create_random_source

PROMPTS = [[5, 6, 7, 8, 5, 6, 7, 8, 5, 6], [9], [3, 1, 4, 1, 5]]
LONG_ROPE = {"type": "longrope", "original_positions": 12, "short_factors": [1] * 16, "long_factors": [4] * 16}
VARIANTS = {
    "plain": {},
    "windowed": {"attention.window": 4, "attention.kv_heads": 2},
    "unfused": {"attention.head_dim": 12, "position": "alibi"},
    "longrope": {"position.scaling": LONG_ROPE},
    "encoder-decoder": {"encoder.n_layers": 1},
    "mixture": {"ffn.experts": {"count": 8, "active": 2}},
}


def generate_greedy(model, prompt, count):
    """Return `count` greedy ids from `model`, without a cache."""
    ids = [0] if model.plan.encoder else list(prompt)
    for _ in range(count):
        row = torch.tensor([ids])
        logits = model(torch.tensor([prompt]), decoder_input_ids=row) if model.plan.encoder else model(row)
        ids.append(int(logits[0, -1].argmax()))
    return ids[-count:]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    blockspec.export(create_random_source("pre-norm", {"n_layers": 2, "max_positions": 64}), directory, verify=False)
    return blockspec.Session(directory, "cpu", threads=1)


@pytest.mark.parametrize("target", ["cpu", "portable", "cuda"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_ids_match_the_module_with_batching_and_drafts(variant, target, tmp_path, monkeypatch):
    """Under LongRoPE, the rows pass the switch at different steps."""
    monkeypatch.setitem(generation.PREFILL_CHUNK_SIZES, "cpu", 4)
    source = create_random_source("pre-norm", {"n_layers": 2, "vocab_size": 12} | VARIANTS[variant])
    blockspec.export(source, tmp_path, target=target, dtype="fp32", verify=False)
    session, model = blockspec.Session(tmp_path, "cpu", threads=1), blockspec.build(source)
    expected = [generate_greedy(model, prompt, 24) for prompt in PROMPTS]
    for draft in (True, False):
        assert session.generate(PROMPTS, 24, draft=draft) == expected
        assert [session.generate(prompt, 24, draft=draft) for prompt in PROMPTS] == expected


def test_drafts_reduce_calls_on_repeated_text(session, monkeypatch):
    calls, feed = [], DecodingState.feed_tokens
    monkeypatch.setattr(
        DecodingState, "feed_tokens", lambda *arguments, **options: calls.append(1) or feed(*arguments, **options)
    )
    monkeypatch.setattr(Request, "select_token", lambda _, logits: 7)
    assert session.generate([7, 7, 7], 50) == [7] * 50
    assert len(calls) < 15


def test_drafter_copies_matches_and_stops_after_rejections():
    drafter = Drafter([*range(40), 99, *range(10)])
    assert drafter.propose_draft(3) == [10, 11, 12]
    assert Drafter(range(20)).propose_draft(8) == []
    for unseen_id in range(100, 160):  # 0 and 1 keep recurring, but never with the same continuation
        drafter.append_tokens([0, 1, unseen_id])
    drafter.append_tokens([0, 1])
    assert drafter.propose_draft(8) == []


@pytest.mark.parametrize("edited_ids", [[77, 21], [77, 78, 20, 21], [21]], ids=["replaced", "inserted", "deleted"])
def test_drafter_resumes_a_copy_after_an_edit(edited_ids):
    """21 also occurs later, which would otherwise be the index to copy from."""
    drafter = Drafter([*range(40), 21, 99])
    drafter.append_tokens([*range(20), *edited_ids])
    assert drafter.propose_draft(4) == [22, 23, 24, 25]


def test_draft_ends_before_a_stop_token():
    prompt = [*range(40), *range(20)]
    assert Drafter(prompt).propose_draft(6) == [20, 21, 22, 23, 24, 25]
    assert Drafter(prompt, stop_tokens={23}).propose_draft(6) == [20, 21, 22]


def test_rows_stop_independently_and_can_reach_max_positions(session):
    unstopped = session.generate(PROMPTS, 54)
    stop = unstopped[0][3]
    assert session.generate(PROMPTS, 54, stop_tokens=[stop]) == [
        row[: row.index(stop) + 1] if stop in row else row for row in unstopped
    ]
    assert session.generate(PROMPTS[0]) == unstopped[0]  # by default, as many as fit
    assert session.generate(PROMPTS[0], 0) == []


def test_streams_can_be_interleaved_and_abandoned(session):
    expected = session.generate(PROMPTS, 10)
    next(session.stream(PROMPTS[2], 10))
    pairs = list(zip(session.stream(PROMPTS[0], 10), session.stream(PROMPTS[1], 10), strict=True))
    assert [list(tokens) for tokens in zip(*pairs, strict=True)] == expected[:2]
    assert [token for row, token in session.stream(PROMPTS, 10) if row == 2] == expected[2]


def test_sampling_is_seeded(session):
    samples = [session.generate(PROMPTS, 12, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert session.generate(PROMPTS, 12, top_k=1) == session.generate(PROMPTS, 12)


@pytest.mark.parametrize(
    ("options", "probabilities"),
    [
        ({"temperature": 1}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, np.array([0.0225, 0.25, 0.0025, 0.09]) / 0.365),
        ({"top_k": 2}, [0, 0.625, 0, 0.375]),
        ({"top_p": 0.9}, np.array([0.15, 0.5, 0, 0.3]) / 0.95),
    ],
)
def test_samples_follow_the_distribution(options, probabilities):
    sampler, logits = Sampler(GenerationOptions(**options, do_sample=True, seed=0)), np.log([0.15, 0.5, 0.05, 0.3])
    samples = [sampler.select_token(logits) for _ in range(20_000)]
    assert np.bincount(samples, minlength=4) / len(samples) == pytest.approx(probabilities, abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda session: session.generate([]), "empty"),
        (lambda session: session.generate([[1], []]), "empty"),
        (lambda session: session.generate([1, 256]), "0 to 255"),
        (lambda session: session.generate([1.5]), "integer"),
        (lambda session: session.generate([1] * 65), "max_positions"),
        (lambda session: session.generate([1] * 60, 10), "max_positions"),
        (lambda session: session.generate([1], temperature=-1), "temperature"),
        (lambda session: session.generate([1], num_beams=4), "num_beams"),
        (lambda session: session.generate([1], stop_tokens=["\n"]), "token ids"),
        (lambda session: session.generate("text"), "no tokenizer"),
        (lambda session: session.embed([[1]]), "pooled"),
        (lambda session: session.run([[1, -1]]), "0 to 255"),
        (lambda session: session.run([[1, 2], [3]]), "equally long"),
        (lambda session: session.run([[1, 2]], [[1]]), "attention_mask"),
        (lambda session: session.run([[1, 2]], position_ids=[[0, 1]]), "--inputs position_ids"),
    ],
)
def test_bad_input_is_refused(call, message, session):
    with pytest.raises(BlockspecError, match=message):
        call(session)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_nan_raises_and_does_not_affect_the_next_call(target, tmp_path):
    blockspec.export("pre-norm", tmp_path, target=target, dtype="fp32", verify=False)
    session = blockspec.Session(tmp_path, "cpu", threads=1)
    expected = session.generate([1, 2, 3], 4)
    cache = session.generator._idle_decodings[0].cache
    stream = session.stream([1, 2, 3], 4)
    next(stream)
    for value in cache.values():
        value.update_inplace(np.full(value.shape(), np.nan, np.float32))
    with pytest.raises(BlockspecError, match="not finite"):
        list(stream)
    assert session.generate([1, 2, 3], 4) == expected
