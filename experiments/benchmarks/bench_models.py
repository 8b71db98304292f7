"""The solvers beyond discounted control, small and large, beside QuantEcon, SciPy and NumPy."""

import functools

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jaxoff as jo
from experiments.benchmarks.bench_control import transition_table
from experiments.benchmarks.timing import compare

SIZES, TOLERANCE = (20, 100_000), 1e-6


def _row(job, ours, peer_name, peer, tolerance=1e-9):
    row = compare(job, ours, peer_name, peer, repeats=3)
    np.testing.assert_allclose(ours(), peer(), atol=tolerance, rtol=0)
    return row


def _random(size, discount=0.99):
    mdp = jo.envs.garnet(1, size, 4, 8, discount=discount)
    return mdp, jax.device_put(mdp)


def horizon():
    from quantecon.markov import DiscreteDP, backward_induction

    for size in SIZES:
        mdp, held = _random(size)
        pairs = np.indices(mdp.available.shape).reshape(2, -1)
        problem = DiscreteDP(mdp.reward.ravel(), transition_table(mdp), 0.99, *pairs)
        yield _row(
            f"`solve`, horizon 100, {size:,} states",
            lambda held=held: jo.solve(held, horizon=100).values,
            "QuantEcon",
            lambda problem=problem: backward_induction(problem, 100)[0][0],
        )


def _soft_iteration(table, reward, discount, temperature):
    """Value iteration, stopped and extrapolated by MacQueen's bounds, with actions first."""
    values, factor = np.zeros(reward.shape[1]), discount / (1 - discount)
    while True:
        q = reward + discount * (table @ values).reshape(reward.shape)
        best = q.max(axis=0)
        change = best + temperature * np.log(np.exp((q - best) / temperature).sum(axis=0)) - values
        values, low, high = values + change, change.min(), change.max()
        if factor * (high - low) / 2 <= TOLERANCE:
            return values + factor * (low + high) / 2


def soft():
    models = {f"{size:,} states": _random(size)[0] for size in SIZES}
    for name, mdp in (models | {"line of 200 states": jo.envs.chain(200, discount=0.99)}).items():
        by_action = np.arange(mdp.available.size).reshape(mdp.available.shape).T.ravel()
        parts, held = (transition_table(mdp)[by_action], mdp.reward.T.copy()), jax.device_put(mdp)
        yield _row(
            f"`solve` to 1e-6, temperature 0.1, {name}",
            lambda held=held: jo.solve(held, temperature=0.1, tolerance=TOLERANCE).values,
            "SciPy value iteration",
            lambda parts=parts: _soft_iteration(*parts, 0.99, 0.1),
            2 * TOLERANCE,
        )


def _bordered(table, reward):
    """Solve a chain that is known to have a single class."""
    system = scipy.sparse.linalg.LinearOperator(table.shape, lambda x: x - table @ x + x[0])
    return scipy.sparse.linalg.bicgstab(system, reward, rtol=1e-14)[0][0]


def average():
    from quantecon.markov import MarkovChain

    for size in SIZES:
        (mdp, held), policy = _random(size), np.zeros(size, np.int32)
        table, reward = transition_table(mdp)[::4], mdp.reward[:, 0].copy()
        peer = "SciPy BiCGSTAB", lambda table=table, reward=reward: _bordered(table, reward)
        if size < 1000:
            dense = table.toarray()
            peer = (
                "QuantEcon",
                lambda x=dense, r=reward: MarkovChain(x).stationary_distributions[0] @ r,
            )
        job = f"`average_reward`, {size:,} states"
        yield _row(job, lambda held=held, policy=policy: jo.average_reward(held, policy), *peer)
        yield compare(
            f"`long_run`, {size:,} states",
            lambda held=held, policy=policy: jo.long_run(held, policy),
        )
    mdp, even = _random(20, discount=1)[0], np.full((20, 4), 0.25)
    for steps in (1000, 10**6):
        path = jo.sample_episodes(jax.random.key(0), mdp, even, 1, step_limit=steps)
        job = f"Its interval, {steps:,} steps"
        yield compare(job, lambda path=path: jo.intervals.average_reward(path, even))


def _categorical(mdp, size, steps):
    """Return the uniform policy's 10% CVaR, by the categorical projection as a sparse matrix."""
    (states, actions), reward = mdp.available.shape, mdp.reward.ravel()
    atoms = np.linspace(reward.min(), reward.max(), size) / (1 - mdp.discount)
    place = np.interp(reward[:, None] + mdp.discount * atoms, atoms, np.arange(size))
    left = np.minimum(place.astype(int), size - 2)
    target = (left + size * np.arange(states).repeat(actions)[:, None]).ravel()
    share, source = (place - left).ravel() / actions, np.tile(np.arange(place.size), 2)
    index = np.append(target, target + 1), source
    shape = states * size, place.size
    project = scipy.sparse.csr_array((np.append(1 / actions - share, share), index), shape)
    table, law = transition_table(mdp), np.full((states, size), 1 / size)
    for _ in range(steps):
        law = (project @ (table @ law).ravel()).reshape(law.shape)
    return atoms @ np.diff(np.minimum(law[0].cumsum(), 0.1), prepend=0) / 0.1


