"""What `monitor` is told about a state: how far it moves, in steps of its rounding."""

import jax
import jax.numpy as jnp
from jax import lax

from .._aliases import Operand
from .._array import ScaledArray, raw_scale, with_leaves
from .._dtypes import BFLOAT16
from .._gauges import gauge, sampling_stride, some_rows, update_reading
from .._spare_bits import has_outgrown, may_outgrow
from .narrowing import decode


def watched_state(old: ScaledArray, values: jax.Array, new: ScaledArray) -> ScaledArray:
    """The state `new`, which stores `values`, with a reading of how far they lie from the `old`.

    Of a large array some stored rows are compared. Their mean change is the true one, since
    stochastic rounding moves an entry by a whole step with just that probability.
    """
    epsilon: Operand = float(jnp.finfo(new._data.dtype).eps)
    if may_outgrow(new):
        has_fewer_bits = has_outgrown(raw_scale(new)).any()
        epsilon = jnp.where(has_fewer_bits, float(jnp.finfo(BFLOAT16).eps), epsilon)
    stride = sampling_stride(values)
    if stride > 1 and old.block_shape is None and new.block_shape is None:
        # The barriers let XLA overwrite the old array, and stop it computing the new one twice.
        before = with_leaves(
            old, lax.optimization_barrier(some_rows(old._data, stride)), old._scale
        )
        after = with_leaves(new, some_rows(lax.optimization_barrier(new._data), stride), new._scale)
        reading = update_reading(decode(before), decode(after), epsilon)
    else:
        reading = update_reading(decode(old), values, epsilon)
    return with_leaves(new, gauge(new._data, "update", reading, old._data), new._scale)
