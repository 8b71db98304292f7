"""The families of problems. A comment names the part of the interval that a family tests.

Each new size, horizon or step limit costs a compilation, and so does a size with clusters. So do
episodes that are too short to fill their step limit, where there are many of them.
"""

from experiments.calibration.problems import Setting

TINY, THIN, FULL = ({"num_episodes": n} for n in (6, 40, 300))
LARGE = FULL | {"num_states": 60, "num_actions": 6}
PATH = {"num_episodes": 1, "step_limit": 300, "one_start": True}

NOISY = {"noise": 1}
REWARDS, RETURNS = {"stated": "reward_range"}, {"stated": "return_range"}
ENDS = {"discount": 1, "ending": 0.15}
SURVIVAL = ENDS | {"step_reward": 0, "end_reward": 1}
SURE = {"one_decision": True, "step_reward": 0, "end_reward": 1}
JACKPOT = {"step_reward": 0, "rare_reward": 1, "num_rare": 2}
CATASTROPHE = {"rare_reward": -20, "num_rare": 3}
CLINIC = SURVIVAL | {"logger": "uneven", "num_rare": 60, "shift": 0.2}
AVOIDS = {"harmful": 0.3, "shift": 0.3}
PITS = AVOIDS | {"rare_reward": -5}
SLIPS = PITS | {"slip": 0.02, "shift": 1}
ONE_STATE = {"one_start": True, "stay": 1}
ONE_ACTION = ONE_STATE | {"harmful": 1, "shift": 1}  # The logger and the target keep to one.
HANDFUL = ONE_ACTION | {"step_reward": 0, "ending": 0.2, "end_reward": 1, "rare_reward": -1}
USERS = {"noise": 0.5, "effect": 0.5}

