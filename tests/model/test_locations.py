"""What a MODEL denotes, and which files of a directory belong to it."""

import json
from pathlib import Path

import numpy as np
import pytest

import blockspec
import blockspec.hub
from blockspec import BlockspecError
from blockspec.hub.reading import HubModel
from blockspec.model import open_model
from blockspec.study.recipe import locate_data
from blockspec.study.text import create_byte_tokenizer, read_tokenizer_assets
from blockspec.weights import read_safetensors, write_safetensors
from tests.support import create_random_source

SPEC = {"vocab_size": 256, "d_model": 16, "n_layers": 2, "max_positions": 32, "attention": {"heads": 2}}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub_calls(monkeypatch):
    """Replace the hub with a stub that returns SPEC, and return the arguments of its calls."""
    calls = []

    def open_hub(*arguments, **options):
        calls.append(arguments)
        return HubModel(blockspec.load(SPEC), None, dict)

    monkeypatch.setattr(blockspec.hub, "open_hub", open_hub)
    return calls


def assert_same_weights(actual, expected):
    actual, expected = open_model(actual).resolve_weights(), open_model(expected).resolve_weights()
    assert actual.keys() == expected.keys()
    assert all(np.array_equal(actual[name].read(), expected[name].read()) for name in expected)


def write_hub_directory(directory, is_sharded):
    blockspec.save(create_random_source(SPEC), directory, format="hf")
    (directory / "blockspec.json").unlink()
    if is_sharded:
        tensors = read_safetensors(directory / "model.safetensors")
        weight_map = {name: f"shard-{index % 2}.safetensors" for index, name in enumerate(tensors)}
        for shard in set(weight_map.values()):
            write_safetensors(
                directory / shard, {name: tensors[name] for name in tensors if weight_map[name] == shard}, {}
            )
        (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (directory / "model.safetensors").unlink()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_spec_in_a_hugging_face_directory_overrides_its_config_and_keeps_its_weights(cli, is_sharded):
    write_hub_directory(Path("model"), is_sharded)
    assert cli("import", "model", "--spec-only", "-o", "model", "--set", "norm.eps=0.01").code == 0
    assert blockspec.load("model").norm.eps == 0.01
    assert_same_weights("model", create_random_source(SPEC))


def test_model_and_tokenizer_option_read_the_same_assets(cli):
    write_hub_directory(Path("model"), is_sharded=False)
    Path("model/tokenizer.json").write_bytes(create_byte_tokenizer(masked=False))
    expected = open_model("model").open_assets()
    assert cli("import", "model", "--spec-only", "-o", "model").code == 0
    assert read_tokenizer_assets("model") == open_model("model").open_assets() == expected


def test_a_checkpoint_is_not_written_over_foreign_shards(cli):
    write_hub_directory(Path("model"), is_sharded=True)
    for arguments in (["import", "pre-norm", "--overwrite"], ["train", "pre-norm", "--overwrite"]):
        assert "holds a model that blockspec did not write" in cli(*arguments, "-o", "model").err
    with pytest.raises(BlockspecError, match="did not write"):
        blockspec.save(SPEC, "model")
    assert_same_weights("model", create_random_source(SPEC))


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "best.pt", "model-1-of-2.safetensors", "adapter_config.json", "model.gguf"]
)
def test_unreadable_weights_are_never_replaced_by_seeded_ones(cli, name):
    cli("import", "pre-norm", "--spec-only", "-o", "model")
    Path("model/tokens.bin").write_bytes(b"\1\0")
    assert open_model("model").open_weights is None
    Path("model", name).write_text("{}")
    assert blockspec.load("model").name == "pre-norm"
    with pytest.raises(BlockspecError):
        open_model("model").resolve_weights()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json", "spec.yaml"])
def test_missing_manifest_file_error_names_the_file(name):
    module = blockspec.build(SPEC)
    module.assets["tokenizer_config.json"] = b"{}"
    blockspec.save(module, "model")
    Path("model", name).unlink()
    with pytest.raises(BlockspecError, match=name):
        blockspec.build("model")


