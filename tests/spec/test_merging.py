"""The merge rule in its five contexts, and unused keys."""

import pytest

from blockspec.ops.operations import Attend, Normalize
from blockspec.plan import make_plan
from blockspec.spec import Spec, SpecError, load_spec
from blockspec.spec.expand import expand_spec
from blockspec.spec.loading import _remove_unused_keys
from blockspec.spec.merge import merge
from tests.random_specs import create_random_spec
from tests.spec.support import BASE, BASE_TEXT, build_plan, find_sublayers, get_text_at_caret, load_problems, write_spec

LOWER_NORM = "{type: rms, eps: 0.001, gain: one_plus}"


def load_merged_norm(context, upper, directory):
    """Return the norm settings after merging `upper` onto LOWER_NORM in `context`."""
    text = f"{BASE_TEXT}norm: {LOWER_NORM}\n"
    base, changes = write_spec(directory, text, "base.yaml"), [f"norm={upper}"] if context == "set" else []
    extra_text = {
        "encoder": f"encoder: {{norm: {upper}}}",
        "override": f"overrides: [{{layers: [0], norm: {upper}}}]",
        "step": f"block: {{order: [{{attention: {{}}, norm: {upper}}}, ffn]}}",
    }
    text = f"extends: {base.name}\nnorm: {upper}" if context == "extends" else text + extra_text.get(context, "")
    norm = (
        make_plan(load_spec(write_spec(directory, text), changes))
        .stacks[0]
        .layers[0]
        .trace.find_operations(Normalize)["attention.norm_in"]
    )
    return norm.rms, norm.eps, norm.gain_offset


@pytest.mark.parametrize("context", ["extends", "set", "encoder", "override", "step"])
@pytest.mark.parametrize(
    ("upper", "expected"),
    [
        ("{eps: 0.1}", (True, 0.1, 1)),
        ("rms", (True, 0.001, 1)),
        ("{type: rms, gain: plain}", (True, 0.001, 0)),
        ("layer", (False, 1e-5, 0)),
        ("{type: layer, eps: 0.1}", (False, 0.1, 0)),
        ("{eps: null}", (True, 1e-5, 1)),
        ("null", (False, 1e-5, 0)),
    ],
)
def test_merge_rule_is_the_same_in_every_context(context, upper, expected, tmp_path):
    assert load_merged_norm(context, upper, tmp_path) == expected


def test_precedence_rises_from_extends_to_steps(tmp_path):
    write_spec(tmp_path, BASE_TEXT + "ffn: {width: 1}", "base.yaml")
    text = """
extends: base.yaml
ffn: {width: 2}
encoder:
  ffn: {width: 4}
  overrides:
    - layers: [1]
      ffn: {width: 5}
      block: {order: [ffn, ffn: {width: 6}]}
"""
    file = write_spec(tmp_path, text)
    assert find_sublayers(make_plan(load_spec(file)).stack, "ffn")[0].width == 2
    model_plan = make_plan(load_spec(file, ["ffn.width=3"]))
    ffns = (
        find_sublayers(model_plan.stack, "ffn")[:1]
        + find_sublayers(model_plan.encoder, "ffn")
        + find_sublayers(model_plan.encoder, "ffn_2")
    )
    assert [ffn.width for ffn in ffns] == [3, 4, 5, 6]


def test_lists_replace_but_overrides_are_appended():
    assert [
        step.name for step in build_plan("block.order=[ffn]", block={"order": ["attention"]}).stack.layers[0].steps
    ] == ["ffn"]
    base_overrides = [{"layers": [0, 1], "attention": {"window": 3}}]

    def get_windows(change):
        return [
            attention.window
            for attention in find_sublayers(build_plan(change, overrides=base_overrides).stack, "attention")
        ]

    assert get_windows("overrides=[{layers: [-1], attention: {window: 5}}]") == [3, 5]
    assert get_windows("overrides=null") == [None, None]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([0, -1], [0, 4]),
        (2, [2]),
        ({"every": 2}, [0, 2, 4]),
        ({"start": -2}, [3, 4]),
        ({"start": 1, "stop": 9}, [1, 2, 3, 4]),
    ],
)
def test_layer_selectors_follow_python_indexing(layers, expected):
    stack = build_plan(n_layers=5, overrides=[{"layers": layers, "attention": {"window": 3}}]).stack
    assert [index for index, attention in enumerate(find_sublayers(stack, "attention")) if attention.window] == expected


@pytest.mark.parametrize("layers", [[], [2], [-3], {"start": 2}, {"start": 1, "stop": 1}])
def test_empty_or_out_of_range_layer_selector_is_an_error(layers):
    (problem,) = load_problems(BASE | {"overrides": [{"layers": layers, "attention": {"window": 3}}]})
    assert problem.path == ("overrides", 0, "layers")


def test_changes_are_order_independent():
    expected = build_plan(position={"type": "rope", "theta": 500})
    assert (
        build_plan("position.theta=500", "position=rope")
        == build_plan("position=rope", "position.theta=500")
        == expected
    )
    assert build_plan("ffn=null", "ffn.width=8", ffn={"gated": True}) == build_plan(ffn={"width": 8})
    assert make_plan(load_spec(BASE, {"position": "rope", "position.theta": 500})) == expected


