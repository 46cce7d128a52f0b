"""Parity at a decoder's last positions, without the cost of computing all those before.

The module and the graph each read a short row, repeat their own keys and values until the cache has `cache_length`
entries, and then decode the row's tokens again.
"""

from collections.abc import Sequence

import numpy as np

from blockspec.parity.batching import build_stack_inputs
from blockspec.parity.cases import SHORT_LENGTHS, Row
from blockspec.parity.expected import Arrays, ExpectedOutputs
from blockspec.plan.interface import ModelInterface
from blockspec.runtime.decoding import DecodingState
from blockspec.runtime.engine import Engine, Feeds
from blockspec.weights import Array

ROW_INDEX = len(SHORT_LENGTHS) - 1  # the longest of the short rows
CALL_LENGTHS = (7, 1)  # tokens decoded on the long cache: a chunk, then one step
MAX_CACHE_BYTES = 1 << 29  # in fp32
MAX_CACHE_LENGTH = 1 << 17


def choose_cache_length(interface: ModelInterface, rows: Sequence[Row]) -> int:
    """The longest cache that max_positions and the limits above allow; 0 if it is no longer than a short row."""
    if not interface.generates:
        return 0
    token_bytes = 4 * interface.stack.cache_values_per_token
    total = min(interface.stack.max_positions, MAX_CACHE_LENGTH, MAX_CACHE_BYTES // max(token_bytes, 1))
    cache_length = total - sum(CALL_LENGTHS)
    return cache_length if cache_length > len(rows[ROW_INDEX].ids) else 0


def build_encoder_inputs(interface: ModelInterface, expected: ExpectedOutputs, extra_inputs: Sequence[str]) -> Feeds:
    if interface.encoder is None:
        return {}
    row = expected.rows[ROW_INDEX]
    inputs = build_stack_inputs(
        interface, interface.encoder, [row], np.ones((1, len(row.source)), bool), expected.vectors, extra_inputs
    )
    return {name: value for name, value in inputs.items() if name != "fresh"}


def split_calls(expected: ExpectedOutputs) -> list[Array]:
    """The token ids, [1, new], that fill the cache, and then those of each call on the long cache."""
    ids = expected.rows[ROW_INDEX].ids[None]
    return [ids, *np.split(ids, np.cumsum(CALL_LENGTHS), axis=1)[:-1]]


def run_long_context(engine: Engine, expected: ExpectedOutputs) -> Arrays:
    """Return the graph's `output`, [sum(CALL_LENGTHS), vocabulary]."""
    cache_length = int(expected.long_context["cache_length"])
    first_ids, chunk_ids, step_ids = split_calls(expected)
    decoding = DecodingState(engine, 1, cache_length + sum(CALL_LENGTHS))
    encoder_inputs = build_encoder_inputs(engine.interface, expected, engine.manifest["inputs"])
    decoding.reset_rows(engine.run_encoder(encoder_inputs) if encoder_inputs else None)
    decoding.feed_tokens(first_ids, np.ones_like(first_ids))
    _repeat_cache(decoding, first_ids.size)
    decoding.lengths[:] = cache_length
    outputs = [decoding.feed_tokens(chunk_ids, np.ones_like(chunk_ids), logits_count=chunk_ids.size)[0]]
    if decoding.can_use_cuda_graph:
        decoding.graph_runner.run_step(step_ids[0])
        outputs.append(decoding.graph_runner.read_logits())
    else:
        outputs.append(decoding.feed_tokens(step_ids, np.ones_like(step_ids))[0])
    decoding.close()
    return {"output": np.concatenate(outputs)}


def _repeat_cache(decoding: DecodingState, period: int) -> None:
    for name in decoding.cache.keys() - decoding.engine.fixed_state_names:
        decoding.write_state(name, decoding.read_state(name).take(np.arange(decoding.capacity) % period, axis=2))
