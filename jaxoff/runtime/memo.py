"""Keeps what was last prepared for a model, so that a sweep pays for it once."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxoff.runtime.arrays import concrete
from jaxoff.runtime.kernels import local_devices
from jaxoff.runtime.tuning import tuning

T = TypeVar("T")


def remembering(function: Callable[..., T]) -> Callable[..., T]:
    """Reuse a function's last result if it is called with the same *owner* and equal arguments.

    The owner is the first argument. The result is dropped with it, and so must not refer to it.
    Callers may change their NumPy arrays in place, so the function is given copies, and each later
    call is compared with those. Traced calls are passed through.
    """
    last: weakref.WeakKeyDictionary[Any, tuple[Any, list[Any], T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def call(*args: Any) -> T:
        leaves, tree = jax.tree.flatten(args)
        if not concrete(leaves):
            return function(*args)
        leaves = [np.asarray(x) if isinstance(x, jax.Array) else x for x in leaves]
        owner, setting = args[0], (tree, jax.enable_x64.value, local_devices(), tuning())
        found = last.get(owner)
        if found and found[0] == setting and all(map(_unchanged, found[1], leaves)):
            return found[2]
        del found
        last.clear()
        copies = [np.array(x) if isinstance(x, np.ndarray) else x for x in leaves]
        result = function(*jax.tree.unflatten(tree, copies))
        if concrete(result):
            last[owner] = setting, [None if x is owner else x for x in copies], result
        return result

    return call


def _unchanged(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old.dtype == new.dtype and np.array_equal(old, new)
    # None stands for the owner.
    return old is None or (type(old) is type(new) and bool(old == new))
