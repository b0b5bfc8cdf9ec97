"""Which rows of each product reach the model's result. Padding, for example, does not.

A random cotangent goes back through the original model, one batch at a time. A row that a mask, a
slice or a gate of zero keeps from the result gets exactly zero.
"""

from collections.abc import Collection, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify.fp8._compress.model import Model
from jax_scalify.fp8._compress.run import Run, Use
from jax_scalify.fp8._compress.survey import is_weighted, operands_of
from jax_scalify.typing import PyTree

LiveRows = dict[Hashable, np.ndarray]
"""The rows that count, by the `key` of their use. In a use that is not listed, all of them do."""


def live_rows(model: Model, batches: Sequence[PyTree], leaves: Collection[int]) -> list[LiveRows]:
    """For each batch, the rows that count in the products of these `leaves`."""
    try:
        found = [_reached(model, batch, leaves) for batch in batches]
    except (TypeError, ValueError, NotImplementedError):
        # The model has no reverse derivative, as with a callback or some while loops.
        return [{} for _ in batches]
    # A product that no cotangent ever reaches may still decide the result, as through an argmax.
    reached = {key for each in found for key, rows in each.items() if rows.any()}
    return [
        {key: rows for key, rows in each.items() if key in reached and not rows.all()}
        for each in found
    ]


def _reached(model: Model, batch: PyTree, leaves: Collection[int]) -> LiveRows:
    found: LiveRows = {}

    def results(probe: jax.Array) -> list[jax.Array]:
        def observe(use: Use, result: jax.Array) -> jax.Array:
            if not is_weighted(use):
                return result
            return _watched(use, result, probe, found)

        run = Run(model.leaves, model.trace(batch).sides, observe=observe)
        steps = model.steps(run, batch, leaves)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                arrays = [x for x in end.value if isinstance(x, jax.Array)]
                return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]

    outputs, pull_back = jax.vjp(results, np.float32(0))
    random = np.random.default_rng(0)
    pull_back([jnp.asarray(random.random(x.shape, np.float32) + 1, x.dtype) for x in outputs])
    return found


def _watched(use: Use, result: jax.Array, probe: jax.Array, found: LiveRows) -> jax.Array:
    """`result`, which now depends on `probe`, and tells `found` of its cotangent."""
    key, rows_of = use.key, operands_of(use).rows_of
    found[key] = rows_of(np.broadcast_to(False, result.shape))

    @jax.custom_vjp
    def identity(x: jax.Array, probe: jax.Array) -> jax.Array:
        return x

    def backward(_: None, cotangent: jax.Array) -> tuple[jax.Array, None]:
        found[key] = rows_of(np.asarray(cotangent) != 0)
        return cotangent, None

    identity.defvjp(lambda x, probe: (x, None), backward)
    return identity(result, probe)
