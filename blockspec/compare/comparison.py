"""The comparison of several models that `blockspec compare` prints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from blockspec.compare import views
from blockspec.compare.cost import Costs, compute_costs, get_default_length
from blockspec.compare.description import Description, format_workload
from blockspec.compare.diff import Difference, find_differences
from blockspec.compare.measurements import Probe
from blockspec.compare.page import Block, Page, Section
from blockspec.compare.report import Report, open_named_sources
from blockspec.errors import BlockspecError
from blockspec.model import ModelLike
from blockspec.plan import Plan
from blockspec.spec import Changes

if TYPE_CHECKING:
    from blockspec.compare.bench import BenchResult


def compare_models(
    *models: ModelLike,
    names: Sequence[str] | None = None,
    batch: int = 1,
    length: int | None = None,
    dtype: str | None = None,
    changes: Changes = (),
    probe: bool = False,
    seeds: int | None = None,
    bench: bool = False,
    device: str | None = None,
    threads: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> "Comparison":
    """Compare each of `models` with the first. `changes` apply to every model.

    `batch`, `length` and `dtype` apply to the costs and to `bench`; `seeds` (default 3) requires `probe`;
    `device` (default auto) and `threads` require `bench`.
    """
    if seeds is not None and not probe:
        raise BlockspecError("--seeds (seeds=) has no effect without --probe (probe=True)")
    for option, value in (("device", device), ("threads", threads)):
        if value is not None and not bench:
            raise BlockspecError(f"--{option} ({option}=) has no effect without --bench (bench=True)")
    sources = open_named_sources(models, changes, names, revision, subfolder)
    plans = {name: source.plan for name, source in sources.items()}
    common_length = get_default_length(*plans.values()) if length is None else length
    comparison = Comparison(
        plans, {name: compute_costs(plan, batch, common_length, dtype or "fp32") for name, plan in plans.items()}
    )
    if bench:
        from blockspec.compare.bench import bench as run_benchmark

        options: dict[str, Any] = {
            "batch": batch,
            "length": length,
            "dtype": dtype,
            "device": "auto" if device is None else device,
            "revision": revision,
            "subfolder": subfolder,
            "threads": threads,
        }
        comparison = replace(comparison, bench=run_benchmark(*models, names=list(plans), changes=changes, **options))
    if probe:
        from blockspec.compare import probes

        probe_length = get_default_length(*plans.values(), limit=probes.PROBE_LENGTH)
        seeds = probes.DEFAULT_SEEDS if seeds is None else seeds
        probe_results = [
            replace(probes.probe(source, seeds=seeds, length=probe_length), name=name)
            for name, source in sources.items()
        ]
        comparison = replace(comparison, probes=probe_results)
    return comparison


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    plans: dict[str, Plan]
    costs: dict[str, Costs]
    probes: Sequence[Probe] = ()
    bench: "BenchResult | None" = None

    @property
    def differences(self) -> dict[str, list[Difference]]:
        """The differences from the first model, by model name."""
        baseline = next(iter(self.plans.values()))
        return {name: find_differences(baseline, plan) for name, plan in self.plans.items()}

    def to_records(self) -> list[dict[str, Any]]:
        records = []
        for index, (name, model_differences) in enumerate(self.differences.items()):
            record = Description(self.plans[name], self.costs[name]).to_records()[0]
            record |= {"name": name, "differences": [difference.to_json() for difference in model_differences]}
            record |= {"probe": self.probes[index].to_json()} if self.probes else {}
            record |= {"bench": self.bench.to_records()[index]} if self.bench else {}
            records.append(record)
        return records

    def build_page(self, terminal: bool = False) -> Page:
        baseline_name = next(iter(self.plans))
        cards = views.build_architecture_cards(self.plans, diagrams=not terminal)
        sections = [Section("Differences" if terminal else "Blocks and differences", [cards], f"from {baseline_name}")]
        sections.append(
            Section("Costs", [views.build_cost_table(self.costs)], format_workload(self.costs[baseline_name]))
        )
        if self.probes:
            probe = self.probes[0]
            plots: list[Block] = [] if terminal else [views.build_probe_plots(self.probes)]
            note = f"median and range of {probe.seeds} seeds; one step of gradient descent at {probe.learning_rate:g}"
            sections.append(Section("At initialisation", [*plots, views.build_probe_table(self.probes)], note))
        if self.bench:
            sections += self.bench.build_page().sections
        if not terminal and len(self.plans) > 1 and (settings := views.build_settings_table(self.plans)).rows:
            sections.append(Section("Settings that differ", [settings]))
        return Page(" vs ".join(self.plans), "", sections)
