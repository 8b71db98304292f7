"""Safe policy improvement with baseline bootstrapping."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.arrays import Array, ArrayLike, kernel, promoting
from jaxoff.data.counts import Counts, frequencies
from jaxoff.data.mdp import MDP
from jaxoff.data.policy import read_probabilities
from jaxoff.decisions.iteration import Choice, iterate
from jaxoff.estimators.model import estimate
from jaxoff.estimators.unseen import Unseen
from jaxoff.solvers.backup import on_device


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

    >>> counts = jo.sample_counts(jax.random.key(0), jo.envs.chain(2), np.full((2, 2), 0.5), 100)
    >>> jo.decisions.baseline_bootstrapping(counts, 0.9).policy.tolist()
    [[0.0, 1.0], [0.0, 1.0]]
    """
    model = estimate(counts, discount, reward, initial, unseen=unseen)
    threshold = checks.scalar("threshold", threshold, 0, np.inf)
    given = frequencies(counts) if behavior is None else behavior
    baseline, valid = read_probabilities(
        given, model.available, model.probability.dtype, "behavior"
    )
    free = (counts.visits >= threshold) & model.available
    return _bootstrapped(model, baseline, free, valid & (threshold >= 0))


@kernel()
def _bootstrapped(model: MDP, baseline: Array, free: Array, valid: Array) -> Choice:
    model = on_device(model)
    movable = jnp.where(free, baseline, 0).sum(axis=1, keepdims=True)

    def respond(q: Float[Array, "S A"]) -> tuple[Array, Array]:
        best = jax.nn.one_hot(jnp.where(free, q, -jnp.inf).argmax(axis=1), q.shape[1], dtype=bool)
        return jnp.where(free, jnp.where(best, movable, 0), baseline), jnp.zeros_like(q[:, 0])

    return iterate(model, baseline, respond, slack=0).flagged(valid)
