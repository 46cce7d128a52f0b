"""The main workflow runs from a pip installation, outside the checkout."""

import os
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import blockspec

ROOT = Path(__file__).parents[1]
PIP_COMMAND = [sys.executable, "-m", "pip", "--quiet"]


def test_version_and_completion(cli):
    assert cli("--version").out == f"blockspec {blockspec.__version__}\n"
    assert "--install-completion" in cli("--help").out


@pytest.mark.slow
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_runs_the_main_workflow(install_method, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if install_method == "wheel":
        subprocess.run([*PIP_COMMAND, "wheel", "--no-deps", "-w", tmp_path, requirement], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {"blockspec/py.typed", "blockspec_onnx/py.typed"} <= set(names)
        assert {name.partition("/")[0] for name in names if "dist-info" not in name} == {"blockspec", "blockspec_onnx"}
    subprocess.run([*PIP_COMMAND, "install", "--no-deps", "--target", tmp_path / "site", requirement], check=True)

    # With -S, the dependencies are found but the editable checkout is not.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])}
    for command in [
        "check gpt2 sandwich-norm",
        "compare pre-norm parallel --html page.html",
        "train sandwich-norm -o trained --steps 2",
        "export trained -o out --quantize int8",
        "run out --prompt Hello --max-new-tokens 4",
    ]:
        subprocess.run(
            [sys.executable, "-S", "-m", "blockspec", *command.split()], check=True, cwd=tmp_path, env=environment
        )
