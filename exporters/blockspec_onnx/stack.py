"""Emit a stack, from its inputs to its last hidden states."""

from blockspec.plan.kernels import select_kernels
from blockspec_onnx.graph import Value
from blockspec_onnx.onnx_ops import OnnxOps
from blockspec_onnx.positions import AttentionContext
from blockspec_onnx.stack_state import StackState


def emit_stack(
    attention_context: AttentionContext,
    inputs: Value,
    pasts: dict[str, tuple[Value, ...]],
    token_types: Value | None = None,
    output_indices: Value | None = None,
) -> tuple[Value, StackState]:
    """Map `inputs` (ids or hidden states) to the last hidden states of the tokens in `output_indices`."""
    scope, stack, job = attention_context.scope, attention_context.stack, attention_context.scope.job
    dtype = job.get_dtype(f"{stack.prefix}stream")
    state = StackState(
        attention_context,
        select_kernels(job.plan, job.target, job.fp32_module_names),
        dtype,
        token_types,
        pasts,
        output_indices,
    )
    # After the last operation that mixes tokens, tokens outside `output_indices` are pruned.
    last_mixing_depth = max((depth for depth, layer in enumerate(stack.layers) if layer.trace.mixes_tokens), default=0)
    prunes = output_indices is not None

    scope.graph.scope = name = f"{stack.prefix}embedding"
    x = inputs if stack.vocab_size else inputs.to(dtype)
    (x,) = OnnxOps(scope.get_child("embedding"), dtype, state, name).replay(stack.embedding_trace, x)
    for depth, (layer, owner) in enumerate(zip(stack.layers, stack.owners, strict=True)):
        scope.graph.scope = name = f"{stack.prefix}layers.{depth}"
        ops = OnnxOps(scope.get_child(f"layers.{owner}"), dtype, state, name, prunes and depth >= last_mixing_depth)
        (x,) = ops.replay(layer.trace, x)
    scope.graph.scope = f"{stack.prefix}final_norm"
    (x,) = OnnxOps(scope, dtype, state, stack.prefix.removesuffix("."), prunes).replay(stack.final_trace, x)
    return x, state
