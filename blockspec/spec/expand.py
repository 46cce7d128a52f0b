"""Applies the merge rule within one spec, resolving the settings of every step of every layer.

Each value carries its source path, so that one that never has an effect is reported as unused.
"""

from dataclasses import dataclass
from typing import Any

from blockspec.layers.attention import Attention, CrossAttention
from blockspec.layers.embedding import Embedding
from blockspec.layers.ffn import Ffn
from blockspec.layers.head import Head, has_norm
from blockspec.layers.norm import BUILTIN_NORMS, Norm, QkNorm, get_norm_class, get_norm_keys
from blockspec.layers.position import Position
from blockspec.layers.residual import BranchScale, Wiring
from blockspec.layers.sublayer import BUILTIN_SUBLAYERS, SUBLAYER_PLUGINS, Sublayer, is_sublayer_kind
from blockspec.spec import rules
from blockspec.spec.diagnostics import DiagnosticCollector
from blockspec.spec.layers import assign_parameter_sets, merge_layer_settings, require_within_limit
from blockspec.spec.merge import SOURCE_PATH_KEY, Tree, get_section, merge, select_keys, tag_leaves, untag_leaves
from blockspec.spec.problems import KeyPath, Problem, SpecError
from blockspec.spec.structure import Init, StackSettings

UNREAD_ENCODER_MESSAGE = "nothing would read the encoder; add a `cross_attention` step"
MAX_EXPERTS = 200_000
NORM_IN, NORM_OUT, NORM_AFTER = ("pre", "sandwich"), ("sandwich", "output"), ("post", "deepnorm")
ADDITIVE_POSITIONS = ("learned", "sinusoidal")
STEP_WIRING_KEYS = Wiring.model_fields.keys() - {"branch_scale"}


@dataclass(frozen=True)
class BranchSettings:
    kind: str
    sublayer: Sublayer
    scale: BranchScale
    norm: Norm
    position: Position | None = None


@dataclass(frozen=True)
class StepSettings:
    branches: tuple[BranchSettings, ...]
    wiring: Wiring
    norm: Norm
    separate_norms: bool


@dataclass(frozen=True)
class ExpandedStack:
    vocab_size: int | None
    d_model: int
    max_positions: int
    causal: bool
    embedding: Embedding
    position: Position | None  # only a type that is added to the embedding
    norm: Norm
    final_norm: bool
    layers: tuple[tuple[StepSettings, ...], ...]  # layers with the same overrides are the same object
    owners: tuple[int, ...]  # the index of each layer's parameter set

    @property
    def sublayer_count(self) -> int:
        return sum(len(step.branches) for layer in self.layers for step in layer)


@dataclass(frozen=True)
class ExpandedSpec:
    stack: ExpandedStack
    encoder: ExpandedStack | None
    head: Head
    init: Init


def expand_spec(written: Tree) -> tuple[ExpandedSpec | None, list[Problem]]:
    """Return the expanded settings and the problems. The settings are valid only if all problems are unused keys."""
    missing = [
        Problem((name,), rules.REQUIRED_MESSAGE, "missing") for name in ("d_model", "n_layers") if not written.get(name)
    ]
    if missing:
        return None, missing
    tree, diagnostics = tag_leaves(written), DiagnosticCollector()
    try:
        return _expand_model(tree, diagnostics), diagnostics.collect_problems(tree)
    except SpecError as limit_error:
        return None, limit_error.problems


