"""Turns arrays, and trees of arrays, into labels."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.logs.features import row_codes
from jaxoff.logs.labels import Coded, beyond_precision, combine, encode
from jaxoff.runtime import ArrayLike

MAX_COMPONENTS = 4096


class Components(list):
    """Observations or actions as one array for each number, with their `names` if they have any."""

    names: list[str]


def _is_array(x: Any) -> bool:
    return isinstance(x, list)


def leaves_of(x: Any) -> list[np.ndarray]:
    """Return the arrays of a tree, in which a list is an array and not a branch."""
    if isinstance(x, Components):
        return x
    return [np.asanyarray(y) for y in jax.tree.leaves(x, is_leaf=_is_array)]


def components(name: str, x: Any, shape: tuple[int, ...]) -> Components:
    """Split a tree of arrays whose leading axes are `shape` into arrays of just that shape."""
    leaves = leaves_of(x)
    if not leaves or any(leaf.shape[: len(shape)] != shape for leaf in leaves):
        found = ", ".join(str(leaf.shape) for leaf in leaves) or "none"
        raise ValueError(f"{name} has shape {found}; expected one that starts with {shape}")
    if isinstance(x, Components):
        return x
    leaves = [checks.unmasked(name, leaf).reshape(*shape, -1) for leaf in leaves]
    if (width := sum(leaf.shape[-1] for leaf in leaves)) > MAX_COMPONENTS:
        raise ValueError(
            f"{name} holds {width:,} numbers for each step, and the limit is {MAX_COMPONENTS:,}; "
            "map them to discrete states first"
        )
    for leaf in leaves:
        if leaf.dtype.kind not in "biufU":
            raise TypeError(f"{name} must hold numbers or text, got dtype {leaf.dtype}")
    parts = Components(leaf[..., i] for leaf in leaves for i in range(leaf.shape[-1]))
    parts.names = _names(x, [leaf.shape[-1] for leaf in leaves])
    return parts


def _names(x: Any, widths: list[int]) -> list[str]:
    """Name the numbers of a dict or a record after their keys. Those of an array have no names."""
    paths = [path for path, _ in jax.tree.leaves_with_path(x, is_leaf=_is_array)]
    if not all(path and not isinstance(path[0], jax.tree_util.SequenceKey) for path in paths):
        return []
    keys = [jax.tree_util.keystr(path, simple=True, separator="_") for path in paths]
    return [
        key if width == 1 else f"{key}_{i}"
        for key, width in zip(keys, widths, strict=True)
        for i in range(width)
    ]


def is_ragged(x: Any) -> bool:
    """Tell whether observations come one by one, and not as a tree of arrays."""
    return isinstance(x, list) or getattr(x, "dtype", None) == np.dtype(object)


def at_ends(name: str, x: Any, ended: Bool[np.ndarray, " T *B"]) -> list[np.ndarray]:
    """Return the components of the observations where episodes ended.

    Gymnasium gives them one by one, with None for the other steps and environments.
    """
    if not is_ragged(x):
        return [part[ended] for part in components(name, x, ended.shape)]
    found = []
    for index in np.argwhere(ended).tolist():
        item = x
        for i in index:
            item = None if item is None or i >= len(item) else item[i]
        if item is None:
            raise ValueError(f"{name}{index} is missing, though an episode ends there")
        found.append(components(name, item, ()))
    return list(map(np.stack, zip(*found, strict=True)))


def coded(name: str, parts: list[np.ndarray]) -> Coded:
    """Give each step one label: a tuple, if it has several components."""
    for x in parts:
        if x.dtype.kind == "f":
            message = name + "[{at}] is {value}, which cannot serve as a label"
            checks.require(~(np.isnan(x) | beyond_precision(x)), message, x)
    return combine([encode(x.ravel()) for x in parts])


def observed(
    name: str, parts: list[np.ndarray], names: list[str]
) -> tuple[Coded, dict[str, np.ndarray] | None]:
    """Label observations. Measurements that seldom repeat are numbered, and returned by number."""
    parts = [x.ravel() for x in parts]
    fractional = any(x.dtype.kind == "f" and (x % 1 > 0).any() for x in parts)
    if fractional and all(x.dtype.kind in "biuf" for x in parts):
        for x in parts:
            checks.require(~np.isinf(x), name + "[{at}] is {value}", x)
        codes = row_codes(parts)
        if (size := codes.max() + 1) > max(100, len(codes) / 2):
            example = np.zeros(size, np.intp)
            example[codes] = np.arange(len(codes))
            names = names or [f"state_{i}" for i in range(len(parts))]
            return Coded(codes, range(size)), {
                k: x[example] for k, x in zip(names, parts, strict=True)
            }
    return coded(name, parts), None


def end_to_end(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    """Join arrays in the narrowest float type among them, in which 0.1 is still one label."""
    floats = [x.dtype for x in arrays if x.dtype.kind == "f"]
    dtype = min(floats, key=lambda x: x.itemsize) if floats else None
    return np.concatenate([x.ravel() for x in arrays], dtype=dtype)


def finite_numbers(name: str, x: ArrayLike, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
    """Read finite numbers of this shape, in float64."""
    numbers = checks.numeric(name, x, shape).astype(np.float64, copy=False)
    checks.finite(name, numbers)
    return numbers


def named_columns(state: Components, action: Components) -> dict[str, list[str]]:
    """Return the names of the parts, as `Log.columns` has them."""
    return {role: x.names for role, x in (("state", state), ("action", action)) if x.names}
