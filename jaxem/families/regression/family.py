"""The regression family: its density, with starts, data handling and reports."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import checks, text
from jaxem.core.chunks import Cost
from jaxem.core.data import Dataset
from jaxem.core.model import Review
from jaxem.core.numerics import safe_divide
from jaxem.core.priors import NormalInverseGamma
from jaxem.families.gaussian import Gaussian, collapse
from jaxem.families.gaussian.family import POOLED_ROWS
from jaxem.families.gaussian.forms import FORMS
from jaxem.families.gaussian.gaps import with_ones, zero_filled
from jaxem.families.regression import design as designs
from jaxem.families.regression import pairs
from jaxem.families.regression.density import (
    DENSE,
    NOISE,
    RegressionDensity,
    RegressionParams,
    least_squares,
)
from jaxem.families.regression.design import Design

# The share of starts with a trimmed component; its steps; and the squared residual, against the
# mean of the rows that it has, beyond which a step drops a row.
TRIM_SHARE, TRIM_STEPS, TRIM = 0.4, 12, 1.5


class Regression(RegressionDensity):
    """y ~ Normal(coefficients . [1, x], variance), for data `(x, y)`. NaN in y is missing.

    Args:
        intercept: whether to add a column of ones.
        tied: whether all components have one variance.
        prior: a `NormalInverseGamma`, for MAP estimates.
    """

    def __check_init__(self) -> None:
        for name in ("intercept", "tied"):
            checks.flag(name, getattr(self, name))
        if not isinstance(self.prior, NormalInverseGamma | None):
            raise ValueError(f"A Regression takes a NormalInverseGamma prior, not {self.prior!r}.")

    def with_prior(self, prior: Any) -> Self:
        return type(self)(prior, intercept=self.intercept, tied=self.tied)

    def embed(self, x: Array) -> Array:
        return Gaussian("diag", frame=self.frame).embed(x)

    def _lines(self, x: Array, shares: Float[Array, "k n"]) -> tuple[Array, Float[Array, "k n"]]:
        """Centred coefficients by weighted least squares, and the squared residuals."""
        live = (self.design or Design.plain(len(x) - 1, self.intercept)).live
        z, zeros = with_ones(zero_filled(x).astype(float)), jnp.zeros((len(shares), len(x)))
        squares = jax.lax.map(lambda weights: DENSE.gram(z, weights * ~jnp.isnan(x[-1])), shares)
        noise = NOISE * float(jnp.finfo(z.dtype).eps)
        b = least_squares(squares, zeros, jnp.broadcast_to(live, zeros.shape), noise)[0]
        return b, (z[-1] - b @ z[:-1]) ** 2 + noise**2 * z[-1] ** 2

    def vary(self, key: PRNGKeyArray, x: Array, shares: Float[Array, "k n"]) -> Array:
        """Narrow one component to the rows nearest its line, as trimmed least squares does.

        A tight line that runs through a wide component is seldom found otherwise.
        """
        coin, size = jax.random.uniform(key, (2,))
        weights, active = shares.sum(axis=0) * ~jnp.isnan(x[-1]), shares.any(axis=1)
        least = jnp.maximum(collapse.FEW * (len(x) + 2), shares.sum(axis=1) * (0.2 + 0.5 * size))

        def narrow(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            cores, widths = state
            squares = self._lines(x, cores)[1]
            mean = safe_divide((cores * squares).sum(axis=1), cores.sum(axis=1))
            nearest = weights * (squares <= TRIM * mean[:, None])
            enough = active & (nearest.sum(axis=1) >= least)
            return jnp.where(enough[:, None], nearest, cores), jnp.where(enough, mean, widths)

        wide = jnp.full(len(shares), jnp.inf, shares.dtype)
        cores, widths = jax.lax.fori_loop(0, TRIM_STEPS, narrow, (shares, wide))
        j = (widths / (1 + cores.sum(axis=1)) ** 2).argmin()
        others = shares + active[:, None] * shares[j] / jnp.maximum(active.sum() - 1, 1)
        varied = (others * (cores[j] == 0)).at[j].set(cores[j])
        wanted = jnp.isfinite(widths[j]) & (coin < TRIM_SHARE) & (not self.tied)
        return jnp.where(wanted, varied, shares)

    def start(self, x: Array, shares: Float[Array, "k n"]) -> RegressionParams:
        design = self.design or Design.plain(len(x) - 1, self.intercept)
        (b, squares), shares = self._lines(x, shares), shares * ~jnp.isnan(x[-1])
        rows, scatter = shares.sum(axis=1), (shares * squares).sum(axis=1)
        # A line through few rows fits them too well, so it leans on the pooled variance.
        lean = POOLED_ROWS * jnp.exp(-jnp.maximum(rows / len(x) - 1, 0))
        scatter += lean * safe_divide(scatter.sum(), rows.sum(), 1.0)
        variances = self._pool(scatter) / self._pool(rows + lean) + 4 * self._floor(b.dtype)
        return RegressionParams(design.centred(b, -1)[:, 1 - self.intercept :], variances)

    def read(self, data: Any) -> Dataset:
        table = data if isinstance(data, Dataset) else pairs.read_pair(data, self.response)
        if self.width not in (None, table.x.shape[1]):
            had, has = text.counted(self.width - 1, "column"), table.x.shape[1] - 1  # type: ignore[operator]
            raise ValueError(f"The model was fitted to an x of {had}, but this x has {has}.")
        return table

    def check(self, data: Dataset) -> None:
        pairs.check_pair(data)

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        data, width = data.keep(pairs.check_pair(data)), data.x.shape[1]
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
        variances: Any = widened.max(axis=(1, 2)) if self.tied else widened[..., 0]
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
        assert self.frame is not None
        # The last row of the quadratic form is [b, -1] / (2 variance).
        last = DENSE.form(eta[:, 1:], self.anchor is not None)[:, -1]
        b = -last[:, :-1] / last[:, -1:] + (0 if self.anchor is None else self.anchor)
        y = b @ with_ones(x[:-1])
        if key is not None:
            y += jax.random.normal(key, x[-1].shape) / jnp.sqrt(-2 * last[:, -1:])
        return self.frame.units.to_data(x.at[-1].set((shares * y).sum(axis=0)).T).T

    def sample(self, rng: np.random.Generator, params: RegressionParams, z: np.ndarray) -> Any:
        raise ValueError(
            "A regression has no model of x; draw y for given x with fit.impute((x, None), seed=0)."
        )
