"""Published ways to choose a policy from data: the forms of SPIBB, and a Bernstein penalty."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.checks import read_probabilities
from jaxoff.data.counts import Counts, as_floats, frequencies
from jaxoff.data.mdp import MDP
from jaxoff.decisions.iteration import Choice, Respond, iterate
from jaxoff.estimators.model import estimate
from jaxoff.estimators.moments import informative_steps, sample_variances
from jaxoff.estimators.unseen import Unseen
from jaxoff.runtime import Array, ArrayLike, bisect, cast, divide, kernel, namespace, promoting
from jaxoff.runtime.arrays import rounding
from jaxoff.solvers.backup import lookahead, on_device

SCALE = 0.01
_SWEEPS = 16
_MAX_ITERATIONS = 100_000


@promoting
def baseline_bootstrapping(
    counts: Counts,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    threshold: ArrayLike = 10,
    behavior: ArrayLike = None,
    unseen: Unseen = "pooled",
    at_most: bool = False,
) -> Choice:
    """Find the estimated model's best policy that equals the baseline on thinly sampled pairs.

    This is Pi_b-SPIBB (Laroche, Trichelair and Tachet des Combes, 2019): pi(a | s) = b(a | s)
    wherever n(s, a) < threshold, and the rest of a state's mass goes to the best other action.
    In the estimated model it is worth at least the baseline. The paper's guarantee for the true
    model needs thresholds far above those that are useful.

    Args:
        counts: The data.
        discount: From 0 to 1.
        reward: The rewards, if known, as in `jo.estimate`.
        initial: The [S] start probabilities or the start state, if known.
        threshold: The steps that a pair needs before its probability may change.
        behavior: The logging policy b, which is the baseline. By default, the logged frequencies.
        unseen: The rule for a pair without data, as in `jo.estimate`. The paper's is "terminate".
        at_most: Let a thinly sampled pair lose probability, though never gain it: Pi_<=b-SPIBB.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.chain(2), np.full((2, 2), 0.5), 100)
    >>> jo.decisions.baseline_bootstrapping(counts, 0.9).policy.tolist()
    [[0.0, 1.0], [0.0, 1.0]]
    """
    model = estimate(counts, discount, reward, initial, unseen=unseen)
    threshold = checks.scalar("threshold", threshold, 0, np.inf)
    baseline, valid = _baseline(counts, behavior, model)
    free = (counts.visits >= threshold) & model.available
    return _bootstrapped(model, baseline, free, valid & (threshold >= 0), bool(at_most))


def _baseline(counts: Counts, behavior: ArrayLike, model: MDP) -> tuple[Array, Array]:
    given = frequencies(counts) if behavior is None else behavior
    return read_probabilities(given, model.available, model.probability.dtype, "behavior")


@kernel("at_most")
def _bootstrapped(model: MDP, baseline: Array, free: Array, valid: Array, at_most: bool) -> Choice:
    model = on_device(model)
    # Each action may take up to `room` of the mass that can move, and the best are served first.
    kept = jnp.where(free | at_most, 0, baseline)
    movable = (baseline - kept).sum(axis=1, keepdims=True)
    room, order = jnp.where(free, movable, baseline - kept), np.arange(model.num_actions)

    def respond(q: Float[Array, "S A"]) -> tuple[Array, Array]:
        own, other = q[:, :, None], q[:, None]
        ahead = (other > own) | ((other == own) & (order[None] < order[:, None])[None])
        left = movable - jnp.where(ahead, room[:, None], 0).sum(axis=2)
        return kept + jnp.clip(left, 0, room), jnp.zeros_like(q[:, 0])

    # The start decides ties. Stored studies of Pi_b-SPIBB resume only if it stays the baseline.
    start = _warm_start(model, baseline, respond) if at_most else baseline
    return iterate(model, start, respond, slack=0).flagged(valid)


def _warm_start(model: MDP, baseline: Array, respond: Respond) -> Float[Array, "S A"]:
    """Return a policy from a few sweeps, which cost less than the solves that they save."""

    def sweep(_: Array, values: Array) -> Array:
        q = lookahead(model, values)
        return (respond(q)[0] * q).sum(axis=1)

    values = jax.lax.fori_loop(0, _SWEEPS, sweep, jnp.zeros_like(model.initial))
    q = lookahead(model, values)
    best = respond(q)[0]
    gains = ((best - baseline) * q).sum(axis=1, keepdims=True) > rounding(q).max()
    return jnp.where(gains & (model.discount < 1), best, baseline)  # At 1 it might never end.


@promoting
def soft_baseline_bootstrapping(
    counts: Counts,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    budget: ArrayLike = 1,
    confidence: ArrayLike = 0.95,
    behavior: ArrayLike = None,
    unseen: Unseen = "pooled",
) -> Choice:
    """Find the estimated model's best policy that strays little from the baseline where unsure.

    This is Exact-Soft-SPIBB (Nadjahi, Laroche and Tachet des Combes, 2019). In each state,

        sum_a e(s, a) |pi(a | s) - b(a | s)| <= budget,    e = sqrt(2 ln(2 S A / delta) / n),

    where n is the pair's count and delta = 1 - confidence, which may be 1. A pair without data
    keeps the baseline's probability. The other arguments are those of `baseline_bootstrapping`.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.chain(2), np.full((2, 2), 0.5), 100)
    >>> jo.decisions.soft_baseline_bootstrapping(counts, 0.9).policy.tolist()
    [[0.0, 1.0], [0.0, 1.0]]
    """
    model = estimate(counts, discount, reward, initial, unseen=unseen)
    budget = checks.scalar("budget", budget, 0, np.inf, "[)")
    risk = 1 - checks.scalar("confidence", confidence, 0, 1, "[)")
    baseline, valid = _baseline(counts, behavior, model)
    allowed = budget / (2 * namespace(risk).log(2 * baseline.size / risk)) ** 0.5
    visits, allowed = as_floats(counts).visits, cast(allowed, baseline.dtype)
    return _softly_bootstrapped(model, baseline, visits, allowed, valid & (allowed >= 0))


@kernel()
def _softly_bootstrapped(
    model: MDP, baseline: Array, visits: Array, allowed: Array, valid: Array
) -> Choice:
    model = on_device(model)
    seen = (visits > 0) & model.available
    error = jnp.where(seen, jax.lax.rsqrt(jnp.where(seen, visits, 1)), 0)

    def respond(q: Float[Array, "S A"]) -> tuple[Array, Array]:
        return _best_within(q, baseline, seen, error, allowed), jnp.zeros_like(q[:, 0])

    return iterate(model, baseline, respond, slack=0).flagged(valid)


def _best_within(
    q: Float[Array, "S A"], baseline: Array, seen: Array, error: Array, allowed: Array
) -> Float[Array, "S A"]:
    """Solve each state's linear program, by bisection on the price of a unit of the budget."""

    def priced(price: Float[Array, "S 1"]) -> tuple[Array, Array]:
        net = jnp.where(seen, q - price * error, -jnp.inf)
        given = jnp.where(seen & (q + price * error < net.max(1, keepdims=True)), baseline, 0)
        best = jax.nn.one_hot(net.argmax(axis=1), q.shape[1], dtype=q.dtype)
        change = best * given.sum(axis=1, keepdims=True) - given
        return change, (error * jnp.abs(change)).sum(axis=1, keepdims=True)

    # At this price no move pays. The best policy mixes those on either side of the right one.
    least = jnp.where(seen, error, 1).min(axis=1, keepdims=True)
    top = jnp.ptp(q, axis=1, keepdims=True) / least
    turns = jnp.finfo(q.dtype).nmant + 16
    ends = bisect(lambda price: priced(price)[1] <= allowed, 0 * top, top, turns)
    (bold, more), (timid, less) = map(priced, ends)
    share = jnp.where(more > allowed, divide(allowed - less, more - less), 1)
    return jnp.maximum(baseline + timid + share * (bold - timid), 0)


