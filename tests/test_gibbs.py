"""The Gibbs sampler against posteriors that are enumerated, and against what users rely on."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats

import jaxem
from jaxem.sampling import chains, diagnostics, draws, kernel, posterior
from jaxem.sampling.posterior import Posterior
from jaxem.sampling.schedule import default_steps, most_collapsed, schedule
from tests import hard_inputs, reference

# Eight tokens. The first document and the first word have three each, and one word is unused.
TINY = np.array([[2, 1, 0, 0, 0], [1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 1, 0]])
ALPHA, ETA = np.array([0.4, 0.9]), 0.3
# A right sampler fails a test of fit once in this many seeds.
LEVEL = 1e-4


def csr(counts):
    return sparse.csr_array(np.asarray(counts, float))


def naive_log_joint(by_document, by_word, alpha, eta):
    """The product of Dirichlet-multinomials, from `[..., documents, k]` and `[..., words, k]`."""

    def log_beta(x):
        return special.gammaln(x).sum(-1) - special.gammaln(x.sum(-1))

    etas = np.full(by_word.shape[-2], eta)
    documents = log_beta(by_document + alpha) - log_beta(alpha)
    return documents.sum(-1) + (log_beta(by_word.swapaxes(-1, -2) + eta) - log_beta(etas)).sum(-1)


def enumerated(documents, words, shape, alpha, eta):
    """For every assignment of topics, in the order of its digits: log-joint and counts."""
    topics = np.array(list(itertools.product(range(len(alpha)), repeat=len(words))))
    one_hot = np.eye(len(alpha))[topics]
    counts = np.eye(shape[0])[documents].T @ one_hot, np.eye(shape[1])[words].T @ one_hot
    return naive_log_joint(*counts, alpha, eta), *counts


def p_value(observed, probabilities):
    """Pearson's test, with the cells that expect under five pooled."""
    expected = probabilities * observed.sum()
    cells = np.where(expected < 5, expected.argmin(), np.arange(len(expected)))
    observed, expected = np.bincount(cells, observed), np.bincount(cells, expected)
    return stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue


def fit_of_kernel(counts, alpha, eta, steps, n=10_000, sweeps=60):
    """The p-value of the last states of `n` independent chains; the posterior; the acceptance.

    All share one start, which an uncollapsed chain takes about 45 sweeps to forget.
    """
    post = Posterior.of(csr(counts), alpha, eta, steps)
    first = jax.device_put(posterior.start(post, np.random.default_rng(0)))

    def last(post, key):
        keys = jax.random.split(key, sweeps)
        chain, accepted = jax.lax.scan(lambda c, key: kernel.sweep(post, c, key), first, keys)
        return chain.topics, accepted[-1]

    keys = jax.random.split(jax.random.key(0), n)
    topics, accepted = jax.jit(jax.vmap(last, (None, 0)))(post, keys)
    documents, words = (side.counted for side in post.schedule)
    real = words < counts.shape[1]
    log_joint, *_ = enumerated(documents[real], words[real], counts.shape, alpha, eta)
    states = np.ravel_multi_index(np.asarray(topics)[:, real].T, [len(alpha)] * real.sum())
    p = p_value(np.bincount(states, minlength=len(log_joint)), special.softmax(log_joint))
    return p, post, float(accepted.mean())


# The kernel.


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("counts", "steps", "uncollapsed"),
    [
        pytest.param(TINY, 6, (0, 0), id="collapsed"),
        pytest.param(TINY, 4, (1, 1), id="partly collapsed"),
        pytest.param(TINY, 1, (3, 3), id="one step"),
        pytest.param(np.array([[2, 2], [0, 3]]), 2, (2, 2), id="uncollapsed"),
    ],
)
@pytest.mark.thorough
def test_states_follow_the_enumerated_posterior(counts, steps, uncollapsed):
    p, post, _ = fit_of_kernel(counts, ALPHA, ETA, steps)
    assert tuple(len(side.uncollapsed) for side in post.schedule) == uncollapsed
    assert post.schedule.words.counted.shape[1] > 1
    assert p > LEVEL


@pytest.mark.usefixtures("x64")
@pytest.mark.thorough
def test_many_topics_follow_the_enumerated_posterior():
    assert draws.grid(35) == (3, 16)
    p, _, accepted = fit_of_kernel(np.eye(2), np.linspace(0.1, 1, 35), 0.05, 1, 20_000, 10)
    assert accepted < 1
    assert p > LEVEL


