"""The lemmas against exact tails, and Theorem 1 against independently computed values."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxoff as jo
from jaxoff import bounds
from tests.helpers import REF_BEHAVIOR, REF_TARGET, dense_values

REF = jo.envs.chain()
PROBLEM = REF, REF_BEHAVIOR, REF_TARGET
DELTAS = np.array([0.9, 0.5, 0.05, 1e-6])


def chance_of_ever_straying(p, radius):
    """Return P(the L1 error of a coin's frequencies exceeds radius[m - 1] at some m), exactly."""
    alive = np.ones(1)
    for m, limit in enumerate(radius, 1):
        alive = np.convolve(alive, [1 - p, p]) * (2 * abs(np.arange(m + 1) / m - p) <= limit)
    return 1 - alive.sum()


@pytest.mark.parametrize("seed", range(20))
def test_lemma_two_holds_with_either_occupancy(seed):
    random = np.random.default_rng(seed)
    rows = random.dirichlet(np.full(4, 0.3), (2, 4, 2))
    rows[1] = 0.9 * rows[0] + 0.1 * rows[1]
    reward, policy = random.random((4, 2)), random.dirichlet([1, 1], 4)
    values = [dense_values(t, reward, 0.8, policy)[0] for t in rows]
    errors, beta = abs(rows[0] - rows[1]).sum(-1), random.random()
    for t in rows:
        flow = np.einsum("sa,saq->sq", policy, t)
        x = np.linalg.inv(np.eye(4) - 0.8 * flow)[0][:, None] * policy
        step = bounds.simulation_bound(x, errors, 0.8)
        lemma = bounds.value_error_bound((0.8 * errors * x**beta).max(), beta, 8, 0.8)
        assert abs(values[0] - values[1]) <= step <= lemma


def test_half_of_lemma_two_is_attained():
    # A state that pays 1 for ever, against one that leaks a little into a state that pays nothing.
    leak, discount = 1e-7, 0.9
    error = 1 / (1 - discount) - 1 / (1 - discount * (1 - leak))
    arguments = discount * 2 * leak, 0, 2, discount
    assert bounds.value_error_bound(*arguments) == pytest.approx(error, rel=1e-5)
    assert bounds.value_error_bound(*arguments, constants="paper") == pytest.approx(2 * error, 1e-5)


def test_lemma_three_reference_values():
    assert bounds.required_samples(0.1, 5, 0.05) == pytest.approx(1279.385931043, rel=1e-11)
    paper = bounds.required_samples(0.1, 5, 0.05, constants="paper")
    assert paper == pytest.approx(161482.9588418, rel=1e-11)
    projected = bounds.required_samples(
        0.1, 5, 0.05, estimator=jo.estimators.projected, discount=0.9
    )
    assert projected == pytest.approx(2 * np.log(62 / 0.05) / 0.09**2)
    assert bounds.required_samples(1, 10**6, 0.5) == pytest.approx(2 * np.log(2) * (10**6 + 1))
    assert bounds.required_samples(0.1, 1, 0.05) == 0


def test_lemma_three_is_false_as_printed():
    # One sample of a fair choice between two states always has L1 error 1.
    assert bounds.required_samples(0.999, 3, 0.05, constants="printed") == pytest.approx(0.42, 0.01)
    assert bounds.required_samples(0.999, 3, 0.05, constants="paper") > 1
    size, delta = np.arange(2, 2000)[:, None], np.array([1 - 1e-9, 0.5, 1e-3, 1e-300])
    printed = bounds.required_samples(0.934, size, delta, constants="printed")
    assert np.all(printed >= bounds.required_samples(0.934, size, delta))


@pytest.mark.parametrize(("p", "delta"), [(0.5, 0.5), (0.5, 0.01), (0.2, 0.5)])
def test_lemma_three_and_the_radius_hold_at_every_count_at_once(p, delta):
    m = np.arange(1, 3001)
    for error in (0.2, 0.6, 0.999):
        radius = np.where(m >= bounds.required_samples(error, 2, delta), error, 2)
        assert 0 < chance_of_ever_straying(p, radius) <= delta
    assert 0 < chance_of_ever_straying(p, bounds.l1_radius(m, 2, delta)) <= delta


def test_the_threshold_may_not_be_inverted_at_the_observed_count():
    inverted = np.sqrt(bounds.required_samples(1, 2, 0.2) / np.arange(1, 3001))
    assert chance_of_ever_straying(0.5, inverted) > 0.2


def test_radius_and_bernstein_reference_values():
    radius = bounds.l1_radius([0, 1, 100, 1000], 5, 0.05)
    np.testing.assert_allclose(radius, [2, 2, 0.402279906543, 0.135405450586], rtol=1e-11)
    lower = bounds.occupancy_lower_bound([2000, 3], 1000, 0.9, 0.005)
    np.testing.assert_allclose(lower, [1.401933721378, 0], rtol=1e-11)


def test_lemmas_four_and_five_against_exact_tails():
    wanted, chance, delta = np.meshgrid([1, 2, 5, 30, 1000], [0.01, 0.3, 0.9, 0.99], DELTAS)
    episodes = np.ceil(bounds.episodes_for_visits(wanted, chance, 0.9, delta))
    assert np.all(stats.binom.cdf(wanted - 1, episodes, 0.9 * chance) <= delta)
    visiting = np.ceil(bounds.visits_for_samples(wanted, chance, delta))
    assert np.all(stats.binom.sf(visiting - 1, wanted - 1, 1 - chance) <= delta)
    eight = round(bounds.visits_for_samples(100, 0.99, 0.05))
    assert stats.binom.sf(eight - 1, 99, 0.01) == pytest.approx(7.629669236866e-6)


@pytest.mark.parametrize(("rho", "again"), [(1, 0), (0.9, 0.9), (0.05, 0.6)])
def test_the_one_step_bound_and_bernstein_against_exact_tails(rho, again):
    x = rho / (1 - again)

    def at_most(total, episodes, chance):
        """The uses of a pair are a binomial number of geometric counts."""
        users = np.arange(1, total + 1)
        fits = stats.nbinom.cdf(total - users, users, 1 - again)
        return (1 - chance) ** episodes + stats.binom.pmf(users, episodes, chance) @ fits

    for wanted, delta in itertools.product([1, 10, 500], DELTAS):
        episodes = np.ceil(bounds.episodes_for_samples(wanted, x, again, 0.9, delta))
        assert at_most(wanted - 1, episodes, 0.9 * rho) <= delta
        safe = bounds.occupancy_lower_bound(np.arange(20_000), wanted, 0.9, delta) <= x
        assert 1 - at_most(safe.sum() - 1, wanted, rho) <= delta


@pytest.mark.parametrize(
    ("target", "beta", "paper", "tight"),
    [
        (REF_TARGET, None, 1.003060594117e12, 10483071.46269),
        (REF_TARGET, np.ones(101), 1.062724938487e13, 95300704.26371),
        (None, None, 4.421079938494e12, 41851612.25943),
    ],
)
def test_reference_values_keep_float64_with_x64_off(target, beta, paper, tight):
    for constants, expected in [("paper", paper), ("tight", tight)]:
        found = bounds.requirement(REF, REF_BEHAVIOR, target, 0.1, 0.05, constants, beta=beta)
        assert found.unrounded == pytest.approx(expected, rel=1e-11)
        assert found.episodes == np.ceil(found.unrounded)
        assert found.by_pair[found.state, found.action] == found.unrounded


def test_partial_coverage_pays_on_a_long_chain():
    policy = np.tile([0.8, 0.2], (20, 1))
    found = bounds.requirement(jo.envs.chain(20), policy, policy, constants="paper")
    assert found.beta == pytest.approx(0.47)
    assert found.by_beta[0] == pytest.approx(1.4e25, rel=0.04)
    assert found.episodes < found.by_beta[46] == pytest.approx(7.5e12, rel=0.01)
    assert found.needed[0].all()
    assert not found.needed[-1].any()


def test_the_set_that_ends_the_proof_sketch_is_wrong():
    x = jo.occupancy(REF, REF_TARGET)
    assert not bounds.needed_pairs(x, 0.1, 1, 0.9, form="sketch").any()
    assert bounds.needed_pairs(x, 0.1, 1, 0.9, form="theorem").all()
    x = np.logspace(-12, 0, 100).reshape(50, 2)
    for beta in (0.2, 0.6, 1):
        tight, paper, theorem = (
            bounds.needed_pairs(x, 0.5, beta, 0.5, form=form)
            for form in ("tight", "paper", "theorem")
        )
        printed = x >= 0.25 ** (1 / beta) * 0.5 ** ((2 - beta) / beta) / 100
        np.testing.assert_array_equal(theorem, printed)
        assert np.all((tight <= paper) & (paper <= theorem))


def test_only_pairs_that_matter_need_coverage():
    left, right = np.zeros(5, int), np.ones(5, int)
    assert bounds.required_episodes(REF, left, right) == np.inf
    assert bounds.required_episodes(REF, left, None) == np.inf
    assert bounds.requirement(REF, left, left).needed.sum() == 1
    assert bounds.accuracy(REF, left, right, 10**30) > 1
    for mdp, epsilon in [(REF, 20), (jo.envs.chain(discount=0), 0.1)]:
        found = bounds.requirement(mdp, left, right, epsilon)
        assert (found.episodes, found.state) == (0, -1)


@pytest.mark.parametrize("constants", ["tight", "paper"])
def test_rewards_are_rescaled(constants):
    moved = dataclasses.replace(REF, pair_reward=7 * REF.reward - 30, cell_reward=None)
    expected = bounds.requirement(*PROBLEM, 0.1, constants=constants).unrounded
    found = bounds.requirement(moved, REF_BEHAVIOR, REF_TARGET, 0.7, constants=constants)
    assert found.unrounded == pytest.approx(expected)


def test_termination_is_an_outcome_worth_nothing():
    # One live state that pays 1: without the terminal state's 0, the rewards would have no range.
    found = bounds.requirement(jo.envs.figure_one(0.5, discount=0.8), [0, 0], [0, 0], beta=0)
    samples = 2 * np.log(2 / 0.025) / (2 * 0.1 * 0.2**2 / 0.8) ** 2
    expected = bounds.episodes_for_samples(samples, 1 / 0.6, 0.4, 0.8, 0.025)
    assert found.unrounded == pytest.approx(expected)


def test_a_large_model_is_bounded_without_a_solve_per_state(monkeypatch):
    monkeypatch.setattr(bounds.theorem, "_EXACT_STATES", 5)
    found = bounds.requirement(jo.envs.chain(6), *[np.full((6, 2), 0.5)] * 2, beta=0)
    assert found.needed.all()
    x = np.asarray(jo.occupancy(jo.envs.chain(6), np.full((6, 2), 0.5))).min()
    samples = bounds.required_samples(0.002 / 0.9, 6, 0.05 / 24)
    expected = bounds.episodes_for_samples(samples, x, 0.9, 0.9, 0.05 / 24)
    assert found.unrounded == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("constants", ["tight", "paper"])
def test_accuracy_is_the_inverse(constants):
    for size in (10**8, 10**12, 10**25):
        epsilon = bounds.accuracy(*PROBLEM, size, 0.05, constants)
        enough, more = (
            bounds.requirement(*PROBLEM, epsilon * x, 0.05, constants).unrounded
            for x in (1 + 1e-9, 1 - 1e-9)
        )
        assert enough <= size < more
    assert bounds.accuracy(*PROBLEM, 0, 0.05, constants) == pytest.approx(10)


def test_regret_accuracy_is_the_inverse_too():
    assert bounds.accuracy(REF, REF_BEHAVIOR, None, 41851613) == pytest.approx(0.1)


def test_traced_requirement_batches_differentiates_and_flags():
    def episodes(epsilon):
        return bounds.requirement(*PROBLEM, epsilon).unrounded

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(episodes)))(jnp.array([0.1, -1]))
    assert values.dtype == np.float32
    assert values[0] == pytest.approx(10483071.46, rel=1e-4)
    assert slopes[0] == pytest.approx((episodes(0.1001) - episodes(0.0999)) / 2e-4, rel=1e-3)
    assert np.isnan(values[1])


