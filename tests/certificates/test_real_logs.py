"""Certificates on logs as people make them: seeded, sorted, rounded, filtered and cut."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxoff as jo
from experiments.certificates.cases import simulate
from jaxoff.certificates import batches, betting_bound, parts
from jaxoff.data.digests import fingerprint
from tests.certificates.test_certificates import CASE, certificate_of, certified, one_log

KEY, UNIT = jax.random.key(0), {"return_range": (0, 1)}


def bandit(reward, action=0, **columns):
    size = len(reward)
    table = {"episode": np.arange(size), "state": np.zeros(size, int), "reward": np.asarray(reward)}
    table |= {"action": np.broadcast_to(action, size), **columns}
    return jo.logs.read(table, ends="terminated")


def early(key, episodes):
    """Mark the episodes that are dealt into the first batches, about a sixth of them."""
    return batches.at_random(key, episodes).starts < 9


def certificate(log, policy, discount=0, **options):
    options = {"num_pairs": int(np.count_nonzero(policy)), "discount": discount, **UNIT, **options}
    return certificate_of(log.episodes, np.array(policy, float), **options)


@pytest.mark.slow
def test_rewards_drawn_with_the_default_seed_are_covered():
    log = bandit(jax.random.uniform(KEY, (2000,)))
    lower, upper = jo.evaluate(log, {0: 0}, discount=0, **UNIT).certified
    assert lower < 0.5 < upper
    ends = jo.certificates.intersection(KEY, log.episodes, [0], 0, discount_stops=False, **UNIT)
    assert ends[0] < 0.5 < ends[1]


def test_one_step_is_certified_alike_at_every_discount():
    log = bandit(np.arange(2000) % 2)
    lower, upper = certificate(log, [[1]], 0, independent=False).interval
    assert (lower, upper) == pytest.approx(certificate(log, [[1]], 1, independent=False).interval)
    assert 0.44 < lower < 0.5 < upper < 0.56


def test_the_traced_deal_of_a_study_is_not_its_key_s_own_draw():
    log = bandit(jax.random.uniform(KEY, (2000,))).episodes
    chosen = np.asarray(jax.jit(early)(KEY, log))
    np.testing.assert_array_equal(chosen, early(KEY, log))
    assert log.reward[chosen].mean() == pytest.approx(0.5, abs=0.06)


def test_the_first_batches_of_sorted_files_are_a_fair_sample():
    """With tosses by position, all these logs would share one deal, and so one error."""
    size, scores, blank = 4000, [], bandit(np.zeros(4000)).episodes
    for wins in range(1900, 2100):
        log = dataclasses.replace(blank, reward=1.0 * (np.arange(size) < wins))
        chosen = early(KEY, log)
        error = log.reward[chosen].mean() - log.reward[~chosen].mean()
        scores.append(error / np.sqrt(0.25 / chosen.sum() + 0.25 / (~chosen).sum()))
    assert np.mean(scores) == pytest.approx(0, abs=0.25)
    assert np.std(scores) == pytest.approx(1, abs=0.17)


@pytest.mark.parametrize("offset", [0, -1e9])
def test_the_certificate_ignores_the_order_of_the_episodes(offset):
    reward = (np.random.default_rng(0).random(2000) < 0.9) + offset
    limits = {"return_range": (offset, 1)}
    first, second = (certificate(bandit(x), [[1]], **limits) for x in (reward, np.sort(reward)))
    assert first.parts["joint"] == pytest.approx(second.parts["joint"], rel=1e-12)
    samples = (x[early(KEY, bandit(x).episodes)] for x in (reward, np.sort(reward)))
    np.testing.assert_array_equal(*map(np.sort, samples))


def test_the_digest_ignores_tracing_float_width_padding_and_unused_labels():
    padded = one_log()
    log = jo.logs.read(padded)
    order, digest = fingerprint(log.episodes)
    wider = log.extended([-1], [-1]).episodes
    for other in (fingerprint(padded), jax.jit(fingerprint)(padded), fingerprint(wider)):
        np.testing.assert_array_equal(other[0], order)
        np.testing.assert_array_equal(other[1], digest)
    nudged = dataclasses.replace(log.episodes, reward=log.episodes.reward * (1 + 2.0**-52))
    assert (fingerprint(nudged)[1] != digest).all()


@pytest.mark.slow
def test_a_third_saved_as_two_decimals_is_covered():
    random, size = np.random.default_rng(0), 10_000
    table = {"episode": np.arange(size) // 10, "state": np.arange(size) % 10}
    table |= {"action": random.integers(3, size=size), "behavior_probability": np.full(size, 0.33)}
    table["reward"] = (table["state"] == 9) * (random.random(size) < 0.5) * 1.0
    result = certificate(jo.logs.read(table, ends="terminated"), np.full((10, 3), 1 / 3), 1)
    for lower, upper in (result.interval, result.parts["betting"]):
        assert 0.35 < lower < 0.5 < upper < 0.65


def digits(p, number):
    return np.array([float(f"{x:.{number}g}") for x in p])


ROUNDINGS = {
    "one decimal": lambda p: p.round(1),
    "three decimals": lambda p: p.round(3),
    "seven decimals": lambda p: p.round(7),
    "one digit": lambda p: digits(p, 1),
    "two digits": lambda p: digits(p, 2),
    "joined files": lambda p: np.where(np.arange(len(p)) % 2, p, p.round(2)),
    "complements": lambda p: 1 - (1 - p).round(2),
    "float32": lambda p: p.astype(np.float32),
    "decimals in float32": lambda p: p.round(2).astype(np.float32),
    "float16": lambda p: p.astype(np.float16),
    "decimals in float16": lambda p: p.round(2).astype(np.float16),
    "bfloat16": lambda p: p.astype(jnp.bfloat16),
}


@pytest.mark.parametrize("rounded", ROUNDINGS.values(), ids=ROUNDINGS)
def test_the_true_probability_lies_within_the_rounding_found(dtype, rounded):
    true = np.random.default_rng(0).random(2000) ** 3
    logged = rounded(true).astype(dtype)
    assert (abs(logged - true) <= jax.jit(betting_bound.rounding)(logged)).all()


def test_no_more_rounding_is_charged_than_the_column_allows(x64):
    found = betting_bound.rounding(jnp.array([0.9, 0.33, 0.0125, 1 / 3]))
    np.testing.assert_allclose(found, [0.005, 0.005, 0.00005, 0], atol=1e-6)
    np.testing.assert_allclose(betting_bound.rounding(jnp.array([0.9, 0.1])), 0.05, atol=1e-6)


def test_simulated_probabilities_are_exact():
    log = jo.logs.read(jo.sample_episodes(KEY, jo.envs.chain(), np.full((5, 2), 0.5), 50)).episodes
    np.testing.assert_array_equal(betting_bound.ceilings(log), 0.5)


def three_arms(dropped, seed=0, size=1000, kept=0.0, noise=0.5):
    """Return a log without the third arm, but for a share `kept` of it. The truth is 0.5."""
    random, chances = (
        np.random.default_rng(seed),
        np.array([1 - dropped, 1 - dropped, 2 * dropped]) / 2,
    )
    action = random.choice(3, size, p=chances)
    action = action[(action < 2) | (random.random(size) < kept)]
    reward = 0.5 + noise * random.choice([-1, 1], len(action))
    return bandit(reward, action, behavior_probability=chances[action])


@pytest.mark.parametrize("kept", [0, 0.1])
@pytest.mark.slow
def test_betting_is_left_out_where_the_log_shows_a_filter(kept):
    log = three_arms(0.15, kept=kept)
    policy = [[0.5, 0.5, 0][: len(log.actions)]]
    result = certificate(log, policy)
    assert result.interval[0] < 0.5 < result.interval[1]
    assert set(result.parts) == {"pairwise", "joint"}
    assert "dropped for their actions" in result.notes[-1]
    ends = jo.certificates.betting(log.episodes, policy, 0, discount_stops=False, **UNIT)
    assert ends == pytest.approx((0, 1), abs=1e-6)


def test_the_risk_of_a_refuted_bet_goes_to_no_other_part():
    log = one_log()
    wrong = dataclasses.replace(log, behavior_probability=log.behavior_probability / 3)
    honest = certified(log)
    assert certified(wrong).parts == {x: honest.parts[x] for x in ("pairwise", "joint")}
    assert not any("does not use" in note for note in honest.notes)


@pytest.mark.slow
def test_an_arm_too_small_to_be_missed_is_allowed_for():
    result = certificate(three_arms(1 / 128, noise=0), [[0.5, 0.5]])
    lower, upper = result.parts["betting"]
    assert 0.48 < lower < 0.5 < upper < 0.52


def test_honest_logs_are_seldom_refuted():
    found = jax.vmap(betting_bound.refuted, (0, None))(simulate(CASE, 500), CASE.policy)
    assert found.sum() <= 1


def test_the_union_bound_holds_for_a_number_of_pairs_that_the_log_decided():
    """The j-th pair to be visited can fail with the risk that j pairs would give it."""
    first = parts.pairs_charged(1)
    assert parts.pairs_charged(10**4) == pytest.approx(first * 1e4**1.25)
    assert 1 / (first + 1) + special.zeta(1.25) / first <= 1
    log = one_log()
    charged = {"num_pairs": parts.pairs_charged(6), **UNIT}
    with jax.enable_x64():
        ends = jo.certificates.pairwise(jo.count(log), CASE.policy, 0.9, **charged)
    assert certified(log, independent=False).interval == pytest.approx(ends, abs=1e-9)


def starts(begins, **columns):
    step = (np.array(begins)[:, None] + np.arange(3)).ravel()
    table = {
        "episode": np.arange(len(step)) // 3,
        "state": step,
        "action": 0 * step,
        "reward": 0 * step,
    }
    log = jo.logs.read(table | {"step": step}, columns=columns, ends="truncated")
    return int(log.counts.starts.sum())


@pytest.mark.parametrize("begins", [[0, 2, 2, 3], [1, 5, 5, 9], [2, 3, 3, 4], [2, 2, 2, 7]])
def test_late_episodes_are_not_taken_for_starts(begins):
    with pytest.raises(ValueError, match=r"most episodes lack step.*'time'"):
        starts(begins)
    assert starts(begins, time="step") == 4


@pytest.mark.parametrize("begins", [[0] * 4, [1] * 4, [2020] * 4, [0, 3, 6, 9], [50, 11, 20, 23]])
def test_a_common_first_step_or_one_counter_shows_every_start(begins):
    assert starts(begins) == 4


def two_arms(size):
    """Return a click log in which "call" succeeds with a chance of 0.7, and "mail" of 0.3."""
    random = np.random.default_rng(0)
    calls = random.random(size) < 0.5
    return {
        "episode": np.arange(size), "state": ["new"] * size,
        "action": np.where(calls, "call", "mail"),
        "reward": 1.0 * (random.random(size) < 0.3 + 0.4 * calls),
    }  # fmt: skip


@pytest.mark.slow
def test_compare_and_improve_show_the_certified_difference():
    log, known = two_arms(4000), {"ends": "terminated", **UNIT}
    policies = {"mail": {"new": "mail"}, "call": {"new": "call"}}
    paired = jo.compare(log, policies, baseline="mail", **known)
    assert list(paired.certified) == ["call"]
    assert 0.25 < paired.certified["call"][0] < 0.4 < paired.certified["call"][1] < 0.55
    assert "certified" in paired.sections()[1].table[0]
    assert [x["policy"] for x in paired.rows() if x["quantity"] == "certified_difference"] == [
        "call"
    ]

    gains = jo.compare(log, policies, **known).certified
    assert (
        gains["mail"][0] < -0.2 < gains["mail"][1] < 0 < gains["call"][0] < 0.2 < gains["call"][1]
    )
    adaptive = jo.compare(log, policies, in_order=True, **known)
    assert not adaptive.certified
    assert "No certified difference" in adaptive["call"].notes[-1]
    assert adaptive["call"].certified[0] < 0.7 < adaptive["call"].certified[1]

    better = jo.improve(log, **known)
    assert 0 < better.certified_gain[0] < 0.2 < better.certified_gain[1]
    assert "certify a gain" in str(better)
    assert jo.improve(log, ends="terminated").certified_gain is None


ROWS = {"state": [0] * 4, "action": [0] * 4, "reward": [1.0, 0, 0, 0]}


@pytest.mark.parametrize(
    ("columns", "roles", "reason"),
    [
        (
            {"episode": [0, 1, 2, 3], "count": [20, 980, 1, 1]},
            {"count": "count"},
            "sorted or repeated",
        ),
        ({"episode": [0, 1, 0, 1], "at": [1, 2, 3, 4]}, {"time": "at"}, "overlap"),
        ({"episode": [0, 1, 2, 3], "at": [9, 7, 4, 3]}, {"time": "at"}, "runs backwards"),
        (
            {"state": [0, 1, 2, 1], "next_state": [2, 0, 0, 2], "terminated": [0, 0, 0, 1]},
            {},
            "begin where",
        ),
    ],
)
def test_a_log_that_is_not_in_time_order_is_not_taken_to_be(columns, roles, reason):
    options = {"ends": "terminated", "columns": roles, "initial": 0, "in_order": True, **UNIT}
    with pytest.raises(ValueError, match=f"not in time order.*{reason}"):
        jo.evaluate(ROWS | columns, {0: 0, 1: 0, 2: 0}, 1, **options)


def test_the_rows_of_a_replay_buffer_are_not_taken_for_independent_episodes():
    coin = np.random.default_rng(0).permutation(300) % 3
    table = {"state": coin // 2, "next_state": 0 * coin + 1, "terminated": coin > 0}
    table |= {"action": 0 * coin, "reward": 1.0 * (coin == 2)}
    log = jo.logs.read(table)
    found = certificate(log, [[1], [1]], 1, initial=0)
    alone = certificate(log, [[1], [1]], 1, initial=0, independent=False, confidence=0.995)
    assert set(found.parts) == {"pairwise"}
    assert found.interval == pytest.approx(alone.interval)


def test_the_range_need_not_hold_where_only_the_logger_goes():
    """From state 1 the target would get up to 1.55, but it never goes there. It is worth 0.5."""
    paths = [[(0, 0, 0), (2, 0, x)] for x in (0, 1)] * 200 + [
        [(0, 1, 0), (1, 0, 0.55), (2, 1, 0)]
    ] * 100
    rows = [(index, *step) for index, path in enumerate(paths) for step in path]
    table = dict(
        zip(["episode", "state", "action", "reward"], zip(*rows, strict=True), strict=True)
    )
    log = jo.logs.read({name: np.array(x) for name, x in table.items()}, ends="terminated")
    lower, upper = certificate(log, [[1, 0]] * 3, 1).parts["joint"]
    assert 0.4 < lower < 0.45 < 0.55 < upper < 0.6
