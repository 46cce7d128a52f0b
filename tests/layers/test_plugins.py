"""Loading plug-ins, their keys in specs, their errors, and every command on a spec that uses them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml

import blockspec
from blockspec import BlockspecError
from blockspec.layers import Norm, Sublayer, load_plugin, register_norm, register_sublayer
from blockspec.layers.sublayer import BUILTIN_SUBLAYERS, SPEC_KEYS
from blockspec.model import open_model
from blockspec.ops.analysis import find_query_linears
from blockspec.spec.structure import Encoder, Fragment, Override, Step

SPEC = """vocab_size: 256
d_model: 16
n_layers: 2
max_positions: 32
attention: {heads: 2}
norm: {type: dyt, alpha: 0.8}
block:
  order: [attention, {gated_conv: {width: 24}}]
"""
TRAINING = {
    "batch": 4,
    "length": 16,
    "eval_tokens": 64,
    "data": str(Path(__file__).parents[1] / "study" / "corpus.txt"),
}


@pytest.fixture
def spec_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hybrid.yaml").write_text(SPEC)
    return "hybrid.yaml"


def test_reserved_kinds_are_the_specs_keys():
    keys = {name for section in (Fragment, Encoder, Override, Step) for name in section.model_fields}
    assert keys <= {*SPEC_KEYS, *BUILTIN_SUBLAYERS}


@pytest.mark.parametrize("step", ["gated_conv", "{gated_conv: {width: 24}}"])
def test_missing_plugin_is_named(step, spec_file, cli):
    Path(spec_file).write_text(SPEC.replace("{gated_conv: {width: 24}}", step))
    result = cli("check", spec_file)
    assert result.code == 2
    assert all(word in result.err for word in ("gated_conv", "dyt", "--plugin", "hybrid.yaml:8"))


@pytest.mark.parametrize(
    ("old", "new", "location", "message"),
    [
        ("width: 24", "width: 0", ":8:", "greater than or equal to 1"),
        ("width: 24", "widht: 24", ":8:", "did you mean 'width'"),
        ("{width: 24}", "24", ":8:", "takes a mapping"),
        ("gated_conv: {width: 24}", "conv_attention: {}", ":8:", "is required"),
        ("alpha: 0.8", "alpha: high", ":6:", "valid number"),
        ("alpha: 0.8", "gain: none", ":6:", "has no effect in a norm of type dyt"),
        ("type: dyt", "type: rms", ":6:", "has no effect in a norm of type rms"),
        ("block:", "elementwise: {size: 3}\nblock:", ":7:", "has no effect"),
    ],
)
def test_invalid_key_is_located(old, new, location, message, spec_file, plugin_file, cli):
    Path(spec_file).write_text(SPEC.replace(old, new))
    result = cli("check", spec_file, "--plugin", plugin_file)
    assert result.code == 2
    assert f"hybrid.yaml{location}" in result.err and message in result.err


def test_keys_merge_as_built_in_ones_do(spec_file, plugins):
    changes = {"gated_conv.kernel_size": 5, "overrides": [{"layers": [1], "gated_conv": {"kernel_size": 2}}]}
    spec = blockspec.load(spec_file, changes | {"norm.alpha": 0.25})
    state = blockspec.build(spec).state_dict()
    assert [tuple(state[f"layers.{depth}.gated_conv.conv.weight"].shape) for depth in (0, 1)] == [
        (24, 1, 5),
        (24, 1, 2),
    ]
    assert state["final_norm.alpha"].item() == 0.25
    assert blockspec.load(yaml.safe_load(spec.to_yaml())).to_yaml() == spec.to_yaml()


def test_schema_has_the_plugins_keys(plugin_file, cli):
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema", "--plugin", plugin_file).out))
    assert validator.is_valid(yaml.safe_load(SPEC))
    assert validator.is_valid({"block": {"order": ["gated_conv"]}, "gated_conv": {"width": 8}, "norm": "dyt"})
    assert not validator.is_valid(yaml.safe_load(SPEC.replace("width", "widht")))
    assert not validator.is_valid(yaml.safe_load(SPEC.replace("0.8", "high")))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("y = x * ops.linear(x, 'up', 24)", "widths 16 and 24"),
        ("y = ops.linear(x, 'up', 24)", "has width 24, but must have 16"),
        ("y = ops.linear(ops.linear(x, 'up', 8), 'up', 16)", "'up' is used twice"),
        ("y = ops.linear(x, 'up', x.width / 2)", "positive integer"),
        ("y = ops.linear(x, 'norm_in', 16)", "reserved"),
        ("y = ops.attention(x, x, x, 3)", "does not divide into 3"),
        ("y = ops.attention(x, x, ops.attention(x, x, x, 2), 2)", "name of its own"),
        ("y = ops.activate(x, 'swish')", "choose from"),
        ("y = x if x else -x", "cannot branch"),
        ("y = x * (x == 0)", "cannot be compared"),
        ("y = x * (0 != x)", "cannot be compared"),
        ("y = ops.attention(x, x, x, 2, scale=ops.get_parameter('scale', (1,)))", "scale must be a finite number"),
        ("y = ops.attention(x, x, x, 2, softcap=0)", "softcap must be positive"),
        ("y = ops.attention(x, x, x, 2, window=0)", "window must be a positive integer"),
        ("y = ops.attention(x, x, x, 2, chunk=0)", "chunk must be a positive integer"),
        ("y = ops.clip(x, 0, ops.mean(x))", "high must be a finite number"),
        ("y = ops.linear(ops.linear(x, 'a.b', 16), 'a', 16)", "'a' is both a name and the prefix"),
        ("y = ops.linear(ops.linear(x, 'a', 16), 'a.weight', 16)", "'a' is both a name and the prefix"),
        ("y = x.sigmoid()", "AttributeError"),
    ],
)
def test_mistake_in_forward_names_its_line(statement, message, spec_file, cli):
    lines = ["from blockspec.layers import *", "@register_sublayer('gated_conv')", "class Broken(Sublayer):"]
    lines += ["    width: int", "    def forward(self, ops, x):", f"        {statement}", "        return y"]
    Path("broken.py").write_text("\n".join(lines))
    Path(spec_file).write_text(SPEC.replace("{type: dyt, alpha: 0.8}", "rms"))
    result = cli("show", spec_file, "--plugin", "broken.py")
    assert result.code == 2
    assert all(text in result.err for text in ("broken.py:6", statement, message))


@pytest.mark.parametrize(("source", "message"), [("x = 1\nimport missing_package", "bad.py:2"), ("x = (", "bad.py:1")])
def test_plugin_that_fails_to_load_is_located(source, message, tmp_path):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(BlockspecError, match=message):
        load_plugin(tmp_path / "bad.py")


@pytest.mark.parametrize("kind", ["ffn", "norm", "Gated-Conv", "conv_2", "gated_conv"])
def test_unusable_kind_is_refused(kind, plugins):
    with pytest.raises(BlockspecError, match=kind):
        register_sublayer(kind)(
            type("Identity", (Sublayer,), {"forward": lambda self, ops, x: x, "__module__": __name__})
        )


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"__init__": lambda self, d_model: None}, "cannot define __init__"),
        ({"__annotations__": {"gain": float}, "gain": 2.0}, "gain conflicts"),
        ({"__annotations__": {"scope": int}, "scope": 1}, "scope conflicts"),
    ],
)
def test_unusable_class_is_refused(members, message, plugins):
    with pytest.raises(BlockspecError, match=message):
        register_norm("other")(
            type("Other", (Norm,), {"forward": lambda self, ops, x: x, "__module__": __name__} | members)
        )


def test_plugin_imports_a_sibling_that_is_also_loaded_by_path(spec_file, plugin_file, tmp_path):
    Path("package").mkdir()
    Path("package/conv_layers.py").write_text(plugin_file.read_text())
    Path("package/main.py").write_text("import conv_layers")
    options = ["--plugin", "package/main.py", "--plugin", "package/conv_layers.py"]
    subprocess.run([sys.executable, "-m", "blockspec", "check", spec_file, *options], check=True)


def test_reports_distinguish_two_attentions(spec_file, plugins):
    spec = blockspec.load(spec_file, {"attention": None, "block.order": [{"conv_attention": {"heads": 2}}]})
    equations = str(blockspec.describe(spec))
    variables = re.findall(r"^ *([qkv]\d*) = ", equations, re.MULTILINE)
    assert len(variables) == len(set(variables)) >= 6
    assert len(set(re.findall(r"softmax\((q\d*·k\d*)ᵀ", equations))) == 2
    names = find_query_linears(open_model(spec).plan.stack.layers[0].trace)
    assert names == {"conv_attention.q", "conv_attention.k"}  # the second attention's queries are the first's keys


def test_encoder_that_no_plugin_reads_is_refused(spec_file, plugins):
    with pytest.raises(BlockspecError, match="nothing would read the encoder"):
        blockspec.describe(blockspec.load(spec_file, {"encoder": {}}))


def test_entry_point_needs_no_option(spec_file, plugin_file):
    Path("site/conv-1.dist-info").mkdir(parents=True)
    Path("site/conv-1.dist-info/METADATA").write_text("Name: conv\nVersion: 1\n")
    Path("site/conv-1.dist-info/entry_points.txt").write_text("[blockspec.layers]\nconv = conv_layers\n")
    Path("site/conv_layers.py").write_text(plugin_file.read_text())
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["site", os.environ.get("PYTHONPATH", "")])}
    subprocess.run([sys.executable, "-m", "blockspec", "check", spec_file], env=environment, check=True)


def test_reports_show_the_plugins(spec_file, plugin_file, cli):
    output = cli("show", spec_file, "--plugin", plugin_file).out
    assert "x = x + GatedConv(Dyt(x))" in output and "[Dyt]─[GatedConv]" in output
    assert "GatedConv(h) = W_down·(Conv3(W_up·h) ⊙ SiLU(W_gate·h) ⊙ gain)" in output
    assert "Dyt(h) = tanh(h ⊙ alpha) ⊙ weight + bias" in output
    costs = json.loads(cli("show", spec_file, "--json").out)
    assert costs["parameters_by_part"]["gated_conv"] == 2 * 24 * (3 * 16 + 3 + 1)
    Path("wide.yaml").write_text(SPEC.replace("24", "40").replace("0.8", "0.5"))
    comparison = cli("compare", spec_file, "wide.yaml", "--probe", "--seeds", 1, "--html", "page.html").out
    assert "gated_conv width: 24 → 40" in comparison and "norm alpha: 0.8 → 0.5" in comparison


def test_trained_checkpoint_needs_the_plugin_and_then_exports(spec_file, plugin_file, plugins):
    trained = blockspec.train(spec_file, "trained", steps=20, lr=0.02, **TRAINING)
    assert trained.history.loss < trained.history.points[0].held_out_loss - 1
    command = [sys.executable, "-m", "blockspec", "export", "trained", "-o", "graph", "--no-verify"]
    assert "--plugin" in subprocess.run(command, capture_output=True, text=True).stderr
    subprocess.run([*command, "--plugin", plugin_file], check=True)
    assert blockspec.verify("graph", trained.model).passed


@pytest.mark.parametrize("executor", ["processes", "dask"])
def test_workers_get_the_plugin_without_its_file(executor, spec_file, plugin_file):
    Path("copy.py").write_text(plugin_file.read_text())
    load_plugin("copy.py")
    Path("copy.py").unlink()
    variants = {"short": {}, "long": {"gated_conv.kernel_size": 6}}
    study = {
        "base": spec_file,
        "set": {"init.std": 0.5},
        "variants": variants,
        "seeds": 2,
        "budget": {"steps": 2},
        "training": TRAINING,
    }
    if executor == "processes":
        result = blockspec.ablate(study, device="cpu", workers=1, latency=False)
    else:
        from distributed import Client

        with Client(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as client:
            result = blockspec.ablate(study, device="cpu", scheduler=client, latency=False)
    short, long = result.to_json()["variants"]
    assert long["parameters"] - short["parameters"] == 2 * 3 * 24 and long["loss"] != short["loss"]


@pytest.mark.parametrize("writer", ["save", "train"])
@pytest.mark.parametrize(
    ("old", "new", "message", "change"),
    [
        ("heads: int = 2", "heads: int = 4", "conv_attention.heads was 2", "conv_attention.heads=2"),
        ("alpha: float = 0.5", "alpha: float = 2.0", "dyt.alpha was 0.5", "norm.alpha=0.5"),
    ],
)
def test_changed_default_is_refused_by_name(
    writer, old, new, message, change, spec_file, plugin_file, empty_registries
):
    source = plugin_file.read_text().replace("heads: int", "heads: int = 2")
    Path("mine.py").write_text(source)
    load_plugin("mine.py")
    spec = blockspec.load(spec_file, {"attention": None, "norm.alpha": None, "block.order": ["conv_attention"]})
    if writer == "save":
        blockspec.save(spec, "saved")
    else:
        blockspec.train(spec, "saved", steps=1, **TRAINING)
    ids = torch.arange(8)[None]
    expected = blockspec.build("saved")(ids)
    Path("mine.py").write_text(source.replace(old, new))
    load_plugin("mine.py")
    with pytest.raises(BlockspecError, match=message):
        blockspec.build("saved")
    assert torch.equal(blockspec.build("saved", changes=[change])(ids), expected)
