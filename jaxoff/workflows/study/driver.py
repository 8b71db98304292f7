"""The main job: many datasets sampled, estimated and solved, beside the exact truth."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.mdp import MDP
from jaxoff.estimators.transitions import sample_mean
from jaxoff.estimators.unseen import Unseen
from jaxoff.methods.faults import check_faults
from jaxoff.methods.task import OneEstimator, Results, read_methods, read_options
from jaxoff.runtime import ArrayLike, concrete, workflow_settings
from jaxoff.runtime.chunks import DEFAULT_MEMORY, chunks, joined
from jaxoff.runtime.interrupts import interruptible
from jaxoff.sampling.bits import check_key
from jaxoff.workflows.study import file, kernels, sweep
from jaxoff.workflows.study.family import Family, Problem
from jaxoff.workflows.study.head import Head, assemble, told
from jaxoff.workflows.study.result import Study

MAX_DATASETS = 2**31


@interruptible()
def study(
    key: PRNGKeyArray,
    mdp: MDP | Problem,
    behavior: ArrayLike = None,
    target: ArrayLike = None,
    num_episodes: int | Sequence[int] = 1000,
    num_datasets: int = 1024,
    *,
    estimator: OneEstimator | Sequence[OneEstimator] | Mapping[str, OneEstimator] = sample_mean,
    unseen: Unseen = "pooled",
    estimate_reward: bool = False,
    estimate_initial: bool = False,
    discount: float | Sequence[float] | None = None,
    horizon: int | None = None,
    step_limit: int | None = None,
    discount_stops: bool = True,
    observation: ArrayLike = None,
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
        mdp: The true model. Or a function `problem(key) -> (mdp, behavior, target)`, which runs
            under `jit` and `vmap` and draws all three anew for each dataset.
        behavior: The policy that collects the data: [S, A] probabilities or [S] actions. Or
            several to sweep over, in a dictionary by name or a [B, S, A] array.
        target: The policy to evaluate.
        num_episodes: Episodes per dataset, or a list. Each larger dataset extends the smaller.
        num_datasets: How many datasets.
        estimator: A transition estimator from `jo.estimators` or a method from `jo.methods`; or
            a list of them, or a dictionary by name. All see the same datasets.
        unseen: The rule for pairs without data; see `jo.estimate`.
        estimate_reward: Estimate the mean rewards too. By default the reward of each outcome is
            known. Where rewards depend only on the pair, as in the paper, that is their mean.
        estimate_initial: Estimate the start distribution too.
        discount: A discount to replace the model's, or a list to sweep over.
        horizon: Count only this many steps towards the value.
        step_limit: Cut each sampled episode off after this many steps.
        discount_stops: If False, episodes run until they terminate or meet the step limit, as
            in a real log, and the discount applies only afterwards.
        observation: [S] integer labels, which are all that the estimators and the target see of
            the state. The target then has a row for each label, and rewards are estimated.
        memory: The budget in bytes for the datasets that each device works on.
        progress: Show a progress bar once a run has taken a few seconds.
        output: A JSON Lines file that keeps the results as they come. The same call resumes
            from it, also with more datasets, and `jo.load_study` reads it.

    >>> mdp, uniform = jo.envs.chain(), np.full((5, 2), 0.5)
    >>> result = jo.study(jax.random.key(0), mdp, uniform, [1] * 5, num_datasets=256)
    >>> print(f"{result.truth:.3f} {result.rmse:.2f}")
    7.301 0.02
    """
    _check_problem(key, mdp, behavior, target, discount)
    sizes, methods = _sizes(num_episodes), read_methods(estimator)
    num_datasets = checks.whole_number("num_datasets", num_datasets, 1)
    if num_datasets > MAX_DATASETS:
        raise ValueError(f"num_datasets is {num_datasets:,}, and the limit is {MAX_DATASETS:,}")
    known, discounts = (estimate_reward, estimate_initial), sweep.read_discounts(discount)
    options = read_options(unseen, *known, horizon, step_limit, discount_stops, observation)
    with workflow_settings():
        key, names = _free_key(key), tuple(method.name for method in methods)
        if callable(mdp):
            family = Family(key, mdp, discounts, options)
            cases, behaviors, prepare = family.cases, family.behaviors, family.prepare
        else:
            family, cases = None, sweep.read_cases(mdp, behavior, target, discounts, options)
            behaviors = sweep.read_behaviors(behavior)[0]
            prepare = functools.partial(kernels.prepare, key, cases)
        # An argument that was not given as a list gets no axis.
        head = Head(
            num_episodes=sizes if np.ndim(num_episodes) else sizes[0],
            estimator=names if isinstance(estimator, Sequence | Mapping) else names[0],
            behaviors=behaviors,
            discounts=discounts if np.ndim(discount) else None,  # type: ignore[arg-type]
        )
        complete = functools.partial(_with_values, head, cases, family is not None)
        run, bytes_each = prepare(sorted(set(sizes)), methods)
        compute = functools.partial(_compute, run, bytes_each, family, names, memory, progress)
        if output is not None:
            described = file.describe(key, cases, family is not None)
            return file.resumed(Path(output), described, compute, complete, num_datasets)
        parts = compute(range(num_datasets))
        first = next(parts)
        return assemble(complete(first), told(file.options_of(cases)), joined([first, *parts]))


def _check_problem(
    key: PRNGKeyArray, mdp: object, behavior: ArrayLike, target: ArrayLike, discount: ArrayLike
) -> None:
    policies = list(behavior.values()) if isinstance(behavior, Mapping) else behavior
    if not concrete(key, mdp, policies, target, discount):
        raise TypeError(
            "study cannot be traced; use jo.study_error, or compose sample_counts, estimate and "
            "value"
        )
    if callable(mdp) and not (behavior is None and target is None):
        raise TypeError(
            "a problem function returns its own behavior and target; pass num_episodes and "
            "num_datasets by name"
        )
    if not callable(mdp) and (behavior is None or target is None):
        raise TypeError(
            "study needs a model, a behavior and a target, or a function that draws them"
        )


def _with_values(head: Head, cases: list[sweep.Case], family: bool, first: Results) -> Head:
    """Add the exact values, once a first chunk shows whether any method chooses a policy."""
    head = head._replace(truth=tuple(float(case.task.truth) for case in cases))
    if first.achieved is not None:
        optimum, baseline = zip(*map(sweep.checked_optimum_and_baseline, cases), strict=True)
        head = head._replace(optimum=optimum, baseline=baseline)
    return head._replace(truth=None, optimum=None, baseline=None) if family else head


def _compute(
    run: kernels.Run,
    bytes_each: float,
    family: Family | None,
    names: tuple[str, ...],
    memory: float,
    progress: bool,
    numbers: range,
    limit: int | None = None,
) -> Iterator[Results]:
    done = numbers.start
    for part in chunks(
        run,
        numbers,
        bytes_each=bytes_each,
        memory=memory,
        progress=progress and not limit,
        distributed=True,
        limit=limit,
    ):
        if family is not None:
            family.check(done, part)
        check_faults(part.estimates, names)
        done += len(part.estimates)
        yield part


def _free_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Return the same key, typed, and tied to no device."""
    check_key(key)
    data = jax.device_get(jax.random.key_data(key))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def _sizes(num_episodes: int | Sequence[int]) -> tuple[int, ...]:
    listed = list(num_episodes) if np.ndim(num_episodes) else [num_episodes]  # type: ignore[arg-type]
    if not listed:
        raise ValueError("num_episodes is an empty list")
    return tuple(checks.whole_number("num_episodes", size, 1) for size in listed)
