"""Narrowing an operand as a recipe says, and multiplying two such operands."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import ScaledArray, internal
from jax_scalify.fp8._formats.names import is_fp8
from jax_scalify.fp8._formats.rounding import E4M3
from jax_scalify.fp8._formats.storage import NVFP4, Blocks, Int8, data_of
from jax_scalify.fp8._matmul import experts
from jax_scalify.fp8._matmul.blockwise import block_product
from jax_scalify.fp8._matmul.current import (
    Quantized,
    Stored,
    fp8_product,
    is_constant_along_sum,
    quantize_rows,
    quantize_under,
    quantize_whole,
)
from jax_scalify.fp8._matmul.derivatives import is_under_jet, once_differentiable
from jax_scalify.fp8._matmul.experts import PerExpert
from jax_scalify.fp8._matmul.hadamard import rotated
from jax_scalify.fp8._matmul.noise import noise_key
from jax_scalify.fp8._matmul.operand_format import ROW, OperandFormat, Place, sums_experts_rows
from jax_scalify.fp8._matmul.propagated import propagated_peak
from jax_scalify.fp8._matmul.stacking import as_bits, is_stacked
from jax_scalify.fp8._program import marks
from jax_scalify.fp8._program.peaks import known_peak, remembered_peak
from jax_scalify.fp8._program.roles import Kinds
from jax_scalify.fp8._recipe import Recipe, format_of, is_wide
from jax_scalify.ops.internal import Dot, Product, Ragged, scaled_product
from jax_scalify.typing import Operand

Narrow: TypeAlias = Quantized | ScaledArray | PerExpert | jax.Array
"""A narrowed operand. A plain array is one that the recipe leaves wide."""

_Narrow = TypeVar("_Narrow", bound=Narrow)


def narrow(
    x: jax.Array,
    form: OperandFormat,
    recipe: Recipe,
    place: Place,
    *,
    role: str,
    beside: Operand,
    bound: jax.Array | None = None,
    is_weight: bool = False,
) -> Narrow:
    """Narrow one operand of a product.

    Args:
        x: The operand.
        form: Its format and blocks.
        recipe: Says where its scales come from.
        place: Where it stands.
        role: With `beside`, what delayed scaling finds its history by.
        beside: An array that it stands beside. That also varies the noise of stochastic rounding.
        bound: Under propagated scaling, a bound on its magnitude. Under static scaling, the
            magnitude at which it saturates. Under current scaling, the peak of the whole array that
            a weight is a part of.
        is_weight: Whether it is the product's weight.
    """
    if is_wide(form.spec):
        return x
    shared = shared_form(recipe, form, place, x.ndim)
    if shared is not None:
        return _measured(x, shared, is_under_jet())
    if recipe.scaling == "static" and not form.is_plain_fp8:
        bound = None  # a weight that is computed from the batch keeps the weights' format
    blocks = form.blocks(place.product, place.side, x.ndim)
    narrowing = _Narrowing(form, blocks, recipe, place.product, place.side, role, is_weight)
    return once_differentiable(narrowing.run, x, beside, bound, place.sizes)


@dataclass(frozen=True)
class _Narrowing:
    """The static arguments of `narrow`. It holds no array, since JAX keeps its method `run`."""

    form: OperandFormat
    blocks: Blocks
    recipe: Recipe
    product: Product
    side: int
    role: str
    is_weight: bool

    def run(
        self, x: jax.Array, beside: Operand, bound: jax.Array | None, sizes: tuple[jax.Array, ...]
    ) -> Narrow:
        product, side = self.product, self.side
        values = internal.unscaled(x, for_product=True)
        if self.is_weight and rounds_as_quantize(self.recipe):
            return self._as_quantize(values, bound)
        if isinstance(product, Ragged):
            values = experts.without_padding(values, product, side, *sizes)
        if self.form.rotated:
            with marks.as_converted():
                values = rotated(values, product, side, *sizes)
        key = noise_key(values, beside, self.blocks) if self.form.stochastic else None
        dtype = self._dtype_for_scales_after_sum(x)

        if dtype is not None and _has_token_scales(self.recipe, self.form, product):
            return quantize_under(values, internal.peak(values, self.blocks), dtype, saturate=False)
        saturate = self._saturates(bound)
        if isinstance(product, Ragged):
            peaks = self._expert_peaks(x, values, beside, bound, sizes)
            if dtype is not None and key is None:
                return experts.quantize_by_expert(
                    values, peaks, dtype, Place(product, side, sizes), saturate
                )
            return self._in_format_by_expert(values, peaks, key, sizes)
        if dtype is None:
            return self._in_format(values, key)
        if key is not None:
            rounded = self._in_format(values, key)
            return Quantized(data_of(rounded), internal.float_scale(rounded))
        return quantize_under(values, self._peak(x, values, beside, bound, dtype), dtype, saturate)

    def _dtype_for_scales_after_sum(self, x: jax.Array) -> np.dtype | None:
        """The FP8 dtype of `x`, if it becomes bare FP8 data with scales beside it.

        Those must be constant along a matmul's summed axes, or be the scales of tokens.
        """
        dtype = self.form.fp8_dtype
        has_rows = self.form.tile == ROW and isinstance(self.product, Dot)
        has_tokens = _has_token_scales(self.recipe, self.form, self.product)
        if dtype is None or not (self.blocks is None or has_rows or has_tokens):
            return None
        return _own_or(dtype, x)

    def _saturates(self, bound: jax.Array | None) -> bool:
        """Whether the scale comes from other data, so that an entry may exceed it."""
        scaling = self.recipe.scaling
        return scaling == "delayed" or (scaling == "static" and bound is not None)

    def _peak(
        self,
        x: jax.Array,
        values: jax.Array,
        beside: Operand,
        bound: jax.Array | None,
        dtype: np.dtype,
    ) -> jax.Array:
        """The magnitude under which `x` is cast. `values` is `x` outside `scalify`'s tracking."""
        scaling = self.recipe.scaling
        if scaling == "delayed":
            return self._remembered(x, beside)
        if scaling == "propagated":
            return propagated_peak(x, dtype, bound)
        if scaling == "static" and bound is not None:
            return bound
        if scaling == "static" and self.is_weight and self.blocks is None:
            return _peak_of_each_matrix(x, self.product, self.side)
        return internal.peak(values, self.blocks)

    def _expert_peaks(
        self,
        x: jax.Array,
        values: jax.Array,
        beside: Operand,
        bound: jax.Array | None,
        sizes: tuple[jax.Array, ...],
    ) -> jax.Array:
        if self.recipe.scaling == "static" and bound is not None:
            return bound
        peaks = experts.expert_peaks(values, self.product, self.side, *sizes)
        if self.recipe.scaling == "delayed":
            return self._remembered(x, beside, peaks)
        return peaks

    def _remembered(self, x: jax.Array, beside: Operand, *peaks: jax.Array) -> jax.Array:
        peak = remembered_peak(x, beside, self.role, self.recipe.history_length, *peaks)
        return peak * 2.0**self.recipe.margin

    def _in_format(self, values: jax.Array, key: jax.Array | None) -> ScaledArray:
        values = values.astype(jnp.float32)
        if key is None:  # a third party's format need not take a key
            return self.form.format.quantize(values, self.blocks)
        return self.form.format.quantize(values, self.blocks, key=key)  # type: ignore[call-arg]

    def _in_format_by_expert(
        self,
        values: jax.Array,
        peaks: jax.Array,
        key: jax.Array | None,
        sizes: tuple[jax.Array, ...],
    ) -> PerExpert:
        """Bring all experts to one magnitude first, since a block may reach over two of them."""
        scale = internal.scale_for(peaks, E4M3)
        with internal.unobserved():
            inverse = internal.pow2_reciprocal(scale)
            values = values * experts.spread(inverse, self.product, self.side, *sizes)
        return PerExpert(self._in_format(values, key), scale)

    def _as_quantize(self, values: jax.Array, whole_peak: jax.Array | None) -> ScaledArray:
        storage = self.form.format
        if whole_peak is not None and isinstance(storage, NVFP4 | Int8):
            return storage.quantize(values.astype(jnp.float32), self.blocks, whole_peak=whole_peak)
        return self._in_format(values, None)


