"""The real error from 10 to 1e12 episodes, beside Theorem 1 and the estimates of it from data."""

import dataclasses

import jax
import numpy as np

import jaxoff as jo
from experiments import output
from experiments.paper.reference import BEHAVIOR, CHAIN, KEY, TARGET

SIZES, DATASETS = [10**power for power in range(1, 13)], 4096
ESTIMATORS = jo.estimators.sample_mean, jo.estimators.projected


def from_data(size: int) -> dict[str, float]:
    """Return what each route says of the error at 95% confidence, on one dataset."""
    counts = jo.sample_counts(jax.random.fold_in(KEY, len(str(size))), CHAIN, BEHAVIOR, size)
    known = CHAIN.discount, CHAIN.reward, CHAIN.initial
    model, ball = (
        jo.estimate(counts, *known),
        jo.robust.confidence_set(counts, *known, may_end=False),
    )
    ends = [jo.robust.evaluate(ball, TARGET, side=side).value for side in ("lower", "upper")]
    routes = {
        "plug-in": jo.bounds.plug_in_accuracy(counts, TARGET, *known),
        "certified": jo.bounds.certified_accuracy(counts, TARGET, *known, may_end=False),
        "simulation bound": jo.bounds.simulation_bound(
            jo.occupancy(model, TARGET), ball.radius, CHAIN.discount
        ),
        "robust interval": np.abs(np.array(ends) - jo.value(model, TARGET)).max(),
    }
    return {name: float(error) for name, error in routes.items()}


def run() -> None:
    result = jo.study(KEY, CHAIN, BEHAVIOR, TARGET, SIZES, DATASETS, estimator=ESTIMATORS)
    errors = result.error_quantile(0.95)
    rows = [
        {"episodes": size}
        | {
            x: jo.bounds.accuracy(CHAIN, BEHAVIOR, TARGET, size, 0.05, x)
            for x in ("paper", "tight")
        }
        | dict(zip(result.estimator, error, strict=True))
        | from_data(size)
        for size, error in zip(SIZES, errors, strict=True)
    ]
    panels = {
        "Theorem 1, from the true model": {
            "paper": "paper's constants",
            "tight": "tight constants",
        },
        "From one dataset alone": {
            "certified": "Theorem 1, certified",
            "plug-in": "Theorem 1, plug-in",
            "simulation bound": "simulation bound",
            "robust interval": "robust interval",
        },
    }
    real = dataclasses.replace(result, estimator=("real error", "real error, projected"))
    figure = output.new_figure(2)
    for axis, (title, labels) in zip(figure.axes, panels.items(), strict=True):
        bounds = {label: [row[name] for row in rows] for name, label in labels.items()}
        jo.plot.errors(real, bounds, axis=axis).set(title=title, ylim=(1e-7, 1e2))
    output.save("theorem_one", rows, figure)
