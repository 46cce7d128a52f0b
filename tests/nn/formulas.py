"""Reference formulas in float64, for one unpadded row. They share no code with the Plan or the module."""

import math

import numpy as np
import torch

from blockspec.nn import build
from tests.support import create_random_source

D_MODEL, HEAD_COUNT, LENGTH = 24, 3, 14
X = np.random.default_rng(0).normal(size=(LENGTH, D_MODEL))
TOLERANCE = 2e-6  # the module's rotary angles and ALiBi slopes are fp32 in any precision


class WeightView:
    """A view of `arrays` under a name `prefix`; `/` appends to the prefix."""

    def __init__(self, arrays, prefix=""):
        self.arrays, self.prefix = arrays, prefix

    def __truediv__(self, name):
        return WeightView(self.arrays, f"{self.prefix}{name}.")

    def __getitem__(self, name):
        return self.arrays[self.prefix + name]


def build_model(**spec_keys):
    """Return a float64 module with random gains and biases (by default one layer, no vocabulary), and its weights."""
    model = build(
        create_random_source({"d_model": D_MODEL, "n_layers": 1, "attention": {"heads": HEAD_COUNT}} | spec_keys),
        dtype=torch.float64,
    )
    return model, WeightView({name: value.numpy() for name, value in model.state_dict().items()})


def run_model(model, row=X, **inputs):
    with torch.no_grad():
        return model(torch.tensor(row)[None], **{name: torch.tensor(value)[None] for name, value in inputs.items()})[
            0
        ].numpy()


def linear(params, x, bias=True):
    return x @ params["weight"].T + (params["bias"] if bias else 0)


def normalize_rms(x, eps=1e-5):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


def standardize(x, eps=1e-5):
    return normalize_rms(x - x.mean(-1, keepdims=True), eps)


def layer_norm(params, x, eps=1e-5):
    return standardize(x, eps) * params["weight"] + params["bias"]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def apply_ffn(params, x, activation=gelu):
    return linear(params / "down", activation(linear(params / "up", x)))


def split_heads(x, heads=HEAD_COUNT):
    return x.reshape(len(x), heads, -1)


def compute_attention(
    q, k, v, is_visible=lambda i, j: j <= i, adjust_score=lambda s, h, i, j: s, scale=None, sinks=None
):
    """Attend one query and head at a time: [length, heads, width] -> [length, heads * width]."""
    y = np.zeros((len(q), q.shape[1], v.shape[2]))
    for i, h in np.ndindex(q.shape[:2]):
        kv_head, key_indices = h * k.shape[1] // q.shape[1], [j for j in range(len(k)) if is_visible(i, j)]
        scores = [adjust_score(q[i, h] @ k[j, kv_head] * (scale or q.shape[2] ** -0.5), h, i, j) for j in key_indices]
        if key_indices:
            y[i, h] = (
                softmax(np.array(scores + ([] if sinks is None else [sinks[h]])))[: len(key_indices)]
                @ v[key_indices, kv_head]
            )
    return y.reshape(len(q), -1)


def apply_attention(
    params, x, memory=None, prepare=lambda name, x: x, heads=HEAD_COUNT, kv_heads=HEAD_COUNT, **options
):
    """`prepare(name, x)` transforms the queries, keys and values; `options` go to `compute_attention`."""
    memory = x if memory is None else memory
    q = prepare("q", split_heads(linear(params / "q", x), heads))
    k, v = (prepare(name, split_heads(linear(params / name, memory), kv_heads)) for name in "kv")
    return linear(params / "out", compute_attention(q, k, v, **options))


def apply_rope(x, frequencies, interleaved=False, magnitude=1.0, positions=None):
    """Apply RoPE: rotate each pair of the leading channels, as a complex number, by position * frequency."""
    pair_count, y = len(frequencies), x.copy()
    real, imaginary = (
        (slice(0, 2 * pair_count, 2), slice(1, 2 * pair_count, 2))
        if interleaved
        else (slice(pair_count), slice(pair_count, 2 * pair_count))
    )
    angles = np.outer(np.arange(len(x)) if positions is None else positions, frequencies)[:, None]
    rotated_pairs = (x[..., real] + 1j * x[..., imaginary]) * magnitude * np.exp(1j * angles)
    y[..., real], y[..., imaginary] = rotated_pairs.real, rotated_pairs.imag
    return y


def compute_frequencies(theta, width):
    return theta ** (-2 * np.arange(width // 2) / width)
