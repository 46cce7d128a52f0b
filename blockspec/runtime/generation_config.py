"""An export's generation_config.json, and its combination with the options of one call."""

import json
import reprlib
import shlex
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from blockspec.errors import BlockspecError
from blockspec.spec.generation import (
    APPLIED_KEYS,
    IGNORED_KEYS,
    KNOWN_KEYS,
    SAMPLING_KEYS,
    UNKNOWN_KEYS_ENTRY,
    UNSUPPORTED_KEYS,
    GenerationOptions,
)

FILE_NAME = "generation_config.json"

# For these options None means "not given". For the others it disables the checkpoint's setting, as in transformers.
NONE_MEANS_OMITTED = frozenset({*SAMPLING_KEYS, "max_new_tokens", "do_sample", "seed", "stop", "stop_tokens"})

# An option that the caller gives also replaces the checkpoint's setting that would take precedence over it.
REPLACED_SETTINGS = {"max_length": "max_new_tokens", "min_length": "min_new_tokens", "stop": "stop_strings"}

# An inert key is ignored as an option too. These can request another search or result type, so they take only the
# values that request neither.
NEUTRAL_VALUES: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), (None, 1)),
    "diversity_penalty": (None, 0),
    **{name: (None, False) for name in IGNORED_KEYS if name.startswith(("output_", "return_"))},
}

# transformers ignores ids outside the vocabulary in these settings.
UNCHECKED_ID_KEYS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")


class GenerationConfig:
    """Values are validated by `resolve_options`, so that a bad one does not block a use that never generates."""

    def __init__(self, assets: Mapping[str, bytes]) -> None:
        try:
            self.settings: dict[str, Any] = dict(json.loads(assets.get(FILE_NAME, b"{}")))
        except (ValueError, TypeError) as error:
            raise BlockspecError(f"{FILE_NAME} is damaged: {error}") from None

    @property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset(token_id for token_id in self._get_list("eos_token_id") if isinstance(token_id, int))

    @property
    def decoder_start(self) -> list[int]:
        """The decoder's input at its first step, in an encoder-decoder."""
        return self._get_list("decoder_start_token_id")[:1] or [0]

    @property
    def disabling_values(self) -> dict[str, tuple[Any, ...]]:
        """For each unsupported key, and each unknown key of this file, the values that disable it."""
        unknown_keys = [name for name in map(str, self._get_list(UNKNOWN_KEYS_ENTRY)) if name not in KNOWN_KEYS]
        return dict.fromkeys(unknown_keys, (None,)) | dict(UNSUPPORTED_KEYS)

    def resolve_options(
        self, options: Mapping[str, Any], vocab_size: int, chat_stop_token: int | None = None
    ) -> GenerationOptions:
        """Return the checkpoint's settings overridden by `options`; raise BlockspecError for a bad key or value.

        `chat_stop_token` is added to the checkpoint's stop tokens, unless `options` replaces them.
        """
        given_options = {
            name: _convert_to_lists(value)
            for name, value in options.items()
            if value is not None or name not in NONE_MEANS_OMITTED
        }
        if "stop_tokens" in given_options:
            if "eos_token_id" in given_options:
                raise BlockspecError("stop_tokens and eos_token_id are the same option; give only one")
            given_options["eos_token_id"] = given_options.pop("stop_tokens")
        self._reject_unsupported_keys(given_options)
        given_options.setdefault("do_sample", any(name in given_options for name in SAMPLING_KEYS))

        unused_keys = {REPLACED_SETTINGS.get(name) for name in given_options}
        unused_keys.update(() if given_options["do_sample"] else SAMPLING_KEYS)
        stored = {name: self.settings.get(name) for name in APPLIED_KEYS - unused_keys}
        for name in UNCHECKED_ID_KEYS:
            values = self._get_list(name)
            if name == "eos_token_id" and chat_stop_token is not None:
                values.append(chat_stop_token)
            stored[name] = [value for value in values if not isinstance(value, int) or 0 <= value < vocab_size]
        merged = {
            name: value
            for name, value in (stored | given_options).items()
            if value is not None and name in GenerationOptions.model_fields
        }
        try:
            return GenerationOptions.model_validate(merged, context={"vocab_size": vocab_size})
        except ValidationError as error:
            detail = error.errors()[0]
            key, reason = str(detail["loc"][0]), detail["msg"].removeprefix("Value error, ")
            name = "stop_tokens" if key == "eos_token_id" and key in given_options and key not in options else key
            if name == "stop_tokens":
                reason += "; it takes token ids, and stop takes text"
            message = f"{name}={reprlib.repr(merged[key])} is invalid: {reason}"
            if key not in given_options:
                message = (
                    f"{FILE_NAME}: {message}. Pass another {name} (--with {name}=VALUE) to generate, or correct the "
                    "checkpoint's file"
                )
            raise BlockspecError(message) from None

    def _get_list(self, name: str) -> list[Any]:
        value = self.settings.get(name)
        return list(value) if isinstance(value, list) else [] if value is None else [value]

    def _reject_unsupported_keys(self, given_options: Mapping[str, Any]) -> None:
        """Raise BlockspecError for a setting that cannot be applied, unless `given_options` disables it."""
        disabling_values = self.disabling_values
        for name, value in given_options.items():
            if name in GenerationOptions.model_fields or (name in IGNORED_KEYS and name not in NEUTRAL_VALUES):
                continue
            if name not in disabling_values and name not in KNOWN_KEYS:
                matches = get_close_matches(name, [*GenerationOptions.model_fields, "stop_tokens"], n=1)
                raise BlockspecError(
                    f"unknown option {name!r}" + "".join(f"; did you mean {match}?" for match in matches)
                )
            if value not in NEUTRAL_VALUES.get(name, disabling_values.get(name, ())):
                raise BlockspecError(f"the option {name}={reprlib.repr(value)} is not supported")
        for name, values in disabling_values.items():
            if name not in given_options and self.settings.get(name) not in values:
                raise BlockspecError(
                    f"{FILE_NAME} sets {name!r} to {reprlib.repr(self.settings[name])}, which blockspec cannot apply. "
                    f"To generate without it, pass {name}=None (--with {shlex.quote(f'{name}=null')}), or export a "
                    "local copy whose file lacks the key"
                )


def _convert_to_lists(value: Any) -> Any:
    """Return `value` with numpy and torch values as Python's, collections as lists, and a mapping as its pairs."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return [_convert_to_lists(item) for item in value.items()]
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_convert_to_lists(item) for item in value]
    return value
