"""Find the design settings in which two Plans differ."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Literal

from blockspec.compare.design import NO, YES, collect_settings
from blockspec.plan import Plan

Effect = Literal["function", "training", "none"]

EFFECT_BY_TOPIC: dict[str, Effect] = {  # every other topic changes the function
    "fused QKV": "none",
    "initialisation": "training",
    "dropout": "training",
    "balance loss": "training",
}
EFFECT_LABELS = {"function": "", "training": "affects only training", "none": "same function"}


@dataclass(frozen=True)
class Difference:
    topic: str
    before: str
    after: str
    effect: Effect  # what changes: the output for given weights, only training, or neither

    @property
    def changes_function(self) -> bool:
        return self.effect == "function"

    @property
    def text(self) -> str:
        if self.before == NO and self.topic.removeprefix("encoder ") not in ("norm placement", "head"):
            return f"adds {self.topic}" + ("" if self.after == YES else f" ({self.after.removeprefix(f'{YES} ')})")
        if self.after == NO and self.before == YES:
            return f"drops the {self.topic}"
        return f"{self.topic}: {self.before} → {self.after}"

    def __str__(self) -> str:
        return self.text if self.changes_function else f"{self.text} [{EFFECT_LABELS[self.effect]}]"

    def to_json(self) -> dict[str, object]:
        return vars(self) | {"text": self.text, "changes_function": self.changes_function}


def find_differences(a: Plan, b: Plan) -> list[Difference]:
    """Return the changes from `a` to `b`, including derived ones. The list is empty if and only if `a == b`."""
    if a == b:
        return []
    before, after = collect_settings(a), collect_settings(b)
    changes = [  # a topic in only one Plan, such as RoPE theta, is implied by a common topic
        Difference(topic, setting.text, after[topic].text, get_effect(topic))
        for topic, setting in before.items()
        if topic in after and setting.differs_from(after[topic])
    ]
    return changes or [next(_diff_fields(a, b, "plan"))]


def get_effect(topic: str) -> Effect:
    return EFFECT_BY_TOPIC.get(topic.removeprefix("encoder ").removeprefix("cross-attention "), "function")


def _diff_fields(a: object, b: object, path: str) -> Iterator[Difference]:
    """Yield raw field differences: the fallback for changes that settings omit, such as a scale's eighth digit."""
    if a == b:
        return
    if is_dataclass(a) and type(a) is type(b):
        for name in (field.name for field in fields(a) if field.compare):
            yield from _diff_fields(getattr(a, name), getattr(b, name), f"{path}.{name}")
    elif isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from _diff_fields(*pair, f"{path}.{index}")
    else:
        yield Difference(path, repr(a), repr(b), "training" if path.endswith((".std", ".mean")) else "function")
