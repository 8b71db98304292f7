"""The certificate of a real log: which parts apply, and what to tell the user."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxoff.certificates import parts
from jaxoff.certificates.api import CLUSTERED
from jaxoff.certificates.betting_bound import refuted
from jaxoff.certificates.question import NO_RANGE, Place, Question, ask, episodes_in_range
from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.data.episodes import Episodes
from jaxoff.intervals.problem import Settings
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
    confidence: float = 0.95,
    independent: bool = True,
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
            states may have been listed from the log.
        confidence: The least chance that the interval holds the value.
        independent: False if the logger adapts to outcomes, if the number of episodes depends on
            them, or for pieces of one long path, which also need `initial`.
        seed: Draws the pilot, with the log's content. It must be chosen before seeing any result.
        place: Names a step, given its index, in error messages.
    """
    lacking = NO_RANGE if settings.reward is None else _MEAN_REWARDS
    if settings.reward is not None:
        settings = dataclasses.replace(settings, return_range=None)
    if settings.reward_range is None and settings.return_range is None:
        return _refused(lacking)
    episodes = jax.tree.map(_in_float64, episodes)
    question = _question(episodes, policy, settings, confidence, num_pairs)
    question = dataclasses.replace(question, num_pairs=np.asarray(parts.pairs_charged(num_pairs)))
    episodes_in_range(episodes, question, place)
    if _unbounded(settings):
        return _refused(lacking)
    if episodes.cluster is not None:
        return _refused(CLUSTERED)
    if (independent or settings.initial is None) and one_path(episodes, independent):
        return _refused(_ONE_PATH)
    with workflow_settings():
        found = _parts(episodes, counts, question, independent, seed)
        void = "betting" in found and _is_void(episodes, question, found["betting"])
    found = {name: ends for name, ends in found.items() if not (void and name == "betting")}
    lower, upper = map(float, parts.intersect(found, np.True_))
    named = {name: (float(ends[0]), float(ends[1])) for name, ends in found.items()}
    if not lower <= upper:
        return _refused(_CONTRADICTION)._replace(parts=named)
    notes = _notes(question, named, upper - lower)
    return Certificate((lower, upper), (*notes, *[_REFUTED] * void), named)


def check_ranges(episodes: Episodes, settings: Settings, place: Place) -> None:
    """Refuse data outside a stated range, as `certify` does, but without a policy."""
    if settings.reward_range is not None or settings.return_range is not None:
        nothing = np.zeros(episodes.available.shape)
        episodes_in_range(episodes, _question(episodes, nothing, settings, 0.5, 0), place)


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


def _refused(reason: str) -> Certificate:
    return Certificate(None, (f"No certified interval: {reason}.",), {})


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


def _parts(
    episodes: Episodes, counts: Counts, question: Question, independent: bool, seed: int
) -> dict[str, np.ndarray]:
    if not independent or episodes.num_episodes < 2:
        return jax.device_get(parts.pairwise_part(counts, question, parts.MAX_ITERATIONS))
    key = jax.random.key(checks.whole_number("seed", seed, 0))
    # Returns tell the value from the log's own starts, which a given start law need not match.
    bets = episodes.behavior_probability is not None and question.initial is None
    return jax.device_get(parts.all_parts(key, episodes, question, bets, discount_stops=False)[0])


def _is_void(episodes: Episodes, question: Question, ends: np.ndarray) -> bool:
    """Tell whether betting gave the whole range because the log refutes its probabilities."""
    whole = episodes.capacity > 0 and (ends == question.limits).all()
    return bool(whole and refuted(episodes, question.policy))


def _notes(question: Question, names: dict, width: float) -> tuple[str, ...]:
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
    if len(names) > 1:
        notes.append(
            "It also assumes a fixed number of independent episodes. If the logger adapted, or "
            "outcomes decided when logging stopped, set independent to false."
        )
    if width >= 0.99 * (high - low) > 0:
        notes.append("It tells nothing here: the pairs that the policy uses have too little data.")
    return tuple(notes)
