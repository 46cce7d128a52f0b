"""Opens any MODEL as a Source, and writes checkpoints."""

from blockspec.model.source import ModelLike, Source, load, open_model

__all__ = ["ModelLike", "Source", "load", "open_model"]
