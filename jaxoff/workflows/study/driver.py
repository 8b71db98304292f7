"""The main job: many datasets sampled, estimated and solved, beside the exact truth."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.checks import read_probabilities
from jaxoff.data.mdp import MDP, check_model
from jaxoff.estimators.model import check_estimator
from jaxoff.estimators.transitions import Estimator, sample_mean
from jaxoff.estimators.unseen import RULES, Unseen
from jaxoff.methods.method import Method, model_based
from jaxoff.runtime import ArrayLike, concrete, workflow_settings
from jaxoff.runtime.chunks import DEFAULT_MEMORY, chunks, joined
from jaxoff.runtime.interrupts import interruptible
from jaxoff.runtime.tuning import earlier_tuning
from jaxoff.sampling.bits import check_key
from jaxoff.sampling.graph import read_request
from jaxoff.solvers.control import solve
from jaxoff.workflows.study import kernels
from jaxoff.workflows.study.faults import check_faults
from jaxoff.workflows.study.file import OtherResults, describe, resumed
from jaxoff.workflows.study.result import Head, Study, assemble, told

MAX_DATASETS = 2**31
OneEstimator = Estimator | Method


@interruptible()
def study(
    key: PRNGKeyArray,
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    num_episodes: int | Sequence[int] = 1000,
    num_datasets: int = 1024,
    *,
    estimator: OneEstimator | Sequence[OneEstimator] | Mapping[str, OneEstimator] = sample_mean,
    unseen: Unseen = "pooled",
    estimate_reward: bool = False,
    estimate_initial: bool = False,
    horizon: int | None = None,
    step_limit: int | None = None,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
    output: str | os.PathLike[str] | None = None,
) -> Study:
    """Draw many datasets under `behavior`, and estimate the value of `target` from each.

    It computes in float64 whatever JAX's setting, on every core, device and process; under
    `jax.distributed`, all processes must make the same call. Dataset i comes from
    `jax.random.fold_in(key, i)`, whatever the chunking or the number of datasets.

    Args:
        key: A JAX random key.
        mdp: The true model.
        behavior: The policy that collects the data: [S, A] probabilities or [S] actions.
        target: The policy to evaluate.
        num_episodes: Episodes per dataset, or a list. Each larger dataset extends the smaller.
        num_datasets: How many datasets.
        estimator: A transition estimator from `jo.estimators` or a method from `jo.methods`; or
            a list of them, or a dictionary by name. All see the same datasets.
        unseen: The rule for pairs without data; see `jo.estimate`.
        estimate_reward: Estimate the mean rewards too. By default the reward of each outcome is
            known. Where rewards depend only on the pair, as in the paper, that is their mean.
        estimate_initial: Estimate the start distribution too.
        horizon: Count only this many steps towards the value.
        step_limit: Cut each sampled episode off after this many steps.
        memory: The budget in bytes for the datasets that each device works on.
        progress: Show a progress bar once a run has taken a few seconds.
        output: A JSON Lines file that keeps the results as they come. The same call resumes
            from it, also with more datasets, and `jo.load_study` reads it.

    >>> mdp, uniform = jo.envs.chain(), np.full((5, 2), 0.5)
    >>> result = jo.study(jax.random.key(0), mdp, uniform, [1] * 5, num_datasets=256)
    >>> print(f"{result.truth:.3f} {result.rmse:.2f}")
    7.301 0.02
    """
    if not concrete(key, mdp, behavior, target):
        raise TypeError("study cannot be traced; compose sample_counts, estimate and value instead")
    check_model(mdp)
    sizes, methods = _sizes(num_episodes), _methods(estimator)
    num_datasets = checks.whole_number("num_datasets", num_datasets, 1)
    if num_datasets > MAX_DATASETS:
        raise ValueError(f"num_datasets is {num_datasets:,}, and the limit is {MAX_DATASETS:,}")
    checks.one_of("unseen", unseen, *RULES)
    with workflow_settings():
        key, request = _free_key(key), read_request(mdp, behavior, step_limit, np.float64)
        mdp = request.mdp
        target, _ = read_probabilities(target, mdp.available, np.dtype(np.float64), "target")
        known = not estimate_reward, not estimate_initial
        task = kernels.make_task(request, target, unseen, *known, horizon)
        names = tuple(method.name for method in methods)
        several = isinstance(estimator, Sequence | Mapping)
        # A size or an estimator that was not given as a list gets no axis.
        head = Head(
            truth=float(task.truth),
            num_episodes=sizes if np.ndim(num_episodes) else sizes[0],
            estimator=names if several else names[0],
        )

        def planned() -> Callable[..., Iterator[kernels.Results]]:
            run, bytes_each = kernels.prepare(key, request, task, sorted(set(sizes)), methods)
            return functools.partial(_compute, run, bytes_each, names, memory, progress)

        def complete(first: kernels.Results) -> Head:
            return head._replace(optimum=None if first.achieved is None else _optimum(mdp, horizon))

        if output is not None:
            file = Path(output), describe(key, request, task)
            return _continued(lambda: resumed(*file, planned(), complete, num_datasets))
        parts = planned()(range(num_datasets))
        first = next(parts)
        return assemble(complete(first), told(task.settings), joined([first, *parts])._asdict())


def _compute(
    run: Callable[[np.ndarray], kernels.Results],
    bytes_each: float,
    names: tuple[str, ...],
    memory: float,
    progress: bool,
    numbers: range,
    limit: int | None = None,
) -> Iterator[kernels.Results]:
    for part in chunks(
        run,
        numbers,
        bytes_each=bytes_each,
        memory=memory,
        progress=progress and not limit,
        distributed=True,
        limit=limit,
    ):
        check_faults(part.estimates, names)
        yield part


def _continued(resume: Callable[[], Study]) -> Study:
    """Resume a file with today's samplers or, if they did not write it, with the earlier ones."""
    with contextlib.suppress(OtherResults):
        return resume()
    with earlier_tuning():
        return resume()


def _free_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Return the same key, typed, and tied to no device."""
    check_key(key)
    data = jax.device_get(jax.random.key_data(key))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def _optimum(mdp: MDP, horizon: int | None) -> float:
    if horizon is not None:
        raise ValueError("regret is measured without a horizon; drop it, or the choice of policy")
    solution = solve(mdp)
    if not solution.converged:
        raise ValueError("regret needs the model's optimal value, and it has no finite one")
    return float(np.dot(mdp.initial, np.where(mdp.initial > 0, solution.values, 0)))


def _sizes(num_episodes: int | Sequence[int]) -> tuple[int, ...]:
    listed = list(num_episodes) if np.ndim(num_episodes) else [num_episodes]  # type: ignore[arg-type]
    if not listed:
        raise ValueError("num_episodes is an empty list")
    return tuple(checks.whole_number("num_episodes", size, 1) for size in listed)


def _methods(estimator: object) -> tuple[Method, ...]:
    if isinstance(estimator, Mapping):
        named = estimator.items()
        methods = [dataclasses.replace(_method(x), name=str(name)) for name, x in named]
    elif isinstance(estimator, Sequence) and not isinstance(estimator, str):
        methods = [_method(x) for x in estimator]
    else:
        methods = [_method(estimator)]
    names = [method.name for method in methods]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"estimators need distinct names, got {names}; a dictionary names them")
    return tuple(methods)


def _method(estimator: Any) -> Method:
    if isinstance(estimator, Method):
        return estimator
    check_estimator(estimator)
    return model_based(estimator)
