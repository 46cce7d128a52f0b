"""After any writer failure, the directory holds all the old output or all the new, and keeps unmanaged files."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockspec.atomic_output import (
    COMMITTED_DIRECTORY,
    check_output_directory,
    read_manifest,
    reserve_output_directory,
    stage_output_directory,
)
from blockspec.errors import BlockspecError
from blockspec.manifest import MANIFEST_FILE
from blockspec.memory import require_memory

OLD_FILES, NEW_FILES = (
    dict.fromkeys(("graph", "weights", "dropped"), "old"),
    dict.fromkeys(("graph", "weights", "added"), "new"),
)

# Writes NEW_FILES, but pauses until killed or resumed just before its nth change to the directory.
WRITER_SCRIPT = f"""
import sys
from pathlib import Path
from blockspec.atomic_output import stage_output_directory

def pause_on_event(event, arguments):
    global remaining_events
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and sys.argv[1] in str(arguments[0]):
        if (remaining_events := remaining_events - 1) == 0:
            print("paused", flush=True)
            sys.stdin.read()

remaining_events = int(sys.argv[2])
sys.addaudithook(pause_on_event)
with stage_output_directory(Path(sys.argv[1]), "export") as staging:
    for name, text in {NEW_FILES}.items():
        (staging / name).write_text(text)
