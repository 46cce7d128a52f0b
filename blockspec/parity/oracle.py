"""Record the PyTorch module's expected outputs for parity checks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from blockspec.model import Source
from blockspec.nn import Transformer
from blockspec.nn.building import assign_parameter, build_meta_module, to_torch
from blockspec.nn.stack import Layer
from blockspec.parity.batching import build_stack_inputs, get_scored_columns
from blockspec.parity.cases import SHORT_LENGTHS, VECTOR_COUNT, Row, build_mask
from blockspec.parity.expected import Arrays, ExpectedOutputs, compute_sketch
from blockspec.weights import Array, Weights

STREAMING_THRESHOLD = 400_000_000  # parameters; larger models are held one layer at a time
DEEP_STACK_SUBLAYERS = 128  # in a deeper stack, one sublayer's error can vanish from the output
MIN_OUTPUT_VARIATION = 0.05  # below this relative variation between tokens, outputs barely depend on the input


def build_reference_module(source: Source, weights: Weights) -> Transformer:
    """Build the fp32 module. A large one loads each layer just before its forward call, and frees it afterwards."""
    model, is_streamed = build_meta_module(source), source.plan.size > STREAMING_THRESHOLD

    def load_parameters(names: list[str], device: str) -> None:
        for name in names:
            assign_parameter(
                model,
                name,
                to_torch(weights[name]) if device == "cpu" else torch.empty(weights[name].shape, device=device),
            )

    resident_names = dict.fromkeys(source.plan.parameters)
    for prefix, layer in model.named_modules():
        if is_streamed and isinstance(layer, Layer):
            layer_names = [f"{prefix}.{name}" for name in layer.state_dict()]
            layer.register_forward_pre_hook(lambda *_, names=layer_names: load_parameters(names, "cpu"))
            layer.register_forward_hook(lambda *_, names=layer_names: load_parameters(names, "meta"))
            for name in layer_names:
                del resident_names[name]
    load_parameters(list(resident_names), "cpu")
    return model


@contextmanager
def use_exact_inference(model: nn.Module) -> Iterator[None]:
    """Disable dropout, gradients and TF32, and restore the modules' training modes on exit."""
    modes, precision = {module: module.training for module in model.modules()}, torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        for module, mode in modes.items():
            module.training = mode


def iterate_sublayers(model: Transformer) -> Iterator[nn.Module]:
    for layer in model.modules():
        if isinstance(layer, Layer):
            yield from (layer[branch.name] for branch in layer.plan.branches)


def create_random_vectors(model: Transformer) -> Array:
    width = max(stack.d_model for stack in model.plan.stacks)
    return np.random.default_rng(0).standard_normal((VECTOR_COUNT, width)).astype(np.float16)


class ModuleBatch:
    """Right-padded rows, as keyword arguments of the module."""

    def __init__(self, model: Transformer, rows: Sequence[Row], vectors: Array, extra_inputs: Sequence[str]) -> None:
        plan = model.plan
        device = next(tensor.device for tensor in [*model.parameters(), torch.empty(0)] if not tensor.is_meta)
        self.masks, self.isolated_inputs = {}, {}
        self.inputs: dict[str, Any] = {}
        for stack in plan.stacks:
            self.masks[stack.prefix] = mask = build_mask(
                [len(row.source if stack.prefix else row.ids) for row in rows], "right"
            )
            inputs = {
                name: torch.from_numpy(array).to(device)
                for name, array in build_stack_inputs(
                    plan.interface, stack.interface, rows, mask, vectors, extra_inputs
                ).items()
            }
            self.isolated_inputs[stack.prefix] = inputs.pop("fresh")
            if "hidden_states" in inputs:
                inputs["input_ids"] = inputs.pop("hidden_states")
            if mask.all():
                del inputs["attention_mask"]
            self.inputs |= {
                name if stack is plan.stacks[0] else f"decoder_{name}": value for name, value in inputs.items()
            }


def get_stack_prefix(name: str) -> str:
    return "encoder." if name.startswith("encoder.") else ""


def record_expected_outputs(model: Transformer, rows: list[Row], extra_inputs: Sequence[str]) -> ExpectedOutputs:
    vectors = create_random_vectors(model)
    sublayer_count = sum(len(layer.branches) for stack in model.plan.stacks for layer in stack.layers)
    sketch_width = 16 if sublayer_count <= DEEP_STACK_SUBLAYERS else 4
    groups = [rows[: len(SHORT_LENGTHS)], *([row] for row in rows[len(SHORT_LENGTHS) :])]
    step_names: dict[str, None] = {}

    def run_group(group: list[Row], isolate: bool) -> list[Arrays]:
        batch = ModuleBatch(model, group, vectors, extra_inputs)
        columns = {
            key: [get_scored_columns(row_mask, row) for row_mask, row in zip(mask, group, strict=True)]
            for key, mask in batch.masks.items()
        }
        steps: list[list[Array]] = [[] for _ in group]

        def record_step(name: str, x: torch.Tensor) -> None:
            if not name.endswith(".sum"):
                step_names[name] = None
                for row_steps, row, scored in zip(steps, x.cpu().numpy(), columns[get_stack_prefix(name)], strict=True):
                    sketched = compute_sketch(row[scored], sketch_width)
                    row_steps.append(np.pad(sketched, ((0, 0), (0, sketch_width - sketched.shape[1]))))

        def replace_sublayer_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return (batch.isolated_inputs[get_stack_prefix(inputs[2])], *inputs[1:])

        with ExitStack() as hooks:
            for sublayer in iterate_sublayers(model) if isolate else ():
                hooks.enter_context(sublayer.register_forward_pre_hook(replace_sublayer_input))
            hidden, mask, _ = model.features(**batch.inputs, tap=record_step)
        if isolate:
            return [{"fresh_steps": np.stack(row_steps)} for row_steps in steps]
        scored_states = [row[scored] for row, scored in zip(hidden, columns[""], strict=True)]
        if model.plan.head.pool:
            outputs = model.output(hidden, mask).split(1)
        else:
            outputs = model.output(torch.cat(scored_states)).split([len(states) for states in scored_states])
        return [
            {"hidden": states.cpu().numpy(), "output": output.cpu().numpy(), "steps": np.stack(row_steps)}
            for states, output, row_steps in zip(scored_states, outputs, steps, strict=True)
        ]

    with use_exact_inference(model):
        values = [row_values for group in groups for row_values in run_group(group, isolate=False)]
        hidden = np.concatenate([row_values["hidden"] for row_values in values])
        variation = np.linalg.norm(hidden - hidden.mean(axis=0))
        if sublayer_count > DEEP_STACK_SUBLAYERS or variation < MIN_OUTPUT_VARIATION * np.linalg.norm(hidden):
            isolated_values = [row_values for group in groups for row_values in run_group(group, isolate=True)]
            values = [first | second for first, second in zip(values, isolated_values, strict=True)]
    return ExpectedOutputs(rows, vectors, values, list(step_names))
