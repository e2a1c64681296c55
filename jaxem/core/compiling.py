"""`jax.jit` for the programs that jaxem itself launches, with options that suit them on a CPU."""

import functools
import math
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# At the highest level, LLVM unrolls a short loop before it can be vectorised.
SHORT_LOOPS = {"xla_backend_optimization_level": 2}
# Where host threads share out the work, XLA should not hand each small operation to its own too.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# These cut a compile to a half or less, but they slow down scatters.
QUICK_COMPILE = SHORT_LOOPS | {
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
}
# A program takes hundreds of memory mappings on a CPU. Linux limits them, and XLA then crashes.
MAPPINGS, MAX_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
MAPPINGS_SHARE = 0.7


@functools.cache
def _exists(name: str, value: Any) -> bool:
    """XLA's options come and go between releases."""
    try:
        jax.jit(lambda x: x, compiler_options={name: value}).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def _most_mappings() -> float:
    return MAPPINGS_SHARE * int(MAX_MAPPINGS.read_text()) if MAX_MAPPINGS.exists() else math.inf


def make_room() -> bool:
    """Drop all compiled programs if there are so many that the next might end the process."""
    full = _most_mappings() < math.inf and MAPPINGS.read_bytes().count(b"\n") > _most_mappings()
    if full:
        jax.clear_caches()
    return full


class Program:
    """A function that is jitted at its first use, and never from inside another jitted function.

    Its arguments are positional, and the model, where there is one, comes first.
    """

    shelf: ClassVar[Callable[["Program", bool, tuple], Any] | None] = None
    """Runs every program instead, where compiled ones are kept between processes."""

    def __init__(self, function: Callable, threaded: bool, jit_options: dict[str, Any]) -> None:
        self.function, self.threaded, self.jit_options = function, threaded, jit_options
        self.name = f"{function.__module__}.{function.__name__}"
        self._jitted: dict[tuple[bool, bool], Any] = {}
        self._grown = False

    def _jit(self, quick: bool, wide: bool) -> Any:
        wanted: dict[str, Any] = {}
        if jax.default_backend() == "cpu":
            wanted |= QUICK_COMPILE if quick else WIDE_VECTORS if wide else SHORT_LOOPS
            wanted |= ONE_THREAD if quick or not self.threaded else {}
        options = {name: value for name, value in wanted.items() if _exists(name, value)}

        @functools.wraps(self.function)
        def traced(*arguments: Any) -> Any:
            self._grown = True
            return self.function(*arguments)

        return jax.jit(traced, compiler_options=options, **self.jit_options)

    def jitted(self, quick: bool, arguments: tuple) -> Any:
        """The jitted function for a call. Threads that ask at once share it, and its compile."""
        kind = quick, quick or getattr(arguments[0], "wide_vectors", True)
        return self._jitted.get(kind) or self._jitted.setdefault(kind, self._jit(*kind))

    def separate(self, arguments: tuple) -> tuple[tuple, tuple]:
        """The arguments that are traced, and those that are static."""
        names = self.function.__code__.co_varnames
        static = np.isin(names[: len(arguments)], self.jit_options.get("static_argnames", []))
        return tuple(compress(arguments, ~static)), tuple(compress(arguments, static))

    def compile(self, quick: bool, arguments: tuple) -> jax.stages.Compiled:
        """The program for such arguments, to be called with the traced ones."""
        return self.jitted(quick, arguments).lower(*arguments).compile()

    def __call__(self, *arguments: Any, quick: bool = False) -> Any:
        """Run it. `quick` says that a quicker compile is worth more than faster loops."""
        if Program.shelf is not None:
            return Program.shelf(self, quick, arguments)
        result = self.jitted(quick, arguments)(*arguments)
        if self._grown:
            self._grown = False
            make_room()
        return result


def program(*, threaded: bool = False, **jit_options: Any) -> Callable[[Callable], Program]:
    """A decorator. `threaded` is for programs that run while the host's threads are idle."""
    return lambda function: Program(function, threaded, jit_options)
