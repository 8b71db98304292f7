"""Each inequality of docs/proofs.md, where it is tight enough for a wrong constant to show.

Those of the joint certificate are in test_joint.py.
"""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxoff as jo
from experiments.certificates.cases import LADDER, Case, simulate
from jaxoff.certificates import betting_bound, outcomes, pairwise_bound
from jaxoff.certificates.question import ask
from tests.helpers import logged

pytestmark = pytest.mark.usefixtures("x64")
FIRST = np.tile([1.0, 0.0], (3, 1))


def question(policy=FIRST, discount=1.0, limits=(0, 1), horizon=None, initial=None):
    available = np.ones((3, 2), bool)
    return ask(available, np.dtype(float), policy, discount, None, limits, 0.95, horizon, initial)


def side_of(atoms, side):
    names = "base", "count", "settled", "floor"
    return dataclasses.replace(atoms, **{name: getattr(atoms, name)[side] for name in names})


def one_log(case, seed=0):
    return jax.tree.map(lambda x: x[0], simulate(case, 1, seed))


def divergence(p, q):
    return special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("kind", ["terminated", ""], ids=["shown", "censored"])
def test_two_rewards_never_overstate_a_log_wealth(seed, kind):
    random = np.random.default_rng(seed)
    rewards = random.choice(random.uniform(-1, 1, 2 + seed % 4), 50) if seed else np.zeros(50)
    rewards[:2] = rewards[:2] if seed else (-1, 1)
    counts = jo.count(logged([(0, 0, r, -1, kind) for r in rewards], 3, 2))
    both = outcomes.both_sides(counts, question(limits=(-1, 1), initial=0), None)
    for side, sign in enumerate([1, -1]):
        atoms = side_of(both, side)
        actual = (sign * rewards + 1) / 2 if kind else np.maximum(sign * rewards, 0) / 2
        for shift in (0.01, 1, 30):
            bound = (atoms.count * np.log(shift + atoms.base.clip(min=0))).sum()
            exact = np.log(shift + actual).sum()
            assert bound <= exact + 1e-12
            if kind and len(set(rewards)) == 2:
                assert bound == pytest.approx(exact, abs=1e-8)


def test_the_threshold_is_the_regret_of_the_mixture():
    slack = []
    for n in (1, 2, 5, 100, 10_000):
        k = np.arange(n + 1)
        mixture = special.betaln(k + 0.5, n - k + 0.5) - np.log(np.pi)
        best = special.xlogy(k, k / n) + special.xlogy(n - k, 1 - k / n)
        slack.append(float(pairwise_bound.threshold(float(n), 1.0)) - (best - mixture).max())
    assert min(slack) == pytest.approx(0, abs=1e-12)
    assert max(slack) < 0.13


@pytest.mark.parametrize("mean", [0.5, 0.03])
def test_a_coin_ever_crosses_the_threshold_with_at_most_its_risk(mean):
    def ever(thresholds):
        alive = np.ones(1)
        for n, threshold in enumerate(thresholds, 1):
            alive = np.convolve(alive, [1 - mean, mean])
            alive[n * divergence(np.arange(n + 1) / n, mean) > threshold] = 0
        return 1 - alive.sum()

    assert 0.1 < ever(np.asarray(pairwise_bound.threshold(np.arange(1.0, 1001), 0.5))) <= 0.5
    assert ever(np.full(1000, np.log(2 / 0.5))) > 0.5


@pytest.mark.parametrize(
    ("options", "pairs"),
    [({}, 3), ({"num_pairs": 50}, 50), ({"horizon": 2}, 6), ({"confidence": 0.5}, 0.3)],
)
@pytest.mark.parametrize(("wins", "n"), [(0, 1), (0, 40), (13, 40), (40, 40), (700, 2000)])
def test_one_coin_gets_the_interval_of_its_divergence(options, pairs, wins, n):
    counts = jo.count(logged([(0, 0, i < wins, 0, "terminated") for i in range(n)], 3, 2))
    ends = jo.certificates.pairwise(counts, FIRST, 1.0, return_range=(0, 1), initial=0, **options)

    def excess(q):
        return n * divergence(wins / n, q) - np.log(2 * np.sqrt(n) * pairs / 0.05)

    lower = optimize.brentq(excess, 1e-300, wins / n) if wins else 0
    upper = optimize.brentq(excess, wins / n, 1 - 1e-16) if wins < n else 1
    assert 0 <= lower - ends[0] < 3e-4
    assert 0 <= ends[1] - upper < 3e-4


