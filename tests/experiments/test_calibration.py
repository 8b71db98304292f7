"""The calibration suite's summaries, and the truth of its distorted logs."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxoff as jo
from experiments.calibration import settings
from experiments.calibration.problems import Distortion
from experiments.calibration.summaries import advice_summary, interval_summary, limits, violation


def test_interval_summary_by_hand():
    estimates = np.array([-2, -2, 0, 2, 2, np.nan])
    lower = np.array([-3, -4, -np.inf, 0, 1, np.nan])
    upper = np.array([-1, -1, np.inf, 4, 6, np.nan])
    expected = {"coverage": 2 / 6, "below": 2 / 6, "above": 1 / 6, "failed": 1 / 6}
    expected |= {"width": 4, "spread": 2, "width_ratio": 1 / 1.959964}
    assert interval_summary(0, estimates, lower, upper) == pytest.approx(expected)


def test_advice_summary_by_hand():
    found = advice_summary(np.array([5, 3, 0, 1 - 1e-12, np.nan]), behavior=1, optimum=5)
    expected = {"gain": 0.25, "gain_stderr": 0.05**0.5, "worst": -0.25, "harm": 0.2, "failed": 0.2}
    assert found == pytest.approx(expected)


def test_limits_are_binomial_quantiles():
    # Of 16 fair tosses, none is a head once in 65,536 times, and at most one 17 times as often.
    assert limits(0.5, 16) == (1 / 16, 15 / 16)


@pytest.mark.parametrize(
    ("figures", "exact", "outside"),
    [
        ({"measure": "value", "coverage": 0.93}, True, False),
        ({"measure": "gain", "coverage": 0.89}, False, True),
        ({"measure": "value", "coverage": 1}, False, False),
        ({"measure": "value", "coverage": 1}, True, True),
        ({"measure": "improve", "harm": 0.03}, False, False),
        ({"measure": "improve", "harm": 0.07}, False, True),
        ({"measure": "SPIBB 3", "harm": 0.5}, False, False),
    ],
)
def test_only_what_chance_cannot_explain_is_a_violation(figures, exact, outside):
    assert bool(violation({"setting": "a", "datasets": 400} | figures, exact=exact)) == outside


def test_sets_have_their_own_settings_and_families():
    develop, report = settings("develop"), settings("report")
    assert len({x.name for x in develop + report}) == len(develop) + len(report)
    assert {x.family for x in develop} - {x.family for x in report}
    assert {x.family for x in report} - {x.family for x in develop}


@pytest.mark.parametrize("skew", [-0.7, 0, 0.7])
def test_distortion_keeps_each_mean_reward(skew):
    table = {"episode": np.arange(40) // 2, "state": [0] * 40, "action": [0, 1] * 20}
    episodes = jo.logs.read(table | {"reward": [1, 3] * 20}, ends="truncated").episodes
    episodes = dataclasses.replace(episodes, next_state=np.zeros(40, np.int32))
    distort = Distortion(
        noise=2, skew=skew, num_clusters=4, by_start=False, effect=1, hide_last=True, clustered=True
    )
    keys = jax.random.split(jax.random.key(0), 4000)
    logs = jax.device_get(jax.jit(jax.vmap(lambda key: distort(key, episodes)))(keys))
    added = logs.reward.reshape(-1, 20, 2) - np.array([[[1, 3]]])
    means = added.mean(axis=1)
    assert (abs(means.mean(axis=0)) < 4 * means.std(axis=0) / len(keys) ** 0.5).all()
    assert added.var() == pytest.approx(2**2 + 1, rel=0.05)
    assert np.sign(np.round((added**3).mean() / added.std() ** 3)) == np.sign(skew)
    # Without a shared effect, the mean of 20 steps would have a variance of 0.25.
    assert means.var() > 0.4
    assert set(logs.cluster.ravel()) == {0, 1, 2, 3}
    assert logs.next_state[0].tolist() == [0, -1] * 20
