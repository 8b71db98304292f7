"""Theorem 1 and Corollary 6 for a known model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.bounds.lemmas import Constants, check_estimator, in_float64
from jaxoff.bounds.sample_sizes import Requirement, TheoremInputs, accuracy_of, episodes_for
from jaxoff.data import checks
from jaxoff.data.checks import number, one_of, read_probabilities, scalar
from jaxoff.data.mdp import MDP, check_model
from jaxoff.estimators.transitions import Estimator, sample_mean
from jaxoff.runtime import Array, ArrayLike, concrete, kernel, namespace, promoting
from jaxoff.solvers.backup import ending_probability, on_device
from jaxoff.solvers.chain import induce
from jaxoff.solvers.evaluation import Visits, occupancy, visits
from jaxoff.solvers.reachability import reachable

BETAS = np.linspace(0, 1, 101)
_EXACT_STATES = 4096  # Return probabilities cost a solve per state; beyond this they are bounded.


@promoting
def required_episodes(
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    epsilon: ArrayLike = 0.1,
    delta: ArrayLike = 0.05,
    constants: Constants = "tight",
    *,
    beta: ArrayLike = None,
    estimator: Estimator = sample_mean,
) -> Float[Array, ""]:
    """Theorem 1: return how many episodes make P(|estimated - true value| > epsilon) <= delta.

    Episodes are drawn as `jo.sample_counts` draws them. Mean rewards and the start are known, and
    `unseen` is "pooled" or "self_loop". The result is a whole float, infinite if the behavior
    never uses a pair that matters. Concrete inputs are worked in float64, whatever JAX's setting.

    Args:
        mdp: The true model, with a discount below 1. Rewards may have any range.
        behavior: The policy that collects the data.
        target: The policy to evaluate. With None this is Corollary 6: epsilon bounds the regret
            of the estimated model's optimal policy.
        epsilon: The accuracy, in the units of the value.
        delta: The probability of failure.
        constants: "paper" chains the paper's lemmas, with Lemma 3 repaired. "tight" uses the
            sharper forms of the same steps.
        beta: One value from 0 to 1, or several to choose from. By default 0, 0.01, ... 1.
        estimator: `sample_mean` or `projected`.

    >>> mdp, behavior, target = jo.envs.chain(), np.full((5, 2), 0.5), np.tile([0.2, 0.8], (5, 1))
    >>> print(jo.bounds.required_episodes(mdp, behavior, target, epsilon=0.1, delta=0.05))
    10483072.0
    """
    return requirement(
        mdp, behavior, target, epsilon, delta, constants, beta=beta, estimator=estimator
    ).episodes


@promoting
def requirement(
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    epsilon: ArrayLike = 0.1,
    delta: ArrayLike = 0.05,
    constants: Constants = "tight",
    *,
    beta: ArrayLike = None,
    estimator: Estimator = sample_mean,
) -> Requirement:
    """Return `required_episodes` along with the beta and the pair that decide it.

    >>> mdp, behavior, target = jo.envs.chain(), np.full((5, 2), 0.5), np.tile([0.2, 0.8], (5, 1))
    >>> found = jo.bounds.requirement(mdp, behavior, target)
    >>> print(found.beta, found.state)
    0.0 4
    """
    epsilon, delta = scalar("epsilon", epsilon, 0, np.inf, "()"), scalar("delta", delta, 0, 1, "()")
    problem = _theorem_inputs(mdp, behavior, target, beta, constants, estimator)
    return in_float64(episodes_for, problem, epsilon, delta)


@promoting
def accuracy(
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    num_episodes: ArrayLike,
    delta: ArrayLike = 0.05,
    constants: Constants = "tight",
    *,
    beta: ArrayLike = None,
    estimator: Estimator = sample_mean,
) -> Float[Array, ""]:
    """Invert `required_episodes`: return the least epsilon that this many episodes guarantee.

    It is at most the rewards' range / (1 - discount), which holds without data. It is found by
    bisection, and passes no gradient.

    >>> mdp, behavior, target = jo.envs.chain(), np.full((5, 2), 0.5), np.tile([0.2, 0.8], (5, 1))
    >>> print(f"{jo.bounds.accuracy(mdp, behavior, target, 10_483_072):.4f}")
    0.1000
    """
    count = scalar("num_episodes", num_episodes, 0, np.inf, "[)")
    delta = scalar("delta", delta, 0, 1, "()")
    problem = _theorem_inputs(mdp, behavior, target, beta, constants, estimator)
    return in_float64(accuracy_of, problem, namespace(count).floor(count), delta)


def _theorem_inputs(
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    beta: ArrayLike,
    constants: Constants,
    estimator: Estimator,
) -> TheoremInputs:
    check_model(mdp)
    check_recipe(mdp.discount, constants, estimator)
    if target is None and beta is not None:
        raise ValueError("Corollary 6 covers all policies, so it holds at beta = 0 only")
    betas = number("beta", BETAS if beta is None else beta, 0, 1).reshape(-1)
    if not betas.size:
        raise ValueError("beta is an empty list")
    wide = np.dtype(np.float64)
    behavior, valid = read_probabilities(behavior, mdp.available, wide, "behavior")
    if target is not None:
        target, target_valid = read_probabilities(target, mdp.available, wide, "target")
        valid &= target_valid
    if concrete(mdp):
        mdp = jax.tree.map(lambda x: np.asarray(x, wide if x.dtype.kind == "f" else None), mdp)
    used, logged, ends = in_float64(_uses, mdp, behavior, target, valid)
    if concrete(used, logged) and np.isnan(used + logged.occupancy).any():
        raise ValueError(f"the discount, {mdp.discount}, is too near 1 for float64")
    scale, num_outcomes, num_pairs = measures(mdp.reward, mdp.available, ends, constants)
    betas = np.zeros(1) if target is None else betas
    return TheoremInputs(
        target=used,
        behavior=logged,
        discount=mdp.discount,
        scale=scale,
        num_outcomes=num_outcomes,
        num_pairs=num_pairs,
        betas=betas,
        constants=constants,
        estimator=estimator,
        regret=target is None,
    )


def check_recipe(discount: Array, constants: Constants, estimator: Estimator) -> None:
    """Raise unless Theorem 1 applies."""
    one_of("constants", constants, "tight", "paper")
    check_estimator(estimator)
    checks.require(discount < 1, "the bounds need a discount below 1, got {value}", discount)


def measures(
    reward: Float[Array, "S A"],
    available: Bool[Array, "S A"],
    ends: Bool[Array, ""],
    constants: Constants,
) -> tuple[Array, Array, Array]:
    """Return the `scale`, `num_outcomes` and `num_pairs` of `TheoremInputs`."""
    xp, live = namespace(reward, available, ends), available.any(axis=1)
    ends = ends | ~live.all()
    low = xp.where(available, reward, np.inf).min()
    high = xp.where(available, reward, -np.inf).max()
    low, high = xp.where(ends, xp.minimum(low, 0), low), xp.where(ends, xp.maximum(high, 0), high)
    as_printed = (low >= 0) & (high <= 1) & (constants == "paper")
    return xp.where(as_printed, 1, high - low), 1.0 * (live.sum() + ends), 1.0 * available.sum()


def from_occupancy(x: Float[Array, "S A"], discount: Float[Array, ""]) -> Visits:
    """Return the least favourable visits with this occupancy: lambda is at most the discount."""
    return Visits(x, ((1 - discount) * x).clip(max=1), discount + 0 * x)


@kernel()
def _uses(
    mdp: MDP, behavior: Array, target: Array | None, valid: Array
) -> tuple[Float[Array, "S A"], Visits, Bool[Array, ""]]:
    """Return the target's occupancy, the behavior's visits, and whether anything terminates."""
    mdp = on_device(mdp)
    mdp = dataclasses.replace(
        mdp, discount=jnp.where(valid & (mdp.discount < 1), mdp.discount, jnp.nan)
    )
    # An iterative solve has an absolute error, which must not be mistaken for a small occupancy.
    exact = mdp.num_states <= _EXACT_STATES
    noise = 0 if exact else 512 * jnp.finfo(mdp.discount.dtype).eps / (1 - mdp.discount) ** 2

    def uses(policy: Array) -> Visits:
        if not exact:
            return from_occupancy(occupancy(mdp, policy), mdp.discount)
        return jax.tree.map(lambda x: jnp.where(x < 0, 0, x), visits(mdp, policy))

    def possible(policy: Array) -> Bool[Array, "S A"]:
        return reachable(induce(mdp, policy), mdp.initial)[:, None] & (policy > 0)

    if target is None:
        logged, used = uses(behavior), 1.0 * possible(mdp.available / mdp.num_actions)
    else:
        both = jax.lax.map(uses, jnp.stack([behavior, target]))
        logged = jax.tree.map(lambda x: x[0], both)
        used = (both.occupancy[1] + noise) * possible(target)
    x = jnp.maximum(logged.occupancy - noise, 0) * possible(behavior)
    again = logged.return_probability
    logged = Visits(x, jnp.minimum(x * (1 - again), 1), again)
    return used, logged, (ending_probability(mdp) > 0).any()
