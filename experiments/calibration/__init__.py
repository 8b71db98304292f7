"""Measures the intervals of `jo.evaluate` and the advice of `jo.improve` on random problems.

    python -m experiments.calibration [--set develop|report] [--quick] [FAMILY ...]

Tune on the develop set, and quote the report set. To look at one of their logs:

    found = problem(settings("develop")[0])
    jo.intervals.delta_method(found.draw(0), found.target, found.mdp.discount, **found.options)
"""

from experiments.calibration.families import settings
from experiments.calibration.problems import Problem, Setting, problem

__all__ = ["Problem", "Setting", "problem", "settings"]
