"""Summarise a Plan as design settings: one value per topic, with the layers that it applies to if it varies."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from blockspec.compare.formatting import find_repeating_prefix, format_layers
from blockspec.layers.head import HeadTransform, OutputLayer
from blockspec.layers.position import compute_frequencies, resolve_alibi
from blockspec.layers.residual import Branch, ResidualStep
from blockspec.layers.sublayer import Fact
from blockspec.ops import Trace
from blockspec.ops.operations import ACTIVATION_LABELS, Attend, CustomNorm, Linear, Normalize
from blockspec.ops.positions import Alibi, Buckets, Rotary
from blockspec.plan import Plan
from blockspec.plan.structure import Layer, Stack
from blockspec.spec.structure import Init

NO, YES = "none", "yes"
KIND_LABELS = {"cross_attention": "cross-attention", "ffn": "FFN"}

ComponentValues = tuple[tuple[str, str], ...]  # (component name, value) pairs for one topic in one layer


@dataclass(frozen=True)
class Setting:
    text: str
    comparison_key: object  # equal for the same layer pattern at different depths

    def differs_from(self, other: "Setting") -> bool:
        return self.text != other.text and self.comparison_key != other.comparison_key


def collect_settings(plan: Plan) -> dict[str, Setting]:
    """Return the settings of `plan` by topic. Encoder topics have the prefix `encoder `."""
    model_facts = [
        ("encoder", plan.encoder is not None),
        *_describe_head(plan.head, plan.stack.d_model),
        ("dropout", plan.dropout or None),
    ]
    settings = _collect_stack_settings(plan, plan.stack)
    settings |= {topic: Setting(_format_value(value), _format_value(value)) for topic, value in model_facts}
    if plan.encoder:
        settings |= {
            f"encoder {topic}": setting for topic, setting in _collect_stack_settings(plan, plan.encoder).items()
        }
    return settings


def get_norm_placement(step: ResidualStep) -> str:
    """Return the norm placement of `step`. DeepNorm is "post": its skip scale and initialisation are other topics."""
    return "post" if step.placement == "deepnorm" else step.placement


def _format_value(value: object) -> str:
    if value is None or isinstance(value, bool):
        return YES if value else NO
    return f"{value:,}" if isinstance(value, int) else f"{value:,.7g}" if isinstance(value, float) else str(value)


def _collect_stack_settings(plan: Plan, stack: Stack) -> dict[str, Setting]:
    layers_by_id = {id(layer): layer for layer in stack.layers}
    layer_values = {key: _group_by_topic(_describe_layer(layer, plan, stack)) for key, layer in layers_by_id.items()}
    stack_values = _group_by_topic(_describe_stack(plan, stack))
    topics = dict.fromkeys(
        ["d_model", "layers", *(topic for values in (*layer_values.values(), stack_values) for topic in values)]
    )
    return {
        topic: _merge_values(
            stack_values.get(topic, ()), [layer_values[id(layer)].get(topic, ()) for layer in stack.layers]
        )
        for topic in topics
    }


def _group_by_topic(facts: Iterator[tuple[str, Fact]]) -> dict[str, ComponentValues]:
    values: dict[str, ComponentValues] = defaultdict(tuple)
    for component, (topic, value) in facts:
        values[topic] += ((component, _format_value(value)),)
    return values


def _merge_values(stack_values: ComponentValues, layer_values: list[ComponentValues]) -> Setting:
    def format_values(component_values: ComponentValues) -> str:
        names = defaultdict(list)
        for name, value in component_values:
            names[value].append(name)
        if len(names) == 1:
            return next(iter(names))
        return ", ".join(f"{value} at {' and '.join(components)}" for value, components in names.items())

    if (
        len(values := {value for component_values in {stack_values, *layer_values} for _, value in component_values})
        == 1
    ):
        return Setting(text := values.pop(), text)
    summaries = {component_values: format_values(component_values) for component_values in set(layer_values)}
    layer_texts = [summaries[component_values] for component_values in layer_values]
    indices_by_text = defaultdict(list)
    for index, text in enumerate(layer_texts):
        if text:
            indices_by_text[text].append(index)
    default_text = max(indices_by_text, key=lambda text: (text == NO, len(indices_by_text[text])), default="")
    clauses = [
        f"{text} in {format_layers(indices)}" for text, indices in indices_by_text.items() if text != default_text
    ]
    clauses += [f"{value} at {name}" for name, value in stack_values if value != default_text]
    if default_text not in ("", NO):
        clauses.append(f"otherwise {default_text}" if clauses else default_text)
    return Setting(
        "; ".join(clauses),
        (tuple(entry for entry in stack_values if entry[1] != default_text), tuple(find_repeating_prefix(layer_texts))),
    )


def _describe_scale(scale: float, d_model: int) -> str | float:
    symbols = {math.sqrt(d_model): "√d_model", 1 / math.sqrt(d_model): "1/√d_model"}
    return scale if scale == 1 else symbols.get(scale, scale)


def _describe_norms(trace: Trace, prefix: str = "") -> Iterator[tuple[str, Fact]]:
    for name, norm in trace.find_operations(Normalize, prefix).items():
        if norm.name:  # otherwise it is part of a plug-in's norm
            yield name, ("norm type", "RMSNorm" if norm.rms else "LayerNorm")
            yield name, ("norm bias", norm.bias is not None)
            yield name, ("norm gain", norm.weight and ("1 + weight" if norm.gain_offset else "weight"))
            yield name, ("norm eps", norm.eps)
    for name, custom_norm in trace.find_operations(CustomNorm, prefix).items():
        yield name, ("norm type", custom_norm.label)
        yield from ((name, (f"norm {field}", value)) for field, value in custom_norm.settings)


def _describe_stack(plan: Plan, stack: Stack) -> Iterator[tuple[str, Fact]]:
    embedding, parameter_set_count, depth = stack.embedding, len(set(stack.owners)), len(stack.layers)
    pattern = "in a cycle" if list(stack.owners) != sorted(stack.owners) else "consecutively"
    facts: list[Fact] = [
        ("d_model", stack.d_model),
        ("layers", depth),
        ("vocabulary", stack.vocab_size),
        ("max positions", stack.max_positions),
        ("direction", "causal" if stack.causal else "bidirectional"),
        (
            "layer sharing",
            parameter_set_count < depth
            and (f"{parameter_set_count} sets, used {pattern}" if parameter_set_count > 1 else "one set"),
        ),
        ("final norm", stack.final_norm is not None),
        ("embedding scale", _describe_scale(embedding.scale, stack.d_model)),
        ("embedding norm", embedding.norm is not None),
        ("token types", embedding.token_types or None),
        ("narrow embedding", embedding.narrow_width),
    ]
    if stack is plan.encoder:
        facts.append(("token table of its own", embedding.owns_tokens))
    if embedding.narrow_width:
        facts.append(("embedding projection", "first" if embedding.project_first else "last"))
        facts.append(("embedding projection bias", embedding.projection_bias))
    if embedding.position_count:
        facts += [("position offset", embedding.position_offset), ("uncounted token", embedding.skip_token)]
    if embedding.sinusoid:
        facts.append(("sinusoid theta", embedding.sinusoid.theta))
        facts.append(("sinusoid layout", "interleaved" if embedding.sinusoid.interleaved else "split"))
    if not any(not attention.pattern.cross for attention in stack.attentions):
        facts.append(("positions", _format_position_encodings(stack, None)))
    yield from (("", fact) for fact in facts)
    yield from _describe_norms(stack.embedding_trace, "embedding")
    yield from _describe_norms(stack.final_trace)
    if stack is plan.stack:
        yield from _describe_norms(plan.features_trace, "head")


def _describe_layer(layer: Layer, plan: Plan, stack: Stack) -> Iterator[tuple[str, Fact]]:
    order = ", ".join(
        " ∥ ".join(KIND_LABELS.get(branch.kind, branch.kind) for branch in step.branches) for step in layer.steps
    )
    yield "", ("block order", f"[{order}]")
    for step in layer.steps:
        yield step.name, ("norm placement", get_norm_placement(step))
        yield step.name, ("skip scale", _describe_scale(step.skip_scale, stack.d_model))
        yield step.name, ("norm on the skip path", step.skip_normed)
        if len(step.branches) > 1 and (step.norm_in or step.branches[0].norm_in):
            yield step.name, ("parallel input norm", "shared" if step.norm_in else "separate")
        for branch in step.branches:
            yield from (
                (branch.name, fact)
                for fact in _describe_branch(branch, layer.sublayer_traces[branch.name], plan, stack)
            )
    yield from _describe_norms(layer.trace)


def _describe_branch(branch: Branch, trace: Trace, plan: Plan, stack: Stack) -> Iterator[Fact]:
    scale = _format_value(_describe_scale(branch.scale, stack.d_model))
    if width := branch.learned_scale_width:
        scale = f"learned{' per channel' if width > 1 else ''}, from {_format_value(branch.scale)}"
    yield "branch scale", scale
    yield from branch.sublayer.describe(branch.kind, trace)
    for attend in trace.find_operations(Attend).values():
        yield from () if attend.pattern.cross else _describe_positions(attend, stack)
    if trace.find_operations(Linear):
        yield "initialisation", _describe_initializer(branch, plan, stack)


def _describe_initializer(branch: Branch, plan: Plan, stack: Stack) -> str:
    initializer = branch.initializer
    if initializer.type != "xavier":
        return f"{initializer.type.replace('_', '-')} (std {initializer.std:.6g})"
    has_tables = plan.stack.embedding.owns_tokens or stack.embedding.position_count
    details = [] if math.isclose(initializer.gain, 1) else [f"gain {initializer.gain:.4g}"]
    details += [f"tables at std {initializer.std:.6g}"] if has_tables and initializer.std != Init().std else []
    return f"Xavier ({', '.join(details)})" if details else "Xavier"


def _format_position_encodings(stack: Stack, attention: Attend | None) -> str:
    bias = attention and attention.pattern.bias
    schemes = {
        "learned": stack.embedding.position_count,
        "sinusoidal": stack.embedding.sinusoid,
        "RoPE": attention and attention.rotary,
        "ALiBi": isinstance(bias, Alibi),
        "relative buckets": isinstance(bias, Buckets),
    }
    return " and ".join(name for name, used in schemes.items() if used) or NO


def _describe_positions(attention: Attend, stack: Stack) -> Iterator[Fact]:
    pattern = attention.pattern
    yield "positions", _format_position_encodings(stack, attention)
    if attention.rotary:
        yield from _describe_rotary(attention.rotary, attention.head_dim)
    if isinstance(pattern.bias, Alibi):
        yield "ALiBi scale", pattern.bias.slopes[0] / resolve_alibi(attention.heads, 1.0).slopes[0]
    if isinstance(pattern.bias, Buckets):
        yield "position buckets", dict(stack.bias_tables)[pattern.bias.table].shape[0]
        yield "bucket reach", pattern.bias.reach


def _describe_rotary(rotary: Rotary, head_dim: int) -> Iterator[Fact]:
    def format_scaling(frequencies: tuple[float, ...]) -> str:
        base_frequencies = compute_frequencies(rotary.theta, rotary.width)
        factors = [unscaled / scaled for unscaled, scaled in zip(base_frequencies, frequencies, strict=True)]
        mean, maximum = sum(factors) / len(factors), max(factors)
        return (
            f"{maximum:.6g}× slower"
            if math.isclose(mean, maximum)
            else f"up to {maximum:.6g}× slower, {mean:.6g}× on average"
        )

    yield "RoPE theta", rotary.theta
    yield "rotated share", rotary.width / head_dim
    yield "RoPE layout", "interleaved" if rotary.interleaved else "split"
    long_context_text = (
        f"; past {rotary.switch:,}, {format_scaling(rotary.long_frequencies)}" if rotary.long_frequencies else ""
    )
    yield (
        "RoPE scaling",
        rotary.scaling and f"{rotary.scaling}: {format_scaling(rotary.frequencies)}{long_context_text}",
    )
    yield "RoPE magnitude", rotary.magnitude


def _describe_transform(transform: HeadTransform) -> str:
    if transform.type != "dense":
        return "layer norm" if transform.type == "layer_norm" else "unit length"
    options = {"bias": transform.bias, "residual": transform.residual}
    options[ACTIVATION_LABELS.get(transform.activation, "")] = transform.activation != "none"
    return ", ".join([f"dense to {transform.width or 'the same width'}", *filter(options.get, options)])


def _describe_head(head: OutputLayer, d_model: int) -> Iterator[Fact]:
    yield "head", head.kind
    yield "pooling", head.pool
    yield "pooled token id", None if head.pool_token is None else str(head.pool_token)
    yield "token id skipped in pooling", None if head.pool_skip_token is None else str(head.pool_skip_token)
    yield "prompt skipped in pooling", head.skip_prompt
    yield "head transforms", "; ".join(map(_describe_transform, head.transforms)) or None
    yield "dense layer in the head", head.dense_width is not None
    if head.dense_width:
        yield "head's dense bias", head.dense_bias
        yield "head activation", ACTIVATION_LABELS.get(head.activation, head.activation)
        yield "head norm", head.norm is not None
    if head.labels:
        yield "labels", head.outputs
        yield "label scores", head.scores
    if head.has_logits:
        yield "weight tying", head.tied
        yield "logit bias", head.bias
        yield "logit scale", _describe_scale(head.scale, d_model)
        yield "logit softcap", head.softcap
    yield "unit-length output", head.normalize
