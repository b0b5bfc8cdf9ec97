"""The geometry of matmuls and convolutions.

A product says which axes it sums over, and which other products are its gradients. An operand's
`side` is 0 for the left one and 1 for the right one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_scalify import internal
from jax_scalify.typing import Aval, Dimensions, Params, Sharding

from .bfloat16 import bfloat16_product, fp8_dot
from .float32 import narrow_dot
from .ragged import Ragged, longest_axis

AxesPair = tuple[tuple[int, ...], tuple[int, ...]]
Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Dot:
    """A `dot_general`. Pairs are (lhs, rhs). `order`, if given, transposes the result.

    Its kernel writes bfloat16 unless `wide_result`.
    """

    summed: AxesPair
    batch: AxesPair
    shapes: tuple[tuple[int, ...], ...]
    out_sharding: Sharding | None = None
    order: tuple[int, ...] | None = None
    wide_result: bool = False
    name = "dot_general"
    can_rotate = True

    @staticmethod
    def of(
        dimension_numbers: Dimensions, shapes: Shapes, out_sharding: Sharding | None = None
    ) -> "Dot":
        summed, batch = ((_axes(left), _axes(right)) for left, right in dimension_numbers)
        return Dot(summed, batch, tuple(map(tuple, shapes)), out_sharding)

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        precision: lax.Precision,
        scales: Sequence[jax.Array] = (),
    ) -> jax.Array:
        """The product of FP8 data in float32, before `finish`."""
        dot = narrow_dot if self.wide_result else fp8_dot
        return dot(lhs, rhs, (self.summed, self.batch), precision, self.out_sharding, scales=scales)

    def multiply(self, lhs: jax.Array, rhs: jax.Array, dtype: np.dtype) -> jax.Array:
        """The product of two arrays of one dtype, with a result of `dtype`."""
        dimensions = self.summed, self.batch
        return lax.dot_general(
            lhs, rhs, dimensions, lax.Precision.DEFAULT, dtype, out_sharding=self.out_sharding
        )

    def finish(self, result: jax.Array) -> jax.Array:
        if self.order is None:
            return result
        return jnp.transpose(result, self.order)

    def free(self, side: int) -> list[int]:
        """The axes of an operand that the other one does not have."""
        paired = self.paired(side)
        return [axis for axis in range(len(self.shapes[side])) if axis not in paired]

    def kept(self, side: int) -> dict[int, int]:
        """The axes of an operand that are axes of the result, with their places there."""
        batch = {axis: place for place, axis in enumerate(self.batch[side])}
        return batch | dict(zip(self.free(side), self._free_in_result(side), strict=True))

    def _free_in_result(self, side: int) -> range:
        """The places of an operand's free axes. A result has batch axes, then lhs's, then rhs's."""
        start = len(self.batch[side])
        if side == 1:
            start += len(self.free(0))
        return range(start, start + len(self.free(side)))

    def paired(self, side: int) -> tuple[int, ...]:
        """The axes of an operand that the other one has too, in an order that both share."""
        return self.batch[side] + self.summed[side]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        lhs, rhs = self.shapes
        return _count(lhs, self.free(0)), _count(rhs, self.free(1)), _count(lhs, self.summed[0])

    def block_axis(self, side: int) -> int | None:
        """The longest of the summed axes, along which blocks run."""
        lengths = [internal.blocks.count(self.shapes[0][axis]) for axis in self.summed[0]]
        if lengths:
            return self.summed[side][lengths.index(max(lengths))]
        return None

    def tile_axis(self, side: int) -> int | None:
        """The longest of the free axes, across which a tile reaches."""
        return longest_axis(self.shapes[side], self.free(side))

    def on_result(self, scale: jax.Array, side: int) -> jax.Array:
        """Lay out scales that are constant along the sum, to broadcast against the result."""
        if not scale.ndim:
            return scale
        kept = [*self.batch[side], *self.free(side)]
        scale = scale.transpose([*kept, *self.summed[side]]).squeeze(range(len(kept), scale.ndim))
        return jnp.expand_dims(scale, self._free_in_result(1 - side))

    def gradient(self, side: int, like: Aval) -> "Dot":
        """The product that gives the gradient of the operand at `side`, whose type is `like`.

        Its operands are the result's gradient and the other operand.
        """
        other = 1 - side
        lhs, rhs = self.shapes
        result_shape = (
            *(lhs[axis] for axis in (*self.batch[0], *self.free(0))),
            *(rhs[axis] for axis in self.free(1)),
        )
        summed = self._free_in_result(other), self.free(other)
        batch = range(len(self.batch[side])), self.batch[other]
        # The axes that were summed come out in the order that they have in the other operand.
        summed_pairs = sorted(zip(self.summed[other], self.summed[side], strict=True))
        axes = [*self.batch[side], *self.free(side), *(own for _, own in summed_pairs)]
        out_sharding = None
        if like.sharding.mesh.explicit_axes:
            spec = jax.P(*(like.sharding.spec[axis] for axis in axes))
            out_sharding = like.sharding.update(spec=spec)
        product = Dot.of((summed, batch), [result_shape, self.shapes[other]], out_sharding)
        return replace(product, order=tuple(np.argsort(axes).tolist()))


