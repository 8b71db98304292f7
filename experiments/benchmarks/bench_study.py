"""`jo.study` beside a tuned, parallel Numba program, on the same job: the paper's unseen rule."""

import importlib.util

import jax
import numpy as np

import jaxoff as jo
from experiments.benchmarks.baseline_study import make_study
from experiments.benchmarks.timing import Row, compare

# The baseline walks every step, so beyond this many episodes in all it runs on fewer datasets and
# its time is scaled up.
BASELINE_EPISODES = 2**16 * 1000


def study_row(name, mdp, num_episodes, num_datasets=1024, behavior=None, repeats=7):
    uniform = np.full(mdp.available.shape, 1 / mdp.num_actions)
    behavior = uniform if behavior is None else behavior
    tilt = np.random.default_rng(0).uniform(0.5, 1.5, behavior.shape) * behavior
    target = tilt / np.maximum(tilt.sum(axis=1, keepdims=True), 1e-300)
    tables = mdp.to_dense(), mdp.reward, float(mdp.discount), mdp.initial, mdp.terminal
    baseline = make_study(*_with_sink(mdp, *tables, behavior, target))
    fewer = min(num_datasets, BASELINE_EPISODES // num_episodes)
    key, last = jax.random.key(0), {}

    def ours():
        sizes = num_episodes, num_datasets
        result = jo.study(key, mdp, behavior, target, *sizes, unseen="self_loop", progress=False)
        last["ours"] = result.estimates

    def theirs():
        last["theirs"] = baseline(0, num_episodes, fewer)

    job = f"`study`, {name}, {num_datasets:,} datasets of {num_episodes:.0e} episodes"
    if not fewer:
        return compare(job, ours)
    row = compare(job, ours, "Numba", theirs, repeats)
    error = np.sqrt(sum(x.var() / len(x) for x in last.values()))
    assert abs(last["ours"].mean() - last["theirs"].mean()) < 5 * error, "the two disagree"
    if fewer == num_datasets:
        return row
    scaled = row.peer * num_datasets / fewer
    return Row(job, row.first, row.ours, f"Numba, scaled from {fewer} datasets", scaled)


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
    on_gpu = jax.default_backend() != "cpu"
    for size in (100, 1000, 10**5, 10**6, 10**12):
        yield study_row(
            "random, 20 states", jo.envs.garnet(7), size, repeats=7 if size < 1e4 else 2
        )
    yield study_row("random, 23 states, 3 actions, 5 successors", jo.envs.garnet(8, 23, 3, 5), 1000)
    if on_gpu:
        yield study_row("random, 20 states", jo.envs.garnet(7), 1000, 2**16, repeats=3)
    if importlib.util.find_spec("gymnasium"):
        lake = jo.envs.from_gymnasium("FrozenLake8x8-v1")
        yield study_row("FrozenLake 8x8", lake, 1000)
        yield study_row("FrozenLake 8x8", lake, 10**6, repeats=1)
        yield study_row("Taxi", jo.envs.from_gymnasium("Taxi-v4"), 1000, repeats=3)
    if importlib.util.find_spec("icu_sepsis"):
        sepsis, expert = jo.envs.icu_sepsis(discount=0.99), jo.envs.icu_sepsis_expert()
        yield study_row("ICU-Sepsis", sepsis, 1000, behavior=expert, repeats=2)
