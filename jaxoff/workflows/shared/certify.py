"""The certificate of a real log: which parts apply, and what to tell the user."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxoff.certificates import parts
from jaxoff.certificates.api import CLUSTERED, OTHER_STARTS
from jaxoff.certificates.betting_bound import refuted
from jaxoff.certificates.question import NO_RANGE, Place, Question, ask, episodes_in_range
from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.intervals.problem import Settings
from jaxoff.logs.log import Log
from jaxoff.runtime import ArrayLike, workflow_settings

_TELLING_CUTS = 10  # So many episodes in a row do not by chance begin where the last one ended.
_MEAN_REWARDS = (
    "given rewards need reward_range with a discount below 1 or a horizon, as their sums need not "
    "stay in return_range"
)
_ONE_PATH = (
    "the episodes may be pieces of one long path, whose first states are not draws from a start "
    "law; give initial, and set independent to false"
)
_NO_ONE_BEHAVIOR = "the logged behavior's value is proved only for independent episodes"
_CONTRADICTION = (
    "its parts contradict each other. That is rare unless an assumption fails; check the logging "
    "probabilities, the stated range, and that the state is Markov"
)
_REFUTED = (
    "The certified interval does not use the logging probabilities: some actions are in the log "
    "more often than they allow. Either they are wrong, or episodes were dropped for their "
    "actions. Dropping episodes for any action but their first voids the certificate."
)


class Certificate(NamedTuple):
    """A certified interval or None, notes for the report, and the interval of each part."""

    interval: tuple[float, float] | None
    notes: tuple[str, ...]
    parts: dict[str, tuple[float, float]]


def certify(
    episodes: Episodes,
    counts: Counts,
    policy: ArrayLike,
    settings: Settings,
    *,
    num_pairs: int,
    baseline: ArrayLike = None,
    confidence: float = 0.95,
    independent: bool = True,
    in_order: bool = False,
    seed: int = 0,
    place: Place | None = None,
) -> Certificate:
    """Certify a policy's value from a log, in float64. Data outside a stated range raises.

    Args:
        episodes: The log.
        counts: Its counts.
        policy: [S, A] probabilities as supplied. Mass that a row lacks may be worth anything, so
            the interval covers every fixed way of acting there, the logger's own included.
        settings: Those of the analysis, with None for a range that is not stated. Sums of given
            mean rewards can leave the range of the real returns, which is then set aside.
        num_pairs: The pairs to which the policy as supplied gives mass, in the log or not. Its
            states may have been listed from the log. With a baseline, the larger such number.
        baseline: Certify the policy's value less that of this other policy, or with "logged" less
            that of the logged behavior.
        confidence: The least chance that the interval holds the value.
        independent: False if the logger adapts to outcomes, if the number of episodes depends on
            them, or for pieces of one long path, which also need `initial`.
        in_order: The log lists its steps as they happened. Independence is then not assumed.
        seed: Deals the batches, with the log's content. It must be chosen before any result.
        place: Names a step, given its index, in error messages.
    """
    lacking = NO_RANGE if settings.reward is None else _MEAN_REWARDS
    if settings.reward is not None:
        settings = dataclasses.replace(settings, return_range=None)
    if settings.reward_range is None and settings.return_range is None:
        return _refused(lacking)
    episodes = jax.tree.map(_in_float64, episodes)
    if independent and not in_order and single_transitions(episodes):
        # Outcomes decide whether rows look like this, so only what any log pays for may be used.
        independent, confidence = False, 1 - parts.LEAST_PAIRWISE_SHARE * (1 - confidence)
    independent, gain = independent and not in_order, isinstance(baseline, str)
    policies = [policy] if baseline is None or gain else [policy, baseline]
    questions = _questions(episodes, policies, settings, confidence, num_pairs)
    episodes_in_range(episodes, questions[0], place)
    obstacle = lacking if _unbounded(settings) else _obstacle(episodes, settings, independent, gain)
    if obstacle:
        return _refused(obstacle, baseline)
    with workflow_settings():
        if in_order:
            found = parts.ordered_parts(episodes, questions, parts.Effort())[0]
        elif gain or (independent and episodes.num_episodes > 1):
            found = _independent_parts(episodes, questions, gain, seed)
        else:
            found = parts.pairwise_part(counts, questions, parts.Effort())
        void = "betting" in found and _is_void(episodes, questions)
    found = {name: np.asarray(x) for name, x in found.items() if not (void and name == "betting")}
    lower, upper = map(float, parts.intersect(found, np.True_))
    named = {name: (float(ends[0]), float(ends[1])) for name, ends in found.items()}
    if not lower <= upper:
        return _refused(_CONTRADICTION, baseline)._replace(parts=named)
    notes = (*_notes(questions[0], named, upper - lower, in_order), *[_REFUTED] * void)
    return Certificate((lower, upper), notes if baseline is None else (), named)


def check_ranges(episodes: Episodes, settings: Settings, place: Place) -> None:
    """Refuse data outside a stated range, as `certify` does, but without a policy."""
    if settings.reward_range is not None or settings.return_range is not None:
        nothing = np.zeros(episodes.available.shape)
        episodes_in_range(episodes, _question(episodes, nothing, settings, 0.5, 0), place)


def check_order(log: Log) -> None:
    """Refuse a log that is said to be in time order, but shows that it is not."""
    x, origin = log.episodes, log.origin
    heads = x.boundaries[:-1][(x.lengths > 0) & (x.initial_state < 0) & (x.boundaries[:-1] > 0)]
    if origin and origin.rows is not None and (np.diff(origin.rows) <= 0).any():
        reason = "its episodes overlap, or its rows had to be sorted or repeated"
    elif origin and origin.rewinds:
        reason = "its time column runs backwards"
    elif single_transitions(x) and _mostly_unchained(x, heads):
        reason = "most of its transitions do not begin where the one before ended"
    else:
        return
    raise ValueError(
        f"in_order is set, but this log is not in time order: {reason}. Leave in_order out, and if "
        "the logger adapted, set independent to false"
    )


def _mostly_unchained(x: Episodes, heads: np.ndarray) -> bool:
    heads = heads[~x.terminated[heads - 1] & (x.next_state[heads - 1] >= 0)]
    return bool(2 * np.count_nonzero(x.next_state[heads - 1] != x.state[heads]) > len(heads))


def single_transitions(episodes: Episodes) -> bool:
    """Tell whether the log's "episodes" are the rows of a replay buffer, which are dependent."""
    return bool((episodes.lengths <= 1).all() and (episodes.initial_state < 0).any())


