"""The feed-forward sublayer, and a mixture of them."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from blockspec.fields import (
    Flag,
    NonNegative,
    Number,
    Positive,
    Section,
    SmallCount,
    Width,
    create_choice_validator,
    define_field,
    resolve_width,
)
from blockspec.layers.sublayer import Fact, Sublayer, Summary
from blockspec.ops import Ops, Symbol, Trace
from blockspec.ops.operations import ACTIVATION_LABELS

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "relu2", "silu")
Activation = Annotated[Literal["gelu", "gelu_tanh", "relu", "relu2", "silu"], create_choice_validator(*ACTIVATIONS)]


class Experts(Section):
    """Makes the FFN a mixture: each token runs `active` of `count` FFNs, each as the section describes."""

    count: SmallCount | None = define_field(None, "Experts in the layer. Required.")
    active: SmallCount | None = define_field(None, "Experts that each token runs. Required.")
    router: Annotated[Literal["softmax", "sigmoid"], create_choice_validator("softmax", "sigmoid")] = define_field(
        "softmax", "Turns the router's logits into weights."
    )
    router_bias: Flag = define_field(False, "A bias on the router's logits.")
    renormalize: Flag = define_field(True, "Make the chosen experts' weights sum to 1.")
    scale: Positive = define_field(1.0, "Multiplies the weights.")
    selection_bias: Flag = define_field(
        False, "A stored, untrained offset that affects the choice but not the weights."
    )
    groups: SmallCount = define_field(1, "Equal groups of experts, ranked by the sum of their best two.")
    active_groups: SmallCount | None = define_field(
        None, "The best groups, from which experts are chosen. Default: all."
    )
    weight_input: Flag = define_field(False, "Weight each expert's input, not its output.")
    shared_width: Width | None = define_field(None, "The width of one more expert that every token runs.")
    shared_gate: Flag = define_field(False, "Weight the shared expert by a learned sigmoid gate.")
    balance_loss: NonNegative = define_field(0.01, "The weight of the load-balancing loss in training.")


class Ffn(Sublayer):
    """The feed-forward sublayer: down(act(up(x))), or gated, down(act(gate(x)) * up(x))."""

    width: Width = define_field("4x", "A count, or a multiple of d_model such as 4x or 8/3x.")
    activation: Activation = define_field(
        "gelu", "`gelu` is exact; `gelu_tanh` is its approximation; `relu2` is squared."
    )
    gated: Flag = define_field(False, "Multiply by a second projection: SwiGLU with `silu`, GeGLU with `gelu`.")
    bias: Flag = define_field(True, "A bias on each projection.")
    hidden_norm: Flag = define_field(False, "A norm ahead of the down projection.")
    gate_limit: Positive | None = define_field(
        None, "Gated `silu`: caps the gate above, and the linear half on both sides."
    )
    gate_slope: Positive = define_field(1.0, "Gated `silu`: the gate is g * sigmoid(gate_slope * g).")
    up_offset: Number = define_field(0.0, "Gated `silu`: added to the linear half.")
    experts: Experts | None = define_field(None, "A mixture of experts.")

    def forward(self, ops: Ops, x: Symbol) -> Symbol:
        dense = partial(self._forward_dense, width=self.width)
        if (experts := self.experts) is None:
            return dense(ops, x)
        logits = ops.linear(x, "router", experts.count or 1, experts.router_bias, scaled_init=False, precise=True)
        output = ops.run_experts(
            x,
            logits,
            dense,
            experts.active or 1,
            sigmoid=experts.router == "sigmoid",
            selection_bias=experts.selection_bias,
            renormalize=experts.renormalize,
            scale=experts.scale,
            groups=experts.groups,
            active_groups=experts.active_groups,
            weight_input=experts.weight_input,
            balance_loss=experts.balance_loss,
        )
        if experts.shared_width is None:
            return output
        shared = ops.call(x, "shared", partial(self._forward_dense, width=experts.shared_width))
        if experts.shared_gate:
            shared = ops.activate(ops.linear(x, "shared_gate", 1, scaled_init=False), "sigmoid") * shared
        return output + shared

    def _forward_dense(self, ops: Ops, x: Symbol, width: int | str) -> Symbol:
        project = partial(ops.linear, x, width=resolve_width(width, x.width), bias=self.bias)
        if self.gated:
            gate, up, limit = project("gate"), project("up"), self.gate_limit
            if limit is not None:
                gate, up = ops.clip(gate, high=limit), ops.clip(up, -limit, limit)
            hidden = ops.activate(gate, self.activation, self.gate_slope) * (up + self.up_offset)
        else:
            hidden = ops.activate(project("up"), self.activation)
        hidden = ops.normalize(hidden, "hidden_norm") if self.hidden_norm else hidden
        return ops.linear(hidden, "down", x.width, self.bias)

    def summarize(self, kind: str, trace: Trace) -> Summary:
        activation = f"{'gated ' * self.gated}{ACTIVATION_LABELS[self.activation]}"
        details = (f"{resolve_width(self.width, trace.widths[0]):,}, {activation}", *["hidden norm"] * self.hidden_norm)
        if (experts := self.experts) is None:
            return Summary("FFN", "FFN", "ffn", details)
        counts = f"{experts.active} of {experts.count}{', 1 shared' if experts.shared_width else ''}"
        return Summary("Experts", "MoE", "experts", (counts, *details))

    def describe(self, kind: str, trace: Trace) -> Iterator[Fact]:
        experts, d_model = self.experts, trace.widths[0]
        yield "FFN width", resolve_width(self.width, d_model)
        yield "activation", ACTIVATION_LABELS[self.activation]
        yield "FFN gate", self.gated
        yield "FFN bias", self.bias
        yield "FFN hidden norm", self.hidden_norm
        yield "gate limit", self.gate_limit
        yield "gate slope", None if self.gate_slope == 1 else self.gate_slope
        yield "offset on the FFN's linear half", self.up_offset or None
        yield "experts", experts and f"{experts.active} of {experts.count}"
        if experts is None:
            return
        active_groups = experts.active_groups or experts.groups
        yield "router", experts.router
        yield "router bias", experts.router_bias
        yield "selection bias", experts.selection_bias
        yield "renormalised expert weights", experts.renormalize
        yield "expert weight scale", experts.scale
        yield "expert groups", active_groups < experts.groups and f"{active_groups} of {experts.groups}"
        yield "expert weighting", "on the input" if experts.weight_input else "on the output"
        yield "shared expert", experts.shared_width and f"width {resolve_width(experts.shared_width, d_model):,}"
        yield "shared expert's gate", experts.shared_gate
        yield "balance loss", experts.balance_loss or None