def _own_or(dtype: np.dtype, x: jax.Array) -> np.dtype:
    """An operand that is in FP8 already keeps its dtype."""
    if is_fp8(x.dtype):
        return np.dtype(x.dtype)
    return dtype


def _has_token_scales(recipe: Recipe, form: OperandFormat, product: Product) -> bool:
    """Whether an operand is plain FP8 with a scale for each token."""
    if form.by_term:
        return True
    is_fp8_by_rows = form.fp8_dtype is not None and form == OperandFormat(form.spec, ROW)
    return recipe.granularity == "token" and is_fp8_by_rows and not sums_experts_rows(product)


def _peak_of_each_matrix(weight: jax.Array, product: Product, side: int) -> jax.Array:
    """The peak of a weight, or of each expert along its batch axes."""
    if not isinstance(product, Dot) or not product.batch[side]:
        return known_peak(weight)
    blocks = tuple(1 if axis in product.batch[side] else -1 for axis in range(weight.ndim))
    return internal.peak(internal.unscaled(weight, for_product=True), blocks)


def rounds_as_quantize(recipe: Recipe) -> bool:
    """Whether a recipe trains weights for a format in which it matters what shares a scale.

    Such weights are rounded as `quantize` rounds the array that they lie in, and not a layer or an
    expert at a time.
    """
    is_aware = is_wide(format_of(recipe, "activation")) or is_wide(format_of(recipe, "gradient"))
    weights = format_of(recipe, "weight")
    has_own_scales = not is_wide(weights) and not isinstance(weights, np.dtype)
    return is_aware and has_own_scales and recipe.scaling == "current"


