"""Acting on the gradient alone."""

from collections.abc import Callable
from typing import Any

import jax


def on_gradient(fn: Callable[[Any], Any], x: Any) -> Any:
    """`x` itself, with `fn` applied to its cotangent."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (fn(cotangent),))
    return identity(x)
