"""Find a large head's maximum logit without reading the whole matrix.

An int8 copy gives every logit an upper bound. With w and x rounded to w' and x' in steps of s,

    w . x  =  w' . x' + (w - w') . x' + w . (x - x')  <=  w' . x' + s |x'|_1 / 2 + |w| |x - x'|.

A token whose bound is below some exact logit cannot be the argmax. The remaining tokens are computed in fp32.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from blockspec.ops.operations import Normalize
from blockspec.quantize.formats import INT8_ZERO_POINT, PAIR_LIMIT
from blockspec.weights import Array, Tensor
from blockspec_onnx.graph import Type, Value, concat
from blockspec_onnx.products import emit_product
from blockspec_onnx.quantized import MAX_ACTIVATION_CODE, emit_integer_product, quantize_activations
from blockspec_onnx.scope import Scope

MIN_SHORTLIST_WEIGHTS = 1 << 22  # weights; a smaller head fits in the CPU cache
MAX_SHORTLIST_DIVISOR = 8  # above 1/8 of the vocabulary, gathering rows costs more than reading them all
PARTITION_SIZE = 1 << 23  # codes in one partition of the table, which is transposed in memory
SAMPLE_ROWS = 512
MAX_WEIGHT_CODE = PAIR_LIMIT // 2
EPSILON = 1e-30
EXCLUDED_LOGIT = -1e20  # not the upper bound, which a softcap could round to a tie with the maximum


def has_shortlist(root: Scope, matrix: str) -> bool:
    job = root.job
    is_cpu_fp32 = job.target.name == "cpu" and job.target.dtype == "fp32" and job.quantized is None
    is_large = job.plan.parameters[matrix].size >= MIN_SHORTLIST_WEIGHTS
    is_checked = "pair_mask" not in job.target.inputs  # parity does not decode such graphs as Session does
    return is_cpu_fp32 and is_large and is_checked and job.plan.generates and job.plan.head.scale > 0


@dataclass
class Shortlist:
    """The bound holds in any coordinates, and is tight in (row - centre) * gain and (x - origin) / gain."""

    root: Scope
    matrix: str
    bias: Value | None

    def __post_init__(self) -> None:
        self.table, self.graph = self.root.job.weights[self.matrix], self.root.graph
        self.vocab_size, self.width = self.table.shape

    @cached_property
    def coordinates(self) -> Array:
        """[centre, gain, origin]. The gain balances the table's column scales against the final norm's."""
        weights = self.root.job.weights
        norm = self.root.job.plan.stack.final_trace.find_operations(Normalize).get("final_norm")
        if norm and norm.shape[-1] != self.width:  # the head projects the norm's output to another width
            norm = None
        rows = self.table.read_rows(self.vocab_size // 4, min(self.vocab_size // 4 + SAMPLE_ROWS, self.vocab_size))
        norm_gains = abs(weights["final_norm.weight"].read() + norm.gain_offset) if norm and norm.weight else 1
        origin = weights["final_norm.bias"].read() if norm and norm.bias else 0
        with np.errstate(all="ignore"):
            ratios = np.sqrt((norm_gains + EPSILON) / (rows.std(axis=0) + EPSILON))
            gain = np.nan_to_num(ratios / np.median(ratios), nan=1).clip(1 / 32, 32)
        return np.stack(np.broadcast_arrays(rows.mean(axis=0), gain, origin), dtype=np.float32)

    def transform_rows(self, start: int, stop: int) -> Iterator[tuple[Array, Array]]:
        """Yield chunks of rows `start` to `stop` in the transformed coordinates, with each row's quantisation step."""
        centre, gain, _ = self.coordinates
        for rows in self.table.slice_rows(start, stop).iterate_chunks():
            rows = rows - centre
            rows *= gain
            yield rows, np.maximum(rows.max(axis=1), -rows.min(axis=1)).clip(EPSILON) / MAX_WEIGHT_CODE

    def compute_codes(self, start: int, stop: int) -> Iterator[Array]:
        columns = []
        for rows, steps in self.transform_rows(start, stop):
            with np.errstate(invalid="ignore"):  # a non-finite row gets a non-finite bound
                columns.append(np.rint(np.divide(rows, steps[:, None], out=rows), out=rows).astype(np.int8).T.copy())
        yield np.concatenate(columns, axis=1)

    def compute_row_statistics(self) -> Iterator[Array]:
        """Yield for each row: its step, its L2 norm, its logit at the origin minus the centre's, and 1."""
        _, gain, origin = self.coordinates
        for rows, steps in self.transform_rows(0, self.vocab_size):
            row_norms, origin_logits = (
                np.sqrt(np.einsum("ij,ij->i", rows, rows)),
                np.einsum("ij,j->i", rows, origin / gain),
            )
            yield np.stack([steps, row_norms, origin_logits, np.ones_like(steps)], axis=1)

    def reserve_tensor(self, label: str, *tensor_arguments: object) -> Value:
        return self.graph.add_initializer(self.root.job.store.reserve(f"head.shortlist.{label}", *tensor_arguments))  # type: ignore[arg-type]

    def emit_upper_bounds(self, x: Value) -> Value:
        """Return an upper bound on each logit, [rows, vocabulary]."""
        lazy_coordinates = Tensor((3, self.width), lambda start, stop: self.coordinates[start:stop])
        coordinates = self.root.store_tensor("head.shortlist.coordinates", lazy_coordinates, Type.FLOAT)
        centre, gain, origin = (coordinates.slice(0, index, index + 1) for index in range(3))
        row_statistics = self.reserve_tensor("measures", Type.FLOAT, (self.vocab_size, 4), self.compute_row_statistics)
        transformed = (x - origin) / gain
        codes, max_abs = quantize_activations(transformed)
        rounded = (codes.to(Type.FLOAT) - INT8_ZERO_POINT) * (max_abs / MAX_ACTIVATION_CODE)
        products = []
        for start in range(0, self.vocab_size, partition_rows := max(PARTITION_SIZE // self.width // 64, 1) * 64):
            stop = min(start + partition_rows, self.vocab_size)
            partition = self.reserve_tensor(
                f"{start}", Type.INT8, (self.width, stop - start), partial(self.compute_codes, start, stop)
            )
            products.append(
                emit_integer_product(
                    codes,
                    max_abs,
                    partition,
                    row_statistics.slice(0, start, stop).take(0, axis=1) / MAX_ACTIVATION_CODE,
                )
            )
        factors = [rounded.reduce("L1", 1) / 2, (transformed - rounded).reduce("L2", 1), max_abs * 0 + 1]
        margins = concat([*factors, x.op("Gemm", centre, transB=1)], axis=1).op("Gemm", row_statistics, transB=1)
        return concat(products, axis=1) + margins + (self.bias or 0)

    def emit_exact_logits(self, x: Value, token_ids: Value) -> Value:
        """Return the fp32 logits of `token_ids`, [rows, tokens]."""
        logits = x.op("Gemm", self.root.emit_parameter(Type.FLOAT, self.matrix).take(token_ids), transB=1)
        return logits + (self.bias.take(token_ids) if self.bias else 0)

    def emit_logits(self, x: Value, is_token: Value) -> Value:
        """If the `best_only` input is true, tokens that are no non-padding row's argmax may get `EXCLUDED_LOGIT`."""
        graph = self.graph

        def emit_candidates() -> list[Value]:
            bounds = self.emit_upper_bounds(x)
            top_bound_ids = bounds.op("ArgMax", axis=1, keepdims=0)
            # The logits of padding may all be equal, which would keep every token in the shortlist.
            threshold = self.emit_exact_logits(x, top_bound_ids).reduce("Max", 1).where(is_token, math.inf)
            token_ids = (~((bounds - threshold).reduce("Max", 0) < 0)).squeeze(0).op("NonZero").squeeze(0)
            return [
                concat([token_ids, top_bound_ids], axis=0),
                token_ids.size(0) <= self.vocab_size // MAX_SHORTLIST_DIVISOR,
            ]

        def emit_sparse_logits() -> list[Value]:
            excluded_logits = graph.constant(EXCLUDED_LOGIT, Type.FLOAT).expand(x.size(0), self.vocab_size)
            return [
                excluded_logits.op(
                    "ScatterElements", token_ids.expand(x.size(0), 1), self.emit_exact_logits(x, token_ids), axis=1
                )
            ]

        token_ids, is_short = graph.emit_if(
            graph.add_input("best_only", Type.BOOL, 1, default=[False]),
            emit_candidates,
            lambda: [graph.constant([0]), graph.constant([False], Type.BOOL)],
        )
        return graph.emit_if(
            is_short, emit_sparse_logits, lambda: [emit_product(self.root, x, [self.matrix], self.bias)]
        )[0]
