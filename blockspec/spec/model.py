"""A complete, valid spec."""

from collections.abc import Callable
from typing import Any, Self

import yaml
from pydantic import ValidationError, model_validator

from blockspec.display import HTML_RENDERERS
from blockspec.fields import parse_scalar
from blockspec.spec.expand import ExpandedSpec, expand_spec
from blockspec.spec.explain import explain_validation_error
from blockspec.spec.problems import Problem, SpecError
from blockspec.spec.structure import FORMAT_VERSION, Fragment

KEY_ORDER = (
    *("blockspec", "name", "description", "layers", "vocab_size", "d_model", "n_layers", "max_positions", "causal"),
    *("dropout", "embedding", "position", "norm", "block", "attention", "cross_attention", "ffn", "final_norm"),
    *("shared_layers", "head", "init", "overrides", "own_tokens", "encoder"),
)


class Spec(Fragment):
    """A transformer spec as written. Defaults are resolved in the Plan."""

    @model_validator(mode="wrap")
    @classmethod
    def _validate_complete_spec(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            spec = validate(data)
        except ValidationError as error:
            raise SpecError(explain_validation_error(error, cls)) from None
        spec.expand()
        return spec

    def expand(self) -> ExpandedSpec:
        if self.extends is not None:
            raise SpecError([Problem(("extends",), "needs a file to start from; use blockspec.load")])
        expanded, problems = expand_spec(self.dump_written_keys())
        if expanded is None or problems:
            raise SpecError(problems)
        return expanded

    def to_yaml(self) -> str:
        data = _order_keys({"blockspec": FORMAT_VERSION, "name": self.name} | self.dump_written_keys(short=True))
        return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)

    def _repr_html_(self) -> str:
        """Render the equations, diagram and costs for a notebook."""
        return HTML_RENDERERS["Spec"](self)


def _order_keys(stack: dict[str, Any]) -> dict[str, Any]:
    ordered = {name: stack[name] for name in KEY_ORDER if name in stack} | stack
    if ordered.get("overrides"):
        ordered["overrides"] = [_order_keys(override) for override in ordered["overrides"]]
    if ordered.get("encoder"):
        ordered["encoder"] = _order_keys(ordered["encoder"])
    return ordered


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote `text` if `parse_scalar` would parse it as a number, a boolean or null."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if parse_scalar(text) == text else "'")

    def represent_number(self, number: float) -> yaml.ScalarNode:
        return (
            self.represent_int(int(number))
            if number.is_integer() and abs(number) < 1e15
            else self.represent_float(number)
        )


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(float, _Dumper.represent_number)
