"""Loads a Spec from files and `--set` changes, locating each problem in the source that caused it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache, reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from blockspec.errors import BlockspecError
from blockspec.fields import parse_scalar
from blockspec.layers.sublayer import is_sublayer_kind
from blockspec.spec.builtin import list_builtin_specs
from blockspec.spec.diagnostics import SHADOWED_MESSAGE
from blockspec.spec.document import MAX_VALUES, TEXT_KEYS, Document, parse_document, read_document
from blockspec.spec.expand import expand_spec
from blockspec.spec.explain import explain_validation_error
from blockspec.spec.merge import Tree, count_existing_keys, get_at_path, iterate_leaves, merge, remove_paths, tag_leaves
from blockspec.spec.model import Spec
from blockspec.spec.problems import KeyPath, Problem, SpecError
from blockspec.spec.structure import Fragment

MAX_EXTENDS = 32
FEATURE_SECTIONS = ("encoder", "qk_norm", "query_temperature")  # sections that enable a feature even when empty

# `["norm.eps=1e-6"]`, or `{"norm.eps": 1e-6}`, or `{"norm": {"eps": 1e-6}}`.
Changes = Sequence[str] | Mapping[str, Any]


@dataclass
class SpecSource:
    """One input to the merge: a file, a mapping or a `--set` change."""

    written: Tree
    document: Document | None
    problems: list[Problem]

    def locate(self, problem: Problem) -> Problem:
        return self.document.locate(problem) if self.document else problem


def load_spec(source: str | Path | Spec | Mapping[str, Any], changes: Changes = ()) -> Spec:
    """Load `source` (a built-in name, a file, a mapping or a Spec), with `changes` merged on top."""
    if isinstance(source, Spec) and not changes:
        return source
    sources, edits = load_source_chain(source), parse_changes(changes)
    written = _apply_edits(merge_sources(sources), edits)
    written = remove_paths(written, _find_redundant_nulls(written))
    _, problems = expand_spec(written)
    if errors := _collect_errors(sources, edits, problems):
        raise SpecError(errors)
    return Spec.model_validate(_remove_unused_keys(written, {problem.path for problem in problems}))


def _apply_edits(written: Tree, edits: Sequence[SpecSource]) -> Any:
    """Apply `edits` as one change, so that `position.theta=500` and `position=rope` both hold in either order."""
    change: Tree = {}
    for edit in edits:
        change = merge(change, edit.written, default_types={})
        # `ffn=null` clears the section, even if `ffn.width=64` follows.
        if not any(iterate_leaves(tag_leaves(edit.written))):
            written = merge(written, edit.written)
    return merge(written, change)


def _collect_errors(
    sources: Sequence[SpecSource], edits: Sequence[SpecSource], merged_problems: list[Problem]
) -> list[Problem]:
    """Return each source's own problems and the `merged_problems`, located in the source that caused them."""
    all_sources = [*sources, *edits]
    source_problems = [problem for spec_source in all_sources for problem in spec_source.problems]
    # Other problems in these sections may be cascading errors.
    invalid_sections = {problem.path[:1] for problem in source_problems}
    is_valid = not source_problems and all(problem.kind == "unused" for problem in merged_problems)

    @cache
    def find_initially_unused_keys(index: int) -> set[tuple[int, KeyPath]]:
        """Return the keys that were already unused before later sources were merged onto `sources[index]`."""
        _, problems = expand_spec(merge_sources(sources[: index + 1]))
        is_complete = all(problem.kind == "unused" for problem in problems)
        unused = [
            problem
            for problem in problems
            if problem.kind == "unused" and (is_complete or problem.message != SHADOWED_MESSAGE)
        ]
        return {find_origin(sources[: index + 1], problem.path) for problem in unused}

    errors = list(source_problems)
    for problem in merged_problems:
        if problem.path[:1] in invalid_sections or (
            problem.kind == "missing" and _is_suggested(problem, source_problems)
        ):
            continue
        index, path = find_origin(all_sources, problem.path)
        if problem.kind == "unused":
            is_certain = is_valid or not (
                problem.message == SHADOWED_MESSAGE or invalid_sections & {("causal",), ("vocab_size",)}
            )
            is_inherited = index < min(len(sources), len(all_sources) - 1)
            if not is_certain or (is_inherited and (index, path) not in find_initially_unused_keys(index)):
                continue
        errors.append(all_sources[index].locate(replace(problem, path=path)))
    # `bias: false` expands to two keys, but is reported once.
    distinct = {(error.location or error.path, error.message): error for error in reversed(errors)}
    deduplicated = [
        error
        for error in errors
        if distinct[error.location or error.path, error.message] is error or error.kind != "unused"
    ]
    return sorted(
        deduplicated, key=lambda error: (error.location.file, error.location.line) if error.location else ("", 0)
    )


