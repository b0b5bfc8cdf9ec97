"""The training step, and the loop that takes it in several precisions on the same batches."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_scalify as jsa
from jax_scalify.nn._train.board import Board
from jax_scalify.nn._train.corpus import Corpus
from jax_scalify.nn._train.model import GPT, generate, next_token_loss
from jax_scalify.nn._train.settings import Settings
from jax_scalify.typing import Function, PyTree

# The weights, the optimizer's state and, under delayed scaling alone, its history.
State = tuple[GPT, optax.OptState, *tuple[jsa.fp8.History | None, ...]]


def make_optimizer(settings: Settings) -> optax.GradientTransformation:
    return scheduled_adamw(settings.learning_rate, settings.steps)


def scheduled_adamw(peak: float, steps: int) -> optax.GradientTransformation:
    """Stock AdamW after clipping, with a linear warm-up to the rate `peak` and a cosine decay."""
    schedule = optax.warmup_cosine_decay_schedule(
        peak / 100,
        peak,
        warmup_steps=steps // 10,
        decay_steps=steps,
        end_value=peak / 10,
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


def make_step(loss_fn: Function, optimizer: optax.GradientTransformation) -> Function:
    """An ordinary FP32 training step.

    If the state holds a history, the gradient reads and advances it.
    """

    def step(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
        params, moments, *history = state
        gradient = jax.value_and_grad(loss_fn)
        if history:
            (loss, grads), history[0] = jsa.fp8.with_history(gradient)(history[0], params, batch)
        else:
            loss, grads = gradient(params, batch)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments, *history), loss

    return step


class Run:
    """One model as it trains in one precision.

    Its constructor holds all that differs between precisions.
    """

    def __init__(self, precision: str, corpus: Corpus, settings: Settings) -> None:
        self.name = precision.upper()
        self._optimizer = make_optimizer(settings)
        self._narrow = precision != "fp32"
        self._delayed = False
        loss_fn: Function = next_token_loss
        if precision == "fp8":
            loss_fn = jsa.fp8.autocast(next_token_loss, settings.recipe)
            self._delayed = jsa.fp8.Recipe.named(settings.recipe).scaling == "delayed"

        def evaluate(state: State, batch: jax.Array) -> jax.Array:
            params, _, *history = state
            if not history:
                return loss_fn(params, batch)
            loss, _ = jsa.fp8.with_history(loss_fn)(history[0], params, batch)
            return loss

        def first_history(params: GPT, batch: jax.Array) -> jsa.fp8.History:
            _, history = jsa.fp8.with_history(jax.value_and_grad(loss_fn))(None, params, batch)
            return history

        def compiled(fun: Function) -> Function:
            if self._narrow:
                fun = jsa.scalify(fun)
            return jax.jit(fun)

        self._step = compiled(make_step(loss_fn, self._optimizer))
        self._monitored = jax.jit(jsa.ops.monitor(self._step))
        self.board: Board | None = None
        self._loss = compiled(evaluate)
        self._first_history = compiled(first_history)
        self.restart(corpus, settings)

    def restart(self, corpus: Corpus, settings: Settings) -> None:
        """Begin at step 0, from the weights that the seed gives."""
        model = GPT.init(jax.random.key(settings.seed), len(corpus.alphabet), settings)
        moments = self._optimizer.init(model)
        if self._narrow:
            model, moments = jsa.quantize((model, moments), jnp.float16)
        self.state: State = (model, moments)
        if self._delayed:
            history = self._first_history(model, corpus.batch(settings, 0))
            self.state = (model, moments, history)
        self.losses: list[float] = []
        self._seconds: list[float] = []

    def advance(self, batch: np.ndarray) -> None:
        if not self._seconds:
            # Fills jit's cache, so that no step's time includes compilation.
            self._take_step(batch)
        start = time.perf_counter()
        (self.state, loss), numerics = self._take_step(batch)
        self._seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))
        if self.board is not None:
            self.board.note_step(len(self.losses), self.losses[-1], numerics)

    def _take_step(self, batch: np.ndarray) -> tuple[tuple[State, jax.Array], dict[str, jax.Array]]:
        if self.board is None:
            return jax.block_until_ready(self._step(self.state, batch)), {}
        return jax.block_until_ready(self._monitored(self.state, batch))

    @property
    def diverged(self) -> bool:
        return bool(self.losses) and not math.isfinite(self.losses[-1])

    @property
    def step_seconds(self) -> float | None:
        """The median time of a step, or None for a resumed run that had no step left."""
        if not self._seconds:
            return None
        return statistics.median(self._seconds)

    @property
    def state_bytes(self) -> int:
        """The memory of the weights and the optimizer's state, scales included."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))

    def held_out_loss(self, corpus: Corpus, settings: Settings) -> float:
        """The mean loss on held-out text, computed in this run's own precision."""
        return statistics.fmean(
            float(self._loss(self.state, batch)) for batch in corpus.held_out_batches(settings)
        )

    def sample(self, corpus: Corpus, settings: Settings, length: int = 300) -> str:
        """How this run's weights continue the start of the held-out text."""
        prompt = corpus.held_out[: settings.context]
        tokens = generate(jsa.asarray(self.state[0]), jax.random.key(settings.seed), prompt, length)
        return corpus.decode(np.asarray(tokens))

    def report(self, corpus: Corpus, settings: Settings) -> jsa.ops.Report:
        """The numerics of the next step or, if the run diverged, of the step in which it did."""
        run = self
        if self.diverged or not _is_finite(self.state):
            run = self._before_divergence(corpus, settings)
        return jsa.ops.report(self._step)(run.state, corpus.batch(settings, len(run.losses)))

    def _before_divergence(self, corpus: Corpus, settings: Settings) -> "Run":
        """A copy of this run at its last finite state.

        Training is deterministic, so that state is found again and need not be kept.
        """
        replay = copy.copy(self)
        replay.restart(corpus, settings)
        for step in range(len(self.losses)):
            state, loss = self._step(replay.state, corpus.batch(settings, step))
            if not _is_finite((state, loss)):
                break
            replay.state = state
            replay.losses.append(float(loss))
        return replay


def _is_finite(tree: PyTree) -> bool:
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(tree))


def start(precisions: Sequence[str], corpus: Corpus, settings: Settings) -> list[Run]:
    """One run for each precision, all from the same weights."""
    return [Run(precision, corpus, settings) for precision in precisions]


def train(
    runs: Sequence[Run],
    corpus: Corpus,
    settings: Settings,
    stop: int,
    finish_step: Callable[[], None],
) -> Iterator[Run]:
    """Advance the runs in turn up to step `stop`, and yield each after each of its steps.

    A run that diverges stops.
    """
    for step in range(max(len(run.losses) for run in runs), stop):
        active = [run for run in runs if not run.diverged]
        if not active:
            return
        batch = corpus.batch(settings, step)
        for run in active:
            run.advance(batch)
            yield run
        finish_step()
