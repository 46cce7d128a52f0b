"""Convert between Hugging Face tensors and blockspec parameters. Rows are read lazily."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from blockspec.errors import BlockspecError
from blockspec.hub.layout import HEAD_WEIGHT, Layout, TensorLocation
from blockspec.ops.operations import Attend
from blockspec.plan import Plan
from blockspec.plan.target import DTYPES
from blockspec.weights import Array, Tensor, Weights, concatenate
from blockspec.weights.listing import format_name_lists

LEGACY_BUFFER_PATTERN = r".*\.(rotary_emb\.inv_freq|position_ids|token_type_ids|masked_bias|att(n|ention)\.bias)"


@dataclass
class ParameterGroup:
    """The parameters that one Hugging Face tensor holds."""

    location: TensorLocation
    members: dict[int | None, list[tuple[int, str]]] = field(default_factory=dict)  # by expert: (rank, parameter name)

    def iterate_members(self) -> Iterator[tuple[int | None, list[str]]]:
        return ((expert, [name for _, name in sorted(members)]) for expert, members in self.members.items())


def unpack_weights(stored: Weights, layout: Layout, plan: Plan, origin: str) -> dict[str, Tensor]:
    """Return every parameter of `plan` from `stored`, a mapping by normalised tensor name.

    Raise BlockspecError if a tensor is missing, unused or of the wrong shape.
    """
    tensors = dict(stored)
    shapes = {name: parameter.shape for name, parameter in plan.parameters.items()}
    weights, parameter_groups, missing = {}, dict[str, ParameterGroup](), []
    aliases: dict[str, str] = {}  # alias that is also present -> the tensor that it must equal
    embedding_name, head_name = layout.find_embedding_and_head_names(tensors) if plan.head.tied else ("", "")
    if (
        embedding_name in tensors
        and head_name in tensors
        and not _are_tensors_equal(head_tensor := tensors.pop(head_name), tensors[embedding_name])
    ):
        weights[HEAD_WEIGHT] = head_tensor  # reported, with the fix, when the weights are checked against the tied spec
    for name, shape in shapes.items():
        locations = layout.list_locations(name)
        if locations[0].is_stored_by_row:
            row_names = [locations[0].name.replace("#", str(row)) for row in range(shape[0])]
            if all(row in tensors for row in row_names):
                tensors[locations[0].name] = concatenate([tensors.pop(row).add_leading_axis() for row in row_names])
        if present := [location for location in locations if location.name in tensors]:
            _add_member(parameter_groups, present[0], name)
            aliases |= {location.name: present[0].name for location in present[1:]}
        elif locations[0].stored_as.is_optional_row:
            weights[name] = Tensor.from_array(np.zeros(shape, np.float32))
        else:
            missing.append(locations[0].name)

    unused_pattern = re.compile("|".join(filter(None, (LEGACY_BUFFER_PATTERN, layout.unused_pattern))))
    leftover_names = [name for name in tensors if name not in parameter_groups and not unused_pattern.fullmatch(name)]
    mismatches = {
        "missing": list(dict.fromkeys(missing)),
        "unused": [name for name in leftover_names if name not in aliases],
        "different from the tensor it is tied to": [
            alias
            for alias in leftover_names
            if alias in aliases and not _are_tensors_equal(tensors[alias], tensors[aliases[alias]])
        ],
        "pre-quantised": [
            f"{name} is {tensors[name].dtype}" for name in parameter_groups if tensors[name].dtype not in DTYPES
        ],
        "of the wrong shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
            for name, parameter_group in parameter_groups.items()
            if tensors[name].shape != (shape := _get_stored_shape(parameter_group, shapes))
        ],
    }
    if any(mismatches.values()):
        raise BlockspecError(f"{origin}: the tensors do not match the config:{format_name_lists(mismatches)}")

    cache = threading.local()  # reading a column needs every stored row, so each thread caches one matrix

    def read_matrix(name: str, expert: int | None) -> Array:
        if getattr(cache, "key", None) != (name, expert):
            cache.key = cache.values = None  # free the previous matrix first
            values = tensors[name].read() if expert is None else tensors[name].read_rows(expert, expert + 1)[0]
            cache.key, cache.values = (name, expert), values.T if parameter_groups[name].location.transposed else values
        return np.asarray(cache.values)

    count_groups = _make_group_counter(plan)
    for name, parameter_group in parameter_groups.items():
        for expert, members in parameter_group.iterate_members():
            sizes, tensor = [shapes[member][0] for member in members], tensors[name]
            shape = (sum(sizes), *shapes[members[0]][1:])
            if parameter_group.location.stored_as.is_optional_row:
                tensor = replace(Tensor.from_array(tensor.read()[0]), dtype=tensor.dtype)
            elif parameter_group.location.transposed or expert is not None:
                tensor = _make_matrix_view(shape, tensor.dtype, read_matrix, name, expert)
            parts = _split_fused_tensor(tensor, sizes, count_groups(parameter_group.location, members[0]))
            weights |= dict(zip(members, parts, strict=True))
    return weights


def pack_weights(weights: Weights, layout: Layout, plan: Plan) -> dict[str, Tensor]:
    parameter_groups: dict[str, ParameterGroup] = {}
    for name in weights:
        default, *aliases = layout.list_locations(name)
        for location in (default, *(alias for alias in aliases if alias.stored_as.is_required_alias)):
            _add_member(parameter_groups, location, name)
    shapes, count_groups = {name: tensor.shape for name, tensor in weights.items()}, _make_group_counter(plan)

    def make_row_reader(parameter_group: ParameterGroup) -> Callable[[int, int], Array]:
        def fuse_members(members: list[str]) -> Array:
            location = parameter_group.location
            group_count, parts = count_groups(location, members[0]), [weights[member].read() for member in members]
            fused = np.concatenate([part.reshape(group_count, -1, *part.shape[1:]) for part in parts], axis=1)
            fused = fused.reshape(-1, *parts[0].shape[1:])
            return fused.T if location.transposed else fused[None] if location.stored_as.is_optional_row else fused

        members = dict(parameter_group.iterate_members())
        if None in members:
            return lambda start, stop: fuse_cached(fuse_members, tuple(members[None]))[start:stop]
        return lambda start, stop: np.stack([fuse_members(members[expert]) for expert in range(start, stop)])

    @lru_cache(maxsize=1)
    def fuse_cached(fuse_members: Callable[[list[str]], Array], members: tuple[str, ...]) -> Array:
        return fuse_members(list(members))

    stored = {}
    for parameter_group in parameter_groups.values():
        location = parameter_group.location
        tensor = concatenate([weights[name] for _, names in parameter_group.iterate_members() for name in names])
        if (
            location.transposed
            or location.stored_as.interleaved
            or location.stored_as.is_optional_row
            or location.expert is not None
        ):
            tensor = Tensor(_get_stored_shape(parameter_group, shapes), make_row_reader(parameter_group), tensor.dtype)
        if location.is_stored_by_row:
            for row, values in enumerate(tensor.read()):
                stored[location.full_name.replace("#", str(row))] = replace(
                    Tensor.from_array(values), dtype=tensor.dtype
                )
        else:
            stored[location.full_name] = tensor
    return stored


def _add_member(parameter_groups: dict[str, ParameterGroup], location: TensorLocation, name: str) -> None:
    group = parameter_groups.setdefault(location.name, ParameterGroup(location))
    group.members.setdefault(location.expert, []).append((location.rank, name))


def _get_stored_shape(parameter_group: ParameterGroup, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    expert, members = next(parameter_group.iterate_members())
    shape = (sum(shapes[name][0] for name in members), *shapes[members[0]][1:])
    shape = shape[::-1] if parameter_group.location.transposed else shape
    is_stacked = expert is not None or parameter_group.location.stored_as.is_optional_row
    return (len(parameter_group.members), *shape) if is_stacked else shape


def _make_group_counter(plan: Plan) -> Callable[[TensorLocation, str], int]:
    """Return a function that counts a fused tensor's interleaved groups, given its first parameter's name."""
    attentions = {
        name: attend for prefix, trace in plan.traces for name, attend in trace.find_operations(Attend, prefix).items()
    }

    def count_groups(location: TensorLocation, name: str) -> int:
        if location.stored_as.interleaved == "rows":
            return plan.parameters[name].shape[0]
        attention = attentions.get(name.rsplit(".", 2)[0])
        return attention.kv_heads if location.stored_as.interleaved and attention else 1

    return count_groups


def _split_fused_tensor(fused: Tensor, sizes: Sequence[int], group_count: int) -> list[Tensor]:
    stride = sum(sizes) // group_count

    def slice_part(offset: int, size: int) -> Tensor:
        group_rows = size // group_count

        def read_rows(start: int, stop: int) -> Array:
            chunks = [
                fused.read_rows(
                    first_row + max(start - group * group_rows, 0),
                    first_row + min(stop - group * group_rows, group_rows),
                )
                for group in range(start // group_rows, (stop - 1) // group_rows + 1)
                for first_row in [group * stride + offset]
            ]
            return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

        return Tensor((size, *fused.shape[1:]), read_rows, fused.dtype)

    return (
        [fused]
        if len(sizes) == 1
        else [slice_part(sum(sizes[:index]) // group_count, size) for index, size in enumerate(sizes)]
    )


def _make_matrix_view(
    shape: tuple[int, ...], dtype: str, read_matrix: Callable[[str, int | None], Array], name: str, expert: int | None
) -> Tensor:
    return Tensor(shape, lambda start, stop: read_matrix(name, expert)[start:stop], dtype)


def _are_tensors_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or (
        first.shape == second.shape and all(map(np.array_equal, first.iterate_chunks(), second.iterate_chunks()))
    )
