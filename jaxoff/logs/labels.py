"""Decides when two labels name the same thing, and gives labels their indices.

Labels are equal if they are written alike, whatever their types: 3 is "3", and neither is "03".
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxoff.data import checks
from jaxoff.runtime.distinct import distinct, take

Label: TypeAlias = Any
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,38})(\.0)?")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,38})(\.[0-9]+)?(e[+-][0-9]+)?")
_JOINT = re.compile(r"(?<=[^\W\d_])[-_ ]+(?=[^\W\d_])")  # Between letters: 1-2 is not 12.
_BOOLEANS = ("False", "false", "FALSE", "0"), ("True", "true", "TRUE", "1")
MAX_COMPONENTS = 4096


class Coded(NamedTuple):
    """A column as indices into its distinct labels; -1 is a missing value."""

    codes: Int[np.ndarray, " T"]
    labels: Sequence[Label]


def plain(label: Label) -> Label:
    """Return a label as hashable Python data."""
    if isinstance(label, str | int):
        return label.item() if isinstance(label, np.generic) else label
    if isinstance(label, np.floating):
        return float(str(label))  # Widening float32's 0.1 would give 0.10000000149.
    if isinstance(label, dict):
        label = list(label.values())
    if hasattr(label, "tolist"):
        label = label.tolist()
    return tuple(map(plain, label)) if isinstance(label, list | tuple) else label


def spelling(label: Label) -> Label:
    """Return the text by which a label is known."""
    if isinstance(label, tuple):
        return tuple(map(spelling, label))
    return unicodedata.normalize("NFC", str(label))


def loosely(label: Label) -> str:
    """Return a label's text without the small differences that typing mistakes make."""
    return _JOINT.sub("", unicodedata.normalize("NFKC", str(label)).casefold().strip(" ."))


def match(known: Sequence[Label], labels: Sequence[Label]) -> Int[np.ndarray, " L"]:
    """Return the position of each label among the known ones, or -1."""
    if not _integers(known, labels):
        labels = list(map(spelling, _respelled(known, list(map(plain, labels)))))
        known = list(map(spelling, known))
    position = {label: index for index, label in enumerate(known)}
    return np.array([position.get(label, -1) for label in labels], np.int32)


def _integers(*groups: Sequence[Label]) -> bool:
    return all(set(map(type, group)) <= {int} for group in groups)


def _respelled(known: Sequence[Label], labels: Sequence[Label]) -> list[Label]:
    """Replace labels by known ones that differ only in format: 3 and 3.0, or True and TRUE.

    A side that has both spellings means two things by them, as with the diagnoses 250 and 250.0.
    """
    widths = {len(label) if isinstance(label, tuple) else 0 for label in (*known, *labels)}
    if known and labels and len(widths) == 1 and widths != {0}:
        parts = map(_respelled, zip(*known, strict=True), zip(*labels, strict=True))
        return list(zip(*parts, strict=True))
    spelled = list(map(spelling, labels))
    theirs, ours = {spelling(label): label for label in known}, set(spelled)
    for text in ours - theirs.keys():
        if twins := [x for x in _twins(text) if x in theirs and x not in ours]:
            theirs[text] = theirs[twins[0]]
    return [theirs.get(text, label) for text, label in zip(spelled, labels, strict=True)]


def _twins(text: Label) -> tuple[str, ...]:
    if not isinstance(text, str):
        return ()
    words = next((group for group in _BOOLEANS if text in group), ())
    if _NUMBER.fullmatch(point := text.replace(",", ".")):
        whole = _WHOLE.fullmatch(point)
        forms = (whole[1], whole[1] + ".0") if whole else (point,)
        return *forms, forms[-1].replace(".", ","), *words
    return words


def unite(
    known: Sequence[Label], labels: Sequence[Label]
) -> tuple[tuple[Label, ...], Int[np.ndarray, " K"], Int[np.ndarray, " L"]]:
    """Return the sorted union, and the positions in it of the known labels and of the others."""
    if _integers(known, labels):
        union = sorted({*known, *labels})
    else:
        labels = _respelled(known, list(map(plain, labels)))
        new = list(map(_as_integer, labels)) if known and _integers(known) else labels
        union = sorted({spelling(x): x for x in (*new, *known)}.values(), key=_rank)
    return tuple(union), match(union, known), match(union, labels)


def _as_integer(label: Label) -> Label:
    whole = _WHOLE.fullmatch(str(label))
    return int(whole[1]) if whole and not (whole[2] and isinstance(label, str)) else label


