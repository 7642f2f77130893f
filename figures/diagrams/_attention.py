"""Drawings of attention."""

from collections.abc import Sequence
from typing import Literal

from matplotlib.figure import Figure

from .._picture import BLUE, FAINT, GREY, ORANGE, PALE_BLUE, PALE_GREEN, PALE_ORANGE, RED, SKY, Picture, tidy
from ._sketch import Sketch


def attention_matrices() -> Figure:
    """The matrices of one head, drawn for a length five times the head size."""
    sheet = Sketch("the matrices of attention: thin Q, K, V and O, square S and P", height=29)
    for x, name in ((1, "$Q$"), (8, "$K$"), (81, "$V$"), (95, "$O$")):
        sheet.box(x, 2, 4, 20, PALE_BLUE, name, size=12)
    sheet.box(21, 2, 20, 20, PALE_ORANGE, "$S$\nscores", size=12)
    sheet.box(54, 2, 20, 20, PALE_ORANGE, "$P$\nprobabilities", size=12)
    sheet.arrow((13, 12), (20, 12))
    sheet.words(16.5, 9.5, r"$Q K^{\top}$")
    sheet.arrow((42, 12), (53, 12))
    sheet.words(47.5, 8.3, "softmax\nof each row", size=9)
    sheet.words(77.5, 12, r"$\times$", size=13)
    sheet.words(90, 12, "$=$", size=13)
    for middle, size in ((6.5, r"$N \times D$"), (31, r"$N \times N$"), (64, r"$N \times N$"), (90, r"$N \times D$")):
        sheet.words(middle, 25, size, colour=GREY)
    return sheet.figure


def attention_gradients() -> Figure:
    """The forward pass, and under it the backward pass that retraces it."""
    sheet = Sketch("the forward pass of attention, and the gradients flowing back", height=36)
    rows = ((3, "forward", ("$Q,\\ K$", "$S$", "$P$", "$O$")), (21, "backward", ("$dQ,\\ dK$", "$dS$", "$dP$", "$dO$")))
    for y, title, names in rows:
        sheet.words(1, y - 1.6, title, colour=GREY, align="left")
        for x, name, fill in zip((1, 31, 61, 90), names, (PALE_BLUE, PALE_ORANGE, PALE_ORANGE, PALE_BLUE), strict=True):
            sheet.box(x, y, 9, 7, fill, name, size=11)
    steps = (
        (10, r"$c\,Q K^{\top}$", "$dQ = c\\,dS\\,K$\n$dK = c\\,dS^{\\top} Q$"),
        (40, "softmax", r"$P \circ (dP - \delta)$"),
        (70, "$P\\,V$", r"$dO\,V^{\top}$"),
    )
    for x, forward, backward in steps:
        sheet.arrow((x + 0.5, 6.5), (x + 19.5, 6.5))
        sheet.words(x + 10, 4.3, forward)
        sheet.arrow((x + 19.5, 24.5), (x + 0.5, 24.5))
        sheet.words(x + 10, 27 + 1.5 * backward.count("\n"), backward)
    sheet.arrow((63, 10.5), (52, 23.5), width=0.7)
    sheet.words(55.5, 15.5, "$P$ is needed again:\nkeep it, or recompute it", size=9, colour=RED, align="right")
    sheet.box(75.5, 13, 9, 6, PALE_BLUE, "$dV$", size=11)
    sheet.arrow((93, 20.5), (85, 16))
    sheet.words(92, 15.6, r"$P^{\top} dO$")
    sheet.arrow((68, 10.5), (75, 15.5), width=0.7)
    sheet.words(50, 33.7, "orange: one number for each pair of query and key;  blue: one row for each token", 9, GREY)
    return sheet.figure


def running_softmax(scores: Sequence[float], weights: Sequence[float], tile: int, m: float, total: float) -> Figure:
    """One row part-way through the online softmax. `weights`, of the scores seen so far, sum to `total`."""
    seen = len(weights)
    if not 0 < seen <= len(scores):
        raise ValueError(f"there must be from 1 to {len(scores)} weights, got {seen}")
    latest = (seen - 1) // tile * tile
    colours = [SKY] * latest + [BLUE] * (seen - latest) + [FAINT] * (len(scores) - seen)
    figure = Picture(f"online softmax after {seen} of {len(scores)} scores", height=3.7)
    above, below = figure.subplots(2, sharex=True)
    above.bar(range(len(scores)), scores, color=colours)
    above.axhline(m, color=RED, linewidth=1.2)
    above.set_title(f"scores, and their running maximum $m$ = {m:.2f}", loc="left", fontsize=10)
    above.set_ylabel("$s_j$")
    below.bar(range(seen), weights, color=colours[:seen])
    below.set_title(f"weights under that maximum, and their sum $l$ = {total:.3f}", loc="left", fontsize=10)
    below.set(ylabel=r"$\exp(s_j - m)$", ylim=(0, 1.05), xlabel="key $j$ (dark: the latest tile; grey: not yet seen)")
    below.set_xticks(range(0, len(scores), tile))
    for axes in (above, below):
        tidy(axes)
        axes.grid(False)
        for edge in range(tile, len(scores), tile):
            axes.axvline(edge - 0.5, color=GREY, linewidth=0.6, linestyle=":")
    return figure


def score_tiles(tiles: int, held: int, causal: bool, holds: Literal["queries", "keys"] = "queries") -> Figure:
    """A score matrix of `tiles` by `tiles`, and the part of it that the block holding tile number `held` works on."""
    if not 0 <= held < tiles:
        raise ValueError(f"held must be from 0 to {tiles - 1}, got {held}")
    by_rows = holds == "queries"
    needed = [(i, j) for i in range(tiles) for j in range(tiles) if j <= i or not causal]
    mine = [(i, j) for i, j in needed if (i if by_rows else j) == held]
    sheet = Sketch(f"the tiles of scores that one block of {holds} works on", height=46)
    left, top, side = 13, 10, 34 / tiles

    for n in range(tiles):
        query = (ORANGE if by_rows else PALE_BLUE) if any(i == n for i, _ in mine) else "white"
        key = (PALE_BLUE if by_rows else ORANGE) if any(j == n for _, j in mine) else "white"
        sheet.box(left - 5, top + n * side, 3.5, side, query, str(n), size=8)
        sheet.box(left + n * side, top - 5, side, 3.5, key, str(n), size=8)
        for j in range(tiles):
            fill = PALE_GREEN if (n, j) in mine else FAINT if (n, j) in needed else "white"
            sheet.box(left + j * side, top + n * side, side, side, fill)
    sheet.words(4, top + 17, "$Q$\n$O$" if by_rows else "$Q$\n$dO$\n$dQ$", size=11)
    sheet.words(left + 17, 2.6, "$K,\\ V$" if by_rows else "$K,\\ V,\\ dK,\\ dV$", size=11)
    if len(mine) > 1:
        start, end = ((left + (j + 0.5) * side, top + (i + 0.5) * side) for i, j in (mine[0], mine[-1]))
        sheet.arrow(start, end)

    legend = (
        (ORANGE, "held on the chip from start to finish"),
        (PALE_BLUE, "streamed past, a tile at a time"),
        (PALE_GREEN, f"scores that this block computes: {len(mine)} of {len(needed)} tiles"),
        (FAINT, "scores that other blocks compute"),
        ("white", "never touched by this block" + (", or masked" if causal else "")),
    )
    for row, (fill, meaning) in enumerate(legend):
        sheet.box(52, 14 + 5 * row, 3, 3, fill)
        sheet.words(56.5, 15.5 + 5 * row, meaning, size=9.5, align="left")
    return sheet.figure
