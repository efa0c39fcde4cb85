"""Read a table's numbers as people write them, and refuse those that can be read in two ways."""

import contextlib
import re
import unicodedata

import numpy as np
from jaxtyping import Bool, Float
lazy import pandas as pd

from jaxdp.interop.sheets import Sheet

_CELLS_AT_ONCE = 4096
_CHANCES = "probability", "low", "high"
# Either a thousand times a number, or three decimals of it.
_AMBIGUOUS = re.compile(r"[^\d.,/]*[1-9]\d{0,2}[.,]\d{3}[^\d.,/]*")
_GROUPED = re.compile(r"([1-9]\d{0,2}([., '’])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d*))?")
_FRACTION = re.compile(r"(?:(\d+) +)?(\d+) */ *(\d+)")


def read_numbers(sheet: Sheet) -> dict[str, Float[np.ndarray, " N"]]:
    """The columns of numbers. The other cells settle whether 1,234 is about one or a thousand."""
    values, texts, ambiguous_cells = {}, {}, {}
    for name, cells in sheet.numbers.items():
        if cells.dtype.kind in "iuf":
            values[name] = cells.astype(float)
            continue
        if not sheet.is_file:
            cells = np.array(list(map(str, np.where(pd.isna(cells), "", cells))), object)
        texts[name], values[name] = cells, _floats(cells)
        ambiguous_cells[name] = _is_ambiguous(cells, values[name]) & (name not in _CHANCES)
    for name in values:
        unread = np.isnan(values[name])
        if name in ("low", "high") and "probability" in values and unread.any():
            # A limit that is left empty is the probability itself.
            unread &= np.array([bool(x.strip()) for x in texts[name]]) if name in texts else False
        if unread.any():
            row = int(unread.argmax())
            cell = texts[name][row].strip() if name in texts else ""
            problem = f"{cell[:40]!r} is not a number" if cell else "is empty"
            raise sheet.error(row, f"the {name} {problem}")

    if any(ambiguous.any() for ambiguous in ambiguous_cells.values()):
        marks = _decimal_marks(
            np.concatenate([x[~ambiguous_cells[name]] for name, x in texts.items()])
        )
        for name, ambiguous in ambiguous_cells.items():
            _settle(sheet, name, texts[name], values[name], np.flatnonzero(ambiguous), marks)
    for name in _CHANCES:
        if "%" in sheet.headings.get(name, ""):
            values[name] /= np.where(name in texts and _holding("%", texts[name]), 1, 100)
    return values


def _floats(cells: np.ndarray) -> Float[np.ndarray, " N"]:
    """Each cell's number, or NaN. A lone point or comma is taken for a decimal mark."""
    values = np.empty(len(cells))
    for first in range(0, len(cells), _CELLS_AT_ONCE):
        part = slice(first, first + _CELLS_AT_ONCE)
        texts = cells[part].tolist()
        try:
            values[part] = [float(text.replace(",", ".")) for text in texts]
        except ValueError:
            known = {text: _number(text) for text in set(texts)}
            values[part] = [known[text] for text in texts]
    return values


def _number(text: str) -> float:
    if not text.isascii() or "$" in text:
        # A space keeps 1½ from becoming 11/2.
        text = re.sub("(?=[¼-¾⅐-⅞])", " ", text).replace("−", "-").replace("–", "-")
        text = unicodedata.normalize("NFKC", text).replace("⁄", "/").replace("∞", "inf")
        text = "".join(char for char in text if unicodedata.category(char) not in ("Sc", "Cf"))
    text, sign, scale = text.strip(), 1, 1
    if text.startswith("(") and text.endswith(")"):
        text, sign = text[1:-1], -1
    elif text.startswith(("-", "+")):
        text, sign = text[1:], -1 if text[0] == "-" else 1
    elif text.endswith("-"):
        text, sign = text[:-1], -1
    if text.endswith("%"):
        text, scale = text[:-1], 100
    text = text.strip()
    with contextlib.suppress(ValueError, ArithmeticError):
        if match := _FRACTION.fullmatch(text):
            return sign * (int(match[1] or 0) + int(match[2]) / int(match[3])) / scale
        if not _AMBIGUOUS.fullmatch(text) and (match := _GROUPED.fullmatch(text)):
            text = f"{match[1].replace(match[2], '')}.{match[3] or 0}"
        if not text.startswith(("-", "+")):
            return sign * float(text.replace(",", ".")) / scale
    return np.nan


def _is_ambiguous(cells: np.ndarray, values: Float[np.ndarray, " N"]) -> Bool[np.ndarray, " N"]:
    thousands = np.abs(np.where(np.abs(values) < 1000, values, 0)) * 1000
    ambiguous = (thousands >= 1000) & (np.abs(thousands - thousands.round()) < 1e-6)
    ambiguous[ambiguous] = [bool(_AMBIGUOUS.fullmatch(cell)) for cell in cells[ambiguous]]
    return ambiguous


def _decimal_marks(cells: np.ndarray) -> set[str]:
    """A mark is a decimal one if it comes last in a cell, and only once."""
    return {
        mark
        for mark, other in (".,", ",.")
        if any(x.count(mark) == 1 and x.rfind(other) < x.find(mark) for x in cells if mark in x)
    }


def _holding(mark: str, cells: np.ndarray) -> Bool[np.ndarray, " N"]:
    return np.array([mark in cell for cell in cells], bool)


def _settle(
    sheet: Sheet,
    name: str,
    cells: np.ndarray,
    values: Float[np.ndarray, " N"],
    rows: np.ndarray,
    marks: set[str],
) -> None:
    if len(marks) == 1:
        grouped = rows[~_holding(min(marks), cells[rows])]
        values[grouped] = (values[grouped] * 1000).round()
        return
    # With nothing else to go by, a point is decimal. Semicolons are a sign that it may not be.
    if not marks and sheet.delimiter != ";":
        rows = rows[_holding(",", cells[rows])]
    if len(rows):
        value = values[rows[0]]
        raise sheet.error(
            rows[0],
            f"the {name} {cells[rows[0]].strip()!r} could be {value:g} or {value * 1000:g}; "
            "write it without a thousands separator, or with a fourth decimal",
        )
