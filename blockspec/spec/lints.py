"""Lints: settings that are valid but probably unintended."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from blockspec.layers.sublayer import BUILTIN_SUBLAYERS
from blockspec.spec.builtin import PUBLISHED_SPEC_DIRECTORY
from blockspec.spec.expand import NORM_AFTER, ExpandedStack
from blockspec.spec.loading import Changes, find_origin, load_source_chain, load_spec, parse_changes
from blockspec.spec.model import Spec
from blockspec.spec.problems import KeyPath, Problem

MAX_POST_NORM_SUBLAYERS = 48  # sublayers; BERT-large, at 48, trains with warm-up
MIN_SANDWICH_SUBLAYERS = 24


def lint(spec: Spec, source: str | Path | None = None, changes: Changes = ()) -> list[Problem]:
    """Return the warnings and hints for `spec`.

    Given the `source` and `changes` that `spec` was loaded from, problems get source locations, and those inherited
    from a published model are suppressed.
    """
    expanded = spec.expand()
    problems = list(_lint_stack(expanded.stack, ()))
    if expanded.encoder:
        problems += _lint_stack(expanded.encoder, ("encoder",))
    if source is None or not problems:
        return problems
    sources = [*load_source_chain(source), *parse_changes(changes)]
    published_files = [
        spec_source.document.file
        for spec_source in sources
        if spec_source.document and Path(spec_source.document.file).parent == PUBLISHED_SPEC_DIRECTORY
    ]
    suppressed = lint(load_spec(published_files[-1])) if published_files else []
    located = [(find_origin(sources, problem.path), problem) for problem in problems if problem not in suppressed]
    return [sources[index].locate(replace(problem, path=path)) for (index, path), problem in located]


def _lint_stack(stack: ExpandedStack, base_path: KeyPath) -> Iterator[Problem]:
    steps = [step for layer in stack.layers for step in layer]
    placements = [step.wiring.norm_placement for step in steps]
    attention_branches = [branch for step in steps for branch in step.branches if branch.kind == "attention"]
    is_bare = stack.vocab_size is None  # a component of a larger model, which may supply positions and a final norm
    placement_path = (*base_path, "block", "norm_placement")

    if placements[-1] in ("pre", "sandwich") and not stack.final_norm and not is_bare:
        reason = "the residual stream grows with depth, and reaches the head at that size"
        yield Problem((*base_path, "final_norm"), f"pre-norm without a final norm: {reason}", "warning")
    if placements[-1] in NORM_AFTER and stack.final_norm:
        reason = "the last step has just normalised the same values"
        yield Problem(
            (*base_path, "final_norm"), f"a final norm straight after a post-norm adds little: {reason}", "warning"
        )
    is_half_step = all(branch.scale.init != 1 for branch in steps[0].branches)  # intentional in a Macaron block
    if (
        attention_branches
        and all(branch.kind == "ffn" for branch in steps[0].branches)
        and not is_half_step
        and not is_bare
    ):
        reason = "it sees each token alone, so it can learn little that the embedding could not"
        yield Problem((*base_path, "block", "order"), f"an FFN comes ahead of all attention: {reason}", "warning")
    has_position_signal = stack.position is not None or any(
        (branch.position is not None and branch.position.type != "none")
        or getattr(branch.sublayer, "radius", None) is not None
        for branch in attention_branches
    )
    has_plugin = any(branch.kind not in BUILTIN_SUBLAYERS for step in steps for branch in step.branches)
    if attention_branches and not stack.causal and not has_position_signal and not is_bare and not has_plugin:
        reason = "shuffling the tokens only shuffles the outputs, so word order is invisible"
        yield Problem((*base_path, "position"), f"bidirectional attention has no position signal: {reason}", "warning")
    post_norm_count = sum(step.wiring.norm_placement == "post" and step.wiring.skip_scale is None for step in steps)
    if post_norm_count > MAX_POST_NORM_SUBLAYERS:
        reason = "early updates are large and training often diverges; `deepnorm` bounds them"
        yield Problem(placement_path, f"post-norm at {post_norm_count} sublayers without DeepNorm: {reason}", "warning")
    if 2 * placements.count("sandwich") > len(placements) and stack.sublayer_count < MIN_SANDWICH_SUBLAYERS:
        reason = "they double the norms to limit residual growth, which occurs mainly in deep stacks"
        yield Problem(
            placement_path, f"sandwich norms in a stack of only {stack.sublayer_count} sublayers: {reason}", "hint"
        )
