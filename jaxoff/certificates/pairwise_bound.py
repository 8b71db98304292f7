"""The pairwise certificate: a Kullback-Leibler ball for each pair, on the robust solver."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.certificates.outcomes import SIDES, Atoms
from jaxoff.certificates.question import Question
from jaxoff.robust import UncertaintySet, evaluate
from jaxoff.runtime import Array, anywhere, divide, lookup, pytree

_SMALLEST_STAKE, _LARGEST_STAKE = 1e-9, 1 - 2**-16
_NEWTON_STEPS, _NEWTON_TOLERANCE = 30, 0.05
# The solver's tolerance: this share of the range of returns, divided by sqrt(number of steps).
_TOLERANCE = 0.03


def threshold(visits: Float[Array, "..."], risk: Float[Array, ""]) -> Float[Array, "..."]:
    """Return c(n) = ln(2 sqrt(n) / risk). n x KLinf ever reaches it with probability <= risk."""
    return jnp.log(2 * jnp.sqrt(jnp.maximum(visits, 1)) / risk)


class _NewtonState(NamedTuple):
    stake: Array
    growth: Array
    proposal: Array
    moving: Array
    going: Array | bool
    turn: Array | int


@pytree
class KLSet(UncertaintySet):
    """The distributions within KL divergence `radius` of each pair's observed outcomes.

    They may also put mass on the least possible return.

    It only has a worst case. The best case is the worst case of the negated rewards.

    Attributes:
        share: Each outcome's share of its pair's steps.
        terms: The most outcomes that a pair has.
    """

    atoms: Atoms
    share: Float[Array, "*sides E"]
    radius: Float[Array, "*sides P"]
    terms: Float[Array, "*sides"]
    available: Bool[Array, "S A"]
    discount: Float[Array, ""]

    def backup(
        self, values: Float[Array, " S"], memory: Float[Array, " P"], sign: int
    ) -> tuple[Float[Array, "S A"], Float[Array, " P"]]:
        least, memory = self.least_gaps(values - self.atoms.floor, memory)
        return self.atoms.floor + lookup(least, self.atoms.choice), memory

    def least_gaps(
        self, of_states: Float[Array, " S"], memory: Float[Array, " P"]
    ) -> tuple[Float[Array, " P"], Float[Array, " P"]]:
        """Bound each pair's gap from below, given such bounds for the states."""
        atoms = self.atoms
        gaps = (atoms.base + atoms.onward(of_states)).clip(min=0)
        mean = atoms.per_pair(self.share * gaps)
        excess = jnp.where(self.share > 0, divide(gaps, atoms.per_atom(mean)) - 1, 0)

        def improve(old: _NewtonState) -> _NewtonState:
            stake = jnp.where(old.moving, old.proposal, old.stake)
            growth, proposal = self._newton(stake, excess)
            far = abs(proposal - stake) > _NEWTON_TOLERANCE * jnp.minimum(stake, 1 - stake)
            moving = far & (mean > 0)
            return _NewtonState(stake, growth, proposal, moving, anywhere(moving), old.turn + 1)

        start = _NewtonState(memory, 0 * mean, memory, mean < 0, True, 0)
        end = jax.lax.while_loop(lambda x: x.going & (x.turn < _NEWTON_STEPS), improve, start)
        least = mean * (1 + jnp.expm1(end.growth - self.radius) / end.stake)
        memory = jnp.where(mean > 0, end.proposal, memory)
        return jnp.maximum(least, atoms.settled), memory

    def _newton(self, stake: Array, excess: Array) -> tuple[Array, Array]:
        """Return a stake's mean log growth, and a Newton step towards the best stake.

        The best stake tilts the outcomes by a divergence of exactly `radius`. The step uses the
        square root of the divergence, which is nearly linear in the stake.
        """
        atoms = self.atoms
        gain = atoms.per_atom(stake) * excess
        tilt = gain / (1 + gain)
        terms = self.share[:, None] * jnp.stack([jnp.log1p(gain), tilt, tilt**2], axis=1)
        growth, first, second = atoms.per_pair(terms).T
        divergence = jnp.maximum(growth + jnp.log1p(-first), 0)
        slope = (second - first**2) / (1 - first)
        step = 2 * (jnp.sqrt(self.radius * divergence) - divergence) / slope
        proposal = jnp.where((slope > 0) & (divergence > 0), stake * (1 + step), 1)
        proposal = jnp.clip(proposal, stake / 8, 1 - (1 - stake) / 16)
        return growth, jnp.clip(proposal, _SMALLEST_STAKE, _LARGEST_STAKE)

    def first_memory(self, sign: int) -> Float[Array, " P"]:
        return jnp.full_like(self.radius, 0.5)

    def from_start(self, values: Float[Array, " S"], sign: int) -> Float[Array, ""]:
        initial, floor = self.atoms.initial, self.atoms.floor
        rounding = ((initial > 0).sum() + 2) * jnp.finfo(values.dtype).eps
        return floor + (initial * (values - floor)).sum() * (1 - rounding)

    def limits(self, horizon: int | None) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return self.atoms.floor, self.atoms.floor + 1

    def rounding(self, size: Float[Array, ""]) -> Float[Array, ""]:
        return (2 * self.terms + self.available.shape[1] + 24) * jnp.finfo(size.dtype).eps


