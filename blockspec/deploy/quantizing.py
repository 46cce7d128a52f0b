"""The quantising step of an export."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from blockspec.deploy.reference_model import ReferenceModel
from blockspec.errors import BlockspecError
from blockspec.parity.report import Report
from blockspec.plan import Target
from blockspec.quantize.formats import QUANTIZATION_TYPES, QuantizedModel
from blockspec.runtime.generation_config import GenerationConfig

if TYPE_CHECKING:
    from blockspec.quantize.calibration import Calibration

MAX_CALIBRATED_RANDOM_PARAMETERS = (
    400_000_000  # parameters; a larger unverified model with random weights is only for benchmarks
)
MIN_BITS, MAX_BITS = 4, 32


@dataclass(frozen=True)
class QuantizationOptions:
    width: str | None
    calibration: "Calibration | None"
    bits: float | None
    is_verified: bool

    def __post_init__(self) -> None:
        if self.width not in (None, *QUANTIZATION_TYPES):
            raise BlockspecError(f"unknown quantisation {self.width!r}; choose from {', '.join(QUANTIZATION_TYPES)}")
        if self.width is None and self.calibration is not None:
            raise BlockspecError("--calibration has no effect without --quantize")
        if self.bits is not None and self.width != "int4":
            raise BlockspecError("--bits applies to --quantize int4 alone")
        if self.bits is not None and not MIN_BITS <= self.bits <= MAX_BITS:
            raise BlockspecError(f"--bits must be from {MIN_BITS} to {MAX_BITS}, not {self.bits}")

    def describe_precision(self, dtype: str) -> str:
        return dtype if self.width is None else self.width if dtype == "fp32" else f"{self.width} with {dtype}"

    def get_bytes_per_parameter(self, dtype: str) -> int:
        """Return the peak disk usage. Quantised matrices also have a temporary copy, and another for parity."""
        return {"int4": 2, "int8": 3, None: 4 if dtype == "fp32" else 2}[self.width]

    @contextmanager
    def quantize_model(
        self, reference: ReferenceModel, target: Target, staging: Path, report: Report
    ) -> Iterator[QuantizedModel | None]:
        if self.width is None:
            yield None
            return
        from blockspec.quantize.calibration import (
            CALIBRATION_TOKEN_COUNTS,
            create_random_rows,
            tokenize_calibration_rows,
        )
        from blockspec.quantize.quantizing import quantize_model, quantize_round_to_nearest

        def encode_texts(texts: Sequence[str], length: int) -> list[list[int]]:
            return [encoding.ids for encoding in reference.text.encode(texts, truncate_to=length)]

        plan, source, weights = reference.plan, reference.source, reference.weights
        has_tokenizer = "tokenizer.json" in reference.text.assets
        rows = tokenize_calibration_rows(
            plan, self.calibration, encode_texts if has_tokenizer else None, CALIBRATION_TOKEN_COUNTS[self.width]
        )
        origin = "the built-in text" if self.calibration is None else "the calibration text"
        is_benchmark_only = (
            reference.is_random
            and not self.is_verified
            and plan.size > MAX_CALIBRATED_RANDOM_PARAMETERS
            and not self.bits
        )
        if rows is None and not is_benchmark_only:
            rows, origin = create_random_rows(plan), "random ids, since the model has no tokenizer"
        reference.release_module()
        with TemporaryDirectory(dir=staging) as temporary_directory:
            if rows is None:
                quantized = quantize_round_to_nearest(source, weights, self.width, Path(temporary_directory))
                report.notes.append("Rounded without calibration, since the weights are random and unverified.")
            else:
                decoder_start = GenerationConfig(reference.text.assets).decoder_start[0]
                quantized = quantize_model(
                    source, weights, self.width, target, Path(temporary_directory), rows, decoder_start, self.bits
                )
                report.notes.append(f"Calibrated on {rows.size:,} tokens of {origin}.")
            counts_by_format: Counter[str] = Counter()
            for name, tensor in quantized.float_weights.items():
                if name not in quantized.partitions:
                    counts_by_format[str(quantized.formats.get(name, "floats"))] += math.prod(tensor.shape)
            percentages = (
                f"{size / counts_by_format.total():.1%} in {format_name}"
                for format_name, size in counts_by_format.most_common()
            )
            report.notes.append(f"Weights: {', '.join(percentages)}.")
            yield quantized
