"""The objective's curvature, against that of the bound that touches it.

The bound's is the complete information C. What the bound's slope gains as its E step follows a
move is the missing information M, and the objective's is the observed information C - M (Louis
1982). The eigenvalues of C - M against C are the fractions observed, in any coordinates: EM
converges at one less the smallest, and a negative one is a direction that rises.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from scipy import linalg

from jaxem.core import bound as bounds
from jaxem.core.chunks import Block
from jaxem.core.compiling import program
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, tree_take
from jaxem.study import chart as charts
from jaxem.study.chart import Chart
from jaxem.study.setting import MAX_WIDTH, Setting, in_batches, share_of_gain

# Up to this many parameters the matrices are formed; the second figure is for small tables.
MAX_DENSE, MAX_DENSE_SMALL = 96, 384
# Second derivatives lose the square of the amplification, so beyond this they are anchored.
MAX_AMPLIFICATION = 3e3
# Directions in which the scaled complete information is below this change no parameter.
NULL = 1e-11
# The matrix-free search: its fewest and most rounds, its directions in each, and its accuracy.
MIN_ROUNDS, MAX_ROUNDS, BLOCK, RESIDUAL = 3, 100, 4, 1e-3

Moves = Float[np.ndarray, "m p"]


class Products(NamedTuple):
    """Some moves, with the complete and the observed information times each."""

    moves: Moves
    complete: Moves
    observed: Moves
    changes: Float[np.ndarray, "m values"]
    """What each move does to the parameters, in the data's units."""

    def join(self, other: Self) -> Self:
        return jax.tree.map(lambda *parts: np.concatenate(parts), self, other)


class Spectrum(NamedTuple):
    """Fractions of the information that is observed, smallest first, and their directions."""

    fractions: Float[np.ndarray, " r"]
    mixtures: Float[np.ndarray, "r m"]
    """Each direction, of unit complete information, as a mixture of the moves of `Products`."""
    slopes: Float[np.ndarray, " r"]
    """The objective's slope along each."""
    exact: bool = True
    """Whether the smallest fraction was resolved."""


@program(static_argnames="precision")
def _products(
    model: Model,
    blocks: list[Block],
    first: Array,
    params: Params,
    held: Params,
    moves: Array,
    precision: Precision,
) -> tuple:
    at, still = charts.around(model, params, held), jnp.zeros_like(moves[0])

    def one(move: Array) -> tuple:
        def slope(bound: bounds.Bound, u: Array) -> Array:
            return jax.grad(lambda u: share_of_gain(bound, at(u), first))(u)

        def following(u: Array) -> tuple[tuple[Array, Array], bounds.Bound]:
            bound = bounds.expect(model, at(u), blocks, precision)
            shown = ravel_pytree(model.to_data_units(bound.params))[0]
            return (slope(bound, still), first * shown), bound

        (gradient, _), (missing, change), bound = jax.jvp(
            following, (still,), (move,), has_aux=True
        )
        complete = -jax.jvp(lambda u: slope(bound, u), (still,), (move,))[1]
        amplification = first * bound.model.amplification(bound.params)
        return gradient, amplification, complete, complete - missing, change

    return jax.vmap(one)(moves)


