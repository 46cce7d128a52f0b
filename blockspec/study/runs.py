"""A single run of a study, in the form that is pickled and sent to a worker."""

import hashlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from blockspec import __version__
from blockspec.plan import Plan, make_plan
from blockspec.spec import Spec
from blockspec.study.data import Corpus, check_unchanged
from blockspec.study.format_1 import hash_format_1_architecture
from blockspec.study.history import History, build_run_identity, hash_architecture
from blockspec.study.plugins import install_plugins
from blockspec.study.recipe import Recipe
from blockspec.study.resources import choose_device, require_training_memory

_RUN_LOCK = threading.Lock()  # a Dask worker's threads share torch's global random generator


@dataclass(frozen=True)
class Run:
    spec: Spec
    recipe: Recipe
    corpus: Corpus
    steps: int
    seed: int
    device: str
    plugins: bytes  # from `serialize_plugins`

    @cached_property
    def key(self) -> str:
        """A hash of the run's identity: equal for runs that give the same result, regardless of variant name."""
        return self._hash_identity(hash_architecture, __version__)

    @cached_property
    def format_1_key(self) -> str:
        return self._hash_identity(hash_format_1_architecture, "0.1.0")

    def _hash_identity(self, hash_plan: Callable[[Plan], str | None], version: str) -> str:
        plan = make_plan(self.spec)
        identity = build_run_identity(plan, self.corpus, self.recipe, self.steps, self.seed) | {
            "architecture": hash_plan(plan)
        }
        return hashlib.sha256(json.dumps([identity, self.device, version]).encode()).hexdigest()[:24]


def execute_run(run: Run) -> History:
    from blockspec.nn import build
    from blockspec.study.trainer import Trainer

    with _RUN_LOCK:
        install_plugins(run.plugins)
        device = choose_device(run.device)
        require_training_memory(make_plan(run.spec), run.recipe, run.corpus.length, device)
        check_unchanged(run.corpus)
        trainer = Trainer(build(run.spec, seed=run.seed, device=device), run.corpus, run.recipe, run.steps, run.seed)
        for _ in trainer.run():
            pass
        return trainer.history


def resolve_device(name: str) -> str:
    """Return the device type that `name`, which may be `auto`, selects on this machine."""
    return name if name == "cpu" else choose_device(name).type
