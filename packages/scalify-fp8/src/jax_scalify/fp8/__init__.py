"""FP8 casts and matmuls, and `autocast`, which gives them to an unedited function."""

from jax_scalify import internal as _internal
from jax_scalify.fp8._autocast.autocast import autocast, explain
from jax_scalify.fp8._autocast.calibration import calibrate
from jax_scalify.fp8._compress.compress import compress
from jax_scalify.fp8._delayed.history import History
from jax_scalify.fp8._delayed.with_history import with_history
from jax_scalify.fp8._formats.cast import cast
from jax_scalify.fp8._formats.ggml import Ggml  # noqa: F401 (pickles look for it here)
from jax_scalify.fp8._formats.storage import (  # noqa: F401 (pickles look for them here)
    NF4,
    NVFP4,
    Float8,
    Int4,
    Int8,
    Microscaling,
)
from jax_scalify.fp8._matmul.dot import dot_general
from jax_scalify.fp8._operation import Operation
from jax_scalify.fp8._recipe import Recipe

__all__ = [
    "History",
    "Operation",
    "Recipe",
    "autocast",
    "calibrate",
    "cast",
    "compress",
    "dot_general",
    "explain",
    "with_history",
]

_internal.open_released_pickles(
    __name__,
    {
        "_autocast": ["autocast", "explain"],
        "_autocast.transform": ["autocast", "explain"],
        "_cast": ["cast"],
        "_compress.transform": ["compress"],
        "_delayed.transform": ["with_history"],
        "_dot": ["dot_general"],
        "_history": ["History", "with_history"],
        "_storage": ["Float8", "Int8", "Microscaling", "NVFP4"],
    },
)
