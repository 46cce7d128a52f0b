"""The public API for running an export, without torch. Each method delegates to the module that implements it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from blockspec.errors import BlockspecError
from blockspec.runtime.engine import Engine
from blockspec.runtime.forward import run_forward
from blockspec.runtime.generator import Generator
from blockspec.runtime.prompts import Prompts, is_pair, require_positive_integer
from blockspec.runtime.providers import log_device_choice
from blockspec.runtime.scoring import Scorer
from blockspec.runtime.text import TextProcessor
from blockspec.runtime.tokenization import tokenize_for_generation, tokenize_for_scoring
from blockspec.weights import Array


class Session:
    """The export directory `folder`, ready to run on `device`: auto, cpu or cuda."""

    def __init__(self, folder: str | Path, device: str = "auto", threads: int | None = None) -> None:
        require_positive_integer("threads", threads)
        self.engine = Engine(Path(folder).expanduser(), device, threads)
        self.interface, self.device = self.engine.interface, self.engine.device
        self.target = self.engine.manifest["target"]
        self.text = TextProcessor(self.engine.assets)
        self.generator = Generator(self.engine, self.text)
        self.scorer = Scorer(self.engine, self.text)
        log_device_choice(folder, self.target, device, self.device)
        self.engine.load_graphs()

    def run(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        token_type_ids: Any = None,
        position_ids: Any = None,
        pair_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        prompt_length: int = 0,
    ) -> Array:
        """Return the head's output, as the module does. A bare stack takes hidden states for `input_ids`."""
        return run_forward(
            self.engine,
            input_ids,
            attention_mask,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
            pair_mask=pair_mask,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            prompt_length=prompt_length,
        )

    def tokenize(self, prompt: Any, **options: Any) -> list[Any]:
        """Return the ids that `generate`, `embed` or `classify` would feed; for a batch, a list of them.

        `options` are those of that method which change the ids.
        """
        tokenize = tokenize_for_generation if self.interface.generates else tokenize_for_scoring
        accepted_names = tokenize.__kwdefaults__ or {}
        if unknown_names := options.keys() - accepted_names:
            raise BlockspecError(
                f"unknown option {min(unknown_names)!r}; for a head of type {self.interface.head.kind}, "
                f"tokenize takes {', '.join(accepted_names)}"
            )
        prompts = tokenize(self.text, prompt, self.interface.stacks[0].max_positions, **options)
        rows = [list(row) for row in prompts.rows]
        return rows if prompts.is_batch else rows[0]

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Continue text, token ids or chat messages, or a list of any of these. Return text for text, ids for ids.

        `chat` wraps text as a user's message; `tools` and `chat_template_kwargs` go to the chat template. Decoding is
        greedy unless `options` ask for sampling; docs/generation.md lists them.
        """
        prompts = self._tokenize_prompt(prompt, chat=chat, tools=tools, chat_template_kwargs=chat_template_kwargs)
        return self.generator.generate(prompts, options | {"max_new_tokens": max_new_tokens})

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[Any]:
        """As `generate`, but yield each piece, or (row, piece) for a batch. Arguments are validated by this call."""
        prompts = self._tokenize_prompt(prompt, chat=chat, tools=tools, chat_template_kwargs=chat_template_kwargs)
        return self.generator.stream(prompts, options | {"max_new_tokens": max_new_tokens})

    def embed(
        self,
        texts: Any,
        *,
        truncate: bool = False,
        max_length: int | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """Return [width] for one input, or [count, width] for a list.

        Text over `max_length` tokens (default: the checkpoint's limit) is an error unless `truncate`. `prompt_name`
        selects one of the checkpoint's prompts. `dimensions` keeps that many leading components, without renormalising.
        """
        return self.scorer.embed(texts, dimensions, truncate=truncate, max_length=max_length, prompt_name=prompt_name)

    def classify(
        self, texts: Any, *, truncate: bool = False, max_length: int | None = None, prompt_name: str | None = None
    ) -> Any:
        """Return labels with scores for a text, a (text, text) pair, a chat or a row of ids, or for each of a list.

        A classifier ranks its labels, a token classifier labels each token, and a masked model fills each mask. The
        options are those of `embed`.
        """
        return self.scorer.classify(texts, truncate=truncate, max_length=max_length, prompt_name=prompt_name)

    def _tokenize_prompt(self, prompt: Any, **options: Any) -> Prompts:
        if isinstance(prompt, tuple) and is_pair(prompt):
            raise BlockspecError("a tuple of two texts is a pair, which is not a prompt; pass a batch as a list")
        return tokenize_for_generation(self.text, prompt, self.interface.stacks[0].max_positions, **options)
