"""The geometry of `ragged_dot_general`, the product of a mixture of experts.

Each axis has a label, as in an einsum. A gradient is then the same three arrays in other roles.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jax_scalify import internal
from jax_scalify.typing import Aval, Operand, Params

Labels = tuple[int, ...]
RESULT = 2
_EXPERT = -1


def longest_axis(shape: Sequence[int], axes: Sequence[int]) -> int | None:
    """The first of the longest among `axes`, or None if there are none."""
    return max(axes, key=lambda axis: internal.blocks.count(shape[axis]), default=None)


def _positions(labels: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...]:
    """The axes that have the `wanted` labels, in an array with `labels`."""
    return tuple(labels.index(label) for label in wanted)


@dataclass(frozen=True)
class Ragged:
    """A `ragged_dot_general`.

    Triples are (lhs, rhs, result). Its group sizes are an argument of its methods.

    The `ragged` axis is shared out among the experts. The group sizes may differ along the `prefix`
    axes. Labels rise in the order in which JAX wants the axes. A `primitive` takes the place of
    JAX's own, in this product and in its gradients.
    """

    labels: tuple[Labels, ...]
    shapes: tuple[tuple[int, ...], ...]
    ragged: int
    prefix: Labels
    out_sharding: jax.NamedSharding | None = None
    primitive: Primitive | None = None
    wide_result = False
    can_rotate = True
    name = "ragged_dot_general"

    @staticmethod
    def of(
        params: Params, shapes: Sequence[tuple[int, ...]], primitive: Primitive | None = None
    ) -> "Ragged":
        numbers = params["ragged_dot_dimension_numbers"]
        lhs_shape, rhs_shape, _, result_shape = (tuple(shape) for shape in shapes)
        (summed, rhs_summed), (batch, rhs_batch) = numbers.dot_dimension_numbers
        (ragged_axis,) = numbers.lhs_ragged_dimensions
        free = [axis for axis in range(len(lhs_shape)) if axis not in (*batch, *summed)]
        sums_rows = ragged_axis in summed

        if sums_rows:
            order = [*batch, *summed, *free]
        else:
            order = [*batch, *free, *summed]
        lhs = _positions(order, range(len(order)))

        pairs = zip((*batch, *summed), (*rhs_batch, *rhs_summed), strict=True)
        rhs_labels = {rhs_axis: lhs[lhs_axis] for lhs_axis, rhs_axis in pairs}
        rhs_labels |= dict.fromkeys(numbers.rhs_group_dimensions, _EXPERT)
        rhs_free = [axis for axis in range(len(rhs_shape)) if axis not in rhs_labels]
        rhs_labels |= {axis: label for label, axis in enumerate(rhs_free, start=len(lhs))}
        rhs = tuple(rhs_labels[axis] for axis in range(len(rhs_shape)))

        result = (*(lhs[axis] for axis in (*batch, *free)), *(rhs[axis] for axis in rhs_free))
        if sums_rows:
            result = (_EXPERT, *result)
        return Ragged(
            labels=(lhs, rhs, result),
            shapes=(lhs_shape, rhs_shape, result_shape),
            ragged=lhs[ragged_axis],
            prefix=tuple(range(lhs[ragged_axis])),
            out_sharding=params.get("out_sharding"),
            primitive=primitive,
        )

    def multiply(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        sizes: jax.Array,
        dtype: np.dtype,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """The product, with a result of `dtype`."""
        given, right, result = self.labels
        # JAX takes the experts' weights only on the right, and their gradient needs no transpose if
        # its last axis comes from there.
        if _EXPERT in given or (self.sums_rows and result[-1] in given):
            lhs, rhs = rhs, lhs
            given, right = right, given
        left = sorted(given)
        summed = [label for label in left if label in right and label not in result]
        batch = [label for label in left if label in right and label in result]
        dimensions = (
            (_positions(left, summed), _positions(right, summed)),
            (_positions(left, batch), _positions(right, batch)),
        )
        grouped = [axis for axis, label in enumerate(right) if label == _EXPERT]
        numbers = lax.RaggedDotDimensionNumbers(dimensions, [left.index(self.ragged)], grouped)

        # These are the labels of the result, in the order in which JAX makes it.
        made = batch + [
            label for label in (*left, *right) if label in result and label not in batch
        ]
        if self.sums_rows:
            made = [_EXPERT, *made]
        out_sharding = self.out_sharding
        if out_sharding is not None:
            padded_spec = (*out_sharding.spec, *[None] * len(result))
            spec = jax.P(*(padded_spec[axis] for axis in _positions(result, made)))
            out_sharding = out_sharding.update(spec=spec)

        lhs = lax.transpose(lhs, _positions(given, left))
        precision = precision or lax.Precision.DEFAULT

        def ragged_dot(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
            return lax.ragged_dot_general(
                lhs, rhs, sizes, numbers, precision, dtype, out_sharding=out_sharding
            )

        # JAX's function checks the operands, and puts the parameters into their usual form.
        operands = lhs, rhs, sizes
        (y,) = internal.walk(jax.make_jaxpr(ragged_dot)(*operands), operands, self._bind)
        return lax.transpose(y, _positions(made, result))

    def _bind(self, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        if self.primitive is not None and eqn.primitive.name == self.name:
            eqn = eqn.replace(primitive=self.primitive)
        return internal.rebind(eqn, operands)

    def finish(self, result: jax.Array) -> jax.Array:
        return result

    def experts(self, side: int, sizes: jax.Array) -> jax.Array:
        """Each entry's expert, to broadcast against an operand or the result.

        Padding gets the next number.
        """
        labels = self.labels[side]
        count = sizes.shape[-1]
        if _EXPERT in labels:
            found = jnp.arange(count)
            own = [_EXPERT]
        else:
            rows = jnp.arange(self.shapes[side][labels.index(self.ragged)])
            found = jnp.sum(rows[:, None] >= jnp.cumsum(sizes, -1, rows.dtype)[..., None, :], -1)
            own = [*self.prefix[: sizes.ndim - 1], self.ragged]
        places = _positions(labels, own)
        others = [axis for axis in range(len(labels)) if axis not in places]
        return jnp.expand_dims(found.transpose(np.argsort(places)), others)

    @property
    def has_padding(self) -> bool:
        """Whether rows past the last group are left out.

        JAX ignores the sizes if a batch axis is the ragged one.
        """
        return any(_EXPERT in labels for labels in self.labels)

    def has_rows(self, side: int) -> bool:
        """Whether an operand or the result has the ragged axis. The experts' weights have not."""
        return self.ragged in self.labels[side]

    @property
    def sums_rows(self) -> bool:
        return _EXPERT in self.labels[RESULT]

    def _axes(self, side: int, *, in_other: bool, in_result: bool) -> tuple[int, ...]:
        """An operand's axes, by whether the other operand and the result have them too."""
        own, other, result = self.labels[side], self.labels[1 - side], self.labels[RESULT]
        chosen = [x for x in sorted(own) if (x in other) == in_other and (x in result) == in_result]
        return _positions(own, chosen)

    def _free(self, side: int) -> tuple[int, ...]:
        return self._axes(side, in_other=False, in_result=True)

    @property
    def summed(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        lhs, rhs = (self._axes(side, in_other=True, in_result=False) for side in (0, 1))
        return lhs, rhs

    def kept(self, side: int) -> dict[int, int]:
        """No axis: a scale that varies along an operand is applied before the sum."""
        return {}

    def paired(self, side: int) -> tuple[int, ...]:
        """The axes of an operand that the other one has too, in an order that both share."""
        return self._axes(side, in_other=True, in_result=True) + self.summed[side]

    def on_result(self, scale: jax.Array, side: int) -> jax.Array:
        """Lay out scales that are constant along the sum, to broadcast against the result."""
        if not scale.ndim:
            return scale
        own, result = self.labels[side], self.labels[RESULT]
        kept = [own.index(x) for x in result if x in own]
        scale = scale.transpose([*kept, *self.summed[side]]).squeeze(range(len(kept), scale.ndim))
        return jnp.expand_dims(scale, [axis for axis, x in enumerate(result) if x not in own])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K, with the rows of all experts together."""
        lhs, rhs = self.shapes[:2]
        m = math.prod(lhs[axis] for axis in self._free(0))
        n = math.prod(rhs[axis] for axis in self._free(1))
        k = math.prod(lhs[axis] for axis in self.summed[0])
        return m, n, k

    def block_axis(self, side: int) -> int | None:
        """The longest of the summed axes, along which blocks run."""
        return longest_axis(self.shapes[side], self.summed[side])

    def tile_axis(self, side: int) -> int | None:
        """The longest of the free axes, across which a tile reaches."""
        return longest_axis(self.shapes[side], self._free(side))

    def gradient(self, side: int, like: Aval) -> "Ragged":
        """The product that gives the gradient of the operand at `side`, whose type is `like`."""
        roles = RESULT, 1 - side, side
        labels = tuple(self.labels[role] for role in roles)
        shapes = tuple(self.shapes[role] for role in roles)
        out_sharding = like.sharding if like.sharding.mesh.explicit_axes else None
        return replace(self, labels=labels, shapes=shapes, out_sharding=out_sharding)
