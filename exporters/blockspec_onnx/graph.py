"""A thin wrapper around onnx-ir for building graphs with array-style expressions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

Type = ir.DataType
FLOATS = {"fp32": Type.FLOAT, "fp16": Type.FLOAT16, "bf16": Type.BFLOAT16}
FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}
MICROSOFT = "com.microsoft"
IR_VERSION = 10
END = np.iinfo(np.int64).max

RESULT_TYPES = {
    **dict.fromkeys(("Less", "LessOrEqual", "Equal"), Type.BOOL),
    **dict.fromkeys(("Shape", "NonZero", "ArgMax"), Type.INT64),
}

Dims = Sequence["int | Value"]
Branch = Callable[[], list["Value"]]


class Value:
    """A tensor in a graph. A Python number used as an operand becomes a constant of the tensor's dtype."""

    def __init__(self, graph: "Graph", value: ir.Value, dtype: Type) -> None:
        self.graph, self.ir, self.dtype = graph, value, dtype
        self.addends: tuple[Value, Value] | None = None  # set for a residual sum, which a norm may fuse
        self.split_from: tuple[Value, list[Value]] | None = None  # the merged product, and all of its splits
        self.pruned: Value | None = None  # the rows that outputs depend on; self if already pruned

    def op(self, op_type: str, /, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(op_type, self, *others, **attributes)

    def __add__(self, other: "Value | float") -> "Value":
        return self if other == 0 else self.op("Add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: "Value") -> "Value":
        return self.op("MatMul", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self.op("Less", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self.op("LessOrEqual", other)

    def __and__(self, other: "Value") -> "Value":
        return self.op("And", other)

    def __or__(self, other: "Value") -> "Value":
        return self.op("Or", other)

    def __invert__(self) -> "Value":
        return self.op("Not")

    def equals(self, other: "Value | int") -> "Value":
        return self.op("Equal", other)

    def to(self, dtype: Type) -> "Value":
        return self if dtype == self.dtype else self.op("Cast", to=int(dtype), dtype=dtype)

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        other = otherwise if isinstance(otherwise, Value) else self.graph.constant(otherwise, self.dtype)
        return condition.op("Where", self, other, dtype=self.dtype)

    def clip(self, low: float | None = None, high: float | None = None) -> "Value":
        lower_clipped = self if low is None else self.op("Max", low)  # CUDA has no Clip for bf16
        return lower_clipped if high is None else lower_clipped.op("Min", high)

    def size(self, axis: int) -> "Value":
        """Return the size of `axis` as int64[1]."""
        return self.op("Shape", start=axis, end=axis + 1)

    def reshape(self, *dims: "int | Value") -> "Value":
        """A 0 in `dims` keeps that axis's size."""
        return self.op("Reshape", self.graph.build_int_vector(dims))

    def expand(self, *dims: "int | Value") -> "Value":
        return self.op("Expand", self.graph.build_int_vector(dims))

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", self.graph.build_int_vector(axes))

    def squeeze(self, *axes: int) -> "Value":
        return self.op("Squeeze", self.graph.build_int_vector(axes))

    def transpose(self, *perm: int) -> "Value":
        return self.op("Transpose", perm=perm)

    def take(self, indices: "Value | int", axis: int = 0) -> "Value":
        return self.op("Gather", indices if isinstance(indices, Value) else self.graph.constant(indices), axis=axis)

    def slice(self, axis: int, start: "int | Value", stop: "int | Value" = END) -> "Value":
        return self.op("Slice", *(self.graph.build_int_vector([bound]) for bound in (start, stop, axis)))

    def split(self, widths: Sequence[int]) -> list["Value"]:
        if len(widths) == 1:
            return [self]
        return self.graph.emit_node("Split", self, self.graph.build_int_vector(widths), outputs=len(widths), axis=-1)

    def reduce(self, reduction: str, axis: int) -> "Value":
        """`reduction` is Sum, Mean, Max, ...; `axis` is kept, with size 1."""
        return self.op(f"Reduce{reduction}", self.graph.build_int_vector([axis]))

    def any(self) -> "Value":
        """Reduce the last axis to size 1. Uses ReduceSum, because on CUDA ReduceMax requires cuDNN."""
        return ~(self.to(Type.FLOAT).reduce("Sum", -1) < 1)

    def cumsum(self, axis: int) -> "Value":
        return self.op("CumSum", self.graph.constant(axis))

    def topk_indices(self, count: int) -> "Value":
        """Return the indices of the `count` largest values along the last axis."""
        indices = self.graph.emit_node("TopK", self, self.graph.build_int_vector([count]), outputs=2)[1]
        indices.dtype = Type.INT64
        return indices


class Graph:
    def __init__(self, root: ir.Graph, scope: str = "graph") -> None:
        self.root = self.current_graph = root
        self.constants: dict[object, Value] = {}
        self.scope = scope  # the prefix of node names
        self.name_counter = count()

    def create_value(self, name: str, dtype: Type, shape: Sequence[int | str] | None = None) -> Value:
        dims = None if shape is None else ir.Shape(shape)
        return Value(self, ir.Value(name=name, type=ir.TensorType(dtype), shape=dims), dtype)

    def add_input(self, name: str, dtype: Type, *shape: int | str, default: Any = None) -> Value:
        value = self.create_value(name, dtype, shape)
        self.root.inputs.append(value.ir)
        if default is not None:
            value.ir.const_value = ir.tensor(np.asarray(default, dtype.numpy()), name=name)
            self.root.register_initializer(value.ir)
        return value

    def add_output(self, name: str, value: Value, *shape: int | str) -> None:
        if value.ir.producer() is None or value.ir.is_graph_output():
            value = value.op("Identity")
        value.ir.name, value.ir.type, value.ir.shape = name, ir.TensorType(value.dtype), ir.Shape(shape)
        self.root.outputs.append(value.ir)

    def add_initializer(self, tensor: ir.TensorProtocol) -> Value:
        if (name := str(tensor.name)) not in self.constants:
            self.constants[name] = value = self.create_value(name, tensor.dtype, tensor.shape.numpy())
            value.ir.const_value = tensor
            self.root.register_initializer(value.ir)
        return self.constants[name]

    def constant(self, values: Any, dtype: Type = Type.INT64) -> Value:
        """Return a deduplicated initializer that is stored inside the model file."""
        array = np.asarray(values, dtype.numpy())
        if (key := (dtype, array.shape, array.tobytes())) not in self.constants:
            self.constants[key] = self.add_initializer(
                ir.tensor(array, name=f"{self.scope}/constant.{next(self.name_counter)}")
            )
        return self.constants[key]

    def build_int_vector(self, dims: Dims) -> Value:
        if not any(isinstance(dim, Value) for dim in dims):
            return self.constant(dims)
        return concat([dim if isinstance(dim, Value) else self.constant([dim]) for dim in dims], axis=0)

    def arange(self, stop: Value, start: Value | None = None, step: int = 1) -> Value:
        """`start` and `stop` are int64[1]."""
        return self.op("Range", self.constant(0) if start is None else start.squeeze(0), stop.squeeze(0), step)

    def op(self, op_type: str, /, *inputs: Any, **attributes: Any) -> Value:
        return self.emit_node(op_type, *inputs, outputs=1, **attributes)[0]

    def emit_node(
        self,
        op_type: str,
        /,
        *inputs: Any,
        outputs: int,
        dtype: Type | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> list[Value]:
        """Append one node, omitting None attributes. Outputs have the first input's dtype unless `dtype` is given."""
        operands = [x if x is None or isinstance(x, Value) else self.constant(x, inputs[0].dtype) for x in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        name = f"{self.scope}/{op_type}.{next(self.name_counter)}"
        results = [ir.Value(name=f"{name}:{index}") for index in range(outputs)]
        set_attributes = {key: value for key, value in attributes.items() if value is not None}
        ir_inputs = [None if x is None else x.ir for x in operands]
        self.current_graph.append(
            ir.node(op_type, ir_inputs, set_attributes, domain=domain, outputs=results, name=name)
        )
        self.root.opset_imports.setdefault(domain, 1)
        return [Value(self, result, dtype or RESULT_TYPES.get(op_type) or inputs[0].dtype) for result in results]

    @contextmanager
    def emit_into(self, graph: ir.Graph) -> Iterator[None]:
        outer_graph, self.current_graph = self.current_graph, graph
        yield
        self.current_graph = outer_graph

    def emit_concat_loop(self, trip_count: Value, body: Callable[[Value], Value], dtype: Type) -> Value:
        """Emit a Loop that concatenates body(0), body(1), ... along axis 0, whose size may differ between them."""
        name = f"{self.scope}/loop.{next(self.name_counter)}"
        iteration, condition = (
            self.create_value(f"{name}.iteration", Type.INT64, []),
            self.create_value(f"{name}.condition", Type.BOOL, []),
        )
        sequence = self.create_value(f"{name}.sequence", dtype)
        sequence.ir.type = ir.SequenceType(ir.TensorType(dtype))
        loop = ir.Graph([iteration.ir, condition.ir, sequence.ir], [], nodes=[], name=name)
        with self.emit_into(loop):
            results = condition.op("Identity").ir, sequence.op("SequenceInsert", body(iteration)).ir
        results[0].type, results[0].shape, results[1].type = condition.ir.type, condition.ir.shape, sequence.ir.type
        loop.outputs.extend(results)
        empty_sequence = self.emit_node("SequenceEmpty", outputs=1, dtype=dtype)[0]
        empty_sequence.ir.producer().attributes.add(ir.AttrInt64("dtype", int(dtype)))  # type: ignore[union-attr]
        loop_output = self.op(
            "Loop", trip_count.squeeze(0), self.constant(True, Type.BOOL), empty_sequence, body=loop, dtype=dtype
        )
        return loop_output.op("ConcatFromSequence", axis=0)

    def emit_if(self, condition: Value, then: Branch, otherwise: Branch) -> list[Value]:
        """Emit an If and return its outputs. Only the selected branch runs."""
        branches = {}
        for key, body in {"then_branch": then, "else_branch": otherwise}.items():
            branches[key] = branch = ir.Graph([], [], nodes=[], name=f"{self.scope}/branch.{next(self.name_counter)}")
            with self.emit_into(branch):
                results = [value if value.ir.graph is branch else value.op("Identity") for value in body()]
            for result in results:
                result.ir.type = ir.TensorType(result.dtype)
                branch.outputs.append(result.ir)
        if_outputs = self.emit_node("If", condition, outputs=len(results), **branches)  # type: ignore[arg-type]
        return [Value(self, value.ir, result.dtype) for value, result in zip(if_outputs, results, strict=True)]

    def build_model(self, metadata: dict[str, str]) -> ir.Model:
        """Return the model, without the nodes and initializers that no output depends on."""
        model = ir.Model(self.root, ir_version=IR_VERSION, producer_name="blockspec", metadata_props=metadata)
        # Nodes are emitted in topological order and with unique names, so TopologicalSortPass is unnecessary.
        # NameFixPass cannot be used: it would name the optional outputs that an empty name omits.
        opsets = dict(model.opset_imports)
        model.opset_imports.clear()  # with an opset, the pass would look up a schema for every node
        RemoveUnusedNodesPass()(model)
        model.opset_imports.update(opsets)
        return model


def concat(values: Sequence[Value], axis: int) -> Value:
    return values[0] if len(values) == 1 else values[0].op("Concat", *values[1:], axis=axis)
