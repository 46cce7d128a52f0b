"""Plug-ins that between them use every operation."""

from pydantic import Field

from blockspec.layers import Norm, Sublayer, register_norm, register_sublayer


@register_sublayer("gated_conv")
class GatedConv(Sublayer):
    width: int = Field(64, ge=1)
    kernel_size: int = 3

    def forward(self, ops, x):
        hidden = ops.causal_conv(ops.linear(x, "up", self.width), "conv", self.kernel_size)
        gate = ops.activate(ops.linear(x, "gate", self.width), "silu")
        return ops.linear(hidden * gate * ops.get_parameter("gain", (self.width,), init=1.0), "down", x.width)


@register_sublayer("conv_attention")
class ConvAttention(Sublayer):
    """Two attentions and two convolutions in one sublayer."""

    heads: int

    def forward(self, ops, x):
        q, k, v, gate = (ops.linear(x, name, x.width, bias=True) for name in ("q", "k", "v", "gate"))
        k = k + ops.causal_conv(k, "key_conv", 2, bias=True)
        first = ops.attention(q, k, v, self.heads)
        second = ops.attention(k, q, first, self.heads, name="second", sinks=True)
        mixed = ops.normalize(first - 0.3 * ops.causal_conv(second, "out_conv", 4), "mix_norm")
        return ops.linear(mixed * ops.activate(gate, "sigmoid"), "out", x.width)


@register_sublayer("elementwise")
class Elementwise(Sublayer):
    def forward(self, ops, x):
        left, right = ops.split(ops.call(x, "inner", lambda ops, x: ops.linear(x, "up", 24, bias=True)), [8, 16])
        positive = ops.activate(right, "softplus") + 0.5
        right = ops.activate(positive, "log") - 2 / ops.activate(positive, "sqrt") + ops.activate(-positive, "exp")
        left = 1 - ops.activate(ops.clip(left, -1, 0.5), "erf") * ops.activate(ops.activate(left, "abs"), "softmax")
        scale = ops.repeat(ops.get_parameter("scale", (8,), init=1.0, std=0.1), 4, interleave=True)
        joined = ops.concat([ops.repeat(left, 2), right - ops.mean(right)], groups=4)
        return ops.linear(joined * scale, "down", x.width)


def divide_by_rms(ops, x):
    return x / ops.activate(ops.mean(x * x), "sqrt")


@register_sublayer("cosine_attention")
class CosineAttention(Sublayer):
    """Gives 0/0 for a padding token that is zero."""

    def forward(self, ops, x):
        q, k, v = (ops.linear(x, name, x.width) for name in "qkv")
        q, k, v = (divide_by_rms(ops, y) for y in (q, ops.causal_conv(k, "key_conv", 2), v))
        return divide_by_rms(ops, ops.attention(q, k, v, 2))


@register_sublayer("mixture")
class Mixture(Sublayer):
    def forward(self, ops, x):
        return ops.run_experts(x, ops.linear(x, "router", 8, precise=True), Elementwise().forward, 1)


@register_sublayer("gated_cross_attention")
class GatedCrossAttention(Sublayer):
    def forward(self, ops, x):
        def project_memory(ops, memory):
            return ops.linear(memory, "k", x.width), ops.linear(memory, "v", x.width)

        heads = ops.cross_attention(ops.linear(x, "q", x.width), project_memory, 2)
        return heads * ops.activate(ops.linear(x, "gate", x.width), "sigmoid")


@register_norm("gated_rms")
class GatedRms(Norm):
    def forward(self, ops, x):
        return divide_by_rms(ops, x) * ops.activate(ops.linear(ops.linear(x, "down", 4), "up", x.width), "sigmoid")


@register_norm("dyt")
class DynamicTanh(Norm):
    alpha: float = 0.5

    def forward(self, ops, x):
        y = ops.activate(x * ops.get_parameter("alpha", (1,), init=self.alpha), "tanh")
        return y * ops.get_parameter("weight", (x.width,), init=1.0) + ops.get_parameter("bias", (x.width,))


@register_norm("scaled_rms")
class ScaledRms(Norm):
    def forward(self, ops, x):
        return 0.5 * ops.standardize(x, rms=True, eps=self.eps)
