import json

import jax
import numpy as np
import pytest
from scipy import special

import jaxoff as jo
from jaxoff.cli.main import main
from jaxoff.estimators import projected, sample_mean
from jaxoff.methods import Method, Outcome
from tests.helpers import REF_BEHAVIOR, REF_TARGET, dense_values

KEY, CHAIN = jax.random.key(0), jo.envs.chain()


def reference(**options):
    return jo.study(KEY, CHAIN, REF_BEHAVIOR, REF_TARGET, **options)


def test_errors_match_those_simulated_independently():
    result = reference(
        num_episodes=[1000, 100], estimator=[sample_mean, projected], unseen="self_loop"
    )
    assert result.estimates.shape == (2, 2, 1024)
    assert result.truth == pytest.approx(6.013151634099, abs=1e-11)
    np.testing.assert_allclose(result.rmse, [[0.026, 0.061], [0.082, 0.209]], rtol=0.1)
    np.testing.assert_allclose(result.bias[:, 1], [-0.034, -0.115], rtol=0.15)
    assert [(x["num_episodes"], x["estimator"]) for x in result.rows()[1:3]] == [
        (1000, "projected"),
        (100, "sample_mean"),
    ]
    # The larger dataset holds the smaller, so their errors correlate as the root of their ratio.
    assert np.corrcoef(result.errors[:, 0])[0, 1] == pytest.approx(0.1**0.5, abs=0.1)


def test_figure_one_has_its_closed_form_bias():
    # The estimate is the mean length, 1 / sigma-hat.
    result = jo.study(KEY, jo.envs.figure_one(0.5), [0, 0], [0, 0], [1, 10], 20_000)
    expected = [np.log(2), 0.5 * special.hyp2f1(1, 1, 11, 0.5)]
    np.testing.assert_allclose((1 / result.estimates).mean(-1), expected, atol=0.007)


def test_float64_with_x64_off_up_to_1e12_episodes():
    mdp = jo.envs.chain(discount=0.999)
    result = jo.study(KEY, mdp, REF_BEHAVIOR, REF_TARGET, [10**8, 10**12])
    assert not jax.config.jax_enable_x64
    exact = dense_values(mdp.to_dense(), mdp.reward, 0.999, REF_TARGET)[0]
    assert result.truth == pytest.approx(exact, rel=1e-12)
    assert result.rmse[0] / result.rmse[1] == pytest.approx(100, rel=0.1)
    assert (np.abs(result.bias) < 4 * result.bias_stderr).all()


def test_a_float32_model_is_rescaled_in_float64():
    third = np.full((3, 1, 3), 1 / 3, np.float32)
    mdp = jo.MDP.from_dense(third, np.ones((3, 1), np.float32), 0.999)
    assert jo.value(mdp.astype(np.float32), [0] * 3) == pytest.approx(1000, rel=1e-3)
    np.testing.assert_allclose(mdp.astype(np.float64).to_dense().sum(-1), 1, atol=1e-15)


def test_results_do_not_depend_on_chunking_and_can_be_reproduced(x64):
    whole = reference(num_episodes=100)
    pieces = reference(num_episodes=100, num_datasets=37, memory=50_000)
    np.testing.assert_allclose(pieces.estimates, whole.estimates[:37], rtol=1e-13)
    counts = jo.sample_counts(jax.random.fold_in(KEY, 700), CHAIN, REF_BEHAVIOR, 100)
    model = jo.estimate(counts, 0.9, CHAIN.reward, CHAIN.initial)
    assert jo.value(model, REF_TARGET) == pytest.approx(whole.estimates[700], rel=1e-13)


@pytest.mark.slow
def test_monte_carlo_errors_match_the_spread_between_studies():
    studies = [jo.study(jax.random.key(i), CHAIN, REF_BEHAVIOR, REF_TARGET, 100) for i in range(80)]
    table = np.array(
        [
            [
                (s.bias, s.bias_stderr),
                (s.rmse, s.rmse_stderr),
                (s.quantile(0.1), s.quantile_stderr(0.1)),
            ]
            for s in studies
        ]
    )
    np.testing.assert_allclose(table[..., 0].std(0), table[..., 1].mean(0), rtol=0.25)


