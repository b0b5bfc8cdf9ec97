"""Making ScaledArrays, and turning them back into plain arrays."""

import warnings
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .. import _blocks, _paths
from .._array import (
    ScaledArray,
    assemble,
    is_scaled,
    is_unscaled,
    raw_scale,
    unscaled_array,
    with_leaves,
)
from .._blocks import Blocks
from .._config import Pow2RoundMode, current_config, inside_scalify, unrounded
from .._dtypes import (
    FLOAT16,
    FLOAT32,
    SMALLEST_SCALE,
    has_full_range,
    is_array,
    is_float,
    is_float_array,
    is_readable,
    storage_dtype,
    wide_dtype,
    widen,
)
from .._keywords import jax_scalify_keywords
from .._paths import Selectors
from .._plugins.hooks import Format
from .._plugins.registry import find_format
from .._pow2 import pow2_round
from .._spare_bits import may_outgrow
from ..typing import AnyArray, Leaf, PyTree
from .derivatives import REMEDY, differentiable
from .narrowing import ceiling, decode, fill, unscaled_data, within_fp16
from .primitives import from_parts, unscaled
from .shards import agreed
from .ties import owners, with_leaves_tied

_FEWEST_KEPT = 0.9  # the share of non-zero entries that must stay so, or else `quantize` warns


def scaled_array(
    data: ArrayLike, scale: ArrayLike, dtype: DTypeLike | None = None, npapi: ModuleType = jnp
) -> ScaledArray:
    """Make the array `data * scale`. Nothing is measured.

    Args:
      data: an array, or a list of numbers, which become floats.
      scale: a finite, positive scalar.
      dtype: a float dtype to cast the data to.
      npapi: `numpy` or `jax.numpy`, for programs written for jax-scalify. The result holds JAX
        arrays, whichever it is.

    Returns:
      A ScaledArray whose `dtype` is that of its data.

    Examples:
      >>> jsa.scaled_array([1, 2], 4.0, jnp.float16)
      ScaledArray(data=[1. 2.], scale=4.0, dtype=float16)
    """
    if npapi not in (np, jnp):
        raise TypeError(
            f"npapi must be the module numpy or jax.numpy, got {npapi!r}. Leave it out."
        )
    if dtype is None and not is_float_array(data) and not np.iscomplexobj(data):
        dtype = getattr(data, "dtype", float)
    if dtype is not None:
        dtype = storage_dtype(dtype)
    return ScaledArray(jnp.asarray(data, dtype), scale)


@jax_scalify_keywords(val="tree")
def as_scaled_array(tree: PyTree, scale: ArrayLike | None = None) -> PyTree:
    """Express each float in a pytree at a given scale, with the same values and dtype.

    Nothing is measured. Use `quantize` to have a scale chosen that fits the values.

    Args:
      tree: any pytree. ScaledArrays and leaves that are not floats are left alone.
      scale: a finite, positive scalar, by default 1. The data is divided by it.

    Returns:
      A pytree of the same structure.

    Examples:
      >>> jsa.as_scaled_array({"w": jnp.array([4.0, 8.0]), "step": 3}, 4.0)
      {'step': 3, 'w': ScaledArray(data=[1. 2.], scale=4.0, dtype=float32)}
    """
    checked = checked_scale(1.0 if scale is None else scale)

    def convert(x: jax.Array, divisor: jax.Array) -> list[ScaledArray]:
        if scale is not None:
            x = (widen(x) / widen(divisor)).astype(x.dtype)
        return [assemble(x, divisor)]

    def leaf(x: Leaf) -> Leaf:
        if not (is_float_array(x) or isinstance(x, float)):
            return x
        x = jnp.asarray(x, storage_dtype(getattr(x, "dtype", float)))
        return differentiable(convert, lambda x, _: [x], x, checked)[0]

    return jax.tree.map(leaf, tree, is_leaf=is_scaled)


@jax_scalify_keywords(val="tree")
def asarray(tree: PyTree, dtype: DTypeLike | None = None) -> PyTree:
    """Replace each ScaledArray in a pytree by its values.

    Args:
      tree: any pytree.
      dtype: if given, every float array is cast to it, scaled or not.

    Returns:
      A pytree of the same structure, without ScaledArrays.

    Examples:
      >>> jsa.asarray({"w": jsa.scaled_array([1.0, 2.0], 4.0)})
      {'w': Array([4., 8.], dtype=float32)}
    """

    def leaf(x: Leaf) -> Leaf:
        if is_scaled(x):
            return x.to_array(dtype)
        if dtype is not None and is_float_array(x):
            return x.astype(dtype)
        return x

    leaves = jax.tree.leaves(tree, is_leaf=is_scaled)
    return with_leaves_tied(tree, [leaf(x) for x in leaves])