def test_concrete_arguments_stay_in_float64_inside_a_trace():
    found = []
    jax.eval_shape(lambda: found.append(bounds.required_episodes(*PROBLEM, constants="paper")))
    assert found == [1003060594118]


def test_the_gradient_reaches_the_behavior_policy(x64):
    def episodes(right):
        behavior = jnp.tile(jnp.stack([1 - right, right]), (5, 1))
        return bounds.requirement(REF, behavior, REF_TARGET).unrounded

    slope = (episodes(0.6 + 1e-6) - episodes(0.6 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(episodes))(0.6) == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 0}, "epsilon is 0"),
        ({"epsilon": [0.1, 0.2]}, "epsilon has shape"),
        ({"delta": 1}, r"delta is 1.0; expected a number in \(0, 1\)"),
        ({"constants": "loose"}, "constants is 'loose'"),
        ({"beta": [0, 2]}, r"beta\[1\] is 2"),
        ({"beta": 0.5, "target": None}, "beta = 0 only"),
        ({"estimator": jo.estimators.minimax}, "sample_mean and projected only"),
        ({"mdp": jo.envs.chain(discount=1)}, "discount below 1"),
        ({"behavior": np.ones((5, 2))}, "behavior.0. sums to 2"),
    ],
)
def test_bad_input_is_named(options, message):
    arguments = {"mdp": REF, "behavior": REF_BEHAVIOR, "target": REF_TARGET} | options
    with pytest.raises(ValueError, match=message):
        bounds.required_episodes(**arguments)
