"""What a study compiles: drawing a chunk of datasets, and scoring methods on it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Key, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.data.mdp import MDP
from jaxoff.estimators.rewards import OutcomeRewards, depends_on_outcome, outcome_rewards
from jaxoff.estimators.unseen import Unseen
from jaxoff.methods.method import Dataset, Method
from jaxoff.runtime import Array, kernel, pytree
from jaxoff.runtime.devices import replicated, spread
from jaxoff.runtime.memo import remembering
from jaxoff.sampling import bits, counts, walking
from jaxoff.sampling.episodes import Paths, as_episodes, checked_capacity, draw_paths
from jaxoff.sampling.graph import Draw, Legend, Request
from jaxoff.sampling.tallies import is_sparse, tally_arcs, tally_paths
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import evaluated, start_value
from jaxoff.solvers.evaluation import value
from jaxoff.solvers.linear.resolvent import batch_tile, is_direct
from jaxoff.solvers.reachability import reachable
from jaxoff.workflows.study.faults import marked, outcome_of

_THREEFRY = "threefry2x32"


@pytree
class Task:
    """What all the datasets of a study share. `needed` marks the pairs that the target can use."""

    mdp: MDP
    legend: Legend
    target: Float[Array, "S A"]
    truth: Float[Array, ""]
    needed: Bool[Array, "S A"]
    reward: Float[Array, "S A"] | None
    outcome_reward: OutcomeRewards | None
    initial: Float[Array, " S"] | None
    unseen: Unseen = jax.tree.static()
    horizon: int | None = jax.tree.static()
    step_limit: int | None = jax.tree.static()

    @property
    def settings(self) -> dict[str, Any]:
        """The options, as a study's file keeps them."""
        return {
            "unseen": self.unseen,
            "estimate_reward": self.reward is None and self.outcome_reward is None,
            **({} if self.outcome_reward is None else {"outcome_reward": True}),
            "estimate_initial": self.initial is None,
            "horizon": self.horizon,
            "step_limit": self.step_limit,
        }


class Results(NamedTuple):
    """The per-dataset fields of `Study`, with the methods on the last axis.

    A field that no method fills is None, and NaN for the methods that do not if another does.
    """

    estimates: Float[Array, "*shape"]
    missed: Bool[Array, "*shape"]
    truths: Float[Array, "*shape"]
    achieved: Float[Array, "*shape"] | None
    lower: Float[Array, "*shape"] | None
    upper: Float[Array, "*shape"] | None


@remembering
def make_task(
    request: Request,
    target: Float[Array, "S A"],
    unseen: Unseen,
    known_reward: bool,
    known_initial: bool,
    horizon: int | None,
) -> Task:
    """Solve for the truth, raising if the target has no value, and put the task on the devices."""
    mdp = request.mdp
    horizon = checks.limit("horizon", horizon)
    truth, states = evaluated(_truth, mdp, target, horizon, "target")
    needed = (np.asarray(states) > 0)[:, None] & (target > 0)
    by_outcome = known_reward and depends_on_outcome(mdp)
    task = Task(
        mdp=mdp,
        legend=request.legend,
        target=target,
        truth=np.asarray(truth),
        needed=needed,
        reward=mdp.reward if known_reward and not by_outcome else None,
        # At discount 0 no step shows its outcome, so only its reward tells what the pair pays.
        outcome_reward=outcome_rewards(mdp) if by_outcome and mdp.discount > 0 else None,
        initial=mdp.initial if known_initial else None,
        unseen=unseen,
        horizon=horizon,
        step_limit=request.step_limit,
    )
    return replicated(task)


def _truth(mdp: MDP, policy: Array, horizon: int | None) -> tuple[tuple[Array, Array], Array]:
    truth, solved = start_value(mdp, policy, horizon)
    states = reachable(induce(mdp, policy), mdp.initial, None if horizon is None else horizon - 1)
    return (truth, states.astype(truth.dtype)), solved


def prepare(
    key: PRNGKeyArray, request: Request, task: Task, sizes: list[int], methods: tuple[Method, ...]
) -> tuple[Callable[[np.ndarray], Results], float]:
    """Return a map from dataset numbers to [datasets, sizes, methods] scores, and bytes each."""
    counts.refuse_if_too_long(request, sizes[-1])
    whole = any(method.needs_episodes for method in methods)
    if whole or counts.sparse_capacity(request, sizes[-1]):
        rooms = [checked_capacity(request, size, None) for size in sizes]
        tables = _walk_on_devices(request)
        run = functools.partial(_from_episodes, key, tables, task, sizes, rooms, methods)
        return run, _bytes(task, rooms[-1], len(methods)) + whole * 160 * rooms[-1] * len(methods)
    steps = [int(step) for step in np.diff([0, *sizes])]
    draws = _draws_on_devices(request, steps)
    run = functools.partial(_from_counts, key, draws, task, steps, methods)
    return run, _bytes(task, math.inf, len(methods)) + max(map(counts.working_bytes, draws))


@remembering
def _walk_on_devices(request: Request) -> walking.Tables:
    return replicated(walking.tables(request.graph))


@remembering
def _draws_on_devices(request: Request, steps: list[int]) -> list[Draw]:
    return replicated(counts.choose(request, steps))


def _bytes(task: Task, capacity: float, num_methods: int) -> float:
    """Estimate what tallying one dataset and solving its models needs."""
    cells, states, pairs = task.legend.reward.size, len(task.target), task.target.size
    tallying = 16 * len(task.legend.event)
    if is_sparse(task.legend, capacity):
        cells, tallying = 2 * int(pairs + capacity), 64 * int(capacity)
    solving = 3 * states**2 if is_direct(states, cells) else 24 * states
    return tallying + 8 * num_methods * (6 * cells + 8 * pairs + solving)


