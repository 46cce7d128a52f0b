import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from blockspec import BlockspecError
from blockspec.study import text
from blockspec.study.data import IGNORE_INDEX, BatchSampler, check_unchanged, open_corpus
from blockspec.study.recipe import Recipe


def create_sampler(data, vocab_size=256, masked=False, length=40, seed=0, **settings):
    recipe = Recipe(data=str(data), **settings)
    return BatchSampler(open_corpus(recipe, length, vocab_size, masked, {}), recipe, seed)


@pytest.fixture
def sequential_ids_file(tmp_path):
    """A token file in which each id equals its index."""
    np.save(tmp_path / "ids.npy", np.arange(2000))
    return tmp_path / "ids.npy"


def test_targets_are_next_tokens_and_exclude_the_held_out_split(sequential_ids_file):
    sampler = create_sampler(sequential_ids_file, 2000, batch=64)
    training_batches = [sampler.sample_training_batch(step) for step in range(200)]
    assert all((batch.targets == batch.inputs + 1).all() for batch in training_batches)
    assert (
        min(batch.inputs.min() for batch in training_batches),
        max(batch.targets.max() for batch in training_batches),
    ) == (0, 1799)
    held_out_ids = np.concatenate([batch.inputs for batch in sampler.iterate_held_out_batches()]).flatten()
    assert held_out_ids.min() == 1800 and len(set(held_out_ids)) == len(held_out_ids) == 160


def test_only_training_batches_depend_on_seed_and_step():
    first, same_seed, other_seed = (create_sampler("english", masked=True, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first.sample_training_batch(5), same_seed.sample_training_batch(5))
    assert not np.array_equal(first.sample_training_batch(5), other_seed.sample_training_batch(5))
    assert not np.array_equal(first.sample_training_batch(5), first.sample_training_batch(6))
    assert np.array_equal(next(first.iterate_held_out_batches()), next(other_seed.iterate_held_out_batches()))


def test_masking_uses_the_80_10_10_split(sequential_ids_file):
    inputs, targets = create_sampler(sequential_ids_file, 2001, masked=True, batch=2000).sample_training_batch(0)
    is_selected = targets != IGNORE_INDEX
    assert (is_selected.sum(axis=1) == 6).all()
    assert (inputs[is_selected] == 2000).mean() == pytest.approx(0.8, abs=0.015)
    assert (inputs[is_selected] == targets[is_selected]).mean() == pytest.approx(0.1, abs=0.015)
    assert (np.diff(np.where(is_selected, targets, inputs)) == 1).all()


@pytest.mark.parametrize("length", [34, 35])
def test_recall_scores_only_repeated_keys(length):
    for inputs, targets in zip(*create_sampler("recall", length=length).sample_training_batch(0), strict=True):
        value_by_key = {}
        for index in range(0, length, 2):
            assert targets[index] == value_by_key.get(inputs[index], IGNORE_INDEX)
            value_by_key[inputs[index]] = inputs[min(index + 1, length - 1)]
        assert len(inputs) == length and (targets[1::2] == IGNORE_INDEX).all() and (targets != IGNORE_INDEX).any()


@pytest.mark.parametrize("masked", [False, True])
def test_byte_tokenizer_ids_are_utf8_bytes(masked):
    tokenizer = text.parse_tokenizer(text.create_byte_tokenizer(masked))
    sample_text = "".join(map(chr, range(2100))) + " 字🙂\r\n"
    assert tokenizer.encode(sample_text).ids == list(sample_text.encode())
    assert tokenizer.decode(list(sample_text.encode())) == sample_text
    assert (tokenizer.encode("a[MASK]").ids == [97, 255]) == masked


def test_text_file_ids_are_independent_of_unicode_encoding(tmp_path):
    sample_text = "naïve 字 text\n" * 50
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "a.txt").write_bytes(sample_text.encode(encoding))
        assert create_sampler(tmp_path / "a.txt").ids.tobytes() == sample_text.encode()


def test_tokenization_does_not_truncate_or_split_words(tmp_path, monkeypatch):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "seven": 1, "eleven": 2, "<mask>": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("seven eleven\n" * 500)
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 50)
    sampler = create_sampler(tmp_path / "a.txt", 9, masked=True, tokenizer=str(tmp_path))
    assert sampler.ids.tolist() == [1, 2] * 500 and sampler.corpus.mask_token == 3


