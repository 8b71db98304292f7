"""Checks and converts users' inputs: numbers, arrays, distributions and policies.

On concrete data, a failed check raises an error that names the entry. Compiled code cannot raise,
so on traced data a check returns a flag, which is False if it failed.
"""

import numbers

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxoff.runtime import Array, ArrayLike, as_array, cast, concrete, divide, kernel, namespace


def require(ok: ArrayLike, message: str, values: ArrayLike = None) -> Bool[Array, ""]:
    """Check that `ok` holds everywhere.

    `message` may use `{at}` for the first failing index, `{0}`, `{1}`... for its parts, and
    `{value}` for `values` there.
    """
    if not concrete(ok):
        return ok.all()
    ok = np.asarray(ok)
    if ok.all():
        return np.True_
    index = np.unravel_index(np.argmin(ok), ok.shape)
    value = None if values is None else np.asarray(without_tangent(values))[index]
    raise ValueError(message.format(*index, at=", ".join(map(str, index)), value=value))


def entry(name: str, x: Array) -> str:
    """Return how a `require` message refers to the failing entry of `x`."""
    return name + "[{at}]" if x.ndim else name


def without_tangent(x: Array) -> Array:
    """Stop gradients, leaving concrete data as it is."""
    return x if concrete(x) else jax.lax.stop_gradient(x)


def unmasked(name: str, x: ArrayLike) -> ArrayLike:
    """Refuse a masked array's missing values, under which lie arbitrary numbers."""
    if not isinstance(x, np.ma.MaskedArray):
        return x
    require(~np.ma.getmaskarray(x), entry(name, x) + " is missing")
    return x.data


def numeric(name: str, x: ArrayLike, *shapes: tuple[int, ...]) -> Array:
    """Convert to an array of real numbers that has one of `shapes`, if any are given."""
    x = unmasked(name, x)
    try:
        array = as_array(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if not jax.numpy.isdtype(array.dtype, ("bool", "integral", "real floating")):
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    if shapes and array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{name} has shape {array.shape}; expected {expected}")
    return array


def number(name: str, x: ArrayLike, low: float, high: float, ends: str = "[]") -> Array:
    """Check that numbers lie between `low` and `high`. Traced ones that do not become NaN.

    `ends` says in interval notation which ends are included, as in "[)".
    """
    x = cast(float(x) if isinstance(x, int) else numeric(name, x), np.float64)
    inside = (x >= low if ends[0] == "[" else x > low) & (x <= high if ends[1] == "]" else x < high)
    expected = f" is {{value}}; expected a number in {ends[0]}{low:g}, {high:g}{ends[1]}"
    require(inside, entry(name, x) + expected, x)
    return namespace(x).where(inside, x, np.nan)


def scalar(name: str, x: ArrayLike, low: float, high: float, ends: str = "[]") -> Array:
    """Check as `number` does, and require a single number."""
    return numeric(name, number(name, x, low, high, ends), ())


def confidence_level(x: ArrayLike) -> float:
    """Check a confidence level that must be concrete, and return it as a Python float."""
    if not concrete(x):
        raise TypeError("confidence cannot be traced here; make it a static argument")
    return float(scalar("confidence", x, 0, 1, "()"))


def number_range(
    name: str, x: ArrayLike, *, bounded: bool = True
) -> tuple[Float[Array, " 2"], Bool[Array, ""]]:
    """Read a (low, high) pair, whose ends may be infinite unless it must be `bounded`."""
    x = cast(numeric(name, x, (2,)), np.float64)
    valid = finite(name, x) if bounded else np.True_
    return x, valid & require(x[0] <= x[1], name + " must be (low, high), in that order")


def one_of(name: str, x: object, *choices: object) -> None:
    """Raise unless `x` is among the choices."""
    if x not in choices:
        raise ValueError(f"{name} is {x!r}; expected one of {', '.join(map(repr, choices))}")


def mask(name: str, x: ArrayLike, shape: tuple[int, ...]) -> Bool[Array, "..."]:
    """Convert to booleans. Zeros and ones are accepted; other numbers are not."""
    array = numeric(name, x, shape)
    if concrete(array):
        require((array == 0) | (array == 1), name + "[{at}] is {value}; expected a boolean", array)
    return array.astype(bool)


def whole_number(name: str, x: object, minimum: int) -> int:
    """Check a concrete integer, such as a size. A float like 1e6 is accepted if it is whole."""
    if not concrete(x):
        raise TypeError(f"{name} sets a shape, so it cannot be traced; make it a static argument")
    number = np.asarray(x).item() if np.ndim(x) == 0 else x  # type: ignore[arg-type]
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or float(number) % 1 != 0:
        raise ValueError(f"{name} must be a whole number, got {x!r}")
    if int(number) < minimum:  # type: ignore[call-overload]
        raise ValueError(f"{name} must be at least {minimum}, got {x!r}")
    return int(number)  # type: ignore[call-overload]


def limit(name: str, x: object) -> int | None:
    """Check a limit on the number of steps, such as a horizon. None means no limit."""
    return None if x is None else whole_number(name, x, 1)


def integers(name: str, x: ArrayLike, *shapes: tuple[int, ...]) -> Int[Array, "..."]:
    """Convert to an array of integers. Concrete floats are accepted if they are whole."""
    array = numeric(name, x, *shapes)
    if array.dtype.kind in "iu":
        return array
    if not concrete(array) or array.dtype == bool:
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}")
    whole = (np.abs(array) < 2**53) & (array == np.round(array))
    require(whole, entry(name, array) + " is {value}; expected an integer", array)
    return array.astype(np.int64)


