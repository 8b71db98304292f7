"""Measures the true value of each way to choose a policy, against the size of the log.

All methods see the same logs, whose episodes end or are cut as real ones are, and estimate rewards
and starts. The default runs through the code behind `jo.improve`. Logs too long to walk are drawn
as counts. Half of those are then held out for the test, which rests on the variance by step alone.
"""

import argparse
import csv
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxoff as jo
from experiments.output import RESULTS, save
from jaxoff.data.blocks import select
from jaxoff.data.layout import pack
from jaxoff.decisions.advice import shows_gain
from jaxoff.decisions.proposal import Search
from jaxoff.intervals.analysis import Analysis
from jaxoff.intervals.clusters import ClusterSums
from jaxoff.intervals.fit import fit
from jaxoff.intervals.problem import Settings, Target, pose
from jaxoff.workflows.improve.driver import NAME, advised, shuffled
from jaxoff.workflows.shared.options import Options
from jaxoff.workflows.shared.result import text_table

MAX_WALKED, THRESHOLDS = 100_000, (3, 10, 30)
DEFAULT, PROPOSAL = "default", "default, untested"


@dataclasses.dataclass(frozen=True)
class Case:
    """A model, its logging policy, and the number of datasets at each number of episodes."""

    name: str
    mdp: jo.MDP
    behavior: np.ndarray
    value_range: tuple[float, float]
    sizes: Mapping[int, int]
    step_limit: int | None = None

    @functools.cached_property
    def marks(self) -> tuple[float, float, float]:
        """The values of the uniform, the logged and the optimal policy."""
        policies = mixed(self.mdp, 0), self.behavior, mixed(self.mdp, 1)
        return tuple(float(jo.value(self.mdp, policy)) for policy in policies)

    def worth(self, policy: np.ndarray) -> float:
        """Return a policy's true value, if it acts as logged where its row is empty."""
        policy = np.asarray(policy)
        policy = np.eye(self.mdp.num_actions)[policy] if policy.ndim == 1 else policy
        filled = np.where(policy.any(axis=1, keepdims=True), policy, self.behavior)
        return float(_value(self._on_device, filled))

    @functools.cached_property
    def _on_device(self) -> jo.MDP:
        return jax.device_put(self.mdp)


_value = jax.jit(jo.value)


class Tested(NamedTuple):
    """The default's proposal, and its intervals: of the value, and of the gain."""

    policy: np.ndarray
    recommended: bool
    value: tuple[float, float]
    gain: tuple[float, float]


def mixed(mdp: jo.MDP, skill: float, errors: float = 0) -> np.ndarray:
    """Follow a habit with probability `skill`. It is optimal but in a share `errors` of states."""
    random, best = np.random.default_rng(0), np.asarray(jo.solve(mdp).policy)
    wrong = random.permutation(mdp.num_states) < errors * mdp.num_states
    habit = (best + wrong * random.integers(1, mdp.num_actions, len(best))) % mdp.num_actions
    return (skill * np.eye(mdp.num_actions)[habit] + (1 - skill) / mdp.num_actions) * mdp.available


def cases(scale: float) -> Iterator[Callable[[], Case]]:
    def sized(sizes: Mapping[int, int]) -> dict[int, int]:
        return {size: max(round(number * scale), 2) for size, number in sizes.items()}

    def small(name: str, mdp: jo.MDP, ends: tuple[float, float], limit: int, expert: bool) -> Case:
        sizes = sized({10: 200, 30: 200, 100: 200, 300: 200, 1000: 200, 10_000: 100})
        kind, behavior = ("expert", mixed(mdp, 0.9)) if expert else ("habit", mixed(mdp, 0.6, 0.4))
        return Case(f"{name}, {kind}", mdp, behavior, ends, sizes, limit)

    grid = jo.envs.gridworld(5, pits=[(1, 1), (2, 3), (3, 1)])
    for model in ("gridworld", grid, (-1, 1), 40), ("Garnet", jo.envs.garnet(0, 25), (0, 10), 10):
        for expert in (False, True):
            yield functools.partial(small, *model, expert)
    sizes = sized({3000: 20, 17_000: 30, 100_000: 10, 10**8: 3})
    yield lambda: Case(
        "ICU-Sepsis", jo.envs.icu_sepsis(), jo.envs.icu_sepsis_expert(), (0, 1), sizes
    )


