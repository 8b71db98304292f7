"""Each correction, against a closed form on a log that needs it, and with it removed or flipped."""

import dataclasses
import inspect

import jax
import numpy as np
import pytest
from scipy import stats

import jaxoff as jo
from experiments.calibration.removals import NEUTRAL, without
from jaxoff.intervals import corrections
from tests.helpers import logged

Z, KEY = stats.norm.ppf(0.975), jax.random.key(0)
MEANS = np.array([-3.0, -1, 1, 3])
NOISE = np.tile([0.0, 1.0], 50)


def decisions(rewards, actions=0, cluster=None):
    """Return a log of single decisions, in one state with two actions."""
    actions = np.broadcast_to(actions, len(rewards))
    steps = [(0, a, r, 0, "terminated") for a, r in zip(actions, rewards, strict=True)]
    return dataclasses.replace(logged(steps, 1, 2), cluster=cluster)


def interval(log, action=0, **options):
    return jo.intervals.delta_method(log, [action], 0, **options)


def close(found, expected, rel=1e-3):
    assert found == pytest.approx(expected, rel=rel)


def four_users():
    return decisions(np.repeat(MEANS, 25), cluster=np.arange(100) // 25)


def unseen_chance(samples):
    """Clopper and Pearson's upper bound on a chance, after no event."""
    return stats.beta.ppf(0.975, 1, samples)


def leverage():
    close(interval(four_users()).stderr, stats.sem(MEANS))


def degrees_of_freedom():
    found = interval(four_users())
    close((found.lower, found.upper), stats.ttest_1samp(MEANS, 0).confidence_interval())


def resampling_factor():
    found = jo.intervals.bootstrap(KEY, four_users(), [0], 0, num_resamples=4000)
    close(found.stderr, stats.sem(MEANS), 0.04)


def skewness():
    rewards = stats.expon.ppf((np.arange(400) + 0.5) / 400)
    for sign in (1, -1):
        found = interval(decisions(sign * rewards))
        longer = (found.upper + found.lower - 2 * found.value) / found.stderr
        close(longer, sign * stats.skew(rewards) / 400**0.5 * (2 * Z**2 + 1) / 6)


def bessel():
    path = logged([(0, 0, reward, 0, "") for reward in NOISE[:10]], 1, 2)
    path = dataclasses.replace(path, boundaries=np.array([0, 10]), initial_state=np.array([0]))
    close(interval(path).stderr, stats.sem(NOISE[:10]))


def stepwise_floor():
    found = interval(decisions(NOISE, cluster=np.arange(100) // 50))  # The two means are equal.
    close((found.stderr, found.upper), (stats.sem(NOISE), 0.5 + Z * stats.sem(NOISE)))


def single_step_variance():
    # The other action's squares sum to 25. A range of 1 adds a quarter, and a degree of freedom.
    found = interval(decisions([*NOISE, 0.5], [0] * 100 + [1]), action=1)
    close(found.stderr, np.sqrt(25.25 / 100))


def single_cluster_variance():
    close(interval(decisions(NOISE, cluster=np.zeros(100, int))).stderr, NOISE.std(ddof=1))


def shared_cluster_variance():
    # Two actions of one cluster may err together, so their mean is no surer than either.
    log = decisions(NOISE, np.arange(100) // 50, cluster=np.zeros(100, int))
    close(jo.intervals.delta_method(log, [[0.5, 0.5]], 0).stderr, NOISE[:50].std(ddof=1))


def explained_by_chance():
    # One step in each state. Each of 4 actions is equally likely, so chance explains every gap.
    random = np.random.default_rng(0)
    columns = {"state": random.integers(1000, size=4000), "action": random.integers(4, size=4000)}
    columns |= {"episode": range(4000), "reward": random.integers(2, size=4000)}
    log = jo.logs.read(columns, ends="terminated").episodes
    found = jo.intervals.delta_method(log, np.full(log.available.shape, 0.25), 0)
    close(found.unseen_probability, np.exp(-1) * (1 - 1 / 4), 0.1)
    assert 0 <= found.unseen_width < found.unseen_probability / 4


def unsampled_tilt():
    # One step shows no spread to reweight. Cantelli's bound on the other action's takes its place.
    log = decisions([*NOISE, 0.5], [0] * 100 + [1])
    ends = [
        jo.verdicts.answer(log, [1], 0, discount_stops=False, confounding=x).confounded[1]
        for x in (1, 4)
    ]
    close(ends[1] - ends[0], 100 / 101 * 3 / 2 * np.sqrt(25.25 / 100))


def typical_miss():
    margin = stats.t.ppf(0.975, 99) * stats.sem(NOISE)
    found = interval(decisions(NOISE), reward_range=(0, 10))
    close(found.upper, 0.5 + 9.5 * unseen_chance(100) - margin)


def extreme_miss():
    close(interval(decisions(np.ones(50)), return_range=(0, 1)).lower, 1 - unseen_chance(50))
    margin = stats.t.ppf(0.975, 99) * stats.sem(NOISE) * (1 - 2 * unseen_chance(100))
    found = interval(decisions(NOISE), return_range=(0, 100))
    close(found.upper, 0.5 + 99.5 * unseen_chance(100) - np.log(40) * margin)


def trusted_margin():
    # Five returns may miss half of all episodes, so their spread takes nothing off.
    found = interval(decisions([0.8, 0.9, 0.9, 0.9, 1]), return_range=(-9, 1))
    close(found.lower, 0.9 - 9.9 * unseen_chance(5))


def missed_action():
    found = interval(decisions(np.ones(50)), baseline="logged", return_range=(0, 1))
    close((found.lower, found.upper), (0, unseen_chance(50)))


def stretched():
    found = interval(decisions(np.linspace(0, 1, 10)), action=1)
    # The largest of n uniform draws on [0, b] is below b x 0.025 ** (1 / n) one time in forty.
    close(found.upper, 0.025 ** (-1 / 10))


def opened():
    found = interval(decisions(np.full(50, 2.0)))
    close((found.lower, found.upper), 2 + 2 * unseen_chance(50) * np.array([-1, 1]))
    assert interval(decisions(np.full(50, 2.0)), action=1).upper > 4


def unbounded():
    found = interval(decisions(np.zeros(50)))
    assert (found.lower, found.upper) == (-np.inf, np.inf)


def accidental():
    # One of five starts stays in state 1, whose only step shows no way out.
    steps = [(0, 0, reward, 0, "terminated") for reward in range(1, 5)] + [(1, 0, 0, 1, "")]
    found = jo.intervals.delta_method(logged(steps, 2, 1), [0, 0], 1)
    close((found.value, found.unseen_probability), (0.8 * 2.5 + 0.2 * 2, 0.2))


CHECKS = {name: globals()[name] for name in NEUTRAL}


def test_every_correction_has_a_check():
    functions = inspect.getmembers(corrections, inspect.isfunction)
    own = {x for x, f in functions if f.__module__ == corrections.__name__ and x[0] != "_"}
    assert own - set(CHECKS) == {"normal_quantile", "student_quantile", "missable"}


@pytest.mark.parametrize("name", CHECKS)
def test_a_correction_gives_its_closed_form(x64, name):
    CHECKS[name]()


@pytest.mark.parametrize("name", CHECKS)
def test_the_check_fails_without_its_correction(x64, name):
    with without(name), pytest.raises(ValueError if name == "accidental" else AssertionError):
        CHECKS[name]()


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("name", [x for x in CHECKS if x != "accidental"])
def test_the_check_fails_with_its_correction_flipped(x64, monkeypatch, name):
    right = getattr(corrections, name)

    def flipped(*x):
        return jax.tree.map(lambda a, b: 2 * a - b, NEUTRAL[name](*x), right(*x))

    monkeypatch.setattr(corrections, name, flipped)
    with pytest.raises(AssertionError):
        CHECKS[name]()


@pytest.mark.parametrize("highest", [8, 12, 16, 24])
def test_an_extreme_miss_counts_for_more_at_a_higher_confidence(highest):
    uppers = [
        interval(decisions(NOISE), return_range=(0, highest), confidence=confidence).upper
        for confidence in (0.5, 0.8, 0.9, 0.95, 0.99)
    ]
    assert (np.diff(uppers) > 0).all()
