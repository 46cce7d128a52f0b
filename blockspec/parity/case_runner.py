"""Run a parity case on an export's graphs, and gather each row's outputs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from blockspec.parity.batching import build_stack_inputs, get_scored_columns
from blockspec.parity.cases import Case, Row, build_mask
from blockspec.parity.expected import Arrays, ExpectedOutputs
from blockspec.plan.files import ENCODER_FILE, MODEL_FILE
from blockspec.runtime.decoding import DecodingState
from blockspec.runtime.engine import Engine, Feeds, get_present_name
from blockspec.weights import Array

TIE_TOLERANCE = 2e-6  # relative to the largest logit; kernels with different summation orders differ by this much

Taps = Mapping[str, Sequence[str]]  # for each graph file, the extra outputs to read; each is [batch, new, ...]


def run_case(
    engine: Engine, case: Case, expected: ExpectedOutputs, taps: Taps | None = None, isolate: bool = False
) -> list[Arrays]:
    """Return each non-empty row's `output`, `hidden` (if the mode has it) and `taps`, at its scored positions."""
    interface, taps = engine.interface, taps or {}
    rows = [None if index is None else expected.rows[index] for index in case.rows]
    masks = case.build_masks()

    def build_feeds(stack: Any, mask: Array) -> Feeds:
        inputs = build_stack_inputs(interface, stack, rows, mask, expected.vectors, engine.manifest["inputs"])
        return {name: value for name, value in inputs.items() if isolate or name != "fresh"}

    results: list[Arrays] = [{} for _ in rows]
    memory: Feeds = {}
    if interface.encoder:
        mask = build_mask([0 if row is None else len(row.source) for row in rows], case.padding_side)
        memory = engine.run_encoder(build_feeds(interface.encoder, mask), taps.get(ENCODER_FILE, ()))
        _gather_scored({name: memory.pop(name) for name in taps.get(ENCODER_FILE, ())}, mask, rows, results)

    mask = np.concatenate(masks, axis=1)
    inputs, stops = build_feeds(interface.stack, mask), np.cumsum([call_mask.shape[1] for call_mask in masks]).tolist()
    calls = [_slice_call(inputs, start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
    if case.mode == "growing":
        outputs = _run_growing_cache(
            engine, calls, memory, None if taps else case.logit_count, taps.get(MODEL_FILE, ())
        )
    elif case.mode == "pooled only":
        outputs = [{"output": engine.compute_head_output(calls[0])}]
    else:
        outputs = _run_in_place_cache(engine, calls, memory, case.logit_count, use_decode_graph=case.mode == "replayed")
    if interface.head.pool:
        for result, pooled in zip(results, outputs[0].pop("output"), strict=True):
            result["output"] = pooled[None]
    for name in outputs[0]:
        concatenated = np.concatenate([call_outputs[name] for call_outputs in outputs], axis=1)
        _gather_scored({name: concatenated}, mask[:, -concatenated.shape[1] :], rows, results)
    return [result for result, row in zip(results, rows, strict=True) if row is not None]


def _slice_call(inputs: Feeds, start: int, stop: int) -> Feeds:
    call = {name: value[:, start:stop] for name, value in inputs.items()}
    call["attention_mask"] = inputs["attention_mask"][:, :stop]
    return call | ({"pair_mask": call["pair_mask"][:, :, :stop]} if "pair_mask" in call else {})


def _gather_scored(outputs: Arrays, mask: Array, rows: Sequence[Row | None], results: list[Arrays]) -> None:
    for name, value in outputs.items():
        # NaN in padding is an error too, because it propagates in downstream use.
        has_non_finite_padding = name in ("output", "hidden") and not np.isfinite(value[~mask]).all()
        for result, values, row_mask, row in zip(results, value, mask, rows, strict=True):
            if row is not None:
                result[name] = values[get_scored_columns(row_mask, row)] * np.float32(
                    np.nan if has_non_finite_padding else 1
                )


def _run_growing_cache(
    engine: Engine, calls: list[Feeds], memory: Feeds, logit_count: int | None, taps: Sequence[str]
) -> list[Arrays]:
    """Run as a plain onnxruntime client does: start from an empty cache, and pass each call's cache to the next."""
    names = {
        "output": engine.interface.head.output_name,
        "hidden": "last_hidden_state",
        **{name: name for name in taps},
    }
    cache, outputs = engine.allocate_cache(len(calls[0]["attention_mask"]), 0), []
    for call in calls:
        feeds = call | memory | cache | ({} if logit_count is None else {"logits_from": np.array([-logit_count])})
        results = engine.run_graph(MODEL_FILE, feeds, list(dict.fromkeys(names.values())), device_prefix="present")
        cache = {name: results[get_present_name(name)] for name in cache}
        outputs.append({key: results[output_name] for key, output_name in names.items()})
    return outputs


def _run_in_place_cache(
    engine: Engine, calls: list[Feeds], memory: Feeds, logit_count: int | None, use_decode_graph: bool
) -> list[Arrays]:
    """Run as Session does, on a preallocated cache."""
    batch_size, width = calls[-1]["attention_mask"].shape
    decoding, outputs = DecodingState(engine, batch_size, width + 3), []
    decoding.reset_rows(memory)
    for call_index, call in enumerate(calls):
        ids, mask = call.pop("input_ids"), call.pop("attention_mask")
        if use_decode_graph and call_index > 0:
            token_ids = decoding.graph_runner.run_step(ids[:, 0])
            outputs.append({"output": _mask_wrong_argmax(decoding.graph_runner.read_logits(), token_ids)[:, None]})
            continue
        new_length, snapshot = ids.shape[1], decoding.take_snapshot()
        feed = partial(
            decoding.feed_tokens, ids, mask[:, -new_length:], min(new_length, logit_count or new_length), **call
        )
        logits = feed()
        if "best_only" in engine.optional_input_names:
            for row, length in enumerate(snapshot.lengths):
                decoding.roll_back(snapshot, row, length)
            row_mask = mask[:, -logits.shape[1] :, None]
            logits = _mask_wrong_argmax(logits, np.where(row_mask, feed(best_only=True), logits).argmax(axis=-1))
        outputs.append({"output": logits})
    decoding.close()
    return outputs


def _mask_wrong_argmax(logits: Array, token_ids: Array) -> Array:
    """Return `logits`, with NaN wherever the token in `token_ids` is not the argmax."""
    logit_gap = logits.max(axis=-1, keepdims=True) - np.take_along_axis(logits, token_ids[..., None], axis=-1)
    return np.where(logit_gap <= TIE_TOLERANCE * abs(logits).max(axis=-1, keepdims=True), logits, np.nan)
