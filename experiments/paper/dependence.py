"""Dependent samples against as many independent ones, and against the unbiased estimators."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxoff as jo
from experiments import output
from experiments.paper.reference import BEHAVIOR, CHAIN, KEY, TARGET

SIZES, DATASETS, FIXED = [10, 30, 100, 300], 4096, 10


def redrawn(data: jo.methods.Dataset) -> jo.methods.Outcome:
    """Keep each pair's number of samples, but draw their outcomes afresh."""
    sizes = 1.0 * data.counts.outcomes
    drawn = jax.random.multinomial(data.key, sizes, CHAIN.to_dense())
    rows = jnp.where(sizes[..., None] > 0, drawn, np.eye(CHAIN.num_states)[:, None])
    rows /= rows.sum(axis=-1, keepdims=True)
    return jo.methods.Outcome(jo.value(jo.MDP.from_dense(rows, data.reward, data.discount), TARGET))


def run() -> None:
    methods = {
        "dependent": jo.estimators.sample_mean,
        "independent": jo.methods.Method("independent", redrawn),
        "first per episode": jo.methods.first_sample(),
        f"first {FIXED} per pair": jo.methods.fixed_samples(FIXED),
    }
    problem = KEY, CHAIN, BEHAVIOR, TARGET, SIZES, DATASETS
    result = jo.study(*problem, estimator=methods, unseen="self_loop")
    figure = output.new_figure(2)
    bias, rmse = figure.axes
    for index in range(len(methods)):
        bias.errorbar(SIZES, result.bias[:, index], 2 * result.bias_stderr[:, index], fmt=".-")
    bias.set_yscale("symlog", linthresh=0.01)
    bias.set(xscale="log", xlabel="episodes", title="The value's bias, with two standard errors")
    jo.plot.errors(result, confidence=None, axis=rmse).set_title("Its whole error")
    output.save("dependence", result.rows(), figure)
