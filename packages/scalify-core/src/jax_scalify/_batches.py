"""Storing many small results at once. XLA's time to compile for a CPU grows faster than the count of its kernels."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._array import ScaledArray, assemble
from ._blocks import Blocks
from ._narrowing import fill
from ._tuned import apart, tuned

_BATCH = 64  # arrays
_SMALL = 2**14  # entries; a larger array is not worth its copy in the stack


class Unfilled(NamedTuple):
    """A result that waits for `fill`, with these arguments, and then for `finish`."""

    x: jax.Array
    storage: np.dtype
    dtype: np.dtype
    blocks: Blocks
    scale_dtype: np.dtype
    finish: Callable[[ScaledArray], ScaledArray] = lambda y: y


def filled(results: list[Any]) -> list[Any]:
    """`results`, with a ScaledArray for each that is `Unfilled`."""
    alike = defaultdict(list)
    done: dict[int, ScaledArray] = {}
    for i, y in enumerate(results):
        if isinstance(y, Unfilled) and y.blocks is None and isinstance(y.x.size, int) and 0 < y.x.size <= _SMALL:
            alike[jax.typeof(y.x), y.storage, y.dtype, y.scale_dtype].append(i)
    for (_, *dtypes), places in alike.items():
        for end in range(_BATCH, len(places) + 1, _BATCH):
            batch = places[end - _BATCH : end]
            parts = _fill_batch([results[i].x for i in batch], *dtypes)
            for i, (data, scale) in zip(batch, parts, strict=True):
                done[i] = assemble(data, scale, results[i].dtype, filled=True)

    def one(i: int, y: Unfilled) -> ScaledArray:
        return y.finish(done[i] if i in done else fill(*y[:-1]))

    return [one(i, y) if isinstance(y, Unfilled) else y for i, y in enumerate(results)]


@partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _fill_batch(arrays: list[jax.Array], storage: Any, dtype: Any, scale_dtype: Any) -> list[tuple[Any, Any]]:
    def general(*arrays: jax.Array) -> list[tuple[Any, ...]]:
        return [tuple(jax.tree.leaves(fill(x, storage, dtype, None, scale_dtype))) for x in arrays]

    return tuned(general, partial(_as_one_stack, storage=storage, scale_dtype=scale_dtype), *arrays)


@apart
def _as_one_stack(*arrays: jax.Array, storage: Any, scale_dtype: Any) -> list[tuple[jax.Array, jax.Array]]:
    # The barriers keep XLA from copying the work into the kernel of each slice.
    stack = lax.optimization_barrier(jnp.stack(arrays))
    y = fill(stack, storage, stack.dtype, (1, *(-1 for _ in stack.shape[1:])), scale_dtype)
    data, scales = lax.optimization_barrier((y._data, y._scale.reshape(-1)))
    return list(zip(jnp.unstack(data), jnp.unstack(scales), strict=True))
