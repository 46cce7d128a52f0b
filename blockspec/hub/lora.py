"""PEFT LoRA adapters, merged lazily into the base weights as rows are read."""

import logging
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blockspec.errors import BlockspecError
from blockspec.hub.config import Config
from blockspec.hub.files import ADAPTER_CONFIG, CONFIG, Files
from blockspec.hub.layout import EMBEDDING_WEIGHT, HEAD_WEIGHT, Layout
from blockspec.plan import Plan

if TYPE_CHECKING:
    from blockspec.weights import Array, Tensor, Weights

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# These keys select the adapted modules, which the tensor names already identify, or affect only training.
INERT_KEYS = re.compile(
    r"(r|rank_pattern|target_modules|exclude_modules|layers_\w+|bias|inference_mode|auto_mapping|peft_version"
    r"|lora_dropout|megatron_core|qalora_group_size|runtime_config|eva_config|fan_in_fan_out|ensure_weight_tying"
    r"|(target_)?modules_to_tie)(\..*)?"
)
FACTOR_PATTERN = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")
TASKS = {  # task_type: the transformers task of the model that the adapter wraps
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text-generation",
    "SEQ_CLS": "sequence-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
HEAD_CONFIG_KEYS = ("id2label", "problem_type", "pad_token_id")  # PEFT does not save them, but a trainer may


@dataclass(frozen=True)
class Adapter:
    files: Files
    base: str | Path
    base_revision: str | None
    task: str | None
    base_class: str | None  # PEFT records it when there is no task_type
    alpha: float
    alpha_pattern: dict[str, float]  # alpha by a regex for the end of a module name
    uses_rslora: bool  # the scale is alpha / sqrt(rank), not alpha / rank
    modules_to_save: tuple[str, ...]  # copied before training, which unties them

    @classmethod
    def read(cls, files: Files) -> "Adapter":
        config = Config(files.read_json(ADAPTER_CONFIG), f"{files}/{ADAPTER_CONFIG}")
        config.require_value("peft_type", "LORA")
        config.require_value("task_type", *TASKS)
        config.require_value(
            "init_lora_weights", True, False, "gaussian", "eva", "orthogonal"
        )  # other values modify the base
        config.ignore_keys("alpha_pattern", *(name for name, value in config.values.items() if value in (False, [])))
        if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
            config.raise_error("base_model_name_or_path must name the base model's directory or hub id")
        revision, base_class = config.get("revision"), config.get("auto_mapping.base_model_class")
        if not isinstance(revision, str | None):
            config.raise_error("revision must be a branch, tag or commit of the base model")
        alpha, alpha_pattern = config.get("lora_alpha", 8), config.get_section("alpha_pattern")
        if not all(isinstance(value, int | float) for value in (alpha, *alpha_pattern.values())):
            config.raise_error("lora_alpha and alpha_pattern must hold numbers")
        if not isinstance(modules_to_save := config.get("modules_to_save") or [], list):
            config.raise_error("modules_to_save must be a list of module names")
        task, uses_rslora = TASKS.get(config.get("task_type")), bool(config.get("use_rslora"))
        config.reject_unknown_keys(INERT_KEYS)
        local_bases = [] if files.repo else [path for path in (files.directory / base, Path(base)) if path.is_dir()]
        if local_bases:
            base, revision = local_bases[0], None
        elif not files.repo and any((root / base.partition("/")[0]).exists() for root in (files.directory, Path())):
            config.raise_error(f"base_model_name_or_path {base!r} is a local path that does not exist")
        saved_modules = tuple(map(str, modules_to_save))
        return cls(files, base, revision, task, base_class, alpha, alpha_pattern, uses_rslora, saved_modules)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Shapes by tensor name in the wrapped model. Empty if the weights are absent, which `merge_into` reports."""
        self.files.fetch_weights(ADAPTER_WEIGHTS)
        extents = self.files.locate_tensors(ADAPTER_WEIGHTS)
        return {_unwrap_name(name): extent.shape for name, extent in extents.items()}

    def get_config_changes(self, layout: Layout, plan: Plan) -> dict[str, Any]:
        """Return the keys of the base's config that training changed: the labels, and the vocabulary's size."""
        row_counts = {layout.normalize_name(name): shape[0] for name, shape in self.shapes.items() if shape}
        changes: dict[str, Any] = {}
        if plan.head.labels:
            saved_config = self.files.read_json(CONFIG)
            changes = {name: saved_config[name] for name in HEAD_CONFIG_KEYS if name in saved_config}
            labels = changes.get("id2label") or plan.head.labels
            label_count = row_counts.get(layout.list_locations(HEAD_WEIGHT)[0].name)
            if label_count and not (isinstance(labels, dict | tuple) and len(labels) == label_count):
                changes |= {"id2label": {}, "num_labels": label_count}
        vocab_size = next(
            (
                row_counts[location.name]
                for location in layout.list_locations(EMBEDDING_WEIGHT)
                if location.name in row_counts
            ),
            None,
        )
        return changes | ({} if vocab_size in (None, plan.stack.vocab_size) else {"vocab_size": vocab_size})

    def is_untying(self, layout: Layout) -> bool:
        """Return whether the adapter changes the embedding table or the output matrix independently of the other."""
        tied_names = {
            location.name
            for parameter in (EMBEDDING_WEIGHT, HEAD_WEIGHT)
            for location in layout.list_locations(parameter)
        }
        adapted_names = (f"{match[1]}.weight" for name in self.shapes if (match := FACTOR_PATTERN.fullmatch(name)))
        return not tied_names.isdisjoint(
            map(layout.normalize_name, [*adapted_names, *filter(self.is_copied, self.shapes)])
        )

    def is_copied(self, tensor_name: str) -> bool:
        modules = tensor_name.split(".")
        return any(".".join(modules[:end]).endswith(self.modules_to_save) for end in range(1, len(modules)))

    def merge_into(self, base: "Weights", layout: Layout, plan: Plan) -> dict[str, "Tensor"]:
        """Return `base`, a mapping by normalised tensor name, with the adapter applied."""
        weights, factors, merged_names = dict(base), dict[str, dict[str, "Tensor"]](), set[str]()
        locations = [location for parameter in plan.parameters for location in layout.list_locations(parameter)]
        transposed_names = {location.name for location in locations if location.transposed}  # stored [in, out]
        full_tensors: dict[str, Tensor] = {}
        for full_name, tensor in self.files.read_tensors(ADAPTER_WEIGHTS).items():
            if ".original_module." in (name := _unwrap_name(full_name)):
                continue  # `bias: all` saves the biases of modules that modules_to_save has replaced
            if match := FACTOR_PATTERN.fullmatch(name):
                factors.setdefault(match[1], {})[match[3]] = tensor
                transposed_names |= {layout.normalize_name(f"{match[1]}.weight")} if match[2] else set()
                continue
            full_tensors[layout.normalize_name(name)] = tensor  # a fully trained module or bias
            if not self.is_copied(name) and (replaced := base.get(layout.normalize_name(name))):
                weights |= {alias: tensor for alias, shared in base.items() if shared is replaced}
        weights |= full_tensors
        for module, factor_pair in factors.items():
            name = layout.normalize_name(f"{module}.weight")
            if (
                name not in weights
                or len(factor_pair) != 2
                or not _have_matching_shapes(weights[name], factor_pair, name in transposed_names)
            ):
                raise BlockspecError(f"{self.files}: the adapter's {module} does not fit its base, {self.base}")
            rank = factor_pair["A"].shape[0]
            scale = self.get_alpha(module) / (math.sqrt(rank) if self.uses_rslora else rank)
            weights[name] = _merge_factors(
                weights[name], factor_pair["A"], factor_pair["B"], scale, name in transposed_names
            )
            merged_names.add(name)
        loaded_names = {location.name for location in locations} | (
            set(layout.find_embedding_and_head_names(weights)) if plan.head.tied else set()
        )
        self.report_unused(sorted((merged_names | full_tensors.keys()) - loaded_names), layout)
        return weights

    def report_unused(self, names: list[str], layout: Layout) -> None:
        """Warn about `names` in modules that never run; raise BlockspecError for those of another head."""
        never_run_names = [name for name in names if re.fullmatch(layout.never_run_pattern, name)]
        if other_head_names := [
            name for name in names if name not in never_run_names and re.fullmatch(layout.unused_pattern, name)
        ]:
            raise BlockspecError(
                f"{self.files}: the adapter trained {', '.join(other_head_names[:5])}, which the model's head does "
                f"not use; set task_type in {ADAPTER_CONFIG} to the task that it was trained for"
            )
        if never_run_names:
            logging.getLogger("blockspec").warning(
                "%s: the adapter's %s cannot affect the output, and is not loaded",
                self.files,
                ", ".join(never_run_names),
            )

    def get_alpha(self, module: str) -> float:
        try:
            return next(
                (
                    alpha
                    for pattern, alpha in self.alpha_pattern.items()
                    if re.fullmatch(rf"(.*\.)?({pattern})", module)
                ),
                self.alpha,
            )
        except re.error as error:
            raise BlockspecError(f"{self.files}: alpha_pattern has a key that is not a valid regex: {error}") from None


def _unwrap_name(name: str) -> str:
    return re.sub(r"\.(base_layer|modules_to_save\.\w+)\.", ".", name.removeprefix("base_model.model."))


def _have_matching_shapes(weight: "Tensor", factor_pair: dict[str, "Tensor"], transposed: bool) -> bool:
    a_shape, b_shape = factor_pair["A"].shape, factor_pair["B"].shape
    return (
        len(a_shape) == len(b_shape) == 2
        and a_shape[0] == b_shape[1]
        and weight.shape == ((a_shape[1], b_shape[0]) if transposed else (b_shape[0], a_shape[1]))
    )


def _merge_factors(weight: "Tensor", lora_a: "Tensor", lora_b: "Tensor", scale: float, transposed: bool) -> "Tensor":
    """Return W + scale * B A lazily, in fp32: rounding to bf16 would lose much of a small update."""
    from blockspec.weights import Tensor

    def read_rows(start: int, stop: int) -> "Array":
        update = (
            lora_a.read().T[start:stop] @ lora_b.read().T
            if transposed
            else lora_b.read_rows(start, stop) @ lora_a.read()
        )
        adapted: Array = weight.read_rows(start, stop) + scale * update
        return adapted

    return Tensor(weight.shape, read_rows)
