"""The inputs of one export."""

import re
from dataclasses import dataclass, field

from blockspec.plan import Plan, Target
from blockspec.quantize.formats import QuantizedModel
from blockspec.weights import Weights
from blockspec_onnx.graph import FLOATS, Type
from blockspec_onnx.store import ExternalDataStore

BRANCH_NAME = re.compile(r"(encoder\.)?layers\.\d+\.\w+")


@dataclass(frozen=True)
class Job:
    plan: Plan
    weights: Weights
    target: Target
    fp32_module_names: frozenset[str] = (
        frozenset()
    )  # kept in fp32: branches, `embedding`, `head`, `stream`, `encoder.stream`
    emulate_in_fp32: bool = False  # emit the same operators in fp32, to check on a CPU a dtype that it cannot run
    store: ExternalDataStore = field(default_factory=ExternalDataStore)
    quantized: QuantizedModel | None = None  # the matrices that replace those of `weights`

    def get_dtype(self, module_name: str) -> Type:
        """Return the dtype of `module_name`, which may also name an operation inside a sublayer."""
        module_name = branch[0] if (branch := BRANCH_NAME.match(module_name)) else module_name
        return (
            Type.FLOAT if self.emulate_in_fp32 or module_name in self.fp32_module_names else FLOATS[self.target.dtype]
        )