def test_an_encoder_inherits_neither_overrides_nor_cross_attention():
    model_plan = build_plan(
        attention={"heads": 4, "window": 3, "softcap": 5},
        position="rope",
        block={"order": ["cross_attention", "attention"]},
        cross_attention={"heads": 2},
        overrides=[{"layers": [0], "attention": {"sinks": True}}],
        encoder={},
    )
    (attention,) = model_plan.encoder.layers[0].trace.find_operations(Attend).values()
    assert (attention.pattern.causal, attention.pattern.window, attention.sinks, attention.softcap) == (
        False,
        None,
        None,
        5,
    )
    cross = model_plan.stack.find_operations(Attend)["layers.1.cross_attention"]
    assert (cross.heads, cross.softcap, cross.pattern.window, cross.rotary) == (2, 5, None, None)
    assert [step.name for step in build_plan(encoder={}).stack.layers[0].steps] == [
        "attention",
        "cross_attention",
        "ffn",
    ]


@pytest.mark.parametrize(
    ("line", "key", "reason"),
    [
        ("position: {type: alibi, theta: 100}", "theta", "under alibi"),
        ("position: {type: rope, scaling: {type: linear, factor: 2, beta_fast: 9}}", "beta_fast", "under linear"),
        ("ffn: {gate_limit: 7}", "gate_limit", "unless the FFN is gated"),
        ("head: {type: pooled, tied: true}", "tied", "in a head of type pooled"),
        ("embedding: {project: first}", "project", "without `width`"),
        ("cross_attention: {bias: false}", "bias", "no use for it"),
        ("overrides: [{layers: [0], attention: {radius: 2}}]", "radius", "use `window`"),
        ("overrides: [{layers: [0], position: none}]", "position", "added to the embedding"),
        ("block: {norm_placement: post, skip_normed: true}", "skip_normed", "without one input norm"),
        ("block: {order: [attention, {ffn: {}, input_norm: shared}]}", "input_norm", "outside a parallel group"),
    ],
)
def test_unused_key_is_an_error_at_its_source_location(line, key, reason, tmp_path):
    file = write_spec(tmp_path, BASE_TEXT + line)
    child = write_spec(tmp_path, "extends: model.yaml\ndropout: 0.1", "child.yaml")
    for source, changes in ((file, []), (file, ["dropout=0.1"]), (child, [])):
        (problem,) = load_problems(source, *changes)
        assert problem.location.file == str(file) and get_text_at_caret(problem).startswith(key)
        assert reason in problem.message


def test_a_change_that_every_step_shadows_is_an_error():
    (problem,) = load_problems("macaron", "ffn.width=64")
    assert (problem.kind, problem.location.file, get_text_at_caret(problem)) == ("unused", "--set", "width=64")


def test_inherited_key_made_unused_by_a_change_is_dropped():
    assert "ffn" not in load_spec("macaron").dump_written_keys()
    assert "input_norm" not in load_spec("parallel", ["block.norm_placement=post"]).to_yaml()
    windowed = BASE | {
        "attention": {"heads": 4, "window": 3},
        "overrides": [{"layers": [0], "attention": {"window": 5}}],
    }
    written = load_spec(windowed, ["causal=false"]).dump_written_keys()
    assert written["attention"] == {"heads": 4} and "overrides" not in written


def test_dropping_unused_rope_does_not_restore_learned_positions():
    for change in ("block.order=[ffn]", "overrides=[{layers: {every: 1}, position: alibi}]"):
        assert make_plan(load_spec("pre-norm", [change])).stack.embedding.position_count is None


def test_partly_shadowed_short_form_counts_as_used():
    order = [{"attention": {"bias": {"qkv": True}}, "branch_scale": {"learned": True}}]
    model_plan = build_plan(attention={"heads": 4, "bias": False}, block={"branch_scale": 0.5, "order": order})
    (branch,) = model_plan.stack.layers[0].branches
    assert (branch.sublayer.bias.qkv, branch.sublayer.bias.out) == (True, False)
    assert (branch.learned_scale_width is not None, branch.scale) == (True, 0.5)


def test_dropping_unused_keys_preserves_the_plan(monkeypatch):
    comparison_count = 0
    for seed in range(120):
        lower, upper = (
            Spec.model_validate(create_random_spec(spec_seed)).dump_written_keys() for spec_seed in (seed, seed + 1000)
        )
        names = ("block", "causal", "overrides", "head", "norm", "ffn")
        written = merge(lower, {name: upper[name] for name in names[seed % 3 :: 3] if name in upper})
        expanded, errors = expand_spec(written)
        if not errors or any(problem.kind != "unused" for problem in errors):
            continue
        spec = Spec.model_validate(_remove_unused_keys(written, {problem.path for problem in errors}))
        pruned_plan = make_plan(spec)
        with monkeypatch.context() as patch:
            patch.setattr(Spec, "expand", lambda _, expanded=expanded: expanded)
            assert make_plan(spec) == pruned_plan, seed
        comparison_count += 1
    assert comparison_count > 20


def test_spec_constructor_applies_the_same_validation():
    with pytest.raises(SpecError, match="theta: has no effect under alibi"):
        Spec(**BASE, position={"type": "alibi", "theta": 100})
    with pytest.raises(SpecError, match="did you mean 'd_model'"):
        Spec(**BASE, hidden_size=32)
    with pytest.raises(SpecError, match=r"blockspec\.load"):
        Spec(extends="pre-norm")
