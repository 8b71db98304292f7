"""The `study` subcommand, which builds a model and two policies from their names."""

import argparse
import re
from typing import Any

import jaxoff as jo
from jaxoff.cli.log_commands import ESTIMATORS, UNSEEN, protect_inputs

_SYNTHETIC = (
    "chain",
    "garnet",
    "gridworld",
    "riverswim",
    "graph",
    "figure_one",
    "model_win",
    "model_fail",
)
_SIZED = _SYNTHETIC[:5]
_POLICIES = (
    "uniform; optimal; expert (icu_sepsis only); optimal:0.2 or expert:0.2, which act uniformly "
    "one time in five; or a .npy file of [S, A] probabilities or [S] actions"
)
_POLICY_HELP = _POLICIES + " (default: %(default)s)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("--env", default="garnet", help=f"{', '.join(_SYNTHETIC)}, icu_sepsis, or a Gymnasium id "
        "such as FrozenLake8x8-v1 (default: %(default)s)")  # fmt: skip
    add(
        "--size",
        type=int,
        help="states of a chain, garnet or riverswim; side of a gridworld; steps of a graph",
    )
    add("--discount", type=float, nargs="+",
        help="from 0 to 1, or several to sweep over, of which an optimal policy takes the first "
        "(default: the environment's own)")  # fmt: skip
    add("--reward-noise", type=float, metavar="SCALE", help="standard deviation to add to rewards")
    add("--behavior", default=["uniform"], nargs="+", metavar="POLICY",
        help=_POLICIES + "; or several to sweep over (default: uniform)")  # fmt: skip
    add("--target", default="optimal:0.2", metavar="POLICY", help=_POLICY_HELP)
    add("--num-episodes", type=float, nargs="+", default=[1000], metavar="N",
        help="episodes per dataset, such as 100 1e6 (default: 1000)")  # fmt: skip
    add("--num-datasets", type=float, default=1024, metavar="D", help="(default: %(default)s)")
    add("--estimator", nargs="+", default=["sample_mean"], choices=ESTIMATORS, metavar="NAME",
        help=f"one or more of {', '.join(ESTIMATORS)} (default: sample_mean)")  # fmt: skip
    add("--unseen", **UNSEEN)
    add("--estimate-reward", action="store_true", help="do not take the mean rewards as known")
    add("--estimate-initial", action="store_true", help="do not take the start law as known")
    add("--horizon", type=int, help="count only this many steps towards the value")
    add("--step-limit", type=int, help="cut sampled episodes off after this many steps")
    add("--no-discount-stops", dest="discount_stops", action="store_false",
        help="run episodes to their end or the step limit, as in a real log")  # fmt: skip
    add("--observation", type=int, nargs="+", metavar="LABEL",
        help="a label for each state, which is all that estimators and the target see")  # fmt: skip
    add("--memory", type=float, default=2**30, metavar="BYTES", help="budget (default: 1 GiB)")
    add(
        "--output",
        metavar="FILE",
        help="keep results in this file as they come, and resume from it",
    )
    add("--seed", type=int, default=0, help="of the datasets (default: %(default)s)")


def run(args: argparse.Namespace) -> "jo.Study":
    """Run the study."""
    if args.output:
        arrays = (x for x in (*args.behavior, args.target) if x.lower().endswith(".npy"))
        protect_inputs("--output", args.output, *arrays)
    import jax

    with jax.enable_x64():
        mdp = _environment(args.env, args.size, args.discount and args.discount[0])
        behaviors = {name: _policy(name, mdp, args.env) for name in args.behavior}
        target = _policy(args.target, mdp, args.env)
        mdp = mdp if args.reward_noise is None else jo.envs.noisy(mdp, args.reward_noise)
        key = jax.random.key(args.seed)
    estimators = [getattr(jo.estimators, name) for name in args.estimator]
    names = ("unseen", "estimate_reward", "estimate_initial", "horizon", "step_limit", "memory")
    options = {
        name: getattr(args, name) for name in (*names, "discount_stops", "observation", "output")
    }
    options["discount"] = args.discount if len(args.discount or ()) > 1 else None
    behavior = behaviors if len(behaviors) > 1 else behaviors[args.behavior[0]]
    sizes = _one_or_list(args.num_episodes), args.num_datasets
    return jo.study(
        key, mdp, behavior, target, *sizes, estimator=_one_or_list(estimators), **options
    )


def _one_or_list(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _environment(name: str, size: int | None, discount: float | None) -> "jo.MDP":
    options = {} if discount is None else {"discount": discount}
    builtin = name.lower().replace("-", "_")
    if size is not None and builtin not in _SIZED:
        raise ValueError(f"--size does not apply to {name}")
    if builtin in (*_SYNTHETIC, "icu_sepsis"):
        arguments = ([0] if builtin == "garnet" else []) + ([] if size is None else [size])
        return getattr(jo.envs, builtin)(*arguments, **options)
    if "-v" not in name or ":" in name:
        raise ValueError(
            f"--env {name} is not one of {', '.join(_SYNTHETIC)} and icu_sepsis, nor a Gymnasium "
            "id with its version, such as Taxi-v4"
        )
    return jo.envs.from_gymnasium(name, **options)


def _policy(text: str, mdp: "jo.MDP", env: str) -> Any:
    import numpy as np

    from jaxoff.data.checks import uniform

    if text.lower().endswith(".npy"):
        try:
            return np.load(text, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{text} is not an array of numbers saved by numpy.save") from error
    name, _, share = text.lower().partition(":")
    if name == "uniform":
        policy = uniform(mdp.available)
    elif name == "optimal":
        solution = jo.solve(mdp)
        if not solution.converged:
            raise ValueError(f"{env} has no optimal policy at discount {mdp.discount:g}")
        policy = np.eye(mdp.num_actions)[np.asarray(solution.policy)]
    elif name == "expert" and env.lower().replace("-", "_") == "icu_sepsis":
        policy = jo.envs.icu_sepsis_expert()
    else:
        raise ValueError(f"{text!r} is not a policy; expected {_POLICIES}")
    noise = float(share or 0) if re.fullmatch(r"(\d+\.?\d*|\.\d+)?", share) else -1
    if not 0 <= noise <= 1:
        raise ValueError(f"the share in {text!r} must be a number from 0 to 1")
    return (1 - noise) * policy + noise * uniform(mdp.available)
