"""The doubly robust estimator: a model's value, corrected by its weighted errors."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.episodes import cluster_of
from jaxoff.data.layout import Layout
from jaxoff.data.mdp import MDP, check_like, with_discount
from jaxoff.data.tally import find_cells, recount
from jaxoff.estimators.model import estimate
from jaxoff.importance.estimators import OVERFLOW, Estimate, average, checked
from jaxoff.importance.residuals import Backup, within_horizon
from jaxoff.importance.weights import Weights, read_initial
from jaxoff.runtime import Array, ArrayLike, kernel, promoting
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import solved_values
from jaxoff.solvers.reachability import can_end

Cells = tuple[Layout, Int[Array, " T"]]
_FOLDS = 2
FAILURE = (
    "the model has no value for the target, or none to finish a cut episode with, or " + OVERFLOW
)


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
    After a cut before the horizon, the model's value stands uncorrected. At discount 1, a model
    predicts 0 in the states from which it shows the target no way to end, and only there.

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
    compute = functools.partial(_doubly_robust, num_folds=num_folds)
    return with_model(compute, weights, model, reward, initial)


def with_model(
    estimator: Callable[..., Estimate],
    weights: Weights,
    model: MDP | None,
    reward: ArrayLike,
    initial: ArrayLike,
) -> Estimate:
    """Check what is known of the model, and run `estimator(weights, initial, model, reward)`."""

    def compute(weights: Weights) -> Estimate:
        shape = weights.target.shape
        if model is not None:
            check_like("model", model, shape)
        known = None if reward is None else checks.numeric("reward", reward, shape)
        if known is not None:
            checks.finite("reward", known)
        return estimator(*read_initial(weights, initial), model, known)

    return checked(compute, FAILURE, weights)


def doubly_robust_on(weights: Weights, cells: Cells, logged: Bool[Array, " S"]) -> Estimate:
    """Compute `doubly_robust` for a policy that acts as the logger does in the `logged` states.

    The weights must have ratios of 1 there. Each step's cell is known, which saves a sort. The
    result is NaN if it fails.
    """
    return _doubly_robust(weights, None, None, None, _FOLDS, cells, logged)


@kernel("num_folds")
def _doubly_robust(
    weights: Weights,
    initial: Array | None,
    model: MDP | None,
    reward: Array | None,
    num_folds: int,
    cells: Cells | None = None,
    logged: Array | None = None,
) -> Estimate:
    start, errors = predictions(weights, initial, model, reward, num_folds, cells, logged)
    weighted = jnp.where(weights.log_weight > -jnp.inf, jnp.exp(weights.log_weight) * errors, 0)
    return average(weights, start + weights.total(weighted))


def predictions(
    weights: Weights,
    initial: Array | None,
    model: MDP | None,
    reward: Array | None,
    num_folds: int,
    cells: Cells | None = None,
    logged: Array | None = None,
) -> tuple[Float[Array, " N"] | Float[Array, ""], Float[Array, " T"]]:
    """Return `_errors` of the model, or else of one fitted to the other folds, if there are any."""
    if model is not None:
        return _errors(weights, model, initial, logged)
    episodes, dtype = weights.episodes, weights.decay.dtype
    located, fold = cells or find_cells(episodes), cluster_of(episodes) % num_folds

    def fitted(found: tuple[Array, Array], index: Array) -> tuple[tuple, None]:
        own = fold == index
        others = recount(episodes, *located, (~own | (num_folds == 1)).astype(dtype))
        model = estimate(others, weights.discount, reward, 0)
        start, errors = _errors(weights, model, initial, logged)
        errors = jnp.where(jnp.append(own, False)[episodes.episode], errors, found[1])
        return (jnp.where(own, start, found[0]), errors), None

    empty = jnp.zeros(len(fold), dtype), jnp.zeros_like(weights.decay)
    return jax.lax.scan(fitted, empty, jnp.arange(num_folds))[0]


def _errors(
    weights: Weights, model: MDP, initial: Array | None, logged: Array | None
) -> tuple[Float[Array, " N"] | Float[Array, ""], Float[Array, " T"]]:
    """Return the model's value of each start, and its error at each step. NaN if it has none.

    Where the model traps the target, as a fold's may by accident, it predicts 0 in the trap and
    keeps its other predictions. That is still unbiased, unless an episode is cut off there.
    """
    episodes, onward, valid = weights.episodes, weights.onward_discount, model.discount >= 0
    model, trapped = with_discount(model, weights.discount), jnp.zeros(model.num_states, bool)
    if weights.horizon is None:
        trapped = ~can_end(induce(model, weights.target))
        chain = induce(model, weights.target * ~trapped[:, None])
        chain = dataclasses.replace(chain, may_end=chain.may_end | trapped)
        values, trusted = solved_values(chain, None)
        found, valid = (
            Backup.of(model, values, values).residuals(episodes, onward),
            valid & trusted.all(),
        )
    else:
        found = within_horizon(episodes, model, weights.target, onward, weights.horizon)
    # In these states v is not the target's mean of q, so the error is measured from v itself.
    whole = trapped if logged is None else trapped | logged
    errors = found.error + whole[episodes.state] * found.advantage
    last = jnp.where(episodes.next_state >= 0, episodes.next_state, episodes.state)
    errors = jnp.where(episodes.truncated & trapped[last], jnp.nan, errors)
    start = (
        found.start[episodes.initial_state] if initial is None else (initial * found.start).sum()
    )
    return jnp.where(valid, start, jnp.nan), errors