def in_range(name: str, index: Int[Array, "..."], size: int) -> Bool[Array, ""]:
    """Check that indices lie in [0, size)."""
    message = f"{entry(name, index)} is {{value}}; expected an index from 0 to {size - 1}"
    return require((index >= 0) & (index < size), message, index)


def finite(name: str, x: Shaped[Array, "..."]) -> Bool[Array, ""]:
    """Check that nothing is NaN or infinite."""
    message = entry(name, x) + " is {value}; expected a finite number"
    return require(namespace(x).isfinite(x), message, x)


def non_negative(name: str, x: Float[Array, "..."]) -> Bool[Array, ""]:
    """Check that the probabilities `x` are finite and not negative."""
    message = entry(name, x) + " is {value}; a probability cannot be negative"
    return finite(name, x) & require(x >= 0, message, x)


def near_one(total: Float[Array, "..."], dtype: np.dtype) -> Bool[Array, "..."]:
    """Tell where a sum of probabilities equals 1, up to the rounding error of this dtype."""
    return abs(total - 1) <= (1e-6 if dtype.itemsize >= 8 else 1e-4)


def distributions(
    name: str, x: Array, dtype: np.dtype, used: ArrayLike = True, hint: str = ""
) -> tuple[Float[Array, "... N"], Bool[Array, ""]]:
    """Check that the `used` rows of `x` are distributions; return them, 0 elsewhere, and a flag.

    Concrete rows are rescaled to take out their rounding error, which a discount near 1 would
    magnify. Traced rows are not, so that their gradient is the plain partial derivative.
    """
    used = as_array(used)
    rows = cast(x if concrete(used) and used.all() else _keep(x, used), dtype)
    if concrete(rows):
        non_negative(name, rows)
        total = rows.sum(-1, dtype=np.float64)
    else:
        total = _sum_unless_negative(jax.lax.stop_gradient(rows))
    message = entry(name, total) + " sums to {value}, not 1" + hint
    valid = require(near_one(total, min(x.dtype, rows.dtype, key=_width)) | ~used, message, total)
    if concrete(rows) and (used & (abs(total - 1) > 16 * np.finfo(dtype).eps)).any():
        rows = divide(rows, total[..., None]).astype(dtype)
    return rows, valid


@kernel()
def _sum_unless_negative(rows: Float[Array, "... N"]) -> Float[Array, "..."]:
    """Sum each row, or give NaN if it has a negative entry.

    One reduction with two results takes a single pass, and XLA stores no intermediate array.
    """
    rows = jax.lax.optimization_barrier(rows)
    total, signs = jax.lax.reduce(
        (rows, rows >= 0),
        (np.zeros((), rows.dtype), np.True_),
        lambda a, b: (a[0] + b[0], a[1] & b[1]),
        [rows.ndim - 1],
    )
    return jax.numpy.where(signs, total, np.nan)


