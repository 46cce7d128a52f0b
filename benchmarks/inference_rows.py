"""Benchmarks of inference speed and of quantisation error."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.models import Workspace
from benchmarks.texts import LICENCE, InputBuilder, sample_paragraphs
from benchmarks.timing import Call, Result, run_interleaved

MIN_COSINE_SIMILARITY = 1 - 1e-5  # between two fp32 embeddings that differ only by rounding
CHAT_TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TEMPLATES = {"SmolLM2": CHAT_TEMPLATE, "t5": "translate English to German: {}"}
Runs = dict[str, list[tuple[Any, float]]]


def measure_engines(
    workspace: Workspace, engines: Mapping[str, Call], rounds: int, method: str, inputs: list[Any], *arguments: Any
) -> Runs:
    """Return each engine's (result, seconds) for every round, after a warm-up call on `inputs[0]`."""
    for call in engines.values():
        call(method, inputs[:1], *arguments)
    return run_interleaved(
        {tool: partial(call, method, inputs, *arguments) for tool, call in engines.items()}, workspace.rounds or rounds
    )


def compute_medians(runs: Runs, compute_metric: Callable[[Any, float], float]) -> dict[str, float]:
    return {tool: median(compute_metric(*run) for run in tool_runs) for tool, tool_runs in runs.items()}


def compare_with_best_peer(
    label: str, unit: str, values: dict[str, float], goal: float | None, **fields: Any
) -> Result:
    """Return the Result against the best peer. The first entry of `values` is blockspec's."""
    blockspec_tool, *peers = values
    results = [Result(label, unit, values[blockspec_tool], peer, values[peer], goal, **fields) for peer in peers]
    return min(results, key=lambda result: result.ratio or 0)


def compute_min_cosine(runs: Runs) -> float:
    actual, *peer_embeddings = (
        tool_runs[0][0] / np.linalg.norm(tool_runs[0][0], axis=1, keepdims=True) for tool_runs in runs.values()
    )
    return min(float((actual * expected).sum(axis=1).min()) for expected in peer_embeddings)


def have_same_tokens(runs: Runs) -> bool:
    return len({repr(result["tokens"]) for tool_runs in runs.values() for result, _ in tool_runs}) == 1


