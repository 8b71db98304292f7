"""What is kept from one call to the next must never stand in for other inputs."""

import gc
import weakref

import jax
import numpy as np

import jaxoff as jo
from jaxoff.sampling.graph import read_request
from tests.helpers import REF_BEHAVIOR, REF_TARGET, dense_values

KEY = jax.random.key(0)


def test_a_study_sees_arrays_that_were_changed_in_place():
    mdp, behavior, target = jo.envs.chain(), REF_BEHAVIOR.copy(), REF_TARGET.copy()

    def check():
        result = jo.study(KEY, mdp, behavior, target, 20, 8)
        exact = dense_values(mdp.to_dense(), mdp.reward, 0.9, target)[0]
        np.testing.assert_allclose(result.truth, exact, rtol=1e-12)
        return result

    assert not check().missed.all()
    target[:] = target[:, ::-1].copy()
    check()
    mdp.pair_reward[0] += 1
    check()
    behavior[:] = 1, 0
    assert check().missed.all()


def test_a_request_does_not_follow_the_array_that_it_came_from():
    mdp, behavior = jo.envs.chain(), REF_BEHAVIOR.copy()
    request = read_request(mdp, behavior, None)
    behavior[:] = 1, 0
    assert read_request(mdp, REF_BEHAVIOR, None) is request
    np.testing.assert_array_equal(request.behavior, REF_BEHAVIOR)
    with jax.enable_x64():
        assert read_request(mdp, REF_BEHAVIOR, None) is not request


def test_what_a_study_keeps_goes_with_its_model():
    mdp = jo.envs.chain()
    jo.study(KEY, mdp, REF_BEHAVIOR, REF_TARGET, 20, 8)
    with jax.enable_x64():
        request = weakref.ref(read_request(mdp, REF_BEHAVIOR, None, np.float64))
    assert request() is not None
    del mdp
    gc.collect()
    assert request() is None
