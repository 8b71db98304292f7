"""jaxoff inside a user's own JAX program, whatever its settings."""

import dataclasses
import itertools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff as jo
from tests.helpers import REF_BEHAVIOR, REF_TARGET

KEY, TRUTH = jax.random.key(0), 6.013151634


def uses():
    """Return ways to use one set of objects. The jitted functions keep the arrays alive."""
    mdp, behavior, target = jo.envs.chain(), REF_BEHAVIOR.copy(), REF_TARGET.copy()
    with jax.enable_x64():
        log = jax.tree.map(np.array, jo.sample_episodes(KEY, mdp, behavior, 300))

    @jax.jit
    def own(scale):
        counts = jo.merge(jo.count(log), jo.sample_counts(KEY, mdp, behavior, 100))
        model = jo.estimate(counts, 0.9, mdp.pair_reward + 1, mdp.initial)
        return scale * jo.value(mdp, target), jo.value(model, target)

    def jitted(x64):
        with jax.enable_x64(x64):
            exact, estimate = own(1.0)
        assert exact.dtype == (np.float64 if x64 else np.float32)
        assert (float(exact), float(estimate)) == pytest.approx((TRUTH, 10), rel=1e-5)

    def workflows():
        assert jo.study(KEY, mdp, behavior, target, 20, 8).truth == pytest.approx(TRUTH, rel=1e-9)
        assert jo.plan(mdp, target, width=0.5).episodes > 0
        report = jo.evaluate(log, target, 0.9, reward=mdp.reward, initial=mdp.initial)
        assert report.interval[0] < TRUTH < report.interval[1]

    return lambda: jitted(False), lambda: jitted(True), workflows


@pytest.mark.slow
def test_workflows_and_jit_mix_in_any_order():
    for order in itertools.permutations(range(3)):
        steps = uses()
        for index in (*order, order[0]):
            steps[index]()


def test_a_function_that_closes_over_the_users_arrays_does_not_disturb_a_workflow():
    mdp, target = jo.envs.chain(), REF_TARGET.copy()
    own = jax.jit(lambda x: (x * target).sum() + (x * mdp.probability).sum() + x * mdp.initial)
    own(1.0)
    assert jo.study(KEY, mdp, target, target, 20, 8).truth == pytest.approx(TRUTH, rel=1e-9)
    assert jo.plan(mdp, target, width=0.5).episodes > 0


@pytest.mark.parametrize("sampler", [jo.sample_counts, jo.sample_episodes])
def test_a_derivative_through_a_sampler_is_refused(sampler):
    mdp = jo.envs.chain()

    def estimate(behavior, reward, target, hold=lambda x: x):
        model = dataclasses.replace(mdp, pair_reward=reward)
        data = sampler(KEY, hold(model), hold(behavior), 20, step_limit=5)
        counts = data if sampler is jo.sample_counts else jo.count(data)
        return jo.value(jo.estimate(counts, 0.9), target)

    args = REF_BEHAVIOR, mdp.pair_reward, REF_TARGET
    for argument, derivative in itertools.product((0, 1), (jax.grad, jax.jacfwd)):
        with pytest.raises(TypeError, match="stop_gradient"):
            jax.eval_shape(derivative(jax.jit(estimate), argument), *args)
    assert jnp.abs(jax.grad(jax.jit(estimate), 2)(*args)).max() > 0
    assert not jax.grad(estimate)(*args, jax.lax.stop_gradient).any()


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_give_datasets_that_do_not_depend_on_the_chunks(impl):
    noise = jo.methods.Method("noise", lambda x: jo.methods.Outcome(jax.random.uniform(x.key)))
    problem = jo.envs.chain(), REF_BEHAVIOR, REF_TARGET, 20
    estimators = [jo.estimators.sample_mean, noise]
    many = jo.study(jax.random.key(0, impl=impl), *problem, 16, estimator=estimators)
    with jax.default_prng_impl(impl):
        few = jo.study(jax.random.PRNGKey(0), *problem, 4, estimator=estimators)
    np.testing.assert_allclose(few.estimates, many.estimates[:, :4], rtol=1e-12)
    assert len(np.unique(many.estimates)) == 32


