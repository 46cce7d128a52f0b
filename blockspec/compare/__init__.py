"""Model descriptions, costs and comparisons. Only `probes` and `bench` import torch or onnxruntime."""

from blockspec.compare.comparison import Comparison, compare_models
from blockspec.compare.description import Description, describe

__all__ = ["Comparison", "Description", "compare_models", "describe"]
