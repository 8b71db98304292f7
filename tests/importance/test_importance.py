"""Importance sampling against enumeration, hand arithmetic and closed forms."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff as jo
from jaxoff import importance
from jaxoff.importance.weights import running_sum
from tests.helpers import REF_BEHAVIOR, REF_TARGET, assert_lowers_for_cuda, random_tables

DISCOUNT, HORIZON, TERMINAL = 0.8, 3, np.array([False, False, True])
TRANSITION, _, START, BEHAVIOR = random_tables(0, 3, 2, density=1)
PAYS = np.random.default_rng(0).normal(size=(3, 2, 3))
TARGET = np.array([[0.3, 0.7], [0.0, 1.0], [0.5, 0.5]])
MODEL = jo.MDP.from_dense(TRANSITION, PAYS, DISCOUNT, START, TERMINAL)
WRONG = jo.MDP.from_dense(*random_tables(1, 3, 2, density=1)[:2], 0.5, 0, TERMINAL)
ESTIMATORS = [
    importance.vanilla,
    importance.per_decision,
    importance.self_normalized,
    importance.doubly_robust,
    importance.marginalized,
]


def pack(paths, starts, dtype=np.float64):
    """Lay out lists of (state, action, reward, next_state, terminated, stopped) steps."""
    state, action, reward, *outcome = map(np.array, zip(*itertools.chain(*paths), strict=True))
    boundaries = np.cumsum([0, *map(len, paths)])
    return jo.Episodes(
        state, action, reward.astype(dtype), *outcome, boundaries, np.array(starts),
        MODEL.available, np.False_, np.True_, BEHAVIOR[state, action].astype(dtype),
    )  # fmt: skip


def continuations(state, steps, stop):
    """Yield every way for MODEL to go on under BEHAVIOR, with its probability."""
    if steps == 0 or TERMINAL[state]:
        yield [], 1.0
        return
    for action, successor in itertools.product(range(2), range(3)):
        chance = BEHAVIOR[state, action] * TRANSITION[state, action, successor]
        head = state, action, PAYS[state, action, successor]
        if stop:
            yield [(*head, -1, False, True)], chance * stop
        for rest, later in continuations(successor, steps - 1, stop):
            yield (
                [(*head, successor, TERMINAL[successor], False), *rest],
                chance * (1 - stop) * later,
            )


@functools.cache
def everything(stops, dtype=np.float64):
    """Return all episodes of up to HORIZON steps, the empty one included, and their chances."""
    found = [
        (path, start, START[start] * chance)
        for start in range(3)
        for path, chance in continuations(start, HORIZON, stops * (1 - DISCOUNT))
    ]
    paths, starts, chances = zip(*found, strict=True)
    return pack(paths, starts, dtype), np.array(chances)


def finite_value(horizon, policy=TARGET):
    values = np.zeros(3)
    for _ in range(horizon):
        q = (TRANSITION * (PAYS + DISCOUNT * values)).sum(2)
        values = (policy * q).sum(1) * ~TERMINAL
    return START @ values


def real_log(episodes=None, **options):
    episodes = episodes or everything(False)[0]
    return importance.weigh(episodes, TARGET, DISCOUNT, discount_stops=False, **options)


@pytest.mark.parametrize(("stops", "horizon"), [(True, 2), (False, None)])
def test_terms_have_exactly_the_right_mean(x64, stops, horizon):
    episodes, chance = everything(stops)
    weights = importance.weigh(episodes, TARGET, DISCOUNT, discount_stops=stops, horizon=horizon)
    truth = finite_value(horizon or HORIZON)
    assert chance @ np.exp(weights.episode_log_weight) == pytest.approx(1)
    for estimator in (importance.vanilla, importance.per_decision):
        assert chance @ estimator(weights).terms == pytest.approx(truth, abs=1e-12)
    if horizon:
        assert weights.cut_off == 0
        terms = importance.doubly_robust(weights, WRONG).terms
        assert chance @ terms == pytest.approx(truth, abs=1e-12)


def test_doubly_robust_finishes_cut_episodes_with_the_model(x64):
    episodes, chance = everything(False)
    other = dataclasses.replace(MODEL, discount=np.array(0.1))
    terms = importance.doubly_robust(real_log(), other).terms
    assert chance @ terms == pytest.approx(finite_value(200), abs=1e-12)

    # Hiding where cut episodes went must not move the mean.
    hidden = np.where(episodes.truncated, -1, episodes.next_state)
    weights = real_log(dataclasses.replace(episodes, next_state=hidden))
    censored = importance.doubly_robust(weights, other).terms
    assert chance @ censored == pytest.approx(finite_value(200), abs=1e-12)
    assert np.abs(censored - terms).max() > 0.01


def test_each_fold_is_corrected_by_a_model_that_never_saw_it(x64):
    episodes = everything(False)[0]
    cluster = 7 * (np.arange(episodes.num_episodes) // 5)
    clustered = dataclasses.replace(episodes, cluster=cluster)
    first_fold = cluster // 7 % 2 == 0
    changed = episodes.reward + (episodes.episode == 0)
    before, after = (
        importance.doubly_robust(real_log(dataclasses.replace(clustered, reward=reward)))
        for reward in (episodes.reward, changed)
    )
    moved = np.abs(after.terms - before.terms) > 1e-12
    assert not moved[first_fold][1:].any()
    assert moved[~first_fold].mean() > 0.9
    sums = np.bincount(cluster // 7, np.asarray(before.terms - before.value)) / len(cluster)
    assert before.stderr == pytest.approx(np.sqrt(sums.var(ddof=1) * len(sums)))


def test_estimates_match_plain_loops(x64):
    episodes, weights = everything(False)[0], real_log()
    ratio = TARGET[episodes.state, episodes.action] / episodes.behavior_probability
    spans = [slice(*ends) for ends in itertools.pairwise(episodes.boundaries)]
    w = np.array([ratio[span].prod() for span in spans])
    paid = episodes.reward * DISCOUNT**episodes.step
    returns = np.array([paid[span].sum() for span in spans])
    cut = np.array([episodes.truncated[span].any() for span in spans])
    assert weights.effective_size == pytest.approx(w.sum() ** 2 / (w**2).sum())
    assert weights.mean_weight == pytest.approx(w.mean())
    assert weights.cut_off == pytest.approx((w * cut).mean() * DISCOUNT**HORIZON)
    plain = importance.vanilla(weights)
    assert plain.stderr == pytest.approx((w * returns).std(ddof=1) / np.sqrt(len(w)))
    normalized, mean = importance.self_normalized(weights), w @ returns / w.sum()
    np.testing.assert_allclose(normalized.terms, mean + w * (returns - mean) / w.mean())

    flow, reward = np.zeros((3, 3)), np.bincount(episodes.state, ratio * episodes.reward, 3)
    np.add.at(flow, (episodes.state, episodes.next_state), ratio)
    total = flow.sum(1)[:2]
    values = np.linalg.solve(np.diag(total) - DISCOUNT * flow[:2, :2], reward[:2])
    start = np.bincount(episodes.initial_state)[:2] / len(w)
    # With many more states than steps, the transitions are counted sparsely.
    wide = dataclasses.replace(episodes, available=np.pad(episodes.available, [(0, 97), (0, 0)]))
    wide = dataclasses.replace(weights, episodes=wide, target=np.pad(TARGET, [(0, 97), (0, 0)]))
    assert importance.marginalized(wide).value == pytest.approx(start @ values)

    # An episode that was joined after its start has no return.
    joined = np.arange(len(w)) % 3 == 0
    first = np.where(joined, -1, episodes.initial_state)
    result = importance.vanilla(real_log(dataclasses.replace(episodes, initial_state=first)))
    assert result.value == pytest.approx((w * returns)[~joined].mean())
    assert result.terms.mean() == pytest.approx(float(result.value))


def test_gradient_is_the_policy_gradient(x64):
    episodes, chance = everything(False)
    soft, step = (
        np.array([[0.3, 0.7], [0.2, 0.8], [0.5, 0.5]]),
        np.array([[1, -1], [-2, 2], [0, 0]]),
    )

    def mean(size):
        weights = importance.weigh(episodes, soft + size * step, DISCOUNT, discount_stops=False)
        return (chance * importance.per_decision(weights).terms).sum()

    rise = finite_value(HORIZON, soft + 1e-6 * step) - finite_value(HORIZON, soft - 1e-6 * step)
    assert jax.jit(jax.grad(mean))(0.0) == pytest.approx(rise / 2e-6, rel=1e-6)


def test_float32_sums_stay_precise_and_inside_their_episodes():
    x, step = np.full(2**20, 0.1, np.float32), np.arange(2**20, dtype=np.int32)
    x[:2], step[2:] = (1e30, -np.inf), step[:-2].copy()
    total = np.asarray(jax.jit(running_sum)(x, step))
    assert total[1] == -np.inf
    np.testing.assert_allclose(total[2:], 0.1 * (step[2:] + 1.0), rtol=1e-6)


def test_weights_beyond_float32_still_normalise():
    paths = [[(0, 1, reward, 0, False, False)] * 400 for reward in (1.0, 3.0)]
    episodes = pack(paths, [0, 0], np.float32)
    episodes = dataclasses.replace(episodes, behavior_probability=np.full(800, 0.5, np.float32))
    for target in ([0.0, 1.0], [0.99, 0.01]):
        weights = importance.weigh(episodes, np.tile(target, (3, 1)), 0.5, discount_stops=False)
        assert (np.abs(weights.episode_log_weight) > 100).all()
        result = importance.self_normalized(weights)
        assert result.value.dtype == np.float32
        assert (result.value, weights.effective_size) == pytest.approx((4, 2))


def test_bad_input_is_refused_or_flagged(x64):
    episodes = everything(False)[0]
    with pytest.raises(ValueError, match="pass discount_stops=True"):
        real_log(everything(True)[0])
    with pytest.raises(ValueError, match="no behavior_probability"):
        real_log(dataclasses.replace(episodes, behavior_probability=None))
    with pytest.raises(ValueError, match="no episode shows its start"):
        real_log(dataclasses.replace(episodes, initial_state=0 * episodes.initial_state - 1))
    with pytest.raises(TypeError, match="expected Episodes"):
        real_log(jo.count(episodes))
    with pytest.raises(TypeError, match=r"importance\.weigh"):
        importance.vanilla(episodes)
    with pytest.raises(ValueError, match="3 states and 2 actions"):
        importance.doubly_robust(real_log(), jo.envs.chain())
    with pytest.raises(ValueError, match="folds must be at least 2"):
        importance.doubly_robust(real_log(), num_folds=1)
    with pytest.raises(ValueError, match="action 1 in state 0, which the behavior never does"):
        real_log(pack([[(0, 0, 1.0, 2, True, False)]], [0]), behavior=[0, 1, 0])

    def estimate(logged):
        weights = real_log(dataclasses.replace(episodes, behavior_probability=logged))
        return importance.vanilla(weights).value

    good = episodes.behavior_probability
    bad = np.where(np.arange(len(good)) == 4, 0, good)
    with pytest.raises(ValueError, match=r"step 4 has a behavior probability of 0\.0"):
        estimate(bad)
    both = jax.jit(jax.vmap(estimate))(np.stack([good, bad]))
    assert both[0] == pytest.approx(float(estimate(good)))
    assert np.isnan(both[1])


def test_estimators_lower_for_cuda():
    def run(episodes):
        return [estimator(real_log(episodes)).terms for estimator in ESTIMATORS]

    assert_lowers_for_cuda(run, jax.tree.map(jnp.asarray, everything(False, np.float32)[0]))


@pytest.mark.slow
def test_study_compares_each_estimator_with_what_it_estimates():
    methods = [jo.methods.importance_sampling(estimator) for estimator in ESTIMATORS]
    behavior, options = np.full((3, 2), 0.5), {"step_limit": 2, "estimate_reward": True}
    result = jo.study(
        jax.random.key(0), MODEL, behavior, TARGET, 200, 256, estimator=methods, **options
    )
    np.testing.assert_allclose(result.truths[:, 0], [finite_value(2)] * 4 + [finite_value(200)])
    assert not result.num_failed.any()
    assert (np.abs(result.bias) < 4 * result.bias_stderr).all()
    assert result.rmse[3] < result.rmse[1] < result.rmse[0]
    assert "doubly_robust estimates the value within the step limit" in str(result)


def one_state(discount=0.9):
    """Return a model of REF's shape that never leaves state 0, and pays 1 at each step."""
    transition = np.zeros((5, 2, 5))
    transition[..., 0] = 1
    mdp = jo.MDP.from_dense(transition, np.ones((5, 2, 5)), discount, width=2)
    return mdp, lambda first: np.tile([first, 1 - first], (5, 1))


