"""Names that programs written for jax-scalify take from `jax_scalify.core`."""

from typing import Any

from ._array import ScaledArray
from ._config import Pow2RoundMode, ScalifyConfig
from ._construct import as_scaled_array, asarray, scaled_array
from ._transform import scalify

__all__ = [
    "Pow2RoundMode",
    "ScaledArray",
    "ScalifyConfig",
    "as_scaled_array",
    "asarray",
    "is_scaled_leaf",
    "scaled_array",
    "scalify",
]


def is_scaled_leaf(x: Any) -> bool:
    """An `is_leaf` for `jax.tree` functions that keeps each ScaledArray whole."""
    return isinstance(x, ScaledArray)
