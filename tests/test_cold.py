"""How much a small fit compiles, and what many fits leave behind."""

import collections
import gc
import logging
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxem
from jaxem.core import compiling

rng = np.random.default_rng(0)


def table(n):
    return rng.normal(size=(n, 7)) * rng.uniform(1, 100) + 400 * rng.integers(2, size=(n, 1))


@pytest.fixture
def compiled(caplog):
    def compiled(x, **options):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "jax._src.interpreters.pxla"):
            jaxem.fit(jaxem.GaussianMixture(2, "spherical"), x, **options)
        return collections.Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))

    return compiled


def test_a_default_fit_compiles_three_programs_and_a_similar_table_none(compiled):
    assert compiled(table(300)) == {"_draw": 1, "segment": 1, "_move": 1}
    assert compiled(table(217).astype("float32"), seed=5, tol=1e-3, max_iter=500) == {}


@pytest.mark.thorough
def test_a_race_on_a_sample_compiles_one_loop(compiled):
    counts = compiled(table(100_000))
    assert counts["_draw"] == counts["_move"] == 1
    assert counts["segment"] + counts["close_pass"] <= 4  # And up to three on all rows.


def test_many_fits_leave_nothing_behind():
    def objects_after(fits):
        for _ in range(fits):
            x = table(100)
            jaxem.fit(jaxem.GaussianMixture(2, "spherical"), x, restarts=32).predict(x)
        gc.collect()
        return np.array([len(gc.get_objects()), len(jax.live_arrays())])

    before = objects_after(3)
    assert (objects_after(30) - before < [30, 1]).all()


MANY_PROGRAMS = """
import jax, numpy as np
from jaxem.core import compiling
count = lambda: compiling.MAPPINGS.read_bytes().count(b"\\n")
total = compiling.program()(lambda x: jax.numpy.sin(x).sum())
total(np.ones(1))
first, counts = count(), []
compiling._most_mappings = lambda: first + 100
for n in range(2, 50):
    total(np.ones(n))
    counts.append(count() - first)
print(max(counts), min(np.diff(counts)))
"""


@pytest.mark.skipif(not compiling.MAX_MAPPINGS.exists(), reason="only Linux limits mappings")
def test_programs_are_dropped_before_their_mappings_run_out():
    most, change = map(int, subprocess.check_output([sys.executable, "-c", MANY_PROGRAMS]).split())
    assert change < -20
    assert most < 150
