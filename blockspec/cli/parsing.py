"""Parsing that rejects ambiguous command lines."""

import json
import re
from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from blockspec.errors import BlockspecError

TOKEN_IDS = re.compile(r"[0-9]{1,18}(?:(?:\s*,\s*|\s+)[0-9]{1,18})*")


class StrictCommand(TyperCommand):
    """A command that rejects a repeated single-value option, of which typer would keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # shell completion parses incomplete command lines
            _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
            for option, count in Counter(occurrences).items():
                if count > 1 and isinstance(option, TyperOption) and not _is_repeatable(option):
                    names = "/".join([*option.opts, *option.secondary_opts])
                    raise BlockspecError(f"{names} was given {count} times, but takes one value")
        return super().parse_args(ctx, args)


def _is_repeatable(option: TyperOption) -> bool:
    return option.multiple or (option.is_flag and not option.secondary_opts)


def check_changes(changes: list[str] | None) -> list[str] | None:
    """Raise BlockspecError if one `--set` would discard the value of another. Return `changes`."""
    values: dict[str, str] = {}
    for change in changes or ():
        key, _, value = (part.strip() for part in change.partition("="))
        is_merged = value.startswith("{") or value == "null" or key.endswith("overrides")
        if not is_merged and values.setdefault(key, value) != value:
            raise BlockspecError(f"--set gives {key} twice, as {values[key]} and as {value}")
    return changes


def parse_token_ids(text: str) -> list[int]:
    """Parse one row of decimal ids, separated by commas or spaces, optionally in one pair of brackets."""
    row = text.strip()
    if row.startswith("[") and row.endswith("]"):
        row = row[1:-1].strip()
    if not TOKEN_IDS.fullmatch(row):
        raise BlockspecError(f"--ids takes one row of non-negative integers, such as 1,2,3; got {text[:80]!r}")
    return [int(digits) for digits in re.findall("[0-9]+", row)]


def parse_generation_settings(settings: list[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of `run --with`, whose values are JSON, into keyword arguments for `generate`."""
    options: dict[str, Any] = {}
    for setting in settings:
        key, _, text = (part.strip() for part in setting.partition("="))
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise BlockspecError(
                f"--with takes KEY=VALUE with a JSON value, such as null, 1.2 or [1,2]; got {setting[:80]!r}"
            ) from None
        if key in ("self", "prompt"):  # the positional parameters of Session.generate
            raise BlockspecError(f"unknown option {key!r}")
        if options.setdefault(key, value) != value:
            raise BlockspecError(f"--with gives {key} twice, with different values")
    return options


def pair_prompts(prompts: list[str], pairs: list[str]) -> list[tuple[str, str]]:
    """Match `prompts` and `pairs` by position. A single value on either side goes with every value on the other."""
    if len(prompts) == 1 or len(pairs) == 1:
        return [(prompt, pair) for prompt in prompts for pair in pairs]
    if len(prompts) != len(pairs):
        raise BlockspecError(
            f"got {len(prompts)} --prompt and {len(pairs)} --pair values; give equal counts, or one of either"
        )
    return list(zip(prompts, pairs, strict=True))
