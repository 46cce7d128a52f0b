"""ShapeOps: runs a `forward` on widths alone, and records its trace."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from blockspec.errors import BlockspecError
from blockspec.ops import operations
from blockspec.ops.context import TraceContext
from blockspec.ops.interface import Forward, NormLayer, Ops, OutputWidths
from blockspec.ops.symbol import Symbol
from blockspec.ops.trace import Call, Operation, Trace

OPS_DIRECTORY = str(Path(__file__).parent)
NAME_PATTERN = re.compile(r"[A-Za-z]\w*(\.\w+)*", re.ASCII)
RESIDUAL_NAMES = ("norm_in", "norm_out", "norm_after", "branch_scale")  # stored beside a sublayer's own parameters
# These would shadow attributes of torch.nn.Module.
RESERVED_NAMES = {"forward", "trace", "training", "train", "eval", "to", "type", "half", "float", "double", "cpu"}
RESERVED_NAMES |= {"cuda", "apply", "children", "modules", "parameters", "buffers", "compile"}
NEEDS_TOKEN_AXIS = (operations.Linear, operations.Normalize, operations.Subtrace, operations.RunExperts)
NEEDS_NAME = (operations.Linear, operations.GetParameter, operations.Subtrace, operations.CausalConv)


class TraceError(BlockspecError):
    """A `forward` failed. The message starts with its file and line."""

    def __init__(self, location: tuple[CodeType, int], reason: str) -> None:
        code, line = location
        source = linecache.getline(code.co_filename, line).strip()
        super().__init__(f"{code.co_filename}:{line}: in {code.co_qualname}: {reason}\n    {source}".rstrip())

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockspecError, (str(self),)


def _find_caller(frames: Iterable[tuple[FrameType, int]]) -> tuple[CodeType, int] | None:
    """The first of `frames` that is outside this package."""
    outside = ((frame.f_code, line) for frame, line in frames if not frame.f_code.co_filename.startswith(OPS_DIRECTORY))
    return next(outside, None)


class ShapeOps(Ops):
    def __init__(self, context: TraceContext[NormLayer | None]) -> None:
        self.context = context
        self.calls: list[Call] = []
        self.symbols: list[Symbol] = []
        self.names: set[str] = set()
        self.leaf_names: set[str] = set()
        self.prefixes: set[str] = set()

    def _add_symbol(self, width: int, is_constant: bool = False) -> Symbol:
        location = _find_caller(traceback.walk_stack(sys._getframe()))
        self.symbols.append(Symbol(self, len(self.symbols), width, is_constant, location))
        return self.symbols[-1]

    def record(self, operation: Operation, inputs: list[Symbol], *widths: int) -> list[Symbol]:
        for x in inputs:
            if not isinstance(x, Symbol):
                raise TypeError(f"expected a tensor from `ops`, not {type(x).__name__}")
            if x.recorder is not self:
                raise ValueError("this tensor belongs to another `forward`; pass it as that function's input")
            if x.is_constant and (operation.mixes_tokens or isinstance(operation, NEEDS_TOKEN_AXIS)):
                raise ValueError("this operation takes activations, not a parameter")
        if operation.mixes_tokens and not self.context.allows_mixing:
            raise ValueError("only a sublayer can mix tokens; a norm, an expert or a projection of the memory cannot")
        self._claim_names(operation)
        is_constant = all(x.is_constant for x in inputs) if inputs else isinstance(operation, operations.GetParameter)
        outputs = [self._add_symbol(width, is_constant) for width in widths]
        self.calls.append(Call(operation, tuple(x.index for x in inputs), tuple(y.index for y in outputs)))
        return outputs

    def _claim_names(self, operation: Operation) -> None:
        """Require unique names for parameters, for submodules and for state."""
        name = operation.name
        if isinstance(operation, operations.Tap):
            return
        if name or isinstance(operation, NEEDS_NAME):
            if not isinstance(name, str) or not NAME_PATTERN.fullmatch(name):
                raise ValueError(f"a name must be an identifier, not {name!r}")
            if name.partition(".")[0] in RESIDUAL_NAMES or RESERVED_NAMES.intersection(name.split(".")):
                raise ValueError(f"the name {name!r} is reserved")
            claimed = [name]
        else:  # its parameters and submodules are named directly
            nested = [*operation.get_operations()]
            nested += [call.operation for call in operation.get_subtraces().get("", EMPTY_TRACE).calls]
            claimed = [*operation.get_parameters(), *(inner.name for inner in nested if inner.name)]
            claimed += [""] * operation.mixes_tokens + ["experts"] * isinstance(operation, operations.RunExperts)
        if repeated := self.names.intersection(claimed):
            if isinstance(operation, operations.RunExperts):
                raise ValueError("a second run_experts needs a name of its own; wrap it in ops.call")
            if "" in repeated:
                raise ValueError("a second attention needs a name of its own; pass name=")
            raise ValueError(f"the name {min(repeated)!r} is used twice; give each call a name of its own")
        self.names.update(claimed)
        if not isinstance(operation, operations.RunSublayer):  # the residual formula names its norms under a sublayer
            for full_name in claimed:
                self._require_no_nesting(full_name)

    def _require_no_nesting(self, name: str) -> None:
        """Raise ValueError if `name` and an earlier name are related as `a` and `a.b`."""
        prefixes = {name[:index] for index, character in enumerate(name) if character == "."}
        if conflicts := (prefixes & self.leaf_names) | ({name} & self.prefixes):
            raise ValueError(f"{min(conflicts)!r} is both a name and the prefix of another name")
        self.leaf_names.add(name)
        self.prefixes |= prefixes

    def trace(self, forward: Callable[..., Any], width: int, output_widths: OutputWidths, **context: Any) -> Trace:
        return record_trace(forward, width, output_widths, replace(self.context, **context))

    def run_sublayer(self, x: Symbol, name: str, forward: Forward, **context: Any) -> Symbol:
        trace = self.trace(forward, x.width, [x.width], allows_mixing=True, **context)
        return self._apply(operations.RunSublayer(trace, name=name), x)

    def apply_operation(self, operation: Operation, *inputs: Symbol, width: int | None = None) -> Symbol:
        """Record one of the operations that only the residual formula, the embedding and the head use."""
        return self._apply(operation, *inputs, width=width)

    def finish(self, outputs: tuple[int, ...]) -> Trace:
        calls, seen, final_values = [], set(outputs), set(outputs)
        for call in reversed(self.calls):
            operation = call.operation
            if final_values.intersection(call.outputs):
                if not isinstance(operation, operations.Linear):
                    final_values.update(() if operation.mixes_tokens else call.inputs)
                elif operation.scaled_init:
                    std = operation.weight.std * self.context.initializer.output_gain
                    operation = replace(operation, weight=replace(operation.weight, std=std), is_output=True)
            last_uses = tuple({*call.inputs, *call.outputs} - seen)
            seen.update(last_uses)
            calls.append(Call(operation, call.inputs, call.outputs, last_uses))
        widths = tuple(symbol.width for symbol in self.symbols)
        constants = frozenset(symbol.index for symbol in self.symbols if symbol.is_constant)
        return Trace(tuple(reversed(calls)), outputs, widths, constants)


EMPTY_TRACE = Trace((), (0,), (1,), frozenset())


def record_trace(
    forward: Callable[..., Any], width: int, output_widths: OutputWidths, context: TraceContext[NormLayer | None]
) -> Trace:
    """Trace `forward(ops, x)` for an `x` of `width`. Raise TraceError if it fails or returns other `output_widths`."""
    ops = ShapeOps(context)
    code = getattr(forward, "func", forward).__code__
    definition = code, code.co_firstlineno
    try:
        result = forward(ops, ops._add_symbol(width))
    except BlockspecError:
        raise
    except Exception as error:  # a plug-in's code can fail in any way
        frames = list(traceback.walk_tb(error.__traceback__))
        own_frames = [(frame, line) for frame, line in frames if frame.f_code.co_filename == code.co_filename]
        reason = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise TraceError(_find_caller(reversed(own_frames)) or definition, reason) from None
    outputs = result if isinstance(result, tuple) else (result,)
    if len(outputs) != len(output_widths) or not all(
        isinstance(y, Symbol) and y.recorder is ops and not y.is_constant for y in outputs
    ):
        raise TraceError(definition, f"forward must return {len(output_widths)} tensor computed from x, not {result!r}")
    for y, expected_width in zip(outputs, output_widths, strict=True):
        if expected_width not in (None, y.width):
            raise TraceError(
                y.location or definition, f"the result has width {y.width}, but must have {expected_width}"
            )
    return ops.finish(tuple(y.index for y in outputs))
