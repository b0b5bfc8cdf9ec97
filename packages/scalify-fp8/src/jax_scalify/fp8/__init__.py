"""FP8 casts and matmuls, and `autocast`, which gives them to an unedited function."""

from jax_scalify.fp8._autocast import autocast, explain
from jax_scalify.fp8._cast import cast
from jax_scalify.fp8._dot import dot_general
from jax_scalify.fp8._history import History, with_history
from jax_scalify.fp8._operation import Operation
from jax_scalify.fp8._recipe import Recipe

__all__ = ["History", "Operation", "Recipe", "autocast", "cast", "dot_general", "explain", "with_history"]
