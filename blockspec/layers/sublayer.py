"""The base class of sublayers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from blockspec.fields import Section
from blockspec.layers.registry import Registry
from blockspec.ops import Ops, Symbol, Trace

BUILTIN_SUBLAYERS = ("attention", "cross_attention", "ffn")
# A kind is also a key of a step, of an override and of the top level.
SPEC_KEYS = (
    *("blockspec", "name", "description", "extends", "vocab_size", "d_model", "n_layers", "max_positions", "causal"),
    *("dropout", "embedding", "position", "norm", "block", "final_norm", "shared_layers", "head", "init", "overrides"),
    *("encoder", "own_tokens", "layers", "parallel", "input_norm", "norm_placement", "branch_scale", "skip_scale"),
    *("skip_normed", "order", "type"),
)

type Fact = tuple[str, object]  # a topic and its value; None and False mean absence


@dataclass(frozen=True)
class Summary:
    """How reports name a sublayer."""

    label: str  # in diagrams
    symbol: str  # in equations
    category: str  # in tables of costs
    details: tuple[str, ...] = ()  # under the label


class Sublayer(Section):
    """A sublayer. A subclass's pydantic fields are its keys in a spec."""

    def forward(self, ops: Ops, x: Symbol) -> Symbol:
        """Compute the output, of width `x.width`. The block adds the norms and the residual connection."""
        raise NotImplementedError

    def summarize(self, kind: str, trace: Trace) -> Summary:
        symbol = kind.title().replace("_", "")
        return Summary(symbol, symbol, kind, tuple(f"{name} {value}" for name, value in self)[:3])

    def describe(self, kind: str, trace: Trace) -> Iterator[Fact]:
        """The settings that `compare` lists."""
        return ((f"{kind} {name}", value) for name, value in self)


SUBLAYER_PLUGINS = Registry(Sublayer, (*BUILTIN_SUBLAYERS, *SPEC_KEYS))


def register_sublayer[Class: type[Sublayer]](kind: str) -> Callable[[Class], Class]:
    """A class decorator that makes `kind` a step of `block.order`."""
    return SUBLAYER_PLUGINS.create_decorator(kind)


def is_sublayer_kind(name: object) -> bool:
    return name in BUILTIN_SUBLAYERS or (name not in SPEC_KEYS and name in SUBLAYER_PLUGINS.get_classes())
