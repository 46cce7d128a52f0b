"""The module's outputs for each row, in full or compressed for storing with an export."""

from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path

import numpy as np

from blockspec.errors import BlockspecError
from blockspec.formats import FORMAT_VERSIONS, require_readable_version
from blockspec.parity.cases import Row
from blockspec.runtime.sampling import log_softmax
from blockspec.weights import Array

REFERENCE_FILE = "reference.npz"
DEQUANTIZED_REFERENCE_FILE = "reference.dequantized.npz"
STORED_WIDTH = 128
STORED_TOKENS = 32

Arrays = dict[str, Array]


@cache
def _compute_signs(width: int) -> Array:
    """Return +1 or -1 for each column, from a fixed integer hash, so that stored sketches stay valid."""
    x = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(x >> np.uint64(63), np.float32(1), np.float32(-1))


def compute_sketch(x: Array, width: int) -> Array:
    """Reduce the last axis to `width` by a count sketch, which preserves distances on average and uses every column."""
    if x.shape[-1] <= width:
        return x
    signed = np.zeros((*x.shape[:-1], -(-x.shape[-1] // width) * width), np.float32)
    np.multiply(x, _compute_signs(x.shape[-1]), out=signed[..., : x.shape[-1]])
    return np.asarray(signed.reshape(*x.shape[:-1], -1, width).sum(axis=-2))


def subtract_mean(logits: Array) -> Array:
    """Remove each position's mean logit, which softmax ignores and which can be large enough to hide every error."""
    return np.asarray(logits - logits.mean(axis=-1, keepdims=True))


def gather_log_probs(logits: Array, tokens: Array) -> Array:
    """Return the log-probabilities of `tokens`, followed by that of all other tokens combined."""
    log_probs = log_softmax(logits.astype(np.float64))
    token_log_probs = np.take_along_axis(log_probs, tokens, axis=-1)
    other_log_prob = np.log(np.maximum(1 - np.exp(token_log_probs).sum(axis=-1, keepdims=True), 1e-12))
    return np.concatenate([token_log_probs, other_log_prob], axis=-1).astype(np.float32)


@dataclass
class ExpectedOutputs:
    rows: list[Row]
    vectors: Array  # [VECTOR_COUNT, widest stack]
    # For each row: `hidden` and `output` at its scored positions; `steps`, a sketch of each of `step_names`; and if
    # sublayers are also checked in isolation, `fresh_steps`. When stored, logits are sketches and top tokens.
    values: list[Arrays]
    step_names: list[str]
    long_context: Arrays = field(default_factory=dict)  # `cache_length`, and the `output` on a cache of that length

    def compress(self, has_vocabulary: bool) -> "ExpectedOutputs":
        def compress_values(values: Arrays) -> Arrays:
            compressed = values | (
                {"hidden": compute_sketch(values["hidden"], STORED_WIDTH)} if "hidden" in values else {}
            )
            if has_vocabulary and (logits := values["output"]).shape[-1] > STORED_WIDTH:
                top_tokens = np.argpartition(-logits, STORED_TOKENS, axis=-1)[:, :STORED_TOKENS]
                compressed |= {
                    "output": compute_sketch(logits, STORED_WIDTH),
                    "centred": compute_sketch(subtract_mean(logits), STORED_WIDTH),
                }
                compressed |= {
                    "top_tokens": top_tokens.astype(np.int32),
                    "top_log_probabilities": gather_log_probs(logits, top_tokens),
                }
            return compressed

        long_context = self.long_context and compress_values(self.long_context)
        return replace(self, values=[compress_values(values) for values in self.values], long_context=long_context)

    def save(self, path: Path) -> None:
        arrays = {
            "format": FORMAT_VERSIONS["reference outputs"],
            "rows": len(self.rows),
            "vectors": self.vectors,
            "step_names": self.step_names,
        }
        for index, (row, values) in enumerate(zip(self.rows, self.values, strict=True)):
            arrays |= {f"input.{index}.{name}": value for name, value in vars(row).items()}
            arrays |= {f"output.{index}.{name}": value for name, value in values.items()}
        arrays |= {f"long_context.{name}": value for name, value in self.long_context.items()}
        np.savez(path, allow_pickle=False, **arrays)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path) -> "ExpectedOutputs":
        from zipfile import BadZipFile

        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
            require_readable_version("reference outputs", int(arrays["format"]), path)
            rows, values = [], []
            for index in range(int(arrays["rows"])):
                row_fields = {row_field.name: arrays[f"input.{index}.{row_field.name}"] for row_field in fields(Row)}
                rows.append(Row(scored=int(row_fields.pop("scored")), **row_fields))
                values.append(
                    {key.split(".")[2]: value for key, value in arrays.items() if key.startswith(f"output.{index}.")}
                )
            long_context = {
                key.split(".")[1]: value for key, value in arrays.items() if key.startswith("long_context.")
            }
            return cls(rows, arrays["vectors"], values, arrays["step_names"].tolist(), long_context)
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise BlockspecError(f"{path} is damaged ({error}); verify with --against MODEL") from None
