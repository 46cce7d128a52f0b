"""`export`: emit the graphs, check parity and commit the output directory."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import blockspec_onnx
from blockspec.atomic_output import check_output_directory, read_manifest, stage_output_directory
from blockspec.deploy.consumers import write_consumer_files
from blockspec.deploy.quantizing import QuantizationOptions
from blockspec.deploy.reference_model import ReferenceModel
from blockspec.errors import BlockspecError, ParityError
from blockspec.manifest import write_json
from blockspec.model.checkpoint import write_spec_and_assets
from blockspec.model.locations import find_weight_files, is_hub_directory
from blockspec.model.source import ASSET_FILES, SPEC_FILE
from blockspec.ops.operations import Linear
from blockspec.parity.report import PARITY_FILE, Report
from blockspec.plan import Target
from blockspec.plan.files import DATA_FILE, MODEL_FILE
from blockspec.plan.kernels import select_kernels
from blockspec.runtime.export_files import DIGESTS_KEY, compute_digests
from blockspec.runtime.generation_config import GenerationConfig
from blockspec.spec import Changes
from blockspec.weights import Tensor, Weights
from blockspec.weights.tensor import decode_floats, encode_floats


def export(
    model: Any,
    folder: str | Path,
    *,
    target: str = "cpu",
    dtype: str | None = None,
    quantize: str | None = None,
    calibration: str | Path | Sequence[str] | Sequence[Sequence[int]] | None = None,
    bits: float | None = None,
    inputs: Sequence[str] = (),
    seed: int = 0,
    verify: bool = True,
    changes: Changes = (),
    init_missing: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Report:
    """Write a module or any MODEL to the directory `folder` as ONNX. On ParityError, nothing is written."""
    output_directory = Path(folder).expanduser()
    export_target = Target.from_options(target, dtype, (inputs,) if isinstance(inputs, str) else tuple(inputs))
    quantization = QuantizationOptions(quantize, calibration, bits, verify)
    reference = ReferenceModel(model, changes, seed, init_missing, revision, subfolder)
    plan = reference.plan
    if "position_ids" in export_target.inputs and not plan.stacks[0].interface.reads_positions:
        raise BlockspecError("position_ids requires a position of type learned, sinusoidal or rope")
    report = Report(plan.name, export_target.name, quantization.describe_precision(export_target.dtype))
    if reference.is_random:
        report.notes.append(f"The weights are random (seed {seed}): {plan.name} has no trained ones.")
    details: dict[str, Any] = {
        "target": export_target.name,
        "dtype": export_target.dtype,
        "inputs": list(export_target.inputs),
    }
    details |= {"precision": report.precision, "seed": seed if reference.is_random else None}
    details["model"] = asdict(plan.interface)

    required_bytes = plan.size * quantization.get_bytes_per_parameter(export_target.dtype)
    if verify and export_target.dtype != "fp32" and not quantize:  # parity writes a temporary fp32 copy
        required_bytes += 4 * plan.size
    _reject_checkpoint_directory(output_directory)
    reference.start_reading_assets()
    check_output_directory(
        output_directory, "export", [MODEL_FILE, DATA_FILE, SPEC_FILE, PARITY_FILE, *ASSET_FILES], required_bytes
    )
    with (
        stage_output_directory(output_directory, "export", details) as staging,
        quantization.quantize_model(reference, export_target, staging, report) as quantized,
    ):
        if export_target.dtype != "fp32":
            report.kept_in_fp32 = reference.find_fp32_modules(export_target.dtype)
        weights = quantized.float_weights if quantized else reference.weights
        job = blockspec_onnx.Job(plan, weights, export_target, frozenset(report.kept_in_fp32), quantized=quantized)
        report.fallbacks = {
            name: kernel.reason
            for name, kernel in select_kernels(plan, export_target, job.fp32_module_names).items()
            if kernel.reason
        }
        blockspec_onnx.write_export(job, staging)
        details["data_bytes"] = job.store.size
        write_spec_and_assets(staging, reference.source.spec, reference.text.assets)
        write_consumer_files(job, GenerationConfig(reference.text.assets), staging)
        if verify:
            report = _check_export(job, reference, staging, details, report, output_directory)
        write_json(staging / PARITY_FILE, report.to_json())
        details[DIGESTS_KEY] = compute_digests(
            staging, sorted(path.name for path in staging.iterdir() if path.is_file())
        )
    return report


def _reject_checkpoint_directory(output_directory: Path) -> None:
    """Raise BlockspecError if `output_directory` holds a Hugging Face checkpoint, which an export would hide."""
    if is_hub_directory(output_directory):
        managed_files = (read_manifest(output_directory) or {}).get("files", ())
        if names := [name for name in find_weight_files(output_directory) if name not in managed_files]:
            raise BlockspecError(
                f"{output_directory} holds a Hugging Face checkpoint ({names[0]}); choose another output directory"
            )


def _check_export(
    job: blockspec_onnx.Job,
    reference: ReferenceModel,
    staging: Path,
    details: dict[str, Any],
    report: Report,
    output_directory: Path,
) -> Report:
    """Run parity on `staging`, and store the references that `verify` needs. Raise ParityError on failure."""
    from blockspec.deploy import exact_check
    from blockspec.deploy.verifying import add_device_note
    from blockspec.parity.checking import check_parity
    from blockspec.parity.expected import DEQUANTIZED_REFERENCE_FILE, REFERENCE_FILE
    from blockspec.runtime.providers import resolve_device

    inputs = job.target.inputs
    expected = reference.record_expected(inputs, lossy=report.precision != "fp32")
    reference_files = {REFERENCE_FILE: expected}
    report.versions |= reference.versions
    reference.release_module()

    if job.target.dtype == "bf16" and resolve_device("auto", "cuda") == "cpu":
        report.notes.append("The CPU cannot run bf16, so its quality was measured in fp32, on rounded weights.")
        report = exact_check.check_fp32_copy(
            replace(job, weights=_round_weights_to_bf16(job)), expected, report, staging
        )
    else:
        report = check_parity(exact_check.open_staged_export(staging, details), expected, report)
    if report.precision != "fp32":
        exact_expected = reference.record_expected_with(job.quantized.weights, inputs) if job.quantized else expected
        if job.target.dtype == "fp32":
            result = exact_check.check_dequantized(exact_check.open_staged_export(staging, details), exact_expected)
            reference_files[DEQUANTIZED_REFERENCE_FILE] = exact_expected
        else:
            result = exact_check.check_fp32_copy(job, exact_expected, Report.create_fp32_report(), staging)
        report = exact_check.merge_report(
            report, result, exact_check.DEQUANTIZED if job.quantized else exact_check.UNROUNDED
        )
        if job.quantized and report.failures and result.passed:
            report.notes.append("For better quality, give --calibration text like the model's input, or more --bits.")
    add_device_note(report, output_directory)
    if not report.passed:
        raise ParityError(f"{report}\nNothing was written to {output_directory}.")
    for name, outputs in reference_files.items():
        outputs.compress(has_vocabulary=job.plan.head.kind in ("lm", "masked_lm")).save(staging / name)
    return report


def _round_weights_to_bf16(job: blockspec_onnx.Job) -> Weights:
    def round_to_bf16(tensor: Tensor) -> Tensor:
        return replace(
            tensor,
            read_rows=lambda start, stop: decode_floats(encode_floats(tensor.read_rows(start, stop), "bf16"), "bf16"),
        )

    linears = (entry for prefix, trace in job.plan.traces for entry in trace.find_operations(Linear, prefix).items())
    fp32_prefixes = tuple(
        f"{module_name}."
        for module_name in (*job.fp32_module_names, *(name for name, linear in linears if linear.precise))
    )
    return {
        name: tensor if name.startswith(fp32_prefixes) else round_to_bf16(tensor)
        for name, tensor in job.weights.items()
    }
