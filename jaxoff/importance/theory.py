"""How many episodes vanilla importance sampling needs in a known model.

As in the paper, the discount really stops episodes, and a return is the plain sum of the mean
rewards of the pairs used. l is an episode's log weight.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.mdp import MDP
from jaxoff.importance.weights import log_ratio
from jaxoff.runtime import Array, ArrayLike, bisect, promoting, pytree
from jaxoff.solvers.backup import next_values
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import computed, from_start
from jaxoff.solvers.linear.resolvent import Resolvent, resolvent
from jaxoff.solvers.reachability import reachable, surely_ends

MAX_GROWTH_STATES = 2048  # The rate takes one dense factorisation per bit.


@pytree
class Mismatch:
    """How far a target's episodes are from a behavior's.

    Every measure of the weights is infinite if the target can do what the behavior never does.

    Attributes:
        kl: The mean of l under the target, which is the KL divergence between the path laws.
        spread: The standard deviation of l under the target.
        max_log_ratio: c, the largest ln(target / behavior) in a state that the target reaches.
        weight_variance: The variance of an episode's weight under the behavior. It is infinite
            if `growth_rate` is at least 1, or if the dtype cannot hold it.
        variance: N times the variance of the vanilla estimate from N episodes. It is reported as
            infinite whenever `weight_variance` is.
        mean_square_return: The mean squared return under the target.
        discount: The model's.
    """

    kl: Float[Array, ""]
    spread: Float[Array, ""]
    max_log_ratio: Float[Array, ""]
    weight_variance: Float[Array, ""]
    variance: Float[Array, ""]
    mean_square_return: Float[Array, ""]
    discount: Float[Array, ""]

    @property
    def finite_variance(self) -> Bool[Array, ""]:
        """Whether the weights have a finite variance. If not, standard errors mean nothing."""
        return jnp.isfinite(self.weight_variance)

    @property
    def kl_bound(self) -> Float[Array, ""]:
        """The paper's bound on `kl`: H c, with H = 1 / (1 - discount)."""
        return self.max_log_ratio / jnp.where(self.max_log_ratio > 0, 1 - self.discount, 1)

    @property
    def spread_bound(self) -> Float[Array, ""]:
        """A bound on `spread`: the root of (1 + discount) (H c)^2 + min(1, 2 H c)."""
        return jnp.sqrt((1 + self.discount) * self.kl_bound**2 + jnp.minimum(1, 2 * self.kl_bound))

    @property
    def printed_spread_bound(self) -> Float[Array, ""]:
        """The paper's sqrt(2) H c. It can be below `spread` unless c >= sqrt(1 - discount)."""
        return 2**0.5 * self.kl_bound

    @property
    def log_scale(self) -> Float[Array, ""]:
        """`kl + spread`, the log of the paper's sample size. It is a scale, not a guarantee."""
        return self.kl + self.spread


@promoting
def mismatch(mdp: MDP, behavior: ArrayLike, target: ArrayLike) -> Mismatch:
    """Return the exact moments of the weights, and the paper's bounds on them.

    >>> target = np.tile([0.2, 0.8], (5, 1))
    >>> result = jo.importance.mismatch(jo.envs.chain(), np.full((5, 2), 0.5), target)
    >>> print(f"{result.kl:.3f} {result.spread:.3f} {result.finite_variance}")
    1.927 2.533 False
    """
    return computed(_mismatch, mdp, {"behavior": behavior, "target": target})


@promoting
def growth_rate(mdp: MDP, behavior: ArrayLike, target: ArrayLike) -> Float[Array, ""]:
    """Return the factor by which one more step multiplies the weights' second moment.

    It is the spectral radius of discount x sum_a (target^2 / behavior) T over the states that the
    target reaches. The weights' variance is finite exactly if it is below 1. It is found by
    bisection, for at most 2,048 states, and has no derivative.

    >>> target = np.tile([0.2, 0.8], (5, 1))
    >>> print(f"{jo.importance.growth_rate(jo.envs.chain(), np.full((5, 2), 0.5), target):.3f}")
    1.224
    """
    if isinstance(mdp, MDP) and mdp.num_states > MAX_GROWTH_STATES:
        raise ValueError(
            f"the model has {mdp.num_states:,} states, and the limit is {MAX_GROWTH_STATES:,}; "
            "mismatch(...).finite_variance has no limit"
        )
    return computed(_growth_rate, mdp, {"behavior": behavior, "target": target})