@pytest.mark.usefixtures("x64")
def test_without_the_correction_the_posterior_is_wrong(monkeypatch):
    monkeypatch.setattr(kernel, "_log_acceptance", lambda *_: 0.0)
    assert fit_of_kernel(TINY, ALPHA, ETA, 6)[0] < LEVEL**2


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("prior", "dtype"), [(0.1, np.float32), (1e-12, np.float64)])
@pytest.mark.thorough
def test_counts_and_log_joint_belong_to_the_topics(prior, dtype):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.outer(rng.gamma(0.5, size=40), rng.gamma(0.5, size=60)) * 3)
    alpha = prior * np.arange(1.0, 4)
    post = Posterior.of(csr(counts), alpha, prior, 64)
    assert all(0 < len(side.uncollapsed) < 40 for side in post.schedule)
    first = posterior.start(post, rng)
    assert first.words.dtype == dtype

    @jax.jit
    def advance(post, chain):
        chain, _ = kernel.sweep(post, chain, jax.random.key(0))
        return chain, posterior.log_joint(post, chain)

    chain, value = advance(post, first)
    assert (chain.topics != first.topics).mean() > 0.3
    tables = []
    for side, n, kept in zip(post.schedule, counts.shape, chain[1:3], strict=True):
        tables.append(np.zeros((n + 1, 3)))
        np.add.at(tables[-1], (side.counted, np.asarray(chain.topics)), 1)
        np.testing.assert_array_equal(np.asarray(kept)[: n + 1, :3], tables[-1])
    expected = naive_log_joint(tables[0][:-1], tables[1][:-1], alpha, prior)
    assert float(value) == pytest.approx(expected, rel=1e-11)


@pytest.mark.usefixtures("x64")
def test_gamma_variates_have_the_gamma_distribution():
    shapes = np.array([0.01, 0.3, 1.0, 7.5, 1e6])
    draw = jax.jit(draws.log_gamma_variates)
    logs = np.asarray(draw(jax.random.key(0), np.tile(shapes, (50_000, 1))))
    for shape, column in zip(shapes, logs.T, strict=True):
        assert stats.kstest(column, stats.loggamma(shape).cdf).pvalue > LEVEL


def test_a_zero_weight_is_never_drawn():
    weights = jnp.zeros(48).at[jnp.array([17, 21, 33])].set(0.1).reshape(3, 16)
    uniforms = jnp.array(list(itertools.product([2.0**-24, 1.0], repeat=2)))

    def cells(row, column):
        return jnp.tile(weights[row], (4, 1)) if column is None else weights[row, column]

    drawn = jax.jit(lambda: draws.categorical(cells, 35, uniforms, jnp.array(True)))()
    assert drawn.tolist() == [17, 33, 21, 21]


# The schedule.


def zipf_corpus():
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 2001)
    return rng.multinomial(rng.geometric(0.01, 500) - 1, frequencies / frequencies.sum())


@pytest.mark.parametrize("steps", [1, 2, 3, 16, 101, 256])
@pytest.mark.parametrize(
    "counts",
    [TINY, zipf_corpus(), np.ones((50, 50)), np.eye(300), np.ones((1, 999)), np.full((1, 1), 50)],
    ids=["tiny", "zipf", "full", "diagonal", "one document", "one cell"],
)
def test_a_step_has_no_collapsed_document_or_word_twice(counts, steps):
    documents, words = schedule(csr(counts), steps)
    dealt = np.zeros(np.add(counts.shape, 1))
    np.add.at(dealt, (documents.counted, words.counted), 1)
    np.testing.assert_array_equal(dealt[:-1, :-1], counts)
    assert not dealt[-1, :-1].any()
    assert not dealt[:-1, -1].any()
    for side, sizes in (documents, counts.sum(axis=1)), (words, counts.sum(axis=0)):
        assert side.uncollapsed.tolist() == np.flatnonzero(sizes > most_collapsed(steps)).tolist()
        for counted, read in zip(side.counted, side.read, strict=True):
            collapsed = counted[(counted < len(sizes)) & ~np.isin(counted, side.uncollapsed)]
            assert collapsed.tolist() == counted[counted == read].tolist()
            assert len(set(collapsed)) == len(collapsed)


def test_stop_words_neither_narrow_nor_pad_the_steps():
    counts = zipf_corpus()
    steps = default_steps(counts.sum(), "cpu")
    assert counts.sum(axis=0).max() > 10 * steps
    assert schedule(csr(counts), steps).words.counted.size < 1.1 * counts.sum()


# R-hat.