class SharedForm(NamedTuple):
    """A cast that rests on an operand's own values alone, so that products can share it."""

    dtype: np.dtype
    blocks: Blocks


def shared_form(recipe: Recipe, form: OperandFormat, place: Place, rank: int) -> SharedForm | None:
    """The cast of an operand, if it is one that products can share."""
    product, side, _ = place
    if recipe.scaling != "current" or isinstance(product, Ragged) or form.fp8_dtype is None:
        return None
    if form.is_plain_fp8 or _has_token_scales(recipe, form, product):
        return SharedForm(form.fp8_dtype, form.blocks(product, side, rank))
    return None


def narrow_for_sharing(x: jax.Array, form: SharedForm) -> Quantized:
    """`x` narrowed, with no derivative. Each product that saves it must `tie` it to `x` again."""
    cast = _measured(lax.stop_gradient(x), form, is_under_jet())
    if is_stacked():
        return as_bits(cast)  # here, so that a scan stacks it once
    return cast


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def _measured(x: jax.Array, form: SharedForm, under_jet: bool) -> Quantized:
    """`x` under scales that are measured now. `under_jet` keeps two traces apart in the cache."""
    dtype = _own_or(form.dtype, x)

    def run(x: jax.Array) -> Quantized:
        values = internal.unscaled(x, for_product=True)
        if form.blocks is not None:
            return quantize_rows(values, form.blocks, dtype)
        if internal.inside_scalify():  # where the scale of stored weights spares their measurement
            return quantize_under(values, known_peak(x), dtype, saturate=False)
        return quantize_whole(values, dtype)

    return once_differentiable(run, x)


