"""Open a Hugging Face model: read its spec eagerly, and its weights and tokenizer lazily."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blockspec.errors import BlockspecError
from blockspec.hub.assets import read_assets
from blockspec.hub.config import Config
from blockspec.hub.families import FAMILIES
from blockspec.hub.family import BASE_SUFFIXES, INVALID_VALUE_ERRORS, Family, Head
from blockspec.hub.files import ADAPTER_CONFIG, CONFIG, MODULES, Files
from blockspec.hub.layout import Layout
from blockspec.hub.lora import Adapter
from blockspec.hub.sentence_modules import read_cross_encoder_scores, read_sentence_head
from blockspec.hub.settings import Settings
from blockspec.hub.simplify import simplify_spec
from blockspec.plan import make_plan
from blockspec.spec import Spec, load_spec

if TYPE_CHECKING:
    from blockspec.weights import Weights

CLASS_SUFFIXES = {  # by task; a language model is each family's first head
    "sequence-classification": ("ForSequenceClassification", "TextForSequenceClassification"),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering",),
    "feature-extraction": ("Model", "TextModel"),
    "sentence-embedding": BASE_SUFFIXES,
}


@dataclass(frozen=True)
class HubModel:
    spec: Spec
    open_weights: "Callable[[], Weights] | None"
    open_assets: Callable[[], Mapping[str, bytes]]


def open_hub(
    location: str | Path, revision: str | None = None, subfolder: str | None = None, *, needs_weights: bool = False
) -> HubModel:
    """Open `location`, which is a hub id, or the Path of a directory or a config file.

    Only the weights show whether a head that the config ties is really tied. With `needs_weights`, they are downloaded
    before that is decided; without it, the config decides unless they are cached.
    """
    if isinstance(location, Path) and not location.is_dir():
        if revision is not None or subfolder is not None:
            raise BlockspecError(f"revision and subfolder do not apply to {location}, which is a file")
        files = Files(location.parent)
        name = files.name if location.name == CONFIG else location.stem
        return HubModel(_read_config(files.read_json(location.name), str(location), name)[0], None, dict)

    requested_files = files = Files.open(location, revision, subfolder)
    adapter = Adapter.read(requested_files) if requested_files.has_file(ADAPTER_CONFIG) else None
    if adapter:
        files = Files.open(adapter.base, adapter.base_revision)
    if not files.has_file(CONFIG):
        raise BlockspecError(f"{files} is not a model: it has no spec.yaml and no {CONFIG}")
    config, task = files.read_json(CONFIG), adapter.task if adapter else None
    # An adapter for another task replaces the base's sentence-transformers modules, and their settings with them.
    sentence_files = (
        files if task in (None, "feature-extraction") and not requested_files.has_file(MODULES) else requested_files
    )
    sentence_head = read_sentence_head(sentence_files)
    if adapter and adapter.base_class and task is None:
        config["architectures"] = [adapter.base_class]
    task = sentence_head.task if sentence_head else task

    spec, family, head = _read_config(config, f"{files}/{CONFIG}", requested_files.name, task)
    plan = make_plan(spec)
    layout = Layout(family, head, plan, replaces_head=adapter is not None)
    if adapter and (changes := adapter.get_config_changes(layout, plan)):
        config |= changes
        plan = make_plan(spec := _read_config(config, f"{files}/{CONFIG}", requested_files.name, task)[0])
    config = {**family.token_ids, **config}
    if plan.head.kind == "classifier" and (scores := read_cross_encoder_scores(sentence_files)):
        spec = load_spec(spec, {"head.scores": scores})

    is_config_tied, has_equal_copy = plan.head.tied, None
    if is_config_tied:
        if needs_weights and not config.get("quantization_config"):
            files.fetch_weights()
        has_equal_copy = _compare_embedding_and_head(files, layout)
        if has_equal_copy is False or (adapter and adapter.is_untying(layout)):  # transformers then keeps both
            plan = make_plan(spec := load_spec(spec, {"head.tied": None}))
    if sentence_head:
        spec = sentence_head.apply_to_spec(spec)

    def open_weights() -> "Weights":
        from blockspec.hub.tensors import unpack_weights

        if method := config.get("quantization_config"):
            method_name = method.get("quant_method", "bitsandbytes") if isinstance(method, dict) else method
            raise BlockspecError(
                f"{files} is pre-quantised ({method_name}, in quantization_config), so its weights cannot be read; "
                "use the unquantised release. `show`, `compare` and `import --spec-only` need no weights"
            )
        stored = {layout.normalize_name(name): tensor for name, tensor in files.read_tensors().items()}
        if is_config_tied or head.falls_back_to_embedding:  # the table may be under either name, or both
            embedding_name, head_name = layout.find_embedding_and_head_names(stored)
            if shared_tensor := stored.get(embedding_name) or stored.get(head_name):
                tied_tensors = {embedding_name: shared_tensor, head_name: shared_tensor}
                stored = stored | tied_tensors if has_equal_copy else tied_tensors | stored
        if adapter:
            stored = adapter.merge_into(stored, layout, plan)
        weights = unpack_weights(stored, layout, plan, str(requested_files))
        return sentence_head.apply_to_weights(weights, make_plan(spec)) if sentence_head else weights

    def open_assets() -> dict[str, bytes]:
        try:
            return read_assets(files, requested_files if adapter else None, sentence_files, config, plan)
        except INVALID_VALUE_ERRORS as error:
            raise BlockspecError(f"{requested_files}: the tokenizer's files are damaged: {error}") from None

    return HubModel(spec, open_weights, open_assets)


def _read_config(data: Mapping[str, Any], origin: str, name: str, task: str | None = None) -> tuple[Spec, Family, Head]:
    config = Config(data, origin)
    if not isinstance(model_type := data.get("model_type"), str):
        config.raise_error("it has no model_type, so it is not a Hugging Face model's config")
    if model_type not in FAMILIES:
        close_matches = get_close_matches(model_type, FAMILIES, n=3)
        config.raise_error(
            f"the family {model_type!r} is not supported"
            + (f"; the nearest are {', '.join(close_matches)}" * bool(close_matches))
        )
    family = FAMILIES[model_type]
    head = _get_task_head(family, config, task) if task else _get_architecture_head(family, config)
    settings = family.read(config, head)
    if task == "feature-extraction" and settings.get_section("encoder"):
        config.raise_error(f"the task {task} is not supported for {model_type}")
    settings.values["name"] = name
    return build_spec(settings, config), family, head


def build_spec(settings: Settings, config: Config) -> Spec:
    try:
        return simplify_spec(settings)
    except (BlockspecError, *INVALID_VALUE_ERRORS) as error:
        config.raise_error(f"it does not describe a valid model:\n{error}")


def _get_architecture_head(family: Family, config: Config) -> Head:
    architectures = config.get("architectures")
    if not (isinstance(architectures, list) and architectures):
        return family.heads[0]
    name = str(architectures[0])
    matching_heads = [head for head in family.heads if name.lower() == (family.class_prefix + head.suffix).lower()]
    matching_heads += [head for head in family.heads if not head.is_base and name.endswith(head.suffix)]
    if not matching_heads:
        known_classes = ", ".join(dict.fromkeys(family.class_prefix + head.suffix for head in family.heads))
        config.raise_error(f"the architecture {name!r} is not supported; {family.model_type} has {known_classes}")
    return matching_heads[0]


def _get_task_head(family: Family, config: Config, task: str) -> Head:
    if task == "text-generation":
        return family.heads[0]
    if not (heads := [head for head in family.heads if head.suffix in CLASS_SUFFIXES[task]]):
        config.raise_error(f"the task {task} is not supported for {family.model_type}")
    return heads[0]


def _compare_embedding_and_head(files: Files, layout: Layout) -> bool | None:
    """Return whether the embedding table and the output matrix have equal bytes; None unless both are on disk."""
    extents = {layout.normalize_name(name): extent for name, extent in files.locate_tensors().items()}
    embedding_extent, head_extent = (extents.get(name) for name in layout.find_embedding_and_head_names(extents))
    return embedding_extent.has_same_bytes(head_extent) if embedding_extent and head_extent else None
