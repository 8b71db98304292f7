"""The Graph domain: each estimator's relative mean squared error, with slips and noisy rewards."""

import jax
import numpy as np

import jaxoff as jo
from experiments import output
from jaxoff import importance

LENGTH, EPISODES, DATASETS = 10, 256, 512
WEIGHTED = [importance.vanilla, importance.per_decision, importance.self_normalized]
WEIGHTED += [importance.weighted_per_decision, importance.doubly_robust]
WEIGHTED += [importance.weighted_doubly_robust, importance.magic, importance.marginalized]
METHODS = {f.__name__: jo.methods.importance_sampling(f) for f in WEIGHTED}
METHODS["model-based"] = jo.methods.model_based()


def run() -> None:
    mdp = jo.envs.noisy(jo.envs.graph(LENGTH, slip=0.25), 1.0)
    policy = {p: np.tile([p, 1 - p], (2 * LENGTH, 1)) for p in (0.2, 0.4, 0.6, 0.8)}
    result = jo.study(
        jax.random.key(0), mdp, policy, policy[0.8], EPISODES, DATASETS,
        estimator=METHODS, estimate_reward=True, discount_stops=False,
    )  # fmt: skip
    table = (result.rmse / result.truth[:, None]) ** 2
    figure = output.new_figure()
    (axis,) = figure.axes
    axis.imshow(np.log(table.T), cmap="Reds", aspect="auto", alpha=0.7)
    for (column, row), error in np.ndenumerate(table):
        axis.text(column, row, f"{error:.2g}", ha="center", va="center")
    axis.set_xticks(range(len(policy)), result.behaviors)
    axis.set_yticks(range(len(METHODS)), METHODS)
    axis.set(xlabel="behavior's chance of action 0", title="Relative MSE, target 0.8")
    axis.grid(False)
    rows = [row | {"relative_mse": table.item(i)} for i, row in enumerate(result.rows())]
    output.save("graph_table", rows, figure)
