"""`with_history`: a step whose questions are answered from a `History`."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import internal
from jax_scalify.fp8._delayed.entries import NEVER_IDLE, Question, find_questions
from jax_scalify.fp8._delayed.history import Entry, History, layout, with_shapes
from jax_scalify.fp8._program.layers import scans_over
from jax_scalify.fp8._program.peaks import batch_peak, no_history, peak_unless
from jax_scalify.ops.internal import (
    CUSTOM_DERIVATIVES,
    Address,
    Edits,
    Node,
    Program,
    Step,
    call_as_program,
    enclosing_equations,
    on_plain_arrays,
)
from jax_scalify.typing import Function, Operand, PyTree

# How many products in a row an expert may have, for all to be found idle.
_DEEPEST_EXPERT = 4
# Stands for the bits of a peak in a row that no question has reached.
_UNASKED = -1


def with_history(fun: Function) -> Callable[..., tuple[PyTree, History]]:
    """Give the delayed scaling inside a function its state.

    Each call is one step of the history. It enters, for each operand, the largest magnitude of all
    that operand's uses.

    Args:
        fun: The whole step, with its `jax.grad` inside if it has one. It uses `autocast` or
            `dot_general` with the recipe "delayed".

    Returns:
        A function `(history, *args, **kwargs) -> (result, history)`. Pass None as the first
        history. That call measures its operands, as current scaling does.

    Raises:
        ValueError: In a call, if the history comes from another model.

    Examples:
        >>> layer = jsa.fp8.autocast(lambda params, x: x @ params["w"], "delayed")
        >>> step = jax.jit(jsa.fp8.with_history(layer))
        >>> params, x = {"w": jnp.eye(4)}, jnp.ones((2, 4))
        >>> y, history = step(None, params, x)
        >>> y, history = step(history, params, x)
        >>> history.names
        ('w:input', 'w:weight')
    """
    if not callable(fun):
        raise TypeError(
            f"with_history takes a function, not {fun!r}. Call it as "
            "with_history(fun)(history, *args)."
        )

    @functools.wraps(fun, updated=())
    def stateful(
        history: History | None, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[PyTree, History]:
        if history is not None:
            _check_history(history)
        return on_plain_arrays(_call, history, fun, args, kwargs)

    return stateful


def _check_history(history: object) -> None:
    if not isinstance(history, History):
        raise TypeError(
            "The first argument must be the History that the last call returned, or None at first, "
            f"got a {type(history).__name__}. Call it as: result, history = "
            "with_history(fun)(history, *args)."
        )
    if history.bits.dtype != jnp.int32:
        raise TypeError(
            f"This History holds {history.bits.dtype}, not int32. Keep it out of casts and "
            "optimizers."
        )


def _call(
    history: History | None, fun: Function, args: tuple, kwargs: dict[str, PyTree]
) -> tuple[PyTree, History]:
    histories = []

    def run(program: Program) -> PyTree:
        result, updated = _step(history, program)
        histories.append(updated)
        return result

    return call_as_program(run, fun, args, kwargs), histories[0]


def _step(history: History | None, program: Program) -> tuple[PyTree, History]:
    """The result of a program whose questions `history` answers, and the next history."""
    questions = find_questions(program)
    old_names: Sequence[str] = ()
    if history is not None:
        old_names = history.names
        _check_entries(old_names, questions)
    steps = max((node.eqn.params["length"] for node in questions), default=1)
    history = with_shapes(history, {each.name: each.shape for each in questions.values()}, steps)
    if not questions:
        return program.run(Edits()), history

    entries = layout(history)
    past = history.bits
    answers = _Answers(entries, old_names, lax.bitcast_convert_type(past.max(axis=1), jnp.float32))
    result = program.run(answers.edits(questions))
    newest = _batch_max(answers.finish())
    is_idle = _idle_rows(newest <= 0, questions.values(), entries)
    shifted = jnp.concatenate([newest[:, None], past[:, :-1]], axis=1)
    bits = jnp.where(is_idle[:, None], past, shifted)
    return result, History(bits, history.names, history.shapes)


def _check_entries(names: Sequence[str], questions: Mapping[Node, Question]) -> None:
    # Experts may join a history, since a release that stored it may have left them wide.
    needed = {question.name for node, question in questions.items() if not node.shape}
    missing = sorted(needed - set(names))
    if missing:
        raise ValueError(
            f"This History has no entry for {', '.join(missing[:3])}: it comes from another model, "
            "or from a call without gradients. Pass None to start one for this function."
        )


class _Answers:
    """Answers the questions of one step, and collects the peaks of their operands in a Ref.

    Args:
        entries: The layout of the history.
        old_names: The entries that have a past. The others are measured.
        remembered: The largest magnitude in each row of the history.
    """

    def __init__(
        self, entries: dict[str, Entry], old_names: Sequence[str], remembered: jax.Array
    ) -> None:
        self._entries = entries
        self._old_names = old_names
        self._start(remembered)

    def _start(self, remembered: jax.Array) -> None:
        self._remembered = remembered
        self._seen = jax.new_ref(jnp.full(len(remembered), _UNASKED, jnp.int32))

    def finish(self) -> jax.Array:
        """The bits of each row's peak in this step, or `_UNASKED`."""
        return jax.freeze(self._seen)

    def edits(self, questions: Mapping[Node, Question]) -> Edits:
        edits = Edits()
        for node, question in questions.items():
            edits.at[node.place.address] = functools.partial(self._answer, node, question)
            edits.counted |= scans_over(question.layers, node)
            for address, eqn in enclosing_equations(node):
                if eqn.primitive.name in CUSTOM_DERIVATIVES:
                    edits.at[address] = _inline
                elif eqn.primitive.name == "shard_map":
                    edits.at[address] = self._run_shards
        return edits

    def _answer(self, node: Node, question: Question, step: Step) -> list[jax.Array]:
        x, _, *experts = step.arrays
        rows = self._entries[question.name].rows
        peak = _present_peak(x, experts)
        bits = lax.bitcast_convert_type(peak, jnp.int32)
        if question.shape:
            is_own = _own_layers(node, question, step.passes)
            count = math.prod(question.shape[len(question.layers) :])
            if bits.size != count:
                bits = bits.max()
            bits = jnp.where(is_own, jnp.broadcast_to(bits, count), _UNASKED).ravel()
            past = jnp.where(is_own, self._remembered[rows].reshape(-1, count), 0).max(0)
            if past.shape != peak.shape:
                past = past.max()
        else:
            bits = bits.max()
            past = self._remembered[rows.start]
        self._seen[rows] = jnp.maximum(self._seen[rows], bits)

        if question.name in self._old_names:
            # What has only been zero or idle is measured. The cast of anything else need not wait
            # for `peak`.
            if not experts:
                peak = peak_unless(internal.unscaled(x, for_product=True), past > 0)
            peak = jnp.where(past > 0, past, peak)
        varying = internal.compat.varying_axes(x) - internal.compat.varying_axes(peak)
        if varying:
            peak = lax.pcast(peak, tuple(sorted(varying, key=str)), to="varying")
        return [peak]

    def _run_shards(self, step: Step) -> list[Operand]:
        """A `shard_map` cannot close over a Ref, so its shards collect their peaks in their own."""
        outer = self._remembered, self._seen

        def body(
            shared: tuple[jax.Array, Mapping[Address, jax.Array]], *shards: jax.Array
        ) -> tuple[tuple[Operand, ...], jax.Array]:
            remembered, passes = shared
            self._start(remembered)
            results = step.run_body(step.eqn.params["jaxpr"], shards, passes)
            return tuple(results), self.finish()

        options = internal.compat.shard_map_options(step.eqn.params)
        options["in_specs"] = (jax.P(), *options["in_specs"])
        options["out_specs"] = (options["out_specs"], jax.P())
        mapped = jax.shard_map(body, **options)
        results, peaks = mapped((self._remembered, step.passes), *step.arrays)
        self._remembered, self._seen = outer
        self._seen[...] = jnp.maximum(self._seen[...], peaks)
        return list(results)


