import pytest

from benchmarks.environments import get_default_root, prepare_interpreter
from tests.consumers.support import (
    BUILTIN_SPEC_NAMES,
    TESTS_DIRECTORY,
    assert_runtime_matches_module,
    export_for_example,
    read_doc_example,
    run_json_command,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python():
    return prepare_interpreter("openvino", get_default_root())


def test_doc_example_matches_module(python, tmp_path):
    expected = export_for_example(tmp_path / "out" / "portable", "portable")
    assert run_json_command([python, "-c", read_doc_example("OpenVINO")], tmp_path) == expected


@pytest.mark.parametrize("model", [*BUILTIN_SPEC_NAMES, *range(60)])
def test_padded_and_cached_calls_match_the_module(python, tmp_path, model):
    assert_runtime_matches_module([python, TESTS_DIRECTORY / "replay_openvino.py"], model, tmp_path / "out")
