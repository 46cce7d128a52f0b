"""ONNX equals PyTorch for random valid specs. `export` raises unless every parity case is within 1e-4."""

import numpy as np
import pytest
import torch

import blockspec
from tests.random_specs import create_random_spec
from tests.support import compute_relative_error, create_random_source


def choose_extra_inputs(plan, seed):
    enabled = {"position_ids": seed % 4 == 1 and plan.stacks[0].interface.reads_positions, "pair_mask": seed % 5 == 2}
    return [name for name, is_enabled in enabled.items() if is_enabled]


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("seed", range(150))
def test_graph_equals_module(seed, target, tmp_path):
    source = create_random_source(create_random_spec(seed), seed=seed)
    report = blockspec.export(source, tmp_path, target=target, inputs=choose_extra_inputs(source.plan, seed))
    assert report.passed
    assert report.max_error < 1e-4

    # Compare again through the two public APIs, independently of the parity code.
    rng, plan = np.random.default_rng(seed), source.plan
    mask = np.array([[0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
    first_stack = plan.stacks[0]
    inputs = {"attention_mask": mask}
    if first_stack.vocab_size is None:
        inputs["input_ids"] = rng.standard_normal((2, 7, first_stack.d_model), np.float32)
    else:
        inputs["input_ids"] = rng.integers(first_stack.vocab_size, size=(2, 7))
    if plan.encoder:
        inputs |= {
            "decoder_input_ids": rng.integers(plan.stack.vocab_size, size=(2, 7)),
            "decoder_attention_mask": mask,
        }
    actual = blockspec.Session(tmp_path, "cpu", threads=1).run(**inputs)
    expected = blockspec.build(source)(**{name: torch.from_numpy(value) for name, value in inputs.items()})
    compared = slice(None) if plan.head.pool else mask == 1
    assert compute_relative_error(actual[compared], expected.detach().numpy()[compared]) < 1e-4


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("seed", range(40))
def test_cuda_target_passes_parity_on_cpu_provider(seed, dtype, tmp_path):
    source = create_random_source(create_random_spec(seed), seed=seed)
    report = blockspec.export(
        source, tmp_path, target="cuda", dtype=dtype, inputs=choose_extra_inputs(source.plan, seed)
    )
    assert report.passed
