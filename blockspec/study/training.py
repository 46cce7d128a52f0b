"""`train`: train one model, and write checkpoints from which a later call resumes."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from blockspec.atomic_output import (
    check_output_directory,
    read_manifest,
    reserve_output_directory,
    stage_output_directory,
)
from blockspec.errors import BlockspecError
from blockspec.formats import FORMAT_VERSIONS, require_readable_version
from blockspec.manifest import write_json
from blockspec.model import ModelLike, open_model
from blockspec.model.checkpoint import write_spec_and_assets
from blockspec.model.plugin_defaults import build_manifest_details
from blockspec.model.replacement import OVERWRITE_HINT, get_directory_state, require_no_foreign_model, require_unedited
from blockspec.model.source import OPTIMIZER_FILE, RECORD_FILE, SPEC_FILE, WEIGHTS_FILE
from blockspec.nn import Transformer, build, extract_source
from blockspec.nn.building import get_checkpoint_states, to_torch
from blockspec.plan import Plan
from blockspec.progress import show_progress
from blockspec.spec import Changes
from blockspec.study.data import open_corpus
from blockspec.study.format_1 import hash_format_1_architecture
from blockspec.study.history import History, build_run_identity
from blockspec.study.recipe import (
    DEFAULT_STEPS,
    FINE_TUNING_LR,
    PRETRAINING_LR,
    Recipe,
    is_masked,
    locate_data,
    validate_section,
)
from blockspec.study.resources import choose_device, require_training_memory
from blockspec.study.trainer import Trainer
from blockspec.weights import Tensor, Weights, read_safetensors, write_safetensors

SAVE_INTERVAL_SECONDS = 60

logger = logging.getLogger("blockspec")


@dataclass(frozen=True)
class TrainingResult:
    model: Transformer = field(repr=False)  # in eval mode
    history: History
    output: Path | None
    tokens_per_step: int
    precision: str
    rank: int
    data_digest: str  # SHA-256 of the token ids

    @property
    def loss(self) -> float | None:
        """The final held-out loss, in nats per token; None if the run diverged."""
        return self.history.loss

    @property
    def tokens_per_second(self) -> float:
        return self.history.step * self.tokens_per_step / self.history.seconds

    def __str__(self) -> str:
        name, history = self.model.plan.name, self.history
        if history.diverged:
            return f"{name}: diverged at step {history.step:,}"
        losses = f"held-out loss {history.points[0].held_out_loss:.4f} -> {history.loss:.4f}"
        throughput = f"{history.step:,} steps, at {self.tokens_per_second:,.0f} tokens/s"
        return f"{name}: {losses} in {throughput}" + (f"; the checkpoint is {self.output}" if self.output else "")

    def to_json(self) -> dict[str, Any]:
        history = self.history
        return {
            "format": FORMAT_VERSIONS["training result"],
            "name": self.model.plan.name,
            "checkpoint": None if self.output is None or history.diverged else str(self.output),
            "device": next(self.model.parameters()).device.type,
            "precision": self.precision,
            "data_digest": self.data_digest,
            "steps": history.step,
            "tokens": history.step * self.tokens_per_step,
            "tokens_per_second": self.tokens_per_second,
            "diverged": history.diverged,
            "loss": history.loss,
            "curve": [asdict(point) for point in history.points],
        }


def train(
    model: ModelLike | torch.nn.Module,
    output: str | Path | None = None,
    *,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    device: str = "auto",
    changes: Changes = (),
    init_missing: bool = False,
    save_every: int | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    **settings: Any,
) -> TrainingResult:
    """Train a copy of a causal or masked language model. `settings` are the keys of `Recipe`: data, batch, lr, ...

    A checkpoint is written to `output` every `save_every` steps (default: about once a minute) and at the end.
    Repeating the call resumes from it exactly; a different run replaces it only with `overwrite`. Under torchrun, each
    batch is split across the ranks.
    """
    paths = {name: os.fspath(value) for name, value in settings.items() if isinstance(value, os.PathLike)}
    recipe = validate_section(Recipe, settings | paths)
    for name, value, minimum in (("steps", steps, 1), ("seed", seed, 0), ("save_every", save_every, 1)):
        if value is not None and (not isinstance(value, int) or value < minimum):
            raise BlockspecError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if output is None and (save_every is not None or overwrite):
        raise BlockspecError("save_every and overwrite have no effect without an output directory")
    model = extract_source(model) if isinstance(model, torch.nn.Module) else model
    source = open_model(model, changes, revision=revision, subfolder=subfolder)
    source.check_initialization(None, init_missing)  # `seed` is always used, to sample the batches
    plan, output_directory = source.plan, None if output is None else Path(output).expanduser()
    masked, length = is_masked(plan), recipe.resolve_length([plan])
    lr = recipe.lr or (FINE_TUNING_LR if source.open_weights else PRETRAINING_LR)
    recipe = recipe.model_copy(update={"lr": lr, "data": locate_data(recipe.data)})

    with _open_process_group(device) as (torch_device, rank, world_size), ExitStack() as reservation:
        if output_directory is not None and rank == 0:  # the only rank that writes
            reservation.enter_context(reserve_output_directory(output_directory, "checkpoint"))
            require_no_foreign_model(output_directory)
        if recipe.batch < world_size:
            raise BlockspecError(f"a batch of {recipe.batch} cannot be split across {world_size} ranks")
        require_training_memory(plan, recipe, length, torch_device, world_size)
        corpus = open_corpus(recipe, length, plan.head.outputs, masked, source.open_assets())
        weights = source.resolve_weights(seed, init_missing)
        identity = build_run_identity(plan, corpus, recipe, steps, seed)
        identity["starting weights"] = _hash_weights(weights) if source.open_weights else "seeded"
        history = (
            None if output_directory is None else _load_previous_history(output_directory, plan, identity, overwrite)
        )
        if output_directory is not None and history is not None:
            weights = read_safetensors(output_directory / WEIGHTS_FILE)
        source = replace(source, open_weights=lambda: weights, open_assets=lambda: corpus.assets, directory=None)
        module = build(source, device=torch_device)
        trainer = Trainer(module, corpus, recipe, steps, seed, distributed=world_size > 1)
        if output_directory is not None and history is not None:
            optimizer_state = read_safetensors(output_directory / OPTIMIZER_FILE) if history.step < steps else {}
            trainer.restore_state(
                {name: to_torch(tensor, device=torch_device) for name, tensor in optimizer_state.items()}, history
            )
        if (
            trainer.sum_over_ranks(torch.tensor(trainer.history.step, device=torch_device))
            != world_size * trainer.history.step
        ):
            raise BlockspecError(f"the ranks found different checkpoints; all must see the same {output_directory}")
        if rank == 0:
            _train_main_rank(trainer, output_directory, identity, save_every)
            if output_directory is not None and not trainer.history.diverged:
                get_checkpoint_states(module).add(get_directory_state(output_directory))
        else:
            for _ in trainer.run():
                pass
    precision = "bf16" if trainer.use_bf16 else "fp32"
    return TrainingResult(
        module.eval(), trainer.history, output_directory, recipe.batch * length, precision, rank, corpus.digest
    )


@contextmanager
def _open_process_group(device: str) -> Iterator[tuple[torch.device, int, int]]:
    """Yield this process's device, its rank and the world size. Under torchrun, initialize the process group."""
    owns_process_group = dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized()
    if not owns_process_group and not (dist.is_available() and dist.is_initialized()):
        yield choose_device(device), 0, 1
        return
    torch_device = choose_device(device, int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None)
    if torch_device.type == "cuda":
        torch.cuda.set_device(torch_device)
    if owns_process_group:
        dist.init_process_group("nccl" if torch_device.type == "cuda" and dist.is_nccl_available() else "gloo")
    try:
        yield torch_device, dist.get_rank(), dist.get_world_size()
        dist.barrier()  # no rank returns before the checkpoint is written
    finally:
        if owns_process_group:
            dist.destroy_process_group()


