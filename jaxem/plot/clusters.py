"""The rows of a table with the components of a fit, still or step by step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxem.algorithms import plain_algorithm
from jaxem.core import checks, text
from jaxem.core.model import Model
from jaxem.core.numerics import double_precision
from jaxem.engine.fit import fit as run_fit
from jaxem.engine.results import Fit
from jaxem.plot import canvas
from jaxem.study.setting import Setting

MAX_POINTS = 5000
# Ellipses are drawn at these many standard deviations.
RADII = 1, 2
FRAME_MILLISECONDS = 500


class _View(NamedTuple):
    """A sample of the rows, and the one or two columns that are shown."""

    table: np.ndarray
    weights: np.ndarray
    labels: np.ndarray | None
    columns: list[int]
    names: list[str]

    @classmethod
    def of(cls, setting: Setting, columns: Any) -> "_View":
        rows, fit = setting.data.sample(MAX_POINTS), setting.fit
        if not (isinstance(rows.x, np.ndarray) and rows.x.ndim == 2):
            raise ValueError(f"{fit.model.name} is not fitted to a table, so it has no such plot.")
        d = rows.x.shape[1]
        names = text.column_names(fit.columns, d)
        wanted = range(min(d, 2)) if columns is None else np.array(columns, object, ndmin=1)
        known = dict(zip([*names, *range(d), *range(-d, 0)], [*range(d)] * 3, strict=True))
        if len(wanted) not in (1, 2) or any(column not in known for column in wanted):
            raise ValueError(
                f"columns must be one or two of {text.listing(names)}, by name or position; "
                f"got {columns!r}."
            )
        chosen = [known[column] for column in wanted]
        return cls(rows.x, rows.weights, rows.labels, chosen, [names[j] for j in chosen])

    @property
    def points(self) -> np.ndarray:
        return self.table[:, self.columns].astype(float)

    def shares(self, fit: Fit) -> np.ndarray:
        """The posterior of each row, as the E step has it."""
        shares = fit.posterior(fit.restarts.bound_model.decode(self.table))
        if shares.min() < 0 or not np.allclose(shares.sum(axis=1), 1):
            raise ValueError(f"{fit.model.name} has no components to draw.")
        if self.labels is None:
            return shares
        return np.where(self.labels[:, None] < 0, shares, np.eye(shares.shape[1])[self.labels])

    def ellipses(self, fit: Fit, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The model's own, or else the means and covariances of the components' rows."""
        if (own := fit.restarts.bound_model.ellipses(fit.params)) is not None:
            return own[0][:, self.columns], own[1][:, self.columns][:, :, self.columns]
        seen = ~np.isnan(self.points).any(axis=1)
        points, weights = self.points[seen], shares[seen].T * self.weights[seen]
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(float).tiny)
        offsets = points - (weights @ points)[:, None]
        return weights @ points, (weights[..., None] * offsets).mT @ offsets


def _draw_curves(ax: Any, view: _View, shares: np.ndarray, ellipses: tuple) -> None:
    """A histogram split among the components, and each one's normal curve."""
    values, colours = view.points[:, 0], canvas.colours(shares.shape[1])
    seen = ~np.isnan(values)
    values, masses = values[seen], (shares * view.weights[:, None] / view.weights[seen].sum())[seen]
    whole = (values == np.round(values)).all() and np.ptp(values) <= 100
    count = int(np.clip(4 * len(values) ** 0.5, 10, 80))
    edges = np.histogram_bin_edges(values, count)
    edges = np.arange(values.min() - 0.5, values.max() + 1) if whole else edges
    heights = list(masses.T / (edges[1] - edges[0]))
    style = {"color": list(colours), "alpha": 0.35, "stacked": True}
    tops = ax.hist([values] * len(colours), edges, weights=heights, **style)[0]
    margin = 0.06 * np.ptp(edges)
    grid = np.linspace(edges[0] - margin, edges[-1] + margin, 1000)
    total = np.zeros_like(grid)
    for colour, mass, centre, matrix in zip(colours, masses.sum(axis=0), *ellipses, strict=True):
        if mass > 0 and (variance := matrix.item()) > 0:
            curve = mass * np.exp(-((grid - centre) ** 2) / (2 * variance))
            curve /= np.sqrt(2 * np.pi * variance)
            ax.plot(grid, curve, color=colour, lw=1.6)
            total += curve
    ax.plot(grid, total, color=canvas.INK, lw=0.8)
    ax.set(xlim=grid[[0, -1]], ylim=(0, 1.25 * np.max(tops)), ylabel="density")


