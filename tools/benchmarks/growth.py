"""How costs grow with the size of a program."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_scalify as jsa

from . import model
from .model import Size
from .timing import Row, compile_anew, interleave, peak_bytes, ratio

NAMES = ("FP32", "autocast", "scalify FP16")
LEAVES = 5000


def growth(size: Size, rounds: int) -> Iterator[Row]:
    """One layer against ten, and the batch against ten times the batch."""
    base = replace(size, layers=1)
    sizes = {"base": base, "depth": replace(base, layers=10), "batch": replace(base, batch=10 * base.batch)}
    contenders = {(name, key): each for key in sizes for name, each in model.ours(sizes[key]).items() if name in NAMES}
    compiled: dict[Any, Any] = {}

    def build(key: Any) -> None:
        compiled[key] = compile_anew(contenders[key].step, *contenders[key].args)

    building = interleave({key: partial(build, key) for key in contenders}, max(rounds // 10, 1), warm_up=0)
    times = interleave({key: partial(compiled[key], *each.args) for key, each in contenders.items()}, rounds // 3 + 1)
    for axis in ("depth", "batch"):
        for name in NAMES:
            large, small, target = (name, axis), (name, "base"), "" if name == "FP32" else "FP32's"
            memory = peak_bytes(compiled[large]) / peak_bytes(compiled[small])
            figures = f"{ratio(times[large], times[small])}; {ratio(building[large], building[small])}; {memory:.2f}"
            yield Row(f"Ten times the {axis}, {name}: time; compile time; memory", figures, target)


def tracing(size: Size, rounds: int) -> Iterator[Row]:
    x = jsa.quantize(jnp.ones((8, 8)), jnp.float16)

    def trace(blocks: int) -> None:
        def program(x: jax.Array) -> jax.Array:
            for _ in range(blocks):
                x = x + jax.nn.gelu(x @ x) / 2
            return x

        jax.make_jaxpr(jsa.scalify(program))(x)

    times = interleave({"short": partial(trace, 50), "long": partial(trace, 500)}, rounds // 3 + 1)
    yield Row("Tracing a program ten times as long", ratio(times["long"], times["short"]), "12")


def leaves(size: Size, rounds: int) -> Iterator[Row]:
    """Trace and compile a step on a state of many small arrays, where no kernel is worth anything."""
    optimizer, leaf = optax.adamw(1e-3), jax.ShapeDtypeStruct((16, 16), jnp.float32)
    weights = [leaf] * (LEAVES // 3)

    def train(state: Any) -> Any:
        grads = jax.grad(lambda weights: sum(jnp.sum(w * w) for w in weights))(state[0])
        updates, moments = optimizer.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    steps = {
        "AdamW": (train, (weights, jax.eval_shape(optimizer.init, weights))),
        "a decay of each leaf": (partial(jax.tree.map, lambda x: 0.9 * x + 0.1), [leaf] * LEAVES),
    }
    for name, (step, state) in steps.items():
        stored = jax.eval_shape(partial(jsa.quantize, dtype=jnp.float16), state)
        builds = {"FP32": partial(compile_anew, step, state), "FP16": partial(compile_anew, jsa.scalify(step), stored)}
        times = interleave(dict(builds), max(rounds // 10, 1), warm_up=0)
        figure = f"Trace and compile {LEAVES:,} leaves, {name}: scalify FP16 / FP32"
        yield Row(figure, ratio(times["FP16"], times["FP32"]), "3")
