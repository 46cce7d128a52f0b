"""The training loop and evaluation for one model, in a single process or as one rank of a distributed run."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from blockspec.errors import BlockspecError
from blockspec.nn import Transformer
from blockspec.study.data import IGNORE_INDEX, Batch, BatchSampler, Corpus
from blockspec.study.history import EvaluationPoint, History
from blockspec.study.loss import Objective
from blockspec.study.recipe import PRETRAINING_LR, Recipe
from blockspec.study.resources import retain_freed_memory

DIVERGENCE_FACTOR = 1.1  # limit on the final loss, as a multiple of max(initial loss, log(vocab_size))


class Trainer:
    def __init__(
        self, model: Transformer, corpus: Corpus, recipe: Recipe, steps: int, seed: int, distributed: bool = False
    ) -> None:
        self.model, self.recipe, self.steps, self.seed = model, recipe, steps, seed
        self.batches, self.history = BatchSampler(corpus, recipe, seed), History()
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.parameters = dict(model.named_parameters())
        self.device = next(model.parameters()).device
        has_bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.use_bf16 = recipe.precision == "bf16" or (recipe.precision == "auto" and has_bf16)
        self.objective = Objective(model, recipe.compile)
        self.ddp_module = nn.parallel.DistributedDataParallel(self.objective) if distributed else None

        # Only randomly initialized parameters decay, which excludes gains and biases.
        decayed_names = {name for name, parameter in model.plan.parameters.items() if parameter.std}
        parameter_groups = [
            {
                "params": [
                    parameter for name, parameter in self.parameters.items() if (name in decayed_names) == is_decayed
                ],
                "weight_decay": weight_decay,
            }
            for is_decayed, weight_decay in ((True, recipe.weight_decay), (False, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(parameter_groups, betas=(recipe.beta1, recipe.beta2), fused=True)

    def run(self) -> Iterator[int]:
        """Yield after each step, when the weights, optimizer and history are consistent. Stop early on divergence."""
        history, eval_interval = self.history, self.recipe.eval_every or math.ceil(self.steps / 10)
        if not history.points:
            history.points.append(EvaluationPoint(0, None, self.evaluate_loss()))
        max_final_loss = DIVERGENCE_FACTOR * max(
            history.points[0].held_out_loss, math.log(self.model.plan.head.outputs)
        )
        with retain_freed_memory():
            while history.step < self.steps:
                start_time = time.perf_counter()
                loss = self.train_step(history.step)
                history.seconds += time.perf_counter() - start_time
                history.step += 1
                history.recent_loss += loss
                if math.isfinite(loss) and (history.step % eval_interval == 0 or history.step == self.steps):
                    loss = self.evaluate_loss()
                    if math.isfinite(loss):
                        history.add_point(loss)
                if not math.isfinite(loss) or (history.step == self.steps and loss > max_final_loss):
                    history.diverged, history.recent_loss = True, 0.0
                    return
                yield history.step

    def train_step(self, step: int) -> float:
        """Run one optimizer step and return the loss before it. For a non-finite gradient, skip it and return NaN."""
        batch = self.batches.sample_training_batch(step)
        scored_count, micro_batches = int((batch.targets != IGNORE_INDEX).sum()), self.split_micro_batches(batch)
        total_loss = torch.zeros((), dtype=torch.float64, device=self.device)
        self.objective.train()
        with self.seed_dropout(step):
            for index, (inputs, targets) in enumerate(micro_batches):
                skip_sync = self.ddp_module is not None and index < len(micro_batches) - 1
                with self.ddp_module.no_sync() if self.ddp_module and skip_sync else nullcontext():
                    with self.create_autocast_context():
                        summed_loss, balance_loss = (self.ddp_module or self.objective)(inputs, targets)
                    # DDP averages gradients over ranks; each micro-batch is weighted by its fraction of the batch.
                    weighted_loss = summed_loss / scored_count + balance_loss * len(inputs) / len(batch.inputs)
                    (self.world_size * weighted_loss).backward()
                total_loss += summed_loss.detach()
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if is_finite := math.isfinite(norm_value := float(norm)):
            if 0 < self.recipe.clip < norm_value:
                nn.utils.clip_grads_with_norm_(self.parameters.values(), self.recipe.clip, norm, foreach=True)
            for group in self.optimizer.param_groups:
                group["lr"] = (self.recipe.lr or PRETRAINING_LR) * self.recipe.compute_lr_factor(step, self.steps)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return self.sum_over_ranks(total_loss) / scored_count if is_finite else math.nan

    @torch.no_grad()
    def evaluate_loss(self) -> float:
        """Return the held-out loss, in nats per scored token."""
        self.objective.eval()
        total_loss, scored_count = torch.zeros((), dtype=torch.float64, device=self.device), 0
        for batch in self.batches.iterate_held_out_batches():
            scored_count += int((batch.targets != IGNORE_INDEX).sum())
            for inputs, targets in self.split_micro_batches(batch):
                with self.create_autocast_context():
                    total_loss += self.objective(inputs, targets)[0]
        return self.sum_over_ranks(total_loss) / scored_count

    def split_micro_batches(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Split this rank's rows of `batch` into micro-batches of (inputs, targets)."""
        inputs, targets = (torch.tensor(rows[self.rank :: self.world_size], device=self.device) for rows in batch)
        if not (micro_batch_count := min(self.recipe.accumulate, len(inputs))):
            return []
        return list(zip(inputs.tensor_split(micro_batch_count), targets.tensor_split(micro_batch_count), strict=True))

    def sum_over_ranks(self, value: Tensor) -> float:
        if self.ddp_module is not None:
            dist.all_reduce(value)
        return float(value)

    def create_autocast_context(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.use_bf16 else nullcontext()

    @contextmanager
    def seed_dropout(self, step: int) -> Iterator[None]:
        """Seed dropout from the run's seed, `step` and the rank, and restore the generator's state on exit."""
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(int(np.random.default_rng([2, self.seed, step, self.rank]).integers(1 << 62)))
        try:
            with torch.enable_grad():
                yield
        except torch.OutOfMemoryError:
            raise BlockspecError(
                "the GPU ran out of memory; increase accumulate, or decrease batch or length"
            ) from None
        finally:
            generator.set_state(state)

    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return the optimizer's state tensors, keyed by `<parameter name>/<kind>`."""
        state = self.optimizer.state
        return {
            f"{name}/{kind}": tensor
            for name, parameter in self.parameters.items()
            for kind, tensor in state[parameter].items()
        }

    def restore_state(self, optimizer_state: dict[str, Tensor], history: History) -> None:
        self.history = history
        for key, value in optimizer_state.items():
            name, _, kind = key.rpartition("/")
            self.optimizer.state[self.parameters[name]][kind] = value.reshape(()) if kind == "step" else value
