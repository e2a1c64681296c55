"""The part of the model protocol that reads data, and chooses where to start."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxem.core.chunks import Cost, Rows, n_rows, pad, round_up, rows_last
from jaxem.core.data import Dataset
from jaxem.core.model.maths import Maths
from jaxem.core.model.module import Params
from jaxem.core.numerics import exact_products

# Starts are drawn from a sample of at least this many rows, and of this many per component.
SEED_ROWS = 2048
SEED_ROWS_PER_COMPONENT = 8
# Every table up to this size shares one compiled program for its starts.
MIN_SEED_ROWS = 512
MAX_LIGHT_SIZE = 12_500


class Reading(Maths):
    """What a model does with the data before any step."""

    any_rows: ClassVar[bool] = False
    """Whether rows are any pytree of arrays, in which a NaN need not mean a missing cell."""

    # The data. All of this runs on the host, with rows on the first axis.

    @abc.abstractmethod
    def read(self, data: Any) -> Dataset:
        """Check the container and its shape, against the training data's if bound."""

    def check(self, data: Dataset) -> None:
        """Refuse values that cannot be scored."""

    @abc.abstractmethod
    def bind(self, data: Dataset) -> tuple[Self, Dataset]:
        """Check the training data and learn its shape and units; drop rows that say nothing."""

    def condense(self, data: Dataset) -> Dataset:
        """Fewer weighted rows that give the same sums at any parameters, if there are such."""
        return data

    def shaped(self, x: PyTree) -> Self:
        """For the pure functions, which do not bind: the model for rows shaped like `x`."""
        return self

    def explain(self, params: Params, data: Dataset) -> None:
        """Raise an error that says why the objective is not finite at a start, if that is known."""

    @abc.abstractmethod
    def blank(self) -> Params:
        """The bound model's parameters as NumPy arrays of NaN."""

    @property
    def param_size(self) -> int:
        """How many numbers the bound model's parameters hold."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.blank()))

    @property
    def light(self) -> bool:
        """Whether there are so few that work on them alone is better compiled quickly than well."""
        return self.param_size <= MAX_LIGHT_SIZE

    def split(self, x: PyTree) -> Iterator[tuple[Any, PyTree]]:
        """A slice of the data as groups (row index, arrays) that each have one shape."""
        yield slice(None), x

    def with_gaps(self, x: PyTree) -> PyTree | None:
        """Traced rows, which `split` cannot look at, in a form that allows any missing cells."""
        return None

    @abc.abstractmethod
    def cost(self, x: PyTree, anchored: bool) -> Cost:
        """What a row of the group `x` costs in a pass."""

    def default_tol(self, data: Dataset) -> float | None:
        """The tolerance for these data, where the engine's default does not suit."""
        return None

    def default_restarts(self, data: Dataset) -> int | None:
        """How many starts a search should race, with no moves, where its own plan does not suit."""
        return None

    @property
    def seed_size(self) -> int:
        """How many rows `start` is given, at most."""
        return round_up(max(SEED_ROWS, SEED_ROWS_PER_COMPONENT * self.k))

    def seed_rows(self, data: Dataset) -> Rows:
        """The chunk that `start` draws from, with weights that count observations."""
        rows = data.sample(self.seed_size)
        rows = rows._replace(weights=rows.weights / data.row_weight)
        return rows_last(pad(rows, max(round_up(n_rows(rows)), MIN_SEED_ROWS)))

    def init(self, key: PRNGKeyArray, x: Any) -> Params:
        """Parameters to start from, by the first strategy. Pure, so it can be vmapped over keys."""
        with exact_products():
            return _first_start(self, key, self.init_rows(x))

    def init_rows(self, x: Any) -> Rows:
        """As `seed_rows`, for the caller's own data, which may be traced."""
        data = self.read(x)
        return rows_last(data.take(slice(None, None, -(-len(data) // self.seed_size))))

    # What a `Search` may use.

    def subsample(self, data: Dataset, size: int) -> Rows | None:
        """About `size` rows with the weight of all, if the same parameters can fit them."""
        return None

    def moves(
        self, rng: np.random.Generator, data: Dataset, leaders: Params, count: int
    ) -> tuple[Params, np.ndarray] | None:
        """`count` starts made from the best optima so far, and the index of each one's parent.

        The `leaders` are best first. Without moves, they are blended with fresh starts.
        """
        return None


@jax.jit
def _first_start(model: Maths, key: PRNGKeyArray, rows: Rows) -> Params:
    return model.start(key, rows._replace(x=model.encode(rows.x)), jnp.int32(0), model.fixed)
