"""Benchmark blockspec against other exporters and runtimes, as a Markdown table. See benchmarks/README.md."""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import psutil

from benchmarks.environments import get_default_root
from benchmarks.export_rows import (
    benchmark_export,
    benchmark_export_depth,
    benchmark_large_export,
    benchmark_large_quantization,
)
from benchmarks.inference_rows import (
    benchmark_embedding,
    benchmark_first_token,
    benchmark_generation,
    benchmark_int8_embedding,
    benchmark_quantization,
)
from benchmarks.models import ROOT, Workspace
from benchmarks.texts import EDITING, OPEN_ENDED
from benchmarks.timing import Result, print_row

Row = Callable[[Workspace], Iterator[Result]]

# The peers for each additional generative model. genai's builder supports none, and optimum lacks Mixtral.
PEERS_BY_MODEL = {
    "gpt2": ["mobius-genai", "optimum-O2"],
    "pythia": ["mobius-genai", "optimum"],
    "t5": ["optimum-O2"],
    "mixtral": ["mobius-genai"],
}
OPT_IN_ROWS = {"export-7b"}  # excluded from patterns: slower than all other rows combined
INT8_GOALS = {"first": 2, "decode": 0.9, "max_kl": 0.01}
INT4_GOALS = {"first": 1.0, "decode": 1, "size": 1, "kl": 2}
ROWS: dict[str, Row] = {
    "export": partial(
        benchmark_export, model="SmolLM2", peers=["genai", "mobius"], goals={"blockspec": 3, "blockspec-checked": 1}
    ),
    "export-1b": benchmark_large_export,
    "embed": partial(
        benchmark_embedding, model="MiniLM", goals={"arriving": 2.6, "sorted": 1.5, "unpadded": 1}, count=5, rounds=5
    ),
    "embed-int8": partial(benchmark_int8_embedding, model="MiniLM", goal=2.5, count=512),
    "generate": partial(
        benchmark_generation,
        model="SmolLM2",
        peers=["genai"],
        prompt_sets={"open-ended": (OPEN_ENDED, 1.1), "editing": (EDITING, 2.5)},
        max_new_tokens=96,
        draft=True,
    ),
    "first-token": partial(benchmark_first_token, model="SmolLM2", peers=["genai"], goal=1.05),
    "int8": partial(benchmark_quantization, model="SmolLM2", tools=["blockspec-int8", "genai-int8"], goals=INT8_GOALS),
    "int4": partial(benchmark_quantization, model="SmolLM2", tools=["blockspec-int4", "genai-int4"], goals=INT4_GOALS),
    "int4-mixed": partial(
        benchmark_quantization,
        model="SmolLM2",
        tools=["blockspec-int4-5", "genai-int4-k_quant_mixed"],
        goals=INT4_GOALS,
    ),
    "export-depth": partial(benchmark_export_depth, name="deepnet-1000", settings=[]),
    "export-depth-narrow": partial(
        benchmark_export_depth, name="a narrow deepnet-1000", settings=["d_model=32", "ffn.width=32"]
    ),
    "export-7b": partial(benchmark_large_quantization, memory_limit=16_000),
    "bert-export": partial(benchmark_export, model="bert", peers=["mobius"], goals={"blockspec": 1}, rounds=2),
    "bert-embed": partial(benchmark_embedding, model="bert", goals={"arriving": 1, "unpadded": 1}, count=1, rounds=5),
    "bert-embed-int8": partial(benchmark_int8_embedding, model="bert", goal=1, count=96),
}
for name, peers in PEERS_BY_MODEL.items():
    ROWS[f"{name}-export"] = partial(benchmark_export, model=name, peers=["mobius"], goals={"blockspec": 1}, rounds=2)
    # These models generate repetitive text, which would overstate the gain from speculative decoding.
    ROWS[f"{name}-generate"] = partial(
        benchmark_generation,
        model=name,
        peers=peers,
        prompt_sets={"open-ended": (OPEN_ENDED[:2], 1)},
        max_new_tokens=64,
        draft=False,
    )
    ROWS[f"{name}-first-token"] = partial(benchmark_first_token, model=name, peers=peers, goal=1)
    for precision, goals in {"int8": INT8_GOALS | {"first": 1}, "int4": INT4_GOALS | {"kl": 1}}.items():
        tools = [f"blockspec-{precision}", f"{peers[0]}+{precision}"]
        ROWS[f"{name}-{precision}"] = partial(benchmark_quantization, model=name, tools=tools, goals=goals)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="ROW", help=f"or patterns, of: {', '.join(ROWS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--peers", type=Path, default=get_default_root(), metavar="DIR", help="the peers' environments")
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "bench", metavar="DIR", help="caches built models")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(), help="default: every core")
    parser.add_argument("--rounds", type=int, help="overrides each row's round count")
    parser.add_argument("--prepare", action="store_true", help="install and build, but time nothing")
    parser.add_argument("--reuse", action="store_true", help="keep blockspec's exports even if the code has changed")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.only if not any(fnmatch(name, pattern) for name in ROWS)]:
        parser.error(f"no row matches {unknown[0]}; choose from {', '.join(ROWS)}")
    options.work.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(
        options.work.resolve(), options.peers, options.threads, options.rounds, options.prepare, options.reuse
    )

    print_row(["Work", "blockspec", "Best peer", "Theirs", "Ratio", "Goal", "Met", "Notes"], header=True)
    records, failed = [], []
    matching = {name for name in ROWS.keys() - OPT_IN_ROWS if any(fnmatch(name, pattern) for pattern in options.only)}
    for name in (name for name in ROWS if name in matching or name in options.only):
        start = time.perf_counter()
        try:
            for result in ROWS[name](workspace):
                print_row(result.format_cells())
                records.append({"row": name, **asdict(result), "ratio": result.ratio, "met": result.met})
                failed += [] if result.agrees else [name]
        except RuntimeError:  # one tool's failure must not abort the remaining rows
            traceback.print_exc(limit=0)
            failed.append(name)
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
        if options.json:
            options.json.write_text(
                json.dumps({"format": 1, "threads": workspace.threads, "results": records}, indent=1)
            )
    sys.exit(f"Failed, or gave different outputs: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