@dataclass(frozen=True)
class Convolution:
    """A `conv_general_dilated`, or the gradient of one of its operands.

    A gradient has that operand's side in `wanted`, and its type in `like`.
    """

    params: tuple[tuple[str, Any], ...]
    shapes: tuple[tuple[int, ...], ...]  # of the image, the kernel and the result
    wanted: int | None = None
    like: Aval = None
    wide_result = False
    name = "conv_general_dilated"

    @staticmethod
    def of(params: Params, shapes: Shapes) -> "Convolution":
        return Convolution(tuple(params.items()), tuple(map(tuple, shapes)))

    def __call__(self, lhs: jax.Array, rhs: jax.Array, precision: lax.Precision) -> jax.Array:
        # JAX convolves only operands of one dtype, and bfloat16 holds every FP8 value.
        return bfloat16_product(self.multiply, lhs, rhs)

    def multiply(self, lhs: jax.Array, rhs: jax.Array, dtype: np.dtype) -> jax.Array:
        params = dict(
            self.params, precision=(lax.Precision.DEFAULT,) * 2, preferred_element_type=dtype
        )
        if self.wanted is None:
            return lax.conv_general_dilated_p.bind(lhs, rhs, **params)

        def convolve(x: jax.Array) -> jax.Array:
            if self.wanted == 0:
                return lax.conv_general_dilated_p.bind(x, rhs, **params)
            return lax.conv_general_dilated_p.bind(rhs, x, **params)

        return jax.linear_transpose(convolve, self.like.update(dtype=dtype))(lhs)[0]

    def finish(self, result: jax.Array) -> jax.Array:
        return result

    @property
    def _layouts(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Each operand's axes: the free one, the one that blocks run along, the spatial ones."""
        image, kernel, out = dict(self.params)["dimension_numbers"]
        if self.wanted is None:
            return image, kernel
        if self.wanted:
            return (_swapped(out), _swapped(image))
        return (out, _swapped(kernel))

    @property
    def summed(self) -> AxesPair:
        return self._layouts[0][1:], self._layouts[1][1:]

    def kept(self, side: int) -> dict[int, int]:
        """The axes of a forward operand that are axes of the result, with their places there."""
        params = dict(self.params)
        image, kernel, out = params["dimension_numbers"]
        if side == 1:
            return {kernel[0]: out[1]}
        if params["batch_group_count"] == 1:
            return {image[0]: out[0]}
        return {}

    def paired(self, side: int) -> tuple[int, ...]:
        return (self.block_axis(side),)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K of the forward convolution."""
        _, kernel, out = dict(self.params)["dimension_numbers"]
        return (
            _count(self.shapes[2], _swapped(out)[1:]),
            self.shapes[1][kernel[0]],
            _count(self.shapes[1], kernel[1:]),
        )

    def block_axis(self, side: int) -> int:
        return self._layouts[side][1]

    def tile_axis(self, side: int) -> int:
        return self._layouts[side][0]

    def on_result(self, scale: jax.Array, side: int) -> jax.Array:
        return scale  # only a scalar gets here

    @property
    def can_rotate(self) -> bool:
        """Whether the operands' block axes are summed entry by entry, which groups prevent."""
        params = dict(self.params)
        if self.wanted == 1:
            return params["batch_group_count"] == 1
        return params["feature_group_count"] == 1

    def gradient(self, side: int, like: Aval) -> "Convolution":
        return replace(self, wanted=side, like=like)


Product = Dot | Convolution | Ragged
PRIMITIVES = (Dot.name, Convolution.name, Ragged.name)


def product_of(eqn: JaxprEqn) -> Product:
    """The product that an equation of one of the `PRIMITIVES` computes."""
    avals: list[Aval] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    shapes = [aval.shape for aval in avals]
    if eqn.primitive.name == Dot.name:
        return Dot.of(eqn.params["dimension_numbers"], shapes[:2], eqn.params.get("out_sharding"))
    if eqn.primitive.name == Ragged.name:
        return Ragged.of(eqn.params, shapes, eqn.primitive)
    return Convolution.of(eqn.params, shapes)


def _axes(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.atleast_1d(axes))


def _count(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def _swapped(layout: Sequence[int]) -> tuple[int, ...]:
    return (layout[1], layout[0], *layout[2:])
