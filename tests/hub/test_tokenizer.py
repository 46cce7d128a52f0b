"""A checkpoint's tokenizer files give the ids that AutoTokenizer gives, and every key is applied, inert or refused."""

import subprocess
import sys

import pytest
import sentencepiece
from transformers import AutoTokenizer

import blockspec
from blockspec import BlockspecError
from blockspec.model import open_model
from blockspec.runtime.text import TextProcessor
from tests.hub import tiny
from tests.hub.oracle import generate_greedy
from tests.tokenizer_files import (
    WORDPIECES,
    build_byte_level_files,
    build_unigram_files,
    build_word_level_files,
    build_wordpiece_files,
    write_files,
)

TEXTS = [
    "The cats [MASK] café.",
    "the cat <extra_id_0> the  cat ",
    " the <mask> cat</s><|endoftext|> dog 中中 e\N{COMBINING ACUTE ACCENT}",
    "the <new> cat<image>",
]
PAIR = ("the cat the cat the cat", "The cats.")
NEW_TOKEN = {"267": {"content": "<new>", "lstrip": True, "rstrip": True, "special": False}}
WORDPIECE, BYTE_LEVEL, UNIGRAM = build_wordpiece_files(), build_byte_level_files(), build_unigram_files()
VOCABULARY_AND_MERGES = build_byte_level_files(as_tokenizer_json=False)
CHECKPOINTS = {  # family, files, tokenizer_config.json
    "wordpiece": ("bert", WORDPIECE | {"added_tokens.json": {"dog": len(WORDPIECES)}}, {}),
    "cased": ("bert", WORDPIECE, {"do_lower_case": False, "tokenize_chinese_chars": False}),
    "accents": ("distilbert", WORDPIECE, {"strip_accents": False, "truncation_side": "left"}),
    "special_tokens_map": ("bert", WORDPIECE | {"special_tokens_map.json": {"sep_token": "."}}, {}),
    "prefix_space": ("gpt2", BYTE_LEVEL, {"add_prefix_space": True}),
    "added_tokens_decoder": ("gpt2", BYTE_LEVEL, {"added_tokens_decoder": NEW_TOKEN}),
    "split_special_tokens": ("gpt2", BYTE_LEVEL, {"split_special_tokens": True}),
    "named_token": ("gpt2", BYTE_LEVEL, {"extra_special_tokens": {"picture": "<image>"}, "pad_token": "<new>"}),
    "no_default_token": ("gpt2", BYTE_LEVEL | {"special_tokens_map.json": {"bos_token": None}}, {}),
    "bos_and_eos": ("opt", VOCABULARY_AND_MERGES, {"add_bos_token": True, "add_eos_token": True, "bos_token": "</s>"}),
    "bos_in_tokenizer_json_wins": ("gpt2", BYTE_LEVEL, {"add_bos_token": True}),
    "roberta": ("roberta", VOCABULARY_AND_MERGES, {"add_prefix_space": True}),
    "family_overrides_class": ("qwen2", BYTE_LEVEL, {"tokenizer_class": "LlamaTokenizer"}),
    "generic": ("llama", BYTE_LEVEL, {"tokenizer_class": "TokenizersBackend", "additional_special_tokens": ["<new>"]}),
    "t5": ("t5", UNIGRAM, {"extra_ids": 1}),
}


def write_checkpoint(directory, family, files, settings):
    return write_files(directory, {"config.json": {"model_type": family}, "tokenizer_config.json": settings} | files)


def load_text(directory):
    return TextProcessor(open_model(directory).open_assets())


def assert_same_tokenization(text, tokenizer):
    assert [encoding.ids for encoding in text.encode(TEXTS)] == tokenizer(TEXTS).input_ids
    (actual,), expected = text.encode([PAIR], truncate_to=8), tokenizer(*PAIR, truncation=True, max_length=8)
    assert actual.ids == expected.input_ids
    assert (actual.type_ids if text.uses_token_types else None) == expected.get("token_type_ids")
    assert text.special_tokens == tokenizer.special_tokens_map


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_ids_match_auto_tokenizer_before_and_after_saving_in_hugging_face_format(name, tmp_path):
    source_directory = write_checkpoint(tmp_path / "source", *CHECKPOINTS[name])
    tiny.write_tiny_model(CHECKPOINTS[name][0], source_directory)
    text = load_text(source_directory)
    assert_same_tokenization(text, AutoTokenizer.from_pretrained(source_directory))

    blockspec.save(source_directory, tmp_path / "saved", format="hf")
    assert_same_tokenization(text, AutoTokenizer.from_pretrained(tmp_path / "saved"))
    assert_same_tokenization(load_text(tmp_path / "saved"), AutoTokenizer.from_pretrained(source_directory))


