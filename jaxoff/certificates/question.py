"""What is to be certified: a policy, a range of returns and a confidence, all checked."""

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.arrays import Array, ArrayLike, as_array, cast, namespace, pytree
from jaxoff.data.policy import as_probabilities, read_policy

SIGNS = np.array([1, -1], np.int8)  # The upper end is the lower end of the negated rewards.


@pytree
class Question:
    """Everything about a certificate that is fixed before the data.

    Attributes:
        policy: The target. Mass missing from a row may be worth anything in the range.
        discount: From 0 to 1, or NaN if traced inputs were invalid.
        limits: The range of the return from any step onward.
        rewards: The stated range of one reward, or an infinite one.
        returns: The stated range of returns, or an infinite one.
        risk: The chance of failure that is allowed.
        initial: The start law, if it is known. Missing mass may be worth anything too.
        num_pairs: The number of pairs to which the policy, as supplied, gives mass.
        horizon: The number of steps that count, if limited.
    """

    policy: Float[Array, "S A"]
    discount: Float[Array, ""]
    limits: Float[Array, " 2"]
    rewards: Float[Array, " 2"]
    returns: Float[Array, " 2"]
    risk: Float[Array, ""]
    initial: Float[Array, " S"] | None
    num_pairs: Float[Array, ""]
    horizon: int | None = jax.tree.static()

    @property
    def span(self) -> Float[Array, ""]:
        """The unit in which the kernels work."""
        span = self.limits[1] - self.limits[0]
        return namespace(span).where(span > 0, span, 1)

    @property
    def floors(self) -> Float[Array, " 2"]:
        """The least return, and the least negated return, in units of `span`."""
        return SIGNS * self.limits / self.span

    def interval(self, gaps: Float[Array, " 2"]) -> Float[Array, " 2"]:
        """Turn lower bounds on the value's distances from the two limits into an interval."""
        xp = namespace(self, gaps)
        inward = xp.clip(gaps - 8 * np.finfo(gaps.dtype).eps, 0, 1)
        # Narrowing the limits to this dtype may have moved them inwards.
        ends = self.limits * (1 + np.finfo(gaps.dtype).eps * (gaps.dtype != np.float64))
        ends = ends + SIGNS * inward * (self.limits[1] - self.limits[0])
        return xp.where(self.discount >= 0, ends, np.nan)


def ask(
    available: Bool[Array, "S A"],
    dtype: np.dtype,
    policy: ArrayLike,
    discount: ArrayLike,
    reward_range: ArrayLike,
    return_range: ArrayLike,
    confidence: ArrayLike,
    horizon: int | None,
    initial: ArrayLike = None,
    num_pairs: ArrayLike = None,
) -> Question:
    """Check the arguments that all certificates share."""
    horizon = checks.limit("horizon", horizon)
    policy, valid = _read_partial_policy(policy, available)
    confidence = checks.scalar("confidence", confidence, 0, 1, "()")
    valid &= confidence > 0
    used = (policy > 0).sum()
    num_pairs = used if num_pairs is None else checks.numeric("num_pairs", num_pairs, ())
    message = "num_pairs is {value}, fewer than the pairs to which the policy gives mass"
    valid &= checks.require(num_pairs >= used, message, num_pairs)
    if initial is not None:
        initial, start_valid = _read_partial_start(initial, len(available))
        valid &= start_valid
    discount = checks.discount_factor(discount, valid)
    limits, valid = return_limits(reward_range, return_range, discount, horizon)
    discount = namespace(valid, discount).where(valid, discount, np.nan)
    stated = [-SIGNS * np.inf if x is None else as_array(x) for x in (reward_range, return_range)]
    fields = policy, discount, limits, *stated, 1 - confidence, initial, num_pairs
    return Question(*[*jax.tree.map(lambda x: cast(x, dtype), fields), horizon])


def return_limits(
    reward_range: ArrayLike, return_range: ArrayLike, discount: Array, horizon: int | None
) -> tuple[Float[Array, " 2"], Bool[Array, ""]]:
    """Return the narrowest range of returns that the stated ranges imply, widened to hold 0."""
    xp = namespace(reward_range, return_range, discount)
    reach, valid = xp.full(2, np.inf), np.True_
    if return_range is not None:
        stated, valid = checks.number_range("return_range", return_range)
        reach = xp.maximum(-SIGNS * stated, 0)
    if reward_range is not None:
        stated, reward_valid = checks.number_range("reward_range", reward_range)
        each, valid = xp.maximum(-SIGNS * stated, 0), valid & reward_valid
        steps = xp.where(discount == 0, 1, _steps(discount, horizon))  # One step needs no rounding.
        reach = xp.minimum(reach, xp.where(each > 0, steps, 0) * each)
    return -SIGNS * reach, valid & checks.require(xp.isfinite(reach).all(), NO_RANGE)


NO_RANGE = (
    "a certificate needs return_range, the (low, high) of the return from any step onward, or "
    "reward_range with a discount below 1 or a horizon"
)


def _steps(discount: Float[Array, ""], horizon: int | None) -> Float[Array, ""]:
    """Return the sum of discount ** t over the steps that count, rounded up."""
    xp, eps = namespace(discount), np.finfo(discount.dtype).eps
    loss = 1 - discount * (1 + eps)
    safe = xp.where(loss > 0, xp.minimum(loss, 1 - eps), 0.5)
    if horizon is None:
        return xp.where(loss > 0, (1 + 4 * eps) / safe, np.inf)
    return xp.where(loss > 0, -xp.expm1(horizon * xp.log1p(-safe)) * (1 + 8 * eps) / safe, horizon)


def _read_partial_policy(
    policy: ArrayLike, available: Bool[Array, "S A"]
) -> tuple[Float[Array, "S A"], Bool[Array, ""]]:
    policy = checks.numeric("policy", policy, available.shape, available.shape[:1])
    if policy.ndim == 1:
        actions, valid = read_policy(policy, available, np.dtype(np.float64))
        return as_probabilities(
            actions, available.shape[1], np.dtype(np.float64)
        ) * available, valid
    policy = namespace(policy, available).where(available.any(axis=1)[:, None], policy, 0)
    policy, valid = _at_most_one("policy", policy)
    message = "policy uses action {1} in state {0}, where it is not available"
    return policy, valid & checks.require((policy == 0) | available, message)


def _read_partial_start(initial: ArrayLike, size: int) -> tuple[Float[Array, " S"], Array]:
    initial = checks.numeric("initial", initial, (size,), ())
    if initial.ndim:
        return _at_most_one("initial", initial)
    return checks.start_law(initial, size, np.dtype(np.float64))


def _at_most_one(name: str, x: Array) -> tuple[Float[Array, "... N"], Bool[Array, ""]]:
    """Check rows that may lack mass. One that sums to 1 but for rounding is rescaled to 1."""
    width, x = checks.float_dtype(x), cast(x, np.float64)
    valid, total = checks.non_negative(name, x), x.sum(axis=-1)
    whole = checks.near_one(total, width)
    message = checks.entry(name, total) + " sums to {value}, more than 1"
    valid &= checks.require(whole | (total < 1), message, total)
    return x / namespace(x).where(whole, total, 1)[..., None], valid
