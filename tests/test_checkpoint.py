"""A killed fit resumes, and ends where it would have."""

import functools
import itertools
import time

import jax
import numpy as np
import optax
import pytest

import jaxem
from jaxem.core import archive
from jaxem.engine import checkpoint, programs
from jaxem.engine.pool import Pool
from tests import hard_inputs as hard
from tests import processes

pytestmark = pytest.mark.xdist_group("checkpoint")

MODEL = jaxem.GaussianMixture(6, "diag")
X = hard.structureless().x


def fit_to(path=None, x=X, model=MODEL, **options):
    return jaxem.fit(model, x, checkpoint=path, **{"restarts": 200} | options)


@functools.cache
def unbroken():
    return fit_to()


def assert_identical(fit, plain):
    for a, b in zip(*(jax.tree.leaves(f.restarts.outcomes) for f in (fit, plain)), strict=True):
        np.testing.assert_array_equal(a, b)
    np.testing.assert_array_equal(fit.restarts.traces.values, plain.restarts.traces.values)
    assert repr(fit) == repr(plain)


def write_at_every_segment(patch):
    patch(checkpoint, "INTERVAL_SECONDS", 0)
    patch(checkpoint, "MAX_SHARE", np.inf)


def test_a_fit_that_is_interrupted_again_and_again_ends_the_same(tmp_path, monkeypatch):
    plain, segment, calls = unbroken(), Pool.segment, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) % 9 == 0:
            raise KeyboardInterrupt
        return segment(*arguments)

    write_at_every_segment(monkeypatch.setattr)
    monkeypatch.setattr(Pool, "segment", interrupted)
    for attempt in range(20):
        try:
            fit = fit_to(tmp_path / "fit")
            break
        except KeyboardInterrupt:
            assert attempt < 19
    assert attempt > 0
    assert_identical(fit, plain)

    monkeypatch.setattr(programs, "segment", None)
    assert_identical(fit_to(tmp_path / "fit"), plain)


def until_killed(path):
    write_at_every_segment(setattr)
    fit_to(path)
    time.sleep(600)


def test_kill_9(tmp_path):
    path = tmp_path / "fit"
    process = processes.start(until_killed, str(path))
    while process.poll() is None and not (path.exists() and path.stat().st_size > 400_000):
        time.sleep(0.002)
    assert process.poll() is None, process.stdout.read()
    process.kill()
    process.communicate()
    assert_identical(fit_to(path), unbroken())
    assert [file.name for file in tmp_path.iterdir()] == ["fit"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "fit"
    fit_to(path)
    return path.read_bytes()


def assert_refused(path, message, **options):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message) as caught:
        fit_to(path, **options)
    assert str(path) in str(caught.value)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.vstack([X[:-1], X[-1] + 1e-12])}, "other data"),
        ({"weights": np.r_[2, np.ones(399)]}, "other data"),
        ({"seed": 1}, "other settings"),
        ({"restarts": 201}, "other settings"),
        ({"tol": 1e-3}, "other settings"),
        ({"init": "rows"}, "other settings"),
        ({"fixed": {"weights": {0: 0.1}}}, "other model"),
        ({"model": jaxem.GaussianMixture(6, "spherical")}, "other model"),
    ],
)
def test_another_calls_checkpoint_is_refused(saved, tmp_path, options, message):
    (tmp_path / "fit").write_bytes(saved)
    assert_refused(tmp_path / "fit", message, **options)


def test_settings_inside_an_optimiser_are_seen(tmp_path, monkeypatch):
    def begin(rate):
        fit_to(tmp_path / "fit", algorithm=jaxem.GradientEM(optax.adam(rate)))

    monkeypatch.setattr(programs, "segment", None)
    for _ in range(2):
        with pytest.raises(TypeError, match="not callable"):
            begin(0.1)
    with pytest.raises(ValueError, match="other model, algorithm"):
        begin(0.2)


def test_damaged_foreign_and_newer_files_are_refused(saved, tmp_path):
    path, middle = tmp_path / "fit", len(saved) // 2
    flipped = saved[:middle] + bytes([saved[middle] ^ 1]) + saved[middle + 1 :]
    for content in (saved[:middle], flipped, b"", b"a,b\n1,2\n"):
        path.write_bytes(content)
        assert_refused(path, "damaged, or is not a jaxem checkpoint")
    archive.write(path, "checkpoint", checkpoint.VERSION + 1, {}, [])
    assert_refused(path, "newer jaxem")
    with pytest.raises(FileNotFoundError, match="Cannot write the checkpoint"):
        fit_to(tmp_path / "absent" / "fit")


def test_a_search_resumes_to_the_same_end(tmp_path, monkeypatch):
    plain, segment, calls = fit_to(restarts=None), Pool.segment, itertools.count()

    def interrupted(pool, *arguments):
        among_moves = pool.restarts.max() >= plain.restarts.search.starts
        if among_moves and next(calls) == 3:
            raise KeyboardInterrupt
        return segment(pool, *arguments)

    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Pool, "segment", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit_to(tmp_path / "fit", restarts=None)
    assert_identical(fit_to(tmp_path / "fit", restarts=None), plain)
