"""A study's output directory: every finished run, and the latest complete result."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from blockspec.atomic_output import check_output_directory, stage_output_directory
from blockspec.errors import BlockspecError
from blockspec.formats import FORMAT_VERSIONS
from blockspec.manifest import write_json
from blockspec.study.history import History

RUNS_FILE, RESULT_FILE = "runs.json", "result.json"


def open_store(output_directory: Path) -> dict[str, History]:
    """Check that `output_directory` can be written, and return its finished runs by key."""
    check_output_directory(output_directory, "study", (RUNS_FILE, RESULT_FILE))
    return _read_runs(output_directory / RUNS_FILE)


def update_store(output_directory: Path, runs: Mapping[str, History], result: Mapping[str, Any] | None = None) -> None:
    """Add `runs` to `output_directory`. The stored result is replaced only if `result` is given."""
    with stage_output_directory(output_directory, "study") as staging:
        all_runs = {key: asdict(run) for key, run in (_read_runs(output_directory / RUNS_FILE) | dict(runs)).items()}
        write_json(staging / RUNS_FILE, {"format": FORMAT_VERSIONS["study"], "runs": all_runs})
        if result is not None:
            write_json(staging / RESULT_FILE, result)
        elif (output_directory / RESULT_FILE).is_file():
            shutil.copyfile(output_directory / RESULT_FILE, staging / RESULT_FILE)


def _read_runs(path: Path) -> dict[str, History]:
    try:
        runs = json.loads(path.read_bytes())["runs"] if path.exists() else {}
        return {key: History.from_dict(run) for key, run in runs.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BlockspecError(f"{path} is damaged ({error}); delete it to restart the study") from None
