"""A convolution as a matmul: each group's kernel is a matrix, and each patch is a row."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify.fp8._compress.matrices import Matrix, Operands, chosen, taken
from jax_scalify.fp8._compress.run import Use


class _Window(NamedTuple):
    """How a kernel moves over an image, whose batch, feature and spatial axes are `image_axes`."""

    image_axes: tuple[int, ...]
    batch_groups: int
    feature_groups: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    image_dilation: tuple[int, ...]
    dilation: tuple[int, ...]


class ConvolutionOperands(Operands):
    """The operands of a convolution whose kernel is a weight."""

    def __init__(self, use: Use) -> None:
        params = use.eqn.params
        image_axes, kernel_axes, self._result_axes = params["dimension_numbers"]
        outputs, *summed = (use.weight.owner.shape[axis] for axis in kernel_axes)
        self._window = _Window(
            image_axes=tuple(image_axes),
            batch_groups=params["batch_group_count"],
            feature_groups=params["feature_group_count"],
            shape=tuple(summed[1:]),
            strides=params["window_strides"],
            padding=params["padding"],
            image_dilation=params["lhs_dilation"],
            dilation=params["rhs_dilation"],
        )
        self._groups = self._window.batch_groups * self._window.feature_groups

        def by_group(x: np.ndarray) -> np.ndarray:
            x = x.transpose(kernel_axes).reshape(self._groups, outputs // self._groups, *summed)
            return np.moveaxis(x, 1, -1)

        super().__init__(use.weight.moved(by_group), matrix_rank=1, summed_rank=len(summed))

    def reading(self, matrix: Matrix) -> Hashable:
        return self._window, matrix.members.tobytes(), matrix.rows.tobytes()

    def rows_of(self, marked: np.ndarray) -> np.ndarray:
        # The groups of one position count together, so that they share a compiled function.
        return np.asarray(marked.transpose(self._result_axes).any(1)).ravel()

    def inputs(self, x: jax.Array, matrix: Matrix, live: np.ndarray | None) -> jax.Array:
        if live is None:
            live = np.ones(1, bool)
        rows, columns = chosen(live, matrix)
        parts = [_patches(x, group, self._window, rows, columns) for group in matrix.members]
        return jnp.concatenate(parts)


@partial(jax.jit, static_argnums=2)
def _patches(
    x: jax.Array,
    group: jax.Array,
    window: _Window,
    rows: jax.Array | None,
    columns: jax.Array | None,
) -> jax.Array:
    """For each position of the result, the entries of the image that one group's kernel meets."""
    x = x.transpose(window.image_axes).astype(jnp.float32)
    for axis, count in enumerate([window.batch_groups, window.feature_groups]):
        length = x.shape[axis] // count
        x = lax.dynamic_slice_in_dim(x, group % count * length, length, axis)
    patches = lax.conv_general_dilated_patches(
        x,
        window.shape,
        window.strides,
        window.padding,
        window.image_dilation,
        window.dilation,
        precision=lax.Precision.HIGHEST,
    )
    return taken(jnp.moveaxis(patches, 1, -1).reshape(-1, patches.shape[1]), rows, columns)
