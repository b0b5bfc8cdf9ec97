"""A product with narrow operands in both passes, and narrow residuals between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jax_scalify import ScaledArray, extend, internal
from jax_scalify.fp8._formats.names import is_fp8
from jax_scalify.fp8._formats.rounding import E8M0
from jax_scalify.fp8._matmul.current import Quantized, Stored
from jax_scalify.fp8._matmul.derivatives import linear, outer_derivatives, with_derivatives_of
from jax_scalify.fp8._matmul.operand_format import (
    ROW,
    OperandFormat,
    Place,
    keeps_token_scales,
    sums_experts_rows,
)
from jax_scalify.fp8._matmul.operands import (
    Narrow,
    SharedForm,
    multiply,
    narrow,
    shared_form,
    tie,
    widened,
)
from jax_scalify.fp8._matmul.stacking import as_bits, from_bits, is_stacked
from jax_scalify.fp8._matmul.stored import as_operand, is_compact, unless_stored
from jax_scalify.fp8._matmul.tokens import narrow_with_scales_of
from jax_scalify.fp8._matmul.watching import watched
from jax_scalify.fp8._program import marks
from jax_scalify.fp8._program.roles import DENSE, Kind, Kinds
from jax_scalify.fp8._recipe import WIDE, Recipe, format_of, is_wide
from jax_scalify.ops.internal import Convolution, Dot, Product
from jax_scalify.typing import Aval, Operand

Factor = jax.Array | ScaledArray
SharedCast = Callable[[int, jax.Array, SharedForm | None], Quantized | None]

_SIDE_NAMES = "lhs", "rhs"


@dataclass(frozen=True)
class _Plan:
    """All that is static about one product. Pairs are (lhs, rhs).

    Attributes:
        product: Its geometry.
        recipe: How its operands are narrowed.
        kinds: What its operands are.
        types: Their types.
        dtype: The dtype of its result.
        twice: Whether a second derivative is expected. That is known at the call, and no longer
            when JAX traces the rule.
        stacked: Whether a scan stacks its residuals.
        is_weight_known: As for `narrow_product`.
        is_weight_narrow: As for `narrow_product`.
    """

    product: Product
    recipe: Recipe
    kinds: Kinds
    types: tuple[Aval, ...]
    dtype: np.dtype
    twice: bool
    stacked: bool
    is_weight_known: bool
    is_weight_narrow: bool

    @property
    def symmetric(self) -> bool:
        """Whether the tokens may lie in either operand, so that a weight's rows get scales too."""
        if self.is_weight_known or not isinstance(self.product, Dot):
            return False
        if not keeps_token_scales(self.recipe):
            return False
        weights = OperandFormat.of(self.recipe, "weight", "activation")
        return weights == OperandFormat(format_of(self.recipe, "activation"))

    def form_of(self, kind: Kind, beside: Kind) -> OperandFormat:
        """How an operand of one kind is narrowed for a product with one of the kind `beside`."""
        if self.is_weight_narrow and kind == "weight":
            return OperandFormat(WIDE)
        is_beside_narrow_weight = self.is_weight_narrow and beside == "weight"
        if self.symmetric and not is_beside_narrow_weight:
            return OperandFormat.of(self.recipe, _as_activation(kind), _as_activation(beside))
        return OperandFormat.of(self.recipe, kind, beside)

    def form(self, side: int) -> OperandFormat:
        """How an operand is narrowed in the forward pass."""
        return self.form_of(self.kinds[side], self.kinds[1 - side])

    def may_be_stored(self, side: int) -> bool:
        """Whether the recipe rounds what may be a weight that `scalify` holds narrow already."""
        kind = self.kinds[side]
        is_guessed = not self.is_weight_known and "weight" in self.kinds
        may_be_weight = kind == "weight" or (is_guessed and kind == "activation")
        return may_be_weight and internal.inside_scalify() and not is_wide(self.form(side).spec)

    def gradient(self, side: int) -> Product:
        """The product that gives the gradient of an operand."""
        return self.product.gradient(side, self.types[side])

    def backward_form(self, side: int) -> OperandFormat | None:
        """How the backward pass needs an operand narrowed, or None if the forward form serves."""
        forward = self.form(side)
        backward = self.form_of(self.kinds[side], "gradient")
        if backward.by_term and forward.tile == ROW and not sums_experts_rows(self.product):
            return None  # the rows of this product are the terms of the gradient's sum
        if is_wide(format_of(self.recipe, "gradient")):
            return None
        if forward == backward and forward.suits_any_product:
            return None
        return backward


