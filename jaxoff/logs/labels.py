"""Decides when two labels name the same thing, and gives labels their indices.

Labels are equal if they are written alike, whatever their types: 3 is "3", and neither is "03".
"""

import decimal
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxoff.runtime.distinct import distinct, take

Label: TypeAlias = Any
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,38})(\.0)?")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,38})(\.[0-9]+)?(e[+-][0-9]+)?")
_SAVETXT = re.compile(r"-?[0-9]\.[0-9]{18}e[+-][0-9]{2,3}")
_JOINT = re.compile(r"(?<=[^\W\d_])[-_ ]+(?=[^\W\d_])")  # Between letters: 1-2 is not 12.
_BOOLEANS = {"False": 0, "false": 0, "FALSE": 0, "True": 1, "true": 1, "TRUE": 1}
ABSENT = "(none)"  # Stands for what does not apply, such as the action before an episode's first.


class Coded(NamedTuple):
    """A column as indices into its distinct labels; -1 is a missing value."""

    codes: Int[np.ndarray, " T"]
    labels: Sequence[Label]


class Named(tuple):
    """A label of several parts. It equals a plain tuple, and prints with the parts' names."""

    names: Sequence[str]

    def __new__(cls, parts: Sequence[Label], names: Sequence[str] = ()) -> Self:
        label = super().__new__(cls, parts)
        label.names = names
        return label

    def __str__(self) -> str:
        return ", ".join(f"{name}={x}" for name, x in zip(self.names, self, strict=True))

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={x!r}' for name, x in zip(self.names, self, strict=True))})"


def plain(label: Label) -> Label:
    """Return a label as hashable Python data."""
    if isinstance(label, str | int):
        return label.item() if isinstance(label, np.generic) else label
    if isinstance(label, np.floating):
        return float(str(label))  # Widening float32's 0.1 would give 0.10000000149.
    if isinstance(label, decimal.Decimal):
        return int(label) if label == label.to_integral() else float(label)
    if isinstance(label, dict):
        label = list(label.values())
    if isinstance(label, np.ndarray) and label.dtype.kind == "f":
        return tuple(map(plain, label)) if label.ndim else plain(label[()])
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
    if strange := ours - theirs.keys():
        twins = {_value(text): label for text, label in theirs.items() if text not in ours}
        twins.pop(None, None)
        theirs |= {text: twins[value] for text in strange if (value := _value(text)) in twins}
    return [theirs.get(text, label) for text, label in zip(spelled, labels, strict=True)]


def _value(text: Label) -> decimal.Decimal | int | None:
    """Return the number that a text spells, if any. One with a leading zero is a code."""
    if isinstance(text, str) and _NUMBER.fullmatch(point := text.replace(",", ".")):
        return decimal.Decimal(point)
    return _BOOLEANS.get(text)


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
    """Return a text file's labels as numbers, if all are written as Python or NumPy would."""
    if all(map(_SAVETXT.fullmatch, texts)):
        return list(map(float, texts))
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


def without(column: Coded, missing: Collection[Label]) -> Coded:
    """Turn these labels into missing values."""
    kept = np.array([label not in missing for label in column.labels], bool)
    codes = renumbered(column.codes, np.where(kept, kept.cumsum() - 1, -1))
    return Coded(codes, [label for label in column.labels if label not in missing])


def compacted(*columns: Coded) -> list[Coded]:
    """Drop the labels that none of these columns, which share their labels, has any more."""
    labels, used = columns[0].labels, np.zeros(len(columns[0].labels) + 1, bool)
    for column in columns:
        used[column.codes] = True
    kept = [label for label, x in zip(labels, used.tolist(), strict=False) if x]
    return [Coded(renumbered(x.codes, used[:-1].cumsum() - 1), kept) for x in columns]


def from_list(labels: Iterable[Label]) -> Coded:
    """Convert Python labels to indices."""
    labels = [plain(label) for label in labels]
    # In Python 1 == 1.0, so a dict that mixes them means one label.
    labels = [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels]
    spelled = [spelling(label) for label in labels]
    first = dict(zip(spelled, labels, strict=True))
    position = {text: index for index, text in enumerate(first)}
    return Coded(np.array([position[text] for text in spelled], np.int32), list(first.values()))


def to_array(labels: Sequence[Label]) -> Shaped[np.ndarray, " L *parts"]:
    """Return labels for a user's function. Among numbers, an absent one is NaN."""
    if all(isinstance(x, str) and (x in _BOOLEANS or x == ABSENT) for x in labels):
        # As text, "False" would be true.
        labels = [bool(_BOOLEANS[x]) if x in _BOOLEANS else x for x in labels]
    numbers = [np.nan if x == ABSENT else x for x in labels]
    parts = [part for x in numbers for part in (x if isinstance(x, tuple) else [x])]
    if all(isinstance(x, int | float) for x in parts) and len(set(map(np.shape, numbers))) == 1:
        return np.array(numbers)
    text = all(isinstance(x, str) for x in labels)
    return np.array(labels, str) if text else np.fromiter(labels, object)
