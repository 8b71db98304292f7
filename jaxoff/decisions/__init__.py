"""Kernels that choose a policy from counts. `jo.improve` also tests its choice on held-out data."""

from jaxoff.decisions.iteration import Choice
from jaxoff.decisions.proposal import Proposal, propose
from jaxoff.decisions.published import (
    baseline_bootstrapping,
    lower_bound_penalty,
    soft_baseline_bootstrapping,
)

__all__ = [
    "Choice",
    "Proposal",
    "baseline_bootstrapping",
    "lower_bound_penalty",
    "propose",
    "soft_baseline_bootstrapping",
]
