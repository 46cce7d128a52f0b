"""Collects a spec's problems, and tracks which written values have an effect."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from pydantic import ValidationError

from blockspec.fields import Section
from blockspec.layers.sublayer import is_sublayer_kind
from blockspec.spec.explain import explain_validation_error
from blockspec.spec.merge import (
    Leaf,
    Tree,
    count_existing_keys,
    get_at_path,
    iterate_leaves,
    remove_paths,
    untag_leaves,
)
from blockspec.spec.problems import KeyPath, Problem
from blockspec.spec.rules import REQUIRED_MESSAGE, Findings

SHADOWED_MESSAGE = "has no effect, since every step either replaces it or has no use for it"
USAGE_CHECKED_SECTIONS = ("norm", "position", "block", "embedding", "head")
# Short forms set these keys implicitly, so they count as used whenever their section is used.
IMPLIED_KEYS = ("type", "qkv", "out", "learned")

SectionType = TypeVar("SectionType", bound=Section)


class DiagnosticCollector:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.used_paths: set[KeyPath] = set()
        self.unused_reasons: dict[KeyPath, str] = {}

    def parse_section(
        self,
        section_type: type[SectionType],
        tree: Tree,
        find_unused: Callable[[SectionType], Findings] = lambda _: (),
        is_used: bool = True,
    ) -> SectionType:
        """Validate `tree` as `section_type`, less the keys from `find_unused`. If `is_used`, mark the rest as used."""
        section, unused_paths = section_type.model_validate(untag_leaves(tree)), set[KeyPath]()
        for name, reason in find_unused(section):
            if count_existing_keys(tree, path := tuple(name.split("."))) == len(path):
                unused_paths.add(path)
                self.mark_unused(get_at_path(tree, path), reason)
        if unused_paths:
            tree = remove_paths(tree, unused_paths)
            section = section_type.model_validate(untag_leaves(tree))
        if is_used:
            self.mark_used(tree)
        return section

    def parse_plugin_section(self, section_type: type[SectionType], tree: Tree, base_path: KeyPath) -> SectionType:
        """Validate a plug-in's section. If `tree` is invalid, record its problems and return only defaults."""
        try:
            return section_type.model_validate(untag_leaves(tree))
        except ValidationError as error:
            for problem in explain_validation_error(error, section_type):
                path = problem.path[: count_existing_keys(tree, problem.path)]
                leaf = next(iterate_leaves(get_at_path(tree, path)), None) if path else None
                self.problems.append(replace(problem, path=leaf.path if leaf else (*base_path, *problem.path)))
            return section_type.model_construct()

    def mark_used(self, values: object) -> None:
        self.used_paths.update(leaf.path for leaf in iterate_leaves(values))

    def mark_unused(self, values: object, reason: str) -> None:
        """Record the `reason` why `values` have no effect here. They may still be used elsewhere."""
        self.unused_reasons.update((leaf.path, f"has no effect {reason}") for leaf in iterate_leaves(values))

    def add_error(self, path: KeyPath, message: str) -> None:
        self.problems.append(Problem(path, message, "missing" if message == REQUIRED_MESSAGE else "invalid"))

    def add_findings(self, tree: Tree, base_path: KeyPath, findings: Findings) -> None:
        """Record each of `findings` at its key's source path.

        A key that was not written is reported next to a written sibling, or else under `base_path`.
        """
        for name, message in findings:
            path = tuple(name.split("."))
            written_value = get_at_path(tree, path) if count_existing_keys(tree, path) == len(path) else None
            section = get_at_path(tree, path[:-1]) if count_existing_keys(tree, path) >= len(path) - 1 else {}
            sibling = next((value for value in section.values() if isinstance(value, Leaf)), None)
            default_path = (*sibling.path[:-1], path[-1]) if sibling else (*base_path, *path)
            self.add_error(written_value.path if isinstance(written_value, Leaf) else default_path, message)

    def collect_problems(self, tree: Tree) -> list[Problem]:
        """Return all problems, plus one for each value in `tree` that was never used."""
        used_sections = {path[:end] for path in self.used_paths for end in range(len(path))}
        for path in (leaf.path for leaf in iterate_leaves(tree) if leaf.path not in self.used_paths):
            relative_path = path[1:] if path[0] == "encoder" else path
            relative_path = relative_path[2:] if relative_path[0] == "overrides" else relative_path
            is_implied = path[-1] in IMPLIED_KEYS and path[:-1] in used_sections
            if (relative_path[0] in USAGE_CHECKED_SECTIONS or is_sublayer_kind(relative_path[0])) and not is_implied:
                self.problems.append(Problem(path, self.unused_reasons.get(path, SHADOWED_MESSAGE), "unused"))
        return list(dict.fromkeys(self.problems))
