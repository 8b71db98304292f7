"""The protocol between a study and what it measures."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.data.mdp import MDP
from jaxoff.estimators.model import estimate
from jaxoff.estimators.rewards import OutcomeRewards
from jaxoff.estimators.transitions import Estimator, name_of, projected, sample_mean
from jaxoff.estimators.unseen import Unseen
from jaxoff.runtime import Array, pytree
from jaxoff.solvers.evaluation import value


@pytree
class Dataset:
    """One simulated dataset, and what a method may know besides.

    Attributes:
        counts: The data.
        episodes: The same data as whole episodes, if any method of the study asks for them.
        key: Randomness for the method's own use, independent of the data.
        behavior: The policy that collected the data. If states are hidden behind labels, it is
            how often that policy takes each action at each label.
        target: The policy to evaluate.
        discount: The model's discount.
        reward: The mean rewards, if they depend only on the pair and are not to be estimated.
            Other means would give away the true transitions.
        initial: The start distribution, unless it is to be estimated.
        unseen: The rule for pairs without data.
        horizon: The number of steps that count towards the value, if limited.
        step_limit: The number of steps after which episodes were cut off, if any.
        outcome_reward: The reward of each outcome, if that is known and the means are not.
            `jo.estimate` takes it as its `reward`.
        discount_stops: Whether the discount stopped the episodes.
    """

    counts: Counts
    episodes: Episodes | None
    key: PRNGKeyArray
    behavior: Float[Array, "S A"]
    target: Float[Array, "S A"]
    discount: Float[Array, ""]
    reward: Float[Array, "S A"] | None
    initial: Float[Array, " S"] | None
    unseen: Unseen = jax.tree.static()
    horizon: int | None = jax.tree.static()
    step_limit: int | None = jax.tree.static()
    outcome_reward: OutcomeRewards | None = None
    discount_stops: bool = jax.tree.static(default=True)

    @property
    def known_reward(self) -> Float[Array, "S A"] | OutcomeRewards | None:
        """Whatever is known of the rewards, in a form that `jo.estimate` takes."""
        return self.outcome_reward or self.reward

    def model(self, estimator: Estimator = sample_mean) -> MDP:
        """Estimate a model with the study's settings."""
        if estimator is projected and not self.discount_stops:
            raise ValueError(
                "projected expects the discount to stop episodes, and would never converge with "
                "discount_stops=False"
            )
        known = self.discount, self.known_reward, self.initial
        return estimate(self.counts, *known, unseen=self.unseen, estimator=estimator)


@pytree
class Outcome:
    """What a method makes of a dataset. A NaN value marks a dataset on which it failed.

    Attributes:
        value: Its estimate.
        interval: Lower and upper ends, if it gives them. The study measures coverage and width.
        policy: The policy that `value` is about, if the method chose one instead of evaluating
            the target. The study measures its true value and its regret.
        horizon: The horizon that `value` is about, if it is not the study's.
    """

    value: Float[Array, ""]
    interval: tuple[Float[Array, ""], Float[Array, ""]] | None = None
    policy: Float[Array, "S A"] | Int[Array, " S"] | None = None
    horizon: int | None = jax.tree.static(default=None)


@pytree
class ModelOutcome(Outcome):
    """A value in an estimated model, and whether its estimator's rows were distributions."""

    proper: Bool[Array, ""] = np.True_


@dataclasses.dataclass(frozen=True)
class Method:
    """A function of a dataset, for `study` to run under `jit` and `vmap`.

    Equal methods share compiled code, so build one once and reuse it.

    Attributes:
        name: Its label in results.
        run: The function.
        needs_episodes: Whether it reads `Dataset.episodes`, whose cost grows with their number.
    """

    name: str
    run: Callable[[Dataset], Outcome]
    needs_episodes: bool = False

    def __post_init__(self) -> None:
        if not callable(self.run):
            raise TypeError(f"Method takes a name and then a function, got {self.run!r} for it")


@functools.lru_cache(maxsize=64)
def model_based(estimator: Estimator = sample_mean) -> Method:
    """Evaluate the target in the model that a transition estimator gives.

    >>> jo.methods.model_based(jo.estimators.projected).name
    'projected'
    """

    def run(data: Dataset) -> Outcome:
        model = data.model(estimator)
        found = value(model, data.target, horizon=data.horizon)
        return ModelOutcome(found, proper=~jnp.isnan(model.discount))

    return Method(name_of(estimator), run)
