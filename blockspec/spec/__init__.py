"""The spec language: its structure, parsing, merging and validation."""

from blockspec.spec.builtin import list_builtin_specs
from blockspec.spec.lints import lint
from blockspec.spec.loading import Changes, load_spec
from blockspec.spec.model import Spec
from blockspec.spec.problems import Problem, SpecError

__all__ = ["Changes", "Problem", "Spec", "SpecError", "lint", "list_builtin_specs", "load_spec"]
