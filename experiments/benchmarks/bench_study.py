"""`jo.study` with its default options, beside a tuned, parallel Numba program.

That program knows only the paper's rule for unseen pairs, which is cheaper than the default. So
the two are checked against each other on a further study with that rule, which is not timed.
"""

import dataclasses
import importlib.util

import jax
import numpy as np

import jaxoff as jo
from experiments.benchmarks.baseline_study import make_study
from experiments.benchmarks.timing import compare

# The baseline walks every step, so beyond this many episodes in all it runs on fewer datasets and
# its time is scaled up.
BASELINE_EPISODES = 2**16 * 1000
SEED = 1913  # No constant was tuned on the models of this seed.


def study_rows(name, mdp, num_episodes, num_datasets=1024, behavior=None, repeats=7, anew=False):
    """Time repeated calls. With `anew`, also time calls that must each prepare their model."""
    uniform = np.full(mdp.available.shape, 1 / mdp.num_actions)
    behavior = uniform if behavior is None else behavior
    tilt = np.random.default_rng(0).uniform(0.5, 1.5, behavior.shape) * behavior
    target = tilt / np.maximum(tilt.sum(axis=1, keepdims=True), 1e-300)
    tables = mdp.to_dense(), mdp.reward, float(mdp.discount), mdp.initial, mdp.terminal
    baseline = make_study(*_with_sink(mdp, *tables, behavior, target))
    fewer = min(num_datasets, BASELINE_EPISODES // num_episodes)
    key, last = jax.random.key(0), {}

    def ours(mdp=mdp, **options):
        sizes = num_episodes, num_datasets
        return jo.study(key, mdp, behavior, target, *sizes, progress=False, **options).estimates

    def theirs():
        last["theirs"] = baseline(0, num_episodes, fewer)

    job = f"`study`, {name}, {num_datasets:,} datasets of {num_episodes:.0e} episodes"
    if not fewer:
        yield compare(job, ours)
        return
    row = compare(job, ours, "Numba", theirs, repeats)
    last["ours"] = ours(unseen="self_loop")
    error = np.sqrt(sum(x.var() / len(x) for x in last.values()))
    assert abs(last["ours"].mean() - last["theirs"].mean()) < 5 * error, "the two disagree"
    if fewer < num_datasets:
        scaled = row.peer * num_datasets / fewer
        row = row._replace(peer_name=f"Numba, scaled from {fewer} datasets", peer=scaled)
    yield row
    if anew:
        job = "The same, with a new model at each call"
        again = compare(job, lambda: ours(dataclasses.replace(mdp)), repeats=repeats)
        yield again._replace(peer_name=row.peer_name, peer=row.peer)


def _with_sink(mdp, transition, reward, discount, start, terminal, behavior, target):
    """The baseline terminates only by entering a terminal state, so give Taxi's endings one."""
    layout = mdp.layout
    stray = layout.terminated & ~terminal[layout.next_state]
    if not (mdp.probability * stray).any():
        return transition, reward, discount, start, terminal, behavior, target
    ending = layout.to_dense(mdp.probability * stray)
    transition = np.concatenate([transition - ending, ending.sum(-1, keepdims=True)], axis=-1)

    def longer(x):
        return np.concatenate([x, 0 * x[:1]])

    policies = longer(behavior), longer(target)
    return (
        longer(transition),
        longer(reward),
        discount,
        longer(start),
        np.append(terminal, True),
        *policies,
    )


def rows():
    name, small = "random, 20 states", jo.envs.garnet(SEED)
    for size in (100, 1000, 10**5, 10**6, 10**12):
        yield from study_rows(name, small, size, repeats=7 if size < 1e4 else 2, anew=size == 1000)
    other = jo.envs.garnet(SEED + 1, 23, 3, 5)
    yield from study_rows("random, 23 states, 3 actions, 5 successors", other, 1000)
    if jax.default_backend() != "cpu":
        yield from study_rows(name, small, 1000, 2**16, repeats=3)
    if importlib.util.find_spec("gymnasium"):
        lake, taxi = map(jo.envs.from_gymnasium, ("FrozenLake8x8-v1", "Taxi-v4"))
        yield from study_rows("FrozenLake 8x8", lake, 1000)
        yield from study_rows("FrozenLake 8x8", lake, 10**6, repeats=1)
        yield from study_rows("Taxi", taxi, 1000, repeats=3, anew=True)
    if importlib.util.find_spec("icu_sepsis"):
        sepsis, expert = jo.envs.icu_sepsis(discount=0.99), jo.envs.icu_sepsis_expert()
        yield from study_rows("ICU-Sepsis", sepsis, 1000, behavior=expert, repeats=2, anew=True)
