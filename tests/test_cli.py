"""Rules that hold for every command: unambiguous options, safe terminal output and atomic files."""

import ast
import errno
import json
import os
import sys
from pathlib import Path

import pytest
import typer.main

import blockspec
from blockspec.cli import app
from blockspec.cli.parsing import pair_prompts, parse_token_ids
from blockspec.study.text import create_byte_tokenizer
from blockspec.terminal import escape_controls

SPEC = {"vocab_size": 256, "d_model": 16, "n_layers": 1, "max_positions": 32, "attention": {"heads": 2}}
ESCAPES = "\x1b]0;title\x07\x9b2J\u202e\r"
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export_with_tokenizer(spec, directory):
    module = blockspec.build(spec)
    module.assets["tokenizer.json"] = create_byte_tokenizer(masked=False)
    blockspec.export(module, directory, verify=False)
    return directory


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    head = {"type": "classifier", "labels": [f"first{ESCAPES}", "second\n\tline"]}
    return export_with_tokenizer(SPEC | {"causal": False, "head": head}, tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return export_with_tokenizer(SPEC, tmp_path_factory.mktemp("decoder"))


def test_every_single_value_option_is_refused_when_repeated(cli):
    options = [
        (name, option.opts)
        for name, command in COMMANDS.items()
        for option in command.params
        if option.param_type_name == "option" and not option.multiple and not option.is_flag
    ]
    assert len(options) > 50
    for name, option_names in options:
        result = cli(name, "model", option_names[0], "1", f"{option_names[-1]}=2")
        assert result.code == 2 and f"{option_names[-1]} was given 2 times" in result.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export pre-norm -o out --verify --no-verify", "given 2 times"),
        ("show pre-norm --set n_layers=2 --set n_layers=3", "gives n_layers twice"),
        ("show pre-norm --mermaid --length 8", "no effect with --mermaid"),
        ("compare pre-norm parallel --device auto", "without --bench"),
        ("compare pre-norm parallel --threads 1", "without --bench"),
        ("compare pre-norm parallel --seeds 3", "without --probe"),
        ("compare pre-norm parallel --revision main", "requires a hub id"),
        ("check pre-norm --subfolder a", "requires a hub id or directory"),
        ("verify out --revision main", "--against"),
        ("import pre-norm -o out --spec-only --seed 0", "no effect with --spec-only"),
        ("export pre-norm -o out --init-missing", "has no weights to keep"),
        ("export checkpoint -o out --seed 0", "has its own weights"),
    ],
)
def test_option_that_would_be_ignored_is_refused(cli, command, message):
    blockspec.save(SPEC, "checkpoint")
    result = cli(*command.split())
    assert result.code == 2 and message in result.err and not Path("out").exists()


def test_changes_that_merge_may_repeat_a_key(cli):
    changes = ["ffn=null", "ffn={width: 8}", "ffn={gated: true}"]
    result = cli("check", "pre-norm", "--json", *(f"--set={change}" for change in changes))
    assert json.loads(result.out)[0]["parameters"] == blockspec.describe("pre-norm", changes=changes).plan.size


@pytest.mark.parametrize("text", ["1,2,30", "1, 2, 30", "1 2 30", " [1, 2, 30] ", "[ 1  2 30]"])
def test_token_ids_are_parsed(text):
    assert parse_token_ids(text) == [1, 2, 30]


@pytest.mark.parametrize("text", ["", "1,,2", "1_000", "-1", "1.5", "[[1,2]]", "[1],[2]", "[1,2", "\u0661", "9" * 5000])
def test_malformed_token_ids_are_refused(text):
    with pytest.raises(blockspec.BlockspecError, match="--ids"):
        parse_token_ids(text)


def test_every_pair_is_scored(cli, classifier):
    result = cli("run", classifier, "--prompt", "query", "--pair", "first", "--pair", "other", "--json")
    assert json.loads(result.out) == blockspec.Session(classifier).classify([("query", "first"), ("query", "other")])
    assert pair_prompts(["a", "b"], ["c", "d"]) == [("a", "c"), ("b", "d")]
    assert pair_prompts(["a", "b"], ["c"]) == [("a", "c"), ("b", "c")]
    with pytest.raises(blockspec.BlockspecError, match="2 --prompt and 3 --pair"):
        pair_prompts(["a", "b"], ["c", "d", "e"])


def test_run_passes_its_options_to_the_session(cli, decoder):
    flags = ["--min-p", 0.9, "--seed", 1, "--repetition-penalty", 2, "--max-new-tokens", 9, "--json"]
    expected = blockspec.Session(decoder).generate([[1, 2]], 9, min_p=0.9, seed=1, repetition_penalty=2)
    assert json.loads(cli("run", decoder, "--ids", "1,2", *flags).out) == expected

    embedder = export_with_tokenizer(SPEC | {"head": "pooled"}, "embedder")
    flags = ["--dimensions", 3, "--max-length", 2, "--truncate", "--json"]
    expected = blockspec.Session(embedder).embed(["te"])[:, :3].tolist()
    assert json.loads(cli("run", embedder, "--prompt", "text", *flags).out) == expected
    assert "the checkpoint's prompts are" in cli("run", embedder, "--prompt", "a", "--prompt-name", "query").err


