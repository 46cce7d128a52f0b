"""The benchmark checkpoints, each tool's export command, and the directory that caches the exports."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.environments import prepare_interpreter
from benchmarks.timing import Call, run_process, start_engine_process

ROOT = Path(__file__).parents[1]
HUB_REPOSITORIES = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-70m",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
}
HUB_FILES = ["*.json", "*.txt", "*.model", "model.safetensors"]
RANDOM_MODEL_CONFIGS = {  # in bf16, with the tokenizer of SmolLM2
    "llama-1b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "llama-7b": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "mixtral": {
        "model_type": "mixtral",
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
}
# These tools run the checkpoint directly, without an export.
LIBRARY_ENGINES = {"transformers": "TransformersEngine", "sentence-transformers": "SentenceTransformersEngine"}
OPTIMUM_TASKS = {"MiniLM": "feature-extraction", "bert": "feature-extraction", "t5": "text2text-generation-with-past"}


@dataclass
class Workspace:
    directory: Path
    peers: Path
    threads: int
    rounds: int | None = None
    prepare_only: bool = False  # build everything, and time nothing
    reuse: bool = False  # keep blockspec's exports even if the code has changed

    def get_python(self, environment: str) -> str:
        return str(prepare_interpreter(environment, self.peers))

    @property
    def environ(self) -> dict[str, str]:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(self.threads))
        return os.environ | threads | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

    def get_or_build(self, name: str, build: Callable[[Path], object]) -> Path:
        directory, staging_directory = self.directory / name, self.directory / f"{name}.draft{os.getpid()}"
        if not directory.exists():
            print(f"Building {name}", file=sys.stderr)
            try:
                build(staging_directory)
                staging_directory.rename(directory)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
        return directory

    def prepare_checkpoint(self, model: str) -> Path:
        if model in RANDOM_MODEL_CONFIGS:
            return self.get_or_build(
                model, lambda directory: _save_random_checkpoint(model, self.prepare_checkpoint("SmolLM2"), directory)
            )
        from huggingface_hub import snapshot_download

        def copy_snapshot(directory: Path) -> None:  # some tools reject the cache's symlinks
            shutil.copytree(snapshot_download(HUB_REPOSITORIES[model], allow_patterns=HUB_FILES), directory)

        return self.get_or_build(model, copy_snapshot)

    def build_export_command(self, tool: str, model: str, output: Path) -> list[str]:
        """`tool` is an exporter's name, with an optional variant: `genai`, `genai-int8`, `blockspec-int4-5`.

        A suffix, as in `optimum-O2+int8`, quantises that tool's fp32 export afterwards.
        """
        if "+" in tool:
            base, precision = tool.split("+")
            script = str(Path(__file__).with_name("quantize_peer.py"))
            return [
                self.get_python("genai"),
                "-P",
                script,
                str(self.prepare_export(base, model)),
                str(output),
                precision,
            ]
        (name, _, variant), source, output_path = tool.partition("-"), str(self.prepare_checkpoint(model)), str(output)
        if name == "blockspec":
            precision, _, bits = variant.partition("-")
            quantize_options = ["--quantize", precision, *(["--bits", bits] if bits else [])]
            options = {"": ["--no-verify"], "checked": []}.get(variant, quantize_options)
            options += ["--set", "head=pooled", "--init-missing"] if model == "bert" else []
            return [sys.executable, "-m", "blockspec", "export", source, "-o", output_path, *options]
        if name == "genai":
            precision, _, algorithm = (variant or "fp32").partition("-")
            extras = ["prune_lm_head=true", "hf_token=false", *([f"algo_config={algorithm}"] if algorithm else [])]
            options = ["-i", source, "-o", output_path, "-p", precision, "-e", "cpu", "--extra_options", *extras]
            return [self.get_python("genai"), "-m", "onnxruntime_genai.models.builder", *options]
        if name == "mobius":
            options = [
                "--config",
                source,
                "--ep",
                "cpu",
                "--dtype",
                "f32",
                *(["--runtime", "ort-genai"] * bool(variant)),
            ]
            return [self.get_python("genai"), "-m", "mobius", "build", *options, output_path]
        options = ["-m", source, "--task", OPTIMUM_TASKS.get(model, "text-generation-with-past")]
        options += ["--library-name", "transformers", *(["--optimize", variant] if variant else [])]
        return [
            self.get_python("optimum"),
            "-m",
            "optimum.commands.optimum_cli",
            "export",
            "onnx",
            *options,
            output_path,
        ]

    def prepare_export(self, tool: str, model: str) -> Path:
        """Return the cached export directory. Only blockspec's exports are rebuilt, when `code_digest` changes."""
        name = f"{model}.{tool}"
        digest_file = self.directory / f"{name}.code"
        is_current = digest_file.exists() and (self.reuse or digest_file.read_text() == self.code_digest)
        if tool.startswith("blockspec") and not is_current:
            shutil.rmtree(self.directory / name, ignore_errors=True)
            digest_file.write_text(self.code_digest)
        return self.get_or_build(
            name,
            lambda output_path: run_process(
                self.build_export_command(tool, model, output_path), self.environ, self.directory
            ),
        )

    def start_engine(self, model: str, tool: str) -> AbstractContextManager[Call]:
        """Load the export of `model` by `tool` in the runtime that it targets."""
        if tool in LIBRARY_ENGINES:
            python, class_name = self.get_python("genai"), LIBRARY_ENGINES[tool]
        elif tool.startswith("blockspec"):
            python, class_name = sys.executable, "BlockspecEngine"
        else:
            python, class_name = self.get_python("genai"), "GenaiEngine" if "genai" in tool else "OptimumEngine"
        directory = self.prepare_checkpoint(model) if tool in LIBRARY_ENGINES else self.prepare_export(tool, model)
        return start_engine_process(python, [class_name, directory, self.threads], self.environ)

    @contextmanager
    def start_engines(self, model: str, tools: list[str]) -> Iterator[dict[str, Call]]:
        """Yield an engine for each of `tools`, or none if `prepare_only`."""
        contexts = {tool: self.start_engine(model, tool) for tool in tools}
        with ExitStack() as stack:
            yield (
                {} if self.prepare_only else {tool: stack.enter_context(context) for tool, context in contexts.items()}
            )

    @cached_property
    def code_digest(self) -> str:
        packages = ("layers", "ops", "plan", "weights", "hub", "quantize", "deploy")
        parts = ["exporters", *(f"blockspec/{package}" for package in packages)]
        files = sorted(file for part in parts for file in (ROOT / part).rglob("*.py"))
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def _save_random_checkpoint(model: str, tokenizer_directory: Path, directory: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shared = {"vocab_size": 49152, "max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**RANDOM_MODEL_CONFIGS[model], **shared, tie_word_embeddings=False)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    for file in tokenizer_directory.glob("tokenizer*.json"):
        shutil.copy(file, directory)