@promoting
def log_required_episodes(
    mismatch: Mismatch, epsilon: ArrayLike, delta: ArrayLike
) -> Float[Array, ""]:
    """Return ln N such that N episodes give P(|vanilla estimate - value| > epsilon) <= delta.

    It is the smaller of Chebyshev's bound and one that needs no variance (after Chatterjee and
    Diaconis, 2018): for any y, the mean absolute error is at most
    rms(return) x (sqrt(e^y / N) + 2 sqrt(P(l > y))). The tail is bounded by Cantelli's
    inequality, or by discount^floor(y / c).

    >>> uniform = np.full((5, 2), 0.5)
    >>> same = jo.importance.mismatch(jo.envs.chain(), uniform, uniform)
    >>> bool(jo.importance.log_required_episodes(same, 0.1, 0.05) < np.log(1e5))
    True
    """
    epsilon = checks.scalar("epsilon", epsilon, 0, jnp.inf, "(]")
    delta = checks.scalar("delta", delta, 0, 1, "()")
    valid = epsilon + delta > 0
    epsilon, delta = (jnp.asarray(x, mismatch.kl.dtype) for x in (epsilon, delta))
    # Each half of the mean absolute error gets half of epsilon x delta.
    share = (epsilon * delta) ** 2 / (4 * mismatch.mean_square_return)
    tail = jnp.minimum(share / 4, 0.5)
    steps = jnp.ceil(jnp.log(tail) / jnp.log(mismatch.discount)).clip(1)
    by_length = jnp.where(mismatch.discount < 1, mismatch.max_log_ratio * steps, jnp.inf)
    level = jnp.minimum(by_length, mismatch.kl + mismatch.spread * jnp.sqrt(1 / tail - 1))
    chebyshev = jnp.log(mismatch.variance / (epsilon**2 * delta))
    return jnp.where(valid, jnp.fmin(chebyshev, level - jnp.log(share)).clip(0), jnp.nan)


def _ratios(mdp: MDP, behavior: Array, target: Array) -> tuple[Array, Array, Array]:
    """Return the target in the states it reaches, its log ratios, and if the behavior covers it."""
    target = target * reachable(induce(mdp, target), mdp.initial)[:, None]
    ratio = jnp.where(target > 0, log_ratio(target, behavior), 0)
    return target, ratio, ((behavior > 0) | (target == 0)).all()


def _moments(
    mdp: MDP, inverse: Resolvent, weight: Array, reward: Array, excess: Array | float = 0
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the weighted sums of G and of G^2 over paths, where G is a path's total reward.

    Each action multiplies a path's weight by its entry of `weight`. `excess` is the total weight of
    the paths that follow each pair, minus 1.
    """
    first = inverse.apply((weight * reward * (1 + excess)).sum(axis=1))
    square = reward * (reward * (1 + excess) + 2 * mdp.discount * next_values(mdp, first))
    second = inverse.apply((weight * square).sum(axis=1))
    return (mdp.initial * first).sum(), (mdp.initial * second).sum()


def _converges(inverse: Resolvent, like: Float[Array, " S"]) -> Bool[Array, ""]:
    """Tell whether the chain's non-negative matrix M has a spectral radius below 1.

    That is so exactly if y = 1 + M y has a solution y > 0.
    """
    solution = jax.lax.stop_gradient(inverse.apply(jnp.ones_like(like)))
    return ((solution > 0) & jnp.isfinite(solution)).all()


def _mismatch(mdp: MDP, behavior: Array, target: Array) -> tuple[Mismatch, Array]:
    target, ratio, covered = _ratios(mdp, behavior, target)
    inverse = resolvent(induce(mdp, target))
    kl, square = _moments(mdp, inverse, target, ratio)
    value, mean_square_return = _moments(mdp, inverse, target, mdp.reward)
    spread = jnp.sqrt(jnp.where(square > kl**2, square - kl**2, 1)) * (square > kl**2)

    tilt = target * jnp.exp(ratio)
    tilted = resolvent(induce(mdp, tilt))
    excess = tilted.apply((tilt - target).sum(axis=1))
    _, weighted = _moments(mdp, tilted, tilt, mdp.reward, mdp.discount * next_values(mdp, excess))
    variances = (mdp.initial * excess).sum(), weighted - value**2
    finite = covered & _converges(tilted, mdp.initial)
    kl, spread, largest = (jnp.where(covered, x, jnp.inf) for x in (kl, spread, ratio.max()))
    of_weight, of_estimate = (jnp.where(finite, jnp.maximum(x, 0), jnp.inf) for x in variances)
    result = Mismatch(kl, spread, largest, of_weight, of_estimate, mean_square_return, mdp.discount)
    return result, from_start(mdp, inverse.trusted)


def _growth_rate(mdp: MDP, behavior: Array, target: Array) -> tuple[Array, Array]:
    mdp, behavior, target = jax.lax.stop_gradient((mdp, behavior, target))
    target, ratio, covered = _ratios(mdp, behavior, target)
    tilt = target * jnp.exp(ratio)

    def above(rate: Array) -> Array:
        return _converges(resolvent(induce(mdp, tilt / rate), direct=True), mdp.initial)

    top = tilt.sum(axis=1).max()
    _, rate = bisect(above, 0 * top, top, jnp.finfo(top.dtype).nmant + 8)
    ends = from_start(mdp, surely_ends(induce(mdp, target)))
    return jnp.where(covered, rate, jnp.inf), ends
