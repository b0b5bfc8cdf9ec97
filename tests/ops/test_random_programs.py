"""Random programs on inputs from 2^-40 to 2^40, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from jax import lax
from support import error, half, normal, value

import jax_scalify as jsa

MASK = np.tri(8, dtype=bool)
STEPS = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "matmul": jnp.matmul,
    "maximum": jnp.maximum,
    "divide": lambda a, b: a / (abs(b) + abs(b).mean()),
    "where": lambda a, b: jnp.where(MASK, a, b),
    "join": lambda a, b: jnp.concatenate([a, b])[4:12],
    "sum": lambda a, b: a.sum(0) + b,
    "cumsum": lambda a, b: jnp.cumsum(a, 1),
    "transpose": lambda a, b: a.T * -3,
    "sort": lambda a, b: jnp.sort(a),
    "tanh": lambda a, b: jnp.tanh(a),
    "gelu": lambda a, b: jax.nn.gelu(a),
    "sqrt": lambda a, b: jnp.sqrt(abs(a)),
    "norm": lambda a, b: a * lax.rsqrt(jnp.mean(a * a, -1, keepdims=True)),
    "scan": lambda a, b: lax.scan(lambda c, row: (c / 2 + row, c), a[0], b)[1],
    "cond": lambda a, b: lax.cond(a[0, 0] > 0, jnp.add, jnp.multiply, a, b),
    "grad": lambda a, b: jax.grad(lambda a: jnp.square(a @ b).sum())(a),
}
steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 9))


def evaluate(program, inputs, after=lambda i, x: x):
    """Every value of the program. Each step takes the latest one, and an earlier one."""
    values = list(inputs)
    for i, (name, other) in enumerate(program):
        values.append(after(i, STEPS[name](values[-1], values[other % len(values)])))
    return values


@settings(max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(steps, min_size=2, max_size=7), st.tuples(*[st.integers(-40, 40)] * 3))
def test_a_random_program_agrees_with_plain_jax(program, exponents):
    inputs = half([normal(seed, 8, 8, scale=2.0**e) for seed, e in enumerate(exponents)])
    with jax.enable_x64(True):
        exact = [value(x) for x in inputs]
        want = evaluate(program, map(jnp.asarray, exact))
        # Only a program that float32 can hold, and that FP16's rounding does not upset, has one right answer.
        assume(all(2.0**-55 < abs(x).max() < 2.0**55 for x in want))
        rounded = evaluate(program, map(jnp.asarray, exact), lambda i, x: x * (1 + 2.0**-11 * normal(9 + i, 8, 8)))
        assume(error(rounded[-1], want[-1]) < 3e-3)
    got = jax.jit(jsa.scalify(lambda *inputs: evaluate(program, inputs)[-1]))(*inputs)
    assert got.data.dtype == jnp.float16
    assert error(got, want[-1]) < 1e-2
