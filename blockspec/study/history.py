"""The loss history of a run, and the identity that distinguishes it from other runs."""

import hashlib
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

from blockspec.plan import Plan
from blockspec.study.data import Corpus
from blockspec.study.recipe import Recipe

# Data is identified by its digest, not its name. The rest affect only speed and memory, so may differ on resuming.
NON_IDENTITY_SETTINGS = ("data", "tokenizer", "token_dtype", "accumulate", "compile")


def hash_architecture(plan: Plan) -> str:
    """Hash the compared fields of `plan`. Fields at their defaults are omitted, so adding one changes no digest."""
    digests: dict[int, str] = {}  # memoized by id(), since most layers of a stack are the same object

    def hash_value(value: object) -> str:
        if isinstance(value, tuple):
            return f"({','.join(map(hash_value, value))})"
        if not is_dataclass(value):
            return repr(
                float(value) if type(value) is int else sorted(value) if isinstance(value, frozenset) else value
            )
        if id(value) not in digests:
            field_values = [
                (field_info, getattr(value, field_info.name)) for field_info in fields(value) if field_info.compare
            ]
            text = ",".join(
                f"{field_info.name}={hash_value(field_value)}"
                for field_info, field_value in field_values
                if field_value != field_info.default
            )
            digests[id(value)] = hashlib.sha256(f"{getattr(value, 'kind', '')}({text})".encode()).hexdigest()
        return digests[id(value)]

    return hash_value(plan)


def build_run_identity(plan: Plan, corpus: Corpus, recipe: Recipe, steps: int, seed: int) -> dict[str, Any]:
    """Return every input that determines a run's result, as JSON-serializable data."""
    settings = {name: getattr(recipe, name) for name in Recipe.model_fields if name not in NON_IDENTITY_SETTINGS}
    resolved = {"data": corpus.digest, "length": corpus.length, "mask_token": corpus.mask_token}
    return {"architecture": hash_architecture(plan), "steps": steps, "seed": seed} | settings | resolved


@dataclass(frozen=True)
class EvaluationPoint:
    step: int
    train_loss: float | None  # the mean since the previous point
    held_out_loss: float


@dataclass
class History:
    """The field names, here and in EvaluationPoint, are keys in training.json and runs.json."""

    step: int = 0  # steps taken
    points: list[EvaluationPoint] = field(default_factory=list)
    diverged: bool = False  # at `step`
    seconds: float = 0.0  # spent in training steps, excluding evaluation and saving
    recent_loss: float = 0.0  # training loss, summed since the last point

    @property
    def loss(self) -> float | None:
        """The last held-out loss, unless the run diverged."""
        return None if self.diverged else self.points[-1].held_out_loss

    def add_point(self, held_out_loss: float) -> None:
        self.points.append(
            EvaluationPoint(self.step, self.recent_loss / (self.step - self.points[-1].step), held_out_loss)
        )
        self.recent_loss = 0.0

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return replace(cls(**data), points=[EvaluationPoint(**point) for point in data["points"]])
