"""The steps of the joint certificate's proof, each where a wrong constant would show.

Coverage cannot reveal one. So these tests replace each bet's limit by its true log wealth, computed
from the raw steps. No bound may then pass the truth, and in an exact box none may fall short of it.
"""

import dataclasses

import jax
import numpy as np
import pytest

import jaxoff as jo
from experiments.certificates.cases import LADDER, Case
from jaxoff.certificates import batches, joint_bound, outcomes, pairwise_bound, stakes, wealth
from jaxoff.data.tally import count_cells
from tests.certificates.test_inequalities import FIRST, one_log, question
from tests.helpers import logged

pytestmark = pytest.mark.usefixtures("x64")
KEY, STATES, START = jax.random.key(0), np.arange(4, dtype=np.int32), 9
PLAIN = Case(LADDER, 0.9, (-0.5, 1.5), start=(0.6, 0.4, 0), target=0.7, num_episodes=2000)
ROUGH = dataclasses.replace(PLAIN, noise=0.4, steps=3, shows_last=False)
expand, implied = jax.jit(wealth.expand), jax.jit(wealth.implied)
choose_stakes, tightened = jax.jit(stakes.choose_stakes), jax.jit(joint_bound.tightened)


class Trial:
    """A log in batches, with the true gaps and each raw step's batch, pair and y."""

    def __init__(self, case, seed, log=None, schedule=None):
        log = one_log(case, seed) if log is None else log
        schedule = schedule or batches.at_random(KEY, log)
        counts, cell = count_cells(log)
        dealt = batches.of_episodes(log, counts, cell, schedule)
        self.question = question(case.policy, case.discount, case.return_range)
        self.whole, self.atoms = (
            outcomes._compressed(outcomes.both_sides(counts, self.question, None, x))
            for x in (None, dealt)
        )
        self.bets = joint_bound.list_bets(self.whole, STATES, np.asarray(0.05))

        (values, q), (low, high), size = case.values(), case.return_range, log.boundaries[-1]
        pairs = np.pad(q, [(0, 1), (0, 1)])
        pairs[3, 0] = case.truth
        # A hidden successor may be any state. Each step gets one, which its bound must allow for.
        hidden = np.random.default_rng(seed).integers(3, size=log.capacity)
        later = values[np.where(log.next_state < 0, hidden, log.next_state)] * ~log.terminated
        y = np.append((log.reward + case.discount * later)[:size], values[log.initial_state])
        self.states, self.pairs, self.y = (
            (x - low) / (high - low) for x in (np.append(values, case.truth), pairs.ravel(), y)
        )
        self.pair = np.append((3 * log.state + log.action)[:size], [START] * log.num_episodes)
        self.batch = np.append(schedule.steps[:size], schedule.starts)

    def log_wealth(self, stakes):
        t = np.asarray(stakes)[self.batch, self.pair]
        return (np.log1p(t * self.y[:, None]) - np.log1p(t * self.pairs[self.pair, None])).sum(0)

    def box(self, doubt, random):
        """Return both sides' bounds on the states and the pairs, up to `doubt` from the truth."""
        states, pairs = (
            (np.stack([x, 1 - x]) - doubt * random.random((2, len(x)))).clip(min=0)
            for x in (self.states, self.pairs)
        )
        return np.maximum(states, joint_bound.least_possible(self.atoms, STATES >= 0)), pairs


def slack(trial, seed, outer, inner, size):
    """Return the truth less Theorem 2's bound, for random stakes, sources and boxes."""
    random = np.random.default_rng(seed)
    bets = random.uniform(-1, 1, (32, 12, 10)) * size + random.uniform(-size, size, (12, 10))
    bets, source = np.maximum(bets, -0.99), random.normal(0, 100, (4, 10))
    wide, narrow = trial.box(outer, random), trial.box(inner, random)
    expanded = expand(trial.atoms, bets, random.random(4), joint_bound.ends(wide[0]))
    known = (joint_bound.ends(np.maximum(*x)) for x in zip(wide, narrow, strict=True))
    bound = implied(trial.atoms, expanded, source, trial.log_wealth(bets), *known)
    return trial.states @ source - np.asarray(bound)


