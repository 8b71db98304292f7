"""How a policy's value depends on its model, and what that says about estimating it."""

from jaxoff.derivatives.asymptotics import (
    Bias,
    asymptotic_bias,
    asymptotic_variance,
    variance_by_pair,
)
from jaxoff.derivatives.gradient import Sensitivity, TransitionGradient
from jaxoff.derivatives.hessian import hessian_product
from jaxoff.derivatives.search import Search, error_budget, worst_model

__all__ = [
    "Bias",
    "Search",
    "Sensitivity",
    "TransitionGradient",
    "asymptotic_bias",
    "asymptotic_variance",
    "error_budget",
    "hessian_product",
    "variance_by_pair",
    "worst_model",
]
