"""An export's graphs: their inputs, outputs and token layouts."""

import json
import math

import onnx_ir as ir

from blockspec.formats import FORMAT_VERSIONS
from blockspec.ops.operations import Attend
from blockspec.plan import structure
from blockspec.plan.files import DECODE_FILE, ENCODER_FILE, MODEL_FILE
from blockspec.plan.kernels import is_cached
from blockspec_onnx.attention import prepare_memory
from blockspec_onnx.graph import Graph, Type, Value
from blockspec_onnx.head import count_pooled_tokens, emit_head, emit_pooling
from blockspec_onnx.job import Job
from blockspec_onnx.onnx_ops import OnnxOps
from blockspec_onnx.positions import AttentionContext
from blockspec_onnx.scope import Scope
from blockspec_onnx.stack import emit_stack
from blockspec_onnx.stack_state import StackState
from blockspec_onnx.states import BATCH_AXIS, States, add_state_inputs, add_state_outputs
from blockspec_onnx.tokens import (
    DecodeLayout,
    PackedLayout,
    PaddedLayout,
    compute_compacted_indices,
    invert_permutation,
)

OPSET, PORTABLE_OPSET = 24, 18  # from 25 on, onnxruntime has no kernel for Attention
NEW_AXIS, PAST_AXIS, TOTAL_AXIS = "sequence_length", "past_sequence_length", "total_sequence_length"
OUTPUT_AXIS, MEMORY_AXIS = "output_length", "encoder_sequence_length"
POOLED_LENGTH = "cross.pooled_length"  # passed from encoder to decoder, like every `cross.` output


def emit_models(job: Job) -> dict[str, ir.Model]:
    """Return the models by file name. Their weights are reserved in `job.store`, but not yet written."""
    models = {MODEL_FILE: _StackGraphBuilder(job, job.plan.stack).emit()}
    if job.plan.encoder:
        models[ENCODER_FILE] = _StackGraphBuilder(job, job.plan.encoder).emit()
    if job.plan.generates and job.target.name == "cuda" and (job.plan.encoder or not job.target.inputs):
        models[DECODE_FILE] = _emit_decode_step(job)
    return models


def _create_graph(job: Job) -> Graph:
    opset = PORTABLE_OPSET if job.target.name == "portable" else OPSET
    return Graph(ir.Graph([], [], nodes=[], name=job.plan.name or "model", opset_imports={"": opset}))


def _add_memory_inputs(job: Job, graph: Graph) -> tuple[Value | None, States]:
    if job.plan.encoder is None:
        return None, {}
    mask = graph.add_input("encoder_attention_mask", Type.INT64, BATCH_AXIS, MEMORY_AXIS).to(Type.BOOL)
    return mask, add_state_inputs(job, graph, "cross", MEMORY_AXIS)


