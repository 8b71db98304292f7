"""Worst and best cases over a set of models: one solver, and the sets that it takes."""

from jaxoff.robust.confidence import confidence_set
from jaxoff.robust.interval_sets import interval_set
from jaxoff.robust.iteration import Bound, evaluate, solve
from jaxoff.robust.kl import kl_ball
from jaxoff.robust.l1 import l1_ball
from jaxoff.robust.sets import UncertaintySet
from jaxoff.robust.weighted_l1 import weighted_l1_ball

__all__ = [
    "Bound",
    "UncertaintySet",
    "confidence_set",
    "evaluate",
    "interval_set",
    "kl_ball",
    "l1_ball",
    "solve",
    "weighted_l1_ball",
]