def test_a_sentencepiece_model_is_converted(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=tmp_path / "spiece", vocab_size=50, hard_vocab_limit=False
    )
    write_checkpoint(tmp_path, "t5", {}, {"extra_ids": 1})
    assert_same_tokenization(load_text(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


def test_the_child_process_gives_the_same_files_and_imports_nothing_from_the_current_directory(tmp_path):
    model_directory = write_checkpoint(tmp_path / "model", *CHECKPOINTS["t5"])
    tiny.write_tiny_model("t5", model_directory)
    write_files(tmp_path, dict.fromkeys(["transformers.py", "regex.py"], "raise SystemExit('imported')"))
    program = (
        "import sys, blockspec; blockspec.export('model', 'export', verify=False); "
        "print(blockspec.Session('export', 'cpu').tokenize('the cat '), {'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-P", "-c", program], cwd=tmp_path, text=True)
    assert output == f"{AutoTokenizer.from_pretrained(model_directory)('the cat ').input_ids} set()\n"
    for name, content in open_model(model_directory).open_assets().items():
        assert (tmp_path / "export" / name).read_bytes() == content


def test_remote_code_is_never_run(tmp_path):
    settings = {"tokenizer_class": "CustomTokenizer", "auto_map": {"AutoTokenizer": ["custom.CustomTokenizer", None]}}
    code = {"custom.py": f"open({str(tmp_path / 'executed')!r}, 'w')"}
    write_checkpoint(tmp_path, "gpt2", BYTE_LEVEL | code, settings)
    assert_same_tokenization(load_text(tmp_path), AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False))
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("gpt2", {"reverse_words": True})])
def test_tokenizer_that_needs_custom_code_exports_for_token_ids_only(family, settings, tmp_path):
    custom = {"tokenizer_class": "CustomTokenizer", "auto_map": {"AutoTokenizer": ["custom.CustomTokenizer", None]}}
    code = {"custom.py": f"open({str(tmp_path / 'executed')!r}, 'w')"}
    model = tiny.write_tiny_model(
        family, write_checkpoint(tmp_path / "model", family, BYTE_LEVEL | code, custom | settings)
    )
    blockspec.export(tmp_path / "model", tmp_path / "export", verify=False)
    session = blockspec.Session(tmp_path / "export", "cpu")
    assert session.generate([5, 6, 7], 4, stop_tokens=()) == generate_greedy(model, [5, 6, 7], 4)
    with pytest.raises(BlockspecError, match=r"custom code \(auto_map\).*token ids"):
        session.generate("the cat", 4)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("files", "settings", "reason"),
    [
        (WORDPIECE, {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer is implemented only in Py"),
        (BYTE_LEVEL, {"tokenizer_class": "PhobertTokenizer"}, "PhobertTokenizer is implemented only in Python"),
        (VOCABULARY_AND_MERGES, {}, "BertTokenizer needs one of .* vocab.txt"),
        ({}, {"do_lower_case": True}, "no vocabulary file"),
    ],
)
def test_tokenizer_without_a_backend_accepts_token_ids_only(files, settings, reason, tmp_path, caplog):
    text = load_text(write_checkpoint(tmp_path, "bert", files, settings))
    assert "will take token ids but not text" in caplog.text
    with pytest.raises(BlockspecError, match=reason):
        text.encode(["the"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer_config.json": {"reverse_words": True}}, "tokenizer_config.json: .*'reverse_words'"),
        ({"tokenizer_config.json": {"gguf_file": "other.gguf"}}, "gguf_file = 'other.gguf' is not supported"),
        ({"tokenizer_config.json": {"init_inputs": ["other.txt"]}}, "init_inputs"),
        ({"tokenizer_config.json": {"truncation_side": "middle"}}, "middle"),
        ({"special_tokens_map.json": {"reverse_words": True}}, "special_tokens_map.json: .*'reverse_words'"),
        ({"chat_template.json": {"chat_template": "", "reverse_words": True}}, "chat_template.json: .*'reverse_words'"),
        ({"tokenizer.json": "{"}, "cannot load the tokenizer"),
    ],
)
def test_unknown_keys_and_invalid_files_are_refused(files, message, tmp_path):
    write_checkpoint(tmp_path, "gpt2", BYTE_LEVEL | files, {})
    with pytest.raises(BlockspecError, match=message):
        load_text(tmp_path)


def test_inert_keys_change_no_ids(tmp_path):
    inert = {"max_length": 2, "stride": 1, "padding_side": "left", "never_split": ["cats"], "do_basic_tokenize": False}
    write_checkpoint(tmp_path / "plain", "bert", WORDPIECE, {})
    write_checkpoint(tmp_path / "inert", "bert", WORDPIECE, inert | {"special_tokens_map_file": "/absent.json"})
    for name in ("plain", "inert"):
        assert_same_tokenization(load_text(tmp_path / "inert"), AutoTokenizer.from_pretrained(tmp_path / name))


def test_code_llama_infilling_is_refused(tmp_path):
    text = load_text(write_checkpoint(tmp_path, "llama", build_word_level_files(fill_token="<FILL_ME>"), {}))
    with pytest.raises(BlockspecError, match="fill_token"):
        text.encode(["w4 <FILL_ME> w5"])
