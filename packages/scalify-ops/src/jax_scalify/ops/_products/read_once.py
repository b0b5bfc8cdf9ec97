"""Matmuls in which an NVIDIA GPU decodes stored weights as it reads them.

XLA writes a decoded matrix to memory unless the kernel that reads it can do the decoding. Two
kernels can:

- A reduction decodes any format, and works in float32. It has no tensor cores, so it suits a few
  rows only.
- Triton's GEMM widens integers and FP8, but applies no scales. So there is a GEMM for each block,
  and the scales multiply its result or its rows.

The weights may be a cache too. Their `side` is 0 if they are the left operand, and else 1.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jax_scalify import ScaledArray, internal
from jax_scalify.internal import BFLOAT16, FLOAT32, blocks

from .geometry import Dot

Form = Callable[[ScaledArray, jax.Array], jax.Array]
"""Gives the float32 product of the weights and the other operand."""

# XLA fuses the decoding into a reduction only if the sums fit in shared memory. That holds so many
# sums along the last axis, and so many along another.
_SUMS_ALONG_LAST_AXIS = 16
_SUMS_ALONG_OTHER_AXIS = 2
# So many sums keep a GPU busy, where a sum along the last axis takes many threads.
_BUSY_ALONG_LAST_AXIS = 2**12
_BUSY_ALONG_OTHER_AXIS = 2**16
_SHORTEST_PART = 16  # terms
# Up to this many rows, the arithmetic of one reduction keeps up with the memory.
_FREE_ROWS = 4
# This many reductions over narrow data still read less than a decoded copy costs.
_MOST_PASSES = 4
# The partial sums of the blocks, or their copies of the rows, may be this share of the weights.
_MOST_EXTRA = 1 / 2
# Up to this many rows, a GEMM waits for its weights, and so more rows cost nothing.
_FREE_GEMM_ROWS = 128
_WIDENED_BY_GEMM = frozenset(
    map(np.dtype, (jnp.int4, jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2))
)


def best_form(dot: Dot, side: int, weights: ScaledArray, is_exact: bool = False) -> Form | None:
    """The cheapest form that writes no decoded weights, or None if the rows are too many."""
    if is_reduced(dot, side, weights, is_exact):
        return partial(_by_reductions, dot, side)
    split = None if is_exact else _best_split(dot, side, weights)
    if split is None:
        return None
    return partial(_by_gemms, dot, side, split)


def is_reduced(dot: Dot, side: int, weights: ScaledArray, is_exact: bool = False) -> bool:
    """Whether the `best_form` is that of reductions, which round nothing."""
    if not _has_entries(dot):
        return False
    rows, in_one_pass = dot.sizes[1 - side], _rows_of_a_pass(dot, side)
    if rows > max(in_one_pass, _MOST_PASSES * _SUMS_ALONG_OTHER_AXIS):
        return False
    split = None if is_exact else _best_split(dot, side, weights)
    if split is None:
        return True
    is_plain_gemm = split.parts == 1 and not dot.batch[side]
    return not is_plain_gemm and rows <= min(in_one_pass, _FREE_ROWS)


def has_few_rows(dot: Dot, side: int) -> bool:
    """Whether reading the weights costs a GPU more than the arithmetic does."""
    return blocks.count(dot.sizes[1 - side]) <= _FREE_GEMM_ROWS


def _has_entries(dot: Dot) -> bool:
    """Whether no operand is empty or has a symbolic length."""
    return all(isinstance(n, int) and n > 0 for shape in dot.shapes for n in shape)


def _data_of(x: ScaledArray) -> jax.Array:
    return jax.tree.leaves(x)[0]


# Reductions.


def _sums_last_axis(dot: Dot, side: int) -> bool:
    long_axes = [axis for axis, n in enumerate(dot.shapes[side]) if n > 1]
    return max(long_axes, default=None) in dot.summed[side]


def _rows_of_a_pass(dot: Dot, side: int) -> int:
    if _sums_last_axis(dot, side):
        return _SUMS_ALONG_LAST_AXIS
    return _SUMS_ALONG_OTHER_AXIS


def _by_reductions(dot: Dot, side: int, weights: ScaledArray, x: jax.Array) -> jax.Array:
    """Each reduction reads the weights once, and has a sum for each of several rows of `x`."""
    pairs = sorted(zip(dot.paired(side), dot.paired(1 - side), strict=True))
    weight_axes, x_axes = zip(*pairs, strict=True)
    row_axes = dot.free(1 - side)
    rows = x.astype(FLOAT32).transpose(*row_axes, *x_axes)
    rows = rows.reshape(-1, *rows.shape[len(row_axes) :])

    sums: list[jax.Array] = []
    step = _rows_of_a_pass(dot, side)
    for start in range(0, len(rows), step):
        if start > 0:
            # XLA would otherwise decode the weights once for all passes, and write them to memory.
            leaves, structure = jax.tree.flatten(weights)
            weights = jax.tree.unflatten(structure, map(lax.optimization_barrier, leaves))
        values = _decoded(weights)
        some = rows[start : start + step]
        terms = [values * lax.broadcast_in_dim(row, values.shape, weight_axes) for row in some]
        sums += _sums(terms, dot, side)

    y = jnp.stack(sums).reshape(*(x.shape[axis] for axis in row_axes), *sums[0].shape)
    own_places, row_places = dot.kept(side), dot.kept(1 - side)
    places = [row_places[axis] for axis in row_axes]
    places += [own_places[axis] for axis in sorted(own_places)]
    return y.transpose(np.argsort(places).tolist())


def _sums(terms: list[jax.Array], dot: Dot, side: int) -> list[jax.Array]:
    """The sum of each array of `terms`, which have the shape of the weights.

    Too few sums would leave the GPU idle, and XLA would then decode in a kernel of its own. So each
    is taken in parts, which the kernel that reads the result adds up.
    """
    shape, summed = dot.shapes[side], sorted(dot.summed[side])
    axis = max(summed, key=lambda axis: shape[axis])
    wanted = _BUSY_ALONG_LAST_AXIS if _sums_last_axis(dot, side) else _BUSY_ALONG_OTHER_AXIS
    most = min(wanted * dot.sizes[2] // math.prod(shape), shape[axis] // _SHORTEST_PART)
    parts = max((n for n in range(1, most + 1) if shape[axis] % n == 0), default=1)

    terms = [x.reshape(*shape[:axis], parts, -1, *shape[axis + 1 :]) for x in terms]
    within_parts = [i + 1 if i >= axis else i for i in summed]
    partial_sums = lax.reduce(terms, [np.float32(0)] * len(terms), _add_each, within_parts)
    return [_kept_apart(y).sum(axis - summed.index(axis)) for y in partial_sums]


def _kept_apart(x: jax.Array) -> jax.Array:
    """Float32 `x`, behind a no-op across which XLA merges no sums and moves no factors."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)


