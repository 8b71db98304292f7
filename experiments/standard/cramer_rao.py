"""Mean squared error beside the Cramer-Rao bound, as the Graph domain's horizon grows."""

import jax
import numpy as np

import jaxoff as jo
from experiments import output
from jaxoff import importance

HORIZONS, EPISODES, DATASETS = [2, 4, 8, 16, 32, 64], 256, 512
WEIGHTED = [importance.per_decision, importance.doubly_robust, importance.marginalized]
METHODS = {f.__name__: jo.methods.importance_sampling(f) for f in WEIGHTED}
METHODS["model-based"] = jo.methods.model_based()
LOGGED = {"estimate_reward": True, "discount_stops": False}


def run() -> None:
    rows = []
    for horizon in HORIZONS:
        mdp = jo.envs.graph(horizon, slip=0.25, discount=1)
        problem = mdp, *(np.tile([p, 1 - p], (2 * horizon, 1)) for p in (0.5, 0.7))
        result = jo.study(
            jax.random.key(0), *problem, EPISODES, DATASETS, estimator=METHODS, **LOGGED
        )
        bound = float(jo.derivatives.asymptotic_variance(*problem, **LOGGED))
        errors = dict(zip(METHODS, (EPISODES * result.rmse**2).tolist(), strict=True))
        rows.append({"horizon": horizon, "Cramer-Rao bound": bound} | errors)
    figure = output.new_figure()
    (axis,) = figure.axes
    for name in list(rows[0])[1:]:
        style = ".-" if name in METHODS else "k--"
        axis.loglog(HORIZONS, [row[name] for row in rows], style, label=name)
    axis.set(xlabel="horizon", ylabel="episodes x mean squared error")
    axis.legend(fontsize="small")
    output.save("cramer_rao", rows, figure)