def test_english_text_has_no_duplicate_paragraphs():
    paragraphs = text.load_english_text().split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def test_bin_file_is_memory_mapped_and_modification_is_detected(tmp_path):
    np.arange(500, dtype=np.uint32).tofile(tmp_path / "a.bin")
    sampler = create_sampler(tmp_path / "a.bin", 500, token_dtype="uint32")
    assert isinstance(sampler.ids, np.memmap) and sampler.ids.tolist() == list(range(500))
    check_unchanged(sampler.corpus)
    with (tmp_path / "a.bin").open("r+b") as file:
        file.write(b"\1")
    with pytest.raises(BlockspecError, match="has changed"):
        check_unchanged(sampler.corpus)


@pytest.mark.parametrize(
    ("dtype", "vocab_size"),
    [("int32", 256), ("int64", 256), ("uint32", 50_257), (">i4", 1 << 16), ("int64", 100_000), ("uint16", 100_000)],
)
def test_bin_file_of_non_default_dtype_requires_token_dtype(tmp_path, dtype, vocab_size):
    expected = np.random.default_rng(0).integers(0, min(vocab_size, 50_000), 1000)
    expected.astype(dtype).tofile(tmp_path / "a.bin")
    with pytest.raises(BlockspecError, match="token_dtype"):
        create_sampler(tmp_path / "a.bin", vocab_size)
    if np.dtype(dtype).isnative:
        assert np.array_equal(create_sampler(tmp_path / "a.bin", vocab_size, token_dtype=dtype).ids, expected)


@pytest.mark.parametrize("dtype", ["uint8", "<u2", ">u2", "int32", ">i8", "uint64"])
@pytest.mark.parametrize("name", ["a.npy", "a.bin"])
def test_npy_header_sets_the_dtype_under_either_suffix(tmp_path, dtype, name):
    with (tmp_path / name).open("wb") as file:
        np.save(file, np.arange(200).astype(dtype))
    inputs, targets = create_sampler(tmp_path / name).sample_training_batch(0)
    assert (targets == inputs + 1).all()


def test_padded_bin_file_is_not_detected_as_a_wider_dtype(tmp_path):
    expected = np.tile([5, 6, 7, *[0] * 61], 20)
    expected.astype("uint16").tofile(tmp_path / "a.bin")
    assert np.array_equal(create_sampler(tmp_path / "a.bin").ids, expected)


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.txt", b"", {}, "has 0 tokens"),
        ("a.txt", b"fine\ncaf\xe9 " * 50, {}, "a.txt:2: this is not UTF-8"),
        ("a.txt", b"text " * 50, {"vocab_size": 100}, "need a vocab_size of 256"),
        ("a.txt", None, {}, "cannot read .*a.txt"),
        ("a.bin", b"odd", {}, "cannot be read as a token file"),
        ("a.bin", b"text " * 50, {"vocab_size": 50_257}, "ASCII.*token_dtype"),
        ("a.dat", np.arange(1, 200, dtype="uint16").tobytes(), {}, "text or raw token ids"),
        ("a.dat", np.arange(1, 200, dtype="int32").tobytes(), {}, "text or raw token ids"),
        ("a.npy", np.zeros((20, 20), int), {}, r"shape \[20, 20\], not one row"),
        ("a.npy", b"", {}, "cannot be read as a token file"),
        ("a.npy", np.arange(300), {}, "token id 299, but the model's vocab_size is 256"),
        ("a.npy", np.arange(-1, 200), {}, "token id -1"),
        ("a.npy", np.zeros(300), {}, "not one row of integers"),
        ("a.npy", np.array([{}] * 300), {}, "cannot be read as a token file"),
        ("a.npy", np.arange(256), {"masked": True}, "no id is free for the mask"),
    ],
)
def test_invalid_data_is_rejected(tmp_path, name, content, settings, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    elif content is not None:
        np.save(tmp_path / name, content)
    with pytest.raises(BlockspecError, match=message):
        create_sampler(tmp_path / name, **settings)
