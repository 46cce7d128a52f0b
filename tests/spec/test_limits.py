import json

import pytest

from blockspec.errors import BlockspecError
from blockspec.plan import make_plan
from blockspec.spec import load_spec
from tests.spec.support import BASE, BASE_TEXT, build_plan, write_spec


def dump_spec(**keys):
    return json.dumps(BASE | keys)


def build_window_overrides(layers):
    return [{"layers": selector, "attention": {"window": index + 1}} for index, selector in enumerate(layers)]


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{index}: &a{index} [*a{index - 1}, *a{index - 1}]\n" for index in range(1, 60)
)
LIMIT_CASES = {
    "size": (BASE_TEXT + "#" * (1 << 20), "1 MiB"),
    "nesting": ("a: " + "[" * 900, "32 levels"),
    "aliases": (ALIASES, "10,000 values"),
    "aliased labels": ("head: {labels: &a [" + "x," * 9000 + "]}\nb: [*a, *a]", "10,000 values"),
    "values": ("a: [" + "1," * 400_000 + "]", "10,000 values"),
    "digits": (BASE_TEXT + "dropout: " + "1" * 1_000_000 + "x", "expected a number"),
    "unknown keys": ("".join(f"key{index}: 1\n" for index in range(9_000)), "and 170 more"),
    "layers": (dump_spec(n_layers=10_001), "10000"),
    "steps": (dump_spec(block={"order": ["ffn"] * 1001}), "1000"),
    "sublayers": (dump_spec(n_layers=10_000, block={"order": ["attention"] * 1000}), "50,000 sublayers"),
    "branches": (dump_spec(n_layers=1, block={"order": [{"parallel": ["ffn"] * 100}] * 60}), "5,000 sublayers"),
    "overrides": (dump_spec(overrides=build_window_overrides([[0]] * 501)), "500"),
    "variety": (
        dump_spec(n_layers=10_000, overrides=build_window_overrides({"start": index} for index in range(500))),
        "5,000 sublayers",
    ),
    "experts": (dump_spec(n_layers=10_000, ffn={"experts": {"count": 10_000, "active": 1}}), "200,000 experts"),
    "labels": (dump_spec(head={"type": "classifier", "labels": 10**7}), "1,000,000"),
}


@pytest.mark.parametrize("name", LIMIT_CASES)
def test_file_exceeding_a_limit_is_rejected(name, tmp_path):
    text, message = LIMIT_CASES[name]
    with pytest.raises(BlockspecError, match=message):
        load_spec(write_spec(tmp_path, text))


def write_extends_chain(directory, file_count, extra=""):
    write_spec(directory, BASE_TEXT, "1.yaml")
    return [
        write_spec(directory, f"extends: {index - 1}.yaml\n{extra}", f"{index}.yaml")
        for index in range(2, file_count + 1)
    ][-1]


def test_limits_apply_across_an_extends_chain(tmp_path):
    assert make_plan(load_spec(write_extends_chain(tmp_path, 32))) == build_plan()
    with pytest.raises(BlockspecError, match="32 files"):
        load_spec(write_extends_chain(tmp_path, 33))
    with pytest.raises(BlockspecError, match="500 overrides"):
        load_spec(write_extends_chain(tmp_path, 3, f"overrides: {build_window_overrides([[0]] * 300)}"))
    with pytest.raises(BlockspecError, match="10,000 values"):
        load_spec(write_extends_chain(tmp_path, 30, f"overrides: [layers: {[0] * 4000}]"))


def test_large_realistic_specs_are_within_limits(tmp_path):
    assert (
        len(
            load_spec(
                write_spec(tmp_path, dump_spec(head={"type": "classifier", "labels": ["x"] * 20_000}))
            ).head.labels
        )
        == 20_000
    )
    assert len(build_plan(n_layers=10_000).stack.layers) == 10_000
    assert (
        len(
            set(
                build_plan(n_layers=500, overrides=build_window_overrides([index] for index in range(500))).stack.layers
            )
        )
        == 500
    )
    assert build_plan(n_layers=96, ffn={"experts": {"count": 2048, "active": 1}}).size > 96 * 2048 * 8 * 32 * 32
