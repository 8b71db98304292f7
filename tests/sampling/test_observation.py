"""Episodes that the discount does not stop, and states seen through labels."""

import jax
import numpy as np
import pytest

import jaxoff as jo
from tests.helpers import REF_BEHAVIOR

KEY, CHAIN, LABELS = jax.random.key(0), jo.envs.chain(discount=0.5), np.array([1, 0, 0, 1, 0])
WHOLE = {"step_limit": 4, "discount_stops": False}


def test_without_stops_each_episode_runs_to_the_limit():
    flow = np.einsum("sa,saq->sq", REF_BEHAVIOR, CHAIN.to_dense())
    expected = sum(np.linalg.matrix_power(flow, t)[0] for t in range(4))
    counts = jax.device_get(jo.sample_counts(KEY, CHAIN, REF_BEHAVIOR, 10**6, **WHOLE))
    assert counts.outcomes.sum() == 4 * 10**6
    assert not counts.stopped.count.any()
    np.testing.assert_allclose(counts.visits.sum(axis=1) / 10**6, expected, atol=5e-3)
    with pytest.raises(ValueError, match="discount_stops=False the behavior never ends"):
        jo.sample_episodes(KEY, CHAIN, REF_BEHAVIOR, 5, discount_stops=False)


@pytest.mark.parametrize("options", [WHOLE, {}])
def test_observed_counts_are_the_counts_of_observed_episodes(options):
    episodes = jax.device_get(jo.sample_episodes(KEY, CHAIN, REF_BEHAVIOR, 100, **options))
    assert (episodes.lengths == 4).all() == bool(options)
    seen = jo.sampling.observe(episodes, LABELS)
    np.testing.assert_array_equal(seen.state, LABELS[episodes.state])
    expected, found = jo.count(seen), jo.sampling.observe(jo.count(episodes), LABELS)
    np.testing.assert_array_equal(found.to_dense(), expected.to_dense())
    np.testing.assert_array_equal(found.starts, [0, 100])
    np.testing.assert_array_equal(found.visits, expected.visits)
    spreads = (x.layout.to_dense(x.cells.spread) for x in (found, expected))
    np.testing.assert_allclose(*spreads, atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 0], "shape"),
        ([0, -1, 0], r"observation\[1\] is -1"),
        ([0, 0.5, 0], "expected an integer"),
        ([0, 0, 1], "state 1 lacks an action"),
    ],
)
def test_unsuitable_labels_are_refused(labels, message):
    available = np.array([[True, True], [True, False], [True, True]])
    counts = jo.logs.empty_counts(3, 2)
    layout = type(counts.layout)(**vars(counts.layout) | {"available": available})
    with pytest.raises(ValueError, match=message):
        jo.sampling.observe(jo.Counts(**vars(counts) | {"layout": layout}), labels)
