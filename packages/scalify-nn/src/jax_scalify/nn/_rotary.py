"""Attention with rotary position embeddings."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import internal
from jax_scalify.nn._attention import MultiHeadAttention
from jax_scalify.nn._norm import RMSNorm

_USUAL_BASE = 10_000.0


def geometric_frequencies(base: float, head_size: int) -> np.ndarray:
    """The frequencies of a head's pairs of features, from 1 down to about `1 / base`."""
    return base ** (-np.arange(0, head_size, 2) / head_size)


@internal.pickled_in("jax_scalify.nn")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class RotaryAttention(MultiHeadAttention):
    """`MultiHeadAttention` whose queries and keys turn by angles that grow with their position.

    Feature `i` of a head forms a pair with feature `i + d / 2`, as in Transformers.

    Attributes:
        query_norm: Normalises each query head before it turns, or None.
        key_norm: The same for each key head.
        frequencies: The angle by which each pair turns from one position to the next. By default
            they fall from 1 to about 1/10,000.

    Examples:
        >>> attention = jsa.nn.RotaryAttention.init(jax.random.key(0), 4, 2, causal=True)
        >>> attention(jnp.ones((3, 4))).shape
        (3, 4)
    """

    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None
    frequencies: tuple[float, ...] | None = field(
        default=None, kw_only=True, metadata={"static": True}
    )

    def _with_positions(
        self, q: jax.Array, k: jax.Array, start: jax.Array | int
    ) -> tuple[jax.Array, jax.Array]:
        size = q.shape[-1]
        frequencies = np.array(
            self.frequencies or geometric_frequencies(_USUAL_BASE, size), np.float32
        )
        if 2 * frequencies.size != size:
            raise ValueError(
                f"A head of {size} features needs one frequency for each pair of them, got "
                f"{frequencies.size}. Give the heads an even size, and half as many frequencies."
            )
        if self.query_norm is not None:
            q = self.query_norm(q)
        if self.key_norm is not None:
            k = self.key_norm(k)
        return _turned(q, start, frequencies), _turned(k, start, frequencies)


def _turned(x: jax.Array, start: jax.Array | int, frequencies: np.ndarray) -> jax.Array:
    positions = (start + jnp.arange(x.shape[-3])).astype(jnp.float32)
    angles = jax.lax.broadcast_to_rank(positions[:, None, None] * frequencies[None, None], x.ndim)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
