"""Builds torch modules from a Plan."""

from blockspec.nn.building import build, extract_source
from blockspec.nn.context import Cache
from blockspec.nn.transformer import Transformer

__all__ = ["Cache", "Transformer", "build", "extract_source"]
