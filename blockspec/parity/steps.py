"""Compare each step's output in a graph with the module's, to find the first sublayer that differs."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from blockspec.parity.case_runner import run_case
from blockspec.parity.cases import Case
from blockspec.parity.expected import Arrays, ExpectedOutputs, compute_sketch
from blockspec.parity.metrics import compute_relative_error
from blockspec.plan.files import ENCODER_FILE, MODEL_FILE
from blockspec.runtime.engine import Engine
from blockspec_onnx.graph import Graph, Type, Value, concat


class StepInspector:
    """A copy of an export's graphs that also outputs every step's value.

    With `isolate`, every sublayer reads the same fixed vectors instead of its own input, so its error is measured
    independently, however little of it would reach the output.
    """

    def __init__(self, engine: Engine, expected: ExpectedOutputs, isolate: bool) -> None:
        self.expected, self.isolate = expected, isolate
        self.step_names: dict[str, list[str]] = {
            file: [] for file in ((ENCODER_FILE, MODEL_FILE) if engine.interface.encoder else (MODEL_FILE,))
        }
        models = {file: self._add_step_outputs(engine, file) for file in self.step_names}
        engine.graphs.clear()  # two copies of a large model may not fit in memory
        self.engine = Engine(engine.directory, engine.device, engine.threads, engine.manifest, models)

    def _add_step_outputs(self, engine: Engine, file: str) -> bytes:
        source_bytes = engine.models.get(file) or (engine.directory / file).read_bytes()
        model = ir.from_proto(onnx.load_model_from_string(source_bytes))
        tap_metadata, values = (
            json.loads(model.metadata_props["blockspec.taps"]),
            ir.convenience.create_value_mapping(model.graph),
        )
        graph = Graph(model.graph, "inspection")
        inputs, source_indices = (
            Value(graph, model.graph.inputs[0], Type.INT64),
            Value(graph, values[tap_metadata["source"]], Type.INT64),
        )
        batch_size, new_length = inputs.size(0), inputs.size(1)
        row_indices = (graph.arange(batch_size * new_length) * 0).op(
            "ScatterElements", source_indices, graph.arange(source_indices.size(0))
        )
        isolated_input = (
            graph.add_input("fresh", Type.FLOAT, "batch_size", "sequence_length", "width") if self.isolate else None
        )
        replacements: dict[tuple[bool, int], Value] = {}
        steps = []
        for name, (value_name, is_pruned, dtype_code) in tap_metadata["taps"].items():
            value = Value(graph, values[value_name], Type(dtype_code))
            if not name.endswith(".input"):
                steps.append((value if is_pruned else value.take(row_indices)).to(Type.FLOAT))
                self.step_names[file].append(name)
            elif isolated_input is not None and (identity_node := value.ir.producer()) is not None:
                if (is_pruned, dtype_code) not in replacements:
                    flat = isolated_input.reshape(-1, isolated_input.size(2)).to(value.dtype)
                    replacements[is_pruned, dtype_code] = flat if is_pruned else flat.take(source_indices)
                identity_node.replace_input_with(0, replacements[is_pruned, dtype_code].ir)
        # One concatenated output, because onnxruntime is slow with thousands of outputs.
        concatenated = concat(steps, axis=1).reshape(batch_size, new_length, len(steps), -1)
        graph.add_output(f"steps.{file}", concatenated, "batch_size", "sequence_length", len(steps), "width")
        model.graph.sort()
        return bytes(ir.to_proto(model).SerializeToString())

    def compute_errors(self, case: Case, use_median: bool) -> dict[str, float]:
        """Return the relative error of each step's output, in execution order."""
        taps = {file: [f"steps.{file}"] for file in self.step_names}
        actual = run_case(self.engine, replace(case, mode="growing"), self.expected, taps, self.isolate)
        steps_key = "fresh_steps" if self.isolate else "steps"
        expected_steps = np.concatenate(
            [self.expected.values[index][steps_key] for index in case.rows if index is not None], axis=1
        )
        actual_steps: Arrays = {}
        for file, names in self.step_names.items():
            steps = compute_sketch(
                np.concatenate([row_outputs[f"steps.{file}"] for row_outputs in actual]), expected_steps.shape[2]
            )
            actual_steps |= zip(names, steps.swapaxes(0, 1), strict=True)
        return {
            name: compute_relative_error(
                actual_steps[name], expected[:, : actual_steps[name].shape[1]], use_median=use_median
            )
            for name, expected in zip(self.expected.step_names, expected_steps, strict=True)
        }


def find_first_difference(errors: dict[str, float], tolerance: float) -> str | None:
    """Return the first sublayer whose error exceeds `tolerance`, as `layers.3.attention`."""
    return next((name.rpartition(".")[0] for name, error in errors.items() if not error <= tolerance), None)
