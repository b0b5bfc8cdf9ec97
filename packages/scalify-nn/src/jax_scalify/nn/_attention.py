"""Multi-head attention."""

import functools
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_scalify import internal
from jax_scalify.nn._cache import KVCache, extended
from jax_scalify.nn._checks import check_sizes, checked_mask
from jax_scalify.nn._linear import Linear
from jax_scalify.nn._scaled import takes_scaled
from jax_scalify.ops.internal import fused_attention, is_large_attention


@internal.pickled_in("jax_scalify.nn")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MultiHeadAttention:
    """Attention with several heads, each of which computes `softmax(q k^T / sqrt(d)) v`.

    Here `d` is the number of features of a head. Long sequences take the faster forms of
    `jsa.ops.fuse`.

    Attributes:
        query: The projection to the query heads, which lie one after another on the last axis.
        key: The projection to the key heads. If they are fewer than the query heads, each serves a
            group of neighbouring query heads.
        value: The projection to the value heads, which are as many as the key heads.
        output: The projection back from the heads.
        num_heads: How many query heads there are.
        causal: Whether a position attends only to itself and earlier positions.

    Examples:
        >>> attention = jsa.nn.MultiHeadAttention.init(jax.random.key(0), 4, 2, causal=True)
        >>> attention(jnp.ones((3, 4))).shape
        (3, 4)
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    num_heads: int = field(kw_only=True, metadata={"static": True})
    causal: bool = field(default=False, kw_only=True, metadata={"static": True})

    @classmethod
    def init(
        cls,
        key: jax.Array,
        features: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        causal: bool = False,
        use_bias: bool = True,
    ) -> Self:
        """Draw new weights, for heads of `features // num_heads` features each.

        Args:
            key: A random key.
            features: The length of the last axis of the inputs and the outputs.
            num_heads: The number of query heads, which must divide `features`.
            num_kv_heads: The number of key and value heads, which must divide `num_heads`. The
                default is `num_heads`.
            causal: Whether a position attends only to itself and earlier positions.
            use_bias: Whether the projections have biases.

        Returns:
            The layer, in float32.
        """
        if num_kv_heads is None:
            num_kv_heads = num_heads
        check_sizes(features=features, num_heads=num_heads, num_kv_heads=num_kv_heads)
        if features % num_heads:
            raise ValueError(
                f"features ({features}) must be a multiple of num_heads ({num_heads})."
            )
        if num_heads % num_kv_heads:
            raise ValueError(
                f"num_heads ({num_heads}) must be a multiple of num_kv_heads ({num_kv_heads})."
            )
        kv_features = features // num_heads * num_kv_heads
        query_key, key_key, value_key, output_key = jax.random.split(key, 4)
        return cls(
            Linear.init(query_key, features, features, use_bias=use_bias),
            Linear.init(key_key, features, kv_features, use_bias=use_bias),
            Linear.init(value_key, features, kv_features, use_bias=use_bias),
            Linear.init(output_key, features, features, use_bias=use_bias),
            num_heads=num_heads,
            causal=causal,
        )

    def init_cache(self, max_length: int, batch_shape: tuple[int, ...] = ()) -> KVCache:
        """Make an empty cache, for decoding a few positions at a time.

        Args:
            max_length: How many positions the cache can hold.
            batch_shape: The leading axes of the inputs, `(*batch_shape, length, features)`.

        Returns:
            A cache in the dtype of the weights, or in float32 if that dtype has only 8 bits.
        """
        check_sizes(max_length=max_length)
        if not isinstance(batch_shape, tuple | list):
            raise TypeError(f"batch_shape must be a tuple, such as (8,), got {batch_shape!r}.")
        shape = (*batch_shape, max_length, *self._kv_shape())
        dtype = self.key.weight.dtype
        if dtype.itemsize == 1:
            dtype = jnp.dtype(jnp.float32)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((), jnp.int32))

    @takes_scaled
    def __call__(
        self,
        x: jax.Array,
        *,
        mask: ArrayLike | None = None,
        context: jax.Array | None = None,
        cache: KVCache | None = None,
    ) -> Any:
        """Attend over the second-last axis.

        Args:
            x: Shape `(..., length, features)`.
            mask: Boolean, and true where the query of that row may see the key of that column. It
                broadcasts to `(..., num_heads, length, keys)`. A query that may see no key takes
                zeros from every head.
            context: What keys and values are computed from, of shape `(..., keys, features)`. The
                default is `x`.
            cache: The positions before `x`. There are then `max_length` keys.

        Returns:
            An array `y` of the shape of `x`, or `(y, new_cache)` if there is a cache.

        Raises:
            ValueError: If the shapes do not fit, the cache is full, or there are both a context
                and a cache.
        """
        _check_inputs(x, context, cache)
        source = x if context is None else context
        kv_heads, depth = self._kv_shape()
        length = x.shape[-2]
        q = self.query(x).reshape(*x.shape[:-1], self.num_heads, depth)
        k = self.key(source).reshape(*source.shape[:-1], kv_heads, depth)
        v = self.value(source).reshape(*source.shape[:-1], kv_heads, depth)

        start = 0 if cache is None else cache.length
        q, k = self._with_positions(q, k, start)

        conditions = []
        if cache is not None:
            cache = extended(cache, k, v)
            filled = jnp.arange(cache.keys.shape[-3]) < cache.length
            # An unused slot may hold anything, and a weight of zero does not hide a NaN.
            k = jnp.where(filled[:, None, None], cache.keys, 0)
            v = jnp.where(filled[:, None, None], cache.values, 0)
            conditions.append(filled)
        keys = k.shape[-3]
        if mask is not None:
            shape = (*x.shape[:-2], self.num_heads, length, keys)
            conditions.append(checked_mask(mask, shape, "(..., num_heads, length, keys)"))

        def attend() -> jax.Array:
            causal = []
            if self.causal:
                causal = [jnp.arange(keys) <= start + jnp.arange(length)[:, None]]
            return _attend(q, k, v, conditions + causal, may_see_nothing=mask is not None)

        heads = fused_attention(attend) if is_large_attention(length, keys) else attend()
        y = self.output(jax.lax.collapse(heads, heads.ndim - 2))
        if cache is None:
            return y
        return y, cache

    def _with_positions(
        self, q: jax.Array, k: jax.Array, start: jax.Array | int
    ) -> tuple[jax.Array, jax.Array]:
        """The queries and the keys, in which a subclass may encode positions from `start` on."""
        return q, k

    def _kv_shape(self) -> tuple[int, int]:
        """The number of key heads, and the features of each."""
        queries, keys = self.query.weight.shape[-1], self.key.weight.shape[-1]
        depth = queries // self.num_heads
        if queries % self.num_heads or keys % depth or queries % keys:
            raise ValueError(
                f"Queries of {queries} features and keys of {keys} do not split into "
                f"{self.num_heads} heads in equal groups. Check num_heads against the weights."
            )
        return keys // depth, depth


def _check_inputs(x: jax.Array, context: jax.Array | None, cache: KVCache | None) -> None:
    fits = x.ndim >= 2
    shapes = str(x.shape)
    if context is not None:
        fits = fits and context.ndim >= 2 and x.shape[:-2] == context.shape[:-2]
        shapes += f" and a context of {context.shape}"
    if not fits:
        raise ValueError(
            f"MultiHeadAttention takes inputs of shape (..., length, features), got {shapes}."
        )
    if context is not None and cache is not None:
        raise ValueError(
            "A cache holds earlier positions of x, so it cannot be used with a context. Drop one."
        )


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, conditions: list[jax.Array], may_see_nothing: bool
) -> jax.Array:
    """Attention on arrays of shape `(..., positions, heads, features)`.

    A query sees the keys for which every condition holds.
    """
    *batch, length, heads, depth = q.shape
    keys, kv_heads = k.shape[-3:-1]
    groups = q.reshape(*batch, length, kv_heads, heads // kv_heads, depth)
    # Scores overflow plain FP16 long before their softmax does.
    wide = jnp.promote_types(q.dtype, jnp.float32)
    products = jnp.einsum("...qhgd,...khd->...hgqk", groups, k, preferred_element_type=wide)
    grouped = products * depth**-0.5
    scores = grouped.reshape(*batch, heads, length, keys)
    if conditions:
        visible = functools.reduce(jnp.logical_and, conditions)
        # A finite constant, because -inf gives NaN gradients in a row that is masked whole.
        scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores).astype(q.dtype).reshape(grouped.shape)
    mixed = jnp.einsum("...hgqk,...khd->...qhgd", weights, v).reshape(q.shape)
    if not may_see_nothing:
        return mixed
    sees = jnp.broadcast_to(jnp.atleast_1d(visible).any(axis=-1), scores.shape[:-1])
    return jnp.where(sees.mT[..., None], mixed, 0)
