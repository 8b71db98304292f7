"""Families of problems, sweeps, hidden states, and the summaries of chosen policies."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.cli.main import main
from jaxoff.estimators.rewards import _reward, outcome_rewards
from jaxoff.methods import Method, Outcome
from jaxoff.methods.rewards import known_rewards
from jaxoff.workflows.study import kernels
from tests.helpers import REF_BEHAVIOR, REF_TARGET, dense_values

KEY, CHAIN = jax.random.key(0), jo.envs.chain()
STORED = Path(__file__).parents[2] / "stored"
BEHAVIORS = {"uniform": REF_BEHAVIOR, "right": np.tile([0.0, 1.0], (5, 1))}
CHOOSE = Method("choose", lambda data: Outcome(0.0, policy=data.counts.visits.argmax(axis=1)))


def problem(key):
    success, right = jax.random.uniform(key, (2,), minval=0.3, maxval=0.9)
    behavior = jnp.tile(jnp.stack([1 - right, right]), (5, 1))
    return jo.envs.chain(success=success), {"own": behavior, "even": REF_BEHAVIOR}, REF_TARGET


def problem_of(dataset):
    return problem(jax.random.fold_in(jax.random.fold_in(KEY, dataset), 1))


def exact(mdp, policy, discount=0.9):
    return dense_values(mdp.to_dense(), mdp.reward, discount, np.asarray(policy))[0]


def family(num_datasets=8, **options):
    options = {"estimator": [jo.estimators.sample_mean, CHOOSE], "discount": [0.5, 0.9]} | options
    return jo.study(KEY, problem, num_episodes=[20, 200], num_datasets=num_datasets, **options)


def test_a_sweep_is_its_cases_side_by_side_and_compiles_once():
    def compiled():
        return [x.__wrapped__._cache_size() for x in (kernels._draw, kernels._score_counts)]

    alone = jo.study(KEY, CHAIN, REF_BEHAVIOR, REF_TARGET, 100)
    before, discounts = compiled(), [0.0, 0.9, 0.5]
    result = jo.study(KEY, CHAIN, BEHAVIORS, REF_TARGET, [100], discount=discounts)
    assert compiled() == before
    assert result.estimates.shape == (2, 3, 1, 1024)
    np.testing.assert_array_equal(result.estimates[0, 1, 0], alone.estimates)
    np.testing.assert_allclose(result.truth, [[exact(CHAIN, REF_TARGET, x) for x in discounts]] * 2)
    assert result.missed[1].all()
    assert not result.missed[0, 1].all()
    row = result.rows()[4]
    assert (row["behavior"], row["discount"], row["bias"]) == ("right", 0.9, result.bias[1, 1, 0])
    assert "True values 0, 6.01315, " in str(result)
    assert "sample_mean, right, \N{GREEK SMALL LETTER GAMMA} = 0.5" in [
        line.get_label() for line in jo.plot.errors(result).lines
    ]
    assert len(jo.plot.spread(result).get_yticklabels()) == 6


@pytest.mark.slow
def test_each_dataset_of_a_family_has_its_own_problem(x64):
    result = family()
    assert result.estimates.shape == (2, 2, 2, 2, 8)
    assert result.behaviors == ("own", "even")
    for dataset in (0, 5):
        mdp, behaviors, target = problem_of(dataset)
        values = [exact(mdp, x) for x in (target, behaviors["own"], np.eye(2)[[1] * 5])]
        found = [x[0, 1, dataset] for x in (result.truth, result.baseline, result.optimum)]
        np.testing.assert_allclose(found, values, rtol=1e-12)
        scaled = (result.achieved[0, 1, 0, 1, dataset] - values[1]) / (values[2] - values[1])
        assert result.performances[0, 1, 0, 1, dataset] == pytest.approx(scaled)
    assert (result.rmse[:, 1, 1, 0] < result.truth[0, 1].std() / 4).all()
    assert "each of a new problem" in str(result)
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_stored_family_opens_whole():
    stored = jo.load_study(STORED / "study_v2.jsonl")
    assert (stored.behaviors, stored.discounts) == (("own", "even"), (0.5, 0.9))
    assert stored.performances.shape == (2, 2, 2, 2, 6)
    assert stored.performance[0, 0, :, 1] == pytest.approx([-0.31, 0.29], abs=0.005)


@pytest.mark.slow
def test_a_stored_family_resumes(tmp_path):
    path = shutil.copy(STORED / "study_v2.jsonl", tmp_path)
    stored = jo.load_study(path)
    with jax.default_device("cpu"):  # A CPU wrote the file, and a GPU draws other datasets.
        resumed, fresh = family(output=path), family()
    for name in ("estimates", "truth", "optimum", "baseline", "achieved"):
        np.testing.assert_allclose(getattr(resumed, name), getattr(fresh, name), rtol=1e-9)
        np.testing.assert_array_equal(getattr(stored, name), getattr(resumed, name)[..., :6])
    with pytest.raises(ValueError, match="another discounts"):
        family(output=path, discount=[0.5, 0.8])


def test_a_sweep_survives_its_file_and_other_options_are_refused(tmp_path):
    def run(**options):
        problem = KEY, CHAIN, BEHAVIORS, REF_TARGET, 100
        return jo.study(*problem, output=tmp_path / "sweep.jsonl", **{"step_limit": 5} | options)

    result = run(discount_stops=False)
    assert jo.load_study(tmp_path / "sweep.jsonl").to_dict() == result.to_dict()
    with pytest.raises(ValueError, match="another discount_stops"):
        run()


@pytest.mark.slow
def test_a_family_of_one_problem_is_the_study_of_that_problem():
    mdp = jo.envs.noisy(jo.envs.gridworld(2, 3, pits=[(0, 2)]), 0.3, points=2)
    policies = np.full((6, 4), 0.25), np.tile([0.1, 0.4, 0.4, 0.1], (6, 1))
    methods = [jo.estimators.sample_mean, jo.methods.importance_sampling()]
    options = {"num_episodes": 6, "num_datasets": 2000, "discount_stops": False}
    fixed = jo.study(KEY, mdp, *policies, estimator=methods, **options)
    drawn = jo.study(KEY, lambda _: (mdp, *policies), estimator=methods, **options)
    assert drawn.told == fixed.told
    assert not drawn.num_failed.any()
    np.testing.assert_allclose(drawn.truth, fixed.truth)
    assert (abs(drawn.bias - fixed.bias) < 6 * fixed.bias_stderr).all()
    assert abs(drawn.rmse - fixed.rmse)[0] < 6 * fixed.rmse_stderr[0]


def test_traced_rewards_are_those_of_the_concrete_model(x64):
    random = np.random.default_rng(0)
    transition = random.dirichlet(np.ones(5), (5, 2)) * (random.random((5, 2, 5)) < 0.6)
    transition[..., 0] += 1 - transition.sum(-1)
    mdp = jo.MDP.from_dense(transition, random.random((5, 2, 5)), 0.9, 0, np.arange(5) == 4)
    (_, table), _ = jax.jit(known_rewards, static_argnums=1)(mdp, "outcome")
    outcomes = jax.device_put(list(np.indices((5, 2, 5, 2))))
    found, expected = (_reward(x, *outcomes) for x in (table, jax.device_put(outcome_rewards(mdp))))
    np.testing.assert_allclose(found, expected, atol=1e-14)
    assert not jax.jit(known_rewards, static_argnums=1)(mdp, "arrival")[1]


@pytest.mark.slow
def test_an_unsound_problem_is_named():
    def sometimes(key):
        spoilt = key == jax.random.fold_in(jax.random.fold_in(KEY, 5), 1)
        return jo.envs.chain(success=0.5 + spoilt), REF_BEHAVIOR, REF_TARGET

    assert not jo.study(KEY, sometimes, num_episodes=20, num_datasets=5).num_failed
    with pytest.raises(ValueError, match=r"problem of dataset 5, success is 1\.5"):
        jo.study(KEY, sometimes, num_episodes=20, num_datasets=8)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((problem, 100), {}, "pass num_episodes and num_datasets by name"),
        ((lambda key: CHAIN,), {}, r"must return \(mdp, behavior, target\)"),
        ((lambda key: float(jax.random.uniform(key)),), {}, "runs under jit and vmap"),
        ((CHAIN, REF_BEHAVIOR), {}, "needs a model, a behavior and a target"),
        ((CHAIN, {"a": REF_BEHAVIOR, "b": 2 * REF_BEHAVIOR}, REF_TARGET), {}, r"behavior b\[0\]"),
        ((CHAIN, REF_BEHAVIOR, REF_TARGET), {"discount": [0.5, 2]}, r"discount\[1\] is 2"),
        ((CHAIN, REF_BEHAVIOR, [0, 1, 1, 1, 1]), {"observation": [0, 0, 1, 1, 1]}, "sees only"),
    ],
)
def test_a_mistaken_call_is_refused(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jo.study(KEY, *arguments, **options)


@pytest.mark.slow
def test_a_hidden_confounder_misleads_by_the_amount_worked_out_by_hand():
    # One step. The healthy state 0 pays 1, and is treated 9 times in 10; state 1, once in 10.
    state, action, ends = [0, 0, 1, 1], [0, 1, 0, 1], [True] * 4
    mdp = jo.MDP.from_edges(state, action, state, [1] * 4, [1, 1, 0, 0], 1, [0.5, 0.5], ends)
    methods = [jo.estimators.sample_mean, jo.methods.importance_sampling()]
    problem = KEY, mdp, [[0.1, 0.9], [0.9, 0.1]], [1], 400, 32
    result = jo.study(*problem, estimator=methods, observation=[0, 0])
    assert (result.truth, result.told["reward"]) == (0.5, "estimated")
    assert (abs(result.bias - 0.4) < 4 * result.bias_stderr).all()


def study_of(achieved, **fields):
    zeros = np.zeros(len(achieved))
    plain = jo.Study(0, 1, "x", {}, achieved, zeros, zeros, 3.0, achieved, None, None, 1.0)
    return dataclasses.replace(plain, **fields)


def test_cvar_is_the_mean_of_the_worst_share():
    result = study_of(np.array([3.0, -1, np.nan, 2, 1]))
    assert result.performance == pytest.approx((1 - 1 + 0.5 + 0) / 4)
    assert [result.cvar(x) for x in (0.1, 0.5, 1)] == pytest.approx([-1, -0.5, 0.125])
    assert result.cvar(0.375, "achieved") == pytest.approx((-1 + 0.5 * 1) / 1.5)
    assert (result.cvar(0.25, "regrets"), result.cvar(0.5, "errors")) == (4, 2.5)
    assert np.isnan(study_of(np.ones(3), baseline=3.0).performance)
    with pytest.raises(ValueError, match="level is 0"):
        result.cvar(0)


def test_the_error_of_cvar_is_its_spread_between_studies():
    studies = [study_of(x) for x in np.random.default_rng(0).normal(size=(300, 2000))]
    spread = np.std([x.cvar(0.05) for x in studies])
    assert np.mean([x.cvar_stderr(0.05) for x in studies]) == pytest.approx(spread, rel=0.15)


@pytest.mark.slow
def test_the_command_sweeps_and_hides(capsys):
    command = "study --env graph --size 2 --behavior uniform optimal:0.5 --discount 0.5 1 --json"
    command += " --target uniform --reward-noise 1 --no-discount-stops --observation 0 1 1 2"
    main([*command.split(), "--num-datasets", "8"])
    found = json.loads(capsys.readouterr().out)
    assert (found["behaviors"], found["discounts"]) == (["uniform", "optimal:0.5"], [0.5, 1])
    assert np.shape(found["estimates"]) == (2, 2, 8)
    assert found["told"]["reward"] == "estimated"