def _train_main_rank(
    trainer: Trainer, output_directory: Path | None, identity: Mapping[str, Any], save_every: int | None
) -> None:
    """Train as rank 0, which also logs progress and saves checkpoints."""
    history = trainer.history
    if history.step == trainer.steps:
        return logger.info("This run is already finished in %s.", output_directory)
    if history.step:
        logger.info("Resuming from step %d of %d.", history.step, trainer.steps)
    if output_directory is not None:
        files = (SPEC_FILE, WEIGHTS_FILE, OPTIMIZER_FILE, RECORD_FILE, *trainer.model.assets)
        check_output_directory(output_directory, "checkpoint", files, size=12 * trainer.model.plan.size)
    next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
    with show_progress(f"Training {trainer.model.plan.name}", trainer.steps - history.step) as advance:
        for step in trainer.run():
            advance(1)
            if (point := history.points[-1]).step == step:
                log_format = "step %d of %d: training loss %.4f, held-out loss %.4f"
                logger.info(log_format, step, trainer.steps, point.train_loss, point.held_out_loss)
            now = time.monotonic()
            if output_directory is not None and (
                step == trainer.steps or (step % save_every == 0 if save_every else now > next_save_time)
            ):
                _save_checkpoint(trainer, output_directory, identity)
                # Limit saving to 5% of the run time.
                next_save_time = time.monotonic() + max(SAVE_INTERVAL_SECONDS, 20 * (time.monotonic() - now))
    if history.diverged:
        logger.warning("Training diverged at step %d, and those weights were not saved. Try a lower lr.", history.step)


