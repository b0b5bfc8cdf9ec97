"""`compress`, from its arguments to its result."""

import math
import numbers
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_scalify import internal
from jax_scalify.fp8._compress.grids import Grid, format_name, plain_layout
from jax_scalify.fp8._compress.liveness import live_rows
from jax_scalify.fp8._compress.model import Model
from jax_scalify.fp8._compress.passes import Passes
from jax_scalify.fp8._compress.survey import NAMES_IN_A_MESSAGE, Plan, siblings, survey
from jax_scalify.fp8._compress.weight import Weight
from jax_scalify.fp8._matmul.operand_format import ROW, WHOLE
from jax_scalify.fp8._operation import Selector, checked_selectors
from jax_scalify.fp8._program.batches import checked_batches
from jax_scalify.fp8._recipe import Tile, checked_tile
from jax_scalify.typing import Function, PyTree

_NAMED_BLOCKS = {"tensor": WHOLE, "channel": ROW}
_LINES_IN_A_LOG = 10
_CLEAR_LINE = "\r\x1b[K"


def compress(
    forward: Function,
    params: PyTree,
    batches: Iterable[PyTree],
    format: DTypeLike,
    *,
    block: Literal["tensor", "channel"] | int | Tile | None = None,
    include: Selector | Sequence[Selector] | None = None,
    exclude: Selector | Sequence[Selector] = (),
    damping: float = 0.02,
    original_batches: Iterable[PyTree] | None = None,
    progress: bool = True,
) -> PyTree:
    """Store a model's weights in a narrow format, with the least error on some data.

    It finds the weights of matmuls and convolutions in the traced `forward(params, batch)`, and
    lays their blocks along the axis that is summed. Layer by layer, it searches for scales and
    rounds with GPTQ's error feedback. Rows that do not reach the result, such as masked padding,
    do not count. Embeddings, a tied head, norms, biases and routers are returned as they are.

    Args:
        forward: Any function that JAX can trace.
        params: A pytree, such as a dict or a Flax or Equinox module. It is not changed.
        batches: A list or an iterator of second arguments for `forward`. Their shapes may differ.
        format: "int4", "nf4", "nvfp4", "int8", an MX format, an FP8 format, or llama.cpp's
            "q4_0", "iq4_nl" or "q8_0".
        block: What shares a scale: a whole matrix, "tensor"; an output "channel"; so many entries
            along the summed axis; or a tile of so many across that axis by so many along it. By
            default the format decides, as in `quantize`.
        include: If given, only weights that match are compressed. Selectors are those of a
            `Recipe`. One that matches nothing but an embedding or a router has that compressed too.
        exclude: Weights that match are left as they are.
        damping: How much the error of the weights themselves counts, beside that of their products.
        original_batches: For a model that is compressed a part at a time, so that `batches` come
            from parts that are compressed already: what the original parts give in their place.
            This part then makes up for some of their error.
        progress: Whether to report on stderr the progress, and what was left alone and why.

    Returns:
        A pytree with the structure of `params`, in which the compressed weights are ScaledArrays.
        It runs under `scalify(forward)`.

    Raises:
        ValueError: If there is no data or no weight to compress, or if a weight or an input of a
            product is not finite.

    Examples:
        >>> def forward(params, x):
        ...     return x @ params["w"] + params["b"]
        >>> params = {"w": jnp.eye(4), "b": jnp.zeros(4)}
        >>> small = jsa.fp8.compress(forward, params, [jnp.eye(4)], "int8", progress=False)
        >>> small["w"].data.dtype, small["b"].dtype
        (dtype('int8'), dtype('float32'))
    """
    name = format_name(format)
    tile = _checked_block(block)
    included = None if include is None else checked_selectors("include", include)
    excluded = () if exclude is None else checked_selectors("exclude", exclude)
    if not isinstance(damping, numbers.Real) or not 0 < damping < np.inf:
        raise ValueError(f"damping must be a positive number, such as 0.02, got {damping!r}.")
    batches = list(checked_batches("compress", forward, params, batches))
    originals = _checked_originals(batches, original_batches)
    model = Model(forward, params)
    plans, left_alone = survey(model, batches, included, excluded)
    live = live_rows(model, originals, plans)
    internal.trim_heap(sum(model.leaves[leaf].size for leaf in plans))
    weights = _weights(model, plans, name, tile, float(damping))

    shown = _Progress(model, sum(model.leaves[leaf].size for leaf in plans), progress)
    passes = Passes(model, batches, originals, live, weights, shown.add)
    shared = {leaf for leaf, plan in plans.items() if plan.is_shared}
    used_once = plans.keys() - shared
    try:
        if shared:
            passes.all_at_once(shared)
        if used_once:
            passes.in_order(used_once)
    finally:
        shown.clear()

    results = {leaf: weight.result() for leaf, weight in weights.items()}
    before = sum(model.leaves[leaf].nbytes for leaf in plans) / 1e6
    after = sum(result.nbytes for result in results.values()) / 1e6
    shown.say(
        f"compress: 100%, {len(plans)} arrays in {name}, from {before:.3g} MB to {after:.3g} MB\n"
    )
    shown.say(_left_alone(model, left_alone))
    return model.with_leaves(results)


