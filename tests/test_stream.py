"""Batches fed one at a time reach the fit to all of them, and leave no rows behind."""

import functools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxem
from jaxem import families
from jaxem.core import bound
from jaxem.core.chunks import chunk
from jaxem.core.numerics import Precision, double_precision
from jaxem.engine.workload import groups

pytestmark = pytest.mark.xdist_group("stream")

rng = np.random.default_rng(0)
CENTRES = np.array([[0.0, 0], [4, 0], [0, 5]])
Z = rng.choice(3, 20_000, p=[0.6, 0.3, 0.1])
X = CENTRES[Z] + rng.normal(size=(len(Z), 2))
MODEL = jaxem.GaussianMixture(3)


def feed(stream, x, size=500):
    for start in range(0, x.shape[0], size):
        stream.update(x[start : start + size])
    return stream


def new(model=MODEL, **options):
    return jaxem.Stream(model, **{"restarts": 2} | options)


@functools.cache
def streamed():
    return feed(new(), X)


def truth(x=X, z=Z):
    """The log-likelihood of the generating parameters, which the maximum only just exceeds."""
    squares = ((x[:, None] - CENTRES) ** 2).sum(axis=2)
    return np.log(np.exp(-squares / 2) @ [0.6, 0.3, 0.1] / (2 * np.pi)).mean()


def test_one_pass_reaches_the_maximum():
    fit = streamed().fit
    assert fit.log_prob(X).mean() > truth() - 5e-4
    assert fit.log_likelihood / len(X) == pytest.approx(truth(), abs=0.03)
    assert "20,000 rows" in repr(fit)
    assert len(fit.trace) == fit.n_iter + 1 == 41


def test_one_large_sorted_batch_is_shuffled_and_cut_up():
    fit = new(algorithm=jaxem.OnlineEM(500)).update(X[Z.argsort()]).fit
    assert fit.n_iter == 40
    assert fit.log_prob(X).mean() > truth() - 5e-4


def test_single_rows_do_not_collapse_it():
    fit = feed(new().update(X[:30]), X[30:600], size=1).fit
    assert not fit.collapsed
    assert fit.log_prob(X).mean() > truth() - 0.15


def test_a_pickle_goes_on_the_same_and_holds_no_row():
    stream = feed(new(), X[:10_000])
    data = pickle.dumps(stream)
    assert not any(row.tobytes() in data for row in X[:10_000])
    assert len(data) < 20_000
    resumed = feed(pickle.loads(data), X[10_000:]).fit
    np.testing.assert_array_equal(resumed.params.weights, streamed().fit.params.weights)


@pytest.mark.parametrize("saved", [False, True])
def test_a_fit_to_go_on_from_counts_for_its_rows(saved, tmp_path):
    fit = streamed().fit
    if saved:
        fit.save(tmp_path / "fit")
        fit = jaxem.load(tmp_path / "fit")
    after = jaxem.Stream(MODEL, init=fit, restarts=2).update(X[:500] + 1).fit
    moved = after.restarts[0].params.components.means - fit.params.components.means
    assert 0.01 < fit.params.weights @ moved[:, 0] < 0.03
    assert after.log_likelihood / 20_500 == pytest.approx(fit.log_likelihood / 20_000, abs=0.05)


def test_weights_count_across_batches_and_fixed_values_hold():
    stream = new(init={"means": CENTRES}, fixed={"means": {2: CENTRES[2]}})
    for part in np.split(X, 40):
        stream.update(part, weights=np.where(part[:, 0] > 2, 3, 1))
    params = stream.fit.params
    assert params.weights[1] == pytest.approx(0.9 / 1.6, abs=0.02)
    np.testing.assert_array_equal(params.components.means[2], CENTRES[2])


def test_a_window_follows_a_drift():
    drifting = X + np.linspace(0, 3, len(X))[:, None]
    fit = feed(new(algorithm=jaxem.OnlineEM(window=1000)), drifting).fit
    assert fit.params.weights @ fit.params.components.means == pytest.approx(X.mean(0) + 3, abs=0.3)


def test_groups_that_part_late_keep_their_precision():
    """The plain form of the statistics is left in mid-stream, and they are carried over."""
    far = X + 1e7 * (CENTRES[Z] * (np.arange(len(X)) >= 500)[:, None])
    stream = new(init={"means": CENTRES}).update(far[:500])
    assert len(stream._setup.ladder) == 2
    for part in np.split(np.arange(500, len(X)), 39):
        stream.update(far[part], labels=Z[part])
    for _ in range(4):
        feed(stream, far[500:])
    covariances = stream.fit.params.components.covariances
    np.testing.assert_allclose(covariances, [np.eye(2)] * 3, atol=0.12)


