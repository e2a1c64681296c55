"""A fit reunited with its data, ready for further passes. Use it under `double_precision`."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxem.core import bound as bounds
from jaxem.core.chunks import Block, n_rows, round_up
from jaxem.core.compiling import program
from jaxem.core.data import Dataset, annotate
from jaxem.core.leaves import overlay
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, tree_take
from jaxem.engine import loop
from jaxem.engine.devices import in_parallel
from jaxem.engine.monitor import Monitor
from jaxem.engine.ranking import rank
from jaxem.engine.results import Fit, Restarts
from jaxem.engine.runner import Runner, not_started
from jaxem.engine.starts import hold_fixed

# Polishing leaves this share of the default tolerance.
POLISH = 1e-4
# The most sets of parameters, or directions, that share a pass.
MAX_WIDTH = 8
# Data that are handed in again must reproduce the fit's objective this closely.
SAME_DATA = 1e-7

EXACT = Precision("float64", anchored=True)


def in_batches(function: Callable[[Any], Any], inputs: Any, size: int) -> Any:
    """`function` over the first axis of `inputs`, in calls that all have one size."""
    count = n_rows(inputs)
    numbers = np.resize(np.arange(count), (-(-count // size), size))
    parts = [jax.device_get(function(tree_take(inputs, some))) for some in numbers]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)


def share_of_gain(bound: bounds.Bound, params: Params, first: Array) -> Array:
    """Some rows' part in a bound's gain. Only the first of a pass has the prior's."""
    prior = bound.model.log_prior(params) - bound.model.log_prior(bound.params)
    return bound.gain(params) - (1 - first) * prior


@program()
def _gains(model: Model, blocks: list[Block], first: Array, at: Params, others: Params) -> Array:
    bound = bounds.expect(model, at, blocks, EXACT)
    return jax.lax.map(lambda params: share_of_gain(bound, params, first), others)


def _other_data(restarts: Restarts) -> ValueError:
    return ValueError(
        f"x is not what this fit was fitted to, which had {restarts.facts.rows:,} rows; give any "
        "weights and labels too. To judge its parameters on other data, first call "
        "jaxem.fit(fit.model, x, init=fit.params, max_iter=0)."
    )


def _with_data(restarts: Restarts, data: Dataset) -> Restarts:
    model, data = restarts.model.bind(data)
    shapes = (jax.tree.map(np.shape, one.blank()) for one in (model, restarts.bound_model))
    if data.total_rows != restarts.facts.rows or operator.ne(*shapes):
        raise _other_data(restarts)
    fields = {field.name: getattr(restarts, field.name) for field in dataclasses.fields(Restarts)}
    if type(restarts) is not Restarts:
        # A saved file has only what scoring needs of the bound model, in units of its own.
        model = fields["bound_model"] = hold_fixed(model, restarts.held)[0]
        params = jax.tree.map(
            np.array, overlay(model.to_working_units(restarts.params), model.fixed)
        )
        fields["outcomes"] = restarts.outcomes._replace(params=params)
    fields["data"] = data
    return Restarts(**fields)


