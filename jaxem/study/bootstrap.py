"""`bootstrap`: a fit repeated on resampled data, with its components kept in their places."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from jaxem.core import checks, text
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.numerics import double_precision, tree_take
from jaxem.engine import loop
from jaxem.engine.loop import Status
from jaxem.engine.monitor import Monitor
from jaxem.engine.pool import assign
from jaxem.engine.ranking import SAME_SCORE
from jaxem.engine.results import Fit
from jaxem.engine.starts import seed_words
from jaxem.study.alignment import Aligner
from jaxem.study.chart import flatten
from jaxem.study.errors import estimates_table
from jaxem.study.replicates import Draw, Replicator
from jaxem.study.setting import Setting

# Replicates stop with this many nats left at most: a tenth of a standard error at the very worst.
MAX_TOL = 5e-3
# Objectives that agree to this share are the same but for rounding.
ROUNDING = 1e-10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """Replicates of a fit. Arrays have the replicate axis first."""

    fit: Fit
    params: Params
    """Every replicate's parameters, labelled as the fit's are; NaN for one that failed."""
    moved: np.ndarray
    """Whether EM on the original data leads from a replicate to an optimum other than the fit's."""
    collapsed: np.ndarray
    converged: np.ndarray
    failed: np.ndarray
    """Whether its objective was not finite. Only these are left out of errors and intervals."""
    parametric: bool
    """Whether the data were drawn from the model, and not from the rows."""
    notes: list[str]

    def __len__(self) -> int:
        return len(self.moved)

    @property
    def n_moved(self) -> int:
        """How many replicates moved to another optimum."""
        return int(self.moved.sum())

    @property
    def standard_errors(self) -> Params:
        """The replicates' standard deviations, shaped like `fit.params`."""

        def deviation(leaf: np.ndarray) -> np.ndarray:
            # From the first, so that a held value has exactly 0; and no square that could overflow.
            offsets = leaf - leaf[0]
            return np.hypot.reduce(offsets - offsets.mean(axis=0)) / (len(leaf) - 1) ** 0.5

        return jax.tree.map(deviation, tree_take(self.params, ~self.failed))

    def interval(self, level: float = 0.95) -> tuple[Params, Params]:
        """The lower and the upper ends of percentile intervals, each shaped like `fit.params`."""
        if checks.real_number("level", level, above=True) >= 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
        sound, tails = tree_take(self.params, ~self.failed), [(1 - level) / 2, (1 + level) / 2]
        ends = jax.tree.map(lambda leaf: np.quantile(leaf, tails, axis=0), sound)
        return tree_take(ends, 0), tree_take(ends, 1)

    def __repr__(self) -> str:
        source = "drawn from the model" if self.parametric else "of resampled rows"
        troubles = {
            "collapsed": self.collapsed,
            "did not converge": ~self.converged & ~self.failed,
            "failed": self.failed,
        }
        counts = [f"{self.n_moved:,} moved to another optimum"]
        counts += [f"{which.sum():,} {what}" for what, which in troubles.items() if which.any()]
        low, high = self.interval()
        columns = {"standard error": self.standard_errors, "2.5%": low, "97.5%": high}
        return "\n".join(
            [
                f"{self.fit.model.name}: {len(self):,} replicates {source}; {', '.join(counts)}",
                estimates_table(self.fit.params, columns),
                *map(text.note, self.notes),
            ]
        )


def _drawing(setting: Setting, words: np.ndarray) -> Draw:
    data, params = setting.data, setting.fit.working_params
    total = len(data) if data.weights is None else data.weights.sum()
    draws = max(len(data), round(total))

    def draw(replicate: int) -> np.ndarray | Dataset:
        rng = np.random.default_rng([*words, replicate])
        if (simulated := setting.model.simulate(rng, params, data)) is not None:
            return simulated
        if data.weights is None:
            return np.bincount(rng.integers(len(data), size=draws), minlength=len(data))
        return rng.multinomial(draws, data.weights / total) * (total / draws)

    return draw


def _relabel(setting: Setting, replicator: Replicator, aligner: Aligner, params: Params) -> None:
    """Put a batch of parameters in the fit's labelling, in place."""
    reference, swapped = setting.fit.working_params, {}
    for i in range(len(jax.tree.leaves(params)[0])):
        one = tree_take(params, i)
        if (flatten(aligned := aligner(one, reference)) != flatten(one)).any():
            swapped[i] = aligned
    if not swapped:
        return
    numbers = np.array(list(swapped))
    old, new = tree_take(params, numbers), jax.tree.map(lambda *a: np.stack(a), *swapped.values())
    # Labels, priors and fixed values can tell components apart, and then they cannot be swapped.
    before, after = (replicator.evaluate(one) for one in (old, new))
    allowed = abs(after - before) <= ROUNDING * (abs(before) + setting.data.total_weight)
    held = ~np.isnan(flatten(setting.not_estimated))
    allowed &= np.isclose(flatten(new, 1), flatten(old, 1))[:, held].all(axis=1)
    if setting.model.align(reference, reference) is None:
        # Distances between parameters depend on their units; the fit's own posterior does not.
        allowed &= setting.gains(reference, new) > setting.gains(reference, old)
    assign(params, numbers[allowed], tree_take(new, allowed))


