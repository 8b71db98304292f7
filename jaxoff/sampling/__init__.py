"""Exact samplers of episodes and of their counts.

`sample_counts` picks among these three by their expected cost. Pass one as `sampler=` to
overrule it. `observe` hides part of the state in what they draw.
"""

from jaxoff.sampling.crowd import move_crowd
from jaxoff.sampling.elimination import eliminate_states
from jaxoff.sampling.observation import observe
from jaxoff.sampling.walking import walk

__all__ = ["eliminate_states", "move_crowd", "observe", "walk"]
