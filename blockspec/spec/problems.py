"""Compiler-style diagnostics: all the problems in a file, each with its source location."""

from collections.abc import Iterable
from dataclasses import dataclass

from blockspec.errors import BlockspecError

KeyPath = tuple[str | int, ...]

MAX_REPORTED_PROBLEMS = 30
EXCERPT_WIDTH = 100


@dataclass(frozen=True)
class SourceLocation:
    file: str
    line: int  # from 1
    column: int  # from 1
    text: str  # the whole line

    def format_excerpt(self) -> str:
        start = max(0, self.column - EXCERPT_WIDTH)
        visible_text = "".join(
            char if char.isprintable() else " " for char in self.text[start : start + 2 * EXCERPT_WIDTH]
        )
        return f"    {visible_text}\n    {' ' * (self.column - 1 - start)}^"


@dataclass(frozen=True)
class Problem:
    path: KeyPath
    message: str
    kind: str = "invalid"  # or "unknown", "missing", "unused"; lints are "warning" or "hint"
    location: SourceLocation | None = None

    @property
    def severity(self) -> str:
        return self.kind if self.kind in ("warning", "hint") else "error"

    def as_dict(self) -> dict[str, object]:
        location = {name: getattr(self.location, name, None) for name in ("file", "line", "column")}
        return {"severity": self.severity, "key": format_key_path(self.path), "message": self.message, **location}

    def __str__(self) -> str:
        key_prefix = f"{format_key_path(self.path)}: " if self.path else ""
        headline = f"{self.severity}: {key_prefix}{self.message}"
        if (location := self.location) is None:
            return headline
        return f"{location.file}:{location.line}:{location.column}: {headline}\n{location.format_excerpt()}"


class SpecError(BlockspecError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:MAX_REPORTED_PROBLEMS]]
        if len(self.problems) > MAX_REPORTED_PROBLEMS:
            lines.append(f"... and {len(self.problems) - MAX_REPORTED_PROBLEMS} more")
        return "\n".join(lines)


def format_key_path(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{repr(key[:60])[1:-1]}" for key in path).removeprefix(".")
