"""Matrix products and lookups on quantised matrices. Each token's result is independent of the other tokens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from blockspec.quantize.formats import INT8_ZERO_POINT, Format, QuantizedModel, unpack_codes
from blockspec.weights import Array, Tensor
from blockspec.weights.tensor import encode_floats
from blockspec_onnx.graph import FLOAT_NAMES, MICROSOFT, Type, Value
from blockspec_onnx.scope import Scope

MAX_ACTIVATION_CODE = 127  # the int8 code of a token's largest absolute activation
INT8_ACCURACY_LEVEL = 4  # the accuracy_level at which MatMulNBits quantises each block of activations to int8


@dataclass
class QuantizedMatrices:
    """Concatenated matrices of one format. Experts' are stacked along axis 0, which `select_experts` indexes."""

    scope: Scope
    matrix_names: list[list[str]]  # one list for each expert, or a single list
    select_experts: Callable[[Value], Value] | None = None

    def __post_init__(self) -> None:
        assert self.scope.job.quantized is not None
        self.quantized: QuantizedModel = self.scope.job.quantized
        shapes = [self.quantized.float_weights[name].shape for name in self.matrix_names[0]]
        self.row_count, self.column_count = sum(shape[0] for shape in shapes), shapes[0][1]
        self.format: Format = self.quantized.formats[self.matrix_names[0][0]]
        self.block_count, self.block_size = self.format.get_block_layout(self.column_count)
        self.name = "+".join(self.matrix_names[0]) + (".stacked" if self.select_experts else "")

    def store_component(
        self, component: str, label: str, dtype: Type, convert: Callable[[Array], Array], *shape: int
    ) -> Value:
        def read_chunks() -> Iterator[Array]:
            for names in self.matrix_names:
                yield convert(np.concatenate([self.quantized.load_array(name, component) for name in names]))

        stacked_shape = (len(self.matrix_names), *shape) if self.select_experts else shape
        value = self.scope.graph.add_initializer(
            self.scope.job.store.reserve(f"{self.name}.{label}", dtype, stacked_shape, read_chunks)
        )
        return self.select_experts(value) if self.select_experts else value

    def emit_codes(self) -> Value:
        size = self.block_size * self.format.bits // 8
        return self.store_component("codes", "codes", Type.UINT8, np.asarray, self.row_count, self.block_count, size)

    def emit_scales(self, dtype: Type) -> Value:
        """The cpu target stores scales in bf16; they are cast to fp32 when the graph is loaded."""
        storage_dtype = (
            Type.BFLOAT16 if dtype == Type.FLOAT and not (self.scope.is_cuda or self.scope.is_portable) else dtype
        )
        label = f"scales.{FLOAT_NAMES[storage_dtype]}"
        return self.store_component(
            "scales",
            label,
            storage_dtype,
            lambda scales: encode_floats(scales, FLOAT_NAMES[storage_dtype]),
            self.row_count,
            self.block_count,
        )

    def emit_dequantized(self, dtype: Type, select_rows: Callable[[Value], Value] = lambda value: value) -> Value:
        """Dequantise to [row_count, column_count], with standard operators only."""

        def convert_codes(packed: Value) -> Value:
            if self.format.bits == 8:
                return packed.to(dtype)
            nibble_table = self.scope.graph.constant(unpack_codes(np.arange(256, dtype=np.uint8)[:, None], 4), dtype)
            return nibble_table.take(packed.to(Type.INT32))

        codes = convert_codes(select_rows(self.emit_codes())).reshape(-1, self.block_count, self.block_size)
        values = (codes - self.format.zero_point) * select_rows(self.emit_scales(dtype)).to(dtype).reshape(
            -1, self.block_count, 1
        )
        values = values.reshape(-1, self.block_count * self.block_size)
        return (
            values if self.block_count * self.block_size == self.column_count else values.slice(1, 0, self.column_count)
        )

    def emit_vector(self, label: str, vectors: Mapping[str, Array], dtype: Type) -> Value | None:
        name = self.matrix_names[0][0]
        return (
            self.scope.store_tensor(f"{name}.{label}", Tensor.from_array(vectors[name][None]), dtype)
            if name in vectors
            else None
        )

    def emit_lookup(self, ids: Value, dtype: Type) -> Value:
        gain, centre = self.emit_vector("input_gain", self.quantized.input_gains, dtype), self.emit_centre(dtype)
        return self.emit_dequantized(dtype, lambda value: value.take(ids)) * (gain or 1) + (centre or 0)

    def emit_centre(self, dtype: Type) -> Value | None:
        return self.emit_vector("centre", self.quantized.centres, dtype)

    def multiply(self, x: Value, bias: Value | None) -> Value:
        smoothed, centre = x, self.emit_centre(x.dtype)
        if gain := self.emit_vector("input_gain", self.quantized.input_gains, x.dtype):
            smoothed = _memoize_on_input(
                x, self.quantized.input_gains[self.matrix_names[0][0]].tobytes(), lambda: x * gain
            )
        return self.multiply_codes(smoothed, bias) + (x.op("Gemm", centre, transB=1) if centre else 0)

    def multiply_codes(self, x: Value, bias: Value | None) -> Value:
        scope = self.scope
        if scope.is_portable:
            return x.op("Gemm", self.emit_dequantized(x.dtype), bias, transB=1)
        if self.format.block is None:
            return self.multiply_integers(x) + (bias or 0)
        y = x.op(
            "MatMulNBits",
            *(self.emit_codes(), self.emit_scales(x.dtype).to(x.dtype), None, None, None if scope.is_cuda else bias),
            K=self.column_count,
            N=self.row_count,
            bits=self.format.bits,
            block_size=self.block_size,
            accuracy_level=None if scope.is_cuda or scope.job.emulate_in_fp32 else INT8_ACCURACY_LEVEL,
            domain=MICROSOFT,
        )
        return y + (bias or 0) if scope.is_cuda else y

    def multiply_per_row(self, x: Value) -> Value:
        """Multiply each row of `x` by its own expert's matrix."""
        matrices = self.emit_dequantized(x.dtype).reshape(-1, self.row_count, self.column_count)
        return (matrices @ x.unsqueeze(2)).squeeze(2)

    def multiply_integers(self, x: Value) -> Value:
        weights = self.store_component(
            "codes",
            "codes",
            Type.INT8,
            lambda codes: (codes[:, 0] ^ INT8_ZERO_POINT).T,
            self.column_count,
            self.row_count,
        )
        scales = self.store_component(
            "scales", "scales", Type.FLOAT, lambda values: values / MAX_ACTIVATION_CODE, self.row_count
        )
        return emit_integer_product(*_memoize_on_input(x, "codes", lambda: quantize_activations(x)), weights, scales)