def tie(narrowed: _Narrow, x: jax.Array) -> _Narrow:
    """`narrowed`, which now refuses a derivative with respect to `x`.

    Its data stays the same array.
    """
    (*data, scale), structure = jax.tree.flatten(narrowed)
    return jax.tree.unflatten(structure, [*data, _tied(scale, x)])


@partial(jax.jit, inline=True)
def _tied(scale: jax.Array, x: jax.Array) -> jax.Array:
    return once_differentiable(lambda scale, x: scale, scale, x)


def widened(x: Narrow, form: OperandFormat, place: Place) -> jax.Array:
    """The values that a narrowed operand stands for, in at least float32."""
    product, side, sizes = place
    if isinstance(x, PerExpert):
        values = _values(x.inner) * experts.spread(x.scale, product, side, *sizes)
    else:
        values = _values(x)
    if form.rotated:
        return rotated(values, product, side, *sizes, back=True)
    return values


def _values(x: Quantized | ScaledArray | jax.Array) -> jax.Array:
    if isinstance(x, Quantized):
        return x.data.astype(np.float32) * x.scale
    if isinstance(x, ScaledArray):
        return internal.decode(x)
    if x.dtype.itemsize < 4:
        return x.astype(np.float32)
    return x


def multiply(
    product: Product,
    lhs: Narrow,
    rhs: Narrow,
    sizes: tuple[jax.Array, ...],
    recipe: Recipe,
    kinds: Kinds,
) -> jax.Array:
    """The product of two narrow operands, as a plain float32 array.

    FP8 data whose scales can follow the sum takes an FP8 kernel, and all else a block-scaled one.
    """
    # DEFAULT lets the GPU accumulate fast, which is accurate enough only for the forward pass.
    precision = lax.Precision.HIGHEST if "gradient" in kinds else lax.Precision.DEFAULT
    powers_of_two = _is_all_fp8(recipe) and _is_cast_here(lhs) and _is_cast_here(rhs)
    weight_side = kinds.index("weight") if "weight" in kinds else None
    by_blocks = partial(block_product, product, powers_of_two, weight_side)
    with marks.as_converted():
        if isinstance(product, Ragged):
            with internal.unobserved():
                a, lhs_scale = experts.factored(lhs, product, 0, *sizes)
                b, rhs_scale = experts.factored(rhs, product, 1, *sizes)
                if _is_bare_fp8(a) and _is_bare_fp8(b):
                    y = experts.ragged_fp8_product(product, a, b, sizes[0], precision)
                else:
                    y = by_blocks(a, b, *sizes)
                y = scaled_product(y, lhs_scale, rhs_scale)
            return internal.note_result(product.name, y, data_of(a), data_of(b))
        if _factors_out(lhs, product, 0) and _factors_out(rhs, product, 1):
            return product.finish(fp8_product(product, lhs, rhs, precision))
        # Only the operands of a ragged product are `PerExpert`.
        return product.finish(by_blocks(lhs, rhs))  # type: ignore[arg-type]


def _is_all_fp8(recipe: Recipe) -> bool:
    formats = (format_of(recipe, kind) for kind in ("weight", "activation", "gradient"))
    return all(isinstance(spec, np.dtype) for spec in formats)


def _is_bare_fp8(x: Narrow) -> TypeGuard[jax.Array]:
    return isinstance(x, jax.Array) and is_fp8(x.dtype)


def _is_cast_here(x: Narrow) -> bool:
    """Whether the scales of `x` are those of a recipe's cast, and not a stored weight's own."""
    if isinstance(x, ScaledArray):
        return internal.is_filled(x)
    return not isinstance(x, Stored)


def _factors_out(x: Narrow, product: Product, side: int) -> TypeGuard[Quantized]:
    """Whether `x` is FP8 data whose scales can be applied after a matmul or a convolution."""
    if not isinstance(x, Quantized):
        return False
    if isinstance(product, Dot):
        return is_constant_along_sum(x.scale, product, side)
    return not x.scale.ndim
