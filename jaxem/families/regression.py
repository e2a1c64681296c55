"""Linear regressions with normal errors."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import constraints, linalg, text
from jaxem.core.chunks import Cost
from jaxem.core.data import Dataset
from jaxem.core.model import Review
from jaxem.core.numerics import safe_divide
from jaxem.core.priors import NormalInverseGamma
from jaxem.families import design as designs
from jaxem.families.design import Design
from jaxem.families.family import Family
from jaxem.families.gaussian import Gaussian, collapse
from jaxem.families.gaussian.density import LOG_2PI
from jaxem.families.gaussian.family import POOLED_ROWS
from jaxem.families.gaussian.forms import FORMS
from jaxem.families.gaussian.gaps import with_ones, zero_filled

DENSE = FORMS["full"].layout
# Sums of squares are trusted to this many roundoffs.
NOISE = 32


class RegressionParams(NamedTuple):
    """Coefficients with any intercept first, and residual variances: `[k]`, or one if tied."""

    coefficients: Float[Array, "k q"]
    variances: Float[Array, "..."]


def _step(squares: Float[Array, "k m m"], old: Array, free: Array, noise: float) -> tuple:
    """Least squares on the sums of squares of [terms, y], as a step in the `free` coefficients.

    A ridge the size of rounding leaves as it was whatever the rows do not determine. Also returns
    the inverse of the ridged Gram matrix.
    """
    squares = safe_divide(squares, squares[:, :1, :1])
    gram, both = squares[:, :-1, :-1], DENSE.outer(free, free)
    ridge = jnp.where(free, noise * DENSE.diagonal(gram) + noise**2, 1)
    inverse = linalg.invert(gram * both + DENSE.from_diagonal(ridge))[0] * both
    return DENSE.times(inverse, squares[:, :-1, -1] - DENSE.times(gram, old)), inverse


class Regression(Family):
    """y ~ Normal(coefficients . [1, x], variance), for data `(x, y)`. NaN in y is missing.

    The log-density is a quadratic form in [1, x, y], so the statistics are a Gaussian's. With an
    `anchor`, y is replaced by its residual from those coefficients, so that nothing cancels.

    Args:
        intercept: whether to add a column of ones.
        tied: whether all components have one variance.
        prior: a `NormalInverseGamma`, for MAP estimates.
    """

    intercept: bool = eqx.field(static=True, default=True, kw_only=True)
    tied: bool = eqx.field(static=True, default=False, kw_only=True)
    prior: NormalInverseGamma | None = None
    design: Design | None = eqx.field(default=None, kw_only=True, repr=False)
    response: str | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    anchor: Float[Array, "k 1+p"] | None = eqx.field(default=None, kw_only=True, repr=False)
    stats_dtype: str | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        for name in ("intercept", "tied"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.prior, NormalInverseGamma | None):
            raise ValueError(f"A Regression takes a NormalInverseGamma prior, not {self.prior!r}.")

    def with_prior(self, prior: Any) -> Self:
        return type(self)(prior, intercept=self.intercept, tied=self.tied)

    def _design(self, params: RegressionParams) -> Design:
        p = params.coefficients.shape[-1] - self.intercept
        return self.design or Design.plain(p, self.intercept)

    def _offsets(self, centred: Array) -> Array:
        return centred if self.anchor is None else centred - self.anchor

    def _pool(self, per_component: Array) -> Array:
        return per_component.sum() if self.tied else per_component

    def features(self, x: Float[Array, "1+p n"]) -> Float[Array, "f n"]:
        squares = DENSE.features(zero_filled(x)) * ~jnp.isnan(x[-1])
        return with_ones(squares)

    def natural(self, params: RegressionParams) -> Float[Array, "k f"]:
        b = self._offsets(self._design(params).centred(params.coefficients))
        variances = jnp.broadcast_to(params.variances, len(b))
        # The residual over its standard deviation is w . [1, x, y].
        w = jnp.hstack([-b, jnp.ones_like(b[:, :1])]) / jnp.sqrt(variances)[:, None]
        constant = -(w[:, 0] ** 2 + jnp.log(variances) + LOG_2PI) / 2
        precision = DENSE.outer(w[:, 1:], w[:, 1:])
        form = DENSE.pack(constant, -w[:, :1] * w[:, 1:], precision, self.anchor is not None)
        return jnp.hstack([jnp.zeros_like(form[:, :1]), form])

    def log_density(self, eta: Float[Array, "k f"], x: Array) -> Float[Array, "k n"]:
        if self.anchor is None:
            return eta @ self.features(x.astype(eta.dtype))
        residuals = zero_filled(x[-1]) - self.anchor @ with_ones(x[:-1])
        seen = jnp.broadcast_to(x, (len(eta), *x.shape)).at[:, -1].set(residuals).astype(eta.dtype)
        return eta[:, :1] + DENSE.residual_density(eta[:, 1:], seen) * ~jnp.isnan(x[-1])

    def shared_features(self, x: Array, dtype: Any) -> Array | None:
        return self.features(x.astype(dtype)) if self.anchor is None else None

    def m_step(self, stats: Float[Array, "k f"]) -> RegressionParams:
        k, size = len(stats), DENSE.square(stats[:, 1:], self.anchor is not None).shape[1] - 2
        zeros = jnp.zeros((k, size + self.intercept))
        return self.update(stats, RegressionParams(zeros, self._pool(jnp.ones(k))), None)

    def update(
        self, stats: Array, params: RegressionParams, fixed: RegressionParams | None
    ) -> RegressionParams:
        design, size = self._design(params), params.coefficients.shape[1]
        squares = DENSE.square(stats[:, 1:], self.anchor is not None)
        squares, rows = (squares + squares.mT) / 2, squares[:, 0, 0]
        filled, scale, pseudo_rows = rows > 0, 0.0, 0.0
        if self.prior is not None:
            mean, precision, scale = design.hyper(self.prior, size)
            mean = jnp.broadcast_to(self._offsets(mean), (len(rows), len(mean)))
            # The prior acts as rows whose y lies exactly on its mean.
            terms = jnp.concatenate([DENSE.from_diagonal(jnp.ones_like(mean)), mean[..., None]], 2)
            squares += filled[:, None, None] * (terms.mT @ precision @ terms)
            rows, pseudo_rows = rows + filled * design.live.sum(), self.prior.dof + 2

        noise = NOISE * float(jnp.finfo(self.stats_dtype or stats.dtype).eps)
        old = self._offsets(design.centred(params.coefficients))
        held = jnp.zeros(old.shape, bool)
        if fixed is not None:
            held = design.padded(~jnp.isnan(fixed.coefficients))
        step, inverse = _step(squares, old, design.live & ~held.at[:, 0].set(False), noise)
        # A held intercept is one linear equation in the centred coefficients.
        normal = held[:, :1] * (jnp.eye(old.shape[1])[0] - design.centre[:-1])
        pull = DENSE.times(inverse, normal)
        step -= pull * safe_divide((normal * step).sum(1), (normal * pull).sum(1))[:, None]

        w = jnp.hstack([-old - step, jnp.ones_like(old[:, :1])])
        divisor = self._pool(rows) + pseudo_rows
        variances = self._pool((w * DENSE.times(squares, w)).sum(axis=1)) + scale
        rounding = noise * self._pool((w**2 * DENSE.diagonal(squares)).sum(axis=1))
        variances = safe_divide(jnp.maximum(variances, rounding), divisor)
        variances = jnp.maximum(variances, self._floor(variances.dtype))
        step = step.at[:, 0].add(-step @ design.centre[:-1])
        return RegressionParams(
            params.coefficients + step[:, -size:],
            jnp.where(divisor > pseudo_rows, variances, params.variances),
        )

    def _floor(self, dtype: Any) -> Any:
        frame = self.design and self.design.frame
        return float(np.finfo(dtype).tiny) ** 0.5 if frame is None else frame.floor[-1]

    def log_prior(self, params: RegressionParams, active: Array) -> Array | float:
        if self.prior is None:
            return 0.0
        design, half = self._design(params), self.prior.dof / 2
        mean, precision, scale = design.hyper(self.prior, params.coefficients.shape[1])
        live, offset = design.live, design.centred(params.coefficients) - mean
        log_det = linalg.invert(precision * DENSE.outer(live, live) + jnp.diag(1.0 - live))[1]
        log_det += 2 * (live * jnp.log(design.scale[:-1])).sum()
        log_variances = jnp.log(params.variances) + 2 * jnp.log(design.scale[-1])
        distance = (offset * (offset @ precision)).sum(axis=1) / params.variances
        normal = (log_det - live.sum() * (log_variances + LOG_2PI) - distance) / 2
        rate = scale / 2 / params.variances
        gamma = half * jnp.log(rate) - rate - gammaln(half) - log_variances
        return jnp.where(active, normal + gamma / (active.sum() if self.tied else 1), 0).sum()

    def constraints(self, params: RegressionParams) -> Any:
        b, variances = params
        return RegressionParams(
            designs.Coefficients(b.shape, self._design(params), variances[..., None] ** 0.5),  # type: ignore[arg-type]
            constraints.Positive(variances.shape, self._floor(variances.dtype)),  # type: ignore[arg-type]
        )

    def embed(self, x: Array) -> Array:
        return Gaussian("diag", frame=self.design and self.design.frame).embed(x)

    def start(self, x: Array, shares: Float[Array, "k n"]) -> RegressionParams:
        design = self.design or Design.plain(len(x) - 1, self.intercept)
        z, shares = with_ones(zero_filled(x).astype(float)), shares * ~jnp.isnan(x[-1])
        noise, zeros = NOISE * float(jnp.finfo(z.dtype).eps), jnp.zeros((len(shares), len(x)))
        squares = jax.lax.map(lambda weights: DENSE.gram(z, weights), shares)
        b = _step(squares, zeros, jnp.broadcast_to(design.live, zeros.shape), noise)[0]
        rows, scatter = shares.sum(axis=1), (shares * (z[-1] - b @ z[:-1]) ** 2).sum(axis=1)
        scatter += POOLED_ROWS * scatter.sum() / rows.sum()
        variances = self._pool(scatter) / self._pool(rows + POOLED_ROWS)
        variances += 4 * self._floor(z.dtype) + noise**2 * (z[-1] ** 2).mean()
        return RegressionParams(design.centred(b, -1)[:, 1 - self.intercept :], variances)

    def around(self, params: RegressionParams, dtype: str) -> Self:
        anchor = self._design(params).centred(params.coefficients)
        return self.replace(anchor=jax.lax.stop_gradient(anchor), stats_dtype=dtype)

    def amplification(self, params: RegressionParams, active: Array) -> Array:
        design = self._design(params)
        ratios = 1 + design.centred(params.coefficients) ** 2 @ design.extent / params.variances
        return jnp.where(active, ratios if self.anchor is None else jnp.sqrt(ratios), 1).max()

    def encode(self, x: Array) -> Array:
        return x.astype(float) if self.design is None else self.design.frame.encode(x)

    def log_base(self, x: Array) -> Array | float:
        return 0.0 if self.design is None else -jnp.log(self.design.scale[-1]) * ~jnp.isnan(x[-1])

    def to_data_units(self, params: RegressionParams) -> RegressionParams:
        design, (b, variances) = self._design(params), params
        unit = design.scale[-1]
        return RegressionParams(b * design.units(b.shape[-1]), variances * unit * unit)

    def to_working_units(self, params: RegressionParams) -> RegressionParams:
        design, (b, variances) = self._design(params), params
        unit = design.scale[-1]
        return RegressionParams(b / design.units(b.shape[-1]), variances / unit / unit)

    def read(self, data: Any) -> Dataset:
        table = data if isinstance(data, Dataset) else designs.read_pair(data, self.response)
        if self.width not in (None, table.x.shape[1]):
            had, has = text.counted(self.width - 1, "column"), table.x.shape[1] - 1  # type: ignore[operator]
            raise ValueError(f"The model was fitted to an x of {had}, but this x has {has}.")
        return table

    def check(self, data: Dataset) -> None:
        designs.check_pair(data)

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        data, width = data.keep(designs.check_pair(data)), data.x.shape[1]
        if not any((~np.isnan(rows.x[:, -1])).any() for _, rows in data.scan()):
            raise ValueError("y has no value at all.")
        if width < 2:
            raise ValueError("A Regression needs the columns of x, and then that of y.")
        design = Design.learn(data, self.intercept, k)
        if self.prior is not None:
            designs.check_prior(self.prior, width - 1 + self.intercept)
            if self.prior.precision is not None:
                design = design.replace(live=Design.plain(width - 1, self.intercept).live)
        response = data.columns and data.columns[-1]
        return self.replace(width=width, design=design, response=response), data

    def blank(self, k: int) -> RegressionParams:
        assert self.width is not None
        shapes = (k, self.width - 1 + self.intercept), () if self.tied else k
        return RegressionParams(*(np.full(shape, np.nan) for shape in shapes))  # type: ignore[arg-type]

    def cost(self, x: Any, k: int, anchored: bool) -> Cost:
        return DENSE.cost(x.shape[1], k, anchored, None)

    @property
    def name(self) -> str:
        options = ["intercept=False"] * (not self.intercept) + ["tied=True"] * self.tied
        return f"Regression({', '.join(options)})"

    def uninformed(self, params: RegressionParams) -> RegressionParams:
        live = self._design(params).live[1 - self.intercept :]
        return params._replace(coefficients=np.where(live, params.coefficients, 0))  # type: ignore[arg-type]

    def review(
        self, params: RegressionParams, sizes: np.ndarray, fixed: Any, data: Dataset
    ) -> Review | None:
        if self.prior is not None or self.design is None:
            return None
        # The residuals are a Gaussian of one column, which needs a row more for each slope.
        frame = jax.tree.map(lambda leaf: leaf[-1:], self.design.frame)
        spread = np.broadcast_to(params.variances.reshape(len(sizes), -1), sizes.shape)[..., None]
        free = (sizes > 0) & (True if fixed is None else np.isnan(fixed.variances))
        floor, rows = np.broadcast_to(frame.floor, spread.shape), 3 / (2 + self.design.live.sum())
        widened, causes = collapse.review(
            FORMS["diag"], frame, spread, floor, rows * sizes, free, data
        )
        for r, j in np.argwhere(causes != ""):
            how = "exactly" if spread[r, j] < collapse.ON_FLOOR * frame.floor else "all but exactly"
            causes[r, j] = f"it fits {text.counted(max(1, round(sizes[r, j])), 'row')} {how}"
        variances = widened.max(axis=(1, 2)) if self.tied else widened[..., 0]
        return Review(params._replace(variances=variances), causes)

    def data_notes(self, data: Dataset) -> list[str]:
        assert self.design is not None
        names = [data.column_name(j) for j in np.flatnonzero(~self.design.live[1:])]
        return [
            f"Constant, or a linear function of earlier columns: {text.listing(names)}. "
            "Such a column adds nothing, so its coefficient is not estimated."
        ] * bool(names)

    def columns(self, params: RegressionParams, names: list[str]) -> dict[str, np.ndarray]:
        b, sds = params.coefficients, np.sqrt(params.variances)
        terms = dict(zip(["(intercept)"] * self.intercept + names, b.T, strict=False))
        return terms | {"(residual sd)": np.broadcast_to(sds, len(b))}

    def decode(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return table[:, :-1], table[:, -1]

    def impute(self, eta: Array, x: Array, shares: Array, key: PRNGKeyArray | None) -> Array:
        assert self.design is not None
        # The last row of the quadratic form is [b, -1] / (2 variance).
        last = DENSE.form(eta[:, 1:], self.anchor is not None)[:, -1]
        b = -last[:, :-1] / last[:, -1:] + (0 if self.anchor is None else self.anchor)
        y = b @ with_ones(x[:-1])
        if key is not None:
            y += jax.random.normal(key, x[-1].shape) / jnp.sqrt(-2 * last[:, -1:])
        return self.design.frame.units.to_data(x.at[-1].set((shares * y).sum(axis=0)).T).T

    def sample(self, rng: np.random.Generator, params: RegressionParams, z: np.ndarray) -> Any:
        raise ValueError(
            "A regression has no model of x; draw y for given x with fit.impute((x, None), seed=0)."
        )
