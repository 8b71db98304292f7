"""A study of a family of problems, which draws a new one for each dataset inside compiled code."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Key, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_model, with_discount
from jaxoff.methods.faults import NOT_TRACEABLE
from jaxoff.methods.method import Method
from jaxoff.methods.rewards import Told
from jaxoff.methods.task import Options, Results, Task, make_task
from jaxoff.runtime import Array, kernel, pytree
from jaxoff.runtime.devices import spread
from jaxoff.runtime.kernels import on_cpu, unoptimised
from jaxoff.sampling import bits, counts, walking
from jaxoff.sampling.episodes import ample_steps, within_limit
from jaxoff.sampling.graph import Draw, episode_lengths, read_request, rescaled
from jaxoff.workflows.study import kernels, sweep
from jaxoff.workflows.study.kernels import Each

Problem = Callable[[PRNGKeyArray], tuple[MDP, Any, Any]]
_LANES = 32
_PROBLEM_KEY = 1  # Dataset i's problem is drawn from fold_in(fold_in(key, i), 1).


@pytree
class _Drawn:
    """One problem of the family, in float64."""

    mdp: MDP
    behaviors: list[Array]
    target: Array
    names: tuple[str, ...] | None = jax.tree.static()


class _Prepared(NamedTuple):
    """One case of a problem. `samplers` lists each one under the stages that it draws."""

    task: Task
    samplers: dict[tuple[int, ...], Any]
    lengths: Float[Array, " 2"] | None
    suits: Bool[Array, ""]


class Family:
    """A function that draws problems. Its first one is checked as a concrete problem is.

    Attributes:
        cases: Those of the first problem.
        behaviors: The names of the behaviors, if the function returns several.
    """

    def __init__(
        self, key: PRNGKeyArray, problem: Problem, discounts: sweep.Discounts, options: Options
    ) -> None:
        self.key, self.problem, self.discounts, self.options = key, problem, discounts, options
        self.first = jax.tree.map(np.asarray, _one_at_a_time(problem)(self._problem_key(0)))
        if np.isnan(self.first.mdp.discount):
            problem(self._problem_key(0))  # Outside `jit`, it raises an error that says why.
        self.behaviors, given = self.first.names, self.first.behaviors
        behavior = dict(zip(self.behaviors, given, strict=True)) if self.behaviors else given[0]
        self.cases = self._cases(self.first.mdp, behavior, self.first.target)

    def _problem_key(self, dataset: int) -> PRNGKeyArray:
        return bits.side_key(jax.random.fold_in(self.key, dataset), _PROBLEM_KEY)

    def _cases(self, mdp: MDP, behavior: Any, target: Any) -> list[sweep.Case]:
        return sweep.read_cases(mdp, behavior, target, self.discounts, self.options)

    def prepare(self, sizes: list[int], methods: tuple[Method, ...]) -> tuple[kernels.Run, float]:
        """Plan the study; also return the bytes that each dataset needs."""
        room = math.inf
        for request, _ in self.cases:
            counts.refuse_if_too_long(request, sizes[-1])
        if kernels.reads_episodes(methods):
            room = max(self._room(case.request.lengths, sizes[-1]) for case in self.cases)
        # Building a problem's tables takes about twenty arrays of twice as many arcs as cells.
        building = 320 * self.first.mdp.probability.size
        bytes_each = kernels.scoring_bytes(self.cases[0].task, room, methods) + building
        return functools.partial(self._run, sizes, methods), bytes_each

    def _room(self, lengths: Any, size: int) -> int:
        """Return an ample capacity, rounded up so far that most chunks share their code."""
        limit = self.options.step_limit
        room = 1 << (ample_steps(lengths[0], lengths[1], limit, size) - 1).bit_length()
        return within_limit(room if limit is None else min(room, limit * size), size)

    def _run(self, sizes: list[int], methods: tuple[Method, ...], datasets: np.ndarray) -> Results:
        keys, parts, references = bits.dataset_keys(self.key, datasets), [], []
        drawn = _problems(keys, self.problem)
        steps = None if kernels.reads_episodes(methods) else tuple(kernels.increments(sizes))
        cases = itertools.product(drawn.behaviors, self.discounts or [None])
        for (behavior, discount), first in zip(cases, self.cases, strict=True):
            problem = (drawn.mdp, behavior, drawn.target), discount, self.options, steps
            told = _told(first)
            ready = _prepared(*problem, told)
            if told == "arrival" and not np.all(ready.suits):
                ready = _prepared(*problem, "outcome")
            parts += self._scores(ready, sizes, methods, keys)
            references.append(_references(ready, parts[-1].achieved is not None))
        return kernels.stacked(parts)._replace(references=np.stack(references, axis=1))

    def _scores(
        self, ready: _Prepared, sizes: list[int], methods: tuple[Method, ...], keys: Array
    ) -> list[Results]:
        valid, task = ~np.isnan(ready.task.truth), Each(ready.task)
        samplers = {i: Each((x, valid)) for stages, x in ready.samplers.items() for i in stages}
        if ready.lengths is None:
            draws = [samplers[stage] for stage in range(len(sizes))]
            return kernels.from_counts(draws, task, kernels.increments(sizes), methods, keys)
        lengths = np.fmin(ready.lengths, self.options.step_limit or np.inf)[valid]
        rooms = [self._room(lengths.max(axis=0, initial=0), size) for size in sizes]
        return kernels.from_episodes(samplers[0], task, sizes, rooms, methods, keys)

    def check(self, first: int, part: Results) -> None:
        """Raise if a problem is unsound, in the chunk that begins at dataset `first`."""
        assert part.references is not None
        wanted = 1 if part.achieved is None else 2
        for index in np.flatnonzero(np.isnan(part.references[..., :wanted]).any(axis=(1, 2)))[:1]:
            try:
                self._explain(first + int(index), part.achieved is not None)
            except ValueError as error:
                raise ValueError(f"in the problem of dataset {first + index}, {error}") from None

    def _explain(self, dataset: int, chosen: bool) -> NoReturn:
        """Draw a problem outside `jit`, where its checks can say what is wrong."""
        cases = self._cases(*self.problem(self._problem_key(dataset)))
        for case, first in zip(cases, self.cases, strict=True):
            if chosen:
                sweep.checked_optimum_and_baseline(case)
            if _told(first) == "pair" != _told(case):
                raise ValueError(
                    "the rewards depend on the outcome, and in the first problem they do not; "
                    "pass estimate_reward=True"
                )
        raise ValueError("the model or a policy is invalid under jit, though not outside it")


def _told(case: sweep.Case) -> Told:
    """Return the cheapest form that holds what is known of a case's rewards."""
    table = case.task.outcome_reward
    if table is None:
        return "nothing" if case.task.reward is None else "pair"
    return "outcome" if len(table.link) else "arrival"


