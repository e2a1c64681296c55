"""What a pass of a model over some data costs on a machine, judged from a sample of the rows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxem.core.chunks import Cost, Rows, n_rows
from jaxem.core.data import Dataset
from jaxem.core.model import Model
from jaxem.core.numerics import Precision, tree_take
from jaxem.engine.plan import MAX_LANES, Machine

# The floats that an M step goes through for each parameter.
M_STEP_FLOATS = 100


def groups(model: Model, rows: Rows) -> Iterator[tuple[Any, Rows]]:
    """`model.split`, with each row's weight and label."""
    for index, x in model.split(rows.x):
        yield index, tree_take(rows._replace(x=None), index)._replace(x=x)


class Workload:
    """Times are those of one worker, for the rows of all processes."""

    def __init__(self, model: Model, data: Dataset, machine: Machine) -> None:
        self.model, self.data, self.machine = model, data, machine
        sample = data.sample(model.seed_size)
        probe = [rows for _, rows in groups(model, sample)]
        self.kinds = [rows.x for rows in probe]
        """The sample's rows, in groups of one shape."""
        self.rows = data.total_rows * sum(map(n_rows, probe)) // n_rows(sample)
        """How many rows a pass has. A model may cut the caller's into pieces."""
        self.row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(probe)) / n_rows(sample)
        self._costs: dict[Any, Cost] = {}

    def cost_of(self, x: Any, anchored: bool) -> Cost:
        """`model.cost`, which may trace, once for each kind of group."""
        leaves, structure = jax.tree.flatten(x)
        kind = anchored, structure, *(leaf.shape[1:] for leaf in leaves)
        if kind not in self._costs:
            self._costs[kind] = self.model.cost(x, anchored)
        return self._costs[kind]

    def cost(self, anchored: bool) -> Cost:
        """What the average row costs."""
        if anchored not in self._costs:
            costs = [self.cost_of(x, anchored) for x in self.kinds]
            mean = np.average(costs, axis=0, weights=[n_rows(x) for x in self.kinds])
            self._costs[anchored] = Cost(*mean)
        return self._costs[anchored]

    def seconds(self, precision: Precision, lanes: int) -> float:
        """The time to take a batch of restarts through all rows."""
        itemsize = np.dtype(precision.dtype).itemsize
        return self.machine.seconds(self.cost(precision.anchored), lanes, itemsize) * self.rows

    @property
    def step_seconds(self) -> float:
        """The time for one whole step of one restart among many, at best."""
        e_step = self.seconds(Precision("float32", anchored=False), MAX_LANES) / MAX_LANES
        return e_step + M_STEP_FLOATS * self.model.param_size / self.machine.floats
