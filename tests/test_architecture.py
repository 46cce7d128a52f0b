"""Packages import only lower layers, and heavy libraries are imported only when needed."""

import ast
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import blockspec

ROOT = Path(__file__).parents[1]
IMPORT_ORDER = [
    *("errors", "formats", "terminal", "atomic_file"),
    *(
        "progress",
        "memory",
        "manifest",
        "atomic_output",
        "display",
        "specs",
        "fields",
        "ops",
        "layers",
        "spec",
        "plan",
        "weights",
        "hub",
        "model",
        "nn",
        "quantize",
    ),
    *("blockspec_onnx", "runtime", "parity", "deploy", "compare", "study", "testing", "cli", "__main__"),
]
SOURCES = [*(ROOT / "blockspec").rglob("*.py"), *(ROOT / "exporters").rglob("*.py")]


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_packages_import_only_lower_layers():
    upward_imports = []
    for path in set(SOURCES) - {ROOT / "blockspec" / "__init__.py"}:
        package = path.relative_to(ROOT).parts[1].removesuffix(".py")
        dependencies = {
            name.removeprefix("blockspec.").partition(".")[0]
            for name in iterate_imports(path)
            if name.startswith("blockspec")
        }
        upward_imports += [
            (path.name, dependency)
            for dependency in dependencies - {"blockspec"}
            if IMPORT_ORDER.index(dependency) > IMPORT_ORDER.index(package)
        ]
    assert upward_imports == []


def test_transformers_is_imported_only_to_build_the_tokenizer():
    importers = [
        path.name for path in SOURCES if any(name.startswith("transformers") for name in iterate_imports(path))
    ]
    assert importers == ["auto_tokenizer.py"]


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {".".join(path.parent.relative_to(ROOT).parts).removeprefix("exporters.") for path in SOURCES}
    assert packages <= set(listed)


def test_every_public_name_exists():
    assert all(getattr(blockspec, name) for name in dir(blockspec))


def list_imported_modules(code, **environment):
    program = f"import os, sys, blockspec\n{code}\nprint(*sys.modules, os.environ.get('ORT_DISABLE_TELEMETRY'))"
    base_environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    return subprocess.check_output(
        [sys.executable, "-c", program], text=True, env=base_environment | environment
    ).split()


def test_lint_and_compare_import_no_heavy_library():
    imported_modules = list_imported_modules(
        "blockspec.lint(blockspec.load('gpt2')); blockspec.compare_models('gpt2', 'parallel')"
    )
    assert not {"torch", "onnx", "onnx_ir", "onnxruntime", "numpy"} & set(imported_modules)


def test_an_unchecked_export_runs_and_verifies_without_torch(tmp_path):
    assert "torch" not in list_imported_modules(f"blockspec.export('pre-norm', {str(tmp_path)!r}, verify=False)")
    blockspec.export("pre-norm", tmp_path)
    directory = repr(str(tmp_path))
    imported_modules = list_imported_modules(
        f"blockspec.Session({directory}).generate([1], 2); assert blockspec.verify({directory}).passed"
    )
    assert not {"torch", "onnx"} & set(imported_modules)


@pytest.mark.parametrize(("environment", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_disabled_by_default(environment, expected):
    stubbed_import = "sys.modules['onnxruntime'] = sys\nimport blockspec.runtime.providers"
    assert list_imported_modules(stubbed_import, **environment)[-1] == expected
