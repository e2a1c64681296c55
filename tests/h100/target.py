"""An H100 that JAX can compile for, but not run on."""

import functools

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxem.engine.devices import AXIS

MEMORY = 84_929_347_584
# By default JAX takes three quarters of a card.
USABLE_MEMORY = 0.75 * MEMORY

# XLA's GpuTargetConfigProto for the SXM card.
_CARD = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
}
_CONFIG = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 7 }}
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _CARD.items())} }}
"""


@functools.cache
def mesh(cards=1):
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_CONFIG, topology=f"1x1x{cards}"
    )
    return Mesh(np.array(topology.devices), (AXIS,))


def on_card(tree):
    """The shapes of a tree's arrays, as if they were on one card."""
    sharding = NamedSharding(mesh(), PartitionSpec())

    def shape(leaf):
        like = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(
            like.shape, like.dtype, sharding=sharding, weak_type=like.weak_type
        )

    return jax.tree.map(shape, tree)
