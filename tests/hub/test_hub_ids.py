"""Hub ids, against a mock hub server on the loopback interface."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from blockspec import BlockspecError
from blockspec.hub import open_hub
from tests.hub import tiny

COMMIT, TAG_COMMIT = "ab" * 20, "cd" * 20
IMPORTS = "from concurrent.futures import *; from pathlib import Path; from blockspec.hub import open_hub"


def read_directory_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def hub(tmp_path):
    """Serves `files` as us/tiny's main branch, and `tagged_files` as its tag v1."""
    tiny.create_tiny_model("llama").save_pretrained(tmp_path / "repo", max_shard_size="60KB")
    files, tagged_files, requests = read_directory_files(tmp_path / "repo") | {"pytorch_model.bin": b"x"}, {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            requests.append((path, self.headers["User-Agent"]))
            commit, served = (TAG_COMMIT, tagged_files) if TAG_COMMIT in path or "/v1" in path else (COMMIT, files)
            digests = {name: hashlib.sha1(content).hexdigest() for name, content in served.items()}
            tree = [{"type": "file", "path": name, "size": len(served[name]), "oid": digests[name]} for name in served]
            name, info = path.partition(f"{commit}/")[2], {"id": "us/tiny", "sha": commit}
            body = served.get(name) or json.dumps(tree if "/tree/" in path else info).encode()
            error = "RepoNotFound" if "/us/tiny" not in path else "RevisionNotFound" if "/v2" in path else None
            self.send_response(404 if error else 200)
            headers = {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": digests.get(name, "")}
            for header, value in (headers | ({"X-Error-Code": error} if error else {})).items():
                self.send_header(header, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}

        def run_python(*arguments, **variables):
            requests.clear()
            variables = environment | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | variables
            command = [sys.executable, *arguments]
            return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)

        def evaluate(expression, **variables):
            """Return the printed value, or the last line of the traceback."""
            script = f"{IMPORTS}; print({expression})"
            result = run_python("-c", script, **variables)
            return (result.stdout or result.stderr).splitlines()[-1]

        run = partial(run_python, "-m", "blockspec", "import")
        yield SimpleNamespace(run=run, evaluate=evaluate, requests=requests, files=files, tagged_files=tagged_files)
        server.shutdown()


def test_only_required_files_are_downloaded_and_then_cached(hub):
    assert hub.run("us/tiny", "-o", "spec", "--spec-only").returncode == 0
    assert not any("safetensors" in path for path, _ in hub.requests)

    result = hub.run("us/tiny", "-o", "checkpoint")
    assert (result.returncode, result.stderr) == (0, "")
    assert any(path.endswith(".safetensors") for path, _ in hub.requests)
    assert not any(path.endswith(".bin") or "/us/tiny" not in path for path, _ in hub.requests)
    assert not any("torch" in agent or "agent/" in agent for _, agent in hub.requests)  # the client's telemetry

    assert hub.run("us/tiny", "-o", "checkpoint", "--overwrite").returncode == 0
    assert len(hub.requests) == 1
    assert hub.run("us/tiny", "-o", "checkpoint", "--overwrite", HF_HUB_OFFLINE="1").returncode == 0
    assert hub.requests == []


def test_weights_and_assets_open_concurrently(hub):
    openers = "[(model := open_hub('us/tiny')).open_weights, model.open_assets] * 2"
    assert hub.evaluate(f"all(ThreadPoolExecutor(4).map(lambda opener: opener(), {openers}))") == "True"


def test_unknown_hub_id_is_reported(hub):
    result = hub.run("us/absent", "-o", "out")
    assert result.returncode == 2
    assert "no file, directory or public hub model called 'us/absent'" in result.stderr


def test_revision_and_subfolder(hub, tmp_path):
    tiny.write_tiny_model("gpt2", tmp_path / "tagged/step 1", n_layer=3)
    tiny.write_tiny_model("gpt2", tmp_path / "tagged", n_layer=1)
    hub.tagged_files.update(read_directory_files(tmp_path / "tagged"))
    assert hub.evaluate("'layers.2.ffn.up.weight' in open_hub('us/tiny', 'v1', 'step 1').open_weights()") == "True"
    assert open_hub(tmp_path / "tagged", subfolder="step 1").spec.n_layers == 3
    assert "us/tiny has no revision 'v2'" in hub.evaluate("open_hub('us/tiny', 'v2')")

    (tmp_path / "adapter").mkdir()
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "us/tiny", "revision": "v1"}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(adapter))
    assert hub.evaluate("open_hub(Path('adapter')).spec.n_layers") == "1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subfolder": "../other"}, "relative path"),
        ({"subfolder": "x"}, "no subfolder"),
        ({"revision": "v1"}, "hub id"),
    ],
)
def test_invalid_revision_or_subfolder(options, message, tmp_path):
    with pytest.raises(BlockspecError, match=message):
        open_hub(tmp_path, **options)


def test_uncached_file_is_an_error_offline(hub, tmp_path):
    hub.files["modules.json"] = b"[]"
    load = partial(hub.evaluate, "open_hub('us/tiny').spec.n_layers")
    assert load() == "2"
    cache = tmp_path / "cache/hub/models--us--tiny"
    (cache / "snapshots" / COMMIT / "modules.json").unlink()
    assert "modules.json may exist on the hub but is not cached" in load(HF_HUB_OFFLINE="1")

    shutil.rmtree(cache / "trees")  # as transformers leaves a cache: no listing, but a marker for each absent file
    assert "adapter_config.json may exist" in load(HF_HUB_OFFLINE="1")
    (markers := cache / ".no_exist" / COMMIT).mkdir(parents=True)
    for name in ("adapter_config.json", "modules.json"):
        (markers / name).touch()
    assert load(HF_HUB_OFFLINE="1") == "2"


def test_downloaded_weights_determine_head_tying(hub):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | {"tie_word_embeddings": True}).encode()
    assert hub.run("us/tiny", "-o", "spec", "--spec-only").returncode == 0
    assert not any("safetensors" in path for path, _ in hub.requests)
    assert hub.run("us/tiny", "-o", "checkpoint").returncode == 0
    assert hub.evaluate("open_hub('us/tiny').spec.head.tied") == "False"
