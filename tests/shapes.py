"""Checks the jaxtyping annotations of jaxoff's functions whenever a test calls them.

`conftest.py` calls `install`, which puts `checked` on every function as its module is imported.
The rank, the kind of dtype and the named axes must agree across one call's arguments and result.
This differs from jaxtyping's own import hook in three ways:

- A call is checked after it returns, so bad input still meets the error that a user would see.
- An array may be JAX's or NumPy's, and a scalar counts as an array with no axes.
- A dataclass is checked when a function returns it, and not when JAX rebuilds it. Its fields may
  have extra leading axes, as they do after `vmap`.

With SHAPE_VIOLATIONS=FILE, violations are appended to that file and no test fails for them.
"""

import ast
import collections.abc
import dataclasses
import functools
import importlib.machinery
import inspect
import os
import re
import sys
import types
import typing

import jaxtyping
import numpy as np

_FORMULA = re.compile(r"(?<=\w)[+*](?=\w)")
_reported = set()


class ShapeViolation(BaseException):
    """An annotation is false. It is no `Exception`, so that the code under test cannot catch it."""


def checked(function):
    """Wrap a function so that its calls are checked, if its annotations describe any array."""
    hints = _in_order(function.__annotations__)
    tests = {name: test for name, hint in hints if (test := _test(hint, records=name == "return"))}
    if not tests:
        return function
    signature, seen = inspect.signature(function), set()

    @functools.wraps(function)
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        values = signature.bind(*args, **kwargs).arguments | {"return": result}
        values = {name: values[name] for name in tests if name in values}
        # Most calls repeat the shapes of an earlier one, and need no second check.
        if (key := _shapes(values)) not in seen:
            with jaxtyping.jaxtyped("context"):
                for name, value in values.items():
                    if not _passes(tests[name], value, signature, name):
                        _report(function, name, values)
            seen.add(key)
        return result

    return call


def _shapes(x):
    """Return a hashable summary of the shapes and dtypes in a value."""
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return x.dtype, x.shape
    if isinstance(x, dict):
        return tuple([(name, _shapes(part)) for name, part in x.items()])
    if isinstance(x, tuple | list):
        return type(x), len(x), *map(_shapes, x[:32])  # A longer one is a list of labels.
    return (type(x), _shapes(vars(x))) if dataclasses.is_dataclass(x) else type(x)


def _in_order(hints):
    """Put the hints with an axis such as "N+1" last, so that the others have given N its size."""
    return sorted(hints.items(), key=lambda item: bool(_FORMULA.search(str(item[1]))))


def _passes(test, value, signature, name):
    kind = name != "return" and signature.parameters[name].kind
    if kind is inspect.Parameter.VAR_KEYWORD:
        return all(map(test, value.values()))
    return all(map(test, value)) if kind is inspect.Parameter.VAR_POSITIONAL else test(value)


@functools.cache
def _array_test(hint, batched):
    axes = hint.dim_str if hint.index_variadic is not None or not batched else f"... {hint.dim_str}"
    expected = hint.dtype[typing.Any, axes]
    # Where nothing else gives N a size, "N+1" is just a name.
    as_names = hint.dtype[typing.Any, " ".join(map(_as_name, axes.split()))]

    def test(x):
        if isinstance(x, bool | int | float):
            # As in JAX, a Python integer may stand for a float.
            return isinstance(np.asarray(x), expected) or isinstance(np.float64(x), expected)
        try:
            return isinstance(x, expected)
        except jaxtyping.AnnotationError:
            return isinstance(x, as_names)

    return test


def _as_name(axis):
    return "axis_" + _FORMULA.sub("_", axis) if _FORMULA.search(axis) else axis


def _test(hint, *, records, batched=False):
    """Return a predicate for the arrays that a type hint describes, or None if it has none."""
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return _array_test(hint, batched)
    if isinstance(hint, type):
        return _record_test(hint) if records else None
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    parts = [_test(x, records=records, batched=batched) for x in options if x is not ...]
    if not any(parts):
        return None
    if origin in (typing.Union, types.UnionType):
        either = [part or _instance_test(x) for part, x in zip(parts, options, strict=True)]
        return lambda x: any(test(x) for test in either)
    if origin is tuple and ... not in options:
        return lambda xs: (
            isinstance(xs, collections.abc.Sized)
            and len(xs) == len(parts)
            and all(part(x) for part, x in zip(parts, xs, strict=True) if part)
        )
    if origin in (tuple, list, collections.abc.Sequence):
        return lambda xs: isinstance(xs, collections.abc.Iterable) and all(map(parts[0], xs))
    if origin in (dict, collections.abc.Mapping) and parts[1]:
        return lambda xs: (
            isinstance(xs, collections.abc.Mapping) and all(map(parts[1], xs.values()))
        )
    return None


def _instance_test(hint):
    """Return a predicate for a member of a union that describes no array."""
    cls = typing.get_origin(hint) or hint
    if cls is typing.Any or not isinstance(cls, type):
        return lambda x: True
    return lambda x: isinstance(x, cls)


@functools.cache
def _record_test(cls):
    """Return a predicate for the fields of a dataclass or named tuple, with axes of their own."""
    if not (dataclasses.is_dataclass(cls) or issubclass(cls, tuple)):
        return None
    hints = _in_order(inspect.get_annotations(cls))
    tests = {x: test for x, hint in hints if (test := _test(hint, records=True, batched=True))}

    def passes(record):
        with jaxtyping.jaxtyped("context"):
            return isinstance(record, cls) and all(t(getattr(record, x)) for x, t in tests.items())

    return passes if tests else None


def _described(x):
    if hasattr(x, "shape") and hasattr(x, "dtype"):
        return f"{x.dtype}{list(x.shape)}"
    if dataclasses.is_dataclass(x) or hasattr(x, "_asdict"):
        fields = x._asdict() if hasattr(x, "_asdict") else vars(x)
        return f"{type(x).__name__}({_listed(fields)})"
    if isinstance(x, tuple | list):
        return f"({', '.join(map(_described, x[:8]))})"
    return type(x).__name__


def _listed(values):
    return ", ".join(f"{name}={_described(x)}" for name, x in values.items())


def _report(function, name, values):
    code = function.__code__
    place = f"{code.co_filename}:{code.co_firstlineno}: {function.__qualname__}: {name}"
    message = f"{place} does not fit its annotation, in a call with {_listed(values)}"
    if not (path := os.environ.get("SHAPE_VIOLATIONS")):
        raise ShapeViolation(message)
    if (key := (place, len(getattr(values[name], "shape", ())))) not in _reported:
        _reported.add(key)
        with open(path, "a") as file:
            print(message, file=file)


class _Loader(importlib.machinery.SourceFileLoader):
    """Loads a module with `checked` as each function's first decorator, and caches no bytecode."""

    def get_code(self, fullname):
        tree = ast.parse(self.get_source(fullname), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.decorator_list.append(
                    ast.copy_location(ast.Name("__checked__", ast.Load()), node)
                )
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module.__checked__ = checked
        super().exec_module(module)


def install(package, exempt=()):
    """Check the modules of `package` imported from now on, except in the subpackages `exempt`."""

    def find_spec(name, path=None, target=None):
        top, _, rest = name.partition(".")
        if top != package or rest.partition(".")[0] in exempt:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec

    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
