"""The gradients of causal attention, fused and as written."""

from collections.abc import Iterator
from functools import partial

import jax

import jax_scalify as jsa

from .model import Size
from .timing import Row, interleave, ratio

HEADS, DEPTH = 8, 64
TARGETS = {2048: "0.7; 0.25", 4096: "0.6; 0.1"}


def loss(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return (jax.nn.dot_product_attention(q, k, v, is_causal=True) ** 2).mean()


def attention(size: Size, rounds: int) -> Iterator[Row]:
    """One sequence in float32, at lengths from the shortest that is fused."""
    for length in (256, 1024, 2048, 4096):
        args = jax.random.normal(jax.random.key(0), (3, 1, length, HEADS, DEPTH))
        losses = {"plain": loss, "fused": jsa.ops.fuse(loss)}
        compiled = {name: jax.jit(jax.grad(fn, (0, 1, 2))).lower(*args).compile() for name, fn in losses.items()}
        times = interleave({name: partial(step, *args) for name, step in compiled.items()}, rounds // 3 + 1)
        temporaries = {name: step.memory_analysis().temp_size_in_bytes for name, step in compiled.items()}
        yield Row(
            f"Causal attention over {length:,} tokens, fused / plain: time; temporaries",
            f"{ratio(times['fused'], times['plain'])}; {temporaries['fused'] / temporaries['plain']:.2f}",
            TARGETS.get(length, ""),
        )