def _moved(setting: Setting, replicator: Replicator, aligner: Aligner, params: Params) -> tuple:
    """Which replicates lead elsewhere on the original data, and what the fit had left to gain."""
    home = setting.fit.working_params
    starts = jax.tree.map(lambda a, b: np.concatenate([a[None], b]), home, params)
    back = replicator.run_on_original(starts, setting.tol, loop.DEFAULT_MAX_ITER)
    same = max(SAME_SCORE * setting.data.row_weight, 2 * setting.tol) * setting.nat
    moved = ~(abs(back.objective - back.objective[0]) <= same)[1:]
    left = back.objective[0] - replicator.run_on_original(tree_take(home, None), 0, 0).objective[0]
    if moved.any() and replicator.rough:
        # Float32 may have stopped short, so those that seem to have moved go on in float64.
        doubtful = np.flatnonzero(np.append(True, moved))
        replicator.runner.run(back, doubtful, setting.tol, loop.DEFAULT_MAX_ITER)
        moved &= ~(abs(back.objective - back.objective[0]) <= same)[1:]
    # An optimum of the same value shows as a return that ends further off than replicates are.
    settled, shared = tree_take(back.params, 0), np.repeat(aligner.shared, aligner.sizes)
    spread = np.median(np.linalg.norm((flatten(params, 1) - flatten(settled))[:, shared], axis=1))
    for i in np.flatnonzero(~moved) if aligner.can_relabel else ():
        end = flatten(aligner(tree_take(back.params, i + 1), settled))
        moved[i] = np.linalg.norm((end - flatten(settled))[shared]) > spread + 1e-6
    return moved, left / setting.nat * (left > same)


def bootstrap(
    fit: Fit,
    n: int = 500,
    x: Any = None,
    *,
    weights: Any = None,
    labels: Any = None,
    seed: Any = 0,
    max_iter: int | None = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Refit from a fit's parameters to `n` resamplings of its rows, all in one batch.

    The result has `standard_errors`, `interval(level)`, every replicate's `params`, and `n_moved`.

    Args:
        fit: any `Fit`. Its fixed values, labels and prior hold in every replicate.
        n: the number of replicates.
        x, weights, labels: the training data, for a fit that was loaded or unpickled.
        seed: an int or a JAX key. Replicate i depends on it and on i alone.
        max_iter: the most steps for a replicate; 10,000 by default.
        progress: whether to show a bar. By default, on long runs in a terminal or notebook.
    """
    n, max_iter = checks.whole_number("n", n, 2), loop.check_max_iter(max_iter)
    with double_precision(), contextlib.closing(Monitor(progress)) as monitor:
        setting = Setting(fit, x, weights, labels, replicates=n)
        fit, model, data = setting.fit, setting.model, setting.data
        draw = _drawing(setting, seed_words(seed))
        replicator = Replicator(setting.runner, draw, monitor)
        if len(data) < 2 and not replicator.parametric:
            raise ValueError("A bootstrap needs at least two rows to resample; this fit has one.")
        tol = setting.tol if model.row_leaves else min(setting.tol, MAX_TOL * data.row_weight)
        starts = jax.tree.map(lambda a: np.broadcast_to(a, (n, *a.shape)), fit.working_params)
        outcomes = replicator.run(starts, draw, tol, max_iter)
        failed = (outcomes.status == Status.NON_FINITE.code) | ~np.isfinite(outcomes.objective)
        if (~failed).sum() < 2:
            raise ValueError("The replicates have no finite objective; see jaxem.diagnose(fit).")
        params, aligner = tree_take(outcomes.params, ~failed), Aligner(model)
        _relabel(setting, replicator, aligner, params)
        moved, collapsed = np.zeros((2, n), bool)
        moved[~failed], left = _moved(setting, replicator, aligner, params)
        if review := model.review(params, data):
            collapsed[~failed] = (review.causes != "").any(axis=1)

    assign(outcomes.params, ~failed, params)
    shown = fit.restarts.in_data_units(outcomes.params)
    for leaf, shared in zip(jax.tree.leaves(shown), aligner.shared, strict=True):
        leaf[failed | (not shared)] = np.nan
    notes = [f"The fit is {left:.2g} nats short of the optimum that they surround."] * bool(left)
    notes += [f"{text.listing(model.row_leaves)}: NaN, as no row is in every replicate."] * bool(
        model.row_leaves
    )
    converged = outcomes.status == Status.CONVERGED.code
    return Bootstrap(fit, shown, moved, collapsed, converged, failed, replicator.parametric, notes)
