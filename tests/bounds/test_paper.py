"""Guarantees from data alone, and the paper's methods as a study runs them."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.data.counts import Tally
from tests.helpers import REF_BEHAVIOR, REF_TARGET, assert_lowers_for_cuda, logged

REF = jo.envs.chain()


def typical_counts(behavior, num_episodes):
    """Return the expected counts, rounded."""
    flow = np.einsum("sa,saq->sq", behavior, REF.to_dense())
    steps = num_episodes * np.linalg.inv(np.eye(5) - 0.9 * flow)[0][:, None] * behavior
    sizes = 0.9 * REF.layout.per_cell(steps) * REF.probability, 0.1 * steps, 0 * steps
    rewards = REF.layout.per_cell(REF.reward), REF.reward, REF.reward
    tallies = [Tally.of(n.round().astype(int), r) for n, r in zip(sizes, rewards, strict=True)]
    return jo.Counts(REF.layout, *tallies, tallies[1].count.sum() * (np.arange(5) == 0), np.True_)


@pytest.mark.slow
def test_pessimism_is_safe_and_both_kinds_of_control_converge():
    methods = [jo.methods.optimal(), jo.methods.pessimistic(reward_range=(0, 1))]
    result = jo.study(
        jax.random.key(0), REF, REF_BEHAVIOR, REF_TARGET, 10**7, 4, estimator=methods,
        estimate_reward=True, estimate_initial=True,
    )  # fmt: skip
    np.testing.assert_allclose(result.achieved, 7.300904075044)
    np.testing.assert_allclose(result.regret, 0, atol=1e-9)
    assert result.rmse[0] < 1e-3
    assert np.all((result.estimates[1] > 7.1) & (result.estimates[1] < 7.3))


def test_thinned_methods_worked_by_hand():
    # Two episodes of Figure 1, of four steps and of one.
    loop, leave = (0, 0, 1, 0, ""), (0, 0, 1, 0, "terminated")
    episodes = dataclasses.replace(
        logged([loop, loop, loop, leave, leave], 1, 1),
        boundaries=np.array([0, 4, 5]),
        initial_state=np.zeros(2, int),
    )
    policy, known = np.ones((1, 1)), (1.0, None, None, "terminate", None, None)
    data = jo.methods.Dataset(jo.count(episodes), episodes, None, policy, policy, *known)
    methods = jo.methods.first_sample(), *map(jo.methods.fixed_samples, (4, 5, 6))
    assert [method.run(data).value for method in methods] == pytest.approx([2, 4, 2.5, 1])


def test_accuracy_from_data():
    counts, known = typical_counts(REF_BEHAVIOR, 10**8), (0.9, REF.reward, 0)
    exact = jo.bounds.accuracy(REF, REF_BEHAVIOR, REF_TARGET, 10**8)
    assert jo.bounds.plug_in_accuracy(counts, REF_TARGET, *known) == pytest.approx(exact, rel=0.01)
    # The certificate is Theorem 1 at a third of delta, with occupancies on their safe sides.
    third = jo.bounds.accuracy(REF, REF_BEHAVIOR, REF_TARGET, 10**8, 0.05 / 3)
    certify = functools.partial(jo.bounds.certified_accuracy, may_end=False)
    assert third <= certify(counts, REF_TARGET, *known) <= 1.02 * third
    assert certify(typical_counts(REF_BEHAVIOR, 10), REF_TARGET, *known) == pytest.approx(10)
    assert_lowers_for_cuda(
        lambda c: certify(c, REF_TARGET, *known), typical_counts(REF_BEHAVIOR, 10)
    )


@pytest.mark.parametrize(
    ("kind", "message"), [("", "cut off"), ("terminated", "discount did not stop")]
)
def test_the_certificate_refuses_data_unlike_the_papers(kind, message):
    counts = jo.count(logged([(0, 0, 1, 0, kind)] * 500, 1, 1))
    with pytest.raises(ValueError, match=message):
        jo.bounds.certified_accuracy(counts, [0], 0.5, [[1]], 0)


def test_the_set_has_the_stated_radii():
    seen = [(0, 0, 1, 0, "")] * 300 + [(0, 0, 0, 1, "")] * 600
    unshown = [(0, 0, 0, -1, "")] * 100 + [(0, 0, 1, -1, "stopped")] * 200
    counts = jo.count(logged(seen + unshown, 2, 1))
    ball = jo.robust.confidence_set(counts, 0.9, reward_range=(0, 2), confidence=0.9)
    # Two rows, two rewards and the start share the risk. Termination is a third outcome.
    delta = 0.1 / 5
    np.testing.assert_allclose(ball.radius, [[jo.bounds.l1_radius(1000, 3, delta) + 0.2], [2]])
    reach = jo.bounds.l1_radius(1200, 2, delta)
    expected = [[5 / 12 - reach, 0], [5 / 12 + reach, 2]]
    np.testing.assert_allclose(np.squeeze(ball.rewards), expected)
    assert ball.start_radius == pytest.approx(reach)


def test_the_robust_interval_holds_the_truth_inside_the_direct_certificate(x64):
    counts = typical_counts(REF_BEHAVIOR, 10**4)
    ball = jo.robust.confidence_set(counts, 0.9, REF.reward, 0, may_end=False)
    low, high = (jo.robust.evaluate(ball, REF_TARGET, side=x).value for x in ("lower", "upper"))
    estimate = jo.value(ball.mdp, REF_TARGET)
    direct = jo.bounds.simulation_bound(jo.occupancy(ball.mdp, REF_TARGET), ball.radius, 0.9)
    assert low < 6.013151634099 < high
    assert max(high - estimate, estimate - low) == pytest.approx(0.74, abs=0.02)
    assert direct == pytest.approx(2.9, abs=0.1)


def test_pessimism_needs_data_only_where_the_optimal_policy_goes(x64):
    right = np.tile([0.0, 1.0], (5, 1))
    counts = typical_counts(right, 10**6)
    ball = jo.robust.confidence_set(counts, 0.9, REF.reward, 0, may_end=False)
    allowed = jo.bounds.simulation_bound(jo.occupancy(REF, right), 2 * ball.radius, 0.9)
    assert 0 < 7.300904075044 - jo.robust.solve(ball).value < allowed < 0.4
    assert np.all(ball.radius[:, 0] == 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass the mean rewards, or a reward_range"),
        ({"reward_range": (0, 1)}, "a reward of 3.0, outside reward_range"),
        ({"reward": [[3]], "may_end": False}, "counts show a termination"),
        ({"reward": [[3]], "confidence": 95}, "confidence is 95"),
    ],
)
def test_a_set_that_the_data_contradicts_is_refused(options, message):
    counts = jo.count(logged([(0, 0, 3, 0, "terminated")], 1, 1))
    with pytest.raises(ValueError, match=message):
        jo.robust.confidence_set(counts, 0.9, **options)