def _present_peak(x: jax.Array, experts: Sequence[jax.Array]) -> jax.Array:
    """The peak of `x`, or those of its `experts`, over all examples of a `vmap` and all shards."""
    if experts:
        own = lax.stop_gradient(internal.unscaled(experts[0]))
        peak = lax.stop_gradient(_batch_max(own))
    else:
        peak = batch_peak(internal.unscaled(x, for_product=True))
    shards = jax.sharding.get_abstract_mesh().manual_axes
    if shards:
        return lax.pmax(peak, shards)
    return peak


def _own_layers(node: Node, question: Question, passes: Mapping[Address, jax.Array]) -> jax.Array:
    """A column that marks, among all layers of a question's entry, those that are running."""
    mask = jnp.ones((), bool)
    for layers, total in zip(question.layers, question.shape, strict=False):
        if layers is None:
            own = jnp.ones(total, bool)
        else:
            own = jnp.arange(total) == layers.running(node, passes)
        mask = mask[..., None] & own
    return mask.reshape(-1, 1)


def _inline(step: Step) -> list[Operand]:
    """Run a call without its custom derivative, inside which JAX cannot write to a Ref.

    The derivative has done its work by now, and one from outside `with_history` is refused.
    """
    args = [_without_derivative(x) for x in step.arrays]
    return step.run_body(step.eqn.params["call_jaxpr"], args)


@jax.custom_jvp
def _without_derivative(x: jax.Array) -> jax.Array:
    return x


_without_derivative.defjvp(no_history)


@jax.custom_batching.custom_vmap
def _batch_max(x: jax.Array) -> jax.Array:
    """`x`, or under `vmap` its maximum over the batch."""
    return x


@_batch_max.def_vmap
def _batch_max_rule(_: int, is_batched: list[bool], x: jax.Array) -> tuple[jax.Array, bool]:
    if is_batched[0]:
        x = x.max(0)
    return _batch_max(x), False


def _idle_rows(
    is_empty: jax.Array, questions: Iterable[Question], entries: dict[str, Entry]
) -> jax.Array:
    """The rows that keep their history, since this step says nothing about them.

    They are those that were not reached or were all zeros, and the inputs that come from such
    inputs alone.
    """
    pairs = _fed_and_feeding_rows(questions, entries)
    if not pairs:
        return is_empty
    fed, feeding = np.array(pairs).T
    is_fed = np.isin(np.arange(len(is_empty)), fed)
    is_idle = is_empty
    for _ in range(_DEEPEST_EXPERT - 1):
        all_feeders_idle = jnp.ones_like(is_idle).at[fed].min(is_idle[feeding])
        is_idle = is_empty | (is_fed & all_feeders_idle)
    return is_idle


def _fed_and_feeding_rows(
    questions: Iterable[Question], entries: dict[str, Entry]
) -> list[tuple[int, int]]:
    """Each row of an input, paired with the row of the same layer and expert in each feeder."""
    feeders: dict[str, set[str]] = {}
    for question in questions:
        feeders.setdefault(question.name, set()).update(question.feeders or NEVER_IDLE)
    pairs = []
    for name, own in feeders.items():
        rows, shape = entries[name]
        if not all(feeder in entries and entries[feeder].shape == shape for feeder in own):
            continue
        for feeder in sorted(own):
            offset = entries[feeder].rows.start - rows.start
            pairs += [(row, row + offset) for row in range(rows.start, rows.stop)]
    return pairs
