"""No input to a Session is silently misread."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer

import blockspec
from blockspec import BlockspecError
from blockspec.model import open_model
from tests.tokenizer_files import build_word_level_files, join_words

LONG_TEXT = join_words(range(10, 50))


def export_session(output_directory, head):
    """As in the first release's exports, no setting is resolved and max_seq_length is stored as model_max_length."""
    files = build_word_level_files(model_max_length=12) | {"chat_template.jinja": "{{ messages[0].content }}"}
    assets = {name: (value if isinstance(value, str) else json.dumps(value)).encode() for name, value in files.items()}
    source = open_model("pre-norm", {"n_layers": 1, "max_positions": 32, "head": head})
    blockspec.export(replace(source, open_assets=lambda: assets), output_directory, verify=False)
    return blockspec.Session(output_directory, "cpu", threads=1)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return export_session(tmp_path_factory.mktemp("embedder"), "pooled")


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return export_session(tmp_path_factory.mktemp("generator"), "lm")


@pytest.mark.parametrize(
    ("user_input", "expected"),
    [
        ("w4 w5", [1, 4, 5, 2]),
        ("", [1, 2]),
        (("w4", "w5"), [1, 4, 2, 5, 2]),
        (["w4", "w5"], [[1, 4, 2], [1, 5, 2]]),
        ([["w4", "w5"], ("w6", "w7"), "w8"], [[1, 4, 2, 5, 2], [1, 6, 2, 7, 2], [1, 8, 2]]),
        (np.array([["w4", "w5"]]), [[1, 4, 2, 5, 2]]),
        ([{"role": "user", "content": "w4"}], [4]),
        ([[{"role": "user", "content": "w4"}]], [[4]]),
        (np.array([4, 5], np.uint8), [4, 5]),
        ([np.array([4, 5]), [6]], [[4, 5], [6]]),
        ([], []),
    ],
)
def test_tokenize_accepts_each_input_form(user_input, expected, embedder):
    assert embedder.tokenize(user_input) == expected


@pytest.mark.parametrize(
    ("user_input", "options", "message"),
    [
        ([True, False], {}, "token ids must be 64-bit integers, but the input has True"),
        ([np.True_], {}, "token ids must be 64-bit integers"),
        ([[4], [5.0]], {}, "row 1 has 5.0"),
        (np.array([1.5]), {}, "has 1.5"),
        ([1 << 70], {}, "64-bit"),
        ([[4], []], {}, "row 1 is empty"),
        (["w4", None], {}, "row 1 must be a string"),
        (["w4", [4]], {}, "row 1 is ids but row 0 is text"),
        ([["w4", "w5", "w6"]], {}, "row 0 must be a string or a pair of two strings"),
        ([{"text": "w4", "text_pair": "w5"}], {}, r"a pair of texts is a tuple, \(text, text\)"),
        (b"w4", {}, "got bytes"),
        (["w4", "\ud800"], {}, "row 1 is not valid Unicode"),
        (["w4", LONG_TEXT], {}, "row 1 has 42 tokens, but .*model_max_length is 12"),
        ([[4], [4] * 33], {}, "row 1 has 33 tokens, but the model's max_positions is 32"),
        ([4, 5], {"truncate": True}, "truncate applies to text"),
        ([4, 5], {"prompt_name": "query"}, "prompt_name applies to text"),
        ("w4", {"truncate": "no"}, "truncate must be True or False"),
        ("w4", {"truncate": 8}, "truncate must be True or False"),
        ("w4", {"prompt_name": "query"}, "prompt_name is 'query', but"),
        ("w4", {"dimensions": 0}, "dimensions must be a positive integer"),
        ("w4", {"dimensions": 129}, "has only 128"),
        ("w4", {"max_length": True}, "max_length must be a positive integer"),
        ("w4", {"max_length": 33}, "max_positions is 32"),
        ("w4 w5", {"max_length": 1, "truncate": True}, "max_length is 1"),
        ("w4 w5", {"max_length": 2, "truncate": False}, "max_length is 2"),
    ],
)
def test_embed_refuses_invalid_input(user_input, options, message, embedder):
    with pytest.raises(BlockspecError, match=message):
        embedder.embed(user_input, **options)