class Setting:
    """The model and data of a fit. With `replicates`, it is planned for a bootstrap of so many."""

    def __init__(
        self, fit: Fit, x: Any = None, weights: Any = None, labels: Any = None, replicates: int = 0
    ) -> None:
        if not isinstance(fit, Fit):
            raise ValueError(f"Expected the result of jaxem.fit, not {type(fit).__name__}.")
        restarts = fit.restarts
        if x is not None:
            restarts = _with_data(
                restarts, annotate(fit.model.read(x), weights, labels, fit.model.k)
            )
        elif weights is not None or labels is not None:
            raise ValueError("weights and labels go with x; a fit remembers those that it had.")
        if (data := restarts.data) is None:
            raise ValueError(
                "This fit has no data, as pickles and saved files leave them out. Pass the "
                "training data as x, with any weights and labels."
            )
        if data.whole is not data:
            raise ValueError("This fit's rows are spread over several hosts; pass them all as x.")
        self.fit = fit = fit if x is None else restarts[fit.index]
        self.model, self.data = restarts.bound_model, data
        self._replicates = replicates
        default = self.model.default_tol(data)
        self.tol = float(default or loop.default_tol(data.total_weight, data.row_weight))
        """The default tolerance in nats, whatever the fit's own was."""
        value = fit.restarts.outcomes.log_likelihood[fit.index]
        self.nat = float(self.model.nat(value, data.total_weight))
        if x is not None:
            now = self.runner.evaluate(tree_take(fit.working_params, None)).log_likelihood[0]
            if abs(now - value) > SAME_DATA * (abs(value) + data.total_weight * self.nat):
                raise _other_data(restarts)

    @functools.cached_property
    def runner(self) -> Runner:
        """Takes runs forward with the default algorithm."""
        algorithm = loop.choose_algorithm(self.model, None, self.model.blank())
        if self._replicates:
            return Runner(self.model, self.data, algorithm, self._replicates)
        # As many as the fit had, so that its compiled programs serve again.
        restarts, rows = self.fit.restarts, self.model.condense(self.data)
        count = restarts.search.starts if restarts.search and rows.small else len(restarts)
        count = count if rows.small else max(count, MAX_WIDTH)
        racing = restarts.searched and rows.small
        return Runner(self.model, rows, algorithm, count, "float64", racing=racing)

    @property
    def small(self) -> bool:
        """Whether compiles cost more than passes."""
        return self.runner.data.small

    @functools.cached_property
    def not_estimated(self) -> Params:
        """NaN for the values that are estimated."""
        return self.model.not_estimated()

    @functools.cached_property
    def n_params(self) -> int:
        """The number of free parameters."""
        return self.model.count_params()

    @property
    def seconds(self) -> float:
        """About how long a pass takes for one of many runs."""
        runner, lanes = self.runner, self.runner.feed.lanes
        return runner.work.seconds(runner.ladder[0].precision, lanes) / lanes

    @property
    def width(self) -> int:
        """How many directions or sets of parameters a pass has room for."""
        return MAX_WIDTH if self.small else min(MAX_WIDTH, self.runner.feed.lanes)

    def run(
        self,
        params: Params,
        start: Any,
        tol: float,
        max_iter: int = loop.DEFAULT_MAX_ITER,
        progress: bool | None = False,
        runner: Runner | None = None,
    ) -> Restarts:
        """Runs from a batch of working parameters, whose starts have the names `start`."""
        runner = runner or self.runner
        outcomes, count = not_started(params), n_rows(params)
        with contextlib.closing(Monitor(progress)) as monitor:
            runner.run(outcomes, np.arange(count), tol, max_iter, monitor)
        scores, causes = rank(runner, outcomes)
        return dataclasses.replace(
            self.fit.restarts,
            outcomes=outcomes._replace(params=self.model.canonical(outcomes.params)),
            score=scores,
            causes=causes,
            traces=monitor.traces(outcomes),
            start=np.broadcast_to(np.asarray(start, object), count),
            facts=self.fit.restarts.facts._replace(algorithm=runner.algorithm.name, tol=tol),
            search=None,
            starts=None,
        )

    def total(self, function: Callable, *arguments: Any) -> Any:
        """The sum of `function(model, blocks, first, *arguments)` over all the rows.

        `first` is 1 for one call and 0 for the others.
        """
        parts: list[Any] = []
        self.runner.feed.make_room(2 * self.width, EXACT)

        def add(trees: list) -> Any:
            return jax.tree.map(lambda *leaves: functools.reduce(operator.add, leaves), *trees)

        for shares in self.runner.feed.rounds():

            def work(worker: int, shares: list = shares, opening: bool = not parts) -> list:
                calls = (
                    function(
                        self.model,
                        [block],
                        np.float64(opening and worker == i == 0),
                        *arguments,
                        quick=self.small,
                    )
                    for i, block in enumerate(shares[worker])
                )
                return list(map(jax.device_get, calls))

            parts = [add(functools.reduce(operator.add, in_parallel(work, len(shares)), parts))]
        return parts[0]

    def gains(self, at: Params, others: Params) -> np.ndarray:
        """How much higher the bound that touches at `at` is at each of a batch of parameters."""
        size = round_up(max(n_rows(others), MAX_WIDTH))
        return in_batches(lambda some: self.total(_gains, at, some), others, size)
