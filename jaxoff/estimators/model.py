"""Builds a model from counts."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.counts import Counts, as_floats, check_counts
from jaxoff.data.mdp import MDP, Background
from jaxoff.estimators.pooling import TABLE, PairSteps, mean_reward
from jaxoff.estimators.rewards import OutcomeRewards, Table, paying
from jaxoff.estimators.transitions import Estimator, Rows, sample_mean
from jaxoff.estimators.unseen import RULES, Unseen, with_background
from jaxoff.runtime import Array, ArrayLike, cast, divide, kernel, promoting


@promoting
def estimate(
    counts: Counts,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    unseen: Unseen = "pooled",
    estimator: Estimator = sample_mean,
) -> MDP:
    """Estimate a model. Unless rewards are given by outcome, it pays each pair's mean reward.

    A censored step counts towards its pair's reward and chance of going on, and is taken to go
    where the pair's other continuing steps went.

    Args:
        counts: The data.
        discount: From 0 to 1.
        reward: The rewards, if known: [S, A, S] for each successor, or [S, A] means. Otherwise
            each pair's sample mean.
        initial: The [S] start probabilities or the start state, if known.
        unseen: The rule for a pair without data. "pooled" gives it its state's row over all
            actions, and a state without data the whole dataset's; an estimated reward is
            pooled alike. "self_loop" stays in the state and "terminate" ends the episode; both
            estimate the reward as 0.
        estimator: A function from `jo.estimators`, or your own of the same form.

    >>> mdp, policy = jo.envs.figure_one(0.25), [0, 0]
    >>> counts = jo.sample_counts(jax.random.key(0), mdp, policy, 10**6)
    >>> print(f"{jo.value(jo.estimate(counts, discount=1), policy):.1f}")
    4.0
    """
    discount, reward, initial = read_known(counts, discount, reward, initial)
    checks.one_of("unseen", unseen, *RULES)
    # With x64 off, `jit` would wrap large concrete counts.
    mdp, proper = fitted(as_floats(counts), discount, reward, initial, unseen, estimator)
    checks.require(proper, "the estimator's row for state {0}, action {1} is not a distribution")
    return mdp


def check_estimator(estimator: object) -> None:
    """Refuse a function that cannot be a transition estimator."""
    if not callable(estimator):
        raise TypeError(
            f"estimator must be a function such as jo.estimators.projected, got {estimator!r}"
        )
    try:
        inspect.signature(estimator).bind("counts", "discount")
    except TypeError:
        name = getattr(estimator, "__name__", "the estimator")
        raise TypeError(
            f"{name} does not take (counts, discount). Put a function of a Dataset in "
            "jo.methods.Method(name, function), and call one of jo.methods, as in optimal()"
        ) from None


def read_known(
    counts: Counts, discount: ArrayLike, reward: ArrayLike, initial: ArrayLike
) -> tuple[Float[Array, ""], Table | Float[Array, "S A"] | None, Float[Array, " S"] | None]:
    """Check the counts and what is known besides. Invalid traced inputs make the discount NaN."""
    valid, dtype = check_counts(counts), counts.cells.sum.dtype
    if not (reward is None or isinstance(reward, OutcomeRewards)):
        pairs = counts.layout.available.shape
        reward = checks.numeric("reward", reward, pairs, (*pairs, counts.num_states))
        valid, reward = valid & checks.finite("reward", reward), cast(reward, dtype)
    if initial is None:
        message = "the counts show no episode's start; pass initial, or fresh=True for a rollout"
        message += " that begins at a reset"
        valid &= checks.require((counts.starts > 0).any(), message)
    else:
        initial, start_valid = checks.start_law(initial, counts.num_states, dtype)
        valid &= start_valid
    return checks.discount_factor(discount, valid), reward, initial


@kernel("unseen", "estimator")
def fitted(
    counts: Counts,
    discount: Array,
    reward: Table | Float[Array, "S A"] | None,
    initial: Array | None,
    unseen: Unseen,
    estimator: Estimator,
) -> tuple[MDP, Bool[Array, "S A"]]:
    """Do what `estimate` does with checked inputs; also mark the rows that are distributions."""
    layout, dtype = counts.layout, counts.starts.dtype
    discount = discount.astype(dtype)
    by_outcome = isinstance(reward, OutcomeRewards) or (reward is not None and reward.ndim == 3)
    means = mean_rewards(counts, unseen) if reward is None or by_outcome else reward
    initial = divide(counts.starts, counts.starts.sum()) if initial is None else initial

    given, steps = counts, PairSteps.of(counts)
    counts = _uncensored(counts, steps)
    cleared = dataclasses.replace(counts, censored=jax.tree.map(jnp.zeros_like, counts.censored))
    rows, total, proper = _checked(estimator(cleared, discount), counts)
    share = (1 - steps.undirected) * layout.available
    mdp = MDP(
        layout=layout,
        probability=rows.probability * layout.per_cell(share),
        pair_reward=means * layout.available,
        cell_reward=None,
        initial=initial,
        discount=jnp.where(proper.all(), discount, jnp.nan),
    )
    if rows.uniform is not None:
        law = jnp.full((1, counts.num_states), 1 / counts.num_states, dtype)
        weight = (rows.uniform * share)[..., None]
        mdp = with_background(mdp, Background(law, jnp.array([False]), weight))
    mdp = RULES[unseen](mdp, counts, share * (total == 0), steps.undirected)
    return paying(mdp, given, reward) if by_outcome else mdp, proper


def mean_rewards(counts: Counts, unseen: Unseen) -> Float[Array, "S A"]:
    """Return each pair's mean reward, or for one without data what the `unseen` rule gives."""
    total = counts.layout.per_pair(counts.cells.sum) + counts.stopped.sum + counts.censored.sum
    visits = counts.visits
    return mean_reward(total, visits, TABLE) if unseen == "pooled" else divide(total, visits)


