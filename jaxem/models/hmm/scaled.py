"""The gradient of the forward pass in plain probabilities: k exponentials a step, and not k^2.

Probabilities underflow, which loses paths that later steps may need. So every move is given a
tiny chance, `leak`, more than it has. Whatever then underflows is far less than what leaks in,
and the pass is exact for that chain. It is exact for the true chain too, if the expected number of
leaked moves is below rounding. If not, the pass in logarithms has to be taken.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxem.core.numerics import safe_log, tree_take
from jaxem.core.products import weighted_sums
from jaxem.families import Family
from jaxem.models.hmm.forward import Eta, join
from jaxem.models.hmm.steps import Steps, abreast

States = Float[Array, "k m"]
"""A value for each state and each of the m pieces, of all sequences, that are walked at once."""


class _Walk(NamedTuple):
    """The leaky chain, and the steps that it is to explain."""

    family: Family
    components: Float[Array, "k f"]
    initial: Float[Array, " k"]
    transitions: Float[Array, "k k"]
    onward: Float[Array, "k k"]
    """The transpose."""
    x: Steps
    since: Int[Array, " m"]
    """The steps of its sequence before each piece."""
    left: Int[Array, " m"]
    """Those from its start on."""

    @property
    def turns(self) -> tuple[PyTree, Array, Array]:
        """What the loops scan: each turn's cells, which of them count, and its number."""
        count = len(self.x.seen)
        return self.x.cells, self.x.seen.reshape(count, -1), jnp.arange(count, dtype=jnp.int32)

    def logits(self, components: Array, cells: PyTree) -> States:
        return self.family.log_density(components, self.family.encode(abreast(cells)))

    def odds(self, cells: PyTree, seen: Array) -> tuple[States, Array]:
        """p(x | state) over its largest value, and the logarithm of that."""
        logits = jnp.where(seen, self.logits(self.components, cells), 0)
        peak = logits.max(axis=0)
        return jnp.exp(logits - peak), peak


