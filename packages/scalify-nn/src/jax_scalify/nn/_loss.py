"""Losses."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_scalify.nn._checks import as_indices


def cross_entropy(logits: jax.Array, labels: ArrayLike) -> jax.Array:
    """The mean of `-log softmax(logits)[label]`, in nats.

    Args:
        logits: Shape `(..., classes)`.
        labels: Integers of shape `(...)`. One that is negative, or `classes` or more, makes the result NaN.
    """
    if logits.ndim == 0 or jnp.shape(labels) != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy takes logits of shape (..., classes) and one integer label for each row, got logits of "
            f"shape {logits.shape} and labels of shape {jnp.shape(labels)}."
        )
    indices = as_indices("labels", labels, logits.shape[-1])
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), indices[..., None], axis=-1, mode="fill"))
