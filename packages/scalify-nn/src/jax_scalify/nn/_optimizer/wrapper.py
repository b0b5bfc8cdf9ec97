"""The wrapper: it widens what the optimizer reads, and narrows what it writes."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

import jax_scalify as jsa
from jax_scalify import ScaledArray, internal
from jax_scalify.internal import mix
from jax_scalify.nn._optimizer.moment import Moment
from jax_scalify.nn._optimizer.roles import Role, find_roles
from jax_scalify.nn._optimizer.rounding import round_to_storage, round_weight_p
from jax_scalify.nn._optimizer.state import ScaledOptimizerState, from_leaves, stored_leaves
from jax_scalify.typing import AnyArray, Leaf, PyTree

_STORAGES = {
    "float32": jnp.float32,
    "float16": jnp.float16,
    "bfloat16": jnp.bfloat16,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
}


def scaled_optimizer(
    optimizer: optax.GradientTransformation,
    *,
    moments: DTypeLike = "float16",
    stochastic_rounding: bool = True,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an Optax optimizer so that its state is stored narrow.

    The update is still computed in float32. The result takes plain or scaled weights and gradients,
    inside or outside `scalify`.

    Args:
        optimizer: Anything with Optax's `init` and `update`. Extra arguments of `update` are passed
            on.
        moments: How the state is stored: "float16" or "bfloat16" under one scale for each array,
            "e4m3" or "e5m2" under one scale for 32 entries, or "float32" to leave it alone. A dtype
            works too.
        stochastic_rounding: Whether narrow weights are rounded stochastically, so that an update
            too small for their format still counts on average. This needs `params` in `update`.
        seed: The seed of the rounding.

    Returns:
        An Optax optimizer. The method `unpacked()` of its state gives the wrapped optimizer's own
        state, in plain arrays.

    Raises:
        ValueError: If `moments` is none of those formats.

    Examples:
        >>> optimizer = jsa.nn.scaled_optimizer(optax.adam(0.5), moments="e4m3")
        >>> params = jnp.ones(4)
        >>> state = optimizer.init(params)
        >>> updates, state = optimizer.update(jnp.ones(4), state, params)
        >>> jsa.nn.apply_updates(params, updates).round(2).tolist()
        [0.5, 0.5, 0.5, 0.5]
        >>> state.inner_state[0].mu.nbytes
        4
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            "scaled_optimizer takes an Optax optimizer, such as optax.adamw(1e-3), got "
            f"{optimizer!r}."
        )
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, got {seed!r}.")
    storage = _storage(moments)
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> ScaledOptimizerState:
        params = jsa.tree.map(_wide, params)
        state = optimizer.init(params)
        first_seed = mix(np.uint32(0), np.uint32(int(seed) % 2**32))
        leaves, structure = jax.tree.flatten(state)
        if storage.itemsize < 4:
            roles = find_roles(optimizer, params, state)
            leaves = [
                _pack(x, role, storage, first_seed) for x, role in zip(leaves, roles, strict=True)
            ]
        return from_leaves(structure, leaves, first_seed)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ScaledOptimizerState]:
        if not isinstance(state, ScaledOptimizerState):
            raise TypeError(
                "The state must come from this scaled_optimizer's init, got a "
                f"{type(state).__name__}."
            )
        wide_grads, wide_params = jsa.tree.map(_wide, (grads, params))
        extra_args = {name: _unscaled(argument) for name, argument in extra_args.items()}
        wide_state = jax.tree.map(_readable, state.unpacked())

        def wide_update() -> tuple[PyTree, PyTree]:
            return optimizer.update(wide_grads, wide_state, wide_params, **extra_args)

        updates, new_state = wide_update()
        seeds = _seeds(state.rounding_seed)
        new_leaves, structure = jax.tree.flatten(new_state)
        leaves = _repack_all(stored_leaves(state), jax.tree.leaves(wide_state), new_leaves, seeds)

        def finish(
            update: jax.Array | None, weight: jax.Array | ScaledArray | None
        ) -> jax.Array | None:
            if not (_is_float(update) and _is_float(weight)) or internal.unrounded.value:
                return update
            weight_seed = next(seeds) if stochastic_rounding else None
            update = _rounded_update(update, weight, weight_seed)
            # A plain array would count as an activation, and its sum with an 8-bit weight would
            # stay plain.
            return internal.scaled_like(update, weight)

        if params is not None:
            updates = jsa.tree.map(finish, updates, params, is_leaf=_is_none)
        if not internal.inside_scalify() and any(map(_is_8_bits, jsa.tree.leaves(params))):
            jaxpr = jax.make_jaxpr(lambda: wide_update()[0])()
            updates = _with_visible_zeros(updates, internal.known_zeros(jaxpr))
        return updates, from_leaves(structure, leaves, state.rounding_seed + np.uint32(1))

    return optax.GradientTransformationExtraArgs(init, update)


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add updates to plain or scaled weights.

    Unlike `optax.apply_updates`, this takes ScaledArrays outside `scalify` too. It stores each new
    weight as `scalify` would.

    Args:
        params: A pytree of plain arrays and ScaledArrays.
        updates: A pytree of the same structure. A weight whose update is None stays as it is.

    Returns:
        The new weights, in the structure of `params`.

    Examples:
        >>> params = {"w": jsa.quantize(jnp.ones(2), "float16")}
        >>> params = jsa.nn.apply_updates(params, {"w": jnp.array([0.5, -0.5])})
        >>> params["w"].data.dtype.name, params["w"].to_array().tolist()
        ('float16', [1.5, 0.5])
    """

    def apply(weight: AnyArray | None, update: Leaf) -> AnyArray | None:
        if weight is None or update is None or _is_visible_zero(update):
            return weight
        if isinstance(weight, jsa.ScaledArray):
            return jsa.scalify(_added)(weight, _wide(update))
        return jnp.asarray(weight + jsa.asarray(update)).astype(jnp.result_type(weight))

    return jsa.tree.map(apply, params, updates, is_leaf=_is_none)


