"""The paper's two ways to tell from the data alone what accuracy has been reached."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.bounds.lemmas import Constants, amount, in_float64, log_inverse
from jaxoff.bounds.sample_sizes import TheoremInputs, accuracy_of
from jaxoff.bounds.theorem import BETAS, accuracy, check_recipe, from_occupancy, measures
from jaxoff.data import checks
from jaxoff.data.checks import number, read_probabilities, scalar
from jaxoff.data.counts import Counts, frequencies
from jaxoff.estimators.model import estimate
from jaxoff.estimators.transitions import sample_mean
from jaxoff.robust.confidence import confidence_set, l1_radius
from jaxoff.robust.iteration import evaluate
from jaxoff.robust.l1 import L1Ball
from jaxoff.runtime import Array, ArrayLike, cast, divide, kernel, namespace, promoting

MAX_WORK = 2**24  # States x cells: the certified route solves one robust model for each state.
_BLOCK_CELLS = 2**16


@promoting
def plug_in_accuracy(
    counts: Counts,
    target: ArrayLike,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    behavior: ArrayLike = None,
    delta: ArrayLike = 0.05,
    constants: Constants = "tight",
) -> Float[Array, ""]:
    """Return `accuracy` for the estimated model. It is consistent, but carries no guarantee.

    What is not given is estimated, the behavior policy too.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.chain(), np.full((5, 2), 0.5), 10**7)
    >>> print(f"{jo.bounds.plug_in_accuracy(counts, np.tile([0.2, 0.8], (5, 1)), 0.9):.2f}")
    0.10
    """
    model = in_float64(estimate, counts, discount, reward, initial)
    behavior = frequencies(jax.device_get(counts)) if behavior is None else behavior
    num_episodes = cast(counts.starts, np.float64).sum()
    return accuracy(model, behavior, target, num_episodes, delta, constants)


@promoting
def occupancy_lower_bound(
    num_steps: ArrayLike, num_episodes: ArrayLike, discount: ArrayLike, delta: ArrayLike
) -> Array:
    """Bound a pair's occupancy from below, with probability 1 - delta, from its number of steps.

    By Bernstein's inequality, sqrt(x) >= sqrt(steps / N) - sqrt(ln(1 / delta) / (N (1 - discount)))
    for N independent episodes that the discount stops.

    >>> print(f"{jo.bounds.occupancy_lower_bound(2000, 1000, 0.9, 0.005):.4f}")
    1.4019
    """
    steps, count = amount("num_steps", num_steps), number("num_episodes", num_episodes, 1, np.inf)
    doubt = log_inverse(delta) / (1 - number("discount", discount, 0, 1, "[)"))
    return (namespace(steps, doubt).maximum(steps, doubt) ** 0.5 - doubt**0.5) ** 2 / count


@promoting
def certified_accuracy(
    counts: Counts,
    target: ArrayLike,
    discount: ArrayLike,
    reward: ArrayLike,
    initial: ArrayLike,
    *,
    delta: ArrayLike = 0.05,
    constants: Constants = "tight",
    may_end: ArrayLike = True,
) -> Float[Array, ""]:
    """Bound the error of the sample-mean estimate with probability 1 - delta, from the data alone.

    Theorem 1 is applied to a Bernstein bound on the behavior's occupancy and a robust bound on the
    target's, and each of the three gets a third of delta. The episodes must be independent, whole,
    from one stationary policy, and stopped by the discount, as sampled ones are. Evaluating a
    `jo.robust.confidence_set` asks less and is narrower. States x cells may be at most 2^24.

    Args:
        counts: The data.
        target: The policy to evaluate.
        discount: Below 1.
        reward: The known [S, A] mean rewards.
        initial: The known [S] start probabilities, or start state.
        delta: The probability of failure.
        constants: As in `required_episodes`.
        may_end: Pass False if no transition can terminate.

    >>> mdp, target = jo.envs.chain(), np.tile([0.2, 0.8], (5, 1))
    >>> counts = jo.sample_counts(jax.random.key(0), mdp, np.full((5, 2), 0.5), 10**7)
    >>> print(f"{jo.bounds.certified_accuracy(counts, target, 0.9, mdp.reward, 0):.2f}")
    0.11
    """
    if reward is None or initial is None:
        raise ValueError("Theorem 1 takes the mean rewards and the start as known; pass both")
    share = scalar("delta", delta, 0, 1, "()") / 3
    ball = confidence_set(counts, discount, reward, initial, confidence=1 - share, may_end=may_end)
    check_recipe(ball.discount, constants, sample_mean)
    work = counts.num_states * ball.mdp.probability.size
    if work > MAX_WORK:
        raise ValueError(f"states x cells is {work:,}, and the limit is {MAX_WORK:,}")
    target, valid = read_probabilities(target, ball.available, np.dtype(np.float64), "target")
    steps, count = cast(counts.visits, np.float64), cast(counts.starts, np.float64).sum()
    valid &= _as_in_the_paper(counts, ball.discount)
    discount = namespace(valid, ball).where(valid, ball.discount, np.nan)
    logged = occupancy_lower_bound(steps, count, discount, share / steps.size)
    used = in_float64(_most_visits, ball, target)[:, None] * target
    scale, num_outcomes, num_pairs = measures(
        ball.rewards[0], ball.available, ball.may_end, constants
    )
    problem = TheoremInputs(
        target=used,
        behavior=from_occupancy(logged, discount),
        discount=discount,
        scale=scale,
        num_outcomes=num_outcomes,
        num_pairs=num_pairs,
        betas=BETAS,
        constants=constants,
        estimator=sample_mean,
    )
    return in_float64(accuracy_of, problem, count, share)


def _as_in_the_paper(counts: Counts, discount: Array) -> Bool[Array, ""]:
    """Check, as far as counts can show it, that episodes are whole and the discount stops them."""
    layout = counts.layout
    started = (counts.starts * layout.available.any(axis=1)).sum()
    ended = counts.stopped.count.sum() + (counts.cells.count * layout.terminated).sum()
    advice = "; jo.robust.confidence_set takes any data"
    valid = checks.require(started == ended, "some of these episodes were cut off" + advice)
    stops, steps = (cast(x, np.float64).sum() for x in (counts.stopped.count, counts.visits))
    room = l1_radius(steps, 2, 1e-12) / 2 + 16 * np.finfo(counts.cells.sum.dtype).eps
    plausible = abs(divide(stops, steps) - (1 - discount)) <= room
    return valid & checks.require(plausible, "the discount did not stop these episodes" + advice)


@kernel()
def _most_visits(ball: L1Ball, target: Float[Array, "S A"]) -> Float[Array, " S"]:
    """Bound each state's occupancy from above, as the value of a reward paid only there."""
    states = jnp.arange(len(target))

    def bound(state: Array) -> Array:
        reward = jnp.broadcast_to(1.0 * (states == state)[:, None], target.shape)
        paid = dataclasses.replace(ball, rewards=(reward, reward))
        return evaluate(paid, target, side="upper", tolerance=1e-9).value

    batch = max(1, min(len(target), _BLOCK_CELLS // ball.mdp.probability.size))
    return jax.lax.map(bound, states, batch_size=batch)
