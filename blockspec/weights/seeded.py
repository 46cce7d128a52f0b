"""Initial weights, determined by the seed and the parameter's name.

numpy's generator gives the same values on every processor, so all back ends get the same weights, and two variants of a
model get the same values for their common parameters.
"""

import hashlib
import math

import numpy as np

from blockspec.errors import BlockspecError
from blockspec.plan import Parameter, Plan
from blockspec.weights.tensor import Array, Tensor

BLOCK_SIZE = 1 << 16  # values per random stream, so that rows can be generated independently


def create_seeded_weights(plan: Plan, seed: int) -> dict[str, Tensor]:
    if seed < 0:
        raise BlockspecError(f"the seed must be 0 or more, not {seed}")
    return {name: create_seeded_tensor(name, parameter, seed) for name, parameter in plan.parameters.items()}


def create_seeded_tensor(name: str, parameter: Parameter, seed: int) -> Tensor:
    row_shape = parameter.shape[1:]
    row_size = math.prod(row_shape)

    def generate_rows(start: int, stop: int) -> Array:
        if parameter.std == 0:
            return np.full((stop - start, *row_shape), parameter.mean, np.float32)
        name_hash = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "little")
        value_start, value_stop = start * row_size // BLOCK_SIZE * BLOCK_SIZE, stop * row_size
        values = np.empty(value_stop - value_start, np.float32)
        for offset in range(value_start, value_stop, BLOCK_SIZE):
            generator = np.random.Generator(np.random.PCG64([seed, name_hash, offset // BLOCK_SIZE]))
            generator.standard_normal(
                dtype=np.float32, out=values[offset - value_start : offset - value_start + BLOCK_SIZE]
            )
        values *= parameter.std
        values += parameter.mean
        return values[start * row_size - value_start :].reshape(stop - start, *row_shape)

    return Tensor(parameter.shape, generate_rows)
