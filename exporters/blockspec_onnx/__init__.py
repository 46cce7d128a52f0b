"""Convert a Plan and its weights to ONNX, by replaying each layer's trace on OnnxOps."""

import gc
from pathlib import Path

import onnx_ir as ir

from blockspec_onnx.job import Job
from blockspec_onnx.models import emit_models

__all__ = ["Job", "write_export"]


def write_export(job: Job, output_directory: Path) -> None:
    gc_was_enabled = gc.isenabled()
    gc.disable()  # nodes stay alive until serialised, so collection would only cost time that grows with depth
    try:
        graphs = {name: ir.to_proto(model).SerializeToString() for name, model in emit_models(job).items()}
    finally:
        if gc_was_enabled:
            gc.enable()
    for name, graph in graphs.items():
        (output_directory / name).write_bytes(graph)
    job.store.write(output_directory)
