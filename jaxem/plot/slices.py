"""The classic picture of EM: each bound touches the objective, and its peak is the next point."""

from typing import Any

import jax
import numpy as np

from jaxem.core import checks, constraints, text
from jaxem.core.compiling import program
from jaxem.core.model import Model, Params
from jaxem.core.numerics import double_precision, tree_take
from jaxem.engine.results import Fit
from jaxem.plot import canvas
from jaxem.study.chart import flatten, unflatten
from jaxem.study.errors import entry_names
from jaxem.study.setting import Setting

POINTS = 128
# By default the slice ends where the objective has fallen by this many nats for each observation.
FALL = 0.25
# The distances from the fit that are tried for that, as multiples of a value's size.
REACHES = 2.0 ** np.arange(-23.5, 8.5, 0.5)


@program()
def _hold_all(model: Model, params: Params, held: Params) -> Params:
    return jax.vmap(lambda held: model.hold(params, held))(held)


class _Slice:
    """The fit's parameters with one entry changed. The rest of a simplex makes room for it."""

    def __init__(self, setting: Setting, parameter: str | None) -> None:
        self.setting, model, params = setting, setting.model, setting.fit.params
        self.sets = model.constraints(setting.fit.working_params)
        names, self.free = entry_names(params), np.isnan(flatten(setting.not_estimated))

        def marks(kind: type) -> np.ndarray:
            return flatten(
                constraints.each(
                    lambda c, p: np.full(p.shape, isinstance(c, kind)), self.sets, params
                )
            )

        self.shares = marks(constraints.Simplex)
        wanted = f".{parameter or ''}".replace(" ", "")
        if parameter is None:
            found = [i for i in np.argsort(self.shares, stable=True) if self.free[i]][:1]
        else:
            full = [f".{name}".replace(" ", "") for name in names]
            found = [i for i in np.flatnonzero(self.free) if full[i].endswith(wanted)]
        if len(found) != 1:
            choices = text.listing(np.array(names)[self.free].tolist())
            raise ValueError(
                f"parameter must name one free entry, such as {choices}; got {parameter!r}."
            )
        self.name, self.value = names[found[0]], flatten(params)[found[0]]
        moving = unflatten(np.arange(len(names)) == found[0], params)
        self.moving = flatten(
            constraints.each(
                lambda c, m: m | m.mT if isinstance(c, constraints.PositiveDefinite) else m,
                self.sets,
                moving,
            )
        )

    def at(self, values: np.ndarray) -> tuple[Params, np.ndarray]:
        """The working parameters for some values, and which of those are allowed."""
        fit, model = self.setting.fit, self.setting.model
        shown = unflatten(np.where(self.moving, values[:, None], flatten(fit.params)), fit.params)
        held = flatten(model.to_working_units(shown), 1)
        held = unflatten(np.where(self.shares & self.free & ~self.moving, np.nan, held), fit.params)
        faults = (
            constraints.each(lambda c, v: c.violation(v), self.sets, tree_take(held, i))
            for i in range(len(values))
        )
        allowed = np.array([not jax.tree.leaves(fault) for fault in faults])
        return jax.device_get(_hold_all(model, fit.working_params, held, quick=True)), allowed

    def objective(self, values: np.ndarray) -> np.ndarray:
        """In working units; NaN where a value is not allowed."""
        params, allowed = self.at(values)
        return np.where(allowed, self.setting.runner.evaluate(params).objective, np.nan)

    def span(self) -> tuple[float, float]:
        """Out to a clear fall of the objective on each side, or to the boundary."""
        size, setting = abs(self.value) or 1.0, self.setting
        values = self.value + size * np.outer([-1, 1], REACHES)
        heights = self.objective(values.ravel()).reshape(2, -1)
        fall = (heights[:, :1] - heights) / (FALL * setting.data.total_weight * setting.nat)
        # A mixture levels off once a component has lost its rows, so part of its fall will do.
        enough = np.minimum(1, 0.6 * np.fmax.reduce(fall, axis=1, initial=0, keepdims=True))
        low, high = np.take_along_axis(values, (fall >= enough).argmax(axis=1)[:, None], 1)[:, 0]
        return low, high


