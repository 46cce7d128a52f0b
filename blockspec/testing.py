"""Checks for the authors of plug-ins."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from blockspec.deploy.exporting import export
from blockspec.errors import ParityError
from blockspec.model import Source, open_model
from blockspec.nn import build
from blockspec.plan.target import TARGETS
from blockspec.weights import Tensor, create_seeded_tensor

__all__ = ["check_sublayer", "randomize_weights"]

TOLERANCE = 1e-9  # relative L2, in float64
LENGTHS = (1, 13, 6)

type Reference = Callable[[torch.Tensor, dict[str, torch.Tensor]], Any]


def randomize_weights(source: Source, seed: int = 0) -> Source:
    """Give `source` weights at which every parameter matters. Initial gains and biases would hide a swapped norm."""
    weights = {}
    for name, parameter in source.plan.parameters.items():
        is_matrix = parameter.std > 0 and "embedding." not in name and "relative_bias" not in name
        std = parameter.shape[-1] ** -0.5 if is_matrix else 0.5 if parameter.std else 0.2
        weights[name] = Tensor.from_array(create_seeded_tensor(name, replace(parameter, std=std), seed).read())
    return replace(source, open_weights=lambda: weights)


def check_sublayer(
    kind: str,
    reference: Reference,
    settings: Mapping[str, Any] | None = None,
    *,
    d_model: int = 32,
    causal: bool = True,
    targets: Sequence[str] = TARGETS,
) -> None:
    """Raise ParityError unless the sublayer `kind`, with `settings`, computes `reference` and exports to `targets`.

    `reference(x, parameters)` is given one row, [length, d_model], and the sublayer's parameters by their own names,
    such as `up.weight`, all as float64 tensors. It returns the output as a tensor or an array.
    """
    block = {"order": [{kind: dict(settings or {})}], "norm_placement": "none"}
    spec = {"vocab_size": 64, "d_model": d_model, "n_layers": 2, "max_positions": 64, "block": block, "causal": causal}
    source = randomize_weights(open_model(spec | {"position": "none", "head": "lm" if causal else "masked_lm"}))
    module, prefix = build(source, dtype=torch.float64), f"layers.0.{kind}."
    parameters = {
        name.removeprefix(prefix): value for name, value in module.state_dict().items() if name.startswith(prefix)
    }
    mask = torch.arange(max(LENGTHS)).flip(0) < torch.tensor(LENGTHS)[:, None]  # padded on the left
    with torch.no_grad():
        steps = module.steps(torch.from_numpy(np.random.default_rng(0).integers(64, size=mask.shape)), mask)
        for x, actual, is_token in zip(steps["embedding.stream"], steps[f"{prefix}output"], mask, strict=True):
            actual, expected = actual[is_token], torch.as_tensor(reference(x[is_token], parameters))
            if expected.shape != actual.shape:
                raise ParityError(f"{kind} gives {list(actual.shape)}, but the reference gives {list(expected.shape)}")
            error = float((actual - expected).norm() / expected.norm().clamp(min=math.ulp(0)))
            if not error <= TOLERANCE:
                raise ParityError(
                    f"{kind} differs from the reference on a row of {len(actual)} tokens: "
                    f"relative error {error:.2e} (tolerance {TOLERANCE:g})"
                )
    for target in targets:
        with TemporaryDirectory() as directory:
            export(source, directory, target=target, dtype="fp32")
