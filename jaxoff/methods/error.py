"""A study's mean error as a function that can be differentiated, by the score-function method."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_model
from jaxoff.estimators.transitions import sample_mean
from jaxoff.estimators.unseen import Unseen
from jaxoff.methods.faults import check_faults
from jaxoff.methods.method import Method
from jaxoff.methods.rewards import Told, varies_by_outcome
from jaxoff.methods.task import (
    OneEstimator,
    Task,
    make_task,
    read_method,
    read_options,
    score,
    told_of,
)
from jaxoff.runtime import Array, ArrayLike, concrete, divide, kernel, promoting
from jaxoff.sampling import bits, counts, walking
from jaxoff.sampling.episodes import as_episodes, checked_capacity, draw_paths
from jaxoff.sampling.graph import Draw, read_request, rebuilt
from jaxoff.sampling.tallies import arc_counts, tally_arcs

Loss = Callable[[Float[Array, ""], Float[Array, ""]], Float[Array, ""]]


def squared_error(estimate: Float[Array, ""], truth: Float[Array, ""]) -> Float[Array, ""]:
    """Return the default loss."""
    return (estimate - truth) ** 2


@promoting
def study_error(
    key: PRNGKeyArray,
    mdp: MDP,
    behavior: ArrayLike,
    target: ArrayLike,
    num_episodes: int = 1000,
    num_datasets: int = 1024,
    *,
    estimator: OneEstimator = sample_mean,
    loss: Loss = squared_error,
    unseen: Unseen = "pooled",
    estimate_reward: bool = False,
    estimate_initial: bool = False,
    horizon: int | None = None,
    step_limit: int | None = None,
    discount_stops: bool = True,
    observation: ArrayLike = None,
    capacity: int | None = None,
) -> Float[Array, ""]:
    """Return an estimator's mean squared error over many datasets, in a form that `grad` takes.

    The gradient in the behavior, the true model and the target is an unbiased estimate of that
    of the expected loss: the mean of grad L + (L - b) grad ln P(counts), where b is the other
    datasets' mean loss. It holds for probabilities above 0, and rows count as rescaled to sum to
    1. All datasets form one batch, in the inputs' dtype. If any of them fails, the result is NaN,
    or an error if the inputs are concrete. The other arguments are those of `jo.study`.

    Args:
        loss: A function of an estimate and its truth, to average instead of their squared gap.
        capacity: Room for a dataset's steps, if the method reads episodes; see `sample_episodes`.

    >>> problem = jax.random.key(0), jo.envs.figure_one(0.5), [0, 0], [0, 0]
    >>> print(f"{jo.study_error(*problem, num_episodes=20):.1f}")  # The variance 2, over 20.
    0.1
    """
    bits.check_key(key)
    check_model(mdp)
    method, size = read_method(estimator), checks.whole_number("num_episodes", num_episodes, 1)
    datasets = np.arange(checks.whole_number("num_datasets", num_datasets, 2), dtype=np.uint32)
    known = estimate_reward, estimate_initial
    options = read_options(unseen, *known, horizon, step_limit, discount_stops, observation)
    mdp = mdp.unshared()
    fixed: tuple[MDP, Array] = jax.tree.map(checks.without_tangent, (mdp, behavior))
    request = read_request(*fixed, step_limit, discount_stops=discount_stops, merge_stops=False)
    counts.refuse_if_too_long(request, size)
    room = checked_capacity(request, size, capacity) if method.needs_episodes else None
    sampler = counts.choose(request, [size])[0] if room is None else walking.tables(request.graph)
    if not concrete(mdp, behavior):
        request = rebuilt(request, mdp, behavior)

    def mean(told: Told) -> Array:
        task, _ = make_task(request, target, options, told)
        problem = task, sampler, request.graph.probability, size, room
        found, estimates = _mean_loss(bits.dataset_keys(key, datasets), *problem, method, loss)
        if concrete(estimates):
            check_faults(np.asarray(estimates)[:, None], [method.name])
            checks.require(np.isfinite(estimates), f"{method.name} failed on dataset {{0}}")
        return found

    if concrete(mdp):
        return mean(told_of(mdp, options))
    if options.estimate_reward or mdp.cell_reward is None:
        return mean("nothing" if options.estimate_reward else "pair")
    forms = functools.partial(mean, "outcome"), functools.partial(mean, "pair")
    return jax.lax.cond(varies_by_outcome(request.mdp), *forms)


@kernel("num_episodes", "capacity", "method", "loss")
def _mean_loss(
    keys: Array,
    task: Task,
    sampler: Draw | walking.Tables,
    probability: Float[Array, " E"],
    num_episodes: int,
    capacity: int | None,
    method: Method,
    loss: Loss,
) -> tuple[Float[Array, ""], Float[Array, " D"]]:
    """Return the mean loss and the estimates. `probability` is that of each arc."""
    valid, log_probability = ~jnp.isnan(task.truth), jnp.log(probability + (probability == 0))
    # Only its derivative matters, and with a value of 0 it adds no rounding error.
    log_probability -= jax.lax.stop_gradient(log_probability)

    def one(key: PRNGKeyArray) -> tuple[Array, Array, Array]:
        if isinstance(sampler, walking.Tables):
            paths = draw_paths(key, sampler, valid, num_episodes, capacity or 0)
            arcs, episodes = arc_counts(task.legend, paths), as_episodes(task.legend, paths)
            fits = episodes.valid
        else:
            size = jnp.asarray(float(num_episodes) if num_episodes >= 2**31 else num_episodes)
            (arcs, fits), episodes = counts.draw_arcs(key, sampler, size, valid), None
        found = score(key, task, tally_arcs(task.legend, arcs, fits), episodes, (method,))
        estimate = found.estimates[0]
        return loss(estimate, found.truths[0]), (arcs * log_probability).sum(), estimate

    losses, log_likelihood, estimates = jax.vmap(one)(keys)
    others = jax.lax.stop_gradient(divide(losses.sum() - losses, len(losses) - 1))
    mean = (losses + (losses - others) * jnp.expm1(log_likelihood)).mean()
    return mean * jnp.where(jnp.isfinite(estimates).all(), 1, jnp.nan), estimates
