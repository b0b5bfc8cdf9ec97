"""Settings of the transform. They are per thread, and part of `jax.jit`'s cache key."""

import enum
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax
from jax.typing import DTypeLike

from ._dtypes import float_dtype
from ._pickles import pickled_in

_ON_MISSING_RULE = ("warn", "raise", "ignore")


@pickled_in("jax_scalify")
class Pow2RoundMode(enum.Enum):
    """How a propagated scale is rounded to a power of two.

    Attributes:
      NONE: the scale is not rounded.
      DOWN: it becomes the largest power of two that is at most as large.
      UP: it becomes the smallest power of two that is at least as large.

    Examples:
      >>> jsa.core.pow2_round(np.float32(5), jsa.Pow2RoundMode.UP)
      np.float32(8.0)
    """

    NONE = "none"
    DOWN = "down"
    UP = "up"


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[AbstractContextManager] = []


_entered = _Entered()


@pickled_in("jax_scalify")
@dataclass(frozen=True)
class ScalifyConfig:
    """Settings for the `scalify` calls made inside a `with` block.

    Attributes:
      rounding_mode: how the base rules round the scales that they compute.
      scale_dtype: the dtype of the scales of results; float32 if None.
      on_missing_rule: what a primitive without a rule does: "warn" once and take the fallback,
        "raise", or "ignore" and take the fallback.
      gpu_rounding: whether a CPU rounds activations and the results of matmuls to bfloat16, as a
        GPU does. It keeps them in float32 otherwise. This also holds for `autocast` outside
        `scalify`.

    Examples:
      >>> with jsa.ScalifyConfig(scale_dtype=jnp.bfloat16):
      ...     jsa.quantize(jnp.ones(2), jnp.float16).scale.dtype
      dtype(bfloat16)
    """

    rounding_mode: Pow2RoundMode = Pow2RoundMode.DOWN
    scale_dtype: DTypeLike | None = None
    on_missing_rule: Literal["warn", "raise", "ignore"] = "warn"
    gpu_rounding: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.rounding_mode, Pow2RoundMode):
            raise TypeError(
                "rounding_mode must be Pow2RoundMode.NONE, .DOWN or .UP, got "
                f"{self.rounding_mode!r}."
            )
        if self.on_missing_rule not in _ON_MISSING_RULE:
            raise ValueError(
                f"on_missing_rule must be one of {_ON_MISSING_RULE}, got {self.on_missing_rule!r}."
            )
        if not isinstance(self.gpu_rounding, bool):
            raise TypeError(f"gpu_rounding must be True or False, got {self.gpu_rounding!r}.")
        if self.scale_dtype is not None:
            object.__setattr__(self, "scale_dtype", float_dtype(self.scale_dtype, "scale_dtype"))

    def __enter__(self) -> Self:
        context = _config(self)
        context.__enter__()
        _entered.contexts.append(context)
        return self

    def __exit__(self, *exc_info: Any) -> None:
        _entered.contexts.pop().__exit__(*exc_info)


_config = jax.make_user_context(ScalifyConfig())

# True while `scalify` traces a function. Scaling operations bind their primitives only then, so
# a trace that jit cached on one side must not serve the other.
tracing = jax.make_user_context(False)

# True while `check` traces its reference, in which Scalify's own functions round nothing.
unrounded = jax.make_user_context(False)

# True while `check` or `report` traces a function. It outranks the function's own settings.
rounding_as_gpu = jax.make_user_context(False)


def current_config() -> ScalifyConfig:
    """The settings in force on this thread."""
    if rounding_as_gpu.value:
        return replace(_config.value, gpu_rounding=True)
    return _config.value


def inside_scalify() -> bool:
    """Whether the caller is being traced by `scalify`."""
    return tracing.value