def test_unlisted_tokenizer_files_are_ignored_with_a_warning(caplog):
    blockspec.save(SPEC, "model")
    Path("model/tokenizer.json").write_text("{}")
    assert open_model("model").open_assets() == {} and "Ignoring tokenizer.json" in caplog.text
    Path("model/blockspec.json").unlink()
    assert open_model("model").open_assets() == {"tokenizer.json": b"{}"}


@pytest.mark.parametrize("path", ["gpt2", "gpt2/spec.yaml"])
def test_a_local_model_takes_precedence_over_a_built_in_name(cli, path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(SPEC))
    result = cli("show", "gpt2", "--json")
    assert json.loads(result.out)["parameters"] == open_model(SPEC).plan.size
    assert "using ./gpt2, not the built-in" in result.err
    assert "124,439,808" in cli("list").out


def test_an_export_named_after_its_built_in_source_can_be_repeated(cli):
    results = [cli("export", "single-block", "-o", "single-block", "--no-verify") for _ in range(2)]
    assert [result.code for result in results] == [0, 0]
    assert "using the built-in, not ./single-block" in results[1].err


def test_a_missing_path_is_not_a_built_in_name():
    for model in ("./gpt2", Path("gpt2"), "gpt2/"):
        with pytest.raises(BlockspecError, match="there is no file"):
            open_model(model)


def test_local_data_takes_precedence_over_a_built_in_name(caplog):
    Path("english").write_text("text")
    Path("recall").mkdir()
    assert (locate_data("english"), locate_data("recall")) == ("./english", "recall")
    assert "not ./recall" in caplog.text


@pytest.mark.parametrize("name", ["out/typo", "absent/model.safetensors", "absent/a/b", "./absent/model"])
def test_a_mistyped_path_never_reaches_the_hub(cli, hub_calls, name):
    Path("out").mkdir()
    for arguments in (["show", name], ["train", "pre-norm", "--tokenizer", name]):
        result = cli(*arguments)
        assert result.code == 2 and "there is no file" in result.err
    assert hub_calls == []


def test_the_prefix_selects_the_hub_over_a_local_directory(cli, hub_calls):
    Path("owner").mkdir()
    assert "write hf://owner/model" in cli("show", "owner/model").err
    assert cli("show", "hf://owner/model").code == 0
    assert hub_calls == [("owner/model", None, None)]


def test_revision_and_subfolder_reach_the_hub_from_every_entry_point(cli, hub_calls):
    for arguments in (
        ["check", "pre-norm", "owner/model"],
        ["show", "owner/model"],
        ["compare", "pre-norm", "owner/model"],
        ["bench", "owner/model", "--rounds", 1, "--new-tokens", 0],
        ["import", "owner/model", "-o", "imported"],
        ["train", "owner/model", "--steps", 1, "--with", "eval_tokens=32"],
        ["export", "owner/model", "-o", "exported", "--no-verify"],
        ["verify", "exported", "--against", "owner/model"],
    ):
        assert cli(*arguments, "--revision", "v1", "--subfolder", "a/b").code == 0, arguments
    blockspec.load("owner/model", revision="v1", subfolder="a/b")
    blockspec.build("owner/model", revision="v1", subfolder="a/b")
    blockspec.save("owner/model", "saved", revision="v1", subfolder="a/b")
    assert hub_calls == [("owner/model", "v1", "a/b")] * 11


def test_subfolder_applies_to_a_local_directory():
    blockspec.save(create_random_source(SPEC), "runs/best")
    assert_same_weights(open_model("runs", subfolder="best"), create_random_source(SPEC))
    for options, message in (
        ({"subfolder": "absent"}, "there is no directory"),
        ({"subfolder": "../runs/best"}, "relative path"),
        ({"revision": "v1"}, "requires a hub id"),
        ({"revision": ""}, "non-empty"),
    ):
        with pytest.raises(BlockspecError, match=message):
            open_model("runs", **options)
