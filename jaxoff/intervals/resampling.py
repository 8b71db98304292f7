"""Re-estimates values with random weights on the clusters.

The weights are exponential, as in the Bayesian bootstrap. Unlike draws with replacement, they
never lose a pair or an exit. A model that can be solved stays so, and all resamples share one
`Support`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxoff.intervals import refits
from jaxoff.intervals.clusters import Steps
from jaxoff.intervals.fits import Fit
from jaxoff.intervals.problem import Problem
from jaxoff.intervals.refits import Target
from jaxoff.intervals.sums import roomy, stored
from jaxoff.intervals.support import Support, outcomes, support
from jaxoff.runtime import Array, kernel, lookup, namespace, on_cpu, pytree, scatter
from jaxoff.sampling import bits

_LANES = 16  # XLA's CPU scatters slow down tenfold on longer vectors.
_FEWER_LANES, _LARGE_BYTES = 4, 2**24


@pytree
class Resampling:
    """What all resamples of M policies share.

    Attributes:
        support: The log, arranged.
        targets: The policies that have to be solved, stacked.
        reward: The point estimate's rewards.
        initial: Its start distribution.
        discount: Its discount.
        clusters: Each cluster's sum of rewards and number of episodes, if a policy needs them.
        column: Each policy's place among the targets, or -1 if it is worth the mean return.
        solved: Whether each policy has a point estimate.
        num_weights: The rows of a table of weights, some of them spare.
        horizon: The number of steps that count, if limited.
    """

    support: Support
    targets: Target
    reward: Float[Array, " P"]
    initial: Float[Array, " S"]
    discount: Float[Array, ""]
    clusters: Float[Array, "2 N+1"] | None
    column: Int[Array, " M"]
    solved: Bool[Array, " M"]
    num_weights: int = jax.tree.static()
    horizon: int | None = jax.tree.static()

    @property
    def bytes_each(self) -> int:
        """About how much memory one resample takes."""
        states, flows = len(self.initial), self.support.flows
        rows = max(len(flows.group), len(self.support.steps.group))
        solver = 2 * states**2 if states <= refits.MAX_DIRECT else 16 * states
        floats = self.num_weights + rows + flows.size + 6 * len(self.reward) + solver
        return floats * self.reward.dtype.itemsize

    @property
    def lanes(self) -> int:
        """How many resamples a CPU solves together."""
        return _LANES if self.bytes_each < _LARGE_BYTES else _FEWER_LANES


def prepare(problem: Problem, steps: Steps, fits: Sequence[Fit]) -> Resampling:
    """Do the work that does not depend on the weights."""
    xp, model = namespace(problem, steps, fits), problem.model
    whole = xp is np and _is_whole(problem, steps)
    plain = np.array([whole and x.logged.all() and not x.released.any() for x in fits])
    others = [x for x, easy in zip(fits, plain, strict=True) if not easy] or fits[:1]
    used = xp.stack([x.policy > 0 for x in others]).any(axis=0)
    arranged = support(problem, steps, used, xp.stack([_jumps(problem, x) for x in others]).any())
    targets = [_target(problem, arranged, x) for x in others]
    size = roomy(len(steps.owner) + 1)
    return Resampling(
        arranged,
        jax.tree.map(lambda *xs: xp.stack(xs), *targets),
        lookup(model.pair_reward.ravel(), arranged.pairs),
        model.initial,
        model.discount,
        _returns(steps, size) if plain.any() else None,
        np.where(plain, -1, np.cumsum(~plain) - 1),
        xp.isfinite(xp.stack([x.point.value for x in fits])),
        size,
        problem.horizon,
    )


def _is_whole(problem: Problem, steps: Steps) -> bool:
    """Tell whether the logged behavior's value is the episodes' mean return, under any weights.

    It is if nothing is discounted or given, and each episode is a path from its start to its end.
    The weighted counts then solve the equations of the occupancy.
    """
    given = problem.known_reward or problem.known_initial or problem.horizon is not None
    if given or problem.model.discount != 1 or (steps.cluster == len(steps.owner)).any():
        return False
    kind, successor = (x[steps.bin] for x in outcomes(problem))
    firsts = np.flatnonzero(np.roll(kind, 1))
    if (kind > 1).any() or not kind[-1] or len(firsts) != len(steps.first):
        return False
    state, cluster = np.roll(successor, 1), np.roll(steps.cluster, 1)
    state[firsts], cluster[firsts] = steps.first, steps.owner
    joined = state == steps.pair // problem.counts.num_actions
    return bool((joined & (cluster == steps.cluster)).all())


def _returns(steps: Steps, size: int) -> Float[Array, "2 N+1"]:
    nothing = np.zeros(size, steps.reward.dtype)
    earned = scatter(nothing, steps.cluster + 1, steps.reward)
    return np.stack([earned, scatter(nothing, steps.owner + 1, 1)])


def _jumps(problem: Problem, fit: Fit) -> Bool[Array, ""]:
    """Tell whether a policy reaches a pair that takes the whole dataset's row."""
    shared = problem.model.background
    assert shared is not None
    takes = fit.released | (shared.weight.sum(axis=2) > 0)
    return (takes & (fit.solved.slopes.occupancy > 0)).any()


