"""Token ids to text, incrementally: the cost of a token does not depend on the length of the sequence."""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
CONTEXT_LENGTH = 8  # preceding tokens that can affect the text of the next one; a UTF-8 sequence spans at most four
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
ESCAPED_BYTES = range(0xDC80, 0xDD00)  # the code points that surrogateescape gives to invalid bytes

# What clean_up_tokenization_spaces removes the spaces from, in transformers' order.
SPACED_PATTERNS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
FORCE_BPE_CLEANUP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class Vocabulary:
    """What detokenising needs of a `tokenizers.Tokenizer` and its tokenizer_config.json, shared by all sequences."""

    def __init__(self, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        self.tokenizer, self.decoder = tokenizer, tokenizer.decoder
        self.special_ids = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self.has_byte_fallback = self.join_tokens(["<0x41>"]) == "A"
        is_exempt = type(tokenizer.model).__name__ == "BPE" and not settings.get(FORCE_BPE_CLEANUP)
        self.cleans_up_spaces = bool(settings.get("clean_up_tokenization_spaces")) and not is_exempt

    def join_tokens(self, tokens: list[str]) -> str:
        return str(self.decoder.decode(tokens)) if self.decoder and tokens else " ".join(tokens)


class Detokenizer:
    """Decodes each token after a window of its predecessors, on which its spacing and its first bytes depend.

    The ByteFallback decoder replaces a whole run of byte tokens if one byte in it is invalid, so it is given complete
    characters only. `tokenizers.decoders.DecodeStream` has that bug, and cannot be flushed.
    """

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int] = (), skip_special_tokens: bool = True) -> None:
        """`context` is the prompt that the new tokens continue. Its own text is not returned."""
        self.vocabulary = vocabulary
        self.skipped_ids = vocabulary.special_ids if skip_special_tokens else set()
        self.window: deque[list[str]] = deque(maxlen=CONTEXT_LENGTH)  # a token, or the byte tokens of one character
        self.byte_decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.pending = ""  # a final U+FFFD, which the next token's bytes may turn into a character
        context_ids = (token_id for token_id in reversed(context) if token_id not in self.skipped_ids)
        self.decode_tokens(reversed(list(islice(context_ids, CONTEXT_LENGTH))))
        self.pending = ""

    def decode_tokens(self, token_ids: Iterable[int]) -> str:
        """Return the text that `token_ids` complete."""
        pieces = []
        for token_id in token_ids:
            if token_id in self.skipped_ids or (token := self.vocabulary.tokenizer.id_to_token(token_id)) is None:
                continue
            if self.vocabulary.has_byte_fallback and (match := BYTE_TOKEN.fullmatch(token)):
                pieces.append(self._decode_bytes(bytes.fromhex(match[1])))
            else:
                pieces += [self._decode_bytes(b"", is_final=True), self._extend_window([token])]
        return "".join(pieces)

    def flush(self) -> str:
        """Return the rest of the text, with U+FFFD for an incomplete character."""
        text = self._decode_bytes(b"", is_final=True) + self.pending
        self.pending = ""
        return text

    def _decode_bytes(self, data: bytes, is_final: bool = False) -> str:
        return "".join(
            self._extend_window(
                [REPLACEMENT] if ord(character) in ESCAPED_BYTES else [f"<0x{byte:02X}>" for byte in character.encode()]
            )
            for character in self.byte_decoder.decode(data, is_final)
        )

    def _extend_window(self, tokens: list[str]) -> str:
        context = list(chain.from_iterable(self.window))
        start = len(self.vocabulary.join_tokens(context)) - len(self.pending)
        text = self.vocabulary.join_tokens(context + tokens)[start:]
        self.window.append(tokens)
        self.pending = REPLACEMENT if text.endswith(REPLACEMENT) else ""
        return text.removesuffix(REPLACEMENT)


def _split_partial_match(text: str, patterns: Iterable[str]) -> tuple[str, str]:
    """Split `text` before its longest suffix that is a proper prefix of one of `patterns`."""
    starts = (
        start
        for pattern in patterns
        for start in range(max(0, len(text) - len(pattern) + 1), len(text))
        if pattern.startswith(text[start:])
    )
    index = min(starts, default=len(text))
    return text[:index], text[index:]


class TextStream:
    """A sequence's output text: detokenised, cleaned up, and cut before the first of `stop`.

    Text that later tokens could change or cut is buffered, so no returned piece is ever retracted.
    """

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int] = (), stop: Sequence[str] = ()) -> None:
        self.detokenizer, self.stop = Detokenizer(vocabulary, context), stop
        self.cleanup_buffers = dict.fromkeys(SPACED_PATTERNS if vocabulary.cleans_up_spaces else (), "")
        self.stop_buffer = ""
        self.is_stopped = False

    def decode_tokens(self, token_ids: Iterable[int], is_final: bool = False) -> str:
        """Return the text that `token_ids` finalise or, with `is_final`, all that remains."""
        text = self.detokenizer.decode_tokens(token_ids) + (self.detokenizer.flush() if is_final else "")
        for pattern, buffer in self.cleanup_buffers.items():
            *parts, tail = (buffer + text).split(pattern)
            tail, self.cleanup_buffers[pattern] = _split_partial_match(tail, () if is_final else [pattern])
            text = pattern.strip().join([*parts, tail])
        text = self.stop_buffer + text
        if starts := [text.index(string) for string in self.stop if string in text]:
            self.is_stopped = True
            return text[: min(starts)]
        text, self.stop_buffer = _split_partial_match(text, () if is_final else self.stop)
        return text


class StopStringMatcher:
    """transformers' StopStringCriteria: a match ends in the newest token, and may span `prompt` and special tokens."""

    def __init__(self, vocabulary: Vocabulary, strings: Sequence[str], prompt: Sequence[int]) -> None:
        self.strings = strings
        self.max_byte_count = max(len(string.encode()) for string in strings)
        split_index = max(0, len(prompt) - self.max_byte_count)
        self.detokenizer = Detokenizer(vocabulary, prompt[:split_index], skip_special_tokens=False)
        self.recent_text = self.detokenizer.decode_tokens(prompt[split_index:])

    def match_token(self, token_id: int) -> bool:
        """Append `token_id`, and return whether it completes one of the strings."""
        previous = self.recent_text[-self.max_byte_count :]
        self.recent_text = previous + self.detokenizer.decode_tokens([token_id])
        return any(string in self.recent_text[max(0, len(previous) - len(string) + 1) :] for string in self.strings)
