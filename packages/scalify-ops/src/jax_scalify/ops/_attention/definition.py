"""What fused attention computes, and its plain form.

    result = weights(softmax(scores(q @ k.T))) @ v

`scores` is any elementwise formula. `weights` is one that is linear, as dropout is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .formula import Term, Tile, widened


@dataclass(frozen=True)
class Attention:
    """One attention, apart from its arrays.

    Attributes:
        scores: What is done to the product of queries and keys.
        weights: What is done to the softmax.
        is_shifted: Whether the program takes each row's maximum off before the exponential. If it
            does not, a row that is masked whole has no softmax, whatever number masks it.
        precisions: Those of the two products.
        is_precise: Whether either of them asks for more than 16 bits.
        dtype: That of the result.
        extras: How many further arrays the formulas read.
        moving: Which of those have derivatives.
    """

    scores: Term
    weights: Term
    is_shifted: bool
    precisions: tuple[lax.PrecisionLike, lax.PrecisionLike]
    is_precise: bool
    dtype: np.dtype
    extras: int
    moving: tuple[int, ...] = ()

    def scores_on(self, tile: Tile, products: jax.Array) -> jax.Array:
        """What enters the softmax."""
        scores = tile.evaluate(self.scores, products).astype(products.dtype)
        if self.is_shifted:
            return scores
        return jnp.where(scores < underflow(scores.dtype), -np.inf, scores)

    def weights_on(self, tile: Tile, softmax: jax.Array) -> jax.Array:
        """What multiplies the values."""
        return tile.evaluate(self.weights, softmax).astype(softmax.dtype)

    def multiply(self, which: int, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """An einsum in at least float32, at the precision of the first or the second product."""
        dtype = jnp.promote_types(a.dtype, b.dtype)
        precision = self.precisions[which]
        if dtype.itemsize < widened(dtype).itemsize:
            precision = lax.Precision.DEFAULT
        a, b = a.astype(dtype), b.astype(dtype)
        return jnp.einsum(
            subscripts, a, b, precision=precision, preferred_element_type=widened(dtype)
        )


ROWS_BY_KEYS = "...gtd,...sd->...gts"
SUM_OVER_KEYS = "...gts,...sd->...gtd"
SUM_OVER_ROWS = "...gts,...gtd->...sd"


class Arrays(NamedTuple):
    """The operands of attention, or their derivatives.

    Attributes:
        q: The queries, of shape `(*batch, heads, group, rows, depth)`.
        k: The keys, of shape `(*batch, heads, columns, depth)`.
        v: The values, like the keys but for their depth.
        extras: Arrays with the axes of the scores, `(*batch, heads, group, rows, columns)`, any of
            which may have length 1. Among derivatives there are only the moving ones.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    extras: tuple[jax.Array, ...]

    @staticmethod
    def of(flat: Sequence[jax.Array]) -> Arrays:
        return Arrays(flat[0], flat[1], flat[2], tuple(flat[3:]))

    @property
    def flat(self) -> list[jax.Array]:
        return [self.q, self.k, self.v, *self.extras]

    @property
    def lengths(self) -> tuple[int, int]:
        """The number of rows and of columns of the scores."""
        return self.q.shape[-2], self.k.shape[-2]

    def whole(self) -> Tile:
        return Tile.at(self.extras, self.q.ndim, self.lengths)

    def only(self, moving: Sequence[int]) -> Arrays:
        """The arrays that have derivatives."""
        return self._replace(extras=tuple(self.extras[i] for i in moving))

    def updated(self, moved: Arrays, moving: Sequence[int]) -> Arrays:
        """These arrays with others in place of those that `only` gives."""
        return moved._replace(extras=with_moved(self.extras, moved.extras, moving))

    def reach(self) -> jax.Array:
        """A bound on the magnitude of any product of a query and a key, with room for rounding."""
        dtype = widened(self.q.dtype)
        norms = [jnp.linalg.norm(x.astype(dtype), axis=-1).max() for x in (self.q, self.k)]
        return 1.02 * norms[0] * norms[1]


class Saved(NamedTuple):
    """What the forward pass gives. The softmax is `exp(scores - shift - log_sum)`.

    One number for each row would not do: beside a mask of -1e38, the logarithm would be lost.
    """

    result: jax.Array
    shift: jax.Array
    log_sum: jax.Array


def with_moved(
    extras: Sequence[jax.Array], moved: Sequence[jax.Array], moving: Sequence[int]
) -> tuple[jax.Array, ...]:
    """`extras` with the `moved` ones at the places `moving`."""
    replaced = dict(zip(moving, moved, strict=True))
    return tuple(replaced.get(i, x) for i, x in enumerate(extras))


def underflow(dtype: np.dtype) -> float:
    """The number below which an exponential is zero in `dtype`."""
    limits = jnp.finfo(dtype)
    return (limits.minexp - limits.nmant) * math.log(2) - 1


def forward(attention: Attention, arrays: Arrays) -> Saved:
    """Attention as it is written, with the whole matrix of scores."""
    tile = arrays.whole()
    scores = attention.scores_on(tile, attention.multiply(0, ROWS_BY_KEYS, arrays.q, arrays.k))
    shift = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    exponentials = jnp.exp(scores - shift)
    total = exponentials.sum(axis=-1, keepdims=True)
    weights = attention.weights_on(tile, exponentials / total).astype(arrays.v.dtype)
    result = attention.multiply(1, SUM_OVER_KEYS, weights, arrays.v)
    return Saved(result.astype(attention.dtype), shift, jnp.log(lax.stop_gradient(total)))


def tangent(attention: Attention, arrays: Arrays, _: Saved, changes: Arrays) -> jax.Array:
    def result(moved: Arrays) -> jax.Array:
        return forward(attention, arrays.updated(moved, attention.moving)).result

    return jax.jvp(result, (arrays.only(attention.moving),), (changes,))[1]


def backward(attention: Attention, arrays: Arrays, _: Saved, cotangent: jax.Array) -> Arrays:
    def result(moved: Arrays) -> jax.Array:
        return forward(attention, arrays.updated(moved, attention.moving)).result

    _result, pull_back = jax.vjp(result, arrays.only(attention.moving))
    return pull_back(cotangent)[0]
