"""The programs that `fit` launches at large shapes, compiled for an H100."""

import collections
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import sparse

from jaxem import LDA, PLSA, GaussianMixture, GradientEM, KMeans
from jaxem.core.numerics import FAST_PRODUCTS, double_precision
from jaxem.engine import devices, plan
from tests.h100 import hlo, target
from tests.h100.rehearsal import Table, rehearse

MILLION = 1_000_000


def table(n, d, missing=0.0):
    return lambda: Table(n, d, missing)


def corpus(documents=100_000, words=50_000, length=100):
    cells = words * np.random.default_rng(0).random(documents * length) ** 3
    rows = np.repeat(np.arange(documents), length)
    return sparse.csr_array((np.ones(len(rows)), (rows, cells.astype(int))), (documents, words))


class Case(NamedTuple):
    model: Any
    data: Callable
    restarts: int
    waits: int | None = 0
    """The flags that a step makes the host read; None for one in each chunk."""
    options: dict = {}  # noqa: RUF012

    @property
    def memory(self):
        return self.options.get("memory", target.USABLE_MEMORY)

    @property
    def has_topics(self):
        return self.data is corpus


# Dense covariances branch on whether one has collapsed, and gradient EM loops in its M step.
CASES = {
    "full": Case(GaussianMixture(64), table(MILLION, 32), 32, waits=1),
    "tied": Case(GaussianMixture(64, "tied"), table(MILLION, 24), 16, waits=1),
    "diag": Case(GaussianMixture(256, "diag"), table(MILLION, 128), 8),
    "spherical": Case(GaussianMixture(48, "spherical"), table(100_000, 20), 8),
    "wide": Case(GaussianMixture(1024), table(MILLION, 64), 1, waits=1),
    "long": Case(GaussianMixture(16), table(100 * MILLION, 16), 4, waits=1),
    "gaps": Case(GaussianMixture(32), table(MILLION, 16, missing=0.2), 4, waits=1),
    "gradient": Case(GaussianMixture(64), table(MILLION, 32), 8, 2, {"algorithm": GradientEM()}),
    "sharded": Case(GaussianMixture(64, "diag"), table(200 * MILLION, 32), 8, 0, {"cards": 8}),
    "kmeans": Case(KMeans(64), table(MILLION, 128), 32),
    "kmeans-small-card": Case(KMeans(1024), table(MILLION, 128), 4, 0, {"memory": 6e9}),
    "plsa": Case(PLSA(64), corpus, 4, waits=None),
    "lda": Case(LDA(100), corpus, 2, waits=None),
}


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in CASES]
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def case(name):
    return CASES[name]


@pytest.fixture(scope="module")
def fit(case):
    yield rehearse(case.model, case.data(), restarts=case.restarts, **case.options)
    jax.clear_caches()


@pytest.fixture(scope="module")
def launches(fit):
    """All but those in plain float32 that a faster twin stands for, which saves a quarter."""
    every = list(fit.launches.values())
    fast = {one.precision for one in every if one.precision}
    twins = {p._replace(products="highest") for p in fast if p.products == FAST_PRODUCTS}
    return [one for one in every if one.precision not in twins]


def passes(launches):
    found = [one for one in launches if one.name in ("segment", "sweep")]
    assert found
    return found


def n_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def test_memory_is_within_the_plan(case, fit, launches):
    resident = collections.Counter()
    for block, device in fit.blocks:
        resident[device] += n_bytes(block)
    rows = max(resident.values())
    assert rows <= plan.DATA_SHARE * case.memory
    for launch in launches:
        used = launch.compiled.memory_analysis()
        print(f"{launch}: {used.temp_size_in_bytes / 1e6:,.0f} MB")
        assert used.temp_size_in_bytes <= plan.WORKING_SHARE * case.memory, str(launch)
        held = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
        assert rows + held <= case.memory, str(launch)