def test_r_hat_sees_shifts_drifts_and_spreads():
    noise = np.random.default_rng(0).normal(size=(4, 1000))
    assert diagnostics.r_hat(noise) == pytest.approx(1, abs=0.005)
    # Halves at -1/2 and 1/2: the variance of their means is 2/7 of that within them.
    shifted = noise + np.array([[-0.5], [-0.5], [0.5], [0.5]])
    assert diagnostics.r_hat(shifted) == pytest.approx(np.sqrt(1 + 2 / 7), abs=0.02)
    assert diagnostics.r_hat(noise[:1] + np.linspace(0, 3, 1000)) > 1.2
    assert diagnostics.r_hat(noise * np.array([[1], [1], [1], [5]])) > 1.1


def test_r_hat_of_degenerate_chains():
    assert diagnostics.r_hat(np.ones((2, 10))) == 1
    assert diagnostics.r_hat(np.ones((2, 10)) * [[1], [2]]) == np.inf
    assert np.isnan(diagnostics.r_hat(np.ones((2, 3))))


# The whole sampler.


def test_trace_and_means_match_the_enumerated_posterior():
    result = jaxem.gibbs(jaxem.LDA(2, alpha=ALPHA, eta=ETA), TINY, chains=64, sweeps=1000)
    tokens = (np.repeat(axis, TINY[TINY > 0]) for axis in TINY.nonzero())
    log_joint, by_document, by_word = enumerated(*tokens, TINY.shape, ALPHA, ETA)
    weights = special.softmax(log_joint)
    values, level = np.unique(log_joint.round(8), return_inverse=True)
    distances = abs(result.log_joint[:, 500::10].reshape(-1, 1) - values)
    assert distances.min(axis=1).max() < 1e-7
    observed = np.bincount(distances.argmin(axis=1), minlength=len(values))
    assert p_value(observed, np.bincount(level, weights)) > LEVEL
    topic_word, doc_topic, _ = result.chain_params
    for found, exact in (topic_word.mT - ETA, by_word), (doc_topic - ALPHA, by_document):
        error = found.std(axis=0) / np.sqrt(64)
        assert (abs(found.mean(axis=0) - np.tensordot(weights, exact, 1)) < 4 * error + 1e-9).all()
    assert result.r_hat < 1.02
    assert result.notes == []


def test_topics_that_trade_numbers_are_not_averaged_together():
    result = jaxem.gibbs(jaxem.LDA(2, alpha=0.3, eta=0.3), 3 * np.eye(2), chains=2, sweeps=8000)
    # Over a long run each word is in each topic half of the time, so a plain mean gives 0.5.
    assert result.topics.max(axis=1).min() > 0.6
    assert result.topics.argmax(axis=1).tolist() in ([0, 1], [1, 0])


def test_only_topics_of_equal_alpha_are_renumbered():
    target = chains.Counts(np.eye(3), np.eye(3))
    turned = chains.Counts(*(x[:, [1, 0, 2]] for x in target))
    np.testing.assert_array_equal(chains.matched(turned, target, np.array([1, 1, 2])), target)
    np.testing.assert_array_equal(chains.matched(turned, target, np.array([1, 2, 3])), turned)


@pytest.fixture(scope="module")
def case():
    return hard_inputs.empty_documents()


@pytest.fixture(scope="module")
def result(case):
    return jaxem.gibbs(jaxem.LDA(3), case.x, sweeps=200)


def test_every_chain_finds_the_planted_topics_in_one_order(case, result):
    planted = np.kron(np.eye(3), np.full(10, 0.1))
    order = (result.topics @ planted.T).argmax(axis=1)
    assert sorted(order) == [0, 1, 2]
    for chain in result.chains:
        np.testing.assert_allclose(chain.topics, planted[order], atol=0.03)
    used = case.labels >= 0
    np.testing.assert_array_equal(order[result.predict(case.x)][used], case.labels[used])
    assert result.index == result.log_joint[:, 100:].mean(axis=1).argmax()
    assert result.acceptance > 0.95


@pytest.mark.thorough
def test_params_are_counts_plus_priors_as_in_variational_em(case, result):
    assert isinstance(result.params, jaxem.LDAParams)
    assert result.params.topic_word.dtype == np.float64
    np.testing.assert_allclose(result.params.topic_word.sum(axis=0), case.x.sum(axis=0) + 1)
    np.testing.assert_allclose(result.params.doc_topic.sum(axis=1), case.x.sum(axis=1) + 1)
    np.testing.assert_allclose(result.posterior(case.x)[case.labels < 0], 1 / 3)


