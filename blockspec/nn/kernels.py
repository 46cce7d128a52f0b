"""Equivalents of torch functions that train faster on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# On AMD with AVX-512, MKL (torch's matmul backend) has half the throughput of oneDNN (its convolution backend).
ONEDNN_IS_FASTER = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)


def _is_native_fp32_on_cpu(x: Tensor) -> bool:
    is_fp32_on_cpu = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_fp32_on_cpu and not torch.compiler.is_exporting() and not torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, as a 1 x 1 convolution where that is faster."""
    if not (ONEDNN_IS_FASTER and _is_native_fp32_on_cpu(x) and torch.backends.mkldnn.enabled):
        return F.linear(x, weight, bias)
    out_features, in_features = weight.shape
    row_count = x.numel() // in_features
    # Each new shape compiles a kernel, which is not amortised for irregular row counts (experts) or small matmuls.
    if (
        row_count < 512
        or row_count % 64
        or out_features * in_features < 1 << 14
        or type(weight) not in (Tensor, torch.nn.Parameter)
    ):
        return F.linear(x, weight, bias)
    image = x.reshape(1, 1, row_count, in_features).permute(0, 3, 1, 2)  # channels last, so nothing is copied
    # Dilation has no effect on a 1 x 1 kernel, but makes single-threaded torch dispatch to oneDNN.
    y = F.conv2d(image, weight.view(out_features, in_features, 1, 1), bias, dilation=(2, 1))
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], out_features)


def apply_rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Compute `F.rms_norm`, whose CPU version is unfused and saves every intermediate for the backward pass."""
    if not _is_native_fp32_on_cpu(x) or torch.compiler.is_compiling():
        return F.rms_norm(x, gain.shape, gain, eps)
    normalized: Tensor = _RmsNorm.apply(x, gain, eps)
    return normalized


def _compute_inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps)


class _RmsNorm(torch.autograd.Function):
    """Saves only its inputs. Its derivatives are differentiable, so double backward and torch.func work."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return (x * gain).mul_(_compute_inverse_rms(x, eps))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, gain, ctx.eps = inputs
        ctx.save_for_backward(x, gain)
        ctx.save_for_forward(x, gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        inverse_rms = _compute_inverse_rms(x, ctx.eps)
        scaled_grad = grad * inverse_rms
        gain_grads = scaled_grad * x
        radial = (gain_grads @ gain)[..., None] * inverse_rms.square() / x.shape[-1]
        return (
            torch.addcmul(scaled_grad * gain, x, radial, value=-1),
            gain_grads.reshape(-1, len(gain)).sum(dim=0),
            None,
        )

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dgain: Tensor, _: None) -> Tensor:
        x, gain = ctx.saved_tensors
        inverse_rms = _compute_inverse_rms(x, ctx.eps)
        radial = (x * dx).mean(dim=-1, keepdim=True) * inverse_rms.square()
        tangent: Tensor = inverse_rms * (gain * (dx - x * radial) + dgain * x)
        return tangent
