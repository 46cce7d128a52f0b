"""`blockspec.save` and the `import` command."""

import json

import pytest
import torch

import blockspec
from blockspec.model import open_model
from tests.support import create_random_source

SPEC = {"vocab_size": 20, "d_model": 16, "n_layers": 2, "attention": {"heads": 2}}


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_save_and_build_round_trip_exactly(dtype, tmp_path):
    module = blockspec.build(create_random_source(SPEC), dtype=dtype)
    module.assets["tokenizer_config.json"] = b"{}"
    blockspec.save(module, tmp_path)
    reloaded = blockspec.build(tmp_path, dtype=dtype)
    assert all(torch.equal(value, reloaded.state_dict()[name]) for name, value in module.state_dict().items())
    assert {tensor.dtype for tensor in open_model(tmp_path).resolve_weights().values()} == {dtype}
    assert (reloaded.plan, reloaded.assets) == (module.plan, module.assets)


@pytest.mark.parametrize("options", [{"format": "gguf"}, {"family": "llama"}, {"format": "hf", "family": "lama"}])
def test_invalid_options_write_nothing(options, tmp_path):
    with pytest.raises(blockspec.BlockspecError, match=r"format|family"):
        blockspec.save(SPEC, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_importing_a_spec_warns_of_random_weights(cli, tmp_path):
    result = cli("import", "pre-norm", "-o", tmp_path, "--json")
    assert json.loads(result.out)["parameters"] == open_model(tmp_path).plan.size
    assert "random" in result.err


def test_a_checkpoint_can_be_edited_in_place(cli, tmp_path):
    blockspec.save(create_random_source(SPEC), tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    rejected_result = cli("import", tmp_path, "-o", tmp_path, "--set", "n_layers=1")
    assert (rejected_result.code, (tmp_path / "model.safetensors").read_bytes()) == (2, before)
    assert cli("import", tmp_path, "-o", tmp_path, "--overwrite", "--set", "attention.window=4").code == 0
    assert (tmp_path / "model.safetensors").read_bytes() == before
    assert blockspec.load(tmp_path).attention.window == 4


def test_spec_only_never_replaces_weights(cli, tmp_path):
    assert cli("import", "llama-2-7b", "-o", tmp_path / "spec", "--spec-only").code == 0
    assert open_model(tmp_path / "spec").open_weights is None
    assert open_model(tmp_path / "spec").plan == open_model("llama-2-7b").plan
    blockspec.save(SPEC, tmp_path / "trained")
    assert cli("import", "llama-2-7b", "-o", tmp_path / "trained", "--spec-only").code == 2
    assert open_model(tmp_path / "trained").resolve_weights()


def test_spec_only_replaces_an_edited_or_different_spec_only_with_overwrite(cli, tmp_path):
    def import_spec(name, *options):
        return cli("import", name, "--spec-only", "-o", tmp_path, *options).code

    assert (import_spec("gpt2"), import_spec("gpt2"), import_spec("pre-norm")) == (0, 0, 2)
    edited = "# a comment\n" + (tmp_path / "spec.yaml").read_text()
    (tmp_path / "spec.yaml").write_text(edited)
    assert (import_spec("gpt2"), (tmp_path / "spec.yaml").read_text()) == (2, edited)
    assert import_spec("pre-norm", "--overwrite") == 0 and blockspec.load(tmp_path).name == "pre-norm"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("format", ["blockspec", "hf"])
def test_save_requires_overwrite_to_replace_unknown_weights(format, tmp_path):
    def save_model(model, **options):
        blockspec.save(model, tmp_path, format, **options)

    def save_updated(module):
        module.head.weight.data += 1
        save_model(module)
        assert torch.equal(blockspec.build(tmp_path).head.weight, module.head.weight)

    def assert_rejected(model, **options):
        before = read_files(tmp_path)
        with pytest.raises(blockspec.BlockspecError, match=r"holds other weights.*overwrite=True"):
            save_model(model, **options)
        assert read_files(tmp_path) == before

    save_model(SPEC)
    save_model(create_random_source(SPEC))  # replaces seeded weights
    save_model(create_random_source(SPEC))  # writes the same weights again
    assert_rejected(SPEC)
    assert_rejected(blockspec.build(create_random_source(SPEC, seed=1)))
    assert_rejected(blockspec.build(tmp_path, dtype="bf16"))
    assert_rejected(blockspec.build(tmp_path, weights=blockspec.build(SPEC).state_dict()))
    assert_rejected(tmp_path, changes=["n_layers=1"], init_missing=True)
    module, stale_module = blockspec.build(tmp_path), blockspec.build(tmp_path)
    save_updated(module)
    save_updated(module)
    assert_rejected(stale_module)
    save_model(stale_module, overwrite=True)
    assert_rejected(module)


def test_save_keeps_edits_made_since_the_module_was_saved(tmp_path):
    module = blockspec.build(create_random_source(SPEC))
    blockspec.save(module, tmp_path)
    with (tmp_path / "spec.yaml").open("a") as file:
        file.write("description: edited\n")
    with pytest.raises(blockspec.BlockspecError, match=r"edits to spec\.yaml"):
        blockspec.save(module, tmp_path)
    blockspec.save(blockspec.build(tmp_path), tmp_path)
    assert blockspec.load(tmp_path).description == "edited"


def test_a_seed_without_effect_is_rejected(tmp_path):
    with pytest.raises(blockspec.BlockspecError, match=r"seed=.* no effect"):
        blockspec.build(create_random_source(SPEC), seed=1)
    with pytest.raises(blockspec.BlockspecError, match=r"seed=.* no effect"):
        blockspec.save(create_random_source(SPEC), tmp_path, seed=1)


def test_truncated_checkpoint_error_names_the_file(cli, tmp_path):
    blockspec.save(SPEC, tmp_path / "in")
    weights = tmp_path / "in/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    result = cli("import", tmp_path / "in", "-o", tmp_path / "out")
    assert (result.code, "model.safetensors is truncated" in result.err) == (2, True)


def test_import_requires_overwrite_to_replace_a_checkpoint(tmp_path, cli):
    assert cli("import", "single-block", "-o", tmp_path).code == 0
    before = (tmp_path / "model.safetensors").read_bytes()
    rejected_result = cli("import", "pre-norm", "-o", tmp_path)
    assert (rejected_result.code, "--overwrite" in rejected_result.err) == (2, True)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    assert cli("import", "pre-norm", "-o", tmp_path, "--overwrite").code == 0
