"""Where a fit runs, and how sums from several devices and hosts become one."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxem.core.numerics import double_precision

T = TypeVar("T")
Device = Any

AXIS = "rows"
# Threads are made as needed. Workers start workers of their own, so none may wait in a queue.
MAX_THREADS = 4096


@functools.cache
def threads() -> ThreadPoolExecutor:
    """The library's host threads."""
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="jaxem")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Start `work` on another thread, under the library's arithmetic."""
    return threads().submit(double_precision()(work))


def in_parallel(work: Callable[[int], T], count: int) -> list[T]:
    """`work(0)` to `work(count - 1)`, at once. XLA's own threads do little for small chunks."""
    others = [in_background(functools.partial(work, worker)) for worker in range(1, count)]
    with double_precision():
        return [work(0), *(future.result() for future in others)]


def choose(devices: Any) -> tuple[Device, ...]:
    """The `devices` option, checked. By default, all of JAX's, on every host."""
    devices = jax.default_device.value if devices is None else devices
    if devices is None or devices in ("cpu", "gpu"):
        try:
            return tuple(jax.devices(devices))
        except RuntimeError:
            raise ValueError(
                f'devices is {devices!r}, but JAX finds none; for a GPU, install the "cuda12" or '
                '"cuda13" extra.'
            ) from None
    chosen = tuple(devices) if isinstance(devices, list | tuple) else (devices,)
    if not (chosen and all(isinstance(device, jax.Device) for device in chosen)):
        raise ValueError(f'devices must be "cpu", "gpu" or JAX devices, not {devices!r}.')
    if len({device.platform for device in chosen}) > 1:
        raise ValueError(f"devices must be all of one kind, not {devices!r}.")
    if {d.process_index for d in chosen} not in ({jax.process_index()}, _processes()):
        raise ValueError("devices must be this process's own, or include some of every process.")
    return tuple(dict.fromkeys(chosen))


def _processes() -> set[int]:
    return set(range(jax.process_count()))


def local(devices: tuple[Device, ...]) -> tuple[Device, ...]:
    """Those that belong to this process."""
    return tuple(device for device in devices if device.process_index == jax.process_index())


def span_hosts(devices: tuple[Device, ...]) -> bool:
    """Whether other processes take part."""
    return local(devices) != devices


def describe(devices: tuple[Device, ...]) -> str:
    """Such as "8 x NVIDIA H100 in 2 processes"."""
    count = f"{len(devices)} x " * (len(devices) > 1)
    return (
        count + devices[0].device_kind + f" in {len(_processes())} processes" * span_hosts(devices)
    )


@jax.jit
def _flatten(shares: list[PyTree]) -> Array:
    return sum(ravel_pytree(share)[0] for share in shares)[None]  # type: ignore[index]


@jax.jit
def _unflatten(vector: Array, like: PyTree) -> PyTree:
    return ravel_pytree(like)[1](vector[0])


@functools.partial(jax.jit, static_argnames="mesh")
def all_reduce(vectors: Array, mesh: Mesh) -> Array:
    """The sum of one vector from each device, on every device: a step's only exchange."""
    add = functools.partial(jax.lax.psum, axis_name=AXIS)
    return jax.shard_map(add, mesh=mesh, in_specs=PartitionSpec(AXIS), out_specs=PartitionSpec())(
        vectors
    )


def add_across(shares: list[PyTree], homes: list[Device], devices: tuple[Device, ...]) -> PyTree:
    """The total of every process's shares, which are on `homes`, on the first of those."""
    own = {d: [s for s, home in zip(shares, homes, strict=True) if home == d] for d in homes}
    vectors = [_flatten(group) for group in own.values()]
    mesh = Mesh(devices, (AXIS,))
    stacked = jax.make_array_from_single_device_arrays(
        (len(devices), vectors[0].size), NamedSharding(mesh, PartitionSpec(AXIS)), vectors
    )
    copies = {shard.device: shard.data for shard in all_reduce(stacked, mesh).addressable_shards}
    return _unflatten(copies[homes[0]], shares[0])