def test_missed_and_unsolvable_datasets_are_counted():
    # Two ways to end. The target takes the one that the behavior takes once in ten episodes.
    mdp = jo.MDP.from_edges([0, 0], [0, 1], [0, 0], [1, 1], [0, 5], 1, 0, [True, True])
    result = jo.study(KEY, mdp, [[0.9, 0.1]], [1], 5, 4096, unseen="self_loop")
    assert result.missed_share == pytest.approx(0.9**5, abs=0.025)
    np.testing.assert_array_equal(np.isnan(result.estimates), result.missed)
    assert (result.num_failed, result.bias, result.rmse) == (result.missed.sum(), 0, 0)
    assert None in json.loads(json.dumps(result.to_dict(), allow_nan=False))["estimates"]


def test_rewards_and_starts_can_be_estimated():
    mdp = jo.MDP.from_edges(
        [0, 0, 1], [0] * 3, [0] * 3, [0.5, 0.5, 1], [0, 2, 5], 1, [0.5, 0.5], [True] * 3
    )
    result = jo.study(KEY, mdp, [0, 0], [0, 0], 100, estimate_reward=True, estimate_initial=True)
    assert result.rmse == pytest.approx(np.std([0, 2, 5, 5]) / 10, rel=0.1)


def test_methods_share_datasets_and_may_choose_policies_or_give_intervals():
    def steps(data):
        return Outcome(1.0 * data.episodes.lengths.sum(), horizon=data.step_limit)

    def visits(data):
        total = 1.0 * data.counts.visits.sum()
        return Outcome(total, interval=(total * 0, total), policy=np.ones(5, int))

    methods = [Method("steps", steps, needs_episodes=True), Method("visits", visits)]
    result = reference(num_episodes=[2, 200], num_datasets=256, estimator=methods, step_limit=4)
    np.testing.assert_array_equal(result.estimates[:, 0], result.estimates[:, 1])
    assert result.estimates[1, 0].mean() == pytest.approx(2000 * (1 - 0.9**4), rel=0.01)
    assert result.truths[0, 0, 0] == pytest.approx(
        float(jo.value(CHAIN, REF_TARGET, horizon=4)), rel=1e-5
    )
    np.testing.assert_allclose(result.regret[:, 1], 0, atol=1e-12)
    assert result.coverage[0, 1] == pytest.approx(0.9**6, abs=0.1)  # All 8 steps, against 7.3.
    assert "steps estimates the value within the step limit" in repr(result)


def test_progress_shows_on_long_runs(capsys, monkeypatch):
    monkeypatch.setattr("jaxoff.runtime.chunks._QUIET_SECONDS", 0)
    reference(num_episodes=100)
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    reference(num_episodes=100, progress=False)
    assert not capsys.readouterr().err
    reference(num_episodes=100)
    assert "1024/1024" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_episodes": 0}, "num_episodes must be at least 1"),
        ({"num_episodes": 1e18}, "counts are exact up to"),
        ({"num_datasets": 1e12}, "the limit is"),
        ({"memory": 10}, "one dataset needs about"),
        ({"estimator": [sample_mean, sample_mean]}, "distinct names"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        reference(**options)


def test_the_command_prints_a_table_or_json(capsys, tmp_path):
    np.save(tmp_path / "target.npy", REF_TARGET)
    command = ["study", "--env", "chain", "--target", str(tmp_path / "target.npy")]
    assert main([*command, "--num-episodes", "1e2", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["estimates"] == pytest.approx(reference(num_episodes=100).estimates)
    assert main(["study"]) == 0
    assert "rmse" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "moon"], "--env moon is not one of"),
        (["--env", "Blackjack-v1"], "no transition table"),
        (["--behavior", "expert"], "'expert' is not a policy"),
        (["--behavior", "uniform:x"], "share in 'uniform:x'"),
        (["--target", "absent.npy"], "absent.npy"),
        (["--discount", "2"], "discount is 2.0"),
    ],
)
def test_the_command_names_bad_options(capsys, arguments, message):
    assert main(["study", *arguments]) == 2
    assert message in capsys.readouterr().err
