"""Measure activations, gradients and the effect of one update in a freshly initialised model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from blockspec.compare.cost import check_workload, get_default_length
from blockspec.compare.measurements import BranchProbe, LayerProbe, Probe, Spread
from blockspec.errors import BlockspecError
from blockspec.memory import require_memory
from blockspec.model import ModelLike, open_model
from blockspec.nn import build
from blockspec.nn.transformer import Transformer
from blockspec.ops.analysis import find_query_linears
from blockspec.ops.operations import Linear
from blockspec.plan import Plan
from blockspec.plan.structure import Layer, Stack
from blockspec.progress import show_progress
from blockspec.spec import Changes

DEFAULT_SEEDS = 3
PROBE_LENGTH = 64
TENSORS_PER_LAYER = 32  # approximate count of hidden-state-sized tensors kept for backward and metrics

Metrics = dict[tuple[str, str], float]  # keyed by (layer or branch name, field name)


def probe(
    model: ModelLike,
    *,
    seeds: int = DEFAULT_SEEDS,
    batch: int = 4,
    length: int | None = None,
    learning_rate: float = 1e-3,
    changes: Changes = (),
    revision: str | None = None,
    subfolder: str | None = None,
) -> Probe:
    """Probe `model` on random inputs and targets, with seeded weights even if it has trained ones.

    The update is one step of plain gradient descent. `length` defaults to 64.
    """
    source = open_model(model, changes, revision=revision, subfolder=subfolder)
    plan = source.plan
    length = get_default_length(plan, limit=PROBE_LENGTH) if length is None else length
    check_workload(plan, batch, length)
    if seeds < 1 or not 0 < learning_rate < math.inf:
        raise BlockspecError(
            f"seeds must be 1 or more and learning_rate finite and above 0; got {seeds} and {learning_rate}"
        )
    values_per_token = 3 * plan.head.outputs + sum(
        TENSORS_PER_LAYER * stack.d_model * len(stack.layers) for stack in plan.stacks
    )
    require_memory(4 * (2 * plan.size + batch * length * values_per_token), f"probing {plan.name}")

    runs = []
    with show_progress(f"Probing {plan.name}", seeds) as advance:
        for seed in range(seeds):
            runs.append(
                _measure_module(build(source.spec, seed=seed, device="cpu"), seed, batch, length, learning_rate)
            )
            advance(1)

    def aggregate_seeds(name: str, *field_names: str) -> dict[str, Spread]:
        return {field_name: Spread.from_values(run[name, field_name] for run in runs) for field_name in field_names}

    layer_fields, branch_fields = (
        [field.name for field in fields(result_class)[1:]] for result_class in (LayerProbe, BranchProbe)
    )
    branches = [name for stack in plan.stacks for name, _ in stack.iterate_branches()]
    return Probe(
        plan.name,
        seeds,
        batch,
        length,
        learning_rate,
        [LayerProbe(name, **aggregate_seeds(name, *layer_fields)) for name, _, _ in _iterate_layers(plan)],
        [BranchProbe(name, **aggregate_seeds(name, *branch_fields)) for name in branches],
        **aggregate_seeds("", "gradient", "matrix_update", "update"),
    )


def _iterate_layers(plan: Plan) -> Iterator[tuple[str, str, Layer]]:
    """Yield (name by depth, parameter prefix, layer). The two names differ when layers share parameters."""
    for stack in plan.stacks:
        for depth, (owner, layer) in enumerate(zip(stack.owners, stack.layers, strict=True)):
            yield f"{stack.prefix}layers.{depth}", f"{stack.prefix}layers.{owner}", layer


def _measure_module(module: Transformer, seed: int, batch: int, length: int, learning_rate: float) -> Metrics:
    plan, rng = module.plan, np.random.default_rng(seed)
    inputs = [_create_random_input(stack, rng, batch, length) for stack in plan.stacks]

    def run_forward() -> dict[str, Tensor]:
        return module.steps(inputs[0], decoder_input_ids=inputs[1] if plan.encoder else None)

    with torch.enable_grad():
        before = run_forward()
        _compute_loss(module, before["final_norm.stream"], rng).backward()
    gradients = {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}
    squared_norms = defaultdict(float, {name: _compute_l2_norm(gradient) ** 2 for name, gradient in gradients.items()})

    @torch.no_grad()
    def update_and_run(names: Iterable[str]) -> dict[str, Tensor]:
        for name in names:
            module.get_parameter(name).sub_(gradients[name], alpha=learning_rate)
        return run_forward()

    def compute_change(after: dict[str, Tensor], name: str) -> float:
        return _compute_ratio(_compute_l2_norm(after[name] - before[name]), _compute_l2_norm(before[name]))

    before = {name: x.detach().clone() for name, x in before.items()}
    matrix_names = {
        name for _, owner, layer in _iterate_layers(plan) for name in _list_matrix_names(owner, layer)
    } & gradients.keys()
    after_matrix_update = update_and_run(matrix_names)
    metrics = {
        ("", "gradient"): math.sqrt(sum(squared_norms.values())),
        ("", "matrix_update"): compute_change(after_matrix_update, "final_norm.stream"),
        ("", "update"): compute_change(update_and_run(gradients.keys() - matrix_names), "final_norm.stream"),
    }
    for name, owner, layer in _iterate_layers(plan):
        output = f"{name}.{layer.steps[-1].name}.stream"
        x = before[output]
        metrics[name, "stream"], metrics[name, "change"] = _compute_rms(x), compute_change(after_matrix_update, output)
        metrics[name, "gradient"] = math.sqrt(
            sum(squared_norms[f"{owner}.{suffix}"] for suffix in layer.trace.parameters)
        )
        metrics[name, "diversity"] = _compute_ratio(
            _compute_l2_norm(x - x.mean(dim=1, keepdim=True)), _compute_l2_norm(x)
        )
        query_squares = (squared_norms[f"{key}.weight"] for key in sorted(find_query_linears(layer.trace, owner)))
        metrics[name, "query_gradient"] = math.sqrt(sum(query_squares))
        output_weight_names = [
            f"{key}.weight" for key, linear in layer.trace.find_operations(Linear, owner).items() if linear.is_output
        ]
        for step in layer.steps:
            for branch in step.branches:
                branch_name = f"{name}.{branch.name}"
                output_rms, sum_rms = (
                    _compute_rms(before[f"{branch_name}.output"]),
                    _compute_rms(before[f"{name}.{step.name}.sum"]),
                )
                metrics[branch_name, "write"], metrics[branch_name, "sum"], metrics[branch_name, "share"] = (
                    output_rms,
                    sum_rms,
                    _compute_ratio(output_rms, sum_rms),
                )
                output_squares = (
                    squared_norms[weight_name]
                    for weight_name in output_weight_names
                    if weight_name.startswith(f"{owner}.{branch.name}.")
                )
                metrics[branch_name, "output_gradient"] = math.sqrt(sum(output_squares))
    return metrics


def _list_matrix_names(owner: str, layer: Layer) -> list[str]:
    return [f"{name}.weight" for name in layer.trace.find_operations(Linear, owner)]


def _create_random_input(stack: Stack, rng: np.random.Generator, batch: int, length: int) -> Tensor:
    if stack.vocab_size is None:
        return torch.from_numpy(rng.standard_normal((batch, length, stack.d_model), np.float32))
    return torch.from_numpy(rng.integers(stack.vocab_size, size=(batch, length)))


def _compute_loss(module: Transformer, hidden: Tensor, rng: np.random.Generator) -> Tensor:
    """Return cross-entropy against random labels or, for a head without multiple classes, a random linear readout."""
    output, head = module.output(hidden).flatten(0, -2), module.plan.head
    if head.has_logits and head.outputs > 1:
        return F.cross_entropy(output, torch.from_numpy(rng.integers(head.outputs, size=len(output))))
    readout = torch.from_numpy(rng.standard_normal(output.shape, np.float32))
    return (output * readout).sum(dim=-1).mean() / math.sqrt(head.outputs)


def _compute_l2_norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def _compute_rms(x: Tensor) -> float:
    return _compute_l2_norm(x) / math.sqrt(x.numel())


def _compute_ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf if numerator else 0.0
