"""The document model of reports, rendered as self-contained HTML, a notebook fragment, terminal text or CSV.

All strings are plain text, and every renderer escapes them.
"""

import csv
import io
import textwrap
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

from blockspec.terminal import escape_line

COLOURS = ("#2a6fdb", "#e0662b", "#1f9d6b", "#a24bc8", "#c99700", "#d23c6b", "#1b9db3", "#6b7280")
MAX_TERMINAL_CELL_WIDTH = 44  # characters; longer cells wrap


@dataclass(frozen=True)
class Cell:
    text: str
    annotation: str = ""  # secondary text after `text`, such as a ratio or a range
    marked: bool = False


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]  # the first cell is the row header
    numeric: bool = True  # right-align all columns but the first

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows]

    @property
    def annotated_columns(self) -> set[int]:
        return {column for row in self.cells for column, cell in enumerate(row) if cell.annotation}


@dataclass(frozen=True)
class Picture:
    svg: str
    alt: str
    text: str = ""  # fallback for terminal output

    @property
    def data_uri(self) -> str:
        return "data:image/svg+xml;base64," + b64encode(self.svg.encode()).decode()


@dataclass(frozen=True)
class Code:
    lines: Sequence[str]


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Card:
    title: str
    blocks: Sequence["Block"]
    colour: str = ""


@dataclass(frozen=True)
class Cards:
    """Cards laid out side by side, wrapping when the page is too narrow."""

    cards: Sequence[Card]
    layout: Literal["free", "aligned", "wide"] = "free"  # aligned: blocks share grid rows; wide: one card per row


Block = str | Table | Picture | Code | Bullets | Cards  # a string is a paragraph


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    note: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    sections: Sequence[Section]

    def render_html(self, fragment: bool = False) -> str:
        """Render a complete HTML document or, if `fragment`, a notebook fragment with scoped styles."""
        from jinja2 import Environment, PackageLoader, StrictUndefined

        environment = Environment(
            loader=PackageLoader("blockspec.compare", "."),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["kind"] = lambda block: type(block).__name__
        return environment.get_template("page.jinja").render(page=self, fragment=fragment)

    def render_text(self) -> str:
        lines = [self.title, *([self.subtitle] if self.subtitle else [])]
        for section in self.sections:
            if body := [line for block in section.blocks for line in _render_paragraph(block)]:
                heading = f"{section.title} ({section.note})" if section.note else section.title
                lines += ["", heading, *_indent_lines(body[:-1])]
        return "\n".join(escape_line(line).rstrip() for line in lines)


def get_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _render_paragraph(block: Block) -> list[str]:
    lines = _render_block(block)
    return [*lines, ""] if lines else []


def _render_block(block: Block) -> list[str]:
    match block:
        case str():
            return textwrap.wrap(block, 110)
        case Table():
            return _render_table(block)
        case Picture():
            return block.text.splitlines()
        case Code():
            return list(block.lines)
        case Bullets():
            return [f"- {item}" for item in block.items]
    lines = []
    for card in block.cards:
        lines += [card.title, *_indent_lines(line for inner in card.blocks for line in _render_paragraph(inner))]
    return lines[:-1]


def _render_table(table: Table) -> list[str]:
    rows = [[Cell(name) for name in table.header], *table.cells] if any(table.header) else table.cells
    wrapped = [[textwrap.wrap(cell.text, MAX_TERMINAL_CELL_WIDTH) or [""] for cell in row] for row in rows]
    widths = [max(len(line) for cell in column for line in cell) for column in zip(*wrapped, strict=True)]
    annotation_widths = [max(len(_format_annotation(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row, texts in zip(rows, wrapped, strict=True):
        for index, fragments in enumerate(zip_longest(*texts, fillvalue="")):
            aligned = [
                (fragment.rjust if column and table.numeric else fragment.ljust)(widths[column])
                + ("" if index else _format_annotation(row[column])).ljust(annotation_widths[column])
                for column, fragment in enumerate(fragments)
            ]
            lines.append("   ".join(aligned))
    return lines


def _format_annotation(cell: Cell) -> str:
    return f" ({cell.annotation})" if cell.annotation else ""


def format_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format `rows` as CSV. Strings that a spreadsheet would evaluate get a leading apostrophe; numbers do not."""

    def escape_formula(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    columns = list(dict.fromkeys(column for row in rows for column in row))
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(map(escape_formula, columns))
    writer.writerows([escape_formula(row.get(column)) for column in columns] for row in rows)
    return output.getvalue()