def _unbounded(settings: Settings) -> bool:
    return settings.return_range is None and settings.discount == 1 and settings.horizon is None


def _question(
    episodes: Episodes, policy: ArrayLike, settings: Settings, confidence: float, num_pairs: int
) -> Question:
    # Rewards are checked even if they bound no return.
    horizon = 1 if _unbounded(settings) else settings.horizon
    return ask(
        episodes.available, np.dtype(float), policy, settings.discount, settings.reward_range,
        settings.return_range, confidence, horizon, settings.initial, num_pairs,
    )  # fmt: skip


def _questions(
    episodes: Episodes, policies: list, settings: Settings, confidence: float, num_pairs: int
) -> parts.Questions:
    """Ask about one policy or two, whose states may have been listed from the log."""
    charged = np.asarray(parts.pairs_charged(num_pairs, layers=2 * len(policies) - 1))
    asked = (_question(episodes, x, settings, confidence, num_pairs) for x in policies)
    return tuple(dataclasses.replace(x, num_pairs=charged) for x in asked)


def _obstacle(episodes: Episodes, settings: Settings, independent: bool, gain: bool) -> str | None:
    """Say why the proofs do not cover this log, or this gain over its behavior."""
    if episodes.cluster is not None:
        return CLUSTERED
    if (independent or settings.initial is None) and one_path(episodes, independent):
        return _ONE_PATH
    if gain and not independent:
        return _NO_ONE_BEHAVIOR
    return OTHER_STARTS if gain and settings.initial is not None else None


def _refused(reason: str, baseline: ArrayLike = None) -> Certificate:
    what = "interval" if baseline is None else "difference"
    return Certificate(None, (f"No certified {what}: {reason}.",), {})


def one_path(episodes: Episodes, independent: bool) -> bool:
    """Tell whether the episodes' first states may be just where a long path was cut."""
    starts, last = episodes.initial_state, episodes.boundaries[1:][episodes.lengths > 0] - 1
    if len(np.unique(starts[starts >= 0])) < 2:
        return False
    if not independent and not (episodes.terminated | episodes.stopped)[last].any():
        return True
    cut = last[:-1][~episodes.terminated[last[:-1]] & (episodes.next_state[last[:-1]] >= 0)]
    return len(cut) >= _TELLING_CUTS and bool(
        (episodes.next_state[cut] == episodes.state[cut + 1]).all()
    )


def _in_float64(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, np.float64 if x.dtype.kind == "f" else None)


def _independent_parts(
    episodes: Episodes, questions: parts.Questions, gain: bool, seed: int
) -> parts.Parts:
    key = jax.random.key(checks.whole_number("seed", seed, 0))
    # Returns tell the value from the log's own starts, which a given start law need not match.
    bets = episodes.behavior_probability is not None and questions[0].initial is None
    run = parts.gain_parts if gain else parts.all_parts
    return run(key, episodes, questions, bets, False, parts.Effort())[0]


def _is_void(episodes: Episodes, questions: parts.Questions) -> bool:
    """Tell whether the log refutes its probabilities, so that betting gained nothing."""
    return episodes.capacity > 0 and any(refuted(episodes, x.policy) for x in questions)


def _notes(question: Question, names: dict, width: float, in_order: bool) -> tuple[str, ...]:
    low, high = question.limits + 0.0  # Adding 0 drops the sign of -0.
    length = f" of up to {question.horizon} steps" if question.horizon else ""
    assumed = [
        "the process is Markov in the logged state",
        "no row was dropped for its outcome or for what followed it",
        "the policy was fixed before the data",
        *["each episode's start is a fresh draw"] * (question.initial is None),
        *["no episode was dropped for its actions"] * ("betting" in names),
        *["the logging probabilities are right to their last digit"] * ("betting" in names),
        f"every return{length} from any step lies in [{low:.6g}, {high:.6g}]",
    ]
    notes = [f"The certified interval assumes that {', '.join(assumed[:-1])}, and {assumed[-1]}."]
    if in_order:
        notes.append(
            "It also assumes that each episode ended before the next one in the log began."
        )
    elif len(names) > 1:
        notes.append(
            "It also assumes a fixed number of independent episodes. If the logger adapted, or "
            "outcomes decided when logging stopped, set in_order, or independent to false."
        )
    if width >= 0.99 * (high - low) > 0:
        notes.append("It tells nothing here: the pairs that the policy uses have too little data.")
    return tuple(notes)
