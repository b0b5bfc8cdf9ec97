"""What the inputs of one matrix say about it.

The solver lowers a sum over all rows, and would spoil the short rows to fit the long ones. So this
file limits how much a row counts, and how much error a channel may pass on to the others.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify.fp8._compress import solver

_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
_DOUBT = 0.5  # the damping, in typical inputs, that is added when there are as many rows as inputs
_OWN = 1e-3  # of an input's own square, which bounds the condition number
_LONGEST = 16.0  # a row counts for no more than one of this many times the median length
_LOUD = 64.0  # a square of this many times that of the typical channel is loud
_OFTEN = 1 / 16  # a channel is loud if its entries are in this share of the rows
_LOUDEST = 16.0  # a channel passes on no more error than one as large as this many typical rows
_CHANCE = 2.0  # a squared correlation of up to this over the number of rows may be chance
_WIDEST_KEPT = 4096  # wider statistics take too much memory to be kept for the next matrix


class Statistics:
    """Sums over the rows Y that meet a matrix, and over their distance from the original rows X.

    Attributes:
        is_reusable: Whether they serve another matrix after `factor`.
    """

    def __init__(self, width: int) -> None:
        self.is_reusable = width <= _WIDEST_KEPT
        self._hessian = jnp.zeros((width, width), jnp.float32)
        self._cross: jax.Array | None = None
        self._unit = np.float32(np.finfo(np.float32).tiny)
        self._sum_of_shares = 0.0
        self._sum_of_squared_shares = 0.0
        self._factored: tuple[tuple[bytes, float], jax.Array] | None = None

    def add(self, rows: jax.Array, original: jax.Array | None = None) -> None:
        """Add rows, and maybe the same in the `original` model. Rows of zeros do not count."""
        self._unit, kept, rows, shares, drift = _weighed(self._unit, rows, original)
        self._hessian = _added(self._hessian, kept, rows, shares, rows).block_until_ready()
        if drift is not None and self._cross is None:
            self._cross = jnp.zeros_like(self._hessian)
        if self._cross is not None:
            self._cross = _added(self._cross, kept, rows, shares, drift).block_until_ready()
        on_host = np.asarray(shares, np.float64)
        self._sum_of_shares += on_host.sum()
        self._sum_of_squared_shares += np.square(on_host).sum()

    def importance(self) -> np.ndarray:
        """The mean square of each input, up to a factor. It is not finite if an input was not."""
        return np.diagonal(np.asarray(self._hessian)).copy()

    def factor(self, w: np.ndarray, order: np.ndarray, damping: float) -> solver.Factor:
        """The solver's factor for the matrix `w`, with its rows in that `order`."""
        squares = self.importance()
        typical = float(np.median(squares[squares > 0])) if squares.any() else 1.0
        trust = self._trust(squares, typical)
        pull = None
        if self._cross is not None:
            pull = solver.pull(self._cross, trust, w, order).block_until_ready()
        if not self.is_reusable:
            self._cross = None

        key = order.tobytes(), damping
        if self._factored is not None and self._factored[0] == key:
            return solver.factor(self._factored[1], pull)
        self._factored = None
        # An input that was silent here may speak later, so none counts for much less than the
        # typical one. Correlations from few rows are mostly noise, which feedback would fit.
        doubt = _DOUBT * len(squares) / self._count()
        added = damping * typical + doubt * np.minimum(squares, typical) + squares * _OWN
        norms = np.sqrt(squares + added).astype(np.float32)
        unit = solver.correlations(self._hessian, trust / norms, order).block_until_ready()
        if not self.is_reusable:
            del self._hessian
        lower = solver.cholesky(unit, norms, order)
        if self.is_reusable:
            self._factored = key, lower
        return solver.factor(lower, pull)

    def _count(self) -> float:
        """How many rows of equal weight would tell as much as these do."""
        if not self._sum_of_squared_shares:
            return 1.0
        return self._sum_of_shares**2 / self._sum_of_squared_shares

    def _trust(self, squares: np.ndarray, typical: float) -> np.ndarray:
        """The factor on each channel's correlations with the others, which is 1 unless it is loud.

        To make up for the error of a channel that is 1000 times as large, the others need errors
        that are 1000 times their correlation with it. Rows without that channel would bear those.
        """
        trust = np.ones_like(squares)
        hessian = np.asarray(self._hessian)
        is_quiet = (squares > 0) & (squares <= _LOUD * typical)
        for channel in np.flatnonzero(squares > _LOUD * typical):
            norms = np.sqrt(np.float64(squares[channel]) * squares[is_quiet].astype(np.float64))
            found = np.square(hessian[channel, is_quiet] / norms).mean()
            by_chance = _CHANCE / self._count()
            beyond_chance = 1 - by_chance / max(found, by_chance)
            quietness = typical / squares[channel]
            harmless = np.sqrt(_LOUD * quietness)
            most = np.sqrt(_LOUDEST * len(squares) * quietness)
            trust[channel] = min(max(beyond_chance, harmless), most)
        return trust


@jax.jit
def _weighed(
    unit: jax.Array, rows: jax.Array, original: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array | None]:
    """The new unit, the factor on the old sums, and the rows, their shares and their drift."""
    # In units of the largest input so far, squares neither overflow nor vanish.
    new = jnp.maximum(unit, jnp.abs(rows).max())
    rows = rows / new
    drift = None
    if original is not None:
        drift = original / new - rows
        # A row that is far from the original one belongs to another token, which a sort or a router
        # put in its place.
        is_same = jnp.square(drift).sum(1) < jnp.square(rows).sum(1)
        drift = jnp.where(is_same[:, None], drift, 0)
    return new, jnp.square(unit / new), rows, _shares(jnp.square(rows)), drift


def _shares(squares: jax.Array) -> jax.Array:
    """How much each row counts, from 0 to 1, given the squares of its entries."""
    lengths = squares.sum(1)
    count = jnp.maximum((lengths > 0).sum(), 1)

    def shortened_to(most: jax.Array) -> jax.Array:
        return jnp.where(lengths > most, most / lengths, lengths > 0)

    # A few rows, such as a language model's first token, can be a thousand times as long as the
    # rest. A norm will shrink their errors with them.
    longest = _LONGEST**2 * _positive_median(lengths)
    typical = _positive_median((squares * shortened_to(longest)[:, None]).sum(0) / count)
    # Channels that are often huge lengthen the median too. They may add as much to a row as its
    # other channels hold, so that rows with and without them count alike.
    is_loud = (squares > _LOUD * typical).sum(0) > _OFTEN * count
    quiet = jnp.where(is_loud, 0, squares).sum(1)
    counted = jnp.minimum(lengths, 2 * jnp.maximum(quiet, typical * squares.shape[1]))
    return shortened_to(jnp.minimum(counted, _LONGEST**2 * _positive_median(counted)))


def _positive_median(x: jax.Array) -> jax.Array:
    """The median of the entries above zero, or zero if there are none."""
    return jnp.sort(x)[len(x) - 1 - (x > 0).sum() // 2]


@partial(jax.jit, donate_argnums=0)
def _added(
    total: jax.Array, kept: jax.Array, rows: jax.Array, shares: jax.Array, other: jax.Array | None
) -> jax.Array:
    if other is None:
        return total * kept
    return total * kept + _matmul((rows * shares[:, None]).T, other)
