"""Declarative mappings for Hugging Face families: config <-> Spec, tensor names <-> parameter names."""

from blockspec.hub.reading import HubModel, open_hub

__all__ = ["HubModel", "open_hub"]
