"""`jaxem.estimators` against scikit-learn's own estimators and checks."""

import inspect
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import cluster, decomposition, mixture
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxem
from jaxem.estimators import PLSA, GaussianMixture, KMeans, LatentDirichletAllocation

rng = np.random.default_rng(0)
Z = np.arange(120) % 2
X = rng.normal(size=(120, 3)) @ [[1, 0.5, 0], [0, 1, 0], [0, 0, 1]] + 5 * Z[:, None]
TOPICS = np.array([[0.5, 0.3, 0.2, 0, 0, 0], [0, 0, 0, 0.2, 0.3, 0.5]])
COUNTS = rng.multinomial(40, rng.dirichlet([0.3, 0.3], 90) @ TOPICS).astype(float)
PEERS = {
    GaussianMixture: (mixture.GaussianMixture, X),
    KMeans: (cluster.KMeans, X),
    LatentDirichletAllocation: (decomposition.LatentDirichletAllocation, COUNTS[:30]),
}
# Starts are drawn by row, so repeating a row changes them. scikit-learn's KMeans fails these too.
EXCUSED = {f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")}


def quick(kind, **options):
    """Two components from one start, which is the least to compile."""
    return kind(2, **{"n_init": 1, "random_state": 0} | options)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [*PEERS, PLSA])
def test_every_check_of_scikit_learn(kind):
    excused = dict.fromkeys(EXCUSED, "starts are drawn by row") if kind in (KMeans, PLSA) else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check_estimator(kind(), expected_failed_checks=excused)


@pytest.mark.parametrize("kind", PEERS)
def test_same_arguments_methods_and_attributes(kind):
    peer, x = PEERS[kind]
    ours, theirs = quick(kind).fit(x), peer(2).fit(x)
    assert set(inspect.signature(peer).parameters) <= set(inspect.signature(kind).parameters)
    for name in dir(theirs):
        if not name.startswith("_"):
            assert hasattr(ours, name), name
            if isinstance(value := getattr(theirs, name), np.ndarray):
                assert getattr(ours, name).shape == value.shape, name


@pytest.mark.parametrize(("form", "ridge"), [("full", 0), ("tied", 0.5), ("spherical", 0.5)])
def test_mixture_takes_scikit_learns_steps(form, ridge):
    precisions = {"full": [np.eye(3)] * 2, "tied": np.eye(3), "spherical": [1, 2]}[form]
    start = {
        "weights_init": [0.3, 0.7],
        "means_init": X[:2] / 2,
        "precisions_init": np.array(precisions),
    }
    options = start | {"covariance_type": form, "reg_covar": ridge, "tol": 0, "max_iter": 3}
    with pytest.warns(ConvergenceWarning):
        theirs = mixture.GaussianMixture(2, **options).fit(X)
    ours = GaussianMixture(2, **options).fit(X)
    for name in ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-7, 1e-10)
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), 1e-6)
    assert (ours.n_iter_, ours.converged_) == (3, False)


def test_attributes_that_a_program_sets_are_used():
    fitted, assembled = quick(GaussianMixture).fit(X), GaussianMixture(2)
    expected = fitted.predict_proba(X)[:, ::-1]
    for name in ("weights_", "means_", "covariances_"):
        setattr(assembled, name, getattr(fitted, name)[::-1])
        setattr(fitted, name, getattr(assembled, name))
    for estimator in (fitted, assembled):
        np.testing.assert_allclose(estimator.predict_proba(X), expected, atol=1e-12)
    clusters = quick(KMeans).fit(X)
    clusters.cluster_centers_ = clusters.cluster_centers_[::-1]
    assert (clusters.predict(X) == 1 - clusters.labels_).all()


def test_kmeans_matches_scikit_learn_dense_or_sparse():
    weights = 1 + np.arange(120) % 3
    theirs = cluster.KMeans(2, init=X[:2], tol=0).fit(X, sample_weight=weights)
    for x in (X, sparse.csr_array(X)):
        ours = KMeans(2, init=X[:2], tol=0).fit(x, sample_weight=weights)
        np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
        np.testing.assert_allclose(ours.transform(x), theirs.transform(X))
        assert (ours.labels_ == theirs.labels_).all()
        assert (ours.inertia_, ours.score(x)) == pytest.approx((theirs.inertia_, theirs.score(X)))


