"""Ready-made models."""

from jaxoff.envs.published import from_gymnasium, icu_sepsis, icu_sepsis_expert
from jaxoff.envs.synthetic import chain, figure_one, garnet, gridworld, riverswim

__all__ = [
    "chain",
    "figure_one",
    "from_gymnasium",
    "garnet",
    "gridworld",
    "icu_sepsis",
    "icu_sepsis_expert",
    "riverswim",
]
