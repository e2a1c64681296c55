"""No peer can end or hold up the GPU command, and only one that is right counts."""

import math
import os
import time

from benchmarks import suite_gpu


def contender(seconds, objective):
    return lambda steps: time.sleep(seconds * steps) or objective


def ours(shape, restarts):
    return contender(0.005, 1.0)


def right(shape):
    return contender(0.02, 1.0)


def fast_but_wrong(shape):
    return contender(0, 1.1)


def out_of_memory(shape):
    raise MemoryError("too large")


def crashes(shape):
    os._exit(1)


def hangs(shape):
    time.sleep(600)


def test_peers_that_fail_are_recorded(monkeypatch):
    peers = {f.__name__: f for f in (out_of_memory, crashes, fast_but_wrong, right)}
    contest = suite_gpu.CONTESTS["kmeans"]._replace(ours=ours, peers=peers, steps=(1, 3))
    monkeypatch.setitem(suite_gpu.CONTESTS, "kmeans", contest)
    *others, counted, last = suite_gpu._contest("kmeans", True, math.inf)
    notes = [row["note"].split(":")[0] for row in others]
    assert notes == ["MemoryError", "died", "not counted"]
    assert last["ok"]
    assert last["ratio"] == counted["ms a step"] / last["ms a step"]


def test_a_deadline_ends_a_peer_that_hangs():
    deadline = time.monotonic() + 1
    errors = [suite_gpu._alone(hangs, (None,), [1, 2], deadline).error for _ in range(2)]
    assert errors == ["timed out", "no time left"]
