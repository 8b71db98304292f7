"""Reads logged episodes and policies: files, tables, datasets, rollouts and buffers."""

from jaxoff.data.counts import empty_counts
from jaxoff.data.rollouts import count_rollout
from jaxoff.logs.adapters import from_arrays, from_flashbax, from_rollout
from jaxoff.logs.conditions import Rule
from jaxoff.logs.deciding import decide
from jaxoff.logs.log import Log
from jaxoff.logs.minari import from_minari
from jaxoff.logs.parts import binned, previous, step_number
from jaxoff.logs.policies import Policy, read_policies
from jaxoff.logs.reading import read
from jaxoff.logs.rules import always, per_row, shift
from jaxoff.logs.wide import from_wide

__all__ = [
    "Log",
    "Policy",
    "Rule",
    "always",
    "binned",
    "count_rollout",
    "decide",
    "empty_counts",
    "from_arrays",
    "from_flashbax",
    "from_minari",
    "from_rollout",
    "from_wide",
    "per_row",
    "previous",
    "read",
    "read_policies",
    "shift",
    "step_number",
]
