"""Peers that run on torch tensors, which are on the card if torch finds one."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import suite_gaussian, suite_kmeans


def _tensors(*arrays: np.ndarray) -> list[Any]:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return [torch.as_tensor(array, dtype=torch.float32, device=device) for array in arrays]


def torch_device() -> Callable:
    return lambda _: _tensors(np.zeros(1))[0].device.type


def exact_gmmx(shape: suite_gaussian.Shape) -> Callable:
    """As it comes, gmmx takes its products in TF32."""
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    return suite_gaussian.with_gmmx(shape)


def sklearn_on_torch(shape: suite_gaussian.Shape) -> Callable:
    os.environ["SCIPY_ARRAY_API"] = "1"
    import sklearn.mixture

    sklearn.set_config(array_api_dispatch=True)
    x, weights, means, unit = _tensors(*suite_gaussian.problem(shape))
    model = sklearn.mixture.GaussianMixture(
        shape.k, covariance_type=shape.form, tol=0, init_params="random_from_data"
    ).set_params(weights_init=weights, means_init=means[0], precisions_init=unit)

    def call(steps: int) -> Callable:
        model.set_params(max_iter=steps).fit(x).weights_.cpu()
        return lambda: float(model.score(x))

    return call


def torchgmm(shape: suite_gaussian.Shape) -> Callable:
    """Its estimator cannot be given covariances, so this runs the same loop from the same start."""
    from torchgmm.base.data import DataLoader, collate_tensor, dataset_from_tensors
    from torchgmm.bayes import gmm
    from torchgmm.bayes.gmm.lightning_module import GaussianMixtureLightningModule

    x, weights, means, unit = _tensors(*suite_gaussian.problem(shape))
    loader = DataLoader(dataset_from_tensors(x), batch_size=len(x), collate_fn=collate_tensor)
    config = gmm.GaussianMixtureModelConfig(shape.k, shape.d, shape.form)
    start = {"component_probs": weights, "means": means[0], "precisions_cholesky": unit}
    settings = {"enable_progress_bar": False, "devices": 1}

    def call(steps: int) -> Callable:
        model = gmm.GaussianMixtureModel(config)
        model.load_state_dict(start)
        module = GaussianMixtureLightningModule(model, convergence_tolerance=0)
        gmm.GaussianMixture().trainer(max_epochs=steps, **settings).fit(module, loader)
        return lambda: float(model.to(x.device)(x)[1].double().mean())

    return call


def flash(module: str, function: str, dtype: str, shape: suite_kmeans.Shape) -> Callable:
    """flashlib or flash-kmeans, which share a signature."""
    lloyd = getattr(importlib.import_module(module), function)
    import torch

    x, starts = _tensors(*suite_kmeans.problem(shape))
    rows, starts = (a.to(getattr(torch, dtype)) for a in (x[None], starts))

    def call(steps: int) -> Callable:
        centers = lloyd(rows, shape.k, max_iters=steps, init_centroids=starts.clone())[1][0].cpu()

        def inertia() -> float:
            distances = torch.cdist(x.double(), centers.to(x.device).double())
            return float(distances.amin(dim=1).square().sum())

        return inertia

    return call
