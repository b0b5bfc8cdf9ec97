"""Products that read one array share its cast."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import error, normal

from jax_scalify import fp8

pytestmark = pytest.mark.brisk

X, WEIGHTS = normal(0, 48, 32), [normal(i, 32, 32) for i in (1, 2, 3)]


def projections(weights, x, dot=jnp.matmul):
    q, k, v = (dot(x, w) for w in weights)
    return jnp.sum(q * k * v)


def in_a_scan(weights, x, dot=jnp.matmul):
    """`x` is read before the loop, in it and after it."""
    first = dot(x, weights[0]).sum()
    total, _ = lax.scan(lambda total, _: (total + projections(weights, x, dot), None), first, length=2)
    return total + jax.checkpoint(lambda: projections(weights, x, dot))() + dot(x, weights[1]).sum()


def test_the_input_is_saved_once():
    _, pullback = jax.vjp(fp8.autocast(projections), WEIGHTS, X)
    narrow = [x.shape for x in jax.tree.leaves(pullback) if x.dtype == jnp.float8_e4m3fn]
    assert narrow.count(X.shape) == 1


@pytest.mark.parametrize("fn", [projections, pytest.param(in_a_scan, marks=pytest.mark.slow)])
def test_the_values_are_those_of_separate_casts(fn):
    def separate(a, b):
        return fp8.dot_general(a, b, (((1,), (0,)), ((), ())))

    with jax.checking_leaks():
        shared = jax.jit(jax.value_and_grad(fp8.autocast(fn), (0, 1)))(WEIGHTS, X)
    assert error(shared, jax.jit(jax.value_and_grad(fn, (0, 1)), static_argnums=2)(WEIGHTS, X, separate)) < 1e-5


def test_a_second_derivative_through_a_shared_cast():
    # The cotangents are constants, so only the saved input carries this derivative.
    gradient = jax.grad(fp8.autocast(lambda weights, x: sum(jnp.sum(x @ w) for w in weights)))
    for change in jax.jvp(lambda x: gradient(WEIGHTS, x), (X,), (X,))[1]:
        np.testing.assert_allclose(change, X.T @ jnp.ones((len(X), change.shape[1])), rtol=1e-4, atol=1e-4)
    cached = jax.jit(gradient)
    cached(WEIGHTS, X)
    with pytest.raises(TypeError, match="differentiate an FP8 matmul twice"):
        jax.jvp(lambda x: cached(WEIGHTS, x), (X,), (X,))
