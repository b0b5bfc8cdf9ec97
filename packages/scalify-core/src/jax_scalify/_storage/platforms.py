"""Computations that have another form on some platforms.

A trace does not know where it will run, so the form is chosen when the program is lowered, as with
`lax.platform_dependent`. Unlike there, only the general form is traced, so transformations never
see the others.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from .._compat import lowering_of
from .._config import current_config
from .._plugins.hooks import PLATFORMS
from .._plugins.registry import contributions
from .._probes import observing
from ..typing import Function, PyTree


class Target(NamedTuple):
    """What a program is about to run on."""

    platform: str
    devices: int | None = None
    """How many devices the compiler shares the program out among.

    It is None inside `shard_map`, and outside `jit`.
    """
    capability: float = 0.0
    """The compute capability of an NVIDIA GPU, or 0 if that is unknown."""
    is_export: bool = False
    is_batched: bool = False
    """Whether the form will run under `vmap`."""


Chooser = Callable[[Target], Function | None]
"""Gives a target's form of a computation, as a function of its leaves, or None for the general."""

by_platform_p = Primitive("scalify_by_platform")
by_platform_p.multiple_results = True


def by_device(
    narrow: Function,
    on_cpu: Function,
    *arrays: jax.Array,
    on_cuda: Function | None = None,
    on_many: Function | None = None,
    suits_vmap: bool = True,
) -> PyTree:
    """`narrow(*arrays)`, or the form that the device has in its place.

    No form may close over a traced value.

    Args:
      narrow: the general form. `jax.export` gets it for a GPU too, since it refuses custom calls
        such as a pinned layout.
      on_cpu: the form for a CPU, which has no narrow arithmetic and so is more exact.
      arrays: the arguments of every form.
      on_cuda: the form for an NVIDIA GPU. It gets the compute capability before the arrays.
      on_many: the form for a program that the compiler shares out among several such GPUs.
      suits_vmap: whether the forms for NVIDIA GPUs also serve under `vmap`.
    """
    if observing.value:
        if jax.default_backend() == "cpu":
            return on_cpu(*arrays)
        return narrow(*arrays)
    config = current_config()

    def cpu_form(*arrays: jax.Array) -> PyTree:
        # It is traced when the program is lowered, which may be outside the user's block.
        with config:
            return on_cpu(*arrays)

    def choose(target: Target) -> Function | None:
        if target.platform == "cpu":
            return cpu_form
        if target.platform != "cuda" or (target.is_batched and not suits_vmap):
            return None
        if on_many is not None and target.devices not in (None, 1):
            return on_many
        if on_cuda is not None and not target.is_export:
            return partial(on_cuda, target.capability)
        return None

    return _bind(narrow, choose, arrays)


def tuned(name: str, general: Function, *arrays: PyTree, **options: object) -> PyTree:
    """`general(*arrays, **options)`, or a plugin's `Kernel` of that `name`.

    It may close over no traced value.
    """
    if observing.value or not jax.sharding.get_abstract_mesh().empty:
        return general(*arrays, **options)
    forms = {}
    for (own_name, platform), found in contributions("scalify_kernels").items():
        if own_name == name and found.value.suits(*arrays, **options):
            forms[platform] = found.value.compute
    if not forms:
        return general(*arrays, **options)
    structure = jax.tree.structure(arrays)

    def choose(target: Target) -> Function | None:
        # Kernels reshape and loop in ways that would undo a sharding, and are tuned for the shapes
        # that they saw.
        if target.devices != 1 or target.is_batched or target.platform not in forms:
            return None
        kernel = forms[target.platform]
        return lambda *leaves: kernel(*jax.tree.unflatten(structure, leaves), **options)

    return _bind(partial(general, **options), choose, arrays)


def on_one_cpu(general: Function, kernel: Function, *arrays: jax.Array) -> PyTree:
    """As `tuned`, for a CPU's `kernel` that belongs to one caller and has no name among plugins."""
    if observing.value or not jax.sharding.get_abstract_mesh().empty:
        return general(*arrays)

    def choose(target: Target) -> Function | None:
        if target.devices != 1 or target.is_batched or target.platform != "cpu":
            return None
        return kernel

    return _bind(general, choose, arrays)


def _bind(general: Function, choose: Chooser, arrays: Sequence[PyTree]) -> PyTree:
    jaxpr, shapes = jax.make_jaxpr(general, return_shape=True)(*arrays)
    results = by_platform_p.bind(*jax.tree.leaves(arrays), jaxpr=jaxpr, choose=choose)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run_on(
    target: Target, *leaves: jax.Array, jaxpr: ClosedJaxpr, choose: Chooser
) -> list[jax.Array]:
    form = choose(target) or jaxpr_as_fun(jaxpr)
    return jax.tree.leaves(form(*leaves))


def _run_general(*leaves: jax.Array, jaxpr: ClosedJaxpr, choose: Chooser) -> list[jax.Array]:
    return jaxpr_as_fun(jaxpr)(*leaves)


def _run_eagerly(*leaves: jax.Array, jaxpr: ClosedJaxpr, choose: Chooser) -> list[jax.Array]:
    device = next(iter(jnp.asarray(leaves[0]).devices()))
    if device.platform == "cpu":
        return _run_on(Target("cpu"), *leaves, jaxpr=jaxpr, choose=choose)
    return jaxpr_as_fun(jaxpr)(*leaves)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: object, **params: Any) -> Any:
    lowering = lowering_of(ctx)
    capability = lowering.capability if platform == "cuda" else 0.0
    target = Target(platform, lowering.devices, capability, lowering.is_export)
    return mlir.lower_fun(partial(_run_on, target, **params))(ctx, *operands)


def _batch(
    leaves: list[jax.Array], axes: list[int | None], *, jaxpr: ClosedJaxpr, choose: Chooser
) -> tuple[list[jax.Array], list[int]]:
    def choose_batched(target: Target) -> Function | None:
        form = choose(target._replace(is_batched=True))
        if form is None:
            return None
        return jax.vmap(form, tuple(axes))

    results = _bind(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)), choose_batched, leaves)
    return results, [0] * len(results)


def _jvp(
    primals: list[jax.Array], tangents: list[jax.Array], *, jaxpr: ClosedJaxpr, choose: Chooser
) -> tuple[list[jax.Array], list[jax.Array]]:
    return jax.jvp(jaxpr_as_fun(jaxpr), list(primals), list(map(ad.instantiate_zeros, tangents)))


by_platform_p.def_impl(_run_eagerly)
by_platform_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, choose: (jaxpr.out_avals, jaxpr.effects)
)
mlir.register_lowering(by_platform_p, mlir.lower_fun(_run_general))
for _platform in PLATFORMS:
    mlir.register_lowering(by_platform_p, partial(_lower, _platform), platform=_platform)
batching.primitive_batchers[by_platform_p] = _batch
ad.primitive_jvps[by_platform_p] = _jvp
