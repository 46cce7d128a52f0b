"""The family declaration language: bidirectional rules between config keys and settings, and tensor name maps."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from blockspec.errors import BlockspecError
from blockspec.hub.config import DESCRIPTIVE_KEYS, Config, unflatten_tree
from blockspec.hub.settings import FlatValues, Settings
from blockspec.plan import Plan

MAX_LAYERS = 10_000
BASE_SUFFIXES = ("Model", "TextModel", "EncoderModel")
REQUIRED_SETTINGS = ("vocab_size", "d_model", "n_layers", "attention.heads", "max_positions")
# Raised while processing a config value of an invalid type.
INVALID_VALUE_ERRORS = (TypeError, ValueError, ArithmeticError, LookupError, AttributeError)

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "relu2": "relu2",
}
PROBLEM_TYPES = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "none",
}
ACTIVATION_SCORES = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
SPAN_LABELS = ["start", "end"]


@dataclass(frozen=True)
class Rule:
    """A bidirectional mapping between config keys and settings.

    `read` returns settings, given the config and the settings read so far. `write` returns config keys; they are read
    back and compared, so `write` need not validate the spec.
    """

    read: Callable[[Config, Settings], FlatValues]
    write: Callable[[Settings], FlatValues] = lambda settings: {}


def key(
    names: str, default: Any, *paths: str, to_setting: Callable[[Any], Any] | None = None, to_config: Any = None
) -> Rule:
    """Map the config key `names` to each setting in `paths`, converting values by `to_setting` and `to_config`."""

    def read(config: Config, _: Settings) -> FlatValues:
        value = config.get(names, default)
        if value is None and paths[0] in REQUIRED_SETTINGS:
            config.raise_error(f"{config.last_key} must not be null")
        value = bool(value) if isinstance(default, bool) else value
        return dict.fromkeys(paths, to_setting(value) if to_setting else value)

    return Rule(read, lambda spec: {names.split("|")[0]: to_config(spec[paths[0]]) if to_config else spec[paths[0]]})


def choice(name: str, default: Any, path: str, value_map: Mapping[Any, Any]) -> Rule:
    """Map the config key `name` to the setting `path`, translating values through `value_map`."""

    def read(config: Config, _: Settings) -> FlatValues:
        config.require_value(name, *value_map)
        value = config.get(name)
        return {path: value_map[default if value is None else value]}

    def write(spec: Settings) -> FlatValues:
        return {
            name: next((config_value for config_value, setting in value_map.items() if setting == spec[path]), default)
        }

    return Rule(read, write)


def switch(name: str, default: bool, settings: FlatValues) -> Rule:
    """Map the boolean config key `name` to `settings`. On writing, the first setting determines its value."""
    path, value = next(iter(settings.items()))
    return Rule(
        lambda config, _: settings if config.get(name, default) else {}, lambda spec: {name: spec[path] == value}
    )


def activation(name: str, default: str, path: str = "ffn.activation") -> Rule:
    return choice(name, default, path, ACTIVATIONS)


def make_dropout_rule(name: str, default: float, *other_names: str) -> Rule:
    """Read `dropout` from `name`, the residual branches' rate, and write it to `name` and `other_names`."""
    return Rule(key(name, default, "dropout").read, lambda spec: dict.fromkeys((name, *other_names), spec["dropout"]))


def fixed(settings: FlatValues) -> Rule:
    return Rule(lambda *_: settings)


def only(**values: Any) -> Rule:
    """Refuse the config if any key in `values` has another value."""

    def read(config: Config, _: Settings) -> FlatValues:
        for name, value in values.items():
            config.require_value(name, value)
        return {}

    return Rule(read)


def ignored(*names: str) -> Rule:
    """Accept the config keys `names`, which do not affect this family's output."""

    def read(config: Config, _: Settings) -> FlatValues:
        config.ignore_keys(*names)
        return {}

    return Rule(read)


@dataclass(frozen=True)
class Stored:
    """The name and layout of a parameter in a Hugging Face checkpoint.

    Parameters with the same `name` are fused, in declaration order. Each `#` is replaced by an index from the
    parameter's name. With one `#` too few, experts are stacked; with one too many, each row is a separate tensor.
    """

    name: str  # a module name, if the blockspec name is one
    interleaved: Literal["kv_heads", "rows"] | None = None  # fused parts alternate by KV head group or by row
    transposed: bool = False  # [in, out]
    is_raw_parameter: bool = False  # the weight is stored as `name`, and the bias as `name` + `_bias`
    is_required_alias: bool = False  # an alias that transformers also expects in the file
    is_optional_row: bool = False  # a buffer of shape [1, n], which is zero if absent


