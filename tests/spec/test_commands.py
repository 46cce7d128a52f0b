import json
import subprocess
import sys

from blockspec.model import open_model
from blockspec.model.checkpoint import write_checkpoint
from blockspec.spec import list_builtin_specs
from tests.spec.support import BASE, BASE_TEXT, write_spec


def test_list_names_every_built_in_spec(cli):
    rows = json.loads(cli("list", "--json").out)
    assert [row["name"] for row in rows] == list(list_builtin_specs())
    assert all(row["description"] and row["parameters"] > 0 for row in rows)
    assert "single-block" in cli("list").out


def test_init_writes_a_valid_spec_and_never_overwrites(cli, tmp_path):
    assert cli("init", tmp_path / "custom-0.5b").code == 0
    check_result = cli("check", file := tmp_path / "custom-0.5b.yaml")
    assert (check_result.code, check_result.err) == (0, "")
    file.write_text("edited")
    second_init = cli("init", file)
    assert (second_init.code, file.read_text()) == (2, "edited") and "already exists" in second_init.err
    assert cli("init", tmp_path / "absent" / "custom").code == cli("init", "").code == 2


def test_schema_prints_json(cli):
    assert "d_model" in json.loads(cli("schema").out)["properties"]


def test_check_reports_every_model(cli, tmp_path):
    invalid_file = write_spec(tmp_path, BASE_TEXT + "norm: rsm")
    result = cli("check", invalid_file, "absent.yaml", "pre-norm")
    assert result.code == 2 and f"{invalid_file}:5:7: error" in result.err and "absent.yaml" in result.err
    assert result.out.splitlines() == [
        f"{invalid_file}: not valid",
        "absent.yaml: not valid",
        "pre-norm: valid, 858,880 parameters",
    ]
    first, _, last = json.loads(cli("check", invalid_file, "absent.yaml", "pre-norm", "--json").out)
    assert (first["valid"], last["valid"], last["problems"]) == (False, True, [])
    assert first["problems"][0].items() >= {"severity": "error", "key": "norm.type", "line": 5, "column": 7}.items()


def test_lints_do_not_fail_a_check(cli):
    result = cli("check", "pre-norm", "--set", "final_norm=false")
    assert result.code == 0 and result.err.startswith("--set:1:1: warning")


def test_checkpoint_is_linted_only_for_changes(cli, tmp_path):
    source = open_model(BASE | {"final_norm": False})
    write_checkpoint(tmp_path, source.spec, source.resolve_weights(), {})
    assert cli("check", tmp_path).err == ""
    warnings = cli("check", tmp_path, "--set", "block.order=[ffn, attention]").err.splitlines()
    assert len(warnings) == 1 and "ahead of all attention" in warnings[0]


def test_check_and_help_import_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "blockspec"]
    for arguments, forbidden_modules in ((["check", "pre-norm"], set()), (["--help"], {"pydantic", "yaml"})):
        import_log = subprocess.run([*command, *arguments], capture_output=True, text=True, check=True).stderr
        imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
        assert "typer" in imported_modules and not imported_modules & {
            "torch",
            "numpy",
            "onnx",
            "onnxruntime",
            "rich",
            *forbidden_modules,
        }
