"""`autocast` converts layers, all of them and nothing else. These tests only trace."""

import time

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from jax_scalify.fp8 import Recipe, autocast, explain
from jax_scalify.fp8._program.roles import Role

pytestmark = pytest.mark.filterwarnings("ignore:autocast converted nothing")


def spec(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def inputs(fun):
    """Arguments by their names. Those that are not listed here are square matrices."""
    known = {"x": spec(24, 16), "labels": spec(24, dtype=jnp.int32), "stack": spec(3, 16, 16), "v": spec(16)}
    return [known.get(name, spec(16, 16)) for name in fun.__code__.co_varnames[: fun.__code__.co_argcount]]


def roles(fun, *args):
    found = explain(fun)(*(args or inputs(fun)))
    return [Role.LAYER if op.converted else Role(op.skipped) for op in found]


def newton_schulz(w):
    w = w / jnp.linalg.norm(w)
    for _ in range(2):
        gram = w @ w.T
        w = 3.4 * w + (2.0 * gram @ gram - 4.8 * gram) @ w
    return w


def nearest(z, codes):
    return jnp.argmin((z * z).sum(1, keepdims=True) - 2 * z @ codes.T + (codes * codes).sum(1), 1)


def residual(x, a, b):
    return x + jax.nn.relu(x @ a) @ b


def scanned(x, stack):
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, stack)[0]


def trained(x, a, b):
    def step(_, weights):
        grads = jax.grad(lambda w: jnp.sum(residual(x, *w) ** 2))(weights)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads)

    return lax.fori_loop(0, 3, step, (a, b))


def routed(x, a, b, c, d):
    scores, chosen = lax.top_k(jax.nn.sigmoid(x @ a + x @ b @ c), 2)
    return (x[chosen[:, 0]] * scores[:, :1]) @ d


L, PICK, NONE = Role.LAYER, Role.PICK, Role.NO_WEIGHT
CASES = {
    "an embedding by one-hot": (lambda labels, a, b: jax.nn.one_hot(labels, 16) @ a @ b, [PICK, L]),
    "smoothed labels": (lambda labels, x: (0.9 * jax.nn.one_hot(labels, 16) + 0.01).T @ x, [PICK]),
    "rows of the identity": (lambda labels, a: jnp.eye(16)[labels] @ a, [PICK]),
    "a scattered one-hot": (lambda labels, a: jnp.zeros((24, 16)).at[jnp.arange(24), labels].set(1) @ a, [PICK]),
    "a weighted one-hot": (lambda labels, v, a: (jax.nn.one_hot(labels, 16) * v) @ a, [PICK]),
    "a running sum": (lambda x: jnp.tri(24) @ x, [PICK]),
    "inner products": (lambda a, b: jnp.einsum("bv,bv->b", a, jax.nn.log_softmax(b)), [NONE]),
    "a Gram matrix": (lambda x, a: (lambda h: h.T @ h)(x @ a), [L, NONE]),
    "two towers": (lambda x, a, b, c: (x @ a) @ (b @ c).T, [L, L, NONE]),
    "Newton-Schulz": (newton_schulz, [NONE] * 6),
    "a power spectrum": (lambda x, a, b: jnp.log10((x @ a) ** 2 + (x @ b) ** 2 + 1e-9), [Role.LOGARITHM] * 2),
    "a logarithm in a call": (lambda x, a, b: jax.jit(jnp.log1p)(jnp.abs(x @ a)) @ b, [Role.LOGARITHM, L]),
    "Fourier features": (lambda x, a, b: jnp.cos(6.28 * (x @ a) + 1) @ b, [Role.SINE, L]),
    "a complex phase": (lambda x, a: jnp.exp(1j * (x @ a)), [Role.SINE]),
    "phases in a scan": (lambda x, a: lax.map(jnp.sin, x @ a), [Role.SINE]),
    "the nearest code": (lambda x, a, b: nearest(jnp.tanh(x @ a) + 0 * x, b), [L, Role.INDEX]),
    "a voxel": (lambda x, a, v: v[jnp.floor(x @ a).astype(int)], [Role.INDEX]),
    "a bucket": (lambda x, a, v: jnp.searchsorted(v, x @ a), [Role.INDEX]),
    "a hash": (lambda x, a, v: v[(x @ a > 0).sum(1)], [Role.INDEX]),
    "a router with an adapter": (routed, [Role.ROUTER, L, Role.ROUTER, L]),
    "a softmax after a stream": (lambda x, a, b: jax.nn.softmax(residual(x, a, b)).T @ x, [L, L, Role.ATTENTION]),
    "a layer after a softmax": (lambda x, a, b, c: jax.nn.softmax(residual(x, a, b)) @ c, [L] * 3),
    "a router by its maximum": (
        lambda x, a, b: (lambda s: x * (s == s.max(1, keepdims=True)))(x @ a) @ b,
        [Role.ROUTER, L],
    ),
    "experts with slots": (
        lambda x, labels, stack: jnp.where((labels == jnp.arange(3)[:, None])[..., None], x, 0) @ stack,
        [L],
    ),
    "coordinates through a stack": (
        lambda stack: jnp.tanh(jnp.linspace(0, 1, 32).reshape(2, 16) @ stack[0]) @ stack[1],
        [L, L],
    ),
    "top_k after a stream": (lambda x, a, b, c: x[lax.top_k(residual(x, a, b), 2)[1][:, 0]] @ c, [L] * 3),
    "top_k after a scan": (lambda x, stack: lax.top_k(scanned(x, stack), 2), [L]),
    "top_k of pooled scores": (lambda x, a, b: x[lax.top_k(jnp.tanh(x @ a).sum(1), 8)[1]] @ b, [L, L]),
    "a softmax as a gate": (lambda x, a, b, c: (jax.nn.softmax(x @ a) * (x @ b)) @ c, [L] * 3),
    "softplus and mish": (lambda x, a, b: jax.nn.mish(jax.nn.softplus(x @ a) @ b), [L, L]),
    "a cross-entropy": (lambda x, a, labels: optax.softmax_cross_entropy_with_integer_labels(x @ a, labels), [L]),
    "an accuracy": (lambda x, a, labels: jnp.sum((x @ a).argmax(1) == labels), [L]),
    "a check for NaN": (lambda x, a: lax.cond(jnp.isfinite(x @ a).all(), jnp.negative, jnp.abs, x), [L]),
    "binary inputs": (lambda x, a: (x > 0).astype(float) @ a, [L]),
    "coordinates": (lambda a: jnp.linspace(0, 1, 32).reshape(2, 16) @ a, [L]),
    "a masked weight": (lambda x, a, b: jnp.tanh(x @ a) @ (b * jnp.tri(16)), [L, L]),
    "masked rows": (lambda x, labels, a: (x * (labels != 0)[:, None]) @ a, [L]),
    "a merged adapter": (lambda x, a, b, c, d: jnp.tanh(x @ a) @ (b + c @ d), [L] * 3),
    "a normalised weight": (lambda x, a, b, v: jnp.tanh(x @ a) @ (b / (b @ v).max()), [L] * 3),
    "a tied weight": (lambda x, a: jnp.tanh(x @ a) @ a.T, [L, L]),
    "a recurrence": (lambda x, a: lax.scan(lambda h, x: (jnp.tanh(h @ a + x), h), jnp.zeros(16), x)[0], [L]),
    "picked experts": (lambda x, labels, stack: jnp.einsum("td,tdf->tf", x, stack[labels]), [L]),
    "steps in a loop": (trained, [L] * 5),
}


