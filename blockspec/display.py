"""Notebook renderers. `blockspec/__init__.py` registers them, since `spec` cannot import `compare`."""

from collections.abc import Callable
from typing import Any

HTML_RENDERERS: dict[str, Callable[[Any], str]] = {}  # by the name of the class