@pytest.mark.thorough
def test_a_chain_depends_on_the_seed_and_its_number_alone(case, result):
    model = jaxem.LDA(3)
    alone = jaxem.gibbs(model, sparse.coo_array(case.x), chains=1, sweeps=200)
    np.testing.assert_allclose(alone.trace, result.log_joint[0], rtol=1e-12)
    keyed = jaxem.gibbs(model, jnp.asarray(case.x), sweeps=200, seed=jax.random.key(0))
    np.testing.assert_array_equal(keyed.log_joint, result.log_joint)
    other = jaxem.gibbs(model, case.x, chains=3, sweeps=200, seed=1)
    assert len({*result.log_joint[:, 0], *other.log_joint[:, 0]}) == 7
    assert not jax.config.jax_enable_x64


def test_summary_names_words_and_unmixed_chains(case, result, capsys):
    frame = pd.DataFrame(case.x, columns=[f"{letter}{j}" for letter in "abc" for j in range(10)])
    named = jaxem.gibbs(jaxem.LDA(3), frame, sweeps=200, progress=True)
    assert "sweep" in capsys.readouterr().err
    assert sorted("".join({word[0] for word in words}) for words in named.top_words()) == [*"abc"]
    assert " ".join(named.top_words(n=3)[0]) in str(named)
    assert f"4 chains of 200 sweeps (100 warm-up), R-hat {result.r_hat:.3f}" in str(named)
    early = jaxem.gibbs(jaxem.LDA(3), case.x, sweeps=12, warmup=0)
    assert early.r_hat > 1.2
    assert "raise sweeps" in early.notes[0]
    assert "R-hat needs" in str(jaxem.gibbs(jaxem.LDA(3), case.x, sweeps=1))
    assert not capsys.readouterr().err


def test_a_pickle_scores_alike(case, result):
    scores = result.log_prob(case.x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).log_prob(case.x), scores)


def test_held_out_perplexity_is_near_the_words_in_a_topic():
    case = hard_inputs.held_out_documents()
    result = jaxem.gibbs(jaxem.LDA(3), case.x, chains=2, sweeps=100)
    assert result.perplexity(case.x_new) == pytest.approx(100, rel=0.1)


def test_many_topics_take_up_every_token():
    case = hard_inputs.many_topics()
    result = jaxem.gibbs(jaxem.LDA(case.k), case.x, chains=1, sweeps=20)
    assert (result.params.topic_word - 1 / case.k).sum() == pytest.approx(case.x.sum())
    assert result.acceptance > 0.9


def test_one_topic_has_the_closed_form():
    result = jaxem.gibbs(jaxem.LDA(1, eta=ETA), TINY, chains=1, sweeps=8)
    np.testing.assert_allclose(result.params.topic_word, TINY.sum(axis=0)[None] + ETA)
    exact = naive_log_joint(TINY.sum(axis=1)[:, None], TINY.sum(axis=0)[:, None], np.ones(1), ETA)
    np.testing.assert_allclose(result.log_joint, exact)
    assert result.r_hat == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": jaxem.PLSA(2)}, r"takes an LDA first.*PLSA\(2\)"),
        ({"model": TINY}, "takes an LDA first"),
        ({"model": jaxem.LDA(2, alpha="auto")}, "alpha held fixed"),
        ({"counts": [[1, 0], [0, 2.5]]}, "2.5 at row 1, column 1.*whole numbers"),
        ({"counts": pd.DataFrame({"a": [1], "b": [0.5]})}, "row 0, column 'b'"),
        ({"counts": [[1, -1]]}, "-1 at row 0, column 1"),
        ({"counts": [[1, np.nan]]}, "nan at row 0, column 1"),
        ({"counts": [[0, 0]]}, "no words"),
        ({"counts": [[1e12, 1]]}, "too many for gibbs"),
        ({"chains": 10**12}, "GB of memory"),
        ({"chains": 0}, "chains must be"),
        ({"sweeps": 1.5}, "sweeps must be"),
        ({"sweeps": 10, "warmup": 10}, "none of the 10 sweeps"),
        ({"steps": 0}, "steps must be"),
        ({"seed": "a"}, "seed must be"),
        ({"devices": "abacus"}, "devices must be"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        jaxem.gibbs(**{"model": jaxem.LDA(2), "counts": TINY} | change)


@pytest.mark.skipif(not reference.FOLDER, reason="JAXEM_REFERENCE is not set")
def test_reuters_reaches_the_level_of_a_serial_sampler():
    lda = pytest.importorskip("lda")
    counts = sparse.load_npz(reference.path({"file": "reuters.npz"})).astype(int)
    serial = lda.LDA(10, n_iter=500, alpha=0.1, eta=0.01, random_state=0).fit(counts)
    result = jaxem.gibbs(jaxem.LDA(10, alpha=0.1, eta=0.01), counts, chains=2, sweeps=500)
    # The two end in different modes, which the tolerance allows for.
    assert result.trace[-1] == pytest.approx(serial.loglikelihood(), rel=0.01)
