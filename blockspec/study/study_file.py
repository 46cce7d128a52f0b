"""The schema of a study file."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from blockspec.fields import (
    Count,
    Index,
    Positive,
    Section,
    create_choice_validator,
    define_field,
    format_value,
    parse_integer,
)
from blockspec.spec.structure import FORMAT_VERSION, parse_version
from blockspec.study.recipe import DEFAULT_STEPS, PRETRAINING_LR, LearningRate, Recipe

MAX_VARIANTS, MAX_RUNS = 200, 2000


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _require_unique(values: list[Any]) -> list[Any]:
    if duplicates := [value for index, value in enumerate(values) if value in values[:index]]:
        raise ValueError(f"{format_value(duplicates[0])} is listed twice")
    return values


def _parse_seeds(value: Any) -> Any:
    if isinstance(value, list):
        return value
    if not 1 <= (seed_count := parse_integer(value)) <= MAX_RUNS:
        raise ValueError(f"must be a count from 1 to {MAX_RUNS:,}, or a list of seeds")
    return list(range(seed_count))


def _parse_variant(value: Any) -> dict[str, Any] | str:
    if value is not None and not isinstance(value, dict | str):
        raise ValueError(
            f"expected changes to the base, such as {{norm: rms}}, or a model's name, not {format_value(value)}"
        )
    return value or {}


def _reject_variant_list(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("expected a mapping, not a list; write each variant as `name: {changes}` or `name: MODEL`")
    return value


def _parse_grid_axis(value: Any) -> list[Any]:
    if not isinstance(value, list) or not 1 <= len(value) <= MAX_VARIANTS:
        raise ValueError(f"expected a list of 1 to {MAX_VARIANTS} values to try, such as [layer, rms]")
    return _require_unique(value)


_UNIQUE_LIST_CONSTRAINTS = (Field(min_length=1, max_length=MAX_RUNS), AfterValidator(_require_unique))
LearningRates = Annotated[list[LearningRate], *_UNIQUE_LIST_CONSTRAINTS, BeforeValidator(_wrap_in_list)]
Seeds = Annotated[list[Index], *_UNIQUE_LIST_CONSTRAINTS, BeforeValidator(_parse_seeds)]


class Budget(Section):
    """The length of each run."""

    short_form_key = "steps"

    steps: Count | None = define_field(None, "Optimizer steps.")
    tokens: Positive | None = define_field(None, "Training tokens, rounded to whole steps.")
    flops: Positive | None = define_field(None, "Training FLOPs, so that a cheaper variant takes more steps.")

    @model_validator(mode="after")
    def _require_one_key(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of steps, tokens and flops")
        return self


class SweepRecipe(Recipe):
    """A recipe whose learning rate may be swept."""

    lr: LearningRates = define_field([PRETRAINING_LR], "The peak learning rate, or a list to sweep for each variant.")  # type: ignore[assignment]

    def create_recipe(self, lr: float) -> Recipe:
        return Recipe.model_validate(self.dump_written_keys() | {"lr": lr})


class StudyFile(Section):
    blockspec: Annotated[Literal[1], BeforeValidator(parse_version)] = define_field(
        FORMAT_VERSION, "The format's version."
    )
    name: str = define_field("", "Default: the file's stem.")
    description: str = define_field("", "Free text.")
    base: Annotated[Any, PlainValidator(_parse_variant)] = Field(description="Any MODEL, or an inline spec.")
    set: dict[str, Any] = define_field({}, "Changes to the base, and to any variant that is a MODEL.")
    variants: Annotated[
        dict[str, Annotated[Any, PlainValidator(_parse_variant)]], BeforeValidator(_reject_variant_list)
    ] = define_field({}, "By name: changes to the base, or another MODEL.")
    grid: dict[str, Annotated[Any, PlainValidator(_parse_grid_axis)]] = define_field(
        {}, "Values for keys; every combination is a variant."
    )
    baseline: Annotated[str, BeforeValidator(str)] | None = define_field(
        None, "The variant that the others are compared with. Default: the base."
    )
    match: Annotated[Literal["parameters", "flops", "none"], create_choice_validator("parameters", "flops", "none")] = (
        define_field("none", "Adjust each variant's FFN width until this equals the baseline's.")
    )
    seeds: Seeds = define_field([0, 1, 2], "A count, or a list. A seed determines the initial weights and the batches.")
    budget: Budget = define_field(Budget.model_construct(steps=DEFAULT_STEPS), "One of steps, tokens and flops.")
    training: SweepRecipe = define_field(SweepRecipe.model_construct(), "The options of `train`.")