def distribution():
    for size, atoms in ((20, 2048), (2000, 512)):
        (mdp, held), even = _random(size, 0.9), np.full((size, 4), 0.25)
        steps = int(np.log(1.6 * atoms) / -np.log(0.9)) + 1  # As many as jaxoff takes.
        yield _row(
            f"`return_distribution`, {size:,} states, {atoms:,} atoms",
            lambda x=held, p=even, n=atoms: jo.return_distribution(x, p, num_atoms=n).cvar(0.1),
            "SciPy",
            lambda mdp=mdp, atoms=atoms, steps=steps: _categorical(mdp, atoms, steps),
            0.01,
        )


def _dirichlet(random, count, number):
    """Draw the transitions alone, with no rule for pairs without data."""
    weights = random.standard_gamma(count, (number, *count.shape))
    return weights / np.maximum(weights @ np.ones(count.shape[1]), 1e-300)[..., None]


def posterior():
    random = np.random.default_rng(0)
    for size, number in ((20, 1000), (100_000, 1)):
        mdp, even = (
            _random(size, 0.9)[0].replace(initial=np.full(size, 1 / size)),
            np.full((size, 4), 0.25),
        )
        counts = jo.sample_counts(jax.random.key(0), mdp, even, 20 * size)
        keys = jax.random.split(jax.random.key(1), number)

        known = {"discount": 0.9, "reward": mdp.reward, "initial": mdp.initial}
        draw = functools.partial(jo.sample_model, counts=counts, **known)
        if number > 1:
            ours = functools.partial(jax.jit(jax.vmap(draw)), keys)
        else:
            ours = functools.partial(draw, keys[0])
        count = np.asarray(counts.cells.count, float)
        yield compare(
            f"`sample_model`, {number:,} of {size:,} states",
            ours,
            "NumPy",
            lambda count=count, number=number: _dirichlet(random, count, number),
        )


def _robust_iteration(mdp, least):
    """Robust value iteration, stopped and extrapolated by MacQueen's bounds."""
    values, factor = np.zeros(mdp.num_states), mdp.discount / (1 - mdp.discount)
    law, successors = mdp.probability.T.copy(), mdp.layout.next_state.T.copy()
    while True:
        q = mdp.reward + mdp.discount * least(law, values[successors]).reshape(mdp.reward.shape)
        change = q.max(axis=1) - values
        values, low, high = values + change, change.min(), change.max()
        if factor * (high - low) <= TOLERANCE:
            return values + factor * low


def _kl_peer(mdp, radius=0.05):
    """Newton's method for each pair's tilt, from that of the last backup."""
    tilt = np.ones(len(mdp.probability))

    def least(law, cost):
        low = cost.min(axis=0)
        cost = (cost - low) / (span := np.maximum(np.ptp(cost, axis=0), 1e-300))
        free = radius >= -np.log((law * (cost == 0)).sum(axis=0))
        while True:
            weight = law * np.exp(-tilt * cost)
            total, first = weight.sum(axis=0), weight * cost
            mean, log = first.sum(axis=0) / total, np.log(total)
            slope = tilt**2 * ((first * cost).sum(axis=0) / total - mean**2)
            miss = np.where(free, 0, radius + tilt * mean + log)
            if (miss**2 <= 1e-12 * tilt * slope).all():
                return low - np.where(free, 0, span * (log + radius) / tilt)
            tilt[:] *= np.exp(np.clip(miss / np.maximum(slope, 1e-300), -0.5, 0.5))

    return _robust_iteration(mdp, least)


def _l1_peer(mdp, radius=0.2):
    """With equal weights, mass moves from the dearest outcomes to the cheapest."""

    def least(law, cost):
        order = cost.argsort(axis=0)
        law, cost = (np.take_along_axis(x, order, 0) for x in (law, cost))
        below = np.minimum(law.cumsum(axis=0) + radius / 2, 1)
        return (np.diff(below, axis=0, prepend=0) * cost).sum(axis=0)

    return _robust_iteration(mdp, least)


def robust():
    sets = [
        ("KL", jo.robust.kl_ball, 0.05, _kl_peer),
        ("weighted L1", jo.robust.weighted_l1_ball, 0.2, _l1_peer),
    ]
    for name, make, radius, peer in sets:
        for size in (20, 20_000):
            mdp = _random(size)[0]
            ball = jax.device_put(make(mdp, radius))
            yield _row(
                f"Robust control to 1e-6, {name}, {size:,} states",
                lambda ball=ball: jo.robust.solve(ball, tolerance=TOLERANCE).values,
                "NumPy",
                lambda peer=peer, mdp=mdp: peer(mdp),
                2 * TOLERANCE,
            )


def rows():
    for group in (horizon, soft, average, distribution, posterior, robust):
        with jax.enable_x64():
            found = list(group())
        yield from found
