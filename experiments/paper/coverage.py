"""Uniform coverage (beta = 0) against partial coverage, on chains whose far end is rarely seen."""

import numpy as np

import jaxoff as jo
from experiments import output
from experiments.paper.reference import KEY

LENGTHS, EPSILON = (5, 10, 20), 0.1
SIZES = [2**power for power in range(1, 11)]


def run() -> None:
    figure, rows = output.new_figure(2), []
    (required, real) = figure.axes
    for index, length in enumerate(LENGTHS):
        mdp, policy = jo.envs.chain(length), np.tile([0.8, 0.2], (length, 1))
        named = {f"{length} states": jo.estimators.sample_mean}
        result = jo.study(KEY, mdp, policy, policy, SIZES, 1024, estimator=named)
        jo.plot.errors(result, axis=real)
        errors = result.error_quantile(0.95)[:, 0]
        enough = next(size for size, error in zip(SIZES, errors, strict=True) if error <= EPSILON)
        for constants, style in [("paper", "--"), ("tight", "-")]:
            found = jo.bounds.requirement(mdp, policy, policy, EPSILON, constants=constants)
            label = f"{length} states" if constants == "tight" else None
            required.semilogy(found.betas, found.by_beta, f"C{index}{style}", label=label)
            required.plot(found.beta, found.episodes, f"C{index}o")
            rows.append(
                {
                    "states": length,
                    "constants": constants,
                    "uniform": found.by_beta[0],
                    "best": found.episodes,
                    "best_beta": found.beta,
                    "needed_pairs": int(found.needed.sum()),
                    "enough_in_simulation": enough,
                }
            )
    title = "Theorem 1: paper (dashed), tight (solid)"
    required.set(xlabel="beta", ylabel=f"episodes for an error of {EPSILON}", title=title)
    real.axhline(EPSILON, color="k", linestyle=":")
    real.set_title("The real error")
    required.legend()
    output.save("coverage", rows, figure)
