"""Matches stored weights to a Plan that may have been edited since."""

import logging
from dataclasses import replace

from blockspec.errors import BlockspecError
from blockspec.plan import Plan
from blockspec.weights import Tensor, Weights, concatenate, create_seeded_tensor
from blockspec.weights.listing import format_name_lists

EMBEDDING_TABLE_NAMES = tuple(f"embedding.{table}.weight" for table in ("tokens", "positions", "token_types"))


def match_weights(stored: Weights, plan: Plan, seed: int, init_missing: bool) -> dict[str, Tensor]:
    """Keep each `stored` tensor whose name and shape match `plan`. Any mismatch requires `init_missing`."""
    expected = plan.parameters
    matching_names = {
        name for name, parameter in expected.items() if name in stored and stored[name].shape == parameter.shape
    }
    unexpected_names = [name for name in stored if name not in expected]
    missing_names = [name for name in expected if name not in stored]
    reshaped_names = [name for name in expected if name in stored and name not in matching_names]
    shape_changes = [f"{name} {list(stored[name].shape)} -> {list(expected[name].shape)}" for name in reshaped_names]
    if (unexpected_names or missing_names or reshaped_names) and not init_missing:
        mismatches = format_name_lists(
            {"would be lost": unexpected_names, "would be new": missing_names, "would change shape": shape_changes}
        )
        hint = "To drop unused weights and initialise the others, pass --init-missing (init_missing=True)."
        if plan.head.tied and unexpected_names == ["head.weight"]:
            hint = f"The head is tied, but the weights have an output matrix. To keep it: --set head.tied=false\n{hint}"
        raise BlockspecError(f"the weights do not fit the spec:{mismatches}\n{hint}")

    weights = {
        name: stored[name] if name in matching_names else create_seeded_tensor(name, parameter, seed)
        for name, parameter in expected.items()
    }
    resized_names = [
        name
        for name in reshaped_names
        if _is_token_indexed(name, plan) and stored[name].shape[1:] == expected[name].shape[1:]
    ]
    weights |= {name: _resize_rows(stored[name], weights[name]) for name in resized_names}
    initialized_names = [name for name in (*missing_names, *reshaped_names) if name not in resized_names]
    if changes := format_name_lists(
        {
            "dropped": unexpected_names,
            "initialised": initialized_names,
            "resized, keeping their first rows": resized_names,
        }
    ):
        logging.getLogger("blockspec").warning("The edit changes the weights:%s", changes)
    return weights


def _is_token_indexed(name: str, plan: Plan) -> bool:
    """Return whether each row of `name` belongs to one token or position, so that it stays valid after resizing."""
    return name.endswith(EMBEDDING_TABLE_NAMES) or (
        name in ("head.weight", "head.bias") and plan.head.kind in ("lm", "masked_lm")
    )


def _resize_rows(stored: Tensor, seeded: Tensor) -> Tensor:
    stored_row_count, added_row_count = stored.shape[0], seeded.shape[0] - stored.shape[0]
    if added_row_count < 0:
        return replace(stored, shape=seeded.shape)
    return concatenate(
        [
            stored,
            Tensor(
                (added_row_count, *stored.shape[1:]),
                lambda start, stop: seeded.read_rows(stored_row_count + start, stored_row_count + stop),
            ),
        ]
    )