def _add_each(sums: Sequence[jax.Array], terms: Sequence[jax.Array]) -> list[jax.Array]:
    return [lax.add(total, term) for total, term in zip(sums, terms, strict=True)]


def _decoded(weights: ScaledArray) -> jax.Array:
    """The values in float32, in so few operations that XLA repeats them for each entry.

    It would write a longer decoding to memory, even that of the scales. A GPU keeps subnormal
    numbers, so an E8M0 scale needs only a cast.
    """
    if weights.levels is None:
        values = internal.unscaled_data(weights).astype(FLOAT32)
    else:
        table = jnp.asarray(weights.levels, FLOAT32)
        codes = _data_of(weights).astype(np.int32)
        values = table.at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False)
    scale = weights.scale
    spread = partial(blocks.spread, blocks=weights.block_shape, shape=weights.shape)
    if isinstance(scale, ScaledArray) and scale.block_shape is None:
        return values * spread(internal.unscaled_data(scale)) * internal.float_scale(scale)
    return values * spread(internal.float_scale(weights).astype(FLOAT32))


# A GEMM for each block.


class _Split(NamedTuple):
    """How the weights are cut into parts with a GEMM each.

    If the `axis` is summed, the scales multiply the parts of the sum. Otherwise each part is some
    columns of the result, and the scales multiply a copy of the rows for each.

    Attributes:
      axis: the axis that becomes two, of which the first counts its blocks.
      length: the length of a block along it, which is that of the second.
      parts: how many parts there are.
      extra: the entries of the partial sums or of the copies, as a share of the weights'.
    """

    axis: int
    length: int
    parts: int
    extra: float


