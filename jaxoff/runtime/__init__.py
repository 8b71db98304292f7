"""Helpers for working with JAX, which know nothing about decision processes.

The ones that most modules use can be imported from here.
"""

from jaxoff.runtime.arrays import (
    Array,
    ArrayLike,
    Reduction,
    anywhere,
    as_array,
    bisect,
    cast,
    concrete,
    divide,
    fetched,
    fresh,
    lookup,
    namespace,
    possible,
    pytree,
    run_heads,
    run_starts,
    scatter,
    sort_order,
    stable_order,
)
from jaxoff.runtime.kernels import kernel, local_devices, on_cpu, promoting, workflow_settings
from jaxoff.runtime.pool import Job, in_parallel, inheriting, num_cores, threads

__all__ = [
    "Array",
    "ArrayLike",
    "Job",
    "Reduction",
    "anywhere",
    "as_array",
    "bisect",
    "cast",
    "concrete",
    "divide",
    "fetched",
    "fresh",
    "in_parallel",
    "inheriting",
    "kernel",
    "local_devices",
    "lookup",
    "namespace",
    "num_cores",
    "on_cpu",
    "possible",
    "promoting",
    "pytree",
    "run_heads",
    "run_starts",
    "scatter",
    "sort_order",
    "stable_order",
    "threads",
    "workflow_settings",
]
