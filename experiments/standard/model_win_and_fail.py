"""ModelWin and ModelFail: the model wins on one and fails on the other, and MAGIC follows."""

import jax
import numpy as np

import jaxoff as jo
from experiments import output
from jaxoff import importance

EPISODES, DATASETS = [8, 32, 128, 512], 512
WEIGHTED = [importance.per_decision, importance.weighted_per_decision, importance.doubly_robust]
WEIGHTED += [importance.weighted_doubly_robust, importance.magic]
METHODS = {f.__name__: jo.methods.importance_sampling(f) for f in WEIGHTED}
METHODS["model-based"] = jo.methods.model_based()


def run() -> None:
    win = np.array([[0.73, 0.27], [0.5, 0.5], [0.5, 0.5]])
    fail = np.tile([0.88, 0.12], (4, 1))
    domains = {
        "ModelWin": (jo.envs.model_win(), win, 20, None),
        "ModelFail": (jo.envs.model_fail(), fail, 2, [0, 0, 0, 1]),
    }
    figure, rows = output.new_figure(2), []
    for axis, name in zip(figure.axes, domains, strict=True):
        mdp, behavior, steps, labels = domains[name]
        result = jo.study(
            jax.random.key(0), mdp, behavior, behavior[:, ::-1], EPISODES, DATASETS,
            estimator=METHODS, estimate_reward=True, horizon=steps, step_limit=steps,
            observation=labels,
        )  # fmt: skip
        jo.plot.errors(result, confidence=None, axis=axis).set_title(name)
        rows += [{"domain": name} | row for row in result.rows()]
    output.save("model_win_and_fail", rows, figure)
