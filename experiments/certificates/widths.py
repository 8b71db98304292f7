"""The width of the default 95% certificate against N, beside other intervals."""

import dataclasses
import functools
import operator

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxoff as jo
from experiments import output
from experiments.certificates import models
from experiments.certificates.models import Setting
from jaxoff.certificates.batches import SHARES
from jaxoff.certificates.parts import betting_share

# The model, its number of datasets, and the largest log that is walked episode by episode.
SETTINGS = {
    "Random, 20 states": (models.random_model, 10, 10**4),
    "FrozenLake 4x4": (models.lake, 10, 10**4),
    "FrozenLake 8x8": (functools.partial(models.lake, "FrozenLake8x8-v1", 0.98), 10, 10**4),
    "ICU-Sepsis": (models.sepsis, 2, 10**5),
}
SIZES, RESAMPLED_SIZES, RESAMPLES = [10**k for k in range(2, 8)], (10**3, 10**4), 50
METHODS = [
    "certificate",
    "without probabilities",
    "pairwise",
    "importance sampling",
    "L1",
    "paper",
    "bootstrap",
]


def _width(ends: tuple) -> float:
    return float(ends[1] - ends[0])


def from_episodes(
    key: jax.Array, setting: Setting, size: int, first: bool
) -> tuple[dict, jo.Counts]:
    mdp, behavior, target, limits = setting
    data, coins, resampling = jax.random.split(key, 3)
    room = int(1.5 * size * float(jo.occupancy(mdp, behavior).sum()))
    log = jo.sample_episodes(data, mdp, behavior, size, room)
    bare = dataclasses.replace(log, behavior_probability=None)
    known = {"discount": mdp.discount, "discount_stops": True, "return_range": limits}
    widths = {
        "certificate": _width(jo.certificates.intersection(coins, log, target, **known)),
        "without probabilities": _width(jo.certificates.intersection(coins, bare, target, **known)),
        "importance sampling": _width(jo.certificates.betting(log, target, **known)),
    }
    if first and size in RESAMPLED_SIZES:
        options = {"num_resamples": RESAMPLES, "return_range": limits}
        interval = jo.intervals.bootstrap(resampling, log, target, mdp.discount, **options)
        widths["bootstrap"] = _width((interval.lower, interval.upper))
    return widths, jo.count(log)


def from_counts(key: jax.Array, setting: Setting, size: int) -> tuple[dict, jo.Counts]:
    """Pay betting its share of the risk without running it, which can only overstate the width."""
    mdp, behavior, target, limits = setting
    sizes = np.diff(np.round(size * SHARES.cumsum()), prepend=0).astype(int)
    stacked = jax.vmap(lambda key, n: jo.sample_counts(key, mdp, behavior, n))(
        jax.random.split(key, len(sizes)), sizes
    )
    stacked = jax.device_get(stacked)
    batches = [jo.merge(jax.tree.map(operator.itemgetter(i), stacked)) for i in range(len(sizes))]
    options = {"return_range": limits, "confidence": 1 - 0.05 * (1 - betting_share(size))}
    ends = jo.certificates.joint(batches, target, mdp.discount, sizes=sizes, **options)
    return {"certificate": _width(ends)}, jo.merge(*batches)


def others(counts: jo.Counts, setting: Setting) -> dict:
    """The L1 interval and the paper's route are told the mean rewards and the start."""
    mdp, _, target, limits = setting
    known, ends = (mdp.discount, mdp.reward, mdp.initial), bool(mdp.layout.terminated.any())
    ball = jo.robust.confidence_set(counts, *known, may_end=ends, value_range=limits)
    sides = [jo.robust.evaluate(ball, target, side=x, tolerance=1e-6) for x in ("lower", "upper")]
    pairwise = jo.certificates.pairwise(counts, target, mdp.discount, return_range=limits)
    widths = {"pairwise": _width(pairwise), "L1": _width([side.value for side in sides])}
    if mdp.discount < 1:
        error = float(jo.bounds.certified_accuracy(counts, target, *known, may_end=ends))
        value = float(jo.value(jo.estimate(counts, *known), target))
        widths["paper"] = _width(np.clip([value - error, value + error], *limits))
    return widths


def row(name: str, setting: Setting, size: int, num_datasets: int, walked: bool) -> dict:
    """Average the certificates and the importance-sampling bound; the rest vary little."""
    runs = [
        from_episodes(key, setting, size, index == 0) if walked else from_counts(key, setting, size)
        for index, key in enumerate(jax.random.split(jax.random.key(size), num_datasets))
    ]
    widths = [run[0] for run in runs] + [others(runs[0][1], setting)]
    normal = models.normal_width(setting) / size**0.5
    found = {x: [each[x] / normal for each in widths if x in each] for x in METHODS}
    means = {x: float(np.mean(found[x])) if found[x] else "" for x in METHODS}
    whole = float(np.ptp(setting.return_range)) / normal
    head = {"model": name, "episodes": size, "normal_width": normal, "whole_range": whole}
    return head | means | {"widest_certificate": max(found["certificate"])}


def draw(table: list[dict]) -> Figure:
    figure = output.new_figure(2, 2)
    for axis, name in zip(figure.axes, SETTINGS, strict=True):
        rows = [row for row in table if row["model"] == name]
        for index, method in enumerate(METHODS):
            points = [(x["episodes"], x[method] * x["normal_width"]) for x in rows if x[method]]
            style = {"color": f"C{index}", "linewidth": 1.2 if index else 2.5, "markersize": 4}
            axis.loglog(*np.reshape(points, (-1, 2)).T, "o-", label=method, **style)
        axis.loglog(SIZES, [x["normal_width"] for x in rows], "k--", label="normal, asymptotic")
        axis.set(title=name, xlabel="episodes", ylabel="width of the 95% interval")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def main() -> None:
    table = []
    with jax.enable_x64():
        for name, (build, num_datasets, most_walked) in SETTINGS.items():
            setting = build()
            for size in SIZES:
                table.append(row(name, setting, size, num_datasets, size <= most_walked))
                cells = [f"{x:.3g}" if isinstance(x, float) else str(x) for x in table[-1].values()]
                print("|", " | ".join(cells), "|", flush=True)
    output.save("certificate_widths", table, draw(table))
