import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from jaxem.constraints import Positive, Simplex
from jaxem.models.joint import LogJoint
from tests.cases import LawCase

rng = np.random.default_rng(0)
EXPOSURE = rng.uniform(1, 3, 240)
ROWS = {"count": rng.poisson(EXPOSURE * rng.choice([2, 9], 240)), "exposure": EXPOSURE}


def counts(params, row, z):
    mean = params["rate"][z] * row["exposure"]
    return jnp.log(params["w"][z]) + stats.poisson.logpmf(row["count"], mean)


def prior(params):
    return stats.gamma.logpdf(params["rate"], 2.0).sum()


def statistics(params, row, z):
    return 1.0, row["count"], row["exposure"]


def m_step(totals, params):
    n, events, exposure = totals
    return {"w": n / n.sum(), "rate": (events + 1) / (exposure + 1)}


def with_m_step(m_step):
    sets = {"w": Simplex(2), "rate": Positive(2)}
    return LogJoint(counts, 2, sets, prior=prior, statistics=statistics, m_step=m_step)


MODEL = with_m_step(m_step)
CASES = {"log-joint": LawCase(MODEL, ROWS, 240)}
