"""sentence-transformers' modules.json, as a `pooled` or `classifier` head on the model that its Transformer loads."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from blockspec.errors import BlockspecError
from blockspec.hub.config import Config
from blockspec.hub.family import INVALID_VALUE_ERRORS, get_activation_scores
from blockspec.hub.files import CONFIG, MODULES, WEIGHTS, Files
from blockspec.hub.layout import EMBEDDING_WEIGHT, HEAD_WEIGHT
from blockspec.plan import Plan, make_plan
from blockspec.spec import Spec, SpecError, load_spec

if TYPE_CHECKING:
    from blockspec.weights import Tensor

MODEL_CONFIG = "config_sentence_transformers.json"
POOL_MODES = {
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_length",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
POOL_FLAGS = dict(  # legacy boolean keys, in concatenation order
    zip(
        ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
        POOL_MODES,
        strict=True,
    )
)
ACTIVATIONS = {"Identity": "none", "Tanh": "tanh", "GELU": "gelu", "ReLU": "relu", "SiLU": "silu"}
SUPPORTED_ORDER = re.compile(r"Transformer( LogitScore| Pooling( Dense| LayerNorm| Normalize| Dropout)*)?")
# The input widths are checked against the tensors' shapes.
INERT_KEYS = re.compile(r"(word_)?embedding_dimension|in_features|dimension|dropout")
EMBEDDING = "sentence_embedding"


@dataclass
class SentenceHead:
    """The head that the modules after the Transformer compute."""

    files: Files
    head: dict[str, Any] = field(default_factory=dict)  # the spec's section
    parameters: dict[str, dict[str, str]] = field(default_factory=dict)  # by module path: tensor name -> parameter
    logit_ids: tuple[int, ...] = ()  # LogitScore: the score is the first token's logit minus the second's

    @property
    def task(self) -> str:
        return "text-generation" if self.logit_ids else "sentence-embedding"

    def apply_to_spec(self, spec: Spec) -> Spec:
        plan, head = make_plan(spec), dict(self.head)
        if plan.encoder:
            raise BlockspecError(f"{self.files}: {MODULES} on an encoder-decoder is not supported")
        if self.logit_ids:
            if plan.head.softcap or plan.head.dense_width or max(self.logit_ids) >= plan.head.outputs:
                raise BlockspecError(
                    f"{self.files}: LogitScore needs token ids within the vocabulary, and a language-model head "
                    "with no softcap or dense layer"
                )
            head |= {"bias": True} if plan.head.bias else {}
            head |= {} if plan.head.scale == 1 else {"logit_scale": plan.head.scale}
        try:
            return load_spec(spec, {"head": head})
        except SpecError as error:
            raise BlockspecError(f"{self.files}: {MODULES} does not describe a valid head:\n{error}") from None

    def apply_to_weights(self, weights: dict[str, "Tensor"], plan: Plan) -> dict[str, "Tensor"]:
        """Return `weights`, which are the Transformer's, with the head of `plan`."""
        from blockspec.weights import Tensor

        weights = dict(weights)
        if self.logit_ids:
            weights.setdefault(HEAD_WEIGHT, weights[EMBEDDING_WEIGHT])
            for name in weights.keys() & {HEAD_WEIGHT, "head.bias"}:
                true_row, *false_rows = (weights[name].read_rows(index, index + 1) for index in self.logit_ids)
                weights[name] = Tensor.from_array(true_row - sum(false_rows))
        for path, parameters in self.parameters.items():
            tensors = self.files.read_tensors(f"{path}/{WEIGHTS}")
            actual = {name: tensor.shape for name, tensor in tensors.items()}
            expected = {name: plan.parameters[parameter].shape for name, parameter in parameters.items()}
            if actual != expected:
                raise BlockspecError(f"{self.files}/{path}: the tensors are {actual}, but the configs imply {expected}")
            weights |= {parameter: tensors[name] for name, parameter in parameters.items()}
        return weights

    def add_module(self, kind: str, path: str, is_last: bool) -> None:
        name = f"{path}/{CONFIG}"
        if kind not in ("Normalize", "Dropout") and not self.files.has_file(name):
            raise BlockspecError(f"{self.files} lacks {name}, which its {MODULES} names")
        config = Config(self.files.read_json(name), f"{self.files}/{name}")
        config.require_value("module_input_name", "causal_logits" if kind == "LogitScore" else EMBEDDING)
        config.require_value("module_output_name", EMBEDDING, *(["scores"] if kind == "Dense" and is_last else []))
        try:
            if kind == "Pooling":
                self.read_pooling(config)
            elif kind == "LogitScore":
                self.read_logit_score(config)
            elif kind == "Dense":
                self.read_dense(config, path)
            elif kind == "LayerNorm":
                self.add_transform({"type": "layer_norm"}, path, {name: name for name in ("norm.weight", "norm.bias")})
            elif kind == "Normalize" and is_last:
                self.head["normalize"] = True
            elif kind == "Normalize":
                self.add_transform({"type": "normalize"}, path, {})
        except INVALID_VALUE_ERRORS as error:
            config.raise_error(f"{config.last_key} has a value that cannot be used ({error})")
        config.reject_unknown_keys(INERT_KEYS)

    def read_pooling(self, config: Config) -> None:
        flagged_modes = [mode for flag, mode in POOL_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
        declared_modes = config.get("pooling_mode") or flagged_modes or "mean"
        names = declared_modes if isinstance(declared_modes, list) else [declared_modes]
        if unknown_modes := [name for name in names if name not in POOL_MODES]:
            config.raise_error(f"pooling_mode {unknown_modes[0]!r} is not one of {', '.join(POOL_MODES)}")
        modes = [POOL_MODES[name] for name in names]
        self.head = {"type": "pooled", "pool": modes if len(modes) > 1 else modes[0]}
        if not config.get("include_prompt", True):
            self.head["skip_prompt"] = True

    def read_logit_score(self, config: Config) -> None:
        true_id, false_id = config.get("true_token_id"), config.get("false_token_id")
        self.logit_ids = (true_id,) if false_id is None else (true_id, false_id)
        if not all(type(token_id) is int and token_id >= 0 for token_id in self.logit_ids):
            config.raise_error("true_token_id and false_token_id must be token ids")
        self.head = {"type": "classifier", "labels": 1, "pool": "last"}

    def read_dense(self, config: Config, path: str) -> None:
        class_path = config.get("activation_function", "torch.nn.Tanh")
        activation = ACTIVATIONS.get(class_path.rpartition(".")[2]) if class_path.startswith("torch.") else None
        if activation is None:
            config.raise_error(
                f"activation_function = {class_path!r} is not supported; torch.nn's {', '.join(ACTIVATIONS)} are"
            )
        if not isinstance(width := config.get("out_features"), int):
            config.raise_error("out_features must be an integer")
        has_bias, has_residual = bool(config.get("bias", True)), bool(config.get("use_residual"))
        leaf_names = ("weight", "bias") if has_bias else ("weight",)
        if config.get("module_output_name") == "scores":
            if has_residual or activation not in ("none", "tanh"):
                config.raise_error("the Dense that outputs scores supports no use_residual, and only Identity or Tanh")
            self.head |= {"type": "classifier", "labels": width, "bias": has_bias}
            self.head |= {"softcap": 1} if activation == "tanh" else {}  # softcap * tanh(x / softcap)
            self.parameters[path] = {f"linear.{leaf}": f"head.{leaf}" for leaf in leaf_names}
            return
        transform: dict[str, Any] = {"width": width, "bias": has_bias, "activation": activation}
        names = {f"linear.{leaf}": f"dense.{leaf}" for leaf in leaf_names}
        if has_residual and config.get("in_features") != width:
            names["residual.weight"] = "residual.weight"
        self.add_transform(transform | ({"residual": True} if has_residual else {}), path, names)

    def add_transform(self, transform: dict[str, Any], path: str, names: dict[str, str]) -> None:
        transforms = self.head.setdefault("transforms", [])
        if names:
            self.parameters[path] = {
                name: f"head.transforms.{len(transforms)}.{suffix}" for name, suffix in names.items()
            }
        transforms.append(transform)


def read_sentence_head(files: Files) -> SentenceHead | None:
    """Return None if there is no modules.json, or if it lists only a Transformer."""
    modules = [module if isinstance(module, dict) else {} for module in files.read_json(MODULES, list)]
    types = [str(module.get("type")) for module in modules]
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in types]
    if modules and (not SUPPORTED_ORDER.fullmatch(" ".join(kinds)) or modules[0].get("path")):
        raise BlockspecError(
            f"{files}: {MODULES} lists {', '.join(kinds)}; blockspec reads a Transformer in the directory itself, "
            "then LogitScore, or Pooling followed by any of Dense, LayerNorm, Normalize and Dropout"
        )
    for module in modules:
        Config(module, f"{files}/{MODULES}").reject_unknown_keys(re.compile("idx|name|path|type|kwargs"))
    if len(modules) < 2:
        return None
    sentence_head = SentenceHead(files)
    for kind, module in zip(kinds[1:], modules[1:], strict=True):
        sentence_head.add_module(kind, files.validate_filename(module.get("path"), MODULES), module is modules[-1])
    if sentence_head.head["type"] == "classifier" and (scores := read_cross_encoder_scores(files)):
        sentence_head.head["scores"] = scores
    return sentence_head


def read_cross_encoder_scores(files: Files) -> str | None:
    """Return `head.scores` for the activation_fn that a CrossEncoder saved beside its modules.json."""
    if not files.has_file(MODULES):
        return None
    return get_activation_scores(Config(files.read_json(MODEL_CONFIG), f"{files}/{MODEL_CONFIG}"), "activation_fn")
