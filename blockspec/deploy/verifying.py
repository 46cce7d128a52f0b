"""Parity of an export that already exists, on this machine."""

import json
import shlex
import shutil
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from blockspec.deploy.reference_model import ReferenceModel
from blockspec.errors import BlockspecError, ParityError
from blockspec.model.source import SPEC_FILE, open_model
from blockspec.parity.checking import check_parity
from blockspec.parity.expected import DEQUANTIZED_REFERENCE_FILE, REFERENCE_FILE, ExpectedOutputs
from blockspec.parity.report import PARITY_FILE, Report
from blockspec.plan import Plan, Target, make_plan
from blockspec.plan.interface import ModelInterface
from blockspec.runtime.engine import Engine
from blockspec.runtime.export_files import DIGESTS_KEY, find_modified_files
from blockspec.runtime.providers import CUDA
from blockspec.spec import Changes, load_spec


def verify(
    folder: str | Path,
    against: Any = None,
    *,
    device: str = "auto",
    changes: Changes = (),
    seed: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Report:
    """Check the export in `folder` against its stored outputs, or `against`, a module or MODEL. See `Report.passed`."""
    if against is None and (changes or seed is not None or revision or subfolder):
        raise BlockspecError("--set, --seed, --revision and --subfolder apply to the model given with --against")
    if revision or subfolder:
        against = open_model(against, revision=revision, subfolder=subfolder)
    directory = Path(folder).expanduser()
    engine = Engine(directory, device)
    with engine.guard_file_reads():
        report = _check_outputs(engine, _open_reference_model(engine, against, changes, seed))
        if DIGESTS_KEY in engine.manifest:
            modified_files = find_modified_files(directory, engine.manifest)
            report.failures += [f"{name} has changed since the export: its digest differs" for name in modified_files]
        else:
            report.notes.append(
                "The manifest has no digests, so other changes to files are not detected; export again."
            )
    add_device_note(report, directory)
    return report


def _open_reference_model(engine: Engine, against: Any, changes: Changes, seed: int | None) -> ReferenceModel | None:
    """Return None if the stored references are to be used."""
    export_seed = engine.manifest["seed"]
    if against is None and REFERENCE_FILE in engine.files:
        return None
    if against is None and export_seed is None:
        raise BlockspecError(
            f"{engine.directory} was exported unchecked, so it has no reference outputs; pass --against MODEL"
        )
    model = load_spec(engine.directory / SPEC_FILE) if against is None else against
    reference = ReferenceModel(model, changes, (export_seed or 0) if seed is None else seed)
    if _get_signature(reference.plan.interface) != _get_signature(engine.interface):
        raise ParityError(f"{reference.plan.name} and {engine.directory} differ in their sublayers, inputs or outputs")
    return reference


def _check_outputs(engine: Engine, reference: ReferenceModel | None) -> Report:
    report = Report(engine.interface.name, engine.manifest["target"], engine.manifest["precision"])
    is_lossy = report.precision != "fp32"
    if reference is None:
        expected = ExpectedOutputs.load(engine.directory / REFERENCE_FILE)
    else:
        expected = reference.record_expected(engine.manifest["inputs"], is_lossy)
        report.versions |= reference.versions
        reference.release_module()
    report = check_parity(engine, expected, report)
    if reference is not None:
        from blockspec.deploy.text_parity import compare_text_handling

        compare_text_handling(engine, reference, report)
    return _repeat_exact_check(engine, reference, expected, report) if is_lossy else report


def _repeat_exact_check(
    engine: Engine, reference: ReferenceModel | None, expected: ExpectedOutputs, report: Report
) -> Report:
    """Check a lossy export at fp32's tolerance, from its own weights and from the reference model's, where it can."""
    has_dequantized_references = DEQUANTIZED_REFERENCE_FILE in engine.files
    skip_reason = _get_fp32_copy_skip_reason(engine, reference)
    if skip_reason and not has_dequantized_references:
        report.notes.append(f"The check without rounding was not repeated: {skip_reason}.")
        return report

    from blockspec.deploy import exact_check  # onnx-ir is slow to import
    from blockspec_onnx import Job

    if has_dequantized_references:
        result = exact_check.check_dequantized(
            engine, ExpectedOutputs.load(engine.directory / DEQUANTIZED_REFERENCE_FILE)
        )
        report = exact_check.merge_report(report, result, exact_check.DEQUANTIZED)
    if reference is not None and not skip_reason:
        engine.graphs.clear()  # two copies of a large model may not fit in memory
        target = Target(engine.manifest["target"], engine.manifest["dtype"], tuple(engine.manifest["inputs"]))
        job = Job(_read_plan(engine), reference.weights, target, _read_fp32_module_names(engine))
        result = exact_check.check_fp32_copy(job, expected, Report.create_fp32_report(), None)
        report = exact_check.merge_report(report, result, exact_check.UNROUNDED)
    return report


def _get_fp32_copy_skip_reason(engine: Engine, reference: ReferenceModel | None) -> str | None:
    if reference is None:
        return "it needs the fp32 weights, from --against MODEL"
    export_shapes, reference_shapes = (
        {name: parameter.shape for name, parameter in plan.parameters.items()}
        for plan in (_read_plan(engine), reference.plan)
    )
    if export_shapes != reference_shapes:
        return f"{reference.plan.name} has other parameters than the export"
    if 4 * engine.interface.size > shutil.disk_usage(gettempdir()).free:
        return f"{gettempdir()} has too little free space for the weights in fp32"
    return None


def _read_fp32_module_names(engine: Engine) -> frozenset[str]:
    try:
        return frozenset(json.loads((engine.directory / PARITY_FILE).read_bytes())["kept_in_fp32"])
    except (ValueError, KeyError, TypeError) as error:
        raise BlockspecError(f"{engine.directory / PARITY_FILE} is damaged: {error!r}") from None


def _read_plan(engine: Engine) -> Plan:
    return make_plan(load_spec(engine.directory / SPEC_FILE))


def _get_signature(interface: ModelInterface) -> object:
    """Return the properties that two models must share for their outputs to be comparable."""
    stacks = [(stack.vocab_size, stack.d_model, stack.max_positions) for stack in interface.stacks]
    head = interface.head
    return stacks, interface.steps_digest, head.kind, head.outputs, bool(interface.stacks[0].token_types)


def add_device_note(report: Report, directory: Path) -> None:
    if report.target == "cuda" and report.provider != CUDA:
        command = f"blockspec verify {shlex.quote(str(directory))} --device cuda"
        report.notes.append(f"CUDA itself is unverified: this ran on the CPU. On a machine with a GPU, run: {command}")
    if report.target == "cpu" and report.provider == CUDA:
        report.notes.append("This export was made for the CPU, where any operator without a CUDA kernel still ran.")