def test_gaps_are_left_out_of_scores():
    row, clusters = np.array([[np.nan, 1, 2]]), quick(KMeans).fit(X)
    expected = np.linalg.norm(clusters.cluster_centers_[:, 1:] - [1, 2], axis=1)
    np.testing.assert_allclose(clusters.transform(row)[0], expected)
    assert clusters.score(row) == pytest.approx(-(expected.min() ** 2))


def test_lda_scores_as_scikit_learn_does():
    x = COUNTS[:30]
    ours = quick(LatentDirichletAllocation).fit(x)
    theirs = decomposition.LatentDirichletAllocation(
        2, mean_change_tol=1e-9, max_doc_update_iter=999
    )
    assert ours.bound_ <= theirs.fit(x).bound_ * (1 + 1e-6)
    theirs.components_ = ours.components_
    theirs.exp_dirichlet_component_ = ours.exp_dirichlet_component_
    np.testing.assert_allclose(ours.transform(x), theirs.transform(x), atol=1e-5)
    assert (ours.score(x), ours.perplexity(x)) == pytest.approx(
        (theirs.score(x), theirs.perplexity(x))
    )


@pytest.mark.parametrize("kind", [*PEERS, PLSA])
@pytest.mark.thorough
def test_batches_reach_the_whole_fit(kind):
    x = X if kind in (GaussianMixture, KMeans) else COUNTS
    online = quick(kind)
    first = online.partial_fit(x[:30]).score(x)
    for start in range(30, len(x), 30):
        online = pickle.loads(pickle.dumps(online)).partial_fit(x[start : start + 30])
    assert online.score(x) > first
    if x is COUNTS:
        topics = online.components_ / online.components_.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(topics[np.argsort(-topics[:, 0])], TOPICS, atol=0.05)
    else:
        assert online.score(x) == pytest.approx(quick(kind).fit(x).score(x), rel=0.02)


def test_pipeline_grid_search_clone_and_pickle():
    frame = pd.DataFrame(X, columns=list("abc"))
    steps = make_pipeline(StandardScaler().set_output(transform="pandas"), quick(GaussianMixture))
    search = GridSearchCV(clone(steps), {"gaussianmixture__n_components": [1, 2]}, cv=2).fit(frame)
    assert search.best_params_ == {"gaussianmixture__n_components": 2}
    fit = search.best_estimator_[-1].fit_
    assert (type(fit), fit.columns) == (jaxem.Fit, ("a", "b", "c"))
    assert len(set(zip(pickle.loads(pickle.dumps(search)).predict(frame), Z, strict=True))) == 2


def test_too_few_distinct_rows_warn_and_go_on():
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        clusters = KMeans(3, n_init=1).fit(X[Z])
    assert (clusters.cluster_centers_.shape, len(set(clusters.labels_))) == ((3, 3), 2)
    assert clusters.inertia_ == pytest.approx(0, abs=1e-20)


def test_a_step_a_call_converges_as_in_scikit_learn():
    options = {"tol": 1e-4, "max_iter": 1, "warm_start": True, "means_init": X[:2] / 2}
    mixture, scores = quick(GaussianMixture, **options), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        while len(scores) < 50 and not getattr(mixture, "converged_", False):
            scores.append(mixture.fit(X).lower_bound_)
    assert (np.diff(scores) < 1e-4).tolist() == [False] * (len(scores) - 2) + [True]


def test_centres_keep_float32_and_given_ones_are_one_start():
    with pytest.warns(RuntimeWarning, match="one start, not n_init=5"):
        clusters = KMeans(2, init=X[:2], n_init=5).fit(X.astype("float32"))
    assert (clusters.cluster_centers_.dtype, len(clusters.fit_.restarts)) == ("float32", 1)
    far = (X + 1e7).astype("float32")
    assert clusters.set_params(init=far[:2], n_init=1).fit(far).inertia_ == -clusters.score(far)


@pytest.mark.parametrize(
    ("name", "value"),
    [("weights_init", [0.5, 0.9]), ("means_init", X[:3]), ("precisions_init", [-np.eye(3)] * 2)],
)
def test_a_bad_start_is_named_by_its_argument(name, value):
    with pytest.raises(ValueError, match=f"^{name} (must|has)"):
        GaussianMixture(2, **{name: value}).fit(X)


def test_missing_extra_names_the_install_command():
    code = "import sys; sys.modules['sklearn'] = None; import jaxem.estimators"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr.endswith("pip install 'jaxem[sklearn]'\n")
