"""Normalisation over the features."""

from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp

from jax_scalify.nn._checks import check_features, check_sizes


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LayerNorm:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, over the last axis of `(..., features)`.

    Attributes:
        weight: Shape `(features,)`.
        bias: Shape `(features,)`, or None.
        epsilon: Keeps the result finite where all features are equal.
    """

    weight: jax.Array
    bias: jax.Array | None = None
    epsilon: float = field(default=1e-5, kw_only=True, metadata={"static": True})

    @classmethod
    def init(cls, features: int, *, use_bias: bool = True, epsilon: float = 1e-5) -> Self:
        """Unit weights and a zero bias."""
        check_sizes(features=features)
        if not epsilon >= 0:
            raise ValueError(f"epsilon must be zero or positive, got {epsilon}.")
        bias = jnp.zeros(features, jnp.float32) if use_bias else None
        return cls(jnp.ones(features, jnp.float32), bias, epsilon=epsilon)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_features(self, x, self.weight.shape[0])
        centred = x - jnp.mean(x, axis=-1, keepdims=True)
        variance = jnp.mean(jnp.square(centred), axis=-1, keepdims=True)
        y = centred * jax.lax.rsqrt(variance + self.epsilon) * self.weight
        return y if self.bias is None else y + self.bias
