"""A checkpoint's generation settings and a call's options, against transformers' `generate`."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import blockspec
from blockspec import BlockspecError
from blockspec.model import open_model
from blockspec.runtime import generator
from blockspec.runtime.decoding import DecodingState
from blockspec.runtime.generation_config import GenerationConfig
from blockspec.runtime.request import Request
from blockspec.runtime.sampling import Sampler
from blockspec.spec.generation import IGNORED_KEYS, KNOWN_KEYS
from blockspec_onnx import shortlist
from tests.hub.tiny import write_tiny_model
from tests.support import create_random_source

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length constraints")

VOCAB_SIZE, EOS_ID, NEW_TOKEN_COUNT = 16, 2, 14
PROMPTS = [[5, 6, 7, 8, 5, 6, 7, 8, 5, 6], [9], [3, 15, 4, 15, 5]]
TOKENS = ["<s>", "<pad>", "</s>", "<end>", "a", "b", "c", "d", "e", "f", "ab", "cd", "ef", "Ġ", "Ġa", "bc"]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def build_tokenizer():
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(TOKENS[:4])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE)


def export_session(model, output_directory, **options):
    blockspec.export(model, output_directory, dtype="fp32", verify=False, **options)
    return blockspec.Session(output_directory, "cpu", threads=1)


def write_checkpoint(family, directory, **changes):
    model = write_tiny_model(family, directory, vocab_size=VOCAB_SIZE, **changes)
    build_tokenizer().save_pretrained(directory)
    return model


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def generate_expected(model, prompt, **settings):
    """Return the new ids from transformers' greedy search on `prompt` alone."""
    input_ids = torch.tensor([prompt])
    settings = {"max_new_tokens": NEW_TOKEN_COUNT, "do_sample": False, "num_beams": 1} | settings
    output = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **settings)
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def set_checkpoint_settings(monkeypatch, session, **settings):
    """Act as if the export's generation_config.json also held `settings`."""
    config = session.generator.config
    monkeypatch.setattr(config, "settings", config.settings | json.loads(json.dumps(settings)))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each family's transformers model, with a cpu export (shortlist) and a cuda export (decode.onnx)."""
    changes = {"llama": {}, "bart": {"decoder_layers": 1}, "phi3": {"original_max_position_embeddings": 12}}
    result = {}
    for family in changes:
        root = tmp_path_factory.mktemp(family)
        model = write_checkpoint(family, root / "model", **changes[family])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shortlist, "MIN_SHORTLIST_WEIGHTS", 0)
            patch.setattr(shortlist, "MAX_SHORTLIST_DIVISOR", 1)
            sessions = [export_session(root / "model", root / target, target=target) for target in ("cpu", "cuda")]
        assert "best_only" in sessions[0].engine.optional_input_names
        result[family] = SimpleNamespace(model=model, sessions=sessions, directory=root / "model")
    return result


@pytest.fixture
def llama(checkpoints):
    return checkpoints["llama"]


def build_settings(baseline):
    """Return named groups of settings, each of which changes `baseline`, a row of plain greedy output."""
    early_stop = {"eos_token_id": [EOS_ID, baseline[1]]}
    return {
        "repetition_penalty": {"repetition_penalty": 1.8},
        "repetition_reward": {"repetition_penalty": 0.3},
        "encoder_repetition_penalty": {"encoder_repetition_penalty": 4.0},
        "no_repeat_unigram": {"no_repeat_ngram_size": 1, "eos_token_id": None},
        "no_repeat_trigram": {"no_repeat_ngram_size": 3, "sequence_bias": [[[6], 9.0], [[6, 7], 19.0]]},
        "encoder_no_repeat_ngram": {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[6], 9.0], [[7], 9.0]]},
        "bad_words": {"bad_words_ids": [[EOS_ID], baseline[:2], baseline[1:4], baseline[-1:]]},
        "sequence_bias": {"sequence_bias": [[[7], 1.0], [[baseline[0], 4], 9.0], [[4, 5, 6], -2.0], [[7], 0.5]]},
        "min_length": {"min_length": 13} | early_stop,
        "min_new_tokens": {"min_new_tokens": 5, "min_length": 40} | early_stop,
        "forced": {"forced_bos_token_id": 11, "forced_eos_token_id": [12, 3], "begin_suppress_tokens": baseline[:2]},
        "decay": {"exponential_decay_length_penalty": [2, 1.5], "min_new_tokens": 5},
        "clamped_decay": {"exponential_decay_length_penalty": [1, 1.6], "min_new_tokens": 9}
        | {"remove_invalid_values": True},
        "suppressed": {"suppress_tokens": [baseline[2], 999], "begin_suppress_tokens": baseline[:1]},
        "ordered": {"sequence_bias": [[[5], 3.0]], "repetition_penalty": 1.5, "encoder_repetition_penalty": 1.3}
        | {"no_repeat_ngram_size": 2, "forced_eos_token_id": EOS_ID, "min_length": 40},
    }


