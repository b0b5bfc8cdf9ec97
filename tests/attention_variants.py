"""Attention as people write it, drawn from a seed, to compare `fuse` with the plain program."""

import contextlib
import dataclasses
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_scalify as jsa
from jax_scalify.ops._attention import blocks, primitive
from jax_scalify.ops._fuse import attention

BATCH, DEPTH = 2, 8
LOWEST = float(np.finfo(np.float32).min)


@contextlib.contextmanager
def at_small_sizes():
    """Fuse attention of a few positions, in tiles of 8."""
    with (
        mock.patch.multiple(attention, FEWEST_SCORES=16, SHORTEST=4),
        mock.patch.multiple(primitive, CPU_TILE=blocks.TileSize(1, 8, 8), ACCELERATOR_TILE=blocks.TileSize(1, 8, 8)),
    ):
        yield


def outcomes(fn, *args):
    """What `explain` says of each attention: whether it is fused, and how or why not."""
    listed = [each for each in jsa.fp8.explain(fn)(*args) if each.fusion]
    return [(each.fused, each.fusion) for each in listed[::2]]


def _written_out(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _by_reciprocal(s):
    e = jnp.exp(s - jax.lax.stop_gradient(s.max(-1))[..., None])
    return jnp.reciprocal(e.sum(-1))[..., None] * e


SOFTMAXES = {
    "jax": jax.nn.softmax,
    "written out": _written_out,
    "reciprocal": _by_reciprocal,
    "shifted twice": lambda s: jax.nn.softmax(s - jax.lax.stop_gradient(s.max(-1, keepdims=True))),
    "unshifted": lambda s: jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True),
    "log_softmax": lambda s: jnp.exp(jax.nn.log_softmax(s)),
    "logsumexp": lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
    "transposed": lambda s: jax.nn.softmax(s.mT, -2).mT,
    "flattened": lambda s: jax.nn.softmax(s.reshape(-1, s.shape[-1])).reshape(s.shape),
}
CHOICES = {
    "lengths": [(24, 24), (24, 24), (19, 19), (12, 30), (26, 10)],
    "heads": ["own", "own", "repeated", "tiled", "shared"],
    "products": ["einsum", "matmul", "merged", "keys first"],
    "scale": ["scores", "divided", "queries", "learned"],
    "cap": [False, False, False, True],
    "bias": [None, None, "learned", "alibi", "by key"],
    "band": [None, "tril", "numpy", "iota", "sliced", "window", "two-sided", "strict"],
    "padding": [None, None, "keys", "both", "segments"],
    "masking": ["where", "where", "masked_fill", "added", "multiplied", "argument"],
    "filling": [-np.inf, LOWEST, -1e30, -1e9, -1e4],
    "softmax": list(SOFTMAXES),
    "after": [None, None, None, "dropout", "dropout by select", "zeroed", "nan_to_num"],
}


