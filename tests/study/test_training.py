import errno
import json
import math
import os
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

import blockspec
from blockspec import BlockspecError
from blockspec.study import text, training
from blockspec.study.data import BatchSampler, open_corpus
from blockspec.study.recipe import Recipe
from blockspec.study.trainer import Trainer
from tests.study.support import (
    CORPUS_PATH,
    FAST_SETTINGS,
    MASKED_SPEC,
    TINY_SPEC,
    read_directory_files,
    start_cli_process,
    wait_until,
)
from tests.support import compute_relative_error

CLI_OPTIONS = ("--data", CORPUS_PATH, "--batch", 4, "--length", 16, "--with", "eval_tokens=128", "--device", "cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
MIXTURE_SPEC = TINY_SPEC | {"ffn": {"experts": {"count": 4, "active": 1, "renormalize": False, "balance_loss": 0.5}}}


def train_model(model=TINY_SPEC, output=None, **settings):
    return blockspec.train(model, output, **FAST_SETTINGS | {"steps": 6, "device": "cpu"} | settings)


def flatten_weights(model):
    return torch.cat([value.flatten() for value in model.state_dict().values()]).cpu()


def write_spec_file(directory, spec=TINY_SPEC):
    (directory / "tiny.yaml").write_text(yaml.safe_dump(spec))
    return directory / "tiny.yaml"


def test_lr_schedule_warms_up_and_decays():
    def list_lr_factors(**settings):
        return [Recipe(warmup=0.25, decay_to=0.2, **settings).compute_lr_factor(step, 8) for step in (0, 1, 2, 3, 7)]

    assert list_lr_factors(decay="linear") == pytest.approx([0.5, 1, 1, 0.84, 0.2])
    assert list_lr_factors() == pytest.approx([0.5, 1, 1, 0.2 + 0.4 * (1 + math.cos(math.pi / 5)), 0.2])
    assert list_lr_factors(decay="none") == [0.5, 1, 1, 1, 1]


@pytest.mark.parametrize(("spec", "accumulate"), [(TINY_SPEC, 1), (TINY_SPEC, 3), (MASKED_SPEC, 2), (MIXTURE_SPEC, 1)])
def test_training_matches_a_reference_adamw_loop(spec, accumulate):
    settings = {"lr": 0.01, "clip": 0.5, "weight_decay": 0.3, "warmup": 0.5, "accumulate": accumulate}
    spec = spec | {"attention": {"heads": 2, "bias": False}}  # the key bias's gradient is only rounding error
    trained, model, recipe = (
        train_model(spec, seed=3, **settings),
        blockspec.build(spec, seed=3),
        Recipe(**FAST_SETTINGS, **settings),
    )
    sampler = BatchSampler(open_corpus(recipe, 16, 256, not model.plan.stack.causal, {}), recipe, 3)
    groups = [[parameter for parameter in model.parameters() if parameter.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 1, (0.9, 0.95), weight_decay=0.3
    )

    def compute_losses(batch):
        hidden, _, balance_loss = model.features(torch.tensor(batch.inputs))
        return F.cross_entropy(model.output(hidden).flatten(0, 1), torch.tensor(batch.targets).flatten()), balance_loss

    for step in range(6):
        sum(compute_losses(sampler.sample_training_batch(step))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * recipe.compute_lr_factor(step, 6)
        optimizer.step()
        optimizer.zero_grad()
    assert compute_relative_error(flatten_weights(trained.model), flatten_weights(model)) < 1e-5
    assert trained.loss == pytest.approx(
        sum(compute_losses(batch)[0].item() for batch in sampler.iterate_held_out_batches()) / 2, rel=1e-5
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "spec", [TINY_SPEC | {"norm": "rms", "position": "rope", "head": {"tied": True}}, MASKED_SPEC, MIXTURE_SPEC]
)
def test_bf16_loss_is_close_to_fp32_and_weights_stay_fp32(spec, device):
    settings = {"steps": 30, "lr": 0.01, "eval_tokens": 1024, "eval_every": 30}  # masking scores only 15% of tokens
    fp32_result = train_model(spec, **settings)
    bf16_result = train_model(spec, **settings, device=device, precision="bf16" if device == "cpu" else "auto")
    assert bf16_result.precision == "bf16" and flatten_weights(bf16_result.model).dtype == torch.float32
    frequencies = np.array(list(Counter(CORPUS_PATH.read_bytes()).values())) / CORPUS_PATH.stat().st_size
    unigram_entropy, uniform_entropy = -(frequencies * np.log(frequencies)).sum(), math.log(256)
    assert uniform_entropy - fp32_result.loss > 0.8 * (uniform_entropy - unigram_entropy)
    assert bf16_result.loss != fp32_result.loss and bf16_result.loss == pytest.approx(fp32_result.loss, abs=0.05)


@pytest.mark.parametrize("device", DEVICES)
def test_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch, device):
    spec, train_step = TINY_SPEC | {"dropout": 0.2}, Trainer.train_step
    uninterrupted = train_model(spec, device=device)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "train_step", lambda self, index: 1 / 0 if index == 5 else train_step(self, index))
        train_model(spec, tmp_path, save_every=2, device=device)
    monkeypatch.setattr(Trainer, "train_step", lambda self, index: 1 / 0 if index < 4 else train_step(self, index))
    resumed = train_model(spec, tmp_path, device=device)
    tolerance = 0 if device == "cpu" else 1e-4  # the order of GPU reductions is nondeterministic
    assert compute_relative_error(flatten_weights(resumed.model), flatten_weights(uninterrupted.model)) <= tolerance


def test_killed_process_leaves_a_valid_checkpoint_and_resumes_exactly(tmp_path, cli):
    spec, output_directory = write_spec_file(tmp_path, TINY_SPEC | {"dropout": 0.1}), tmp_path / "killed"
    command = ("train", spec, "--steps", 200, *CLI_OPTIONS, "--json", "-o")
    # Saving at every step makes the kill likely to interrupt a save.
    with start_cli_process(*command, output_directory, "--save-every", 1) as process:
        wait_until((output_directory / "blockspec.json").exists, process)
        wait_until((output_directory / ".blockspec-staging" / "model.safetensors").exists, process)
        process.kill()
    assert flatten_weights(blockspec.build(output_directory)).isfinite().all()
    resumed, uninterrupted = cli(*command, output_directory), cli(*command, tmp_path / "whole")
    assert "Resuming from step" in resumed.err
    assert json.loads(resumed.out)["curve"] == json.loads(uninterrupted.out)["curve"]
    assert (
        read_directory_files(output_directory)["model.safetensors"]
        == read_directory_files(tmp_path / "whole")["model.safetensors"]
    )
    assert "finished" in cli(*command, output_directory).err and "optimizer.safetensors" not in read_directory_files(
        output_directory
    )


def test_full_disk_preserves_the_previous_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train_model(TINY_SPEC, tmp_path)
    before = read_directory_files(tmp_path)
    monkeypatch.setattr(training, "write_safetensors", raise_disk_full)
    with pytest.raises(BlockspecError, match="No space left"):
        train_model(TINY_SPEC, tmp_path, lr=0.1, overwrite=True)
    assert read_directory_files(tmp_path) == before


def test_replacing_a_different_run_requires_overwrite(tmp_path):
    train_model(TINY_SPEC, tmp_path)
    with pytest.raises(BlockspecError, match=r"differs in steps, lr; .*--overwrite"):
        train_model(TINY_SPEC, tmp_path, lr=0.1, steps=7)
    assert train_model(TINY_SPEC, tmp_path, steps=7, overwrite=True).history.step == 7


def test_concurrent_run_is_rejected_before_the_first_checkpoint(tmp_path, monkeypatch):
    train_step, errors = Trainer.train_step, []

    def start_second_run(self, index):
        if index == 0 and self.recipe.lr == 0.01:
            with ThreadPoolExecutor(1) as pool:
                errors.append(pool.submit(train_model, TINY_SPEC, tmp_path, lr=0.02).exception())
        return train_step(self, index)

    monkeypatch.setattr(Trainer, "train_step", start_second_run)
    train_model(TINY_SPEC, tmp_path, lr=0.01)
    assert "another blockspec is writing" in str(errors[0])
    assert json.loads((tmp_path / "training.json").read_text())["run"]["lr"] == 0.01


def test_unfinished_run_and_edited_spec_are_not_overwritten(tmp_path, monkeypatch):
    train_step = Trainer.train_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "train_step", lambda self, index: 1 / 0 if index == 3 else train_step(self, index))
        train_model(TINY_SPEC, tmp_path, save_every=2)
    with pytest.raises(BlockspecError, match="unfinished training run"):
        blockspec.save(blockspec.build(tmp_path), tmp_path)
    with (tmp_path / "spec.yaml").open("a") as file:
        file.write("# a comment\n")
    before = read_directory_files(tmp_path)
    with pytest.raises(BlockspecError, match=r"edits to spec\.yaml"):
        train_model(TINY_SPEC, tmp_path)
    assert read_directory_files(tmp_path) == before