@pytest.mark.parametrize("family", ["llama", "bart"])
@pytest.mark.parametrize("name", build_settings([0, 0, 0]))
def test_greedy_ids_match_transformers(name, family, checkpoints, monkeypatch):
    model, sessions = checkpoints[family].model, checkpoints[family].sessions
    baselines = sessions[0].generate(PROMPTS, NEW_TOKEN_COUNT)
    settings = build_settings(sessions[0].generate(PROMPTS[0], NEW_TOKEN_COUNT, stop_tokens=()))[name]
    expected = [generate_expected(model, prompt, **settings) for prompt in PROMPTS]
    assert expected != baselines
    for session in sessions:
        set_checkpoint_settings(monkeypatch, session, **settings)
        for draft in (True, False):
            assert session.generate(PROMPTS, NEW_TOKEN_COUNT, draft=draft) == expected
        assert [session.generate(prompt, NEW_TOKEN_COUNT) for prompt in PROMPTS] == expected
        disabled = dict.fromkeys(settings) | {"eos_token_id": EOS_ID}
        assert session.generate(PROMPTS, NEW_TOKEN_COUNT, **disabled) == baselines


@pytest.mark.parametrize("name", ["ordered", "forced", "no_repeat_trigram"])
def test_drafts_of_any_quality_leave_the_result_unchanged(name, llama, monkeypatch):
    """Each draft is the correct continuation with one error, so that processors act at accepted positions."""
    session, random = llama.sessions[0], np.random.default_rng(0)
    settings = build_settings(session.generate(PROMPTS[0], NEW_TOKEN_COUNT, stop_tokens=()))[name]
    expected = [generate_expected(llama.model, prompt, **settings) for prompt in PROMPTS]
    sequences = {prompt[0]: prompt + new_ids for prompt, new_ids in zip(PROMPTS, expected, strict=True)}

    def propose_draft(request, max_count):
        draft = sequences[request.tokens[0]][len(request.tokens) : -1][:max_count]
        error_index = random.integers(2 * len(draft) + 1)
        return [(token_id + (index == error_index)) % VOCAB_SIZE for index, token_id in enumerate(draft)]

    monkeypatch.setattr(Request, "propose_draft", propose_draft)
    for _ in range(5):
        assert session.generate(PROMPTS, NEW_TOKEN_COUNT, **settings) == expected


def test_processors_keep_their_history_across_the_longrope_switch(checkpoints):
    model, settings = checkpoints["phi3"].model, {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2}
    expected = [generate_expected(model, prompt, use_cache=False, min_length=40, **settings) for prompt in PROMPTS]
    for session in checkpoints["phi3"].sessions:
        assert session.generate(PROMPTS, NEW_TOKEN_COUNT, min_length=40, **settings) == expected


def test_shortlist_is_used_at_steps_without_an_active_processor(llama, monkeypatch):
    flags, feed = [], DecodingState.feed_tokens

    def record_feed(*arguments, **options):
        flags.append(options["best_only"])
        return feed(*arguments, **options)

    monkeypatch.setattr(DecodingState, "feed_tokens", record_feed)
    options = {"min_new_tokens": 2, "forced_eos_token_id": EOS_ID, "bad_words_ids": [[0, 0, 0]], "draft": False}
    llama.sessions[0].generate(PROMPTS[0], 6, **options)
    assert flags == [False, False, True, True, True, False]


