"""Number the labels in a table's columns."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
lazy import pandas as pd

from jaxdp._internal.memory import require_memory
from jaxdp.interop.sheets import Sheet

# 007 is a name. 7.0 is what 7 becomes in a column of floats, and R writes 100000 as 1e+05.
_WHOLE = re.compile(r"(?:0|-?[1-9][0-9]{0,17})(?:[.,]00?)?|-?[1-9]e\+(?:0\d|1[0-5])")
# The last three of each are what Excel writes in German, French and Spanish.
_YES = "1", "1.0", "true", "t", "yes", "y", "x", "wahr", "vrai", "verdadero"
_NO = "0", "0.0", "false", "f", "no", "n", "falsch", "faux", "falso"


class Coded(NamedTuple):
    labels: np.ndarray
    codes: list[Int[np.ndarray, " _"]]  # for each column, its cells' places among the labels

    def name(self, code: Any) -> str:
        return repr(self.labels[code].item())

    def merged(self, groups: Int[np.ndarray, " L"], weights: np.ndarray | None = None) -> Coded:
        """With one label for each group: the heaviest, or else the commonest."""
        if weights is None:
            weights = np.bincount(np.concatenate(self.codes))
        groups = pd.factorize(groups)[0].astype(np.int32)
        heaviest = np.argsort(-weights, kind="stable")
        first = heaviest[np.unique(groups[heaviest], return_index=True)[1]]
        return Coded(self.labels[first], [groups[own] for own in self.codes])


def read_labels(*columns: tuple[Sheet, str]) -> Coded:
    """Numbers in rising order, or else text in the order that it first appears."""
    codes, distinct, offset = [], [], 0
    for sheet, name in columns:
        own, labels = sheet.labels[name]
        if labels.dtype.kind not in "iuf":
            labels = np.array(_texts(labels), object)
        _check(sheet, name, labels, own)
        codes.append(own + offset)
        distinct.append(labels)
        offset += len(labels)

    if all(labels.dtype != object for labels in distinct):
        if len({labels.dtype for labels in distinct}) > 1:
            # 0.1 in float32 must widen to 0.1.
            distinct = [x.astype(str).astype(float) if x.dtype == "f4" else x for x in distinct]
        listed = np.concatenate(distinct)
    else:
        texts = [x for own in distinct for x in (own if own.dtype == object else _texts(own))]
        listed = np.array(texts, object)
        # A frame's text stays text.
        typed = zip(columns, distinct, strict=True)
        if all(sheet.is_file or labels.dtype != object for (sheet, _), labels in typed):
            listed = _whole_numbers(texts) if all(map(_WHOLE.fullmatch, texts)) else listed
    places, labels = pd.factorize(listed, sort=listed.dtype != object)
    if labels.dtype == object:
        longest = max(map(len, labels))
        require_memory(8 * longest * len(labels), f"a label {longest:,} long", "shorten it")
        labels = labels.astype(str)
    return Coded(labels, [places.astype(np.int32)[own] for own in codes])


def read_flags(sheet: Sheet, name: str) -> Bool[np.ndarray, " N"]:
    """A column of yes and no. An empty cell is a no only where no other cell is."""
    codes, distinct = sheet.labels[name]
    words = np.array([*(_text(cell).casefold() for cell in distinct.tolist()), ""], object)
    yes, no = np.isin(words, _YES), np.isin(words, _NO)
    sheet.refuse(
        ~(yes | (no if no.any() else words == ""))[codes],
        lambda row: (
            f"the column {sheet.headings[name].strip()!r} says whether the episode ends, and "
            f"{words[codes[row]][:40]!r} is neither true nor false; correct it, or rename "
            "the column"
        ),
    )
    return yes[codes]


def fill_last_successors(sheet: Sheet, ends: Bool[np.ndarray, " N"]) -> None:
    """A step that ends the episode needs no next state. Where it has none, it stays put."""
    (own, states), (reached, successors) = sheet.labels["state"], sheet.labels["next_state"]
    if ends.any() and (blank := ends & np.equal([*_texts(successors), ""], "")[reached]).any():
        cells = pd.Series(successors).reindex(reached).to_numpy()
        stayed = pd.Series(states).reindex(own).to_numpy()
        sheet.labels["next_state"] = pd.factorize(np.where(blank, stayed, cells))


def _whole_numbers(texts: list[str]) -> Int[np.ndarray, " L"]:
    def whole(text: str) -> int:
        return int(float(text) if "e" in text else re.split("[.,]", text)[0])

    return np.array([int(text) if text.isdigit() else whole(text) for text in texts])


def _texts(labels: np.ndarray) -> list[str]:
    cells = labels.tolist() if labels.dtype.kind in "iuf" else list(labels)
    if set(map(type, cells)) == {str}:
        joined = "".join(cells)
        if joined.isascii() and "\0" not in joined and '="' not in joined:
            return list(map(str.strip, cells))
    return list(map(_text, cells))


def _text(label: Any) -> str:
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    text = unicodedata.normalize("NFC", str(label)).replace("\0", "").strip().strip("\u200b\ufeff")
    # This is how a spreadsheet is told to keep leading zeros.
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text


def _check(sheet: Sheet, name: str, labels: np.ndarray, codes: Int[np.ndarray, " N"]) -> None:
    """A frame's missing cells have the code -1."""
    sheet.refuse(np.append(labels == "", True)[codes], lambda _: f"the {name} is empty")
    if labels.dtype == object and "\ufffd" in "".join(labels):
        sheet.refuse(
            np.array(["\ufffd" in label for label in labels])[codes],
            lambda _: f"the {name} has a letter that was lost in decoding; export it as CSV UTF-8",
        )
