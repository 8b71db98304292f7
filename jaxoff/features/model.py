"""Fits the linear model to a log: its basis, its ridge, and each policy's solution."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.features import network, prior
from jaxoff.features.basis import Basis
from jaxoff.features.sample import BLOCK, Block, Sample, in_blocks
from jaxoff.features.system import Moments, Solution, solve

MAX_COEFFICIENTS = 4096
_WANTED = 1024  # With many actions, the kernel shrinks to keep the coefficients near this number.
_CENTRES, _PILOT_CENTRES, _STEPS_PER_CENTRE = (16, 256), 64, 32
_PILOT_STEPS = 2**13


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A basis with the moments of M policies on it, and their solutions.

    Attributes:
        sample: The log and the policies.
        basis: The basis.
        moments: Each policy's moments.
        ridge: The ridge that they share.
        solutions: Each policy's solution.
        noise: The standard deviation of each policy's errors.
    """

    sample: Sample
    basis: Basis
    moments: Sequence[Moments]
    ridge: Float[np.ndarray, "D D"]
    solutions: Sequence[Solution]
    noise: Float[np.ndarray, " M"]

    @functools.cached_property
    def posterior(self) -> Float[np.ndarray, "A K A K"]:
        """The covariance of one regression's coefficients, in units of the noise's variance."""
        shape = self.sample.episodes.num_actions, len(self.basis.groups)
        return prior.inverse(self.moments[0].gram + self.ridge).reshape(2 * shape)

    def within(self, kept: Bool[np.ndarray, " K"]) -> Float[np.ndarray, " M"]:
        """Return each policy's estimate on only some of the basis functions."""
        index = np.flatnonzero(np.tile(kept, self.sample.episodes.num_actions))
        parts, ridge = jax.tree.map(
            lambda x: x[np.ix_(*[index] * x.ndim)], (self.moments, self.ridge)
        )
        return np.array([x.value for x in _solved(self.sample, parts, ridge)])


def learn(sample: Sample, seed: int) -> Basis:
    """Choose a basis. A network learns what a rough model says that each step went on to earn."""
    x, steps = sample.episodes, sample.shuffled(network.MAX_STEPS, seed)
    inputs = sample.inputs(x.state[steps])
    size, plain = inputs.shape[1], 1 + inputs.shape[1] + 2 * network.WIDTH
    if x.num_actions * (plain + _CENTRES[0]) > MAX_COEFFICIENTS:
        raise ValueError(
            f"{x.num_actions:,} actions and {size:,} inputs need more than {MAX_COEFFICIENTS:,} "
            "coefficients; group the actions, or leave out features with many levels"
        )
    wanted = min(len(sample.used) // _STEPS_PER_CENTRE, _WANTED // x.num_actions - plain)
    centres, outcomes = int(np.clip(wanted, *_CENTRES)), x.reward[steps, None]
    if sample.discount > 0 and sample.horizon != 1 and not x.terminated.all():
        basis = Basis.of(inputs, None, np.eye(size), min(centres, _PILOT_CENTRES))
        rough = fit(sample, basis, np.sort(steps[:_PILOT_STEPS]))
        later = in_blocks(lambda i: _later(sample.block(basis, i), rough.solutions), steps)
        outcomes = np.column_stack([outcomes, np.concatenate(list(later))])
    trained = network.train(inputs, x.action[steps], outcomes, x.num_actions, seed)
    return Basis.of(inputs, *trained, centres)


def _later(block: Block, solutions: Sequence[Solution]) -> Float[np.ndarray, "B M"]:
    values = [x.at(y.later[:1]) for x, y in zip(block.following, solutions, strict=True)]
    return np.nan_to_num(np.concatenate(values, axis=1), posinf=0, neginf=0)


def fit(sample: Sample, basis: Basis, steps: Int[np.ndarray, " U"] | None = None) -> Model:
    """Solve for each policy on a basis, by default with all the steps."""
    steps, groups = sample.used if steps is None else steps, basis.groups
    moments, actions = moments_of(sample, basis, steps), sample.episodes.num_actions
    gram, probe = moments[0].gram, sample.block(basis, steps[:: -(-len(steps) // BLOCK)])
    ridge = prior.Prior().ridge(groups, actions)
    first = _solved(sample, moments, ridge)
    regressions = [
        prior.Regression(x.reward + sample.discount * x.onward @ y.later[0], noise**2)
        for x, y, noise in zip(
            moments, first, _noise(sample, probe, first, gram, ridge), strict=True
        )
    ]
    ridge = prior.fitted(gram, regressions, groups).ridge(groups, actions)
    solutions = _solved(sample, moments, ridge)
    noise = _noise(sample, probe, solutions, gram, ridge)
    return Model(sample, basis, moments, ridge, solutions, noise)


def moments_of(sample: Sample, basis: Basis, steps: Int[np.ndarray, " U"]) -> list[Moments]:
    """Sum each policy's moments, block by block."""

    def of_steps(steps: np.ndarray) -> list[np.ndarray]:
        _, taken, following = sample.block(basis, steps)
        weighted = taken._replace(actions=taken.actions * sample.counted[steps, None])
        paid = taken._replace(actions=weighted.actions * sample.episodes.reward[steps, None])
        return [paid.total(), *(weighted.cross(x) for x in (taken, *following))]

    def of_starts(states: np.ndarray) -> list[np.ndarray]:
        return [x.total() / len(sample.starts) for x in sample.chosen(states, basis)]

    def add(totals: list[np.ndarray], parts: list[np.ndarray]) -> list[np.ndarray]:
        return [np.add(x, y, out=x) for x, y in zip(totals, parts, strict=True)]

    reward, gram, *onward = functools.reduce(add, in_blocks(of_steps, steps))
    few = sample.starts if steps is sample.used else sample.starts[: len(steps)]
    starts = functools.reduce(add, in_blocks(of_starts, few))
    scale = len(sample.starts) / len(few)
    return [Moments(gram, x, reward, scale * y) for x, y in zip(onward, starts, strict=True)]


def _solved(sample: Sample, moments: Sequence[Moments], ridge: np.ndarray) -> list[Solution]:
    with np.errstate(all="ignore"):  # A system without a solution gets NaN.
        return [solve(x, ridge, np.float64(sample.discount), sample.horizon) for x in moments]


def _noise(
    sample: Sample, probe: Block, solutions: Sequence[Solution], gram: np.ndarray, ridge: np.ndarray
) -> Float[np.ndarray, " M"]:
    """Estimate the errors' standard deviation, allowing for the freedom that the fit used up."""
    reward, actions = sample.episodes.reward[probe.steps], sample.episodes.num_actions
    firsts = (jax.tree.map(lambda y: y[:1] if y.ndim else y, x) for x in solutions)
    squares = [
        (x.errors(probe.taken, y, reward, np.float64(sample.discount)) ** 2).mean()
        for x, y in zip(firsts, probe.following, strict=True)
    ]
    steps = np.diag(gram).reshape(actions, -1)[:, 0].sum()
    freedom = (prior.inverse(gram + ridge) * gram).sum()
    return np.sqrt(np.nan_to_num(squares, posinf=0) * steps / max(steps - freedom, 1))