def _seeds(step_seed: jax.Array) -> Iterator[jax.Array]:
    """A seed for each array. Mixing keeps neighbouring steps and arrays from sharing one."""
    for index in itertools.count():
        yield mix(mix(step_seed, 0), index)


def _is_8_bits(x: Leaf) -> bool:
    return isinstance(x, jsa.ScaledArray) and x.data.dtype.itemsize == 1


def _with_visible_zeros(updates: PyTree, are_zero: list[bool]) -> PyTree:
    """`updates`, with NumPy's zeros for those of frozen weights.

    `apply_updates` can read these under `jit` too, and so leaves an 8-bit weight in its 8 bits.
    """
    leaves, structure = jax.tree.flatten(updates)
    shown = []
    for update, is_zero in zip(leaves, are_zero, strict=True):
        if is_zero:
            update = np.broadcast_to(np.zeros((), update.dtype), update.shape)
        shown.append(update)
    return jax.tree.unflatten(structure, shown)


def _is_visible_zero(update: Leaf) -> bool:
    return isinstance(update, np.ndarray) and not update.any()


def _storage(moments: DTypeLike) -> np.dtype:
    for name, dtype in _STORAGES.items():
        if moments in (dtype, np.dtype(dtype).name) or str(moments).lower() == name:
            return np.dtype(dtype)
    raise ValueError(
        f"Moments cannot be stored as {moments!r}. Use one of {', '.join(_STORAGES)}, or its dtype."
    )


def _rounded_update(
    update: jax.Array, weight: jax.Array | ScaledArray, seed: jax.Array | None
) -> jax.Array:
    """The update that takes `weight` to a value that its storage holds exactly."""
    old = _wide(weight)
    new = old + update
    if isinstance(weight, jsa.ScaledArray):
        rounded = round_to_storage(new, weight.data.dtype, weight.dtype, weight.block_shape, seed)
    else:
        operands = [internal.scaled_like(new, weight)]
        if seed is not None:
            operands.append(seed)
        rounded = _wide(round_weight_p.bind(*operands, dtype=new.dtype, seen=weight.dtype))
    # The outer test lets `scalify` see that a frozen weight stays as it is.
    return jnp.where(update == 0, update, jnp.where(rounded == new, update, rounded - old))


def _pack(x: jax.Array, role: Role, storage: np.dtype, seed: jax.Array) -> Leaf:
    if role is Role.EXACT:
        return x
    if role is Role.WEIGHT:
        storage = internal.result_storage(storage)
    return Moment.of(x, storage, root=role is Role.DIVISOR, seed=seed)


def _readable(x: Leaf) -> Leaf:
    """A leaf of the unpacked state, as the wrapped optimizer gets it.

    A float scalar loses its scale. An array keeps it, so that `scalify` stores the array's next
    value in the same way.
    """
    if _is_float(x) and x.size == 1:
        return _wide(x).astype(x.dtype)
    return x


def _repack_all(
    stored: list[Leaf], read: list[Leaf], written: list[Leaf], seeds: Iterator[jax.Array]
) -> list[Leaf]:
    """The leaves that the optimizer has `written`, each stored like the one that it `read`."""
    leaves = []
    for old, wide, new in zip(stored, read, written, strict=True):
        seed = next(seeds)
        if new is wide:
            leaves.append(old)
        else:
            leaves.append(_repack(old, new, seed))
    return leaves


def _repack(old: Leaf, new: jax.Array, seed: jax.Array) -> Leaf:
    if isinstance(old, Moment):
        return old.holding(new, seed)
    if not isinstance(old, jsa.ScaledArray):
        return new

    # `scalify` treats this tuple as the state of a step: it stores a scalar again, and leaves an
    # array that must not be rounded in float32.
    def step(state: tuple[jax.Array]) -> tuple[jax.Array]:
        (previous,) = state
        return (internal.scaled_like(_wide(new), previous, dtype=previous.dtype),)

    (stored,) = jsa.scalify(step)((old,))
    return stored


def _added(weight: jax.Array, update: jax.Array) -> jax.Array:
    """`weight + update`, as a change that `scalify` stores as it stored `weight`."""
    return internal.scaled_like(update, weight, dtype=weight.dtype) + weight


def _wide(x: AnyArray) -> Leaf:
    """A float array's true values, in float32 or wider. Any other leaf stays as it is."""
    if _is_float(x):
        return internal.unscaled(x)
    return x


def _unscaled(tree: PyTree) -> PyTree:
    if any(_is_float(leaf) for leaf in jsa.tree.leaves(tree)):
        return jsa.tree.map(_wide, tree)
    # A function or a module among the extra arguments must stay the object that it is.
    return tree


def _is_float(x: object) -> TypeGuard[AnyArray]:
    if not isinstance(x, jsa.ScaledArray | jax.Array | np.ndarray):
        return False
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _is_none(x: object) -> bool:
    return x is None