def load_source_chain(source: str | Path | Spec | Mapping[str, Any]) -> list[SpecSource]:
    """Return the `extends` chain of `source`, from the root to `source` itself."""
    directory, name, visited_files = Path(), None, []
    if isinstance(source, str | Path):
        file = find_spec(str(source), directory)
        current = _parse_file_source(read_document(file))
        directory, name, visited_files = file.parent, file.stem, [file.resolve()]
    else:
        current = _parse_source(source.dump_written_keys() if isinstance(source, Spec) else dict(source), None)
    if name and current.written.get("name") is None:
        current.written["name"] = name
    sources = [current]
    while (base := current.written.pop("extends", None)) is not None:
        try:
            file = find_spec(base, directory)
            if file.resolve() in visited_files:
                raise BlockspecError(f"forms a cycle: {' -> '.join(link.name for link in [*visited_files, file])}")
            document = read_document(file)
            value_count = document.size + sum(child.document.size for child in sources if child.document)
            if len(visited_files) >= MAX_EXTENDS or value_count > MAX_VALUES:
                raise BlockspecError(f"the chain exceeds the limit of {MAX_EXTENDS} files or {MAX_VALUES:,} values")
        except SpecError as error:
            raise SpecError([*(problem for child in sources for problem in child.problems), *error.problems]) from None
        except BlockspecError as error:
            raise SpecError([*current.problems, current.locate(Problem(("extends",), str(error)))]) from None
        current, directory = _parse_file_source(document), file.parent
        current.written.pop("description", None)  # a description is not inherited
        visited_files.append(file.resolve())
        sources.insert(0, current)
    return sources


def find_spec(name: str, directory: Path) -> Path:
    builtins = list_builtin_specs()
    if name in builtins and not (directory / name).is_file():
        return builtins[name]
    try:
        if (path := directory / Path(name).expanduser()).exists():
            return path
        sibling_files = [file.name for file in path.parent.glob("*.y*ml")]
    except (OSError, RuntimeError, ValueError) as error:
        raise BlockspecError(f"cannot look for {name[:200]!r}: {getattr(error, 'strerror', error)}") from None
    matches = get_close_matches(path.name.lower(), [*builtins, *sibling_files], n=1)
    hint = f"did you mean {matches[0]!r}?" if matches else "`blockspec list` shows the built-in specs"
    raise BlockspecError(f"there is no file or built-in spec called {name!r}; {hint}")


def merge_sources(sources: Sequence[SpecSource]) -> Tree:
    return reduce(merge, (spec_source.written for spec_source in sources), {})


def find_origin(sources: Sequence[SpecSource], path: KeyPath) -> tuple[int, KeyPath]:
    """Return the index of the source that set `path` in the merged spec, and the key's path in that source."""
    list_path = path[: path.index("overrides") + 1] if "overrides" in path[:2] else None
    if list_path and len(path) > len(list_path):  # overrides are appended, so index from the end
        remaining = len(_get_list(merge_sources(sources), list_path)) - int(path[len(list_path)])
        for index in reversed(range(len(sources))):
            if remaining <= (count := len(_get_list(sources[index].written, list_path))):
                return index, (*list_path, count - remaining, *path[len(list_path) + 1 :])
            remaining -= count
    return max(range(len(sources)), key=lambda index: (count_existing_keys(sources[index].written, path), index)), path


def _get_list(tree: Any, path: KeyPath) -> list[Any]:
    for name in path:
        tree = (tree or {}).get(name)
    return tree or []


def _parse_file_source(document: Document) -> SpecSource:
    if document.data is None:
        raise BlockspecError(f"{document.file} is empty; `blockspec init NAME` writes a starter spec")
    if not isinstance(document.data, dict):
        raise SpecError([document.locate(Problem((), "a spec is a mapping of keys, such as `d_model: 256`"))])
    return _parse_source(document.data, document)