@pytest.mark.parametrize("family", ["llama", "bart"])
@pytest.mark.parametrize("limit", [{"max_length": 15}, {"max_new_tokens": 4, "max_length": 15}])
def test_checkpoint_length_limit_is_the_default_per_row(limit, family, checkpoints, monkeypatch):
    settings = {"max_new_tokens": None, "min_length": 40, "forced_eos_token_id": 3} | limit
    expected = [generate_expected(checkpoints[family].model, prompt, **settings) for prompt in PROMPTS]
    for session in checkpoints[family].sessions:
        set_checkpoint_settings(monkeypatch, session, **settings)
        assert session.generate(PROMPTS) == expected
        assert [len(row) for row in session.generate(PROMPTS, 20)] == [20] * 3
        assert len(session.generate([9], max_length=8)) == 7
    assert len(session.generate([5] * 20)) > 1  # the prompt is past a decoder's max_length


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_cache_grows_up_to_a_large_default_limit(family, checkpoints, monkeypatch):
    for session in checkpoints[family].sessions:
        with monkeypatch.context() as patch:
            set_checkpoint_settings(patch, session, max_length=10**6, min_length=10**6, repetition_penalty=1.1)
            expected = [session.generate(prompt) for prompt in PROMPTS]
            patch.setattr(generator, "INITIAL_RESERVATION", 3)
            patch.setattr(generator, "CAPACITY_STEP", 1)
            next(session.stream(PROMPTS))
            assert session.generator._idle_decodings[-1].capacity <= 13
            assert session.generate(PROMPTS) == expected
        assert len(expected[1]) == session.interface.stack.max_positions - 1


@pytest.mark.parametrize(
    ("config", "generation_config"),
    [
        ({"no_repeat_ngram_size": 1, "forced_eos_token_id": 3, "force_bos_token_to_be_generated": True}, None),
        ({"no_repeat_ngram_size": 1, "forced_eos_token_id": 3, "forced_bos_token_id": 4}, {"bos_token_id": 5}),
        ({}, {"decoder_start_token_id": 4, "repetition_penalty": 3.0, "num_beams": 4, "renormalize_logits": True}),
    ],
    ids=["legacy keys apply", "legacy keys are superseded", "beams are ignored"],
)
def test_settings_come_from_the_file_that_transformers_reads(config, generation_config, checkpoints, tmp_path):
    directory = shutil.copytree(checkpoints["bart"].directory, tmp_path / "model")
    update_json(directory / "config.json", **config)
    (directory / "generation_config.json").unlink()
    if generation_config:
        (directory / "generation_config.json").write_text(json.dumps(generation_config))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    actual = export_session(directory, tmp_path / "export").generate(PROMPTS, NEW_TOKEN_COUNT)
    assert actual == [generate_expected(model, prompt) for prompt in PROMPTS]


