"""Latent class analysis: the time to run all restarts to the end, and the best that they reach."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import race


class Survey(NamedTuple):
    n: int
    items: int
    levels: int
    k: int
    restarts: int

    @property
    def name(self) -> str:
        return f"{self.n}x{self.items} levels={self.levels} k={self.k}"


SURVEYS = [Survey(100_000, 20, 2, 5, 32)]
SMALL = [Survey(2_000, 8, 3, 2, 4)]
# The best log-likelihoods must agree to this many nats, in total.
AGREEMENT = 0.01
# StepMix stops when one step gains less than this for each row. jaxem's default asks the same of
# all the gain that is left, so it stops no sooner; StepMix's own default, 1e-10, is slower.
STEPMIX_TOL = 1e-8


def answers(survey: Survey) -> np.ndarray:
    """Codes from 0, from classes of unequal size that overlap."""
    n, items, levels, k, _ = survey
    rng = np.random.default_rng(0)
    classes = rng.choice(k, n, p=np.arange(2, k + 2) / np.arange(2, k + 2).sum())
    cumulative = rng.dirichlet(np.ones(levels), (k, items)).cumsum(axis=2)[..., :-1]
    return (rng.random((n, items, 1)) > cumulative[classes]).sum(axis=2)


def with_jaxem(survey: Survey) -> Callable:
    import jaxem

    x, model = answers(survey), jaxem.Mixture(jaxem.families.Categorical(), survey.k)
    return lambda restarts: jaxem.fit(model, x, restarts=restarts).log_likelihood


def with_stepmix(survey: Survey) -> Callable:
    """Its fastest form: given codes, it would turn them into indicators twice in every step."""
    from stepmix.stepmix import StepMix

    x, options = answers(survey).astype(float), {"measurement": "bernoulli"}
    if survey.levels > 2:
        x = (x[..., None] == np.arange(survey.levels)).reshape(survey.n, -1).astype(float)
        sizes = {"max_n_outcomes": survey.levels, "total_outcomes": x.shape[1]}
        options = {
            "measurement": "categorical",
            "measurement_params": {"integer_codes": False, **sizes},
        }

    def call(restarts: int) -> Callable:
        model = StepMix(
            survey.k,
            n_init=restarts,
            abs_tol=STEPMIX_TOL,
            random_state=0,
            progress_bar=0,
            **options,
        ).fit(x)
        return lambda: float(model.score(x)) * survey.n

    return call


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    for survey in SMALL if small else SURVEYS:
        if only not in survey.name:
            continue
        restarts = survey.restarts
        contenders = {
            "jaxem": (with_jaxem, (survey,), [restarts]),
            "StepMix": (with_stepmix, (survey,), [1, restarts]),
        }
        ours, peer = race(contenders, rounds=1 if small else 2).values()
        seconds, theirs = (timing.seconds.get(restarts, math.nan) for timing in (ours, peer))
        gap = ours.values.get(restarts, math.nan) - peer.values.get(restarts, math.nan)
        yield {
            "case": survey.name,
            "restarts": restarts,
            "jaxem s": ours.error or seconds,
            "StepMix s": peer.error or theirs,
            "ratio": theirs / seconds,
            "first call s": ours.first_seconds,
            "log-likelihood gap": gap,
            "ok": not (ours.error or gap < -AGREEMENT),
        }