def _draw_ellipses(ax: Any, view: _View, shares: np.ndarray, ellipses: tuple) -> None:
    colours, points = canvas.colours(shares.shape[1]), view.points
    size = np.clip(4000 / len(points), 3, 18) * np.sqrt(view.weights / view.weights.mean())
    ax.scatter(*points.T, s=size, c=np.clip(shares @ colours, 0, 1), alpha=0.65, lw=0)
    # The rows set the limits, so that the frames of an animation share them.
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim(), ylabel=view.names[1])
    angles = np.linspace(0, 2 * np.pi, 120)
    circle = np.c_[np.cos(angles), np.sin(angles)]
    for colour, mass, centre, matrix in zip(colours, shares.sum(axis=0), *ellipses, strict=True):
        if mass > 0:
            variances, directions = np.linalg.eigh(matrix)
            outline = circle * np.sqrt(np.maximum(variances, 0)) @ directions.T
            for radius in RADII:
                ax.plot(*(centre + radius * outline).T, color=0.8 * colour, lw=1.8 / radius)
            ax.plot(*centre, "+", color=0.6 * colour, ms=9, mew=1.8)


def _draw(ax: Any, view: _View, shares: np.ndarray, ellipses: tuple) -> None:
    (_draw_curves if len(view.columns) == 1 else _draw_ellipses)(ax, view, shares, ellipses)
    ax.set_xlabel(view.names[0])


def components(
    fit: Fit,
    x: Any = None,
    *,
    columns: Sequence | str | int | None = None,
    ax: Any = None,
    **data: Any,
) -> Any:
    """The rows in the colours of their posterior, with ellipses at 1 and 2 standard deviations.

    One column gives a histogram and curves. A component that is not an ellipse by nature is drawn
    by the mean and covariance of its rows.

    Args:
        x, **data: the training data with any `weights` and `labels`, for a fit that has none.
        columns: one or two names or positions; by default the first two.
    """
    canvas.library("figure")
    with double_precision():
        view = _View.of(Setting(fit, x, **data), columns)
    shares, ax = view.shares(fit), canvas.axes(ax)
    _draw(ax, view, shares, view.ellipses(fit, shares))
    return ax


def animate(
    model: Model, x: Any, *, steps: int = 15, columns: Any = None, ax: Any = None, **options: Any
) -> Any:
    """Plain EM from one start, as a matplotlib animation with a frame for each E and M step.

    Args:
        steps: how many times to take both.
        columns: as in `components`.
        **options: those of `jaxem.fit`, such as `init`, `seed` and `weights`.
    """
    animation, steps = canvas.library("animation"), checks.whole_number("steps", steps)
    if taken := {"restarts", "max_iter", "tol"} & set(options):
        raise ValueError(f"animate takes `steps` steps from one start, so not {min(taken)}.")
    options = {"algorithm": plain_algorithm(model)} | options
    fits = [run_fit(model, x, restarts=1, tol=0, max_iter=0, **options)]
    with double_precision():
        view = _View.of(Setting(fits[0]), columns)
    for _ in range(steps):
        options["init"] = fits[-1].params
        fits.append(run_fit(model, x, restarts=1, tol=0, max_iter=1, **options))
    shares, ax = [view.shares(fit) for fit in fits], canvas.axes(ax)

    def draw(frame: int) -> None:
        # An E step recolours the rows, and an M step moves the components to them.
        fit, colouring = fits[(frame + 1) // 2], shares[frame // 2]
        ax.clear()
        _draw(ax, view, colouring, view.ellipses(fit, shares[max(frame - 1, 0) // 2]))
        ax.set_title(f"{'EM'[frame % 2]} step {frame // 2 + 1}", loc="left")
        ax.set_title(f"objective {fit.objective:.6g}", loc="right")

    return animation.FuncAnimation(ax.figure, draw, 2 * steps, interval=FRAME_MILLISECONDS)
