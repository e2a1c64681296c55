"""Factor analysis: its density, with starts, data handling and reports."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxem.core import checks, text
from jaxem.core.chunks import Cost, Rows, n_rows
from jaxem.core.data import Dataset
from jaxem.core.leaves import overlay
from jaxem.core.numerics import safe_divide, tree_take
from jaxem.families.gaussian import Gaussian, collapse
from jaxem.families.gaussian.frame import Frame
from jaxem.families.gaussian.gaps import Gappy, zero_filled
from jaxem.models.factors import moments, rotations
from jaxem.models.factors.density import FactorDensity, FactorParams, orthonormaliser

# The steps of subspace iteration in a start.
START_STEPS = 6
# A varied start weighs each column by a variance that is up to this many times too small.
START_RANGE = 100.0
# A noise under this share of what the other columns leave unexplained is reported as vanishing.
HEYWOOD = 1e-3


class FactorAnalysis(FactorDensity):
    """x = mean + loadings z + e, with k standard normal factors z and independent normal noise e.

    NaN is a missing cell. `fit.posterior(x)` gives each row's expected factors.

    Args:
        k: the number of factors.
        isotropic: whether all columns have one noise variance, which is probabilistic PCA.
    """

    columns: tuple[str, ...] | None = eqx.field(static=True, repr=False)

    strategies: ClassVar[tuple[str, ...]] = ("principal", "random")
    default_dtype: ClassVar[str | None] = "float64"

    def __init__(self, k: int, *, isotropic: bool = False) -> None:
        self.k, self.isotropic = checks.whole_number("k", k), checks.flag("isotropic", isotropic)
        self.cells = Gaussian("spherical" if isotropic else "diag")
        self.complete, self.columns, self.anchor, self.fixed = False, None, None, None

    def start(
        self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: FactorParams | None
    ) -> FactorParams:
        """Principal components of the scaled columns. Their weights settle which maximum is met."""
        x, shares = rows.x.astype(float), rows.weights / rows.weights.sum()
        seen = ~jnp.isnan(x) @ shares
        mean = safe_divide(zero_filled(x) @ shares, seen)
        y = zero_filled(x - mean[:, None]) * jnp.sqrt(safe_divide(shares, seen[:, None]))
        variances, floor = (y * y).sum(axis=1), 4 * self.floor(y.dtype)
        uniform = jax.random.uniform(key, (len(x), 1 + self.k), y.dtype)
        # Cubed, so that few columns stand out.
        guess = (variances + floor) / START_RANGE ** (strategy * uniform[:, 0] ** 3)
        held = jnp.full(uniform[:, 1:].shape, jnp.nan) if given is None else given.loadings

        def improve(_: Array, loadings: Array) -> Array:
            pull = loadings if self.isotropic else loadings / guess[:, None]
            scores = y.T @ (pull @ orthonormaliser(loadings.T @ pull))
            return jnp.where(jnp.isnan(held), y @ scores @ orthonormaliser(scores.T @ scores), held)

        first = (uniform[:, 1:] - 0.5) * jnp.sqrt(guess)[:, None]
        loadings = jax.lax.fori_loop(0, START_STEPS, improve, first)
        left = jnp.maximum(variances - (loadings**2).sum(axis=1), 0)
        # No more than the residuals, as a noise that is too large starves the weaker factors.
        left += variances * safe_divide(left, variances).mean() * (0.1 * (not self.isotropic))
        return FactorParams(mean, loadings, (left.mean() if self.isotropic else left) + floor)

    @property
    def frame(self) -> Frame:
        """The columns' units, once bound."""
        assert self.cells.frame is not None
        return self.cells.frame

    def _rescaled(self, params: FactorParams, sign: int) -> FactorParams:
        if self.cells.frame is None:
            return params
        units = self.frame.units
        mean, scale = (units.to_data if sign > 0 else units.to_working), units.scale**sign
        unit = scale[0] if self.isotropic else scale
        loadings = params.loadings * scale[:, None]
        return FactorParams(mean(params.mean), loadings, params.noise * unit * unit)

    def to_data_units(self, params: FactorParams) -> FactorParams:
        return self._rescaled(params, 1)

    def to_working_units(self, params: FactorParams) -> FactorParams:
        return self._rescaled(params, -1)

    def read(self, data: Any) -> Dataset:
        table = self.cells.read(data)
        if (d := table.x.shape[1]) <= self.k:
            raise ValueError(
                f"x has {text.counted(d, 'column')}, which cannot be explained by "
                f"{text.counted(self.k, 'factor')}; k must be less than the number of columns."
            )
        return table

    def check(self, data: Dataset) -> None:
        self.cells.check(data)

    def bind(self, data: Dataset) -> tuple[Self, Dataset]:
        cells, data = self.cells.bind(data, 1)
        if data.total_rows <= self.k + 1:
            raise ValueError(
                f"x has {text.counted(data.total_rows, 'row')} with values, which "
                f"{text.counted(self.k, 'factor')} would fit exactly; it needs at least k + 2."
            )
        complete = not any(np.isnan(rows.x.min()) for _, rows in data.scan())
        return self.replace(cells=cells, complete=complete, columns=data.columns), data

    def condense(self, data: Dataset) -> Dataset:
        return moments.condense(data, self.frame)

    def blank(self) -> FactorParams:
        d = self.cells.width
        assert d is not None
        shapes = d, (d, self.k), () if self.isotropic else d
        return FactorParams(*(np.full(shape, np.nan) for shape in shapes))  # type: ignore[arg-type]

    def split(self, x: np.ndarray) -> Iterator[tuple[Any, Any]]:
        return self.cells.split(x)

    def with_gaps(self, x: Array) -> Gappy:
        return self.cells.with_gaps(x)

    def cost(self, x: Any, anchored: bool) -> Cost:
        k, gappy = self.k + 1, isinstance(x, Gappy)
        d = (x.values if gappy else x).shape[1]
        own, flops = 3 * d + 6 * k + gappy * k * k * (4 + k / 4), 4 * d * k * (3 + gappy * 2 * k)
        return Cost(shared=d * (1 + gappy), own=own, flops=flops)

    def default_restarts(self, data: Dataset) -> int | None:
        # Every other stationary point of probabilistic PCA is a saddle.
        return 1 if self.isotropic and self.complete and self.fixed is None else None

    def for_scoring(self, params: FactorParams) -> tuple[Self, FactorParams]:
        return self.replace(complete=False), params

    def sample(
        self, rng: np.random.Generator, params: FactorParams, n: int
    ) -> tuple[np.ndarray, np.ndarray]:
        z, errors = np.hsplit(rng.standard_normal((n, self.k + len(params.mean))), [self.k])
        x = params.mean + z @ params.loadings.T + errors * np.sqrt(params.noise)
        return self.frame.units.to_data(x), z

    # Rotations.

    @property
    def _held(self) -> np.ndarray:
        return np.asarray((self.fixed or self.blank()).loadings)

    def canonical(self, params: FactorParams) -> FactorParams:
        each = [
            rotations.canonical(tree_take(params, i), self._held) for i in range(n_rows(params))
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *each)

    def align(self, params: FactorParams, reference: FactorParams) -> FactorParams:
        return rotations.nearest(params, reference, self._held)

    def flat_directions(self, params: FactorParams) -> FactorParams:
        turns: Any = rotations.turns(np.asarray(params.loadings))
        still = jax.tree.map(lambda leaf: np.zeros((len(turns), *leaf.shape)), params)
        return still._replace(loadings=turns)

    # Results.

    @property
    def name(self) -> str:
        return f"FactorAnalysis({self.k}{', isotropic=True' * self.isotropic})"

    @property
    def _void(self) -> np.ndarray:
        """The constant columns, unless they are evidence on a noise that all share."""
        return self.frame.constant & (not self.isotropic)

    def not_estimated(self) -> FactorParams:
        void: Any = np.where(self._void, 0, np.nan)
        known = FactorParams(void, void[:, None], np.nan if self.isotropic else void)  # type: ignore[arg-type]
        return overlay(self.fixed or self.blank(), known)

    def _excess(self) -> tuple[int, int]:
        """The free parameters less rotations, and how many of them a covariance has no room for."""
        held, d = self.not_estimated(), int((~self._void).sum())
        count = super().count_params() - rotations.count_turns(self._held[~self._void])
        return count, max(0, count - int(np.isnan(held.mean).sum()) - d * (d + 1) // 2)

    def count_params(self) -> int:
        count, excess = self._excess()
        return count - excess

    def data_notes(self, data: Dataset) -> list[str]:
        notes = []
        if self._void.any():
            notes.append(
                f"Constant: {self._name(self._void)}. Such a column says nothing of the factors; "
                "its tiny noise is arbitrary, and so is what it adds to the log-likelihood."
            )
        if self._excess()[1]:
            notes.append(
                "There are more parameters than the covariance has entries, so many different "
                "loadings fit equally well; use fewer factors."
            )
        return notes

    def notes(self, params: FactorParams, n: float) -> list[str]:
        free = np.isnan(self.not_estimated().noise)
        scaled = params.loadings / np.sqrt(params.noise)[..., None]
        leverage = (np.linalg.qr(np.vstack([scaled, np.eye(self.k)]))[0][: -self.k] ** 2).sum(
            axis=1
        )
        vanishing = free & (1 - leverage < HEYWOOD) & (not self.isotropic)
        exact = free & (params.noise < collapse.ON_FLOOR * self.floor()) & ~vanishing
        causes = {
            "A Heywood case: the likelihood is highest with no noise in {}, so a factor merely "
            "copies each such column. Fewer factors or more rows may avoid it.": vanishing,
            "The factors fit {} exactly, so the noise is on its floor and the log-likelihood is "
            "arbitrary. Drop columns that repeat others, or use fewer factors.": exact,
        }
        return [cause.format(self._name(which)) for cause, which in causes.items() if which.any()]

    def _name(self, which: np.ndarray) -> str:
        names = map(Dataset(None, self.columns).column_name, np.flatnonzero(which))
        return "every column" if which.all() else text.listing(list(names))

    def describe(self, params: FactorParams, names: list[str]) -> str:
        noise = np.broadcast_to(params.noise, len(names))
        shown = params.loadings.T[: text.COLUMNS]
        header = ["", "mean", *(f"factor {j}" for j in range(len(shown))), "noise"]
        return text.table(header, zip(names, params.mean, *shown, noise, strict=True))

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        return {
            "covariance": lambda fit: _covariance(fit.params),
            "uniquenesses": lambda fit: _uniquenesses(fit.working_params),
        }

    def ellipses(self, params: FactorParams) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(params.mean)[None], _covariance(params)[None]


def _covariance(params: FactorParams) -> np.ndarray:
    return np.asarray(params.loadings @ params.loadings.T + params.noise * np.eye(len(params.mean)))


def _uniquenesses(params: FactorParams) -> np.ndarray:
    return np.asarray(params.noise / (params.noise + (params.loadings**2).sum(axis=1)))
