"""`jax.nn`'s common activations, for ScaledArrays too. Under `scalify`, any function will do."""

import jax
import jax.numpy as jnp

from jax_scalify.nn._scaled import takes_scaled


@takes_scaled
def relu(x: jax.Array) -> jax.Array:
    """`max(x, 0)`."""
    return jax.nn.relu(x)


@takes_scaled
def gelu(x: jax.Array, approximate: bool = True) -> jax.Array:
    """`x` times the Gaussian distribution function of `x`, by default in its tanh form."""
    return jax.nn.gelu(x, approximate)


@takes_scaled
def silu(x: jax.Array) -> jax.Array:
    """`x * sigmoid(x)`."""
    return jax.nn.silu(x)


@takes_scaled
def sigmoid(x: jax.Array) -> jax.Array:
    """`1 / (1 + exp(-x))`."""
    return jax.nn.sigmoid(x)


@takes_scaled
def tanh(x: jax.Array) -> jax.Array:
    """The hyperbolic tangent."""
    return jnp.tanh(x)


@takes_scaled
def softmax(x: jax.Array, axis: int | tuple[int, ...] = -1) -> jax.Array:
    """`exp(x)`, divided by its sum over `axis`."""
    return jax.nn.softmax(x, axis)
