"""A module whose linear layers read their weights on demand, instead of holding them in memory."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from blockspec.model import Source
from blockspec.nn import Transformer
from blockspec.nn.building import assign_parameter, build_meta_module, to_torch
from blockspec.quantize.linear_groups import LinearGroup, find_plan_linear_groups
from blockspec.weights import Weights

MatmulFunction = Callable[[LinearGroup, str, Tensor], Tensor]  # (group, matrix name, x of [tokens, inputs]) -> x Wᵀ


def create_lazy_module(source: Source, weights: Weights, apply_matrix: MatmulFunction) -> Transformer:
    model = build_meta_module(source)

    def forward(group: LinearGroup, name: str, x: Tensor) -> Tensor:
        y = torch.unflatten(apply_matrix(group, f"{name}.weight", x.flatten(0, -2)), 0, x.shape[:-1])
        bias: Tensor | None = model.get_submodule(name).bias  # type: ignore[assignment]
        return y if bias is None else y + bias

    resident_names = dict.fromkeys(source.plan.parameters)
    for group in find_plan_linear_groups(source.plan):
        for name in group.layer_names:
            model.get_submodule(name).forward = partial(forward, group, name)
            del resident_names[f"{name}.weight"]
    for name in resident_names:
        assign_parameter(model, name, to_torch(weights[name]))
    return model.requires_grad_(False)


def concatenate_matrices(weights: Weights, names: list[str]) -> Tensor:
    matrices = [to_torch(weights[name]) for name in names]
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)