@pytest.mark.parametrize("name", CASES)
def test_roles(name):
    fun, expected = CASES[name]
    assert roles(fun) == expected


@pytest.mark.parametrize("steps", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_muon_stays_wide_in_a_step_whose_layers_do_not(steps):
    optimizer, params = optax.contrib.muon(0.02), {"a": spec(16, 32), "b": spec(32, 16)}

    def step(state, x):
        grads = jax.grad(lambda p: jnp.sum(residual(x, p["a"], p["b"]) ** 2))(state[0])
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), None

    state = params, jax.eval_shape(optimizer.init, params)
    found = roles(lambda state, xs: lax.scan(step, state, xs), state, spec(steps, 24, 16))
    assert found[:5] == [L] * 5 and set(found[5:]) == {NONE}
    assert set(roles(optimizer.update, params, state[1], params)) == {NONE}


def test_the_shortcut_of_a_residual_block_stays_wide_in_both_passes():
    def network(x, stem, a, b, shortcut, c, d, wide, narrow):
        def convolve(x, kernel):
            y = lax.conv(x, kernel, (1, 1), "SAME")
            return (y - y.mean((0, 2, 3), keepdims=True)) / y.std((0, 2, 3), keepdims=True)

        x = jax.nn.relu(convolve(x, stem))
        x = jax.nn.relu(convolve(jax.nn.relu(convolve(x, a)), b) + convolve(x, shortcut))
        x = jax.nn.relu(x + convolve(jax.nn.relu(convolve(x, c)), d))
        return jnp.sum(convolve(x, wide) + convolve(x, narrow))

    args = spec(2, 8, 6, 6), *[spec(8, 8, 3, 3)] * 8
    assert roles(network, *args) == [L, L, L, Role.SHORTCUT, L, L, L, L]
    assert roles(jax.grad(network, range(9)), *args).count(Role.SHORTCUT) == 3
    assert all(op.converted for op in explain(network, Recipe(shortcuts=True))(*args))


def test_the_heads_of_an_ensemble_of_ensembles():
    def member(weights, x):
        return jax.nn.softmax(jax.nn.relu(x @ weights[0].T) @ weights[1].T)

    assert roles(jax.vmap(jax.vmap(member)), [spec(2, 3, 8, 8), spec(2, 3, 8, 8)], spec(2, 3, 8, 8)) == [L, L]


def test_a_solver_stays_wide():
    def solved(x, a, b):
        return jax.scipy.sparse.linalg.cg(lambda y: y @ a, x @ b)[0]

    jaxpr = jax.make_jaxpr(autocast(solved))(*inputs(solved))
    (solver,) = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "custom_linear_solve")
    assert "f8" in str(jaxpr) and "f8" not in str(solver)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.grad], ids=["forward", "grad"])
def test_choosing_takes_linear_time(wrap):
    def model(layers, x):
        for a, b, c in layers:
            x = residual(x + jax.nn.softmax(x @ a @ x.T) @ x, b, c)
            x = x + x[lax.top_k(x @ a, 2)[1][:, 0]]
        return x.sum()

    def seconds(count):
        start = time.process_time()
        explain(wrap(model))([[spec(16, 16) for _ in range(3)] for _ in range(count)], spec(24, 16))
        return time.process_time() - start

    few = min(seconds(20) for _ in range(3))
    assert min(seconds(200) for _ in range(2)) < 20 * few