def test_run_passes_with_settings_to_generate(cli, decoder):
    flags = ["--with", "typical_p=0.5", "--with", "suppress_tokens=[1, 2]", "--seed", 1, "--json"]
    expected = blockspec.Session(decoder).generate([[1, 2]], typical_p=0.5, suppress_tokens=[1, 2], seed=1)
    assert json.loads(cli("run", decoder, "--ids", "1,2", *flags).out) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--with min_length", "KEY=VALUE"),
        ("--with min_length=None", "JSON value"),
        ("--with min_length=1 --with min_length=2", "min_length twice"),
        ("--with top_k=1 --top-k 2", "top_k was given twice"),
        ("--with min_lenght=1", "did you mean min_length"),
        ("--with prompt=1", "unknown option 'prompt'"),
    ],
)
def test_run_refuses_invalid_with_settings(flags, message, cli, decoder):
    result = cli("run", decoder, "--ids", 1, *flags.split())
    assert result.code == 2 and message in result.err


def test_run_refuses_options_without_effect(cli, decoder, classifier):
    for arguments in (
        [decoder, "--ids", 1, "--seed", 0],
        [decoder, "--ids", 1, "--chat"],
        [decoder, "--prompt", "a", "--pair", "b"],
        [classifier, "--prompt", "a", "--dimensions", 2],
        [classifier, "--prompt", "a", "--stop", "b"],
        [classifier, "--prompt", "a", "--with", "min_length=1"],
        [classifier, "--ids", 1, "--truncate"],
    ):
        result = cli("run", *arguments)
        assert result.code == 2 and f"{arguments[3]} has no effect" in result.err


def test_user_text_is_escaped_in_results_and_errors(cli, classifier):
    Path("model.json").write_text(json.dumps(SPEC | {"name": ESCAPES + "a", "description": ESCAPES + "a"}))
    for arguments in (
        ["show", "model.json"],
        ["compare", "model.json", "pre-norm"],
        ["import", "model.json", "-o", f"imported{ESCAPES}"],
        ["export", "model.json", "-o", "exported", "--no-verify"],
        ["check", f"absent{ESCAPES}"],
        ["show", "pre-norm", f"--unknown{ESCAPES}"],
        [f"unknown{ESCAPES}"],
        ["init", ESCAPES],
        ["run", classifier, "--prompt", "text"],
    ):
        result = cli(*arguments)
        assert "title" in result.out + result.err, arguments
        assert not set(result.out + result.err) & set("\x1b\x07\x9b\r"), arguments
    assert [line.count("\t") for line in result.out.splitlines()] == [1, 1]


@pytest.mark.parametrize("prompt_count", [1, 2])
def test_generated_text_is_escaped_only_on_a_terminal(cli, decoder, monkeypatch, prompt_count):
    arguments = ["run", decoder, *["--prompt", "a"] * prompt_count, "--temperature", 9, "--seed", 0]
    generated = "".join(f"{text}\n" for text in json.loads(cli(*arguments, "--json").out))
    assert cli(*arguments).out == generated != escape_controls(generated)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli(*arguments).out == escape_controls(generated)


def test_escaping_keeps_ordinary_text():
    assert escape_controls("a\tb\r\n字 👩\u200d🔬\n\x1b[0m\r\x9b") == "a\tb\r\n字 👩\u200d🔬\n\\x1b[0m\\r\\x9b"


def test_commands_print_only_through_the_escaping_functions():
    paths = Path(blockspec.__file__).parent.glob("cli/*.py")
    modules_with_print = {
        path.name
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if getattr(node, "id", "") == "print"
    }
    assert modules_with_print == {"common.py"}


@pytest.mark.parametrize("suffix", ["html", "csv", "svg"])
def test_failed_write_keeps_the_previous_file(cli, monkeypatch, suffix):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = Path(f"report.{suffix}")
    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail_to_sync)
    for arguments in (["show", "pre-norm", f"--{suffix}", path], ["init", "new"]):
        result = cli(*arguments)
        assert result.code == 2 and "No space left" in result.err
    assert path.read_text() == "earlier" and list(Path().iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks need privileges")
def test_replaced_report_keeps_its_symlink_and_permissions(cli):
    Path("target.svg").touch(mode=0o600)
    Path("link.svg").symlink_to("target.svg")
    assert cli("show", "pre-norm", "--svg", "link.svg").code == 0
    assert Path("link.svg").is_symlink() and Path("target.svg").stat().st_mode & 0o777 == 0o600
    assert Path("target.svg").read_text("utf-8") == blockspec.describe("pre-norm").to_svg()
