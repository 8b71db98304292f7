"""Lemmas 2 to 5: from a value's accuracy to that of transition rows, to samples, to episodes.

Each function broadcasts over its arguments. Rewards lie in [0, 1], and H is 1 / (1 - discount).
A sample of a pair is a step that shows its outcome, which a discount stop does not.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.checks import number, one_of
from jaxoff.estimators.transitions import Estimator, projected, sample_mean
from jaxoff.robust.confidence import log_subsets
from jaxoff.runtime import Array, ArrayLike, concrete, namespace, promoting

Constants = Literal["tight", "paper"]
T = TypeVar("T")


@promoting
def simulation_bound(
    occupancy: ArrayLike, row_error: ArrayLike, discount: ArrayLike
) -> Float[Array, ""]:
    """Bound a value's error by discount x H / 2 x the sum of occupancy x L1 error over the pairs.

    This is the step behind Lemma 2. The [S, A] occupancy may be that of either model, so with an
    estimated one and `l1_radius` it certifies an estimate from data alone.

    >>> print(jo.bounds.simulation_bound([[1.5], [0.5]], [[0.1], [0.2]], 0.5))
    0.125
    """
    occupancy, discount = amount("occupancy", occupancy), number("discount", discount, 0, 1, "[)")
    error = checks.numeric("row_error", amount("row_error", row_error), (), occupancy.shape)
    return discount / (1 - discount) / 2 * (occupancy * error.clip(max=2)).sum()


@promoting
def value_error_bound(
    alpha: ArrayLike,
    beta: ArrayLike,
    num_pairs: ArrayLike,
    discount: ArrayLike,
    *,
    constants: Constants = "tight",
) -> Array:
    """Lemma 2: bound the value's error if discount x each row's L1 error <= alpha / x^beta.

    With x the target's occupancy, the paper's bound is alpha x pairs^beta x H^(2 - beta). The
    tight one is half of it, and cannot be improved at beta = 0.

    >>> print(f"{jo.bounds.value_error_bound(0.01, 0, 10, 0.9):.2f}")
    0.50
    """
    one_of("constants", constants, "tight", "paper")
    alpha, beta = amount("alpha", alpha), number("beta", beta, 0, 1)
    length = 1 / (1 - number("discount", discount, 0, 1, "[)"))
    printed = alpha * amount("num_pairs", num_pairs) ** beta * length ** (2 - beta)
    return printed / 2 if constants == "tight" else printed


@promoting
def required_samples(
    row_error: ArrayLike,
    num_outcomes: ArrayLike,
    delta: ArrayLike,
    *,
    constants: Constants | Literal["printed"] = "tight",
    estimator: Estimator = sample_mean,
    discount: ArrayLike = None,
) -> Array:
    """Lemma 3: return k such that P(a pair has k samples or more, and L1 error > e) <= delta.

    With K outcomes, "tight" is 2 ln((2^K - 2) / delta) / e^2. The projected estimator needs
    `discount`, as it has one outcome more and discount x e in place of e. "printed" is
    40 K ln(1 / e) ln(5 / (3 delta)) / e^2, which is false for e near 1 or above. "paper" is the
    larger of the two.

    >>> print(f"{jo.bounds.required_samples(0.1, 5, 0.05):.1f}")
    1279.4
    """
    one_of("constants", constants, "tight", "paper", "printed")
    check_estimator(estimator)
    error, level = number("row_error", row_error, 0, np.inf, "()"), log_inverse(delta)
    size = number("num_outcomes", num_outcomes, 1, np.inf, "[)")
    xp = namespace(error, size, level, discount)
    printed = -40 * size * xp.log(error) * (level + float(np.log(5 / 3))) / error**2
    if constants == "printed":
        return printed
    drawn = size
    if estimator is projected:
        if discount is None:
            raise ValueError("the projected estimator's sample size depends on the discount")
        drawn, error = size + 1, error * number("discount", discount, 0, 1, "(]")
    valid = 2 * (log_subsets(drawn) + level) / error**2 * (size > 1)
    return valid if constants == "tight" else xp.maximum(valid, printed)


@promoting
def episodes_for_visits(
    num_visiting: ArrayLike, visit_probability: ArrayLike, discount: ArrayLike, delta: ArrayLike
) -> Array:
    """Lemma 4: among 6 max(N', ln(1 / delta)) / (discount x rho) episodes, N' sample a pair.

    It fails with probability at most delta. `jo.visits` gives rho.

    >>> print(jo.bounds.episodes_for_visits(10, 0.5, 0.5, 0.05))
    240.0
    """
    wanted, level = amount("num_visiting", num_visiting), log_inverse(delta)
    rho = number("visit_probability", visit_probability, 0, 1)
    chance = number("discount", discount, 0, 1) * rho
    return over(6 * namespace(wanted, level).maximum(wanted, level), chance)


@promoting
def visits_for_samples(
    num_samples: ArrayLike, return_probability: ArrayLike, delta: ArrayLike
) -> Array:
    """Lemma 5: max(8 k (1 - lambda), ln(1 / delta)) episodes that sample a pair give k samples.

    It fails with probability at most delta. `jo.visits` gives lambda.

    >>> print(jo.bounds.visits_for_samples(100, 0.75, 0.05))
    200.0
    """
    wanted, level = amount("num_samples", num_samples), log_inverse(delta)
    again = number("return_probability", return_probability, 0, 1, "[)")
    return namespace(wanted, again, level).maximum(8 * wanted * (1 - again), level)


@promoting
def episodes_for_samples(
    num_samples: ArrayLike,
    occupancy: ArrayLike,
    return_probability: ArrayLike,
    discount: ArrayLike,
    delta: ArrayLike,
) -> Array:
    """Lemmas 4 and 5 in one step: the episodes that give k samples with probability 1 - delta.

    With b = ln(1 / delta) (1 + lambda) / (1 - lambda) it is (k + b + sqrt(b (b + 2k))) /
    (discount x occupancy), which for large k is 48 times less than the two lemmas ask for.

    >>> print(f"{jo.bounds.episodes_for_samples(1000, 2.0, 0.5, 0.9, 0.05):.0f}")
    635
    """
    wanted = amount("num_samples", num_samples)
    again = number("return_probability", return_probability, 0, 1, "[)")
    spread = log_inverse(delta) * (1 + again) / (1 - again)
    rate = number("discount", discount, 0, 1) * amount("occupancy", occupancy)
    return over(wanted + spread + (spread * (spread + 2 * wanted)) ** 0.5, rate)


def check_estimator(estimator: Estimator) -> None:
    """Raise unless the bounds are proved for this estimator."""
    if estimator not in (sample_mean, projected):
        raise ValueError("the bounds hold for jo.estimators.sample_mean and projected only")


def amount(name: str, x: ArrayLike) -> Array:
    """Check that numbers are finite and not negative."""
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
    """Call a compiled function. Concrete arguments are run at once in float64, giving NumPy."""
    if not concrete(args):
        return function(*args)
    # Leaving any enclosing trace keeps float64 out of a caller's float32 program.
    with jax.core.eval_context(), jax.enable_x64():
        return jax.tree.map(lambda x: np.asarray(x)[()], function(*args))
