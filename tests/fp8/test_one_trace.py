"""A call is traced once, and a table of edits is applied to it in one walk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fp8.fp8_checks import BACKWARD, FORWARD, cuda_dots, error, normal
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_scalify as jsa
from jax_scalify.fp8 import Recipe, autocast, with_history
from jax_scalify.ops.internal import Edits, Program

X, PARAMS = normal(8, 16), {"first": normal(16, 16), "stack": normal(3, 16, 16) / 4}
RECIPES = {
    "token": "token",
    "propagated": "propagated",
    "static": Recipe(scaling="static", peaks={"first": 4.0, "stack": (1.0, 1.0, 1.0)}),
    "aware": Recipe(weights="nvfp4", activations="wide"),
    "cut": Recipe(exclude="stack@1"),
}


def model(params, x, probe=lambda x: x):
    x = jnp.tanh(probe(x) @ params["first"])
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0]


class Probe(Primitive):
    """The identity. Every pass over a program binds it once."""

    def __init__(self):
        super().__init__("probe")
        self.binds = 0
        self.def_abstract_eval(lambda x: x)
        mlir.register_lowering(self, lambda _, x: [x])

    def bind(self, x):
        self.binds += 1
        return super().bind(x)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["jax", "numpy", "scaled"])
@pytest.mark.sampled(6)
def test_the_function_is_called_once(recipe, kind):
    calls = []

    def counted(params, x):
        calls.append(None)
        return model(params, x)

    convert = {"jax": jnp.asarray, "numpy": np.asarray, "scaled": lambda x: jsa.quantize(x, jnp.float16)}[kind]
    params = jax.tree.map(convert, PARAMS)
    jax.make_jaxpr(lambda: autocast(counted, RECIPES[recipe])(params, X))()
    assert len(calls) == 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_walk_follows_the_trace(recipe):
    probe = Probe()
    jax.eval_shape(lambda params, x: autocast(model, RECIPES[recipe])(params, x, probe.bind), PARAMS, X)
    walks_to_cut_the_scan = 1 if recipe == "cut" else 0
    assert probe.binds == 2 + walks_to_cut_the_scan


def test_with_history_adds_one_walk():
    probe = Probe()
    step = with_history(autocast(model, "delayed"))
    jax.eval_shape(lambda params, x: step(None, params, x, probe.bind), PARAMS, X)
    assert probe.binds == 3


@pytest.mark.parametrize("recipe", ["token", "static", "aware"])
def test_no_decision_is_left_in_a_scope(recipe):
    text = jax.make_jaxpr(autocast(model, RECIPES[recipe]))(PARAMS, X).pretty_print(name_stack=True)
    assert "scalify_emulated" in text
    assert "scalify_fp8" not in text
    assert "scalify_static" not in text


def test_a_rule_that_is_traced_later_is_converted_and_keeps_no_tracer():
    @jax.custom_vjp
    def dot(x, w):
        return x @ w

    dot.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
    with jax.checking_leaks():
        loss = jax.jit(autocast(lambda w, x: jnp.sum(dot(jnp.tanh(x), w) ** 2), "propagated"))
        dots = cuda_dots(jax.grad(loss), PARAMS["first"], X)
    assert len(dots) == 2
    assert set(dots) <= {FORWARD, BACKWARD}


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: lax.map(f, x)])
def test_an_edit_replaces_a_subgraph(around):
    """`log(exp(x))` becomes `-x`, although the two stand in different calls."""
    x = jnp.array([[1.0, 3.0]])
    program = Program.of_call(around(lambda x: jax.jit(jnp.log)(jax.jit(jnp.exp)(2 * x))), (x,), {})
    (log,) = (node for node in program.nodes if node.op == "log")
    source = log.operands[0].operands[0]
    edits = Edits(at={log.place.address: lambda step: [-step.value(source)]}, kept={source})
    np.testing.assert_array_equal(program.run(edits), -2 * x)
    np.testing.assert_allclose(program.run(Edits()), 2 * x, rtol=1e-6)


def test_a_bound_under_a_vmap_that_does_not_reach_the_product():
    def scaled_model(factor, params, x):
        return factor * autocast(lambda params, x: jnp.tanh(x) @ params["first"], "propagated")(params, x)

    y = jax.jit(jax.vmap(scaled_model, (0, None, None)))(jnp.ones(2), PARAMS, X)
    assert error(y[1], jnp.tanh(X) @ PARAMS["first"]) < 0.06
