"""Fine-tune all weights of SmolLM2-135M-Instruct on Python's documentation in four precisions, and print a table."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import smollm

import jax_scalify as jsa
from jax_scalify.nn._train.corpus import Corpus
from jax_scalify.nn._train.loop import make_optimizer, make_step
from jax_scalify.nn._train.settings import Settings
from jax_scalify.nn._train.text import python_documentation

ROWS = {"fp32": "FP32", "fp16": "FP16", "fp8": "FP8", "fp8-moments": "FP8, with 8-bit moments"}
HELD_OUT_BATCHES = 16


def held_out_loss(loss_fn: Callable[..., Any], params: Any, corpus: Corpus, settings: Settings) -> float:
    batches = corpus.held_out_batches(settings)
    evaluate = jax.jit(jsa.scalify(loss_fn))
    return statistics.fmean(float(evaluate(params, x)) for x in batches[:: max(len(batches) // HELD_OUT_BATCHES, 1)])


def train(row: str, loss_fn: Callable[..., Any], params: Any, corpus: Corpus, settings: Settings) -> Any:
    """The state after training. The model and AdamW are the same FP32 code in every row."""
    optimizer = make_optimizer(settings)
    if row == "fp8-moments":
        optimizer = jsa.nn.scaled_optimizer(optimizer, moments="e4m3")
    state = jax.tree.map(jnp.copy, params), optimizer.init(params)
    state = state if row == "fp32" else jsa.quantize(state, jnp.float16)
    step = jax.jit(jsa.scalify(make_step(loss_fn, optimizer)), donate_argnums=0)
    for index in range(settings.steps):
        state, loss = step(state, corpus.batch(settings, index))
        print(f"{row}, step {index}: {float(loss):.4f}", file=sys.stderr)
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=140)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()
    if min(args.steps, args.learning_rate) <= 0:
        parser.error("every number must be positive")
    settings = Settings(steps=args.steps, learning_rate=args.learning_rate, batch_size=2, context=128)
    params, tokens = smollm.load(), smollm.tokenize(python_documentation())
    corpus = Corpus("", tokens[: -len(tokens) // 10], tokens[-len(tokens) // 10 :])

    def plain(model: jsa.nn.Llama, batch: jax.Array) -> jax.Array:
        return jsa.nn.cross_entropy(model(batch[:, :-1]), batch[:, 1:])

    before, gains = held_out_loss(plain, params, corpus, settings), []
    print(f"The held-out loss is {before:.4f} before training.\n")
    print("| Precision | Loss | Share of FP32's gain | Loss in its own precision | Share | State, GB | Minutes |")
    print("|" + " --- |" * 7)
    for row, label in ROWS.items():
        loss_fn, start = jsa.fp8.autocast(plain) if row.startswith("fp8") else plain, time.perf_counter()
        state = train(row, loss_fn, params, corpus, settings)
        minutes, size = (time.perf_counter() - start) / 60, sum(x.nbytes for x in jax.tree.leaves(state))
        losses = [
            held_out_loss(*each, corpus, settings) for each in [(plain, jsa.asarray(state[0])), (loss_fn, state[0])]
        ]
        gains.append(before - losses[0])
        cells = [f"{loss:.4f} | {(before - loss) / gains[0]:.1%}" for loss in losses]
        print(f"| {label} | {' | '.join(cells)} | {size / 1e9:.2f} | {minutes:.1f} |", flush=True)
        del state


if __name__ == "__main__":
    main()
