"""The interval kernels, against closed forms and an estimator written out in NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import jaxoff as jo
from jaxoff.data import blocks
from jaxoff.data.tally import find_cells, recount
from jaxoff.intervals.corrections import student_quantile
from jaxoff.intervals.problem import Settings
from jaxoff.workflows.shared.assessment import LOGGED, assess
from jaxoff.workflows.shared.options import Options
from tests.helpers import (
    REF_BEHAVIOR,
    REF_TARGET,
    assert_lowers_for_cuda,
    keys,
    logged,
    random_tables,
)

TRANSITION, REWARD, START, TARGET = random_tables(0, states=4, actions=2, density=1)


def walked(seed, episodes, limit=4, stop=0.0):
    """Walk the random model. Episodes terminate, stop, or are cut with a censored last step."""
    random, rows, boundaries = np.random.default_rng(seed), [], [0]
    for _ in range(episodes):
        state = random.choice(4, p=START)
        for step in range(limit):
            action = random.integers(2)
            after = (random.random() > TRANSITION[state, action].cumsum()[:-1]).sum()
            stopped = random.random() < stop
            ended = not stopped and random.random() < 0.1 * state
            reward = REWARD[state, action] + 0.3 * after + random.normal()
            shown = -1 if stopped or step == limit - 1 else after
            rows.append((state, action, reward, shown, ended, stopped))
            state = after
            if ended or stopped:
                break
        boundaries.append(len(rows))
    columns = list(map(np.array, zip(*rows, strict=True)))
    first, available = columns[0][boundaries[:-1]], np.ones((4, 2), bool)
    return jo.Episodes(*columns, np.array(boundaries), first, available, np.False_, np.True_)


def assessed(data, horizon=None, confidence=0.95, bootstrap=0):
    options = Options(0.9, confidence, None, None, bootstrap=bootstrap)
    return assess(jo.logs.read(data), {"target": TARGET}, Settings(0.9, horizon=horizon), options)


def weighted_value(data, weight, policy, discount, horizon):
    """The model-based estimate when each episode counts `weight` times."""
    each, pair = weight[data.episode], data.state * 2 + data.action

    def total(x):
        return np.bincount(pair, each * x, 8).reshape(4, 2)

    going_on = total(~data.terminated & ~data.stopped) / total(~data.stopped)
    law = np.stack([total(~data.terminated & (data.next_state == s)) for s in range(4)], axis=-1)
    rows = going_on[..., None] * law / law.sum(axis=-1, keepdims=True)
    policy = total(1) / total(1).sum(axis=1, keepdims=True) if policy is None else policy
    flow, reward = np.einsum("sa,saq->sq", policy, rows), (policy * total(data.reward) / total(1))
    values = np.zeros(4)
    for _ in range(horizon or 150):
        values = reward.sum(axis=1) + discount * flow @ values
    return np.bincount(data.initial_state, weight, 4) @ values / weight.sum()


@pytest.mark.parametrize(("horizon", "stop"), [(None, 0), (None, 0.1), (3, 0)])
def test_episode_scores_are_the_derivatives_of_the_estimate(horizon, stop):
    data = walked(1, 1500, stop=stop)
    found = assessed(data, horizon)
    by_episode = found.analysis.clusters.sums
    for name, sums, policy in zip(found.names, by_episode, (TARGET, None), strict=True):
        values = [
            weighted_value(data, 1 + 1e-4 * (np.arange(1500) == i), policy, 0.9, horizon)
            for i in range(-1, 25)
        ]
        assert found.interval(name).value == pytest.approx(values[0], abs=1e-9)
        slopes = (np.array(values[1:]) - values[0]) / 1e-4
        np.testing.assert_allclose(sums[:25], slopes, atol=5e-3 * abs(slopes).max())
        # In a Markov model the variance by step and the variance by episode agree.
        assert found.interval(name).stderr == pytest.approx(np.linalg.norm(sums), rel=0.04)


def test_the_kernel_gives_the_workflows_interval_and_blocks_change_nothing(monkeypatch, x64):
    data = dataclasses.replace(walked(2, 5), cluster=np.arange(5) % 3)
    expected = jo.intervals.delta_method(data, TARGET, 0.9, baseline="logged")
    assert expected.unseen_probability > 0
    monkeypatch.setattr(blocks, "BLOCK", 4)
    found = assessed(data).interval("target", LOGGED)
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-9)


def test_jit_and_vmap_agree_with_the_concrete_result(dtype):
    data = walked(2, 5)
    data = dataclasses.replace(data, reward=data.reward.astype(dtype), cluster=np.arange(5) % 3)
    rewards = np.stack([data.reward, data.reward[::-1], data.reward])
    policies = np.stack([TARGET, TARGET[::-1], 2 * TARGET]).astype(dtype)

    def run(reward, policy):
        return jo.intervals.delta_method(dataclasses.replace(data, reward=reward), policy, 0.9)

    found = np.array(jax.tree.leaves(jax.jit(jax.vmap(run))(rewards, policies)))
    assert found.dtype == dtype
    assert np.isnan(found[:, 2]).all()
    for i in range(2):
        np.testing.assert_allclose(found[:, i], jax.tree.leaves(run(rewards[i], policies[i])), 1e-4)


def test_both_intervals_lower_for_cuda():
    def run(key, data):
        resampled = jo.intervals.bootstrap(key, data, TARGET, 0.9, num_resamples=4, horizon=3)
        return resampled, jo.intervals.delta_method(data, TARGET, 0.9)

    assert_lowers_for_cuda(run, keys(1)[0], walked(2, 5))


@pytest.mark.slow
def test_a_study_finds_the_nominal_coverage_and_width():
    result = jo.study(
        jax.random.key(0), jo.envs.chain(), REF_BEHAVIOR, REF_TARGET, 300, 512,
        estimator=jo.methods.approximate_interval(0.8),
        estimate_reward=True, estimate_initial=True, progress=False,
    )  # fmt: skip
    assert result.num_failed == 0
    assert result.coverage == pytest.approx(0.8, abs=0.055)
    assert result.width == pytest.approx(2 * 1.2816 * result.rmse, rel=0.12)


def test_the_bootstrap_agrees_with_the_delta_method_on_clusters():
    data, user = walked(3, 600), np.arange(600) % 60
    effect = np.random.default_rng(0).normal(size=60)[user][data.episode]
    log = dataclasses.replace(data, reward=data.reward + effect, cluster=user)
    delta, resampled = (assessed(log, bootstrap=n) for n in (0, 512))
    for baseline in (None, LOGGED):
        first, second = (x.interval("target", baseline) for x in (delta, resampled))
        assert second.stderr == pytest.approx(first.stderr, rel=0.1)
        assert second.upper - second.lower == pytest.approx(first.upper - first.lower, rel=0.15)
    # Most of this error is between users, so only the resamples can have shown it.
    spread = resampled.analysis.resamples[0].std()
    assert spread == pytest.approx(delta.interval("target").stderr, rel=0.1)


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.9999])
def test_student_quantiles_match_scipy(confidence):
    freedom = np.array([1, 1.5, 2, 3, 7.3, 30, 500, 1e9])
    expected = stats.t.ppf((1 + confidence) / 2, freedom)
    np.testing.assert_allclose(student_quantile(confidence, freedom), expected, rtol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_intervals_nest_and_follow_the_scale_of_rewards(seed):
    data = walked(seed, 4 + 5 * seed)

    def ends(scale, confidence):
        log = dataclasses.replace(data, reward=scale * data.reward)
        found = assessed(log, confidence=confidence).interval("target")
        return np.array([found.lower, found.value, found.upper])

    wide, narrow = ends(1, 0.99), ends(1, 0.8)
    assert wide[0] < narrow[0] < narrow[1] < narrow[2] < wide[2]
    np.testing.assert_allclose(ends(-1e6, 0.99), -1e6 * wide[::-1], rtol=1e-7)


def test_bad_arguments_are_refused():
    data = walked(2, 5)
    for options, message in [
        ({"confidence": 95}, "confidence is 95"),
        ({"baseline": "behavior"}, "baseline is 'behavior'"),
        ({"reward_range": (1, 0)}, "reward_range must be"),
        ({"horizon": 10**9}, "too long"),
    ]:
        with pytest.raises(ValueError, match=message):
            jo.intervals.delta_method(data, TARGET, 0.9, **options)
    with pytest.raises(TypeError, match="expected Episodes"):
        jo.intervals.delta_method(jo.count(data), TARGET, 0.9)


def shrunk(counts, discount):
    """A user's estimator, which moves a fifth of each row's mass to all states alike."""
    total = counts.layout.per_cell(counts.outcomes + (counts.outcomes == 0))
    return jo.estimators.Rows(0.8 * counts.cells.count / total, 0.2 * (counts.outcomes > 0))


def test_a_users_estimator_gets_an_interval_from_its_own_gradient(x64):
    data = walked(4, 400, limit=50)
    report = jo.evaluate(data, TARGET, 0.9, estimator=shrunk)

    def estimate(weight):
        counts = recount(data, *find_cells(data), weight)
        return float(jo.value(jo.estimate(counts, 0.9, estimator=shrunk), TARGET))

    assert report.value == pytest.approx(estimate(np.ones(400)), rel=1e-12)
    left_out = [estimate(1.0 * (np.arange(400) != i)) for i in range(400)]
    assert report.stderr == pytest.approx(np.sqrt(399 * np.var(left_out)), rel=0.05)
    resampled = jo.evaluate(data, TARGET, 0.9, estimator=shrunk, bootstrap=400)
    assert resampled.stderr == pytest.approx(report.stderr, rel=0.1)
    assert abs(report.value - jo.evaluate(data, TARGET, 0.9).value) > report.stderr / 2
    assert "Estimator shrunk." in str(report).replace("\n", " ")


@pytest.mark.parametrize("unseen", ["pooled", "self_loop", "terminate"])
def test_the_rule_for_unseen_pairs_moves_the_value_and_not_the_ends(x64, unseen):
    data, known = walked(2, 5), {"reward_range": (-9, 9)}
    report = jo.evaluate(data, TARGET, 0.9, unseen=unseen, **known)
    model = jo.estimate(jo.count(data), 0.9, unseen=unseen)
    assert report.value == pytest.approx(float(jo.value(model, TARGET)), rel=1e-12)
    pooled = jo.evaluate(data, TARGET, 0.9, **known)
    assert report.unseen_probability == pytest.approx(pooled.unseen_probability)
    assert report.interval == pytest.approx(pooled.interval, rel=0.15)
    assert (report.unseen_rule, report.value == pooled.value) == (unseen, unseen == "pooled")


def test_a_faulty_estimator_is_named():
    def halved(counts, discount):
        return jo.estimators.Rows(jo.estimators.sample_mean(counts, discount).probability / 2)

    with pytest.raises(ValueError, match="is not a distribution"):
        jo.evaluate(walked(2, 5), TARGET, 0.9, estimator=halved)
    with pytest.raises(TypeError, match="must be a function"):
        jo.evaluate("no such file.csv", TARGET, 0.9, estimator="minimax")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_terminal_start_is_worth_0_whatever_the_range_of_rewards(sign):
    steps = [(0, 0, sign * (1 + i % 2), 0, "terminated") for i in range(100)]
    data = dataclasses.replace(logged(steps, 2, 1), available=np.array([[True], [False]]))
    found = jo.intervals.delta_method(
        data, [0, 0], 0.9, initial=[0.5, 0.5], reward_range=sorted([sign, 2 * sign])
    )
    expected = sign * 0.75 + np.array([-0.05, 0.05])
    np.testing.assert_allclose([found.lower, found.upper], expected, atol=1e-3)