def quantize(
    tree: PyTree,
    dtype: DTypeLike | Format,
    *,
    block_shape: tuple[int, ...] | None = None,
    key: jax.Array | None = None,
    include: Selectors | None = None,
    exclude: Selectors = (),
) -> PyTree:
    """Store each float array in `tree` as `dtype`, under a measured scale.

    Other leaves are left alone. A function under `scalify` still sees each array's own dtype. NNX
    variables that layers share stay shared.

    Args:
      tree: any pytree. ScaledArrays in it are stored anew.
      dtype: a float dtype, a format, or the name of one that a plugin adds.
      block_shape: None for one scale per array, `(1, -1)` for one per row, `(128, 128)` for one per
        tile. In a tree of mixed ranks it applies to the last axes of each array, and each index of
        the axes before them gets its own scales.
      key: a random key, for stochastic rounding in a named format.
      include: if given, only arrays that match are stored. A selector is a run of names in an
        array's path, such as "layers/*/mlp", or a function of that path and the array. Several go
        in a list.
      exclude: arrays that match are left as they are.

    Returns:
      A pytree of the same structure, with ScaledArrays in place of the chosen arrays.

    Raises:
      TypeError: if `tree` has leaves and none is an array, as with an object that is no pytree.
      ValueError: if the format is unknown, or if `block_shape` does not fit an array.

    Examples:
      >>> params = {"w": jnp.array([2.0**20, 2.0**21]), "bias": jnp.zeros(2)}
      >>> w = jsa.quantize(params, jnp.float16, exclude="bias")["w"]
      >>> w.dtype, w.data.dtype, w.to_array().tolist()
      (dtype('float32'), dtype('float16'), [1048576.0, 2097152.0])
    """
    blocks = _blocks.checked(block_shape)
    store = _storer(dtype, key)
    leaves = jax.tree.leaves(tree, is_leaf=is_scaled)
    _check_has_arrays(leaves)
    keys = owners(tree)

    def leaf(index: int, x: Leaf) -> Leaf:
        if blocks is None or x is tree:
            own = blocks
        else:
            # The blocks apply to the last axes, and each index of the others gets its own scales.
            own = ((1,) * x.ndim + blocks)[len(blocks) :]
        _blocks.normalize(own, x.shape)  # which raises if they do not fit
        if not is_scaled(x):
            x = jnp.asarray(x)

        def stored(x: AnyArray, key: jax.Array | None) -> list[AnyArray]:
            options = {}
            if key is not None:
                options["key"] = jax.random.fold_in(key, index)
            values = _values_to_store(x)
            y = store(values, own or None, **options)
            # Only the format knows whether its data fills its range. Float32 data cannot record
            # that.
            filled = y._filled or y._data.dtype.itemsize >= 4
            y = assemble(y._data, y._scale, x.dtype, y.block_shape, filled, y._levels)
            if unrounded.value:
                return [holding_exactly(y, values)]
            return [agreed(y)]

        if key is None:
            return differentiable(lambda x: stored(x, None), _identity, x)[0]
        return differentiable(stored, lambda x, _: [x], x, key)[0]

    results = {}
    for index in _chosen(tree, keys, include, exclude):
        y = leaf(index, leaves[index])
        results[keys[index]] = y
        if is_float_array(leaves[index]):
            _warn_if_wiped_out(leaves[index], y)
    new_leaves = [results.get(owner, x) for owner, x in zip(keys, leaves, strict=True)]
    return with_leaves_tied(tree, new_leaves)


def holding_exactly(like: ScaledArray, values: jax.Array) -> ScaledArray:
    """Float32 `values` under a scale of 1, which a function sees as it sees `like`.

    The result has the pytree structure of `like` where it can, since shardings and loops ask for
    that.
    """
    if is_unscaled(like):
        return unscaled_array(values, like.dtype)
    if like._levels is not None or is_scaled(like._scale):
        return assemble(values, jnp.ones((), FLOAT32), like.dtype)
    ones = jnp.ones(like._scale.shape, FLOAT32)
    if like._dtype is None:
        return assemble(values, ones, like.dtype, like.block_shape)
    return with_leaves(like, values, ones)