def test_reference_values(x64):
    result = importance.mismatch(jo.envs.chain(), REF_BEHAVIOR, REF_TARGET)
    assert (result.kl, result.spread) == pytest.approx((1.927447570218, 2.533465612836), abs=1e-11)
    assert not result.finite_variance
    assert result.variance == np.inf
    rate = importance.growth_rate(jo.envs.chain(), REF_BEHAVIOR, REF_TARGET)
    assert rate == pytest.approx(0.9 * (0.2**2 + 0.8**2) / 0.5, abs=1e-12)


def test_printed_spread_bound_fails_and_the_repair_holds(x64):
    mdp, policy = one_state()
    result = importance.mismatch(mdp, policy(0.99), policy(0.999))
    assert result.spread == pytest.approx(0.239727814648, abs=1e-11)
    assert result.printed_spread_bound == pytest.approx(0.127984001295, abs=1e-11)
    assert result.spread < result.spread_bound

    random = np.random.default_rng(0)
    for _ in range(100):
        mdp = jo.envs.chain(success=random.uniform(0.1, 0.9), discount=random.random())
        behavior = random.dirichlet([0.5, 0.5], 5)
        target = behavior + random.random() ** 4 * (random.dirichlet([0.5, 0.5], 5) - behavior)
        result = importance.mismatch(mdp, behavior, target)
        assert result.kl <= result.kl_bound
        assert result.spread <= result.spread_bound
        assert result.finite_variance == (importance.growth_rate(mdp, behavior, target) < 1)