def test_save_replaces_a_finished_run_only_with_its_own_module_and_keeps_the_record(tmp_path):
    trained = train_model(TINY_SPEC, tmp_path)
    before = read_directory_files(tmp_path)
    with pytest.raises(BlockspecError, match="holds other weights"):
        blockspec.save(tmp_path / "spec.yaml", tmp_path)
    assert read_directory_files(tmp_path) == before
    trained.model.head.weight.data += 1
    blockspec.save(trained.model, tmp_path)
    assert torch.equal(flatten_weights(blockspec.build(tmp_path)), flatten_weights(trained.model))
    assert read_directory_files(tmp_path)["training.json.1.bak"] == before["training.json"]


def test_results_record_the_digest_of_the_default_text(tmp_path, monkeypatch):
    first_digest = train_model(TINY_SPEC, tmp_path, data="english", steps=1).to_json()["data_digest"]
    assert json.loads((tmp_path / "training.json").read_text())["run"]["data"] == first_digest
    monkeypatch.setattr(text, "load_english_text", CORPUS_PATH.read_text)
    with pytest.raises(BlockspecError, match="differs in data"):
        train_model(TINY_SPEC, tmp_path, data="english", steps=1)
    assert (
        train_model(data="english", steps=1).to_json()["data_digest"]
        == train_model(steps=1).data_digest
        != first_digest
    )