TensorCandidate = str | Stored
# Maps a blockspec module or parameter name to its candidate tensors. Saving uses the first candidate.
TensorNames = Mapping[str, TensorCandidate | tuple[TensorCandidate, ...]]


def list_candidates(candidates: TensorCandidate | tuple[TensorCandidate, ...]) -> list[Stored]:
    entries = candidates if isinstance(candidates, tuple) else (candidates,)
    return [Stored(entry) if isinstance(entry, str) else entry for entry in entries]


def prefix_names(parameter_prefix: str, tensor_prefix: str, names: TensorNames) -> TensorNames:
    """Return `names` with `parameter_prefix` on each key and `tensor_prefix` on each tensor name."""
    return {
        f"{parameter_prefix}.{name}": tuple(
            replace(candidate, name=f"{tensor_prefix}.{candidate.name}") for candidate in list_candidates(candidates)
        )
        for name, candidates in names.items()
    }


def map_fused_qkv(candidate: TensorCandidate) -> TensorNames:
    return {f"attention.{part}": candidate for part in "qkv"}


@dataclass(frozen=True)
class Head:
    """One transformers model class of a family."""

    suffix: str  # of the class name, such as ForCausalLM
    rules: Sequence[Rule]
    tensors: TensorNames = field(default_factory=dict)  # full tensor names; the base model's prefix is not added
    falls_back_to_embedding: bool = False  # use the embedding table if an untied output matrix is absent
    prefix: str | None = None  # overrides Family.prefix
    unused_pattern: str = ""  # a regex for tensors that this class does not load

    @property
    def is_base(self) -> bool:
        return self.suffix in BASE_SUFFIXES


@dataclass(frozen=True)
class Family:
    model_type: str
    class_prefix: str  # of its transformers class names
    prefix: str  # of the base model's tensor names, in a model with a head
    rules: Sequence[Rule]
    tensors: TensorNames
    heads: Sequence[Head]  # the first is the default
    unused_pattern: str = ""  # a regex for tensors that do not affect the output; may contain {n_layers}
    get_plan_tensors: Callable[[Plan], TensorNames] = lambda plan: {}  # names that depend on the Plan
    token_ids: Mapping[str, int] = field(default_factory=dict)  # the config class's defaults, where a head needs them

    def read(self, config: Config, head: Head) -> Settings:
        settings = Settings()
        config.values = {**self.token_ids, **config.values}
        try:
            for rule in (only(add_cross_attention=False, tie_encoder_decoder=False), *self.rules, *head.rules):
                settings.values |= rule.read(config, settings)
                if not 0 < settings.values.get("n_layers", 1) <= MAX_LAYERS:
                    config.raise_error(f"{config.last_key} must be from 1 to {MAX_LAYERS:,}")
            for other_head in self.heads:  # the keys of the other heads are known, and have no effect on this one
                for rule in other_head.rules:
                    with suppress(BlockspecError):
                        rule.read(config, settings.get_layer(0))
            _read_redundant_keys(config, settings)
        except INVALID_VALUE_ERRORS as error:
            config.raise_error(f"{config.last_key}, or a key read with it, has a value that cannot be used ({error})")
        config.reject_unknown_keys()
        return settings

    def write(self, settings: Settings, head: Head) -> dict[str, Any]:
        config: FlatValues = {"architectures": [self.class_prefix + head.suffix], "model_type": self.model_type}
        for rule in (*self.rules, *head.rules):
            config |= rule.write(settings)
        return unflatten_tree(config)


def _read_redundant_keys(config: Config, spec: Settings) -> None:
    """Accept keys that the family has no rule for, where they cannot change what transformers computes."""
    heads = spec["attention.heads"]
    expected_values = {
        "is_causal": spec["causal"] is not False,  # transformers' mask builder reads it in every family
        "head_dim": spec["d_model"] // heads if heads else None,
        "num_key_value_heads": spec["attention.kv_heads"] or heads,
        "embedding_size": spec["d_model"],
    }
    for name in expected_values.keys() - config.read_keys:
        config.require_value(name, expected_values[name])
    if not config.get_section("auto_map"):
        config.ignore_keys(*DESCRIPTIVE_KEYS)
        config.read_keys |= {name for name, value in config.values.items() if value is False}  # disabled features


