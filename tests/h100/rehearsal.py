"""`fit` on a pretended H100: every program that it launches is recorded, and none is run."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxem
from jaxem.core import chunks
from jaxem.core.compiling import Program
from jaxem.core.data import Dataset
from jaxem.core.numerics import double_precision
from jaxem.engine import devices, feed, plan
from jaxem.engine.loop import State, Status
from tests.h100 import hlo, target


class Table:
    """Any number of float32 rows, in no memory. Only a short slice has rows that differ."""

    def __init__(self, n, d, missing=0.0):
        rng = np.random.default_rng(0)
        self.shape, self.rows = (n, d), rng.standard_normal((1 << 16, d), np.float32)
        self.rows[rng.random(len(self.rows)) < missing, 0] = np.nan
        self.chunks = (1, d)

    def __getitem__(self, rows):
        start, stop, _ = rows.indices(self.shape[0])
        if stop - start > len(self.rows) and not np.isnan(self.rows).any():
            return np.broadcast_to(self.rows[0], (stop - start, self.shape[1]))
        return self.rows.take(np.arange(start, stop), axis=0, mode="wrap")


@contextlib.contextmanager
def _as_gpu():
    with mock.patch("jax.default_backend", return_value="gpu"), double_precision():
        yield


@dataclasses.dataclass(eq=False)
class Launch:
    """A program, and the shapes that it was called with."""

    program: Program
    arguments: dict[str, Any]

    @property
    def name(self):
        return self.program.function.__name__

    @property
    def precision(self):
        return self.arguments.get("precision")

    @functools.cached_property
    def traced(self):
        static = self.program.jit_options.get("static_argnames", ())
        values = [v if name in static else target.on_card(v) for name, v in self.arguments.items()]
        with _as_gpu():
            return self.program._jit(quick=False, wide=True).trace(*values)

    @functools.cached_property
    def lowered(self):
        with _as_gpu():
            return self.traced.lower()

    @functools.cached_property
    def compiled(self):
        return self.lowered.compile()

    @property
    def blocks(self):
        return self.arguments.get("blocks") or [self.arguments.get("block")]

    @functools.cached_property
    def module(self):
        return hlo.Module(self.compiled.as_text())

    def __str__(self):
        return f"{self.name} {self.precision or ''}"


class _Enough(Exception):
    pass


@dataclasses.dataclass
class Rehearsal:
    """What a fit would do in one step at each of its precisions."""

    launches: dict[Any, Launch] = dataclasses.field(default_factory=dict)
    """One for each program that would be compiled."""
    events: list[str] = dataclasses.field(default_factory=list)
    """The names of the programs launched, and "transfer" for a block of rows, in order."""
    blocks: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    """(block, device) for each transfer of rows before the first step."""
    exchanged: list[Any] = dataclasses.field(default_factory=list)
    """The shape of the operand of each all-reduce."""

    def _launch(self, program, *arguments, quick=False):
        named = inspect.signature(program.function).bind(*arguments).arguments
        leaves, structure = jax.tree.flatten(arguments)
        key = program, structure, named.get("precision"), tuple(map(np.shape, leaves))
        launch = self.launches.setdefault(key, Launch(program, dict(named)))
        self.events.append(launch.name)
        if "sums" in named:
            return named["sums"]
        if "limits" in named and np.isinf(named["limits"].max_error):
            raise _Enough

        def invent(part):
            if not isinstance(part, State):
                return np.ones(part.shape, part.dtype)
            # A step finds every restart in need of the next precision.
            state, status = jax.tree.map(invent, tuple(part)), Status.RUNNING
            status = Status.IMPRECISE if "limits" in named else status
            state[0].status[:] = status.code
            return State(*state)

        result = jax.tree.map(invent, launch.traced.out_info, is_leaf=lambda v: type(v) is State)
        homes = [leaf.device for leaf in leaves if isinstance(leaf, jax.Array)]
        return _device_put(result, *homes[:1])

    def _device_put(self, tree, device=None):
        if not isinstance(tree, chunks.Block):
            return _device_put(tree, device)
        if "segment" not in self.events and "open_pass" not in self.events:
            self.blocks.append((tree, device))
        self.events.append("transfer")
        return tree

    def _all_reduce(self, vectors, mesh):
        self.events.append("all_reduce")
        self.exchanged.append(jax.ShapeDtypeStruct(vectors.shape, vectors.dtype))
        return _all_reduce(vectors, mesh)


_device_put, _all_reduce, _scan = jax.device_put, devices.all_reduce, Dataset.scan


def _shapes_of_chunks(rows, size, capacity):
    return jax.eval_shape(lambda rows: chunks.chunk(rows, size, capacity), rows)


def rehearse(model, x, cards=1, memory=target.USABLE_MEMORY, **options):
    """Take `fit` as far as its first step in its last precision."""
    record = Rehearsal()
    with (
        mock.patch.object(plan, "machine_for", return_value=plan.accelerator(memory, True)),
        mock.patch.object(Program, "__call__", lambda *a, **k: record._launch(*a, **k)),
        mock.patch.object(Dataset, "scan", lambda data: itertools.islice(_scan(data), 1)),
        mock.patch.object(feed, "chunk", _shapes_of_chunks),
        mock.patch.object(devices, "all_reduce", record._all_reduce),
        mock.patch("jax.device_put", record._device_put),
        _as_gpu(),
        contextlib.suppress(_Enough),
    ):
        jaxem.fit(model, x, devices=jax.devices()[:cards], **options)
    return record