def walked(case: Case, size: int, number: int) -> Iterator[tuple[jo.Counts, Tested]]:
    batch, endless = MAX_WALKED // size, dataclasses.replace(case.mdp, discount=np.float64(1))
    for index in range(number):
        if index % batch == 0:
            key = jax.random.fold_in(jax.random.key(size), index)
            many = jo.sample_episodes(
                key, endless, case.behavior, MAX_WALKED, step_limit=case.step_limit
            )
            many = jax.tree.map(np.asarray, many)
        log = jo.logs.read(select(many, slice(index % batch * size, (index % batch + 1) * size))[0])
        settings, options = Settings(case.mdp.discount), Options(None, 0.95, None, None)
        search = Search(case.mdp.available)
        found, plain = advised(log, shuffled(log.episodes, 0), settings, options, search)
        ends = ((x.lower, x.upper) for x in (plain.interval(NAME), plain.interval(NAME, "logged")))
        policy = found.target.probabilities
        yield log.counts, Tested(policy[: case.mdp.num_states], bool(found.recommended), *ends)


def counted(case: Case, size: int, number: int) -> Iterator[tuple[jo.Counts, Tested]]:
    discount, returns = case.mdp.discount, np.array(case.value_range, float)
    no_clusters = ClusterSums(np.zeros((2, 1)), np.int64(size), np.zeros_like(case.mdp.available))
    for index in range(number):
        keys = zip(jax.random.split(jax.random.key(size + index), 3), (4, 4, 2), strict=True)
        parts = _compressed(
            [jo.sample_counts(k, case.mdp, case.behavior, size // x) for k, x in keys]
        )
        policy = np.asarray(jo.decisions.propose(*parts[:2], discount).policy)
        problem = pose(parts[2], Settings(discount))
        fits = tuple(fit(Target.following_log(x), problem, returns) for x in (policy, 0 * policy))
        analysis = Analysis(problem, fits, no_clusters, returns, False)
        value, gain = (analysis.interval(0, x, 0.95) for x in (None, 1))
        ends = ((x.lower, x.upper) for x in (value, gain))
        yield jo.merge(*parts), Tested(policy, bool(shows_gain(gain, value.value)), *ends)


def _compressed(parts: list[jo.Counts]) -> list[jo.Counts]:
    """Move counts from the model's cells to those that one of them uses, in a rounded shape."""
    parts = jax.tree.map(np.asarray, parts)
    old, used = parts[0].layout, sum(x.cells.count for x in parts) > 0
    columns = (x[used] for x in (old.cell_pair, old.next_state, old.terminated))
    packing = pack(*columns, old.available, capacity=2 ** int(used.sum()).bit_length())
    shape = packing.layout.next_state.shape
    cells = (jax.tree.map(lambda y: y[used], x.cells).gathered(packing.cell, shape) for x in parts)
    return [
        dataclasses.replace(x, layout=packing.layout, cells=y)
        for x, y in zip(parts, cells, strict=True)
    ]


def rivals(value_range: tuple[float, float]) -> dict[str, jo.methods.Method]:
    methods = jo.methods
    ranges = {"reward_range": (min(value_range[0], 0), 1), "value_range": value_range}
    return {
        "plain": methods.optimal(),
        "pessimistic": methods.pessimistic(**ranges),
        "penalty": methods.lower_bound_penalty(value_range),
        **{f"SPIBB {n}": methods.baseline_bootstrapping(n) for n in THRESHOLDS},
        "SPIBB 10, fitted": methods.baseline_bootstrapping(10, known_behavior=False),
    }


def measure(case: Case, size: int, number: int) -> Iterator[dict[str, object]]:
    """Yield a row for each method. One that fails on a dataset is credited with the behavior."""
    logged, values, tests = case.marks[1], {}, []
    known = case.behavior, case.behavior, case.mdp.discount, None, None, "pooled", None, None
    for counts, tested in (walked if size <= MAX_WALKED else counted)(case, size, number):
        room = max(1 << int(np.count_nonzero(counts.cells.count)).bit_length(), 512)
        counts = jo.merge(counts, capacity=room)  # Few shapes, and so few compilations.
        data = jo.methods.Dataset(jax.device_put(counts), None, None, *known)
        for name, method in rivals(case.value_range).items():
            outcome = method.run(data)
            value = case.worth(outcome.policy) if np.isfinite(outcome.value) else np.nan
            values.setdefault(name, []).append(value)
        truth = case.worth(tested.policy)
        values.setdefault(PROPOSAL, []).append(truth)
        values.setdefault(DEFAULT, []).append(truth if tested.recommended else logged)
        covered = tested.gain[0] - 1e-12 <= truth - logged <= tested.gain[1] + 1e-12
        tests.append((tested.recommended, covered, tested.gain[0] > truth - logged + 1e-12))
    columns = "recommended", "gain_coverage", "gain_overstated"
    extra = dict(zip(columns, np.mean(tests, axis=0), strict=True))
    for name, found in values.items():
        head = {"case": case.name, "episodes": size, "datasets": number, "method": name}
        yield head | summary(case, np.array(found)) | (extra if name == DEFAULT else {})


def summary(case: Case, values: np.ndarray) -> dict[str, float]:
    """Gains are in percent of the possible gain. The worst 1% is at least one dataset."""
    uniform, logged, optimal = case.marks
    failed = np.isnan(values)
    values = np.sort(np.where(failed, logged, values))
    gains = 100 * (values - logged) / (optimal - logged)
    return {
        "value": values.mean(),
        "mean": gains.mean(),
        "mean_stderr": gains.std(ddof=1) / len(gains) ** 0.5,
        "worst": gains[: max(len(gains) // 100, 1)].mean(),
        "harmful": (values < logged - 0.01 * (optimal - uniform)).mean(),
        "failed": int(failed.sum()),
    }


def draw(rows: list[dict]) -> Figure:
    """Draw a column for each case: the mean gain, the worst gains, and how often harm is done."""
    names = list(dict.fromkeys(row["case"] for row in rows))
    measures = {
        "mean": "mean gain, % of possible",
        "worst": "gain in the worst 1% of logs",
        "harmful": "harmful logs, %",
    }
    styles = {
        "plain": {"color": "C3"},
        "pessimistic": {"color": "C1"},
        "penalty": {"color": "C2"},
        **{
            f"SPIBB {n}": {"color": "C0", "linestyle": line}
            for n, line in zip(THRESHOLDS, (":", "-", "--"), strict=True)
        },
        DEFAULT: {"color": "black", "linewidth": 2.5, "label": "jo.improve"},
    }
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    grid = figure.subplots(len(measures), len(names), sharex="col", sharey="row")
    for axes, (column, label) in zip(grid, measures.items(), strict=True):
        for axis, name in zip(axes, names, strict=True):
            for method, style in styles.items():
                own = [row for row in rows if (row["case"], row["method"]) == (name, method)]
                x, y = np.array([(row["episodes"], row[column]) for row in own], float).T
                y *= 100 if column == "harmful" else 1
                axis.semilogx(x, y, marker=".", **{"label": method} | style)
            axis.grid(alpha=0.25)
            if column != "harmful":
                axis.axhspan(-1500, 0, color="C3", alpha=0.06, linewidth=0)
        # Each scale is linear near 0 and logarithmic beyond, so that no point is off the chart.
        if column == "harmful":
            axes[0].set_yscale("symlog", linthresh=5)
            ticks, limits = [0, 5, 20, 100], (-0.4, 130)
        else:
            axes[0].set_yscale("symlog", linthresh=100, linscale=1.5)
            ticks, limits = [-1000, -100, -50, 0, 50, 100], (-1500, 130)
        axes[0].set(ylabel=label, ylim=limits, yticks=ticks, yticklabels=map(str, ticks))
    for top, bottom, name in zip(grid[0], grid[-1], names, strict=True):
        top.set_title(name)
        bottom.set_xlabel("episodes")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    return figure


def redraw() -> None:
    """Draw the figure from the stored numbers."""
    with open(RESULTS / "improvement.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    save("improvement", rows, draw(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of datasets")
    parser.add_argument("--redraw", action="store_true", help="only draw the stored numbers")
    if parser.parse_args().redraw:
        redraw()
        return
    rows = []
    with jax.enable_x64():
        for case in (make() for make in cases(parser.parse_args().scale)):
            print(f"{case.name}: uniform, logged, optimal = {np.round(case.marks, 4)}")
            for size, number in case.sizes.items():
                new = list(measure(case, size, number))
                columns = "episodes", "method", "mean", "worst", "harmful", "failed"
                print(text_table([{x: _cell(row[x]) for x in columns} for row in new]), flush=True)
                rows += new
                save("improvement", rows)
    save("improvement", rows, draw(rows))


def _cell(x: object) -> str:
    return f"{x:.3g}" if isinstance(x, float) else str(x)


if __name__ == "__main__":
    main()