def _as_activation(kind: Kind) -> Kind:
    return "activation" if kind == "weight" else kind


class _Given(NamedTuple):
    """What a product reads beside its operands. None of it has a derivative.

    Attributes:
        ready: For each operand, its narrow form if it is stored so, or shared with other products.
        bounds: For each operand, the `bound` of `narrow`.
        sizes: The group sizes of a ragged product.
    """

    ready: Sequence[Quantized | ScaledArray | None]
    bounds: Sequence[jax.Array | None]
    sizes: tuple[jax.Array, ...]


class _Saved(NamedTuple):
    """The residuals. The dicts go by side, and hold only the operands that a gradient needs.

    Attributes:
        narrow: The narrowed operands.
        wide: The operands themselves, if a second derivative is to pass through them. FP8 has no
            room for a tangent.
        weights: Under `scalify`, the operands that may turn out to be stored narrow.
        beside: The `beside` of `narrow`, for the cotangent.
        sizes: The group sizes of a ragged product.
    """

    narrow: dict[int, Narrow]
    wide: dict[int, jax.Array]
    weights: dict[int, jax.Array]
    beside: jax.Array | None
    sizes: tuple[jax.Array, ...]


class _SavedAs(NamedTuple):
    """The form of a saved operand, and the place in a product for which it was narrowed."""

    form: OperandFormat
    product: Product
    side: int


def narrow_product(
    product: Product,
    operands: Sequence[Factor],
    dtype: np.dtype,
    recipe: Recipe,
    *,
    kinds: Kinds = DENSE,
    bounds: tuple[jax.Array | None, ...] = (None, None),
    shared: SharedCast | None = None,
    is_weight_known: bool = True,
    is_weight_narrow: bool = False,
) -> jax.Array:
    """A product whose operands are narrowed, and whose derivatives are too.

    Args:
        product: Its geometry.
        operands: Two float operands, and then the group sizes of a ragged product.
        dtype: The dtype of the result.
        recipe: How the operands are narrowed.
        kinds: What the operands are.
        bounds: For each operand, the `bound` of `narrow`.
        shared: `shared(side, operand, form)` gives the cast of an operand that other products use
            too, or None.
        is_weight_known: If false, what `kinds` calls the weight may hold the examples.
        is_weight_narrow: Whether the program has decoded the weight from a narrow format. It is
            then not rounded again.
    """
    lhs, rhs, *group_sizes = _vary_together([values_of(x) for x in operands])
    sizes = tuple(group_sizes)
    if internal.unrounded.value:
        return _wide_product(product, lhs, rhs, *sizes).astype(dtype)
    derivatives = outer_derivatives()
    plan = _Plan(
        product,
        recipe,
        kinds,
        types=(jax.typeof(lhs), jax.typeof(rhs)),
        dtype=dtype,
        twice=recipe.second_derivatives or len(derivatives) > 1,
        stacked=is_stacked(),
        is_weight_known=is_weight_known,
        is_weight_narrow=is_weight_narrow,
    )
    ready = []
    for side, x in enumerate((lhs, rhs)):
        found = _as_stored(plan, operands[side], side, is_ragged=bool(sizes))
        if found is None and shared is not None:
            form = shared_form(recipe, plan.form(side), Place(product, side, sizes), x.ndim)
            found = shared(side, x, form)
        ready.append(found)
    given = _Given(ready, bounds, sizes)
    if "jet" in derivatives:
        return _with_wide_derivatives(plan, (lhs, rhs), given)
    return _product(plan, (lhs, rhs), given)


def values_of(x: Factor) -> jax.Array:
    """An operand as the array that its derivative passes through."""
    if not isinstance(x, ScaledArray):
        return x
    if internal.inside_scalify() and x.dtype.itemsize >= 4:
        return x.to_array()
    values = internal.unscaled(x)
    if x.dtype == jnp.bfloat16:
        return values.astype(x.dtype)
    return values


def _as_stored(
    plan: _Plan, x: Factor, side: int, is_ragged: bool
) -> Quantized | ScaledArray | None:
    """An operand as it is, if it is FP8 under one scale, or a weight of 8 bits or fewer."""
    if internal.inside_scalify():
        # It may have a scale that is not seen here. It is scaled anew, and keeps its format.
        return None
    if not is_ragged and not plan.recipe.hadamard:
        found = _under_one_scale(x)
        if found is not None:
            return lax.stop_gradient(found)
    if plan.kinds[side] == "weight" and is_compact(x):
        return lax.stop_gradient(x)
    return None