@promoting
def lower_bound_penalty(
    counts: Counts,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    value_range: ArrayLike,
    scale: ArrayLike = SCALE,
    confidence: ArrayLike = 0.95,
) -> Choice:
    """Find the greedy policy of VI-LCB (Li, Shi, Chen, Chi and Wei, 2022; equations 27 and 28).

    From v = low, it repeats q = max(r + discount * P v - b, low), with the penalty

        b = min(max(sqrt(c L var / n), 2 c L W / n), W) + 5 W g / N,    L = ln(N / (g delta)).

    Here n is the pair's count, N the total, W = high - low, c the scale, delta = 1 - confidence,
    and g = 1 - discount, or 1 / N if that is more. `var` is the sample variance of
    r + discount * v(s'), where the paper, whose rewards are known, has that of v(s'). The paper's
    guarantee is for a scale of 144, at which realistic logs give no signal. The default is chosen
    by measurement, and with it the value is not a proved bound.

    Args:
        counts: The data.
        discount: From 0 to 1.
        reward: The [S, A] mean rewards, if known.
        initial: The [S] start probabilities or the start state, if known.
        value_range: A (low, high) known to hold every state's value.
        scale: The paper's constant c_b.
        confidence: Between 0 and 1.

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.chain(2), np.full((2, 2), 0.5), 100)
    >>> jo.decisions.lower_bound_penalty(counts, 0.9, value_range=(0, 10)).policy.tolist()
    [[0.0, 1.0], [0.0, 1.0]]
    """
    model = estimate(counts, discount, reward, initial)
    ends, valid = checks.number_range("value_range", value_range)
    scale = checks.scalar("scale", scale, 0, np.inf, "[)")
    risk = 1 - checks.scalar("confidence", confidence, 0, 1, "()")
    ends, scale, risk = (cast(x, model.probability.dtype) for x in (ends, scale, risk))
    return _iterated(model, as_floats(counts), ends, scale, risk, valid, reward is not None)


