import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import error, half, named, normal, seen_as_half, value

import jax_scalify as jsa
from jax_scalify import ops

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
RESCALES = [getattr(ops, f"dynamic_rescale_{norm}{grad}") for norm in ("max", "l1", "l2") for grad in ("", "_grad")]


def test_dynamic_rescale_l2():
    x = seen_as_half([72, -72, 72, 72], 4)
    for y in (ops.dynamic_rescale_l2(x), jsa.scalify(ops.dynamic_rescale_l2)(x)):
        assert (y.scale, value(y).tolist()) == (64, value(x).tolist())


@pytest.mark.parametrize(("norm", "scale"), [("max", 256), ("l1", 16), ("l2", 64)])
def test_each_norm_on_values_and_on_gradients(norm, scale):
    x = seen_as_half([300] + [0] * 14 + [np.inf], 4)
    tree = getattr(ops, f"dynamic_rescale_{norm}")({"x": x, "n": 3})
    assert (tree["x"].scale, tree["n"]) == (scale, 3)
    identity = getattr(ops, f"dynamic_rescale_{norm}_grad")
    y, gradient = jsa.scalify(lambda x: (identity(x), jax.vjp(identity, x)[1](x)[0]))(x)
    assert (y.scale, gradient.scale) == (4, scale)
    np.testing.assert_array_equal(value(gradient), value(x))


@pytest.mark.parametrize("rescale", [*RESCALES, lambda x: ops.rebalance(x, 2.0)])
def test_a_plain_array_is_returned_itself(rescale):
    x = jnp.ones(3)
    assert rescale(x) is rescale({"x": x})["x"] is x
    np.testing.assert_array_equal(jsa.scalify(rescale)(x), x)


def test_zeros_keep_their_scale():
    assert ops.dynamic_rescale_max(seen_as_half([0, 0], 4)).scale == 4


def test_reduce_precision_on_forward():
    x = jsa.as_scaled_array(np.array([17.0, 19.0]), 2)
    y = jsa.scalify(lambda x: ops.reduce_precision_on_forward(x, E4M3))(x)
    assert (y.data.tolist(), y.scale, y.data.dtype) == ([8, 10], 2, jnp.float32)
    plain = jax.jit(jax.value_and_grad(lambda x: 19 * ops.reduce_precision_on_forward(x, E4M3)))
    assert plain(17.0) == (19 * 16, 19)


@pytest.mark.parametrize("on_backward", [ops.reduce_precision_on_backward, ops.cast_on_backward])
def test_rounding_the_gradient(on_backward):
    fn = jax.value_and_grad(lambda x, g: (on_backward(x, E4M3) * g).sum())
    x = jnp.array([17.0, 19.0])
    for factor, args in [(1, (x, x)), (2.0**-40, half((x, x * 2.0**-40)))]:
        y, gradient = jsa.scalify(fn)(*args)
        assert (float(y), value(gradient).tolist()) == (650 * factor, [16 * factor, 20 * factor])


def test_casts_give_matmuls_fp8_operands():
    def loss(w, x):
        y = jnp.matmul(*ops.cast_on_forward((x, w), E4M3), preferred_element_type=jnp.float32)
        return (ops.cast_on_backward(y, E5M2) ** 2).sum()

    w, x = normal(0, 16, 16, scale=1e6), normal(1, 8, 16, scale=1e-9)
    grad = jsa.scalify(jax.grad(loss))
    kinds = [sorted(str(v.aval.dtype) for v in eqn.invars) for eqn in named("dot_general", grad, *half((w, x)))]
    assert kinds == [["float8_e4m3fn"] * 2, ["float8_e4m3fn", "float8_e5m2"]]
    assert error(grad(*half((w, x))), 2 * x.T @ x @ w) < 0.1


def test_set_scaling_and_rebalance():
    x = seen_as_half([1, 2], 2)
    assert ops.set_scaling(x, 1024).data.tolist() == [2.0**-10, 2.0**-9]
    assert ops.rebalance([x], 4)[0].scale == 8
    made = jsa.scalify(lambda x: ops.set_scaling(x, 4.0))(jnp.array([1.0, 2.0]))
    assert (made.data.tolist(), made.scale) == ([0.25, 0.5], 4)


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**30])
def test_a_scale_that_would_lose_the_values_gives_way(scale):
    assert value(ops.set_scaling(seen_as_half([1, 2], 2), scale)).tolist() == [1, 2]


def test_get_data_scale_and_stop_scaling():
    x = seen_as_half([2.0**20, 2.0**21], 2.0**20)
    for get in (ops.get_data_scale, jsa.scalify(ops.get_data_scale)):
        data, scales = get({"x": x, "plain": jnp.ones(1)})
        assert (data["x"].tolist(), scales["x"], scales["plain"]) == ([1, 2], 2.0**20, 1)
    for stop in (ops.stop_scaling, jsa.scalify(ops.stop_scaling)):
        assert stop([x], jnp.float32)[0].tolist() == [2.0**20, 2.0**21]


def test_they_work_under_grad_and_vmap():
    def fn(x):
        data, scale = ops.get_data_scale(ops.rebalance(ops.set_scaling(x, 2.0), 4.0))
        return (data * scale * ops.stop_scaling(ops.dynamic_rescale_l1(x))).sum()

    x = normal(0, 4, 8)
    assert error(jsa.scalify(jax.vmap(jax.grad(fn)))(half(x)), 2 * x) < 2e-3


def test_debug_print_shows_data_and_scale(capsys):
    def loss(x):
        return (ops.debug_print_grad("gradient {}", ops.debug_print("value {}", x)) * x).sum()

    jax.block_until_ready(jsa.scalify(jax.grad(loss))(seen_as_half([4, 8], 4)))
    jax.effects_barrier()
    shown = "ScaledArray(data=[1. 2.], scale=4.0, dtype=float16)"
    assert sorted(capsys.readouterr().out.splitlines()) == [f"gradient {shown}", f"value {shown}"]
