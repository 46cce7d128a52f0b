"""Named numpy tensors, read in bounded chunks: generated from a seed, or read from safetensors."""

from blockspec.weights.safetensors_io import count_stored_bytes, read_safetensors, write_safetensors
from blockspec.weights.seeded import create_seeded_tensor, create_seeded_weights
from blockspec.weights.tensor import Array, Tensor, Weights, concatenate

__all__ = [
    "Array",
    "Tensor",
    "Weights",
    "concatenate",
    "count_stored_bytes",
    "create_seeded_tensor",
    "create_seeded_weights",
    "read_safetensors",
    "write_safetensors",
]
