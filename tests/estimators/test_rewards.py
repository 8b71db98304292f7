"""Rewards that are known for each outcome, in `estimate` and in a study."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.estimators.rewards import depends_on_outcome, outcome_rewards
from tests.helpers import random_tables, uniform

KEY = jax.random.key(0)
CASES = [("pooled", "sample_mean"), ("self_loop", "sample_mean"), ("terminate", "minimax")]


@pytest.mark.parametrize(("unseen", "estimator"), CASES)
def test_an_estimate_pays_each_successor_its_reward(x64, unseen, estimator):
    transition, _, _, policy = random_tables(0, density=1)
    reward = np.random.default_rng(0).normal(size=transition.shape)
    mdp = jo.MDP.from_dense(transition, reward, 0.9, terminal=np.arange(6) == 5)
    counts = jo.sample_counts(KEY, mdp, policy, 3)
    assert (counts.outcomes.sum(1)[:5] == 0).any()
    options = {"unseen": unseen, "estimator": getattr(jo.estimators, estimator)}
    for table in (reward, outcome_rewards(mdp)):
        model = jo.estimate(counts, 0.9, table, **options)
        expected = (np.asarray(model.to_dense()) * reward).sum(axis=2)
        np.testing.assert_allclose(model.reward, expected, atol=1e-12)


def test_the_value_is_differentiable_in_each_reward(x64):
    mdp, policy = jo.envs.chain(3), np.full((3, 2), 0.5)
    counts = jo.sample_counts(KEY, mdp, policy, 2)
    model = jo.estimate(counts, 0.9)
    slope = jax.grad(lambda r: jo.value(jo.estimate(counts, 0.9, r), policy))(np.ones((3, 2, 3)))
    flow = jo.occupancy(model, policy)[..., None] * model.to_dense()
    np.testing.assert_allclose(slope, flow, atol=1e-12)


@pytest.mark.slow
def test_no_estimate_of_a_frozen_lake_exceeds_its_only_prize(x64):
    mdp = jo.envs.from_gymnasium("FrozenLake-v1", 0.99)
    best = np.asarray(jo.solve(mdp).policy)
    result = jo.study(KEY, mdp, uniform(mdp), best, 100, 256)
    assert result.num_failed == 0
    assert 0 <= result.estimates.min() < result.truth < result.estimates.max() <= 1
    # The same follows from the full table, in which entering the goal pays 1.
    table = np.broadcast_to(np.arange(16) == 15, (16, 4, 16))
    for index in range(5):
        counts = jo.sample_counts(jax.random.fold_in(KEY, index), mdp, uniform(mdp), 100)
        value = jo.value(jo.estimate(counts, 0.99, table, mdp.initial), best)
        assert result.estimates[index] == pytest.approx(float(value), abs=1e-12)


def coin(successors, discount):
    return jo.MDP.from_edges(
        [0, 0], [0, 0], successors, [0.5, 0.5], [1, -1], discount, 0, [True, True], num_states=3
    )


@pytest.mark.parametrize(("successors", "discount"), [([1, 2], 1), ([1, 1], 1), ([1, 2], 0)])
def test_a_mean_reward_does_not_give_the_truth_away(successors, discount):
    result = jo.study(KEY, coin(successors, discount), [0] * 3, [0] * 3, 100)
    assert abs(result.rmse - 0.1) < 4 * result.rmse_stderr


@pytest.mark.slow
def test_no_method_is_told_a_mean_that_depends_on_the_transitions():
    methods = [jo.methods.importance_sampling(), jo.methods.baseline_bootstrapping()]
    result = jo.study(KEY, coin([1, 2], 1), [0] * 3, [0] * 3, 100, 256, estimator=methods)
    assert (abs(result.rmse - 0.1) < 4 * result.rmse_stderr).all()


def test_a_study_says_what_its_estimators_were_told(tmp_path):
    mdp = coin([1, 2], 1)
    means = dataclasses.replace(mdp, pair_reward=mdp.reward, cell_reward=None)
    for index, (model, options, reward, initial) in enumerate([
        (mdp, {}, "known for each outcome", "known"),
        (means, {}, "mean known for each pair", "known"),
        (mdp, {"estimate_reward": True, "estimate_initial": True}, "estimated", "estimated"),
    ]):  # fmt: skip
        path = tmp_path / f"{index}.jsonl"
        result = jo.study(KEY, model, [0] * 3, [0] * 3, 100, output=path, **options)
        assert f"Rewards: {reward}. Start distribution: {initial}." in str(result)
        told = json.loads(json.dumps(result.to_dict()))["told"]
        assert told == jo.load_study(path).told == {"reward": reward, "initial": initial}


def test_rewards_that_depend_only_on_the_pair_are_known_as_means():
    assert not depends_on_outcome(jo.envs.chain())
    assert depends_on_outcome(jo.envs.gridworld(3))


@pytest.mark.parametrize(("unseen", "action"), [("pooled", 0), ("terminate", 1)])
@pytest.mark.slow
def test_baseline_bootstrapping_follows_the_rule_for_unseen_pairs(unseen, action):
    # Action 0 leads to state 1, whose action 1 is never logged. Action 1 pays 3 and ends.
    edges = [0, 0, 1, 1], [0, 1, 0, 1], [1, 0, 1, 1], [1] * 4, [0, 3, 2, 2]
    mdp = jo.MDP.from_edges(*edges, 0.9, 0, [False, True, False, False])
    counts = jo.sample_counts(KEY, mdp, [[0.5, 0.5], [1, 0]], 200)
    found = jo.decisions.baseline_bootstrapping(
        counts, 0.9, mdp.reward, behavior=[[0.5, 0.5], [0, 1]], unseen=unseen
    )
    assert found.policy[0, action] == 1
    behavior, method = [[0.5, 0.5], [1 - 1e-9, 1e-9]], jo.methods.baseline_bootstrapping(1e9)
    result = jo.study(KEY, mdp, behavior, behavior, 200, 4, estimator=method, unseen=unseen)
    assert (abs(result.errors).max() > 1e-9) == (unseen == "terminate")


def test_at_discount_0_an_estimate_takes_the_rewards_that_its_stopped_steps_show():
    counts = jo.sample_counts(KEY, coin([1, 2], 0), [0] * 3, 101)
    model = jo.estimate(counts, 0, np.broadcast_to([0, 1, -1], (3, 1, 3)))
    assert model.reward[0, 0] == pytest.approx(float(counts.stopped.sum[0, 0]) / 101)


def test_a_file_that_was_told_the_means_is_not_resumed_with_other_knowledge(tmp_path):
    problem, path = (KEY, coin([1, 2], 1), [0] * 3, [0] * 3, 100), tmp_path / "study.jsonl"
    jo.study(*problem, output=path)
    path.write_text(path.read_text().replace('"outcome_reward":true,', ""))
    with pytest.raises(ValueError, match="told each pair's mean reward"):
        jo.study(*problem, output=path)
