"""The paper's transition estimators, Figure 1 and Theorem 7."""

import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxoff as jo
from jaxoff import bounds, estimators
from tests.helpers import assert_lowers_for_cuda, keys, logged


def counts_of(*rows):
    """Return counts with these outcomes for states 0 and 1, and none for state 2."""
    steps = [(s, 0, 0, q, "") for s, row in enumerate(rows) for q in np.repeat(range(3), row)]
    return jo.count(logged(steps, 3, 1))


COUNTS = counts_of((8, 1, 0), (2, 0, 2))


def test_rows_worked_by_hand(dtype):
    jeffreys = functools.partial(estimators.dirichlet, concentration=0.5)
    by_hand = {
        estimators.deterministic_favored: [(11, 1, 0), (1, 0, 1), (0, 0, 1)],
        estimators.minimax: [(9, 2, 1), (4, 1, 4), (0, 0, 1)],
        jeffreys: [(17, 3, 1), (5, 1, 5), (1, 1, 1)],
    }

    def models(counts):
        return [jo.estimate(counts, 0.9, unseen="self_loop", estimator=x) for x in by_hand]

    batch = jax.jit(jax.vmap(models))(jax.tree.map(lambda x: np.stack([x, x]), COUNTS))
    for model, rows in zip(batch, by_hand.values(), strict=True):
        found = jax.tree.map(lambda x: np.asarray(x)[1], model).to_dense()[:, 0]
        assert found.dtype == dtype
        np.testing.assert_allclose(found, rows / np.sum(rows, axis=1, keepdims=True), atol=1e-6)
    assert_lowers_for_cuda(lambda counts: [x.probability for x in models(counts)], COUNTS)


def test_a_bad_concentration_is_named():
    with pytest.raises(ValueError, match="concentration is 0"):
        jo.estimate(COUNTS, 0.9, estimator=functools.partial(estimators.dirichlet, concentration=0))


@pytest.mark.parametrize(
    ("n", "p", "exact", "printed", "repaired"),
    [
        (1, 0.99, 0.0099, 0.002834346280755, 0.2014974874213),
        (3, 0.99, 0.001469845101834, 0.001339745999531, 0.009220046464040),
        (11, 0.9, 0.005427121554142, 0.008199049031154, 0.008994720979289),
    ],
)
def test_theorem_seven_reference_values(n, p, exact, printed, repaired):
    assert bounds.favored_mse(n, p) == pytest.approx(exact, rel=1e-11)
    assert bounds.favored_mse_bound(n, p, printed=True) == pytest.approx(printed, rel=1e-11)
    assert bounds.favored_mse_bound(n, p) == pytest.approx(repaired, rel=1e-11)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 10])
def test_theorem_seven_fails_near_one_and_its_repair_never_does(n):
    p = np.linspace(0.501, 0.999, 499)
    exact, printed = bounds.favored_mse(n, p), bounds.favored_mse_bound(n, p, printed=True)
    repaired = bounds.favored_mse_bound(n, p)
    assert np.all(exact <= repaired)
    assert np.all((repaired <= printed)[p <= 0.8929])
    assert np.any(exact > printed)


def test_the_exact_error_is_that_of_the_estimator(x64):
    def estimate(hits):
        counts = counts_of((hits, 6 - hits, 0), (1, 1, 0))
        return estimators.deterministic_favored(counts, 0.9).probability, counts.layout

    values = np.array([layout.to_dense(p)[0, 0, 0] for p, layout in map(estimate, range(7))])
    expected = stats.binom.pmf(range(7), 6, 0.7) @ (values - 0.7) ** 2
    assert bounds.favored_mse(6, 0.7) == pytest.approx(expected)
    slope = (bounds.favored_mse(6, 0.7 + 1e-6) - bounds.favored_mse(6, 0.7 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(lambda p: bounds.favored_mse(6, p)))(0.7) == pytest.approx(slope)
    assert bounds.favored_mse(6, [0, 1]).tolist() == [0, 0]


def test_the_threshold_is_a_probability_and_not_a_noise_level():
    assert bounds.favored_threshold(100) == pytest.approx(0.826446280992, rel=1e-11)
    assert bounds.favored_crossover(100) == pytest.approx(0.826446280992, rel=1e-6)
    # The paper's reading would have it win from p = 0.174 on.
    assert bounds.favored_mse(100, 0.5) / 0.0025 == pytest.approx(2.9, abs=0.05)
    crossovers = [bounds.favored_crossover(n) for n in (2, 3, 5, 11)]
    np.testing.assert_allclose(crossovers, [1, 0.8373950953, 0.8074159859, 0.7653648349], 1e-9)


def test_the_crossover_is_the_only_one():
    p = np.linspace(0.5, 0.9995, 1000)
    for n in range(3, 60):
        wins = bounds.favored_mse(n, p) < p * (1 - p) / n
        np.testing.assert_array_equal(wins, p > bounds.favored_crossover(n))


def test_figure_one_closed_forms():
    sigma, count = np.meshgrid([1e-9, 0.1, 0.5, 0.9, 1], [1, 2, 10, 50])
    expected = sigma * special.hyp2f1(1, 1, count + 1, 1 - sigma)
    np.testing.assert_allclose(bounds.figure_one_mean(sigma, count), expected, rtol=1e-7)
    found = bounds.figure_one_mean([0.5, 0.1, 0.5, 0.5], [1, 1, 10, 1], [1, 1, 1, 0.9])
    expected = [0.693147180560, 0.255842788110, 0.524877400750, 0.597837000756]
    np.testing.assert_allclose(found, expected, rtol=1e-11)
    slope = jax.jit(jax.grad(bounds.figure_one_mean))(0.316)
    assert slope == pytest.approx(1, abs=2e-3)  # The bias peaks here.


def test_thinning_removes_the_bias_of_figure_one():
    mdp = jo.envs.figure_one(0.3)

    def sigmas(key):
        episodes = jo.sample_episodes(key, mdp, [0, 0], 2, capacity=128)
        first = estimators.first_sample_counts(episodes, capacity=2)
        fixed = estimators.fixed_sample_counts(episodes, 2, capacity=2)
        return [
            c.to_dense()[0, 0, 1] / c.outcomes[0, 0] for c in (first, fixed)
        ], episodes.mask.sum()

    (first, fixed), steps = jax.jit(jax.vmap(sigmas))(keys(8000))
    assert np.mean(2 / steps) == pytest.approx(bounds.figure_one_mean(0.3, 2), abs=0.012)
    assert np.mean(2 / steps) > 0.38
    assert np.mean(first) == pytest.approx(0.3, abs=0.012)
    assert np.mean(fixed) == pytest.approx(0.3, abs=0.012)


def test_a_fixed_size_keeps_the_first_samples_and_every_reward():
    steps = [(0, 0, 1, -1, "stopped"), (0, 0, 2, 1, ""), (1, 0, 5, 0, ""), (0, 0, 3, 1, "")]
    counts = estimators.fixed_sample_counts(logged([*steps, (0, 0, 6, 0, "")], 2, 1), 2)
    assert counts.to_dense()[:, 0].tolist() == [[0, 2], [0, 0]]
    assert jo.estimate(counts, 0.9).reward.tolist() == [[3], [5]]
