"""Storing the results of a call, so that a state keeps its structure and dtypes from step to step."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ._array import ScaledArray, assemble, is_scaled, with_leaves
from ._batches import Unfilled, filled
from ._compat import is_partial_sum
from ._config import current_config
from ._dtypes import FLOAT32, is_float, is_float_array, is_narrow, result_storage
from ._narrowing import fit
from ._value import Value, wide


def store(results: list[Any], likes: list[Any]) -> list[Any]:
    """Results as the caller gets them: each stored as its argument among the `likes` was, if it has one."""
    return filled(list(map(_store, results, likes)))


def _store(y: Any, like: Any) -> Any:
    if isinstance(y, Value) and is_partial_sum(jax.typeof(y.held)):
        return y.wide()
    if is_scaled(like):
        return _store_like(y, like)
    if not isinstance(y, Value):
        return y
    if not is_float(y.dtype) or (is_float_array(like) and not is_narrow(like.dtype)):
        return y.wide()
    scale_dtype = current_config().scale_dtype
    packed = y.packed
    if packed is not None and _can_return(y, packed, scale_dtype):
        return assemble(packed._data.astype(y.storage), packed._scale, y.dtype, y.blocks, packed._filled)
    if y.masked and y.is_narrow:
        # No 16-bit scale holds both a mask constant and the values beside it.
        return assemble(y.wide(), jnp.ones((), scale_dtype or FLOAT32), y.dtype)
    return _round(y, result_storage(y.storage), y.blocks, scale_dtype or FLOAT32)


def _can_return(y: Value, packed: ScaledArray, scale_dtype: Any) -> bool:
    """Whether the data and the scale that `y` is held as can be returned without a pass over the data."""
    if not y.settled or packed.block_shape != y.blocks or (scale_dtype and scale_dtype != packed._scale.dtype):
        return False
    held = packed._data.dtype
    return held == y.storage or (y.dtype == y.storage and held.itemsize < y.storage.itemsize)


def _round(y: Value, storage: Any, blocks: Any, scale_dtype: Any) -> ScaledArray | Unfilled:
    # An FP8 dtype could not show a result such as the sum of 512 ones.
    dtype = storage if y.dtype.itemsize == 1 else y.dtype
    if storage == dtype and blocks is None and y.expected is not None:
        return fit(y.wide(), y.expected(), storage, dtype, scale_dtype)
    return Unfilled(y.wide(), storage, dtype, blocks, scale_dtype)


def _store_like(y: Any, like: ScaledArray) -> ScaledArray | Unfilled:
    if not isinstance(y, Value):
        y = Value(like.dtype, like._data.dtype, None, jnp.asarray(wide(y)))
    packed, blocks = y.packed, like.block_shape
    if packed is not None and y.settled and _parts(packed) == _parts(like):
        if packed._filled or not like._filled:
            return with_leaves(like, packed._data, packed._scale)
        if y.pinned:
            return assemble(packed._data, packed._scale, like.dtype)
    storage = result_storage(like._data.dtype)
    scale_dtype = current_config().scale_dtype or (like._scale.dtype if storage == like._data.dtype else FLOAT32)
    stored = _round(y, storage, blocks, scale_dtype)
    if storage != like._data.dtype:
        return stored

    def finish(x: ScaledArray) -> ScaledArray:
        return with_leaves(like, x._data, x._scale)

    return stored._replace(finish=finish) if isinstance(stored, Unfilled) else finish(stored)


def _parts(x: ScaledArray) -> tuple[Any, ...]:
    return x.block_shape, [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(x)]


def counterparts(arguments: list[Any], structure: Any, results: list[Any]) -> list[Any]:
    """For each leaf of a result, the leaf of an argument that it replaces, or None.

    A container among the results replaces one among the arguments if the two have the same
    structure, shapes and dtypes, unless nothing in it is scaled.
    """
    candidates: dict[tuple, list[tuple[Any, list[Any]]]] = {}
    for argument in arguments:
        leaves, tree = jax.tree.flatten(argument, is_leaf=is_scaled)
        if not jax.tree_util.treedef_is_leaf(tree):
            for subtree, own in _containers(tree, leaves):
                candidates.setdefault(_signature(own), []).append((subtree, own))

    def match(tree: Any, own: list[Any]) -> list[Any]:
        if jax.tree_util.treedef_is_leaf(tree) or not any(isinstance(y, Value) for y in own):
            return [None] * len(own)
        found = [leaves for subtree, leaves in candidates.get(_signature(own), ()) if _same(subtree, tree)]
        if found:
            return max(found, key=lambda leaves: sum(map(is_scaled, leaves)))
        return [leaf for child in _children(tree, own) for leaf in match(*child)]

    return match(structure, results)


def _same(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except ValueError:  # static data that cannot be compared
        return False


def _signature(leaves: list[Any]) -> tuple:
    return tuple((getattr(x, "shape", ()), x.dtype) if is_float(getattr(x, "dtype", bool)) else None for x in leaves)


def _children(tree: Any, leaves: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    start = 0
    for child in tree.children():
        yield child, leaves[start : start + child.num_leaves]
        start += child.num_leaves


def _containers(tree: Any, leaves: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    if not jax.tree_util.treedef_is_leaf(tree):
        yield tree, leaves
        for child in _children(tree, leaves):
            yield from _containers(*child)