def _hash_weights(weights: Weights) -> str:
    digest = hashlib.sha256()
    for tensor in weights.values():
        for chunk in tensor.iterate_chunks():
            digest.update(chunk.tobytes())
    return digest.hexdigest()


def _load_previous_history(
    output_directory: Path, plan: Plan, identity: Mapping[str, Any], overwrite: bool
) -> History | None:
    """Return the history of the run in `output_directory` if it matches `identity`, or else None.

    Raise BlockspecError if it holds any other checkpoint, unless `overwrite` is set.
    """
    manifest = read_manifest(output_directory)
    if manifest is None or manifest["kind"] != "checkpoint":
        return None
    existing_content = "a checkpoint"
    if RECORD_FILE in manifest["files"]:
        try:
            record = json.loads((output_directory / RECORD_FILE).read_bytes())
            require_readable_version("training record", record["format"], output_directory / RECORD_FILE)
            if record["format"] == 1:
                identity = {**identity, "architecture": hash_format_1_architecture(plan)}
            if not (changed_keys := [name for name, value in identity.items() if record["run"].get(name) != value]):
                history = History.from_dict(record["history"])
                if history.step < identity["steps"] and not overwrite:
                    require_unedited(output_directory)
                return history
            existing_content = f"a run that differs in {', '.join(changed_keys)}"
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            existing_content = f"a checkpoint whose {RECORD_FILE} is damaged"
    if overwrite:
        return None
    raise BlockspecError(f"{output_directory} holds {existing_content}; {OVERWRITE_HINT}")


def _to_stored_tensor(value: torch.Tensor) -> Tensor:
    rows = torch.atleast_1d(value)
    return Tensor(tuple(rows.shape), lambda start, stop: rows[start:stop].cpu().numpy())


def _save_checkpoint(trainer: Trainer, output_directory: Path, identity: Mapping[str, Any]) -> None:
    model, is_finished = trainer.model, trainer.history.step == trainer.steps
    size = (4 if is_finished else 12) * model.plan.size
    with stage_output_directory(output_directory, "checkpoint", build_manifest_details(model.spec), size) as staging:
        metadata = {"blockspec": str(FORMAT_VERSIONS["checkpoint"])}
        write_spec_and_assets(staging, model.spec, model.assets)
        write_safetensors(staging / WEIGHTS_FILE, extract_source(model).resolve_weights(), metadata)
        if not is_finished:
            optimizer_state = {name: _to_stored_tensor(value) for name, value in trainer.get_optimizer_state().items()}
            write_safetensors(staging / OPTIMIZER_FILE, optimizer_state, metadata)
        record = {"format": FORMAT_VERSIONS["training record"], "run": identity, "history": asdict(trainer.history)}
        write_json(staging / RECORD_FILE, record)
