"""The kinds of sublayer and norm that plug-ins have registered, and the ways in which plug-ins are loaded."""

import hashlib
import re
import sys
import traceback
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from blockspec.errors import BlockspecError

ENTRY_POINT_GROUP = "blockspec.layers"
KIND_PATTERN = re.compile(r"[a-z][a-z0-9]*(_[a-z][a-z0-9]*)*")  # `_2` would read as the second of a kind
PLUGIN_HINT = "if a plug-in defines it, load that with --plugin FILE.py, import it, or install it"


def _get_origin(cls: type) -> str:
    """The file that defines `cls`, or the name of its module if that has no file."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return str(Path(file).resolve()) if file else cls.__module__


class Registry[Base]:
    def __init__(
        self,
        base: type[Base],
        reserved_kinds: Collection[str],
        validate_class: Callable[[Any], None] = lambda cls: None,
    ) -> None:
        self.base, self.reserved_kinds, self.validate_class = base, reserved_kinds, validate_class
        self.classes: dict[str, type[Base]] = {}

    def create_decorator[Class: type](self, kind: str) -> Callable[[Class], Class]:
        if not isinstance(kind, str) or not KIND_PATTERN.fullmatch(kind):
            raise BlockspecError(f"a kind is a lower-case name such as 'gated_conv', not {kind!r}")
        if kind in self.reserved_kinds:
            raise BlockspecError(f"the kind {kind!r} is a built-in name; choose another")

        def register_class(cls: Class) -> Class:
            if self.base not in cls.__mro__ or getattr(cls, "forward", None) is vars(self.base)["forward"]:
                raise BlockspecError(f"{cls.__name__} must subclass {self.base.__name__} and define forward(ops, x)")
            if any("__init__" in vars(parent) for parent in cls.__mro__ if parent not in self.base.__mro__):
                raise BlockspecError(f"{cls.__name__} cannot define __init__; declare its settings as fields")
            self.validate_class(cls)
            # A file may define a kind again: a notebook's cell is rerun, or a module is also loaded by its path.
            if (origin := _get_origin(self.classes.get(kind, cls))) != _get_origin(cls):
                raise BlockspecError(f"the kind {kind!r} is already registered by {origin}")
            self.classes[kind] = cls
            return cls

        return register_class

    def get_classes(self) -> dict[str, type[Base]]:
        """Every plug-in's class by kind, those of installed packages included."""
        load_entry_points()
        return self.classes


@cache
def load_entry_points() -> None:
    from importlib.metadata import entry_points  # slow to import, and needed only for a name that is not built in

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # a plug-in's code can fail in any way
            raise BlockspecError(f"the installed plug-in {entry_point.value} failed to load: {error!r}") from None


def load_plugin(file: str | Path) -> None:
    """Run the Python file `file`, whose decorators register its kinds. It can import its sibling files."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise BlockspecError(f"the plug-in {file} is not a file")
    name = f"blockspec_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a sibling file never shadows an installed module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:  # a plug-in's code can fail in any way
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise BlockspecError(f"{path}:{line}: the plug-in failed to load: {type(error).__name__}: {error}") from None
