"""The variance and bias of the model-based estimate, to order 1 / N in the number of episodes.

Both are for the sample-mean estimator. Below, x and b are a pair's expected uses per episode under
the target and the behavior, and g is the share of steps that show their outcome: the discount if
it stops episodes, and otherwise 1.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_model
from jaxoff.estimators.moments import cell_returns, outcome_variance
from jaxoff.runtime import Array, ArrayLike, divide, promoting, pytree
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import Quantity, computed, from_start, solved_values
from jaxoff.solvers.evaluation import occupancy
from jaxoff.solvers.linear.resolvent import resolvent
from jaxoff.solvers.reachability import reachable

_ENDLESS = "the behavior's episodes may never end unless the discount or a step limit stops them"
MAX_BIAS_STATES = 4096  # The bias reads an S x S inverse.


@pytree
class Bias:
    """N times the bias of the estimate from N episodes, for large N, by cause.

    Attributes:
        curvature: From the value being nonlinear in the transitions: half the Hessian times the
            covariance. It is all that independent samples of each pair would leave.
        dependence: From the estimated transitions being biased themselves, since a pair's
            outcomes decide how often it is visited again.
    """

    curvature: Float[Array, ""]
    dependence: Float[Array, ""]

    @property
    def total(self) -> Float[Array, ""]:
        """Their sum. It is 0 on policy, if the discount stops episodes."""
        return self.curvature + self.dependence


@promoting
def asymptotic_variance(
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    *,
    estimate_reward: bool = False,
    estimate_initial: bool = False,
    discount_stops: bool = True,
    step_limit: int | None = None,
) -> Float[Array, ""]:
    """Return the limit of N times the variance of the estimate from N episodes.

    With known rewards it is sum x^2 Var(discount x v(s') | s, a) / (g b). It is infinite if the
    target uses a pair that the behavior never does, and is differentiable in both policies.

    Args:
        mdp: The true model. An estimated one has lost its rewards' noise.
        behavior: The policy that collects the data.
        target: The policy to evaluate.
        estimate_reward: The mean rewards are estimated too.
        estimate_initial: The start distribution is estimated too.
        discount_stops: The discount stops episodes, as in `study`. If False they run until they
            terminate or meet the step limit, as in a real log.
        step_limit: Episodes are cut off after this many steps.

    >>> print(f"{jo.derivatives.asymptotic_variance(jo.envs.figure_one(0.5), [0, 0], [0, 0]):.2f}")
    2.00
    """
    by_pair, start = _variances(mdp, behavior, target, estimate_reward, discount_stops, step_limit)
    return by_pair.sum() + bool(estimate_initial) * start


@promoting
def variance_by_pair(
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    *,
    estimate_reward: bool = False,
    discount_stops: bool = True,
    step_limit: int | None = None,
) -> Float[Array, "S A"]:
    """Return each pair's part of `asymptotic_variance`, whose options these are.

    >>> jo.derivatives.variance_by_pair(jo.envs.figure_one(0.5), [0, 0], [0, 0]).tolist()
    [[2.0], [0.0]]
    """
    return _variances(mdp, behavior, target, estimate_reward, discount_stops, step_limit)[0]


@promoting
def asymptotic_bias(
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    *,
    estimate_reward: bool = False,
    discount_stops: bool = True,
) -> Bias:
    """Return the limit of N times the bias, for a model of at most 4,096 states.

    Let y = (discount / g) v(s'), plus the reward if it is estimated, and let u(s') count the
    later uses of (s, a) from s'. Each pair adds x / b times

        discount x Cov(y, u under the target) - g x Cov(y, u under the behavior).

    Estimating the start distribution adds nothing. The options are `asymptotic_variance`'s.

    >>> bias = jo.derivatives.asymptotic_bias(jo.envs.figure_one(0.25), [0, 0], [0, 0])
    >>> print(f"{bias.curvature:.2f} {bias.dependence:.2f}")
    3.00 -3.00
    """
    check_model(mdp)
    if mdp.num_states > MAX_BIAS_STATES:
        limit = f"{MAX_BIAS_STATES:,}"
        raise ValueError(f"the model has {mdp.num_states:,} states, and the limit is {limit}")
    policies = {"behavior": behavior, "target": target}
    bias, covered = computed(
        _bias, mdp.unshared(), policies, bool(estimate_reward), bool(discount_stops), cause=_ENDLESS
    )
    message = "the target uses action {1} in state {0}, which the behavior never does"
    valid = checks.require(covered == 1, message)
    return jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), bias)


def _variances(
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    estimate_reward: bool,
    discount_stops: bool,
    step_limit: int | None,
) -> tuple[Float[Array, "S A"], Float[Array, ""]]:
    limit = checks.limit("step_limit", step_limit)
    policies = {"behavior": behavior, "target": target}
    return computed(
        _variance_within(limit),
        mdp,
        policies,
        bool(estimate_reward),
        bool(discount_stops),
        cause=_ENDLESS,
    )


@functools.lru_cache(maxsize=64)
def _variance_within(step_limit: int | None) -> Quantity:
    def variance(
        mdp: MDP, behavior: Array, target: Array, estimate_reward: Array, discount_stops: Array
    ) -> tuple[tuple[Array, Array], Bool[Array, ""]]:
        logged, values, later, solved = _setting(mdp, target, discount_stops)
        uses, ratio, covered = _coverage(mdp, logged, behavior, target, step_limit)
        # A step that the discount stops reveals its reward, but not its outcome.
        noise = logged.discount * outcome_variance(mdp, later, estimate_reward)
        noise += (1 - logged.discount) * outcome_variance(mdp, 0 * later, estimate_reward)
        by_pair = jnp.where(covered, uses * ratio * noise, jnp.inf)
        start = (mdp.initial * (values - (mdp.initial * values).sum()) ** 2).sum()
        return (by_pair, start), solved & ~jnp.isnan(ratio).any()

    return variance


def _setting(mdp: MDP, target: Array, discount_stops: Array) -> tuple[MDP, Array, Array, Array]:
    """Return the model with g as its discount, v, (discount / g) v, and whether v was solved."""
    logged = dataclasses.replace(mdp, discount=jnp.where(discount_stops, mdp.discount, 1))
    values, trusted = solved_values(induce(mdp, target), None)
    later = divide(mdp.discount, logged.discount) * values
    return logged, values, later, from_start(mdp, trusted)


def _coverage(
    mdp: MDP, logged: MDP, behavior: Array, target: Array, step_limit: int | None
) -> tuple[Float[Array, "S A"], Float[Array, "S A"], Bool[Array, "S A"]]:
    """Return x, x / b, and whether b > 0 wherever x > 0.

    The last comes from reachability, since a computed occupancy can round to 0.
    """
    moves = None if step_limit is None else step_limit - 1
    needed = reachable(induce(mdp, target), mdp.initial)[:, None] & (target > 0)
    seen = reachable(induce(logged, behavior), mdp.initial, moves)[:, None] & (behavior > 0)
    uses = occupancy(mdp, target) * needed
    samples = occupancy(logged, behavior, horizon=step_limit)
    # A solve can round a tiny occupancy to 0.
    ratio = uses / jnp.where(samples <= 0, jnp.finfo(uses.dtype).eps, samples)
    return uses, ratio, seen | ~needed


def _bias(
    mdp: MDP, behavior: Array, target: Array, estimate_reward: Array, discount_stops: Array
) -> tuple[tuple[Bias, Array], Bool[Array, ""]]:
    layout, size = mdp.layout, mdp.num_states
    logged, _, later, solved = _setting(mdp, target, discount_stops)
    _, ratio, covered = _coverage(mdp, logged, behavior, target, None)
    returns = cell_returns(mdp, later, estimate_reward)
    centred = returns - layout.per_cell(layout.per_pair(mdp.probability * returns))
    weight = jnp.where(layout.terminated, 0, layout.per_cell(ratio) * mdp.probability * centred)

    def covariance(model: MDP, policy: Array) -> Array:
        inverse = resolvent(induce(model, policy), direct=True)
        columns = jax.vmap(inverse.apply)(jnp.eye(size, dtype=weight.dtype))
        again = columns[layout.cell_pair // mdp.num_actions, layout.next_state]
        return model.discount * (weight * again * layout.per_cell(policy)).sum()

    bias = Bias(covariance(mdp, target), -covariance(logged, behavior))
    return (bias, covered.astype(weight.dtype)), solved & jnp.isfinite(bias.total)
