"""What a study compiles: drawing a chunk of datasets, and scoring methods on it."""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Key, PRNGKeyArray

from jaxoff.data.mdp import MDP
from jaxoff.methods.method import Method
from jaxoff.methods.task import Results, Task, score
from jaxoff.runtime import Array, kernel, pytree
from jaxoff.runtime.devices import replicated, spread
from jaxoff.runtime.memo import remembering
from jaxoff.runtime.tuning import tuning
from jaxoff.sampling import bits, counts, walking
from jaxoff.sampling.episodes import Paths, as_episodes, checked_capacity, draw_paths
from jaxoff.sampling.graph import Draw, Request
from jaxoff.sampling.tallies import is_sparse, tally_arcs, tally_paths
from jaxoff.solvers.linear.resolvent import batch_tile, is_direct
from jaxoff.workflows.study.sweep import Case

T = TypeVar("T")
# Maps dataset numbers to scores of shape [datasets, cases x sizes, methods].
Run = Callable[[np.ndarray], Results]


@pytree
class Each:
    """Marks arrays that have an entry for each dataset, as those of a family do."""

    items: Any


def prepare(
    key: PRNGKeyArray, cases: list[Case], sizes: list[int], methods: tuple[Method, ...]
) -> tuple[Run, float]:
    """Plan the study of one problem; also return the bytes that each dataset needs."""
    requests, task = [case.request for case in cases], cases[0].task
    for request in requests:
        counts.refuse_if_too_long(request, sizes[-1])
    parts: list[Callable[[Array], list[Results]]] = []
    if reads_episodes(methods) or all(counts.sparse_capacity(x, sizes[-1]) for x in requests):
        rooms = [max(checked_capacity(x, size, None) for x in requests) for size in sizes]
        for request, own in cases:
            walk = _walk_on_devices(request), np.True_
            parts.append(functools.partial(from_episodes, walk, own, sizes, rooms, methods))
        bytes_each = scoring_bytes(task, rooms[-1], methods)
    else:
        steps, drawing = increments(sizes), 0
        for request, own in cases:
            draws = [(draw, np.True_) for draw in _draws_on_devices(request, steps)]
            parts.append(functools.partial(from_counts, draws, own, steps, methods))
            drawing = max(drawing, *(counts.working_bytes(draw) for draw, _ in draws))
        bytes_each = scoring_bytes(task, math.inf, methods) + drawing

    def run(datasets: np.ndarray) -> Results:
        keys = bits.dataset_keys(key, datasets)
        return stacked([scores for part in parts for scores in part(keys)])

    return run, bytes_each


def reads_episodes(methods: tuple[Method, ...]) -> bool:
    """Tell whether any method needs whole episodes."""
    return any(method.needs_episodes for method in methods)


def increments(sizes: list[int]) -> list[int]:
    """Return how many episodes each size adds to the one before."""
    return [int(step) for step in np.diff([0, *sizes])]


@remembering
def _walk_on_devices(request: Request) -> walking.Tables:
    return replicated(walking.tables(request.graph))


@remembering
def _draws_on_devices(request: Request, steps: list[int]) -> list[Draw]:
    return replicated(counts.choose(request, steps))


def scoring_bytes(task: Task, capacity: float, methods: tuple[Method, ...]) -> float:
    """Estimate what tallying one dataset and running the methods on it needs."""
    cells, (states, actions) = task.legend.reward.size, task.legend.behavior.shape
    tallying, pairs = 16 * len(task.legend.event), states * actions
    if is_sparse(task.legend, capacity):
        cells, tallying = 2 * int(pairs + capacity), 64 * int(capacity)
    solving = 3 * states**2 if is_direct(states, cells) else 24 * states
    steps = 20 * capacity if reads_episodes(methods) else 0
    return tallying + 8 * len(methods) * (6 * cells + 8 * pairs + solving + steps)