def benchmark_embedding(
    workspace: Workspace, model: str, goals: dict[str, float], count: int, rounds: int
) -> Iterator[Result]:
    """Embed `count` pre-tokenised batches of 32, in each batch order that is a key of `goals`."""
    with workspace.start_engines(model, ["blockspec", "optimum-O2"]) as engines:
        for order, goal in goals.items() if engines else ():
            batches = InputBuilder(workspace.prepare_checkpoint(model)).build_batches(
                order, max(1, count // 2) if order == "unpadded" else count
            )
            runs = measure_engines(workspace, engines, rounds, "embed_batches", batches)
            non_padding_fraction = np.concatenate([mask.ravel() for _, mask in batches]).mean()
            rates = compute_medians(runs, lambda vectors, seconds: len(vectors) / seconds)
            result_fields = {
                "note": f"{non_padding_fraction:.0%} real tokens",
                "agrees": compute_min_cosine(runs) > MIN_COSINE_SIMILARITY,
            }
            yield compare_with_best_peer(f"Embed, {model} fp32, {order}", "texts/s", rates, goal, **result_fields)


def benchmark_int8_embedding(workspace: Workspace, model: str, goal: float, count: int) -> Iterator[Result]:
    with workspace.start_engines(model, ["blockspec-int8", "sentence-transformers"]) as engines:
        if engines:
            runs = measure_engines(workspace, engines, 3, "embed", sample_paragraphs(count))
            rates = compute_medians(runs, lambda vectors, seconds: len(vectors) / seconds)
            cosine = compute_min_cosine(runs)
            result_fields = {"note": f"least cosine {cosine:.4f}", "agrees": cosine >= 0.99}
            yield compare_with_best_peer(f"`Session.embed`, {model} int8", "texts/s", rates, goal, **result_fields)


def benchmark_generation(
    workspace: Workspace,
    model: str,
    peers: list[str],
    prompt_sets: dict[str, tuple[list[str], float]],
    max_new_tokens: int,
    draft: bool,
) -> Iterator[Result]:
    """Time whole generation calls, including prefill. `prompt_sets` maps a name to (prompts, minimum speedup)."""
    with workspace.start_engines(model, ["blockspec", *peers]) as engines:
        for set_name, (texts, goal) in prompt_sets.items() if engines else ():
            prompts = InputBuilder(workspace.prepare_checkpoint(model)).tokenize_prompts(
                texts, TEMPLATES.get(model, "{}")
            )
            runs = measure_engines(workspace, engines, 3, "generate", prompts, max_new_tokens, draft)
            rates = compute_medians(runs, lambda result, seconds: sum(map(len, result["tokens"])) / seconds)
            result_fields = {"note": "" if draft else "drafting off", "agrees": have_same_tokens(runs)}
            yield compare_with_best_peer(
                f"Generate, {model} fp32, {set_name}", "tokens/s", rates, goal, **result_fields
            )


def benchmark_first_token(workspace: Workspace, model: str, peers: list[str], goal: float) -> Iterator[Result]:
    with workspace.start_engines(model, ["blockspec", *peers]) as engines:
        if engines:
            prompts = InputBuilder(workspace.prepare_checkpoint(model)).tokenize_licence(2)
            runs = measure_engines(workspace, engines, 5, "generate", prompts, 1, False)
            latencies = compute_medians(runs, lambda result, _: 1000 * result["first_token_seconds"])
            yield compare_with_best_peer(
                f"First token after 512, {model} fp32", "ms", latencies, goal, agrees=have_same_tokens(runs)
            )


def compute_decode_rate(result: dict[str, Any], _: float) -> float:
    return float(sum(len(tokens) - 1 for tokens in result["tokens"]) / result["decode_seconds"])


def measure_divergence(workspace: Workspace, model: str, tool: str) -> tuple[float, float]:
    """Return the mean KL divergence from the fp32 model and the top-1 agreement, over four 512-token chunks."""
    chunks = InputBuilder(workspace.prepare_checkpoint(model)).tokenize_licence(4)

    def iterate_log_probs(tool: str) -> Iterator[np.ndarray]:
        with workspace.start_engine(model, tool) as call:
            for chunk in chunks:
                logits = call("compute_logits", chunk)[0].astype(np.float32)
                logits -= logits.max(axis=1, keepdims=True)
                yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def save_reference(directory: Path) -> None:
        directory.mkdir()
        np.save(directory / "log_p.npy", np.stack(list(iterate_log_probs("transformers"))))

    def save_metrics(directory: Path) -> None:
        reference = np.load(
            workspace.get_or_build(f"{model}.reference-{LICENCE.stem}", save_reference) / "log_p.npy", mmap_mode="r"
        )
        pairs = zip(reference, iterate_log_probs(tool), strict=True)
        chunk_metrics = [
            ((np.exp(p) * (p - q)).sum(axis=1).mean(), (p.argmax(1) == q.argmax(1)).mean()) for p, q in pairs
        ]
        directory.mkdir()
        (directory / "figures.json").write_text(json.dumps(np.mean(chunk_metrics, axis=0).tolist()))

    name = f"{workspace.prepare_export(tool, model).name}/divergence-{LICENCE.stem}"  # deleted with the export
    kl, agreement = json.loads((workspace.get_or_build(name, save_metrics) / "figures.json").read_bytes())
    return kl, agreement


def benchmark_quantization(
    workspace: Workspace, model: str, tools: list[str], goals: dict[str, float]
) -> Iterator[Result]:
    """Compare `tools`, which is [blockspec variant, peer].

    `goals` may contain minimum ratios for `first`, `decode`, `size` and `kl`, and the absolute limit `max_kl`.
    """
    (kl, agreement), (peer_kl, peer_agreement) = (measure_divergence(workspace, model, tool) for tool in tools)
    sizes = {
        tool: sum(file.stat().st_size for file in workspace.prepare_export(tool, model).glob("*.onnx*")) / 1e6
        for tool in tools
    }
    with workspace.start_engines(model, tools) as engines:
        if not engines:
            return
        prompts = InputBuilder(workspace.prepare_checkpoint(model)).tokenize_licence(1)
        runs = measure_engines(workspace, engines, 5, "generate", prompts, 64, False)
    name = f"{model} {tools[0].partition('-')[2]}"
    latencies = compute_medians(runs, lambda result, _: 1000 * result["first_token_seconds"])
    yield compare_with_best_peer(f"First token after 512, {name}", "ms", latencies, goals.get("first"))
    rates = compute_medians(runs, compute_decode_rate)
    yield compare_with_best_peer(
        f"Decode after 512, {name}", "tokens/s", rates, goals.get("decode"), note="drafting off"
    )
    yield compare_with_best_peer(f"File size, {name}", "MB", sizes, goals.get("size"))
    note = f"on {LICENCE.name}; top-1 {agreement:.3f} against {peer_agreement:.3f}"
    yield Result(f"KL divergence, {name}", "nats", kl, tools[1], peer_kl, goals.get("kl"), goals.get("max_kl"), note)
