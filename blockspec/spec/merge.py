"""The merge rule shared by `extends`, `--set`, `encoder`, overrides and steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from blockspec.spec.problems import KeyPath

Tree = dict[str, Any]

DEFAULT_TYPES = {"norm": "layer", "position": "learned", "head": "lm", "init": "normal"}
LISTS_OF_SECTIONS = ("order", "parallel", "overrides")
SOURCE_PATH_KEY = "source path"  # the key under which a tagged step or override stores its source path


@dataclass(frozen=True)
class Leaf:
    """A value with its source path in the spec, which merging preserves."""

    value: Any
    path: KeyPath


def merge(lower: Any, upper: Any, name: str = "", default_types: Mapping[str, str] = DEFAULT_TYPES) -> Any:
    """Merge `upper` onto `lower`.

    Mappings of the same `type` merge recursively, and `overrides` are appended. Any other value replaces, including
    `null`.
    """
    if name == "overrides" and isinstance(lower, list) and isinstance(upper, list):
        return lower + upper
    if not (isinstance(lower, dict) and isinstance(upper, dict)):
        return upper
    default = default_types.get(name)
    old_type, new_type = untag_leaves(lower.get("type")) or default, untag_leaves(upper.get("type")) or default
    if "type" in upper and old_type is not None and old_type != new_type:
        return upper
    return lower | {key: merge(lower.get(key), value, key, default_types) for key, value in upper.items()}


def tag_leaves(value: Any, path: KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {key: tag_leaves(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list) and path[-1] in LISTS_OF_SECTIONS and all(isinstance(item, dict) for item in value):
        return [
            tag_leaves(item, (*path, index)) | {SOURCE_PATH_KEY: (*path, index)} for index, item in enumerate(value)
        ]
    return None if value is None else Leaf(value, path)


def untag_leaves(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: untag_leaves(item) for key, item in value.items()}
    if isinstance(value, list):
        return [untag_leaves(item) for item in value]
    return value.value if isinstance(value, Leaf) else value


def iterate_leaves(value: Any) -> Iterator[Leaf]:
    if isinstance(value, Leaf):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_leaves(item)


def count_existing_keys(value: Any, path: KeyPath) -> int:
    """Return how many leading keys of `path` exist in `value`."""
    for depth, key in enumerate(path):
        in_list = isinstance(value, list) and isinstance(key, int) and 0 <= key < len(value)
        if not (in_list or (isinstance(value, dict) and key in value)):
            return depth
        value = value[key]
    return len(path)


def remove_paths(value: Any, paths: set[KeyPath], prefix: KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {
            key: remove_paths(item, paths, (*prefix, key)) for key, item in value.items() if (*prefix, key) not in paths
        }
    if isinstance(value, list):
        return [
            remove_paths(item, paths, (*prefix, index))
            for index, item in enumerate(value)
            if (*prefix, index) not in paths
        ]
    return value


def select_keys(tree: Tree, names: Any) -> Tree:
    return {name: value for name, value in tree.items() if name in names}


def get_section(tree: Tree, name: str) -> Tree:
    return tree.get(name) or {}


def get_at_path(tree: Any, path: KeyPath) -> Any:
    for name in path:
        tree = tree[name]
    return tree
