"""The operators in which layers are written, and the trace that back ends replay. Imports no numpy, torch or onnx."""

from blockspec.ops.interface import Ops
from blockspec.ops.symbol import Symbol
from blockspec.ops.trace import Parameter, Trace

__all__ = ["Ops", "Parameter", "Symbol", "Trace"]