def _from_counts(
    key: PRNGKeyArray,
    draws: list[Draw],
    task: Task,
    steps: list[int],
    methods: tuple[Method, ...],
    datasets: np.ndarray,
) -> Results:
    keys, drawn, parts = _keys(key, datasets), None, []
    for stage, draw, step in zip(itertools.count(), draws, steps):
        new = _draw(keys, draw, np.int64(step), np.uint32(stage))
        drawn = new if drawn is None else (drawn[0] + new[0], drawn[1] & new[1])
        parts.append(_score_counts(keys, task, drawn, methods))
    return _stacked(parts)


def _from_episodes(
    key: PRNGKeyArray,
    tables: walking.Tables,
    task: Task,
    sizes: list[int],
    rooms: list[int],
    methods: tuple[Method, ...],
    datasets: np.ndarray,
) -> Results:
    keys = _keys(key, datasets)
    paths = _paths(keys, tables, sizes[-1], rooms[-1])
    parts = [_score_paths(keys, task, paths, methods, *x) for x in zip(sizes, rooms, strict=True)]
    return _stacked(parts)


def _stacked(parts: list[Results]) -> Results:
    return jax.tree.map(lambda *xs: np.stack(xs, axis=1), *parts)


@kernel()
def _keys(key: PRNGKeyArray, datasets: Array) -> Key[Array, " D"]:
    # Under `vmap`, an "rbg" generator draws the whole batch from its first key.
    fold = functools.partial(jax.random.fold_in, key)
    return jax.vmap(fold)(datasets) if _is_threefry(key) else jax.lax.map(fold, datasets)


@kernel()
def _draw(
    keys: Key[Array, " D"], draw: Draw, num_episodes: Array, stage: Array
) -> tuple[Array, Array]:
    def one(shared: tuple[Draw, Array, Array], key: PRNGKeyArray) -> tuple[Array, Array]:
        return counts.draw_arcs(key, shared[0], shared[1], np.True_, shared[2])

    return spread(one, (draw, num_episodes, stage), keys)


@kernel("num_episodes", "capacity")
def _paths(
    keys: Key[Array, " D"], tables: walking.Tables, num_episodes: int, capacity: int
) -> Paths:
    return spread(lambda t, key: draw_paths(key, t, np.True_, num_episodes, capacity), tables, keys)


@kernel("methods")
def _score_counts(
    keys: Key[Array, " D"], task: Task, drawn: tuple[Array, Array], methods: tuple[Method, ...]
) -> Results:
    def one(task: Task, key: PRNGKeyArray, drawn: tuple[Array, Array]) -> Results:
        return _score(key, task, tally_arcs(task.legend, *drawn), None, methods)

    return spread(one, task, keys, drawn, tile=_tile(task, 0))


@kernel("methods", "num_episodes", "capacity")
def _score_paths(
    keys: Key[Array, " D"],
    task: Task,
    paths: Paths,
    methods: tuple[Method, ...],
    num_episodes: int,
    capacity: int,
) -> Results:
    def one(task: Task, key: PRNGKeyArray, paths: Paths) -> Results:
        paths = paths.first(num_episodes, capacity, len(task.legend.event))
        whole = any(method.needs_episodes for method in methods)
        steps = as_episodes(task.legend, paths) if whole else None
        return _score(key, task, tally_paths(task.legend, paths), steps, methods)

    return spread(one, task, keys, paths, tile=_tile(task, capacity))


def _tile(task: Task, capacity: int) -> int:
    return batch_tile(len(task.target), task.legend.reward.size + capacity)


def _score(
    key: PRNGKeyArray,
    task: Task,
    tallied: Counts,
    steps: Episodes | None,
    methods: tuple[Method, ...],
) -> Results:
    known = task.legend.behavior, task.target, task.mdp.discount, task.reward, task.initial
    settings = task.unseen, task.horizon, task.step_limit, task.outcome_reward
    data = Dataset(tallied, steps, _own_key(key), *known, *settings)
    missed = (task.needed & (tallied.outcomes == 0)).any()
    fields = zip(*(_run(method, task, data, missed) for method in methods), strict=True)
    return Results(*map(_over_methods, fields))


def _own_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Return a dataset's key for its methods, of a kind whose draws do not depend on the batch."""
    if not _is_threefry(key):
        words = jnp.stack(bits.seed(key, stage=np.uint32(2**32 - 1)))
        key = jax.random.wrap_key_data(words, impl=_THREEFRY)
    return jax.random.fold_in(key, 0)


def _is_threefry(key: PRNGKeyArray) -> bool:
    return jax.random.key_impl(key) == _THREEFRY


def _over_methods(field: tuple[Array | None, ...]) -> Array | None:
    if all(x is None for x in field):
        return None
    return jnp.stack([jnp.nan if x is None else x for x in field])


def _run(method: Method, task: Task, data: Dataset, missed: Array) -> Results:
    outcome = outcome_of(method, data)
    estimate = checks.numeric(f"the value of {method.name}", outcome.value, ())
    truth, horizon = task.truth, outcome.horizon or task.horizon
    if outcome.policy is not None or horizon != task.horizon:
        policy = task.target if outcome.policy is None else outcome.policy
        truth = value(task.mdp, policy, horizon=horizon)
    ok = data.counts.valid & jnp.isfinite(estimate) & jnp.isfinite(truth)
    achieved = None if outcome.policy is None else jnp.where(ok, truth, jnp.nan)
    # An interval may be sound where the point estimate fails, so it stands on its own.
    ends = [jnp.where(data.counts.valid, end, jnp.nan) for end in outcome.interval or ()]
    estimate = marked(jnp.where(ok, estimate, jnp.nan), outcome, data)
    return Results(estimate, missed, truth, achieved, *ends or (None, None))
