import csv
import io
import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from html import unescape
from xml.etree import ElementTree

import pytest

import blockspec
from blockspec.compare.page import format_csv

SPECIAL_CHARACTER_NAME = "_<b>$\\frac$</b> & [red]{{ 7*7 }} 模型"
SPECIAL_CHARACTER_DESCRIPTION = "</p><script>document.title = 'ran'</script>\x1b[2J"


@pytest.fixture(scope="module")
def special_character_comparison():
    spec = blockspec.load("post-norm", {"name": SPECIAL_CHARACTER_NAME, "description": SPECIAL_CHARACTER_DESCRIPTION})
    return blockspec.compare_models("pre-norm", spec, probe=True, seeds=1)


def test_identical_specs_have_no_differences(cli):
    assert "no difference from pre-norm" in cli("compare", "pre-norm", "pre-norm").out
    first, second = json.loads(cli("compare", "pre-norm", "pre-norm", "--probe", "--seeds", 1, "--json").out)["models"]
    assert (first.pop("name"), second.pop("name")) == ("pre-norm", "pre-norm (2)")
    assert first.pop("probe")["layers"] == second.pop("probe")["layers"]
    assert first == second and second["differences"] == []


def test_duplicate_names_fall_back_to_paths(tmp_path):
    paths = [tmp_path / "a.yaml", tmp_path / "b.yaml"]
    for path in paths:
        path.write_text("{extends: pre-norm, name: same}")
    assert list(blockspec.compare_models(*paths).plans) == [str(path) for path in paths]


def test_costs_share_a_length_that_fits_every_model():
    assert [model_costs.length for model_costs in blockspec.compare_models("gpt2", "pre-norm").costs.values()] == [
        512,
        512,
    ]


def test_csv_values_match_json(cli, tmp_path):
    result = cli("compare", "pre-norm", "macaron", "--set", "n_layers=2", "--json", "--csv", tmp_path / "a.csv")
    models = {model["name"]: model for model in json.loads(result.out)["models"]}
    rows = {row.pop(""): row for row in csv.DictReader(io.StringIO((tmp_path / "a.csv").read_text("utf-8")))}
    assert rows["settings.layers"] == {"pre-norm": "2", "macaron": "2"}
    assert rows["differences.0.topic"] == {"pre-norm": "", "macaron": "block order"}
    for path, row in rows.items():
        for name in (name for name in row if row[name]):
            value = models[name]
            for key in path.split("."):
                value = value[int(key) if isinstance(value, list) else key]
            assert row[name] == str(value)


def test_csv_escapes_formulas():
    text = format_csv([{"=A1": "=1+1", "b": " @x", "c": -1.5, "d": "a,\n=b"}])
    assert list(csv.reader(io.StringIO(text))) == [["'=A1", "b", "c", "d"], ["'=1+1", "' @x", "-1.5", "a,\n=b"]]


@pytest.mark.parametrize("name", ["existing.yaml", "absent/page.html"])
def test_invalid_output_path_is_rejected_without_overwriting(cli, tmp_path, name):
    (tmp_path / "existing.yaml").write_text("extends: pre-norm")
    result = cli("compare", "--html", tmp_path / name, "pre-norm")
    assert (result.code, result.out) == (2, "") and "write" in result.err
    assert (tmp_path / "existing.yaml").read_text() == "extends: pre-norm"


def test_names_are_escaped_in_terminal_and_plots(special_character_comparison):
    text = str(blockspec.describe("pre-norm", changes={"description": SPECIAL_CHARACTER_DESCRIPTION}))
    assert SPECIAL_CHARACTER_NAME in str(special_character_comparison) and "<script>" in text and "\x1b" not in text
    plots = b64decode(unescape(re.findall(r'base64,([^"]+)"', special_character_comparison.to_html())[-1]))
    assert SPECIAL_CHARACTER_NAME in [element.text for element in ElementTree.fromstring(plots).findall(".//{*}text")]


def test_notebook_styles_are_scoped(special_character_comparison):
    for fragment in (special_character_comparison._repr_html_(), blockspec.load("parallel")._repr_html_()):
        assert "<img" in fragment and "<html" not in fragment and "<script" not in fragment
        selectors = re.findall(r"([^{}]+)\{", re.search(r"<style>(.*)</style>", fragment, re.DOTALL)[1])
        assert all(selector.strip().startswith(".blockspec") for group in selectors for selector in group.split(","))


INSPECTOR_HTML = """<meta charset="utf-8"><iframe src="page.html" style="width: %dpx; height: 900px"></iframe><script>
onload = () => {
  const page = frames[0].document;
  document.body.textContent = JSON.stringify({
    title: page.title,
    headings: [...page.querySelectorAll("h3")].map(heading => heading.innerText),
    markup: page.querySelectorAll("script, b").length,
    drawn: [...page.images].map(image => image.naturalWidth > 100 && image.src.startsWith("data:")),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")
@pytest.mark.parametrize("width", [1280, 390])
def test_page_renders_in_browser(special_character_comparison, tmp_path, width):
    (tmp_path / "page.html").write_text(special_character_comparison.to_html(), "utf-8")
    (tmp_path / "inspector.html").write_text(INSPECTOR_HTML % width, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    profile, uri = f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "inspector.html").as_uri()
    dom = subprocess.run(["chromium", *flags.split(), profile, uri], capture_output=True, check=True, timeout=300)
    assert json.loads(unescape(re.search(r"<body>(.*)</body>", dom.stdout.decode(), re.DOTALL)[1])) == {
        "title": f"pre-norm vs {SPECIAL_CHARACTER_NAME}",
        "headings": ["pre-norm", SPECIAL_CHARACTER_NAME],
        "markup": 0,
        "drawn": [True] * 3,
        "overflow": 0,
    }