def _left_alone(model: Model, reasons: dict[int, str]) -> str:
    """A line for each reason, with the size and the names of its arrays."""
    leaves_by_reason = defaultdict(list)
    for leaf, reason in reasons.items():
        leaves_by_reason[reason].append(leaf)
    lines = []
    for reason, leaves in leaves_by_reason.items():
        names = ", ".join(model.name(leaf) for leaf in leaves[:NAMES_IN_A_MESSAGE])
        if len(leaves) > NAMES_IN_A_MESSAGE:
            names += f" and {len(leaves) - NAMES_IN_A_MESSAGE} more"
        size = sum(model.leaves[leaf].nbytes for leaf in leaves) / 1e6
        lines.append(f"compress: left alone, {size:.3g} MB ({reason}): {names}\n")
    return "".join(lines)


def _checked_originals(batches: list[PyTree], given: Iterable[PyTree] | None) -> list[PyTree]:
    if given is None:
        return batches
    originals = list(given)
    if jax.tree.map(np.shape, originals) != jax.tree.map(np.shape, batches):
        raise ValueError(
            "original_batches must have the structure and the shapes of batches. Give one for each "
            "batch, in the same order."
        )
    return originals


def _weights(
    model: Model, plans: dict[int, Plan], name: str, tile: Tile | None, damping: float
) -> dict[int, Weight]:
    """Each planned parameter, ready to be rounded to the format of that `name`."""
    grid = Grid.of(name)
    if tile is None and grid.block is not None:
        tile = 1, grid.block
    peaks = {leaf: _peak(model, leaf) for leaf in plans}
    groups = siblings(plans)
    weights = {}
    for leaf, plan in plans.items():
        x = np.asarray(model.leaves[leaf])
        layout = plain_layout(name, x.shape, x.dtype, _block_shape(tile, plan, x.shape))
        # Engines fuse the weights that read one activation, as q, k and v do, under one outer
        # scale.
        outer = grid.outer_scale(max(peaks[sibling] for sibling in groups[leaf]))
        own_damping = damping
        if plan.has_other_readers:
            # Error feedback enlarges the error of the entries themselves, which those readers see.
            own_damping += 1
        weights[leaf] = Weight(x, layout, grid, outer, own_damping)
    return weights


def _checked_block(block: object) -> Tile | None:
    if isinstance(block, str):
        if block not in _NAMED_BLOCKS:
            raise ValueError(
                f"Unknown block {block!r}. Use 'tensor', 'channel', a length such as 64, or a tile "
                "(128, 128)."
            )
        return _NAMED_BLOCKS[block]
    if isinstance(block, numbers.Integral):
        block = 1, block
    return checked_tile("block", block)


def _block_shape(tile: Tile | None, plan: Plan, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The blocks of a parameter, which run along its longest summed axis.

    Each layer of a stack and each expert has its own. The block of a kernel with few input
    channels also takes in whole spatial axes, as far as they fit.
    """
    is_one_matrix = len(plan.summed + plan.free) == len(shape)
    if tile is None or (tile == WHOLE and is_one_matrix):
        return None
    blocks = [1] * len(shape)
    for axes, length in zip((plan.free, plan.summed), tile, strict=True):
        by_length = sorted(axes, key=lambda axis: shape[axis])
        for axis in by_length if length < 0 else by_length[-1:]:
            blocks[axis] = length
    if plan.is_kernel:
        by_length = sorted(plan.summed, key=lambda axis: shape[axis])
        for count in range(2, len(by_length) + 1):
            if math.prod(shape[axis] for axis in by_length[-count:]) <= tile[1]:
                blocks[by_length[-count]] = -1
    return tuple(blocks)


def _peak(model: Model, leaf: int) -> float:
    x = np.asarray(model.leaves[leaf])
    if not np.isfinite(x).all():
        raise ValueError(
            f"{model.name(leaf)} holds NaN or an infinity. Repair it, or name it in exclude."
        )
    return float(max(x.max(), -x.min()))


class _Progress:
    """On a terminal, one line that is overwritten. In a log, a line for each tenth of the work."""

    def __init__(self, model: Model, total: int, is_shown: bool) -> None:
        self._model = model
        self._total = total
        self._is_shown = is_shown
        self._done = 0
        self._start = time.monotonic()
        self._line(f"compress: 0% of {total:,} weights", is_due=True)

    def add(self, leaf: int, entries: int) -> None:
        """Count a matrix of so many entries as rounded."""
        lines_before = self._lines_due()
        self._done = min(self._done + entries, self._total)
        share = self._done / self._total
        seconds_left = (time.monotonic() - self._start) * (1 / share - 1)
        text = f"compress: {share:.0%}, about {seconds_left:.0f} s left, {self._model.name(leaf)}"
        self._line(text, is_due=lines_before < self._lines_due() < _LINES_IN_A_LOG)

    def _lines_due(self) -> int:
        return _LINES_IN_A_LOG * self._done // self._total

    def _line(self, text: str, is_due: bool) -> None:
        if sys.stderr.isatty():
            self.say(_CLEAR_LINE + text)
        elif is_due:
            self.say(f"{text}\n")

    def clear(self) -> None:
        if sys.stderr.isatty():
            self.say(_CLEAR_LINE)

    def say(self, text: str) -> None:
        if self._is_shown:
            print(text, end="", file=sys.stderr, flush=True)
