"""The score by which restarts are ranked: the objective, less what collapsing gained."""

import jax
import numpy as np

from jaxem.core.chunks import n_rows
from jaxem.core.model import Model
from jaxem.core.numerics import tree_take
from jaxem.engine.loop import Outcome
from jaxem.engine.runner import Runner

# Even when widened, a component on a few chosen rows fits them well. Each pays this many nats.
COLLAPSE_TOLL = 4.0
# Restarts whose scores are within this many nats are counted as reaching the same value.
SAME_SCORE = 0.01


def nat_at(model: Model, score: float, weight: float, row_weight: float) -> float:
    """How much of such a score is one nat, for data of this total weight."""
    return row_weight * float(model.nat(score, weight))


def alike(scores: np.ndarray, score: float, nat: float) -> np.ndarray:
    """Which scores have reached the same value as `score`."""
    with np.errstate(invalid="ignore"):
        return abs(scores - score) <= SAME_SCORE * nat


def rank(runner: Runner, outcomes: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Each restart's score, and `[restarts, k]` why each component has collapsed, or ""."""
    scores = np.where(np.isfinite(outcomes.objective), outcomes.objective, -np.inf)
    causes = np.full((len(scores), runner.model.k), "", object)
    finite = np.flatnonzero(scores > -np.inf)
    params = tree_take(outcomes.params, finite)
    review = runner.model.review(params, runner.data) if len(finite) else None
    if review is None:
        return scores, causes
    differs = jax.tree.map(lambda a, b: (a != b).reshape(n_rows(a), -1), params, review.widened)
    changed = np.hstack(jax.tree.leaves(differs)).any(axis=1)
    if changed.any():
        widened = runner.evaluate(tree_take(review.widened, changed)).objective
        scores[finite[changed]] = np.nan_to_num(widened, nan=-np.inf)
    causes[finite] = review.causes
    return scores - COLLAPSE_TOLL * runner.data.row_weight * (causes != "").sum(axis=1), causes