def test_later_rows_may_break_the_patterns_of_the_first():
    x = X.copy()
    x[:500, 1] = 2 * x[:500, 0]
    x[500::7, 0] = np.nan
    fit = feed(new(init={"means": CENTRES}), x).fit
    assert not fit.notes
    assert fit.log_prob(X).mean() > truth() - 0.01


def test_kmeans():
    fit = feed(new(jaxem.KMeans(3)), X).fit
    means = [X[fit.predict(X) == j].mean(axis=0) for j in range(3)]
    np.testing.assert_allclose(fit.params.centers, means, atol=0.06)
    assert fit.inertia == pytest.approx(-2 * fit.log_prob(X).sum(), rel=0.03)


@pytest.mark.thorough
def test_lda_finds_the_topics_and_alpha(tmp_path):
    topics = rng.dirichlet(np.full(30, 0.2), 3)
    counts = rng.multinomial(60, rng.dirichlet([0.2] * 3, 4000) @ topics)
    fit = feed(new(jaxem.LDA(3, alpha="auto"), restarts=1), counts, 100).fit
    assert abs(fit.topics[:, None] - topics).sum(axis=2).min(axis=0).max() < 0.06
    assert fit.alpha == pytest.approx([0.2] * 3, abs=0.05)
    assert fit.params.topic_word.sum() == pytest.approx(counts.sum(), rel=0.4)
    fit.save(tmp_path / "fit")
    assert repr(jaxem.load(tmp_path / "fit")) == repr(fit)


def test_a_bad_batch_is_refused_and_changes_nothing():
    stream = new().update(pd.DataFrame(X[:500], columns=["a", "b"]))
    before = pickle.dumps(stream)
    for batch, message in [
        (X[:5, :1], "1 columns, but the model has 2"),
        (pd.DataFrame(X[:5], columns=["b", "a"]), "pass those columns, in that order"),
        (X[:5] + np.inf, "infinite value at row 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.update(batch)
    assert pickle.dumps(stream) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: new().fit, "no rows yet"),
        (lambda: new(jaxem.PLSA(2)), "but not PLSA"),
        (lambda: new(algorithm=jaxem.EM()), "must be a jaxem.OnlineEM"),
        (lambda: new(jaxem.KMeans(3), init=streamed().fit), "init is a fit of GaussianMixture"),
        (lambda: new().update(X[:2]), "only 2 distinct rows"),
        (
            lambda: new(jaxem.Mixture(families.Regression(), 2)).update((X * [1, 0], X[:, 1])),
            "column 1 of x is constant",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


GAPPY = np.where(np.arange(40)[:, None] % [5, 7] == 1, np.nan, X[:40])
PARTS = {"a": (families.Gaussian(), [0]), "b": (families.Poisson(), [1])}


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (jaxem.GaussianMixture(2, "diag"), GAPPY),
        (jaxem.KMeans(2), GAPPY),
        (jaxem.Mixture(families.StudentT(), 2), X[:40]),
        (jaxem.Mixture(families.Regression(), 2), (X[:40, 0], X[:40, 1])),
        (jaxem.Mixture(families.Product(**PARTS), 2), abs(X[:40]).round()),
    ],
    ids=["diag", "kmeans", "t", "regression", "product"],
)
def test_recentred_statistics_are_those_taken_about_the_new_centre(model, x):
    model, data = model.bind(model.read(x))
    blocks = [chunk(rows, 40) for _, rows in groups(model, data.take(slice(None)))]

    @jax.jit
    def ways(blocks, free):
        params = jaxem.core.constraints.constrain(chart, free)
        forms = [model, *(model.around(p, "float64") for p in (params, shifted(params)))]
        stats = [bound.expect(f, params, blocks, Precision("float64", False)).stats for f in forms]
        return [forms[2].recentre(*pair) for pair in zip(stats, forms, strict=True)], stats[2]

    def shifted(params):
        return jax.tree.map(lambda leaf: 1.5 * leaf, params)

    with double_precision():
        chart = model.constraints(jax.tree.map(np.ones_like, model.blank()))
        shapes = jax.eval_shape(
            lambda p: jaxem.core.constraints.unconstrain(chart, p), model.blank()
        )
        moved, direct = ways(blocks, jax.tree.map(lambda a: rng.normal(size=a.shape) / 2, shapes))
    for stats in moved:
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-9), stats, direct)
