"""Map blockspec parameter names to a family's tensor names, without reading any weights."""

import re
from collections.abc import Container
from dataclasses import dataclass

from blockspec.hub.family import Family, Head, Stored, list_candidates
from blockspec.plan import Plan

EMBEDDING_WEIGHT, HEAD_WEIGHT = "embedding.tokens.weight", "head.weight"
INDEX_PATTERN = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class TensorLocation:
    name: str  # normalised: without the base model's prefix
    full_name: str  # as stored by this model class
    stored_as: Stored
    rank: int  # sort key among the parts of a fused tensor
    expert: int | None  # index into a stacked tensor
    transposed: bool

    @property
    def is_stored_by_row(self) -> bool:
        return "#" in self.name


class Layout:
    def __init__(self, family: Family, head: Head, plan: Plan, replaces_head: bool = False) -> None:
        """If `replaces_head` is set or `head` is a base model, the tensors of the family's other heads are ignored."""
        self.prefix, self.family_prefix = f"{head.prefix or family.prefix}.", f"{family.prefix}."
        self.is_base = head.is_base
        self.head_tensors = head.tensors  # all other names are the base model's
        self.names = {**family.tensors, **family.get_plan_tensors(plan), **head.tensors}
        self.ranks = {name: rank for rank, name in enumerate(self.names)}
        self.never_run_pattern = family.unused_pattern.format(n_layers=len(plan.stack.layers))
        heads = family.heads if self.is_base or replaces_head else ()
        entries = [entry for other_head in heads for entry in other_head.tensors.values()]
        candidates = [candidate for entry in entries for candidate in list_candidates(entry)]
        other_head_patterns = (rf"{re.escape(self.normalize_name(candidate.name))}(\..*)?" for candidate in candidates)
        self.unused_pattern = "|".join(
            filter(None, (self.never_run_pattern, head.unused_pattern, *other_head_patterns))
        )

    def normalize_name(self, name: str) -> str:
        """Strip the base model's prefix from `name`, and replace early BERT's `gamma` and `beta`."""
        name = name.removeprefix(self.prefix if name.startswith(self.prefix) else self.family_prefix)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def list_locations(self, parameter: str) -> list[TensorLocation]:
        """Return the candidate locations of `parameter`, the default first."""
        pattern, indices = INDEX_PATTERN.sub("#", parameter), INDEX_PATTERN.findall(parameter)
        key, _, leaf = (pattern, "", "") if pattern in self.names else pattern.rpartition(".")
        locations = []
        for stored_as in list_candidates(self.names[key]):
            suffix = {"weight": "", "bias": "_bias"}[leaf] if stored_as.is_raw_parameter else f".{leaf}" if leaf else ""
            name, placeholder_count = stored_as.name + suffix, stored_as.name.count("#")
            for index in indices[:placeholder_count]:
                name = name.replace("#", index, 1)
            full_name = (
                self.normalize_name(name) if self.is_base else name if key in self.head_tensors else self.prefix + name
            )
            full_name = full_name.removeprefix(".")  # a family without a prefix
            expert = int(indices[placeholder_count]) if placeholder_count < len(indices) else None
            transposed = stored_as.transposed and leaf == "weight"
            locations.append(
                TensorLocation(self.normalize_name(name), full_name, stored_as, self.ranks[key], expert, transposed)
            )
        return locations

    def find_embedding_and_head_names(self, present: Container[str]) -> tuple[str, str]:
        """Return the tensor names of the embedding table and the output matrix: those in `present`, or the defaults."""
        candidate_names = (
            [location.name for location in self.list_locations(name)] for name in (EMBEDDING_WEIGHT, HEAD_WEIGHT)
        )
        embedding_name, head_name = (
            next((name for name in names if name in present), names[0]) for names in candidate_names
        )
        return embedding_name, head_name