"""


def write_output(directory, files, kind="export", **options):
    with stage_output_directory(directory, kind, **options) as staging:
        for name, text in files.items():
            (staging / name).write_text(text)


def read_contents(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if "blockspec" not in path.name}


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def start_writer(directory, pause_index):
    command = [sys.executable, "-c", WRITER_SCRIPT, str(directory), str(pause_index)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_kill_at_any_point_leaves_one_complete_output(tmp_path):
    outcomes = []
    for pause_index in itertools.count(1):
        write_output(directory := tmp_path / f"out{pause_index}", OLD_FILES)
        (directory / "notes").write_text("user-data")
        with start_writer(directory, pause_index) as process:
            if not process.stdout.readline():
                assert process.wait() == 0
                break
            process.kill()
        assert not {"old", "new"} <= set(read_contents(directory).values()), "another program could load a mixture"
        shutil.copytree(directory, rewritten := tmp_path / f"again{pause_index}")
        write_output(rewritten, OLD_FILES)
        assert list_names(rewritten) == {*OLD_FILES, "notes", MANIFEST_FILE}

        files = read_manifest(directory)["files"]
        outcomes.append("added" in files)
        assert read_contents(directory) == (NEW_FILES if outcomes[-1] else OLD_FILES) | {"notes": "user-data"}
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 5 and outcomes.count(True) > 5


def test_second_writer_is_rejected_and_reader_sees_the_old_output(tmp_path):
    write_output(tmp_path, OLD_FILES)
    with stage_output_directory(tmp_path, "export") as staging:
        (staging / "graph").write_text("first")
        second = subprocess.run(
            [sys.executable, "-c", WRITER_SCRIPT, str(tmp_path), "0"], capture_output=True, text=True
        )
        assert "another blockspec is writing" in second.stderr
        assert read_manifest(tmp_path)["files"] == sorted(OLD_FILES) and read_contents(tmp_path) == OLD_FILES
    assert read_contents(tmp_path) == {"graph": "first"}


@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [(OSError(errno.ENOSPC, "No space left on device"), BlockspecError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failure_leaves_the_directory_unchanged(failure, expected_error, tmp_path):
    write_output(tmp_path / "old", OLD_FILES)
    for directory in (tmp_path / "old", tmp_path / "new" / "nested"):
        with pytest.raises(expected_error), stage_output_directory(directory, "export") as staging:
            (staging / "graph").write_text("half")
            raise failure
    assert list_names(tmp_path) == {"old"} and list_names(tmp_path / "old") == {*OLD_FILES, MANIFEST_FILE}
    assert read_contents(tmp_path / "old") == OLD_FILES


def test_os_write_error_preserves_the_old_output(tmp_path):
    pytest.importorskip("resource")
    write_output(tmp_path, OLD_FILES)
    # A limit of 20 bytes is too small for a manifest.
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))" + WRITER_SCRIPT
    result = subprocess.run([sys.executable, "-B", "-c", script, str(tmp_path), "0"], capture_output=True, text=True)
    assert "BlockspecError: cannot write to" in result.stderr
    assert read_contents(tmp_path) == OLD_FILES and list_names(tmp_path) == {*OLD_FILES, MANIFEST_FILE}


def test_reserved_directory_accepts_writes_only_from_its_holder(tmp_path):
    with reserve_output_directory(tmp_path, "export"), ThreadPoolExecutor(1) as pool:
        for files in (OLD_FILES, NEW_FILES):
            write_output(tmp_path, files)
            assert "another blockspec" in str(pool.submit(write_output, tmp_path, OLD_FILES).exception())
        with (
            stage_output_directory(tmp_path, "export") as staging,
            pytest.raises(BlockspecError, match="another blockspec"),
        ):
            (staging / "graph").write_text("outer")
            write_output(tmp_path, OLD_FILES)
    assert read_contents(tmp_path) == {"graph": "outer"} and list_names(tmp_path) == {"graph", MANIFEST_FILE}


@pytest.mark.skipif(sys.platform == "win32", reason="directories cannot be flushed")
def test_new_files_are_flushed_before_old_ones_move_and_the_directory_afterwards(tmp_path, monkeypatch):
    write_output(tmp_path, OLD_FILES)
    calls = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: calls.append((os.fstat(descriptor).st_ino, read_contents(tmp_path)))
    )
    write_output(tmp_path, NEW_FILES)
    assert all(((tmp_path / name).stat().st_ino, OLD_FILES) in calls for name in (*NEW_FILES, MANIFEST_FILE))
    assert calls[-1] == (tmp_path.stat().st_ino, NEW_FILES)


def test_an_edited_file_is_kept_as_a_backup(tmp_path, caplog):
    files = {"spec.yaml": "generated", "other.json": "generated"}
    write_output(tmp_path, files)
    for edit in ("first edit", "second edit"):
        (tmp_path / "spec.yaml").write_text(edit)
        write_output(tmp_path, files)
    assert read_contents(tmp_path) == files | {"spec.yaml.1.bak": "first edit", "spec.yaml.2.bak": "second edit"}
    assert "spec.yaml.2.bak" in caplog.text


def test_insufficient_disk_or_memory_is_reported_up_front(tmp_path):
    with (
        pytest.raises(BlockspecError, match=r"needs 1,000,000,000\.0 GB"),
        stage_output_directory(tmp_path, "export", size=10**18),
    ):
        pytest.fail("the work began")
    with pytest.raises(BlockspecError, match=r"this needs 1,000,000\.0 GB of memory"):
        require_memory(10**15, "this")


def test_unmanaged_files_are_never_replaced(tmp_path):
    write_output(tmp_path, OLD_FILES)
    (tmp_path / "added").write_text("user-data")
    for attempt in (
        lambda: write_output(tmp_path, NEW_FILES),
        lambda: check_output_directory(tmp_path, "export", NEW_FILES),
    ):
        with pytest.raises(BlockspecError, match="added, which blockspec did not write"):
            attempt()
    with pytest.raises(BlockspecError, match="holds a blockspec export"):
        write_output(tmp_path, OLD_FILES, "checkpoint")
    with pytest.raises(BlockspecError, match="is a file"):
        write_output(tmp_path / "added", NEW_FILES)
    assert read_contents(tmp_path) == OLD_FILES | {"added": "user-data"}


def test_directory_replacing_a_managed_file_is_unmanaged(tmp_path):
    write_output(tmp_path, OLD_FILES)
    (tmp_path / "dropped").unlink()
    (tmp_path / "dropped").mkdir()
    with pytest.raises(BlockspecError, match="dropped, which"):
        write_output(tmp_path, OLD_FILES)
    write_output(tmp_path, NEW_FILES, details={"target": "cpu"})
    assert (tmp_path / "dropped").is_dir() and read_manifest(tmp_path)["target"] == "cpu"


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        *(
            json.dumps({"format": version, "kind": "export", "files": files})
            for version, files in ((1, ["../user-data"]), (1, [""]), (1, "a"), (3, []))
        ),
    ],
)
def test_invalid_manifest_is_rejected(text, tmp_path):
    (tmp_path / "user-data").write_text("user-data")
    (directory := tmp_path / "out").mkdir()
    (directory / MANIFEST_FILE).write_text(text)
    with pytest.raises(BlockspecError, match=MANIFEST_FILE):
        write_output(directory, NEW_FILES)
    assert (tmp_path / "user-data").exists() and (directory / MANIFEST_FILE).read_text() == text


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_recovery_does_not_follow_a_symlink(tmp_path):
    write_output(tmp_path / "other", OLD_FILES)
    (directory := tmp_path / "out").mkdir()
    (directory / COMMITTED_DIRECTORY).symlink_to(tmp_path / "other")
    with pytest.raises(BlockspecError, match="remove it"):
        read_manifest(directory)
    assert read_contents(tmp_path / "other") == OLD_FILES
