"""One step, state and list of batches, with all that is needed to run them in different ways."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_scalify.typing import Function, PyTree

from .arrays import FLOAT32_BITS, Storage, float_arrays, in_float32, storages, with_some_wide
from .outline import Outline
from .runs import Record, Run, Runner
from .steps import Step, compiled, narrow_step, unrounded_step
from .tables import Broken, broken_tables
from .verdict import Departure, Judge

# It changes the last bits of each number, and keeps equal numbers equal.
_NUDGE = 1 - 3 * 2.0**-FLOAT32_BITS
_values_of = compiled(float_arrays)


class Trial:
    """The runs of one check.

    Attributes:
        run: That of the step and the state as they were given.
        narrow: The paths of the state's arrays that have fewer bits than float32.
    """

    def __init__(
        self,
        step: Function,
        state: PyTree,
        batches: Sequence[PyTree],
        reference: PyTree,
        tolerance: float,
    ) -> None:
        self.step = step
        self.has_reference = reference is not None
        self._state = state
        self._reference = reference
        self.storages = storages(state)
        self.narrow = [name for name, storage in self.storages.items() if storage.is_narrow]
        self.runner = Runner(unrounded_step(step), batches, len(self.storages))
        self._narrow_step = narrow_step(step)

        outline = Outline(self.runner.unrounded, state, self._originals(), batches[0])
        if not outline.compared:
            raise ValueError(
                "check found nothing to compare: the step returns no float array that depends on "
                "its arguments. Have it return its loss or its logits too."
            )
        self.run = self.runner.run(self._narrow_step, state)
        exact = self.runner.run(self.runner.unrounded, self._wide(self.narrow), exact=False)
        self.judge = Judge(outline, exact, functools.cache(self._twin), tolerance)

    def _originals(self) -> dict[str, jax.Array]:
        """The state's values before they were rounded. They are decoded anew, to save memory."""
        values = _values_of(self._state)
        if self._reference is None:
            return values
        given = _values_of(self._reference)
        for name, x in values.items():
            if name not in given or given[name].shape != x.shape:
                raise ValueError(
                    f"reference has no array of the shape {x.shape} at {name!r}, as the state has. "
                    "Give the whole state, as it was before quantize."
                )
        return {name: given[name] for name in values}

    def _wide(self, original: Collection[str]) -> PyTree:
        """The first state in float32. The `original` arrays have their unquantized values."""
        originals = self._originals()
        values = _values_of(self._state) | {name: originals[name] for name in original}
        return in_float32(self._state, values)

    def _twin(self) -> Run:
        """The unrounded run again, with other last bits in the arrays that it changes."""
        exact = self.judge.reference
        starts = {key: samples[0] for key, samples in exact.start.samples.items()}
        changing = {
            start.tobytes()
            for key, start in starts.items()
            if start.size > 1 and (exact.own.rows(key, exact.steps) != start).any()
        }
        values = self._originals()
        for (_, name), start in starts.items():
            if start.tobytes() in changing:  # which a copy of such an array is too
                values[name] = values[name] * _NUDGE
        return self.runner.run(self.runner.unrounded, in_float32(self._state, values), exact=False)

    def parts_copies(self, wide: Collection[str]) -> bool:
        """Whether a narrow array is a copy of one of the `wide` ones, and there is no reference.

        The two are equal here. They would differ once the user quantizes only one of the originals.
        """
        if self.has_reference:
            return False
        starts = {name: samples[0] for (_, name), samples in self.run.start.samples.items()}
        kept = {x.tobytes() for name, x in starts.items() if name in wide and (x != x[0]).any()}
        others = (name for name in self.narrow if name in starts and name not in wide)
        return any(starts[name].tobytes() in kept for name in others)

    def broken_tables(self) -> list[Broken]:
        if not self.has_reference:
            return []
        values = self._originals(), _values_of(self._state)
        return list(broken_tables(self.judge.outline, *values, self.judge.tolerance))

    def departures(self, run: Run, wide: Collection[str] = ()) -> list[Departure]:
        """How `run` departs, earliest first. The arrays `wide` were not quantized in it."""
        found = self.judge.departures(run)
        if self.has_reference and set(self.narrow) - set(wide):
            exact = self._from_originals
            rounded = self.runner.from_one_state(self._wide(wide), run.steps)
            found += self.judge.between(rounded, exact, run.steps)
        return sorted(found, key=lambda departure: departure.step)

    @functools.cached_property
    def _from_originals(self) -> Record:
        return self.runner.from_one_state(self._wide(self.narrow))

    def state_with(self, wide: Collection[str]) -> PyTree:
        """The first state, with the arrays `wide` left in float32."""
        if not wide:
            return self._state
        return with_some_wide(self._state, self._originals(), wide)

    def real(
        self, wide: Collection[str], step: Step | None = None, steps: int | None = None
    ) -> Run:
        """A run of the narrow step, with the arrays `wide` left in float32."""
        return self.runner.run(step or self._narrow_step, self.state_with(wide), steps)

    def simulated(self, wide: Collection[str], steps: int | None) -> Run:
        """A run of the unrounded step that rounds only its state, but for the arrays `wide`.

        Unlike a real run, it need not be compiled again for other arrays.
        """
        held = {name: self.run.storages[name] for name in self.narrow if name not in wide}
        keys = iter(jax.random.split(jax.random.key(0), len(self.runner.batches)))

        def step(state: PyTree, batch: PyTree) -> tuple[PyTree, tuple]:
            new_state, results = self.runner.unrounded(state, batch)
            old, new, key = _values_of(state), _values_of(new_state), next(keys)
            for index, (name, storage) in enumerate(held.items()):
                new[name] = _stored(old[name], new[name], key, index, storage)
            return in_float32(new_state, new), results

        run = self.runner.run(step, self._wide(wide), steps)
        run.storages = {name: Storage(FLOAT32_BITS, "dtype") for name in run.storages} | held
        return run


@functools.partial(jax.jit, static_argnums=4)
def _stored(
    old: jax.Array, new: jax.Array, key: jax.Array, index: int, storage: Storage
) -> jax.Array:
    """`new` with the bits of its `storage`. Scalify rounds stochastically, and a cast does not."""
    if storage.owner == "dtype":
        return lax.reduce_precision(new, 8, storage.bits)
    if new.size == 1:  # whose scale holds all its bits
        return new
    _, exponent = jnp.frexp(new)
    noise = jax.random.uniform(jax.random.fold_in(key, index), new.shape, minval=-0.5, maxval=0.5)
    noise = jnp.where(new == 0, 0, jnp.ldexp(noise, exponent - 1 - storage.bits))
    return jnp.where(new == old, new, lax.reduce_precision(new + noise, 8, storage.bits))
