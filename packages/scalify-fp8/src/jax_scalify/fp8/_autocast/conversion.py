"""The table of edits that turns the chosen products of a program into narrow ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jax_scalify import internal
from jax_scalify.fp8._autocast.bounds import Bounds
from jax_scalify.fp8._autocast.choice import Choice, Chosen
from jax_scalify.fp8._autocast.labels import Labels, product_labels
from jax_scalify.fp8._autocast.static import CalibratedPeaks, find_slots
from jax_scalify.fp8._matmul.current import Quantized
from jax_scalify.fp8._matmul.operands import SharedForm, narrow_for_sharing, rounds_as_quantize
from jax_scalify.fp8._matmul.passes import narrow_product
from jax_scalify.fp8._matmul.propagated import is_usable
from jax_scalify.fp8._program import marks
from jax_scalify.fp8._program.layers import scans_over
from jax_scalify.fp8._program.roles import DENSE, Kinds, role_from_types
from jax_scalify.fp8._recipe import Recipe, format_of
from jax_scalify.internal import dataflow
from jax_scalify.ops.internal import (
    PRIMITIVES,
    Address,
    Edits,
    Node,
    Program,
    Step,
    as_array,
    enclosing_equations,
    product_of,
    switchboard,
)


@dataclass
class _Conversion:
    """The decision about one product, which is also the edit that carries it out.

    Attributes:
        recipe: How its operands are narrowed.
        kinds: What its operands are.
        is_weight_known: As for `narrow_product`.
        is_weight_narrow: As for `narrow_product`.
        bounds: By side, what gives the magnitude under which that operand is cast.
        read_again: The sides whose operand a later product reads too.
        labels: What a report, a monitor or a check knows the product by.
    """

    recipe: Recipe
    kinds: Kinds = DENSE
    is_weight_known: bool = False
    is_weight_narrow: bool = False
    bounds: dict[int, Callable[[Step], jax.Array | None]] = field(default_factory=dict)
    read_again: set[int] = field(default_factory=set)
    labels: Labels = field(default_factory=dict)

    def __call__(self, step: Step) -> list[jax.Array]:
        if internal.current_site().in_jvp_rule:  # where a product of tangents must stay linear
            return step.as_written()
        (result,) = internal.compat.avals(step.eqn.outvars)
        with marks.labelled(**self.labels):
            y = narrow_product(
                product_of(step.eqn),
                step.arrays,
                result.dtype,
                self.recipe,
                kinds=self.kinds,
                bounds=(self._bound(step, 0), self._bound(step, 1)),
                shared=partial(self._shared_cast, step),
                is_weight_known=self.is_weight_known,
                is_weight_narrow=self.is_weight_narrow,
            )
        if switchboard.value is not None and self.labels:
            is_narrow = switchboard.value.is_narrow(self.labels["selector"], self.labels["line"])
            return [jnp.where(is_narrow, y, *step.as_written())]
        return [y]

    def _bound(self, step: Step, side: int) -> jax.Array | None:
        if side not in self.bounds:
            return None
        return self.bounds[side](step)

    def _shared_cast(
        self, step: Step, side: int, x: jax.Array, form: SharedForm | None
    ) -> Quantized | None:
        """The cast of an operand that several products read, as attention's projections do.

        Each product leaves it in the cache for the next. `form` is None if it cannot be shared.
        """
        var = step.eqn.invars[side]
        if not isinstance(var, Var):
            return None
        source, earlier_form, cast = step.cache.pop(var, (None, None, None))
        if form is None:
            return None
        if source is not x or earlier_form != form:
            if side not in self.read_again:
                return None
            cast = narrow_for_sharing(x, form)
        if side in self.read_again:
            step.cache[var] = x, form, cast
        return cast


def conversion_edits(chosen: Chosen, recipe: Recipe) -> Edits:
    """The edits that convert the chosen products, and the rules of their custom derivatives."""
    conversions = {}
    labels = product_labels(chosen)
    for node, choice in chosen.choices.items():
        if choice.operation.converted:
            conversions[node] = _conversion(recipe, choice, labels[node])
    edits = _table(conversions)

    if recipe.scaling == "propagated":
        _add_propagated_bounds(conversions, edits)
    elif recipe.scaling == "static":
        _add_calibrated_peaks(conversions, edits, chosen, recipe)
    elif rounds_as_quantize(recipe):
        _add_whole_peaks(conversions, chosen.program, chosen.choices)
    if not internal.observing.value:  # a report tells products apart, so each makes its own casts
        _share_casts(conversions)

    # A rule's products cannot be matched with those of its call. They are converted if all those
    # of the call are, apart from the ones that no recipe converts.
    spared = [node for node in chosen.choices if node not in conversions and _is_convertible(node)]
    for address in _custom_vjps_around(list(conversions)) - _custom_vjps_around(spared):
        edits.rules[address] = partial(_rule_edits, recipe)
    return edits


def _rule_edits(recipe: Recipe, rule: dataflow.Graph) -> Edits:
    """The edits of a `custom_vjp` rule, in which nothing is known about the operands."""
    conversions = {}
    for node in rule.nodes:
        if _is_convertible(node) and not marks.is_converted(node.place.site):
            conversions[node] = _Conversion(recipe)
    edits = _table(conversions)
    if recipe.scaling == "propagated":
        _add_propagated_bounds(conversions, edits)
    for address in _custom_vjps_around(list(conversions)):
        edits.rules[address] = partial(_rule_edits, recipe)
    return edits


def _table(conversions: Mapping[Node, _Conversion]) -> Edits:
    return Edits(at={node.place.address: conversion for node, conversion in conversions.items()})


def _conversion(recipe: Recipe, choice: Choice, labels: Labels) -> _Conversion:
    conversion = _Conversion(recipe, choice.kinds, labels=labels)
    if choice.weight is not None:
        conversion.is_weight_known = choice.weight.is_known
        conversion.is_weight_narrow = choice.weight.is_narrow
    return conversion


def _is_convertible(node: Node) -> bool:
    return node.op in PRIMITIVES and role_from_types(node.eqn) is None


def _custom_vjps_around(nodes: list[Node]) -> set[Address]:
    return {
        address
        for node in nodes
        for address, eqn in enclosing_equations(node)
        if eqn.primitive.name == "custom_vjp_call"
    }


def _share_casts(conversions: Mapping[Node, _Conversion]) -> None:
    """Note which operands a later product of the same body reads again."""
    last_reader: dict[tuple[Address, Var], tuple[_Conversion, int]] = {}
    for node, conversion in conversions.items():
        body = node.place.address[:-1]
        for side, var in enumerate(node.eqn.invars[:2]):
            if not isinstance(var, Var):
                continue
            if (body, var) in last_reader:
                earlier, earlier_side = last_reader[body, var]
                earlier.read_again.add(earlier_side)
            last_reader[body, var] = conversion, side


def _add_propagated_bounds(conversions: Mapping[Node, _Conversion], edits: Edits) -> None:
    for node, conversion in conversions.items():
        for side, kind in enumerate(conversion.kinds):
            if kind == "gradient":
                continue
            bounds = Bounds(node)
            bound = bounds.of(node.operands[side])
            if bound is not None and is_usable(bound.slack, format_of(conversion.recipe, kind)):
                conversion.bounds[side] = bound.compute
                edits.kept |= bounds.reads


def _add_calibrated_peaks(
    conversions: Mapping[Node, _Conversion], edits: Edits, chosen: Chosen, recipe: Recipe
) -> None:
    peaks = CalibratedPeaks(recipe)
    for slot in find_slots(chosen):
        edits.counted |= scans_over(slot.layers, slot.node)
        for side in (0, 1):
            conversions[slot.node].bounds[side] = partial(peaks.read, slot, side)


def _add_whole_peaks(
    conversions: Mapping[Node, _Conversion], program: Program, choices: Mapping[Node, Choice]
) -> None:
    """Measure each stored array of which a product sees only one layer or one slice.

    `quantize` gives an NVFP4 stack one outer scale. Quantization-aware training must round each
    layer under the same one.
    """
    peaks: dict[Node, jax.Array] = {}
    for node, conversion in conversions.items():
        weight = choices[node].weight_operand(node)
        if weight is None:
            continue
        whole = program.input_behind(weight)
        if whole is None or not whole.is_float or whole.size <= weight.size:
            continue
        if whole not in peaks:
            values = internal.unscaled(as_array(program.value(whole)), for_product=True)
            peaks[whole] = internal.peak(values)
        conversion.bounds[conversion.kinds.index("weight")] = _constant(peaks[whole])


def _constant(peak: jax.Array) -> Callable[[Step], jax.Array]:
    return lambda _: peak
