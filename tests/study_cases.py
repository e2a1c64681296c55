"""Fits that the tests of the studies share, and curvature by finite differences."""

import functools
import itertools

import numpy as np
from scipy import stats

import jaxem
from jaxem.families import Poisson

# Days with 0 to 9 death notices (Hasselblad 1969).
DEATHS, DAYS = np.arange(10), np.array([162, 267, 271, 185, 111, 61, 27, 8, 3, 1])
RESTARTS = 16
PAIR = jaxem.GaussianMixture(2)


def normal(n):
    return stats.norm.ppf((np.arange(n) + 0.5) / n)


# Mirror images: two components can take the middle group with either side, at one likelihood.
MIRRORED = np.concatenate([normal(40) - 12, normal(40), normal(40) + 12])
SYMMETRIC = np.concatenate([normal(60) - 4, normal(60) + 4])
OVERLAPPING = np.concatenate([normal(280), 4.5 + 1.3 * normal(160)])


def at(model, x, params, **options):
    """The fit that is exactly these parameters, in a batch that shares the others' programs."""
    return jaxem.fit(model, x, init=params, tol=0, max_iter=0, restarts=RESTARTS, **options)


@functools.cache
def mirrored(**options):
    return jaxem.fit(PAIR, MIRRORED, restarts=RESTARTS, **options)


@functools.cache
def overlapping():
    return jaxem.fit(PAIR, OVERLAPPING, restarts=RESTARTS)


@functools.cache
def deaths():
    return jaxem.fit(jaxem.Mixture(Poisson(), 2), DEATHS, weights=DAYS, restarts=RESTARTS)


def errors_by_differences(objective, point, step=1e-4):
    """The standard errors of a vector, from central differences of its objective."""
    moves = step * np.eye(len(point))
    hessian = np.zeros_like(moves)
    for a, b in itertools.product((1, -1), repeat=2):
        hessian += [[a * b * objective(point + a * u + b * v) for u in moves] for v in moves]
    return np.sqrt(np.linalg.inv(-hessian / (4 * step**2)).diagonal())
