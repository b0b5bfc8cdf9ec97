"""The training step, and the loop that takes it in several precisions on the same batches."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_scalify as jsa
from jax_scalify.nn._train.corpus import Corpus
from jax_scalify.nn._train.model import GPT, generate, next_token_loss
from jax_scalify.nn._train.settings import Settings

State = tuple[GPT, optax.OptState]


def make_optimizer(settings: Settings) -> optax.GradientTransformation:
    """Stock AdamW after clipping, with a linear warm-up and a cosine decay."""
    peak = settings.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(
        peak / 100, peak, warmup_steps=settings.steps // 10, decay_steps=settings.steps, end_value=peak / 10
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


def make_step(loss_fn: Callable[..., Any], optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """An ordinary FP32 training step."""

    def step(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
        params, moments = state
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    return step


class Run:
    """One model as it trains in one precision. Its constructor holds all that differs between precisions."""

    def __init__(self, precision: str, model: GPT, optimizer: optax.GradientTransformation) -> None:
        loss_fn = jsa.fp8.autocast(next_token_loss) if precision == "fp8" else next_token_loss
        step = make_step(loss_fn, optimizer)
        state = (model, optimizer.init(model))
        if precision != "fp32":
            state, step, loss_fn = jsa.quantize(state, jnp.float16), jsa.scalify(step), jsa.scalify(loss_fn)
        self.name = precision.upper()
        self.state = state
        self.losses: list[float] = []
        self._seconds: list[float] = []
        self._step, self._loss = jax.jit(step), jax.jit(loss_fn)

    def advance(self, batch: np.ndarray) -> None:
        if not self._seconds:
            # Fills jit's cache, so that no step's time includes compilation.
            jax.block_until_ready(self._step(self.state, batch))
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self._step(self.state, batch))
        self._seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))

    @property
    def diverged(self) -> bool:
        return bool(self.losses) and not math.isfinite(self.losses[-1])

    @property
    def step_seconds(self) -> float:
        return statistics.median(self._seconds)

    @property
    def state_bytes(self) -> int:
        """The memory of the weights and the optimizer's state, scales included."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))

    def held_out_loss(self, corpus: Corpus, settings: Settings) -> float:
        """The mean loss on held-out text, computed in this run's own precision."""
        return statistics.fmean(float(self._loss(self.state[0], batch)) for batch in corpus.held_out_batches(settings))

    def sample(self, corpus: Corpus, settings: Settings, length: int = 300) -> str:
        """How this run's weights continue the start of the held-out text."""
        prompt = corpus.held_out[: settings.context]
        tokens = generate(jsa.asarray(self.state[0]), jax.random.key(settings.seed), prompt, length)
        return corpus.decode(np.asarray(tokens))


def start(precisions: Sequence[str], corpus: Corpus, settings: Settings) -> list[Run]:
    """One run for each precision, all from the same weights."""
    model = GPT.init(jax.random.key(settings.seed), len(corpus.alphabet), settings)
    optimizer = make_optimizer(settings)
    return [Run(precision, model, optimizer) for precision in precisions]


def train(runs: Sequence[Run], corpus: Corpus, settings: Settings) -> Iterator[Run]:
    """Advance the runs in turn, and yield each after each of its steps. A run that diverges stops."""
    for step in range(settings.steps):
        batch = corpus.batch(settings, step)
        for run in runs:
            if not run.diverged:
                run.advance(batch)
                yield run
