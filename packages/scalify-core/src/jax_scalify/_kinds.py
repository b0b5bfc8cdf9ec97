"""JAX's primitives by what they do to entries, for every analysis that needs to know."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ._aliases import Params
from ._compat import avals

COPIES = frozenset(
    {"copy", "name", "stop_gradient", "pvary", "reshard", "sharding_constraint", "stage"}
)
"""Their result is their operand."""
VIEWS = COPIES | {"reshape", "squeeze", "transpose"}
"""They keep each entry of their operand once."""
MOVES = VIEWS.union(
    {"broadcast_in_dim", "rev", "tile"}, {"slice", "split", "unstack", "dynamic_slice", "gather"}
)
"""They move, repeat or pick the entries of their first operand, whatever the values."""
JOINS = frozenset({"concatenate", "stack", "pad", "select_n", "dynamic_update_slice", "scatter"})
"""They take each entry from one of several operands, whatever the values."""
EXTREMES = frozenset(
    {"max", "min", "clamp", "cummax", "cummin", "sort", "top_k"}
    | {"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"}
)
"""They pick entries by their values."""
CASTS = frozenset({"convert_element_type", "reduce_precision"})
EXCHANGES = frozenset(
    {"all_gather", "all_gather_invariant", "all_to_all", "ppermute", "pbroadcast", "device_put"}
)
"""They move entries between devices."""
SUMS = frozenset({"add", "add_any", "sub"})
ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
COMPARISONS = ORDERINGS | {"eq", "ne"}
PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
FUSED_ATTENTION = "fused_attention"
"""Two products and a softmax. Its parameter `rounded` lists the operands of those products."""
BORDERS = frozenset({"scan", "while", "cond", "remat2", "shard_map"})
"""Their operands lie in memory before their bodies run."""


__all__ = [
    "BORDERS",
    "CASTS",
    "COMPARISONS",
    "COPIES",
    "EXCHANGES",
    "EXTREMES",
    "FUSED_ATTENTION",
    "JOINS",
    "MOVES",
    "ORDERINGS",
    "PRODUCTS",
    "SUMS",
    "VIEWS",
    "asks_for_precision",
]

_PRECISE_ALGORITHMS = ("F32_F32", "F64_F64", "TF32_", "BF16_BF16_F32_X")


def kind_of(eqn: JaxprEqn) -> str:
    """The name by which the sets above know `eqn`.

    That is its primitive's, unless a parameter changes what it does.
    """
    if fill_of(eqn) is not None:
        return "gather_or_fill"  # which is no move, since it adds entries of its own
    return eqn.primitive.name


def fill_of(eqn: JaxprEqn) -> float | None:
    """The float that a gather gives for an index out of bounds, unless it suits any scale."""
    if eqn.primitive.name != "gather" or eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return None
    fill = eqn.params["fill_value"]
    (result,) = avals(eqn.outvars)
    if fill is None or not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    if fill == 0 or math.isnan(fill):
        return None
    return float(fill)


def is_square(eqn: JaxprEqn) -> bool:
    """Whether `eqn` multiplies its operand by itself."""
    name = eqn.primitive.name
    if name == "mul":
        return eqn.invars[0] is eqn.invars[1]
    return name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)


def is_for_product(eqn: JaxprEqn) -> bool:
    """Whether `eqn` takes a value out of scaling only to measure and cast it for a product."""
    return eqn.primitive.name == "stop_scaling" and eqn.params.get("for_product", False)


def asks_for_precision(params: Params) -> bool:
    """Whether the parameters of one of the `PRODUCTS` ask for more than one pass in 16 bits."""
    precision = params["precision"]
    if isinstance(precision, lax.DotAlgorithmPreset):
        return precision.name.startswith(_PRECISE_ALGORITHMS)
    if isinstance(precision, lax.DotAlgorithm):
        has_wide_operands = np.dtype(precision.lhs_precision_type).itemsize >= 4
        return precision.num_primitive_operations > 1 or has_wide_operands
    return any(each != lax.Precision.DEFAULT for each in precision or ())
