"""Ready-made models."""

from jaxoff.envs.benchmarks import graph, model_fail, model_win, noisy
from jaxoff.envs.published import from_gymnasium, icu_sepsis, icu_sepsis_expert
from jaxoff.envs.random import garnet, random_goal
from jaxoff.envs.synthetic import chain, figure_one, gridworld, riverswim

__all__ = [
    "chain",
    "figure_one",
    "from_gymnasium",
    "garnet",
    "graph",
    "gridworld",
    "icu_sepsis",
    "icu_sepsis_expert",
    "model_fail",
    "model_win",
    "noisy",
    "random_goal",
    "riverswim",
]
