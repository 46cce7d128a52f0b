"""Resolves a study file into its variants, and reports every error with its source location before any run starts."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from blockspec.compare.cost import Costs, compute_costs
from blockspec.compare.diff import Difference, find_differences
from blockspec.errors import BlockspecError
from blockspec.model import Source, open_model
from blockspec.model.locations import locate_model
from blockspec.plan import Plan, make_plan
from blockspec.spec import Problem, Spec, SpecError, load_spec
from blockspec.spec.document import Document, read_document
from blockspec.spec.loading import find_spec
from blockspec.spec.problems import KeyPath
from blockspec.study.matching import match_cost
from blockspec.study.recipe import Recipe, is_masked, locate_data, validate_section
from blockspec.study.study_file import MAX_RUNS, MAX_VARIANTS, StudyFile, SweepRecipe

MAX_STEPS = 1 << 30
MISPLACED_KEY_HINTS = {
    **dict.fromkeys(("steps", "max_steps", "tokens", "flops"), "the run length belongs under `budget`"),
    **dict.fromkeys(Recipe.model_fields, "it belongs under `training`, which all variants share"),
}

StudyLike = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Variant:
    name: str
    spec: Spec
    steps: int
    costs: Costs  # for a batch size of 1
    changes: list[Difference]  # from the baseline, before any matching
    matching: list[Difference]  # changes made by cost matching

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.spec)

    @property
    def confounded(self) -> bool:
        """Whether more than one change from the baseline can affect the loss."""
        return sum(change.effect != "none" for change in self.changes) > 1


@dataclass(frozen=True)
class Design:
    name: str
    description: str
    variants: list[Variant]  # the baseline is first
    match: str
    seeds: list[int]
    training: SweepRecipe
    length: int
    masked: bool
    base: Source  # provides the tokenizer for all variants


def load_design(study: StudyLike) -> Design:
    """Load and validate `study`. Paths are relative to its file, or for a mapping to the working directory."""
    if isinstance(study, Mapping):
        return _DesignLoader(dict(study), None, Path(), "study").build_design()
    document = read_document(path := Path(study).expanduser())
    if not isinstance(document.data, dict):
        raise SpecError([document.locate(Problem((), "a study is a mapping of keys, such as `base: pre-norm`"))])
    return _DesignLoader(document.data, document, path.parent, path.stem).build_design()


class _DesignLoader:
    def __init__(self, data: dict[str, Any], document: Document | None, base_directory: Path, stem: str) -> None:
        self.document, self.base_directory, self.stem = document, base_directory, stem
        self.problems: list[Problem] = []
        with self.collect_errors(()):
            if "base" not in data and data.keys() & {"d_model", "extends"}:
                raise BlockspecError("this is a spec, not a study; a study names its spec as `base:`")
            self.study_file = validate_section(StudyFile, data)
        self.raise_problems()

    @contextmanager
    def collect_errors(
        self, key_path: KeyPath, key_locations: Mapping[KeyPath, KeyPath] | None = None
    ) -> Iterator[None]:
        """Collect errors under `key_path`. `key_locations` maps key paths in a spec to key paths in the study."""
        try:
            yield
        except SpecError as error:
            self.problems += [self.locate_problem(problem, key_path, key_locations or {}) for problem in error.problems]
        except BlockspecError as error:
            self.problems.append(self.locate_problem(Problem((), str(error)), key_path, {}))

    def locate_problem(self, problem: Problem, key_path: KeyPath, key_locations: Mapping[KeyPath, KeyPath]) -> Problem:
        if problem.location is not None:  # already located in a spec file
            return problem
        if problem.kind == "unknown" and (hint := MISPLACED_KEY_HINTS.get(str(problem.path[-1]))):
            problem = replace(problem, message=f"unknown key; {hint}")
        path = (*key_path, *problem.path)
        for spec_path, study_path in key_locations.items():
            if spec_path[: len(problem.path)] == problem.path[: len(spec_path)] and problem.path:
                path = (*study_path, *problem.path[len(spec_path) :])
        problem = replace(problem, path=path)
        return problem if self.document is None else self.document.locate(problem)

    def raise_problems(self) -> None:
        if self.problems:
            raise SpecError(self.problems)

    def resolve_name(self, name: str) -> str:
        """Return an absolute path or a hub id, which denotes the same model from any working directory."""
        location = locate_model(name, self.base_directory)
        return str(location.absolute()) if isinstance(location, Path) else location

    def open_source(self, model: str | dict[str, Any], key_path: KeyPath) -> Source | None:
        """Open `model` with the study's `set` applied. On an error, collect it under `key_path` and return None."""
        with self.collect_errors(key_path):
            if isinstance(model, dict) and isinstance(parent_name := model.get("extends"), str):
                model = model | {"extends": str(find_spec(parent_name, self.base_directory).absolute())}
            source = open_model(locate_model(model, self.base_directory) if isinstance(model, str) else model)
            with self.collect_errors(("set",), _locate_keys(self.study_file.set, ("set",))):
                return open_model(source, self.study_file.set)
        return None

    def expand_variants(self, base: Spec) -> dict[str, tuple[Spec, KeyPath]]:
        """Return the spec and the key path of each named variant at each grid point, by name."""
        study_file, specs = self.study_file, {}
        for label, variant in (study_file.variants or {"": {}}).items():
            key_path: KeyPath = ("variants", label) if study_file.variants else ("grid",)
            if isinstance(variant, dict):
                parent_spec, changes = base, variant
            elif source := self.open_source(variant, key_path):
                parent_spec, changes = source.spec, {}
            else:
                continue
            for grid_point in product(*(enumerate(values) for values in study_file.grid.values())):
                grid_changes = {name: value for name, (_, value) in zip(study_file.grid, grid_point, strict=True)}
                grid_locations = {
                    _split_key_path(name): ("grid", name, index)
                    for name, (index, _) in zip(study_file.grid, grid_point, strict=True)
                }
                grid_labels = [f"{name}={_format_grid_value(value)}" for name, value in grid_changes.items()]
                with self.collect_errors(key_path, _locate_keys(changes, key_path) | grid_locations):
                    if conflicting_keys := changes.keys() & grid_changes.keys():
                        raise BlockspecError(f"sets {min(conflicting_keys)}, which the grid would replace")
                    name = ", ".join([label, *grid_labels] if label else grid_labels)
                    if name in specs or not name.strip():
                        raise BlockspecError("needs a unique, non-empty name")
                    specs[name] = (_apply_changes(parent_spec, changes | grid_changes), key_path)
        return specs

    def build_design(self) -> Design:
        study_file, training = self.study_file, self.study_file.training
        variant_count = max(len(study_file.variants), 1) * math.prod(map(len, study_file.grid.values()))
        with self.collect_errors(("grid",) if study_file.grid else ("variants",)):
            if not study_file.variants and not study_file.grid:
                raise BlockspecError("a study needs `variants` or a `grid`")
            if variant_count > MAX_VARIANTS or variant_count * len(study_file.seeds) * len(training.lr) > MAX_RUNS:
                sizes = (
                    f"{variant_count:,} variants x {len(study_file.seeds)} seeds x {len(training.lr)} learning rates"
                )
                raise BlockspecError(f"{sizes} exceed the limit of {MAX_VARIANTS} variants or {MAX_RUNS:,} runs")
        base = self.open_source(study_file.base, ("base",))
        self.raise_problems()
        assert base is not None
        specs = self.expand_variants(base.spec)
        self.raise_problems()
        specs = self.order_baseline_first(specs, base)
        plans = {name: replace(make_plan(spec), name=name) for name, (spec, _) in specs.items()}
        baseline = next(iter(plans.values()))
        for name, plan in plans.items():
            with self.collect_errors(specs[name][1]):
                if is_masked(plan) == baseline.stack.causal:
                    raise BlockspecError(
                        "differs from the baseline in `causal`; causal and masked losses are not comparable"
                    )
                if plan.head.outputs != baseline.head.outputs:
                    raise BlockspecError("differs from the baseline in vocab_size, so their losses are not comparable")
        with self.collect_errors(("training", "length")):
            length = training.resolve_length(list(plans.values()))
        self.raise_problems()
        variants = []
        for name, (spec, key_path) in specs.items():
            with self.collect_errors(key_path):
                variants.append(self.build_variant(name, spec, baseline, length))
        self.raise_problems()
        resolved_paths = {"data": locate_data(training.data, self.base_directory)}
        if training.tokenizer:
            resolved_paths["tokenizer"] = self.resolve_name(training.tokenizer)
        training, masked = training.model_copy(update=resolved_paths), is_masked(baseline)
        name = study_file.name or self.stem
        return Design(
            name, study_file.description, variants, study_file.match, study_file.seeds, training, length, masked, base
        )

    def order_baseline_first(
        self, specs: dict[str, tuple[Spec, KeyPath]], base: Source
    ) -> dict[str, tuple[Spec, KeyPath]]:
        """Move the baseline first. By default it is the first variant equal to `base`, or else `base` is added."""
        baseline_name = self.study_file.baseline or next(
            (name for name, (spec, _) in specs.items() if make_plan(spec) == base.plan), None
        )
        if baseline_name is None or (len(specs) == 1 and not self.study_file.baseline):
            baseline_name, specs = "base", {"base": (base.spec, ("base",))} | specs
            with self.collect_errors(specs[baseline_name][1]):
                if specs[baseline_name][0] is not base.spec:
                    raise BlockspecError(
                        "has the name reserved for the unchanged base; rename it, or write `baseline: base`"
                    )
        with self.collect_errors(("baseline",)):
            if baseline_name not in specs:
                raise BlockspecError(f"there is no variant {baseline_name!r}; the variants are {'; '.join(specs)}")
        self.raise_problems()
        return {baseline_name: specs[baseline_name]} | specs

    def build_variant(self, name: str, spec: Spec, baseline: Plan, length: int) -> Variant:
        def compute_cost(plan: Plan) -> int:
            return plan.size if self.study_file.match == "parameters" else compute_costs(plan, 1, length).training_flops

        unmatched_plan = plan = make_plan(spec)
        if self.study_file.match != "none":
            try:
                plan = make_plan(spec := match_cost(spec, compute_cost, compute_cost(baseline)))
            except BlockspecError as error:
                raise BlockspecError(f"{name} cannot match the baseline's {self.study_file.match}: {error}") from None
        row_costs, budget, batch_size = (
            compute_costs(plan, 1, length),
            self.study_file.budget,
            self.study_file.training.batch,
        )
        steps = budget.steps or round(
            (budget.tokens or 0) / (batch_size * length) + (budget.flops or 0) / (batch_size * row_costs.training_flops)
        )
        if not 1 <= steps <= MAX_STEPS:
            raise BlockspecError(f"the budget gives {name} {steps:,} steps; it must give from 1 to {MAX_STEPS:,}")
        return Variant(
            name,
            spec,
            steps,
            row_costs,
            find_differences(baseline, unmatched_plan),
            find_differences(unmatched_plan, plan),
        )


def _apply_changes(spec: Spec, changes: dict[str, Any]) -> Spec:
    return load_spec(spec, {"description": None} | changes) if changes else spec  # `description` is not inherited


def _format_grid_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")


def _split_key_path(dotted_key: str) -> KeyPath:
    return tuple(dotted_key.split("."))


def _locate_keys(changes: Mapping[str, Any], key_path: KeyPath) -> dict[KeyPath, KeyPath]:
    return {_split_key_path(name): (*key_path, name) for name in changes}
