"""Remove activation quantisation from a quantised fp32 graph, so that it can be compared with a module at 1e-4."""

from pathlib import Path

import onnx_ir as ir

from blockspec_onnx.graph import Graph, Type, Value


def remove_activation_rounding(path: Path) -> bytes:
    """Serialise the graph at `path` with float products in place of integer ones. It reads the same data file."""
    model = ir.load(path)
    graph = Graph(model.graph, "unrounded")
    for node in list(model.graph):
        if node.op_type == "MatMulNBits":
            node.attributes.pop("accuracy_level", None)
        elif node.op_type == "MatMulIntegerToFloat":
            _replace_integer_product(graph, node)
    model.graph.sort()
    return bytes(ir.to_proto(graph.build_model(model.metadata_props)).SerializeToString())


def _replace_integer_product(graph: Graph, node: ir.Node) -> None:
    codes, weights, max_abs, scales, _ = _get_inputs(graph, node)
    normalized, scale, _ = _get_inputs(graph, codes.ir.producer())
    unrounded = normalized.where(~max_abs.equals(0), 0) / scale  # an all-zero token is NaN after x / max_abs
    zero = max_abs.size(0).clip(high=0)  # not a constant, to prevent constant folding of every matrix at load
    product = unrounded @ weights.slice(0, zero).op("Cast", to=int(Type.FLOAT))
    (output,), replacement = node.outputs, (product * scales * max_abs).ir
    ir.convenience.replace_all_uses_with(output, replacement)
    graph.root.remove(node, safe=True)
    replacement.name = output.name  # parity finds a sublayer's output by name


def _get_inputs(graph: Graph, node: ir.Node | None) -> list[Value]:
    assert node is not None
    return [Value(graph, value, value.dtype or Type.FLOAT) for value in node.inputs if value is not None]