class Box(NamedTuple):
    """Lower bounds on the gaps. The upper bounds are 1 minus the other side's lower bounds."""

    start: Float[Array, "*sides"]
    states: Float[Array, "*sides S"]
    pairs: Float[Array, "*sides P"]


# How `vmap` takes the result of `kl_sets` apart.
_BOTH = KLSet(SIDES, 0, 0, 0, None, None)


def kl_sets(atoms: Atoms, question: Question, risk: Float[Array, ""]) -> KLSet:
    """Return both sides' sets, which all hold except with this risk."""
    estimated = question.initial is None
    each = risk / jnp.maximum(question.num_pairs * (question.horizon or 1) + estimated, 1)

    def one_side(atoms: Atoms) -> tuple[Array, Array, Array]:
        visits = atoms.per_pair(atoms.count)
        share = divide(atoms.count, atoms.per_atom(visits))
        terms = atoms.per_pair((share > 0).astype(share.dtype)).max()
        return share, divide(threshold(visits, each), visits), terms

    # The solver uses this discount only to decide when to stop. At 0 it would stop before the
    # start state has been backed up.
    discount = jnp.maximum(question.discount, 0.5)
    available = jnp.ones(atoms.policy.shape, bool)
    return KLSet(atoms, *jax.vmap(one_side, (SIDES,))(atoms), available, discount)


def pairwise_box(sets: KLSet, question: Question, max_iterations: Array) -> Box:
    """Bound the gaps of the start, the states and the pairs on both sides.

    With a horizon, only the start's bounds are of use.
    """
    horizon = question.horizon and question.horizon + (question.initial is None)

    def one_side(models: KLSet) -> Box:
        atoms = models.atoms
        bound = evaluate(
            models,
            atoms.policy,
            horizon=horizon,
            tolerance=_TOLERANCE / jnp.sqrt(atoms.count.sum() + 1),
            max_iterations=max_iterations,
        )
        start, states = (jnp.maximum(x - atoms.floor, 0) for x in (bound.value, bound.values))
        return Box(start, states, 0 * models.radius)

    box = jax.vmap(one_side, (_BOTH,))(sets)
    return box._replace(pairs=backed_up(sets, box, jnp.full_like(box.pairs, 0.5))[0].pairs)


def backed_up(sets: KLSet, box: Box, memory: Float[Array, "2 P"]) -> tuple[Box, Array]:
    """Tighten a box by one backup. `memory` is the stakes from which its search starts."""

    def one_side(models: KLSet, box: Box, memory: Array) -> tuple[Box, Array]:
        pairs, memory = models.least_gaps(box.states, memory)
        pairs = jnp.maximum(box.pairs, pairs - models.rounding(box.start))
        states = models.atoms.mixed(pairs) - models.rounding(box.start)
        return Box(box.start, jnp.maximum(box.states, states), pairs), memory

    return jax.vmap(one_side, (_BOTH, 0, 0))(sets, box, memory)
