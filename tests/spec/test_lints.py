import pytest

from blockspec.spec import lint, lints, list_builtin_specs, load_spec
from tests.spec.support import BASE, BASE_TEXT, get_text_at_caret, write_spec


@pytest.mark.parametrize(
    ("lines", "caret", "message", "fix"),
    [
        ("final_norm: false", "final_norm", "without a final norm", "final_norm=true"),
        ("final_norm: true\nblock: {norm_placement: post}", "final_norm", "straight after", "final_norm=null"),
        ("block: {order: [ffn, attention]}", "order", "ahead of all attention", "block.order=null"),
        ("causal: false\nposition: none", "position", "no position signal", "position=alibi"),
        (
            "block: {norm_placement: post, order: [" + "attention, " * 25 + "]}",
            "norm_placement",
            "DeepNorm",
            "block.norm_placement=deepnorm",
        ),
        ("block: {norm_placement: sandwich}", "norm_placement", "only 4 sublayers", "n_layers=12"),
        ("encoder: {position: none}", "position", "no position signal", "encoder.position=rope"),
    ],
)
def test_lint_has_a_location_a_reason_and_a_fix(lines, caret, message, fix, tmp_path):
    file = write_spec(tmp_path, BASE_TEXT + lines)
    (problem,) = lint(load_spec(file), file)
    assert get_text_at_caret(problem).startswith(caret) and message in problem.message and ": " in problem.message
    assert problem.kind == ("hint" if "sandwich" in lines else "warning")
    assert lint(load_spec(file, [fix])) == []


def test_lint_is_located_at_the_change_that_caused_it():
    changes = ["final_norm=false"]
    (problem,) = lint(load_spec("pre-norm", changes), "pre-norm", changes)
    assert problem.location.file == "--set"


def test_a_causal_stack_needs_no_positions():
    assert lint(load_spec(BASE | {"position": "none"})) == []


@pytest.mark.parametrize("name", list_builtin_specs())
def test_built_in_specs_have_no_warnings(name):
    assert [problem.kind for problem in lint(load_spec(name), name)] == (["hint"] if name == "sandwich-norm" else [])


def test_only_lints_inherited_from_a_published_model_are_suppressed(tmp_path, monkeypatch):
    (published := tmp_path / "published").mkdir()
    monkeypatch.setattr(lints, "PUBLISHED_SPEC_DIRECTORY", published)
    write_spec(published, BASE_TEXT + "final_norm: false")
    file = write_spec(tmp_path, "extends: published/model.yaml\nblock: {order: [ffn, attention]}")
    assert [problem.path for problem in lint(load_spec(file), file)] == [("block", "order")]
