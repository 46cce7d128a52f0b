"""Small tokenizers of each published kind, written as checkpoints store them."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

LETTERS = "abcdefghijklmnopqrstuvwxyzTé.,"
WORDPIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cat", "##s", "café", "cafe", ".", "中"]
WORD_VOCABULARY = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(4, 60)), "W4"]


def write_files(directory, files):
    """Write each string as it is, and any other value as JSON."""
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return directory


def update_json(path, values):
    write_files(path.parent, {path.name: (json.loads(path.read_text()) if path.exists() else {}) | values})


def build_wordpiece_files():
    return {"vocab.txt": "\n".join(WORDPIECES)}


def build_byte_level_files(as_tokenizer_json=True):
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("Ġ", "c"), ("a", "t")]
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<|endoftext|>", "<mask>"]
    tokens = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if not as_tokenizer_json:
        return {"vocab.json": vocabulary, "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    return {"tokenizer.json": tokenizer.to_str()}


def build_unigram_files():
    """Metaspace alone, as in T5's published tokenizer.json. T5Tokenizer also splits on whitespace."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁the", "▁cat", *LETTERS, "<extra_id_0>"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(["<pad>", "</s>", "<unk>", "<extra_id_0>"])
    return {"tokenizer.json": tokenizer.to_str()}


def build_word_level_files(**settings):
    """A tokenizer in which the word wN has id N, with token types for pairs. `settings` go in its config."""
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(WORD_VOCABULARY)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORD_VOCABULARY[:4])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | special_tokens | settings
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config}


def join_words(token_ids):
    return " ".join(f"w{token_id}" for token_id in token_ids)