class _StackGraphBuilder:
    """Builds model.onnx or encoder.onnx, which accept any attention mask."""

    def __init__(self, job: Job, stack: structure.Stack) -> None:
        self.job, self.stack, self.graph = job, stack, _create_graph(job)
        self.is_cached, self.is_encoder = is_cached(job.plan, stack), stack is job.plan.encoder
        self.reads_memory = job.plan.encoder is not None and not self.is_encoder
        self.extra_inputs = () if self.reads_memory else job.target.inputs
        self.total_axis = TOTAL_AXIS if self.is_cached else NEW_AXIS
        if stack.vocab_size is None:
            self.inputs = self.graph.add_input("hidden_states", Type.FLOAT, BATCH_AXIS, NEW_AXIS, stack.d_model)
        else:
            self.inputs = self.graph.add_input("input_ids", Type.INT64, BATCH_AXIS, NEW_AXIS)
        self.mask = self.graph.add_input("attention_mask", Type.INT64, BATCH_AXIS, self.total_axis)
        self.layout: PaddedLayout | PackedLayout
        if self.is_cached or self.reads_memory or job.target.name == "portable":
            self.layout = PaddedLayout(self.inputs, self.mask)
        else:
            row_by_row = job.target.name == "cpu" and "pair_mask" not in self.extra_inputs
            self.layout = PackedLayout(self.inputs, self.mask, row_by_row)

    def gather_integers(self, x: Value) -> Value:
        """Gather the integers `x` into the token layout, with 0 at padding."""
        return self.layout.gather(x).where(self.layout.is_token.squeeze(1), 0)

    def emit_positions(self) -> Value:
        if "position_ids" in self.extra_inputs:
            return self.gather_integers(self.graph.add_input("position_ids", Type.INT64, BATCH_AXIS, NEW_AXIS))
        if (skip_token := self.stack.embedding.skip_token) is not None:
            counted_mask = self.mask * (~self.inputs.equals(skip_token)).to(Type.INT64)
            return self.gather_integers(counted_mask.cumsum(1) * counted_mask - 1)
        return self.layout.positions

    def emit_pair_mask(self) -> Value | None:
        if "pair_mask" not in self.extra_inputs:
            return None
        layout, pairs = (
            self.layout,
            self.graph.add_input("pair_mask", Type.BOOL, BATCH_AXIS, NEW_AXIS, self.total_axis).to(Type.INT32),
        )
        query_rows = layout.to_grid(pairs.reshape(-1, layout.total_length).take(layout.source_indices))
        columns = self.graph.arange(layout.total_length).unsqueeze(0)
        key_indices = invert_permutation(
            compute_compacted_indices(self.mask, columns), columns.expand(layout.batch_size, 1)
        )
        return query_rows.op("GatherElements", key_indices.unsqueeze(1).expand(1, layout.new_length, 1), axis=2).to(
            Type.BOOL
        )

    def get_pooled_length(self) -> Value:
        """[batch, 1], for a head that pools by token id. A decoder receives it from its encoder, which has the ids."""
        if self.reads_memory:
            return self.graph.add_input(POOLED_LENGTH, Type.INT64, BATCH_AXIS, 1)
        return count_pooled_tokens(self.job.plan.head, self.inputs, self.mask)

    def get_pooling_mask(self) -> Value:
        if not self.job.plan.head.pools_by_token_id:
            return self.mask
        return self.mask * (self.mask.cumsum(1) <= self.get_pooled_length()).to(Type.INT64)

    def emit_pooled_indices(self) -> list[Value]:
        """Return the indices of the tokens to compute; then, into those, each column's and each row's pooled token's.

        If the `pooled_only` input is true, the pooled token is a row's only column.
        """
        graph, layout = self.graph, self.layout
        assert isinstance(layout, PackedLayout)
        stops = layout.starts + self.get_pooled_length() if self.job.plan.head.pools_by_token_id else layout.stops
        pooled_indices = (layout.starts if self.job.plan.head.pool == "first" else stops - 1).squeeze(1)
        return graph.emit_if(
            graph.add_input("pooled_only", Type.BOOL, 1, default=[False]),
            lambda: [pooled_indices, graph.arange(layout.batch_size).unsqueeze(1), graph.arange(layout.batch_size)],
            lambda: [graph.arange(layout.source_indices.size(0)), layout.output_slots, pooled_indices],
        )

    def emit(self) -> ir.Model:
        job, stack, graph, layout = self.job, self.stack, self.graph, self.layout
        token_types = None
        if stack.embedding.token_types and not self.reads_memory:
            token_types = self.gather_integers(graph.add_input("token_type_ids", Type.INT64, BATCH_AXIS, NEW_AXIS))
        positions, pair_mask = self.emit_positions(), self.emit_pair_mask()
        memory_mask, pasts = _add_memory_inputs(job, graph) if self.reads_memory else (None, {})
        slots, output_indices, pooled_indices = layout.output_slots, None, None
        pools_one_token = job.plan.head.pool in ("first", "last") and not job.plan.head.skip_prompt
        if self.is_cached:
            pasts |= add_state_inputs(job, graph, "past_key_values", PAST_AXIS)
            slots = slots.slice(1, graph.add_input("logits_from", Type.INT64, 1, default=[0]))
            output_indices = slots.reshape(-1)
        elif job.target.name == "cpu" and pools_one_token and job.plan.encoder is None:
            output_indices, slots, pooled_indices = self.emit_pooled_indices()
        scope = Scope(job, graph, stack.prefix)
        attention_context = AttentionContext(
            scope, stack, layout, positions, positions is layout.positions, pair_mask, memory_mask
        )
        if stack.vocab_size is None:
            inputs = layout.gather(self.inputs, stack.d_model).where(layout.is_token, 0)
        else:
            inputs = self.gather_integers(self.inputs)
        x, stack_state = emit_stack(attention_context, inputs, pasts, token_types, output_indices)

        def restore_order(x: Value) -> Value:
            """Return `x` in the order and shape of the graph's input."""
            return x.reshape(layout.batch_size, slots.size(1), x.size(1)) if self.is_cached else x.take(slots)

        is_token = None if output_indices is None else layout.is_token.take(output_indices)
        x = layout.zero_padding(x) if is_token is None else x.where(is_token, 0)
        plan, hidden, length = (
            job.plan.head,
            restore_order(x).to(Type.FLOAT),
            NEW_AXIS if output_indices is None else OUTPUT_AXIS,
        )
        if not self.is_encoder and plan.pool:
            pooled_states = (
                emit_pooling(plan, hidden, self.get_pooling_mask())
                if pooled_indices is None
                else x.take(pooled_indices)
            )
            graph.add_output(plan.output_name, emit_head(stack_state, pooled_states), BATCH_AXIS, plan.outputs)
        elif not self.is_encoder and plan.has_logits:
            graph.add_output(
                "logits", restore_order(emit_head(stack_state, x, is_token)), BATCH_AXIS, length, plan.outputs
            )
        if self.is_cached:
            add_state_outputs(job, graph, "present", TOTAL_AXIS, stack_state.presents)
        graph.add_output("last_hidden_state", hidden, BATCH_AXIS, length, stack.d_model)
        if self.is_encoder:
            add_state_outputs(job, graph, "cross", NEW_AXIS, self.project_memory(x, stack_state))
            if plan.pools_by_token_id:
                graph.add_output(POOLED_LENGTH, self.get_pooled_length(), BATCH_AXIS, 1)

        # For locating parity failures: each tap's value, and its rows' indices in the flattened input.
        taps = {
            name: [value.ir.name, is_pruned and self.is_cached, value.dtype.value]
            for name, (value, is_pruned) in stack_state.taps.items()
        }
        tap_metadata = {"source": layout.source_indices.ir.name, "taps": taps}
        return graph.build_model(
            {"blockspec.format": str(FORMAT_VERSIONS["export"]), "blockspec.taps": json.dumps(tap_metadata)}
        )

    def project_memory(self, x: Value, stack_state: StackState) -> States:
        """Project the encoder's output `x` to each cross-attention's keys and values, in input order."""
        decoder = self.job.plan.stack
        pairs: States = {}
        for name, attend in decoder.find_operations(Attend).items():
            if attend.memory is not None:
                _, depth, suffix = name.split(".", 2)
                scope = Scope(self.job, self.graph, f"layers.{decoder.owners[int(depth)]}.{suffix}.")
                self.graph.scope, ops = name, OnnxOps(scope, self.job.get_dtype(name), stack_state)
                k, v = (
                    y.to(ops.dtype).take(self.layout.output_slots) for y in ops.replay(attend.memory, x.to(ops.dtype))
                )
                pairs[name] = prepare_memory(attend, k, v, ops.apply_norm)
        return pairs