class Curvature:
    """Products with the two informations at the parameters of a chart."""

    def __init__(self, setting: Setting, chart: Chart) -> None:
        self.setting, self.chart = setting, chart
        self.anchored = setting.small or setting.runner.ladder[0].precision.anchored
        self.gradient = np.zeros(len(chart.free))
        self.scale = np.ones(len(chart.free))
        """About the root of each coordinate's complete information."""

    def times(self, moves: Moves) -> Products:
        """The products with these moves. They also leave the `gradient`."""
        chart, precision = self.chart, Precision("float64", self.anchored)
        gradient, amplification, complete, observed, changes = in_batches(
            lambda some: self.setting.total(_products, chart.params, chart.held, some, precision),
            moves,
            self.setting.width,
        )
        if not (self.anchored or amplification[0] < MAX_AMPLIFICATION):
            self.anchored = True
            return self.times(moves)
        self.gradient = np.where(chart.free, gradient[0], 0)
        complete, observed = (np.where(chart.free, a, 0) for a in (complete, observed))
        if not np.isfinite(self.gradient.sum() + observed.sum()):
            raise FloatingPointError
        return Products(moves, complete, observed, changes)

    @property
    def is_small(self) -> bool:
        """Whether forming the matrices costs less than searching them."""
        most = MAX_DENSE_SMALL if self.setting.small else MAX_DENSE
        return self.chart.free.sum() <= most

    def dense(self) -> Products:
        """The products with every free coordinate."""
        free = self.chart.free
        moves = 1.0 * (np.flatnonzero(free)[:, None] == np.arange(len(free)))
        products = self.times(moves) if len(moves) else Products(moves, moves, moves, moves)
        self.scale[free] = np.sqrt(abs(products.complete[:, free].diagonal()))
        return products

    def solve(self, products: Products) -> Spectrum:
        """The spectrum within the span of some moves, without the model's own flat directions."""
        complete, observed = (products.moves @ a.T for a in products[1:3])
        scale = _inverse(np.sqrt(abs(complete.diagonal())))
        sizes, axes = np.linalg.eigh(scale[:, None] * complete * scale)
        # Far from a maximum a size may be negative. The signs of the fractions still hold.
        real = abs(sizes) > NULL
        basis = (axes[:, real] / np.sqrt(abs(sizes[real]))).T * scale
        if len(flat := self.chart.symmetries[0]):
            basis = linalg.null_space(flat @ (basis @ products.complete).T).T @ basis
        fractions, axes = np.linalg.eigh(basis @ observed @ basis.T)
        mixtures = axes.T @ basis
        return Spectrum(fractions, mixtures, mixtures @ (products.moves @ self.gradient))

    def search(self, small_gain: float) -> tuple[Products, Spectrum]:
        """The low end of the spectrum and Newton's step, by block Davidson. No matrix is formed."""
        rng, free = np.random.default_rng(0), self.chart.free
        for _ in range(2):  # Equilibrate, so that C is near the identity whatever the units.
            signs = rng.choice([-1.0, 1.0], (MAX_WIDTH, len(free))) * free
            products = self.times(signs * _inverse(self.scale))
            self.scale = np.sqrt(self.scale * np.sqrt((products.complete**2).mean(axis=0)))
        unit, block = _inverse(self.scale), max(BLOCK, self.setting.width)
        span = linalg.orth((products.moves * self.scale).T).T
        new = np.vstack([self.chart.symmetries[0] * self.scale, self.gradient * unit])
        for turn in range(MAX_ROUNDS):
            new = _beyond(span, new)
            if len(new):
                span, products = np.vstack([span, new]), products.join(self.times(new * unit))
            fractions, mixtures, slopes, _ = spectrum = self.solve(products)
            low = tree_take(spectrum[:2], slice(block - 1))
            residuals = low[1] @ products.observed - low[0][:, None] * (low[1] @ products.complete)
            steps = slopes / np.maximum(abs(fractions), NULL)
            rest = self.gradient - (steps * np.sign(fractions)) @ mixtures @ products.observed
            errors = np.linalg.norm(np.vstack([residuals[0], rest]) * unit, axis=1)
            lowest = max(abs(fractions[0]), RESIDUAL**2)
            settled = errors[0] < min(RESIDUAL, lowest / 10) and (
                fractions[0] < 0 or errors[1] ** 2 / lowest < max(small_gain, slopes @ steps) / 2
            )
            if settled and turn + 1 >= MIN_ROUNDS:
                return products, spectrum
            new = np.vstack([residuals, rest]) * unit
        return products, spectrum._replace(exact=False)


def _inverse(sizes: np.ndarray) -> np.ndarray:
    return np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)


def _beyond(span: Moves, vectors: Moves) -> Moves:
    """Orthonormal rows for what `vectors` add to the orthonormal rows `span`."""
    vectors = vectors * _inverse(np.linalg.norm(vectors, axis=1, keepdims=True))
    for _ in range(2):
        vectors = vectors - vectors @ span.T @ span
    _, sizes, rows = np.linalg.svd(vectors, full_matrices=False)
    return rows[sizes > 1e-6]
