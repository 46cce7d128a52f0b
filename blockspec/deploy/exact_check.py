"""The second check of a lossy export: parity at fp32's tolerance, with all rounding of activations removed.

A tolerance that allows for rounding would also pass a window that is off by one.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import blockspec_onnx
from blockspec.parity.checking import check_parity
from blockspec.parity.expected import ExpectedOutputs
from blockspec.parity.report import Report
from blockspec.runtime.engine import Engine
from blockspec_onnx.store import ExternalDataStore
from blockspec_onnx.unrounded import remove_activation_rounding

DEQUANTIZED, UNROUNDED = "on the dequantised weights", "without rounding"


def open_staged_export(directory: Path, details: Mapping[str, Any], device: str = "auto") -> Engine:
    """Open an export that has no manifest yet."""
    return Engine(directory, device, manifest={**details, "files": [path.name for path in directory.iterdir()]})


def check_fp32_copy(
    job: blockspec_onnx.Job, expected: ExpectedOutputs, report: Report, parent_directory: Path | None
) -> Report:
    """Emit `job`'s operators in fp32, in a temporary directory in `parent_directory`, and run them on the CPU."""
    fp32_job = replace(job, emulate_in_fp32=True, store=ExternalDataStore())
    with TemporaryDirectory(dir=parent_directory) as name:
        blockspec_onnx.write_export(fp32_job, directory := Path(name))
        details = {"target": job.target.name, "inputs": job.target.inputs, "data_bytes": fp32_job.store.size}
        return check_parity(
            open_staged_export(directory, details | {"dtype": "fp32", "model": asdict(job.plan.interface)}, "cpu"),
            expected,
            report,
        )


def check_dequantized(engine: Engine, expected: ExpectedOutputs) -> Report:
    """Run a quantised fp32 export's own graphs and weights on the CPU, with no activation rounded."""
    engine.graphs.clear()  # two copies of a large model may not fit in memory
    with engine.guard_file_reads():
        models = {file: remove_activation_rounding(engine.directory / file) for file in engine.graph_files}
        unrounded_engine = Engine(engine.directory, "cpu", manifest=engine.manifest, models=models)
        return check_parity(unrounded_engine, expected, Report.create_fp32_report())


def merge_report(report: Report, exact_report: Report, method: str) -> Report:
    """Add the failures and the worst error of `exact_report` to `report`. `method` is DEQUANTIZED or UNROUNDED."""
    error, tolerance = exact_report.max_error, exact_report.tolerance["error"]
    note = f"{method.capitalize()}: worst relative error {error:.1e} (tolerance {tolerance:g})."
    return replace(
        report,
        failures=report.failures + [f"{method}, {failure}" for failure in exact_report.failures],
        first_difference=exact_report.first_difference or report.first_difference,
        notes=[*report.notes, note],
    )
