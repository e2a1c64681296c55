"""`check_model` names the law that a planted mistake breaks."""

import jax
import jax.numpy as jnp
import pytest

import jaxem
from jaxem.families import Poisson
from jaxem.models.joint import LogJoint
from jaxem.testing import LAWS, LawError, check_model
from tests.cases.joint import ROWS, m_step, with_m_step

pytestmark = pytest.mark.xdist_group("check_model")

MAXIMISES = "gradient_of_bound_is_zero_after_m_step"
FITTING = ["objective_never_falls", "fit_is_a_stationary_point"]
FITTING += ["scores_belong_to_the_returned_parameters"]
COUNTS = ROWS["count"]


def only(*names):
    """The other laws, each of which would cost a compile."""
    return [name for name in LAWS if name not in names]


def broken(model, x, **options):
    with pytest.raises(LawError) as caught:
        check_model(model, x, **options)
    first = next(iter(caught.value.report.broken))
    assert f"breaks the law {first}" in str(caught.value)
    return caught.value.report.broken


@pytest.mark.thorough
def test_an_m_step_that_forgets_the_prior_is_blamed_by_leaf():
    model = with_m_step(lambda totals, p: m_step(totals, p) | {"rate": totals[1] / totals[2]})
    found = broken(model, ROWS, skip=only(MAXIMISES, *FITTING))
    assert next(iter(found)) == MAXIMISES
    assert "rate (" in found[MAXIMISES]
    assert "w (" not in found[MAXIMISES]
    assert found.keys() & {"objective_never_falls", "fit_is_a_stationary_point"}


def test_weights_that_do_not_sum_to_one():
    model = with_m_step(lambda totals, p: m_step(totals, p) | {"w": totals[0]})
    found = broken(model, ROWS, skip=only("m_step_keeps_the_constraints"))
    assert "w must be non-negative and sum to 1" in found["m_step_keeps_the_constraints"]


class SlightlyOff(Poisson):
    def update(self, stats, params, fixed):
        return jax.tree.map(lambda leaf: 1.001 * leaf, super().update(stats, params, fixed))


def test_a_new_familys_m_step_that_is_out_by_a_thousandth():
    found = broken(jaxem.Mixture(SlightlyOff(), 2), COUNTS, skip=only(MAXIMISES))
    assert "components.rates (" in found[MAXIMISES]


class Unweighted(jaxem.Mixture):
    def statistics(self, eta, rows, totals):
        return super().statistics(eta, rows._replace(weights=rows.weights**0), totals)


class WrongStatistics(jaxem.Mixture):
    def statistics(self, eta, rows, totals):
        value, stats = super().statistics(eta, rows, jnp.zeros_like(totals))
        return value, totals + stats * jnp.tanh(rows.x.mean() / 10)


@pytest.mark.parametrize(
    ("kind", "laws"),
    [
        (Unweighted, ["bound_is_tight_after_e_step"]),
        (WrongStatistics, ["bound_is_below_objective_elsewhere", "statistics_add_over_chunks"]),
    ],
)
def test_mistakes_in_a_models_e_step(kind, laws):
    found = broken(kind(Poisson(), 2), COUNTS, weights=ROWS["exposure"], skip=only(*laws))
    assert list(found) == laws


def test_no_other_law_is_tried_without_a_start():
    sets = {"rate": jaxem.constraints.Real()}
    model = LogJoint(
        lambda p, x, z: jnp.log(p["rate"]), 1, sets, init=lambda key, x: {"rate": -1.0}
    )
    found = broken(model, COUNTS)
    assert list(found) == ["start_is_valid"]
    assert "the log-joint is nan" in found["start_is_valid"]


def test_an_unknown_law_cannot_be_skipped():
    with pytest.raises(ValueError, match="skip must be one of 'start_is_valid'"):
        check_model(jaxem.GaussianMixture(2), COUNTS, skip="monotone")
