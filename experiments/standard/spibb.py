"""SPIBB's random-MDP benchmark: mean and 1% CVaR of the performance, on 10,000 new models."""

import jax

import jaxoff as jo
from experiments import output

EPISODES, MODELS = [10, 20, 50, 100, 200, 500, 1000, 2000], 10_000
METHODS = {
    "basic RL": jo.methods.optimal(),
    "Pi_b-SPIBB": jo.methods.baseline_bootstrapping(10),
    "Pi_<=b-SPIBB": jo.methods.baseline_bootstrapping(10, at_most=True),
    "Soft-SPIBB": jo.methods.soft_baseline_bootstrapping(1),
}


def study(num_models: int = MODELS, methods: dict = METHODS) -> jo.Study:
    return jo.study(
        jax.random.key(0), jo.envs.random_goal, num_episodes=EPISODES, num_datasets=num_models,
        estimator=methods, unseen="terminate", discount_stops=False, step_limit=50,
    )  # fmt: skip


def run() -> None:
    result, figure = study(), output.new_figure(2)
    jo.plot.performance(result, axis=figure.axes[0])
    jo.plot.performance(result, 0.01, axis=figure.axes[1])
    rows, cvar, stderr = result.rows(), result.cvar(0.01), result.cvar_stderr(0.01)
    rows = [x | {"cvar": cvar.item(i), "cvar_stderr": stderr.item(i)} for i, x in enumerate(rows)]
    output.save("spibb", rows, figure)