def plain_lower_end(log, policy, discount, sign, floor, risk):
    """Theorem 1 on the raw steps, with a grid over nu."""
    shifts, size = np.geomspace(1e-7, 1e3, 2000)[:, None], log.boundaries[-1]

    def least(y):
        if not len(y):
            return floor
        y, n = np.unique(np.maximum(y - floor, 0), return_counts=True)
        growth = (np.log(shifts + y) @ n - np.log(2 * np.sqrt(n.sum()) / risk)) / n.sum()
        return floor + max(0, (np.exp(growth) - shifts[:, 0]).max())

    values, pair = np.full(3, floor), (2 * log.state + log.action)[:size]
    for _ in range(40):
        later = np.where(log.next_state < 0, floor, values[log.next_state]) * ~log.terminated
        y = (sign * log.reward + discount * later)[:size]
        values = (policy * np.reshape([least(y[pair == p]) for p in range(6)], (3, 2))).sum(axis=1)
    return sign * least(values[log.initial_state])


def test_pairwise_agrees_with_the_theorem_on_raw_steps():
    case = Case(LADDER, 0.9, start=(0.6, 0.4, 0), target=0.7, steps=3, shows_last=False)
    log = one_log(case)
    ends = jo.certificates.pairwise(jo.count(log), case.policy, 0.9, return_range=(-0.5, 1))
    lower = plain_lower_end(log, case.policy, 0.9, 1, -0.5, 0.05 / 7)
    upper = plain_lower_end(log, case.policy, 0.9, -1, -1.0, 0.05 / 7)
    assert -1e-5 < lower - ends[0] < 1e-3
    assert -1e-5 < ends[1] - upper < 1e-3


def every_episode(discount, stops, horizon):
    """List the episodes of up to two steps of a process, with their chances, and its value."""
    first = [(0, 0.5, 0.6, -0.4, False), (0, 0.5, 0.4, 0.3, True), (1, 0.5, 1.0, 0.2, False)]
    second = [(0, 0.25, 1.0, 0.8, True), (1, 0.75, 1.0, 0.1, True)]
    target, survival, paths = [0.8, 0.2], discount if stops else 1, []
    later = (0.8 * 0.8 + 0.2 * 0.1) * (horizon != 1)
    value = sum(target[a] * p * (r + discount * later * (not end)) for a, _, p, r, end in first)

    def extend(path, chance, state):
        for action, logger, probability, reward, end in (first, second)[state]:
            weight, step = chance * logger * probability, (state, action, reward, logger)
            if stops:
                paths.append(([*path, (*step, "stopped")], weight * (1 - survival)))
            if end:
                paths.append(([*path, (*step, "terminated")], weight * survival))
            else:
                extend([*path, (*step, "")], weight * survival, 1)

    extend([], 1.0, 0)
    steps = [step for path, _ in paths for step in path]
    log = logged([(s, a, r, -1 if kind else 1, kind) for s, a, r, _, kind in steps], 3, 2)
    log = dataclasses.replace(
        log,
        boundaries=np.cumsum([0] + [len(path) for path, _ in paths]),
        initial_state=np.zeros(len(paths), int),
        behavior_probability=np.array([step[3] for step in steps]),
        exact_probabilities=True,
    )
    return log, np.array([chance for _, chance in paths]), value


episode_gaps = jax.jit(betting_bound.episode_gaps)


@pytest.mark.parametrize(("stops", "horizon"), [(False, None), (True, None), (True, 1)])
def test_the_episodes_gaps_have_exactly_the_true_mean(stops, horizon):
    log, chance, value = every_episode(0.75, stops, horizon)
    asked = question(np.tile([0.8, 0.2], (3, 1)), 0.75, (-0.5, 1), horizon)
    weights = betting_bound.weighed(log, asked, stops)
    for sign, floor in zip([1, -1], asked.floors, strict=True):
        gaps = np.asarray(episode_gaps(weights, sign * log.reward / 1.5, floor))
        assert gaps.min() >= 0
        assert 0 <= sign * value / 1.5 - floor - chance @ gaps < 1e-12


@pytest.mark.parametrize("mean", [0.3, 0.9])
def test_betting_on_a_coin_fails_with_at_most_its_risk(mean):
    n, risk = 200, 0.25
    draws = (np.arange(n)[None] < np.arange(n + 1)[:, None]).astype(float)
    least = np.asarray(least_means(draws, np.ones(n, bool), risk))
    assert risk / 100 < stats.binom.pmf(np.arange(n + 1), n, mean) @ (least > mean) <= risk
    wins, stakes = 120, np.minimum(np.sqrt(2 * np.log(4) / n) * 2.5 ** np.arange(-3, 5), 0.95)
    wealth = (1 - stakes + stakes / least[wins]) ** wins * (1 - stakes) ** (n - wins)
    assert 1 <= wealth.mean() * risk < 1.001


least_means = jax.jit(jax.vmap(betting_bound.least_mean, (0, None, None)))
