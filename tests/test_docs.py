"""Each page's examples run in order in one directory, and its links resolve."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"(<!-- not run -->\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def find_examples(page):
    blocks = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [
        (language, code)
        for skipped, language, code in blocks
        if not skipped and language in ("console", "python", "yaml")
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if find_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for language, code in find_examples(page):
        if file := re.match(r"# (\S+\.(yaml|py))\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        for line in re.findall(r"^\$ (.*)", code.replace("\\\n", ""), re.MULTILINE) if language == "console" else ():
            command, _, destination = line.partition(" > ")
            program, *arguments = shlex.split(command, comments=True)
            assert program == "blockspec", line
            result = cli(*arguments)
            assert result.code == 0, f"{line}\n{result.err}"
            if destination:
                Path(destination.split()[0]).write_text(result.out, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                f"{file}#{anchor}"
            )