def _parse_source(data: Tree, document: Document | None) -> SpecSource:
    """Validate `data` in isolation, dropping invalid keys so that validation can continue."""
    spec_source = SpecSource({}, document, [])
    while True:
        try:
            spec_source.written = Fragment.model_validate(data).dump_written_keys()
            return spec_source
        except ValidationError as error:
            problems = explain_validation_error(error, Fragment)
        version_problems = [problem for problem in problems if problem.path == ("blockspec",)]
        spec_source.problems = spec_source.problems or [
            spec_source.locate(problem) for problem in version_problems or problems
        ]
        invalid_paths = {problem.path[: max(count_existing_keys(data, problem.path), 1)] for problem in problems}
        if version_problems or len(problems) > 100 or (remaining_data := remove_paths(data, invalid_paths)) == data:
            raise SpecError(spec_source.problems)
        data = remaining_data


def parse_changes(changes: Changes) -> list[SpecSource]:
    if isinstance(changes, Mapping):
        edits = [_parse_source(_nest_value(path, value), None) for path, value in changes.items()]
    else:
        edits = [_parse_edit(text) for text in ([changes] if isinstance(changes, str) else changes)]
    if any("extends" in edit.written for edit in edits):
        raise BlockspecError("`extends` cannot be changed with --set; write it in a file")
    return edits


def _parse_edit(text: str) -> SpecSource:
    name, equals, value_text = (part.strip() for part in text.partition("="))
    if not (name and equals and value_text):
        raise BlockspecError(f"--set {text!r} is not key.path=value, such as norm.eps=1e-6 or attention.window=null")
    path = tuple(name.split("."))
    if "[" in name or any(key.isdigit() for key in path):
        raise BlockspecError(f"--set {name}: a list is set whole, as in 'block.order=[attention, ffn]'")
    line = f"{name}={value_text}"
    if name in TEXT_KEYS and parse_scalar(value_text) is not None:
        document = Document("--set", [line], value_text)
    else:  # pad the value to preserve its column numbers
        document = parse_document(" " * (len(name) + 1) + value_text, "--set", root_path=path)
    document.lines[0] = line
    for depth, key in enumerate(path, 1):
        document.key_positions[path[:depth]] = (0, len(".".join(path[:depth])) - len(key))
        document.value_positions.setdefault(path[:depth], document.key_positions[path[:depth]])
    return _parse_source(_nest_value(name, document.data), document)


def _nest_value(path: str, value: Any) -> Tree:
    *parents, last = path.split(".")
    return reduce(lambda inner, name: {name: inner}, reversed(parents), {last: value})


def _find_redundant_nulls(tree: Tree, prefix: KeyPath = ()) -> set[KeyPath]:
    """Return the paths of the nulls in `tree` that have no inherited value left to reset."""
    redundant_paths: set[KeyPath] = {(*prefix, name) for name, value in tree.items() if value is None}
    for name, value in tree.items():
        if isinstance(value, dict) and name not in ("encoder", "cross_attention", "qk_norm"):
            redundant_paths |= _find_redundant_nulls(value, (*prefix, name))
    return redundant_paths


def _remove_unused_keys(written: Tree, unused_paths: set[KeyPath]) -> Any:
    """Remove `unused_paths` from `written`, with the sections and overrides that this leaves empty."""
    pruned = remove_paths(written, unused_paths)
    ancestor_paths = {path[:end] for path in unused_paths for end in range(1, len(path))}
    paths_by_depth = sorted(ancestor_paths, key=lambda path: (len(path), path[-1] if isinstance(path[-1], int) else 0))
    for path in reversed(paths_by_depth):
        remaining_value = get_at_path(pruned, path)
        is_step_name = len(path) > 2 and path[-3] in ("order", "parallel") and is_sublayer_kind(path[-1])
        if (
            (not remaining_value or list(remaining_value) == ["layers"])
            and path[-1] not in FEATURE_SECTIONS
            and not is_step_name
        ):
            del get_at_path(pruned, path[:-1])[path[-1]]
    for stack_path in ((), ("encoder",)):
        if (*stack_path, "position", "type") in unused_paths:  # omitting it would restore learned positions
            get_at_path(pruned, stack_path)["position"] = {"type": "none"}
    return pruned


def _is_suggested(problem: Problem, errors: list[Problem]) -> bool:
    return any(error.kind == "unknown" and f"{problem.path[-1]}'" in error.message for error in errors)
