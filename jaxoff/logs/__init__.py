"""Reads logged episodes and policies: files, tables, datasets, rollouts and buffers."""

from jaxoff.data.counts import empty_counts
from jaxoff.data.rollouts import count_rollout
from jaxoff.logs.adapters import from_arrays, from_flashbax, from_minari, from_rollout
from jaxoff.logs.log import Log
from jaxoff.logs.policies import Policy, read_policies
from jaxoff.logs.reading import read

__all__ = [
    "Log",
    "Policy",
    "count_rollout",
    "empty_counts",
    "from_arrays",
    "from_flashbax",
    "from_minari",
    "from_rollout",
    "read",
    "read_policies",
]