def test_restarts_fold_into_one_product_each_way(name, case, launches):
    if case.has_topics or name == "gaps":
        pytest.skip("its pass is not a pair of matrix products")
    for launch in passes(one for one in launches if one.precision and not one.precision.anchored):
        width = case.restarts * case.model.k
        widths = launch.module.widths(least=width * launch.blocks[0].rows.weights.shape[1])
        assert len(widths) == 2, (str(launch), widths)
        assert all(width in shape for shape in widths), (str(launch), widths)


def test_no_product_has_default_precision(case, fit, launches):
    for launch in fit.launches.values():
        products = re.findall(r"stablehlo\.dot_general .*", launch.lowered.as_text())
        fast = [line for line in products if "num_primitive_operations = 3" in line]
        assert len(fast) + sum("[HIGHEST, HIGHEST]" in line for line in products) == len(products)
        if launch in passes(fit.launches.values()):
            assert products or launch.precision.anchored
            assert bool(fast) == (launch.precision.products == FAST_PRODUCTS), str(launch)
    for launch in launches:
        assert launch.module.tf32_products == [], str(launch)


def test_dense_models_start_on_tensor_cores_and_all_end_in_float64(case, fit):
    first, *_, last = (launch.precision for launch in passes(fit.launches.values()))
    assert (first.products == FAST_PRODUCTS) != case.has_topics
    assert (first.dtype, last.dtype, last.anchored) == ("float32", "float64", True)


def test_no_sum_depends_on_the_order_of_threads(launches):
    for launch in launches:
        assert launch.module.racing_scatters == [], str(launch)


def test_the_host_is_seldom_waited_for(case, launches):
    for launch in passes(launches):
        if launch.precision.anchored and isinstance(case.model, KMeans):
            continue  # The last resort checks each chunk's product against its error bound.
        chunks = sum(len(block.rows.weights) for block in launch.blocks)
        if launch.name == "sweep":
            most = chunks * (case.waits is None)
        else:
            most = 1 + launch.arguments["burst"] * (chunks if case.waits is None else case.waits)
        assert launch.module.waits() <= most, str(launch)


def test_rows_move_once_unless_the_last_resort_needs_smaller_chunks(case, fit):
    *_, last_but_one, _ = (
        i for i, name in enumerate(fit.events) if name in ("segment", "open_pass")
    )
    assert fit.events[:last_but_one].count("transfer") == len(fit.blocks)
    if not case.has_topics:
        moved = sum(block.rows.weights.size for block, _ in fit.blocks)
        assert 1 <= moved / case.data().shape[0] < 1.1


def test_starts_are_drawn_on_the_card_in_one_batch_if_there_is_room(case, fit):
    one_by_one = case.has_topics or case.memory < target.USABLE_MEMORY
    assert fit.events.count("_draw") == (case.restarts if one_by_one else 1)


def test_a_sharded_step_has_one_all_reduce(case, fit, launches):
    assert [name for launch in launches for name in launch.module.collectives] == []
    cards = case.options.get("cards", 1)
    assert len({device for _, device in fit.blocks}) == cards
    exchanges = [name for name in fit.events if name in ("all_reduce", "close_pass")]
    if cards == 1:
        assert "all_reduce" not in exchanges
        return
    assert len(exchanges) > 0
    assert exchanges == ["all_reduce", "close_pass"] * (len(exchanges) // 2)
    mesh, vectors = target.mesh(cards), fit.exchanged[0]
    # A restart's statistics, its log-likelihood and its weight.
    assert vectors.shape == (cards, case.restarts * (case.model.k * (2 * 32 + 1) + 2))
    sharding = NamedSharding(mesh, PartitionSpec(devices.AXIS))
    with double_precision():
        shape = jax.ShapeDtypeStruct(vectors.shape, vectors.dtype, sharding=sharding)
        text = devices.all_reduce.lower(shape, mesh).compile().as_text()
    assert hlo.Module(text).collectives == ["all-reduce"]
