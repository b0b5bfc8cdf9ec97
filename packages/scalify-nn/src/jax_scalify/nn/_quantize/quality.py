"""How much worse a quantized model predicts text than its original."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_scalify import internal
from jax_scalify.nn._llama.architecture import EMBEDDING, HEAD, NORM, Architecture
from jax_scalify.nn._llama.model import in_float32
from jax_scalify.nn._norm import RMSNorm
from jax_scalify.nn._quantize import layers
from jax_scalify.nn._quantize.layers import Tensors

_LOGITS_AT_ONCE = 2**25
_WEIGHTS_AT_ONCE = 2**24


class Quality(NamedTuple):
    """How well a model predicts a text before and after it is quantized.

    Attributes:
        before: The original model's perplexity.
        after: The quantized model's perplexity.
        divergence: The mean KL divergence of the quantized predictions from the original ones.
    """

    before: float
    after: float
    divergence: float


def compare(
    model: Architecture,
    original: Tensors,
    quantized: Tensors,
    windows: np.ndarray,
    inputs: str | None,
    indices: Iterable[int],
) -> Quality:
    """Measure both models on `windows` of tokens, a block at a time.

    `inputs` is the format, if any, to which the quantized layers round their inputs. `indices`
    counts the blocks, and may show the progress.
    """
    before, after = (layers.embedded(each, list(windows[:, :-1])) for each in (original, quantized))
    for index in indices:
        layers.advance(
            layers.wide_block(model, layers.block_tensors(model, original, index)), before
        )
        block = layers.wide_block(model, layers.block_tensors(model, quantized, index))
        if inputs is not None:
            block = layers.with_rounded_inputs(block, inputs)
        layers.advance(block, after)
        del block

    internal.trim_heap(model.vocabulary * model.width)
    heads = [_Head(model, each) for each in (original, quantized)]
    heads[1].share_table_with(heads[0])
    features = [np.concatenate(each) for each in (before, after)]
    targets = windows[:, 1:].ravel()
    losses = []
    step = max(_LOGITS_AT_ONCE // model.vocabulary, 1)
    for start in range(0, len(targets), step):
        rows = slice(start, start + step)
        logits = [head(x[rows]) for head, x in zip(heads, features, strict=True)]
        losses.append(np.asarray(_losses(*logits, targets[rows]), np.float64))
        del logits
        internal.trim_heap(step * model.vocabulary)
    first, second, divergence = np.concatenate(losses, axis=1).mean(axis=1)
    if not math.isfinite(first + second + divergence):
        raise ValueError("its predictions are not finite. Check its weights and its config.")
    with np.errstate(over="ignore"):
        return Quality(float(np.exp(first)), float(np.exp(second)), max(float(divergence), 0.0))


class _Head:
    """The last norm and the head, whose matrix is widened a few rows at a time."""

    def __init__(self, model: Architecture, tensors: Tensors) -> None:
        self._norm = RMSNorm(jnp.asarray(in_float32(tensors[NORM])), epsilon=model.epsilon)
        self._table = tensors[EMBEDDING if model.tied else HEAD]
        step = max(_WEIGHTS_AT_ONCE // model.width, 1)
        self._parts = [slice(start, start + step) for start in range(0, model.vocabulary, step)]

    def share_table_with(self, other: "_Head") -> None:
        """Hold only one matrix, if quantizing has left it as it was."""
        own, theirs = self._table, other._table
        if not isinstance(own, np.ndarray) or own.dtype != theirs.dtype:
            return
        if all(np.array_equal(own[rows], theirs[rows]) for rows in self._parts):
            self._table = theirs

    def __call__(self, x: np.ndarray) -> jax.Array:
        normed = self._norm(jnp.asarray(x))
        parts = [_logits(normed, self._table[rows]).block_until_ready() for rows in self._parts]
        return jnp.concatenate(parts, axis=1)


@jax.jit
def _logits(x: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.matmul(x, table.astype(jnp.float32).T, precision="highest")


@jax.jit
def _losses(before: jax.Array, after: jax.Array, targets: jax.Array) -> jax.Array:
    """Three rows with an entry for each token: the two losses, and the KL divergence."""
    p, q = jax.nn.log_softmax(before), jax.nn.log_softmax(after)
    surprises = [-jnp.take_along_axis(each, targets[:, None], -1)[:, 0] for each in (p, q)]
    return jnp.stack([*surprises, (jnp.exp(p) * (p - q)).sum(-1)])
