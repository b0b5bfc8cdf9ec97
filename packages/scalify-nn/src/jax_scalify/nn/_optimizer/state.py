"""The state of a wrapped optimizer."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

import jax_scalify as jsa
from jax_scalify import internal
from jax_scalify.nn._optimizer.moment import Moment
from jax_scalify.nn._optimizer.rounding import Blocks
from jax_scalify.typing import Leaf, PyTree, TreeDef

Layout = tuple[str, str, Blocks, bool]
"""The static fields of a `Moment`: its storage, dtype, blocks and root."""


@internal.pickled_in("jax_scalify.nn")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ScaledOptimizerState:
    """The state of a `scaled_optimizer`.

    Attributes:
        inner_state: The wrapped optimizer's state, with the codes of each packed array in that
          array's place. It keeps its structure, because frameworks put their own boxes and
          shardings on its leaves.
        exponents: Of the scales of the packed arrays, in order.
        rounding_seed: Advances at each update, so that a saved state resumes with the same
          rounding.
        layouts: For each leaf of `inner_state`, how it is packed, or None.
    """

    inner_state: PyTree
    exponents: tuple[jax.Array, ...]
    rounding_seed: jax.Array
    layouts: tuple[Layout | None, ...] = field(metadata={"static": True})

    def unpacked(self) -> PyTree:
        """The wrapped optimizer's own state, in plain arrays."""
        leaves = []
        for leaf in stored_leaves(self):
            if isinstance(leaf, Moment):
                leaf = leaf.to_array()
            leaves.append(leaf)
        return jsa.asarray(jsa.tree.structure(self.inner_state).unflatten(leaves))

    @property
    def __scalify_packed__(self) -> int | None:
        """For `jsa.ops.check`: the fewest bits of a packed mantissa, or None without any."""
        storages = [layout[0] for layout in self.layouts if layout is not None]
        return min((int(jnp.finfo(storage).nmant) for storage in storages), default=None)

    def __scalify_unpacked__(self) -> "ScaledOptimizerState":
        """For `jsa.ops.check`: a state that holds the same values in float32, and keeps them so."""
        layouts = (None,) * len(self.layouts)
        return ScaledOptimizerState(self.unpacked(), (), self.rounding_seed, layouts)


def stored_leaves(state: ScaledOptimizerState) -> list[Leaf]:
    """The leaves of the wrapped optimizer's state, with a `Moment` for each packed one."""
    exponents = iter(state.exponents)
    leaves = []
    for leaf, layout in zip(jsa.tree.leaves(state.inner_state), state.layouts, strict=True):
        if layout is not None:
            leaf = Moment(leaf, next(exponents), *layout)
        leaves.append(leaf)
    return leaves


def from_leaves(
    structure: TreeDef, leaves: list[Leaf], rounding_seed: jax.Array
) -> ScaledOptimizerState:
    """The inverse of `stored_leaves`."""
    inner_leaves = []
    exponents = []
    layouts: list[Layout | None] = []
    for leaf in leaves:
        if isinstance(leaf, Moment):
            inner_leaves.append(leaf.codes)
            exponents.append(leaf.exponents)
            layouts.append((leaf.storage, leaf.dtype, leaf.blocks, leaf.root))
        else:
            inner_leaves.append(leaf)
            layouts.append(None)
    inner_state = structure.unflatten(inner_leaves)
    return ScaledOptimizerState(inner_state, tuple(exponents), rounding_seed, tuple(layouts))
