"""Small models with outlier channels, like trained ones."""

from dataclasses import replace

import numpy as np

from blockspec.plan import Target
from blockspec.quantize.calibration import create_random_rows
from blockspec.quantize.quantizing import quantize_model
from blockspec.spec import Spec
from blockspec.weights import Tensor
from tests.support import create_random_source

BASE_SPEC = {"vocab_size": 200, "d_model": 64, "n_layers": 2, "max_positions": 64, "attention": {"heads": 4}}
LLAMA = {
    "position": "rope",
    "norm": "rms",
    "attention": {"heads": 4, "kv_heads": 2, "bias": False},
    "ffn": {"width": 96, "gated": True, "activation": "silu", "bias": False},
    "head": {"type": "lm", "tied": True},
}
SPECS = {
    "llama": LLAMA,
    "gpt": {"head": {"type": "lm", "bias": True}, "ffn": {"width": 72}},
    "parallel": {"block": {"order": [{"parallel": ["attention", "ffn"], "input_norm": "shared"}]}},
    "one-plus": LLAMA | {"norm": {"type": "rms", "gain": "one_plus"}, "ffn": {"gated": True, "width": 50}},
    "bert": {"causal": False, "block": {"norm_placement": "post"}, "head": {"type": "masked_lm", "tied": True}},
    "embedder": {"causal": False, "block": {"norm_placement": "post"}, "head": "pooled"},
    "mixture": LLAMA | {"ffn": {"width": 48, "gated": True, "experts": {"count": 4, "active": 2, "shared_width": 32}}},
    "encoder-decoder": {"encoder": {"n_layers": 1}, "head": {"type": "lm", "tied": True}},
    "bare": {"vocab_size": None},
}


def create_source(name, **changes):
    """Create SPECS[name], with an outlier channel in each attention input norm that the q, k and v weights cancel."""
    spec_keys = {key: value for key, value in (BASE_SPEC | SPECS[name] | changes).items() if value is not None}
    source = create_random_source(Spec(name=name, **spec_keys))
    weights = {key: tensor.read().copy() for key, tensor in source.resolve_weights().items()}
    for key, value in weights.items():
        if key.endswith("attention.norm_in.weight"):
            value[3] *= 20
            for projection in "qkv":
                weights[key.replace("norm_in", projection)][:, 3] /= 20
        elif key == "embedding.tokens.weight":
            value *= 0.4
    return replace(source, open_weights=lambda: {key: Tensor.from_array(value) for key, value in weights.items()})


def quantize_source(source, quantization_type, directory, bits=None):
    return quantize_model(
        source,
        source.resolve_weights(),
        quantization_type,
        Target.from_options("cpu"),
        directory,
        create_random_rows(source.plan),
        bits=bits,
    )


def create_token_ids(row_count=4, length=24):
    return np.random.default_rng(7).integers(BASE_SPEC["vocab_size"], size=(row_count, length))
