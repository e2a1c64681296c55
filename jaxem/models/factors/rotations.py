"""Loadings are only known up to a rotation. This runs on the host."""

from typing import Any

import numpy as np
from scipy.linalg import null_space, orth, orthogonal_procrustes

from jaxem.models.factors.density import FactorParams


def _standardised(params: FactorParams) -> np.ndarray:
    """The correlations of the columns with the factors."""
    variances = (params.loadings**2).sum(axis=-1) + params.noise
    return np.asarray(params.loadings / variances[..., None] ** 0.5)


def canonical(params: FactorParams, held: np.ndarray) -> FactorParams:
    """One fit with L' inv(noise) L diagonal, as far as the `held` loadings allow.

    Factors are in order of the variance that they explain, and their correlations with the
    columns have a positive sum. Unless the noise is isotropic, none of this depends on any unit.
    """
    if not all(np.isfinite(leaf).all() for leaf in params):
        return params
    loadings: Any = np.array(params.loadings)
    free = np.isnan(held).all(axis=0)
    scaled = loadings[:, free] / np.sqrt(params.noise)[..., None]
    loadings[:, free] = loadings[:, free] @ np.linalg.svd(scaled, full_matrices=False)[2].T
    if np.ndim(params.noise):
        explained = (_standardised(params._replace(loadings=loadings)) ** 2).sum(axis=0)
        loadings[:, free] = loadings[:, free][:, np.argsort(-explained[free])]
    negative = _standardised(params._replace(loadings=loadings)).sum(axis=0) < 0
    loadings[:, negative & ~np.nan_to_num(held).any(axis=0)] *= -1
    return params._replace(loadings=loadings + 0.0)


def nearest(params: FactorParams, reference: FactorParams, held: np.ndarray) -> FactorParams:
    """The fit turned and reflected towards `reference`, as far as the `held` loadings allow."""
    ours, theirs, free = _standardised(params), _standardised(reference), np.isnan(held).all(axis=0)
    flip = ((ours * theirs).sum(axis=0) < 0) & ~np.nan_to_num(held).any(axis=0)
    turn = np.diag(np.where(flip, -1.0, 1.0))
    if free.any():
        turn[np.ix_(free, free)] = orthogonal_procrustes(ours[:, free], theirs[:, free])[0]
    return params._replace(loadings=params.loadings @ turn)


def turns(loadings: np.ndarray) -> np.ndarray:
    """`[k (k - 1) / 2, d, k]`: how the loadings change as each pair of factors is turned."""
    first, second = np.triu_indices(loadings.shape[1], 1)
    changes, pairs = np.zeros((len(first), *loadings.shape)), np.arange(len(first))
    changes[pairs, :, first], changes[pairs, :, second] = -loadings.T[second], loadings.T[first]
    return changes


def count_turns(held: np.ndarray) -> int:
    """In how many ways loadings can turn without moving those that are `held`."""
    k, rows = held.shape[1], ~np.isnan(held).all(axis=1)
    if not rows.any() or k == 1:
        return k * (k - 1) // 2
    typical = np.where(np.isnan(held), np.random.default_rng(0).normal(size=held.shape), held)
    # Turning two factors that are held at zero changes nothing, and so is no parameter.
    changes = orth(turns(typical).reshape(-1, held.size).T)
    return null_space(changes[~np.isnan(held).ravel()], 1e-9).shape[1] if changes.size else 0
