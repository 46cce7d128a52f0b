"""Escaping of text that a terminal would interpret."""

import re

# C0 and C1 controls except tab, LF and CRLF; line separators; bidirectional overrides; surrogates; noncharacters.
CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]|\r(?!\n)"
)


def escape_controls(text: str) -> str:
    r"""Replace each control character in `text` with its Python escape, such as `\x1b`. Newlines and tabs stay."""
    return CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_line(text: str) -> str:
    """As `escape_controls`, for a name or a table cell: every whitespace character becomes a space."""
    return escape_controls(re.sub(r"\s", " ", text))
