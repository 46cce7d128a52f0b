import shutil
import subprocess

import pytest

from benchmarks.environments import get_default_root
from tests.consumers.support import (
    TESTS_DIRECTORY,
    assert_runtime_matches_module,
    export_for_example,
    read_doc_example,
    run_json_command,
)

PACKAGES, VERSION = ("onnxruntime-node", "onnxruntime-web"), "1.31.1"
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("package", PACKAGES)]


@pytest.fixture(scope="module")
def node_directory():
    """A directory from which both packages can be imported. Install scripts would only fetch GPU libraries."""
    if not (npm := shutil.which("npm")):
        pytest.skip("Node is not installed")
    directory = get_default_root() / "node"
    if not (directory / "package-lock.json").exists():
        requirements = [f"{package}@{VERSION}" for package in PACKAGES]
        subprocess.run(
            [npm, "install", "--ignore-scripts", "--no-audit", "--prefix", directory, *requirements], check=True
        )
    return directory


def build_node_command(code):
    return ["node", "--input-type=module", "--eval", code]


def test_doc_example_matches_module(node_directory, tmp_path, package):
    expected = export_for_example(tmp_path / "out" / "portable", "portable")
    code = read_doc_example("JavaScript").replace('"onnxruntime-node"', f'"{package}"')
    assert (
        run_json_command(build_node_command(code.replace('"out/', f'"{tmp_path.as_posix()}/out/')), node_directory)
        == expected
    )


@pytest.mark.parametrize("model", range(20))
def test_padded_and_cached_calls_match_the_module(node_directory, tmp_path, package, model):
    assert_runtime_matches_module(
        [*build_node_command((TESTS_DIRECTORY / "replay.mjs").read_text()), package],
        model,
        tmp_path / "out",
        node_directory,
    )
