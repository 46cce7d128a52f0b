"""An export's files: `verify` detects any change, and a Session never mixes two exports."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import blockspec
from blockspec import BlockspecError
from blockspec.runtime import engine as engine_module
from blockspec.runtime.export_files import DIGESTS_KEY
from blockspec.runtime.providers import ort
from tests.support import create_random_source

DECODER = {"vocab_size": 64, "d_model": 32, "n_layers": 1, "max_positions": 64, "attention": {"heads": 2}}
DECODER |= {"position": "rope", "head": {"type": "lm", "tied": False}}


def build_classifier(words=("[UNK]", "the", "and", "of"), labels=("negative", "positive")):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    source = create_random_source(DECODER | {"causal": False, "head": {"type": "classifier", "labels": list(labels)}})
    return replace(source, open_assets=lambda: {"tokenizer.json": tokenizer.to_str().encode()})


@pytest.fixture(scope="module")
def classifier_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    blockspec.export(build_classifier(), directory)
    return directory


@pytest.mark.parametrize("name", ["model.onnx.data", "tokenizer.json", "spec.yaml", "parity.json"])
def test_verify_names_a_modified_file(name, classifier_directory, tmp_path, cli):
    directory = shutil.copytree(classifier_directory, tmp_path / "copy")
    content = (directory / name).read_bytes()
    if name == "model.onnx.data":  # in the token table's row 40, which no parity row reads
        content = content[: 40 * 32 * 4] + bytes(4) + content[40 * 32 * 4 + 4 :]
    (directory / name).write_bytes(content if name == "model.onnx.data" else content + b"\n")
    result = cli("verify", directory, "--json")
    assert result.code == 1
    assert json.loads(result.out)["failures"] == [f"{name} has changed since the export: its digest differs"]


def test_every_listed_file_has_a_digest(classifier_directory):
    manifest = json.loads((classifier_directory / "blockspec.json").read_text())
    assert sorted(manifest[DIGESTS_KEY]) == manifest["files"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"words": ("[UNK]", "and", "the", "of")}, "token ids"), ({"labels": ("positive", "negative")}, "labels")],
)
def test_verify_against_a_model_compares_its_tokenizer_and_labels(changes, message, classifier_directory):
    assert blockspec.verify(classifier_directory, build_classifier()).passed
    (failure,) = blockspec.verify(classifier_directory, build_classifier(**changes)).failures
    assert message in failure


def test_session_ignores_unlisted_files(tmp_path):
    blockspec.export(DECODER, tmp_path / "cpu", verify=False)
    blockspec.export(DECODER, tmp_path / "cuda", target="cuda", seed=1, verify=False)
    expected = blockspec.Session(tmp_path / "cpu").generate([1, 2, 3], 8)
    (tmp_path / "cpu" / "generation_config.json").write_text(json.dumps({"eos_token_id": expected[0]}))
    for name in ("decode.onnx", "tensors.json"):
        shutil.copy(tmp_path / "cuda" / name, tmp_path / "cpu")
    assert blockspec.Session(tmp_path / "cpu").generate([1, 2, 3], 8) == expected
    with pytest.raises(BlockspecError, match=r"generation_config\.json"):
        blockspec.export(DECODER, tmp_path / "cpu", verify=False)


@pytest.mark.parametrize("changes", [{}, {"encoder.n_layers": 1}])
def test_open_session_keeps_its_model(changes, tmp_path):
    def export_seed(seed):
        blockspec.export(create_random_source(DECODER, changes, seed), tmp_path / "out", target="cuda", verify=False)
        return blockspec.Session(tmp_path / "out", "cpu")

    expected, session = export_seed(0).generate([1, 2, 3], 10), export_seed(0)
    assert export_seed(1).generate([1, 2, 3], 10) != expected
    shutil.rmtree(tmp_path / "out")
    assert session.generate([1, 2, 3], 10) == expected


def test_export_during_opening_is_refused(tmp_path, monkeypatch):
    blockspec.export(DECODER, tmp_path, target="cuda", verify=False)
    open_graph = engine_module.open_graph

    def open_then_export(*arguments):
        graph = open_graph(*arguments)
        blockspec.export(DECODER, tmp_path, target="cuda", seed=1, verify=False)
        return graph

    monkeypatch.setattr(engine_module, "open_graph", open_then_export)
    with pytest.raises(BlockspecError, match="exported again"):
        blockspec.Session(tmp_path, "cpu")


def test_threads_share_a_cuda_export_whose_graphs_run_on_one_thread(tmp_path, monkeypatch):
    blockspec.export(create_random_source(DECODER), tmp_path, target="cuda", verify=False)
    prompts = [[index + 1] * (index + 1) for index in range(8)]
    expected = [blockspec.Session(tmp_path, "cpu").generate(prompt, 12) for prompt in prompts]
    run_graph, thread_ids = ort.InferenceSession.run_with_iobinding, set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        return run_graph(*arguments)

    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", record_thread)
    session, barrier = blockspec.Session(tmp_path, "cpu"), threading.Barrier(len(prompts))

    def generate_together(prompt):
        barrier.wait()
        return session.generate(prompt, 12)

    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(generate_together, prompts)) == expected
    assert len(thread_ids) == 1
