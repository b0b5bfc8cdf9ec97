"""Whole models whose attention is fused, under each transform that looks into a program."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from attention_variants import at_small_sizes
from support import error, half, normal

import jax_scalify as jsa

LENGTH = 40


def by_hand(params, x):
    def layer(x, w):
        q, k, v = (x @ w["qkv"]).reshape(*x.shape[:2], 3, 4, 8).transpose(2, 0, 1, 3, 4)
        return x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["out"], None

    return jax.lax.scan(layer, x, params)[0]


def ours(block, x):
    return block(x)


MODELS = {
    "by hand": lambda: (by_hand, {"qkv": normal(0, 2, 32, 96, scale=0.15), "out": normal(1, 2, 32, 32, scale=0.15)}),
    "jsa.nn": lambda: (ours, jsa.nn.TransformerBlock.init(jax.random.key(0), 32, 4, causal=True)),
}


def gradient(model):
    return jax.grad(lambda params, x: jnp.mean(model(params, x) ** 2))


def training(model, params, x):
    optimizer = optax.sgd(0.1, momentum=0.9)

    def step(state, x):
        updates, moments = optimizer.update(gradient(jsa.fp8.autocast(model))(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), moments

    return jsa.scalify(step), half((params, optimizer.init(params))), x


def compressed(model, params, x):
    stored = jsa.fp8.compress(model, params, [x], "int8")
    return jsa.scalify(jsa.ops.fuse(model)), stored, x


USES = {
    "training": training,
    "propagated": lambda model, params, x: (
        jsa.scalify(gradient(jsa.fp8.autocast(model, "propagated"))),
        half(params),
        x,
    ),
    "delayed": lambda model, *args: (jsa.fp8.with_history(gradient(jsa.fp8.autocast(model, "delayed"))), None, *args),
    "static": lambda model, params, x: (jsa.fp8.autocast(model, jsa.fp8.calibrate(model, params, [x])), params, x),
    "compressed": compressed,
    "grad outside scalify": lambda model, params, x: (
        gradient(lambda params, x: jsa.asarray(jsa.scalify(jsa.ops.fuse(model))(half(params), x))),
        params,
        x,
    ),
}


def outside_fused(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        if eqn.primitive.name != "fused_attention":
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from outside_fused(inner)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("use", USES)
def test_the_results_are_those_of_the_unfused_model(use, model):
    def run(context):
        with context, jsa.ScalifyConfig(gpu_rounding=True):
            fn, *args = USES[use](*MODELS[model](), normal(2, 4, LENGTH, 32))
            traced = jax.jit(fn).trace(*args)
            shapes = [var.aval.shape for eqn in outside_fused(traced.jaxpr.jaxpr) for var in eqn.outvars]
            return traced.lower().compile()(*args), any(shape.count(LENGTH) > 1 for shape in shapes)

    got, has_scores = run(at_small_sizes())
    want, had_scores = run(contextlib.nullcontext())
    assert had_scores and not has_scores
    got, want = (np.concatenate([np.ravel(jsa.asarray(x)) for x in jsa.tree.leaves(y)]) for y in (got, want))
    assert error(got, want) < 0.05
