"""Spreads a batch over this process's devices, and gathers results from other processes."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import chex
import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxoff.runtime.batching import mapped_in_tiles
from jaxoff.runtime.kernels import local_devices, on_cpu

T = TypeVar("T")
_SMALL = 2**14  # Smaller arrays are quicker to pass with each call than to keep on a CPU.


def _mesh() -> Mesh:
    return Mesh(np.array(local_devices()), ("batch",), axis_types=(AxisType.Auto,))


def spread(function: Callable[..., T], shared: Any, *batched: Any, tile: int = sys.maxsize) -> T:
    """Map `function(shared, *item)` over a batch, of which each local device takes a part.

    With `shard_map`, each device's loops end on their own and nothing is communicated. A CPU
    takes `tile` items at a time.
    """
    # A loop over tiles would clamp its slices of a shorter array without any error.
    chex.assert_tree_shape_prefix(batched, jax.tree.leaves(batched)[0].shape[:1])
    mapped: Callable[..., T] = functools.partial(mapped_in_tiles, function, tile)
    if len(local_devices()) > 1:
        part = PartitionSpec("batch")
        specs = (PartitionSpec(), *[part] * len(batched))
        mapped = jax.shard_map(
            mapped, mesh=_mesh(), in_specs=specs, out_specs=part, check_vma=False
        )
    return mapped(shared, *batched)


def replicated(tree: T) -> T:
    """Copy arrays to every local device, once. On a CPU, small ones stay as they are."""
    where = NamedSharding(_mesh(), PartitionSpec()) if len(local_devices()) > 1 else None
    if not on_cpu():
        return jax.device_put(tree, where)
    return jax.tree.map(lambda x: jax.device_put(x, where) if np.size(x) > _SMALL else x, tree)


def from_all_processes(tree: T) -> T:
    """Join every process's arrays along axis 0, in the order of the processes."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    with jax.enable_x64():
        return multihost_utils.process_allgather(tree, tiled=True)


def processes_agree(number: int) -> bool:
    """Tell whether every process passes the same number. All must call it."""
    return len(set(from_all_processes(np.array([number])))) == 1
