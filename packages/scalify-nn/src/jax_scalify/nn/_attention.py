"""Multi-head self-attention."""

from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_scalify.nn._checks import check_sizes
from jax_scalify.nn._linear import Linear


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MultiHeadAttention:
    """`softmax(q k^T / sqrt(d)) v` for each head of `d` features, from `(..., length, features)` to the same shape.

    Attributes:
        query, key, value: Projections to the heads, which lie one after another on the last axis.
        output: The projection back from the heads.
        num_heads: How many heads share the features.
        causal: Whether a position attends only to itself and earlier positions.
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    num_heads: int = field(kw_only=True, metadata={"static": True})
    causal: bool = field(default=False, kw_only=True, metadata={"static": True})

    @classmethod
    def init(
        cls, key: jax.Array, features: int, num_heads: int, *, causal: bool = False, use_bias: bool = True
    ) -> Self:
        """New weights, for heads of `features // num_heads` features each."""
        check_sizes(features=features, num_heads=num_heads)
        if features % num_heads:
            raise ValueError(f"features ({features}) must be a multiple of num_heads ({num_heads}).")
        projections = [Linear.init(k, features, features, use_bias=use_bias) for k in jax.random.split(key, 4)]
        return cls(*projections, num_heads=num_heads, causal=causal)

    def __call__(self, x: jax.Array, *, mask: ArrayLike | None = None) -> jax.Array:
        """Attend over the second-last axis of `x`.

        `mask` is boolean, broadcasts to `(..., num_heads, length, length)`, and is true where the query of that row may
        see the key of that column. A query that may see no key takes zeros from every head.
        """
        if x.ndim < 2:
            raise ValueError(f"MultiHeadAttention takes inputs of shape (..., length, features), got {x.shape}.")
        q, k, v = (self._split_heads(project(x)) for project in (self.query, self.key, self.value))
        scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * q.shape[-1] ** -0.5
        visible = None if mask is None else _checked_mask(mask, scores.shape)
        if self.causal:
            earlier = jnp.tri(x.shape[-2], dtype=bool)
            visible = earlier if visible is None else visible & earlier
        if visible is not None:
            # A finite constant, because -inf gives NaN gradients in a row that is masked whole.
            scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
        weights = jax.nn.softmax(scores)
        if mask is not None and visible is not None:
            weights = jnp.where(visible, weights, 0)
        heads = jnp.einsum("...hqk,...khd->...qhd", weights, v)
        return self.output(jax.lax.collapse(heads, heads.ndim - 2))

    def _split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.num_heads, x.shape[-1] // self.num_heads)


def _checked_mask(mask: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, true where attention is allowed; got an array of {mask.dtype}.")
    if mask.ndim > len(shape) or any(m not in (1, s) for m, s in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"A mask of shape {mask.shape} must broadcast to (..., num_heads, length, length) = {shape}.")
    return mask
