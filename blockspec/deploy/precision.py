"""Find the modules that must stay in fp32, by simulating half precision in the fp32 model.

A module stays in fp32 if its values approach the dtype's maximum. That is measured here, since the CPU provider hides
overflows by computing in fp32. Then, while the output error is too large, so do those with the largest rounding error.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from blockspec.nn import Transformer
from blockspec.nn.building import DTYPES
from blockspec.nn.context import Context
from blockspec.ops.operations import Linear
from blockspec.parity.cases import Row
from blockspec.parity.expected import Arrays
from blockspec.parity.metrics import (
    TOLERANCES,
    compute_case_error,
    compute_quality_metrics,
    compute_relative_error,
    find_tolerance_violations,
)
from blockspec.parity.oracle import (
    ModuleBatch,
    create_random_vectors,
    get_stack_prefix,
    iterate_sublayers,
    use_exact_inference,
)

RANGE_MARGIN = 4  # other inputs may give larger values than those sampled
ERROR_MARGIN = 4  # other inputs, and kernels that round more often, may give larger errors


def find_fp32_modules(model: Transformer, rows: Sequence[Row], dtype: str) -> dict[str, str]:
    """Return the reason why each module must stay in fp32 under `dtype`, by module name."""
    max_length = max(row.scored for row in rows)
    rows = [row for row in rows if row.scored == len(row.ids) == max_length]
    head, tolerance = model.plan.interface.head, TOLERANCES[dtype]
    tolerance = replace(tolerance, kl=(tolerance.kl or 0) / ERROR_MARGIN)
    simulation = HalfPrecisionSimulation(
        model, ModuleBatch(model, rows if head.pool else rows[-1:], create_random_vectors(model), ()), dtype
    )
    with use_exact_inference(model):
        expected = [simulation.run_model(rounding=False)]
        while True:
            actual = [simulation.run_model(rounding=True)]
            error = compute_case_error(head, actual, expected, min_mean_square=0, use_median=False)
            is_within_tolerance = error <= tolerance.error / ERROR_MARGIN and not find_tolerance_violations(
                compute_quality_metrics(head, actual, expected), tolerance
            )
            if is_within_tolerance or not simulation.keep_worst_in_fp32():
                return simulation.fp32_reasons


class HalfPrecisionSimulation:
    def __init__(self, model: Transformer, batch: ModuleBatch, dtype: str) -> None:
        self.model, self.batch, self.dtype = model, batch, dtype
        self.limit = torch.finfo(DTYPES[dtype]).max / RANGE_MARGIN
        self.fp32_reasons: dict[str, str] = {}
        self.errors: dict[str, float] = {}  # the relative rounding error of each module's own output
        for stack in model.plan.stacks:
            if stack.vocab_size:
                self.check_range("embedding", model.get_parameter(f"{stack.token_table}.weight"))

    def round_to_dtype(self, x: Tensor) -> Tensor:
        return x.to(DTYPES[self.dtype]).float()

    def keep_in_fp32(self, name: str, reason: str) -> None:
        tied = ("embedding", "head") if self.model.plan.head.tied else ()  # one table, stored once
        self.fp32_reasons = dict.fromkeys(tied if name in tied else [name], reason) | self.fp32_reasons

    def check_range(self, name: str, x: Tensor) -> bool:
        """Keep the module `name` in fp32 if `x` approaches overflow. Return whether it is still in half precision."""
        if not x.abs().max() < self.limit:
            self.keep_in_fp32(name, f"values near {self.dtype}'s limit")
        return name not in self.fp32_reasons

    def keep_worst_in_fp32(self) -> bool:
        """Keep in fp32 each module with at least half the largest error. Return False if none was left."""
        remaining_errors = {name: error for name, error in self.errors.items() if name not in self.fp32_reasons}
        for name, error in remaining_errors.items():
            if not error < max(remaining_errors.values()) / 2:
                self.keep_in_fp32(name, f"rounding to {self.dtype} changes the outputs too much")
        return bool(remaining_errors)

    def run_model(self, rounding: bool) -> Arrays:
        model = self.model

        def round_stream(name: str, x: Tensor) -> None:
            stream = f"{get_stack_prefix(name)}stream"
            if rounding and name.endswith("embedding.stream") and self.check_range("embedding", x):
                x.copy_(self.record_error("embedding", self.round_to_dtype(x), x))
            if self.check_range(stream, x) and rounding and name.endswith(".stream"):
                x.copy_(self.round_to_dtype(x))

        def replace_output(sublayer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
            return self.run_in_half(inputs[2], sublayer, inputs, output)

        with ExitStack() as hooks:
            for sublayer in iterate_sublayers(model) if rounding else ():
                hooks.enter_context(sublayer.register_forward_hook(replace_output))
            hidden, token_mask, _ = model.features(**self.batch.inputs, tap=round_stream)
        output = model.output(hidden, token_mask)
        if not rounding:
            for stack in model.plan.stacks:  # a stream is rounded at every step, and errors add like a random walk
                self.record_error(
                    f"{stack.prefix}stream", model.output(self.round_to_dtype(hidden), token_mask), output
                )
                self.errors[f"{stack.prefix}stream"] *= sum(len(layer.steps) for layer in stack.layers) ** 0.5
        elif model.plan.head.kind != "none":
            table = model.get_token_table()
            tied = self.round_to_dtype(table.weight) if model.plan.head.tied and table is not None else None
            output = self.run_in_half("head", model.head, (hidden, token_mask, tied), output)
        return {"hidden": _flatten_rows(hidden), "output": _flatten_rows(output)}

    def record_error(self, name: str, actual: Tensor, expected: Tensor) -> Tensor:
        # Subtract each row's mean, to which softmax and layer norm are invariant.
        centered_actual, centered_expected = (
            x - x.mean(dim=-1, keepdim=True) if x.shape[-1] > 1 else x for x in (actual, expected)
        )
        self.errors[name] = compute_relative_error(_flatten_rows(centered_actual), _flatten_rows(centered_expected))
        return actual

    def run_in_half(self, name: str, module: Any, inputs: tuple[Any, ...], exact_output: Tensor) -> Tensor:
        """Return the output of `module` with its weights, and each linear layer's input and output, rounded."""
        if name in self.fp32_reasons:
            return exact_output
        module_copy = deepcopy(module)
        trace = module.features_trace if name == "head" else module.trace
        precise_paths = {path for path, linear in trace.find_operations(Linear).items() if linear.precise}

        def check_and_round(x: Tensor) -> Tensor:
            return self.round_to_dtype(x) if x.numel() and self.check_range(name, x) else x

        for path, child in module_copy.named_modules():
            if path in precise_paths:
                continue
            for value in child.parameters(recurse=False):
                value.copy_(check_and_round(value))
            if isinstance(child, nn.Linear):
                child.register_forward_pre_hook(lambda _, arguments: check_and_round(arguments[0]))
                child.register_forward_hook(lambda _, __, y: check_and_round(y))
        if isinstance(context := inputs[1], Context):
            inputs = (
                inputs[0],
                replace(context, observe_range=lambda x: x.numel() and self.check_range(name, x)),
                *inputs[2:],
            )
        output = check_and_round(module_copy.forward(check_and_round(inputs[0]), *inputs[1:]))
        return exact_output if name in self.fp32_reasons else self.record_error(name, output, exact_output)


def _flatten_rows(x: Tensor) -> Any:
    return x.reshape(-1, x.shape[-1]).cpu().numpy()
