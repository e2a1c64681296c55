"""`Stream`: a fit that takes its rows a batch at a time, and keeps none."""

import functools
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxem.algorithms.minibatch import Minibatch, Stepwise
from jaxem.algorithms.online import OnlineEM
from jaxem.core import checks, tables, text
from jaxem.core.chunks import n_rows
from jaxem.core.data import Dataset, annotate
from jaxem.core.model import Model, Params
from jaxem.core.numerics import double_precision, tree_take
from jaxem.engine import devices, plan
from jaxem.engine.batches import BatchFeed, as_data, averages, least_rows, without_rows
from jaxem.engine.loop import Limits, Outcome, State, Status, begin
from jaxem.engine.monitor import Traces
from jaxem.engine.ranking import COLLAPSE_TOLL
from jaxem.engine.results import Fit, Restarts
from jaxem.engine.runner import not_started
from jaxem.engine.starts import Starts, hold_fixed, seed_words
from jaxem.engine.stepper import Stepper
from jaxem.engine.summary import Facts
from jaxem.engine.workload import Workload, groups

DEFAULT_RESTARTS = 8
# Steps on the first batch for each time that it has the rows for an M step, and the most.
REHEARSALS, MAX_REHEARSALS = 4, 24
ENDLESS = np.iinfo(np.int32).max


class _Setup(NamedTuple):
    """What the first batch, or the fit to go on from, has settled."""

    model: Model
    held: Params | None
    names: np.ndarray
    """How each restart started."""
    facts: Facts
    """So far."""
    ladder: list[plan.Rung]
    """The precision in use, and any that is safer."""

    def plus(self, data: Dataset) -> Self:
        """With these rows counted."""
        rows, weight = self.facts.rows + len(data), self.facts.weight + data.total_weight
        facts = self.facts._replace(rows=rows, weight=weight, row_weight=min(1.0, weight / rows))
        return self._replace(facts=facts)


@jax.jit
def _recentred(model: Model, running: Any) -> Any:
    """Statistics of the plain form in the anchored one."""
    move = jax.vmap(lambda means, at: model.around(at, "float64").recentre(means, model))
    return running._replace(means=move(running.means, running.at))


@jax.jit
def _log_priors(model: Model, params: Params) -> Any:
    return jax.vmap(model.log_prior, axis_size=n_rows(params))(params)


@jax.jit
def _begin(steps: Minibatch, outcomes: Outcome) -> State:
    return jax.vmap(functools.partial(begin, steps))(outcomes)


