"""The usual mistakes in a user's own estimator or method."""

import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.estimators import Rows
from jaxoff.methods import Method, Outcome
from tests.helpers import REF_BEHAVIOR, REF_TARGET


def unguarded(counts, discount):
    """Right, but for 0 / 0 at an unseen pair, which only some datasets have."""
    return Rows(counts.cells.count / counts.layout.per_cell(counts.outcomes))


MISTAKES = {
    "0 / 0": (unguarded, "unguarded gave transitions that are no distribution"),
    "policy": (Method("m", lambda d: Outcome(1.0, policy=2 * d.target)), "m chose a policy"),
    "NumPy": (lambda c, _: Rows(np.asarray(c.cells.count)), "jax.numpy in place of NumPy"),
    "if": (Method("m", lambda d: Outcome(1.0 if d.counts.valid else 0.0)), "m runs under jit"),
    "dense": (lambda c, _: Rows(c.to_dense()), "like counts.cells.count.*from_dense"),
    "bare": (lambda c, _: c.cells.count, "Rows, got a bare array"),
    "episodes": (Method("m", lambda d: d.episodes.reward), "needs_episodes=True"),
    "not wrapped": (lambda data: Outcome(1.0), r"jo.methods.Method\(name"),
    "not called": (jo.methods.optimal, "optimal does not take"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named(mistake):
    estimator, message = MISTAKES[mistake]
    problem = jax.random.key(0), jo.envs.chain(), REF_BEHAVIOR, REF_TARGET
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        jo.study(*problem, 10, estimator=estimator)


def test_a_method_takes_its_name_first():
    with pytest.raises(TypeError, match="a name and then a function"):
        Method(unguarded, "name")
