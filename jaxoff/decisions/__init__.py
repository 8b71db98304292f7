"""Kernels that choose a policy from counts. `jo.improve` also tests its choice on held-out data."""

from jaxoff.decisions.bootstrapping import baseline_bootstrapping
from jaxoff.decisions.iteration import Choice
from jaxoff.decisions.penalty import lower_bound_penalty
from jaxoff.decisions.proposal import Proposal, propose

__all__ = [
    "Choice",
    "Proposal",
    "baseline_bootstrapping",
    "lower_bound_penalty",
    "propose",
]
