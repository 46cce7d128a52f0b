"""Training hyperparameters: the options of `train`, which are also a study's `training` section."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationError

from blockspec.errors import BlockspecError
from blockspec.fields import (
    Count,
    Flag,
    Index,
    NonNegative,
    Positive,
    Section,
    create_choice_validator,
    define_field,
    parse_number,
)
from blockspec.model.locations import join_path, warn_of_name_clash
from blockspec.plan import Plan
from blockspec.spec.explain import explain_validation_error
from blockspec.spec.problems import Problem, SpecError

BUILT_IN_DATA = ("english", "recall")
DEFAULT_STEPS, DEFAULT_LENGTH = 300, 128
PRETRAINING_LR, FINE_TUNING_LR = 1e-3, 1e-4
MAX_BATCH_TOKENS = 1 << 26

UnitInterval = Annotated[float, Field(ge=0, le=1), BeforeValidator(parse_number)]
Beta = Annotated[float, Field(ge=0, lt=1), BeforeValidator(parse_number)]
LearningRate = Annotated[float, Field(gt=0, le=1e6), BeforeValidator(parse_number)]
TokenDtype = Literal["uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]

# Names that other training libraries use for each key, for suggestions in error messages.
KEY_ALIASES = {
    "lr": "learning_rate learning_rates lrs max_lr",
    "batch": "batch_size train_batch_size",
    "length": "seq_len sequence_length block_size context_length max_length",
    "clip": "max_grad_norm grad_clip gradient_clipping",
    "accumulate": "gradient_accumulation_steps grad_accum",
    "decay": "schedule scheduler lr_scheduler_type",
    "data": "dataset",
}


class Recipe(Section):
    data: str = define_field("english", "`english`, `recall`, a text file, or a token file (.npy or .bin).")
    tokenizer: str | None = define_field(
        None, "A tokenizer.json, or a model that has one. Default: the model's, or bytes."
    )
    token_dtype: Annotated[TokenDtype, create_choice_validator(*get_args(TokenDtype))] | None = define_field(
        None, "The dtype of a .bin file. Default: uint16 if the vocabulary fits in it."
    )
    batch: Count = define_field(16, "Rows per step, over all ranks.")
    length: Count | None = define_field(None, "Tokens per row. Default: 128, or max_positions if that is less.")
    accumulate: Count = define_field(1, "Micro-batches per step (gradient accumulation), to save memory.")
    lr: LearningRate | None = define_field(
        None, "The peak learning rate. Default: 1e-3, or 1e-4 for a model that has weights."
    )
    warmup: UnitInterval = define_field(0.1, "The fraction of the steps used for learning rate warmup.")
    decay: Annotated[Literal["cosine", "linear", "none"], create_choice_validator("cosine", "linear", "none")] = (
        define_field("cosine", "The learning rate schedule from the peak to `decay_to`.")
    )
    decay_to: UnitInterval = define_field(0.1, "The final learning rate, as a fraction of the peak.")
    weight_decay: NonNegative = define_field(0.1, "AdamW weight decay, for matrices and embedding tables.")
    beta1: Beta = define_field(0.9, "AdamW first-moment decay.")
    beta2: Beta = define_field(0.95, "AdamW second-moment decay.")
    clip: NonNegative = define_field(1.0, "The maximum gradient norm; 0 disables clipping.")
    mask_rate: Annotated[Positive, Field(le=1)] = define_field(
        0.15, "Masked modelling: the fraction of tokens to predict."
    )
    mask_token: Index | None = define_field(
        None, "Masked modelling: the mask token id. Default: the tokenizer's, or an unused one."
    )
    eval_every: Count | None = define_field(None, "Steps between evaluations. Default: a tenth of the run.")
    eval_tokens: Count = define_field(16_384, "The maximum number of held-out tokens to score.")
    precision: Annotated[Literal["auto", "fp32", "bf16"], create_choice_validator("auto", "fp32", "bf16")] = (
        define_field("auto", "Matmul precision; weights stay in fp32. `auto` is bf16 on a GPU that supports it.")
    )
    compile: Flag = define_field(False, "Use torch.compile, which has a slow startup and needs a C++ compiler.")

    def compute_lr_factor(self, step: int, step_count: int) -> float:
        """Return the learning rate at `step` (0 to `step_count - 1`) as a fraction of the peak."""
        warmup_steps = round(self.warmup * step_count)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        progress = (step - warmup_steps) / max(step_count - warmup_steps - 1, 1)
        decay_factor = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "none": 1}[self.decay]
        return self.decay_to + (1 - self.decay_to) * decay_factor

    def check_unused_settings(self, masked: bool) -> None:
        """Raise BlockspecError if a setting that differs from its default can have no effect."""
        conditions = {
            "tokenizer": (self.data != "recall", "data other than recall"),
            "token_dtype": (self.data.lower().endswith(".bin"), "a .bin file as data"),
            "mask_rate": (masked, "a model with causal: false"),
            "mask_token": (masked, "a model with causal: false"),
            "decay_to": (self.decay != "none", "decay: cosine or linear"),
        }
        for name, (has_effect, requirement) in conditions.items():
            if not has_effect and getattr(self, name) != Recipe.model_fields[name].default:
                raise BlockspecError(f"{name} has no effect here: it requires {requirement}")

    def resolve_length(self, plans: list[Plan]) -> int:
        shortest_plan = min(plans, key=lambda plan: plan.stack.max_positions)
        length = self.length or min(DEFAULT_LENGTH, shortest_plan.stack.max_positions)
        if length > (max_positions := shortest_plan.stack.max_positions):
            raise BlockspecError(f"the length is {length}, but {shortest_plan.name}'s max_positions is {max_positions}")
        if self.batch * length > MAX_BATCH_TOKENS:
            raise BlockspecError(
                f"a batch of {self.batch:,} x {length:,} exceeds the limit of {MAX_BATCH_TOKENS:,} tokens"
            )
        return length


def locate_data(name: str, base_directory: Path = Path()) -> str:
    """Return one of BUILT_IN_DATA, or a path that is none of them. A local file takes precedence."""
    path = join_path(base_directory, name)
    if name in BUILT_IN_DATA:
        warn_of_name_clash(name, path, path.is_file())
        if not path.is_file():
            return name
    return f"./{path}" if str(path) in BUILT_IN_DATA else str(path)


def validate_section[S: Section](section_class: type[S], data: Any) -> S:
    try:
        return section_class.model_validate(data)
    except ValidationError as error:
        raise SpecError(_add_key_hint(problem) for problem in explain_validation_error(error, section_class)) from None


def parse_settings(pairs: Sequence[str]) -> dict[str, Any]:
    """Parse and validate the command line's `key=value` pairs. Values stay strings, which Recipe converts."""
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise BlockspecError(f"--with {malformed[0]!r} is not key=value, such as warmup=0.05")
    settings: dict[str, Any] = {}
    for name, _, value in (pair.partition("=") for pair in pairs):
        if (name := name.strip().replace("-", "_")) in settings:
            raise BlockspecError(f"--with gives {name} twice")
        settings[name] = value.strip()
    validate_section(Recipe, settings)
    return settings


