"""Block diagrams: the layout model, and its terminal and Mermaid renderers. The `svg` module renders the same model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from blockspec.compare.blocks import Block
from blockspec.layers.norm import Norm
from blockspec.layers.residual import Branch, ResidualStep
from blockspec.plan.structure import Layer

BOX_COLOURS = {  # (fill, stroke) by Box.kind
    "norm": ("#fff4d6", "#d9a521"),
    "attention": ("#e1ecfd", "#4c84dc"),
    "ffn": ("#ddf4e8", "#35a273"),
    "scale": ("#f1e7fa", "#9d6bc7"),
}


@dataclass(frozen=True)
class Box:
    kind: str  # a key of BOX_COLOURS
    label: str
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fork:
    """One residual step: the stream forks into a skip connection and branches, which are then summed."""

    before: Box | None  # applied to the residual stream before the fork
    shared: Box | None  # the input norm shared by parallel branches
    branches: list[list[Box]]
    skip: Box | None
    has_skip: bool
    after: Box | None


def build_forks(layer: Layer) -> list[Fork]:
    return [_build_fork(layer, step) for step in layer.steps]


def _build_fork(layer: Layer, step: ResidualStep) -> Fork:
    norm, branches = _build_norm_box(step.norm_in), [_build_branch_boxes(layer, branch) for branch in step.branches]
    if norm and not step.skip_normed and len(branches) == 1:
        branches[0].insert(0, norm)
        norm = None
    return Fork(
        before=norm if step.skip_normed else None,
        shared=None if step.skip_normed else norm,
        branches=branches,
        skip=_build_scale_box(step.skip_scale) if step.skip_scale else None,
        has_skip=step.skip_scale != 0,
        after=_build_norm_box(step.norm_after),
    )


def _build_branch_boxes(layer: Layer, branch: Branch) -> list[Box]:
    scale = Box("scale", "× λ") if branch.learned_scale_width else _build_scale_box(branch.scale)
    summary, mixes_tokens = layer.summarize(branch), layer.sublayer_traces[branch.name].mixes_tokens
    sublayer = Box("attention" if mixes_tokens else "ffn", summary.label, summary.details)
    return [box for box in (_build_norm_box(branch.norm_in), sublayer, _build_norm_box(branch.norm_out), scale) if box]


def _build_norm_box(norm: Norm | None) -> Box | None:
    return None if norm is None else Box("norm", norm.get_label())


def _build_scale_box(scale: float) -> Box | None:
    return None if scale == 1 else Box("scale", f"× {scale:.3g}")


def render_text(layer: Layer) -> str:
    lines = ["x"]
    for fork in build_forks(layer):
        lines += [f"[{fork.before.label}]"] if fork.before else []
        skip_line = "│" if fork.has_skip else " "
        prefix = ("├─" if fork.has_skip else "╰─") + (f"[{fork.shared.label}]─" if fork.shared else "")
        chains = ["─".join(f"[{box.label}]" for box in chain) for chain in fork.branches]
        last_index = len(chains) - 1
        rows = [f"{prefix}{'┬' if last_index else '─'}─{chains[0]}"]
        rows += [
            f"{skip_line:{len(prefix)}}{'╰' if index == last_index else '├'}─{chains[index]}"
            for index in range(1, last_index + 1)
        ]
        width = max(map(len, rows)) + 1
        lines += [row.ljust(width, "─") + ("┤" if index else "╮") for index, row in enumerate(rows)]
        lines += [f"{fork.skip.label:{width}}│"] if fork.skip else []
        lines += [("+ <" if fork.has_skip or last_index else "╭").ljust(width, "─") + "╯"]
        lines += [f"[{fork.after.label}]"] if fork.after else []
    return "\n".join([*lines, "v"])


def _escape_label(text: str) -> str:
    """Escape `text` for Mermaid, since plug-in fields can contain any character."""
    return re.sub(r'["#<>&`\\\x00-\x1f]', lambda match: f"#{ord(match[0])};", text)


def render_mermaid(blocks: Sequence[Block]) -> str:
    lines, node_ids = ["flowchart TB"], count()

    def add_node(shape: str, *sources: str) -> str:
        name = f"n{next(node_ids)}"
        lines.extend([f"    {name}{shape}", *(f"    {source} --> {name}" for source in sources)])
        return name

    def add_chain(source: str, *boxes: Box | None) -> str:
        for box in filter(None, boxes):
            source = add_node(f'["{"<br/>".join(map(_escape_label, [box.label, *box.details]))}"]:::{box.kind}', source)
        return source

    for block in blocks:
        lines.append(f'  subgraph {block.letter} ["{block.title}"]')
        x = add_node('(["x"])')
        for fork in build_forks(block.layer):
            x = add_chain(x, fork.before)
            branch_input = add_chain(x, fork.shared)
            summands = [add_chain(x, fork.skip)] if fork.has_skip else []
            summands += [add_chain(branch_input, *chain) for chain in fork.branches]
            # #43; is an escaped +, which would otherwise start a Markdown list.
            x = add_chain(add_node('(("#43;"))', *summands) if len(summands) > 1 else summands[0], fork.after)
        add_node('(["x"])', x)
        lines.append("  end")
    lines += [
        f"  classDef {kind} fill:{fill},stroke:{stroke},color:#1c2330" for kind, (fill, stroke) in BOX_COLOURS.items()
    ]
    return "\n".join(lines)
