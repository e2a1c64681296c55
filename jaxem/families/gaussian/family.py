"""The Gaussian family: its density, with starts, data handling and reports."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import checks
from jaxem.core.chunks import Cost, round_up
from jaxem.core.data import Dataset
from jaxem.core.model import Review
from jaxem.core.numerics import namespace, safe_divide
from jaxem.core.priors import NormalInverseWishart
from jaxem.families.gaussian import collapse, gaps
from jaxem.families.gaussian import prior as niw
from jaxem.families.gaussian.density import GaussianDensity
from jaxem.families.gaussian.forms import FORMS, GaussianParams
from jaxem.families.gaussian.frame import Frame

# A start leans on the pooled covariance as if on this many rows, so that none is singular.
POOLED_ROWS = 2.0
# Arrays as large as all the covariances that one restart has alive in a step.
COVARIANCE_COPIES = 16
# Rows from which a prior takes the values that it leaves out.
PRIOR_ROWS = 1 << 16


class Gaussian(GaussianDensity):
    """Multivariate normal components. NaN is a missing cell.

    Args:
        covariance: "full", "tied" (one matrix for all), "diag" or "spherical".
        prior: a `NormalInverseWishart`, for MAP estimates.
    """

    def __check_init__(self) -> None:
        checks.one_of("covariance", self.covariance, FORMS)
        if not isinstance(self.prior, NormalInverseWishart | None):
            raise ValueError(f"A Gaussian takes a NormalInverseWishart prior, not {self.prior!r}.")

    def with_prior(self, prior: Any) -> Self:
        return type(self)(self.covariance, prior)

    def _filled(self, x: Array) -> Array:
        seen = ~jnp.isnan(x)
        mean = safe_divide(gaps.zero_filled(x).sum(axis=1), seen.sum(axis=1))
        return jnp.where(seen, x, mean[:, None] if self.frame is None else 0.0).astype(float)

    def embed(self, x: Array) -> Array:
        x = self._filled(x)
        if self.frame is not None:
            return x / self.frame.spread[:, None]
        sd = x.std(axis=1, keepdims=True)
        return safe_divide(
            x - x.mean(axis=1, keepdims=True), sd.max() if self.form.isotropic else sd
        )

    def locate(self, params: GaussianParams) -> Array | None:
        return None if self.frame is None else params.means / self.frame.spread

    def start(self, x: Array, shares: Float[Array, "k n"]) -> GaussianParams:
        form, layout, x = self.form, self.form.layout, self._filled(x)
        counts = shares.sum(axis=1)
        means = safe_divide(shares @ x.T, counts[:, None], x[:, 0])
        scatter = jax.lax.map(lambda c: layout.gram(x - c[0][:, None], c[1]), (means, shares))
        scatter += POOLED_ROWS * scatter.sum(axis=0) / counts.sum()
        rows = jnp.broadcast_to(form.broadcast(counts + POOLED_ROWS), scatter.shape)
        spread = form.pool(scatter) / form.pool(rows)
        # Well clear of the floor: a start that is on it could never leave.
        floor = 2 * self.floor(means, 100 * layout.diagonal(spread))
        if self.frame is not None:
            floor = form.pool_max(floor + self.frame.resolution / 3)
        return GaussianParams(means, form.covariances(spread + layout.from_diagonal(floor)))

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        d = data.x.shape[1]
        checks.require_memory(
            8.0 * COVARIANCE_COPIES * np.prod(self.form.full_shape(k, d), dtype=float),
            f"Fitting {self.covariance} covariances of {d:,} columns",
            'use covariance="diag", or fewer columns',
        )
        bound, data = super().bind(data, k)
        if self.prior is not None:
            bound = bound.replace(prior=niw.complete(self.prior, data.sample(PRIOR_ROWS), k))
        return bound.replace(frame=Frame.learn(data, self.form)), data

    def blank(self, k: int) -> GaussianParams:
        assert self.width is not None
        shape = self.form.full_shape(k, self.width)
        shape = tuple(np.delete(shape, self.form.shared))
        return GaussianParams(np.full((k, self.width), np.nan), np.full(shape, np.nan))  # type: ignore[arg-type]

    def split(self, x: np.ndarray) -> Iterator[tuple[Any, Any]]:
        return gaps.group_rows(x if x.dtype.kind == "f" else x.astype(float), self.form.correlated)

    def with_gaps(self, x: Any) -> gaps.Gappy:
        missing, size = namespace(x).isnan(x), x.shape[1]
        if isinstance(missing, np.ndarray):
            size = min(size, round_up(missing.sum(axis=1).max()))
        return gaps.Gappy(x, gaps.find_slots(missing, size * self.form.correlated))

    def cost(self, x: Any, k: int, anchored: bool) -> Cost:
        if isinstance(x, gaps.Gappy):
            return self.form.layout.cost(x.values.shape[1], k, anchored, x.slots.shape[1])
        return self.form.layout.cost(x.shape[1], k, anchored, None)

    @property
    def name(self) -> str:
        return f"Gaussian({self.covariance!r})"

    def uninformed(self, params: GaussianParams) -> GaussianParams | None:
        assert self.frame is not None
        live = np.where(self.frame.constant | self.frame.dependent, 0, np.nan)
        spread = np.fmin.outer(live, live) if self.form.correlated else live
        return GaussianParams(
            np.broadcast_to(live, params.means.shape),  # type: ignore[arg-type]
            np.broadcast_to(np.nan if self.form.isotropic else spread, params.covariances.shape),  # type: ignore[arg-type]
        )

    def review(
        self, params: GaussianParams, sizes: np.ndarray, fixed: GaussianParams | None, data: Dataset
    ) -> Review | None:
        if self.prior is not None or self.frame is None:
            return None
        form, shape = self.form, self.form.full_shape(*params.means.shape[1:])
        spread = np.broadcast_to(form.spread(params.covariances), (len(sizes), *shape))
        floor = self.floor(params.means, form.layout.diagonal(spread))
        free = sizes > 0
        if fixed is not None:
            held = np.broadcast_to(~np.isnan(form.spread(fixed.covariances)), shape)
            free = free & ~held.reshape(len(held), -1).all(axis=1)
        widened, causes = collapse.review(form, self.frame, spread, floor, sizes, free, data)
        if form.tied:
            widened = widened[np.arange(len(sizes)), sizes.argmax(axis=1), None]
        widened = form.covariances(widened[..., :1] if form.isotropic else widened)
        return Review(params._replace(covariances=widened), causes)

    def data_notes(self, data: Dataset) -> list[str]:
        return [] if self.frame is None else self.frame.notes(data)

    def columns(self, params: GaussianParams, names: list[str]) -> dict[str, np.ndarray]:
        variances = self.form.layout.diagonal(self.form.spread(params.covariances))
        sds = np.sqrt(np.broadcast_to(variances, params.means.shape))
        return {
            name: np.array([f"{m:.5g} +- {s:.3g}" for m, s in zip(mean, sd, strict=True)])
            for name, mean, sd in zip(names, params.means.T, sds.T, strict=False)
        }

    def ellipses(self, params: GaussianParams) -> tuple[np.ndarray, np.ndarray]:
        form, shape = self.form, self.form.full_shape(*params.means.shape)
        spread = np.broadcast_to(form.spread(params.covariances), shape)
        matrices = spread if form.correlated else spread[..., None] * np.eye(shape[1])
        return np.asarray(params.means), matrices

    def for_stream(self) -> Self:
        assert self.frame is not None
        return self.replace(frame=self.frame.opened())

    def for_scoring(self, params: GaussianParams) -> tuple[Self, GaussianParams]:
        assert self.frame is not None
        frame, params = self.frame.unsheared(params)
        return self.replace(frame=frame), params

    def impute(self, eta: Array, x: Any, shares: Array, key: PRNGKeyArray | None) -> Array:
        assert self.frame is not None
        if not isinstance(x, gaps.Gappy):
            return x
        noise = jnp.zeros_like(x.values) if key is None else jax.random.normal(key, x.values.shape)
        seen = gaps.Gappy(self._seen(x.values, eta.dtype), x.slots)
        cells = self.form.layout.gappy_fill(eta, seen, self.anchor is not None, noise)
        cells = cells if self.anchor is None else cells + self.anchor[..., None]
        return self.frame.units.to_data((shares[:, None] * cells).sum(axis=0).T).T

    def sample(self, rng: np.random.Generator, params: GaussianParams, z: np.ndarray) -> np.ndarray:
        assert self.frame is not None
        form = self.form
        spread = np.broadcast_to(
            form.spread(params.covariances), form.full_shape(*params.means.shape)
        )
        roots = np.linalg.cholesky(spread) if form.correlated else np.sqrt(spread)
        x, units = np.empty((len(z), params.means.shape[1])), self.frame.units
        for j, (mean, root) in enumerate(zip(params.means, roots, strict=True)):
            rows = np.flatnonzero(z == j)
            noise = rng.standard_normal((len(rows), len(mean)))
            noise = (
                noise @ (root.T * units.scale) if form.correlated else noise * (root * units.scale)
            )
            noise += units.to_data(mean)
            x[rows] = noise
        return x
