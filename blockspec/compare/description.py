"""The description of one model that `blockspec show` prints."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from blockspec.compare import diagram, equations, views
from blockspec.compare.blocks import find_distinct_blocks, format_layer_pattern, get_stack_name
from blockspec.compare.cost import Costs, compute_costs
from blockspec.compare.design import Setting, collect_settings
from blockspec.compare.formatting import format_layers
from blockspec.compare.page import Block, Bullets, Card, Cards, Code, Page, Section, Table
from blockspec.compare.report import FORMAT_VERSION, Report
from blockspec.compare.svg import render_svg
from blockspec.model import ModelLike, open_model
from blockspec.plan import Plan, Target
from blockspec.plan.kernels import Kernel, select_kernels
from blockspec.plan.target import TARGETS
from blockspec.spec import Changes


def describe(
    model: ModelLike,
    *,
    batch: int = 1,
    length: int | None = None,
    dtype: str = "fp32",
    changes: Changes = (),
    revision: str | None = None,
    subfolder: str | None = None,
) -> "Description":
    """Return the equations, diagrams and costs of `model`, without loading or initialising weights."""
    plan = open_model(model, changes, revision=revision, subfolder=subfolder, needs_weights=False).plan
    return Description(plan, compute_costs(plan, batch, length, dtype))


def format_workload(costs: Costs) -> str:
    return f"batch {costs.batch:,}, length {costs.length:,}, {costs.dtype}"


def _format_norm_note(settings: dict[str, Setting], prefix: str) -> list[str]:
    if f"{prefix}norm gain" not in settings:
        return []
    kind, eps, gain, bias = (settings[f"{prefix}norm {topic}"].text for topic in ("type", "eps", "gain", "bias"))
    return [f"Norms: {kind}. Eps: {eps}. Gain: {gain}. Bias: {bias}."]


@dataclass(frozen=True, repr=False)
class Description(Report):
    plan: Plan
    costs: Costs

    def to_svg(self) -> str:
        return render_svg(find_distinct_blocks(self.plan))

    def to_mermaid(self) -> str:
        return diagram.render_mermaid(find_distinct_blocks(self.plan))

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **self.to_records()[0]}

    def to_records(self) -> list[dict[str, Any]]:
        plan = self.plan
        blocks = [
            {
                "name": block.letter,
                "stack": block.stack or None,
                "layers": block.layers,
                "wiring": equations.format_wiring(block.layer),
                "definitions": equations.format_definitions(block.layer),
            }
            for block in find_distinct_blocks(plan)
        ]
        kernel_groups = [
            {"sublayer": sublayer, "layers": layers, **dict(zip(TARGETS, map(asdict, kernels), strict=True))}
            for (sublayer, kernels), layers in self._group_layers_by_kernel().items()
        ]
        return [
            {
                "name": plan.name or "model",
                "description": plan.description,
                **asdict(self.costs),
                "pattern": format_layer_pattern(plan),
                "input": [line for stack in plan.stacks for line in equations.format_input(stack)],
                "blocks": blocks,
                "output": [line for stack in plan.stacks for line in equations.format_output(plan, stack)],
                "kernels": kernel_groups,
                "settings": {topic: setting.text for topic, setting in collect_settings(plan).items()},
            }
        ]

    def build_page(self, terminal: bool = False) -> Page:
        plan, blocks, settings, sections = self.plan, find_distinct_blocks(self.plan), collect_settings(self.plan), []
        for stack in plan.stacks:
            name, cards = get_stack_name(plan, stack), []
            for block in (block for block in blocks if block.stack == name):
                lines = Code([*equations.format_wiring(block.layer), "", *equations.format_definitions(block.layer)])
                cards.append(Card(block.title, [views.build_block_picture(block), lines]))
            content: list[Block] = [
                Code(equations.format_input(stack)),
                Cards(cards, "wide"),
                Code(equations.format_output(plan, stack)),
            ]
            content += _format_norm_note(settings, "encoder " if stack is plan.encoder else "")
            shape = f"d_model {stack.d_model:,}" + (f", vocabulary {stack.vocab_size:,}" if stack.vocab_size else "")
            sections.append(Section(name.capitalize() or "Architecture", content, shape))
        tables = {
            "In all": views.build_cost_table({plan.name: self.costs}),
            "By part": views.build_parts_table(self.costs),
        }
        sections += [
            Section("Layer pattern", [Code([format_layer_pattern(plan)])]),
            Section(
                "Costs", [Cards([Card(title, [table]) for title, table in tables.items()])], format_workload(self.costs)
            ),
        ]
        if plan.stack.attentions or (plan.encoder and plan.encoder.attentions):
            sections.append(self._build_kernel_section())
        if not terminal:
            sections.append(
                Section("Settings", [Table(["", ""], views.build_settings_table({"": plan}).rows, numeric=False)])
            )
        return Page(plan.name, plan.description, sections)

    def _group_layers_by_kernel(self) -> dict[tuple[str, tuple[Kernel, ...]], list[int]]:
        """Group layer indices by sublayer label and by the kernels selected for each target."""
        kernels_by_target, groups = (
            [select_kernels(self.plan, Target.from_options(name)) for name in TARGETS],
            defaultdict(list),
        )
        for name in kernels_by_target[0]:
            stack, _, suffix = name.partition("layers.")
            layer, _, sublayer = suffix.partition(".")
            label = f"{stack.replace('.', ' ')}{sublayer}"
            groups[label, tuple(kernels[name] for kernels in kernels_by_target)].append(int(layer))
        return groups

    def _build_kernel_section(self) -> Section:
        groups = self._group_layers_by_kernel()
        rows = [
            [f"{sublayer}, {format_layers(layers)}", *(kernel.operator for kernel in kernels)]
            for (sublayer, kernels), layers in groups.items()
        ]
        reasons = dict.fromkeys(
            f"{target} falls back to {kernel.operator} because of: {kernel.reason}"
            for _, kernels in groups
            for target, kernel in zip(TARGETS, kernels, strict=True)
            if kernel.reason
        )
        table = Table(["", *(f"{name}, {Target.from_options(name).dtype}" for name in TARGETS)], rows, numeric=False)
        return Section("Attention kernels", [table, Bullets(list(reasons))], "by export target")
