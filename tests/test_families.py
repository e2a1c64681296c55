"""The families against SciPy's densities and the textbook steps."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxem
from jaxem import Mixture
from jaxem.core import tables
from jaxem.core.data import annotate
from jaxem.core.repeats import merge_repeats
from jaxem.families import (
    Bernoulli,
    Categorical,
    Gaussian,
    Multinomial,
    Poisson,
    Product,
    Regression,
    StudentT,
    discrete,
)
from jaxem.priors import Beta, Dirichlet, Gamma, NormalInverseGamma
from tests.cases.families import HEAVY, N, X, Y, Z

pytestmark = pytest.mark.xdist_group("families")
WEIGHTS = np.random.default_rng(0).integers(1, 4, N)


def fit_of(model, x, **options):
    """Plain EM in batches of one size, so that the fits of a model share a compiled program."""
    return jaxem.fit(model, x, restarts=4, algorithm=jaxem.EM(), **options)


def stepped(model, x, params):
    return fit_of(model, x, init=params, weights=WEIGHTS, tol=0, max_iter=1).params


def weighted_posterior(log_joints):
    return (special.softmax(log_joints, axis=1) * WEIGHTS[:, None]).T


# A table of mixed types, with gaps, text and priors.

COLOURS, SHARES = np.array(["blue", "green", "red"], object), ["a", "b", "c"]
MIXED = Mixture(
    Product(
        visits=(Poisson(Gamma(3, 0.5)), "visits"),
        member=(Bernoulli(Beta(2, 4)), "member"),
        answers=(Categorical(Dirichlet(2)), ["colour", "grade"]),
        shares=(Multinomial(Dirichlet(3)), SHARES),
    ),
    2,
)


def mixed_table():
    rng = np.random.default_rng(1)
    shares = rng.multinomial(rng.integers(3, 9, N), np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]])[Z])
    frame = pd.DataFrame(shares, columns=SHARES).assign(
        colour=COLOURS[rng.binomial(2, 0.2 + 0.6 * Z)],
        visits=rng.poisson(60 + 30 * Z),
        grade=np.where(rng.random(N) < 0.3 + 0.4 * Z, -1, 2.5),
        member=rng.binomial(1, 0.8 - 0.6 * Z),
    )
    return frame.mask((rng.random(frame.shape) < 0.15) & (frame.columns != "a"))


def indicators(frame):
    return frame.colour.to_numpy()[:, None] == COLOURS, frame.grade.to_numpy()[:, None] == [-1, 2.5]


def mixed_log_joints(frame, params):
    parts, (colours, grades) = params.components, indicators(frame)
    counts, probs = frame[SHARES].to_numpy(), parts["answers"].probs
    seen = parts["shares"].probs[:, None] * ~np.isnan(counts)
    counts = np.nan_to_num(counts)
    terms = [
        stats.poisson.logpmf(frame[["visits"]], parts["visits"].rates.T),
        stats.bernoulli.logpmf(frame[["member"]], parts["member"].probs.T),
        colours @ np.log(probs[:, 0]).T + grades @ np.log(probs[:, 1, :2]).T,
        stats.multinomial.logpmf(counts, counts.sum(1), seen / seen.sum(2, keepdims=True)).T,
    ]
    return np.log(params.weights) + np.nansum(terms, axis=0)


@pytest.fixture(scope="module")
def mixed():
    return mixed_table(), fit_of(MIXED, mixed_table())


def test_mixed_scores_are_scipys(mixed):
    frame, fit = mixed
    expected = special.logsumexp(mixed_log_joints(frame, fit.params), axis=1)
    np.testing.assert_allclose(fit.log_prob(frame), expected, rtol=1e-10)
    assert fit.log_likelihood == pytest.approx(expected.sum(), rel=1e-11)
    assert fit.levels == {"answers": (tuple(COLOURS), (-1, 2.5))}
    assert fit.n_params == 1 + 2 * (1 + 1 + 3 + 2)


def test_priors_add_scipys_densities(mixed):
    parts = mixed[1].params.components
    simplexes = [*parts["answers"].probs[:, 0], *parts["answers"].probs[:, 1, :2]]
    prior = (
        stats.gamma.logpdf(parts["visits"].rates, 3, scale=2).sum()
        + stats.beta.logpdf(parts["member"].probs, 2, 4).sum()
        + sum(stats.dirichlet.logpdf(p, [2] * len(p)) for p in simplexes)
        + sum(stats.dirichlet.logpdf(p, [3] * 3) for p in parts["shares"].probs)
    )
    assert mixed[1].objective - mixed[1].log_likelihood == pytest.approx(prior)


def test_mixed_step_adds_pseudo_counts_to_weighted_counts(mixed):
    frame, params = mixed[0], mixed[1].params._replace(weights=np.array([0.1, 0.9]))
    q, new = weighted_posterior(mixed_log_joints(frame, params)), stepped(MIXED, frame, params)

    def mean(name, pseudo_sum, pseudo_rows):
        cells = frame[[name]].to_numpy()
        return (q @ np.nan_to_num(cells) + pseudo_sum) / (q @ ~np.isnan(cells) + pseudo_rows)

    def normalised(counts):
        return counts / counts.sum(axis=1, keepdims=True)

    np.testing.assert_allclose(new.weights, q.sum(axis=1) / q.sum())
    np.testing.assert_allclose(new.components["visits"].rates, mean("visits", 2, 0.5))
    np.testing.assert_allclose(new.components["member"].probs, mean("member", 1, 4))
    for j, cells in enumerate(indicators(frame)):
        probs = new.components["answers"].probs[:, j, : cells.shape[1]]
        np.testing.assert_allclose(probs, normalised(q @ cells + 1))
    # A missing count is expected to be in proportion to those that were seen.
    counts, probs = frame[SHARES].to_numpy(), params.components["shares"].probs
    draws = np.nansum(counts, axis=1) / (probs @ ~np.isnan(counts).T)
    totals = q @ np.nan_to_num(counts) + probs * ((q * draws) @ np.isnan(counts))
    np.testing.assert_allclose(new.components["shares"].probs, normalised(totals + 2))


def test_mixed_gaps_get_means_and_likeliest_labels(mixed):
    frame, fit = mixed
    q = special.softmax(mixed_log_joints(frame, fit.params), axis=1)
    filled, parts = pd.DataFrame(fit.impute(frame), columns=frame.columns), fit.params.components
    guesses = {
        "visits": q @ parts["visits"].rates[:, 0],
        "member": q @ parts["member"].probs[:, 0],
        "grade": np.array([-1, 2.5])[(q @ parts["answers"].probs[:, 1]).argmax(axis=1)],
    }
    for name, guess in guesses.items():
        np.testing.assert_allclose(filled[name].astype(float), frame[name].fillna(pd.Series(guess)))
    likeliest = COLOURS[(q @ parts["answers"].probs[:, 0]).argmax(axis=1)]
    assert list(filled.colour) == list(frame.colour.fillna(pd.Series(likeliest)))


@pytest.mark.thorough
def test_mixed_draws_follow_their_components(mixed):
    frame, fit = mixed
    rows, z = fit.sample(20_000, return_labels=True)
    drawn, parts = pd.DataFrame(rows, columns=frame.columns), fit.params.components
    hidden = drawn.assign(visits=np.nan, member=np.nan, colour=None, c=np.nan)
    redrawn = pd.DataFrame(fit.impute(hidden, seed=0), columns=frame.columns)
    np.testing.assert_allclose(np.bincount(z) / len(z), fit.params.weights, atol=0.01)
    for j in range(2):
        own = drawn[z == j]
        assert own.visits.mean() == pytest.approx(parts["visits"].rates[j, 0], rel=0.01)
        assert own.member.mean() == pytest.approx(parts["member"].probs[j, 0], abs=0.02)
        colours, totals = indicators(own)[0].mean(axis=0), own[SHARES].sum().astype(float)
        np.testing.assert_allclose(colours, parts["answers"].probs[j, 0], atol=0.02)
        np.testing.assert_allclose(totals / totals.sum(), parts["shares"].probs[j], atol=0.01)
    # Hiding cells and drawing them again leaves their distribution as it was.
    for name in ("visits", "member"):
        assert redrawn[name].mean() == pytest.approx(drawn[name].mean(), rel=0.03)
        assert redrawn[name].std() == pytest.approx(drawn[name].std(), rel=0.03)
    np.testing.assert_allclose(*(indicators(t)[0].mean(0) for t in (drawn, redrawn)), atol=0.02)


def test_a_new_label_is_named(mixed):
    frame, fit = mixed
    with pytest.raises(ValueError, match="'pink' at row 0, column 'colour', whose levels are"):
        fit.predict(frame.assign(colour="pink"))


# Counts that break other libraries.


def test_one_huge_count_leaves_the_rates_at_the_group_means():
    labels = np.repeat([0, 2, 1], [200, 1, 200])
    x = np.random.default_rng(0).poisson(np.array([3, 60, 1e6])[labels])
    fit = jaxem.fit(Mixture(Poisson(), 3), x)
    means = np.bincount(labels, x) / np.bincount(labels)
    np.testing.assert_allclose(np.sort(fit.params.components.rates[:, 0]), means, rtol=1e-9)
    expected = stats.poisson.logpmf(x, means[labels]) + np.log(np.bincount(labels) / 401)[labels]
    assert fit.log_likelihood == pytest.approx(expected.sum(), abs=1e-6)


def test_certain_bits_and_a_bit_never_seen():
    labels = np.repeat([0, 1], 100)
    rates = np.array([[0, 1, 1, 1, 0, 0, 0.3], [0, 1, 0, 0, 1, 1, 0.7]])
    x = np.random.default_rng(0).binomial(1, rates[labels])
    fit = jaxem.fit(Mixture(Bernoulli(), 2), x)
    q = fit.posterior(np.vstack([x, [1, 1, 1, 1, 0, 0, 0]]))
    np.testing.assert_allclose(q[:, q[0].argmin()], [*labels, 0], atol=1e-12)


def test_a_long_table_of_counts_is_fitted_as_its_frequencies():
    rng, model = np.random.default_rng(0), Mixture(Poisson(), 3)
    x = rng.poisson(rng.choice([2, 12, 40], 200_000))
    values, counts = np.unique(x, return_counts=True)
    long, short = jaxem.fit(model, x), jaxem.fit(model, values, weights=counts)
    assert long.bic == pytest.approx(short.bic, abs=0.01)
    assert "200,000 rows" in repr(long)


def test_merged_rows_keep_their_weights_labels_and_gaps():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.choice([0, 1, 2, np.nan], (9000, 3)))
    weights, labels = rng.integers(0, 5, 9000), rng.integers(-1, 2, 9000)
    merged = merge_repeats(annotate(tables.read_table(frame), weights, labels, 2))

    def totals(x, labels, weights):
        return pd.Series(weights).groupby([*np.nan_to_num(x, nan=9).T, labels]).sum()

    assert len(merged) == 4**3 * 3
    expected = totals(frame, labels, weights)
    np.testing.assert_array_equal(totals(merged.x, merged.labels, merged.weights), expected)


# Student's t.

STUDENT = Mixture(StudentT(), 2)


def student_log_joints(x, params):
    joints = np.tile(np.log(params.weights), (len(x), 1))
    for j, (mean, scale, dof) in enumerate(zip(*params.components, strict=True)):
        whole = stats.multivariate_t(mean, scale, dof).logpdf(np.nan_to_num(x))
        first = stats.t.logpdf(x[:, 0], dof, mean[0], scale[0, 0] ** 0.5)
        joints[:, j] += np.where(np.isnan(x[:, 1]), first, whole)
    return joints


@pytest.fixture(scope="module")
def student():
    return fit_of(STUDENT, HEAVY)


def test_student_scores_are_scipys_and_dof_is_their_maximum(student):
    params = student.params

    def scores(dof):
        moved = params._replace(components=params.components._replace(dof=dof))
        return special.logsumexp(student_log_joints(HEAVY, moved), axis=1)

    np.testing.assert_allclose(student.log_prob(HEAVY), scores(params.components.dof), rtol=1e-10)
    for factors in ([0.99, 1], [1.01, 1], [1, 0.99], [1, 1.01]):
        assert scores(params.components.dof * factors).sum() < student.log_likelihood
    assert student.n_params == 1 + 2 * (2 + 3 + 1)


def test_outliers_do_not_drag_student_components(student):
    x = HEAVY.copy()
    x[:4, 0] = [1e3, -1e4, 1e5, 1e6]
    means = (np.sort(fit.params.components.means, axis=0) for fit in (fit_of(STUDENT, x), student))
    np.testing.assert_allclose(*means, atol=0.1)


@pytest.mark.thorough
def test_student_draws_have_its_tails(student):
    x, z = student.sample(20_000, return_labels=True)
    redrawn = student.impute(np.where([True, False], x, np.nan), seed=0)
    for j, (mean, scale, dof) in enumerate(zip(*student.params.components, strict=True)):
        marginal = stats.t(dof, mean[1], scale[1, 1] ** 0.5)
        assert stats.kstest(x[z == j, 1], marginal.cdf).pvalue > 1e-3
    for column in (lambda x: x[:, 1], lambda x: x[:, 1] - x[:, 0]):
        assert stats.ks_2samp(column(x), column(redrawn)).pvalue > 1e-3


# Regression.

LINES, TERMS = Mixture(Regression(), 2), np.column_stack([np.ones(N), X])


def line_log_joints(params):
    b, variances = params.components
    return np.log(params.weights) + stats.norm.logpdf(Y[:, None], TERMS @ b.T, variances**0.5)


@pytest.fixture(scope="module")
def lines():
    return fit_of(LINES, (X, Y))


def test_regression_step_is_weighted_least_squares(lines):
    wide = lines.params.components._replace(variances=np.array([30.0, 50.0]))
    params = lines.params._replace(components=wide)
    new = stepped(LINES, (X, Y), params).components
    for j, q in enumerate(weighted_posterior(line_log_joints(params))):
        b, (squares,), *_ = np.linalg.lstsq(TERMS * q[:, None] ** 0.5, Y * q**0.5)
        np.testing.assert_allclose(new.coefficients[j], b, rtol=1e-8)
        assert new.variances[j] == pytest.approx(squares / q.sum(), rel=1e-8)


def test_regression_scores_and_predicts(lines):
    expected = special.logsumexp(line_log_joints(lines.params), axis=1)
    np.testing.assert_allclose(lines.log_prob((X, Y)), expected, rtol=1e-9)
    (b, variances), weights = lines.params.components, lines.params.weights
    np.testing.assert_allclose(lines.impute((X, None))[1], TERMS @ b.T @ weights)
    drawn = lines.impute((np.tile(X[0], (5000, 1)), None), seed=0)[1]
    each = stats.norm(b @ TERMS[0], variances**0.5)
    assert stats.kstest(drawn, lambda y: each.cdf(y[:, None]) @ weights).pvalue > 1e-3


def test_regression_is_the_same_in_any_units(lines):
    moved = fit_of(LINES, ((X + 1e7) * [1e-50, 1e50], (Y - 1e7) * 1e30))
    assert moved.log_likelihood + N * np.log(1e30) == pytest.approx(lines.log_likelihood, abs=1e-4)


def test_regression_sets_aside_missing_y_and_repeated_columns():
    y = np.where(np.arange(N) < 20, np.nan, Y)
    assert fit_of(LINES, (X, y)).bic == pytest.approx(fit_of(LINES, (X[20:], Y[20:])).bic)
    with pytest.warns(jaxem.FitWarning, match="linear function of earlier columns: column 1"):
        fit = fit_of(LINES, (X[:, [0, 0]], Y))
    assert fit.n_params == 1 + 2 * 3
    assert not fit.params.components.coefficients[:, 2].any()


def fitting(family, x):
    return lambda: jaxem.fit(Mixture(family, 2), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (fitting(Poisson(), [1, 2, -3]), "-3 at row 2, column 0; counts are whole numbers"),
        (fitting(Poisson(), [1, 2.5, 3]), "2.5 at row 1"),
        (fitting(Poisson(), [1, np.inf, 3]), "infinite value at row 1"),
        (fitting(Poisson(Gamma([2, 2], 1)), [1, 2, 3]), "shape has shape \\(2,\\)"),
        (fitting(Bernoulli(), [1, 2, 1]), "Categorical\\(\\) any other codes"),
        (fitting(Multinomial(), [1, 2, 1]), "a column of counts for each outcome"),
        (fitting(Categorical(), np.arange(99) / 7), "an identifier or a measurement"),
        (fitting(Categorical(levels=["a", "b"]), ["a", "b", "c"]), "'c' at row 2"),
        (fitting(Categorical(), [["a", None], ["b", None]]), "no value at all in column 1"),
        (fitting(Regression(), X), "a tuple \\(x, y\\)"),
        (fitting(Regression(), (X, Y[1:])), "y has shape \\(239,\\)"),
        (fitting(Regression(), (HEAVY, Y)), "only y may be missing"),
        (fitting(Regression(), (X, 0 * Y)), "nothing to explain"),
        (fitting(Regression(NormalInverseGamma(mean=[0, 0])), (X, Y)), "for 3 coefficients"),
        (fitting(Product(a=(Gaussian(), 0)), X), "column 1 is in no part"),
        (fitting(Product(a=(Gaussian(), [0, 1]), b=(Poisson(), 1)), X), "listed twice"),
        (fitting(Product(a=(Gaussian(), "mass")), X), "asks for column 'mass'"),
        (fitting(Product(a=(Poisson(), 0)), ["a", "b"]), "to a Categorical\\(\\) part"),
        (lambda: Product(a=Poisson()), "must be \\(family, columns\\)"),
        (lambda: Poisson(Beta(1, 1)), "takes a Gamma prior"),
        (lambda: Categorical(levels=[1, 1]), "distinct labels"),
        (lambda: StudentT(dof=0), "dof must be a finite number above 0"),
        (lambda: Dirichlet(0.5), "at least 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("most", [discrete.TABLED - 1, discrete.TABLED, 1e12])
@pytest.mark.usefixtures("x64")
def test_log_factorial_by_table_or_by_formula(most):
    counts = np.array([0, 1, 2, 63, 64, 700, most], float)
    found = jax.jit(discrete.log_factorial)(counts)
    np.testing.assert_allclose(found, special.gammaln(counts + 1), rtol=1e-14, atol=1e-15)
