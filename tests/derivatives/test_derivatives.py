"""Derivatives against finite differences and closed forms, and predictions against studies."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxoff as jo
from jaxoff import derivatives
from tests.helpers import assert_lowers_for_cuda, dense_values, logged, random_tables

DISCOUNT, TERMINAL = 0.8, np.arange(4) == 3
TRANSITION, REWARD, START, TARGET = random_tables(3, 4, 2)
PAYS = REWARD[..., None] + 2 * np.random.default_rng(0).normal(size=(4, 2, 4))
BEHAVIOR = 0.25 + TARGET[:, ::-1] / 2


def model(transition=TRANSITION, reward=PAYS, discount=DISCOUNT, start=START):
    """All these models have one shape, and so share compiled code."""
    reward = np.broadcast_to(reward.reshape(4, 2, -1), (4, 2, 4))
    return jo.MDP.from_dense(transition, reward, discount, start, TERMINAL, width=4)


def oracle(transition=TRANSITION, reward=0, discount=DISCOUNT, start=START, policy=TARGET):
    """The value in NumPy. Rewards are measured from their mean, which new transitions pay."""
    mean = (TRANSITION * PAYS).sum(2)
    extra = np.where(TRANSITION > 0, PAYS - mean[..., None], 0)
    paid = mean + reward + (transition * extra).sum(2)
    return start @ dense_values(transition * ~TERMINAL, paid, discount, policy * ~TERMINAL[:, None])


def differences(function, at, size=1e-6):
    at = np.asarray(at, float)
    steps = size * np.eye(at.size).reshape(at.size, *at.shape)
    return np.reshape([function(at + h) - function(at - h) for h in steps], at.shape) / (2 * size)


def test_gradients_match_finite_differences(dtype):
    result = jo.sensitivity(model().astype(dtype), TARGET)
    assert (TRANSITION[:3] == 0).any()
    assert result.value.dtype == dtype
    found = result.transition.to_dense(), result.reward, result.discount, result.initial
    points = TRANSITION, 0 * REWARD, DISCOUNT, START, TARGET
    names = "transition", "reward", "discount", "start", "policy"
    for name, at, gradient in zip(names, points, (*found, result.policy), strict=True):
        expected = differences(lambda x, name=name: oracle(**{name: x}), at)
        np.testing.assert_allclose(gradient, expected, atol=2e-5 if dtype == np.float32 else 1e-8)
    np.testing.assert_allclose(result.transition.row(1, 0), found[0][1, 0], rtol=1e-5)


def test_gradient_is_discount_times_occupancy_times_value(x64):
    policy = TARGET * ~TERMINAL[:, None]
    values = dense_values(TRANSITION * ~TERMINAL, REWARD, DISCOUNT, policy)
    flow = np.einsum("sa,saq->sq", policy, TRANSITION)
    uses = np.linalg.solve(np.eye(4) - DISCOUNT * flow.T, START)[:, None] * policy
    result = jo.sensitivity(model(reward=REWARD), TARGET)
    expected = DISCOUNT * uses[..., None] * values
    np.testing.assert_allclose(result.transition.to_dense(), expected, atol=1e-12)

    spread = np.sqrt((TRANSITION * (values - (TRANSITION @ values)[..., None]) ** 2).sum(2))
    matter = DISCOUNT * uses * spread
    rows = result.rows(3)
    assert [row["importance"] for row in rows] == pytest.approx(np.sort(matter.ravel())[:-4:-1])
    assert rows[0]["share"] == pytest.approx(
        matter[rows[0]["state"], rows[0]["action"]] / matter.sum()
    )
    other = random_tables(4, 4, 2)[0]
    changes = result.changes(model(other, REWARD))
    np.testing.assert_allclose(changes, (expected * (other - TRANSITION)).sum(2), atol=1e-12)


def test_an_estimate_with_pooled_rows_matches_its_dense_form(x64):
    steps = [(0, 0, 1, 1, ""), (0, 0, 1, 0, ""), (0, 0, 1, 3, "terminated"), (1, 1, 3, 2, "")]
    estimate = jo.estimate(jo.count(logged(steps, 4, 2)), DISCOUNT, initial=0)
    dense = model(np.asarray(estimate.to_dense()), np.asarray(estimate.reward), start=0)
    ours, theirs = (jo.sensitivity(mdp, TARGET) for mdp in (estimate, dense))
    np.testing.assert_allclose(ours.importance, theirs.importance, atol=1e-7)
    assert np.count_nonzero(ours.importance > 0.01) == 4
    np.testing.assert_allclose(ours.transition.row(0, 0), theirs.transition.row(0, 0), atol=1e-12)


def test_a_large_model_stays_sparse_and_right(x64):
    size = 50_000
    result = jo.sensitivity(jo.envs.garnet(0, size, 2, 3), np.zeros(size, int))
    assert max(np.size(leaf) for leaf in jax.tree.leaves(result)) <= 6 * size
    # The value is the occupancy times the rewards, and the occupancy sums to the horizon.
    assert (result.reward * result.transition.mdp.reward).sum() == pytest.approx(
        float(result.value)
    )
    assert result.reward.sum() == pytest.approx(10)
    assert result.rows(1)[0]["action"] == 0


def test_a_trap_at_discount_one_spoils_only_what_leads_to_it(x64):
    transition = np.zeros((4, 2, 4))
    transition[0, 0, [0, 3]], transition[0, 1, 1], transition[1:, :, 1] = 0.5, 1, 1
    mdp = model(transition, np.ones((4, 2)), 1.0, 0)
    result = jo.sensitivity(mdp, [0, 0, 0, 0])
    np.testing.assert_allclose(result.transition.to_dense()[0, 0], [4, np.nan, np.nan, 0])
    np.testing.assert_allclose(result.policy[0], [4, np.nan])
    assert not result.transition.to_dense()[1].any()
    assert [row["importance"] for row in result.rows()] == [2]
    with pytest.raises(ValueError, match="the policy never ends"):
        jo.sensitivity(mdp, [1, 0, 0, 0])


def test_hessian_products_match_finite_differences(x64):
    other = random_tables(4, 4, 2)[0]
    direction, size = other - TRANSITION, 1e-4

    def rate(reward):
        ends = [
            differences(lambda x, h=h: oracle(x, h * reward), TRANSITION + h * direction, size)
            for h in (size, -size)
        ]
        return (ends[0] - ends[1]) / (2 * size)

    product = derivatives.hessian_product(model(), TARGET, direction)
    np.testing.assert_allclose(product.to_dense(), rate(0), atol=1e-5)
    mean = (TRANSITION * PAYS).sum(2, keepdims=True)
    towards = model(other, np.where(TRANSITION > 0, PAYS, mean) + REWARD[..., None])
    product = derivatives.hessian_product(model(), TARGET, towards)
    np.testing.assert_allclose(product.to_dense(), rate(REWARD), atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_search_reaches_the_exact_robust_value_inside_lemma_two(x64, seed):
    random = np.random.default_rng(seed)
    transition, beta, alpha = random_tables(seed, 4, 2)[0], random.random(), 10 ** -(seed / 2)
    mdp = model(transition, random.random((4, 2)), start=0)
    radius = derivatives.error_budget(mdp, TARGET, alpha, beta)
    uses = np.asarray(jo.occupancy(mdp, TARGET))
    expected = np.minimum(2, alpha / DISCOUNT / np.maximum(uses, 1e-300) ** beta)
    np.testing.assert_allclose(radius, expected)

    found = derivatives.worst_model(mdp, TARGET, radius)
    exact = float(jo.robust.evaluate(jo.robust.l1_ball(mdp, radius), TARGET).value)
    assert found.value == pytest.approx(exact, abs=1e-9)
    shared = jax.tree.map(np.asarray, found.mdp)
    going_on = shared.layout.to_dense(shared.probability)[:3, :, :3]
    going_on += shared.background.weight[:3, :, :1] * shared.background.probability[0, :3]
    moved = going_on - transition[:3, :, :3]
    assert (np.abs(moved).sum(2) + np.abs(moved.sum(2)) <= radius[:3] + 1e-12).all()
    assert dense_values(going_on, mdp.reward[:3], DISCOUNT, TARGET[:3])[0] == pytest.approx(exact)
    assert found.history[0] - found.value <= alpha * 8**beta / (1 - DISCOUNT) ** (2 - beta) / 2

    best = derivatives.worst_model(mdp, TARGET, radius, side="upper").value
    assert best > found.history[0]


def figure_one(sigma, discount):
    transition = np.zeros((4, 2, 4))
    transition[..., 0], transition[..., 3] = 1 - sigma, sigma
    return model(transition, np.ones((4, 2)), discount, 0), [0] * 4, [0] * 4


def test_bias_matches_figure_one(x64):
    sigma, size = 0.3, 4000
    bias = derivatives.asymptotic_bias(*figure_one(sigma, 1.0))
    # The value is 1 / sigma, and its estimate is the mean episode length: unbiased.
    transition_bias = sigma * special.hyp2f1(1, 1, size + 1, 1 - sigma) - sigma
    assert bias.dependence == pytest.approx(-size * transition_bias / sigma**2, rel=1e-3)
    assert bias.total == pytest.approx(0, abs=1e-12)

    # With a discount that does not stop episodes, sum exactly over the number of loops.
    loops = np.arange(20 * size)
    chance = stats.nbinom.pmf(loops, size, sigma)
    error = 1 / (1 - 0.9 * loops / (loops + size)) - 1 / (1 - 0.9 * (1 - sigma))
    bias = derivatives.asymptotic_bias(*figure_one(sigma, 0.9), discount_stops=False)
    assert bias.total == pytest.approx(size * chance @ error, rel=1e-3)
    variance = derivatives.asymptotic_variance(*figure_one(sigma, 0.9), discount_stops=False)
    assert variance == pytest.approx(size * chance @ error**2, rel=1e-3)


@pytest.mark.parametrize("estimate_reward", [False, True])
@pytest.mark.parametrize("stops", [True, False])
def test_asymptotics_match_the_delta_method_on_all_counts(x64, estimate_reward, stops):
    """The counts of N episodes have a known mean and covariance, and the estimate is smooth."""
    shown = DISCOUNT if stops else 1.0
    state, action, successor, stopped = np.indices((3, 2, 4, 2)).reshape(4, -1)
    chance = BEHAVIOR[state, action] * TRANSITION[state, action, successor]
    emit = (np.arange(3)[:, None] == state) * chance * np.where(stopped, 1 - shown, shown)
    lead = (successor[:, None] == np.arange(3)) & (stopped[:, None] == 0)
    following = np.linalg.solve(np.eye(3) - emit @ lead, emit)
    mean = START[:3] @ following
    later = mean[:, None] * (lead @ following)
    covariance = np.diag(mean) + later + later.T - np.outer(mean, mean)

    def estimate(counts):
        counts = counts.reshape(3, 2, 4, 2)
        transition = counts[..., 0] / counts[..., 0].sum(2, keepdims=True)
        law = counts.sum(3) / counts.sum((2, 3))[..., None] if estimate_reward else TRANSITION[:3]
        reward = (law * PAYS[:3]).sum(2)
        return START[:3] @ dense_values(transition[..., :3], reward, DISCOUNT, TARGET[:3])

    sizes, axes = np.linalg.eigh(covariance)
    steps = 1e-4 * (axes * np.sqrt(sizes.clip(0))).T
    up, down = (np.array([estimate(mean + sign * h) for h in steps]) for sign in (1, -1))
    problem = model(), BEHAVIOR, TARGET
    options = {"estimate_reward": estimate_reward, "discount_stops": stops}
    variance = derivatives.asymptotic_variance(*problem, **options)
    assert variance == pytest.approx((((up - down) / 2e-4) ** 2).sum(), rel=1e-5)
    assert derivatives.variance_by_pair(*problem, **options).sum() == pytest.approx(float(variance))
    bias = derivatives.asymptotic_bias(*problem, **options).total
    assert bias == pytest.approx((up + down - 2 * estimate(mean)).sum() / 2e-8, abs=1e-5)


@pytest.mark.slow
def test_asymptotics_predict_a_study(x64):
    # Sticky states make a pair's visits depend strongly on its outcomes.
    sticky = 0.6 * np.eye(4)[:, None] + 0.4 * TRANSITION
    problem, size = (model(sticky, REWARD[..., None] + PAYS / 4, 0.95), BEHAVIOR, TARGET), 100
    options = {"estimate_reward": True, "estimate_initial": True}
    result = jo.study(jax.random.key(0), *problem, size, 60_000, progress=False, **options)
    variance = derivatives.asymptotic_variance(*problem, **options)
    assert size * result.rmse**2 == pytest.approx(float(variance), rel=0.04)
    bias = derivatives.asymptotic_bias(*problem, estimate_reward=True)
    assert abs(result.bias - bias.total / size) < 4 * result.bias_stderr
    assert abs(bias.dependence) / size > 10 * result.bias_stderr


def test_variance_differentiates_in_the_behavior_and_knows_its_coverage(x64):
    def variance(behavior, **options):
        return derivatives.asymptotic_variance(model(), behavior, TARGET, **options)

    step = np.array([[1.0, -1], [-2, 2], [0.5, -0.5], [0, 0]])
    rise = variance(BEHAVIOR + 1e-6 * step) - variance(BEHAVIOR - 1e-6 * step)
    assert (jax.jit(jax.grad(variance))(BEHAVIOR) * step).sum() == pytest.approx(float(rise) / 2e-6)
    assert variance([0, 0, 0, 0]) == np.inf
    with pytest.raises(ValueError, match="action 1 in state 0, which the behavior never does"):
        derivatives.asymptotic_bias(model(), [0, 0, 0, 0], TARGET)
    # One step of Figure 1 is one draw of sigma.
    once = derivatives.asymptotic_variance(*figure_one(0.3, 1.0), step_limit=1)
    assert once == pytest.approx(0.3 * 0.7 / 0.3**4)


def test_batches_flag_bad_members_and_everything_lowers():
    mdp, policies = model().astype(np.float32), np.float32([TARGET, 2 * TARGET])
    batch = jax.jit(jax.vmap(lambda policy: jo.sensitivity(mdp, policy)))(policies)
    assert batch.value[0] == pytest.approx(oracle(), rel=1e-5)
    assert np.isnan(batch.reward[1]).all()

    def run(policy):
        return (
            derivatives.hessian_product(mdp, policy, mdp).to_dense(),
            derivatives.asymptotic_variance(mdp, BEHAVIOR, policy),
            derivatives.asymptotic_bias(mdp, BEHAVIOR, policy).total,
            derivatives.worst_model(mdp, policy, 0.1).value,
        )

    assert_lowers_for_cuda(jax.vmap(run), jnp.asarray(policies))


def test_bad_input_is_refused(x64):
    mdp = model()
    with pytest.raises(TypeError, match="expected an MDP"):
        jo.sensitivity(TRANSITION, TARGET)
    with pytest.raises(ValueError, match="4 states and 2 actions"):
        jo.sensitivity(mdp, TARGET).changes(jo.envs.chain())
    with pytest.raises(ValueError, match="state is 4"):
        jo.sensitivity(mdp, TARGET).transition.row(4, 0)
    with pytest.raises(ValueError, match="direction has shape"):
        derivatives.hessian_product(mdp, TARGET, REWARD)
    with pytest.raises(ValueError, match="beta is 2"):
        derivatives.error_budget(mdp, TARGET, 0.1, 2)
    with pytest.raises(ValueError, match="radius is -1"):
        derivatives.worst_model(mdp, TARGET, -1)
    with pytest.raises(ValueError, match="discount below 1"):
        derivatives.worst_model(dataclasses.replace(mdp, discount=np.array(1.0)), TARGET, 0.1)
    with pytest.raises(NotImplementedError, match=r"robust\.evaluate"):
        jax.grad(lambda radius: derivatives.worst_model(mdp, TARGET, radius).value)(0.1)
    with pytest.raises(ValueError, match="the limit is 4,096"):
        derivatives.asymptotic_bias(jo.envs.chain(5000), [0] * 5000, [0] * 5000)