@pytest.mark.slow
def test_strict_promotion_changes_no_result():
    mdp = jo.envs.gridworld(3, discount=0.9)
    even = mdp.available / 4

    def kernels(key, policy, probability):
        model = dataclasses.replace(mdp, probability=probability)
        counts = jo.sample_counts(key, mdp, even, 50)
        episodes = jo.sample_episodes(key, mdp, even, 50)
        fitted = jo.estimate(jo.merge(counts, jo.count(episodes)), 0.9)
        weights = jo.importance.weigh(episodes, policy, 0.9, discount_stops=True)
        return (
            jax.grad(jo.value, 1)(fitted, policy),
            jax.grad(lambda p: jo.solve(dataclasses.replace(model, probability=p)).values[0])(
                probability
            ),
            jo.importance.per_decision(weights).value,
            jo.intervals.delta_method(episodes, policy, 0.9).lower,
        )

    def everything():
        log = jo.sample_episodes(KEY, mdp, even, 200)
        batched = jax.jit(jax.vmap(kernels, (0, None, None)))
        return (
            batched(jax.random.split(KEY, 2), even, mdp.probability),
            jo.evaluate(log, even, 0.9).interval,
            jo.study(KEY, mdp, even, even, 20, 4).estimates,
        )

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = everything()
    chex.assert_trees_all_equal(strict, everything())


MODEL_USERS = {
    "value": lambda mdp: jo.value(mdp, REF_TARGET),
    "solve": jo.solve,
    "sample_counts": lambda mdp: jo.sample_counts(KEY, mdp, REF_BEHAVIOR, 10),
    "study": lambda mdp: jo.study(KEY, mdp, REF_BEHAVIOR, REF_TARGET),
    "plan": lambda mdp: jo.plan(mdp, REF_TARGET, width=1),
    "sensitivity": lambda mdp: jo.sensitivity(mdp, REF_TARGET),
    "l1_ball": lambda mdp: jo.robust.l1_ball(mdp, 0.1),
}


@pytest.mark.parametrize("use", MODEL_USERS.values(), ids=MODEL_USERS)
def test_a_stacked_or_altered_model_is_refused_by_name(use):
    mdp = jo.envs.chain()
    with pytest.raises(ValueError, match=r"stack of models, of shape \(2,\)"):
        use(jax.tree.map(lambda x: np.stack([x, x]), mdp))
    with pytest.raises(ValueError, match=r"discount is 1\.5"):
        use(dataclasses.replace(mdp, discount=1.5))
    with pytest.raises(ValueError, match=r"initial has shape \(4,\)"):
        use(dataclasses.replace(mdp, initial=mdp.initial[:4]))


def test_a_replaced_discount_counts_and_a_traced_one_above_1_gives_nan():
    mdp = jo.envs.figure_one(0.5)
    values = jax.vmap(lambda x: jo.value(dataclasses.replace(mdp, discount=x), [0, 0]))
    np.testing.assert_allclose(values(jnp.array([0.5, 1, 1.5])), [4 / 3, 2, np.nan], rtol=1e-6)
    result = jo.study(KEY, dataclasses.replace(mdp, discount=0.5), [0, 0], [0, 0], 10, 4)
    assert result.truth == pytest.approx(4 / 3)


@pytest.mark.slow
def test_meshes_and_chosen_devices():
    code = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
import jaxoff as jo
from jaxoff.workflows.study import kernels as study_kernels

mdp, behavior, target = jo.envs.chain(), np.full((5, 2), 0.5), np.tile([0.2, 0.8], (5, 1))
key, mesh, second = jax.random.key(0), jax.make_mesh((2,), ("d",)), jax.devices()[1]

def estimate(key, target):
    return jo.value(jo.estimate(jo.sample_counts(key, mdp, behavior, 20), 0.9), target)

run, keys = jax.jit(jax.vmap(jax.value_and_grad(estimate, 1), (0, None))), jax.random.split(key, 4)
sharded = run(jax.device_put(keys, jax.NamedSharding(mesh, jax.P("d"))), target)
assert sharded[0].sharding.spec == jax.P("d")
jax.tree.map(lambda *x: np.testing.assert_allclose(*x, rtol=1e-5), sharded, run(keys, target))

def study(key):
    return jo.study(key, mdp, behavior, target, 20, 8).estimates

plain = study(key)
np.testing.assert_array_equal(study(jax.device_put(key, second)), plain)
with jax.set_mesh(mesh):
    np.testing.assert_array_equal(study(jax.random.key(0)), plain)
    log = jo.sample_episodes(jax.random.key(0), mdp, behavior, 200)
    assert abs(jo.evaluate(log, target, 0.9).value - 6) < 1
used, stacked = set(), study_kernels.stacked
study_kernels.stacked = lambda x: used.update(x[0].estimates.devices()) or stacked(x)
with jax.default_device(second):
    np.testing.assert_allclose(study(key), plain, rtol=1e-12)
assert used == {second}, used
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
