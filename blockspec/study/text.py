"""Text loading and tokenization."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from blockspec.errors import BlockspecError
from blockspec.hub.families import FAMILIES
from blockspec.hub.files import CONFIG, Files
from blockspec.memory import require_memory
from blockspec.model import open_model
from blockspec.model.locations import locate_model
from blockspec.model.source import read_assets
from blockspec.progress import show_progress

TOKENIZER_FILE = "tokenizer.json"
MASK_TOKEN_NAMES = ("[MASK]", "<mask>")
MASK_BYTE = 0xFF  # UTF-8 never uses it, so masked modelling needs no 257th token
CHUNK_CHARACTERS, CHUNKS_PER_BATCH = 1 << 16, 64  # tokenizing takes about 100 bytes per character


def load_english_text() -> str:
    """Return Python's language reference without duplicate paragraphs, which would leak into the held-out split."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph.strip("\n") for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path) -> str:
    require_memory(8 * path.stat().st_size, f"reading {path} as text (a token file needs none)")
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    if encoding.endswith(("-le", "-be")) and path.suffix.lower() != ".txt":  # inferred from zero bytes, with no BOM
        raise BlockspecError(f"{path} is {encoding} text or raw token ids; name it .txt or .bin to say which")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        hint = "save it as UTF-8, or name a token file .npy or .bin"
        raise BlockspecError(f"{path}:{line}: this is not UTF-8 or UTF-16 text; {hint}") from None


def read_tokenizer_assets(name: str) -> Mapping[str, bytes]:
    """Read a tokenizer.json, the tokenizer files in a directory, or those of any other MODEL."""
    location = locate_model(name)
    if isinstance(location, Path) and location.is_file() and location.suffix.lower() not in (".yaml", ".yml"):
        return {TOKENIZER_FILE: location.read_bytes()}
    if isinstance(location, Path) and location.is_dir() and not _has_supported_config(location):
        assets: Mapping[str, bytes] = read_assets(location)
    else:
        assets = open_model(location, needs_weights=False).open_assets()
    if TOKENIZER_FILE not in assets:
        raise BlockspecError(f"{name} has no {TOKENIZER_FILE}")
    return assets


def _has_supported_config(directory: Path) -> bool:
    """Return whether `directory` opens as a Hugging Face model, whose tokenizer is then built as transformers does."""
    return str(Files(directory).read_json(CONFIG).get("model_type")) in FAMILIES


def parse_tokenizer(content: bytes) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_buffer(content)
    except ValueError as error:
        raise BlockspecError(f"the tokenizer is not a valid {TOKENIZER_FILE}: {error}") from None
    tokenizer.no_truncation()  # sentence encoders' files enable truncation and padding
    tokenizer.no_padding()
    return tokenizer


def create_byte_tokenizer(masked: bool) -> bytes:
    """Return a tokenizer.json in which each id is a UTF-8 byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = (char for char in alphabet if ord(char) > 255)  # for non-printable bytes, in order
    chars = [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]
    if masked:
        chars[MASK_BYTE] = MASK_TOKEN_NAMES[0]
    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in enumerate(chars)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    if masked:
        tokenizer.add_special_tokens([MASK_TOKEN_NAMES[0]])
    return str(tokenizer.to_str()).encode()


def tokenize_text(text: str, tokenizer: Tokenizer) -> NDArray[np.uint32]:
    chunks, start = [], 0
    while start < len(text):
        stop = start + CHUNK_CHARACTERS
        if (
            stop < len(text)
            and (whitespace_index := max(text.rfind("\n", start, stop), text.rfind(" ", start, stop))) > start
        ):
            stop = whitespace_index  # split at whitespace, not inside a word
        chunks.append(text[start:stop])
        start = stop
    ids = [np.empty(0, np.uint32)]
    with show_progress("Tokenizing", len(chunks)) as advance:
        for offset in range(0, len(chunks), CHUNKS_PER_BATCH):
            encodings = tokenizer.encode_batch_fast(
                chunks[offset : offset + CHUNKS_PER_BATCH], add_special_tokens=False
            )
            ids += [np.array(encoding.ids, np.uint32) for encoding in encodings]
            advance(len(encodings))
    return np.concatenate(ids)
