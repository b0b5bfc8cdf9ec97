"""What this package adds to Scalify, found through its entry point."""

from typing import Any

import jax_scalify as jsa

from .format import E3M4
from .layer import SquaredReluLayer
from .primitive import squared_relu_p

SCALIFY_HOOK_VERSION = 1


@jsa.hookimpl
def scalify_rules() -> dict[Any, Any]:
    return {squared_relu_p: jsa.extend.families.homogeneous(2)}


@jsa.hookimpl
def scalify_formats() -> dict[str, Any]:
    return {"e3m4": E3M4()}


@jsa.hookimpl
def scalify_layers() -> dict[str, Any]:
    return {"SquaredReluLayer": SquaredReluLayer}