def quantize_activations(x: Value) -> tuple[Value, Value]:
    """Return (codes, max_abs), where x = (codes - INT8_ZERO_POINT) * max_abs / MAX_ACTIVATION_CODE for each token."""
    scale, zero_point = (
        x.graph.constant(1 / MAX_ACTIVATION_CODE, Type.FLOAT),
        x.graph.constant(INT8_ZERO_POINT, Type.UINT8),
    )
    max_abs = x.op("Abs").reduce("Max", 1)  # an all-zero token gets arbitrary codes, which max_abs = 0 cancels
    return (x / max_abs).op("QuantizeLinear", scale, zero_point, dtype=Type.UINT8), max_abs


def emit_integer_product(codes: Value, max_abs: Value, weights: Value, scales: Value) -> Value:
    """Multiply uint8 `codes` by int8 `weights`, the only combination that VNNI accelerates."""
    zero_point = codes.graph.constant(INT8_ZERO_POINT, Type.UINT8)
    return codes.op("MatMulIntegerToFloat", weights, max_abs, scales, zero_point, domain=MICROSOFT, dtype=Type.FLOAT)


def _memoize_on_input[Result](x: Value, key: object, compute: Callable[[], Result]) -> Result:
    """Cache `compute()` on `x` under `key`, so that products with the same input share it."""
    cache = x.ir.meta.setdefault("blockspec.derived", {})
    if key not in cache:
        cache[key] = compute()
    return cache[key]  # type: ignore[no-any-return]
