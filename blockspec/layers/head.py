"""From the last hidden states to the model's output."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from blockspec.fields import (
    Dimension,
    Flag,
    Index,
    Positive,
    Scale,
    Section,
    create_choice_validator,
    create_union_validator,
    define_field,
    parse_choice,
    parse_integer,
    resolve_scale,
)
from blockspec.layers.embedding import Embedding
from blockspec.layers.ffn import ACTIVATIONS
from blockspec.layers.norm import Norm
from blockspec.ops import Parameter, Symbol
from blockspec.ops.operations import Logits, UnitNormalize
from blockspec.ops.shape_ops import ShapeOps

MAX_LABELS = 1_000_000


def _parse_labels(value: Any) -> int | list[str]:
    if not isinstance(value, list | tuple):
        if not 1 <= (count := parse_integer(value)) <= MAX_LABELS:
            raise ValueError(f"must be a count from 1 to {MAX_LABELS:,}, or a list of names")
        return count
    if not value or any(label is None or isinstance(label, dict | list) for label in value):
        raise ValueError("expected a list of one or more names")
    return [str(label) for label in value]


HEADS = ("lm", "masked_lm", "classifier", "token_classifier", "pooled", "none")
LABELS_SCHEMAS: tuple[dict[str, Any], ...] = ({"type": "integer", "minimum": 1}, {"type": "array", "minItems": 1})
POOL_MODES = ("mean", "first", "last", "max", "mean_sqrt_length", "weighted_mean")
POOL_SCHEMAS: tuple[dict[str, Any], ...] = (
    {"enum": list(POOL_MODES)},
    {"type": "array", "items": {"enum": list(POOL_MODES)}, "minItems": 1},
)
SCORES = ("softmax", "sigmoid", "none", "position_softmax")
HeadActivation = Annotated[
    Literal["gelu", "gelu_tanh", "relu", "relu2", "silu", "tanh", "none"],
    create_choice_validator(*ACTIVATIONS, "tanh", "none"),
]


def _parse_pool(value: Any) -> str | list[str]:
    if not isinstance(value, list | tuple):
        return parse_choice(value, POOL_MODES)
    if not 1 <= len(value) <= len(POOL_MODES):
        raise ValueError(f"expected a list of 1 to {len(POOL_MODES)} pooling modes")
    return [parse_choice(mode, POOL_MODES) for mode in value]


class HeadTransform(Section):
    """One operation on a pooled vector."""

    short_form_key = "type"

    type: Annotated[
        Literal["dense", "layer_norm", "normalize"], create_choice_validator("dense", "layer_norm", "normalize")
    ] = define_field("dense", "A linear layer and its activation, a layer norm with eps 1e-5, or scaling to length 1.")
    width: Dimension | None = define_field(None, "`dense`: the output width. Default: the input width.")
    bias: Flag = define_field(True, "`dense`: a bias.")
    activation: HeadActivation = define_field("none", "`dense`: applied to the linear layer's output.")
    residual: Flag = define_field(False, "`dense`: add the input, through a matrix of its own if the widths differ.")

    def forward(self, ops: ShapeOps, x: Symbol) -> Symbol:
        if self.type == "normalize":
            return ops.apply_operation(UnitNormalize(), x)
        if self.type == "layer_norm":
            return ops.normalize(x, "norm", Norm())
        y = ops.activate(ops.linear(x, "dense", self.width or x.width, self.bias), self.activation)
        if not self.residual:
            return y
        return y + (x if x.width == y.width else ops.linear(x, "residual", y.width))


class Head(Section):
    """From the last hidden states to the output: pool, dense, activation, norm, transforms, then the output matrix."""

    short_form_key = "type"

    type: (
        Annotated[
            Literal["lm", "masked_lm", "classifier", "token_classifier", "pooled", "none"],
            create_choice_validator(*HEADS),
        ]
        | None
    ) = define_field(None, "Default: `lm`, but `none` in a bare stack.")
    tied: Flag = define_field(False, "`lm`, `masked_lm`: use the embedding table as the output matrix.")
    bias: Flag = define_field(False, "A bias on the logits.")
    logit_scale: Scale = define_field(1.0, "Multiplies the logits.")
    softcap: Positive | None = define_field(None, "Bounds logits as softcap * tanh(logit / softcap).")
    labels: Annotated[int | list[str], *create_union_validator(_parse_labels, *LABELS_SCHEMAS)] | None = define_field(
        None, "Classifiers: the labels' names, or their count. Required."
    )
    scores: (
        Annotated[Literal["softmax", "sigmoid", "none", "position_softmax"], create_choice_validator(*SCORES)] | None
    ) = define_field(
        None,
        "Classifiers: how `classify` turns logits into scores. Default: `none` for one label, `position_softmax` for "
        "a token classifier with the labels `[start, end]`, else `softmax`.",
    )
    pool: Annotated[str | list[str], *create_union_validator(_parse_pool, *POOL_SCHEMAS)] | None = define_field(
        None,
        "Over non-padding tokens; a list is concatenated. `mean_sqrt_length` divides the sum by sqrt(length), and "
        "`weighted_mean` weights token i by i + 1. Default: `mean` for `pooled`; for `classifier`, `last` if causal, "
        "else `first`.",
    )
    pool_token: Index | None = define_field(
        None, "With `pool: last`: pool the last position where input_ids has this id, or the last position if none has."
    )
    pool_skip_token: Index | None = define_field(
        None, "With `pool: last`: pool the last position where input_ids has another id, or the first if none has."
    )
    skip_prompt: Flag = define_field(
        False, "Leave each row's first `prompt_length` tokens out of pooling. Adds that input."
    )
    normalize: Flag = define_field(False, "`pooled`: scale the embedding to length 1.")
    dense: Flag | None = define_field(
        None, "A dense layer first. Default: true for `masked_lm`, and for `lm` when `embedding.width` is set."
    )
    dense_bias: Flag = define_field(True, "With `dense`: its bias.")
    activation: HeadActivation | None = define_field(
        None, "With `dense`. Default: `gelu` for `masked_lm`, `none` for `lm`, else `tanh`."
    )
    norm: Flag | None = define_field(None, "With `dense`: a norm after the activation. Default: true for `masked_lm`.")
    transforms: Annotated[list[HeadTransform], Field(max_length=64)] | None = define_field(
        None, "`pooled`, `classifier`: further operations on the pooled vector, in order."
    )


def has_dense(head: Head, embedding: Embedding) -> bool:
    by_default = head.type == "masked_lm" or (head.type == "lm" and embedding.width is not None)
    return by_default if head.dense is None else head.dense


def has_norm(head: Head, embedding: Embedding) -> bool:
    return has_dense(head, embedding) and (head.type == "masked_lm" if head.norm is None else head.norm)


def get_pool_modes(head: Head, causal: bool) -> tuple[str, ...]:
    pool = head.pool or {"pooled": "mean", "classifier": "last" if causal else "first"}.get(head.type or "", [])
    return (pool,) if isinstance(pool, str) else tuple(pool)


@dataclass(frozen=True)
class OutputLayer:
    """The head, resolved: pooling, then `compute_features`, then `compute_output`."""

    kind: str
    pool_modes: tuple[str, ...]  # their results are concatenated
    pool_token: int | None  # both narrow `last` pooling by input_ids, which are the encoder's if there is one
    pool_skip_token: int | None
    skip_prompt: bool
    dense_width: int | None
    dense_bias: bool
    activation: str
    norm: Norm | None = field(compare=False)
    transforms: tuple[HeadTransform, ...] = field(compare=False)
    has_logits: bool
    outputs: int  # the last axis of the model's output
    tied: bool
    bias: bool
    scale: float
    softcap: float | None
    normalize: bool
    scores: str  # how a Session turns logits into scores
    labels: tuple[str, ...] = field(compare=False)

    @classmethod
    def resolve(
        cls, head: Head, embedding: Embedding, norm: Norm, vocab_size: int | None, d_model: int, causal: bool
    ) -> "OutputLayer":
        kind, dense, pool_modes = head.type or "none", has_dense(head, embedding), get_pool_modes(head, causal)
        predicts_tokens = kind in ("lm", "masked_lm")
        dense_width = (predicts_tokens and embedding.width) or d_model
        width = dense_width if dense else d_model * max(len(pool_modes), 1)
        for transform in head.transforms or ():
            width = transform.width or width
        labels = [f"LABEL_{index}" for index in range(head.labels)] if isinstance(head.labels, int) else head.labels
        logit_count = (vocab_size or 0) if predicts_tokens else len(labels or ())
        default_activation = {"masked_lm": "gelu", "lm": "none"}.get(kind, "tanh")
        default_scores = "softmax" if logit_count > 1 else "none"
        if kind == "token_classifier" and labels == ["start", "end"]:
            default_scores = "position_softmax"
        return cls(
            kind=kind,
            pool_modes=pool_modes,
            pool_token=head.pool_token,
            pool_skip_token=head.pool_skip_token,
            skip_prompt=head.skip_prompt,
            dense_width=dense_width if dense else None,
            dense_bias=dense and head.dense_bias,
            activation=(head.activation or default_activation) if dense else "none",
            norm=norm if has_norm(head, embedding) else None,
            transforms=tuple(head.transforms or ()),
            has_logits=logit_count > 0,
            outputs=logit_count or width,
            tied=head.tied,
            bias=logit_count > 0 and head.bias,
            scale=resolve_scale(head.logit_scale, d_model),
            softcap=head.softcap,
            normalize=head.normalize,
            scores=head.scores or default_scores,
            labels=tuple(labels or ()),
        )

    def compute_features(self, ops: ShapeOps, x: Symbol) -> Symbol:
        """From hidden states, already pooled if the head pools, to the input of the output matrix."""
        if self.dense_width:
            x = ops.activate(ops.linear(x, "dense", self.dense_width, self.dense_bias), self.activation)
        x = ops.normalize(x, "norm", self.norm) if self.norm else x
        for index, transform in enumerate(self.transforms):
            x = ops.call(x, f"transforms.{index}", transform.forward)  # type: ignore[arg-type]
        return x

    def compute_output(self, ops: ShapeOps, x: Symbol) -> Symbol:
        if not self.has_logits:
            return ops.apply_operation(UnitNormalize(), x) if self.normalize else x
        weight = None if self.tied else ops.context.initializer.create_matrix(self.outputs, x.width)
        operation = Logits((self.outputs, x.width), weight, Parameter((self.outputs,)) if self.bias else None)
        logits = ops.apply_operation(operation, x, width=self.outputs) * self.scale
        return logits if self.softcap is None else ops.activate(logits / self.softcap, "tanh") * self.softcap

    @property
    def pool(self) -> str | None:
        """The pooling modes, joined by `+`. None if the head has an output for each token."""
        return "+".join(self.pool_modes) or None

    @property
    def pools_by_token_id(self) -> bool:
        return self.pool_token is not None or self.pool_skip_token is not None

    @property
    def output_name(self) -> str:
        return "logits" if self.has_logits else "sentence_embedding" if self.pool else "last_hidden_state"
