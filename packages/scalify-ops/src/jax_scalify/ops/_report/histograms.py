"""Exponent histograms against a format's range: their geometry, and a picture of them."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp

from . import text
from .rows import Row
from .statistics import format_range

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NORMAL = "#dcecf7"
_SUBNORMAL = "#fdf0cf"
_HELD = "#0072b2"
_LOST = "#d55e00"
LEGEND = (
    "Bars count the entries of each binary exponent, before rounding and with the scale divided "
    "out, on a log scale. Blue ground is the format's normal range, yellow its subnormals; orange "
    "bars lie outside the range."
)
# Beside a format's range, at least `_MARGIN` and at most `_REACH` exponents are shown.
_MARGIN = 4
_REACH = 40
# No range is drawn wider than that of float32.
_LOWEST_EXPONENT = -149
_HIGHEST_EXPONENT = 128
_COLUMNS = 3


class Band(NamedTuple):
    """A range of exponents, drawn as ground."""

    start: float
    end: float
    colour: str


class Bar(NamedTuple):
    """The entries of one exponent. The highest bar has the height 1."""

    exponent: int
    height: float
    colour: str


class Layout(NamedTuple):
    """A histogram over the exponents from `low` to `high`."""

    low: int
    high: int
    bands: list[Band]
    bars: list[Bar]


def layout(row: Row) -> Layout:
    """The histogram of `row`. Entries beyond the exponents that are shown go to the last bars."""
    smallest, normal, largest = (_exponent(x) for x in format_range(jnp.dtype(row.dtype)))
    bands = [Band(smallest, normal, _SUBNORMAL), Band(normal, largest, _NORMAL)]
    start = math.floor(smallest)
    end = math.ceil(largest)
    low = max(min([start - _MARGIN, *row.histogram]), start - _REACH)
    high = min(max([end + _MARGIN, *(e + 1 for e in row.histogram)]), end + _REACH)

    counts: Counter[int] = Counter()
    for exponent, count in row.histogram.items():
        counts[min(max(exponent, low), high - 1)] += count
    top = math.log1p(max(counts.values(), default=1))
    bars = []
    for exponent, count in counts.items():
        # Down to half the smallest number, values round up to it.
        colour = _HELD if start - 1 <= exponent < end else _LOST
        bars.append(Bar(exponent, math.log1p(count) / top, colour))
    return Layout(low, high, bands, bars)


def _exponent(magnitude: float) -> float:
    return min(max(math.log2(magnitude), _LOWEST_EXPONENT), _HIGHEST_EXPONENT)


def require_matplotlib() -> type["Figure"]:
    """The class of figures, or an ImportError that says how to get it."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError(
            "A picture needs matplotlib, which is not installed. "
            "Run: pip install matplotlib. A report as text or .html needs nothing more."
        ) from None
    return Figure


def figure(headline: str, rows: Sequence[Row]) -> "Figure":
    """A grid with one histogram for each row."""
    columns = max(min(len(rows), _COLUMNS), 1)
    lines = max(math.ceil(len(rows) / columns), 1)
    picture = require_matplotlib()(figsize=(12, 1.4 + 1.5 * lines), dpi=110, layout="constrained")
    # Names are the user's text, where `$` must not start a formula.
    picture.suptitle(textwrap.fill(headline, 130), fontsize=11, fontweight="bold", parse_math=False)
    picture.supxlabel(textwrap.fill(LEGEND, 150), fontsize=9)
    for position, row in enumerate(rows, 1):
        _draw(picture.add_subplot(lines, columns, position), row)
    return picture


def _draw(axes: "Axes", row: Row) -> None:
    drawing = layout(row)
    for start, end, colour in drawing.bands:
        axes.axvspan(start, end, color=colour, linewidth=0)
    if drawing.bars:
        exponents, heights, colours = zip(*drawing.bars, strict=True)
        axes.bar(exponents, heights, width=1, align="edge", color=colours)
    axes.set_title(_title(row), fontsize=8, loc="left", parse_math=False)
    axes.set(xlim=(drawing.low, drawing.high), ylim=(0, 1.05), yticks=[])
    axes.locator_params("x", integer=True, nbins=7)
    axes.xaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:.0f}}}$")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _title(row: Row) -> str:
    """Two lines: where the array is computed, and how it is stored and what it loses."""
    header, cells = text.table([row])
    shown = dict(zip(header, cells, strict=True))
    place = "  ".join(shown[name] for name in ("operation", "source", "scope") if shown[name])
    facts = [row.dtype, f"scale {shown['scale']}"]
    for name in ("overflow", "underflow", "saturated", "non-finite"):
        if shown[name] != "0":
            facts.append(f"{name} {shown[name]}")
    return f"{_cut(place)}\n{_cut(', '.join(facts))}"


def _cut(title: str, length: int = 64) -> str:
    if len(title) <= length:
        return title
    return title[: length - len("...")] + "..."
