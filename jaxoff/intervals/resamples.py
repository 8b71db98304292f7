"""Re-estimates values with random weights on the clusters.

The weights are exponential, as in the Bayesian bootstrap. Unlike draws with replacement, they
never lose a pair or an exit. A model that can be solved stays so, and all resamples share one
`Support`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray, UInt32

from jaxoff.data.blocks import Tallied
from jaxoff.data.episodes import cluster_of
from jaxoff.data.tally import recount
from jaxoff.estimators.transitions import sample_mean
from jaxoff.intervals import refits
from jaxoff.intervals.analysis import Analysis
from jaxoff.intervals.clusters import Steps, locate
from jaxoff.intervals.fit import Fit
from jaxoff.intervals.influence import Imputed, estimated, unknown_successor
from jaxoff.intervals.problem import Problem, Settings, Target
from jaxoff.intervals.refits import Listed
from jaxoff.intervals.support import Support, outcomes, roomy, stored, support
from jaxoff.runtime import Array, concrete, kernel, lookup, namespace, on_cpu, pytree, scatter
from jaxoff.sampling import bits

_LANES = 16  # XLA's CPU scatters slow down tenfold on longer vectors.
_FEWER_LANES, _LARGE_BYTES = 4, 2**24


class Resampler(NamedTuple):
    """A prepared bootstrap.

    Attributes:
        run: Takes a key and the numbers of B resamples to the [B, M] values of the policies.
        lanes: How many resamples go well together.
        bytes_each: About how much memory one takes.
    """

    run: Callable[[PRNGKeyArray, Array], Float[Array, "B M"]]
    lanes: int
    bytes_each: int


def resampler(data: Tallied, analysis: Analysis) -> Resampler:
    """Prepare to resample the estimates of an analysis."""
    problem, settings = analysis.problem, analysis.problem.settings
    if settings.estimator is sample_mean and settings.unseen == "pooled":
        shared = prepare(problem, locate(data.episodes, data.cell, problem), analysis.fits)
        shared = jax.device_put(shared) if concrete(shared) else shared
        return Resampler(functools.partial(resample, shared), shared.lanes, shared.bytes_each)
    policies = [(fit.target, fit.loops) for fit in analysis.fits]
    size = 16 * (problem.bins.sum.nbytes + data.episodes.reward.nbytes)
    return Resampler(functools.partial(reestimate, data, settings, policies), 1, size)


@kernel()
def reestimate(
    data: Tallied,
    settings: Settings,
    policies: Sequence[tuple[Target, Imputed]],
    key: PRNGKeyArray,
    numbers: UInt32[Array, " B"],
) -> Float[Array, "B M"]:
    """Resample any estimator, by counting the episodes again. `resample` is quicker by far."""
    episodes, layout = data.episodes, data.counts.layout

    def values(number: Array) -> Float[Array, " M"]:
        weight = weights(key, number[None], episodes.num_episodes + 1)[1:, 0].astype(
            episodes.reward.dtype
        )
        counts = recount(episodes, layout, data.cell, weight[cluster_of(episodes)])
        return jnp.stack([estimated(counts, settings, *x)[0] for x in policies])

    return jax.lax.map(values, numbers)


@pytree
class Resampling:
    """What all resamples of M policies share.

    Attributes:
        support: The log, arranged.
        targets: The policies that have to be solved, stacked.
        reward: The point estimate's rewards.
        initial: The start distribution, if it is known.
        discount: The discount.
        clusters: Each cluster's sum of rewards and number of episodes, if a policy needs them.
        column: Each policy's place among the targets, or -1 if it is worth the mean return.
        solved: Whether each policy has a point estimate.
        num_weights: The rows of a table of weights, some of them spare.
        horizon: The number of steps that count, if limited.
    """

    support: Support
    targets: Listed
    reward: Float[Array, " P"]
    initial: Float[Array, " S"] | None
    discount: Float[Array, ""]
    clusters: Float[Array, "2 N+1"] | None
    column: Int[Array, " M"]
    solved: Bool[Array, " M"]
    num_weights: int = jax.tree.static()
    horizon: int | None = jax.tree.static()

    @property
    def bytes_each(self) -> int:
        """About how much memory one resample takes."""
        states, flows = self.support.links.size, self.support.flows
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
    xp, settings = namespace(problem, steps, fits), problem.settings
    whole = xp is np and _is_whole(problem, steps)
    live = problem.layout.available.any(axis=1)
    plain = np.array(
        [whole and x.target.logged[live].all() and not x.loops.pairs.any() for x in fits]
    )
    others = [x for x, easy in zip(fits, plain, strict=True) if not easy] or fits[:1]
    used = xp.stack([x.target.policy(problem.counts) > 0 for x in others]).any(axis=0)
    arranged = support(problem, steps, used, xp.stack([_jumps(problem, x) for x in others]).any())
    targets = [_target(problem, arranged, x) for x in others]
    size = roomy(len(steps.owner) + 1)
    return Resampling(
        arranged,
        jax.tree.map(lambda *xs: xp.stack(xs), *targets),
        lookup(fits[0].values.reward.ravel(), arranged.pairs),
        settings.initial,
        settings.discount,
        _returns(steps, size) if plain.any() else None,
        np.where(plain, -1, np.cumsum(~plain) - 1),
        xp.isfinite(xp.stack([x.point.value for x in fits])),
        size,
        settings.horizon,
    )


def _is_whole(problem: Problem, steps: Steps) -> bool:
    """Tell whether the logged behavior's value is the episodes' mean return, under any weights.

    It is if nothing is discounted or given, and each episode is a path from its start to its end.
    The weighted counts then solve the equations of the occupancy.
    """
    settings = problem.settings
    given = any(x is not None for x in (settings.reward, settings.initial, settings.horizon))
    if given or settings.discount != 1 or (steps.cluster == len(steps.owner)).any():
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
    steps = problem.steps
    dead_end = ~steps.continued.any(axis=1, keepdims=True)
    return (dead_end & (unknown_successor(steps) * fit.point.occupancy > 0)).any()


def _target(problem: Problem, arranged: Support, fit: Fit) -> Listed:
    xp = namespace(problem, fit)
    logged = lookup(fit.target.logged & problem.steps.visits.any(axis=1), arranged.states)
    tables = fit.target.policy(problem.counts), fit.loops.pairs
    policy, loops = (lookup(x.ravel(), arranged.pairs) for x in tables)
    # A policy without a value reaches nothing, so that no time goes into solving for it.
    occupancy = xp.where(xp.isfinite(fit.point.value), fit.point.occupancy.sum(axis=1), 0)
    after_loop = fit.loops.value[0, 0]
    return Listed(policy * arranged.listed, logged, loops, after_loop, fit.values.states, occupancy)


@kernel()
def resample(shared: Resampling, key: PRNGKeyArray, numbers: Array) -> Float[Array, "B M"]:
    """Return the policies' values in these resamples, for the default estimator and rule."""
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

    arranged = shared.support
    models = refits.refit(arranged, weight, shared.reward)
    if shared.initial is not None:
        initial = shared.initial[:, None]
    else:
        assert arranged.starts is not None
        starts = arranged.starts.total(weight)
        initial = starts / starts.sum(axis=0, keepdims=True)

    def value(target: Listed) -> Float[Array, " B"]:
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
