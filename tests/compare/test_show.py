import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

import blockspec
from blockspec.compare import diagram, equations
from blockspec.compare.blocks import format_layer_pattern
from blockspec.model import open_model
from tests.random_specs import create_random_spec
from tests.support import compute_relative_error

WIRINGS = [
    {"norm_placement": placement} | extra
    for placement in ("pre", "post", "sandwich", "output", "deepnorm", "none")
    for extra in ({}, {"skip_scale": 0, "branch_scale": 0.5})
] + [
    {"skip_normed": True, "skip_scale": 2},
    {"order": ["ffn", "attention", {"ffn": {"width": 8}, "branch_scale": {"learned": True, "init": 0.3}}]},
    {"order": [{"parallel": ["attention", "ffn"], "input_norm": "shared"}]},
    {"order": [{"parallel": ["attention", "ffn"], "input_norm": "separate"}], "norm_placement": "sandwich"},
]


@pytest.mark.parametrize("block", WIRINGS, ids=str)
def test_printed_equations_match_module_output(block):
    module = blockspec.build("single-block", changes={"block": block, "d_model": 16, "init": "xavier"})
    x, layer, contexts = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0)), module.layers[0], []
    layer.register_forward_pre_hook(lambda _, arguments: contexts.append(arguments[1]))
    expected = module(x)

    names = {"x": x, "λ": 0.3, "LN": lambda h: F.layer_norm(h, (16,))}
    for branch in layer.plan.branches:
        names[equations.get_symbol(layer.plan, branch)] = lambda h, name=branch.name: layer[name](h, contexts[0], name)
    exec("\n".join(equations.format_wiring(layer.plan)).replace("·", "*"), names)
    assert compute_relative_error(names["x"], expected) < 1e-3  # scales are printed to four digits


@pytest.mark.parametrize("seed", range(48))
def test_every_view_draws_every_sublayer_and_norm(seed):
    description = blockspec.describe(create_random_spec(seed))
    record = json.loads(json.dumps(description.to_json()))
    wiring = " ".join(line for block in record["blocks"] for line in block["wiring"])
    expected = len(re.findall(r"(?:LN|RMS|Attn|FFN|MoE)\d*\(", wiring))
    boxes = "LayerNorm|RMSNorm|Attention|Cross-attention|FFN|Experts"
    labels = [element.text for element in ElementTree.fromstring(description.to_svg()).findall(".//{*}text")]
    assert sum(bool(re.fullmatch(boxes, label)) for label in labels) == expected > 0
    assert len(re.findall(rf'\["(?:{boxes})', description.to_mermaid())) == expected
    assert len(re.findall(rf"\[(?:{boxes})\]", str(description))) == expected
    assert sum(len(block["layers"]) for block in record["blocks"]) == sum(
        len(stack.layers) for stack in description.plan.stacks
    )


def test_terminal_diagram_layout():
    assert diagram.render_text(open_model("parallel", ["block.skip_scale=2"]).plan.stack.layers[0]).splitlines() == [
        "x",
        "├─[LayerNorm]─┬─[Attention]─╮",
        "│             ╰─[FFN]───────┤",
        "× 2                         │",
        "+ <─────────────────────────╯",
        "v",
    ]


@pytest.mark.parametrize(
    ("depth", "layers", "pattern"),
    [(26, {"every": 2}, "(A B)×13"), (7, {"start": 2, "every": 3}, "(A×2 B)×2 A"), (61, {"stop": 3}, "A×3 B×58")],
)
def test_layer_patterns(depth, layers, pattern):
    changes = {"n_layers": depth, "overrides": [{"layers": layers, "attention": {"window": 8}}]}
    assert format_layer_pattern(open_model("pre-norm", changes).plan) == pattern


def test_json_has_the_parameters_and_costs_at_the_given_workload(cli):
    record = json.loads(cli("show", "gpt2", "--json", "--batch", 2, "--length", 100, "--dtype", "fp16").out)
    assert record["parameters"] == 124_439_808
    assert record["kv_cache_bytes"] == 2 * 100 * 12 * 2 * 768 * 2


def test_kernel_fallback_reports_reason(cli):
    assert "falls back" not in cli("show", "pre-norm").out
    assert re.search(r"cuda falls back .* position", cli("show", "pre-norm", "--set", "position=alibi").out)


def test_show_writes_svg_html_and_mermaid(cli, tmp_path):
    result = cli("show", "macaron", "--mermaid", "--svg", tmp_path / "a.svg", "--html", tmp_path / "a.html")
    assert result.out.startswith("flowchart TB")
    assert (tmp_path / "a.svg").read_text("utf-8") == blockspec.describe("macaron").to_svg()
    assert "x = x + 0.5·FFN2(LN(x))" in (tmp_path / "a.html").read_text("utf-8")


def test_show_and_compare_avoid_heavy_imports_and_handle_cp1252_stdout():
    program = (
        "import sys; from blockspec.cli import app; sys.stdout.reconfigure(encoding='cp1252');"
        "app(['show', 'palm-540b'], standalone_mode=False);"
        "app(['compare', 'deepnet-1000', 'gpt2'], standalone_mode=False);"
        "sys.exit(str({'torch', 'onnx', 'numpy', 'matplotlib'} & sys.modules.keys()))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, encoding="utf-8")
    assert result.stderr.strip() == "set()"
    assert "├─" in result.stdout