@pytest.mark.parametrize("seed", range(4))
def test_the_bound_follows_from_the_true_wealth_for_any_stakes(seed):
    for trial in Trial(PLAIN, seed), Trial(ROUGH, seed):
        for outer, inner in (0, 0), (1e-3, 1e-3), (0.3, 0), (0.3, 0.02), (2, 2), (2, 0.1):
            for size in 0.01, 0.5, 30:
                assert (slack(trial, seed, outer, inner, size) >= 0).all()


@pytest.mark.parametrize("seed", range(4))
def test_in_an_exact_box_the_bound_is_the_truth(seed):
    """The slack is in units of log wealth, so a risk that is off by 1% would move it by 0.01."""
    assert slack(Trial(PLAIN, seed), seed, 0, 0, 0.1).max() < 1e-5
    assert slack(Trial(PLAIN, seed), seed, 1e-3, 1e-4, 0.1).max() < 0.2


def test_the_chord_lies_under_the_gains_and_touches_them_at_the_ends_of_the_box():
    random, ends = np.random.default_rng(0), np.array([-0.6, 0.3])[:, None, None]
    n, s = random.random((5, 200)), random.uniform(-3.3, 1.6, (5, 200)) * random.random(200)
    sums = n * s, n * s**2, *(n * (s * x - np.log1p(s * x)) for x in ends)
    gains = wealth.Gains(*(x.sum(axis=0, keepdims=True) for x in sums))
    expanded = wealth.Wealth(None, None, ends, None, gains, None, None, None)

    def above_the_chord(low, high):
        level, slope, _ = wealth._chord(expanded, np.full((1, 1), low), np.full((1, 1), high))
        x = np.linspace(low, high, 21)[:, None]
        return (n * np.log1p(s * x[..., None])).sum(axis=1) - np.asarray(level + slope * x)

    for low, high in (-0.6, 0.3), (-0.5, -0.2), (-0.1, 0.2), (0.1, 0.1), (-0.01, 0.01):
        assert above_the_chord(low, high).min() > -1e-12
    assert above_the_chord(-0.6, 0.3)[[0, -1]].max() < 1e-12
    assert above_the_chord(-0.01, 0.01)[[0, -1]].max() < 1e-4  # The curvature costs up to 7e-4.


@pytest.mark.parametrize(("reach", "room"), [(0.3, 0.1), (0.01, 1e-7)])
def test_the_least_loss_is_under_the_true_minimum_and_near_it(reach, room):
    random, z = np.random.default_rng(0), np.linspace(-reach, reach, 2001)[:, None]
    n, s = random.random((5, 200)), random.uniform(-2, 2, (5, 200))
    losses = wealth.Losses(*((n * s**k).sum(axis=0, keepdims=True) for k in (1, 2, 3)))
    demand = losses.first + 2 * reach * losses.second * random.uniform(-1, 1, 200)
    exact = (demand * z - (n * np.log1p(s * z[..., None])).sum(axis=1)).min(axis=0)
    error = exact - wealth._least_loss(losses, demand, z[:1], z[-1:])[0]
    assert -1e-12 < error.min() < error.max() < room