def _keep(x: Array, used: Bool[Array, "..."]) -> Array:
    return namespace(x, used).where(used[..., None], x, 0)


def _width(dtype: np.dtype) -> int:
    return dtype.itemsize if dtype.kind == "f" else 8


def float_dtype(*arrays: Array) -> np.dtype:
    """Return float32 if every floating input is that narrow, and float64 otherwise."""
    widths = [x.dtype.itemsize for x in arrays if jax.numpy.issubdtype(x.dtype, np.floating)]
    return np.dtype(np.float32 if max(widths, default=8) < 8 else np.float64)


def discount_factor(x: ArrayLike, valid: Bool[Array, ""]) -> Float[Array, ""]:
    """Check a discount. If it is invalid or `valid` is False, return NaN to flag the model."""
    discount = cast(numeric("discount", x, ()), np.float64)
    inside = (discount >= 0) & (discount <= 1)
    valid = valid & require(inside, "discount is {value}; expected a number from 0 to 1", discount)
    return namespace(valid, discount).where(valid, discount, np.nan)


def start_law(
    x: ArrayLike, num_states: int, dtype: np.dtype
) -> tuple[Float[Array, " S"], Bool[Array, ""]]:
    """Check `initial`, a state or a distribution, and return a distribution and a flag."""
    initial = numeric("initial", x, (num_states,), ())
    if initial.ndim:
        return distributions("initial", initial, dtype)
    state = integers("initial", initial)
    return cast(state == np.arange(num_states), dtype), in_range("initial", state, num_states)


def read_policy(
    policy: ArrayLike, available: Bool[Array, "S A"], dtype: np.dtype, name: str = "policy"
) -> tuple[Array, Bool[Array, ""]]:
    """Check a policy, and return it in the form that it came in, with a flag.

    Rows of terminal states are ignored: they come back as zeros.
    """
    policy = numeric(name, policy, available.shape, available.shape[:1])
    # Under a bare `vmap` or `grad`, dispatching each check alone takes milliseconds.
    check = _check_policy if concrete(policy, available) else _check_traced_policy
    return check(policy, available, np.dtype(dtype), name)


def _check_policy(
    policy: Array, available: Bool[Array, "S A"], dtype: np.dtype, name: str
) -> tuple[Array, Bool[Array, ""]]:
    live = available.any(axis=1)
    if policy.ndim == 2:
        policy, valid = distributions(name, policy, dtype, live)
        used = policy > 0
    else:
        policy = integers(name, namespace(policy, live).where(live, policy, 0 * policy))
        valid = in_range(name, policy, available.shape[1])
        policy = cast(policy.clip(0, available.shape[1] - 1), np.int32)
        used = as_probabilities(policy, available.shape[1], dtype) > 0
    message = name + " uses action {1} in state {0}, where it is not available"
    return policy, valid & require(~used | available | ~live[:, None], message)


_check_traced_policy = kernel("dtype", "name")(_check_policy)


def as_probabilities(policy: Array, num_actions: int, dtype: np.dtype) -> Float[Array, "S A"]:
    """Convert a policy of [S] actions or [S, A] probabilities to probabilities."""
    if policy.ndim == 1:
        policy = policy[:, None] == np.arange(num_actions)[None]
    return cast(policy, dtype)


def read_probabilities(
    policy: ArrayLike, available: Bool[Array, "S A"], dtype: np.dtype, name: str = "policy"
) -> tuple[Float[Array, "S A"], Bool[Array, ""]]:
    """Check a policy, and return it as probabilities that are 0 in terminal states."""
    policy, valid = read_policy(policy, available, dtype, name)
    return as_probabilities(policy, available.shape[1], dtype) * available, valid


def uniform(available: Bool[Array, "S A"]) -> Float[Array, "S A"]:
    """Return the policy that chooses uniformly among each state's available actions."""
    return divide(available, available.sum(axis=1, keepdims=True))
