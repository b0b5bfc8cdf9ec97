"""What this package adds to Scalify, found through its entry point."""

from collections.abc import Mapping
from typing import Any

from jax_scalify import extend, hookimpl
from jax_scalify.fp8 import _history, _passes, _propagated
from jax_scalify.fp8._formats import FORMATS


@hookimpl
def scalify_formats() -> Mapping[str, extend.Format]:
    return FORMATS


@hookimpl
def scalify_rules() -> Mapping[Any, extend.Rule]:
    return _propagated.RULES | _history.RULES | _passes.RULES
