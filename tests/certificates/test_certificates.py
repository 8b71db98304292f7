"""The certificates as users meet them: on logs, in studies, and under transformations."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxoff as jo
from experiments.certificates import models
from experiments.certificates.cases import CASES, LADDER, Case, simulate
from jaxoff.certificates import batches, parts
from jaxoff.intervals.problem import Settings
from jaxoff.workflows.shared.certify import certify
from tests.helpers import assert_lowers_for_cuda, keys, logged

CASE = Case(LADDER, 0.9, start=(0.6, 0.4, 0), target=0.9)
UNIT = {"return_range": (0, 1)}


def one_log(case=CASE, seed=0):
    return jax.tree.map(lambda x: x[0], simulate(case, 1, seed))


def certified(log, case=CASE, policy=None, **options):
    known = {"discount": case.discount, "return_range": case.return_range, "horizon": case.horizon}
    policy = case.policy if policy is None else policy
    return certificate_of(log, policy, **{"num_pairs": 6, **known, **options})


def certificate_of(episodes, policy, **options):
    """Certify a policy as the workflows do. The options may be those of `Settings` too."""
    names = {field.name for field in dataclasses.fields(Settings)} & set(options)
    settings = Settings(**{name: options.pop(name) for name in names})
    return certify(episodes, jo.count(episodes), policy, settings, **options)


def episode(rewards, kind="terminated"):
    steps = [(0, 0, r, 0, "") for r in rewards[:-1]] + [(0, 0, rewards[-1], 0, kind)]
    ends = {"boundaries": np.array([0, len(steps)]), "initial_state": np.zeros(1, int)}
    return dataclasses.replace(logged(steps, 3, 2), **ends)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_half_confidence_covers_the_breaking_cases(case):
    logs, held = simulate(case, 24), []
    for index in range(24):
        log = jax.tree.map(lambda x, index=index: x[index], logs)
        result = certified(log, case, confidence=0.5, in_order=case.behavior is None)
        held.append(result.interval[0] <= case.truth <= result.interval[1])
    assert np.mean(held) >= 0.85


def test_the_report_is_the_intersection_with_the_risk_shared(x64):
    log, key = one_log(), jax.random.key(0)
    result, known = certified(log), {"policy": CASE.policy, "discount": 0.9, **UNIT}
    betting = jo.certificates.betting(log, discount_stops=False, confidence=0.975, **known)
    known["num_pairs"] = parts.pairs_charged(6)
    lower, upper = np.transpose(list(result.parts.values()))
    assert result.interval == (lower.max(), upper.min())
    assert result.interval == jo.certificates.intersection(key, log, discount_stops=False, **known)
    assert result.parts["betting"] == pytest.approx(betting, abs=1e-9)
    pairwise = jo.certificates.pairwise(jo.count(log), confidence=0.995, **known)
    assert result.parts["pairwise"] == pytest.approx(pairwise, abs=1e-9)

    def counted(chosen):
        inside = np.append(chosen, False)[log.episode]
        hidden = {"stopped": ~inside, "initial_state": np.where(chosen, log.initial_state, -1)}
        return jo.count(dataclasses.replace(log, **hidden))

    dealt = batches.at_random(key, log).starts
    counts = [counted(dealt == batch) for batch in range(len(batches.SHARES))]
    joint = jo.certificates.joint(counts, sizes=batches.SHARES, confidence=0.975, **known)
    assert joint == pytest.approx((lower[1:].max(), upper[1:].min()), abs=1e-9)
    assert joint[1] - joint[0] < 0.9 * (pairwise[1] - pairwise[0])


@pytest.mark.parametrize(
    ("build", "size", "most"), [(models.lake, 10**4, 2), (models.random_model, 1000, 20)]
)
@pytest.mark.slow
def test_small_logs_are_within_a_few_normal_widths(x64, build, size, most):
    mdp, behavior, target, limits = setting = build()
    log = jo.sample_episodes(jax.random.key(0), mdp, behavior, size)
    log = dataclasses.replace(log, behavior_probability=None)
    lower, upper = jo.certificates.intersection(
        jax.random.key(0), log, target, mdp.discount, discount_stops=True, return_range=limits
    )
    assert lower < jo.value(mdp, target) < upper
    assert 1.4 < (upper - lower) / (models.normal_width(setting) / size**0.5) < most


def test_what_a_policy_omits_may_be_worth_anything():
    log, partial = one_log(), CASE.policy * [[1], [1], [0]]
    whole, (lower, upper) = certified(log).interval, certified(log, policy=partial).interval
    assert lower < whole[0] < whole[1] < upper
    assert certified(log, policy=0 * partial).interval == (0, 1)
    assert "tells nothing" in certified(log, policy=0 * partial).notes[-1]


def test_a_known_start_is_used_and_rules_out_betting():
    result, values = certified(one_log(), initial=[0, 1, 0]), CASE.values()[0]
    assert CASE.truth < result.interval[0] < values[1] < result.interval[1]
    assert set(result.parts) == {"pairwise", "joint"}
    lower, upper = certified(one_log(), initial=[0, 0.5, 0]).interval
    assert lower < values[1] / 2 < values[1] / 2 + 0.5 < upper


def test_a_terminal_state_is_worth_nothing():
    log = one_log(Case({(0, 0): [(1.0, 2, 1)]}, steps=1))
    unknown, known = log, dataclasses.replace(log, available=log.available & [[1], [1], [0]] > 0)
    options = {"return_range": (-1, 2), "discount": 1, "independent": False}
    options["policy"] = [0, 0, 0]
    assert certified(unknown, **options).interval[1] == 2
    lower, upper = certified(known, **options).interval
    assert 0.5 < lower < 1 < upper < 1.3


def test_dependent_episodes_get_only_what_is_proved():
    log = one_log()
    assert set(certified(log, independent=False).parts) == {"pairwise"}
    clustered = dataclasses.replace(log, cluster=np.arange(log.num_episodes) // 2)
    assert certified(clustered).interval is None
    assert "cluster" in certified(clustered).notes[0]
    with pytest.raises(ValueError, match="cluster"):
        jo.certificates.betting(clustered, CASE.policy, 0.9, discount_stops=False, **UNIT)


def test_pieces_of_one_path_need_a_start():
    steps = [(0, 0, 1, 1, "")] + [(1, 0, 0, 1, "")] * 999
    log, options = logged(steps, 3, 2), {"policy": [0, 0, 0], "discount": 0.5}
    hidden = dataclasses.replace(log, next_state=np.full(1000, -1))
    for pieces, independent in [(log, True), (log, False), (hidden, False)]:
        result = certified(pieces, independent=independent, **options)
        assert result.interval is None
        assert "one long path" in result.notes[0]
    lower, upper = certified(log, independent=False, initial=0, **options).interval
    assert 0 < lower < 1 == upper


def test_given_mean_rewards_set_the_range_of_returns_aside():
    result = certified(episode([0.99, 1.0]), discount=1, reward=np.ones((3, 2)))
    assert result.interval is None
    assert "reward_range" in result.notes[0]


def test_stops_of_another_discount_are_refused():
    log = logged([(0, 0, 1, -1, "terminated")] * 900 + [(0, 0, 1, -1, "stopped")] * 100, 3, 2)
    with pytest.raises(ValueError, match=r"0\.1 of the steps were stopped"):
        jo.certificates.betting(log, [0, 0, 0], 0.3, discount_stops=True, **UNIT)


def test_a_hidden_cause_of_actions_and_outcomes_is_reported_as_a_contradiction():
    random = np.random.default_rng(0)
    sick = random.random(4000) < 0.5
    treated = random.random(4000) < np.where(sick, 0.8, 0.2)
    rows = zip(treated * 1, ~sick, strict=True)
    log = logged([(0, action, well, 0, "terminated") for action, well in rows], 3, 2)
    log = dataclasses.replace(log, behavior_probability=np.where(sick == treated, 0.8, 0.2))
    result = certified(log, policy=[1, 1, 1], discount=0)
    assert result.interval is None
    assert "contradict" in result.notes[0]


@pytest.mark.parametrize("options", [{}, {"reward_range": (0, 1), "discount": 1}])
def test_without_a_range_of_returns_the_note_says_what_to_give(options):
    result = certified(one_log(), return_range=None, **options)
    assert result.interval is None
    assert "return_range" in result.notes[0]


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({"reward_range": (-1, 2)}, (-10, 20)),
        ({"reward_range": (0.5, 2), "horizon": 2}, (0, 3.8)),
        ({"reward_range": (-1, 2), "horizon": 2, "discount": 1}, (-2, 4)),
        ({"reward_range": (-1, 2), "return_range": (-30, 5)}, (-10, 5)),
    ],
)
def test_a_reward_range_implies_a_range_of_returns(options, limits):
    options = {"return_range": None, "policy": np.zeros((3, 2)), "initial": 0, **options}
    assert certified(episode([1.0]), **options).interval == pytest.approx(limits)


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (episode([0, 3.0]), {"reward_range": (0, 2)}, "step 1 has the reward 3.0, outside reward_"),
        (episode([0, 3.0]), {"reward_range": (0, 2), "return_range": None}, "outside reward_range"),
        (episode([0, 1.5]), {}, "episode 0, step 1 has the reward 1.5, outside return_range"),
        (episode([-0.5, 0.75, 0, 0.5]), {}, "step 1 onward is at least 1.25"),
        (episode([0.5, -0.75, 0.5]), {}, "step 1 onward is at most -0.25"),
        (episode([0.75, 0.75], ""), {}, "step 0 onward is at least 1.5"),
        (episode([0, 0, 0, 0.5, 0.25, 0.5]), {"horizon": 3}, "step 3 onward is at least 1.25"),
        (episode([1.0]), {"return_range": (5, 10)}, "step 0 onward is at most 1.0"),
        (episode([2.0]), {"place": lambda step: f"row {step + 2}"}, "row 2 has"),
        (episode([1.0]), {"return_range": (1, 0)}, "in that order"),
        (episode([1.0]), {"confidence": 95}, "confidence is 95"),
        (episode([1.0]), {"num_pairs": 2}, "num_pairs is 2"),
        (episode([1.0]), {"policy": np.ones((3, 2))}, r"policy\[0\] sums to 2"),
    ],
)
def test_bad_input_is_refused_by_name(log, options, message):
    with pytest.raises(ValueError, match=message):
        certified(log, **{"discount": 1, **options})


def test_returns_beyond_the_horizon_or_within_rounding_are_accepted():
    assert certified(episode([0.5] * 5), discount=1, horizon=2, initial=0).interval
    assert certified(episode([0.1] * 3), discount=1, return_range=(0, 0.3)).interval


def test_counts_outside_the_range_raise_or_give_nan(x64):
    counts = jo.count(episode([0, 3.0]))
    with pytest.raises(ValueError, match=r"state 0, action 0 paid 3\.0"):
        jo.certificates.pairwise(counts, CASE.policy, 0.9, **UNIT)
    with pytest.raises(TypeError, match=r"jo\.count"):
        jo.certificates.pairwise(episode([1.0]), CASE.policy, 0.9, **UNIT)
    with pytest.raises(ValueError, match="needs return_range"):
        jo.methods.certified_interval()


def test_stopping_early_only_widens(x64):
    counts = jo.count(one_log())
    lower, upper = np.transpose([
        jo.certificates.pairwise(counts, CASE.policy, 0.9, max_iterations=limit, **UNIT)
        for limit in (1, 2, 3, 5, 10_000)
    ])  # fmt: skip
    assert (np.diff(lower) >= 0).all()
    assert (np.diff(upper) <= 0).all()
    assert lower[2] < lower[-1] < CASE.truth < upper[-1] < upper[2]


@pytest.mark.slow
def test_float32_under_jit_and_vmap_is_a_little_wider_and_flags_bad_data():
    def certificate(key, log):
        options = {"discount_stops": False, "capacity": 18, **UNIT}
        options["num_pairs"] = parts.pairs_charged(6)
        return jo.certificates.intersection(key, log, CASE.policy, 0.9, **options)

    logs, seeds = simulate(CASE, 6), np.zeros(6, int)
    logs.reward[-1, 0] = 7
    function, key = jax.jit(jax.vmap(certificate)), jax.vmap(jax.random.key)(seeds)
    lower, upper = np.asarray(function(key, logs))
    assert lower.dtype == np.float32
    assert np.isnan([lower[-1], upper[-1]]).all()
    for index in range(5):
        exact = certified(jax.tree.map(lambda x, index=index: x[index], logs)).interval
        assert 0 <= exact[0] - lower[index] < 2e-3
        assert 0 <= upper[index] - exact[1] < 2e-3
    assert_lowers_for_cuda(function, key, logs)


@pytest.mark.slow
def test_a_study_certifies_data_that_the_discount_stopped():
    mdp, limits = jo.envs.figure_one(0.5, discount=0.8), {"reward_range": (0, 1), "confidence": 0.5}
    methods = [jo.methods.certified_interval(part=x, **limits) for x in ("all", "pairwise")]
    assert jo.methods.certified_interval(reward_range=[0, 1], confidence=0.5) is methods[0]
    result = jo.study(keys(1)[0], mdp, [0, 0], [0, 0], 500, 256, estimator=methods, progress=False)
    assert (result.coverage > 0.9).all()
    assert result.coverage[0] < 1
    assert result.width[0] < result.width[1] < 0.5
