"""Rounding a matrix W to Q so that its product with some inputs changes least.

Let X be the inputs in the original model, and Y those that the layers compressed so far give. Let
H = Y'Y = R R', with R upper triangular. Up to a constant, the loss is

    |X W - Y Q|^2 = |R'(W - Q) + inv(R) Y'(X - Y) W|^2.

Row i of that depends on the first i rows of Q alone. So rows are rounded in turn, each making up
for the errors of those before it. That is GPTQ (arXiv 2210.17323) in a form that needs no inverse
of H.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jax_scalify.fp8._compress.grids import Grid
from jax_scalify.typing import Function, PyTree

CHUNK = 16
"""So many rows pass their errors on one by one. Between chunks, a matmul does it."""

_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Factor(NamedTuple):
    """`lower` is R', and `start` is inv(R) Y'(X - Y) W, both in the order of rounding."""

    lower: jax.Array
    start: jax.Array | np.ndarray | None


# The steps to a factor are compiled apart, so that each square array is freed before the next is
# made. In all of them, `order` lists the rows, and has -1 for a row of padding.


@jax.jit
def pull(cross: jax.Array, trust: jax.Array, w: jax.Array, order: jax.Array) -> jax.Array:
    """Y'(X - Y) W, where `trust` multiplies the rows and columns of `cross` off its diagonal."""
    trust = trust[:, None]
    own = jnp.diagonal(cross)[:, None] * (1 - jnp.square(trust))
    pulled = trust * _matmul(cross, trust * w) + own * w
    return jnp.where(order[:, None] >= 0, pulled[order], 0)


@jax.jit
def correlations(hessian: jax.Array, factors: jax.Array, order: jax.Array) -> jax.Array:
    """`hessian` in reverse `order`, with `factors` on its rows and columns, and a unit diagonal.

    With that diagonal, the damping alone bounds the condition number, whatever outliers the inputs
    have.
    """
    order = order[::-1]
    factors = jnp.where(order >= 0, factors[order], 0)
    scaled = hessian[order][:, order] * factors[:, None] * factors
    return jnp.where(jnp.eye(len(order), dtype=bool), 1, scaled)


@partial(jax.jit, donate_argnums=0)
def cholesky(unit: jax.Array, norms: jax.Array, order: jax.Array) -> jax.Array:
    """R', from the result of `correlations` and the roots of the diagonal that H is to have."""
    reversed_factor = lax.linalg.cholesky(unit.T, symmetrize_input=False)
    return reversed_factor.T[::-1, ::-1] * jnp.where(order >= 0, norms[order], 1)


@jax.jit
def _start(lower: jax.Array, pulled: jax.Array) -> jax.Array:
    return solve_triangular(lower.T, pulled)


def factor(lower: jax.Array, pulled: jax.Array | None) -> Factor:
    """The factor, from the results of `cholesky` and `pull`."""
    if pulled is None:
        return Factor(lower, None)
    return Factor(lower, _start(lower, pulled))


