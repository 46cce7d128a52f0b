"""Build page blocks from Plans, costs and measurements."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from blockspec.compare import diagram, equations
from blockspec.compare.blocks import Block, find_distinct_blocks, format_layer_pattern
from blockspec.compare.cost import Costs, sort_parts
from blockspec.compare.design import NO, collect_settings
from blockspec.compare.diff import find_differences
from blockspec.compare.formatting import format_bytes, format_count, format_flops
from blockspec.compare.measurements import Probe, Spread, Timing
from blockspec.compare.page import Block as PageBlock
from blockspec.compare.page import Bullets, Card, Cards, Cell, Code, Picture, Table, get_colour
from blockspec.compare.svg import render_svg
from blockspec.plan import Plan

MAX_BLOCKS_PER_CARD = 4

Row = tuple[str, str, Callable[[float], str]]  # (label, field name, value formatter)

COST_ROWS: tuple[Row, ...] = (
    ("Parameters", "parameters", "{:,}".format),
    ("Active parameters", "active_parameters", "{:,}".format),
    ("Non-embedding parameters", "non_embedding_parameters", "{:,}".format),
    ("Prefill", "prefill_flops", format_flops),
    ("Of that, on masked scores", "masked_flops", format_flops),
    ("Decoding one token", "decode_flops", format_flops),
    ("Training step", "training_flops", format_flops),
    ("Weights", "weight_bytes", format_bytes),
    ("KV cache", "kv_cache_bytes", format_bytes),
    ("KV cache, at its least", "least_kv_cache_bytes", format_bytes),
)
# Each key's row is omitted if it equals the field that it maps to.
REDUNDANT_FIELDS = {"active_parameters": "parameters", "least_kv_cache_bytes": "kv_cache_bytes"}
TIMING_ROWS: tuple[Row, ...] = (
    ("Prefill, ms", "prefill_ms", lambda ms: _format_number(ms)),
    ("Prefill, tokens/s", "prefill_tokens_per_s", "{:,.0f}".format),
    ("Decode, ms a step", "decode_ms", lambda ms: _format_number(ms)),
    ("Decode, tokens/s", "decode_tokens_per_s", "{:,.0f}".format),
    ("Process memory", "memory_bytes", format_bytes),
    ("Files", "file_bytes", format_bytes),
)


def build_block_picture(block: Block) -> Picture:
    return Picture(
        render_svg([block], titled=False),
        "; ".join(equations.format_wiring(block.layer)),
        diagram.render_text(block.layer),
    )


def build_architecture_cards(plans: Mapping[str, Plan], diagrams: bool = True) -> Cards:
    """Return a card for each of `plans`, with its block diagrams and its differences from the first."""
    cards, (baseline_name, baseline) = [], next(iter(plans.items()))
    for index, (name, plan) in enumerate(plans.items()):
        blocks = find_distinct_blocks(plan)
        content: list[PageBlock] = [plan.description] if diagrams else []
        for block in blocks[:MAX_BLOCKS_PER_CARD] if diagrams else ():
            content += [block.title] if len(blocks) > 1 else []
            content += [Code(equations.format_wiring(block.layer)), build_block_picture(block)]
        if len(blocks) > MAX_BLOCKS_PER_CARD and diagrams:
            content.append(f"There are {len(blocks)} distinct blocks in all: {format_layer_pattern(plan)}.")
        if index:
            changes = [str(difference) for difference in find_differences(baseline, plan)]
            content.append(Bullets(changes or [f"no difference from {baseline_name}"]))
        if content:
            cards.append(Card(name, content, get_colour(index)))
    return Cards(cards, "aligned" if all(len(find_distinct_blocks(plan)) == 1 for plan in plans.values()) else "free")


def build_settings_table(plans: Mapping[str, Plan]) -> Table:
    """Tabulate all enabled settings of one Plan, or the settings on which several differ, marked against the first."""
    settings_per_plan, rows = [collect_settings(plan) for plan in plans.values()], []
    for topic in dict.fromkeys(topic for plan_settings in settings_per_plan for topic in plan_settings):
        settings = [plan_settings.get(topic) for plan_settings in settings_per_plan]
        first, *others = filter(None, settings)
        if any(setting.differs_from(first) for setting in others) or (len(plans) == 1 and first.text != NO):
            cells = [
                Cell(setting.text, marked=setting.differs_from(first)) if setting else Cell("–") for setting in settings
            ]
            rows.append([Cell(topic), *cells])
    return Table(["", *plans], rows, numeric=False)


def build_cost_table(costs: Mapping[str, Costs]) -> Table:
    def is_informative(field: str) -> bool:
        reference_field = REDUNDANT_FIELDS.get(field, "")
        return any(
            getattr(model_costs, field) not in (None, 0, getattr(model_costs, reference_field, None))
            for model_costs in costs.values()
        )

    return _build_comparison_table(costs, [row for row in COST_ROWS if is_informative(row[1])])


def build_parts_table(costs: Costs) -> Table:
    def build_share_cell(by_part: Mapping[str, int], part: str, format_value: Callable[[float], str]) -> Cell:
        return (
            Cell(format_value(by_part[part]), f"{by_part[part] / sum(by_part.values()):.1%}")
            if part in by_part
            else Cell("")
        )

    sizes, flops = costs.parameters_by_part, costs.prefill_flops_by_part
    parts = sort_parts({*sizes, *flops})
    rows = [
        [Cell(part), build_share_cell(sizes, part, format_count), build_share_cell(flops, part, format_flops)]
        for part in parts
    ]
    return Table(["", "Parameters", "Prefill"], rows)


def build_timing_table(timings: Sequence[Timing]) -> Table:
    rows = [row for row in TIMING_ROWS if any(getattr(timing, row[1]) is not None for timing in timings)]
    table = _build_comparison_table({timing.name: timing for timing in timings}, rows)
    graphs = [", ".join(filter(None, (timing.target, timing.dtype, timing.quantize))) for timing in timings]
    return Table(table.header, [["Graph", *graphs], ["Device", *(timing.device for timing in timings)], *table.rows])


def build_probe_table(probes: Sequence[Probe]) -> Table:
    rows: dict[str, Callable[[Probe], Spread]] = {
        "Stream RMS, first layer": lambda probe: probe.layers[0].stream,
        "Stream RMS, last layer": lambda probe: probe.layers[-1].stream,
        "Token diversity, last layer": lambda probe: probe.layers[-1].diversity,
        "Last branch's share of the stream": lambda probe: probe.branches[-1].share,
        "Gradient norm, first layer": lambda probe: probe.layers[0].gradient,
        "Gradient norm, last layer": lambda probe: probe.layers[-1].gradient,
        "Query gradient, last layer": lambda probe: probe.layers[-1].query_gradient,
        "Output change, updating the matrices": lambda probe: probe.matrix_update,
        "Output change, updating everything": lambda probe: probe.update,
    }
    cells = [
        [Cell(label), *(_build_spread_cell(get_spread(probe), _format_number) for probe in probes)]
        for label, get_spread in rows.items()
    ]
    return Table(["", *(probe.name for probe in probes)], cells)


def build_probe_plots(probes: Sequence[Probe]) -> Picture:
    from blockspec.compare.plots import Panel, Series, plot_panels

    def build_series(name: str, points: Sequence[tuple[int, Spread]]) -> Series:
        values = ([getattr(spread, field) for _, spread in points] for field in ("median", "low", "high"))
        return Series(name, [x for x, _ in points], *values)

    def build_layer_panel(title: str, label: str, field: str) -> Panel:
        lines = [
            build_series(probe.name, list(enumerate(getattr(layer, field) for layer in probe.layers)))
            for probe in probes
        ]
        return Panel(title, "layer", label, lines, log_y=True)

    shares: dict[str, dict[str, list[tuple[int, Spread]]]] = defaultdict(lambda: defaultdict(list))
    for probe in probes:
        depths = {layer.name: depth for depth, layer in enumerate(probe.layers)}
        for branch in probe.branches:
            layer, _, name = branch.name.rpartition(".")
            shares[name.rstrip("0123456789_")][probe.name].append((depths[layer], branch.share))
    titles = {"attention": "Attention's", "cross_attention": "Cross-attention's", "ffn": "The FFN's"}
    panels = [
        build_layer_panel("Residual stream", "RMS", "stream"),
        build_layer_panel("Gradient", "L2 norm", "gradient"),
        build_layer_panel("Change after updating the matrices", "relative L2", "change"),
    ]
    for kind, lines in shares.items():
        share_series = [build_series(name, points) for name, points in lines.items()]
        panels.append(
            Panel(
                f"{titles.get(kind, kind)} contribution", "layer", "RMS of write / RMS of sum", share_series, log_y=True
            )
        )
    panels.append(build_layer_panel("Token diversity", "share that varies by token", "diversity"))
    return plot_panels(panels, columns=3)


def _build_comparison_table(results: Mapping[str, Any], rows: Sequence[Row]) -> Table:
    """Tabulate `results` in columns. Numbers are annotated with their change from the first, Spreads with ranges."""
    cells = []
    for label, field, format_value in rows:
        values, row = [getattr(result, field) for result in results.values()], [Cell(label)]
        for value in values:
            if value is None or isinstance(value, Spread):
                row.append(Cell("–") if value is None else _build_spread_cell(value, format_value))
            elif field.endswith("_per_s"):  # only the times' spreads can say whether these differ
                row.append(Cell(format_value(value)))
            else:
                change = _format_change(value / values[0]) if values[0] and value != values[0] else ""
                row.append(Cell(format_value(value), change))
        cells.append(row)
    return Table(["", *results] if len(results) > 1 else ["", ""], cells)


def _format_change(ratio: float) -> str:
    return f"{100 * (ratio - 1):+.2g}%" if 0.5 < ratio < 1.5 else f"×{_format_number(ratio)}"


def _build_spread_cell(spread: Spread, format_value: Callable[[float], str]) -> Cell:
    """Return a cell with the median and range of `spread`. A narrow range is shown as ± its largest deviation."""
    text, max_deviation = format_value(spread.median), max(spread.high - spread.median, spread.median - spread.low)
    if format_value(spread.low) == format_value(spread.high):
        return Cell(text)
    is_narrow = max_deviation < 0.5 * spread.median
    return Cell(
        text,
        f"±{math.ceil(100 * max_deviation / spread.median)}%"
        if is_narrow
        else f"{format_value(spread.low)}–{format_value(spread.high)}",
    )


def _format_number(value: float) -> str:
    return "overflow" if value == math.inf else f"{value:,.0f}" if 999.5 <= value < 1e6 else f"{value:.3g}"
