"""Draws models from the Dirichlet posterior, by giving every count a gamma weight."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.counts import Counts, Tally, as_floats
from jaxoff.data.layout import Packing, check_cells, lay_out
from jaxoff.data.mdp import MDP, check_like
from jaxoff.estimators.model import fitted, mean_rewards, read_known
from jaxoff.estimators.pooling import PairSteps
from jaxoff.estimators.transitions import sample_mean
from jaxoff.estimators.unseen import RULES, Unseen
from jaxoff.runtime import (
    Array,
    ArrayLike,
    cast,
    concrete,
    divide,
    fetched,
    fresh,
    kernel,
    lookup,
    namespace,
    possible,
    promoting,
)
from jaxoff.runtime.batching import batch_last
from jaxoff.sampling import bits, draws


@promoting
def sample_model(
    key: PRNGKeyArray,
    counts: Counts,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    prior: ArrayLike | MDP = None,
    prior_weight: ArrayLike = 1,
    unseen: Unseen = "pooled",
) -> MDP:
    """Draw a model from the posterior, in which each pair's row is Dirichlet(counts + prior).

    An outcome with no count and no prior stays impossible. Without a prior this is the Bayesian
    bootstrap, whose mean is `jo.estimate`. Unless they are given, the start is Dirichlet(starts),
    and each outcome's mean reward is normal, with the mean and variance of that bootstrap. Use
    `vmap` over keys for many models. The other arguments are those of `jo.estimate`.

    Args:
        key: A JAX random key.
        counts: The data.
        discount: From 0 to 1.
        reward: The rewards, if known. The prior says nothing about them.
        initial: The [S] start probabilities or the start state, if known.
        prior: Counts to add: one number for every successor, [S, A, S] numbers, or a model, whose
            probabilities count as one step of each pair.
        prior_weight: Multiplies the prior.
        unseen: The rule for a pair with neither data nor prior.

    >>> counts = jo.logs.empty_counts(2, 1)
    >>> model = jo.sample_model(jax.random.key(0), counts, 0.9, initial=0, prior=np.eye(2)[:, None])
    >>> model.to_dense().tolist()
    [[[1.0, 0.0]], [[0.0, 1.0]]]
    """
    bits.check_key(key)
    counts = fetched(counts) if isinstance(counts, Counts) else counts
    discount, reward, initial = read_known(counts, discount, reward, initial)
    checks.one_of("unseen", unseen, *RULES)
    counts, added = as_floats(counts), None
    if prior is not None:
        counts, added, valid = _with_prior(counts, prior, prior_weight)
        discount = checks.discount_factor(discount, valid)
    if concrete(counts) and _shows_every_pair(counts):
        unseen = "self_loop"  # No pair needs a rule, and this one is the cheapest.
    return _sample(key, counts, added, discount, reward, initial, unseen)


def _shows_every_pair(counts: Counts) -> bool:
    steps = PairSteps.of(counts)
    return bool(((steps.decided > 0) & (steps.undirected == 0))[counts.layout.available].all())


def _prior_outcomes(counts: Counts, prior: ArrayLike | MDP) -> tuple[Array, Array, Array, Array]:
    """Return the pair, successor, termination and count of each of the prior's outcomes."""
    available, size = counts.layout.available, counts.num_states
    if isinstance(prior, MDP):
        check_like("prior", prior, available.shape)
        prior = fetched(prior).unshared()
        mass = prior.probability + 0 * prior.discount  # An invalid model passes on its NaN.
        cells = prior.layout.cell_pair, prior.layout.next_state, prior.layout.terminated, mass
        kept = possible(mass != 0)
        return tuple(lookup(x.ravel(), kept) for x in cells)
    table = checks.numeric("prior", prior, (), (*available.shape, size))
    table = checks.number("prior", table, 0, np.inf, "[)")
    check_cells(available.size * size)
    table = namespace(table).broadcast_to(table, (*available.shape, size))
    pair, next_state = np.divmod(kept := possible(table != 0), size)
    return pair, next_state, lookup(~available.any(axis=1), next_state), lookup(table.ravel(), kept)


