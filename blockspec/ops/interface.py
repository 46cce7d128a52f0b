"""`ops`: everything that a layer's `forward` can call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from blockspec.ops import operations
from blockspec.ops.context import TraceContext
from blockspec.ops.positions import Pattern
from blockspec.ops.symbol import Symbol
from blockspec.ops.trace import Operation, Parameter, Trace

MAX_KERNEL_SIZE = 128  # an export has nodes for each tap

type OutputWidths = Sequence[int | None]  # None allows any width
type Forward = Callable[["Ops", Symbol], Symbol]


class NormLayer(Protocol):
    def get_label(self) -> str: ...

    def get_settings(self) -> tuple[tuple[str, object], ...]: ...

    def forward(self, ops: "Ops", x: Symbol) -> Symbol: ...


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")


def _check_numbers(**numbers: Any) -> None:
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, int | float) and math.isfinite(number)):
            raise ValueError(f"{name} must be a finite number, not {number!r}")


def _divide_width(x: Symbol, count: int, subject: str) -> int:
    if x.width % count:
        raise ValueError(f"the width of {subject}, {x.width}, does not divide into {count} parts")
    return x.width // count


class Ops(ABC):
    """A `name` prefixes the names of the parameters that the call creates. It must be unique within one `forward`."""

    context: TraceContext[NormLayer | None]

    @abstractmethod
    def record(self, operation: Operation, inputs: list[Symbol], *widths: int) -> list[Symbol]:
        """Append `operation` to the trace, and return its outputs, which have `widths`."""

    @abstractmethod
    def trace(self, forward: Callable[..., Any], width: int, output_widths: OutputWidths, **context: Any) -> Trace:
        """Trace `forward(ops, x)` by itself, in this context with the given fields replaced."""

    def _apply(self, operation: Operation, *inputs: Symbol, width: int | None = None) -> Symbol:
        return self.record(operation, list(inputs), width or getattr(inputs[0], "width", 0))[0]

    def get_parameter(self, name: str, shape: Sequence[int], init: float = 0.0, std: float = 0.0) -> Symbol:
        """A learned vector of `shape` (width,) or (1,), which starts at `init` plus normal noise of `std`."""
        if not isinstance(shape, Sequence) or len(shape) != 1:
            raise ValueError(f"shape must be (width,), not {shape!r}; ops.linear creates matrices")
        _check_counts(width=shape[0])
        _check_numbers(init=init, std=std)
        parameter = Parameter((shape[0],), float(std), float(init))
        return self._apply(operations.GetParameter(parameter, name=name), width=shape[0])

    def activate(self, x: Symbol, function: str, slope: float = 1.0) -> Symbol:
        """An elementwise function, or `softmax` over the last axis. With `slope`, silu is x * sigmoid(slope * x)."""
        if function not in (*operations.ACTIVATION_LABELS, "none"):
            raise ValueError(f"unknown function {function!r}; choose from {', '.join(operations.ACTIVATION_LABELS)}")
        _check_numbers(slope=slope)
        if slope != 1 and function != "silu":
            raise ValueError(f"slope applies to silu, not to {function}")
        return x if function == "none" else self._apply(operations.Activate(function, slope), x)

    def clip(self, x: Symbol, low: float | None = None, high: float | None = None) -> Symbol:
        _check_numbers(low=low, high=high)
        return x if low is None and high is None else self._apply(operations.Clip(low, high), x)

    def mean(self, x: Symbol) -> Symbol:
        """The mean over the last axis, with width 1."""
        return self._apply(operations.Mean(), x, width=1)

    def split(self, x: Symbol, widths: Sequence[int]) -> list[Symbol]:
        _check_counts(**{f"widths[{index}]": width for index, width in enumerate(widths)})
        if sum(widths) != x.width:
            raise ValueError(f"cannot split a tensor of width {x.width} into {list(widths)}")
        return self.record(operations.Split(tuple(widths)), [x], *widths)

    def concat(self, tensors: Sequence[Symbol], groups: int = 1) -> Symbol:
        """Join along the last axis; with `groups`, within each of that many heads."""
        _check_counts(groups=groups)
        if len({x.is_constant for x in tensors}) != 1 or (groups > 1 and tensors[0].is_constant):
            raise ValueError("concat takes activations, or else parameters without groups")
        widths = tuple(_divide_width(x, groups, "a tensor") for x in tensors)
        return self._apply(operations.Concat(groups, widths), *tensors, width=groups * sum(widths))

    def repeat(self, x: Symbol, count: int, interleave: bool = False) -> Symbol:
        """[a, b] -> [a, b, a, b], or with `interleave`, [a, a, b, b]."""
        _check_counts(count=count)
        return x if count == 1 else self._apply(operations.Repeat(x.width, count, interleave), x, width=x.width * count)

    def linear(
        self,
        x: Symbol,
        name: str,
        width: int,
        bias: bool = False,
        *,
        scaled_init: bool = True,
        mergeable: bool = True,
        precise: bool = False,
    ) -> Symbol:
        """x W' + b, with `width` outputs.

        Without `scaled_init`, DeepNorm's gain and depth scaling leave W alone. Without `mergeable`, it never shares a
        product with other linears of `x`. With `precise`, it stays in fp32 in every export.
        """
        _check_counts(width=width)
        weight = self.context.initializer.create_matrix(width, x.width, scaled_init)
        operation = operations.Linear(
            weight, Parameter((width,)) if bias else None, mergeable, precise, scaled_init, name=name
        )
        return self._apply(operation, x, width=width)

    def normalize(self, x: Symbol, name: str, norm: NormLayer | None = None) -> Symbol:
        """Apply `norm`, by default the one that the spec gives this layer."""
        if (norm := norm or self.context.norm) is None:
            raise ValueError("a norm cannot apply the layer's norm; use ops.standardize")
        return self._apply(self._resolve_norm(name, norm, (x.width,)), x)

    def standardize(
        self, x: Symbol, *, rms: bool, eps: float, gain: bool = True, bias: bool = False, gain_offset: float = 0.0
    ) -> Symbol:
        """Fused LayerNorm or RMSNorm, for a norm's `forward`. It scales by `weight` + gain_offset, and adds `bias`."""
        _check_numbers(eps=eps, gain_offset=gain_offset)
        shape = (x.width,)
        weight = Parameter(shape, mean=1 - gain_offset) if gain else None
        return self._apply(
            operations.Normalize(rms, shape, eps, gain_offset, weight, Parameter(shape) if bias else None), x
        )

    def _resolve_norm(self, name: str, norm: NormLayer, shape: tuple[int, ...]) -> operations.NormOperation:
        initializer = replace(self.context.initializer, gain=1.0, output_gain=1.0)
        trace = self.trace(norm.forward, shape[-1], shape[-1:], allows_mixing=False, norm=None, initializer=initializer)
        if len(trace.calls) == 1 and isinstance(fused := trace.calls[0].operation, operations.Normalize):
            parameters = {key: replace(parameter, shape=shape) for key, parameter in fused.get_parameters().items()}
            return replace(fused, name=name, shape=shape, **parameters)  # type: ignore[arg-type]
        if len(shape) > 1:
            raise ValueError(
                f"a gain for each head (scope: each_head) needs a layer or rms norm, not {norm.get_label()}"
            )
        return operations.CustomNorm(trace, norm.get_label(), norm.get_settings(), name=name)

    def call(self, x: Symbol, name: str, forward: Forward) -> Symbol:
        """Run `forward(ops, x)`, with its parameters named under `name`."""
        trace = self.trace(forward, x.width, [None])
        return self._apply(operations.Subtrace(trace, name=name), x, width=trace.widths[trace.outputs[0]])

    def causal_conv(self, x: Symbol, name: str, kernel_size: int, bias: bool = False) -> Symbol:
        """A depthwise convolution over each token and the `kernel_size` - 1 before it."""
        if type(kernel_size) is not int or not 1 <= kernel_size <= MAX_KERNEL_SIZE:
            raise ValueError(f"kernel_size must be an integer from 1 to {MAX_KERNEL_SIZE}, not {kernel_size!r}")
        weight = Parameter((x.width, 1, kernel_size), std=kernel_size**-0.5)
        return self._apply(operations.CausalConv(weight, Parameter((x.width,)) if bias else None, name=name), x)

    def attention(
        self,
        q: Symbol,
        k: Symbol,
        v: Symbol,
        heads: int,
        *,
        name: str = "",
        window: int | None = None,
        radius: int | None = None,
        chunk: int | None = None,
        rope_dim: int | None = None,
        **options: Any,
    ) -> Symbol:
        """Self-attention, with the stack's direction, the layer's position encoding, padding and the cache.

        `k` and `v` may have fewer heads than `q`. `rope_dim` rotates only that many trailing channels of each head.
        `options` are those of `_create_attention`.
        """
        limits = {"window": window, "radius": radius or None, "chunk": chunk, "rope_dim": rope_dim}
        _check_counts(heads=heads, **{key: limit for key, limit in limits.items() if limit is not None})
        if (radius if self.context.causal else window) is not None:
            raise ValueError("window applies to a causal stack, and radius to a bidirectional one")
        resolve_positions, head_dim = self.context.resolve_positions, _divide_width(q, heads, "q")
        rotary, bias = resolve_positions(heads, head_dim, rope_dim) if resolve_positions else (None, None)
        pattern = Pattern(self.context.causal, window, radius, chunk, bias)
        attend = self._create_attention(q, k.width, v.width, heads, pattern, **options)
        return self._apply(replace(attend, name=name, rotary=rotary), q, k, v, width=heads * attend.value_dim)

    def cross_attention(
        self,
        q: Symbol,
        project_memory: Callable[["Ops", Symbol], tuple[Symbol, Symbol]],
        heads: int,
        *,
        name: str = "",
        **options: Any,
    ) -> Symbol:
        """Attention over the encoder's output, from which `project_memory(ops, memory)` computes k and v, once."""
        _check_counts(heads=heads)
        if not self.context.memory_width:
            raise ValueError("cross_attention needs a decoder with an `encoder`, whose own block.order leaves it out")
        initializer = replace(self.context.initializer, output_gain=1.0)
        memory = self.trace(
            project_memory, self.context.memory_width, [None, None], allows_mixing=False, initializer=initializer
        )
        key_width, value_width = (memory.widths[index] for index in memory.outputs)
        attend = self._create_attention(q, key_width, value_width, heads, Pattern(False, cross=True), **options)
        return self._apply(replace(attend, name=name, memory=memory), q, width=heads * attend.value_dim)

    def _create_attention(
        self,
        q: Symbol,
        key_width: int,
        value_width: int,
        heads: int,
        pattern: Pattern,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        clip: float | None = None,
        qk_norm: NormLayer | None = None,
        qk_norm_scope: str = "head",
        norm_after_rotary: bool = False,
        temperature: tuple[int, float] | None = None,
        latent_width: int | None = None,
    ) -> operations.Attend:
        _check_numbers(scale=scale, softcap=softcap, clip=clip)
        for key, value in {"softcap": softcap, "clip": clip}.items():
            if value is not None and value <= 0:
                raise ValueError(f"{key} must be positive, not {value}")
        head_dim = _divide_width(q, heads, "q")
        kv_heads = key_width // head_dim
        if key_width % head_dim or not kv_heads or heads % kv_heads or value_width % kv_heads:
            raise ValueError(
                f"q has {heads} heads of width {head_dim}, so k (width {key_width}) needs a count of such heads that "
                f"divides {heads}, and v (width {value_width}) the same count"
            )

        def resolve_qk_norm(name: str, count: int) -> operations.NormOperation | None:
            shapes = {"head": (head_dim,), "each_head": (count, head_dim), "projection": (count * head_dim,)}
            return self._resolve_norm(name, qk_norm, shapes[qk_norm_scope]) if qk_norm else None

        return operations.Attend(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=value_width // kv_heads,
            q_norm=resolve_qk_norm("q_norm", heads),
            k_norm=resolve_qk_norm("k_norm", kv_heads),
            norm_after_rotary=norm_after_rotary,
            clip=clip,
            rotary=None,
            temperature=temperature,
            scale=1 / math.sqrt(head_dim) if scale is None else scale,
            softcap=softcap,
            pattern=pattern,
            sinks=Parameter((heads,)) if sinks else None,
            memory=None,
            latent_width=latent_width,
        )

    def run_experts(
        self,
        x: Symbol,
        logits: Symbol,
        expert: Forward,
        active: int,
        *,
        sigmoid: bool = False,
        selection_bias: bool = False,
        renormalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        active_groups: int | None = None,
        weight_input: bool = False,
        balance_loss: float = 0.01,
    ) -> Symbol:
        """The weighted sum of the `active` best of `logits.width` copies of `expert`, named `experts.0` and so on.

        The options are those of the spec's `ffn.experts`.
        """
        _check_counts(active=active, groups=groups)
        _check_numbers(scale=scale, balance_loss=balance_loss)
        active_groups = active_groups or groups
        if active > _divide_width(logits, groups, "logits") * active_groups or active_groups > groups:
            raise ValueError(f"active={active} exceeds the experts that can be chosen, of {logits.width}")
        groups, active_groups = (groups, active_groups) if active_groups < groups else (1, 1)
        operation = operations.RunExperts(
            expert=self.trace(expert, x.width, [x.width], allows_mixing=False),
            count=logits.width,
            active=active,
            sigmoid=sigmoid,
            selection_bias=Parameter((logits.width,), trainable=False) if selection_bias else None,
            renormalize=renormalize,
            scale=scale,
            groups=groups,
            active_groups=active_groups,
            weight_input=weight_input,
            balance_loss=balance_loss,
        )
        return self._apply(operation, x, logits)
