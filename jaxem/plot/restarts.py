"""Pictures of all the restarts: their traces, and the optima that they end at."""

from typing import Any

import numpy as np

from jaxem.core import checks, text
from jaxem.engine.results import Fit
from jaxem.plot import canvas
from jaxem.study import census as censuses
from jaxem.study.census import Census
from jaxem.study.diagnosis import Kind

STYLES = {
    Kind.MAXIMUM: (canvas.BLUE, "o"),
    Kind.SADDLE: (canvas.ORANGE, "D"),
    Kind.COLLAPSED: (canvas.GREY, "x"),
    Kind.INCONCLUSIVE: (canvas.GREEN, "s"),
}
# The best optima whose traces have colours of their own.
COLOURED = 5


def traces(result: Fit | Census, *, ax: Any = None) -> Any:
    """Every restart's objective against its steps. Those of a census are coloured by optimum."""
    lines = canvas.library("collections").LineCollection
    if not isinstance(result, Fit | Census):
        raise ValueError(f"Expected a fit or its optima, not {type(result).__name__}.")
    ax, restarts = canvas.axes(ax), result.restarts
    if isinstance(result, Census):
        sound = [one for one in result if one.kind != Kind.COLLAPSED][:COLOURED]
        groups = {f"{one.objective:.6g} ({one.hits:,})": one.restarts for one in sound}
    else:
        groups = {f"{result.objective:.6g} (this fit)": np.array([result.index])}
    paths = [np.c_[np.arange(len(trace)), trace] for trace in restarts.trace]
    rest = np.setdiff1d(np.arange(len(paths)), [i for some in groups.values() for i in some])
    for rank, (label, numbers) in enumerate([*groups.items(), (f"others ({len(rest):,})", rest)]):
        if len(numbers):
            colour = canvas.PALETTE[rank] if rank < len(groups) else canvas.GREY
            alpha, zorder = np.clip(3 / len(numbers) ** 0.5, 0.05, 1), 2 - rank / 10
            some = [paths[i] for i in numbers]
            ax.add_collection(lines(some, color=colour, alpha=alpha, lw=0.9, zorder=zorder))
            ends = np.array([path[-1] for path in some])
            ax.plot(*ends.T, ".", color=colour, ms=4, zorder=zorder + 1, label=label)
    # Starts lie far below the ends, and a collapse far above: neither should squash the rest.
    finite = np.isfinite(restarts.objective)
    sound = finite & ~restarts.collapsed.any(axis=1)
    if len(ends := restarts.objective[sound if sound.any() else finite]):
        early = [path[min(1, len(path) - 1), 1] for path in paths]
        low, high = min(np.quantile(ends, 0.02), np.nanquantile(early, 0.25)), ends.max()
        if high > low:
            ax.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set(xlim=(0, 1.2 * max(restarts.n_iter.max(), 1)), xlabel="step", ylabel="objective")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.legend(loc="lower right", **canvas.LEGEND)
    return ax


def optima(census: Census | Fit, *, most: int = 30, ax: Any = None) -> Any:
    """The `most` best optima: each one's objective against its basin's share, with its interval.

    After a search there are no shares, and the axis counts hits.
    """
    canvas.library("figure")
    most = checks.whole_number("most", most)
    census = census if isinstance(census, Census) else censuses.optima(census)
    ax, fair, shown = canvas.axes(ax), not census.restarts.searched, census[:most]
    for kind, (colour, marker) in STYLES.items():
        if not (some := [one for one in shown if one.kind == kind]):
            continue
        heights = [one.objective for one in some]
        sizes = [one.share if fair else one.hits for one in some]
        if fair:
            ends = np.transpose([one.interval for one in some])
            ax.hlines(heights, *ends, color=colour, lw=1.2, alpha=0.6)
        zorder = 2 if kind == Kind.COLLAPSED else 3
        ax.plot(sizes, heights, marker, color=colour, ms=5.5, zorder=zorder, label=str(kind))
    if shown:
        best = shown[0]
        ax.axhline(best.objective, color=canvas.INK, lw=0.6, ls=":", zorder=1)
        place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
        label = f"best: {best.objective:.6g}"
        ax.annotate(label, (1, best.objective), (0, 3), ha="right", size="small", **place)
    count = len(census.restarts)
    ax.set(xscale="log", ylabel="objective")
    ax.margins(y=0.1)
    if fair:
        ax.set(xlim=(0.4 / count, 1.15), xlabel=f"share of {text.counted(count, 'restart')}")
        ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    else:
        ax.set(xlim=(0.7, 1.5 * count), xlabel="hits in a search (not the size of a basin)")
        ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.set_minor_formatter("")
    hidden = f"best {most} of {len(census):,}" if len(census) > most else None
    ax.legend(title=hidden, **canvas.LEGEND)
    return ax
