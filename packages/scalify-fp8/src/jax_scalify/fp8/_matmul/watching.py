"""What `jsa.ops.monitor` is told about each narrow operand."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import ScaledArray, internal
from jax_scalify.fp8._formats.names import is_fp8
from jax_scalify.fp8._formats.storage import data_of
from jax_scalify.fp8._matmul import experts
from jax_scalify.fp8._matmul.derivatives import is_under_jet, once_differentiable
from jax_scalify.fp8._matmul.experts import PerExpert
from jax_scalify.fp8._matmul.operand_format import OperandFormat, Place
from jax_scalify.fp8._matmul.operands import Narrow, widened
from jax_scalify.fp8._program import marks
from jax_scalify.fp8._program.roles import Kind
from jax_scalify.fp8._recipe import Recipe
from jax_scalify.internal import gauges
from jax_scalify.ops.internal import Product, Ragged
from jax_scalify.typing import Operand

_Narrow = TypeVar("_Narrow", bound=Narrow)
# Two counts of a shorter row fit one integer.
_LONG_ROW = 2**15


def watched(
    cast: _Narrow, x: jax.Array, kind: Kind, form: OperandFormat, place: Place, recipe: Recipe
) -> _Narrow:
    """`cast`, which is `x` narrowed. Under `monitor` its data carries a gauge."""
    if not gauges.monitoring.value or isinstance(cast, jax.Array) or is_under_jet():
        return cast
    # A scale that is measured and rounded up lets nothing saturate. A format rounds its own.
    may_saturate = recipe.scaling in ("delayed", "static") or form.fp8_dtype is None
    read = partial(_reading, form, place.product, place.side, may_saturate and not form.rotated)
    (data, *scales), structure = jax.tree.flatten(cast)
    with marks.labelled(operand=kind):
        data = gauges.gauge(data, "operand", once_differentiable(read, x, cast, place.sizes))
    return jax.tree.unflatten(structure, [data, *scales])


def _reading(
    form: OperandFormat,
    product: Product,
    side: int,
    may_saturate: bool,
    x: jax.Array,
    cast: Narrow,
    sizes: tuple[jax.Array, ...],
) -> list[Operand]:
    """The peak, the entries that underflow, saturate and are not finite, and all entries."""
    values = internal.unscaled(x, for_product=True)
    if isinstance(product, Ragged):
        values = experts.without_padding(values, product, side, *sizes)
    data = _numbers_of(cast)
    saturated: Operand = 0
    if may_saturate and jnp.issubdtype(data_of(cast).dtype, jnp.floating):
        top = float(jnp.finfo(getattr(form.format, "element", data_of(cast).dtype)).max)
        rounded = widened(cast, form, Place(product, side, sizes))
        is_cut = (abs(data) == top) & (abs(values) > abs(rounded)) & jnp.isfinite(values)
        saturated = _count(is_cut).sum()
    if is_fp8(data_of(cast).dtype) and _has_short_rows(values):
        peak, underflow, nonfinite = internal.by_device(_losses, _on_cpu, values, data_of(cast))
    else:
        peak, underflow, nonfinite = _losses(values, data)
    return [peak, underflow, saturated, nonfinite, x.size]


def _losses(values: jax.Array, data: jax.Array) -> Sequence[jax.Array]:
    """The peak of `values`, how many of them are zero in `data`, and how many are not finite.

    Each is first taken along the rows. A GPU does that in the kernels that measure and cast them.
    """
    values, data = jnp.atleast_1d(values, data.astype(np.float32))
    peaks = internal.peak_along(values, [values.ndim - 1])
    lost = jnp.maximum(_count(data == 0) - _count(values == 0), 0)
    return gauges.totals([peaks, lost, _count(~jnp.isfinite(values))])


def _on_cpu(values: jax.Array, data: jax.Array) -> Sequence[jax.Array]:
    """`_losses` for FP8 data, in a third of the time. One sum holds both counts."""
    is_zero = lax.bitcast_convert_type(data, np.uint8) << 1 == 0
    is_lost = (is_zero & (values != 0)).astype(np.int32)
    sums = jnp.sum(jnp.where(jnp.isfinite(values), is_lost, _LONG_ROW), -1, np.int32)
    lost, nonfinite = sums % _LONG_ROW, sums // _LONG_ROW
    return [internal.peak(values), lost.sum(dtype=np.float32), nonfinite.sum(dtype=np.float32)]


def _has_short_rows(x: jax.Array) -> bool:
    return x.ndim > 0 and isinstance(x.shape[-1], int) and x.shape[-1] < _LONG_ROW


def _numbers_of(cast: Narrow) -> jax.Array:
    """What the scales of `cast` multiply, in float32."""
    if isinstance(cast, PerExpert):
        cast = cast.inner
    if isinstance(cast, ScaledArray):
        return internal.unscaled_data(cast)
    return data_of(cast).astype(np.float32)


def _count(flags: jax.Array) -> jax.Array:
    """How many flags are set in each row."""
    return jnp.sum(jnp.atleast_1d(flags), -1, np.int32).astype(np.float32)
