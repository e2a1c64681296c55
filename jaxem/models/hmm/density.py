"""A hidden Markov model's maths: natural parameters, the sum over paths and the M step."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core.chunks import Rows
from jaxem.core.numerics import safe_log
from jaxem.core.priors import Dirichlet
from jaxem.core.tilts import KEPT_POSTERIOR, Sampled
from jaxem.models.components import ComponentModel
from jaxem.models.hmm import chain, forward, scaled
from jaxem.models.hmm.chain import HMMParams
from jaxem.models.hmm.forward import Eta
from jaxem.models.hmm.steps import Steps, abreast, in_time


class HMMDensity(ComponentModel):
    """The half of `HMM` that runs on the device. A row is a whole sequence."""

    initial_prior: Dirichlet | None = eqx.field(default=None, kw_only=True)
    in_logs: bool = eqx.field(static=True, default=False, kw_only=True, repr=False)
    """Whether the E step is the plain gradient, and not `scaled`, which may give up."""
    scoring: bool = eqx.field(static=True, default=False, kw_only=True, repr=False)

    takes_tilt: ClassVar[bool] = True
    value_is_cheaper: ClassVar[bool] = False

    def natural(self, params: HMMParams) -> Eta:
        components = self.family.natural(params.components)
        return Eta(safe_log(params.initial), safe_log(params.transitions), components)

    def encode(self, x: PyTree) -> PyTree:
        """The family encodes a turn at a time, which stays in the cache."""
        return x

    def _each_turn(self, function: Any, x: Steps, *others: Any) -> Array:
        """`function(family's chunk, *others)` at every step, as `[turns, ..., pieces, n]`."""

        def turn(one: tuple) -> Array:
            values = function(self.family.encode(abreast(one[0])), *one[1:])
            return values.reshape(*values.shape[:-1], *x.seen.shape[1:])

        return jax.lax.map(jax.checkpoint(turn, prevent_cse=False), (x.cells, *others))

    def _logits(self, eta: Eta, x: Steps) -> Float[Array, "turns k pieces n"]:
        logits = self._each_turn(lambda cells: self.family.log_density(eta.components, cells), x)
        return jnp.where(x.seen[:, None], logits, 0)

    def log_partition(self, eta: Eta, rows: Rows) -> Float[Array, " n"]:
        def in_logs() -> Array:
            logits = self._logits(eta, rows.x)
            return forward.log_likelihoods(eta, logits, rows.x.lengths, rows.tilt)

        return self._scaled_or(in_logs, "values", eta, rows.x)

    def statistics(self, eta: Eta, rows: Rows, totals: Eta) -> tuple[Array, Eta]:
        if self.in_logs or rows.tilt is not None:
            return super().statistics(eta, rows, totals)
        values, _, stats, sound = scaled.smooth(self.family, eta, rows.x, rows.weights)
        return jnp.where(sound, values @ rows.weights, jnp.nan), jax.tree.map(
            jnp.add, totals, stats
        )

    def around(self, params: HMMParams, dtype: str) -> Self:
        return super().around(params, dtype).replace(in_logs=True)

    def log_base(self, rows: Rows) -> Float[Array, " n"]:
        def bases(cells: PyTree, seen: Array) -> Array:
            return self.family.log_base(self.family.encode(abreast(cells))) * seen.ravel()

        each = jax.vmap(bases)(rows.x.cells, rows.x.seen)
        return each.reshape(rows.x.seen.shape).sum(axis=(0, 1))

    def observations(self, rows: Rows) -> Array:
        return rows.x.seen.sum(axis=(0, 1))

    def active(self, params: HMMParams | None) -> Any:
        if params is None:
            return jnp.ones(self.k, bool)
        entered = (params.transitions != 0).sum(axis=0) > (params.transitions.diagonal() != 0)
        return (params.initial != 0) | entered

    def log_prior(self, params: HMMParams) -> Array | float:
        pairs = (self.initial_prior, params.initial), (self.weight_prior, params.transitions)
        own = sum(prior.log_density(p) for prior, p in pairs if prior is not None)
        return super().log_prior(params) + own

    def m_step(self, stats: Eta, params: HMMParams) -> HMMParams:
        fixed = self.fixed and self.fixed.components
        return HMMParams(
            chain.best_probabilities(stats.initial, params.initial, self.initial_prior),
            chain.best_probabilities(stats.transitions, params.transitions, self.weight_prior),
            self.family.update(stats.components, params.components, fixed),
        )

    def constraints(self, params: HMMParams) -> PyTree:
        initial, transitions = (chain.Allowed(p.shape, p != 0) for p in params[:2])
        return HMMParams(initial, transitions, self.family.constraints(params.components))  # type: ignore[arg-type]

    def _shares(self, eta: Eta, x: Steps, tilt: Any = None) -> Float[Array, "turns k pieces n"]:
        def in_logs() -> Array:
            return forward.state_shares(eta, self._logits(eta, x), x.lengths, tilt)

        return in_logs() if tilt else self._scaled_or(in_logs, "shares", eta, x)

    def _scaled_or(self, in_logs: Callable[[], Array], what: str, eta: Eta, x: Steps) -> Array:
        """For new sequences so long that they are cut up, try the faster form first."""
        if not self.scoring or self.in_logs or x.seen.shape[1] == 1:
            return in_logs()
        smoothed = scaled.smooth(self.family, eta, x, jnp.ones(len(x.lengths)))
        return jax.lax.cond(smoothed.sound, lambda: getattr(smoothed, what), in_logs)

    def posterior(self, eta: Eta, rows: Rows) -> Float[Array, "steps k n"]:
        return in_time(self._shares(eta, rows.x))

    def predict(self, eta: Eta, rows: Rows) -> Array:
        return forward.likeliest_path(eta, self._logits(eta, rows.x), rows.x.lengths)

    def impute(self, eta: Eta, rows: Rows, key: PRNGKeyArray | None) -> Float[Array, "steps d n"]:
        keys = None
        if key is None:
            shares = self._shares(eta, rows.x)
        else:
            keys = jax.random.split(jax.random.fold_in(key, 0), len(rows.x.seen))
            draw = Sampled(1 / (1 - KEPT_POSTERIOR), jax.random.fold_in(key, 1))
            path = self._shares(eta, rows.x, draw.for_chunk(0, rows.weights)).argmax(axis=1)
            shares = jax.nn.one_hot(path, self.k, axis=1)

        def fill(cells: PyTree, shares: Array, key: PRNGKeyArray | None) -> Array:
            return self.family.impute(eta.components, cells, abreast(shares), key)

        return in_time(self._each_turn(fill, rows.x, shares, keys))