def _drawn(problem: Problem, key: PRNGKeyArray) -> _Drawn:
    try:
        found = problem(key)
    except NOT_TRACEABLE as error:
        raise TypeError(
            "a study's problem runs under jit and vmap, so it cannot read its key or its arrays "
            "in Python. Use jax.random and jax.numpy in place of NumPy"
        ) from error
    if not isinstance(found, tuple | list) or len(found) != 3:
        raise TypeError(
            f"a problem must return (mdp, behavior, target), got {type(found).__name__}"
        )
    check_model(mdp := found[0].unshared() if isinstance(found[0], MDP) else found[0])
    wide = with_discount(mdp, jnp.asarray(mdp.discount, np.float64))
    names, behaviors = sweep.read_behaviors(found[1])
    mdp = wide if mdp.probability.dtype == np.float64 else rescaled(wide)
    return _Drawn(mdp, behaviors, checks.numeric("target", found[2]), names)


@functools.lru_cache(maxsize=64)
def _one_at_a_time(problem: Problem) -> Callable[[PRNGKeyArray], _Drawn]:
    return (unoptimised if on_cpu() else kernel())(lambda key: _drawn(problem, key))


@kernel("problem")
def _problems(keys: Key[Array, " D"], problem: Problem) -> _Drawn:
    return spread(lambda _, key: _drawn(problem, bits.side_key(key, _PROBLEM_KEY)), (), keys)


@kernel("options", "steps", "told")
def _prepared(
    problems: tuple[MDP, Array, Array],
    discount: Array | None,
    options: Options,
    steps: tuple[int, ...] | None,
    told: Told,
) -> _Prepared:
    """Plan to draw `steps` more episodes at each stage, or without them to record episodes."""

    def one(discount: Array | None, mdp: MDP, behavior: Array, target: Array) -> _Prepared:
        mdp = mdp if discount is None else with_discount(mdp, discount)
        stops = options.discount_stops
        request = read_request(mdp, behavior, options.step_limit, discount_stops=stops)
        task, suits = make_task(request, target, options, told)
        if steps is None:
            lengths = episode_lengths(request.logged, request.behavior)
            return _Prepared(task, {(0,): walking.tables(request.graph)}, lengths, suits)
        draws = counts.choose(request, steps)
        samplers = {tuple(i for i, y in enumerate(draws) if y is x): _widened(x) for x in draws}
        return _Prepared(task, samplers, None, suits)

    return spread(one, discount, *problems)


def _widened(draw: Draw) -> Draw:
    """Give a walk more lanes, since datasets with tables of their own are not walked together."""

    def is_walk(x: object) -> bool:
        return isinstance(x, walking.Tables)

    def widened(x: Any) -> Any:
        return dataclasses.replace(x, lanes=max(x.lanes, _LANES)) if is_walk(x) else x

    return jax.tree.map(widened, draw, is_leaf=is_walk)


def _references(ready: _Prepared, chosen: bool) -> Float[np.ndarray, "D 3"]:
    """Return each problem's true value, optimum and baseline. The first is NaN if it is unsound."""
    task = ready.task
    truth = np.where(ready.suits, task.truth, np.nan)[:, None]
    others = _optima(task.mdp, task.legend.behavior) if chosen else np.full((len(truth), 2), np.nan)
    return np.hstack([truth, others])


@kernel()
def _optima(mdp: MDP, behavior: Array) -> Float[Array, "D 2"]:
    tile = kernels.family_tile(mdp)
    return spread(lambda _, *x: sweep.optimum_and_baseline(*x), (), mdp, behavior, tile=tile)
