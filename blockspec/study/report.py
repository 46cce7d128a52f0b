"""Renders a study's result for a terminal, a browser or a notebook."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from blockspec.compare.formatting import format_count, format_flops
from blockspec.compare.page import Block, Bullets, Cell, Page, Picture, Section, Table
from blockspec.study.results import Contrast, StudyData, VariantResult, compute_mean_loss
from blockspec.study.statistics import CONFIDENCE


class StudyResult(StudyData):
    """The return value of `blockspec.ablate`. It prints as a table, and a notebook also displays its plots."""

    def to_html(self, fragment: bool = False) -> str:
        from blockspec.compare.views import build_architecture_cards, build_cost_table

        variants, length = self.design.variants, self.design.length
        sections = [
            Section("Result", self._build_result_blocks()),
            Section("Plots", [self._render_plots()], "bands and bars span the seeds"),
            *self._build_sweep_sections(),
            Section("Architectures", [build_architecture_cards({variant.name: variant.plan for variant in variants})]),
            Section(
                "Costs",
                [build_cost_table({variant.name: variant.costs for variant in variants})],
                f"one row of {length} tokens",
            ),
        ]
        return self._build_page(sections).render_html(fragment)

    def _repr_html_(self) -> str:
        return self.to_html(fragment=True)

    def __repr__(self) -> str:
        return self._build_page(
            [Section("Result", self._build_result_blocks(terminal=True)), *self._build_sweep_sections()]
        ).render_text()

    def _build_page(self, sections: list[Section]) -> Page:
        return Page(self.design.name, self.design.description, sections)

    def _build_result_blocks(self, terminal: bool = False) -> list[Block]:
        design, baseline = self.design, self.outcomes[0].variant
        has_sweep, has_latency = len(design.training.lr) > 1, self.outcomes[0].latency is not None
        steps_differ = len({variant.steps for variant in design.variants}) > 1
        columns = {"Variant": True, "Held-out loss": True, "Difference": True, "Verdict": True, "Best rate": has_sweep}
        columns |= {"Steps": steps_differ, "Parameters": True, "Training": not terminal, "Latency, ms": has_latency}
        rows = [
            [
                cell
                for cell, is_visible in zip(self._build_row(outcome, contrast), columns.values(), strict=True)
                if is_visible
            ]
            for outcome, contrast in zip(self.outcomes, self.contrasts, strict=True)
        ]
        seeds_text = f"{len(design.seeds)} seeds" if len(design.seeds) > 1 else "one seed"
        steps_text = "Steps" if steps_differ else f"{baseline.steps:,} steps"
        method_text = (
            f"{steps_text} of {design.training.batch} x {design.length} tokens on {Path(design.training.data).name}"
            f" (digest {self.data_digest[:12]})"
            f"{'' if has_sweep else f' at a rate of {design.training.lr[0]:g}'}, with {seeds_text}. "
            f"Losses are in nats per {'masked ' if design.masked else ''}token. "
            f"A difference is from {baseline.name}, paired by seed; "
            f"the intervals hold jointly with {CONFIDENCE:.0%} confidence."
        )
        notes = [note for outcome in self.outcomes for note in self._iterate_notes(outcome)]
        return [
            Table([name for name, is_visible in columns.items() if is_visible], rows, numeric=not terminal),
            method_text,
            Bullets(notes),
        ]

    def _build_row(self, outcome: VariantResult, contrast: Contrast) -> list[str | Cell]:
        variant, latency = outcome.variant, outcome.latency
        interval_text = "" if contrast.low is None else f"{contrast.low:+.4f} to {contrast.high:+.4f}"
        verdict = contrast.verdict + (f" in {outcome.diverged} of {len(outcome.runs)}" if outcome.diverged else "")
        return [
            variant.name,
            "–" if outcome.loss is None else f"{outcome.loss:.4f}",
            "–" if contrast.mean is None else Cell(f"{contrast.mean:+.4f}", interval_text),
            Cell(verdict, "confounded" * variant.confounded, contrast.verdict in ("better", "worse", "diverged")),
            f"{outcome.lr:g}",
            f"{variant.steps:,}",
            format_count(variant.costs.parameters),
            format_flops(self.count_training_flops(variant)),
            "" if latency is None else Cell(f"{latency.median:.2f}", f"{latency.low:.2f}–{latency.high:.2f}"),
        ]

    def _iterate_notes(self, outcome: VariantResult) -> Iterator[str]:
        variant, changes = outcome.variant, "; ".join(map(str, outcome.variant.changes))
        if variant.confounded:
            yield f"{variant.name} has more than one change from the baseline: {changes}"
        elif outcome is not self.outcomes[0]:
            yield f"{variant.name}: {changes or 'the same architecture as the baseline'}"
        if variant.matching:
            yield f"{variant.name}, to match {self.design.match}: {'; '.join(map(str, variant.matching))}"
        if outcome.lr_at_edge and not outcome.diverged:
            yield f"{variant.name} has its best lr, {outcome.lr:g}, at an end of the sweep; extend the range"
        divergences = [
            f"seed {seed} at step {run.step}"
            for seed, run in zip(self.design.seeds, outcome.runs, strict=True)
            if run.diverged
        ]
        if divergences:
            yield f"{variant.name} diverged: {', '.join(divergences)}"

    def _build_sweep_sections(self) -> list[Section]:
        def build_cell(outcome: VariantResult, lr: float) -> Cell:
            loss, runs = compute_mean_loss(outcome.sweep[lr]), outcome.sweep[lr]
            text = f"{sum(run.diverged for run in runs)} diverged" if loss is None else f"{loss:.4f}"
            return Cell(text, marked=lr == outcome.lr and loss is not None)

        learning_rates = sorted(self.design.training.lr)
        rows = [
            [Cell(outcome.variant.name), *(build_cell(outcome, lr) for lr in learning_rates)]
            for outcome in self.outcomes
        ]
        table = Table(["Variant", *(f"{lr:g}" for lr in learning_rates)], rows)
        return [Section("Held-out loss by learning rate", [table])] if len(learning_rates) > 1 else []

    def _render_plots(self) -> Picture:
        from blockspec.compare.plots import Panel, Series, plot_panels

        def build_range_series(outcome: VariantResult, x: list[float], groups: list[list[float]]) -> Series:
            y, low, high = (
                [aggregate(group) if group else None for group in groups] for aggregate in (fmean, min, max)
            )
            return Series(outcome.variant.name, x, y, low, high)

        def build_loss_curve(outcome: VariantResult, baseline_losses: dict[int, list[float]] | None = None) -> Series:
            losses = _group_losses_by_step(outcome)
            if baseline_losses is not None:
                losses = {
                    step: [
                        loss - baseline_loss
                        for loss, baseline_loss in zip(seed_losses, baseline_losses[step], strict=True)
                    ]
                    for step, seed_losses in losses.items()
                    if step in baseline_losses
                }
            return build_range_series(outcome, list(losses), list(losses.values()))

        outcomes, baseline, loss_label = self.outcomes, _group_losses_by_step(self.outcomes[0]), "held-out loss"
        panels = [Panel("Learning", "step", loss_label, [build_loss_curve(outcome) for outcome in outcomes])]
        if len({outcome.variant.steps for outcome in outcomes}) == 1:
            panels.append(
                Panel(
                    "Against the baseline",
                    "step",
                    "difference in loss",
                    [build_loss_curve(outcome, baseline) for outcome in outcomes],
                )
            )
        if latencies := [(outcome, outcome.latency) for outcome in outcomes if outcome.latency]:
            median_series = [
                build_range_series(outcome, [latency.median], [outcome.losses]) for outcome, latency in latencies
            ]
            range_series = [
                Series(outcome.variant.name, [latency.low, latency.high], [outcome.loss] * 2)
                for outcome, latency in latencies
            ]
            latency_label = (
                f"ms for {self.design.length} tokens in onnxruntime on the CPU, with the range of the timings"
            )
            panels.append(
                Panel("Loss against measured latency", latency_label, loss_label, [*median_series, *range_series])
            )
        if len(learning_rates := sorted(self.design.training.lr)) > 1:
            sweep_series = [
                Series(
                    outcome.variant.name,
                    learning_rates,
                    [compute_mean_loss(outcome.sweep[lr]) for lr in learning_rates],
                )
                for outcome in outcomes
            ]
            panels.append(Panel("Loss against learning rate", "peak rate", loss_label, sweep_series, log_x=True))
        if len(panels) % 2:
            size_series = [
                build_range_series(outcome, [outcome.variant.costs.parameters / 1e6], [outcome.losses])
                for outcome in outcomes
            ]
            panels.append(Panel("Loss against size", "millions of parameters", loss_label, size_series))
        return plot_panels(panels)


def _group_losses_by_step(outcome: VariantResult) -> dict[int, list[float]]:
    """Return the seeds' losses at each step that all reached, except step 0, which would dominate a plot's range."""
    points_by_step = list(zip(*(run.points for run in outcome.runs), strict=False))[1:]
    return {points[0].step: [point.held_out_loss for point in points] for points in points_by_step}