@pytest.mark.parametrize("options", [{"save_every": 2}, {"overwrite": True}])
def test_checkpoint_options_require_an_output_directory(options):
    with pytest.raises(BlockspecError, match="no effect without an output directory"):
        train_model(**options)


@pytest.mark.parametrize("name", ["spec.yaml", "tokenizer.json"])
def test_conflicting_unmanaged_file_is_rejected_before_training(tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("mine")
    monkeypatch.delattr(Trainer, "train_step")
    with pytest.raises(BlockspecError, match=name):
        train_model(TINY_SPEC, tmp_path)
    assert read_directory_files(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("lr", [5, 1e6])
def test_divergence_fails_and_saves_nothing(tmp_path, cli, lr):
    completed = cli(
        "train", write_spec_file(tmp_path), "-o", tmp_path / "out", "--steps", 20, "--lr", lr, *CLI_OPTIONS, "--json"
    )
    assert completed.code == 1 and "diverged" in completed.err and json.loads(completed.out)["loss"] is None
    assert "NaN" not in completed.out and not (tmp_path / "out").exists()


def test_training_from_a_checkpoint_or_module_mutates_neither(tmp_path):
    first = train_model(TINY_SPEC, tmp_path / "first", lr=0.01)
    before, rng_state = flatten_weights(first.model), torch.get_rng_state()
    for model in (tmp_path / "first", first.model):
        second = train_model(model)
        assert second.history.points[0].held_out_loss == first.loss > second.loss
        assert second.model.assets == first.model.assets
    assert torch.equal(flatten_weights(first.model), before) and torch.equal(torch.get_rng_state(), rng_state)


def test_trained_checkpoint_exports_and_generates_its_training_text(tmp_path, cli):
    (tmp_path / "a.txt").write_text("étoile " * 300, encoding="utf-8")
    train_model(TINY_SPEC, tmp_path / "trained", data=tmp_path / "a.txt", steps=80, lr=0.02)
    assert cli("export", tmp_path / "trained", "-o", tmp_path / "graph").code == 0
    assert "étoile" in cli("run", tmp_path / "graph", "--prompt", "toi", "--max-new-tokens", 11).out


def test_two_ranks_under_torchrun_match_a_single_process(tmp_path):
    spec = write_spec_file(tmp_path, MASKED_SPEC | {"attention": {"heads": 2, "bias": False}})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    options = ["--steps=6", "--batch=5", "--length=16", "--with=eval_tokens=96", "--with=accumulate=2", "--device=cpu"]
    options.append(f"--data={CORPUS_PATH}")
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [sys.executable, *launcher, "-m", "blockspec", "train", spec, "-o", tmp_path / "out", *options, "--json"]
    completed = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback)
    assert completed.returncode == 0, completed.stderr
    single_process = train_model(spec, batch=5, eval_tokens=96)
    # Parsing stdout also checks that only one rank printed.
    assert json.loads(completed.stdout)["loss"] == pytest.approx(single_process.loss, rel=1e-5)
    initial_weights = flatten_weights(blockspec.build(spec))
    assert (
        compute_relative_error(
            flatten_weights(blockspec.build(tmp_path / "out")) - initial_weights,
            flatten_weights(single_process.model) - initial_weights,
        )
        < 1e-3
    )


@pytest.mark.slow
def test_recall_task_requires_two_attention_layers():
    spec = TINY_SPEC | {"d_model": 64, "position": "rope", "block": {"order": ["attention"]}}
    settings = {"data": "recall", "length": 36, "batch": 16, "steps": 500, "lr": 3e-3, "eval_tokens": 1024}
    assert train_model(spec, **settings).loss < 1 < train_model(spec | {"n_layers": 1}, **settings).loss


@pytest.mark.slow
def test_compiled_loss_matches_eager_loss():
    spec = TINY_SPEC | {"d_model": 128, "n_layers": 1, "norm": "rms", "position": "rope"}
    assert train_model(spec, batch=32, compile=True).loss == pytest.approx(train_model(spec, batch=32).loss, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["single-block"], "give it a vocab_size"),
        (["pre-norm", "--set", "head=pooled"], "has a pooled head"),
        (["pre-norm", "--set", "encoder={}", "--set", "block=null"], "encoder-decoder"),
        (["pre-norm", "--length", 513], "max_positions is 512"),
        (["pre-norm", "--lr", "nan"], "lr: expected a finite number"),
        (["pre-norm", "--batch", 0], "batch: must be greater"),
        (["pre-norm", "--with", "max_grad_norm=1"], "did you mean 'clip'"),
        (["pre-norm", "--with", "steps=1"], "unknown key"),
        (["pre-norm", "--with", "warmup"], "is not key=value"),
        (["pre-norm", "--with", "clip=1", "--with", "clip=2"], "gives clip twice"),
        (["pre-norm", "--lr", 0.1, "--with", "lr=0.2"], "lr was given twice"),
        (["pre-norm", "--with", "mask_rate=0.3"], "mask_rate has no effect"),
        (["pre-norm", "--with", "token_dtype=int32"], "token_dtype has no effect"),
        (["pre-norm", "--with", "decay=none", "--with", "decay_to=0"], "decay_to has no effect"),
        (["pre-norm", "--data", "recall", "--tokenizer", "gpt2"], "tokenizer has no effect"),
        (["pre-norm", "--init-missing"], "has no weights to keep"),
        (["pre-norm", "--device", "tpu"], "unknown device"),
        (["pre-norm", "--data", "recall", "--length", 8], "a length of 34"),
        (["pre-norm", "--set", "d_model=65536", "--set", "n_layers=100"], "GB"),
        (["pre-norm", "--batch", 400_000, "--set", "n_layers=100"], "GB"),
    ],
)
def test_invalid_arguments_are_rejected(cli, tmp_path, arguments, message):
    completed = cli("train", *arguments, "-o", tmp_path / "out")
    assert completed.code == 2 and message in completed.err and not (tmp_path / "out").exists()