@pytest.mark.parametrize("case", [PLAIN, ROUGH], ids=["plain", "noisy and censored"])
def test_the_box_tightens_towards_the_truth_and_never_past_it(case):
    slacks = []
    for seed in range(6):
        trial = Trial(case, seed)
        plan = choose_stakes(trial.atoms, batches.SHARES, trial.bets)
        bets = trial.bets._replace(limit=trial.log_wealth(plan.stakes))
        states, pairs = trial.box(0.5, np.random.default_rng(seed))
        expanded = expand(trial.atoms, plan.stakes, plan.guess, joint_bound.ends(states))
        sets = pairwise_bound.kl_sets(trial.whole, trial.question, np.asarray(1e-6))
        evidence = joint_bound.Evidence(sets, bets, plan.rate, expanded, STATES >= 0)
        gaps = tightened(evidence, pairwise_bound.Box(states[:, 3], states, pairs))
        slacks += [trial.states[3] - gaps[0], 1 - trial.states[3] - gaps[1]]
    assert min(slacks) >= 0
    if case is PLAIN:
        assert min(slacks) < 5e-5  # A risk that is off by 5% would move it by 1e-4.


def test_the_limits_add_up_to_the_risk():
    limit = np.asarray(Trial(PLAIN, 0).bets.limit).reshape(2, 5)
    of_start, of_states = np.exp(-limit[:, 0]).sum(), np.exp(-limit[:, 1:]).sum(axis=0)
    spent = 0.05 * joint_bound.BOX_SHARE + of_start + stakes.MOST_STATES * of_states
    np.testing.assert_allclose(spent, 0.05)
    assert stakes.affordable(stakes.MOST_STATES, 1)
    assert not stakes.affordable(stakes.MOST_STATES + 1, 1)


def test_stakes_ignore_later_batches_unseen_states_and_other_bets():
    """State 2 first shows in batch 12, and in the other log, whose policy omits it, never."""
    log = one_log(PLAIN)
    meets = np.bincount(log.episode, (log.state == 2) | (log.next_state == 2))[:2000] > 0
    starts = np.maximum(batches.at_random(KEY, log).starts, 12 * meets)

    def planned(policy, dropped):
        dealt = np.where(dropped, 32, starts)
        schedule = batches.Schedule(np.append(dealt, 0)[log.episode], dealt)
        trial = Trial(PLAIN, 0, log, schedule)
        weights = outcomes.both_sides(jo.count(log), question(policy), None).policy
        return dataclasses.replace(trial.atoms, policy=weights), trial.bets

    atoms, bets = planned(PLAIN.policy, starts < 0)
    first = np.asarray(choose_stakes(atoms, batches.SHARES, bets).stakes)
    other = planned(PLAIN.policy * [[1], [1], [0]], meets | (starts > 12))[0]
    second = np.asarray(choose_stakes(other, batches.SHARES, bets).stakes)
    np.testing.assert_allclose(first[:13], second[:13], rtol=1e-9, atol=1e-12)
    assert abs(first[13] - second[13]).max() > 1e-3
    assert not first[0].any()
    assert not first[:13, :, bets.owner == 2].any()
    assert first[13:, :, bets.owner == 2].any()

    alone = joint_bound.list_bets(atoms, STATES[:0], np.asarray(0.05))
    alone = choose_stakes(atoms, batches.SHARES, alone).stakes
    np.testing.assert_allclose(alone, first[..., bets.owner < 0], rtol=1e-9, atol=1e-12)


def coin(n):
    counts = jo.count(logged([(0, 0, r, 0, "terminated") for r in (0, 1)], 3, 2))
    cells, times = counts.cells, n // 2
    sums = {x: getattr(cells, x) * times for x in ("count", "sum", "spread")}
    cells = dataclasses.replace(cells, **sums)
    return dataclasses.replace(counts, cells=cells, starts=counts.starts * times)


def test_the_width_tends_to_its_constant():
    counts = [coin(round(10**8 * x)) for x in batches.SHARES]
    ends = jo.certificates.joint(counts, FIRST, 1, return_range=(0, 1), sizes=batches.SHARES)
    expected = 0.5 * np.sqrt(2 * np.log(2 / (0.7 * 0.05)) / (10**8 * (1 - batches.SHARES[0])))
    assert 1 <= (0.5 - ends[0]) / expected < 1.01
    assert 1 <= (ends[1] - 0.5) / expected < 1.01
