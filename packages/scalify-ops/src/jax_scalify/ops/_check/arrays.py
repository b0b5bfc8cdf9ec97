"""The float arrays of a state by their paths, and the same state with them in float32."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import ScaledArray, internal
from jax_scalify.typing import Leaf, PyTree

from .._program.program import path_name

FLOAT32_BITS = 23
# What an integer format counts as. Its steps are even, and so coarse beside its small entries.
_FEWEST_BITS = 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Widened:
    """A plain array in float32, which the step is to see in a narrower `dtype`."""

    values: jax.Array
    dtype: np.dtype = field(metadata={"static": True})


def is_widened(x: Leaf) -> bool:
    return isinstance(x, Widened)


def float_arrays(tree: PyTree) -> dict[str, jax.Array]:
    """The values of each float array in `tree`, in at least float32."""
    return {name: _values(x) for name, x in _named(_unpacked(tree)).items() if _is_float(x)}


def in_float32(tree: PyTree, values: Mapping[str, jax.Array]) -> PyTree:
    """`tree` for the step that rounds nothing, with `values` in its float arrays."""

    def leaf(path: jax.tree_util.KeyPath, x: Leaf) -> Leaf:
        if not _is_float(x):
            return x
        own = values[path_name(path)]
        if isinstance(x, ScaledArray):
            return internal.holding_exactly(x, own)
        if internal.is_narrow(x.dtype):
            return Widened(own, np.dtype(x.dtype))
        return own

    return jax.tree.map_with_path(leaf, _unpacked(tree), is_leaf=_is_array)


def with_some_wide(tree: PyTree, values: Mapping[str, jax.Array], names: Collection[str]) -> PyTree:
    """`tree` for the narrow step, in which the arrays of some `names` are stored in float32."""

    def leaf(path: jax.tree_util.KeyPath, x: Leaf) -> Leaf:
        name = path_name(path)
        if _is_packed(x):
            inner = {own: f"{name}/{own}".lstrip("/") for own in float_arrays(x)}
            if any(full in names for full in inner.values()):
                return in_float32(x, {own: values[full] for own, full in inner.items()})
        elif name in names and isinstance(x, ScaledArray):
            return internal.holding_exactly(x, values[name])
        elif name in names:
            return values[name]
        return x

    return jax.tree.map_with_path(leaf, tree, is_leaf=_is_stored_whole)


@dataclass(frozen=True)
class Storage:
    """How an array of the state is held.

    Attributes:
        bits: The bits of its mantissa.
        owner: What narrowed it: "quantize", "optimizer", or "dtype" for a plain array.
    """

    bits: int
    owner: str

    @property
    def is_narrow(self) -> bool:
        return self.bits < FLOAT32_BITS


def storages(tree: PyTree) -> dict[str, Storage]:
    """How each float array of `tree` is held."""
    found = {}
    for name, x in _named(tree).items():
        if _is_packed(x):
            bits = x.__scalify_packed__
            for own, y in _named(_unpacked(x)).items():
                if _is_float(y):
                    own_bits = bits if y.size > 1 else FLOAT32_BITS
                    found[f"{name}/{own}".lstrip("/")] = Storage(own_bits, "optimizer")
        elif isinstance(x, ScaledArray):
            found[name] = Storage(_bits(jax.tree.leaves(x)[0].dtype), "quantize")
        elif _is_float(x):
            found[name] = Storage(_bits(x.dtype), "dtype")
    return found


def _bits(dtype: np.dtype) -> int:
    if internal.is_float(dtype):
        return int(jnp.finfo(dtype).nmant)
    return _FEWEST_BITS


def _named(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_stored_whole)
    return {path_name(path): x for path, x in leaves}


def _unpacked(tree: PyTree) -> PyTree:
    """`tree` with plain arrays wherever an optimizer has packed floats into integers."""

    def leaf(x: Leaf) -> PyTree:
        if _is_packed(x):
            return x.__scalify_unpacked__()
        return x

    return jax.tree.map(leaf, tree, is_leaf=_is_stored_whole)


def _is_array(x: Leaf) -> bool:
    return isinstance(x, ScaledArray | Widened)


def _is_packed(x: Leaf) -> bool:
    """Whether `x` holds floats as integers. It then tells their bits, and can unpack itself."""
    return getattr(x, "__scalify_packed__", None) is not None


def _is_stored_whole(x: Leaf) -> bool:
    """Whether the leaves of `x` mean nothing each on its own."""
    return _is_array(x) or _is_packed(x)


def _is_float(x: Leaf) -> bool:
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return internal.is_float(x.dtype)
    return _is_array(x)


def _values(x: Leaf) -> jax.Array:
    if isinstance(x, Widened):
        return x.values
    if isinstance(x, ScaledArray):
        parts = jax.tree.map(lambda y: y.values if is_widened(y) else y, x, is_leaf=is_widened)
        return internal.decode(parts)
    return jnp.asarray(internal.widen(x))
