"""Helpers shared by several test packages."""

from dataclasses import replace

import numpy as np

from blockspec.model import Source, open_model
from blockspec.testing import randomize_weights
from blockspec.weights import Tensor


def create_random_source(model, changes=(), seed=0) -> Source:
    """Open `model` with all weights randomised. Initial gains and biases would hide a swapped norm."""
    return randomize_weights(open_model(model, changes), seed)


def compute_relative_error(actual, expected) -> float:
    actual, expected = (np.asarray(x.detach() if hasattr(x, "detach") else x, np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def create_overflowing_source() -> Source:
    """Return a pre-norm model whose residual stream reaches about 1e5, which overflows fp16."""
    source = create_random_source("pre-norm", {"n_layers": 2})
    weights = dict(source.resolve_weights())
    for name in weights:
        if name.endswith(("tokens.weight", "out.weight", "down.weight")):
            weights[name] = Tensor.from_array(3e4 * weights[name].read())
    return replace(source, open_weights=lambda: weights)
