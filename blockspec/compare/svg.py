"""Render blocks as SVG. The residual stream runs down the left, with branches in columns to its right."""

from collections.abc import Sequence
from html import escape

from blockspec.compare.blocks import Block
from blockspec.compare.diagram import BOX_COLOURS, Box, Fork, build_forks
from blockspec.plan.structure import Layer

STREAM_X, FIRST_COLUMN_X, GAP, CORNER_RADIUS, SUM_RADIUS = 40, 72, 10, 8, 8  # pixels
TEXT_COLOUR, DETAIL_COLOUR, EDGE_COLOUR = "#1c2330", "#4d5868", "#7d8899"


def render_svg(blocks: Sequence[Block], titled: bool = True) -> str:
    """Render `blocks` side by side, with their titles if `titled`."""
    groups, left, height, top = [], 0.0, 0.0, 28 if titled else 0
    for block in blocks:
        drawing = _Drawing(block.layer)
        title = f'<text x="4" y="-10" font-weight="600" text-anchor="start">{escape(block.title)}</text>' * titled
        groups.append(f'<g transform="translate({left:g} {top})">{title}\n{drawing.markup}</g>')
        left += max(drawing.width, 7 * len(block.title) * titled) + 24
        height = max(height, top + drawing.y)
    width = left - 24
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height:g}"'
        f' viewBox="0 0 {width:g} {height:g}"'
        f' font-family="system-ui, sans-serif" font-size="12" text-anchor="middle" fill="{TEXT_COLOUR}">\n'
        f'<rect width="100%" height="100%" fill="#fff"/>\n{"".join(groups)}\n</svg>\n'
    )


def _get_box_width(box: Box) -> float:
    return max([6.8 * len(box.label), *(5.8 * len(detail) for detail in box.details)]) + 14


def _get_box_height(box: Box) -> int:
    return 22 + 13 * len(box.details) + 3 * bool(box.details)


class _Drawing:
    """Edges are drawn below boxes, so one edge can span a whole branch."""

    def __init__(self, layer: Layer) -> None:
        self.edges: list[str] = []
        self.shapes = [f'<text x="{STREAM_X}" y="12" font-style="italic" font-size="14">x</text>']
        self.width, self.y = 0.0, 18.0
        for fork in build_forks(layer):
            self.draw_fork(fork)
        self.extend_stream(12)
        self.shapes.append(f'<path d="M{STREAM_X - 5} {self.y:g}h10l-5 8z"/>')
        self.y += 10
        self.markup = "\n".join([*self.edges, *self.shapes])

    def extend_stream(self, length: float, is_visible: bool = True) -> None:
        if is_visible:
            self.edges.append(
                f'<path d="M{STREAM_X} {self.y:g}v{length:g}" stroke="{TEXT_COLOUR}" stroke-width="2.2"/>'
            )
        self.y += length

    def draw_stream_box(self, box: Box | None) -> None:
        if box:
            self.draw_box(box, STREAM_X, self.y + GAP, 76)
            self.extend_stream(GAP + _get_box_height(box))

    def draw_box(self, box: Box, centre: float, top: float, width: float) -> None:
        fill, stroke = BOX_COLOURS[box.kind]
        width, radius = (_get_box_width(box), 11) if box.kind == "scale" else (width, 5)
        font_weight = 400 if box.kind in ("norm", "scale") else 600
        self.shapes.append(
            f'<rect x="{centre - width / 2:g}" y="{top:g}" width="{width:g}" height="{_get_box_height(box)}"'
            f' rx="{radius}" fill="{fill}" stroke="{stroke}"/>'
            f'<text x="{centre:g}" y="{top + 15:g}" font-weight="{font_weight}">{escape(box.label)}</text>'
        )
        self.shapes += [
            f'<text x="{centre:g}" y="{top + 30 + 13 * row:g}" font-size="10" fill="{DETAIL_COLOUR}">'
            f"{escape(detail)}</text>"
            for row, detail in enumerate(box.details)
        ]

    def draw_fork(self, fork: Fork) -> None:
        self.draw_stream_box(fork.before)
        self.extend_stream(14)
        top, column_width = self.y, max(88, *(round(_get_box_width(box)) for chain in fork.branches for box in chain))
        total_width = len(fork.branches) * (column_width + GAP) - GAP
        middle, start = FIRST_COLUMN_X + total_width / 2, top + 12
        if fork.shared:
            self.draw_branch_edge(f"M{STREAM_X} {top:g}{self.format_corner_path(middle)}V{start:g}")
            self.draw_box(fork.shared, middle, start, total_width)
            start += _get_box_height(fork.shared) + GAP
        bottom = start + max(sum(_get_box_height(box) + GAP for box in chain) for chain in fork.branches) + 4
        has_sum = fork.has_skip or len(fork.branches) > 1
        for index, chain in enumerate(fork.branches):
            centre, y = FIRST_COLUMN_X + index * (column_width + GAP) + column_width / 2, start
            entry = (
                f"M{centre:g} {start - GAP:g}"
                if fork.shared
                else f"M{STREAM_X} {top:g}{self.format_corner_path(centre)}"
            )
            self.draw_branch_edge(
                f"{entry}V{bottom - CORNER_RADIUS:g}q0 {CORNER_RADIUS} -{CORNER_RADIUS} {CORNER_RADIUS}H{STREAM_X}"
            )
            for box in chain:
                self.draw_box(box, centre, y, column_width)
                y += _get_box_height(box) + GAP
        if fork.skip:
            self.draw_box(fork.skip, STREAM_X, (top + bottom - _get_box_height(fork.skip)) / 2, 0)
        self.shapes.append(f'<circle cx="{STREAM_X}" cy="{top:g}" r="3"/>')
        if has_sum:
            self.shapes.append(
                f'<path d="M{STREAM_X + SUM_RADIUS + 1} {bottom:g}l7 -4v8z" fill="{EDGE_COLOUR}"/>'
                f'<g stroke="{TEXT_COLOUR}" stroke-width="1.5">'
                f'<circle cx="{STREAM_X}" cy="{bottom:g}" r="{SUM_RADIUS}" fill="#fff"/>'
                f'<path d="M{STREAM_X - 4} {bottom:g}h8m-4 -4v8"/></g>'
            )
        self.extend_stream(bottom - top, is_visible=fork.has_skip)
        self.extend_stream(SUM_RADIUS)
        self.draw_stream_box(fork.after)
        self.width = max(self.width, FIRST_COLUMN_X + total_width + 2)

    @staticmethod
    def format_corner_path(centre: float) -> str:
        return f"H{centre - CORNER_RADIUS:g}q{CORNER_RADIUS} 0 {CORNER_RADIUS} {CORNER_RADIUS}"

    def draw_branch_edge(self, path: str) -> None:
        self.edges.append(f'<path d="{path}" fill="none" stroke="{EDGE_COLOUR}" stroke-width="1.4"/>')