@dataclasses.dataclass(frozen=True)
class Variant:
    lengths: tuple = (24, 24)
    heads: str = "own"
    products: str = "einsum"
    scale: str = "scores"
    cap: bool = False
    bias: str | None = None
    band: str | None = None
    padding: str | None = None
    masking: str = "where"
    filling: float = -1e9
    softmax: str = "jax"
    after: str | None = None

    @staticmethod
    def of(seed, **fixed):
        rng = random.Random(seed)
        chosen = {name: rng.choice(options) for name, options in CHOICES.items()} | fixed
        if chosen["masking"] == "multiplied" and chosen["filling"] == -np.inf:  # 0 * inf
            chosen["filling"] = -1e9
        if chosen["softmax"] == "logsumexp":  # whose logarithm is lost beside a mask, in a row that is masked whole
            chosen["filling"] = -np.inf
            chosen["masking"] = "where"
        if chosen["filling"] == LOWEST and chosen["masking"] in ("added", "multiplied"):
            chosen["cap"] = False
        return Variant(**chosen)

    def inputs(self, dtype=jnp.float32):
        rng = np.random.RandomState(0)
        rows, columns = self.lengths
        kv_heads = {"own": 4, "shared": 1}.get(self.heads, 2)
        shapes = {
            "q": (BATCH, rows, 4, DEPTH),
            "k": (BATCH, columns, kv_heads, DEPTH),
            "v": (BATCH, columns, kv_heads, DEPTH),
            "bias": (4, rows, columns),
            "by key": (BATCH, 1, 1, columns),
            "temperature": (4, 1, 1),
        }
        arrays = {name: jnp.asarray(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}
        return arrays, jnp.array([columns - 9, columns]), jax.random.key(1)

    def _visible(self, counts):
        rows, columns = self.lengths
        i, j = jnp.arange(rows)[:, None], jnp.arange(columns)
        visible = {
            None: lambda: None,
            "tril": lambda: jnp.tril(jnp.ones((rows, columns))) == 1,
            "numpy": lambda: np.tri(rows, columns, dtype=bool),
            "iota": lambda: j <= i + (columns - rows),
            "sliced": lambda: jnp.tril(jnp.ones((1, 1, 40, 40), bool))[:, :, :rows, :columns],
            "window": lambda: (i - j < 6) & (j <= i),
            "two-sided": lambda: jnp.abs(i - j) <= 5,
            "strict": lambda: i > j,
        }[self.band]()
        counts = counts[:, None, None, None]
        padding = {
            None: lambda: None,
            "keys": lambda: j < counts,
            "both": lambda: (j < counts) & (i < counts),
            "segments": lambda: (i < counts) == (j < counts),
        }[self.padding]()
        if visible is None or padding is None:
            return padding if visible is None else visible
        return visible & padding

    def _product(self, subscripts, a, b):
        """A product of `a`, with the heads second, and the keys or the values."""
        if self.heads == "shared":
            return jnp.einsum(subscripts.replace("bshd", "bsd"), a, b[:, :, 0])
        if self.heads == "repeated":
            b = jnp.repeat(b, 2, axis=2)
        if self.heads == "tiled":
            b = jnp.tile(b, (1, 1, 2, 1))
        if self.products == "einsum":
            return jnp.einsum(subscripts, a, b)
        b = b.transpose(0, 2, 3, 1) if subscripts.endswith("ts") else b.transpose(0, 2, 1, 3)
        if self.products == "matmul":
            return a @ b
        if self.products == "keys first":
            return (b.mT @ a.mT).mT
        y = a.reshape(-1, *a.shape[2:]) @ b.reshape(-1, *b.shape[2:])
        return y.reshape(BATCH, 4, *y.shape[1:])

    def __call__(self, arrays, counts, key):
        q = arrays["q"].swapaxes(1, 2)
        s = self._product("bhtd,bshd->bhts", q * 0.3 if self.scale == "queries" else q, arrays["k"])
        if self.scale == "scores":
            s = s * 0.3
        if self.scale == "divided":
            s = s / jnp.sqrt(DEPTH)
        if self.scale == "learned":
            s = s * jax.nn.sigmoid(arrays["temperature"])
        if self.cap:
            s = 2 * jnp.tanh(s / 2)
        if self.bias == "alibi":
            distance = jnp.arange(s.shape[-2])[:, None] - jnp.arange(s.shape[-1])
            s = s - (jnp.abs(distance) * 2.0 ** -jnp.arange(4.0)[:, None, None]).astype(s.dtype)
        elif self.bias is not None:
            s = s + arrays["bias" if self.bias == "learned" else "by key"]

        visible = self._visible(counts)
        if visible is not None and self.masking == "argument":
            weights = jax.nn.softmax(s, where=visible)
        else:
            weights = SOFTMAXES[self.softmax](self._masked(s, visible))
        if self.after == "dropout":
            weights = weights * (jax.random.bernoulli(key, 0.75, s.shape[-2:]) / 0.75).astype(s.dtype)
        if self.after == "dropout by select":
            weights = jnp.where(jax.random.bernoulli(key, 0.75, s.shape), weights / 0.75, 0)
        if self.after == "zeroed" and visible is not None:
            weights = jnp.where(visible, weights, 0)
        if self.after == "nan_to_num":
            weights = jnp.nan_to_num(weights)
        return self._product("bhts,bshd->bhtd", weights, arrays["v"])

    def _masked(self, s, visible):
        filling = max(self.filling, float(jnp.finfo(s.dtype).min)) if self.filling > -np.inf else self.filling
        if visible is None:
            return s
        if self.masking == "masked_fill":
            return jnp.where(~visible, filling, s)
        if self.masking == "added":
            return s + jnp.where(visible, 0, filling).astype(s.dtype)
        if self.masking == "multiplied":
            return s + (1 - visible.astype(s.dtype)) * filling
        return jnp.where(visible, s, filling)


def with_gradients(fn):
    """The result of `fn`, and the gradients of a loss on its finite entries."""

    def loss(arrays, *rest):
        y = fn(arrays, *rest).astype(jnp.float32)
        return jnp.sum(jnp.sin(jnp.where(jnp.isnan(y), 0, y) + 1)), y

    return jax.grad(loss, has_aux=True)


def assert_same(got, want, tolerance, *, results=slice(-1, None)):
    """The results have NaN in the same places. A gradient is compared wherever the plain one is a number."""
    pairs = list(zip(jsa.tree.leaves(got), jax.tree.leaves(want), strict=True))
    pairs = [tuple(np.asarray(jsa.asarray(x), np.float64) for x in pair) for pair in pairs]
    for a, b in pairs[results]:
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
    for a, b in pairs:
        known = ~np.isnan(b)
        assert np.linalg.norm((a - b)[known]) <= tolerance * np.linalg.norm(b[known]) + 1e-5
