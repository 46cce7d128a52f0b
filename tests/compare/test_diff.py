import copy
from contextlib import suppress

import pytest

from blockspec import BlockspecError
from blockspec.compare.diff import find_differences
from blockspec.model import open_model
from tests.random_specs import create_random_spec


def diff_changes(before, after, base="pre-norm"):
    return find_differences(open_model(base, before).plan, open_model(base, after).plan)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"attention": {"qk_norm": True, "bias": {"qkv": False}}}, ["drops the QKV bias", "adds QK norm"]),
        ({"block.norm_placement": "post"}, ["norm placement: pre → post", "drops the final norm"]),
        ({"block.norm_placement": "none"}, ["norm placement: pre → none"]),
        ({"attention.kv_heads": 2}, ["KV heads: one per head → 2"]),
        ({"n_layers": 8}, ["layers: 4 → 8"]),
        ({"position": "alibi"}, ["positions: RoPE → ALiBi"]),
        ({"position.theta": 500000}, ["RoPE theta: 10,000 → 500,000"]),
        ({"ffn.experts": {"count": 8, "active": 2}}, ["adds experts (2 of 8)"]),
        ({"overrides": [{"layers": [0, 2], "attention": {"window": 8}}]}, ["adds sliding window (8 in layers 0, 2)"]),
        ({"attention.fused_qkv": False}, ["drops the fused QKV [same function]"]),
        ({"dropout": 0.1}, ["adds dropout (0.1) [affects only training]"]),
    ],
)
def test_differences_name_design_settings(changes, expected):
    assert [str(difference) for difference in diff_changes({}, changes)] == expected


def test_deepnorm_changes_skip_scale_and_initialisation():
    actual = diff_changes({}, {"block.norm_placement": "deepnorm"}, "post-norm")
    assert {difference.topic: difference.changes_function for difference in actual} == {
        "skip scale": True,
        "initialisation": False,
    }


def test_explicit_defaults_are_not_differences():
    explicit_defaults = {
        "name": "other",
        "ffn.width": 512,
        "attention": {"kv_heads": 4, "head_dim": 32},
        "final_norm": True,
        "overrides": [{"layers": [1], "norm": {"type": "layer", "bias": True}}],
    }
    assert diff_changes({}, explicit_defaults) == []


def test_one_pattern_at_two_depths_differs_only_in_depth():
    pattern = {"overrides": [{"layers": {"every": 2}, "attention": {"window": 8}}]}
    assert [difference.topic for difference in diff_changes(pattern, pattern | {"n_layers": 10})] == ["layers"]


def test_change_below_display_precision_is_reported():
    [difference] = diff_changes({"block.skip_scale": 0.5}, {"block.skip_scale": 0.5 + 1e-12})
    assert difference.topic.endswith("skip_scale") and difference.changes_function


def iterate_single_edits(spec, node=None, path=()):
    """Yield (path, edited spec) for each removal of one value from `spec`, and each doubling of one number."""
    node = spec if node is None else node
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        for doubled in (False, True) if type(value) in (int, float) else (False,):
            parent = edited = copy.deepcopy(spec)
            for step in path:
                parent = parent[step]
            if doubled:
                parent[key] *= 2
            else:
                del parent[key]
            yield (*path, key), edited
        if isinstance(value, dict | list):
            yield from iterate_single_edits(spec, value, (*path, key))


@pytest.mark.parametrize("seed", range(40))
def test_every_spec_edit_maps_to_a_design_setting(seed):
    spec, edited_plans = create_random_spec(seed), []
    plan = open_model(spec).plan
    for path, edited in iterate_single_edits(spec):
        with suppress(BlockspecError):
            edited_plans.append((path, open_model(edited).plan))
    assert len(edited_plans) > 5
    for path, other in edited_plans:
        actual = find_differences(plan, other)
        assert bool(actual) == (plan != other), path
        assert not any(
            difference.topic.startswith("plan.") or difference.before == difference.after for difference in actual
        ), path
        if {name: parameter.shape for name, parameter in plan.parameters.items()} != {
            name: parameter.shape for name, parameter in other.parameters.items()
        }:
            assert any(difference.changes_function for difference in actual), path