def test_variance_and_sample_size_match_the_geometric_series(x64):
    mdp, policy = one_state()
    length, tilt = np.arange(1, 2000), (0.6**2 + 0.4**2) / 0.5
    mass = 0.1 * 0.9 ** (length - 1) * tilt**length
    result = importance.mismatch(mdp, policy(0.5), policy(0.6))
    assert result.weight_variance == pytest.approx(mass.sum() - 1)
    assert result.variance == pytest.approx(mass @ length**2 - 100)
    assert result.mean_square_return == pytest.approx(190)
    size = importance.log_required_episodes(result, 0.1, 0.05)
    assert np.exp(size) == pytest.approx(float(result.variance) / 0.1**2 / 0.05)

    # Always action 0: l is exactly the length times ln 2, and the variance is infinite.
    result = importance.mismatch(mdp, policy(0.5), policy(1.0))
    size, steps = importance.log_required_episodes(result, 1.0, 0.1), np.arange(1, 400)
    error = np.sqrt(190) * (np.exp((steps * np.log(2) - size) / 2) + 2 * 0.9 ** (steps / 2))
    assert 0.05 < error.min() <= 1.0 * 0.1
    with pytest.raises(ValueError, match="delta is 2"):
        importance.log_required_episodes(result, 1.0, 2)