def _check_has_arrays(leaves: list[Leaf]) -> None:
    """Refuse what would come back unchanged by mistake. An empty tree, like SGD's state, passes."""
    if not leaves or any(is_array(x) or is_scaled(x) for x in leaves):
        return
    found = ", ".join(sorted({type(x).__name__ for x in leaves}))
    raise TypeError(
        f"quantize found no array, only leaves of type {found}. Give it JAX or NumPy arrays, or a "
        "pytree of them such as the model's parameters. To give an object of your own, register "
        "its class as a pytree, as with jax.tree_util.register_dataclass."
    )


def _values_to_store(x: AnyArray) -> jax.Array:
    if is_scaled(x) and not inside_scalify():
        return decode(x)
    return unscaled(x)


class _Candidate(NamedTuple):
    """A float array that `quantize` may store, with the paths of all leaves that are tied to it."""

    position: int
    array: AnyArray
    paths: list[str]

    def matches(self, selectors: tuple[_paths.Selector, ...]) -> bool:
        return _paths.selects(selectors, self.paths, self.array)


def _chosen(
    tree: PyTree, keys: list[Hashable], include: Selectors | None, exclude: Selectors | None
) -> list[int]:
    """The positions of the leaves to store.

    Of tied ones it is the first, which goes by the paths of all.
    """
    included = None
    if include is not None:
        included = _paths.checked("include", include)
    excluded: tuple[_paths.Selector, ...] = ()
    if exclude is not None:
        excluded = _paths.checked("exclude", exclude)
    by_owner: dict[Hashable, _Candidate] = {}
    for index, (path, x) in enumerate(jax.tree.leaves_with_path(tree, is_leaf=is_scaled)):
        if is_float_array(x) or is_scaled(x):
            candidate = by_owner.setdefault(keys[index], _Candidate(index, x, []))
            candidate.paths.append(jax.tree_util.keystr(path, simple=True, separator="/"))
    found = list(by_owner.values())
    kept = [each for each in found if included is None or each.matches(included)]
    if found and not kept:
        some = ", ".join(repr(each.paths[0]) for each in found[:4])
        warnings.warn(
            f"include={include!r} matches no array, so nothing was quantized. "
            f"The tree has paths such as {some}.",
            stacklevel=3,
        )
    return [each.position for each in kept if not each.matches(excluded)]


def _warn_if_wiped_out(x: jax.Array | np.ndarray, y: ScaledArray) -> None:
    if y._data.dtype != FLOAT16 or not is_readable(y._data):
        return
    before, after = map(int, _count_nonzero(x, y._data))
    if after < _FEWEST_KEPT * before:
        warnings.warn(
            f"quantize turned {before - after} of {before} non-zero entries of an array of shape "
            f"{x.shape} into zero: FP16 loses what lies 2^40 below the largest entry, such as a "
            "mask. Store this array as bfloat16, give its rows their own scales with block_shape, "
            "or pass it as a plain array.",
            stacklevel=3,
        )


@jax.jit
def _count_nonzero(*arrays: jax.Array) -> list[jax.Array]:
    return [jnp.sum(x != 0, dtype=FLOAT32) for x in arrays]


def _storer(dtype: Any, key: jax.Array | None) -> Callable[..., ScaledArray]:
    """The function that stores one array in the format or the dtype that the user named."""
    if hasattr(dtype, "quantize"):
        named = dtype
    else:
        named = find_format(dtype)
    if named is not None:
        return named.quantize
    if key is not None:
        raise ValueError(
            "Stochastic rounding needs a named format such as 'e4m3', from scalify-fp8, got "
            f"{dtype}."
        )
    storage = storage_dtype(dtype)
    scale_dtype = current_config().scale_dtype or FLOAT32
    # What lies next to 2^128, as a mask of `finfo.min` does, must not round up to it.
    largest = 2.0**128 * (1 - 2.0 ** -(min(jnp.finfo(storage).nmant, 23) + 1))

    def store(x: jax.Array, blocks: Blocks) -> ScaledArray:
        if x.dtype == FLOAT32:
            x = jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x)
        return fill(x, storage, x.dtype, blocks, scale_dtype)

    return store


def checked_parts(
    data: ArrayLike | ScaledArray, scale: ArrayLike, block_shape: Blocks
) -> ScaledArray:
    """What `ScaledArray(data, scale)` builds."""
    if is_scaled(data):
        raise TypeError(
            "The data of a ScaledArray must be a plain array. To change a scale, use "
            "jsa.ops.set_scaling."
        )
    given = data if is_array(data) else np.asarray(data)
    data = jnp.asarray(given, storage_dtype(given.dtype))
    blocks = _blocks.normalize(_blocks.checked(block_shape), data.shape)
    return differentiable(
        lambda data, scale: [assemble(data, scale, None, blocks)],
        lambda data, scale: [data * _blocks.spread(scale, blocks, data.shape)],
        data,
        checked_scale(scale, blocks, data.shape),
    )[0]