def test_every_key_of_transformers_is_classified():
    assert {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")} == KNOWN_KEYS


def test_unsupported_and_invalid_keys_block_only_generation(llama, tmp_path, cli):
    directory = shutil.copytree(llama.directory, tmp_path / "model")
    settings = {"future_penalty": 2, "guidance_scale": 1.5, "repetition_penalty": "high"}
    update_json(directory / "generation_config.json", top_k=-1, token_healing=False, chat_format="raw", **settings)
    assert cli("show", directory).code == 0
    session, overrides = export_session(directory, tmp_path / "export"), {}
    assert session.run([[4, 5]]).shape == (1, 2, VOCAB_SIZE)
    for name in settings:
        with pytest.raises(BlockspecError, match=f"generation_config.json.*{name}.*[Pp]ass .*{name}"):
            session.stream([4, 5], **overrides)
        overrides[name] = None
    assert session.generate([4, 5], 4, **overrides) == llama.sessions[0].generate([4, 5], 4)
    with pytest.raises(BlockspecError, match="top_k=-1"):
        session.generate([4, 5], 4, temperature=1, **overrides)

    arguments = ["run", tmp_path / "export", "--ids", "4,5", "--max-new-tokens", 4, "--json"]
    for name, value in zip(settings, ("null", "null", "VALUE"), strict=True):
        result = cli(*arguments)
        assert result.code == 2 and f"--with {name}={value}" in result.err
        arguments += ["--with", f"{name}=null"]
    assert json.loads(cli(*arguments).out) == llama.sessions[0].generate([[4, 5]], 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.1},
        {"typical_p": 0.3},
        {"top_h": 0.5},
        {"epsilon_cutoff": 0.003},
        {"epsilon_cutoff": 0.99},
        {"eta_cutoff": 0.02},
        {"top_k": 10**6, "min_p": 1.0},
        {"temperature": 2.0, "top_h": 0.95, "top_k": 70, "top_p": 0.97, "min_p": 0.05, "typical_p": 0.9}
        | {"epsilon_cutoff": 0.012, "eta_cutoff": 0.3},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_sampling_distributions_match_transformers(settings, llama):
    logits = np.random.default_rng(0).normal(0, 2, (20, 300)).astype(np.float32)
    logits[:, ::7] = -np.inf
    config = transformers.GenerationConfig(do_sample=True, **settings)
    expected = llama.model._get_logits_processor(config, device="cpu")(None, torch.tensor(logits)).softmax(-1).numpy()
    assets = {"generation_config.json": json.dumps(settings).encode()}
    sampler = Sampler(GenerationConfig(assets).resolve_options({"do_sample": True}, 300))
    for row_logits, row_expected in zip(logits, expected, strict=True):
        token_ids, weights = sampler.compute_distribution(row_logits)
        assert token_ids.tolist() == np.flatnonzero(row_expected).tolist()
        assert weights / weights.sum() == pytest.approx(row_expected[token_ids], rel=1e-4)


def test_checkpoint_sampling_defaults_apply_only_when_sampling(llama, monkeypatch):
    for session in llama.sessions:
        greedy = session.generate(PROMPTS, 12)
        explicit = session.generate(PROMPTS, 12, temperature=3, top_k=4, seed=0)
        unfiltered = session.generate(PROMPTS, 12, temperature=3, seed=0)
        assert greedy != explicit != unfiltered
        set_checkpoint_settings(monkeypatch, session, do_sample=True, temperature=3, top_k=4)
        assert session.generate(PROMPTS, 12, seed=0, temperature=None) == greedy
        assert session.generate(PROMPTS, 12, do_sample=False, top_p=0.9) == greedy
        for options in ({"do_sample": True}, {"temperature": 3, "top_k": None}, {"min_p": 0}):
            assert session.generate(PROMPTS, 12, seed=0, **options) == explicit
        assert session.generate(PROMPTS, 12, seed=0, top_k=0) == unfiltered


def test_sampled_row_is_independent_of_its_batch(llama):
    session, options = llama.sessions[0], {"temperature": 2, "seed": 3, "min_new_tokens": 12, "suppress_tokens": [5]}
    *rows, repeated = session.generate([*PROMPTS, PROMPTS[0]], 12, **options)
    assert rows == [session.generate(prompt, 12, **options) for prompt in PROMPTS]
    assert repeated != rows[0]
    assert not {5, EOS_ID} & set(np.ravel(rows))


def test_extreme_temperatures_are_greedy_or_uniform(llama):
    session = llama.sessions[0]
    for options in ({"temperature": 1e-46}, {"temperature": 1e-30}, {"temperature": 1e46, "top_k": 1}):
        assert session.generate(PROMPTS, 12, **options) == session.generate(PROMPTS, 12)
    rows = session.generate([[4]] * 8, 40, temperature=1e46, seed=0, stop_tokens=())
    assert np.bincount(np.ravel(rows), minlength=VOCAB_SIZE).min() > 8


def test_stop_strings_match_transformers(llama, monkeypatch):
    """The strings are sliced from the prompt and the output at any character, special tokens included."""
    session, tokenizer, random = llama.sessions[0], build_tokenizer(), np.random.default_rng(0)
    options = {"no_repeat_ngram_size": 2, "min_new_tokens": NEW_TOKEN_COUNT}
    text, lengths = tokenizer.decode(PROMPTS[2] + session.generate(PROMPTS[2], NEW_TOKEN_COUNT, **options)), set()
    for start in range(len(text) - 1):
        strings = [text[start : start + random.integers(2, 6)], "ffff"]
        expected = generate_expected(llama.model, PROMPTS[2], stop_strings=strings, tokenizer=tokenizer, **options)
        set_checkpoint_settings(monkeypatch, session, stop_strings=strings)
        assert session.generate(PROMPTS[2], NEW_TOKEN_COUNT, **options) == expected
        lengths.add(len(expected))
    assert len(lengths) > 5


def test_stop_excludes_the_match_and_stop_strings_include_it(llama, monkeypatch):
    session, options = llama.sessions[0], {"no_repeat_ngram_size": 2, "suppress_tokens": range(4)}
    text = session.generate("abc", 20, **options)
    string = text[5:8]
    set_checkpoint_settings(monkeypatch, session, stop_strings=string)
    stopped_text = session.generate("abc", 20, **options)
    assert string in stopped_text and text.startswith(stopped_text) and len(stopped_text) < len(text)
    assert session.generate("abc", 20, stop=[], **options) == text
    assert "".join(session.stream("abc", 20, stop=string, **options)) == text[: text.index(string)]


def test_max_time_stops_after_one_token(llama):
    assert llama.sessions[0].generate(PROMPTS, 9, max_time=0) == llama.sessions[0].generate(PROMPTS, 1)


def test_chat_also_stops_at_the_tokenizers_eos(llama, monkeypatch):
    session, options = llama.sessions[0], {"sequence_bias": {(4,): 20.0, (4, EOS_ID): 40.0}}
    set_checkpoint_settings(monkeypatch, session, eos_token_id=3)
    assert session.generate("b", 6, **options) == "aaa"
    assert session.generate("b", 6, chat=True, **options) == "a"
    assert session.generate("b", 6, chat=True, stop_tokens=[3], **options) == "aaa"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_new_tokens", [float("nan"), 2.5, 3.0, "3", True, -1, [3], 10**30]),
        ("max_length", [2, 1.5]),
        ("temperature", [-1, float("nan"), float("inf"), 10**400, "1", True, 1j]),
        ("top_k", [1.5, -1, True, "3"]),
        ("top_p", [0, 1.1, float("nan")]),
        ("min_p", [-0.1, 2]),
        ("seed", [-1, 1.5, "0", True]),
        ("stop_tokens", [[VOCAB_SIZE], [-1], ["\n"], "", [1.0], [True], 1.5, b"\x01", {1: 2}]),
        ("stop", ["", [""], [1], 1, b"a", "\ud800"]),
        ("draft", ["no", 0]),
        ("do_sample", ["false"]),
        ("repetition_penalty", [0, -1, float("nan")]),
        ("no_repeat_ngram_size", [-1, 2.0]),
        ("bad_words_ids", [[1], [[]], [[VOCAB_SIZE]]]),
        ("sequence_bias", [[[[1], float("nan")]], [[[1], float("inf")]], [[1, 2.0]], {1: 2.0}]),
        ("suppress_tokens", [[VOCAB_SIZE]]),
        ("exponential_decay_length_penalty", [1.5, [1], [1.5, 2]]),
        ("num_beams", [2]),
        ("num_return_sequences", [2]),
        ("return_dict_in_generate", [True]),
        ("guidance_scale", [2.0]),
        ("temprature", [1, None]),
    ],
)
def test_invalid_option_is_refused_when_stream_is_called(name, values, llama):
    for value in values:
        with pytest.raises(BlockspecError, match=name):
            llama.sessions[0].stream([4, 5], **{name: value})


