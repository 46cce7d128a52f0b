"""The operations that a trace can hold. All act on the last axis of each token, unless `mixes_tokens` is set."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from blockspec.ops.positions import Buckets, Pattern, Rotary
from blockspec.ops.trace import Operation, Parameter, State, Trace

ACTIVATION_LABELS = {
    **{"gelu": "GELU", "gelu_tanh": "GELU (tanh)", "relu": "ReLU", "relu2": "ReLU²", "silu": "SiLU"},
    **{name: name for name in ("tanh", "sigmoid", "softplus", "erf", "exp", "log", "sqrt", "abs", "softmax")},
}


@dataclass(frozen=True)
class Arithmetic(Operation):
    """`operator` (add, sub, mul or truediv) on two values, or on one and `scalar`."""

    kind = "apply_arithmetic"

    operator: str
    scalar: float | None = None
    is_scalar_first: bool = False

    @property
    def saves_inputs(self) -> bool:  # type: ignore[override]
        return self.operator in ("mul", "truediv") and self.scalar is None


@dataclass(frozen=True)
class Activate(Operation):
    kind = "activate"

    function: str  # a key of ACTIVATION_LABELS
    slope: float = 1.0  # silu: x * sigmoid(slope * x)


@dataclass(frozen=True)
class Clip(Operation):
    kind = "clip"

    low: float | None
    high: float | None


@dataclass(frozen=True)
class Mean(Operation):
    kind, saves_inputs = "average", False


@dataclass(frozen=True)
class Split(Operation):
    kind, saves_inputs = "split", False

    widths: tuple[int, ...]


@dataclass(frozen=True)
class Concat(Operation):
    """Each input is cut into `groups` equal parts, and the result has the first parts, then the second, and so on."""

    kind, saves_inputs = "concat", False

    groups: int
    widths: tuple[int, ...]  # of one part of each input


@dataclass(frozen=True)
class Repeat(Operation):
    """[a, b] -> [a, b, a, b], or if `interleave`, [a, a, b, b]."""

    kind, saves_inputs = "repeat", False

    width: int  # of the input
    count: int
    interleave: bool


@dataclass(frozen=True)
class GetParameter(Operation):
    kind = "get_parameter"

    parameter: Parameter

    def get_parameters(self) -> Mapping[str, Parameter]:
        return {"": self.parameter}


@dataclass(frozen=True)
class Linear(Operation):
    kind = "linear"

    weight: Parameter  # [outputs, inputs]
    bias: Parameter | None
    mergeable: bool = True  # with other linears of the same input, into one product
    precise: bool = False  # computed in fp32 in every export, and never quantised
    scaled_init: bool = field(default=True, compare=False)  # `weight.std` holds its effect
    is_output: bool = field(default=False, compare=False)  # the last scaled linear on a path to the trace's output

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    def count_flops(self) -> int:
        return 2 * self.weight.size


@dataclass(frozen=True)
class Normalize(Operation):
    """LayerNorm or RMSNorm, accumulated in fp32."""

    kind = "normalize"

    rms: bool
    shape: tuple[int, ...]  # of the gain; statistics are over the last axis alone
    eps: float
    gain_offset: float  # 1 where the gain is 1 + weight
    weight: Parameter | None
    bias: Parameter | None


@dataclass(frozen=True)
class UnitNormalize(Operation):
    """Scales to L2 norm 1, in fp32."""

    kind = "normalize_length"


@dataclass(frozen=True)
class Subtrace(Operation):
    """Runs another trace, whose parameters are named under `name`."""

    kind, saves_inputs = "call", False

    trace: Trace

    def get_subtraces(self) -> Mapping[str, Trace]:
        return {"": self.trace}


@dataclass(frozen=True)
class CustomNorm(Subtrace):
    """A norm that is composed of other operations. It is computed in fp32."""

    kind = "run_custom_norm"

    label: str = field(compare=False)
    settings: tuple[tuple[str, object], ...] = field(compare=False)  # the plug-in's own fields

    @property
    def shape(self) -> tuple[int, ...]:
        return self.trace.widths[:1]


@dataclass(frozen=True)
class RunSublayer(Subtrace):
    """A sublayer: the unit that parity locates, and that a half-precision export may keep in fp32."""

    kind = "run_sublayer"


type NormOperation = Normalize | CustomNorm


@dataclass(frozen=True)
class Mixer(Operation):
    """An operation that mixes tokens, and so may have state. Each has a unique name."""

    mixes_tokens = True


@dataclass(frozen=True)
class Attend(Mixer):
    """softmax(softcap(scale * q k') + mask) v for each head, after q and k are normalised, clipped and rotated.

    Its inputs are q, k and v; or q alone, if `memory` computes k and v from the encoder's output.
    """

    kind = "attend"

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    q_norm: NormOperation | None
    k_norm: NormOperation | None
    norm_after_rotary: bool
    clip: float | None  # of q, k and v
    rotary: Rotary | None
    temperature: tuple[int, float] | None  # step, strength
    scale: float
    softcap: float | None
    pattern: Pattern
    sinks: Parameter | None
    memory: Trace | None
    latent_width: int | None  # the values for each token from which k and v could be recomputed
    # Layers with equal keys share a mask or a rotation. These are strings so that torch.compile can look them up.
    mask_key: str = field(init=False, compare=False, repr=False)
    rotary_key: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "mask_key", repr(self.pattern))
        object.__setattr__(self, "rotary_key", repr(self.rotary))

    def get_subtraces(self) -> Mapping[str, Trace]:
        return {} if self.memory is None else {"": self.memory}

    def get_operations(self) -> tuple[Operation, ...]:
        return tuple(norm for norm in (self.q_norm, self.k_norm) if norm)

    def get_states(self) -> tuple[State, ...]:
        widths = {"key": self.head_dim, "value": self.value_dim}
        return tuple(State(name, (self.kv_heads, width), grows=True) for name, width in widths.items())

    def get_limits(self) -> list[int]:
        """The lengths past which it behaves differently."""
        pattern, switch = self.pattern, self.rotary.switch if self.rotary else None
        reach = pattern.bias.reach if isinstance(pattern.bias, Buckets) else None
        limits = pattern.window, pattern.radius, pattern.chunk, switch, reach, self.temperature and self.temperature[0]
        return [limit for limit in limits if limit]

    def describe_heads(self) -> str:
        grouped = f", {self.kv_heads} KV" if self.kv_heads != self.heads else ""
        return f"{self.heads} head{'s' * (self.heads > 1)}{grouped}"


@dataclass(frozen=True)
class CausalConv(Mixer):
    """A depthwise convolution over a row's non-padding tokens, with its last tap on the current token."""

    kind = "convolve"

    weight: Parameter  # [width, 1, kernel_size], as torch.nn.Conv1d stores it
    bias: Parameter | None

    @property
    def width(self) -> int:
        return self.weight.shape[0]

    @property
    def kernel_size(self) -> int:
        return self.weight.shape[2]

    def get_states(self) -> tuple[State, ...]:
        return (State("conv", (self.kernel_size - 1, self.width), grows=False),) if self.kernel_size > 1 else ()

    def count_flops(self) -> int:
        return 2 * self.weight.size


@dataclass(frozen=True)
class RunExperts(Operation):
    """Each token runs the `active` of `count` copies of `expert` that its logits select. Inputs: x, logits."""

    kind, saves_inputs = "run_experts", False

    expert: Trace
    count: int
    active: int
    sigmoid: bool
    selection_bias: Parameter | None
    renormalize: bool
    scale: float
    groups: int  # 1 unless some groups are excluded
    active_groups: int
    weight_input: bool
    balance_loss: float

    def get_subtraces(self) -> Mapping[str, Trace]:
        return {f"experts.{index}": self.expert for index in range(self.count)}

    def count_flops(self) -> int:
        return self.active * self.expert.flops

    def count_saved_values(self) -> int:
        return self.active * self.expert.saved_values


@dataclass(frozen=True)
class Lookup(Operation):
    """A row of a table for each token. `name` says what indexes it: tokens (its input), positions or token_types."""

    kind, saves_inputs = "look_up", False

    weight: Parameter | None  # None for an encoder that reads the decoder's token table
    offset: int = 0


@dataclass(frozen=True)
class Sinusoid(Operation):
    """sin and cos of each token's position times `frequencies`."""

    kind = "encode_positions"

    frequencies: tuple[float, ...]
    interleaved: bool
    theta: float = field(compare=False)


@dataclass(frozen=True)
class Logits(Operation):
    """The product with the output matrix, which is the token table if `weight` is None. An export gives it in fp32."""

    kind = "compute_logits"

    shape: tuple[int, int]  # [outputs, inputs]
    weight: Parameter | None
    bias: Parameter | None

    def count_flops(self) -> int:
        return 2 * self.shape[0] * self.shape[1]


@dataclass(frozen=True)
class PassThrough(Operation):
    """An operation that is the identity in exact inference."""

    saves_inputs = False


@dataclass(frozen=True)
class Dropout(PassThrough):
    kind = "drop_out"


@dataclass(frozen=True)
class CastToStream(PassThrough):
    """Casts a sublayer's output to the dtype of the residual stream."""

    kind = "cast_to_stream"


@dataclass(frozen=True)
class Tap(PassThrough):
    """Makes a value visible under `name` to `Transformer.steps`, probes and parity."""

    kind = "tap"
