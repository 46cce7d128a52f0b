"""Parses YAML into plain data, with the source location of every key.

Scalars follow YAML 1.2, where `1e-5` is a number and `no` and `1:5` are strings. PyYAML's loader follows 1.1, discards
locations and accepts duplicate keys, so the data is built here from its parser's events.
"""

import json
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from blockspec.errors import BlockspecError
from blockspec.fields import parse_scalar
from blockspec.spec.problems import KeyPath, Problem, SourceLocation, SpecError

MAX_BYTES = 1 << 20
MAX_NESTING = 32
MAX_VALUES = 10_000  # with aliases expanded; classifier labels are cheap, and count only through an alias

TEXT_KEYS = frozenset({"name", "description", "extends"})  # `name: 1.10` is not a number
SURROGATE_PAIR_ESCAPE = re.compile(r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)
SYNTAX_HINTS = {  # common causes of syntax errors, which the parser may report up to two lines later
    r"^ *\t": "this line is indented with a tab; YAML needs spaces",
    r"^[^#]*\xa0": "this line has a non-breaking space; type an ordinary one",
    r"^```": "this line is a Markdown fence; remove it",
    r"^\s*//": "comments start with #",
}


@dataclass
class Document:
    file: str
    lines: list[str]
    data: Any = None
    key_positions: dict[KeyPath, tuple[int, int]] = field(default_factory=dict)  # line and column, from 0
    value_positions: dict[KeyPath, tuple[int, int]] = field(default_factory=dict)
    size: int = 0  # the value count, with aliases expanded

    def get_location(self, line: int, column: int) -> SourceLocation:
        return SourceLocation(self.file, line + 1, column + 1, self.lines[line] if line < len(self.lines) else "")

    def locate(self, problem: Problem) -> Problem:
        """Return `problem` with the location of its key or value, or else of its nearest written ancestor."""
        positions = ChainMap({} if problem.kind == "invalid" else self.key_positions, self.value_positions)
        path = problem.path
        while path and path not in positions:
            path = path[:-1]
        return Problem(problem.path, problem.message, problem.kind, self.get_location(*positions.get(path, (0, 0))))


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BlockspecError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
        text = data.decode(json.detect_encoding(data))
        return parse_document(_decode_surrogate_pairs(text) if path.suffix.lower() == ".json" else text, str(path))
    except OSError as error:
        raise BlockspecError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BlockspecError(f"{path}:{line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _decode_surrogate_pairs(text: str) -> str:
    """Decode the escaped UTF-16 surrogate pairs in `text`: the only JSON syntax that is not valid YAML."""
    return SURROGATE_PAIR_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"') if escape[1] else escape[0], text)


def parse_document(text: str, file: str, text_keys: frozenset[str] = TEXT_KEYS, root_path: KeyPath = ()) -> Document:
    """Parse `text`, which is the value of the key at `root_path`. The values of `text_keys` stay strings."""
    document = Document(file, re.split(r"\r\n|\r|\n", text))
    try:
        _DocumentBuilder(document, yaml.parse(text, yaml.CSafeLoader), text_keys).build_document(root_path)
    except yaml.MarkedYAMLError as error:
        raise SpecError([_describe_syntax_error(error, document)]) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position)
        raise SpecError([Problem((), str(error.reason), location=document.get_location(line, 0))]) from None
    return document


def _describe_syntax_error(error: yaml.MarkedYAMLError, document: Document) -> Problem:
    line, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
    for line_index in range(line, max(line - 3, -1), -1):
        for pattern, message in SYNTAX_HINTS.items():
            if match := re.match(pattern, document.get_location(line_index, 0).text):
                return Problem((), message, location=document.get_location(line_index, match.end() - 1))
    message = f"not valid YAML: {error.problem} {error.context or ''}".strip()
    return Problem((), message, location=document.get_location(line, column))


def _is_label(path: KeyPath) -> bool:
    return path[-3:-1] == ("head", "labels")


class _DocumentBuilder:
    def __init__(self, document: Document, events: Iterator[Any], text_keys: frozenset[str]) -> None:
        self.document, self.events, self.text_keys = document, events, text_keys
        self.anchors: dict[str, tuple[Any, int]] = {}  # each anchor's value and value count
        self.value_count = 0  # like document.size, but including labels
        self.problems: list[Problem] = []

    def build_document(self, root: KeyPath) -> None:
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                data = self.parse_value(next(self.events), root)
                if data is not None and self.document.data is not None:
                    self.raise_problem(event, "a second YAML document starts here; keep one to a file")
                if data is not None:
                    self.document.data = data
        if self.problems:
            raise SpecError(self.problems)

    def add_problem(self, event: Any, message: str, path: KeyPath = ()) -> None:
        location = self.document.get_location(event.start_mark.line, event.start_mark.column)
        self.problems.append(Problem(path, message, location=location))

    def raise_problem(self, event: Any, message: str) -> NoReturn:
        self.add_problem(event, message)
        raise SpecError(self.problems)

    def parse_value(self, event: Any, path: KeyPath) -> Any:
        self.document.value_positions[path] = (event.start_mark.line, event.start_mark.column)
        if len(path) > MAX_NESTING:
            self.raise_problem(event, f"nested deeper than the limit of {MAX_NESTING} levels")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                self.raise_problem(event, f"this alias has no preceding complete anchor &{event.anchor}")
            value, size = self.anchors[str(event.anchor)]
            self.count_values(event, size)
            return value
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            self.raise_problem(event, f"YAML tags such as {event.tag} are not allowed")
        initial_count = self.value_count
        self.count_values(event, 1, is_exempt=_is_label(path))
        if isinstance(event, yaml.MappingStartEvent):
            value = self.parse_mapping(path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [
                self.parse_value(item, (*path, index))
                for index, item in enumerate(self.iterate_events_until(yaml.SequenceEndEvent))
            ]
        else:
            value = event.value if event.style or event.tag else parse_scalar(event.value)
            if value is not None and path and (path[-1] in self.text_keys or _is_label(path)):
                value = event.value
        if event.anchor:
            self.anchors[event.anchor] = (value, self.value_count - initial_count)
        return value

    def count_values(self, event: Any, size: int, is_exempt: bool = False) -> None:
        self.value_count += size
        self.document.size += 0 if is_exempt else size
        if self.document.size > MAX_VALUES:
            self.raise_problem(event, f"with aliases expanded, the file exceeds the limit of {MAX_VALUES:,} values")

    def iterate_events_until(self, end_event_type: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end_event_type):
            yield event

    def parse_mapping(self, path: KeyPath) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self.iterate_events_until(yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                self.raise_problem(event, "a key must be a scalar")
            key, key_path = event.value, (*path, event.value)
            if key in explicit:
                lines = f"{self.document.key_positions[key_path][0] + 1} and {event.start_mark.line + 1}"  # type: ignore[union-attr]
                self.add_problem(event, f"is written twice, on lines {lines}", key_path)
            self.document.key_positions[key_path] = (event.start_mark.line, event.start_mark.column)  # type: ignore[union-attr]
            value = self.parse_value(next(self.events), key_path)
            if key != "<<":
                explicit[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    self.raise_problem(event, "<< takes a mapping, or a list of mappings")
                merged = source | merged
        return merged | explicit
