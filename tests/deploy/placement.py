"""Run under cuda-dry-run: loads export directories on the real CUDA provider, and reports each node's provider."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx

import blockspec
from blockspec.runtime.decoding import DecodingState
from blockspec.runtime.providers import CUDA, ort


def get_node_placement(path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(path.with_suffix(".placed"))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(path, options, [CUDA])
    groups = [group for group in session.get_provider_graph_assignment_info() if group.ep_name != CUDA]
    nodes = onnx.load(options.optimized_model_filepath, format="protobuf", load_external_data=False).graph.node
    return {
        "on_cpu": sorted({node.op_type for group in groups for node in group.get_nodes()}),
        "copied": [node.input[0] for node in nodes if node.op_type.startswith("Memcpy")],
    }


for directory in map(Path, sys.argv[1:]):
    print(f"\nmodel {directory.name}", file=sys.stderr, flush=True)
    try:
        result = {path.name: get_node_placement(path) for path in sorted(directory.glob("*.onnx"))}
        session = blockspec.Session(directory, "cuda")
        if session.interface.sparsity:
            # Prefill takes shapes from the routing, which is not computed here. A decode step does not.
            DecodingState(session.engine, 1, 16).graph_runner.run_step(np.array([1]))
        elif session.interface.generates:
            session.generate([1, 2, 3], 3, stop_tokens=())  # the second token captures the decode step
    except Exception as error:
        result = {"error": str(error)}
    print(json.dumps([directory.name, result]), flush=True)
