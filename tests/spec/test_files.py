"""Parsing of spec files, and the diagnostics for invalid ones."""

import json

import pytest
import yaml

from blockspec.errors import BlockspecError
from blockspec.plan import make_plan
from blockspec.spec import load_spec
from tests.spec.support import BASE, BASE_TEXT, get_text_at_caret, load_problems, write_spec

CANONICAL_TEXT = """\
vocab_size: 1000
d_model: 32
n_layers: 2
position: rope
norm:
  type: rms
  eps: 0.000001
block:
  norm_placement: post
attention:
  heads: 4
  bias: false
ffn:
  bias: false
"""


def matches_canonical_plan(file):
    return make_plan(load_spec(file)) == make_plan(load_spec(yaml.safe_load(CANONICAL_TEXT)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.000001", "1e-6"),
        ("0.000001", "'1E-06'"),
        ("1000", "1_000"),
        ("1000", "1e3"),
        ("rms", "RMSNorm"),
        ("rope", "RoPE"),
        ("post", "Post-LN"),
        ("false", "No"),
        ("false", "FALSE"),
        ("vocab_size", "---\nvocab_size"),
        ("block:", "block:\n  order:\n    - attention:\n    - FFN"),
        ("  bias: false\nffn:\n  bias: false", "  <<: &plain {bias: false}\nffn: *plain"),
        ("  heads: 4", "  <<: {heads: 8}\n  heads: 4"),
        ("ffn:", "head:\nffn:\n  width: 4 X"),
    ],
)
def test_equivalent_syntax_gives_the_same_plan(old, new, tmp_path):
    assert matches_canonical_plan(write_spec(tmp_path, CANONICAL_TEXT.replace(old, new)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text", [f"# größe\n{CANONICAL_TEXT}", json.dumps(yaml.safe_load(CANONICAL_TEXT), indent="\t")]
)
def test_windows_encodings_and_json_give_the_same_plan(encoding, text, tmp_path):
    (file := tmp_path / "model.yml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert matches_canonical_plan(file)


def test_json_surrogate_pairs_are_decoded(tmp_path):
    description = "\U0001f52c \\ud83d\\udd2c é"
    file = write_spec(tmp_path, json.dumps(BASE | {"description": description}), "model.json")
    assert load_spec(file).description == description


def test_text_fields_are_not_parsed_as_scalars(tmp_path):
    for name in ("no", "1.10", "true", "007"):
        assert load_spec(write_spec(tmp_path, f"name: {name}\n{BASE_TEXT}")).name == name
        assert load_spec(BASE, [f"name={name}"]).name == name
    head = "{type: classifier, labels: [no, true, 1.10, 007]}"
    for spec in (load_spec(write_spec(tmp_path, f"{BASE_TEXT}head: {head}")), load_spec(BASE, [f"head={head}"])):
        assert load_spec(write_spec(tmp_path, spec.to_yaml())).head.labels == ["no", "true", "1.10", "007"]


@pytest.mark.parametrize(
    ("old", "new", "caret", "hint"),
    [
        ("n_layers: 2", "n_layers: true", "true", "expected a number"),
        ("n_layers: 2", "n_layers: 2.5", "2.5", "whole number"),
        ("n_layers: 2", "n_layers: 0", "0", "greater than or equal to 1"),
        ("1000", "1,000", "1,000", "no separator"),
        ("1000", "1.000", "1.000", "no point or separator"),
        ("0.000001", "0,000001", "0,000001", "decimals with a point"),
        ("0.000001", ".nan", ".nan", "finite"),
        ("d_model", "hidden_size", "hidden_size", "did you mean 'd_model'?"),
        ("  heads", "  num_heads", "num_heads", "did you mean 'heads'?"),
        ("position: rope", "num_heads: 4", "num_heads", "did you mean 'attention.heads'?"),
        ("norm_placement", "norm_placment", "norm_placment", "did you mean 'norm_placement'?"),
        ("post", "sandwhich", "sandwhich", "did you mean 'sandwich'?"),
        ("ffn:", "ffn:\n  activation: SwiGLU", "SwiGLU", "`gated: true`"),
        ("  heads", "\theads", "\theads", "tab"),
        ("vocab_size: ", "vocab_size:\xa0", "\xa0", "non-breaking space"),
        ("vocab_size", "```yaml\nvocab_size", "`yaml", "Markdown fence"),
        ("vocab_size", "// tiny\nvocab_size", "/ tiny", "start with #"),
        ("heads: 4", "heads: 5", "5", "does not divide into 5 heads"),
        ("ffn:", "d_model: 64\nffn:", "d_model", "on lines 2 and 13"),
        ("vocab_size", "blockspec: 2\nnovelty: 1\nvocab_size", "2", "format version 2"),
        ("ffn:", "overrides: [{layers: [1:5]}]\nffn:", "[1:5]", "{start: 1, stop: 5}"),
        ("ffn:", "overrides: [{layers: {step: 2}}]\nffn:", "step", "did you mean 'every'?"),
        ("rope", "!!python/object/apply:os.getcwd []", "!!python", "tags"),
        ("rope", "*absent", "*absent", "anchor"),
        ("ffn:", "---\nffn:", "---", "second YAML document"),
        (
            "block:",
            "block:\n  order: [ffn, {parallel: [attention, ffn], norm_placement: pre}]",
            "{parallel",
            "input_norm",
        ),
        ("block:", "block:\n  order: [attention, cross_attention]", "cross_attention", "`encoder`"),
        ("block:", "block:\n  order: [attention, mlp]", "mlp", "did you mean 'ffn'?"),
        ("block:", "block:\n  order: [attention, ffn, ffn: {experts: {count: 4}}]", "experts", "is required"),
    ],
)
def test_error_has_a_location_and_a_fix_hint(old, new, caret, hint, tmp_path):
    (problem,) = load_problems(write_spec(tmp_path, CANONICAL_TEXT.replace(old, new)))
    assert get_text_at_caret(problem).startswith(caret)
    assert hint in problem.message


def test_all_errors_are_reported_in_their_source_files(tmp_path):
    base = write_spec(tmp_path, BASE_TEXT + "dropout: 2\noverrides:\n  - {layers: [7], norm: rms}\n", "base.yaml")
    text = "extends: base.yaml\nffn: {wdth: 8}\nposition: {type: alibi, theta: 9}\noverrides:\n  - layers: [9]\n"
    child = write_spec(tmp_path, text)
    errors = load_problems(child, "attention.kv_heads=3", "block.order=[attention, fnn]")
    assert {(problem.location.file, problem.location.line, get_text_at_caret(problem)[:4]) for problem in errors} == {
        (str(base), 5, "2"),
        (str(base), 7, "[7],"),
        (str(child), 2, "wdth"),
        (str(child), 3, "thet"),
        (str(child), 5, "[9]"),
        ("--set", 1, "3"),
        ("--set", 1, "fnn]"),
    }


def test_error_format_is_compiler_style(tmp_path):
    (problem,) = load_problems(file := write_spec(tmp_path, BASE_TEXT + "norm: rsm"))
    headline = f"{file}:5:7: error: norm.type: 'rsm' is not one of layer, rms; did you mean 'rms'?"
    assert str(problem).splitlines() == [headline, "    norm: rsm", "          ^"]


def test_diagnostics_escape_control_characters(tmp_path):
    assert "\x1b" not in "".join(
        map(str, load_problems(write_spec(tmp_path, BASE_TEXT + '"\\e[2J": 1\nnorm: "\\e[2J"')))
    )


def test_extends_is_relative_and_does_not_inherit_name_or_description(tmp_path):
    (tmp_path / "nested").mkdir()
    write_spec(tmp_path, "extends: pre-norm\nname: base\nn_layers: 3", "base.yaml")
    spec = load_spec(write_spec(tmp_path / "nested", "extends: ../base.yaml", "child.yaml"))
    assert (spec.name, spec.description, spec.n_layers, spec.d_model) == ("child", "", 3, 128)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"# only a comment\n", "is empty"),
        (b"- a\n- b\n", "a spec is a mapping"),
        (b"name: gr\xf6\xdfe\n", "save the file as UTF-8"),
        (b"name: a\x01\n", "control characters"),
        (b"d_model: [1\n", "not valid YAML"),
        (b"extends: prenorm\n", "did you mean 'pre-norm'"),
        (b"extends: model.yaml\n", "cycle"),
        (b"extends: .\n", "cannot read"),
        (b"extends: " + b"x" * 5000, "x"),
        (b'extends: "a\\0/b"', "a"),
        (b"name: only\n", "d_model: is required"),
    ],
)
def test_invalid_file_is_rejected(content, message, tmp_path):
    (file := tmp_path / "model.yaml").write_bytes(content)
    with pytest.raises(BlockspecError, match=message):
        load_spec(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("n_layers", "key.path=value"),
        ("n_layers=", "key.path=value"),
        ("n_layers.deep=1", "expected a number"),
        ("block.order[0]=ffn", "set whole"),
        ("extends=post-norm", "write it in a file"),
        ("heads=2", "attention.heads"),
        ("block.order=[ffn", "not valid YAML"),
    ],
)
def test_invalid_change_is_rejected(change, message):
    with pytest.raises(BlockspecError, match=message):
        load_spec(BASE, [change])
