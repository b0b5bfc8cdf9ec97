"""Scalify: low-precision training and inference in JAX, by propagating scales."""

import importlib
import importlib.util
import pkgutil
from typing import Any

__path__ = pkgutil.extend_path(__path__, __name__)

from . import _builtin, _pytree, core, extend, internal, lax, tree  # noqa: F401
from ._array import ScaledArray, UnscaledArray  # noqa: F401 (the second is for pickles)
from ._compat import warn_if_untested
from ._config import Pow2RoundMode, ScalifyConfig
from ._debug import debug_callback
from ._interpreter.interpreter import MissingRuleWarning
from ._pickles import open_released_pickles
from ._plugins.hooks import hookimpl
from ._plugins.registry import set_builtin
from ._storage.codes import from_codes
from ._storage.construct import as_scaled_array, asarray, quantize, scaled_array
from ._transforms import methods  # noqa: F401
from ._transforms.rewrite import HIGHEST_PRECISION, rewrite
from ._transforms.scalify import scalify

__all__ = [
    "HIGHEST_PRECISION",
    "MissingRuleWarning",
    "Pow2RoundMode",
    "ScaledArray",
    "ScalifyConfig",
    "as_scaled_array",
    "asarray",
    "core",
    "debug_callback",
    "extend",
    "from_codes",
    "hookimpl",
    "lax",
    "quantize",
    "rewrite",
    "scaled_array",
    "scalify",
    "tree",
]

__version__ = "0.3.0"

warn_if_untested()
set_builtin(_builtin)
open_released_pickles(
    __name__,
    {
        "_construct": ["as_scaled_array", "asarray", "quantize", "scaled_array"],
        "_rewrite": ["rewrite"],
        "_transform": ["scalify"],
    },
)

_SEPARATE_PACKAGES = ("ops", "fp8", "nn")


def __getattr__(name: str) -> Any:
    """Import a subpackage that another distribution ships, on first use."""
    could_be_public = name.isidentifier() and not name.startswith("_")
    if could_be_public and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _SEPARATE_PACKAGES:
        raise AttributeError(
            f"jax_scalify.{name} is in the package scalify-{name}, which is not installed. "
            f"Install it from a clone of Scalify with: pip install ./packages/scalify-{name}"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
