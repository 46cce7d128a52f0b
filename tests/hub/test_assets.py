"""Stop tokens, and sentence-transformers' pooling."""

import json

import numpy as np
import pytest
import transformers

import blockspec
from blockspec.model import open_model
from tests.hub import tiny
from tests.hub.oracle import TOLERANCE, compute_padded_error, create_random_rows, make_module_runner, run_reference
from tests.tokenizer_files import write_files


def build_module_list(*kinds, pooling="1_Pooling"):
    paths = {"Transformer": "", "Pooling": pooling}
    return [{"type": f"sentence_transformers.models.{kind}", "path": paths.get(kind, kind)} for kind in kinds]


def test_stop_tokens_come_from_either_config(tmp_path):
    config = {"model_type": "t5", "eos_token_id": 1, "pad_token_id": 5}
    write_files(tmp_path, {"config.json": config, "generation_config.json": {"eos_token_id": [1, 2]}})
    generation = json.loads(open_model(tmp_path).open_assets()["generation_config.json"])
    assert [generation[f"{role}_token_id"] for role in ("eos", "pad", "decoder_start")] == [[1, 2], 5, 5]


@pytest.mark.parametrize(
    ("family", "pooling", "pool", "normalize"),
    [
        (
            "bert",
            {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
            lambda hidden: hidden.mean(0),
            True,
        ),
        ("mpnet", {"pooling_mode_cls_token": True, "word_embedding_dimension": 32}, lambda hidden: hidden[0], False),
        ("qwen3", {"pooling_mode": "lasttoken", "include_prompt": True}, lambda hidden: hidden[-1], True),
    ],
)
def test_pooling_matches_transformers(family, pooling, pool, normalize, tmp_path):
    model = tiny.write_tiny_model(family, tmp_path, transformers.AutoModel.from_config)
    modules = build_module_list("Transformer", "Pooling", *["Normalize"] * normalize)
    write_files(tmp_path, {"modules.json": modules, "1_Pooling/config.json": pooling})
    rows, module = create_random_rows(), blockspec.build(tmp_path)
    expected = [pool(run_reference(model, row)) for row in rows]
    expected = [vector / np.linalg.norm(vector) if normalize else vector for vector in expected]
    assert compute_padded_error(make_module_runner(module), model, rows, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (build_module_list("Transformer", "Pooling", "LSTM"), "LSTM"),
        (build_module_list("Transformer", "Pooling", "Dense"), "lacks Dense/config.json"),
        (build_module_list("Transformer", "Pooling", pooling="../elsewhere"), "not a filename"),
    ],
)
def test_unsupported_modules_are_refused(modules, message, tmp_path):
    pooling = {"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}
    write_files(tmp_path, {"config.json": {"model_type": "bert"}, "modules.json": modules, **pooling})
    with pytest.raises(blockspec.BlockspecError, match=message):
        blockspec.load(tmp_path)
