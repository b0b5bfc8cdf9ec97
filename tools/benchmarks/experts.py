"""The gradients of a layer of experts through `ragged_dot`, as written and under `jsa.ops.fuse`."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_scalify as jsa

from .model import Size
from .timing import Row, compile_anew, interleave, ratio

EXPERTS = 16
PICKS = 4  # experts for each token


def loss(weights: dict[str, jax.Array], x: jax.Array, sizes: jax.Array) -> jax.Array:
    def dot(rows: jax.Array, name: str) -> jax.Array:
        return jax.lax.ragged_dot(rows, weights[name], sizes)

    return jnp.mean(dot(jax.nn.silu(dot(x, "gate")) * dot(x, "up"), "down") ** 2)


def arguments(size: Size) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
    """Weights, rows, and group sizes that are as uneven as a router's early in training."""
    random = np.random.default_rng(0)
    width, hidden, rows = size.width, 2 * size.width, PICKS * size.batch * size.length

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.standard_normal(shape, np.float32))

    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    weights = {name: normal(EXPERTS, k, n) / k**0.5 for name, (k, n) in shapes.items()}
    sizes = random.multinomial(rows, random.dirichlet(np.full(EXPERTS, 2.0)))
    return weights, normal(rows, width), jnp.asarray(sizes, jnp.int32)


def experts(size: Size, rounds: int) -> Iterator[Row]:
    args = arguments(size)
    losses = {"FP32": loss, "fuse": jsa.ops.fuse(loss), "autocast": jsa.fp8.autocast(loss)}
    compiled = {name: compile_anew(jax.grad(fn, (0, 1)), *args) for name, fn in losses.items()}
    times = interleave({name: partial(fn, *args) for name, fn in compiled.items()}, rounds)
    temporaries = {name: fn.memory_analysis().temp_size_in_bytes for name, fn in compiled.items()}
    for name, time_target, memory_target in [("fuse", "0.3", "0.5"), ("autocast", "", "")]:
        figure = f"{EXPERTS} experts, {name} / FP32"
        yield Row(f"Gradients of {figure}", ratio(times[name], times["FP32"]), time_target)
        yield Row(f"Temporaries of {figure}", f"{temporaries[name] / temporaries['FP32']:.2f}", memory_target)
