"""The hooks through which plugins extend Scalify.

A plugin is an entry point in the group `scalify`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import jax
import pluggy
from jax.extend.core import Primitive

from .._array import ScaledArray
from ..typing import Function

GROUP = "scalify"
# Raised when a hook's meaning changes. A plugin states the one it was written for as
# `SCALIFY_HOOK_VERSION`.
HOOK_VERSION = 1

hookimpl = pluggy.HookimplMarker(GROUP)
"""Marks a function of a plugin as one of its hooks, such as `scalify_rules`."""
_hookspec = pluggy.HookspecMarker(GROUP)

Role = Literal["product", "attention", "measurement"]


@dataclass(frozen=True)
class Rule:
    """A rule that works on the interpreter's own values: `apply(op, *operands)`.

    `op` is an `Op`. Tracked operands are `Value`s, and the others are plain arrays. Most rules
    need not be written by hand, since `families` makes them.

    Examples:
      >>> def negate(op, x):
      ...     return op.result(-x.wide(), expected=x.expected)
      >>> rule = jsa.extend.Rule(negate, "keeps the scale")
      >>> with jsa.extend.using_rules({"neg": jsa.extend.override(rule)}):
      ...     jsa.scalify(jnp.negative)(jsa.scaled_array(3.0, 4.0)).item()
      -12.0
    """

    apply: Function
    """Computes the operation, and returns one result or a list of them."""
    description: str
    """A few words on what happens to the scale, for the table of operators."""
    takes_levels: bool = False
    """Whether it can read data that indexes a table, as NF4's does.

    If not, such operands are decoded for it.
    """
    role: Role | None = None
    """What it does with its operands. Without a role, none of them is rounded on its way here.

    A "product" rounds them to 16 bits or fewer, and its results are no more exact. An "attention"
    is a product for which a float32 program has to cast them. A "measurement" reads only their
    magnitude.
    """


@dataclass(frozen=True)
class Kernel:
    """A faster form, for one platform, of a computation that core also has in general form.

    Both functions get the computation's arrays, and its options as keywords. `suits` may read only
    shapes and dtypes. `compute` is traced when the program is lowered, and gives the general form's
    results, in any order of summation.

    Examples:
      >>> kernel = jsa.extend.Kernel(
      ...     suits=lambda x, dtype: x.size > 2**20,
      ...     compute=lambda x, dtype: x.astype(dtype),
      ... )
      >>> @jsa.hookimpl
      ... def scalify_kernels():
      ...     return {("cast", "tpu"): kernel}
    """

    suits: Callable[..., bool]
    """Says whether the kernel is to be used for these arrays."""
    compute: Function
    """Computes the results."""


KERNELS = ("peak", "fill", "cast", "slice", "dot", "block_dot", "layer_dot", "layer_vector", "map")
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class Format(Protocol):
    """A way to store arrays. `quantize` accepts one, or the name that a plugin gives it.

    Examples:
      >>> class Rows:
      ...     def quantize(self, x, block_shape):
      ...         return jsa.extend.fill(x, jnp.float16, x.dtype, block_shape or (1, -1))
      >>> jsa.quantize(jnp.ones((2, 3)), Rows()).scale.shape
      (2, 1)
    """

    def quantize(self, x: jax.Array, block_shape: tuple[int, ...] | None) -> ScaledArray:
        """Store an array in this format.

        Args:
          x: a plain array of at least float32.
          block_shape: the blocks that the user asked for, or None for the format's own choice.

        Returns:
          The stored array, as `fill` or `from_codes` makes it.
        """


class Hooks:
    """What a plugin may implement, each as a function marked `@jsa.hookimpl`."""

    @_hookspec
    def scalify_rules(self) -> Mapping[Primitive | str, Any]:
        """Scale rules by primitive or its name.

        A rule is `rule(*operands, **params)`, or comes from a family.
        """
        raise NotImplementedError

    @_hookspec
    def scalify_formats(self) -> Mapping[str, Format]:
        """Storage formats by name."""
        raise NotImplementedError

    @_hookspec
    def scalify_kernels(self) -> Mapping[tuple[str, str], Kernel]:
        """Kernels by name and platform, such as `("dot", "cpu")`."""
        raise NotImplementedError

    @_hookspec
    def scalify_layers(self) -> Mapping[str, Function]:
        """Layers by name."""
        raise NotImplementedError

    @_hookspec
    def scalify_commands(self) -> Mapping[str, Callable[[list[str]], int | None]]:
        """Subcommands of `scalify` by name.

        Each takes its arguments; its docstring's first line is its help.
        """
        raise NotImplementedError