def _read_labels(config: Config, _: Settings) -> FlatValues:
    names = config.get_section("id2label")
    labels = [names[str(index)] for index in range(len(names))]
    has_default_names = labels == [f"LABEL_{index}" for index in range(len(labels))]
    return {"head.labels": (len(labels) or config.get("num_labels", 2)) if has_default_names else labels}


def _write_labels(spec: Settings) -> FlatValues:
    labels = spec["head.labels"] or ["LABEL_0"]
    return {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}


def get_activation_scores(config: Config, names: str) -> str | None:
    """Return `head.scores` for a CrossEncoder's activation, which the keys `names` give as a class path."""
    if (path := config.get(names)) is None:
        return None
    if not str(path).startswith("torch.") or (name := str(path).rpartition(".")[2]) not in ACTIVATION_SCORES:
        config.raise_error(
            f"{config.last_key} = {path!r} is not supported; torch.nn's {', '.join(ACTIVATION_SCORES)} are"
        )
    return ACTIVATION_SCORES[name]


def _read_scores(config: Config, spec: Settings) -> FlatValues:
    config.require_value("problem_type", *PROBLEM_TYPES)
    scores = PROBLEM_TYPES.get(config.get("problem_type"))
    labels = spec["head.labels"]
    if scores == "softmax" and (len(labels) if isinstance(labels, list) else labels) == 1:
        scores = "sigmoid"  # as in transformers' pipeline
    activation_keys = "sbert_ce_default_activation_function|sentence_transformers.activation_fn"
    return {"head.scores": get_activation_scores(config, activation_keys) or scores}


def _write_scores(spec: Settings) -> FlatValues:
    scores = spec["head.given_scores"]
    problem_types = {function: name for name, function in PROBLEM_TYPES.items()}
    config: FlatValues = {"problem_type": problem_types[scores]} if scores in problem_types else {}
    if scores == "none" and len(spec["head.labels"] or ()) == 1:  # where a CrossEncoder would default to a sigmoid
        config["sentence_transformers.activation_fn"] = "torch.nn.modules.linear.Identity"
    return config


def _read_pad_pooling(config: Config, _: Settings) -> FlatValues:
    pad_token_id = config.get("pad_token_id")
    return {"head.pool_skip_token": None if pad_token_id is None or pad_token_id < 0 else pad_token_id}


def _read_token_scores(_: Config, spec: Settings) -> FlatValues:
    """Force a softmax over labels, since SPAN_LABELS would otherwise select extractive question answering."""
    return {"head.scores": "softmax"} if spec["head.labels"] == SPAN_LABELS else {}


LABELS = Rule(_read_labels, _write_labels)
SEQUENCE_LABELS = (LABELS, Rule(_read_scores, _write_scores))
TOKEN_LABELS = (LABELS, Rule(_read_token_scores))
TOKEN_CLASSIFIER = fixed({"head.type": "token_classifier", "head.bias": True})
QUESTION_ANSWERING = Head(
    "ForQuestionAnswering", [TOKEN_CLASSIFIER, fixed({"head.labels": SPAN_LABELS})], {"head": "qa_outputs"}
)
BASE_MODEL = Head("Model", [fixed({"head.type": "none"})])


def make_tying_rule(default: bool) -> Rule:
    return key("tie_word_embeddings", default, "head.tied")


def make_causal_heads(
    is_tied: bool,
    *rules: Rule,
    suffix: str = "ForCausalLM",
    infix: str = "",
    tensors: TensorNames | None = None,
    has_classifier: bool = True,
) -> list[Head]:
    """Return a decoder's heads. `rules` and `tensors` apply to the LM head; `infix` goes in the other class names."""
    language_model = Head(
        suffix, [fixed({"head.type": "lm"}), make_tying_rule(is_tied), *rules], tensors or {"head": "lm_head"}
    )
    pad_pooling = Rule(_read_pad_pooling, lambda spec: {"pad_token_id": spec["head.pool_skip_token"]})
    classifier_rules = [fixed({"head.type": "classifier"}), *SEQUENCE_LABELS, pad_pooling]
    classifier = (
        [Head(f"{infix}ForSequenceClassification", classifier_rules, {"head": "score"})] if has_classifier else []
    )
    return [language_model, replace(BASE_MODEL, suffix=f"{infix}Model"), *classifier]
