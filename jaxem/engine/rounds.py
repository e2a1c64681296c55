"""The rounds of a search: a race among some runs, and new runs near the leaders."""

from concurrent import futures

import jax
import numpy as np

from jaxem.core.leaves import overlay
from jaxem.core.model import Params
from jaxem.core.numerics import tree_take
from jaxem.engine.devices import in_background
from jaxem.engine.field import Field
from jaxem.engine.loop import Status
from jaxem.engine.starts import Starts

MOVED = "move"
# A race is judged after this many steps, and again at four times as many each time.
FIRST_STEPS, STEP_GROWTH = 16, 4
# The share of a race's runs that stay in at each judging.
SURVIVORS = 1 / 4
# Starts that take longer than this on a small table are being compiled.
COMPILE_SECONDS = 0.1


def _draw(field: Field, starts: Starts, numbers: np.ndarray) -> Params:
    runner = field.runner
    return starts.draw(runner.seed_data, numbers, runner.machine.workers, runner.feed.homes[0])


def enter_starts(field: Field, starts: Starts, count: int, moves: bool = False) -> np.ndarray:
    """Enter the first `count` starts. `moves` says that `enter_moves` will follow."""
    runner, numbers = field.runner, np.arange(count)
    if not runner.data.small:
        return field.enter(_draw(field, starts, numbers), starts.names(numbers))
    # Compiles are most of what a small fit costs, so those to come are made beside this one.
    drawing = in_background(lambda: _draw(field, starts, numbers))
    if futures.wait([drawing], COMPILE_SECONDS).not_done:
        if moves:
            rng = np.random.default_rng(0)
            in_background(lambda: runner.model.moves(rng, runner.data.whole, drawing.result(), 1))
        runner.warm_up()
    return field.enter(drawing.result(), starts.names(numbers))


def enter_moves(field: Field, starts: Starts, leaders: np.ndarray, count: int) -> np.ndarray:
    """Enter runs that start from the model's moves, or else between a leader and a fresh start."""
    model, params = field.runner.model, tree_take(field.outcomes.params, leaders)
    rng = np.random.default_rng([*starts.words, len(field)])
    if (made := model.moves(rng, field.runner.data.whole, params, count)) is not None:
        moved, parents = made
    else:
        parents = rng.integers(len(leaders), size=count) // 2
        fresh = _draw(field, starts._replace(given=None), len(field) + np.arange(count))
        # Every constraint is convex, so a blend is valid. A third are wholly fresh.
        share = np.minimum(1, 1.5 * rng.random(count))
        moved = jax.tree.map(
            lambda old, new: ((1 - share) * old[parents].T + share * new.T).T, params, fresh
        )
    roots = [field.roots[i] for i in leaders[parents]]
    return field.enter(overlay(moved, model.fixed), np.full(count, MOVED, object), roots)


def race(field: Field, entrants: np.ndarray, winners: int, steps: int = FIRST_STEPS) -> None:
    """Take the entrants forward in stages and drop the losers at each, until few are left."""
    running, keep = entrants, len(entrants)
    while len(running):
        field.run(running, steps if keep > winners else None)
        keep, steps = max(winners, int(keep * SURVIVORS)), steps * STEP_GROWTH
        running = np.intersect1d(field.leaders(entrants, keep), field.having(Status.DROPPED))
