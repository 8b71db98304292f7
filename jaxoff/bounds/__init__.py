"""The results of Karabag and Topcu (2023), with explicit constants. See docs/paper.md."""

from jaxoff.bounds.estimators import (
    favored_crossover,
    favored_mse,
    favored_mse_bound,
    favored_threshold,
    figure_one_mean,
)
from jaxoff.bounds.from_data import certified_accuracy, occupancy_lower_bound, plug_in_accuracy
from jaxoff.bounds.lemmas import (
    episodes_for_samples,
    episodes_for_visits,
    required_samples,
    simulation_bound,
    value_error_bound,
    visits_for_samples,
)
from jaxoff.bounds.sample_sizes import Requirement, needed_pairs
from jaxoff.bounds.theorem import accuracy, required_episodes, requirement
from jaxoff.robust.confidence import l1_radius

__all__ = [
    "Requirement",
    "accuracy",
    "certified_accuracy",
    "episodes_for_samples",
    "episodes_for_visits",
    "favored_crossover",
    "favored_mse",
    "favored_mse_bound",
    "favored_threshold",
    "figure_one_mean",
    "l1_radius",
    "needed_pairs",
    "occupancy_lower_bound",
    "plug_in_accuracy",
    "required_episodes",
    "required_samples",
    "requirement",
    "simulation_bound",
    "value_error_bound",
    "visits_for_samples",
]