@partial(jax.jit, static_argnames=("grid", "group"))
def solve(
    w: jax.Array,
    factored: Factor,
    scales: jax.Array | None,
    outer: jax.Array,
    *,
    grid: Grid,
    group: int,
) -> tuple[jax.Array, jax.Array]:
    """The entries of Q under a scale of 1, and the scale of each `group` of rows in each column.

    Without `scales`, one for each entry, each group is rounded under every candidate, and keeps the
    one of least loss.
    """
    if factored.start is None:
        start = jnp.zeros_like(w)
    else:
        start = jnp.asarray(factored.start)

    def step(errors: jax.Array, first: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        rows = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=group)
        columns = rows(factored.lower)
        own = rows(columns, axis=1)
        # The best values for this group, given how the earlier ones were rounded.
        target = rows(w) + solve_triangular(own, rows(start) + _matmul(columns, errors), lower=True)
        peaks = jnp.abs(target).max(0)
        if scales is None:
            tried = grid.candidates(peaks, outer)[None]
        else:
            tried = rows(scales)[:, None]
        tried = jnp.broadcast_to(tried, (group, *tried.shape[1:]))
        values, misses = _sweep(grid, target, own / jnp.diagonal(own)[:, None], tried)
        importance = jnp.diagonal(own)[:, None, None] / jnp.diagonal(own).max()
        losses = jnp.square(importance * misses / jnp.where(peaks > 0, peaks, 1)).sum(0)
        best = jnp.argmin(losses, 0).reshape(1, 1, w.shape[1])
        values = jnp.take_along_axis(values, best, 1)[:, 0]
        chosen = jnp.take_along_axis(tried, best, 1)[:, 0]
        errors = lax.dynamic_update_slice_in_dim(errors, rows(w) - values * chosen, first, 0)
        return errors, (values, chosen[0])

    values, found = _stacked(step, jnp.zeros_like(w), jnp.arange(0, len(w), group))
    return values.reshape(w.shape), found


def _stacked(step: Function, errors: jax.Array, xs: PyTree) -> tuple[jax.Array, jax.Array]:
    """The two results of each `step`, stacked. The errors that the steps pass on are dropped."""
    _, results = lax.scan(step, errors, xs)
    return results


def _sweep(
    grid: Grid, target: jax.Array, lower: jax.Array, scales: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Round the rows of `target` in turn, under `scales` of shape `(rows, candidates, columns)`.

    Returns the values, and by how much each missed what the rows before it asked for.
    """
    size = min(CHUNK, len(target))

    def chunk(
        errors: jax.Array, part: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        first, wanted, weights, tried = part
        own = lax.dynamic_slice_in_dim(weights, first, size, 1)
        if size < len(target):  # what the errors of earlier chunks ask of this one
            asked = _matmul(weights, errors).reshape(tried.shape)
        else:
            asked = jnp.zeros_like(tried)

        def row(
            asked: jax.Array, x: tuple[jax.Array, ...]
        ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            index, wanted, passed_on, scale = x
            goal = wanted + asked[index]
            value = grid.nearest(goal / scale)
            asked += passed_on[:, None, None] * (wanted - value * scale)
            return asked, (value, goal - value * scale)

        values, misses = _stacked(row, asked, (jnp.arange(size), wanted, own.T, tried))
        made = (wanted[:, None] - values * tried).reshape(size, -1)
        return lax.dynamic_update_slice_in_dim(errors, made, first, 0), (values, misses)

    firsts = jnp.arange(0, len(target), size)
    chunks = [x.reshape(-1, size, *x.shape[1:]) for x in (target, lower, scales)]
    no_errors = jnp.zeros((len(target), scales[0].size), target.dtype)
    values, misses = _stacked(chunk, no_errors, (firsts, *chunks))
    return values.reshape(scales.shape), misses.reshape(scales.shape)


@partial(jax.jit, static_argnames=("grid", "count"))
def search(
    w: jax.Array,
    importance: jax.Array,
    blocks: jax.Array,
    outer: jax.Array,
    *,
    grid: Grid,
    count: int,
) -> jax.Array:
    """Scales for `count` blocks of any form, given each entry's block.

    A row's errors count by its `importance`.
    """
    peaks = jax.ops.segment_max(jnp.abs(w).ravel(), blocks.ravel(), count)
    tried = grid.candidates(peaks, outer)
    unit = jnp.where(peaks > 0, peaks, 1)[blocks]

    def loss(scales: jax.Array) -> jax.Array:
        errors = (w - grid.nearest(w / scales[blocks]) * scales[blocks]) / unit
        return jax.ops.segment_sum((importance[:, None] * errors**2).ravel(), blocks.ravel(), count)

    return jnp.take_along_axis(tried, lax.map(loss, tried).argmin(0)[None], 0)[0]
