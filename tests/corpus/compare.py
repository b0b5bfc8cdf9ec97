"""The inputs, the oracle and the error measure for the cases in cases.py.

Each case runs in three forms:
  float32  ScaledArray with float32 data; the function sees float32.
  float16  ScaledArray with float16 data; the function sees float16.
  stored   `quantize(x, float16)`: float16 data; the function sees float32.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jax_scalify as jsa

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "stored": 1e-2}


def is_float(x):
    return np.issubdtype(x.dtype, np.floating)


def rms_scale(x):
    finite = x[np.isfinite(x)].astype(np.float64)
    rms = np.sqrt(np.mean(finite**2)) if finite.size else 0.0
    return 2.0 ** np.round(np.log2(rms)) if rms > 0 else 1.0


def scaled_input(x, form):
    if not is_float(x):
        return jnp.asarray(x)
    if form == "stored":
        return jsa.quantize(jnp.asarray(x), jnp.float16)
    scale = rms_scale(x)
    return jsa.ScaledArray(jnp.asarray((x / np.float64(scale)).astype(form)), jnp.float32(scale))


def value(y):
    if isinstance(y, jsa.ScaledArray):
        return np.asarray(y.data).astype(np.float64) * np.asarray(y.scale).astype(np.float64)
    return np.asarray(y)


def oracle(case):
    with jax.enable_x64(True):
        out = jax.jit(case.fn)(*(x.astype(np.float64) if is_float(x) else x for x in case.inputs))
        return [np.asarray(y) for y in jax.tree.leaves(out)]


def leaf_error(got, want):
    """Normwise relative error; inf where shapes, integers or non-finite entries differ."""
    exact = not is_float(want)
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if got.shape != want.shape or (exact and (got != want).any()):
        return np.inf
    finite = np.isfinite(want)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    return np.linalg.norm(got[finite] - want[finite]) / max(np.linalg.norm(want[finite]), 1e-300)