@kernel("known_reward")
def _iterated(
    model: MDP,
    counts: Counts,
    ends: Array,
    scale: Array,
    risk: Array,
    valid: Array,
    known_reward: bool,
) -> Choice:
    model, low, width = on_device(model), ends[0], ends[1] - ends[0]
    steps = informative_steps(counts, model.discount)
    total = jnp.maximum(steps.sum(), 1)
    leak = jnp.maximum(1 - model.discount, 1 / total)
    rate = scale * jnp.log(total / (leak * risk)) / jnp.maximum(steps, 1)
    rounding = 8 * jnp.finfo(ends.dtype).eps * jnp.abs(ends).max()

    def penalised(values: Float[Array, " S"]) -> Float[Array, "S A"]:
        variance = sample_variances(counts, model.discount, values, known_reward=known_reward)
        bound = jnp.minimum(jnp.maximum(jnp.sqrt(rate * variance), 2 * rate * width), width)
        penalty = jnp.where(steps > 0, bound, width) + 5 * width * leak / total
        return jnp.where(model.available, lookahead(model, values) - penalty, -jnp.inf)

    def back_up(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        values, _, _, count = carry
        q = penalised(values)
        new = jnp.where(model.terminal, 0, jnp.clip(q.max(axis=1), low, ends[1]))
        # Among actions that tie at the floor, the one that fell least below it is taken.
        return new, q.argmax(axis=1).astype(jnp.int32), jnp.abs(new - values).max(), count + 1

    enough = jnp.maximum(1e-7 * width * jnp.maximum(leak, 1e-3), rounding)
    first = jnp.where(model.terminal, 0, low), jnp.zeros(model.num_states, jnp.int32)
    values, action, change, _ = jax.lax.while_loop(
        lambda c: (c[2] > enough) & (c[3] < _MAX_ITERATIONS),
        back_up,
        (*first, jnp.full_like(low, jnp.inf), jnp.int32(0)),
    )
    policy = jax.nn.one_hot(action, model.num_actions, dtype=bool) & model.available
    found = Choice(policy.astype(ends.dtype), (model.initial * values).sum(), change <= enough)
    return found.flagged(valid)
