"""The parity result of an export, as stored in `parity.json` and printed by the command line."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from blockspec.formats import FORMAT_VERSIONS

PARITY_FILE = "parity.json"
QUALITY_LABELS = {
    "kl": "KL divergence",
    "top1_agreement": "top-1 agreement",
    "clear_top1_agreement": "on clear choices",
    "cosine": "cosine",
}


@dataclass
class Report:
    name: str
    target: str
    precision: str
    checked: bool = False
    failures: list[str] = field(default_factory=list)
    first_difference: str | None = None  # the first sublayer that differs, after a failure
    errors: dict[str, float] = field(default_factory=dict)  # relative L2, by case
    quality: dict[str, float] = field(default_factory=dict)
    tolerance: dict[str, float | None] = field(default_factory=dict)
    provider: str | None = None
    device: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)  # sublayer: the setting that rules out the fused operator
    kept_in_fp32: dict[str, str] = field(default_factory=dict)  # module name: reason
    notes: list[str] = field(default_factory=list)

    @classmethod
    def create_fp32_report(cls) -> "Report":
        """An empty report at fp32's tolerance, whose results are merged into an export's."""
        return cls("", "", "fp32")

    @property
    def passed(self) -> bool:
        return self.checked and not self.failures

    @property
    def max_error(self) -> float:
        return max(self.errors.values(), key=lambda error: math.inf if math.isnan(error) else error, default=math.nan)

    def to_json(self) -> dict[str, Any]:
        data = {
            "format": FORMAT_VERSIONS["parity report"],
            "passed": self.passed,
            "max_error": self.max_error,
            **asdict(self),
        }
        return _replace_non_finite(data)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        status = "not checked" if not self.checked else "FAILED" if self.failures else "passed"
        lines = [f"{self.name} for {self.target} in {self.precision}: parity {status}"]
        if self.checked:
            limit = f"tolerance {self.tolerance['error']:g}"
            lines.append(
                f"{len(self.errors)} cases on {self.device}: worst relative error {self.max_error:.1e} ({limit})"
            )
        if self.quality:
            lines.append(", ".join(f"{QUALITY_LABELS[name]} {value:.4g}" for name, value in self.quality.items()))
        if self.first_difference:
            lines.append(f"first difference: {self.first_difference}")
        lines += self.failures
        lines += _format_by_reason(self.fallbacks, "unfused or less fused") + _format_by_reason(
            self.kept_in_fp32, "kept in fp32"
        )
        return "\n  ".join(lines + self.notes)


def _format_by_reason(reasons: dict[str, str], label: str) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return [
        f"{label}: {', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''} ({reason})"
        for reason, names in groups.items()
    ]


def _replace_non_finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _replace_non_finite(value) for key, value in data.items()}
    return None if isinstance(data, float) and not math.isfinite(data) else data
