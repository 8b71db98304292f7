"""The doubly robust estimator: a model's value, corrected by its weighted errors."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.episodes import cluster_of, pairs
from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP, check_like, with_discount
from jaxoff.data.tally import find_cells, recount
from jaxoff.estimators.model import estimate
from jaxoff.importance.estimators import OVERFLOW, Estimate, average, checked
from jaxoff.importance.weights import Weights, read_initial
from jaxoff.runtime import Array, ArrayLike, divide, kernel, lookup, promoting
from jaxoff.solvers.backup import ending_probability, next_values
from jaxoff.solvers.chain import induce, pull
from jaxoff.solvers.checked import solved_values
from jaxoff.solvers.horizon import recur

Cells = tuple[Layout, Int[Array, " T"]]
_FOLDS = 2
_CAUSE = "episodes were cut off and the model has no value to finish them with, or " + OVERFLOW


@promoting
def doubly_robust(
    weights: Weights,
    model: MDP | None = None,
    *,
    num_folds: int = _FOLDS,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
) -> Estimate:
    """Return the mean of v(s_0) + sum_t discount^t w_t (r_t + discount v(s_t+1) - q(s_t, a_t)).

    v and q are a model's values. The estimate is unbiased for any model that is independent of
    the episode it corrects, and varies less the better the model is. A model fitted to the same
    episodes would not be, so each fold of the episodes gets one fitted to the other folds.
    After a cut before the horizon, the model's value stands uncorrected.

    Args:
        weights: The weighed episodes.
        model: A model from other data, to use instead of fitting any. Its discount is ignored.
        num_folds: Episodes, or clusters if there are any, are dealt out to this many folds in turn.
        reward: The [S, A] mean rewards for the fitted models, if known.
        initial: The [S] start probabilities or the start state, if known.

    >>> mdp = jo.envs.figure_one(1.0)
    >>> episodes = jo.sample_episodes(jax.random.key(0), mdp, [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.doubly_robust(weights, mdp).value)
    1.0
    """
    num_folds = checks.whole_number("num_folds", num_folds, 2)

    def compute(weights: Weights) -> Estimate:
        shape = weights.target.shape
        if model is not None:
            check_like("model", model, shape)
        known = None if reward is None else checks.numeric("reward", reward, shape)
        if known is not None:
            checks.finite("reward", known)
        return _doubly_robust(*read_initial(weights, initial), model, known, num_folds)

    return checked(compute, _CAUSE, weights)


def doubly_robust_on(weights: Weights, cells: Cells, reward: Array | None) -> Estimate:
    """Compute `doubly_robust` when each step's cell is already known, which saves a sort."""
    return checked(_doubly_robust, _CAUSE, weights, None, None, reward, _FOLDS, cells)


@kernel("num_folds")
def _doubly_robust(
    weights: Weights,
    initial: Array | None,
    model: MDP | None,
    reward: Array | None,
    num_folds: int,
    cells: Cells | None = None,
) -> Estimate:
    episodes, dtype = weights.episodes, weights.decay.dtype
    if model is not None:
        start, errors, solved = _errors(weights, model, initial)
    else:
        located, fold = cells or find_cells(episodes), cluster_of(episodes) % num_folds

        def fitted(found: tuple[Array, Array, Array], index: Array) -> tuple[tuple, None]:
            own = fold == index
            others = recount(episodes, *located, (~own).astype(dtype))
            model = estimate(others, weights.discount, reward, 0)
            start, errors, solved = _errors(weights, model, initial)
            errors = jnp.where(jnp.append(own, False)[episodes.episode], errors, found[1])
            return (jnp.where(own, start, found[0]), errors, solved & found[2]), None

        empty = jnp.zeros(len(fold), dtype), jnp.zeros_like(weights.decay), jnp.array(True)
        (start, errors, solved), _ = jax.lax.scan(fitted, empty, jnp.arange(num_folds))
    terms = start + weights.total(jnp.exp(weights.log_weight) * errors)
    return average(weights, jnp.where(solved | (weights.cut_off == 0), terms, jnp.nan))


def _errors(
    weights: Weights, model: MDP, initial: Array | None
) -> tuple[Float[Array, " N"] | Float[Array, ""], Float[Array, " T"], Bool[Array, ""]]:
    """Return the model's value of each start, its error at each step, and whether it was solved.

    A model that cannot be solved predicts 0 everywhere, which gives the per-decision estimate.
    """
    episodes, valid = weights.episodes, model.discount >= 0
    model = with_discount(model, weights.discount)
    if weights.horizon is None:
        values, trusted = solved_values(induce(model, weights.target), None)
        surprise, solved = _surprise(weights, model, values, slice(None)), trusted.all()
    else:
        (values, surprise), solved = _backwards(weights, model, weights.horizon), jnp.array(True)
    predicted = lookup(model.reward.ravel(), pairs(episodes))
    errors = episodes.reward + jnp.where(solved, weights.onward_discount * surprise - predicted, 0)
    start = values[episodes.initial_state] if initial is None else (initial * values).sum()
    return jnp.where(valid, jnp.where(solved, start, 0), jnp.nan), errors, solved


def _surprise(weights: Weights, model: MDP, values: Array, at: Array | slice) -> Array:
    """Return v(s') - E v(s') at these steps, using as much of each outcome as was observed.

    It is 0 at a step that the discount stopped, which removes the noise of stopping.
    """
    episodes, mean = weights.episodes, next_values(model, values).ravel()
    pair, next_state = pairs(episodes)[at], episodes.next_state[at]
    if_going_on = divide(mean, 1 - ending_probability(model).ravel())
    seen = jnp.where(next_state >= 0, values[next_state], lookup(if_going_on, pair))
    surprise = jnp.where(episodes.terminated[at], 0, seen) - lookup(mean, pair)
    return jnp.where(episodes.stopped[at], 0, surprise)


def _backwards(
    weights: Weights, model: MDP, horizon: int
) -> tuple[Float[Array, " S"], Float[Array, " T"]]:
    """Recur back from the horizon, so that each step uses the values for its remaining time."""
    episodes, chain = weights.episodes, induce(model, weights.target)

    def back(carry: tuple[Array, Array], done: Array) -> tuple[tuple[Array, Array], None]:
        (values, surprise), step = carry, horizon - 1 - done
        at = jnp.where(step < episodes.lengths, episodes.boundaries[:-1] + step, len(surprise))
        surprise = surprise.at[at].set(_surprise(weights, model, values, at), mode="drop")
        return (chain.reward + chain.discount * pull(chain, values), surprise), None

    start = jnp.zeros_like(chain.reward), jnp.zeros_like(weights.decay)
    return recur(back, start, horizon)[0]
