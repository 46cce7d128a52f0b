"""Weight files: sharded, tied, corrupt and untrusted."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import blockspec
from blockspec.model import open_model
from tests.hub import tiny
from tests.hub.oracle import TOLERANCE, compute_padded_error, create_random_rows, make_module_runner

ROWS = create_random_rows()


def rewrite_weights(directory, mutate):
    tensors = {name: value.clone() for name, value in load_file(directory / "model.safetensors").items()}
    mutate(tensors)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def get_build_error(directory):
    with pytest.raises(blockspec.BlockspecError) as error:
        blockspec.build(directory)
    return str(error.value)


def compute_import_error(model, directory):
    return compute_padded_error(make_module_runner(blockspec.build(directory)), model, ROWS)


@pytest.fixture
def sharded(tmp_path):
    model = tiny.create_tiny_model("llama")
    model.save_pretrained(tmp_path / "model", max_shard_size="20KB")
    return model, tmp_path / "model"


def test_sharded_weights_match_transformers(sharded):
    assert len(list(sharded[1].glob("*.safetensors"))) > 2
    assert compute_import_error(*sharded) < TOLERANCE


@pytest.mark.parametrize("name", ["../w.safetensors", "..\\w.safetensors", "{parent}/w.safetensors", "C:w", "..", 7])
def test_shard_index_rejects_path_traversal(sharded, name):
    directory, index = sharded[1], sharded[1] / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    moved_shard = min(weight_map.values())
    (directory / moved_shard).rename(directory.parent / "w.safetensors")
    name = name.format(parent=directory.parent) if isinstance(name, str) else name
    edit_json(
        index, weight_map={tensor: name if shard == moved_shard else shard for tensor, shard in weight_map.items()}
    )
    assert "not a filename in the same directory" in get_build_error(directory)


def test_a_missing_or_truncated_shard_is_named(sharded):
    shard = min(sharded[1].glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard.name} is truncated" in get_build_error(sharded[1])
    shard.unlink()
    assert f"lacks {shard.name}" in get_build_error(sharded[1])


def test_missing_unused_and_misshapen_tensors_are_named_together(tmp_path):
    tiny.write_tiny_model("gpt2", tmp_path)

    def corrupt_tensors(tensors):
        tensors["transformer.h.0.extra.weight"] = tensors.pop("transformer.ln_f.bias")
        tensors["transformer.h.1.attn.c_attn.weight"] = torch.zeros(96, 32)
        tensors["transformer.wpe.weight"] = tensors["transformer.wpe.weight"].to(torch.int8)

    rewrite_weights(tmp_path, corrupt_tensors)
    message = get_build_error(tmp_path)
    assert "1 missing: ln_f.bias" in message
    assert "1 pre-quantised: wpe.weight is I8" in message
    assert "1 unused: h.0.extra.weight" in message
    assert "h.1.attn.c_attn.weight is [96, 32], not [32, 96]" in message


def test_pickles_and_custom_code_are_never_executed(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    model = tiny.write_tiny_model("llama", tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Marker()))
    edit_json(tmp_path / "config.json", auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    assert compute_import_error(model, tmp_path) < TOLERANCE
    (tmp_path / "model.safetensors").unlink()
    assert "Pickled weights (pytorch_model.bin)" in get_build_error(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_quantised_model_has_a_spec_but_no_weights(cli, tmp_path):
    tiny.write_tiny_model("llama", tmp_path / "in")
    edit_json(tmp_path / "in/config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert cli("import", tmp_path / "in", "-o", tmp_path / "spec", "--spec-only").code == 0
    assert "pre-quantised (gptq" in get_build_error(tmp_path / "in")


def test_tying_is_decided_by_the_tensors(tmp_path):
    model = tiny.write_tiny_model("llama", tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert not open_model(tmp_path).plan.head.tied
    assert compute_import_error(model, tmp_path) < TOLERANCE

    rewrite_weights(
        tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    )
    assert "head.weight" not in open_model(tmp_path).resolve_weights()
    rewrite_weights(tmp_path, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    assert "head.weight" not in open_model(tmp_path).resolve_weights()


def test_tables_that_differ_only_in_the_last_row_are_untied(tmp_path, monkeypatch):
    monkeypatch.setattr("blockspec.hub.files.CHUNK_BYTES", 100)
    tiny.write_tiny_model("qwen3", tmp_path)
    last_row = torch.arange(tiny.VOCAB)[:, None] == tiny.VOCAB - 1
    rewrite_weights(
        tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] + last_row})
    )
    weights = open_model(tmp_path).resolve_weights()
    assert np.allclose(weights["head.weight"].read() - weights["embedding.tokens.weight"].read(), last_row, atol=1e-6)


def test_missing_bart_logits_bias_is_zero(tmp_path):
    model = tiny.write_tiny_model("bart", tmp_path)
    rewrite_weights(tmp_path, lambda tensors: tensors.pop("final_logits_bias"))
    model.final_logits_bias.zero_()
    assert compute_import_error(model, tmp_path) < TOLERANCE


@pytest.mark.parametrize("name", ["gpt2", "falcon", "gpt_oss", "deepseek_v3", "stablelm"])
def test_row_slices_match_full_reads_and_preserve_bf16(name, tmp_path):
    tiny.create_tiny_model(name).bfloat16().save_pretrained(tmp_path)
    for tensor in open_model(tmp_path).resolve_weights().values():
        row_count = tensor.shape[0]
        chunks = [tensor.read_rows(start, min(start + 7, row_count)) for start in range(0, row_count, 7)]
        assert np.array_equal(np.concatenate(chunks), tensor.read())
        assert tensor.dtype == "bf16"
