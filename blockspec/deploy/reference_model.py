"""The model that an export is made from, or checked against. torch is loaded only if a module has to run."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

from blockspec.model import open_model
from blockspec.runtime.text import TextProcessor
from blockspec.spec import Changes
from blockspec.weights import Weights

if TYPE_CHECKING:
    from blockspec.nn import Transformer
    from blockspec.parity.expected import ExpectedOutputs


class ReferenceModel:
    def __init__(
        self,
        model: Any,
        changes: Changes = (),
        seed: int = 0,
        init_missing: bool = False,
        revision: str | None = None,
        subfolder: str | None = None,
    ) -> None:
        self.seed, self.init_missing = seed, init_missing
        self.given_module: Transformer | None = None
        if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
            from blockspec.nn.building import extract_source, unwrap_module

            # Parity uses the caller's module, with its hooks, if it is in fp32 and there are no `changes`.
            if not changes and all(value.dtype == torch.float32 for value in model.parameters()):
                self.given_module = unwrap_module(model)
            model = extract_source(model)
        self.source = open_model(model, changes, revision=revision, subfolder=subfolder)
        self.plan, self.is_random = self.source.plan, self.source.open_weights is None
        self._read_assets = self.source.open_assets

    @cached_property
    def weights(self) -> Weights:
        return self.source.resolve_weights(self.seed, self.init_missing)

    def start_reading_assets(self) -> None:
        """Read the assets on a thread, since building the tokenizer can take as long as writing the weights."""
        executor = ThreadPoolExecutor(1)
        self._read_assets = executor.submit(self.source.open_assets).result
        executor.shutdown(wait=False)

    @cached_property
    def text(self) -> TextProcessor:
        return TextProcessor(self._read_assets())

    @cached_property
    def module(self) -> "Transformer":
        from blockspec.parity.oracle import build_reference_module

        return build_reference_module(self.source, self.weights) if self.given_module is None else self.given_module

    def release_module(self) -> None:
        self.__dict__.pop("module", None)

    @property
    def versions(self) -> dict[str, str]:
        import torch

        return {"torch": str(torch.__version__)}

    def record_expected(self, inputs: Sequence[str], lossy: bool) -> "ExpectedOutputs":
        return self._record_outputs(self.module, inputs, lossy)

    def record_expected_with(self, weights: Weights, inputs: Sequence[str]) -> "ExpectedOutputs":
        """Return the outputs of the same architecture with `weights`."""
        from blockspec.parity.oracle import build_reference_module

        return self._record_outputs(build_reference_module(self.source, weights), inputs, lossy=False)

    def _record_outputs(self, module: "Transformer", inputs: Sequence[str], lossy: bool) -> "ExpectedOutputs":
        from blockspec.parity.cases import choose_rows
        from blockspec.parity.long_context import choose_cache_length
        from blockspec.parity.long_context_oracle import record_long_context
        from blockspec.parity.oracle import record_expected_outputs

        expected = record_expected_outputs(module, choose_rows(self.plan.interface, self.text, lossy), inputs)
        if cache_length := choose_cache_length(self.plan.interface, expected.rows):
            expected.long_context = record_long_context(module, expected, inputs, cache_length)
        return expected

    def find_fp32_modules(self, dtype: str) -> dict[str, str]:
        from blockspec.deploy.precision import find_fp32_modules
        from blockspec.parity.cases import choose_rows

        return find_fp32_modules(self.module, choose_rows(self.plan.interface, self.text, lossy=True), dtype)
