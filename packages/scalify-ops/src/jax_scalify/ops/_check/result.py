"""The `Check` that users get."""

import math
import os
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_scalify import internal

from .._report.histograms import require_matplotlib

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURES = (".png", ".svg", ".pdf")
_COLUMNS = 3
_COLOURS = "#d55e00", "#0072b2"


@internal.pickled_in("jax_scalify.ops")
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Check:
    """Whether a narrow run follows the unrounded one. It prints as a few sentences.

    Attributes:
        ok: Whether it does. This is also the truth value of the whole object.
        headline: The verdict in one sentence.
        array: The first array that departs, as its path in the state or as "result[1]", or None.
        step: The step at which it does, counting from 1. It is None if there is no such array, or
            if no batch has met the entries that `quantize` broke.
        cause: The likely cause, or "".
        remedy: What to change, or "".
        quantize_exclude: The `exclude` of that remedy for `quantize(state, ...)`.
        recipe_exclude: Its `exclude` for the recipe.
        error: The largest relative error of a result after one step, leaving gradients aside.
        curves: For each array, its size at each step of the narrow run and of the unrounded one.
            That is a scalar result's value, another result's RMS, or the RMS by which a state has
            moved. The arrays that depart come first, and then the results.

    Examples:
        >>> step = jsa.scalify(lambda w, x: (w - 0.1 * x, jnp.sum(w * x)))
        >>> found = jsa.ops.check(step, jsa.quantize(jnp.ones(8), jnp.float16), [jnp.ones(8)] * 3)
        >>> found.ok, found.array, list(found.curves)
        (True, None, ['result[1]', 'state'])
    """

    ok: bool
    headline: str
    array: str | None = None
    step: int | None = None
    cause: str = ""
    remedy: str = ""
    quantize_exclude: tuple[str, ...] = ()
    recipe_exclude: tuple[Any, ...] = ()
    error: float
    curves: Mapping[str, tuple[np.ndarray, np.ndarray]]

    def figure(self, limit: int = 6) -> "Figure":
        """Draw both runs.

        Args:
            limit: How many of the `curves` to draw.

        Returns:
            A matplotlib Figure.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        if not isinstance(limit, int) or limit < 1:
            raise ValueError(f"limit must be a positive number of arrays, got {limit!r}.")
        names = list(self.curves)[:limit]
        columns = min(len(names), _COLUMNS)
        lines = math.ceil(len(names) / columns)
        size = 4 * max(columns, 2), 0.8 + 2.6 * lines
        picture = require_matplotlib()(figsize=size, dpi=110, layout="constrained")
        # Names are the user's text, where `$` must not start a formula.
        title = textwrap.fill(self.headline, 10 * size[0])
        picture.suptitle(title, fontsize=11, fontweight="bold", parse_math=False)
        for position, name in enumerate(names, 1):
            axes = picture.add_subplot(lines, columns, position)
            runs = zip(self.curves[name], ("narrow", "unrounded"), _COLOURS, "-:", strict=True)
            for values, label, colour, style in runs:
                steps = np.arange(1, len(values) + 1)
                axes.plot(steps, values, style, marker=".", color=colour, label=label)
            both = np.concatenate(self.curves[name])
            if both.min() > 0 and both.max() > 100 * both.min():
                axes.set_yscale("log")
            if name == self.array and self.step is not None:
                axes.axvline(self.step, color="grey", linewidth=0.8)
            axes.set_title(textwrap.fill(name, 50), fontsize=9, loc="left", parse_math=False)
            axes.set_xlabel("step")
            axes.set_ylabel("value or RMS" if name.startswith("result[") else "RMS moved")
            axes.locator_params("x", integer=True)
            axes.spines[["top", "right"]].set_visible(False)
        picture.axes[0].legend(frameon=False)
        return picture

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `figure` to a file.

        Args:
            path: A file whose name ends in .png, .svg or .pdf.

        Raises:
            ValueError: If it has another suffix.
            ImportError: If matplotlib is not installed.

        Examples:
            >>> step = lambda w, x: (w - x, jnp.sum(w))
            >>> jsa.ops.check(step, jnp.ones(2), [jnp.ones(2)]).save("check.png")
        """
        if Path(path).suffix.lower() not in _PICTURES:
            raise ValueError(
                f"Cannot draw to {path}: its name must end in one of {', '.join(_PICTURES)}."
            )
        self.figure().savefig(path)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return self.headline
        return f"{self.headline}\nLikely cause: {self.cause}\nRemedy: {self.remedy}"