def _uncensored(counts: Counts, steps: PairSteps) -> Counts:
    """Share each pair's censored steps over the successors that it shows, if it shows any."""
    layout, count = counts.layout, counts.cells.count
    count = jnp.where(layout.terminated, count, count * layout.per_cell(steps.growth))
    left = dataclasses.replace(counts.censored, count=steps.censored * (steps.continued == 0))
    return dataclasses.replace(
        counts, cells=dataclasses.replace(counts.cells, count=count), censored=left
    )


def _checked(rows: Rows, counts: Counts) -> tuple[Rows, Array, Bool[Array, "S A"]]:
    """Return an estimator's rows, each pair's mass, and whether that is a distribution or empty."""
    layout, dtype = counts.layout, counts.starts.dtype
    if not isinstance(rows, Rows):
        kind = "a bare array" if hasattr(rows, "shape") else type(rows).__name__
        raise TypeError(f"an estimator must return jo.estimators.Rows, got {kind}")
    cells = checks.numeric("Rows.probability", rows.probability)
    if cells.shape != layout.next_state.shape:
        raise ValueError(
            f"Rows.probability has shape {cells.shape}; expected {layout.next_state.shape}, like "
            "counts.cells.count. For [S, A, S] transitions, use jo.MDP.from_dense in a Method"
        )
    cells, uniform = jnp.asarray(cells, dtype), rows.uniform
    total, least = layout.per_pair(cells), layout.per_pair(cells, "min")
    if uniform is not None:
        uniform = jnp.asarray(checks.numeric("Rows.uniform", uniform, total.shape), dtype)
        total, least = total + uniform, jnp.minimum(least, uniform)
    proper = (least >= 0) & ((total == 0) | checks.near_one(total, dtype))
    return Rows(cells, uniform), total, proper | (~layout.available & jnp.isfinite(total))