def _expand_model(tree: Tree, diagnostics: DiagnosticCollector) -> ExpandedSpec:
    is_bare, has_encoder = tree.get("vocab_size") is None, tree.get("encoder") is not None
    causal = _get_value(tree, "causal", True)
    if has_encoder and (is_bare or not causal):
        diagnostics.add_error(("encoder",), "an encoder-decoder needs a vocab_size and a causal decoder")
    expander = _Expander(diagnostics, (), untag_leaves(tree["d_model"]), causal, has_encoder=has_encoder)
    stack = expander.expand_stack(tree)

    head_tree = _set_default_type(get_section(tree, "head"), "none" if is_bare else "lm")
    head = diagnostics.parse_section(
        Head, head_tree, lambda head: rules.find_unused_head_keys(head, stack.embedding, causal, is_bare)
    )
    diagnostics.add_findings(head_tree, ("head",), rules.validate_head(head, stack.embedding, stack.d_model, is_bare))
    if has_norm(head, stack.embedding):
        expander.parse_norm(Norm, get_section(tree, "norm"))

    encoder = None
    if has_encoder:
        merged = _merge_encoder_settings(tree)
        encoder_expander = _Expander(diagnostics, ("encoder",), untag_leaves(merged["d_model"]), causal=False)
        encoder = encoder_expander.expand_stack(merged)
        kinds = {branch.kind for layer in stack.layers for step in layer for branch in step.branches}
        if kinds <= {"attention", "ffn"}:  # whether a plug-in reads the encoder is checked on its trace
            diagnostics.add_error(("block", "order"), UNREAD_ENCODER_MESSAGE)
    return ExpandedSpec(stack, encoder, head, Init.model_validate(untag_leaves(get_section(tree, "init"))))


def _merge_encoder_settings(tree: Tree) -> Tree:
    inherited = select_keys(tree, {*StackSettings.model_fields, *SUBLAYER_PLUGINS.classes} - {"overrides"})
    if order := get_section(tree, "block").get("order"):
        inherited["block"] = tree["block"] | {"order": _remove_cross_attention(order) or None}
    merged: Tree = merge(inherited, tree["encoder"])
    return merged | {name: merged.get(name) or tree.get(name) for name in ("d_model", "n_layers", "vocab_size")}


def _remove_cross_attention(order: list[Tree]) -> list[Tree]:
    steps = [step for step in order if step.get("cross_attention") is None]
    groups = [
        step | {"parallel": _remove_cross_attention(step["parallel"])} if step.get("parallel") else step
        for step in steps
    ]
    return [step for step in groups if step.get("parallel") != []]


def _get_value(tree: Tree, name: str, default: Any = None) -> Any:
    return default if tree.get(name) is None else untag_leaves(tree[name])


def _set_default_type(tree: Tree, default: str) -> Tree:
    return tree if tree.get("type") else tree | {"type": default}


