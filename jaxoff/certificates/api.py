"""The public certificates. docs/guarantees.md has their assumptions, and docs/proofs.md the proofs.

Each returns (lower, upper). Concrete inputs that are invalid, or that contradict the stated range,
raise an error; traced ones give NaN. An empty interval, with lower above upper, is a failure like
any other, and more likely shows that an assumption is false.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxoff.certificates import parts
from jaxoff.certificates.batches import of_counts
from jaxoff.certificates.question import ask, counts_in_range, episodes_in_range
from jaxoff.data import checks
from jaxoff.data.counts import Counts, check_counts
from jaxoff.data.episodes import Episodes, check_episodes
from jaxoff.runtime import Array, ArrayLike, promoting
from jaxoff.sampling.bits import check_key

LowerUpper: TypeAlias = tuple[Float[Array, ""], Float[Array, ""]]
CLUSTERED = (
    "episodes that share a cluster may share hidden causes of their outcomes, and then the "
    "process is not Markov in the logged state, which the proofs need"
)
OTHER_STARTS = "the logged behavior's returns show its value only from the log's own starts"


@promoting
def pairwise(
    counts: Counts,
    policy: ArrayLike,
    discount: ArrayLike,
    *,
    reward_range: ArrayLike = None,
    return_range: ArrayLike = None,
    confidence: ArrayLike = 0.95,
    horizon: int | None = None,
    initial: ArrayLike = None,
    num_pairs: ArrayLike = None,
    max_iterations: int = parts.MAX_ITERATIONS,
) -> LowerUpper:
    """Certify a policy's value from any logger, at all sizes of a growing log at once.

    For each of K pairs, the mean q of reward + discount x V(next state) over its n steps obeys
    n KLinf(their law, q) <= ln(2 K sqrt(n) / (1 - confidence)). The interval spans the values
    that this allows. Call it as often as you like while the log grows, and stop when you like.

    Args:
        counts: The data.
        policy: [S, A] probabilities or [S] actions, fixed before the data. Mass that a row lacks
            may be worth anything in the range.
        discount: From 0 to 1.
        reward_range: The (low, high) of any reward. It needs a discount below 1 or a horizon.
        return_range: The (low, high) of the discounted return from any step onward; with a
            horizon, over any number of steps up to it.
        confidence: The least chance that the interval holds the value.
        horizon: Count only this many steps.
        initial: The [S] start probabilities or the start state, if known. Otherwise each
            episode's first state must be a fresh draw, which that of a piece of a path is not.
        num_pairs: How many pairs the policy gives mass to, if some states or actions have no
            index because the data does not show them. It must not depend on the data.
        max_iterations: The most backups. Stopping early only widens the interval.

    >>> mdp = jo.envs.figure_one(0.5, discount=0.9)  # The value is 1.818.
    >>> counts = jo.sample_counts(jax.random.key(0), mdp, [0, 0], 10**4)
    >>> lower, upper = jo.certificates.pairwise(counts, [0, 0], 0.9, reward_range=(0, 1))
    >>> print(f"{lower:.1f} {upper:.1f}")
    1.8 1.9
    """
    available, dtype = _read_counts(counts)
    question = ask(
        available, dtype, policy, discount, reward_range, return_range, confidence,
        horizon=horizon, initial=initial, num_pairs=num_pairs,
    )  # fmt: skip
    valid = counts_in_range(counts, question)
    return parts.intersect(
        parts.pairwise_part(counts, (question,), _effort(None, max_iterations)), valid
    )


@promoting
def joint(
    batches: Sequence[Counts],
    policy: ArrayLike,
    discount: ArrayLike,
    *,
    reward_range: ArrayLike = None,
    return_range: ArrayLike = None,
    confidence: ArrayLike = 0.95,
    initial: ArrayLike = None,
    num_pairs: ArrayLike = None,
    sizes: ArrayLike = None,
    capacity: int | None = None,
    max_iterations: int = parts.MAX_ITERATIONS,
) -> LowerUpper:
    """Certify a policy's value with bets on all pairs at once, so that their errors cancel.

    The bets on each batch are chosen from the batches before it, which must tell nothing of its
    outcomes: they are independent of them, or were logged before them. The number of batches must
    be fixed in advance, and so must `sizes`, their planned sizes in any unit, which are equal by
    default. A few dozen batches do best, with small ones first and very small ones last.

    The pairwise certificate of all the data gets a fifth of the risk, and the result lies within
    it. `capacity`, as in `jo.merge`, saves time on traced counts. The other options are those of
    `pairwise`.

    >>> mdp = jo.envs.figure_one(0.5, discount=0.9)
    >>> batches = [jo.sample_counts(jax.random.key(n), mdp, [0, 0], 1000) for n in range(10)]
    >>> lower, upper = jo.certificates.joint(batches, [0, 0], 0.9, reward_range=(0, 1))
    >>> print(f"{lower:.1f} {upper:.1f}")
    1.8 1.9
    """
    if not isinstance(batches, Sequence) or not batches:
        raise TypeError("batches must be a list of Counts, and not empty")
    sizes = np.ones(len(batches)) if sizes is None else sizes
    sizes = checks.numeric("sizes", sizes, (len(batches),))
    positive = (sizes > 0) & (sizes < np.inf)
    valid = checks.require(positive, "sizes[{0}] is {value}; expected more than 0", sizes)
    counts, dealt = of_counts(batches, sizes / sizes.sum(), capacity)
    available, dtype = _read_counts(counts)
    question = ask(
        available, dtype, policy, discount, reward_range, return_range, confidence,
        horizon=None, initial=initial, num_pairs=num_pairs,
    )  # fmt: skip
    valid &= counts_in_range(counts, question)
    found = parts.joint_parts(counts, dealt, (question,), _effort(capacity, max_iterations))
    return parts.intersect(found, valid)


@promoting
def betting(
    episodes: Episodes,
    policy: ArrayLike,
    discount: ArrayLike,
    *,
    discount_stops: bool,
    reward_range: ArrayLike = None,
    return_range: ArrayLike = None,
    confidence: ArrayLike = 0.95,
    horizon: int | None = None,
) -> LowerUpper:
    """Certify a policy's value by betting on importance-weighted returns.

    It needs `episodes.behavior_probability`, and suits a small log from a logger near the target.
    Cut episodes, and actions that the logger never takes, widen it and leave it valid.
    Probabilities count as rounded, unless `episodes.exact_probabilities` is set. No episode may
    have been dropped for its actions; where the log shows that, the result is the whole range.
    `discount_stops` is True for episodes that `sample_episodes` stopped at this very discount.
    False is for a real log, and is always safe. The other options are those of `pairwise`.

    >>> mdp = jo.envs.figure_one(0.5, discount=0.9)
    >>> episodes = jo.sample_episodes(jax.random.key(0), mdp, [0, 0], 1000)
    >>> lower, upper = jo.certificates.betting(
    ...     episodes, [0, 0], 0.9, discount_stops=True, reward_range=(0, 1)
    ... )
    >>> bool(1.5 < lower < 1.818 < upper < 2.7)
    True
    """
    available, dtype = _read_episodes(episodes)
    question = ask(
        available, dtype, policy, discount, reward_range, return_range, confidence, horizon
    )
    valid = episodes_in_range(episodes, question)
    return parts.intersect(parts.betting_part(episodes, question, discount_stops), valid)


@promoting
def intersection(
    key: PRNGKeyArray,
    episodes: Episodes,
    policy: ArrayLike,
    discount: ArrayLike,
    *,
    discount_stops: bool,
    reward_range: ArrayLike = None,
    return_range: ArrayLike = None,
    confidence: ArrayLike = 0.95,
    horizon: int | None = None,
    initial: ArrayLike = None,
    num_pairs: ArrayLike = None,
    capacity: int | None = None,
) -> LowerUpper:
    """Certify a policy's value from independent episodes, with every part that applies.

    This is `report.certified`. The number of episodes must not depend on their outcomes. They are
    dealt into batches by the key and their content, so their order does not matter, and the key
    may be the one that sampled them.
    Betting joins in if there are logging probabilities and no `initial`, with half the risk below
    5,000 episodes and a tenth from there on. `capacity` is that of `jo.count`; the other options
    are those of `pairwise` and `betting`.

    >>> mdp = jo.envs.figure_one(0.5, discount=0.9)
    >>> episodes = jo.sample_episodes(jax.random.key(0), mdp, [0, 0], 1000)
    >>> lower, upper = jo.certificates.intersection(
    ...     jax.random.key(1), episodes, [0, 0], 0.9, discount_stops=True, reward_range=(0, 1)
    ... )
    >>> bool(1.5 < lower < 1.818 < upper < 2.3)
    True
    """
    check_key(key)
    available, dtype = _read_episodes(episodes)
    question = ask(
        available, dtype, policy, discount, reward_range, return_range, confidence,
        horizon=horizon, initial=initial, num_pairs=num_pairs,
    )  # fmt: skip
    valid = episodes_in_range(episodes, question)
    bets = episodes.behavior_probability is not None and initial is None
    effort = parts.Effort(capacity)
    found, fits = parts.all_parts(key, episodes, (question,), bets, discount_stops, effort)
    return parts.intersect(found, valid & fits)


@promoting
def difference(
    key: PRNGKeyArray,
    episodes: Episodes,
    policy: ArrayLike,
    baseline: ArrayLike,
    discount: ArrayLike,
    *,
    discount_stops: bool,
    reward_range: ArrayLike = None,
    return_range: ArrayLike = None,
    confidence: ArrayLike = 0.95,
    horizon: int | None = None,
    initial: ArrayLike = None,
    num_pairs: ArrayLike = None,
    capacity: int | None = None,
) -> LowerUpper:
    """Certify a policy's value less a baseline policy's, from independent episodes.

    The more often the two act alike, the narrower the interval. A `baseline` of None stands for
    the logged behavior, whose value is the mean return from the log's own starts. The range must
    hold for the baseline too, and `num_pairs` is the larger of their numbers. The other options
    are those of `intersection`.

    >>> mdp = jo.envs.figure_one(0.5, discount=0.9)
    >>> episodes = jo.sample_episodes(jax.random.key(0), mdp, [0, 0], 1000)
    >>> lower, upper = jo.certificates.difference(
    ...     jax.random.key(1), episodes, [0, 0], None, 0.9, discount_stops=True, reward_range=(0, 1)
    ... )
    >>> bool(-1 < lower < 0 < upper < 1)
    True
    """
    check_key(key)
    if baseline is None and initial is not None:
        raise ValueError("no certificate applies: " + OTHER_STARTS)
    available, dtype = _read_episodes(episodes)
    known = discount, reward_range, return_range, confidence, horizon, initial, num_pairs
    questions = tuple(
        ask(available, dtype, x, *known)
        for x in ((policy,) if baseline is None else (policy, baseline))
    )
    valid = episodes_in_range(episodes, questions[0]) & (questions[-1].discount >= 0)
    bets = episodes.behavior_probability is not None and initial is None
    run = parts.gain_parts if baseline is None else parts.all_parts
    found, fits = run(key, episodes, questions, bets, discount_stops, parts.Effort(capacity))
    return parts.intersect(found, valid & fits)


def _read_counts(counts: Counts) -> tuple[Array, np.dtype]:
    check_counts(counts)
    return counts.layout.available, counts.cells.sum.dtype


def _read_episodes(episodes: Episodes) -> tuple[Array, np.dtype]:
    check_episodes(episodes)
    if episodes.cluster is not None:
        raise ValueError("no certificate applies: " + CLUSTERED)
    return episodes.available, episodes.reward.dtype


def _effort(capacity: int | None, max_iterations: int) -> parts.Effort:
    limit = checks.whole_number("max_iterations", max_iterations, 1)
    return parts.Effort(capacity, min(limit, 2**31 - 1))
