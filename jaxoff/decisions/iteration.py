"""Policy iteration over policies that are tied to a baseline."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.mdp import MDP
from jaxoff.decisions.evidence import evaluated
from jaxoff.runtime import Array, pytree
from jaxoff.solvers.backup import lookahead
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import from_start, solved_values

_ROUNDS = 12
# Takes action values to the best permitted policy, and what each state is charged for it.
Respond = Callable[[Float[Array, "S A"]], tuple[Float[Array, "S A"], Float[Array, " S"]]]


@pytree
class Choice:
    """A policy chosen from data.

    Attributes:
        policy: The probabilities.
        value: What the method maximised, from the start. NaN unless it converged.
        converged: Whether nothing more could be gained.
    """

    policy: Float[Array, "S A"]
    value: Float[Array, ""]
    converged: Bool[Array, ""]

    def flagged(self, valid: Bool[Array, ""]) -> "Choice":
        """Return it with a NaN value unless it converged from `valid` inputs."""
        converged = self.converged & valid
        return Choice(self.policy, jnp.where(converged, self.value, jnp.nan), converged)


class _Round(NamedTuple):
    policy: Array
    values: Array
    trusted: Array
    trial: Array
    charge: Array
    count: Array
    sound: Array
    going: Array


def iterate(mdp: MDP, baseline: Float[Array, "S A"], respond: Respond, slack: float) -> Choice:
    """Improve on `baseline` until no state gains more than `slack` times the spread of values.

    At discount 1, a step to a policy that never ends is refused, and the result is flagged.
    """
    live, eps = ~mdp.terminal, jnp.finfo(baseline.dtype).eps

    def step(old: _Round) -> _Round:
        chain = induce(mdp, old.trial)
        charged = dataclasses.replace(chain, reward=chain.reward - old.charge)
        values, trusted = solved_values(charged, None)
        q = lookahead(mdp, values)
        best, charge = respond(q)
        gain = ((best - old.trial) * q).sum(axis=1) - charge + old.charge
        spread = jnp.where(mdp.available, jnp.abs(q - values[:, None]), 0).max()
        switch = live & trusted & (gain > slack * spread + 32 * eps * jnp.abs(q).max())
        sound = from_start(mdp, trusted) & (trusted | ~old.trusted).all() & (mdp.discount >= 0)
        return _Round(
            policy=jnp.where(sound, old.trial, old.policy),
            values=values,
            trusted=trusted,
            trial=jnp.where(switch[:, None], best, old.trial),
            charge=jnp.where(switch, charge, old.charge),
            count=old.count + 1,
            sound=sound,
            going=sound & switch.any(),
        )

    zeros, limit = jnp.zeros_like(mdp.initial), 10 * mdp.num_states + 200
    flags = jnp.int32(0), jnp.array(True), jnp.array(True)
    start = _Round(baseline, zeros, zeros > 0, baseline, zeros, *flags)
    end = jax.lax.while_loop(lambda s: s.going & (s.count < limit), step, start)
    return Choice(end.policy, (mdp.initial * end.values).sum(), ~end.going).flagged(end.sound)


def iterate_within(
    mdp: MDP, baseline: Float[Array, "S A"], respond: Respond, horizon: int
) -> Float[Array, "S A"]:
    """Improve the value within a horizon, among policies that ignore the step.

    No such policy need be best in every state, so the rounds may cycle. The best one is kept.
    """

    def step(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        best, record, trial, charge = carry
        value, _, q, occupancy = evaluated(mdp, trial, horizon, charge)
        new, cost = respond(q)
        used = occupancy.any(axis=1)
        best, record = jnp.where(value > record, trial, best), jnp.fmax(value, record)
        return (
            best,
            record,
            jnp.where(used[:, None], new, trial),
            jnp.where(used, cost, charge),
        ), None

    start = baseline, jnp.array(-jnp.inf, baseline.dtype), baseline, jnp.zeros_like(mdp.initial)
    return jax.lax.scan(step, start, length=_ROUNDS)[0][0]
