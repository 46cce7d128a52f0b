"""Benchmark a training step against transformers and x-transformers.

    python benchmarks/training.py --peers .venv-peers/genai/bin/python

All train the same Llama-style model in fp32, with fused AdamW and clipping. Each runs in a separate process, with
interleaved steps. Memory is the peak resident size, as Linux and macOS report it. The peers' interpreter needs
torch, transformers and x-transformers.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

LAYERS, WIDTH, HEADS, FFN_WIDTH, BATCH, LENGTH = 6, 256, 4, 688, 8, 256
WARM_UP_STEPS = 2
PEERS = ("transformers", "x-transformers")
BLOCKSPEC_BACKENDS = ("blockspec", "blockspec-mkl", "blockspec-compiled")  # -mkl uses the peers' matmul kernels

Backend = tuple[Callable[[], object], int, int]  # (step function, parameter count, peak bytes after imports)


def get_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def create_blockspec_backend(name: str, vocab_size: int) -> Backend:
    import numpy as np
    import torch
    import torch._dynamo  # every optimizer imports it

    import blockspec
    from blockspec.study.data import Corpus
    from blockspec.study.recipe import Recipe
    from blockspec.study.trainer import Trainer

    import_bytes = get_peak_bytes()
    torch.backends.mkldnn.enabled = name != "blockspec-mkl"
    spec = {"vocab_size": vocab_size, "d_model": WIDTH, "n_layers": LAYERS, "position": "rope", "norm": "rms"}
    ffn = {"width": FFN_WIDTH, "activation": "silu", "gated": True, "bias": False}
    model = blockspec.build(spec | {"attention": {"heads": HEADS, "bias": False}, "ffn": ffn})
    corpus = Corpus(np.random.default_rng(0).integers(0, vocab_size, 1 << 18), "", LENGTH, vocab_size, None, {})
    recipe = Recipe(batch=BATCH, warmup=0, decay="none", eval_tokens=LENGTH, compile=name == "blockspec-compiled")
    return Trainer(model, corpus, recipe, steps=10**6, seed=0).run().__next__, model.plan.size, import_bytes


def create_peer_backend(name: str, vocab_size: int) -> Backend:
    import torch
    import torch._dynamo

    if name == "transformers":
        from transformers import LlamaConfig, LlamaForCausalLM

        import_bytes = get_peak_bytes()
        sizes = {"hidden_size": WIDTH, "intermediate_size": FFN_WIDTH, "num_hidden_layers": LAYERS}
        model = LlamaForCausalLM(
            LlamaConfig(vocab_size=vocab_size, num_attention_heads=HEADS, use_cache=False, **sizes)
        )
    else:
        from x_transformers import Decoder, TransformerWrapper

        import_bytes = get_peak_bytes()
        head_dim = WIDTH // HEADS
        attention = {"attn_dim_head": head_dim, "attn_flash": True, "rotary_pos_emb": True, "rotary_emb_dim": head_dim}
        ffn = {"ff_mult": FFN_WIDTH / WIDTH, "ff_glu": True, "ff_swish": True, "ff_no_bias": True}
        layers = Decoder(dim=WIDTH, depth=LAYERS, heads=HEADS, use_rmsnorm=True, **attention, **ffn)
        model = TransformerWrapper(num_tokens=vocab_size, max_seq_len=LENGTH, attn_layers=layers)
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.bias = None  # the gate keeps its bias despite ff_no_bias
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)

    def compute_loss(ids: Any) -> Any:
        if name == "transformers":
            return model(ids[:, :-1], labels=ids[:, :-1]).loss
        return torch.nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    def run_step() -> None:
        compute_loss(torch.randint(vocab_size, (BATCH, LENGTH + 1))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step, sum(parameter.numel() for parameter in model.parameters()), import_bytes


def serve(name: str, vocab_size: int) -> None:
    """Run one training step for each line on stdin, and print its measurements as JSON."""
    create_backend = create_blockspec_backend if name in BLOCKSPEC_BACKENDS else create_peer_backend
    run_step, parameter_count, import_bytes = create_backend(name, vocab_size)
    for _ in sys.stdin:
        start = time.perf_counter()
        run_step()
        seconds, peak = time.perf_counter() - start, get_peak_bytes()
        memory = {"peak": peak, "added": peak - import_bytes}
        print(json.dumps({"seconds": seconds, "parameters": parameter_count, **memory}), flush=True)


def measure_backends(interpreters: dict[str, str], vocab_size: int, rounds: int) -> dict[str, list[dict[str, float]]]:
    reports: dict[str, list[dict[str, float]]] = {name: [] for name in interpreters}
    with ExitStack() as stack:
        processes = {}
        for name, python in interpreters.items():
            command = [python, __file__, "--serve", name, "--vocab", str(vocab_size)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes[name] = stack.enter_context(process)
        for _ in range(WARM_UP_STEPS + rounds):
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                if not (line := process.stdout and process.stdout.readline()):
                    sys.exit(f"{name} failed")
                reports[name].append(json.loads(line))
    return {name: steps[WARM_UP_STEPS:] for name, steps in reports.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", default=".venv-peers/genai/bin/python", metavar="PYTHON")
    parser.add_argument("--vocab", type=int, nargs="+", default=[256, 32_000])
    parser.add_argument("--ours", choices=BLOCKSPEC_BACKENDS, nargs="+", default=BLOCKSPEC_BACKENDS[:2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.vocab[0])

    interpreters = dict.fromkeys(options.ours, sys.executable) | dict.fromkeys(PEERS, options.peers)
    print("| Vocabulary | Trainer | Tokens/s (range) | Against the faster peer | Peak memory | Less imports |")
    print("|---|---|---|---|---|---|")
    for vocab_size in options.vocab:
        reports = measure_backends(interpreters, vocab_size, options.rounds)
        if len({steps[-1]["parameters"] for steps in reports.values()}) > 1:
            sys.exit(
                f"the models differ in size: { ({name: steps[-1]['parameters'] for name, steps in reports.items()}) }"
            )
        rates = {name: [BATCH * LENGTH / step["seconds"] for step in steps] for name, steps in reports.items()}
        best = max(statistics.median(rates[name]) for name in PEERS)
        for name, rate in rates.items():
            median, last = statistics.median(rate), reports[name][-1]
            speed = f"{median:,.0f} ({min(rate):,.0f}–{max(rate):,.0f}) | {median / best:.2f}x"
            memory = f"{last['peak'] / 1e6:,.0f} MB | {last['added'] / 1e6:,.0f} MB"
            print(f"| {vocab_size:,} | {name} | {speed} | {memory} |")


if __name__ == "__main__":
    main()
