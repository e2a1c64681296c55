"""Which polished restarts are at one optimum.

They must agree in the objective, in the likelihood of every row, and in their parameters up to
relabelling. The last is waived on a ridge, all of whose points are one optimum.
"""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import bound as bounds
from jaxem.core.chunks import Block, chunk, n_rows
from jaxem.core.compiling import program
from jaxem.core.model import Model, Params
from jaxem.core.numerics import tree_take
from jaxem.engine.results import Restarts
from jaxem.engine.workload import groups
from jaxem.study.alignment import Aligner
from jaxem.study.diagnosis import Diagnosis, judge
from jaxem.study.setting import EXACT, MAX_WIDTH, Setting, in_batches

# In default tolerances: how far apart objectives may be, and the sum of squares over rows of the
# differences in log-likelihood, which near one maximum is twice the difference in objective.
SAME_OBJECTIVE, SAME_ROWS = 10, 100
# Parameters agree to this share of the largest in their leaf, or of 1.
SAME_PARAMS = 0.01
# The rows' log-likelihoods are kept as this many random projections.
PROJECTIONS = 16


@program()
def _project(model: Model, block: Block, signs: Array, params: Params) -> Array:
    def one(params: Params) -> Array:
        local = bounds.in_form(model, params, EXACT)
        eta = local.natural(params)
        scores = bounds.map_chunks(
            local, lambda rows, _: local.log_partition(eta, rows) + local.log_base(rows), block
        )
        return (signs * (scores * block.rows.weights**0.5)).sum(axis=(1, 2))

    return jax.lax.map(one, params)


def _fingerprints(setting: Setting, params: Params) -> Float[np.ndarray, "restarts projections"]:
    """Points whose squared distances are about those between the rows' log-likelihoods."""
    model, rng, total = setting.model, np.random.default_rng(0), np.zeros((n_rows(params), 1))
    for _, rows in groups(model, setting.data.sample(model.seed_size)):
        size, count = setting.runner.machine.layout(model.cost(rows.x, True), 1, n_rows(rows))
        block = jax.device_put(chunk(rows, size, count)._replace(used=None))
        signs = rng.normal(size=(PROJECTIONS, count, size)) / PROJECTIONS**0.5
        total = total + in_batches(
            lambda some, block=block, signs=signs: _project(model, block, signs, some, quick=True),  # type: ignore[misc]
            params,
            MAX_WIDTH * setting.width,
        )
    return total / setting.nat


def _same_params(aligner: Aligner, estimated: Params, a: Params, b: Params) -> bool:
    # A component that takes no part keeps whatever it started with.
    a, b = (
        jax.tree.map(lambda p, n: np.where(np.isnan(n), p, 0), one, estimated) for one in (a, b)
    )
    pairs = zip(jax.tree.leaves(aligner(a, b)), jax.tree.leaves(b), strict=True)
    return all(abs(u - v).max(initial=0) <= SAME_PARAMS * abs(v).max(initial=1) for u, v in pairs)


def group(setting: Setting, restarts: Restarts) -> Iterator[tuple[Diagnosis, np.ndarray]]:
    """Each optimum, best first: the diagnosis of its best restart, and the numbers of them all."""
    params, objective = restarts.outcomes.params, restarts.outcomes.objective / setting.nat
    left = np.argsort(-restarts.score, stable=True)
    left = left[np.isfinite(restarts.score[left])]
    points, aligner = np.zeros((len(restarts), PROJECTIONS)), Aligner(setting.model)
    if (np.diff(np.sort(objective[left])) <= SAME_OBJECTIVE * setting.tol).any():
        points[left] = _fingerprints(setting, tree_take(params, left))
    while len(left):
        report = judge(setting, restarts[left[0]])
        same = abs(objective[left] - objective[left[0]]) <= SAME_OBJECTIVE * setting.tol
        same &= ((points[left] - points[left[0]]) ** 2).sum(axis=1) <= SAME_ROWS * setting.tol
        if report.isolated and aligner.can_relabel:
            leader = report.fit.working_params
            same[same] = [
                _same_params(aligner, setting.not_estimated, tree_take(params, i), leader)
                for i in left[same]
            ]
        same[0] = True
        yield report, np.sort(left[same])
        left = left[~same]