def _transfers(walk: _Walk) -> Float[Array, "k k m"]:
    """`[last state, state before, piece]`: log p(piece, last | before), up to a constant."""

    def odds(t: Array | int) -> Array:
        return walk.odds(*tree_take(walk.turns[:2], t))[0][:, None]

    def turn(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        alpha, scale = carry
        mass = alpha.sum(axis=0)
        scale *= mass
        factors = jax.lax.optimization_barrier((1 / mass, odds(t)))
        return jnp.tensordot(walk.onward, alpha, 1) * factors[0] * factors[1], scale / scale.max(0)

    # No step is masked, for speed. Padding is a step that says nothing, which changes no sum.
    first = jnp.where(walk.since == 0, walk.initial[:, None, None], walk.onward[..., None])
    start = first * odds(0), jnp.ones_like(first[0])
    alpha, scale = jax.lax.fori_loop(1, len(walk.x.seen), turn, start)
    return jnp.where(walk.left > 0, safe_log(alpha.astype(float) * scale), 0)


def _boundaries(walk: _Walk) -> tuple[States, States]:
    """Alpha before each piece, and the posterior at its end."""
    k, (_, pieces, n) = len(walk.initial), walk.x.seen.shape
    logs = _transfers(walk).reshape(k, k, pieces, n).swapaxes(0, 2)
    values, slope, before = jax.vjp(join, logs, has_aux=True)
    first, last = jax.nn.softmax(before, axis=1), slope(jnp.ones_like(values))[0].sum(axis=1)
    first, last = (a.swapaxes(0, 1).reshape(k, -1) for a in (first, last))
    return first.astype(walk.initial.dtype), last.astype(walk.initial.dtype)


def _filter(walk: _Walk, first: States) -> tuple[Array, States, Float[Array, "turns k m"]]:
    """log p(piece | the steps before), its last alpha, and a multiple of that before each step."""

    def turn(carry: tuple[Array, Array], one: tuple) -> tuple:
        (alpha, total), (cells, seen, t) = carry, one
        (odds, peak), mass = walk.odds(cells, seen), alpha.sum(axis=0)
        moved = (walk.onward @ alpha) * jax.lax.optimization_barrier(1 / mass)
        new = jnp.where(walk.since + t == 0, walk.initial[:, None], moved) * odds
        total += jnp.where(t < walk.left, jnp.log(mass) + peak, 0)
        return (jnp.where(t < walk.left, new, alpha), total), alpha

    before: Array
    (last, total), before = jax.lax.scan(turn, (first, jnp.zeros(first.shape[1])), walk.turns)
    mass = last.sum(axis=0)
    return total + jnp.where(walk.left > 0, jnp.log(mass), 0), last / mass, before


def _smooth(walk: _Walk, before: Array, last: States) -> tuple[Array, Array, Array, Array]:
    """From the weighted posterior at the ends: that at every step and at the starts, the gradient
    by the transition probabilities, and the family's statistics."""

    def turn(carry: tuple[Array, Array, Array], one: tuple) -> tuple:
        (shares, pairs, sums), (alpha, cells, seen, t) = carry, one
        counted = jnp.where(seen, shares, 0)
        features = walk.family.shared_features(walk.family.encode(abreast(cells)), alpha.dtype)
        if features is None:
            sums += jax.vjp(lambda eta: walk.logits(eta, cells), walk.components)[1](counted)[0]
        else:
            sums += weighted_sums(counted, features)
        moves = (t < walk.left) & (walk.since + t > 0)
        ratios = jnp.where(moves, shares / (walk.onward @ alpha), 0)
        earlier = jnp.where(moves, alpha * (walk.transitions @ ratios), shares)
        return (earlier, pairs + alpha @ ratios.T, sums), jnp.where(t < walk.left, shares, 0)

    start = last, jnp.zeros(walk.transitions.shape), jnp.zeros(walk.components.shape)
    every: Array
    totals, every = jax.lax.scan(turn, start, (before, *walk.turns), reverse=True)
    return every, *totals


class Smoothed(NamedTuple):
    """All that the pass gives. The compiler drops the work for whatever is not used."""

    values: Float[Array, " n"]
    """The log-likelihood of each sequence."""
    shares: Float[Array, "turns k pieces n"]
    """The posterior, times the sequence's weight over the largest."""
    stats: Eta
    """The gradient of the weighted log-likelihood."""
    sound: Array
    """False if leaks may have moved any of these."""


def smooth(family: Family, eta: Eta, x: Steps, weights: Array) -> Smoothed:
    """Forwards and backwards through some sequences."""
    k, (turns, pieces, n), dtype = len(eta.initial), x.seen.shape, eta.initial.dtype
    limits = np.finfo(dtype)
    leak = float(np.sqrt(limits.tiny / limits.eps))
    initial, transitions = (jnp.exp(logs.astype(float)) for logs in eta[:2])
    opening, moves = ((p + leak).astype(dtype) for p in (initial, transitions))
    since = jnp.repeat(turns * jnp.arange(pieces, dtype=jnp.int32), n)
    left = jnp.tile(x.lengths, pieces) - since
    # The barrier keeps the transpose out of the products, which it makes five times slower.
    onward = jax.lax.optimization_barrier(moves.T)
    walk = _Walk(family, eta.components, opening, moves, onward, x, since, left)
    # Relative, so that no scale of the weights underflows.
    unit = jnp.maximum(weights.max(), np.finfo(weights.dtype).tiny)
    relative = jnp.tile(weights / unit, pieces)

    first, ends = _boundaries(walk) if pieces > 1 else (jnp.full((k, n), 1 / k, dtype), 0)
    values, last, before = _filter(walk, first)
    last = jnp.where(left <= turns, last, ends) * relative.astype(dtype)
    every, shares, pairs, sums = _smooth(walk, before, last)
    firsts = shares[:, :n].sum(axis=1, dtype=float) / opening
    sound = leak * (firsts.sum() + pairs.sum()) <= limits.eps * (x.lengths @ relative[:n])
    stats = Eta(unit * initial * firsts, unit * transitions * pairs, unit * sums)
    values = values.reshape(pieces, n).sum(axis=0)
    return Smoothed(values, every.reshape(turns, k, pieces, n), stats, sound)
