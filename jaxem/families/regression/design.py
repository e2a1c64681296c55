"""A regression's columns: their units, those that add nothing, and a prior in their terms."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import constraints
from jaxem.core.data import Dataset
from jaxem.core.model import Module
from jaxem.core.numerics import namespace
from jaxem.core.priors import NormalInverseGamma
from jaxem.families.gaussian.forms import FORMS
from jaxem.families.gaussian.frame import FLOOR, Frame

# A column is aliased if earlier ones leave under this share of its length.
ALIASED = 1e-6
# The least residual standard deviation, against the size of the numbers that a residual is of.
ROUNDING = 1e-14
# The default prior has as much information about the coefficients as this many rows.
PRIOR_ROWS = 0.01


def _independent(root: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Those of the candidate columns that are not linear in earlier ones."""
    live, rest = candidates.copy(), root.copy()
    for j in np.flatnonzero(candidates):
        length = np.linalg.norm(rest[:, j])
        live[j] = length > ALIASED * np.linalg.norm(root[:, j])
        if live[j]:
            rest -= np.outer(rest[:, j] / length, rest[:, j] / length @ rest)
    return live


class Hyper(NamedTuple):
    """A `NormalInverseGamma` for centred coefficients, in working units."""

    mean: Any
    precision: Any
    scale: Any


class Design(Module):
    """The units of the terms [1, x]. Without an intercept, the first is held at zero.

    Parameters are scaled but not centred, so that each entry is one of the user's and can be
    held. The arithmetic is on centred columns, where an offset costs no precision.
    """

    live: np.ndarray
    """The terms whose coefficients are estimated."""
    scale: np.ndarray
    """The unit of each term, and last that of y."""
    centre: np.ndarray
    """What is taken off each term, and last off y, in those units."""
    extent: np.ndarray
    """The typical square of each term after that."""
    frame: Frame | None = None
    pooled: Hyper | None = None
    """What a prior leaves out, from one regression on all rows."""

    @classmethod
    def plain(cls, p: int, intercept: bool) -> Self:
        """The data's own units."""
        live = np.arange(p + 1) >= (not intercept)
        return cls(live, np.ones(p + 2), np.zeros(p + 2), np.ones(p + 1))

    @classmethod
    def learn(cls, data: Dataset, intercept: bool, k: int) -> Self:
        """The design of a table with y last."""
        frame = Frame.learn(data, FORMS["diag"])
        if frame.constant[-1]:
            raise ValueError(f"y is {frame.units.centre[-1]:g} in every row: nothing to explain.")
        offsets = frame.units.centre / frame.units.scale
        units = frame.units.replace(centre=frame.units.centre * intercept)
        # Unlike a covariance, one variance needs no margin to be factorised.
        least = max(FLOOR * frame.floor[-1] ** 0.5, ROUNDING * abs(offsets[-1]))
        frame = frame.replace(units=units, floor=np.full(len(offsets), least**2))

        root: Any = np.empty((0, len(offsets) + 1))
        for _, rows in data.scan():
            z = np.column_stack([np.ones(len(rows.x)), units.to_working(rows.x)])
            z *= np.sqrt(rows.weights / data.total_weight)[:, None]
            root = np.linalg.qr(np.vstack([root, z[~np.isnan(z[:, -1])]]), mode="r")
        terms, y = root[:, :-1], root[:, -1]
        live = _independent(terms, cls.plain(len(offsets) - 1, intercept).live)
        mean = np.zeros(len(live))
        mean[live] = np.linalg.lstsq(terms[:, live], y)[0]
        variance = max(((y - terms @ mean) ** 2).sum(), least**2)
        return cls(
            live,
            np.append(1, units.scale),
            np.append(0, offsets * intercept),
            np.append(1, 1 + (offsets[:-1] * (not intercept)) ** 2),
            frame,
            Hyper(mean, PRIOR_ROWS * terms.T @ terms, np.asarray(variance / k**2)),
        )

    def padded(self, coefficients: Any) -> Any:
        """With a zero for the intercept, if they have none."""
        lacking = len(self.live) - coefficients.shape[-1]
        widths = [(0, 0)] * (coefficients.ndim - 1) + [(lacking, 0)]
        return namespace(coefficients).pad(coefficients, widths)

    def centred(self, coefficients: Array, sign: int = 1) -> Float[Array, "k 1+p"]:
        """Coefficients for the centred columns; or with a sign of -1, from them."""
        b = self.padded(coefficients)
        return b.at[..., 0].add(sign * (b @ self.centre[:-1] - self.centre[-1]))

    def units(self, size: int) -> np.ndarray:
        """The unit of each of the last `size` coefficients."""
        return (self.scale[-1] / self.scale[:-1])[-size:]

    def hyper(self, prior: NormalInverseGamma, size: int) -> Hyper:
        """A prior on `size` coefficients, in working units."""
        if self.pooled is None and any(getattr(prior, name) is None for name in Hyper._fields):
            raise ValueError(
                "Outside `fit`, a NormalInverseGamma prior needs its mean, precision and scale."
            )
        mean, precision, scale = self.pooled or (None, None, None)
        if prior.mean is not None:
            mean = self.centred(jnp.broadcast_to(prior.mean, (size,)) / self.units(size))
        if prior.precision is not None:
            uncentre = jnp.eye(len(self.live)).at[0].add(-self.centre[:-1])
            slopes = (uncentre / self.scale[:-1, None])[-size:]
            precision = slopes.T @ _matrix(prior.precision, size) @ slopes
        if prior.scale is not None:
            scale = prior.scale / self.scale[-1] / self.scale[-1]
        return Hyper(mean, precision, scale)


def _matrix(value: Any, size: int) -> Any:
    return value if value.ndim == 2 else value * np.eye(size)


def check_prior(prior: NormalInverseGamma, size: int) -> None:
    """Refuse a prior that does not suit `size` coefficients."""
    for name, value, most in (("mean", prior.mean, 1), ("precision", prior.precision, 2)):
        if value is not None and (value.ndim > most or set(value.shape) - {size}):
            raise ValueError(
                f"The prior's {name} has shape {value.shape}, for {size} coefficients."
            )
        if value is not None and not np.isfinite(value).all():
            raise ValueError(f"The prior's {name} must be finite.")
    if prior.precision is not None:
        matrix = _matrix(prior.precision, size)
        if rule := constraints.PositiveDefinite(matrix.shape).violation(matrix):
            raise ValueError(f"The prior's precision must {rule}.")


class Coefficients(constraints.Constraint):
    """Any coefficients, by their centred values in residual standard deviations."""

    design: Any = None
    sd: Any = 1.0

    def constrain(self, free: Array) -> Array:
        size = self.shape[-1]
        return self.design.centred(free * self.sd, -1)[..., -size:]

    def unconstrain(self, value: Array) -> Array:
        return self.design.centred(value)[..., -self.shape[-1] :] / self.sd
