"""Plain plots: curves, and pictures side by side."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from numpy.typing import ArrayLike

from ._picture import GREY, SERIES, Picture, literal, tidy

_Curve = tuple[Sequence[float], Sequence[float]]
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def curves(
    series: Mapping[str, _Curve], x: str, y: str, *, guides: Mapping[str, _Curve] | None = None, title: str = ""
) -> Figure:
    """Each series is its x and its y values, on logarithmic axes. `guides`, from a formula, are dotted."""
    figure = Picture(f"{y} against {x}", height=3.8)
    axes = figure.subplots()
    looks = zip(cycle(SERIES), cycle("o^vDP<"), cycle([9, 5]))  # sizes alternate, so that equal curves both show
    for (name, (xs, ys)), (colour, marker, size) in zip(series.items(), looks, strict=False):
        axes.plot(xs, ys, color=colour, marker=marker, markersize=size, markerfacecolor="none", label=literal(name))
    for (name, (xs, ys)), dashes in zip((guides or {}).items(), cycle([(1, 2), (4, 2, 1, 2)])):
        axes.plot(xs, ys, color=GREY, dashes=dashes, label=literal(name))
    axes.set(xscale="log", yscale="log", xlabel=literal(x), ylabel=literal(y))
    _plain_ticks(axes.xaxis)
    _plain_ticks(axes.yaxis)
    axes.set_title(literal(title), loc="left", fontsize=11)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    tidy(axes)
    return figure


def _plain_ticks(axis: Axis) -> None:
    """Numbers in plain text. Matplotlib's own labels are typeset as mathematics, which is slow."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    short = high / low < 300 or 1e-5 < low < high < 1e6
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}" if short else _power_of_ten(value)))
    axis.set_minor_locator(NullLocator())


def _power_of_ten(value: float) -> str:
    return "10" + str(round(math.log10(value))).translate(_RAISED)


def pictures(panels: Mapping[str, ArrayLike]) -> Figure:
    """Grey pictures, each (H, W) with values from 0 to 1, under their titles."""
    figure = Picture(", ".join(panels), height=min(3.6, 8.4 / len(panels) + 0.4))
    for axes, (title, picture) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(literal(title), fontsize=9.5)
        axes.set_axis_off()
    return figure
