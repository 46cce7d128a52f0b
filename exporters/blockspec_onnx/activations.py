"""Elementwise activation functions."""

import math

from blockspec_onnx.graph import MICROSOFT, Type, Value
from blockspec_onnx.scope import Scope


def activate(scope: Scope, x: Value, activation: str, slope: float = 1.0) -> Value:
    match activation:
        case "gelu" if scope.is_portable:
            return x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5
        case "gelu_tanh" if scope.is_portable:
            return x * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).op("Tanh") + 1) * 0.5
        case "silu" if scope.is_portable:
            return x * (x * slope).op("Sigmoid")
        case "gelu" | "gelu_tanh":
            return x.op("Gelu", approximate="none" if activation == "gelu" else "tanh")
        case "silu":
            return x.op("QuickGelu", alpha=float(slope), domain=MICROSOFT)
        case "relu":
            return x.op("Relu")
        case "relu2":
            positive = x.op("Relu")
            return positive * positive
        case "tanh" | "sigmoid" | "abs":
            return x.op(activation.title())
    return x.to(Type.FLOAT).op(activation.title()).to(x.dtype)  # CUDA has no bf16 kernel for several of these


def apply_softcap(x: Value, cap: float | None) -> Value:
    return x if cap is None else (x / cap).op("Tanh") * cap
