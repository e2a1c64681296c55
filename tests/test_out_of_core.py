"""Data that are read as they are needed give the fit to the same data in memory."""

import functools
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest

import jaxem
from jaxem.core import data
from jaxem.engine import feed, plan, scoring
from tests import hard_inputs as hard

pytestmark = pytest.mark.xdist_group("out-of-core")

X = hard.many_components(n=200_004, k=3, d=4).x.astype("float32")
X[[5, 150_000], 1] = X[77] = np.nan
WEIGHTS = np.arange(len(X)) % 3


@pytest.fixture(autouse=True)
def _little_room(monkeypatch):
    monkeypatch.setattr(plan, "CACHED_FILE_BYTES", 0)
    monkeypatch.setattr(feed, "MAX_BLOCK_SECONDS", 1e-3)
    monkeypatch.setattr(data, "SCAN_CELLS", 1 << 15)
    monkeypatch.setattr(scoring, "CALL_FLOATS", 1 << 18)


def fit_to(x, **options):
    model = jaxem.GaussianMixture(3, "diag")
    return jaxem.fit(model, x, restarts=2, tol=0, max_iter=3, dtype="float64", **options)


@functools.cache
def in_memory():
    return fit_to(X)


class OnlySlices:
    def __init__(self, x):
        self.x, self.shape, self.longest = x, x.shape, 0

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.longest = max(self.longest, rows.stop - rows.start)
        return self.x[rows]


class Loader:
    """Batches of uneven size in one buffer, as a reader of files would give."""

    def __iter__(self):
        buffer = np.empty((9000, 4), "float32")
        for batch in np.split(X, np.cumsum(np.tile([9000, 0, 1, 3500], 16))):
            buffer[: len(batch)] = batch
            yield buffer[: len(batch)]


@pytest.fixture
def source(request, tmp_path):
    if request.param == "memmap":
        np.save(tmp_path / "x.npy", X)
        yield np.load(tmp_path / "x.npy", mmap_mode="r")
    elif request.param == "hdf5":
        with h5py.File(tmp_path / "x.h5", "w") as file:
            yield file.create_dataset("x", data=X, chunks=(1000, 4))
    else:
        frames = [pd.DataFrame(part) for part in np.array_split(X, 7)]
        yield {"slices": OnlySlices(X), "loader": Loader(), "frames": frames}[request.param]


@pytest.mark.parametrize("source", ["memmap", "hdf5", "slices", "loader", "frames"], indirect=True)
def test_fit_and_scores_equal_those_in_memory(source):
    fit, plain = fit_to(source), in_memory()
    np.testing.assert_allclose(fit.restarts.trace, plain.restarts.trace, rtol=1e-12)
    np.testing.assert_allclose(fit.log_prob(source), plain.log_prob(X), rtol=1e-9, atol=1e-12)
    assert getattr(source, "longest", 0) < len(X) / 3


def test_weights_follow_streamed_rows():
    fit, plain = (fit_to(x, weights=WEIGHTS) for x in (Loader(), X))
    np.testing.assert_allclose(fit.restarts.trace, plain.restarts.trace, rtol=1e-12)


def test_a_file_is_never_copied_whole(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float32", (2_000_000, 4))
    x[:] = np.resize(X[100:100_000], x.shape)
    fit_to(x)
    tracemalloc.start()
    try:
        fit_to(x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()


class Shuffled:
    rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(np.split(self.rng.permutation(X[:1000]), 4))


class Dwindling:
    count = 9

    def __iter__(self):
        self.count -= 1
        return iter(np.split(X[:1000], 10)[: self.count])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (iter([X]), "iterator, which gives its batches only once"),
        (Shuffled(), "turn off any shuffling"),
        (Dwindling(), "other batches when it was iterated again"),
        ([X[:9], X[:9, :3]], "Batch 1 of x has 3 columns"),
        ([X[:9], np.full((2, 4), np.inf)], "infinite value at row 9, column 0"),
    ],
)
def test_a_source_that_cannot_give_a_right_fit_is_refused(x, message):
    with pytest.raises(ValueError, match=message):
        fit_to(x)
