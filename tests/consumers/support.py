"""Helpers that run the examples of docs/consumers.md, and compare a runtime in a subprocess with the module."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import torch

import blockspec
from tests.random_specs import create_random_spec
from tests.support import compute_relative_error, create_random_source

TESTS_DIRECTORY = Path(__file__).parent
DOC_PATH = TESTS_DIRECTORY.parents[1] / "docs" / "consumers.md"
PROMPT, NEW_TOKENS = [72, 101, 108, 108, 111], 12  # as in every example
TOLERANCE = 1e-4
BUILTIN_SPEC_NAMES = sorted(file.stem for file in (TESTS_DIRECTORY.parents[1] / "specs").glob("*.yaml"))
# Concatenated calls: padding on the left, on the right and in the middle, and a row with no token in the second call.
MASK = np.array([[1, 1, 1, 1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1, 0, 1, 1], [1, 1, 0, 1, 0, 0, 0, 0, 1]])
CALL_SPANS = (slice(0, 6), slice(6, 8), slice(8, 9))


def read_doc_example(heading):
    section = DOC_PATH.read_text("utf-8").split(f"\n## {heading}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def run_json_command(command, cwd=None, stdin_data=None):
    """Run `command` with `stdin_data` as JSON on stdin, and parse its stdout as JSON."""
    process = subprocess.run(command, input=json.dumps(stdin_data), capture_output=True, text=True, cwd=cwd)
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout)


def generate_greedy(source, prompt, count):
    """Generate `count` tokens with the PyTorch module, without a cache."""
    module, tokens = blockspec.build(source).eval(), list(prompt)
    for _ in range(count):
        tokens.append(int(module(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens


def export_for_example(output_directory, target):
    """Export a model to `output_directory`, and return the tokens that the example should print."""
    source = create_random_source("sandwich-norm")
    blockspec.export(source, output_directory, target=target, verify=False)
    expected = generate_greedy(source, PROMPT, NEW_TOKENS)
    assert len(set(expected[len(PROMPT) :])) > 3
    return expected


def create_source(model):
    """`model` is a built-in spec's name, or the seed of a random spec."""
    return (
        create_random_source(model)
        if isinstance(model, str)
        else create_random_source(create_random_spec(model), seed=model)
    )


def _create_inputs(stack, mask, rng):
    if stack.vocab_size is None:
        return {"hidden_states": rng.standard_normal((*mask.shape, stack.d_model), np.float32)}
    return {"input_ids": rng.integers(0, stack.vocab_size, mask.shape)}


def _serialize_feeds(feeds):
    return {name: {"shape": array.shape, "data": array.ravel().tolist()} for name, array in feeds.items()}


def assert_runtime_matches_module(command, model, output_directory, cwd=None):
    """`command` must read a JSON job, run its calls with a shared cache, and print each call's first output."""
    source, rng = create_source(model), np.random.default_rng(0)
    plan, module = source.plan, blockspec.build(source).eval()
    blockspec.export(source, output_directory, target="portable", verify=False)
    first_mask = MASK[::-1, 1:].copy() if plan.encoder else MASK
    first_inputs = _create_inputs(plan.stacks[0], first_mask, rng) | {"attention_mask": first_mask}
    if plan.stacks[0].embedding.token_types:
        first_inputs["token_type_ids"] = rng.integers(0, plan.stacks[0].embedding.token_types, first_mask.shape)
    last_inputs = _create_inputs(plan.stack, MASK, rng) | {"attention_mask": MASK} if plan.encoder else first_inputs

    def run_module(stop):
        sliced_inputs = {name: array[:, :stop] for name, array in last_inputs.items()}
        module_inputs = (
            first_inputs | {f"decoder_{name}": array for name, array in sliced_inputs.items()}
            if plan.encoder
            else sliced_inputs
        )
        (_, inputs), *named_inputs = ((name, torch.tensor(array)) for name, array in module_inputs.items())
        return (
            module(inputs, **{name.replace("hidden_states", "input_ids"): array for name, array in named_inputs})
            .detach()
            .numpy()
        )

    # A cache is invalid once it crosses LongRoPE's switch position.
    has_rope_switch = any(attention.rotary and attention.rotary.switch for attention in plan.stack.attentions)
    spans = CALL_SPANS if plan.generates and not has_rope_switch else [slice(0, MASK.shape[1])]
    calls = [
        {name: array[:, span] for name, array in last_inputs.items()} | {"attention_mask": MASK[:, : span.stop]}
        for span in spans
    ]
    job = {
        "directory": str(output_directory),
        "encoder": plan.encoder and _serialize_feeds(first_inputs),
        "calls": list(map(_serialize_feeds, calls)),
    }
    for span, output in zip(spans, run_json_command(command, cwd, job), strict=True):
        actual, expected = np.array(output["data"], float).reshape(output["shape"]), run_module(span.stop)
        if not plan.head.pool:
            is_token = MASK[:, span].astype(bool)
            actual, expected = actual[is_token], expected[:, span][is_token]
        assert compute_relative_error(actual, expected) < TOLERANCE
