"""Reads the arguments that the bounds share, and keeps concrete ones in float64."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from jaxoff.data.arrays import Array, ArrayLike, concrete, namespace
from jaxoff.data.checks import number
from jaxoff.estimators.projection import projected
from jaxoff.estimators.rows import Estimator, sample_mean

Constants = Literal["tight", "paper"]
T = TypeVar("T")


def check_estimator(estimator: Estimator) -> None:
    """Raise unless the bounds are proved for this estimator."""
    if estimator not in (sample_mean, projected):
        raise ValueError("the bounds hold for jo.estimators.sample_mean and projected only")


def amount(name: str, x: ArrayLike) -> Array:
    """Read finite numbers that are not negative."""
    return number(name, x, 0, np.inf, "[)")


def log_inverse(delta: ArrayLike) -> Array:
    """Read a failure probability, and return ln(1 / delta)."""
    delta = number("delta", delta, 0, 1, "()")
    return -namespace(delta).log(delta)


def over(numerator: Array, denominator: Array) -> Array:
    """Divide; x / 0 is infinite, with a finite gradient."""
    xp, zero = namespace(numerator, denominator), denominator == 0
    return xp.where(zero, np.inf, numerator / xp.where(zero, 1, denominator))[()]


def in_float64(function: Callable[..., T], *args: Any) -> T:
    """Call a kernel: on concrete arguments at once and with x64 on, returning NumPy values."""
    if not concrete(args):
        return function(*args)
    # Leaving any enclosing trace keeps float64 out of a caller's float32 program.
    with jax.core.eval_context(), jax.enable_x64():
        return jax.tree.map(lambda x: np.asarray(x)[()], function(*args))
