"""Reproduces the architecture digest that format 1 training records and studies store: a hash of a Plan's `repr`."""

import hashlib
from typing import Any

from blockspec.layers.attention import Attention
from blockspec.layers.ffn import Ffn
from blockspec.layers.residual import Branch, ResidualStep
from blockspec.ops import Parameter, Trace
from blockspec.ops.operations import Attend, CustomNorm, Linear, Normalize, RunExperts
from blockspec.plan import Plan
from blockspec.plan.structure import Layer


class _RawRepr(str):
    """A string whose `repr` has no quotes."""

    def __repr__(self) -> str:
        return str(self)


def _format_repr(kind: str, /, **fields: Any) -> _RawRepr:
    return _RawRepr(f"{kind}({', '.join(f'{name}={value!r}' for name, value in fields.items())})")


def _copy_fields(source: object, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


def _format_parts(trace: Trace, names: str, prefix: str = "") -> dict[str, Any]:
    """Format each linear, norm or embedding table in `names`; None for one that is not in `trace`."""
    parts: dict[str, Any] = {}
    for name in names.split():
        if linear := trace.find_operations(Linear).get(prefix + name):
            parts[name] = _format_repr("Linear", weight=linear.weight, bias=linear.bias)
        elif norm := trace.find_operations(Normalize).get(prefix + name):
            parts[name] = _format_repr("Norm", **_copy_fields(norm, "rms shape eps gain_offset weight bias"))
        else:
            table = trace.parameters.get(f"{prefix}{name}.weight")
            parts[name] = table and _format_repr("Table", weight=table)
    return parts


def _format_attention(settings: Attention, trace: Trace) -> _RawRepr:
    attend, latent = trace.find_operations(Attend)[""], None
    if settings.latent:
        parts = _format_parts(trace, "q q_norm kv kv_norm", "latent.")
        latent = _format_repr("Latent", **parts, rope_dim=settings.latent.rope_dim)
    return _format_repr(
        "Attention",
        **_copy_fields(attend, "heads kv_heads head_dim value_dim"),
        latent=latent,
        **_format_parts(trace, "q k v"),
        fused_qkv=settings.fused_qkv,
        **_format_parts(trace, "q_norm k_norm"),
        **_copy_fields(attend, "norm_after_rotary clip rotary temperature scale softcap pattern sinks"),
        head_gain=trace.parameters.get("head_gain"),
        **_format_parts(trace, "out"),
    )


def _format_ffn(settings: Ffn, trace: Trace) -> _RawRepr:
    def format_dense(prefix: str) -> _RawRepr:
        options = _copy_fields(settings, "activation gate_limit gate_slope up_offset")
        return _format_repr(
            "Ffn",
            **_format_parts(trace, "gate up", prefix),
            **options,
            **_format_parts(trace, "hidden_norm down", prefix),
        )

    if settings.experts is None:
        return format_dense("")
    mixture = trace.find_operations(RunExperts)[""]
    return _format_repr(
        "Mixture",
        **_format_parts(trace, "router"),
        selection_bias=mixture.selection_bias,
        expert=format_dense("experts.0."),
        **_copy_fields(mixture, "count active sigmoid renormalize scale groups active_groups weight_input"),
        shared=settings.experts.shared_width and format_dense("shared."),
        **_format_parts(trace, "shared_gate"),
        balance_loss=mixture.balance_loss,
    )


def _format_layer(layer: Layer) -> _RawRepr:
    def format_branch(branch: Branch) -> _RawRepr:
        settings: Any = branch.sublayer
        norms, width = _format_parts(layer.trace, "norm_in norm_out", f"{branch.name}."), branch.learned_scale_width
        return _format_repr(
            "Branch",
            name=branch.name,
            norm_in=branch.norm_in and norms["norm_in"],
            sublayer=SUBLAYER_FORMATS[branch.kind](settings, layer.sublayer_traces[branch.name]),
            norm_out=norms["norm_out"],
            scale=1.0 if width else branch.scale,
            branch_scale=width and Parameter((width,), mean=branch.scale),
        )

    def format_step(step: ResidualStep) -> _RawRepr:
        return _format_repr(
            "Step",
            **_copy_fields(step, "name placement"),
            **_format_parts(layer.trace, "norm_in", f"{step.name}."),
            branches=tuple(map(format_branch, step.branches)),
            **_copy_fields(step, "skip_scale skip_normed"),
            **_format_parts(layer.trace, "norm_after", f"{step.name}."),
        )

    return _format_repr("Layer", steps=tuple(map(format_step, layer.steps)))


SUBLAYER_FORMATS: dict[str, Any] = {"attention": _format_attention, "ffn": _format_ffn}


def hash_format_1_architecture(plan: Plan) -> str | None:
    """Return the format 1 digest of `plan`, or None if format 1 cannot represent it."""
    stack, head, embedding = plan.stack, plan.head, plan.stack.embedding
    kinds = {branch.kind for layer in stack.distinct_layers for branch in layer.branches}
    if (
        kinds - SUBLAYER_FORMATS.keys()
        or head.pool
        or any(trace.find_operations(CustomNorm) for _, trace in plan.traces)
    ):
        return None
    layers = {id(layer): _format_layer(layer) for layer in stack.distinct_layers}
    embedding_text = _format_repr(
        "Embedding",
        **_format_parts(stack.embedding_trace, "tokens"),
        scale=embedding.scale,
        **_format_parts(stack.embedding_trace, "positions"),
        **_copy_fields(embedding, "position_offset skip_token"),
        sinusoid=embedding.sinusoid
        and _format_repr("Sinusoid", **_copy_fields(embedding.sinusoid, "frequencies interleaved theta")),
        **_format_parts(stack.embedding_trace, "token_types norm projection"),
        project_first=embedding.project_first,
    )
    stack_text = _format_repr(
        "Stack",
        **_copy_fields(stack, "prefix vocab_size d_model max_positions causal"),
        embedding=embedding_text,
        bias_tables=tuple((name, _format_repr("Table", weight=table)) for name, table in stack.bias_tables),
        layers=tuple(layers[id(layer)] for layer in stack.layers),
        owners=stack.owners,
        **_format_parts(stack.final_trace, "final_norm"),
    )
    head_text = _format_repr(
        "Head",
        **_copy_fields(head, "kind pool"),
        **_format_parts(plan.features_trace, "dense"),
        activation=head.activation,
        **_format_parts(plan.features_trace, "norm"),
        **_copy_fields(head, "outputs tied"),
        **{name: plan.output_trace.parameters.get(name) for name in ("weight", "bias")},
        **_copy_fields(head, "scale softcap normalize labels"),
    )
    parts = {"name": "", "description": "", "encoder": None, "stack": stack_text, "head": head_text}
    return hashlib.sha256(_format_repr("Plan", **parts, dropout=plan.dropout, init=plan.init).encode()).hexdigest()
