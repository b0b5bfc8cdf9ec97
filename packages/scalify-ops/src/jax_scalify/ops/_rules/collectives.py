"""Collectives inside `shard_map`. Shards may hold different scales, so they agree on one before they share data."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_scalify.extend import Op, Rule, Value, float_scale, rebind


def _exchange(op: Op, x: Value) -> Any:
    """Send the narrow data."""
    if not x.is_narrow or x.masked or x.blocks or (x.packed is not None and x.packed.block_shape):
        return op.result(op.compute()[0])
    x = x.stored()
    own = float_scale(x.packed)  # type: ignore[arg-type]
    shared = lax.pmax(own, op.params["axis_name"])
    data = (x.held.astype(jnp.float32) * (own / shared)).astype(x.held.dtype)
    return x.repacked(rebind(op.eqn, [data])[0], shared, None, keeps_peak=False, expected=None, limit=None)


_EXCHANGES = "all_gather all_gather_invariant all_gather_reduced all_to_all ppermute pbroadcast"
_REDUCTIONS = (
    "psum psum_invariant pmax pmin reduce_scatter unreduced_psum unreduced_reduce_scatter ragged_all_to_all "
    "vary_unreduced_cast vary_unreduced_cast_p reduced_vary_cast reduced_vary_cast_p preduced"
)

RULES = {
    **dict.fromkeys(_EXCHANGES.split(), Rule(_exchange, "narrow data, under the largest of the shards' scales")),
    **dict.fromkeys(_REDUCTIONS.split(), Rule(lambda op, *_: op.results(op.compute()), "in float32; measured")),
}
