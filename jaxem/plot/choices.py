"""A criterion against the number of components."""

import re
from typing import Any

import numpy as np

from jaxem.plot import canvas
from jaxem.study.comparison import CRITERIA, Selection

MARKERS = "osD^vP*"
# Where the worst model is this many times as far behind as the median one, the scale is a log.
STEEP = 5.0


def _series(choice: Selection) -> dict[str, list[int]]:
    """The models that differ only in k, under their name with a k in its place."""
    found: dict[str, list[int]] = {}
    for i, row in sorted(enumerate(choice.rows), key=lambda pair: pair[1].k):
        name = re.sub(rf"(?<=\(){row.k}(?=[,)])|(?<=, ){row.k}(?=\)$)", "k", row.model, count=1)
        found.setdefault(name, []).append(i)
    return found


def selection(choice: Selection, *, ax: Any = None) -> Any:
    """How far each model is behind the best, against k. Collapsed fits are hollow."""
    if not isinstance(choice, Selection):
        raise ValueError(f"selection draws the result of jaxem.select, not a {type(choice)}.")
    ax, series = canvas.axes(ax), _series(choice)
    ks, collapsed = np.array([(row.k, row.collapsed) for row in choice.rows]).T
    behind = np.where(np.isfinite(choice.delta), choice.delta, np.nan)
    colours = canvas.colours(len(series))
    for j, (name, members) in enumerate(series.items()):
        style = {"color": colours[j], "marker": MARKERS[j % len(MARKERS)], "ms": 5}
        ax.plot(ks[members], behind[members], label=name, lw=1.4, **style)
        hollow = [i for i in members if collapsed[i]]
        ax.plot(ks[hollow], behind[hollow], ls="", mfc="white", **style)
    ax.plot(ks[choice.index], 0, "o", ms=14, mfc="none", color=canvas.INK, clip_on=False)
    if np.nanmax(behind) > STEEP * max(np.nanmedian(behind), 10):
        ax.set_yscale("symlog", linthresh=10)
        ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.set_ylim(bottom=-0.04 * min(np.nanmax(behind), 25) or None)
    ax.xaxis.set_major_locator(canvas.library("ticker").MaxNLocator(12, integer=True))
    ax.set(xlabel="k", ylabel=f"{CRITERIA[choice.criterion]} behind the best")
    ax.set_title(f"Best: {choice.best.model.name}", loc="left")
    ax.legend(frameon=False, fontsize="small")
    return ax
