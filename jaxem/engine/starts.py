"""Where restarts begin. Restart i depends on the seed and on i alone."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxem.core import checks
from jaxem.core.chunks import Rows, n_rows, round_up
from jaxem.core.compiling import program
from jaxem.core.data import Dataset
from jaxem.core.leaves import overlay, read_params
from jaxem.core.model import Model, Params
from jaxem.core.numerics import tree_take
from jaxem.engine import plan
from jaxem.engine.devices import Device, in_parallel

# The working memory, in floats, and the most restarts, of one batch of starts.
BATCH_FLOATS, MAX_BATCH = 1 << 21, 32
GIVEN = "given"


def seed_words(seed: Any) -> np.ndarray:
    """An int or a JAX key as the two words of a key. For an int, those of `jax.random.key`."""
    if isinstance(seed, numbers.Integral):
        return np.array(divmod(int(seed) % (1 << 64), 1 << 32), np.uint32)
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    if getattr(seed, "dtype", None) != np.uint32 or np.shape(seed) not in ((2,), (4,)):
        raise ValueError(f"seed must be an int or one JAX key, not {seed!r}.")
    return np.array(seed)[-2:]


def key_for(words: Array, number: Array) -> Array:
    """The key of restart, or chunk, `number`."""
    return jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), number)


@program()
def _draw(
    model: Model, rows: Rows, words: Array, numbers: Array, strategies: Array, given: Params
) -> Params:
    rows = rows._replace(x=model.encode(rows.x))

    def one(number: Array, strategy: Array, given: Params) -> Params:
        return model.hold(model.start(key_for(words, number), rows, strategy, given), given)

    return jax.vmap(one)(numbers, strategies, given)


def hold_fixed(model: Model, fixed: Any) -> tuple[Model, Params]:
    """The bound model with `fixed` in it, and those values in the data's units."""
    if fixed is None or (isinstance(fixed, Mapping) and not fixed):
        return model, None
    values = read_params(model, fixed, "fixed")
    working = model.to_working_units(values)
    pairs = zip(jax.tree.leaves(values), jax.tree.leaves(working), strict=True)
    if any((np.isnan(a) != np.isnan(b)).any() for a, b in pairs):
        raise ValueError(
            "fixed holds only some entries of a parameter whose columns depend on each other; "
            "drop the dependent columns, or hold all its entries."
        )
    return model.replace(fixed=working), values


class Starts(NamedTuple):
    """The `init` and `seed` options, checked."""

    model: Model
    words: np.ndarray
    strategies: np.ndarray
    given: Params | None
    """Values in working units with a restart axis, NaN where there is none."""

    @classmethod
    def read(cls, model: Model, init: Any, seed: Any) -> "Starts":
        """Check the options against the bound model."""
        strategies, given = np.arange(len(model.strategies[: model.default_strategies])), None
        if isinstance(init, str):
            checks.one_of("init", init, model.strategies)
            strategies = np.array([model.strategies.index(init)])
        elif init is not None:
            given = model.to_working_units(read_params(model, init, "init", batched=True))
            given = overlay(given, model.fixed)
            model = model.replace(fixed=model.implied(given))
        return cls(model, seed_words(seed), strategies, given)

    @property
    def n_given(self) -> int:
        """How many starts `init` has values for."""
        return 0 if self.given is None else n_rows(self.given)

    def _given(self, numbers: np.ndarray) -> Params | None:
        """Given values are used in turn, as many times over as there are restarts."""
        if self.given is not None:
            return tree_take(self.given, numbers % n_rows(self.given))
        count = len(numbers)
        return jax.tree.map(lambda a: np.broadcast_to(a, (count, *a.shape)), self.model.fixed)

    def _strategies(self, numbers: np.ndarray) -> np.ndarray:
        turn = numbers if self.given is None else numbers // n_rows(self.given)
        return self.strategies[turn % len(self.strategies)].astype(np.int32)

    def names(self, numbers: np.ndarray) -> np.ndarray:
        """How each of these restarts starts."""
        if self.given is not None:
            return np.full(len(numbers), GIVEN, object)
        return np.array(self.model.strategies, object)[self._strategies(numbers)]

    def draw(self, data: Dataset, numbers: np.ndarray, workers: int, device: Device) -> Params:
        """The first parameters of these restarts."""
        leaves = jax.tree.leaves(self.given)
        if leaves and not any(np.isnan(leaf).any() for leaf in leaves):
            if self.model.fixed is None:
                return self._given(numbers)
            return jax.vmap(self.model.hold)(self._given(numbers))
        rows = jax.device_put(self.model.seed_rows(data), device)
        floats = self.model.k * len(rows.weights) + sum(a.size for a in jax.tree.leaves(rows))
        most = MAX_BATCH if self.model.batch_starts else 1
        room = max(BATCH_FLOATS, int(plan.machine_for(device).chunk_bytes / 8))
        size = min(round_up(len(numbers)), most, round_up(room // floats + 1) // 2 or 1)

        quick = data.small or self.model.light

        def batch(start: int) -> Params:
            some = np.resize(numbers[start : start + size], size).astype(np.uint32)
            arguments = self.words, some, self._strategies(some), self._given(some)
            return jax.device_get(_draw(self.model, rows, *arguments, quick=quick))

        shares = np.array_split(range(0, len(numbers), size), workers)
        done = in_parallel(lambda w: [batch(int(start)) for start in shares[w]], workers)
        batches = [one for share in done for one in share]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(numbers)], *batches)
