"""An export's tokenizer, chat templates and special tokens."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING, Any

from blockspec.errors import BlockspecError

if TYPE_CHECKING:
    from blockspec.hub.sentence_settings import SentenceSettings

LONG_PAIR_FACTOR = 8  # both halves of a pair are long if they have this many times the limit


class TextProcessor:
    def __init__(self, assets: Mapping[str, bytes]) -> None:
        self.assets = assets
        self._truncation_lock = Lock()

    def read_json_asset(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.assets.get(file, b"{}")))
        except (ValueError, TypeError) as error:
            raise BlockspecError(f"{file} is damaged: {error}") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json_asset("tokenizer_config.json")

    @cached_property
    def sentence_settings(self) -> "SentenceSettings":
        from blockspec.hub.sentence_settings import parse_sentence_settings

        return parse_sentence_settings(self.config, "tokenizer_config.json")

    @cached_property
    def tokenizer(self) -> Any:
        return self._load_tokenizer()

    @cached_property
    def _truncating_tokenizer(self) -> Any:
        """A second instance, because truncation is mutable state that would affect other threads' calls."""
        return self._load_tokenizer()

    def _load_tokenizer(self) -> Any:
        if "tokenizer.json" not in self.assets:
            reason = f" ({self.config['unsupported_tokenizer']})" if "unsupported_tokenizer" in self.config else ""
            raise BlockspecError(f"this model has no tokenizer{reason}, so it takes token ids (--ids), not text")
        from tokenizers import Tokenizer, normalizers

        try:
            tokenizer = Tokenizer.from_buffer(self.assets["tokenizer.json"])
        except Exception as error:  # the library raises no narrower type
            raise BlockspecError(f"tokenizer.json is damaged: {error}") from None
        tokenizer.no_truncation()  # a stored setting would truncate silently
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        if "sentence_bert_config" in self.config and self.sentence_settings.do_lower_case:
            normalizer: Any = tokenizer.normalizer
            is_sequence = isinstance(normalizer, normalizers.Sequence)
            steps = list(normalizer) if is_sequence else [*filter(None, [normalizer])]
            if not any(isinstance(step, normalizers.Lowercase) for step in steps):
                tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        return tokenizer

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The named special tokens, as in transformers' special_tokens_map."""
        tokens = {name: token for name, token in self.config.items() if name.endswith("_token")}
        if isinstance(extra_tokens := self.config.get("extra_special_tokens"), dict):
            tokens |= extra_tokens
        contents = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
        return {name: content for name, content in contents.items() if isinstance(content, str)}

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """Each template's source by name."""
        entries = self.config.get("chat_template")
        templates = {entry["name"]: entry["template"] for entry in entries} if isinstance(entries, list) else {}
        if "chat_template.jinja" in self.assets:
            templates["default"] = self.assets["chat_template.jinja"].decode(errors="replace")
        return templates

    @property
    def uses_token_types(self) -> bool:
        return "token_type_ids" in self.config.get("model_input_names", ["token_type_ids"])

    def encode(
        self,
        texts: Sequence[str | tuple[str, str]],
        truncate_to: int | None = None,
        add_special_tokens: bool = True,
        strategy: str = "longest_first",
    ) -> list[Any]:
        """Return an Encoding for each text or pair, truncated by `strategy` to at most `truncate_to` tokens."""
        if truncate_to is None:
            return self._encode_batch(self.tokenizer, texts, add_special_tokens)
        direction = self.config.get("truncation_side", "right")
        if direction == "right":  # removing a prefix instead would shift the offsets
            texts = [text if isinstance(text, str) else self._shorten_pair(text, truncate_to) for text in texts]
        with self._truncation_lock:
            self._truncating_tokenizer.enable_truncation(truncate_to, strategy=strategy, direction=direction)
            return self._encode_batch(self._truncating_tokenizer, texts, add_special_tokens)

    def _shorten_pair(self, pair: tuple[str, str], limit: int) -> tuple[str, str]:
        """Drop text far past `limit` tokens from the shorter half, which leaves the truncated encoding unchanged.

        tokenizers also encodes every combination of the halves' overflow, which is quadratic if both are long.
        """
        if min(map(len, pair)) <= LONG_PAIR_FACTOR * limit:
            return pair
        first, second = self.encode(pair, add_special_tokens=False)
        shorter = min(first, second, key=len)
        if len(shorter) <= LONG_PAIR_FACTOR * limit:
            return pair
        _, end = shorter.offsets[LONG_PAIR_FACTOR * limit // 2]
        return (pair[0][:end], pair[1]) if shorter is first else (pair[0], pair[1][:end])

    def _encode_batch(self, tokenizer: Any, texts: Sequence[Any], add_special_tokens: bool) -> list[Any]:
        fill_token = self.special_tokens.get("fill_token")
        if fill_token and any(isinstance(text, str) and fill_token in text for text in texts):
            raise BlockspecError(f"infilling with fill_token {fill_token!r} is not supported; pass token ids")
        try:
            return list(tokenizer.encode_batch(list(texts), add_special_tokens=add_special_tokens))
        except TypeError:
            raise BlockspecError("expected text, or pairs of texts, in valid Unicode") from None
        except Exception as error:  # the library raises no narrower type
            raise BlockspecError(f"the tokenizer failed: {error}") from None

    def render_chat(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        """`variables` are keyword arguments of apply_chat_template. Encode the result without special tokens."""
        from blockspec.runtime.chat import render_chat

        if self.config.get("sanitize_control_tokens"):
            raise BlockspecError("chat is not supported with sanitize_control_tokens = true in tokenizer_config.json")
        return render_chat(self.chat_templates, messages, {**self.special_tokens, **variables})
