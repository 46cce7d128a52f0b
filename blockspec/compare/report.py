"""The base class that renders results as text, HTML, JSON and CSV, and the naming of compared models."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from blockspec.compare.page import Page, format_csv
from blockspec.errors import BlockspecError
from blockspec.model import ModelLike, Source, open_model
from blockspec.model.locations import assign_hub_options
from blockspec.spec import Changes

FORMAT_VERSION = 1  # of the JSON output


class Report(ABC):
    @abstractmethod
    def build_page(self, terminal: bool = False) -> Page: ...

    @abstractmethod
    def to_records(self) -> list[dict[str, Any]]:
        """Return one JSON record per model, each with a `name` key."""

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, "models": self.to_records()}

    def to_csv(self) -> str:
        """Return CSV with one column per model and one row per JSON value."""
        rows: dict[str, dict[str, Any]] = {}
        for record in self.to_records():
            for key, value in _flatten_json(record):
                rows.setdefault(key, {"": key})[record["name"]] = value
        return format_csv(list(rows.values()))

    def to_html(self) -> str:
        return self.build_page().render_html()

    def __repr__(self) -> str:
        return self.build_page(terminal=True).render_text()

    def _repr_html_(self) -> str:
        return self.build_page().render_html(fragment=True)


def _flatten_json(data: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(data, dict | list):
        yield path.removeprefix("."), data
        return
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield from _flatten_json(value, f"{path}.{key}")


def open_named_sources(
    models: Sequence[ModelLike],
    changes: Changes = (),
    names: Sequence[str] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> dict[str, Source]:
    """Open `models`, keyed by unique name: from `names`, else the spec's name, or the path if spec names collide."""
    if not models:
        raise BlockspecError("name at least one model")
    if names is not None and len(names) != len(models):
        raise BlockspecError(f"there are {len(models)} models, but {len(names)} names")
    sources = [
        open_model(model, changes, needs_weights=False, **options)
        for model, options in assign_hub_options(models, revision, subfolder)
    ]
    if names is None:
        name_counts = Counter(source.spec.name for source in sources)
        names = [
            str(model) if name_counts[source.spec.name] > 1 and isinstance(model, str | Path) else source.spec.name
            for model, source in zip(models, sources, strict=True)
        ]
    sources_by_name: dict[str, Source] = {}
    for name, source in zip(names, sources, strict=True):
        candidates = (f"{name} ({number})" if number > 1 else name for number in count(1))
        sources_by_name[
            next(candidate for candidate in candidates if candidate and candidate not in sources_by_name)
        ] = source
    return sources_by_name
