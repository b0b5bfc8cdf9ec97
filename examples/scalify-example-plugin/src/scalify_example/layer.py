"""A layer is a pytree of float32 arrays. `quantize` and `scalify` make it narrow."""

from dataclasses import dataclass
from typing import Self

import jax

from .primitive import squared_relu


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SquaredReluLayer:
    """`squared_relu(x @ weight)`, from `(..., in_features)` to `(..., out_features)`."""

    weight: jax.Array

    @classmethod
    def init(cls, key: jax.Array, in_features: int, out_features: int) -> Self:
        return cls(jax.random.normal(key, (in_features, out_features)) * in_features**-0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        return squared_relu(x @ self.weight)