def test_every_inert_key_is_accepted_as_an_option(llama):
    session = llama.sessions[0]
    expected = session.generate(PROMPTS, 6)
    options = {"pad_token_id": 1, "use_cache": False, "num_return_sequences": 1, "length_penalty": 2.0}
    assert session.generate(PROMPTS, 6, output_scores=False, **options) == expected
    assert session.generate(PROMPTS, 6, **dict.fromkeys(IGNORED_KEYS)) == expected


def test_options_may_be_numpy_values(llama):
    session = llama.sessions[0]
    expected = session.generate([4], 6, top_k=3, temperature=2, seed=1, stop_tokens=7)
    options = {"top_k": np.int32(3), "temperature": np.float32(2), "seed": np.uint8(1)}
    for stop_tokens in (np.array([7]), {np.int64(7)}, torch.tensor([7])):
        assert session.generate([4], np.int64(6), stop_tokens=stop_tokens, **options) == expected


def test_banning_every_token_is_an_error_when_sampling(llama):
    with pytest.raises(BlockspecError, match="ban every token"):
        llama.sessions[0].generate([4], temperature=1, suppress_tokens=range(VOCAB_SIZE))


def test_stop_strings_need_a_tokenizer(tmp_path):
    source = replace(create_random_source("pre-norm", {"n_layers": 1}), open_assets=dict)
    with pytest.raises(BlockspecError, match="need a tokenizer"):
        export_session(source, tmp_path).stream([1], stop="a")


def test_settings_survive_saving_in_hugging_face_format(llama, tmp_path):
    directory = shutil.copytree(llama.directory, tmp_path / "model")
    update_json(directory / "generation_config.json", repetition_penalty=1.3, bad_words_ids=[[4, 5]])
    blockspec.save(blockspec.build(directory), tmp_path / "saved", format="hf")
    saved = json.loads(open_model(tmp_path / "saved").open_assets()["generation_config.json"])
    assert (saved["repetition_penalty"], saved["bad_words_ids"]) == (1.3, [[4, 5]])
