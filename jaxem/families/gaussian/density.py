"""The Gaussian's maths: natural parameters, the log-density and the M step."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import constraints
from jaxem.core.numerics import namespace, safe_divide
from jaxem.core.priors import NormalInverseWishart
from jaxem.families.family import Family
from jaxem.families.gaussian import prior as niw
from jaxem.families.gaussian.forms import FORMS, Form, GaussianParams
from jaxem.families.gaussian.frame import Frame
from jaxem.families.gaussian.gaps import Gappy, zero_filled
from jaxem.families.gaussian.layouts import Spread

LOG_2PI = float(np.log(2 * np.pi))
# More residuals than the first leave a core's cache. A CPU then takes about the second at a time,
# and makes them again for the gradient.
MAX_RESIDUALS, GROUP_RESIDUALS = 1 << 18, 1 << 14
# With fewer components, making them again costs more than it saves.
MIN_GROUPED = 8


class GaussianDensity(Family):
    """The half of `Gaussian` that runs on the device.

    By default the quadratic is expanded about the origin, so that every component and restart
    shares one set of features. That cancels for a tight, distant component. With an `anchor`,
    each component takes its moments about a point of its own instead.
    """

    covariance: str = eqx.field(static=True, default="full")
    prior: NormalInverseWishart | None = None
    frame: Frame | None = eqx.field(default=None, kw_only=True, repr=False)
    anchor: Float[Array, "k d"] | None = eqx.field(default=None, kw_only=True, repr=False)
    stats_dtype: str | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    @property
    def form(self) -> Form:
        """The covariance form."""
        return FORMS[self.covariance]

    def precision(self, params: GaussianParams) -> tuple[Spread, Spread, Array]:
        """Each component's covariance, its inverse and its log-determinant."""
        form, shape = self.form, self.form.full_shape(*params.means.shape)
        spread = form.spread(params.covariances)
        precision, log_det = form.layout.invert(jnp.broadcast_to(spread, (len(spread), *shape[1:])))
        return spread, jnp.broadcast_to(precision, shape), log_det

    def _offsets(self, means: Array) -> Array:
        return means if self.anchor is None else means - self.anchor

    def features(self, x: Float[Array, "d n"]) -> Float[Array, "f n"]:
        return self.form.layout.features(x)

    def natural(self, params: GaussianParams) -> Float[Array, "k f"]:
        layout, means = self.form.layout, self._offsets(params.means)
        _, precision, log_det = self.precision(params)
        linear = layout.times(precision, means)
        constant = -((means * linear).sum(axis=1) + log_det + means.shape[1] * LOG_2PI) / 2
        return layout.pack(constant, linear, precision, self.anchor is not None)

    def _seen(self, x: Array, dtype: Any) -> Array:
        """Rows as the components see them. Subtracting comes before any loss of precision."""
        return (x if self.anchor is None else x - self.anchor[..., None]).astype(dtype)

    def log_density(self, eta: Float[Array, "k f"], x: Array | Gappy) -> Float[Array, "k n"]:
        cells = (x.values if isinstance(x, Gappy) else x).size
        if self.anchor is None or len(eta) < MIN_GROUPED or len(eta) * cells <= MAX_RESIDUALS:
            return self._all_at_once(eta, x)

        @jax.checkpoint
        def one(own: tuple[Array, Array]) -> Array:
            return self.replace(anchor=own[1][None])._all_at_once(own[0][None], x)[0]

        size = max(1, GROUP_RESIDUALS // cells)
        return jax.lax.platform_dependent(
            cpu=lambda: jax.lax.map(one, (eta, self.anchor), batch_size=size),
            default=lambda: self._all_at_once(eta, x),
        )

    def _all_at_once(self, eta: Array, x: Array | Gappy) -> Array:
        layout, anchored = self.form.layout, self.anchor is not None

        def complete(seen: Array) -> Array:
            return layout.residual_density(eta, seen) if anchored else eta @ layout.features(seen)

        if not isinstance(x, Gappy):
            return complete(self._seen(x, eta.dtype))
        x = Gappy(self._seen(x.values, eta.dtype), x.slots)
        return complete(zero_filled(x.values)) + layout.gappy_integral(eta, x, anchored)

    def shared_features(self, x: Array | Gappy, dtype: Any) -> Float[Array, "f n"] | None:
        plain = self.anchor is None and not isinstance(x, Gappy)
        return self.features(x.astype(dtype)) if plain else None  # type: ignore[union-attr]

    def m_step(self, stats: Float[Array, "k f"]) -> GaussianParams:
        return self.update(stats, None, None)

    def update(
        self,
        stats: Array,
        params: GaussianParams | None,
        fixed: GaussianParams | None,
        rows: Float[Array, " k"] | None = None,
    ) -> GaussianParams:
        """`rows` counts the rows, where the statistics weight each by a precision of its own."""
        form, layout = self.form, self.form.layout
        counts, sums, squares = layout.moments(stats, self.anchor is not None)
        filled, scale, pseudo_rows = counts > 0, 0.0, 0.0
        rows, mass = counts if rows is None else rows, counts
        if self.prior is not None:
            hyper = self._hyper(sums.shape[1])
            centre = self._offsets(self.to_working_units(hyper.centre).means)
            pull = hyper.shrinkage * filled
            rows, mass, sums = rows + filled, counts + pull, sums + pull[:, None] * centre
            squares = squares + form.broadcast(pull) * layout.outer(centre, centre)
            scale = form.spread(self.to_working_units(hyper.centre).covariances)
            pseudo_rows = hyper.pseudo_rows

        offsets = safe_divide(sums, mass[:, None])
        means = offsets if self.anchor is None else offsets + self.anchor
        scatter = squares - form.broadcast(mass) * layout.outer(offsets, offsets)
        if fixed is not None and params is not None:
            move = self._move_to(fixed.means, means, params)
            means = means + move
            scatter = scatter + form.broadcast(mass) * layout.outer(move, move)

        divisor = form.pool(jnp.broadcast_to(form.broadcast(rows), scatter.shape)) + pseudo_rows
        spread = safe_divide(form.pool(scatter) + scale, divisor, 0.0)
        magnitude = layout.diagonal(safe_divide(form.pool(squares), divisor, 1.0))
        spread = layout.at_least(spread, self.floor(means, magnitude))
        if params is not None:
            means = jnp.where(filled[:, None], means, params.means)
            spread = jnp.where(divisor > pseudo_rows, spread, form.spread(params.covariances))
        return GaussianParams(means, form.covariances(spread))

    def _move_to(self, held: Array, means: Array, params: GaussianParams) -> Array:
        """The cheapest move of `means` onto the held coordinates; the rest follow by regression."""
        layout, mask = self.form.layout, ~jnp.isnan(held)
        spread = self.form.spread(params.covariances)
        block = spread * layout.outer(mask, mask) + layout.from_diagonal(1.0 * ~mask)
        gap = jnp.where(mask, held - means, 0)
        return jnp.where(
            mask, gap, layout.times(spread, layout.times(layout.invert(block)[0], gap))
        )

    def floor(self, means: Any, magnitude: Any) -> Any:
        """The least variances: the frame's, or what rounding leaves of a mean or a sum of squares.

        The floor is a constraint, not a penalty, so it changes neither the objective nor any
        maximum that is clear of it, and the M step stays exact.
        """
        xp, info = namespace(means), np.finfo(means.dtype)
        noise = 8 * float(np.finfo(self.stats_dtype or means.dtype).eps) * means.shape[-1] ** 0.5
        least = float(info.tiny) ** 0.5 if self.frame is None else self.frame.floor
        floor = self.form.pool_max(xp.maximum(least, (float(info.eps) * means) ** 2))
        return xp.maximum(floor, noise * magnitude)

    def _hyper(self, d: int) -> niw.Hyper:
        assert self.prior is not None
        return niw.for_form(self.prior, self.form, d)

    def log_prior(self, params: GaussianParams, active: Array) -> Array | float:
        if self.prior is None:
            return 0.0
        hyper = self._hyper(params.means.shape[1])
        return niw.log_density(hyper, self.form, self.to_data_units(params), active)

    def constraints(self, params: GaussianParams) -> GaussianParams:
        shape, floor = params.covariances.shape, 0.0 if self.frame is None else self.frame.floor
        means = constraints.Real(params.means.shape, self.form.spread(params.covariances))
        covariances: constraints.Constraint
        if self.form.correlated:
            covariances = constraints.PositiveDefinite(shape, floor, params.covariances)
        else:
            floor = floor if not self.form.isotropic or self.frame is None else floor[0]  # type: ignore[index]
            covariances = constraints.Positive(shape, floor)
        return GaussianParams(means, covariances)  # type: ignore[arg-type]

    def around(self, params: GaussianParams, dtype: str) -> Self:
        return self.replace(anchor=jax.lax.stop_gradient(params.means), stats_dtype=dtype)

    def recentre(self, stats: Array, source: Self) -> Array:
        assert self.anchor is not None
        layout, shift = self.form.layout, -source._offsets(self.anchor)
        counts, sums, squares = layout.moments(stats, source.anchor is not None)
        moved = sums + counts[:, None] * shift
        squares += layout.outer(shift, sums) + layout.outer(moved, shift)
        # Statistics lie where eta does, less the factors that `pack` puts in.
        return layout.pack(counts, layout.rank * moved, -2 * squares, anchored=True)

    def amplification(self, params: GaussianParams, active: Array) -> Array:
        layout = self.form.layout
        spread, precision, _ = self.precision(params)
        squares = self._offsets(params.means) ** 2 + layout.diagonal(spread)
        return jnp.where(active, (layout.diagonal(precision) * squares).sum(axis=1), 1).max()

    def to_data_units(self, params: GaussianParams) -> GaussianParams:
        return params if self.frame is None else self.frame.to_data(params, self.form)

    def to_working_units(self, params: GaussianParams) -> GaussianParams:
        return params if self.frame is None else self.frame.to_working(params, self.form)

    def encode(self, x: Array | Gappy) -> Array | Gappy:
        if self.frame is None:
            return x
        if isinstance(x, Gappy):
            return x._replace(values=self.frame.encode(x.values))
        return self.frame.encode(x)

    def log_base(self, x: Array | Gappy) -> Array | float:
        if self.frame is None:
            return 0.0
        if isinstance(x, Gappy):
            return -jnp.where(jnp.isnan(x.values), 0, self.frame.log_unit[:, None]).sum(axis=0)
        return -self.frame.log_unit.sum()
