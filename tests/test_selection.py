"""`select`."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris

import jaxem
from jaxem import GaussianMixture, Mixture, families
from jaxem.priors import Dirichlet, NormalInverseWishart
from jaxem.study import selection
from jaxem.study.padding import MAX_WASTE, Padded, share_programs
from tests import reference

IRIS = load_iris().data
FORMS = ("full", "tied", "diag", "spherical")
MODELS = [GaussianMixture(k) for k in (1, 2, 3, 4)]


@functools.cache
def iris():
    return jaxem.select(MODELS, IRIS, held_out=IRIS[::3] + 0.05)


def test_iris_matches_mclust():
    choice = iris()
    assert choice.best.model is MODELS[1]
    assert choice.table.bic[1] == pytest.approx(574.0178, abs=1e-3)
    assert choice.table.n_params.tolist() == [14, 29, 44, 59]
    assert choice.table.replicated[:3].all()
    assert not choice.table.collapsed.any()
    assert repr(choice).startswith("Best of 4 models by BIC: GaussianMixture(2, 'full')\n")
    assert choice._repr_html_().count("<tr>") == 5


def test_a_rows_fit_is_a_plain_one(tmp_path):
    fit, row = iris().fits[2], iris().table.iloc[2]
    assert fit.restarts.params.components.covariances.shape[1:] == (3, 4, 4)
    assert (fit.restarts.held, fit.restarts.bound_model.fixed) == (None, None)
    assert fit.log_prob(IRIS).sum() == pytest.approx(row.log_likelihood, abs=1e-8)
    assert fit.log_prob(IRIS[::3] + 0.05).sum() == pytest.approx(row.held_out)
    assert row.icl == pytest.approx(fit.bic - 2 * np.log(fit.posterior(IRIS).max(axis=1)).sum())
    fit.save(tmp_path / "fit")
    assert repr(jaxem.load(tmp_path / "fit")) == repr(fit)


def test_other_k_compile_nothing():
    iris()
    compiles = []
    jax.monitoring.register_event_duration_secs_listener(
        listen := lambda name, *_, **__: compiles.append(name)
    )
    try:
        choice = jaxem.select(MODELS[::-3], IRIS, criterion="aic", seed=1)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert [name for name in compiles if "backend_compile" in name] == []
    assert choice.index == 0
    assert "is the largest tried" in choice.notes[0]


@pytest.mark.parametrize("criterion", ["bic", "held_out"])
def test_no_model_wins_by_collapsing(criterion):
    x = np.random.default_rng(0).normal(size=(300, 4))
    x[::15] = 0.1
    # A search would itself steer clear of the spike, so start on it.
    spike = {"means": {0: x[0]}, "covariances": {0: 1e-6 * np.eye(4)}}
    choice = jaxem.select(MODELS[:2], x[:150], held_out=x[150:], criterion=criterion, init=spike)
    assert (choice.index, choice.table.collapsed[0]) == (0, False)
    spiked = choice.table.iloc[1]
    assert spiked.collapsed
    assert (spiked.bic < choice.table.bic[0], spiked.held_out > choice.table.held_out[0]) == (1, 1)


@pytest.mark.thorough
def test_a_far_outlier_still_gets_its_component():
    x = np.vstack([np.random.default_rng(0).normal(size=(149, 4)), np.full(4, 1e4)])
    with pytest.warns(jaxem.FitWarning, match="single row"):
        assert jaxem.select(MODELS, x).index == 1


def test_only_like_models_share_a_program():
    lists = [GaussianMixture(k, prior=Dirichlet([2] * k)) for k in (2, 3)]
    models = [*MODELS, GaussianMixture(2, "diag"), *lists]
    assert sorted(map(sorted, share_programs(models, 600))) == [[0, 1, 2, 3], [4], [5], [6]]
    assert sorted(map(sorted, share_programs(MODELS, MAX_WASTE))) == [[0, 1], [2, 3]]


def test_padding_keeps_the_prior_of_the_true_k():
    model, data = GaussianMixture(2, prior=NormalInverseWishart()), MODELS[0].read(IRIS)
    padded, plain = Padded(model, 9).bind(data)[0], model.bind(data)[0]
    np.testing.assert_array_equal(padded.family.prior.scale, plain.family.prior.scale)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "models must be a list"),
        (range(3), {}, "models must be a list"),
        (MODELS, {"criterion": "held_out"}, "held_out=x_test"),
        (MODELS, {"checkpoint": "a"}, "One checkpoint"),
        (MODELS, {"labels": np.arange(150) % 3}, "labels has 1 at row 1"),
        ([jaxem.KMeans(2)], {"held_out": IRIS}, "has no likelihood"),
        ([jaxem.LDA(2)], {}, "give held_out"),
    ],
)
def test_refusals(models, options, message):
    with pytest.raises(ValueError, match=message):
        jaxem.select(models, IRIS, **options)


def test_plot():
    from matplotlib.figure import Figure

    line = iris().plot(Figure().subplots()).lines[0]
    assert line.get_label() == "GaussianMixture(k, 'full')"
    np.testing.assert_allclose(line.get_xydata().T, [[1, 2, 3, 4], iris().table.delta])


@pytest.mark.parametrize(
    "record",
    [
        *reference.records(id="bic-faithful-mclust-four"),
        *reference.records(id="bic-iris-mclust-four"),
        *reference.records(id="bic-carcinoma-polca"),
    ],
)
def test_choice_and_bic_match_r(record):
    models = [GaussianMixture(k, form) for form in FORMS for k in range(1, 10)]
    if record["model"] == "latent_class":
        models = [Mixture(families.Categorical(), k) for k in range(1, 5)]
    choice = jaxem.select(models, reference.table(record))
    form = {"EEE": "tied", "VVV": "full"}.get(record.get("mclust_model"))
    assert (choice.best.model.k, getattr(choice.best.model.family, "covariance", None)) == (
        record["k"],
        form,
    )
    # mclust stops a little short of the maximum.
    assert choice.best.bic == pytest.approx(record["bic"], abs=0.03)


@pytest.mark.parametrize("record", reference.records(quantity="total_loglik")[:1])
def test_bic_of_every_record_at_its_likelihood(record):
    for case in reference.records(quantity="total_loglik"):
        if "bic" in (record := case.values[0]):
            form, table = record.get("covariance_type"), reference.table(record)
            model = Mixture(
                families.Gaussian(form) if form else families.Categorical(), record["k"]
            )
            bound, data = model.bind(model.read(table.dropna() if form else table))
            bic = -2 * record["value"] + bound.count_params() * np.log(data.total_weight)
            assert bic == pytest.approx(record["bic"], abs=1e-6), record["id"]


def test_on_a_large_table_models_up_to_the_next_largest_get_a_full_search():
    rows = [SimpleNamespace(n_params=n, hits=h) for n, h in [(9, 16), (19, 1), (29, 1), (39, 1)]]
    rows.append(SimpleNamespace(n_params=49, hits=1))
    choice = SimpleNamespace(rows=rows, delta=np.array([900, 500, 0, 90, 180]), index=2)
    assert selection._unsure(choice, range(5), small=False) == [1, 2, 3]
    assert selection._unsure(choice, range(5), small=True) == [2]
