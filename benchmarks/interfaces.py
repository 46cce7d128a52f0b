"""Every command and Python entry point, on small input and at ten times the usual size, as a Markdown table.

Command times include process startup. Python calls share one process and exclude imports.
"""

import argparse
import json
import logging
import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import yaml

import blockspec
from benchmarks.timing import print_row, run_process

REPEAT_SECONDS, MAX_REPEATS = 1.0, 5  # fast cases repeat up to these limits and report the median
CLASSIFIER = {"type": "classifier", "labels": 3}


@dataclass
class Inputs:
    """Input sizes, and the files and models that are created from them on first use in the working directory."""

    layers: int  # for cases that initialise weights; typically 12
    described_layers: int  # for cases that only read the spec; typically 32
    models: int
    new_tokens: int
    rows: int
    steps: int
    seeds: int

    def __post_init__(self) -> None:
        self.name_counter = count()

    def write_spec(self, name: str, **changes: Any) -> str:
        Path(f"{name}.yaml").write_text(yaml.safe_dump({"extends": "pre-norm", "max_positions": 2048} | changes))
        return f"{name}.yaml"

    def export_spec(self, name: str, **changes: Any) -> str:
        blockspec.export(self.write_spec(name, **changes), name)
        return name

    @property
    def unique_name(self) -> str:
        return f"new-{next(self.name_counter)}"

    @cached_property
    def described_spec(self) -> str:
        windows = [{"layers": {"every": 2}, "attention": {"window": 64}}]
        return self.write_spec("described", n_layers=self.described_layers, d_model=4096, overrides=windows)

    @cached_property
    def compared_specs(self) -> str:
        return " ".join(
            self.write_spec(f"v{index}", n_layers=12, ffn={"width": 256 + 8 * index}) for index in range(self.models)
        )

    @cached_property
    def model(self) -> str:
        return self.write_spec("model", n_layers=self.layers)

    @cached_property
    def module(self) -> Any:
        return blockspec.build(self.model)

    @cached_property
    def checkpoint(self) -> str:
        blockspec.save(self.module, "checkpoint", format="hf")
        return "checkpoint"

    @cached_property
    def export(self) -> str:
        return self.export_spec("deep", n_layers=self.layers)

    @cached_property
    def decoder(self) -> str:
        return self.export_spec("decoder")

    def create_session(self, **changes: Any) -> Any:
        return blockspec.Session(self.export_spec(self.unique_name, **changes), device="cpu")

    @cached_property
    def ids(self) -> Any:
        return np.random.default_rng(0).integers(0, 256, (self.rows, 64))

    @cached_property
    def tiny_spec(self) -> str:
        return self.write_spec("tiny", n_layers=1, d_model=32)

    @cached_property
    def study(self) -> str:
        variants = {"post": {"block.norm_placement": "post"}}
        study = {"base": self.tiny_spec, "variants": variants, "seeds": self.seeds, "budget": {"steps": 10}}
        Path("study.yaml").write_text(
            yaml.safe_dump(study | {"training": {"batch": 4, "length": 32, "eval_tokens": 128}})
        )
        return "study.yaml"