def _emit_decode_step(job: Job) -> ir.Model:
    """Build decode.onnx: one token for each row, on a preallocated cache, so that it can run as a CUDA graph.

    `state` holds each row's last token, then its count of cached tokens. `next_tokens` are the greedy choices,
    or -1 where the logits are not finite.
    """
    graph, stack = _create_graph(job), job.plan.stack
    state = graph.add_input("state", Type.INT64, 2, BATCH_AXIS)
    memory_mask, memories = _add_memory_inputs(job, graph)
    caches = add_state_inputs(job, graph, "past_key_values", "capacity")
    ids, cached_lengths = state.take(0), state.take(1)
    layout = DecodeLayout(
        cached_lengths, next((states[0].size(2) for states in caches.values() if len(states) == 2), graph.constant([1]))
    )
    scope = Scope(job, graph)
    hidden, stack_state = emit_stack(
        AttentionContext(scope, stack, layout, cached_lengths, True, None, memory_mask), ids, memories | caches
    )
    logits = emit_head(stack_state, hidden)
    graph.add_output("logits", logits, BATCH_AXIS, job.plan.head.outputs)
    add_state_outputs(job, graph, "present", "capacity", stack_state.presents)
    next_tokens = logits.op("ArgMax", axis=1)
    is_finite = logits.op("GatherElements", next_tokens, axis=1).op("Abs") < math.inf
    graph.add_output("next_tokens", next_tokens.where(is_finite, -1).squeeze(1), BATCH_AXIS)
    return graph.build_model({"blockspec.format": str(FORMAT_VERSIONS["export"])})