def _under_one_scale(x: Factor) -> Stored | None:
    if not isinstance(x, ScaledArray):
        if not is_fp8(x.dtype):
            return None
        return Stored(x, jnp.asarray(np.float32(1)))
    # An E8M0 scale may be 2^-127, which is no float32 factor.
    if not is_fp8(x.data.dtype) or x.scale.dtype == E8M0:
        return None
    scale = internal.float_scale(x)
    if scale.size != 1:
        return None
    return Stored(x.data, jnp.asarray(scale, jnp.float32).reshape(()))


def _vary_together(operands: list[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, mark all operands as varying, so that each one's gradient is summed."""
    varying = [internal.compat.varying_axes(x) for x in operands]
    all_axes = frozenset().union(*varying)
    marked = []
    for x, own_axes in zip(operands, varying, strict=True):
        missing = tuple(sorted(all_axes - own_axes, key=str))
        marked.append(lax.pcast(x, missing, to="varying") if missing else x)
    return marked


# The forward pass.


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(plan: _Plan, operands: Sequence[jax.Array], given: _Given) -> jax.Array:
    if plan.twice:  # JAX may inline this body while it takes the first derivative
        return _with_wide_derivatives(plan, operands, given)
    return _result(plan, _pair(plan, operands, given), operands, given)


def _with_wide_derivatives(plan: _Plan, operands: Sequence[jax.Array], given: _Given) -> jax.Array:
    """The narrow product with the plain one's derivatives, as `jet` cannot enter a `custom_jvp`."""
    still, given = lax.stop_gradient((operands, given))
    y = _result(plan, _pair(plan, still, given), still, given)
    return with_derivatives_of(partial(_wide_product, plan.product), y, *operands, *given.sizes)


def _pair(plan: _Plan, operands: Sequence[jax.Array], given: _Given) -> list[Narrow]:
    """Both operands, narrowed.

    A gradient that is to take over the other one's scales stays as it is for now.
    """
    pair: list[Narrow] = []
    for side, ready in enumerate(given.ready):
        form = plan.form(side)
        place = Place(plan.product, side, given.sizes)
        if plan.kinds[side] == "gradient" and _takes_scales(form, plan.product):
            pair.append(operands[side])
        elif isinstance(ready, ScaledArray):
            pair.append(as_operand(ready, place))
        elif ready is not None:
            cast = from_bits(ready)
            pair.append(watched(cast, operands[side], plan.kinds[side], form, place, plan.recipe))
        else:
            pair.append(_narrowed(plan, operands, given, side, form, place))
    return pair


def _narrowed(
    plan: _Plan,
    operands: Sequence[jax.Array],
    given: _Given,
    side: int,
    form: OperandFormat,
    place: Place,
) -> Narrow:
    kind = plan.kinds[side]
    with marks.labelled(operand=kind):
        cast = narrow(
            operands[side],
            form,
            plan.recipe,
            place,
            role="gradient" if kind == "gradient" else _SIDE_NAMES[side],
            beside=operands[1 - side],
            bound=given.bounds[side],
            is_weight=kind == "weight",
        )
    return watched(cast, operands[side], kind, form, place, plan.recipe)


def _takes_scales(form: OperandFormat, product: Product) -> bool:
    """Whether a gradient takes over the scales of the tokens that it meets.

    A convolution decodes its operands instead.
    """
    return form.by_term and not isinstance(product, Convolution)


def _result(
    plan: _Plan, pair: list[Narrow], operands: Sequence[jax.Array], given: _Given
) -> jax.Array:
    weights = {side: x for side, x in enumerate(operands) if plan.may_be_stored(side)}
    y = _multiply(plan, plan.product, plan.kinds, pair, given.sizes, weights)
    return _tracked(y, operands, plan.dtype)


def _multiply(
    plan: _Plan,
    product: Product,
    kinds: Kinds,
    pair: Sequence[Narrow],
    sizes: tuple[jax.Array, ...],
    weights: Mapping[int, jax.Array],
    is_watched: bool = False,
) -> jax.Array:
    """A product of either pass. `weights` holds, by side, what `scalify` may hold narrow.

    `is_watched` says that a monitor has seen its gradient in another cast. The cast that is made
    here would add nothing to that, since it loses only terms that are negligible in their sum.
    """

    def with_scales_moved(pair: list, sizes: tuple[jax.Array, ...]) -> jax.Array:
        for side, kind in enumerate(kinds):
            form = plan.form_of(kind, kinds[1 - side])
            if kind == "gradient" and form.fp8_dtype is not None and _takes_scales(form, product):
                place = Place(product, side, sizes)
                with marks.labelled(operand="gradient"):
                    cast, pair[1 - side] = narrow_with_scales_of(
                        pair[1 - side], pair[side], form.fp8_dtype, place, plan.symmetric
                    )
                if not is_watched:
                    cast = watched(cast, pair[side], kind, form, place, plan.recipe)
                pair[side] = cast
        return multiply(product, pair[0], pair[1], sizes, plan.recipe, kinds)

    def with_stored(
        side: int, stored: ScaledArray, rest: tuple[Narrow, tuple[jax.Array, ...]]
    ) -> jax.Array:
        other, sizes = rest
        pair = [other]
        pair.insert(side, as_operand(stored, Place(product, side, sizes)))
        return with_scales_moved(pair, sizes)

    y = with_scales_moved(list(pair), sizes)
    # If both operands are stored narrow, the one that is taken for the weight has the last word.
    for side in sorted(weights, key=lambda side: kinds[side] == "weight"):
        exact_in = None
        if not plan.symmetric:
            exact_in = plan.form_of(kinds[side], kinds[1 - side]).fp8_dtype
        rest = pair[1 - side], sizes
        y = unless_stored(y, weights[side], exact_in, partial(with_stored, side), rest)
    return y


def _tracked(y: jax.Array, operands: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    """Hand the result of a product back to `scalify`, as an activation."""
    y = internal.scaled_like(y, *operands, dtype=dtype)
    if internal.inside_scalify():
        return _result_p.bind(y, dtype=dtype)
    return y


# The derivatives.


@partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(plan: _Plan, primals: tuple, tangents: tuple) -> tuple[jax.Array, Operand]:
    wide_operands, _ = primals
    directions, _ = tangents
    moving = [side for side in (0, 1) if not isinstance(directions[side], SymbolicZero)]
    if plan.twice:
        operands, given = lax.stop_gradient(primals)
        pair = _pair(plan, operands, given)
        y = _product(plan, *primals)
    else:
        operands, given = primals
        pair = _pair(plan, operands, given)
        y = _result(plan, pair, operands, given)
    if not moving:
        return y, zero_from_primal(y, symbolic_zeros=True)

    # The gradient of each operand needs the other one.
    needed = sorted(1 - side for side in moving)
    narrowed, saved_as = {}, {}
    for side in needed:
        narrowed[side], saved_as[side] = _for_backward(plan, pair, operands, given, side)
    beside = _beside(plan, pair, operands)
    saved = _Saved(
        narrow=as_bits(narrowed) if plan.stacked else narrowed,
        wide={side: wide_operands[side] for side in needed if plan.twice},
        weights={side: operands[side] for side in needed if plan.may_be_stored(side)},
        beside=beside,
        sizes=given.sizes,
    )
    derivative = _Derivative(plan, moving, saved_as)
    moved = [directions[side] for side in moving]
    like = jax.typeof(y).to_tangent_aval()
    return y, linear(derivative.forward, derivative.backward, saved, moved, like)


def _for_backward(
    plan: _Plan, pair: list[Narrow], operands: Sequence[jax.Array], given: _Given, side: int
) -> tuple[Narrow, _SavedAs]:
    """An operand in the form in which the other one's gradient reads it."""
    ready = given.ready[side]
    form = None
    if not isinstance(ready, Stored | ScaledArray):
        form = plan.backward_form(side)
    if form is not None:
        # The backward pass sums over other axes, so rows and blocks are cut again, from the
        # unrounded operand.
        product = plan.gradient(1 - side)
        place = Place(product, 1, given.sizes)
        return _narrowed(plan, operands, given, side, form, place), _SavedAs(form, product, 1)
    saved_as = _SavedAs(plan.form(side), plan.product, side)
    if ready is None:
        return pair[side], saved_as
    return tie(ready, operands[side]), saved_as


def _beside(plan: _Plan, pair: list[Narrow], operands: Sequence[jax.Array]) -> jax.Array | None:
    """The array by which a gradient finds its history, or gets new noise in each step."""
    if plan.recipe.stochastic_gradients:
        data = operands[1] if plan.kinds[0] == "weight" else operands[0]
        with internal.unobserved():
            return internal.unscaled(lax.stop_gradient(data), for_product=True).sum()
    if plan.recipe.scaling == "delayed":
        *_, last_scale = jax.tree.leaves([x for x in pair if not isinstance(x, jax.Array)])
        return last_scale
    return None


@dataclass(frozen=True, eq=False)
class _Derivative:
    """The linear map from the tangents of the operands at the sides `moving`, and its transpose."""

    plan: _Plan
    moving: list[int]
    saved_as: dict[int, _SavedAs]

    def forward(self, saved: _Saved, tangents: Sequence[jax.Array]) -> jax.Array:
        """Forward mode. Tangents are not rounded, so the result is linear in them."""
        terms = []
        for side, tangent in zip(self.moving, tangents, strict=True):
            other = self._values(saved, 1 - side)
            if tangent.dtype == jnp.bfloat16:
                other = other.astype(tangent.dtype)
            factors = [other]
            factors.insert(side, tangent)
            terms.append(_wide_product(self.plan.product, *factors, *saved.sizes))
        return reduce(jnp.add, terms)

    def backward(
        self, saved: _Saved, cotangent: jax.Array, wanted: list[bool]
    ) -> list[jax.Array | None]:
        """Reverse mode, in which the cotangent is narrowed."""
        plan = self.plan
        is_differentiated = plan.twice or bool(outer_derivatives())
        still = lax.stop_gradient(cotangent) if is_differentiated else cotangent
        casts: dict[OperandFormat, Narrow] = {}
        gradients: list[jax.Array | None] = []
        for side, is_wanted in zip(self.moving, wanted, strict=True):
            if not is_wanted:
                gradients.append(None)
                continue
            y = self._gradient(side, saved, still, casts)
            if is_differentiated:
                plain = partial(_wide_product, plan.gradient(side))
                other = self._values(saved, 1 - side)
                y = with_derivatives_of(plain, y, cotangent, other, *saved.sizes)
            gradients.append(y)
        return gradients

    def _gradient(
        self, side: int, saved: _Saved, cotangent: jax.Array, casts: dict[OperandFormat, Narrow]
    ) -> jax.Array:
        """The gradient of one operand. Through `casts`, both can share the cotangent's cast."""
        plan = self.plan
        product = plan.gradient(side)
        other = from_bits(saved.narrow[1 - side])
        kinds: Kinds = "gradient", plan.kinds[1 - side]
        form = plan.form_of(*kinds)
        if _takes_scales(form, product):
            casts[form] = cotangent
        elif form not in casts or not form.suits_any_product:
            place = Place(product, 0, saved.sizes)
            with marks.labelled(operand="gradient"):
                cast = narrow(
                    cotangent, form, plan.recipe, place, role="cotangent", beside=saved.beside
                )
            casts[form] = watched(cast, cotangent, "gradient", form, place, plan.recipe)
        weights = {}
        if 1 - side in saved.weights:
            weights[1] = saved.weights[1 - side]
        is_watched = any(
            not _takes_scales(plan.form_of("gradient", plan.kinds[1 - each]), plan.gradient(each))
            for each in self.moving
        )
        pair = [casts[form], other]
        y = _multiply(plan, product, kinds, pair, saved.sizes, weights, is_watched)
        return _tracked(y, [cotangent], plan.types[side].dtype)

    def _values(self, saved: _Saved, side: int) -> jax.Array:
        """A saved operand as it was rounded, with the derivatives of the operand itself."""
        form, product, own_side = self.saved_as[side]
        with marks.as_converted():
            y = widened(from_bits(saved.narrow[side]), form, Place(product, own_side, saved.sizes))
        if side in saved.wide:
            return with_derivatives_of(lambda x: x, y, saved.wide[side])
        return y


def _wide_product(product: Product, *operands: jax.Array) -> jax.Array:
    """The plain product, whose derivatives the narrow one has."""
    lhs, rhs, *sizes = operands
    dtype = jnp.promote_types(_with_full_range(lhs.dtype), _with_full_range(rhs.dtype))
    in_dtype = partial(product.multiply, dtype=dtype)
    with marks.as_converted():
        return product.finish(in_dtype(lhs.astype(dtype), rhs.astype(dtype), *sizes))


def _with_full_range(dtype: np.dtype) -> np.dtype:
    """`dtype`, or float32 if it has less range than that."""
    if dtype.itemsize < 4 and dtype != jnp.bfloat16:
        return internal.FLOAT32
    return dtype


_result_p = internal.annotation("fp8_result")
RULES = {
    _result_p: extend.Rule(
        lambda op, y: internal.activation(y, [y]),
        "unchanged; marks the result of a product",
        role="product",
    )
}