class Stream:
    """Online EM for rows that arrive a batch at a time, in any sizes.

    All restarts learn from every batch, and are ranked by how well they predicted the later ones.
    No row is kept, so a pickle holds none. The first batch sets the units and the starts.

    Args:
        model: a mixture, `KMeans` or `LDA`.
        restarts: 8 by default, or as many as `init` has.
        algorithm: an `OnlineEM`. A batch larger than its `batch_size` is shuffled and cut up.
        init: as for `fit`, or a `Fit` to go on from, which counts for the rows that it has seen.
        fixed: as for `fit`.
        total_weight: how many rows the stream stands for, against a prior. By default, as many
            as it has seen.
        seed: an int or a JAX key.
    """

    def __init__(
        self,
        model: Model,
        *,
        restarts: int | None = None,
        algorithm: OnlineEM | None = None,
        init: Any = None,
        fixed: Any = None,
        total_weight: float | None = None,
        seed: Any = 0,
    ) -> None:
        if not isinstance(model, Model):
            raise ValueError(f"model must be such as jaxem.GaussianMixture(3), not {model!r}.")
        if not isinstance(algorithm, OnlineEM | None):
            raise ValueError(f"A Stream's algorithm must be a jaxem.OnlineEM, not {algorithm!r}.")
        self.model, self.algorithm = model, algorithm or OnlineEM()
        self.algorithm.check(model)
        if isinstance(init, Fit) and (init.model.name != model.name or fixed is not None):
            raise ValueError(
                f"init is a fit of {init.model.name}, so the model must be that too, and its fixed "
                "values stand. To change either, pass init=fit.params."
            )
        self._restarts = restarts if restarts is None else checks.whole_number("restarts", restarts)
        if total_weight is not None:
            total_weight = checks.real_number("total_weight", total_weight, above=True)
        self._init, self._fixed, self._total = init, fixed, total_weight
        self._words = seed_words(seed)
        self._setup: Any = None
        self._state: Any = None
        self._values: list[np.ndarray] = []
        self._cache: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    def _steps(self, setup: _Setup) -> tuple[Model, Minibatch]:
        """The model and the algorithm that take the steps."""
        anchored, facts = setup.ladder[0].precision.anchored, setup.facts
        if anchored not in self._cache:
            model = setup.model.online()
            self._cache[anchored] = model, self.algorithm.steps(model, anchored, self._total or 0)
        model, steps = self._cache[anchored]
        return model, steps.replace(
            scales=steps.scales._replace(row=np.float64(facts.weight / max(facts.rows, 1)))
        )

    def _open(self, model: Model, data: Dataset, held: Any, names: Any, facts: Facts) -> _Setup:
        online, (_, rows) = model.online(), next(groups(model.online(), data.take(slice(1))))
        cost = functools.partial(online.cost, rows.x)
        ladder = plan.choose_ladder(self._machine, cost, ENDLESS, len(names), "float64")
        self._cache = {}
        return _Setup(model, held, names, facts._replace(data_notes=[], tol=0.0), ladder)

    @property
    def _machine(self) -> plan.Machine:
        return plan.machine_for(self._device)

    @property
    def _device(self) -> Any:
        return devices.local(devices.choose(None))[0]

    def _draw_starts(self, data: Dataset) -> tuple[_Setup, State]:
        bound, data = self.model.bind(data)
        starts = Starts.read(hold_fixed(bound, self._fixed)[0], self._init, self._words)
        given = 0 if starts.given is None else n_rows(starts.given)
        usual = min(DEFAULT_RESTARTS, bound.default_restarts(data) or DEFAULT_RESTARTS)
        numbers = np.arange(self._restarts or given or usual)
        if len(numbers) < given:
            raise ValueError(f"init has {given} starts, but restarts is {len(numbers)}.")
        first = bound.to_data_units(starts.draw(data, numbers, 1, self._device))
        model, held = hold_fixed(bound.for_stream(), self._fixed)
        facts = Facts(0, 0.0, 1.0, "", data.width, data.columns, [], "", "", 0.0)
        setup = self._open(model, data, held, starts.names(numbers), facts)
        state = self._first_state(setup, model.to_working_units(first))
        if given:
            return setup, state
        # Drawn starts are rough, and may be rows. They first settle, as far as these rows allow.
        counted, pieces = setup.plus(data), self._pieces(setup, data)
        rehearsals = REHEARSALS * len(data) / (model.k * model.online().component_rows)
        for i in range(int(np.clip(rehearsals, 1, MAX_REHEARSALS))):
            counted, state = self._step(counted, state, as_data(data.take(pieces[i % len(pieces)])))
            state = self._first_state(counted, state.algorithm.proposal)
        return setup._replace(ladder=counted.ladder), state

    def _take_over(self, fit: Fit, data: Dataset) -> tuple[_Setup, State]:
        old, count = fit.restarts, self._restarts or 1
        if count > len(old):
            raise ValueError(f"restarts is {count}, but init has only {len(old)}.")
        rest = [i for i in np.argsort(-old.score, stable=True) if i != fit.index]
        chosen, model = np.array([fit.index, *rest])[:count], old.bound_model.replace(fixed=None)
        if hasattr(old, "saved"):  # A file has only what scoring needs.
            model = model.bind(data)[0]
        model = model.for_stream()
        model = model.replace(fixed=old.held and without_rows(model, old.held, 0))
        model = model.replace(fixed=model.fixed and model.to_working_units(model.fixed))
        setup = self._open(model, data, old.held, old.start[chosen], old.facts)
        state = self._first_state(setup, model.to_working_units(tree_take(old.params, chosen)))
        # The fit stands as the average of the rows that it has seen.
        older, weight = state.algorithm.older, old.facts.weight
        state.algorithm.credit[:] = older.weight[:] = weight
        older.value[:] = old.log_likelihood[chosen] / model.to_data_score(weight)
        return setup, state

    def _first_state(self, setup: _Setup, params: Params) -> State:
        model, steps = self._steps(setup)
        outcomes = not_started(without_rows(model, params))
        state = jax.tree.map(np.array, _begin(steps, outcomes))
        state.fresh[:] = False
        return state

    def _step(self, setup: _Setup, state: State, batch: Dataset) -> tuple[_Setup, State]:
        (precision, max_error), (model, steps) = setup.ladder[0], self._steps(setup)
        lanes, home = len(setup.names), (self._device,)
        feed = BatchFeed(
            Workload(model, batch, self._machine), home, lanes, precision.anchored, False
        )
        limits = Limits(*map(np.asarray, (0.0, ENDLESS, precision.eps, max_error)))
        moved, _ = Stepper(model, steps, feed, precision, limits).segment(state, np.inf, -1)
        if not (moved.outcome.status == Status.IMPRECISE.code).any():
            return setup, moved
        if isinstance(steps, Stepwise):
            inner = jax.device_get(_recentred(model, state.algorithm.inner))
            state = state._replace(algorithm=state.algorithm._replace(inner=inner))
        return self._step(setup._replace(ladder=setup.ladder[1:]), state, batch)

    def _pieces(self, setup: _Setup, data: Dataset) -> list[Any]:
        model = self._steps(setup)[0]
        if "size" not in self._cache:
            self._cache["size"] = self.algorithm.batch_rows(model, least_rows(self._machine))
        count = -(-len(data) // self._cache["size"])
        if count == 1:
            return [slice(None)]
        rng = np.random.default_rng([*self._words, len(self._values)])
        return [np.sort(part) for part in np.array_split(rng.permutation(len(data)), count)]

    def update(self, batch: Any, weights: Any = None, labels: Any = None) -> Self:
        """Learn from some rows, given as to `fit`. If this raises, the stream is as it was."""
        if labels is not None and not self.model.takes_labels:
            raise ValueError(f"{self.model.name} has no class for each row, so it takes no labels.")
        setup, state, fit = self._setup, self._state, self._init
        known = setup.model if setup else fit.restarts.bound_model if isinstance(fit, Fit) else None
        data = annotate((known or self.model).read(batch), weights, labels, self.model.k)
        if known is not None:
            tables.check_names(data, (setup or fit.restarts).facts.columns)
            known.check(data)
        with double_precision():
            if setup is None:
                setup, state = self._take_over(fit, data) if known else self._draw_starts(data)
            setup, values = setup.plus(data), []
            for piece in self._pieces(setup, data):
                part = as_data(data.take(piece))
                setup, state = self._step(setup, state, part)
                values.append(state.outcome.log_likelihood / part.total_weight)
        self._setup, self._state, self._init = setup, jax.device_get(state), None
        self._values += values
        self._cache.pop("fit", None)
        return self

    @property
    def fit(self) -> Fit:
        """The best restart so far. Its scores are estimates, from batches as they came."""
        if self._setup is None:
            if isinstance(self._init, Fit):
                return self._init
            raise ValueError("This stream has seen no rows yet; call `update` first.")
        if "fit" not in self._cache:
            self._cache["fit"] = self._collect().best
        return self._cache["fit"]

    def _collect(self) -> Restarts:
        model, held, names, facts, _ = self._setup
        with double_precision():
            average = jax.device_get(averages(self._state))
            prior = np.asarray(_log_priors(model, average.params))
        last, total = self._state.outcome, average.value * facts.weight
        sound = last.status == Status.RUNNING.code
        status = np.where(sound, Status.MAX_ITER.code, last.status).astype(np.int32)
        n_iter = np.full(len(names), len(self._values), np.int32)
        outcomes = Outcome(average.params, total + prior, total, status, n_iter, 0 * n_iter + 1)
        # A review needs no rows, but only their total weight and the names of their columns.
        size = np.array([facts.weight / facts.row_weight])
        stub = Dataset(np.zeros((1, facts.width)), facts.columns, size)
        review = model.review(average.params, stub)
        causes = np.full((len(names), model.k), "", object) if review is None else review.causes
        tolls = COLLAPSE_TOLL * facts.row_weight * (causes != "").sum(axis=1)
        scores = np.nan_to_num(total - tolls, nan=-np.inf, neginf=-np.inf)
        trace = np.vstack([np.array(self._values) * facts.weight + prior, outcomes.objective]).T
        traces = Traces(trace.ravel(), np.arange(len(names) + 1) * trace.shape[1])
        facts = facts._replace(
            extent=f"a stream (scores are estimates) of {text.counted(facts.rows, 'row')}",
            algorithm=self.algorithm.name,
            device=devices.describe((self._device,)),
        )
        return Restarts(
            self.model, model, outcomes, scores, causes, traces, names, held, facts, None
        )