def _rank(label: Label) -> tuple[Any, ...]:
    """Put numbers first, by value, so that the order does not depend on a column's type."""
    if isinstance(label, tuple):
        return 2, tuple(map(_rank, label))
    text = spelling(label)
    if whole := _WHOLE.fullmatch(text):
        return 0, int(whole[1]), text
    return (0, float(text), text) if _NUMBER.fullmatch(text) else (1, text)


def from_text(texts: Sequence[str]) -> Sequence[Label]:
    """Return a text file's labels as numbers, if all are written as Python writes numbers."""
    if all(map(_NUMBER.fullmatch, texts)):
        kind = int if all(text.lstrip("-").isdigit() for text in texts) else float
        numbers = [kind(text) for text in texts]
        if list(map(str, numbers)) == list(texts):
            return numbers
    return texts


def encode(values: Shaped[np.ndarray, " T"]) -> Coded:
    """Convert an array to label indices. Masked values and NaN are missing; 3.0 becomes 3."""
    missing, values = np.ma.getmask(values), np.ma.getdata(values)
    if values.dtype.kind == "f":
        missing = missing | np.isnan(values)
    if missing.any():
        codes = np.full(len(values), -1, np.int32)
        codes[~missing], labels = encode(values[~missing])
        return Coded(codes, labels)
    if values.dtype.kind == "f" and not beyond_precision(values).any():
        whole = values.astype(np.int64)
        values = whole if np.array_equal(whole, values) else values
    found, codes = distinct(values)
    return Coded(codes, list(map(plain, found)) if found.dtype.kind == "f" else found.tolist())


def beyond_precision(values: Shaped[np.ndarray, " T"]) -> Bool[np.ndarray, " T"]:
    """Mark floats that are so large that neighbouring ids would have become one."""
    return np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)


def combine(parts: Sequence[Coded]) -> Coded:
    """Make one label, a tuple, out of several columns. It is missing if any part is."""
    if len(parts) == 1:
        return parts[0]
    codes, found = parts[0]
    for part in parts[1:]:
        keys = codes.astype(np.int64) * len(part.labels) + part.codes
        codes, found = encode(np.ma.masked_array(keys, (codes < 0) | (part.codes < 0)))
    example = np.zeros(len(found) + 1, np.intp)
    example[codes] = np.arange(len(codes))
    columns = ([part.labels[code] for code in part.codes[example[:-1]].tolist()] for part in parts)
    return Coded(codes, list(zip(*columns, strict=True)))


def renumbered(codes: Int[np.ndarray, " T"], new: Int[np.ndarray, " L"]) -> Int[np.ndarray, " T"]:
    """Replace code i by `new[i]`, and keep -1."""
    if np.array_equal(new, np.arange(len(new))):
        return codes
    return take(np.append(new, np.int32(-1)).astype(np.int32), codes)


class _Components(list):
    """An array of observations or actions, already split into one array for each number."""


def leaves_of(x: Any) -> list[np.ndarray]:
    """Return the arrays of a tree, in which a list is an array and not a branch."""
    if isinstance(x, _Components):
        return x
    return [np.asarray(y) for y in jax.tree.leaves(x, is_leaf=lambda y: isinstance(y, list))]


def components(name: str, x: Any, shape: tuple[int, ...]) -> _Components:
    """Split a tree of arrays whose leading axes are `shape` into arrays of just that shape."""
    leaves = leaves_of(x)
    if not leaves or any(leaf.shape[: len(shape)] != shape for leaf in leaves):
        found = ", ".join(str(leaf.shape) for leaf in leaves) or "none"
        raise ValueError(f"{name} has shape {found}; expected one that starts with {shape}")
    leaves = [leaf.reshape(*shape, -1) for leaf in leaves]
    if (width := sum(leaf.shape[-1] for leaf in leaves)) > MAX_COMPONENTS:
        raise ValueError(
            f"{name} holds {width:,} numbers for each step, and the limit is {MAX_COMPONENTS:,}; "
            "map them to discrete states first"
        )
    for leaf in leaves:
        if leaf.dtype.kind not in "biufU":
            raise TypeError(f"{name} must hold numbers or text, got dtype {leaf.dtype}")
    return _Components(leaf[..., i] for leaf in leaves for i in range(leaf.shape[-1]))


def coded(name: str, parts: list[np.ndarray]) -> Coded:
    """Give each step one label: a tuple, if it has several components."""
    for x in parts:
        if x.dtype.kind == "f":
            message = name + "[{at}] is {value}, which cannot serve as a label"
            checks.require(~(np.isnan(x) | beyond_precision(x)), message, x)
    return combine([encode(x.ravel()) for x in parts])