@pytest.mark.parametrize("method_name", ["generate", "stream"])
@pytest.mark.parametrize(
    ("user_input", "options", "message"),
    [
        ([4, 5], {"chat": True}, "chat=True applies to text, not to token ids"),
        ([["w4", "w5"]], {"chat": True}, "row 0 is a pair"),
        ("w4", {"chat": "no"}, "chat must be True or False"),
        ("w4", {"tools": []}, "tools applies only to a chat"),
        ([4], {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs applies only to a chat"),
        (("w4", "w5"), {}, "pass a batch as a list"),
        ([], {}, "empty"),
        (["w4", ""], {}, "row 1 is empty"),
        (["w4", ""], {"chat": True}, "row 1 is empty"),
        (["w4", LONG_TEXT], {}, "row 1 has 42 tokens, but the model's max_positions is 32"),
        ("w4", {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_generation_refuses_invalid_input_when_called(method_name, user_input, options, message, generator):
    with pytest.raises(BlockspecError, match=message):
        getattr(generator, method_name)(user_input, **options)


def test_model_max_length_does_not_limit_a_prompt(generator):
    assert generator.tokenize(join_words(range(10, 30))) == [1, *range(10, 30), 2]


def test_tokenize_refuses_an_option_of_another_head(embedder, generator):
    with pytest.raises(BlockspecError, match="unknown option 'truncate'"):
        generator.tokenize("w4", truncate=True)
    with pytest.raises(BlockspecError, match="unknown option 'chat'"):
        embedder.tokenize("w4", chat=True)


@pytest.mark.parametrize("token_ids", [[[True, False]], [[4.5, 5.0]], [["4"]], [[4, None]]])
@pytest.mark.parametrize("attention_mask", [None, "ones"])
def test_run_refuses_ids_that_are_not_integers(token_ids, attention_mask, embedder):
    with pytest.raises(BlockspecError, match="input_ids must be integers"):
        embedder.run(token_ids, attention_mask and np.ones(np.shape(token_ids), int))


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "2"])
def test_invalid_threads_are_refused(threads, tmp_path):
    with pytest.raises(BlockspecError, match="threads must be a positive integer"):
        blockspec.Session(tmp_path, "cpu", threads)


def test_concurrent_calls_each_truncate_to_their_own_length(embedder):
    lengths = list(range(3, 33)) * 10
    with ThreadPoolExecutor(4) as pool:
        rows = pool.map(lambda length: embedder.tokenize(LONG_TEXT, truncate=True, max_length=length), lengths)
    assert list(map(len, rows)) == lengths


@pytest.mark.parametrize("word_counts", [(400, 400), (400, 401), (401, 400)])
def test_truncating_two_long_texts_gives_the_librarys_ids_with_linear_overflow(word_counts, embedder):
    pair = tuple(join_words(4 + index % 50 for index in range(word_count)) for word_count in word_counts)
    reference = Tokenizer.from_buffer(embedder.text.assets["tokenizer.json"])
    reference.enable_truncation(12)
    (actual,), expected = embedder.text.encode([pair], truncate_to=12), reference.encode(*pair)
    assert (actual.ids, actual.offsets) == (expected.ids, expected.offsets)
    assert len(actual.overflowing) < len(expected.overflowing) / 4


def test_token_results_of_a_pair_name_their_sequence(tmp_path):
    session = export_session(tmp_path, {"type": "token_classifier", "labels": 3})
    inputs = [("w4 w5", "w6"), ("w4", ""), ("", "w6"), (LONG_TEXT, "w7 w8"), "w4"]
    *pair_results, single_result = session.classify(inputs, truncate=True)
    assert [[token["sequence"] for token in result] for result in pair_results] == [
        [0, 0, 1],
        [0],
        [1],
        [0] * 7 + [1] * 2,
    ]
    for pair, result in zip(inputs, pair_results, strict=False):
        assert all(pair[token["sequence"]][token["start"] : token["end"]] == token["token"] for token in result)
    assert list(single_result[0]) == ["token", "start", "end", "label", "score"]