def _peak(grid: np.ndarray, heights: np.ndarray) -> float:
    """Where a parabola through the highest three points is highest."""
    i = int(np.nanargmax(heights))
    if 0 < i < len(grid) - 1 and (bend := heights[i - 1 : i + 2] @ [1, -2, 1]) < 0:
        return grid[i] - (grid[1] - grid[0]) * (heights[i + 1] - heights[i - 1]) / (2 * bend)
    return grid[i]


def bounds(
    fit: Fit,
    parameter: str | None = None,
    *,
    start: float | None = None,
    span: tuple[float, float] | None = None,
    steps: int = 3,
    ax: Any = None,
    **data: Any,
) -> Any:
    """EM on one parameter, with the others held at the fit's: the objective and each lower bound.

    Args:
        parameter: an entry such as "means[0, 0]" or "weights[1]"; by default the first that is
            not a share.
        start: its first value; by default near the lower end of the objective.
        span: the values at the ends of the slice.
        steps: how many bounds to draw.
        **data: the training data as `x`, `weights` and `labels`, for a fit that has none.
    """
    canvas.library("figure")
    steps = checks.whole_number("steps", steps)
    with double_precision():
        setting = Setting(fit, **data)
        line, shown = _Slice(setting, parameter), setting.model.to_data_score
        low, high = line.span() if span is None else span
        if start is not None and span is None:
            margin = 0.15 * abs(start - line.value)
            low, high = min(low, start - margin), max(high, start + margin)
        grid = np.linspace(low, high, POINTS)
        heights, params = line.objective(grid), line.at(grid)[0]
        if not (low < high and np.isfinite(heights).any()):
            raise ValueError(f"{line.name} has no allowed values from {low:g} to {high:g}.")
        if start is None:
            sides = np.flatnonzero(np.isfinite(heights))
            sides = sides[[len(sides) // 12, -1 - len(sides) // 12]]
            start = grid[sides[abs(grid[sides] - line.value).argmax()]]
        path, curves = [float(start)], []
        for _ in range(steps):
            here, allowed = line.at(np.full(POINTS, path[-1]))
            if not (allowed[0] and low <= path[-1] <= high):
                raise ValueError(f"start must be a value of {line.name} from {low:g} to {high:g}.")
            touch = setting.runner.evaluate(tree_take(here, [0])).objective[0]
            curve = touch + setting.gains(tree_take(here, 0), params) + 0 * heights
            curves.append((shown(touch), shown(curve)))
            path.append(_peak(grid, curve))
        heights = shown(heights)

    ax = canvas.axes(ax)
    ax.plot(grid, heights, color=canvas.INK, lw=2, label="objective", zorder=3)
    for number, ((touch, curve), colour) in enumerate(
        zip(curves, canvas.colours(steps), strict=True)
    ):
        here, peak = path[number : number + 2]
        ax.plot(grid, curve, color=colour, lw=1.4, label=f"bound {number + 1}")
        ax.plot(here, touch, "o", color=colour, zorder=4)
        ax.plot(peak, np.nanmax(curve), "o", color=colour, mfc="white", ms=5, zorder=4)
        ax.vlines(peak, np.nanmax(curve), np.interp(peak, grid, heights), colour, ":", lw=1.2)
    top = np.nanmax(heights)
    depth = max(top - curves[0][0], (top - np.nanmin(heights)) / 10)
    ax.set(xlim=(low, high), xlabel=line.name, ylabel="objective")
    if depth > 0:
        ax.set_ylim(top - 1.4 * depth, top + 0.1 * depth)
    ax.legend(**canvas.LEGEND)
    return ax
