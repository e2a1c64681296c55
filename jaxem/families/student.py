"""Student's t: a Gaussian whose precision each row multiplies by u ~ Gamma(dof / 2, dof / 2)."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import checks, constraints
from jaxem.core.chunks import Cost
from jaxem.core.data import Dataset
from jaxem.core.model import Review
from jaxem.core.numerics import safe_divide
from jaxem.families.family import Family
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.families.gaussian.density import LOG_2PI
from jaxem.families.gaussian.gaps import Gappy

# Near 0 any single row makes the likelihood unbounded, and for light tails it rises for ever.
MIN_DOF, MAX_DOF = 0.5, 200.0
START_DOF = 10.0
# In a start, a row counts half at this many typical deviations from the centre of the data.
START_REACH = 5.0
# Each step of `_best_dof` divides the error by at least 5, from 1.5%.
DOF_STEPS = 12


class StudentTParams(NamedTuple):
    """`scales` are shaped as a Gaussian's covariances, and are (dof - 2) / dof times the t's."""

    means: Float[Array, "k d"]
    scales: Float[Array, "..."]
    dof: Float[Array, " k"]

    @property
    def normal(self) -> GaussianParams:
        """The Gaussian of the rows with u = 1."""
        return GaussianParams(self.means, self.scales)


class Between(constraints.UnitInterval):
    """Entries from `low` to `high`, by logits on a log scale. If those are equal, a constant."""

    low: float = eqx.field(static=True, default=MIN_DOF)
    high: float = eqx.field(static=True, default=MAX_DOF)

    def constrain(self, free: Array) -> Array:
        if self.low == self.high:
            return jnp.full(self.shape, self.low, free.dtype)
        return self.low * (self.high / self.low) ** super().constrain(free)

    def unconstrain(self, value: Array) -> Array:
        if self.low == self.high:
            return value[..., :0]
        share = jnp.log(value / self.low) / np.log(self.high / self.low)
        return super().unconstrain(jnp.clip(share, 1e-7, 1 - 1e-7))

    def violation(self, value: np.ndarray) -> str | None:
        if not ((value < self.low) | (value > self.high)).any():
            return None
        if self.low == self.high:
            return f"be {self.low:g}, as in the family"
        return f"lie between {self.low:g} and {self.high:g}; StudentT(dof=...) takes any value"

    def count(self, fixed: np.ndarray) -> int:
        return 0 if self.low == self.high else super().count(fixed)


def _best_dof(excess: Array) -> Array:
    """Solve log(dof / 2) - digamma(dof / 2) = excess, the mean of u - log u - 1."""
    excess = jnp.maximum(excess, 0.5 / MAX_DOF)
    half = (3 - excess + jnp.sqrt((excess - 3) ** 2 + 24 * excess)) / (12 * excess)
    half = jax.lax.fori_loop(
        0, DOF_STEPS, lambda _, h: h * (jnp.log(h) - digamma(h)) / excess, half
    )
    return jnp.clip(2 * half, MIN_DOF, MAX_DOF)


class StudentT(Family):
    """Multivariate t components, which outliers do not drag. NaN is a missing cell.

    log p(x, u) = c + (a - 1) log u + u q(x), with a = (dof + d) / 2 and the Gaussian's quadratic
    q = -(dof + squared distance) / 2. Eta is [c, a, q]. The density integrates u out, so its
    gradient holds the count, the sum of log u, and the moments weighted by u.

    Args:
        covariance: the form of the scales: "full", "tied", "diag" or "spherical".
        prior: a `NormalInverseWishart` on the means and scales, for MAP estimates.
        dof: the degrees of freedom. By default each component learns its own, from 0.5 to 200.
    """

    normal: Gaussian
    dof: float | None = eqx.field(static=True)

    def __init__(self, covariance: str = "full", prior: Any = None, *, dof: float | None = None):
        self.normal = Gaussian(covariance, prior)
        self.dof = None if dof is None else checks.real_number("dof", dof, above=True)
        self.width = None

    def _live(self, d: int) -> Any:
        """The columns that vary. A constant one would pass for evidence that u is large."""
        frame = self.normal.frame
        if frame is None or self.normal.form.isotropic:
            return np.ones(d, bool)
        return ~(frame.constant | frame.dependent)

    def features(self, x: Float[Array, "d n"]) -> Float[Array, "f n"]:
        return self.normal.features(x)

    def natural(self, params: StudentTParams) -> Float[Array, "k f"]:
        half, d = params.dof / 2, params.means.shape[1]
        constant = -(self.normal.precision(params.normal)[2] + d * LOG_2PI) / 2
        q = self.normal.natural(params.normal).at[:, 0].add(-constant - half)
        c = constant + half * jnp.log(half) - gammaln(half)
        return jnp.column_stack([c, half + self._live(d).sum() / 2, q])

    def _given_row(self, eta: Array, x: Array | Gappy) -> tuple[Array, Array, Array]:
        """p(x, u) as exp(rest) u^(shape - 1) exp(-rate u), with missing cells integrated out."""
        c, a, q = eta[:, :1], eta[:, 1:2], eta[:, 2:]
        once = self.normal.log_density(q, x)
        if not isinstance(x, Gappy):
            return c, a, -once
        # The integral over m cells is exp(-rate u) u^(-m / 2) times a constant: two u give both.
        missing = jnp.isnan(x.values).astype(eta.dtype)
        rate = once - self.normal.log_density(2 * q, x) - missing.sum(axis=0) * float(np.log(2)) / 2
        return c + once + rate, a - (missing * self._live(len(missing))[:, None]).sum(0) / 2, rate

    def log_density(self, eta: Float[Array, "k f"], x: Array | Gappy) -> Float[Array, "k n"]:
        rest, shape, rate = self._given_row(eta, x)
        return rest + gammaln(shape) - shape * jnp.log(rate)

    def m_step(self, stats: Float[Array, "k f"]) -> StudentTParams:
        return self.update(stats, None, None)

    def update(
        self, stats: Array, params: StudentTParams | None, fixed: StudentTParams | None
    ) -> StudentTParams:
        rows, log_u, moments = stats[:, 0], stats[:, 1], stats[:, 2:]
        normal = self.normal.update(moments, params and params.normal, fixed and fixed.normal, rows)
        if self.dof is not None:
            return StudentTParams(*normal, jnp.full_like(rows, self.dof))
        dof = _best_dof(safe_divide(moments[:, 0] - log_u, rows, 2.0) - 1)
        return StudentTParams(*normal, jnp.where(rows > 0, dof, params.dof) if params else dof)

    def constraints(self, params: StudentTParams) -> Any:
        dof = Between(params.dof.shape, self.dof or MIN_DOF, self.dof or MAX_DOF)
        return StudentTParams(*self.normal.constraints(params.normal), dof)  # type: ignore[arg-type]

    def start(self, x: Array, shares: Float[Array, "k n"]) -> StudentTParams:
        dof = jnp.full(len(shares), self.dof or START_DOF, float)
        # One outlier would otherwise set the scale of its component, and through pooling of all.
        calm = shares / (1 + (self.embed(x) ** 2).mean(axis=0) / START_REACH**2)
        calm *= safe_divide(shares.sum(axis=1), calm.sum(axis=1))[:, None]
        return StudentTParams(*self.normal.start(x, calm), dof)

    def amplification(self, params: StudentTParams, active: Array) -> Array:
        gamma_terms = (params.dof * jnp.log1p(params.dof)).max()
        return self.normal.amplification(params.normal, active) + gamma_terms

    def cost(self, x: Any, k: int, anchored: bool) -> Cost:
        shared, own, flops, _ = self.normal.cost(x, k, anchored)
        passes = 1 + isinstance(x, Gappy)
        return Cost(shared, passes * (own + 2 * k), passes * flops)

    def impute(self, eta: Array, x: Any, shares: Array, key: PRNGKeyArray | None) -> Array:
        means = self.normal.impute(eta[:, 2:], x, shares, None)
        if key is None or not isinstance(x, Gappy):
            return means
        normal_key, u_key = jax.random.split(key)
        shape, rate = ((shares * part).sum(axis=0) for part in self._given_row(eta, x)[1:])
        noise = self.normal.impute(eta[:, 2:], x, shares, normal_key) - means
        return means + noise * jnp.sqrt(rate / jax.random.gamma(u_key, shape))

    def sample(self, rng: np.random.Generator, params: StudentTParams, z: np.ndarray) -> np.ndarray:
        means = self.normal.to_data_units(params.normal).means[z]
        u = rng.gamma(params.dof[z] / 2, 2 / params.dof[z])
        return means + (self.normal.sample(rng, params.normal, z) - means) / np.sqrt(u)[:, None]

    @property
    def name(self) -> str:
        dof = "" if self.dof is None else f", dof={self.dof:g}"
        return f"StudentT({self.normal.covariance!r}{dof})"

    def columns(self, params: StudentTParams, names: list[str]) -> dict[str, np.ndarray]:
        return {"(dof)": np.asarray(params.dof)} | self.normal.columns(params.normal, names)

    # The rest is the Gaussian's: priors, seeding, units, missing cells and collapse.

    def with_prior(self, prior: Any) -> Self:
        return self.replace(normal=self.normal.with_prior(prior))

    def log_prior(self, params: StudentTParams, active: Array) -> Array | float:
        return self.normal.log_prior(params.normal, active)

    def log_base(self, x: Any) -> Array | float:
        return self.normal.log_base(x)

    def embed(self, x: Array) -> Array:
        return self.normal.embed(x)

    def locate(self, params: StudentTParams) -> Array | None:
        return self.normal.locate(params.normal)

    def around(self, params: StudentTParams, dtype: str) -> Self:
        return self.replace(normal=self.normal.around(params.normal, dtype))

    def recentre(self, stats: Array, source: Self) -> Array:
        return jnp.hstack([stats[:, :2], self.normal.recentre(stats[:, 2:], source.normal)])

    def for_stream(self) -> Self:
        return self.replace(normal=self.normal.for_stream())

    def encode(self, x: Any) -> Any:
        return self.normal.encode(x)

    def to_data_units(self, params: StudentTParams) -> StudentTParams:
        return StudentTParams(*self.normal.to_data_units(params.normal), params.dof)

    def to_working_units(self, params: StudentTParams) -> StudentTParams:
        return StudentTParams(*self.normal.to_working_units(params.normal), params.dof)

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        normal, data = self.normal.bind(data, k)
        return self.replace(normal=normal, width=normal.width), data

    def blank(self, k: int) -> StudentTParams:
        return StudentTParams(*self.normal.replace(width=self.width).blank(k), np.full(k, np.nan))  # type: ignore[arg-type]

    def split(self, x: np.ndarray) -> Iterator[tuple[Any, Any]]:
        return self.normal.split(x)

    def with_gaps(self, x: Array) -> Gappy:
        return self.normal.with_gaps(x)

    def uninformed(self, params: StudentTParams) -> StudentTParams | None:
        normal = self.normal.uninformed(params.normal)
        return normal and StudentTParams(*normal, params.dof)

    def review(
        self, params: StudentTParams, sizes: np.ndarray, fixed: StudentTParams | None, data: Dataset
    ) -> Review | None:
        review = self.normal.review(params.normal, sizes, fixed and fixed.normal, data)
        return review and review._replace(widened=params._replace(scales=review.widened[1]))

    def ellipses(self, params: StudentTParams) -> tuple[np.ndarray, np.ndarray]:
        return self.normal.ellipses(params.normal)

    def data_notes(self, data: Dataset) -> list[str]:
        return self.normal.data_notes(data)

    def for_scoring(self, params: StudentTParams) -> tuple[Self, StudentTParams]:
        normal, fitted = self.normal.for_scoring(params.normal)
        return self.replace(normal=normal), StudentTParams(*fitted, params.dof)
