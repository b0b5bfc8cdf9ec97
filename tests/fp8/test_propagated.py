import dataclasses
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from fp8.fp8_checks import error, normal
from jax.interpreters import partial_eval

import jax_scalify as jsa
from jax_scalify import nn
from jax_scalify.fp8 import autocast

pytestmark = pytest.mark.brisk

X = normal(4, 12, 64)


def measurements(fun, *args):
    """The shapes of what a program reduces to one maximum whenever it runs."""
    jaxpr = jax.make_jaxpr(jsa.scalify(lambda *args: jax.tree.map(jsa.internal.unscaled, fun(*args))))(*args).jaxpr
    eqns = list(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0].eqns)
    for eqn in eqns:
        eqns += eqn.params["jaxpr"].eqns if eqn.primitive.name in ("jit", "scalify_by_platform") else []
    maxima = [eqn for eqn in eqns if eqn.primitive.name == "reduce_max" and not eqn.outvars[0].aval.shape]
    return Counter(eqn.invars[0].aval.shape for eqn in maxima)


def stack_loss(blocks, x):
    for block in blocks:
        x = block(x)
    return jnp.sum(x * normal(*x.shape, seed=1))


def test_a_transformer_layer_takes_six_measurements():
    block = jax.eval_shape(lambda: jsa.quantize(nn.TransformerBlock.init(jax.random.key(0), 64, 4), jnp.float16))
    two, three = (measurements(jax.grad(autocast(stack_loss, "propagated")), [block] * n, X) for n in (2, 3))
    counts = three - two
    assert counts.pop(X.shape[:2]) == 2  # of the statistics that the two normalisations have computed
    scores = sum(count for shape, count in counts.items() if shape[-2:] == (12, 12))  # not an FP8 operand
    assert 0 < counts.total() - scores <= 6


def rms_norm(x):
    return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-6)


def fast_layer_norm(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(jnp.maximum(0, (x * x).mean(-1, keepdims=True) - mean**2) + 1e-6)


def mlp(params, x, norm=rms_norm, activation=jax.nn.relu):
    gain, up, bias, down = params
    return activation((norm(x) * gain) @ up + bias) @ down


MLP = jnp.ones(64), normal(64, 128) / 8, jnp.zeros(128), normal(128, 64) / 11


@pytest.mark.parametrize(
    ("norm", "activation"), [(rms_norm, jax.nn.relu), (layer_norm, jax.nn.silu), (fast_layer_norm, jax.nn.gelu)]
)
def test_normalisation_and_activations_spare_every_forward_measurement(norm, activation):
    model = autocast(lambda params, x: mlp(params, x, norm, activation), "propagated")
    assert measurements(model, *jsa.quantize((MLP, X), jnp.float16)) == {X.shape[:2]: 1}


def with_gradient(params, x, model):
    y, pullback = jax.vjp(model, params, x)
    return y, pullback(normal(*y.shape, seed=2) * 2.0**-12)[0][3]


@pytest.fixture(scope="module", params=["alone", "scalify"])
def run(request):
    def run(params, x):
        return with_gradient(params, x, autocast(mlp, "propagated"))

    if request.param == "alone":
        return jax.jit(run)
    return jax.jit(lambda *args: jsa.scalify(run)(*jsa.quantize(args, jnp.float16)))


def changed(index, value):
    return (*MLP[:index], value, *MLP[index + 1 :])


@pytest.mark.parametrize(
    ("params", "x"),
    [
        (MLP, X),
        (MLP, X * 2.0**30),
        (MLP, X * 2.0**-30),
        (changed(0, MLP[0] * 2.0**-20), X),
        (changed(1, MLP[1] * 2.0**20), X),
        (changed(2, MLP[2].at[0].set(-1e6)), X),
        (changed(0, MLP[0].at[0].set(1e6)), X.at[..., 0].set(0)),
        (MLP, (X * 2.0**-20).at[1, 3].set(0).at[1, 3, 5].set(1e-3)),
        (MLP, (X * 2.0**-40).at[1, 4].set(X[1, 4])),
    ],
    ids=["plain", "huge", "under epsilon", "small gain", "huge weights", "dead unit", "idle gain", "spike", "one row"],
)
@pytest.mark.sampled(5)
def test_badly_scaled_inputs(run, params, x):
    assert error(run(params, x), with_gradient(params, x, mlp)) < 0.09


def test_the_program_has_no_branch(run):
    assert "stablehlo.case" not in run.lower(MLP, X).as_text()


def test_flax_s_normalisations_spare_a_measurement():
    for norm in (linen.RMSNorm(), linen.LayerNorm()):
        model = autocast(lambda params, w, x, norm=norm: norm.apply(params, x) @ w, "propagated")
        args = jsa.quantize((norm.init(jax.random.key(0), X), MLP[1], X), jnp.float16)
        assert measurements(model, *args) == {X.shape[:2]: 1}


def test_an_infinity_shows_and_spoils_only_its_row(run):
    y = np.asarray(run(MLP, X.at[0, 0, 0].set(jnp.inf))[0])
    assert not np.isfinite(y[0, 0]).any()
    assert error(y[1:], mlp(MLP, X)[1:]) < 0.09


@pytest.mark.slow
def test_a_transformer_s_gradients_at_any_size_of_loss():
    block = jax.jit(lambda: nn.TransformerBlock.init(jax.random.key(0), 64, 4, causal=True, use_bias=False))()

    def gradient(block, x, factor, wrap=lambda f: f):
        return jax.grad(wrap(lambda block: factor * stack_loss([block], x)))(block)

    narrow = jax.jit(jsa.scalify(lambda *args: gradient(*args, lambda f: autocast(f, "propagated"))))
    measured = jax.jit(lambda *args: gradient(*args, autocast))
    loud = dataclasses.replace(block, mlp=jax.tree.map(lambda w: w * 2.0**10, block.mlp))
    for weights, x, factor in [(block, X, 1.0), (block, X, 2.0**-12), (block, X * 2.0**-20, 2.0**20), (loud, X, 1.0)]:
        actual = narrow(jsa.quantize(weights, jnp.float16), x, factor)
        exact = jax.jit(gradient)(weights, x, factor)
        assert error(actual, exact) < 1.25 * error(measured(weights, x, factor), exact) < 0.3


@pytest.mark.slow
def test_a_scanned_stack_under_vmap_leaks_no_tracer():
    def model(stacked, x):
        return jax.lax.scan(lambda x, params: (x + mlp(params, x), None), x, stacked)[0]

    stacked = jax.tree.map(lambda w: jnp.stack([w, w / 2]), MLP)
    with jax.checking_leaks():
        y = jax.jit(jax.vmap(autocast(model, "propagated"), (None, 0)))(stacked, X)
    assert error(y, model(stacked, X)) < 0.06


def test_a_small_layer_in_a_stack_under_one_scale():
    def model(stacked, x):
        return jax.lax.map(lambda w: x @ w, stacked)[1], x @ stacked[1]

    stacked = jnp.stack([MLP[1], MLP[1] * 2.0**-18])
    results = jax.jit(autocast(model, "propagated"))(jsa.quantize(stacked, jnp.float16), X)
    assert error(results, model(stacked, X)) < 0.05