SIZES = {
    "small": partial(Inputs, layers=4, described_layers=4, models=2, new_tokens=8, rows=1, steps=10, seeds=2),
    "large": partial(
        Inputs, layers=120, described_layers=320, models=20, new_tokens=1280, rows=320, steps=3000, seeds=30
    ),
}
# Command: (the Inputs field that scales, argument template).
COMMANDS = {
    "--help": ("", ""),
    "--version": ("", ""),
    "list": ("", ""),
    "schema": ("", ""),
    "init": ("", "{0.unique_name}"),
    "check": ("described_layers", "{0.described_spec}"),
    "show": ("described_layers", "{0.described_spec}"),
    "show --html page.html": ("described_layers", "{0.described_spec}"),
    "compare": ("models", "{0.compared_specs}"),
    "compare --probe": ("layers", "{0.model} pre-norm"),
    "import": ("layers", "{0.checkpoint} -o {0.unique_name}"),
    "export": ("layers", "{0.model} -o {0.unique_name}"),
    "export --no-verify": ("layers", "{0.model} -o {0.unique_name}"),
    "verify": ("layers", "{0.export}"),
    "run": ("new_tokens", "{0.decoder} --ids 1,2,3 --max-new-tokens {0.new_tokens}"),
    "bench": ("layers", "{0.export}"),
    "train": ("steps", "{0.tiny_spec} -o {0.unique_name} --steps {0.steps} --batch 4 --length 32"),
    "ablate": ("seeds", "{0.study} -o {0.unique_name}"),
}
# API name: (the Inputs field that scales, a function that prepares the call).
CALLS: dict[str, tuple[str, Callable[[Inputs], Callable[[], object]]]] = {
    "load": ("described_layers", lambda inputs: partial(blockspec.load, inputs.described_spec)),
    "Spec": (
        "described_layers",
        lambda inputs: partial(blockspec.Spec, **blockspec.load(inputs.described_spec).dump_written_keys()),
    ),
    "lint": ("described_layers", lambda inputs: partial(blockspec.lint, blockspec.load(inputs.described_spec))),
    "describe": ("described_layers", lambda inputs: partial(blockspec.describe, inputs.described_spec)),
    "compare_models": ("models", lambda inputs: partial(blockspec.compare_models, *inputs.compared_specs.split())),
    "probe": ("layers", lambda inputs: partial(blockspec.probe, inputs.model)),
    "build": ("layers", lambda inputs: partial(blockspec.build, inputs.model)),
    "module()": (
        "rows",
        lambda inputs: partial(blockspec.build("pre-norm").requires_grad_(False), torch.tensor(inputs.ids)),
    ),
    "save": ("layers", lambda inputs: partial(blockspec.save, inputs.module, inputs.unique_name)),
    "export": ("layers", lambda inputs: partial(blockspec.export, inputs.module, inputs.unique_name)),
    "verify": ("layers", lambda inputs: partial(blockspec.verify, inputs.export)),
    "Session": ("layers", lambda inputs: partial(blockspec.Session, inputs.export)),
    "Session.run": ("rows", lambda inputs: partial(inputs.create_session().run, inputs.ids)),
    "Session.generate": (
        "new_tokens",
        lambda inputs: partial(inputs.create_session().generate, [1, 2, 3], inputs.new_tokens),
    ),
    "Session.stream": (
        "new_tokens",
        lambda inputs: partial(list, inputs.create_session().stream([1, 2, 3], inputs.new_tokens)),
    ),
    "Session.embed": ("rows", lambda inputs: partial(inputs.create_session(head="pooled").embed, inputs.ids.tolist())),
    "Session.classify": (
        "rows",
        lambda inputs: partial(inputs.create_session(head=CLASSIFIER).classify, inputs.ids.tolist()),
    ),
    "bench": ("layers", lambda inputs: partial(blockspec.bench, inputs.export)),
    "train": (
        "steps",
        lambda inputs: partial(blockspec.train, inputs.tiny_spec, steps=inputs.steps, batch=4, length=32),
    ),
    "ablate": ("seeds", lambda inputs: partial(blockspec.ablate, inputs.study, inputs.unique_name)),
}


def prepare_command(name: str, arguments: str, inputs: Inputs) -> Callable[[], object]:
    command = [sys.executable, "-m", "blockspec", *shlex.split(f"{name} {arguments.format(inputs)}")]
    return partial(run_process, command, os.environ, Path.cwd())


def measure_median_seconds(prepare: Callable[[], Callable[[], object]]) -> float:
    times: list[float] = []
    loop_start = time.perf_counter()
    while not times or (time.perf_counter() - loop_start < REPEAT_SECONDS and len(times) < MAX_REPEATS):
        call, start = prepare(), time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'blockspec check' or '*export*'"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    logging.getLogger("blockspec").setLevel(logging.ERROR)
    for name in dir(blockspec):
        getattr(blockspec, name)

    cases = {
        f"blockspec {name}": (size, partial(prepare_command, name, text)) for name, (size, text) in COMMANDS.items()
    }
    inputs, records = {size: create_inputs() for size, create_inputs in SIZES.items()}, []
    print_row(["Interface", "Input", "Small", "Ten times the usual"], header=True)
    with TemporaryDirectory() as small, TemporaryDirectory() as large:
        for name, (scaled_field, prepare) in (cases | CALLS).items():
            if not any(fnmatch(name, pattern) for pattern in options.only):
                continue
            times = {}
            for size, directory in {"small": small, "large": large}.items() if scaled_field else [("small", small)]:
                with chdir(directory):
                    times[size] = measure_median_seconds(partial(prepare, inputs[size]))
            sizes = (
                " and ".join(f"{getattr(size_inputs, scaled_field):,}" for size_inputs in inputs.values())
                if scaled_field
                else ""
            )
            cells = [f"{times[size]:.3f} s" if size in times else "" for size in SIZES]
            print_row(
                [f"`{name}`", f"{sizes} {scaled_field.removeprefix('described_').replace('_', ' ')}".strip(), *cells]
            )
            records.append({"interface": name, "seconds": times})
    if options.json:
        options.json.write_text(json.dumps({"format": 1, "results": records}, indent=1))


if __name__ == "__main__":
    main()
