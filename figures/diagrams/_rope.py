"""Drawings of RoPE, of a Llama's layer, and of the boundary between a model and its back ends."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Circle, Wedge

from .._picture import BLUE, FAINT, GREY, ORANGE, PALE_BLUE, PALE_GREEN, PALE_ORANGE, RED, Picture, tidy
from ._sketch import Sketch


def dials(
    angles: Sequence[float], seen: Sequence[float], scores: Sequence[float], position: int, trained_length: int
) -> Figure:
    """Each pair's angle at a position, over the arc from 0 to `seen` that training covered; and a score by distance."""
    figure = Picture("each pair's angle, and the score at each distance", height=4.3)
    above, below = figure.subplots(2, 1, height_ratios=(1, 1.25))
    for i, (angle, arc) in enumerate(zip(angles, seen, strict=True)):
        x, known = 2.4 * i, angle % math.tau <= arc
        above.add_patch(Wedge((x, 0), 1, 0, min(360, math.degrees(arc)), color=PALE_GREEN))
        above.add_patch(Circle((x, 0), 1, fill=False, color=GREY, linewidth=0.7))
        above.plot(
            [x, x + math.cos(angle)], [0, math.sin(angle)], "o-", color=BLUE if known else RED, markevery=[1], ms=4
        )
        above.text(
            x,
            -1.55,
            f"pair {i}\n{angle / math.tau:.{0 if angle > 99 else 2 if angle > 1 else 3}f} turns",
            ha="center",
            va="center",
            fontsize=8.5,
        )
    above.set(xlim=(-1.2, 2.4 * len(angles) - 1.2), ylim=(-2.1, 1.1), aspect="equal")
    above.set_title(
        f"Position {position}. Green: angles met in training. Red: an angle never met", loc="left", fontsize=11
    )
    above.set_axis_off()

    below.axvspan(0, trained_length, color=PALE_GREEN, linewidth=0)
    below.plot(scores, color=BLUE, linewidth=0.9)
    below.plot(position, scores[position], "o", color=ORANGE, clip_on=False)
    below.set_xscale("symlog", linthresh=1, linscale=0.3)
    below.set_xticks(ticks := [0, *(4**n for n in range(round(math.log(len(scores), 4)) + 1))], map(str, ticks))
    below.set(xlim=(0, len(scores)), ylim=(-0.8, 1.4), xlabel="distance between query and key (tokens)")
    below.set_ylabel("score of a vector\nwith itself")
    tidy(below)
    return figure


def pairings() -> Figure:
    """Which of eight channels turn together, in each of the two conventions."""
    sheet, colours = Sketch("the two ways to pair channels", height=22), (PALE_BLUE, PALE_ORANGE, PALE_GREEN, FAINT)
    sheet.words(24, 2.5, "channel", colour=GREY, size=9, align="right")
    for channel in range(8):
        sheet.words(30.5 + 9 * channel, 2.5, str(channel), colour=GREY, size=9)
        for y, (i, member) in (5, divmod(channel, 4)[::-1]), (13.5, divmod(channel, 2)):
            sheet.box(26 + 9 * channel, y, 9, 6, colours[i], f"${'ab'[member]}_{i}$", size=12)
    sheet.words(24, 8, "half-split: $i,\\ i + r/2$", align="right")
    sheet.words(24, 16.5, "interleaved: $2i,\\ 2i + 1$", align="right")
    return sheet.figure


def llama_layer() -> Figure:
    """The two halves of a layer, with products in blue and the other ops in orange."""
    sheet = Sketch("one layer of a Llama", height=31)
    halves = [
        [
            ("RMSNorm", False),
            ("$W_q,\\ W_k,\\ W_v$", True),
            ("RoPE on $q,\\ k$", False),
            ("attention", False),
            ("$W_o$", True),
        ],
        [("RMSNorm", False), ("$W_{gate},\\ W_{up}$", True), ("SwiGLU", False), ("$W_{down}$", True)],
    ]
    for y, steps in zip((6, 21), halves, strict=True):
        sheet.words(2, y + 3, "$x$", size=12)
        for n, (name, product) in enumerate(steps):
            sheet.arrow((3.5 + 17 * n, y + 3), (7 + 17 * n, y + 3))
            sheet.box(7 + 17 * n, y, 13.5, 6, PALE_BLUE if product else PALE_ORANGE, name, size=9.5)
        end = 7 + 17 * len(steps)
        sheet.arrow((end - 3.5, y + 3), (end, y + 3))
        sheet.box(end, y, 6.5, 6, "white", "$x\\ {+}{=}$")
        sheet.figure.axes[0].plot([2, 2, end + 3.25], [y + 1, y - 3, y - 3], color=GREY, linewidth=1)
        sheet.arrow((end + 3.25, y - 3.2), (end + 3.25, y))
    return sheet.figure


def boundary() -> Figure:
    """One model, and three back ends that each get the form that they declared."""
    sheet = Sketch("masks and tables are converted at each back end's boundary", height=31)
    sheet.box(
        1, 7, 24, 20, PALE_BLUE, 'the model says\nwhat it means:\n\n"causal, and these\nkeys are padding"', size=9.5
    )
    sheet.words(52, 2, "the boundary: once for all layers", size=9.5, colour=GREY)
    sheet.words(87, 2, "the back end", size=9.5, colour=GREY)
    forms = [
        ("nothing to convert", FAINT, "Kernelbook's kernels"),
        ("build a boolean mask", PALE_ORANGE, "accelerator A"),
        ("build an additive mask,\nand fuse the tables", PALE_ORANGE, "accelerator B"),
    ]
    for n, (conversion, fill, name) in enumerate(forms):
        y = 4.5 + 9 * n
        sheet.arrow((25, 12 + 5 * n), (38, y + 3.5))
        sheet.box(38, y, 28, 7, fill, conversion, size=9.5)
        sheet.arrow((66, y + 3.5), (75, y + 3.5))
        sheet.box(75, y, 24, 7, PALE_GREEN, name, size=9.5)
    return sheet.figure
