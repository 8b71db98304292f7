"""The tests fail where a shape annotation is false."""

import importlib
import sys

import jax
import numpy as np
import pytest

from jaxoff.runtime import lookup
from tests import shapes

SOURCE = """
from jaxtyping import Float, Int
from jaxoff.runtime import Array, pytree

@pytree
class Table:
    edges: Float[Array, " S+1"]
    values: Float[Array, " S"]

def first(x: Float[Array, "S A"], y: Int[Array, " S"] | None = None) -> Float[Array, " S"]:
    return x[..., 0]

def wrong(x: Float[Array, "S A"]) -> tuple[Float[Array, " S"], int]:
    return x[0], 0

def table(edges, values) -> Table:
    return Table(edges, values)
"""
X = np.ones((3, 2))


@pytest.fixture
def example(tmp_path, monkeypatch):
    (tmp_path / "annotated.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("SHAPE_VIOLATIONS", raising=False)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    shapes.install("annotated")
    yield importlib.import_module("annotated")
    del sys.modules["annotated"]


def test_true_annotations_pass_on_any_array_and_on_batches(example):
    example.first(X, np.arange(3))
    jax.jit(jax.vmap(example.first))(X[None])
    example.table(np.ones((5, 4)), np.ones((5, 3)))


@pytest.mark.parametrize(
    ("name", "args", "culprit"),
    [
        ("first", (X[None],), "x"),
        ("first", (X.astype(int),), "x"),
        ("first", (X, np.arange(2)), "y"),
        ("wrong", (X,), "return"),
        ("table", (np.ones(3), np.ones(3)), "return"),
    ],
    ids=["rank", "dtype", "axes", "result", "fields"],
)
def test_a_false_annotation_fails(example, name, args, culprit):
    with pytest.raises(shapes.ShapeViolation, match=f"{name}: {culprit} does not fit"):
        getattr(example, name)(*args)


def test_the_package_is_checked(monkeypatch):
    monkeypatch.delenv("SHAPE_VIOLATIONS", raising=False)
    with pytest.raises(shapes.ShapeViolation):
        lookup(np.ones(2), np.ones(2, bool))


def test_violations_can_be_collected_in_a_file(example, tmp_path, monkeypatch):
    monkeypatch.setenv("SHAPE_VIOLATIONS", str(tmp_path / "found"))
    example.wrong(X)
    assert "x=float64[3, 2]" in (tmp_path / "found").read_text()
