"""Layers: each has its spec fields and one `forward(ops, x)`. Users add sublayers and norms through this package."""

from blockspec.layers.norm import Norm, register_norm
from blockspec.layers.registry import load_plugin
from blockspec.layers.sublayer import Sublayer, register_sublayer
from blockspec.ops import Ops, Symbol

__all__ = ["Norm", "Ops", "Sublayer", "Symbol", "load_plugin", "register_norm", "register_sublayer"]
