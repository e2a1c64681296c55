"""The hidden Markov model: its density, with starts, data handling and reports."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxem.core import bound as bounds
from jaxem.core import tables
from jaxem.core.chunks import Block, Cost, Rows, chunk, n_rows, rows_last
from jaxem.core.data import Dataset
from jaxem.core.model import Review
from jaxem.core.numerics import Precision, tree_take
from jaxem.core.priors import Dirichlet
from jaxem.families import Family
from jaxem.models.components import EMPTY, ComponentModel
from jaxem.models.hmm import chain, forward, starts
from jaxem.models.hmm.chain import HMMParams
from jaxem.models.hmm.density import HMMDensity
from jaxem.models.hmm.sequences import Runs, read_sequences
from jaxem.models.hmm.steps import Steps
from jaxem.models.moves import split_and_merge

# The steps in a chunk when states are counted.
COUNTED_STEPS = 1 << 16
# A summary shows the whole transition matrix up to this many states.
SHOWN_STATES = 6
# A bootstrap resamples sequences if there are in effect this many, and else draws from the model.
RESAMPLED_SEQUENCES = 20


class HMM(HMMDensity):
    """p(x) = sum over paths z of initial[z0] p(x0 | z0) transitions[z0, z1] p(x1 | z1) ...

    The data are one sequence `(steps, columns)`, or a list of them of any lengths. `weights` are
    by sequence. A zero in `init` or `fixed` forbids that first state or that move for good.

    Args:
        family: the density of a step given its state, from `jaxem.families`.
        k: the number of states.
        prior: for MAP estimates, one or a list of: a `Dirichlet` on each row of the transitions,
            whose concentration may be `[k, k]`; the family's conjugate prior; any differentiable
            function from the parameters to a log-density.
        initial_prior: a `Dirichlet` on the first state.
    """

    strategies: ClassVar[tuple[str, ...]] = starts.STRATEGIES

    def __init__(
        self, family: Family, k: int, *, prior: Any = None, initial_prior: Dirichlet | None = None
    ) -> None:
        ComponentModel.__init__(self, family, k, prior=prior)
        if not isinstance(initial_prior, Dirichlet | None):
            raise ValueError(f"initial_prior must be a Dirichlet, not {initial_prior!r}.")
        if initial_prior is not None:
            initial_prior.check(self.k)
        if self.weight_prior is not None:
            self.weight_prior.check(self.k, self.k)
        self.initial_prior, self.in_logs, self.scoring = initial_prior, False, False

    @property
    def default_strategies(self) -> int | None:  # type: ignore[override]
        """Equal stretches of time suit only a chain that is kept from going anywhere it likes."""
        forbids = self.fixed is not None and (self.fixed.transitions == 0).any()
        return None if forbids else starts.SEGMENTS

    def start(
        self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: HMMParams | None
    ) -> HMMParams:
        return starts.start(self.family, key, rows, strategy, self.active(given), given)

    def moves(
        self, rng: np.random.Generator, data: Dataset, leaders: HMMParams, count: int
    ) -> tuple[HMMParams, np.ndarray]:
        return split_and_merge(self, rng, data, leaders, count)

    def move(self, key: PRNGKeyArray, rows: Rows, parent: HMMParams) -> HMMParams:
        """A start like `parent`, but for one state."""
        return starts.move(self.family, key, rows, self.active(self.fixed), parent)

    def init_rows(self, x: Any) -> Rows:
        runs = read_sequences(x, self.family, self.k).x
        some = slice(None, None, -(-len(runs.table) // self.seed_size))
        seeds = starts.Seeds(runs.table.take(some).x, runs.progress()[some])
        return rows_last(Rows(seeds, np.ones(n_rows(seeds))))

    def seed_rows(self, data: Dataset) -> Rows:
        table = data.x.table
        seeds = starts.Seeds(table.x, data.x.progress())
        return super().seed_rows(dataclasses.replace(table, x=seeds))

    def implied(self, given: HMMParams) -> HMMParams | None:
        zeros = [(p == 0).all(axis=0) for p in given[:2]]
        if not any(map(np.any, zeros)):
            return self.fixed
        held = self.fixed or self.blank()
        initial, transitions = map(np.where, zeros, (0, 0), held[:2])
        return HMMParams(initial, transitions, held.components)  # type: ignore[arg-type]

    def read(self, data: Any) -> Dataset:
        sequences = read_sequences(data, self.family, self.k)
        runs = sequences.x
        if isinstance(runs.table.x, jax.Array):
            return Dataset(runs.padded(*runs.grids[runs.lengths.argmax()]))
        return sequences

    def check(self, data: Any) -> None:
        with data.located():
            self.family.check(data.x.table)

    def bind(self, data: Any) -> tuple[Self, Dataset]:
        with data.located():
            family, table = self.family.bind(data.weighted_steps(), self.k)
        tables.require_distinct_rows(table, self.k)
        return self.replace(family=family), data.bound_to(table)

    def blank(self) -> HMMParams:
        initial, transitions = np.full(self.k, np.nan), np.full((self.k, self.k), np.nan)
        return HMMParams(initial, transitions, self.family.blank(self.k))  # type: ignore[arg-type]

    def split(self, x: Runs) -> Iterator[tuple[Any, Steps]]:
        for index, steps in x.groups():
            gappy = np.isnan(steps.cells.min()) and self.with_gaps(steps)
            yield index, gappy or steps

    def with_gaps(self, x: Steps) -> Steps | None:
        return x.recast(self.family.with_gaps)

    def cost(self, x: Steps, anchored: bool) -> Cost:
        (_, turns, pieces), k = x.seen.shape, self.k
        step = self.family.cost(jax.tree.map(lambda a: a[:, 0, :, 0], x.cells), k, anchored)
        if anchored:
            own = 2 * k * k * (k if forward.by_pieces(k, pieces) else 1)
        else:
            own = k * k if pieces > 1 else 0
        flops = step.flops + 2 * k * k * (4 + k * (pieces > 1))
        steps = turns * pieces
        return Cost(steps * step.shared, steps * (step.own + own), steps * flops, turns)

    @property
    def name(self) -> str:
        return f"HMM({self.family.name}, {self.k})"

    def not_estimated(self) -> HMMParams:
        held = super().not_estimated()
        moves = np.where(self.active(held)[:, None], held.transitions, 0)
        return held._replace(transitions=moves)

    def _count_states(self, params: HMMParams, data: Dataset) -> np.ndarray:
        """`[restarts, k]`: the expected number of observed steps in each state."""
        rows, blocks = data.take(slice(None)), []
        for index, steps in self.split(rows.x):
            size = np.clip(COUNTED_STEPS // steps.seen[0].size, 1, len(steps.seen))
            blocks.append(jax.device_put(chunk(Rows(steps, rows.weights[index]), int(size))))

        def count(one: HMMParams) -> np.ndarray:
            counts = np.asarray(_counts(self, one, blocks, in_logs=False))
            return _counts(self, one, blocks, in_logs=True) if np.isnan(counts).any() else counts

        return np.array([count(tree_take(params, r)) for r in range(n_rows(params))])

    def review(self, params: HMMParams, data: Dataset) -> Review | None:
        # The parameters tell a state's size only roughly, and the true one takes a pass. So first
        # see which restarts would count as collapsed if all their states were small.
        table, shares = data.x.table, chain.occupancy(params, data.x.lengths.mean())
        if (worst := self.review_components(params, shares, table)) is None:
            return None
        sizes = shares * data.total_weight
        if (suspect := (worst.causes != "").any(axis=1)).any():
            sizes[suspect] = self._count_states(tree_take(params, suspect), data)
        return self.review_components(params, sizes / data.row_weight, table)

    def data_notes(self, data: Dataset) -> list[str]:
        return self.family.data_notes(data.x.table)

    def notes(self, params: HMMParams, n: float) -> list[str]:
        free = self.active(self.fixed or self.blank())
        return [
            f"State {j} is empty: no step belongs to it, so its parameters mean nothing."
            for j in np.flatnonzero(free & (chain.occupancy(params, n) * n < EMPTY))
        ]

    def describe(self, params: HMMParams, names: list[str]) -> str:
        moves = {f"to {j}": column for j, column in enumerate(params.transitions.T)}
        moves = moves if self.k <= SHOWN_STATES else {"stay": params.transitions.diagonal()}
        shown = {name: p.round(4) for name, p in ({"initial": params.initial} | moves).items()}
        return self.describe_components(params, names, **shown)

    def for_scoring(self, params: HMMParams) -> tuple[Self, HMMParams]:
        model, params = super().for_scoring(params)
        return model.replace(scoring=True), params

    def sample(self, rng: np.random.Generator, params: HMMParams, n: int) -> tuple[Any, np.ndarray]:
        path = chain.draw_paths(rng, params, [n])
        return self.family.sample(rng, params.components, path), path

    def simulate(self, rng: np.random.Generator, params: HMMParams, data: Any) -> Dataset | None:
        sizes = (data.x.observed if data.kept is None else data.x.observed[data.kept]).astype(float)
        if sizes.sum() ** 2 / (sizes**2).sum() >= RESAMPLED_SEQUENCES:
            return None
        model, params = self.for_scoring(params)
        path = chain.draw_paths(rng, params, data.x.lengths)
        try:
            cells = model.family.read(model.family.sample(rng, params.components, path)).x
        except (ValueError, NotImplementedError):
            raise ValueError(
                f"{self.name} cannot draw sequences, and there are too few to resample (under "
                f"{RESAMPLED_SEQUENCES}); use diagnose for standard errors."
            ) from None
        table = data.x.table
        table = dataclasses.replace(table, x=np.where(np.isnan(table.x), np.nan, cells))
        return dataclasses.replace(data, x=dataclasses.replace(data.x, table=table))


@jax.jit(static_argnames="in_logs")
def _counts(model: HMM, params: HMMParams, blocks: list[Block], in_logs: bool) -> Array:
    local = model.around(params, "float64").replace(in_logs=in_logs)
    bound = bounds.expect(local, params, blocks, Precision("float64", anchored=False))
    return bound.stats.components[:, 0] + 0 * bound.value