def _target(problem: Problem, arranged: Support, fit: Fit) -> Target:
    xp = namespace(problem, fit)
    logged = fit.logged & (problem.counts.visits.sum(axis=1) > 0)
    policy, released = (lookup(x.ravel(), arranged.pairs) for x in (fit.policy, fit.released))
    # A policy without a value reaches nothing, so that no time goes into solving for it.
    occupancy = xp.where(xp.isfinite(fit.point.value), fit.solved.slopes.occupancy.sum(axis=1), 0)
    logged = lookup(logged, arranged.states)
    return Target(policy * arranged.listed, logged, released, fit.solved.values, occupancy)


@kernel()
def resample(key: PRNGKeyArray, numbers: Array, shared: Resampling) -> Float[Array, "B M"]:
    """Return the policies' values in each of the resamples with these `numbers`."""
    shared, size = jax.lax.optimization_barrier(shared), len(numbers)
    lanes = min(size, shared.lanes) if on_cpu() else size

    def run(numbers: Array) -> Float[Array, "B M"]:
        return _values(shared, stored(weights(key, numbers, shared.num_weights)))

    groups = jnp.resize(numbers, (-(-size // lanes), lanes))
    return jax.lax.map(run, groups).reshape(groups.size, -1)[:size]


def weights(key: PRNGKeyArray, numbers: Array, size: int) -> Float[Array, "N+1 B"]:
    """Return a row of zeros, then each cluster's positive weight in each resample."""
    drawn = bits.substreams(bits.split(bits.seed(key), numbers), size).high
    # A weight needs few digits, and float32 keeps the table in cache and its logarithm vectorised.
    uniform = ((drawn >> 9).astype(np.int32).astype(np.float32) + 0.5) * 2.0**-23
    return jnp.where(jnp.arange(size)[:, None] > 0, -jnp.log(uniform), 0)


def _values(shared: Resampling, table: Float[Array, "N+1 B"]) -> Float[Array, "B M"]:
    def weight(cluster: Array) -> Array:
        return lookup(table, cluster).astype(shared.reward.dtype)

    arranged, initial = shared.support, shared.initial[:, None]
    models = refits.refit(arranged, weight, shared.reward)
    if arranged.starts is not None:
        starts = arranged.starts.total(weight)
        initial = starts / starts.sum(axis=0, keepdims=True)

    def value(target: Target) -> Float[Array, " B"]:
        # A zero that XLA cannot foresee keeps it from storing each step's weight before the loop.
        zero = (target.policy[0] < 0).astype(np.int32)
        chains = refits.induce(
            arranged, lambda x: weight(x + zero), models, target, shared.discount
        )
        return refits.start_values(chains, initial, target, shared.horizon)

    found = jax.lax.map(value, shared.targets)
    if shared.clusters is not None:
        sums = jnp.matmul(shared.clusters, table.astype(found.dtype), precision="highest")
        found = jnp.vstack([found, sums[0] / sums[1]])
    return jnp.where(shared.solved[:, None], found[shared.column], jnp.nan).T
