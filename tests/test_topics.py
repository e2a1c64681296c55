"""pLSA and LDA, against dense NumPy formulas, scikit-learn and known answers."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, special, stats

import jaxem
from jaxem import LDA, PLSA, LDAParams, PLSAParams
from jaxem.core.chunks import chunk
from jaxem.core.numerics import double_precision, tree_take
from jaxem.engine.workload import groups
from jaxem.models.topics import special as fast
from jaxem.models.topics import tokens
from jaxem.models.topics.tokens import Logits
from tests import hard_inputs, reference

# Nearly every fit has this shape and two restarts, to share compiled programs.
CASE = hard_inputs.empty_documents()
K, (N_DOCS, N_WORDS) = CASE.k, CASE.x.shape
rng = np.random.default_rng(0)
TOPICS = rng.dirichlet(np.full(N_WORDS - 1, 0.3), K)
TRUE_ALPHA = np.array([0.3, 0.6, 1.2])
# Mixed documents, the first of them empty, in which the last word never occurs.
X = np.pad(rng.multinomial(60, rng.dirichlet(TRUE_ALPHA, N_DOCS) @ TOPICS), ((0, 0), (0, 1)))
X[0] = 0
START = PLSAParams(rng.dirichlet(np.ones(N_WORDS), K), rng.dirichlet(np.ones(K), N_DOCS))
WEIGHTS = rng.integers(0, 4, N_DOCS).astype(float)
MODELS = {"plsa": PLSA(K), "lda": LDA(K, alpha=0.5, eta=0.2)}
each_model = pytest.mark.parametrize("name", MODELS)


def fit(model, x=X, **options):
    return jaxem.fit(model, x, **{"restarts": 2, "algorithm": jaxem.EM(), "tol": 1e-8} | options)


@functools.cache
def fitted(name):
    return fit(MODELS[name])


def shares(values):
    return values / values.sum(axis=-1, keepdims=True)


def expected_log(q):
    return special.digamma(q) - special.digamma(q.sum(axis=1, keepdims=True))


def topic_counts(doc, word, x):
    """`[documents, words, k]` for unnormalised posteriors `doc[d, z] word[z, w]`."""
    return x[..., None] * shares(doc[:, None] * word.T + 1e-300)


def sklearn_lda(topic_word, alpha, eta):
    from sklearn.decomposition import LatentDirichletAllocation

    peer = LatentDirichletAllocation(len(topic_word), doc_topic_prior=alpha, topic_word_prior=eta)
    peer.fit(np.ones((1, topic_word.shape[1])))
    peer.components_ = topic_word
    peer.exp_dirichlet_component_ = np.exp(expected_log(topic_word))
    return peer


# The arithmetic


@pytest.mark.parametrize(
    ("ours", "exact"),
    [(fast.log, np.log), (fast.digamma, special.digamma), (fast.gammaln, special.gammaln)],
)
def test_special_functions_match_scipy(ours, exact, x64):
    x = np.concatenate([np.geomspace(1e-300, 1e300, 2000), np.linspace(0.01, 20, 2000)])
    np.testing.assert_allclose(jax.jit(ours)(x), exact(x), rtol=1e-14, atol=2e-14)
    assert np.isnan(jax.jit(ours)(x * np.nan)).all()


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-4), ("float64", 1e-11)])
def test_tuned_statistics_equal_the_gradient(dtype, rtol, monkeypatch):
    monkeypatch.setattr(tokens, "CPU_BATCH_FLOATS", 1024)
    model, rng = LDA(5), np.random.default_rng(1)
    _, rows = next(groups(model, model.read(X).take(slice(None))._replace(weights=WEIGHTS)))
    rows = tree_take(chunk(rows, 512).rows, 0)

    @jax.jit
    def both(eta):
        totals, tables = jax.tree.map(jnp.ones_like, eta), model.prepare(eta)
        value, tally = model.statistics(tables, rows, model.open_tally(tables, totals))
        plain = jaxem.Model.statistics(model, eta, rows, totals)
        return (value, model.close_tally(tables, tally)), plain

    # At the greater depths some tokens, or nearly all, underflow as products.
    for depth in (3, 60, 1000):
        shapes = (N_DOCS, 5), (N_WORDS, 5), N_DOCS
        eta = Logits(*(-depth * rng.random(shape).astype(dtype) for shape in shapes))
        with double_precision():
            tuned, plain = jax.device_get(both(eta))
        for a, b in zip(jax.tree.leaves(tuned), jax.tree.leaves(plain), strict=True):
            np.testing.assert_allclose(a, b, rtol=rtol)


@pytest.mark.parametrize(("alpha", "eta"), [(None, None), (1.5, 1.2)])
def test_plsa_takes_textbook_steps_with_weights_as_repeats(alpha, eta):
    result = fit(PLSA(K, alpha=alpha, eta=eta), init=START, weights=WEIGHTS, tol=0, max_iter=5)
    rows = np.repeat(np.arange(N_DOCS), WEIGHTS.astype(int) * X.any(axis=1))
    x, word, doc = X[rows], START.topic_word, START.doc_topic[rows]
    for _ in range(5):
        counts = topic_counts(doc, word, x)
        doc = shares(counts.sum(axis=1) + (alpha or 1) - 1)
        word = shares(counts.sum(axis=0).T + (eta or 1) - 1)
    np.testing.assert_allclose(result.params.topic_word, word, atol=1e-12)
    np.testing.assert_allclose(result.params.doc_topic[rows], doc, atol=1e-12)
    assert result.log_likelihood == pytest.approx(special.xlogy(x, doc @ word).sum(), rel=1e-12)
    priors = [(doc, alpha), (word, eta)] if alpha else []
    prior = sum(stats.dirichlet.logpdf(p.T, np.full(p.shape[1], a)).sum() for p, a in priors)
    assert result.objective == pytest.approx(result.log_likelihood + prior, rel=1e-12)


def test_lda_takes_textbook_steps_with_weights_as_repeats_and_reports_sklearns_bound():
    start = LDAParams(100 * START.topic_word, 10 * START.doc_topic)
    result = fit(MODELS["lda"], init=start, weights=WEIGHTS, tol=0, max_iter=5)
    rows = np.repeat(np.arange(N_DOCS), WEIGHTS.astype(int))
    x, word, doc = X[rows], start.topic_word, start.doc_topic[rows]
    for _ in range(5):
        counts = topic_counts(np.exp(expected_log(doc)), np.exp(expected_log(word)), x)
        doc, word = counts.sum(axis=1) + 0.5, counts.sum(axis=0).T + 0.2
    np.testing.assert_allclose(result.params.topic_word, word, rtol=1e-10)
    np.testing.assert_allclose(result.params.doc_topic[rows], doc, rtol=1e-10)
    bound = sklearn_lda(word, 0.5, 0.2)._approx_bound(x, doc, sub_sampling=False)
    assert result.objective == pytest.approx(bound, rel=1e-8)


def test_converged_bound_is_sklearns_score_of_the_topics():
    result = fitted("lda")
    peer = sklearn_lda(result.params.topic_word, 0.5, 0.2)
    assert result.objective == pytest.approx(peer.score(X), abs=0.01)
    np.testing.assert_allclose(result.posterior(X), peer.transform(X), atol=0.01)


@pytest.mark.thorough
def test_learned_alpha_maximises_the_bound_and_finds_the_mean_shares():
    result = fit(LDA(K, alpha="auto", eta=0.2))
    mean_log = expected_log(result.params.doc_topic[1:]).mean(axis=0)
    np.testing.assert_allclose(expected_log(result.alpha[None])[0], mean_log, atol=1e-5)
    order = [np.abs(result.topics[:, :-1] - topic).sum(axis=1).argmin() for topic in TOPICS]
    np.testing.assert_allclose(shares(result.alpha[order]), shares(TRUE_ALPHA), rtol=0.1)
    assert result.converged
    assert np.diff(result.trace).min() > -1e-8
    assert result.objective > fitted("lda").objective
    np.testing.assert_allclose(result.posterior(X[:1])[0], shares(result.alpha))


def test_pure_layer_takes_traced_and_sparse_counts():
    model = MODELS["plsa"]

    @jax.jit
    def step(x):
        return jaxem.m_step(model, START, jaxem.e_step(model, START, x))

    word = shares(topic_counts(START.doc_topic, START.topic_word, X).sum(axis=0).T)
    np.testing.assert_allclose(step(X).topic_word, word, atol=1e-6)
    exact = special.xlogy(X, START.doc_topic @ START.topic_word).sum()
    total = jaxem.log_likelihood(model, START, sparse.coo_array(X))
    assert float(total) == pytest.approx(exact, rel=1e-5)
    with pytest.raises(ValueError, match=r"for 90 documents by 30 words.*\(10, 30\)"):
        jaxem.log_likelihood(model, START, X[:10])


@pytest.mark.thorough
def test_gradient_em_reaches_plsas_maximum():
    result = fit(MODELS["plsa"], algorithm=jaxem.GradientEM(), tol=1e-3)
    assert result.objective == pytest.approx(fitted("plsa").objective, abs=0.05)


# New documents


def test_folding_in_maximises_a_documents_likelihood():
    result, x = fitted("plsa"), X[1:9, :-1] + 1
    word = result.params.topic_word[:, :-1]
    new = np.pad(x, ((0, 0), (0, 1)))
    for row, found, score in zip(x, result.posterior(new), result.log_prob(new), strict=True):
        best = optimize.minimize(
            lambda u, row=row: -row @ np.log(special.softmax(u) @ word), np.zeros(K), tol=1e-10
        )
        np.testing.assert_allclose(found, special.softmax(best.x), atol=1e-3)
        assert score == pytest.approx(-best.fun, abs=1e-4)
    assert result.log_prob(X).sum() == pytest.approx(result.log_likelihood, abs=1e-2)


def test_ldas_log_prob_is_a_close_lower_bound_on_the_integral():
    result, x = fitted("lda"), X[1:9]
    draws = np.random.default_rng(2).dirichlet(np.full(K, 0.5), 100_000)
    exact = special.logsumexp(x @ np.log(draws @ result.topics).T, axis=1) - np.log(len(draws))
    gap = exact - result.log_prob(x)
    assert (gap > 0).all()
    assert (gap < 2).all()


@each_model
def test_unseen_words_cost_more_than_any_other_and_leave_the_shares(name):
    result, new = fitted(name), X[1:9].copy()
    new[:, -1] = 3
    np.testing.assert_allclose(result.posterior(new), result.posterior(X[1:9]), atol=0.05)
    cost = (result.log_prob(X[1:9]) - result.log_prob(new)) / 3
    assert (cost > np.log(X.sum() / X.sum(axis=0)[:-1].clip(1).min())).all()
    assert (cost < 10).all()
    assert result.perplexity(X[:1]) == 1


@each_model
def test_fit_scores_after_pickling_and_holds_no_counts(name):
    saved = pickle.dumps(fitted(name))
    assert b"scipy" not in saved
    assert pickle.loads(saved).perplexity(X) == fitted(name).perplexity(X)


# Hard inputs


@each_model
def test_empty_documents(name):
    result, full = fit(MODELS[name], CASE.x), CASE.labels >= 0
    for found in (result.posterior(CASE.x), shares(result.params.doc_topic)):
        np.testing.assert_allclose(found[~full], 1 / K)
        assert len(set(zip(found[full].argmax(axis=1), CASE.labels[full], strict=True))) == K
    pooled = np.array([CASE.x[CASE.labels == j].sum(axis=0) for j in range(K)])
    expected = shares(pooled + 0.2 * (name == "lda"))
    order = np.argsort(result.topics.argmax(axis=1))
    np.testing.assert_allclose(result.topics[order], expected, atol=1e-4)


@pytest.mark.thorough
def test_many_topics():
    case = hard_inputs.many_topics()
    result = jaxem.fit(LDA(case.k), case.x, restarts=1, tol=0, max_iter=10, dtype="float32")
    for leaf in result.params[:2]:
        assert (leaf - 1 / case.k).sum() == pytest.approx(case.x.sum(), rel=1e-5)
    assert result.status == "max_iter"


@pytest.mark.parametrize("model", [PLSA(3), LDA(3)], ids=["plsa", "lda"])
@pytest.mark.thorough
def test_held_out_documents(model):
    case = hard_inputs.held_out_documents()
    result = jaxem.fit(model, case.x, restarts=2)
    # LDA also pays for each document's shares: about 5 nats in 100 tokens.
    expected = 100 if isinstance(model, PLSA) else 105
    assert result.perplexity(case.x_new) == pytest.approx(expected, rel=0.02)
    alone = [result.log_prob(row[None])[0] for row in case.x_new]
    np.testing.assert_allclose(alone, result.log_prob(case.x_new), rtol=1e-12)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_scale_of_the_counts_does_not_matter_to_plsa(scale):
    result = fit(MODELS["plsa"], X * scale, tol=1e-8 * scale).restarts[0]
    np.testing.assert_allclose(result.topics, fitted("plsa").restarts[0].topics, atol=1e-4)


# Options and results


def test_fixed_topic_is_held_while_the_others_adapt():
    known = np.append(TOPICS[0], 0)
    result = fit(MODELS["plsa"], fixed={"topic_word": {1: known}}, tol=None)
    np.testing.assert_array_equal(result.params.topic_word[1], known)
    for topic in TOPICS:
        assert np.abs(result.topics[:, :-1] - topic).sum(axis=1).min() < 0.3
    assert result.converged


def test_frames_name_the_top_words_and_containers_agree():
    words = [f"w{j}" for j in range(N_WORDS)]
    named, plain = fit(MODELS["lda"], pd.DataFrame(X, columns=words)), fitted("lda")
    assert named.objective == plain.objective
    for x in (sparse.csc_matrix(X), jnp.asarray(X)):
        assert fit(MODELS["lda"], x).objective == plain.objective
    first = [words[j] for j in np.argsort(-plain.topics[0])[:8]]
    assert named.top_words(n=8)[0] == plain.top_words(words, 8)[0] == first
    assert " ".join(first) in str(named)
    assert f"lower bound {named.objective:.3f}" in str(named)
    assert "log-likelihood" not in str(named)


def with_cell(value):
    x = X.astype(float)
    x[7, 3] = value
    return x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(PLSA(K), with_cell(-1)), "-1 at row 7, column 3"),
        (lambda: fit(LDA(K), sparse.csr_array(with_cell(np.nan))), "nan at row 7, column 3"),
        (lambda: fit(PLSA(K), jnp.asarray(with_cell(-2))), "-2 at row 7, column 3"),
        (lambda: fit(PLSA(K), 0 * X), "no words"),
        (lambda: fit(PLSA(K), weights=np.arange(N_DOCS) == 0), "no words"),
        (lambda: fit(LDA(K), labels=np.zeros(N_DOCS)), "cannot take labels"),
        (lambda: fit(LDA(K), fixed={"topic_word": {0: [1.0] + [np.nan] * 29}}), "whole rows"),
        (lambda: fit(LDA(K), init={"topic_word": 0 * START.topic_word}), "positive"),
        (lambda: fit(PLSA(10**9)), "GB of memory"),
        (lambda: fitted("plsa").posterior(X[:, :5]), "5 columns, but the model has 30 words"),
        (lambda: fitted("plsa").perplexity(with_cell(-1)), "-1 at row 7, column 3"),
        (lambda: PLSA(K, eta=0.1), "eta must be a finite number of at least 1"),
        (lambda: LDA(K, alpha=0), "alpha must be"),
        (lambda: LDA(K, alpha=[1, 2]), "give one number, or 3"),
        (lambda: LDA(K, alpha="learn"), "'auto'"),
        (lambda: LDA(0), "k must be"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


# Real corpora


@pytest.mark.parametrize("record", reference.records(model="plsa", file="reuters.npz", k=1))
def test_one_topic_is_the_unigram_model(record):
    result = jaxem.fit(PLSA(1), sparse.load_npz(reference.path(record)), restarts=1)
    assert result.log_likelihood == pytest.approx(record["value"], abs=1e-4)


@pytest.mark.parametrize("model", ["plsa", "lda"])
@pytest.mark.parametrize("record", reference.records(model="plsa", k=10))
def test_default_fit_beats_the_best_of_sklearns_starts(record, model):
    x = sparse.load_npz(reference.path(record))
    if model == "plsa":
        result = jaxem.fit(PLSA(10), x)
        cells, (word, doc) = x.tocoo(), result.params
        outside = cells.data @ np.log((doc[cells.row] * word.T[cells.col]).sum(axis=1))
    else:
        record = reference.records(model="lda", file=record["file"])[0].values[0]
        result = jaxem.fit(LDA(10, alpha=0.1, eta=0.1), x)
        outside = sklearn_lda(result.params.topic_word, 0.1, 0.1).score(x)
    assert result.converged
    assert result.objective == pytest.approx(outside, rel=1e-10 if model == "plsa" else 1e-4)
    assert outside > record["value"]


@pytest.mark.parametrize("record", reference.records(id="lda-reuters-k10"))
def test_bound_of_sklearns_fitted_model(record):
    x, saved = sparse.load_npz(reference.path(record)), reference.path(record).parent
    saved = dict(np.load(saved / record["parameters_file"]))
    model, options = LDA(10, alpha=0.1, eta=0.1), {"tol": 0, "max_iter": 0}
    result = jaxem.fit(model, x, init=saved, **options)
    assert result.objective == pytest.approx(record["value"], abs=0.01)
    assert np.abs(result.posterior(x) - shares(saved["doc_topic"])).mean() < 0.005
    # Given topics alone, a document may settle at another local maximum, as it does in gensim.
    alone = jaxem.fit(model, x, init={"topic_word": saved["topic_word"]}, **options)
    assert alone.objective == pytest.approx(record["gensim_bound_same_topics"], rel=2e-5)
