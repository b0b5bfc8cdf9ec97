"""Compress SmolLM2-135M-Instruct to 4 bits by plain rounding, by `compress` and by Qwix's GPTQ, and print a table."""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import smollm

import jax_scalify as jsa
from jax_scalify.nn import Llama
from jax_scalify.nn._llama.architecture import FUSED
from jax_scalify.nn._llama.blocks import arrays_of, with_linears
from jax_scalify.nn._train.text import python_documentation

BLOCKS = {"int4": 128, "nvfp4": 16, "mxfp4": 32, "nf4": 64}
BATCH, LENGTH = 4, 256


def windows(tokens: np.ndarray, count: int) -> list[np.ndarray]:
    """Batches of about `count` tokens in all, in windows that are spread evenly over `tokens`."""
    starts = np.linspace(0, len(tokens) - LENGTH, max(count // (BATCH * LENGTH), 1) * BATCH).astype(int)
    return list(tokens[starts[:, None] + np.arange(LENGTH)].reshape(-1, BATCH, LENGTH))


def forward(model: Llama, tokens: jax.Array) -> jax.Array:
    return model(tokens)


def rounded(model: Llama, name: str) -> Llama:
    return jsa.quantize(model, name, block_shape=(BLOCKS[name], 1), include="stacks", exclude="*norm")


@dataclass(frozen=True, eq=False)
class _Watched(jsa.nn.Linear):
    """A dense layer that notes the Gram matrix of its input."""

    note: Callable[[jax.Array], None] = field(kw_only=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        self.note(jnp.einsum("bti,btj->ij", x, x))
        return x @ self.weight


@jax.jit
def grams(model: Llama, tokens: jax.Array) -> dict[str, jax.Array]:
    """For each key of `FUSED`, the Gram matrix of the input that its layers share, in each block."""

    def layer(x: jax.Array, block: jsa.nn.TransformerBlock) -> tuple[jax.Array, dict[str, jax.Array]]:
        found: dict[str, jax.Array] = {}
        y = with_linears(block, lambda name, own: _Watched(own.weight, note=partial(found.__setitem__, name)))(x)
        return y, {key: found[names[0]] for key, names in FUSED.items()}

    return jax.lax.scan(layer, model.embedding(tokens), model.stacks[0])[1]


def by_qwix(model: Llama, batches: list[np.ndarray]) -> Llama:
    """Qwix's GPTQ at its defaults, on statistics from the FP32 model as its own calibration gathers them."""
    from qwix._src.core import qarray
    from qwix.contrib import gptq_core

    size, (stack,) = BLOCKS["int4"], model.stacks
    how = qarray.HowToQuantize(qtype=jnp.int4, channelwise_axes=[0], tiled_axes={1: size})

    def solve(w: jax.Array, hessian: jax.Array) -> jax.Array:
        # Qwix wants whole groups. Zero weights on uncorrelated inputs of the mean size change none of the others.
        length, extra = len(hessian), -len(hessian) % size
        hessian = jax.scipy.linalg.block_diag(hessian, jnp.eye(extra) * jnp.diag(hessian).mean())
        found, _ = gptq_core.quantize_weight(jnp.pad(w.T, ((0, 0), (0, extra))), hessian, how)
        return qarray.dequantize(found)[:, :length].T

    totals = grams(model, batches[0])
    for batch in batches[1:]:
        totals = jax.tree.map(jnp.add, totals, grams(model, batch))
    weights: dict[str, jax.Array] = {}
    for key, names in FUSED.items():
        print(f"Qwix: {key}", file=sys.stderr)
        parts = [arrays_of(stack)[f"{name}.weight"] for name in names]
        found = jax.vmap(solve)(jnp.concatenate(parts, -1), totals[key])
        ends = np.cumsum([part.shape[-1] for part in parts])
        weights |= dict(zip(names, jnp.split(found, ends[:-1], -1), strict=True))
    return replace(model, stacks=(with_linears(stack, lambda name, _: jsa.nn.Linear(weights[name])),))


class Judge:
    """Compares the predictions of other weights with FP32's."""

    def __init__(self, model: Llama, batches: list[np.ndarray]) -> None:
        self._predict = jax.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens)))
        self._batches, self._exact = batches, [self._predict(model, batch) for batch in batches]

    def __call__(self, params: Any = None) -> tuple[float, float]:
        """The mean KL divergence from FP32 in nats, and the perplexity. Without `params`, they are FP32's own."""
        plain, scores = jsa.asarray(params), []
        for batch, exact in zip(self._batches, self._exact, strict=True):
            scores.append(_scores(exact, exact if params is None else self._predict(plain, batch), batch))
        divergence, loss = np.mean(scores, 0)
        return float(divergence), float(np.exp(loss))


@jax.jit
def _scores(exact: jax.Array, found: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss = -jnp.take_along_axis(found[:, :-1], tokens[:, 1:, None], -1).mean()
    return (jnp.exp(exact) * (exact - found)).sum(-1).mean(), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=BLOCKS, default=["int4", "nvfp4", "mxfp4"])
    parser.add_argument("--tokens", type=int, default=8192, help="for calibration")
    parser.add_argument("--held-out", type=int, default=4096, help="tokens for the comparison")
    parser.add_argument("--no-qwix", action="store_true", help="leave out Qwix, which must otherwise be installed")
    args = parser.parse_args()
    if min(args.tokens, args.held_out) <= 0:
        parser.error("every number must be positive")
    model, tokens = smollm.load(), smollm.tokenize(python_documentation())
    batches = windows(tokens[: -len(tokens) // 10], args.tokens)
    judge = Judge(model, windows(tokens[-len(tokens) // 10 :], args.held_out))

    def methods(name: str) -> Iterator[tuple[str, Any]]:
        yield "`quantize`", rounded(model, name)
        yield "`compress`", jsa.fp8.compress(forward, model, batches, name)
        if name == "int4" and not args.no_qwix:
            yield "Qwix's GPTQ", by_qwix(model, batches)

    print("| Format | Method | KL divergence | Share of plain rounding's | Perplexity |\n|" + " --- |" * 5)
    print(f"| FP32 | | 0 | | {judge()[1]:.2f} |", flush=True)
    for name in args.formats:
        plain = None
        for method, weights in methods(name):
            divergence, perplexity = judge(weights)
            plain = plain or divergence
            cells = name.upper(), method, f"{divergence:.4f}", f"{divergence / plain:.2f}", f"{perplexity:.2f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
