"""An export's target: its runtime, dtype and optional graph inputs."""

from dataclasses import dataclass

from blockspec.errors import BlockspecError

TARGETS = ("cpu", "cuda", "portable")
DEVICES = ("auto", "cpu", "cuda")
DTYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
DTYPES = tuple(DTYPE_BYTES)
EXTRA_INPUTS = ("position_ids", "pair_mask")


@dataclass(frozen=True)
class Target:
    name: str
    dtype: str
    inputs: tuple[str, ...] = ()  # of EXTRA_INPUTS

    @classmethod
    def from_options(cls, name: str = "cpu", dtype: str | None = None, inputs: tuple[str, ...] = ()) -> "Target":
        dtype = dtype or ("fp16" if name == "cuda" else "fp32")
        choices = [
            ("target", name, TARGETS),
            ("dtype", dtype, DTYPES),
            *(("input", input_name, EXTRA_INPUTS) for input_name in inputs),
        ]
        for option, value, allowed in choices:
            if value not in allowed:
                raise BlockspecError(f"unknown {option} {value!r}; choose from {', '.join(allowed)}")
        if dtype == "bf16" and name != "cuda":
            raise BlockspecError("onnxruntime's CPU provider cannot run bf16; use fp32 or fp16, or --target cuda")
        return cls(name, dtype, inputs)