def checked_scale(
    scale: ArrayLike, blocks: Blocks = None, shape: tuple[int, ...] = ()
) -> jax.Array:
    """A user's `scale` for data of `shape` in `blocks` as a JAX array, or an error."""
    given = scale
    if not isinstance(scale, jax.Array):
        scale = np.asarray(scale)
    if not (is_float(scale.dtype) or jnp.issubdtype(scale.dtype, jnp.integer)):
        raise TypeError(
            f"A scale must be a positive real number or an array of them, got {given!r}."
        )
    expected = _blocks.grid(blocks, shape)
    if scale.shape != expected:
        if blocks is None:
            raise ValueError(
                f"A scale must be a scalar, got shape {scale.shape}. For one scale per row or "
                "block, pass block_shape to ScaledArray or quantize."
            )
        raise ValueError(
            f"Data of shape {shape} in blocks of {blocks} needs a scale of shape {expected}, "
            f"got {scale.shape}."
        )
    if is_float_array(given):
        dtype = jax.dtypes.canonicalize_dtype(scale.dtype)
    else:
        dtype = FLOAT32
    with np.errstate(over="ignore"):
        scale = scale.astype(dtype)
    if not _is_valid(scale):
        raise ValueError(
            f"A scale must be finite and positive, within the normal range of {dtype}, got "
            f"{given}. Keep signs, zeros, inf and NaN in the data, or let quantize choose the "
            "scale."
        )
    return jnp.asarray(scale)


def _is_valid(scale: jax.Array | np.ndarray, nan: bool = False) -> bool:
    """False if `scale` is concrete and has an entry that is not positive and finite.

    With `nan`, an entry may also be NaN.
    """
    if not is_readable(scale):
        return True
    values = np.asarray(scale).astype(np.float64)
    if scale.dtype == jnp.float8_e8m0fnu:
        smallest = 2.0**-127
    else:
        smallest = SMALLEST_SCALE
    return bool(np.all((np.isfinite(values) & (values >= smallest)) | (nan & np.isnan(values))))


def to_array(x: ScaledArray, dtype: DTypeLike | None) -> jax.Array:
    if dtype is None:
        dtype = x.dtype
    else:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    if is_unscaled(x):
        return jnp.asarray(x._data).astype(dtype)
    # An 8-bit scale may be 0 by its format's specification, and a format without NaN keeps it in
    # the scale.
    scale = x._scale
    if not is_scaled(scale) and scale.dtype.itemsize > 1 and not _is_valid(raw_scale(x), nan=True):
        raise ValueError(
            f"This ScaledArray has the scale {scale}, but a scale must be finite and positive. It "
            "comes from jax.tree.map (use jsa.tree.map), or is a derivative that was taken outside "
            f"scalify. {REMEDY}"
        )
    if inside_scalify():
        y = differentiable(lambda x: [from_parts(x)], _identity, x)[0]
    else:
        y = differentiable(lambda x: [decode(x)], _identity, x)[0]
    return y.astype(dtype)


def astype(x: ScaledArray, dtype: DTypeLike) -> ScaledArray:
    storage = storage_dtype(dtype)
    return differentiable(lambda x: [_cast(x, storage)], _identity, x)[0]


def _cast(x: ScaledArray, storage: np.dtype) -> ScaledArray:
    if may_outgrow(x) and has_full_range(storage):
        return assemble(unscaled_data(x).astype(storage), x.scale, None, x.block_shape)
    if x._levels is None:
        data = within_fp16(x)
    else:
        data = unscaled_data(x)
    scale = x.scale
    if x._filled and has_full_range(data.dtype) and not has_full_range(storage):
        # Its scale says nothing of its magnitude.
        return fill(decode(x), storage, storage, x.block_shape)
    if x._filled and ceiling(data.dtype) > ceiling(storage):
        # This data fills a larger range, so it is known to overflow: move it down first.
        if is_scaled(scale) or scale.dtype != FLOAT32:
            return fill(decode(x), storage, storage, x.block_shape)
        shift = pow2_round(ceiling(data.dtype) / ceiling(storage), Pow2RoundMode.UP)
        data = data.astype(wide_dtype(x.dtype)) / shift
        scale = scale * shift
    return assemble(data.astype(storage), scale, None, x.block_shape)


def _identity(x: jax.Array) -> list[jax.Array]:
    return [x]