def _best_split(dot: Dot, side: int, weights: ScaledArray) -> _Split | None:
    """The cheapest split, if the GEMM can read the data and that beats a decoded copy."""
    if not _has_entries(dot) or _data_of(weights).dtype not in _WIDENED_BY_GEMM:
        return None
    rows = dot.sizes[1 - side]
    inner_batch = math.prod(weights.shape[axis] for axis in _inner_batch_axes(dot, side))
    if inner_batch > 1 and (_sums_last_axis(dot, side) or inner_batch * rows > _FREE_GEMM_ROWS):
        return None
    block_shape = weights.block_shape or (-1,) * weights.ndim
    splits = []
    for axes in (dot.summed[side], dot.free(side)):
        varying = [axis for axis in axes if block_shape[axis] > 0]
        for axis in axes:
            n = weights.shape[axis]
            length = block_shape[axis] if axis in varying else n
            if n % length != 0:
                continue
            parts = n // length * math.prod(weights.shape[i] for i in varying if i != axis)
            extra = 0.0
            if parts > 1 or axis not in dot.summed[side]:
                extra = parts * rows / math.prod(weights.shape[i] for i in axes)
            splits.append(_Split(axis, length, parts, extra))
    cheap = [split for split in splits if split.extra <= _MOST_EXTRA]
    return min(cheap, key=lambda split: split.extra, default=None)


def _inner_batch_axes(dot: Dot, side: int) -> list[int]:
    """The batch axes that lie after other axes of the weights, as the heads of a cache may."""
    batch = dot.batch[side]
    others = [axis for axis, n in enumerate(dot.shapes[side]) if axis not in batch and n > 1]
    return [axis for axis in batch if others and axis > others[0]]


