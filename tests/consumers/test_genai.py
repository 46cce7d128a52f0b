import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockspec
from benchmarks.environments import get_default_root, prepare_interpreter
from tests.consumers.support import (
    PROMPT,
    TESTS_DIRECTORY,
    TOLERANCE,
    create_source,
    export_for_example,
    generate_greedy,
    read_doc_example,
    run_json_command,
)
from tests.support import compute_relative_error

CONFIG = "genai_config.json"


@pytest.fixture(scope="module")
def python():
    return prepare_interpreter("genai", get_default_root())


def generate_with_genai(python, export_directory, batches, count):
    return run_json_command(
        [python, TESTS_DIRECTORY / "generate_genai.py"],
        stdin_data={"directory": str(export_directory), "batches": batches, "count": count},
    )


def find_decoder_seeds(count):
    """Yield the first `count` seeds of generating specs with no encoder and no LongRoPE, which limits the length."""
    seed = -1
    while count:
        plan = create_source(seed := seed + 1).plan
        rotaries = [attention.rotary for attention in plan.stack.attentions if attention.rotary]
        if plan.generates and not plan.encoder and not any(rotary.switch for rotary in rotaries):
            count -= 1
            yield seed


@pytest.mark.parametrize(
    ("changes", "inputs", "is_written"),
    [
        ({}, [], True),
        ({}, ["pair_mask"], False),
        ({"head": "pooled"}, [], False),
        ({"encoder": {"n_layers": 1}}, [], False),
        ({"embedding.token_types": 2}, [], False),
        ({"block.order": ["ffn"], "position": "learned"}, [], False),
        ({"overrides": [{"layers": [0], "attention": {"kv_heads": 1}}]}, [], False),
    ],
)
def test_config_is_written_only_for_supported_models(tmp_path, changes, inputs, is_written):
    blockspec.export("pre-norm", tmp_path / "out", changes=changes, inputs=inputs, verify=False)
    assert (tmp_path / "out" / CONFIG).exists() == is_written


def export_with_settings(output_directory, settings, target="cpu"):
    assets = {"generation_config.json": json.dumps(settings).encode()}
    source = replace(create_source("pre-norm"), open_assets=lambda: assets)
    blockspec.export(source, output_directory, target=target, dtype="fp32", verify=False)


@pytest.mark.parametrize(
    ("target", "changes", "expected"),
    [
        ("cpu", {}, {"repetition_penalty": 1.2, "min_length": 9, "no_repeat_ngram_size": 3}),
        ("cuda", {}, {"repetition_penalty": 1.2, "min_length": 9}),
        ("cpu", {"repetition_penalty": "high", "min_new_tokens": 2, "no_repeat_ngram_size": 0}, {}),
    ],
)
def test_config_has_supported_greedy_settings(tmp_path, target, changes, expected):
    settings = {"repetition_penalty": 1.2, "min_length": 9, "no_repeat_ngram_size": 3, "do_sample": True}
    export_with_settings(tmp_path, settings | changes, target)
    search = json.loads((tmp_path / CONFIG).read_bytes())["search"]
    assert search == expected | {"max_length": search["max_length"], "past_present_share_buffer": True}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}, {"min_length": 12}])
def test_genai_applies_the_checkpoints_settings_as_session_does(python, tmp_path, settings):
    if "min_length" in settings:
        settings = settings | {"eos_token_id": generate_greedy(create_source("pre-norm"), PROMPT, 1)[-1]}
    export_with_settings(tmp_path, settings)
    session = blockspec.Session(tmp_path)
    (result,) = generate_with_genai(python, tmp_path, [[PROMPT]], 40)
    disabled = dict.fromkeys(settings.keys() - {"eos_token_id"})
    assert result["tokens"] == session.generate(PROMPT, 40) != session.generate(PROMPT, 40, **disabled)


@pytest.mark.slow
def test_doc_example_matches_module(python, tmp_path):
    expected = export_for_example(tmp_path / "out" / "decoder", "cpu")
    assert run_json_command([python, "-c", read_doc_example("onnxruntime-genai")], tmp_path) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "target"),
    [
        *((model, "cpu") for model in ("pre-norm", "macaron", "parallel", "sandwich-order", *find_decoder_seeds(20))),
        *((model, "portable") for model in ("normformer", *find_decoder_seeds(4))),
    ],
)
def test_single_rows_and_padded_batches_match_the_module(python, tmp_path, model, target):
    source, export_directory = create_source(model), tmp_path / "out"
    blockspec.export(source, export_directory, target=target, verify=False)
    if not (export_directory / CONFIG).exists():
        pytest.skip("genai does not support this model")
    config = json.loads((export_directory / CONFIG).read_bytes())["model"]
    pad_id, (stop_id,) = config["pad_token_id"], config["eos_token_id"]
    prompts = [
        [3, 1, pad_id, 1, 5, 9],
        [2, 6],
        [5, 3, 5, 8],
    ]  # chat prompts contain the pad token if it also ends turns
    batches = [[prompts[0]], [[*row, *[pad_id] * (6 - len(row))] for row in prompts]]
    module = blockspec.build(source).eval()
    for prompt, result in zip(
        [prompts[0], *prompts], generate_with_genai(python, export_directory, batches, 6), strict=True
    ):
        tokens = result["tokens"][: [*result["tokens"], stop_id].index(stop_id) + 1]
        assert len(tokens) == 6 or tokens[-1] == stop_id
        expected = module(torch.tensor([prompt + tokens[:-1]]))[0, len(prompt) - 1 :]
        assert compute_relative_error(result["logits"][: len(tokens)], expected) < TOLERANCE
        assert tokens == np.argmax(result["logits"][: len(tokens)], axis=1).tolist()


@pytest.mark.slow
@pytest.mark.downloads
def test_published_checkpoint_generates_from_text(python, tmp_path):
    blockspec.export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out", verify=False)
    session = blockspec.Session(tmp_path / "out")
    texts = ["<|im_start|>user\nName three large rivers.<|im_end|>\n<|im_start|>assistant\n", "The capital of France"]
    expected = session.generate([encoding.ids for encoding in session.text.encode(texts)], 6)
    results = generate_with_genai(python, tmp_path / "out", [texts[:1], texts], 6)
    assert [result["tokens"] for result in results] == [expected[0], *expected]


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_generation_matches_session(python, tmp_path, quantize):
    blockspec.export(create_source("sandwich-norm"), tmp_path / "out", quantize=quantize, verify=False)
    (result,) = generate_with_genai(python, tmp_path / "out", [[PROMPT]], 6)
    assert result["tokens"] == blockspec.Session(tmp_path / "out").generate(PROMPT, 6, draft=False)