def _add_key_hint(problem: Problem) -> Problem:
    if problem.kind != "unknown":
        return problem
    key = str(problem.path[-1]).lower().replace("-", "_")
    if key == "warmup_steps":
        return replace(problem, message="unknown key; write `warmup` as a fraction of the steps, such as 0.1")
    suggestions = [name for name, aliases in KEY_ALIASES.items() if key in aliases.split()]
    return replace(problem, message=f"unknown key; did you mean {suggestions[0]!r}?") if suggestions else problem


def is_masked(plan: Plan) -> bool:
    """Return True for a masked language model and False for a causal one; raise BlockspecError for any other."""
    if plan.stack.vocab_size is None:
        raise BlockspecError(f"{plan.name} is a bare stack; give it a vocab_size to train it")
    if plan.encoder is not None:
        raise BlockspecError(
            f"{plan.name} is an encoder-decoder; training supports only causal and masked language models"
        )
    if plan.head.kind not in ("lm", "masked_lm"):
        raise BlockspecError(f"{plan.name} has a {plan.head.kind} head; training needs `head: lm` or `head: masked_lm`")
    if plan.stack.causal and plan.head.kind == "masked_lm":
        raise BlockspecError(f"{plan.name} is causal but has a masked_lm head; set `causal: false` or `head: lm`")
    return not plan.stack.causal