def test_only_states_that_the_target_reaches_matter(x64):
    mdp, policy = one_state()
    behavior = np.vstack([[0.5, 0.5], policy(1.0)[1:]])
    assert importance.mismatch(mdp, behavior, policy(0.5)).kl == 0
    assert importance.growth_rate(mdp, behavior, policy(0.5)) == pytest.approx(0.9)
    uncovered = importance.mismatch(mdp, policy(1.0), policy(0.5))
    assert uncovered.kl == importance.log_required_episodes(uncovered, 0.1, 0.1) == np.inf


def test_mismatch_batches_and_differentiates_in_float32():
    mdp, _ = one_state()

    def kl(first):
        target = jnp.tile(jnp.stack([first, 1 - first]), (5, 1))
        return importance.mismatch(mdp, REF_BEHAVIOR, target).kl

    first = np.array([0.3, 0.8], np.float32)
    slope = jax.jit(jax.vmap(jax.grad(kl)))(first)
    np.testing.assert_allclose(slope, 10 * np.log(first / (1 - first)), rtol=1e-4)
    assert_lowers_for_cuda(kl, first[0])


@pytest.mark.parametrize(("sampled", "claimed"), [(1, 0.98), (0.9, 0.98), (0.98, 0.9), (0.98, 1)])
def test_stops_that_did_not_come_at_the_discounts_rate_are_refused(sampled, claimed):
    even = np.full((5, 2), 0.5)
    mdp = jo.envs.chain(discount=sampled)
    episodes = jo.sample_episodes(jax.random.key(0), mdp, even, 256, step_limit=10)

    def weigh(discount):
        return jo.importance.weigh(episodes, even, discount, discount_stops=True).discount

    with pytest.raises(ValueError, match="not 1 - discount"):
        weigh(claimed)
    np.testing.assert_allclose(jax.vmap(weigh)(np.array([sampled, claimed])), [sampled, np.nan])
