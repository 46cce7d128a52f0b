"""Spec -> Plan: resolves each layer's settings, and traces each distinct layer once."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from blockspec.fields import resolve_scale
from blockspec.layers.embedding import InputLayer
from blockspec.layers.head import OutputLayer
from blockspec.layers.position import Position, compute_buckets, resolve_alibi, resolve_rotary
from blockspec.layers.residual import Branch, ResidualStep
from blockspec.ops import Parameter, Symbol, Trace
from blockspec.ops.context import Initializer, TraceContext
from blockspec.ops.operations import Attend, Tap
from blockspec.ops.positions import Alibi, Buckets, Rotary
from blockspec.ops.shape_ops import ShapeOps, record_trace
from blockspec.plan.structure import Layer, Plan, Stack
from blockspec.spec import Problem, Spec, SpecError
from blockspec.spec.expand import (
    NORM_AFTER,
    NORM_IN,
    NORM_OUT,
    UNREAD_ENCODER_MESSAGE,
    BranchSettings,
    ExpandedStack,
    StepSettings,
)


def make_plan(spec: Spec) -> Plan:
    expanded = spec.expand()
    stack, encoder = expanded.stack, expanded.encoder
    steps = (step for settings in (stack, encoder) if settings for layer in settings.layers for step in layer)
    has_deepnorm = any(step.wiring.norm_placement == "deepnorm" for step in steps)
    initializer = Initializer(expanded.init.type or ("xavier" if has_deepnorm else "normal"), expanded.init.std)

    # DeepNet's constants, restated in sublayers: 2N in a plain stack, 3M in a decoder with cross-attention.
    sublayer_count = stack.sublayer_count
    decoder = _StackResolver(
        stack, initializer, sublayer_count**0.25, (4 * sublayer_count) ** -0.25, encoder.d_model if encoder else 0
    )
    encoder_stack = None
    if encoder and spec.encoder:
        depth_factor = ((encoder.sublayer_count / 2) ** 4 * sublayer_count / 3) ** (1 / 16)
        owns_tokens = spec.encoder.own_tokens or _get_table_shape(encoder) != _get_table_shape(stack)
        resolver = _StackResolver(encoder, initializer, 0.81 * depth_factor, 0.87 / depth_factor, 0)
        encoder_stack = resolver.resolve_stack("encoder.", owns_tokens)
    decoder_stack = decoder.resolve_stack("", owns_tokens=stack.vocab_size is not None)
    attentions = (attend for layer in decoder_stack.layers for attend in layer.trace.find_operations(Attend).values())
    if encoder and not any(attend.pattern.cross for attend in attentions):
        raise SpecError([Problem(("block", "order"), UNREAD_ENCODER_MESSAGE)])
    head = OutputLayer.resolve(
        expanded.head, stack.embedding, stack.norm.resolve(), stack.vocab_size, stack.d_model, stack.causal
    )
    features_trace = decoder.trace_forward(head.compute_features, stack.d_model * max(len(head.pool_modes), 1))
    return Plan(
        name=spec.name,
        description=spec.description,
        encoder=encoder_stack,
        stack=decoder_stack,
        head=head,
        features_trace=features_trace,
        output_trace=decoder.trace_forward(head.compute_output, features_trace.widths[features_trace.outputs[0]]),
        dropout=spec.dropout,
        init=initializer.type,
    )


def _get_table_shape(stack: ExpandedStack) -> tuple[int, int]:
    return stack.vocab_size or 0, stack.embedding.width or stack.d_model


def _make_unique_name(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}_{counts[name]}"


@dataclass
class _StackResolver:
    settings: ExpandedStack
    initializer: Initializer
    alpha: float  # DeepNorm's skip scale
    beta: float  # DeepNorm's Xavier gain
    memory_width: int
    bias_tables: dict[tuple[int, int, int], tuple[str, Parameter]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.d_model = self.settings.d_model
        self.output_gain = self.settings.sublayer_count**-0.5 if self.initializer.type == "depth_scaled" else 1.0

    def trace_forward(self, forward: Callable[[ShapeOps, Symbol], Symbol], width: int) -> Trace:
        causal, d_model = self.settings.causal, self.d_model
        return record_trace(
            forward, width, [None], TraceContext(self.initializer, None, d_model, causal, self.memory_width)
        )

    def resolve_stack(self, prefix: str, owns_tokens: bool) -> Stack:
        settings, norm = self.settings, self.settings.norm.resolve()
        distinct = {id(steps): steps for steps in settings.layers}
        layers = {key: self.resolve_layer(steps) for key, steps in distinct.items()}
        embedding = InputLayer.resolve(
            settings.embedding,
            settings.position,
            norm,
            vocab_size=settings.vocab_size,
            owns_tokens=owns_tokens,
            d_model=self.d_model,
            max_positions=settings.max_positions,
        )

        def apply_final_norm(ops: ShapeOps, x: Symbol) -> Symbol:
            x = ops.normalize(x, "final_norm", norm) if settings.final_norm else x
            return ops.apply_operation(Tap(name="final_norm.stream"), x)

        return Stack(
            prefix=prefix,
            vocab_size=settings.vocab_size,
            d_model=self.d_model,
            max_positions=settings.max_positions,
            causal=settings.causal,
            embedding=embedding,
            embedding_trace=self.trace_forward(embedding.forward, 1 if settings.vocab_size else self.d_model),
            bias_tables=tuple(self.bias_tables.values()),
            layers=tuple(layers[id(steps)] for steps in settings.layers),
            owners=settings.owners,
            final_norm=norm if settings.final_norm else None,
            final_trace=self.trace_forward(apply_final_norm, self.d_model),
        )

    def resolve_layer(self, settings: tuple[StepSettings, ...]) -> Layer:
        name_counts: Counter[str] = Counter()
        steps = tuple(self.resolve_step(step, name_counts) for step in settings)

        def apply_steps(ops: ShapeOps, x: Symbol) -> Symbol:
            for step in steps:
                x = step.forward(ops, x)
            return x

        return Layer(steps, self.trace_forward(apply_steps, self.d_model))

    def resolve_step(self, step: StepSettings, name_counts: Counter[str]) -> ResidualStep:
        placement, skip_scale, norm = step.wiring.norm_placement, step.wiring.skip_scale, step.norm.resolve()
        branches = tuple(self.resolve_branch(branch, step, name_counts) for branch in step.branches)
        default_skip_scale = self.alpha if placement == "deepnorm" else 1.0
        return ResidualStep(
            name=branches[0].name if len(branches) == 1 else _make_unique_name("parallel", name_counts),
            placement=placement,
            norm_in=norm if placement in NORM_IN and not step.separate_norms else None,
            branches=branches,
            skip_scale=default_skip_scale if skip_scale is None else resolve_scale(skip_scale, self.d_model),
            skip_normed=step.wiring.skip_normed,
            norm_after=norm if placement in NORM_AFTER else None,
        )

    def resolve_branch(self, branch: BranchSettings, step: StepSettings, name_counts: Counter[str]) -> Branch:
        placement, norm, scale = step.wiring.norm_placement, branch.norm.resolve(), branch.scale
        gain = self.beta if placement == "deepnorm" and self.initializer.type == "xavier" else 1.0
        return Branch(
            name=_make_unique_name(branch.kind, name_counts),
            kind=branch.kind,
            sublayer=branch.sublayer,
            norm=norm,
            norm_in=norm if step.separate_norms else None,
            norm_out=norm if placement in NORM_OUT else None,
            scale=resolve_scale(scale.init, self.d_model),
            learned_scale_width=(self.d_model if scale.per_channel else 1) if scale.learned else None,
            initializer=replace(self.initializer, gain=gain, output_gain=self.output_gain),
            resolve_positions=partial(self.resolve_positions, branch.position) if branch.position else None,
        )

    def resolve_positions(
        self, position: Position, heads: int, head_dim: int, rope_dim: int | None
    ) -> tuple[Rotary | None, Alibi | Buckets | None]:
        if position.type == "rope":
            width = position.get_rotary_width(head_dim, rope_dim)
            for key, message in position.validate_rotary_width(width):
                raise ValueError(f"position.{key}: {message}")
            start = 0 if rope_dim is None else head_dim - rope_dim
            return resolve_rotary(position, width, start, self.settings.max_positions), None
        if position.type == "relative":
            name = f"relative_bias_{len(self.bias_tables) + 1}" if self.bias_tables else "relative_bias"
            table = self.initializer.create_table(position.buckets, heads)
            name, _ = self.bias_tables.setdefault((position.buckets, position.max_distance, heads), (name, table))
            return None, Buckets(name, compute_buckets(position.buckets, position.max_distance, self.settings.causal))
        return None, resolve_alibi(heads, position.scale) if position.type == "alibi" else None
