"""How costs grow with the size of a program."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_scalify as jsa

from . import model
from .model import Size
from .timing import Row, compile_anew, interleave, peak_bytes, ratio

NAMES = ("FP32", "autocast", "scalify FP16")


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