def from_counts(
    draws: list[Any],
    task: Task | Each,
    steps: list[int],
    methods: tuple[Method, ...],
    keys: Key[Array, " D"],
) -> list[Results]:
    """Score each size. Each of `draws` is a sampler, with whether its problem is valid."""
    drawn, parts = None, []
    for stage, draw, step in zip(itertools.count(), draws, steps):
        new = _draw(keys, draw, np.int64(step), np.uint32(stage))
        drawn = new if drawn is None else (drawn[0] + new[0], drawn[1] & new[1])
        parts.append(_score_counts(keys, task, drawn, methods))
    return parts


def from_episodes(
    walk: Any,
    task: Task | Each,
    sizes: list[int],
    rooms: list[int],
    methods: tuple[Method, ...],
    keys: Key[Array, " D"],
) -> list[Results]:
    """Score each size. `walk` is a walk's tables, with whether their problem is valid."""
    paths = _paths(keys, walk, sizes[-1], rooms[-1])
    return [_score_paths(keys, task, paths, methods, *x) for x in zip(sizes, rooms, strict=True)]


def stacked(parts: list[Results]) -> Results:
    """Put the cases and sizes on the second axis."""
    return jax.tree.map(lambda *xs: np.stack(xs, axis=1), *parts)


def _mapped(
    function: Callable[..., T], given: Any, shared: Any, *batched: Any, tile: int = sys.maxsize
) -> T:
    """Map `function(given, shared, *item)` over the datasets, which share `given` unless `Each`."""
    if isinstance(given, Each):
        batched = given.items, *batched
        return spread(lambda x, own, *item: function(own, x, *item), shared, *batched, tile=tile)
    return spread(lambda x, *item: function(*x, *item), (given, shared), *batched, tile=tile)


@kernel()
def _draw(keys: Key[Array, " D"], draw: Any, size: Array, stage: Array) -> tuple[Array, Array]:
    def one(draw: tuple[Draw, Array], shared: tuple, key: PRNGKeyArray) -> tuple[Array, Array]:
        return counts.draw_arcs(key, draw[0], shared[0], draw[1], shared[1])

    return _mapped(
        one, draw, (size, stage), keys, tile=1 if isinstance(draw, Each) else sys.maxsize
    )


@kernel("num_episodes", "capacity")
def _paths(keys: Key[Array, " D"], walk: Any, num_episodes: int, capacity: int) -> Paths:
    return _mapped(
        lambda x, _, key: draw_paths(key, x[0], x[1], num_episodes, capacity), walk, (), keys
    )


@kernel("methods")
def _score_counts(
    keys: Key[Array, " D"],
    task: Task | Each,
    drawn: tuple[Array, Array],
    methods: tuple[Method, ...],
) -> Results:
    def one(task: Task, _: tuple, key: PRNGKeyArray, drawn: tuple[Array, Array]) -> Results:
        return score(key, task, tally_arcs(task.legend, *drawn), None, methods)

    return _mapped(one, task, (), keys, drawn, tile=_tile(task, 0))


@kernel("methods", "num_episodes", "capacity")
def _score_paths(
    keys: Key[Array, " D"],
    task: Task | Each,
    paths: Paths,
    methods: tuple[Method, ...],
    num_episodes: int,
    capacity: int,
) -> Results:
    def one(task: Task, _: tuple, key: PRNGKeyArray, paths: Paths) -> Results:
        paths = paths.first(num_episodes, capacity, len(task.legend.event))
        steps = as_episodes(task.legend, paths) if reads_episodes(methods) else None
        return score(key, task, tally_paths(task.legend, paths), steps, methods)

    return _mapped(one, task, (), keys, paths, tile=_tile(task, capacity))


def _tile(task: Task | Each, capacity: int) -> int:
    if isinstance(task, Each):
        return family_tile(task.items.mdp, capacity)
    return batch_tile(task.mdp.num_states, task.legend.reward.size + capacity)


def family_tile(models: MDP, capacity: int = 0) -> int:
    """Return how many of a stack of problems a CPU should work on together.

    Only small systems are solved as a batch. Larger ones would just wait for each other's loops.
    """
    cells, size = math.prod(models.probability.shape[1:]), models.num_states
    return batch_tile(size, cells + capacity) if size <= tuning().small_system else 1