def _with_prior(
    counts: Counts, prior: ArrayLike | MDP, weight: ArrayLike
) -> tuple[Counts, Float[Array, "R K"], Bool[Array, ""]]:
    """Move the counts to a layout with the prior's outcomes too; also return the prior on it."""
    *theirs, mass = _prior_outcomes(counts, prior)
    mass = mass * checks.scalar("prior_weight", weight, 0, np.inf, "[)")
    xp, old, cells = namespace(counts, theirs, mass), counts.layout, counts.cells
    ours = old.cell_pair, old.next_state, old.terminated
    pair, next_state, ended = (xp.append(x, y) for x, y in zip(ours, theirs, strict=True))
    wanted = xp.append(cells.count > 0, lookup(old.available.ravel(), theirs[0]))
    pair = xp.where(wanted, pair, old.available.size)
    layout, cell, fits = lay_out(pair, next_state, ended, old.available, None)
    shape, own = layout.next_state.shape, cell[: cells.count.size].reshape(cells.count.shape)
    cells = jax.tree.map(xp.asarray, fresh(cells))
    added = Packing(layout, cell[own.size :]).place(cast(mass, cells.sum.dtype))
    counts = dataclasses.replace(counts, layout=layout, cells=cells.gathered(own, shape))
    return counts, added, fits & xp.isfinite(mass).all()


@kernel("unseen")
def _sample(
    key: PRNGKeyArray,
    counts: Counts,
    prior: Array | None,
    discount: Array,
    reward: Array | None,
    initial: Array | None,
    unseen: Unseen,
) -> MDP:
    layout, tallies = counts.layout, (counts.cells, counts.stopped, counts.censored)
    shapes = [tally.count for tally in tallies] + [counts.starts]
    shapes[0] += 0 if prior is None else prior
    logs = _jointly(lambda x: _log_gamma(bits.seed(key, 0), x), shapes)
    # Tiny shapes give draws that underflow, so where a pair has nothing larger it is rescaled.
    top = jnp.maximum(layout.per_pair(logs[0], "max"), jnp.maximum(logs[1], logs[2]))
    lift = jax.lax.stop_gradient(jnp.where(jnp.isfinite(top), jnp.minimum(top, 0), 0))
    lift = jnp.where(counts.visits < 1, lift, 0)
    weights = [
        jnp.exp(x - y) for x, y in zip(logs, (layout.per_cell(lift), lift, lift, 0), strict=True)
    ]
    means = [tally.mean for tally in tallies]
    if reward is None:
        noise = _jointly(lambda x: jax.random.normal(key, x.shape, x.dtype), means)
        means = [_drawn_mean(*x) for x in zip(tallies, noise, strict=True)]

    def weighted(weights: list[Array]) -> Counts:
        cells, stopped, censored = map(Tally.of, weights, means)
        return Counts(layout, cells, stopped, censored, weights[3], counts.valid)

    if reward is None:
        shown = jnp.where(counts.cells.count > 0, weights[0], 0)
        reward = mean_rewards(weighted([shown, *weights[1:]]), unseen)
    return fitted(weighted(weights), discount, reward, initial, unseen, sample_mean)[0]


def _drawn_mean(tally: Tally, noise: Array) -> Array:
    variance = divide(tally.variance, tally.count + 1)
    return tally.mean + noise * jnp.sqrt(jnp.where(variance > 0, variance, 1)) * (variance > 0)


def _jointly(draw: Callable[[Array], Array], arrays: list[Array]) -> list[Array]:
    """Draw for several arrays at once, which compiles the sampler once."""
    flat, restore = ravel_pytree(arrays)
    return restore(draw(flat))


def _log_gamma(stream: bits.Word, shape: Float[Array, " W"]) -> Float[Array, " W"]:
    """Draw log Gamma(shape), as Gamma(shape + 1) x U ** (1 / shape) if the shape is below 1."""
    small, positive = shape < 1, jnp.where(shape > 0, shape, 1)
    uniform = bits.uniform(
        bits.output(bits.substreams(bits.split(stream, 1), len(shape))), shape.dtype
    )
    larger = jnp.log(_gamma(bits.split(stream, 0), shape + small))
    return jnp.where(shape > 0, larger + small * jnp.log(uniform) / positive, -jnp.inf)


@jax.custom_jvp
def _gamma(stream: bits.Word, shape: Float[Array, " W"]) -> Float[Array, " W"]:
    return batch_last(lambda _, x: draws.gamma(x[0], x[1], len(x[1])))((), (stream, shape))


@_gamma.defjvp
def _gamma_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Move a draw with its shape so that it keeps its quantile."""
    draw = _gamma(*primals)
    return draw, jax.lax.random_gamma_grad(primals[1], draw) * tangents[1]
