"""Saving hand-written specs in Hugging Face format."""

import json

import pytest
import torch
import transformers

import blockspec
from tests.hub.oracle import TOLERANCE, compute_padded_error, create_random_rows, make_module_runner
from tests.support import compute_relative_error, create_random_source

SMALL = {"vocab_size": 64, "d_model": 64, "n_layers": 2, "ffn.width": "3/2x", "attention.heads": 8}


def load_saved(directory):
    class_name = json.loads((directory / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, class_name).from_pretrained(
        directory, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    ("name", "changes", "family"),
    [
        ("gpt2", {}, "gpt2"),
        ("gpt2", {"attention.kv_heads": 1}, "gpt_bigcode"),
        ("gpt-j-6b", {}, "gptj"),
        ("pythia-70m", {}, "gpt_neox"),
        ("llama-3-8b", {"attention.kv_heads": 2}, "llama"),
        ("llama-2-7b", {"attention.window": 4, "attention.fused_qkv": False}, "mistral"),
        ("llama-2-7b", {"attention.bias": {"out": False, "qkv": True}}, "qwen2"),
        ("llama-2-7b", {"block.branch_scale": 0.5, "embedding.scale": "sqrt_d_model"}, "granite"),
        ("qwen3-0.6b", {}, "qwen3"),
        ("gemma-2-2b", {}, "gemma2"),
        ("olmo-2-7b", {}, "olmo2"),
        ("mixtral-8x7b", {}, "mixtral"),
        ("palm-8b", {"position.layout": "interleaved", "attention.head_dim": None}, "cohere"),
        ("t5-small", {}, "t5"),
        ("pre-norm", {}, "starcoder2"),
    ],
)
def test_hf_save_selects_a_matching_family(name, changes, family, tmp_path):
    module = blockspec.build(create_random_source(name, SMALL | changes))
    blockspec.save(module, tmp_path, format="hf")
    model = load_saved(tmp_path)
    assert model.config.model_type == family
    assert compute_padded_error(make_module_runner(module), model, create_random_rows()) < TOLERANCE


@torch.no_grad()
def test_hf_save_writes_bert_pooler(tmp_path):
    module, ids = blockspec.build(create_random_source("bert-base", SMALL)), torch.tensor(create_random_rows()[:1])
    blockspec.save(module, tmp_path, format="hf")
    assert compute_relative_error(module(ids), load_saved(tmp_path)(ids).pooler_output) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes", "family", "message"),
    [
        ("llama-2-7b", {"attention.head_gain": True}, None, "as llama: attention.head_gain is true, not false\n"),
        ("llama-2-7b", {"block.norm_placement": "post"}, None, "block.norm_placement is post, not pre"),
        ("mistral-7b", {}, "llama", "llama cannot .*\n  as llama: attention.window is 4096, not unset$"),
        ("macaron", {}, None, "block.order is"),
        ("bert-base", {"embedding.token_types": 0, "attention.heads": 4}, "bert", "token_types is 0, not 1"),
        ("single-block", {}, None, "vocab_size"),
    ],
)
def test_hf_save_error_lists_mismatched_settings(name, changes, family, message, tmp_path):
    small = {} if name == "single-block" else {"vocab_size": 64, "d_model": 64, "n_layers": 2}
    with pytest.raises(blockspec.BlockspecError, match=message):
        blockspec.save(name, tmp_path / "out", format="hf", family=family, changes=small | changes)
    assert not (tmp_path / "out").exists()
