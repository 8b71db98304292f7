"""The behavior policy that minimises the estimate's asymptotic variance."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.checks import read_probabilities, uniform
from jaxoff.data.mdp import MDP, check_model
from jaxoff.estimators.moments import outcome_variance
from jaxoff.planning.lifetime import Lifetime
from jaxoff.planning.search import ITERATIONS, Limits, read_limits, search
from jaxoff.runtime import Array, ArrayLike, concrete, divide, kernel, promoting, pytree
from jaxoff.solvers.backup import on_device
from jaxoff.solvers.evaluation import occupancy, state_values, value

INFEASIBLE = "no behavior was found that both keeps to exploration and gives up at most max_loss"


@pytree
class Design:
    """The result of `best_behavior`.

    Attributes:
        behavior: The policy found. It takes every action that the target takes.
        variance: N times the variance of the estimate from N of its episodes, for large N and a
            known start distribution.
        loss: The discounted return that one of its episodes earns less than one of the target's.
    """

    behavior: Float[Array, "S A"]
    variance: Float[Array, ""]
    loss: Float[Array, ""]


@promoting
def best_behavior(
    mdp: MDP,
    target: ArrayLike,
    step_limit: int,
    *,
    exploration: ArrayLike = 0,
    max_loss: ArrayLike = None,
    estimate_reward: bool = True,
    num_iterations: int = ITERATIONS,
) -> Design:
    """Search with Adam for the behavior that minimises sum x^2 Var(r + discount x v(s')) / b.

    That is `jo.derivatives.asymptotic_variance` with `discount_stops=False`: x is the target's
    occupancy, and b a pair's uses in one episode of the behavior. The result meets both
    constraints, and is no worse than the target or the uniform policy where these meet them.
    If nothing found does, or the variance is infinite, concrete inputs raise an error and traced
    ones give NaN. No derivative flows through the search.

    Args:
        mdp: The model.
        target: The policy to evaluate: [S, A] probabilities or [S] actions.
        step_limit: Episodes run until they terminate or have this many steps.
        exploration: The least probability of every available action.
        max_loss: The most discounted return that an episode may earn less than the target's.
        estimate_reward: The mean rewards are estimated too.
        num_iterations: How many gradient steps to take.

    >>> pays = [0, 2, 0, 6]  # Two coins, of which the second has three times the spread.
    >>> bandit = jo.MDP.from_edges([0] * 4, [0, 0, 1, 1], [0] * 4, [0.5] * 4, pays, 0)
    >>> design = jo.planning.best_behavior(bandit, [[0.5, 0.5]], step_limit=1)
    >>> print(f"{design.behavior[0, 1]:.2f} {design.variance:.2f}")
    0.75 4.00
    """
    check_model(mdp)
    target, valid = read_probabilities(target, mdp.available, mdp.probability.dtype, "target")
    lifetime = Lifetime.limited(checks.whole_number("step_limit", step_limit, 1))
    limits, lawful = read_limits(mdp, exploration, max_loss)
    settings = bool(estimate_reward), checks.whole_number("num_iterations", num_iterations, 1)
    design, found, finite = _design(mdp, target, lifetime, limits, valid & lawful, *settings)
    if concrete(found, finite) and not finite:
        value(mdp, target)  # If the target has no value, this says why.
        raise ValueError("the target uses pairs that no episode reaches within step_limit")
    checks.require(found, INFEASIBLE)
    return design


@pytree
class _Variance:
    """The cost sum weight / visits, for weights that sum to 1."""

    weight: Float[Array, "S A"]

    def log_cost(self, visits: Float[Array, "S A"]) -> Float[Array, ""]:
        tiny = float(jnp.finfo(visits.dtype).tiny) ** 0.4  # The derivative has its square.
        return jnp.log((self.weight / (visits + tiny)).sum() + tiny)


@kernel("num_iterations")
def _design(
    mdp: MDP,
    target: Array,
    lifetime: Lifetime,
    limits: Limits,
    valid: Array,
    estimate_reward: Array,
    num_iterations: int,
) -> tuple[Design, Bool[Array, ""], Bool[Array, ""]]:
    mdp, target, limits = jax.lax.stop_gradient((on_device(mdp), target, limits))
    later = mdp.discount * jnp.nan_to_num(state_values(mdp, target))
    weight = occupancy(mdp, target) ** 2 * outcome_variance(mdp, later, estimate_reward)
    total, eps = weight.sum(), jnp.finfo(weight.dtype).eps
    weight = jnp.where(weight > 1e4 * eps**2 * total, weight, 0)  # Less is a trace of rounding.
    even = uniform(mdp.available).astype(weight.dtype)
    cost, rivals = _Variance(divide(weight, total)), jnp.stack([target, even])
    best, measured, found = search(mdp, cost, lifetime, limits, rivals, num_iterations)
    variance = jnp.where(weight > 0, weight / best.visits, 0).sum()
    design = Design(best.behavior, variance, measured.earned[0] - best.earned)
    finite = jnp.isfinite(variance + total)
    return (
        jax.tree.map(lambda x: jnp.where(valid & found & finite, x, jnp.nan), design),
        found,
        finite,
    )
