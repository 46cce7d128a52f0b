"""Run every parity case, and compare the errors with the tolerance."""

import platform
from dataclasses import asdict, replace

import numpy as np

import blockspec
from blockspec.parity.case_runner import run_case
from blockspec.parity.cases import Case, choose_cases
from blockspec.parity.expected import Arrays, ExpectedOutputs
from blockspec.parity.long_context import run_long_context
from blockspec.parity.metrics import (
    TOLERANCES,
    compute_case_error,
    compute_quality_metrics,
    concatenate_field,
    find_tolerance_violations,
    get_max_error,
)
from blockspec.parity.report import Report
from blockspec.plan.files import DECODE_FILE
from blockspec.progress import show_progress
from blockspec.runtime.engine import Engine
from blockspec.runtime.providers import CPU, CUDA, get_gpu_name, ort

ISOLATED_CASE_NAME = "sublayers one by one, on fresh inputs"
FALLBACK_LOCATIONS = {  # the reported location if every sublayer agrees, by the first failed case's mode
    "growing": "head",
    "in place": "the cache or the choice of the best token, when in place",
    "replayed": "the cache, when replayed",
    "pooled only": "the choice of the pooled token",
}


def check_parity(engine: Engine, expected: ExpectedOutputs, report: Report) -> Report:
    """Return `report`, which describes the export, with the measured errors and failures added."""
    interface, tolerance, is_lossy = (
        engine.interface,
        TOLERANCES[report.precision.split()[0]],
        report.precision != "fp32",
    )
    use_median = is_lossy and interface.sparsity is not None
    inputs = {*engine.manifest["inputs"], *engine.optional_input_names}
    cases = list(choose_cases(interface, expected.rows, inputs, DECODE_FILE in engine.files))
    if use_median and report.precision.startswith("int"):  # one token has no median; the fp32 proof still runs it
        cases = [case for case in cases if sum(map(sum, case.call_lengths)) > 1]
    # A few labels' logits can all be near 0 by chance, so errors are relative to their mean square over all rows.
    min_mean_square = (
        float(np.square(concatenate_field(expected.values, "output")).mean()) if interface.head.labels else 0.0
    )

    errors: dict[str, float] = {}
    outputs: dict[int, Arrays] = {}
    with show_progress("Checking parity", len(cases)) as advance:
        for case in cases:
            row_indices, actual = [index for index in case.rows if index is not None], run_case(engine, case, expected)
            errors[case.name] = compute_case_error(
                interface.head, actual, [expected.values[index] for index in row_indices], min_mean_square, use_median
            )
            outputs |= zip(row_indices, actual, strict=True)
            advance(1)
    metrics = (
        compute_quality_metrics(interface.head, list(outputs.values()), [expected.values[index] for index in outputs])
        if is_lossy
        else {}
    )
    failed_cases = [case for case in cases if not errors[case.name] <= tolerance.error]

    # The long cache is synthetic, and calibration never saw its activations. So a quantised export runs this case only
    # in its check on its own weights, at the fp32 tolerance.
    if expected.long_context and not report.precision.startswith("int"):
        name = f"decoding after {int(expected.long_context['cache_length'])} cached tokens"
        errors[name] = compute_case_error(
            interface.head, [run_long_context(engine, expected)], [expected.long_context], 0, use_median
        )

    first_difference = None
    # Smoothing rescales a quantised graph's sublayer inputs, so those are fed only in its check on its own weights.
    if "fresh_steps" in expected.values[0] and not report.precision.startswith("int"):
        errors[ISOLATED_CASE_NAME], first_difference = _compare_steps(
            engine, expected, cases, tolerance.error, use_median, isolate=True
        )
    if failed_cases and first_difference is None:
        _, first_difference = _compare_steps(
            engine, expected, failed_cases[:1], tolerance.error, use_median, isolate=False
        )
        first_difference = first_difference or FALLBACK_LOCATIONS[failed_cases[0].mode]
    failures = [f"{name}: relative error {error:.2e}" for name, error in errors.items() if not error <= tolerance.error]
    on_gpu = engine.device == "cuda"
    return replace(
        report,
        checked=True,
        failures=failures + find_tolerance_violations(metrics, tolerance),
        first_difference=first_difference,
        errors=errors,
        quality=metrics,
        tolerance=asdict(tolerance),
        provider=CUDA if on_gpu else CPU,
        device=get_gpu_name() if on_gpu else f"the CPU ({platform.machine()})",
        versions={"blockspec": blockspec.__version__, "onnxruntime": ort.__version__, "numpy": np.__version__}
        | report.versions,
    )


def _compare_steps(
    engine: Engine, expected: ExpectedOutputs, cases: list[Case], tolerance: float, use_median: bool, isolate: bool
) -> tuple[float, str | None]:
    """Return the maximum error of any step, and the first sublayer whose error exceeds `tolerance`."""
    from blockspec.parity.steps import (  # onnx-ir is slow to import, and seldom needed
        StepInspector,
        find_first_difference,
    )

    inspector = StepInspector(engine, expected, isolate)
    # One token is too few for a sketch to measure, and every cached case also runs in the growing mode.
    selected_cases = [
        case for case in cases if not isolate or (case.mode == "growing" and sum(map(sum, case.call_lengths)) > 1)
    ]
    errors_by_case = [inspector.compute_errors(case, use_median) for case in selected_cases or cases]
    errors = {
        name: get_max_error([errors_of_case[name] for errors_of_case in errors_by_case]) for name in expected.step_names
    }
    return get_max_error(list(errors.values())), find_first_difference(errors, tolerance)
