"""Several devices, and several processes, give one device's fit."""

import socket

import jax
import numpy as np
import pytest

import jaxem
from jaxem.engine import feed, hosts
from tests import hard_inputs as hard
from tests import processes

MODEL = jaxem.GaussianMixture(3, "diag")
X = hard.many_components(n=30_000, k=3, d=4).x / 3
OPTIONS = {"algorithm": jaxem.EM(), "dtype": "float64"}


def assert_same(fit, plain):
    np.testing.assert_allclose(fit.restarts.log_likelihood, plain.restarts.log_likelihood, 1e-11)
    for a, b in zip(*(jax.tree.leaves(f.restarts.params) for f in (fit, plain)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-8)
    assert fit.bic == pytest.approx(plain.bic, rel=1e-11)


def on_four_devices():
    def both(x, **options):
        fit, plain = (jaxem.fit(MODEL, x, devices=d, **options) for d in (None, jax.devices()[3]))
        assert "on 4 x cpu" in repr(fit)
        assert "on cpu" in repr(plain)
        assert_same(fit, plain)

    both(X[:300], restarts=512, **OPTIONS)
    feed.MIN_SHARED_SECONDS = 1e-6
    both(X[:29_999], restarts=3, **OPTIONS)


@pytest.mark.thorough
def test_four_devices():
    flags = "--xla_force_host_platform_device_count=4"
    processes.finish(processes.start(on_four_devices, XLA_FLAGS=flags))


def on_one_of_two_hosts(port, process, folder):
    jax.distributed.initialize(
        f"localhost:{port}", 2, process, coordinator_bind_address=f"localhost:{port}"
    )
    x, weights = X.copy(), np.arange(len(X)) % 4

    # A column that varies in one row of one share, which no sample would find.
    x[:, 3], x[12_345, 3] = 0, 1
    x[25_001, 0] = x[3] = np.nan
    own = [slice(7_000), slice(7_000, None)][process]
    options = OPTIONS | {
        "init": {"means": X[:3], "covariances": np.ones((3, 4)), "weights": [1 / 3] * 3}
    }
    options |= {"tol": 0, "max_iter": 2}

    hosts.SAMPLE_ROWS = 4096
    fit = jaxem.fit(MODEL, x[own], weights=weights[own], checkpoint=f"{folder}/fit", **options)
    plain = jaxem.fit(MODEL, x, weights=weights, devices=jax.local_devices(), **options)
    assert "in 2 processes" in repr(fit)
    assert "22,499 rows" in repr(fit)
    assert_same(fit, plain)
    assert_same(
        jaxem.fit(MODEL, x[own], weights=weights[own], checkpoint=f"{folder}/fit", **options), fit
    )
    np.testing.assert_allclose(fit.posterior(x[own]), plain.posterior(x[own]), atol=1e-7)

    drawn = jaxem.fit(MODEL, X[own], restarts=2, **OPTIONS)
    hosts.require_same("result", drawn.params.components.means.tobytes())
    assert drawn.log_likelihood == pytest.approx(drawn.log_prob(X).sum(), rel=1e-11)

    with pytest.raises(ValueError, match="In process 1: x has an infinite value at row 0"):
        jaxem.fit(MODEL, X[own] + [0, np.inf][process])
    with pytest.raises(ValueError, match="differ in their model or options"):
        jaxem.fit(MODEL, X[own], seed=process)


@pytest.mark.thorough
def test_two_processes_with_unequal_shares(tmp_path):
    with socket.create_server(("localhost", 0)) as probe:
        port = probe.getsockname()[1]
    processes.finish(
        *(processes.start(on_one_of_two_hosts, port, i, str(tmp_path)) for i in range(2))
    )
