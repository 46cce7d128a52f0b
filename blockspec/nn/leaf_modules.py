"""The leaf modules, which hold the parameters of linear layers, norms and embedding tables."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockspec.nn.kernels import apply_linear, apply_rms_norm
from blockspec.ops import Parameter
from blockspec.ops.operations import Normalize

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "softplus": F.softplus,
    "softmax": partial(torch.softmax, dim=-1),
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "erf", "exp", "log", "sqrt", "abs")},
}


def create_parameter(parameter: Parameter | None) -> nn.Parameter | None:
    return None if parameter is None else nn.Parameter(torch.empty(parameter.shape))


def create_table(parameter: Parameter) -> nn.Embedding:
    row_count, width = parameter.shape
    return nn.Embedding(row_count, width, _weight=torch.empty(row_count, width))


def apply_softcap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def promote_to_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return (apply_linear if self.training else F.linear)(x, self.weight, self.bias)


def apply_norm(norm: Normalize, x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool) -> Tensor:
    width, y = x.shape[-1:], promote_to_fp32(x)
    gain = None if weight is None else weight.to(y.dtype)
    bias = None if bias is None else bias.to(y.dtype)
    if gain is not None and norm.gain_offset:
        gain = gain + norm.gain_offset
    if not norm.rms and len(norm.shape) == 1:
        return F.layer_norm(y, width, gain, bias, norm.eps).to(x.dtype)
    if norm.rms and training and gain is not None and len(norm.shape) == 1:
        y = apply_rms_norm(y, gain, norm.eps)
    else:
        y = F.rms_norm(y, width, eps=norm.eps) if norm.rms else F.layer_norm(y, width, eps=norm.eps)
        y = y if gain is None else y * gain
    return (y if bias is None else y + bias).to(x.dtype)


class Norm(nn.Module):
    def __init__(self, plan: Normalize) -> None:
        super().__init__()
        self.plan = plan
        self.weight, self.bias = create_parameter(plan.weight), create_parameter(plan.bias)

    def forward(self, x: Tensor) -> Tensor:
        return apply_norm(self.plan, x, self.weight, self.bias, self.training)

    def extra_repr(self) -> str:
        return f"{'rms' if self.plan.rms else 'layer'}, {list(self.plan.shape)}, eps={self.plan.eps}"
