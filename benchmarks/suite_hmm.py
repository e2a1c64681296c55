"""Gaussian HMMs: the time for the best of the same starts to reach the same log-likelihood.

Each contender is given the fewest steps that get it there, which a pilot run finds.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import race


class Shape(NamedTuple):
    sequences: int
    steps: int
    d: int
    k: int
    restarts: int
    plain_steps: int | None = None
    """If given, all take this many steps of plain EM, and the goal is where those end."""

    @property
    def name(self) -> str:
        return f"{self.sequences}x{self.steps} d={self.d} k={self.k} restarts={self.restarts}"


SHAPES = [
    Shape(200, 500, 4, 8, 32),
    Shape(1, 1_000_000, 2, 4, 1, 5),
]
SMALL = [Shape(4, 100, 2, 2, 2)]
# The goal is this many nats a step below the best log-likelihood of the pilot.
SHORTFALL = 1e-6
STAY, PILOT_STEPS = 0.9, 40


def problem(shape: Shape) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Float32 sequences from states that overlap, and starts whose means are random steps."""
    n, t, d, k, restarts, _ = shape
    rng = np.random.default_rng(0)
    jumps = rng.integers(1, k, (n, t)) * (rng.random((n, t)) > STAY)
    z = (rng.integers(k, size=(n, 1)) + jumps.cumsum(axis=1)) % k
    x = (2 * rng.normal(size=(k, d))[z] + rng.normal(size=(n, t, d))).astype(np.float32)
    steps = x.reshape(-1, d).astype(float)
    return x, {
        "initial": np.full((restarts, k), 1 / k),
        "transitions": np.tile((np.eye(k) + 1 / k) / 2, (restarts, 1, 1)),
        "means": rng.choice(steps, (restarts, k)),
        "covariances": np.tile(np.cov(steps.T), (restarts, k, 1, 1)),
    }


def _fit(x: np.ndarray, starts: dict[str, np.ndarray], plain: bool = False, **options: Any) -> Any:
    import jaxem

    model = jaxem.HMM(jaxem.families.Gaussian(), starts["initial"].shape[1])
    return jaxem.fit(model, x, init=starts, algorithm=jaxem.EM() if plain else None, **options)


def _score(x: np.ndarray, *params: np.ndarray) -> float:
    """The best float64 log-likelihood of a batch of parameters, by one yardstick for all."""
    initial, transitions, means, covariances = (np.asarray(p, float) for p in params)
    starts = {
        "initial": initial / initial.sum(axis=-1, keepdims=True),
        "transitions": transitions / transitions.sum(axis=-1, keepdims=True),
        "means": means,
        "covariances": (covariances + covariances.mT) / 2,
    }
    return _fit(x, starts, max_iter=0).log_likelihood


def pilot(shape: Shape) -> tuple[float, int, int]:
    """The goal, and the fewest steps to it by the default algorithm and by plain EM."""
    x, starts = problem(shape)
    slack = SHORTFALL * shape.sequences * shape.steps
    if (steps := shape.plain_steps) is not None:
        return _fit(x, starts, True, max_iter=steps).log_likelihood - slack, steps, steps
    fits = [_fit(x, starts, plain, max_iter=PILOT_STEPS) for plain in (False, True)]
    goal = min(fit.log_likelihood for fit in fits) - slack
    # A margin, as rounding differs among the contenders.
    near = goal + slack / 4
    default, plain = (
        min(int((t >= near).argmax()) for t in fit.restarts.trace if t[-1] >= near) for fit in fits
    )
    return goal, default, plain


def jaxem_fit(shape: Shape) -> Callable:
    x, starts = problem(shape)
    return lambda steps: _fit(x, starts, bool(shape.plain_steps), max_iter=steps).log_likelihood


def hmmlearn_fit(shape: Shape) -> Callable:
    from hmmlearn.hmm import GaussianHMM
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)  # Its products are so small that threads only slow it down.
    x, starts = problem(shape)
    table, lengths = x.reshape(-1, shape.d).astype(float), [shape.steps] * shape.sequences
    # "scaling" is the faster of its two forms, though not the default.
    options = {"init_params": "", "implementation": "scaling", "covars_prior": 0}

    def one(steps: int, *start: np.ndarray) -> tuple:
        model = GaussianHMM(shape.k, "full", n_iter=steps, **options)
        model.startprob_, model.transmat_, model.means_, model.covars_ = start
        model.fit(table, lengths)
        return model.startprob_, model.transmat_, model.means_, model.covars_

    def call(steps: int) -> Callable:
        every = list(zip(*starts.values(), strict=True))
        ends = [one(steps, *start) for start in (every if steps > 1 else every[:1])]
        return lambda: _score(x, *zip(*ends, strict=True)) if steps > 1 else math.nan

    return call


def dynamax_fit(shape: Shape) -> Callable:
    """Its E and M steps under one jit, vmapped over starts. Its `fit_em` compiles every call."""
    import jax
    from dynamax.hidden_markov_model import GaussianHMM

    x, starts = problem(shape)
    model = GaussianHMM(
        shape.k, shape.d, initial_probs_concentration=1.001, transition_matrix_concentration=1.001
    )

    def one(x: Any, steps: Any, initial: Any, transitions: Any, means: Any, spreads: Any) -> tuple:
        params, props = model.initialize(
            initial_probs=initial,
            transition_matrix=transitions,
            emission_means=means,
            emission_covariances=spreads,
        )
        state = model.initialize_m_step_state(params, props)

        def step(_: Any, params: Any) -> Any:
            stats, _ = jax.vmap(lambda sequence: model.e_step(params, sequence))(x)
            return model.m_step(params, props, stats, state)[0]

        return tuple(jax.tree.leaves(jax.lax.fori_loop(0, steps, step, params)))

    run = jax.jit(jax.vmap(one, (None, None, 0, 0, 0, 0)))

    def call(steps: int) -> Callable:
        ends = jax.block_until_ready(run(x, steps, *starts.values()))
        return lambda: _score(x, *ends) if steps > 1 else math.nan

    return call


def _row(shape: Shape) -> dict[str, Any]:
    goal, default, plain = pilot(shape)
    # A peer's first call, of one step, warms it up.
    contenders = {
        "jaxem": (jaxem_fit, (shape,), [default]),
        "hmmlearn": (hmmlearn_fit, (shape,), [1, plain]),
        "dynamax": (dynamax_fit, (shape,), [1, plain]),
    }
    timings = race(contenders, rounds=1)
    last = {name: calls[-1] for name, (_, _, calls) in contenders.items()}
    seconds = {name: timings[name].seconds.get(last[name], math.nan) for name in last}
    short = {name: goal - timings[name].values.get(last[name], math.nan) for name in last}
    return {
        "case": shape.name,
        "steps, default and plain": f"{default}, {plain}",
        **{f"{name} s": timing.error or seconds[name] for name, timing in timings.items()},
        **{f"x {name}": seconds[name] / seconds["jaxem"] for name in ("hmmlearn", "dynamax")},
        "short of the goal": ", ".join(f"{n} by {v:.3g}" for n, v in short.items() if v > 0),
        "compile s": timings["jaxem"].first_seconds - seconds["jaxem"],
        "ok": short["jaxem"] <= 0,
    }


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    return (_row(shape) for shape in (SMALL if small else SHAPES) if only in shape.name)