class _Labelled(NamedTuple):
    """An array with a label for each axis, as in an einsum."""

    array: jax.Array
    labels: list[int]

    def along(self, labels: list[int]) -> jax.Array:
        """The array, laid out to broadcast against one with these `labels`."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return jnp.expand_dims(self.array.transpose(order), missing)

    def cut(self, label: int, length: int, within: int) -> "_Labelled":
        """The array with an axis cut into blocks, along which the new axis `within` runs."""
        axis, shape = self.labels.index(label), self.array.shape
        array = self.array.reshape(*shape[:axis], -1, length, *shape[axis + 1 :])
        return _Labelled(array, [*self.labels[: axis + 1], within, *self.labels[axis + 1 :]])

    def lengths(self) -> dict[int, int]:
        return dict(zip(self.labels, self.array.shape, strict=True))


def _by_gemms(dot: Dot, side: int, split: _Split, weights: ScaledArray, x: jax.Array) -> jax.Array:
    # The labels of the weights are the numbers of their axes, and the next is that within a block.
    within = weights.ndim
    data = _Labelled(_data_of(weights), list(range(within)))
    paired = dict(zip(dot.paired(1 - side), dot.paired(side), strict=True))
    rows = _Labelled(x, [paired.get(axis, within + 1 + axis) for axis in range(x.ndim)])
    free = [dot.free(side), [rows.labels[axis] for axis in dot.free(1 - side)]]
    result = [*dot.batch[side], *free[side], *free[1 - side]]
    lengths = rows.lengths() | data.lengths()
    shape = [lengths[label] for label in result]

    data = data.cut(split.axis, split.length, within)
    scale = _scale_of_parts(weights, split.axis)
    gemms = partial(_gemms, inner_batch=_inner_batch_axes(dot, side))
    if split.axis not in dot.summed[side]:
        copies = [label for label in scale.labels if label not in rows.labels] + rows.labels
        scaled = internal.to_bfloat16(rows.along(copies) * scale.along(copies))
        result.insert(result.index(split.axis) + 1, within)
        return gemms(_Labelled(scaled, copies), data, result, FLOAT32).reshape(shape)

    if has_few_rows(dot, side):  # It then costs nothing to keep `finfo(float32).min` finite.
        x = internal.to_bfloat16(x.astype(FLOAT32))
    rows = _Labelled(x.astype(BFLOAT16), rows.labels).cut(split.axis, split.length, within)
    # Data may be far larger than its values, so its sum could overflow beside a mask of -2e38. The
    # GEMM takes a mean instead, which needs no measurement.
    largest_sum = internal.ceiling(data.array.dtype) * dot.sizes[2] / split.parts
    headroom = 2.0 ** math.ceil(math.log2(largest_sum))
    parts = [label for label in scale.labels if label in dot.summed[side]]
    dtype = FLOAT32 if dot.wide_result and split.parts == 1 else BFLOAT16
    means = gemms(rows, data, [*parts, *result], dtype, gain=1 / headroom)
    y = means.astype(FLOAT32) * scale.along([*parts, *result])
    return _kept_apart(y.sum(range(len(parts)))) * headroom


def _scale_of_parts(weights: ScaledArray, axis: int) -> _Labelled:
    """The scales by block along `axis`, and by index along the other axes where they vary."""
    scale = internal.float_scale(weights).astype(FLOAT32)
    if weights.block_shape is None:
        return _Labelled(scale, [])
    block_shape, shape = list(weights.block_shape), list(weights.shape)
    block_shape[axis], shape[axis] = 1, scale.shape[axis]
    scale = blocks.spread(scale, tuple(block_shape), tuple(shape))
    return _Labelled(scale.squeeze(), [i for i, n in enumerate(scale.shape) if n > 1])


def _gemms(
    rows: _Labelled,
    data: _Labelled,
    result: list[int],
    dtype: np.dtype,
    *,
    inner_batch: list[int],
    gain: float = 1.0,
) -> jax.Array:
    """The einsum of bfloat16 `rows` and narrow `data * gain`, laid out so that Triton reads it.

    A GEMM would transpose the data to bring the `inner_batch` axes to the front. So each row meets
    every index of such an axis, and only its own is kept.
    """
    twins = {label: -1 - label for label in inner_batch}
    rows = _Labelled(rows.array, [twins.get(label, label) for label in rows.labels])
    lengths = rows.lengths() | data.lengths()

    def role(label: int) -> str:
        if label not in rows.labels:
            return "free"
        return "batch" if label in result else "summed"

    # Triton cannot widen data whose axes are merged afterwards.
    long_labels = [label for label in data.labels if lengths[label] > 1]
    runs = [(name, list(labels)) for name, labels in itertools.groupby(long_labels, role)]
    matrices = data.array.reshape([math.prod(lengths[i] for i in labels) for _, labels in runs])
    if len(long_labels) > 2:
        # XLA would otherwise move the reshape behind the cast, or transpose 4-bit data first.
        matrices = with_layout_constraint(matrices, Layout(tuple(range(matrices.ndim))))
    batch, summed, free = (
        [axis for axis, (name, _) in enumerate(runs) if name == wanted]
        for wanted in ("batch", "summed", "free")
    )

    def labels_of(axes: list[int]) -> list[int]:
        return [label for axis in axes for label in runs[axis][1]]

    own = [label for label in rows.labels if label not in long_labels]
    vectors = rows.along([*labels_of(batch), *own, *labels_of(summed)]).reshape(
        *(matrices.shape[axis] for axis in batch), -1, *(matrices.shape[axis] for axis in summed)
    )
    vector_batch, vector_summed = range(len(batch)), range(len(batch) + 1, vectors.ndim)
    matrices = matrices.astype(BFLOAT16) * gain
    multiply = partial(
        lax.dot_general, precision=lax.Precision.DEFAULT, preferred_element_type=dtype
    )
    # The last axis of the data stays the last one when XLA brings the batch axes to the front.
    if len(runs) - 1 in summed:
        y = multiply(matrices, vectors, ((summed, vector_summed), (batch, vector_batch)))
        labels = [*labels_of(batch), *labels_of(free), *own]
    else:
        y = multiply(vectors, matrices, ((vector_summed, summed), (vector_batch, batch)))
        labels = [*labels_of(batch), *own, *labels_of(free)]

    labels += [label for label in result if label not in labels]  # These have one index.
    y = y.reshape([lengths[label] for label in labels])
    for label, twin in twins.items():
        y = jnp.diagonal(y, axis1=labels.index(twin), axis2=labels.index(label))
        labels = [each for each in labels if each not in (label, twin)] + [label]
    dropped = [label for label in labels if label not in result]  # So have these.
    return _Labelled(y, labels).along([*dropped, *result]).squeeze(range(len(dropped)))
