"""The affine frame in which a Gaussian is fitted, and the floor under its variances."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import text
from jaxem.core.data import Dataset
from jaxem.core.model import Module
from jaxem.core.units import SAMPLE_ROWS, Units, describe_columns
from jaxem.families.gaussian.forms import Form, GaussianParams
from jaxem.families.gaussian.gaps import zero_filled

# The least standard deviation, as a share of a column's tightest group. Real clusters stay far
# above it, and a collapsed covariance can still be factorised.
FLOOR = 1e-4
# The standard deviation given to a constant column, in the data's units.
CONSTANT_SD = 1e-3
# That of a dependent column about its relation: enough to leave the covariance well conditioned.
DEPENDENT_FLOOR = 3e-3


def _find_relations(z: np.ndarray, tolerance: np.ndarray) -> dict[int, np.ndarray]:
    """For each column that is linear in earlier ones: its intercept and their coefficients."""
    design = np.column_stack([np.ones(len(z)), z])
    triangle = np.linalg.qr(design, mode="r") / np.sqrt(len(z))
    relations: dict[int, np.ndarray] = {}
    # A dependent column upsets the diagonal after it, so the first one found is solved and removed.
    free = np.arange(design.shape[1])
    while (thin := np.abs(np.diag(triangle))[1:] < tolerance[free[1:] - 1]).any():
        at = int(thin.argmax()) + 1
        relations[free[at] - 1] = np.zeros(design.shape[1])
        relations[free[at] - 1][free[:at]] = np.linalg.solve(triangle[:at, :at], triangle[:at, at])
        free, triangle = np.delete(free, at), np.linalg.qr(np.delete(triangle, at, 1), mode="r")
    return relations


class Frame(Module):
    """Standardised columns, in which a dependent column is replaced by its residual.

    A constant column or a residual is then exactly zero, on an axis of its own, with a floor of
    order one: it costs no precision and tells no component from another. Arrays are in working
    units.
    """

    units: Units
    floor: Float[np.ndarray, " d"]
    """The least variance."""
    resolution: Float[np.ndarray, " d"]
    """The least variance that a coded column can show. Only the ranking of restarts uses it."""
    spread: Float[np.ndarray, " d"]
    """Distances for seeding are measured in these."""
    constant: np.ndarray
    dependent: np.ndarray
    shear: Float[np.ndarray, "d d"] | None = None
    """Takes standardised columns to working ones, where some are dependent."""
    unshear: Float[np.ndarray, "d d"] | None = None
    log_unit: Float[np.ndarray, " d"] = eqx.field(kw_only=True)
    """The log-Jacobian of each column."""

    @classmethod
    def learn(cls, data: Dataset, form: Form) -> Self:
        """The frame for a table."""
        d = data.x.shape[1]
        sample = data.sample(max(SAMPLE_ROWS, 2 * d * form.correlated))
        columns = describe_columns(data, sample)
        constant = columns.spread == 0
        spread = np.where(constant, CONSTANT_SD, columns.spread)
        floor = np.where(constant, CONSTANT_SD, FLOOR * columns.tightest)
        step = columns.step
        if form.isotropic and not constant.all():
            spread = np.full(d, spread[~constant].max())
            floor, step = np.full(d, floor[~constant].min()), np.full(d, step[~constant].min())
        units = Units.near(columns.centre, spread)
        units.check_range(data)
        frame = cls(
            units,
            floor=np.maximum(floor / units.scale, 1e-50) ** 2,
            # A narrower normal would give the levels a total probability well above 1.
            resolution=(step / units.scale / 2) ** 2,
            spread=spread / units.scale,
            constant=constant,
            dependent=np.zeros(d, bool),
            log_unit=np.log(units.scale),
        )
        return frame._sheared(data, sample.x) if form.correlated else frame

    def _sheared(self, data: Dataset, sample: np.ndarray) -> Self:
        """The frame with the exact linear relations among complete columns taken out."""
        usable = np.flatnonzero(~self.constant & ~np.isnan(sample).any(axis=0))
        if len(usable) < 2 or len(np.unique(sample[: 4 * len(usable)], axis=0)) <= len(usable) + 1:
            return self
        tolerance = np.sqrt(self.floor)
        relations = _find_relations(self.units.to_working(sample)[:, usable], tolerance[usable])
        shear, centre = np.eye(len(tolerance)), self.units.centre.copy()
        for j, fit in relations.items():
            slopes = np.where(np.abs(fit[1:]) < 1e-3 * tolerance[usable[j]], 0, fit[1:])
            shear[usable[j], usable] -= slopes
            centre[usable[j]] += fit[0] * self.units.scale[usable[j]]
        dependent = np.isin(np.arange(len(shear)), usable[list(relations)])
        for _, rows in data.scan() if relations else ():
            z = Units(centre, self.units.scale).to_working(rows.x)
            residuals = np.abs(np.nan_to_num(z) @ shear.T).max(axis=0)
            dependent &= (residuals < 10 * tolerance) & ~((shear != 0) @ np.isnan(z).any(axis=0))
        if not dependent.any():
            return self
        sd = np.where(dependent, tolerance * DEPENDENT_FLOOR / FLOOR, 1)
        shear = np.where(dependent[:, None], shear, np.eye(len(shear))) / sd[:, None]
        return self.replace(
            units=Units(np.where(dependent, centre, self.units.centre), self.units.scale),
            floor=np.where(dependent, 1, self.floor),
            resolution=np.where(dependent, 0, self.resolution),
            dependent=dependent,
            shear=shear,
            unshear=np.diag(sd) + np.eye(len(sd)) - shear * sd[:, None],
            log_unit=self.log_unit + np.log(sd),
        )

    def unsheared(self, params: GaussianParams) -> tuple[Self, GaussianParams]:
        """The frame and parameters for rows that may lack a column of a relation."""
        frame = self.replace(shear=None, unshear=None, log_unit=np.log(self.units.scale))
        return frame, _transform(params, self.unshear)

    def opened(self) -> Self:
        """The frame for rows in which no column need stay constant or dependent."""
        log_unit, none = np.log(self.units.scale), np.zeros_like(self.constant)
        floor = self.floor * np.exp(2 * (self.log_unit - log_unit))
        return self.replace(
            shear=None, unshear=None, log_unit=log_unit, floor=floor, constant=none, dependent=none
        )

    def encode(self, x: Float[Array, "d n"]) -> Float[Array, "d n"]:
        """A chunk in working units. Missing cells stay NaN."""
        z = self.units.encode(x)
        return z if self.shear is None else jnp.where(jnp.isnan(z), z, self.shear @ zero_filled(z))

    def _variance_units(self, form: Form) -> tuple[Any, Any]:
        """Two factors, as their product may overflow when the covariance does not."""
        scale = self.units.scale[0] if form.isotropic else self.units.scale
        return scale, scale[:, None] if form.correlated else scale

    def to_data(self, params: GaussianParams, form: Form) -> GaussianParams:
        """Working parameters in the data's units."""
        means, covariances = _transform(params, self.unshear)
        a, b = self._variance_units(form)
        return GaussianParams(self.units.to_data(means), covariances * a * b)

    def to_working(self, params: GaussianParams, form: Form) -> GaussianParams:
        """The inverse of `to_data`."""
        a, b = self._variance_units(form)
        scaled = GaussianParams(self.units.to_working(params.means), params.covariances / a / b)
        return _transform(scaled, self.shear)

    def notes(self, data: Dataset) -> list[str]:
        """Name the columns that say nothing."""
        kinds = {"Constant": self.constant, "A linear function of earlier columns": self.dependent}
        return [
            f"{kind}: {text.listing([data.column_name(j) for j in np.flatnonzero(which)])}. "
            "Such a column says nothing about the components; its tiny variance is arbitrary, "
            "and so is what it adds to the log-likelihood."
            for kind, which in kinds.items()
            if which.any()
        ]


def _transform(params: GaussianParams, matrix: Any) -> GaussianParams:
    if matrix is None:
        return params
    covariances = matrix @ params.covariances @ matrix.T
    return GaussianParams(params.means @ matrix.T, (covariances + covariances.mT) / 2)
