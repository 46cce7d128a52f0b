"""The tensors that a `forward` sees: a width, and no values."""

from dataclasses import dataclass
from types import CodeType
from typing import NoReturn, Protocol

from blockspec.ops.operations import Arithmetic
from blockspec.ops.trace import Operation


class Recorder(Protocol):
    def record(self, operation: Operation, inputs: list["Symbol"], *widths: int) -> list["Symbol"]: ...


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor of [..., width]. It has + - * / with numbers and with tensors of the same width, or of width 1."""

    recorder: Recorder
    index: int
    width: int
    is_constant: bool  # computed from parameters alone, so it has no token axis
    location: tuple[CodeType, int] | None  # the code and line that computed it

    def _apply(self, operator: str, other: "Symbol | float", is_other_first: bool = False) -> "Symbol":
        if isinstance(other, Symbol):
            if self.width != other.width and 1 not in (self.width, other.width):
                raise ValueError(f"cannot combine tensors of widths {self.width} and {other.width}")
            return self.recorder.record(Arithmetic(operator), [self, other], max(self.width, other.width))[0]
        if not isinstance(other, int | float):
            raise TypeError(f"expected a number or a tensor from `ops`, not {type(other).__name__}")
        if other == (1 if operator in ("mul", "truediv") else 0) and not is_other_first:
            return self
        return self.recorder.record(Arithmetic(operator, float(other), is_other_first), [self], self.width)[0]

    def __add__(self, other: "Symbol | float") -> "Symbol":
        return self._apply("add", other)

    def __sub__(self, other: "Symbol | float") -> "Symbol":
        return self._apply("sub", other)

    def __mul__(self, other: "Symbol | float") -> "Symbol":
        return self._apply("mul", other)

    def __truediv__(self, other: "Symbol | float") -> "Symbol":
        return self._apply("truediv", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Symbol":
        return self._apply("sub", other, is_other_first=True)

    def __rtruediv__(self, other: float) -> "Symbol":
        return self._apply("truediv", other, is_other_first=True)

    def __neg__(self) -> "Symbol":
        return self * -1

    def __bool__(self) -> NoReturn:
        raise TypeError("`forward` is traced without values, so it cannot branch on a tensor")

    def _reject_comparison(self, other: object) -> NoReturn:
        raise TypeError("tensors cannot be compared; use ops.clip or ops.activate")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _reject_comparison

    def __repr__(self) -> str:
        return f"Symbol(width={self.width})"
