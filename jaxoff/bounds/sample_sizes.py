"""Chains the lemmas into Theorem 1's number of episodes, and inverts it."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.bounds import lemmas
from jaxoff.bounds.lemmas import Constants, amount
from jaxoff.data.checks import number, one_of, scalar
from jaxoff.estimators.transitions import Estimator
from jaxoff.runtime import Array, ArrayLike, bisect, kernel, namespace, promoting, pytree
from jaxoff.solvers.evaluation import Visits

_BLOCK_CELLS = 2**20


@pytree
class TheoremInputs:
    """The quantities that Theorem 1 depends on.

    Each may be replaced by a bound in the direction that asks for more episodes.

    Attributes:
        target: The target's occupancy.
        behavior: The behavior policy's visits.
        discount: Below 1.
        scale: The width of a range that holds the rewards, and 0 if episodes can terminate.
        num_outcomes: The states with actions, and one more if episodes can terminate.
        num_pairs: The available pairs.
        betas: The values of beta to choose from.
        regret: Whether epsilon bounds a regret, which is at most twice any value's error.
    """

    target: Float[Array, "S A"]
    behavior: Visits
    discount: Float[Array, ""]
    scale: Float[Array, ""]
    num_outcomes: Float[Array, ""]
    num_pairs: Float[Array, ""]
    betas: Float[Array, " B"]
    constants: Constants = jax.tree.static()
    estimator: Estimator = jax.tree.static()
    regret: bool = jax.tree.static(default=False)


@pytree
class Requirement:
    """The episodes that Theorem 1 asks for, and what decides their number.

    Attributes:
        episodes: A whole number, as a float. Infinite if the behavior never uses a needed pair.
        unrounded: The same before rounding up, which has a derivative.
        beta: The best beta. 0 asks for uniform coverage, and more for partial coverage.
        state: The state of the pair that asks for the most episodes, or -1 if none asks for any.
        action: Its action, or -1.
        needed: The set D at that beta: the pairs that must be estimated.
        by_pair: The episodes that each pair asks for at that beta.
        betas: The values of beta that were tried.
        by_beta: The episodes for each of them.
    """

    episodes: Float[Array, ""]
    unrounded: Float[Array, ""]
    beta: Float[Array, ""]
    state: Int[Array, ""]
    action: Int[Array, ""]
    needed: Bool[Array, "S A"]
    by_pair: Float[Array, "S A"]
    betas: Float[Array, " B"]
    by_beta: Float[Array, " B"]


@promoting
def needed_pairs(
    occupancy: ArrayLike,
    epsilon: ArrayLike,
    beta: ArrayLike,
    discount: ArrayLike,
    *,
    form: Constants | Literal["theorem", "sketch"] = "tight",
) -> Bool[Array, "S A"]:
    """Return the set D: the pairs whose rows must be estimated, from the target's occupancy x.

    "tight" and "paper" are what `required_episodes` uses: x > 0, and Lemma 2 allows the row an L1
    error below 2. "theorem" is the valid, slightly larger set that Theorem 1 prints. "sketch" is
    the wrong one at the end of its proof sketch. Rewards lie in [0, 1].

    >>> jo.bounds.needed_pairs([[9.0, 1.0], [1e-4, 0.0]], 0.1, 1, 0.9).tolist()
    [[True, True], [False, False]]
    """
    one_of("form", form, "tight", "paper", "theorem", "sketch")
    x, beta = amount("occupancy", occupancy), scalar("beta", beta, 0, 1)
    epsilon = scalar("epsilon", epsilon, 0, np.inf, "()")
    discount = number("discount", discount, 0, 1, "[)")
    if form == "theorem":
        return 2 * (x * x.size) ** beta >= epsilon * (1 - discount) ** (2 - beta)
    if form == "sketch":
        return 2 * (x * x.size) ** beta <= epsilon * (1 - discount) ** (1 - beta)
    return _allowance(x, epsilon, beta, x.size, discount, 1.0, form)[0]


def _allowance(
    x: Array,
    epsilon: Array,
    beta: Array,
    num_pairs: ArrayLike,
    discount: Array,
    scale: ArrayLike,
    constants: Constants,
) -> tuple[Bool[Array, "S A"], Float[Array, "S A"]]:
    """Return D, and the L1 error that Lemma 2 allows each of its rows."""
    xp = namespace(x, epsilon, beta, discount, scale)
    unit = lemmas.value_error_bound(scale, beta, num_pairs, discount, constants=constants)
    cost = unit * discount * xp.where(x > 0, x, 1) ** beta
    needed = (x > 0) & (2 * cost > epsilon)
    return needed, epsilon / xp.where(needed, cost, epsilon)


def _by_pair(
    problem: TheoremInputs, epsilon: Array, delta: Array, beta: Array
) -> tuple[Array, Array]:
    """Return the episodes that each pair asks for, and D."""
    visits, discount, constants = problem.behavior, problem.discount, problem.constants
    per_value = epsilon / 2 if problem.regret else epsilon
    needed, error = _allowance(
        problem.target, per_value, beta, problem.num_pairs, discount, problem.scale, constants
    )
    needed &= (problem.num_outcomes > 1) & (epsilon < problem.scale / (1 - discount))
    delta /= (2 if constants == "tight" else 3) * jnp.maximum(needed.sum(), 1)
    discount = jnp.where(needed.any(), discount, 1)
    size, estimator = problem.num_outcomes, problem.estimator
    samples = lemmas.required_samples(
        error, size, delta, constants=constants, estimator=estimator, discount=discount
    )
    again = visits.return_probability
    if constants == "tight":
        episodes = lemmas.episodes_for_samples(samples, visits.occupancy, again, discount, delta)
    else:
        visiting = lemmas.visits_for_samples(samples, again, delta)
        episodes = lemmas.episodes_for_visits(visiting, visits.visit_probability, discount, delta)
    # An intermediate overflow is read as bad input, and comes back as NaN.
    return jnp.where(needed, jnp.where(jnp.isnan(episodes), jnp.inf, episodes), 0), needed


def _by_beta(problem: TheoremInputs, epsilon: Array, delta: Array) -> Float[Array, " B"]:
    def most(beta: Array) -> Array:
        return _by_pair(problem, epsilon, delta, beta)[0].max()

    if problem.betas.size * problem.target.size <= _BLOCK_CELLS:
        return jax.vmap(most)(problem.betas)
    return jax.lax.map(most, problem.betas)


def _flag(*inputs: object) -> Float[Array, ""]:
    """Return NaN if any input holds one, and otherwise 1."""
    bad = jnp.stack([jnp.isnan(x).any() for x in jax.tree.leaves(inputs)]).any()
    return jnp.where(bad, jnp.nan, 1)


@kernel()
def episodes_for(problem: TheoremInputs, epsilon: Array, delta: Array) -> Requirement:
    """Apply Theorem 1 at the best beta, which is free to choose as it does not depend on data."""
    flag = _flag(problem, epsilon, delta)
    by_beta = _by_beta(problem, epsilon, delta) * flag
    beta = problem.betas[by_beta.argmin()]
    by_pair, needed = _by_pair(problem, epsilon, delta, beta)
    by_pair *= flag
    hardest = jnp.unravel_index(by_pair.argmax(), by_pair.shape)
    state, action = (jnp.where(needed.any(), index, -1) for index in hardest)
    most = by_pair.max()
    return Requirement(
        episodes=jnp.ceil(most),
        unrounded=most,
        beta=beta,
        state=state,
        action=action,
        needed=needed,
        by_pair=by_pair,
        betas=problem.betas,
        by_beta=by_beta,
    )


@kernel()
def accuracy_of(problem: TheoremInputs, num_episodes: Array, delta: Array) -> Float[Array, ""]:
    """Bisect for the least epsilon that these episodes guarantee.

    Bisection is valid because a larger epsilon never needs more episodes.
    """
    problem, num_episodes, delta = jax.lax.stop_gradient((problem, num_episodes, delta))
    trivial = problem.scale / (1 - problem.discount)
    info = jnp.finfo(trivial.dtype)

    def enough(share: Array) -> Array:
        return _by_beta(problem, share * trivial, delta).min() <= num_episodes

    least = jnp.asarray(np.sqrt(info.tiny), trivial.dtype)
    _, share = bisect(enough, least, jnp.ones_like(least), info.nmant, geometric=True)
    return share * trivial * _flag(problem, num_episodes, delta)
