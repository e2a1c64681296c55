"""A model on some data, with the steps and the fit that several laws look at."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxem.algorithms import plain_algorithm
from jaxem.core.bound import Bound
from jaxem.core.data import annotate
from jaxem.core.leaves import leaf_names, read_params
from jaxem.core.model import Model, Params
from jaxem.core.newton import chart_at
from jaxem.core.numerics import safe_divide, tree_dot
from jaxem.engine import pure
from jaxem.engine.fit import fit
from jaxem.engine.results import Fit

STARTS, RESTARTS = 2, 4


@jax.jit
def _log_prior(model: Model, params: Params) -> Array | float:
    return model.log_prior(params)


@jax.jit
def _moved(model: Model, params: Params, move: PyTree) -> Params:
    return chart_at(model, params)[1](move)


@jax.jit
def _gains_left(model: Model, params: Params, q: Bound) -> Array:
    """For each leaf, what a Newton step along its own gradient would add to the bound."""
    still, params_at = chart_at(model, params)
    slope, bend = jax.linearize(jax.grad(lambda m: pure.elbo(model, params_at(m), q)), still)
    leaves, structure = jax.tree.flatten(slope)

    def gain(chosen: Array) -> Array:
        along = jax.tree.unflatten(structure, [a * (i == chosen) for i, a in enumerate(leaves)])
        rise = tree_dot(along, along)
        curvature = abs(tree_dot(along, bend(along))) + jnp.finfo(rise.dtype).eps * q.weight * rise
        return safe_divide(rise**2, 2 * curvature)

    return jax.vmap(gain)(jnp.arange(len(leaves))) / model.nat(q.value, q.weight)


class Trial:
    """Each result is computed when a law first asks for it."""

    def __init__(self, model: Model, x: Any, weights: Any, seed: int) -> None:
        self.model, self.x, self.weights, self.seed = model, x, weights, seed
        data = model.read(x)
        self.n_rows = len(data)
        self.bound_model, self.data = model.bind(annotate(data, weights, None, model.k))
        self.starts = [model.init(jax.random.key(seed + i), x) for i in range(STARTS)]

    def e_step(self, params: Params, part: slice | None = None) -> Bound:
        """The E step on all rows, or on a slice of them."""
        x, weights = self.x, self.weights
        if part is not None:
            x = jax.tree.map(lambda a: a[part], x) if isinstance(x, tuple | dict) else x[part]
            weights = None if weights is None else np.asarray(weights)[part]
        return pure.e_step(self.model, params, x, weights=weights)

    def log_likelihood(self, params: Params) -> float:
        return float(pure.log_likelihood(self.model, params, self.x, weights=self.weights))

    def objective(self, params: Params) -> float:
        return self.log_likelihood(params) + float(_log_prior(self.model, params))

    def elbo(self, params: Params, q: Bound) -> float:
        return float(pure.elbo(self.model, params, q))

    @functools.cached_property
    def bounds(self) -> list[Bound]:
        """The E step at each start."""
        return [self.e_step(params) for params in self.starts]

    @functools.cached_property
    def m_steps(self) -> list[tuple[Bound, Params]]:
        """Those, with the M step that follows each."""
        return [(q, pure.m_step(self.model, q.params, q)) for q in self.bounds]

    @functools.cached_property
    def fit(self) -> Fit:
        """A few restarts, without acceleration, which could hide a fault of the M step."""
        options = {"weights": self.weights, "seed": self.seed, "progress": False}
        algorithm = plain_algorithm(self.model)
        return fit(self.model, self.x, restarts=RESTARTS, algorithm=algorithm, **options)

    def either_side(self, params: Params, scale: float) -> list[Params]:
        """Parameters a random step away in the free coordinates, and the opposite step away."""
        rng = np.random.default_rng(self.seed)
        shapes = jax.eval_shape(lambda p: chart_at(self.model, p)[0], params)
        move = jax.tree.map(lambda leaf: scale * rng.normal(size=leaf.shape), shapes)
        return [_moved(self.model, params, m) for m in (move, jax.tree.map(np.negative, move))]

    def violation(self, params: Params, source: str) -> str | None:
        """How parameters are not finite or break their constraints, if they do."""
        for name, leaf in zip(leaf_names(params), jax.tree.leaves(params), strict=True):
            if not np.isfinite(leaf).all():
                return f"{source}: {name} is not finite."
        try:
            read_params(self.bound_model, params, source)
        except ValueError as error:
            return str(error)
        return None

    def gains_left(self, params: Params, q: Bound, most: float) -> str:
        """The leaves by which over `most` nats of the bound are still to be had, in words."""
        gains = zip(leaf_names(params), np.asarray(_gains_left(self.model, params, q)), strict=True)
        return ", ".join(f"{name} ({gain:.2g} nats)" for name, gain in gains if not gain <= most)
