"""Slow, plain formulas to check jaxem against."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

FORMS = ("full", "tied", "diag", "spherical")


def full_covariances(params, form):
    k, d = params.components.means.shape
    covariances = np.asarray(params.components.covariances)
    if form in ("diag", "spherical"):
        return covariances.reshape(k, -1, 1) * np.eye(d)
    return np.broadcast_to(covariances, (k, d, d))


def log_joint_of(weights, means, covariances, x):
    """`[n, k]`, with missing cells integrated out."""
    result = np.tile(np.log(weights), (len(x), 1))
    seen = ~np.isnan(x)
    for pattern in np.unique(seen[seen.any(axis=1)], axis=0):
        rows = (seen == pattern).all(axis=1)
        for j, (mean, covariance) in enumerate(zip(means, covariances, strict=True)):
            normal = multivariate_normal(mean[pattern], covariance[pattern][:, pattern])
            result[rows, j] += normal.logpdf(x[rows][:, pattern])
    return result


def log_joint(params, x, form="full"):
    means = np.asarray(params.components.means)
    return log_joint_of(params.weights, means, full_covariances(params, form), x)


def log_prob(params, x, form="full"):
    return logsumexp(log_joint(params, x, form), axis=1)


def same_partition(a, b):
    return adjusted_rand_score(a, b) == 1