# Each family has the options of its problems, and the sizes at which they are drawn.
SHARED = {
    # The nominal level; and on small logs, Student's quantile, leverage and pairs seen once.
    "plain": (NOISY, [TINY, THIN, FULL, LARGE]),
    "bounded": (REWARDS, [TINY, THIN]),
    "one_decision": (NOISY | {"one_decision": True}, [TINY, THIN]),
    "habit": (NOISY | {"logger": "habit"}, [THIN, FULL, LARGE]),
    "expert": ({"noise": 0.3, "logger": "expert"}, [TINY, THIN, FULL]),
    # The variance by step, where there is one cluster.
    "long_path": (NOISY, [PATH]),
    # The longer side of a skewed estimate.
    "right_skew": ({"noise": 2, "skew": 1.3}, [THIN, FULL]),
    "left_skew": ({"noise": 2, "skew": -1.3}, [THIN, FULL]),
    "right_skew_clusters": (USERS | {"num_clusters": 30, "effect": 2, "skew": 1}, [FULL]),
    "left_skew_clusters": (USERS | {"num_clusters": 30, "effect": 2, "skew": -1}, [FULL]),
    # Outcomes that a pair has not shown, and logs whose rewards are all 0 or all alike.
    "rare_reward": (JACKPOT, [THIN, FULL]),
    "rare_reward_stated": (JACKPOT | REWARDS, [THIN, FULL]),
    "rare_failure": (SURE | {"num_rare": 1}, [TINY, THIN]),
    "catastrophe": (CATASTROPHE, [THIN, FULL]),
    "catastrophe_stated": (CATASTROPHE | REWARDS, [THIN, FULL]),
    "one_catastrophe": (ONE_ACTION | ENDS | CATASTROPHE | REWARDS, [THIN]),
    # The trust in a handful of episodes, and the stretched range of their returns.
    "handful_pits": (SURVIVAL | {"step_reward": 0.1, "rare_reward": -1, "num_rare": 1.5}, [TINY]),
    "handful_stated": (HANDFUL | RETURNS | {"num_rare": 1.5}, [TINY]),
    # Actions that the log does not show, which matter to the gain.
    "slips": (SLIPS, [TINY, THIN]),
    "slips_stated": (SLIPS | REWARDS, [TINY, THIN]),
    "one_slip": (SLIPS | ONE_ACTION | REWARDS | {"slip": 0.003}, [THIN]),
    # Sums by cluster, their leverage and degrees of freedom, and pairs seen in one cluster.
    "few_clusters": (USERS | {"num_clusters": 5}, [FULL]),
    "many_clusters": (USERS | {"num_clusters": 50}, [FULL]),
    "sites": (USERS | {"by_start": True, "stay": 1, "step_reward": 0.2}, [FULL]),
    "one_site": (USERS | {"by_start": True, "one_start": True}, [FULL]),
    # Steps that do not show their outcome.
    "hidden_last": ({"noise": 0.3, "hide_last": True}, [TINY, THIN, FULL]),
    "horizon": (NOISY | {"horizon": 5, "discount": 1}, [THIN]),
    "horizon_strays": (PITS | REWARDS | {"horizon": 5, "stray": 0.2}, [THIN]),
    # Discount 1, and the loops that a fitted model has by accident.
    "terminating": (ENDS | NOISY, [TINY, THIN, FULL]),
    "loops": (SURVIVAL | {"ending": 0.25, "stay": 0.6, "num_rare": 3, "shift": 1}, [TINY, THIN]),
    # Pairs that are unseen by chance.
    "clinic": (CLINIC, [LARGE]),
    "clinic_stated": (CLINIC | RETURNS, [LARGE]),
    "on_policy": (CLINIC | {"shift": 0}, [LARGE]),
    # Pairs that are unseen because they are harmful.
    "avoids": (CLINIC | AVOIDS, [LARGE]),
    "strays": (CLINIC | AVOIDS | {"stray": 0.1}, [FULL, LARGE]),
    "strays_stated": (CLINIC | AVOIDS | RETURNS | {"stray": 0.1}, [FULL, LARGE]),
    "strays_far": (CLINIC | AVOIDS | RETURNS | {"stray": 0.4}, [LARGE]),
    "strays_slightly": (CLINIC | AVOIDS | {"stray": 0.03}, [LARGE]),
}  # fmt: skip
SETS = {
    "develop": SHARED | {
        "uneven": (NOISY | {"logger": "uneven", "stray": 0.3}, [THIN, FULL]),
        "skewed_decision": ({"noise": 2, "skew": 1, "one_decision": True}, [THIN]),
        "idle_clusters": (NOISY | {"num_clusters": 4}, [FULL]),
        "pits_stated": (PITS | REWARDS | {"stray": 0.2}, [THIN]),
    },
    "report": SHARED | {
        "far_sighted": (NOISY | {"discount": 0.98, "one_start": True}, [THIN, FULL]),
        "costs": (ENDS | {"step_reward": -1, "noise": 1, "skew": -1, "logger": "habit"}, [THIN]),
        "three_clusters": (USERS | {"num_clusters": 3, "hide_last": True}, [FULL]),
        "sticky_path": ({"noise": 1, "skew": 1, "stay": 0.6}, [PATH]),
        "cut_clinic": (CLINIC | {"hide_last": True, "logger": "habit"}, [LARGE]),
        "habit_strays": (CLINIC | AVOIDS | {"stray": 0.05, "logger": "habit"}, [LARGE]),
    },
}  # fmt: skip


def settings(which: str) -> list[Setting]:
    """Return the settings of "develop" or "report". Small logs are cheap, and get two seeds."""
    return [
        Setting(f"{which}/{family}/{_label(size)}/{seed}", family, **size, **options)
        for family, (options, sizes) in SETS[which].items()
        for size in sizes
        for seed in range(1 if size in (FULL, LARGE) else 2)
    ]


def _label(size: dict[str, int]) -> str:
    return "large" if size == LARGE else str(size["num_episodes"])
