"""Study results: each variant at its best learning rate, compared with the baseline on paired seeds."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from blockspec.compare.measurements import Spread
from blockspec.compare.page import format_csv
from blockspec.study.design import Design, Variant
from blockspec.study.history import History
from blockspec.study.recipe import Recipe
from blockspec.study.statistics import CONFIDENCE, compute_confidence_interval

RESULT_FORMAT = 1


@dataclass(frozen=True)
class VariantResult:
    variant: Variant
    sweep: Mapping[float, list[History]]  # by learning rate, in seed order
    latency: Spread | None = None  # in onnxruntime at batch size 1, in milliseconds

    @cached_property
    def lr(self) -> float:
        """The learning rate with the fewest diverged runs, and then the lowest mean loss."""

        def compute_sort_key(lr: float) -> tuple[int, float]:
            losses = [run.loss for run in self.sweep[lr] if run.loss is not None]
            return -len(losses), fmean(losses) if losses else math.inf

        return min(sorted(self.sweep), key=compute_sort_key)

    @property
    def runs(self) -> list[History]:
        return self.sweep[self.lr]

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs)

    @property
    def losses(self) -> list[float]:
        """The final loss of each seed. Empty if any diverged, to avoid survivorship bias."""
        return [] if self.diverged else [run.points[-1].held_out_loss for run in self.runs]

    @property
    def loss(self) -> float | None:
        return compute_mean_loss(self.runs)

    @property
    def lr_at_edge(self) -> bool:
        return len(self.sweep) > 1 and self.lr in (min(self.sweep), max(self.sweep))


def compute_mean_loss(runs: list[History]) -> float | None:
    losses = [run.loss for run in runs if run.loss is not None]
    return fmean(losses) if len(losses) == len(runs) else None


@dataclass(frozen=True)
class Contrast:
    """A variant's loss minus the baseline's, with its confidence interval."""

    verdict: str
    mean: float | None = None
    low: float | None = None
    high: float | None = None


def compute_contrast(outcome: VariantResult, baseline: VariantResult, comparison_count: int) -> Contrast:
    """Compare paired losses. The interval is Bonferroni-corrected for `comparison_count` comparisons."""
    if outcome.diverged:
        return Contrast("diverged")
    if outcome is baseline:
        return Contrast("baseline")
    if baseline.diverged:
        return Contrast("the baseline diverged")
    differences = [loss - baseline_loss for loss, baseline_loss in zip(outcome.losses, baseline.losses, strict=True)]
    if not any(differences):
        return Contrast("identical", 0.0, 0.0, 0.0)
    if (bounds := compute_confidence_interval(differences, 1 - (1 - CONFIDENCE) / comparison_count)) is None:
        return Contrast("one seed cannot tell", differences[0])
    low, high = bounds
    return Contrast(
        "better" if high < 0 else "worse" if low > 0 else "no clear difference", fmean(differences), low, high
    )


@dataclass(frozen=True, repr=False)
class StudyData:
    design: Design
    outcomes: list[VariantResult]  # the baseline is first
    device: str
    trained: int  # count of runs trained by this call; the rest were loaded from the store
    data_digest: str  # SHA-256 of the token ids

    @cached_property
    def contrasts(self) -> list[Contrast]:
        return [
            compute_contrast(outcome, self.outcomes[0], max(len(self.outcomes) - 1, 1)) for outcome in self.outcomes
        ]

    def count_training_flops(self, variant: Variant) -> int:
        return variant.costs.training_flops * self.design.training.batch * variant.steps

    def to_json(self) -> dict[str, Any]:
        design = self.design
        training = {name: getattr(design.training, name) for name in Recipe.model_fields} | {"length": design.length}
        return {
            "format": RESULT_FORMAT,
            "name": design.name,
            "description": design.description,
            "baseline": design.variants[0].name,
            "objective": "masked" if design.masked else "causal",
            "device": self.device,
            "seeds": design.seeds,
            "match": design.match,
            "training": training,
            "data_digest": self.data_digest,
            "confidence": CONFIDENCE,
            "variants": [
                self._summarize_variant(outcome, contrast)
                | {
                    "changes": [change.to_json() for change in outcome.variant.changes],
                    "matching": [change.to_json() for change in outcome.variant.matching],
                    "spec": outcome.variant.spec.dump_written_keys(short=True),
                    "runs": [
                        run | {"curve": [asdict(point) for point in points]} for run, points in self._list_runs(outcome)
                    ],
                }
                for outcome, contrast in zip(self.outcomes, self.contrasts, strict=True)
            ],
        }

    def to_csv(self) -> str:
        """Return CSV with one row per run, each repeating its variant's summary."""
        rows = []
        for outcome, contrast in zip(self.outcomes, self.contrasts, strict=True):
            variant = outcome.variant
            changes = {
                "changes": "; ".join(map(str, variant.changes)),
                "matching": "; ".join(map(str, variant.matching)),
            }
            summary = self._summarize_variant(outcome, contrast) | changes
            for run, _ in self._list_runs(outcome):
                run_fields = {f"run_{key}": value for key, value in run.items()}
                rows.append(summary | run_fields | {"data_digest": self.data_digest})
        return format_csv(rows)

    def _summarize_variant(self, outcome: VariantResult, contrast: Contrast) -> dict[str, Any]:
        variant, latency = outcome.variant, outcome.latency
        return {
            "name": variant.name,
            "loss": outcome.loss,
            "difference": contrast.mean,
            "difference_low": contrast.low,
            "difference_high": contrast.high,
            "verdict": contrast.verdict,
            "confounded": variant.confounded,
            "diverged_seeds": outcome.diverged,
            "lr": outcome.lr,
            "lr_at_edge": outcome.lr_at_edge,
            "steps": variant.steps,
            "parameters": variant.costs.parameters,
            "training_flops": self.count_training_flops(variant),
            "latency_ms": latency and latency.median,
            "latency_low_ms": latency and latency.low,
            "latency_high_ms": latency and latency.high,
        }

    def _list_runs(self, outcome: VariantResult) -> list[tuple[dict[str, Any], list[Any]]]:
        return [
            ({"seed": seed, "lr": lr, "loss": run.loss, "diverged_at": run.step if run.diverged else None}, run.points)
            for lr, runs in outcome.sweep.items()
            for seed, run in zip(self.design.seeds, runs, strict=True)
        ]