@dataclass(frozen=True)
class _Expander:
    """Expands one stack: its layers, their steps, and each step's branches."""

    diagnostics: DiagnosticCollector
    base_path: KeyPath  # () or ("encoder",)
    d_model: int
    causal: bool
    has_encoder: bool = False

    def expand_stack(self, tree: Tree) -> ExpandedStack:
        diagnostics, is_bare = self.diagnostics, tree.get("vocab_size") is None
        embedding = diagnostics.parse_section(
            Embedding, get_section(tree, "embedding"), lambda parsed: rules.find_unused_embedding_keys(parsed, is_bare)
        )
        tree = tree | {"position": _set_default_type(get_section(tree, "position"), "none" if is_bare else "learned")}
        kind = untag_leaves(tree["position"]["type"])
        in_attention = kind not in (*ADDITIVE_POSITIONS, "none")  # if so, the branches mark it as used
        position = diagnostics.parse_section(
            Position,
            tree["position"],
            lambda parsed: rules.find_unused_position_keys(parsed, self.causal, is_bare=is_bare),
            not in_attention,
        )
        width = (embedding.project == "last" and embedding.width) or self.d_model
        diagnostics.add_findings(
            tree["position"], (*self.base_path, "position"), rules.validate_absolute_position(position, width)
        )

        layers = self.expand_layers(tree)
        self.check_overridden_positions(tree, is_additive=kind in ADDITIVE_POSITIONS)
        final_norm = _get_value(
            tree, "final_norm", not is_bare and layers[-1][-1].wiring.norm_placement not in NORM_AFTER
        )
        max_positions = _get_value(tree, "max_positions", StackSettings.model_fields["max_positions"].default)
        for steps in {id(steps): steps for steps in layers}.values():
            for branch in (branch for step in steps for branch in step.branches):
                if branch.position:
                    diagnostics.add_findings(
                        tree, self.base_path, rules.validate_max_positions(branch.position, max_positions)
                    )
        return ExpandedStack(
            vocab_size=_get_value(tree, "vocab_size"),
            d_model=self.d_model,
            max_positions=max_positions,
            causal=self.causal,
            embedding=embedding,
            position=position if kind in ADDITIVE_POSITIONS else None,
            norm=self.parse_norm(Norm, get_section(tree, "norm"), is_used=final_norm or embedding.norm),
            final_norm=final_norm,
            layers=layers,
            owners=assign_parameter_sets(tree, layers, self.base_path, diagnostics),
        )

    def expand_layers(self, tree: Tree) -> tuple[tuple[StepSettings, ...], ...]:
        default_order = BUILTIN_SUBLAYERS if self.has_encoder else ("attention", "ffn")
        override_indices, distinct_settings = merge_layer_settings(
            tree, default_order, self.base_path, self.diagnostics
        )
        steps = {
            key: tuple(self.expand_step(step, settings) for step in settings["block"]["order"])
            for key, settings in distinct_settings.items()
        }
        layers = tuple(steps[key] for key in override_indices)
        sublayers = (branch.sublayer for layer in layers for step in layer for branch in step.branches)
        expert_count = sum(
            sublayer.experts.count or 0 for sublayer in sublayers if type(sublayer) is Ffn and sublayer.experts
        )
        require_within_limit(
            expert_count <= MAX_EXPERTS, (*self.base_path, "ffn", "experts"), f"{MAX_EXPERTS:,} experts in all"
        )
        return layers

    def check_overridden_positions(self, tree: Tree, is_additive: bool) -> None:
        kinds = [
            kind for override in tree.get("overrides") or [] if (kind := get_section(override, "position").get("type"))
        ]
        for kind in kinds:
            if kind.value in ADDITIVE_POSITIONS:
                self.diagnostics.add_error(
                    kind.path, f"{kind.value} positions are added to the embedding, not to a layer"
                )
        if is_additive and all(kind.value == "none" for kind in kinds):
            self.diagnostics.used_paths -= {kind.path for kind in kinds}
            self.diagnostics.mark_unused(kinds, "on positions that were added to the embedding")

    def expand_step(self, step: Tree, layer: Tree) -> StepSettings:
        wiring_tree = merge(select_keys(layer["block"], STEP_WIRING_KEYS), select_keys(step, STEP_WIRING_KEYS))
        placement = _get_value(wiring_tree, "norm_placement", "pre")
        separate = self.has_separate_norms(step, placement)
        has_single_input_norm = placement in NORM_IN and not separate
        wiring = self.diagnostics.parse_section(
            Wiring, wiring_tree, lambda _: rules.find_unused_wiring_keys(has_single_input_norm)
        )

        inherited_keys = ("norm", "branch_scale")  # inherited by a step from its layer, and by a branch from its group
        shared = merge(
            select_keys(layer, ["norm"]) | select_keys(layer["block"], inherited_keys),
            select_keys(step, inherited_keys),
        )
        branches = tuple(
            self.expand_branch(
                branch, merge(shared, select_keys(branch, inherited_keys)), layer, separate or placement in NORM_OUT
            )
            for branch in step.get("parallel") or [step]
        )
        norm = self.parse_norm(
            Norm, get_section(shared, "norm"), is_used=has_single_input_norm or placement in NORM_AFTER
        )
        return StepSettings(branches, wiring, norm, separate)

    def has_separate_norms(self, step: Tree, placement: str) -> bool:
        group, choice = step.get("parallel"), step.get("input_norm")
        if not group or placement not in NORM_IN:
            self.diagnostics.mark_unused(choice, f"under {placement}" if group else "outside a parallel group")
            return False
        if choice is None:
            message = "a parallel group needs `input_norm: shared` (one norm) or `input_norm: separate` (one each)"
            self.diagnostics.add_error(step[SOURCE_PATH_KEY], message)
        self.diagnostics.mark_used(choice)
        return bool(untag_leaves(choice) == "separate")

    def expand_branch(self, branch: Tree, inherited: Tree, layer: Tree, is_norm_used: bool) -> BranchSettings:
        diagnostics = self.diagnostics
        kind = next(name for name, value in branch.items() if isinstance(value, dict) and is_sublayer_kind(name))
        scale = diagnostics.parse_section(
            BranchScale,
            get_section(inherited, "branch_scale"),
            lambda parsed: rules.find_unused_scale_keys(parsed.learned),
        )
        tree, norm_tree = get_section(layer, kind), get_section(inherited, "norm")
        if kind == "cross_attention":
            tree = merge(select_keys(get_section(layer, "attention"), CrossAttention.model_fields), tree)
            if not self.has_encoder:
                diagnostics.add_error(branch[SOURCE_PATH_KEY], "cross_attention belongs in a decoder with an `encoder`")
        tree = merge(tree, branch[kind])
        if kind == "ffn":
            ffn = diagnostics.parse_section(Ffn, tree, rules.find_unused_ffn_keys)
            diagnostics.add_findings(tree, (*self.base_path, kind), rules.validate_ffn(ffn, self.d_model))
            return BranchSettings(
                kind, ffn, scale, self.parse_norm(Norm, norm_tree, is_used=is_norm_used or ffn.hidden_norm)
            )
        if kind not in BUILTIN_SUBLAYERS:  # only a plug-in's trace shows whether it uses the layer's norm and positions
            sublayer = diagnostics.parse_plugin_section(
                SUBLAYER_PLUGINS.classes[kind], tree, (*branch[SOURCE_PATH_KEY], kind)
            )
            diagnostics.mark_used(tree)
            position = self.parse_position(get_section(layer, "position"), None)
            return BranchSettings(kind, sublayer, scale, self.parse_norm(Norm, norm_tree), position)

        position_tree = get_section(layer, "position") if kind == "attention" else {}
        has_rope = _get_value(position_tree, "type") == "rope"
        attention = diagnostics.parse_section(
            Attention, tree, lambda parsed: rules.find_unused_attention_keys(parsed, self.causal, has_rope)
        )
        findings = list(rules.validate_attention(attention, self.d_model))
        diagnostics.add_findings(tree, (*self.base_path, "attention"), findings)
        if attention.qk_norm is not None:
            merged = merge(norm_tree, tree["qk_norm"], "norm")
            qk_norm = self.parse_norm(QkNorm, merged, rules.find_unused_qk_norm_keys(has_rope))
            attention = attention.model_copy(update={"qk_norm": qk_norm})
        norm = self.parse_norm(Norm, norm_tree, is_used=is_norm_used or attention.latent is not None)
        if kind == "cross_attention":
            shared_fields = {name: getattr(attention, name) for name in CrossAttention.model_fields}
            return BranchSettings(kind, CrossAttention.model_construct(**shared_fields), scale, norm)
        return BranchSettings(kind, attention, scale, norm, self.parse_position(position_tree, attention, not findings))

    def parse_norm[NormType: Norm](
        self, norm_type: type[NormType], tree: Tree, unused: rules.Findings = (), is_used: bool = True
    ) -> NormType:
        """Parse `tree` as `norm_type`, and validate its keys against the norm's plug-in, if any."""
        norm = self.diagnostics.parse_section(
            norm_type, tree, lambda norm: [*unused, *rules.find_unused_norm_keys(norm)], is_used
        )
        if norm.type not in BUILTIN_NORMS:
            self.diagnostics.parse_plugin_section(
                get_norm_class(norm.type), select_keys(tree, get_norm_keys(norm.type)), (*self.base_path, "norm")
            )
        return norm

    def parse_position(self, tree: Tree, attention: Attention | None, sizes_known: bool = False) -> Position | None:
        """Parse the position settings that apply inside attention. Return None for additive or unset types."""
        if _get_value(tree, "type") in (None, *ADDITIVE_POSITIONS):
            return None
        latent = attention is not None and attention.latent is not None
        position = self.diagnostics.parse_section(
            Position, tree, lambda parsed: rules.find_unused_position_keys(parsed, self.causal, latent)
        )
        if attention is None:
            self.diagnostics.add_findings(
                tree, (*self.base_path, "position"), rules.validate_position(position, self.causal)
            )
        elif sizes_known:
            findings = rules.validate_attention_position(position, attention, self.d_model, self.causal)
            self.diagnostics.add_findings(tree, (*self.base_path, "position"), findings)
        return position
