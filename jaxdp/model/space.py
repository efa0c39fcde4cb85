"""Names for states and actions."""

import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxdp._internal.backends import is_traced

type Labels = range | np.ndarray
type SpaceLike = Space | Mapping[str, int | Sequence[Any] | np.ndarray] | Sequence[Any]


@dataclass(frozen=True, eq=False)
class Space:
    """A flat axis of states or actions, seen as a product of named and labelled axes.

    The last axis runs fastest. `marks`, which broadcasts to the shape, holds a character to draw
    in each cell of a board, or "" for none. Two sorts of axis have their indices for labels: those
    in `traced`, whose points were, and those in `by_time`, whose points [T, N] change with the
    stage of a finite horizon. `grids` names the axes on which steps were interpolated.

    Examples:
        >>> states = envs.corner_grid().states
        >>> list(states.axes), states.shape, states.size
        (['row', 'column'], (4, 4), 16)
    """

    axes: Mapping[str, Labels]
    marks: np.ndarray | None = None
    traced: tuple[str, ...] = ()
    by_time: Mapping[str, np.ndarray] = frozendict()
    grids: tuple[str, ...] = ()

    @classmethod
    def of(cls, spec: SpaceLike, name: str) -> Space:
        """Read a mapping from axis names to sizes or labels, or the labels of one axis."""
        if isinstance(spec, Space):
            return spec
        axes = spec if isinstance(spec, Mapping) else {name: spec}
        return cls({axis: _labels(axis, labels) for axis, labels in axes.items()})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def counts_around(self, name: str) -> tuple[int, int, int]:
        """The numbers of entries before an axis, along it and after it."""
        at = list(self.axes).index(name)
        return math.prod(self.shape[:at]), self.shape[at], math.prod(self.shape[at + 1 :])

    def label(self, index: int) -> Any:
        """The label of a flat index: a tuple if there are several axes.

        Examples:
            >>> envs.corner_grid().states.label(6)
            (1, 2)
        """
        places = zip(self.axes.values(), np.unravel_index(index, self.shape), strict=True)
        labels = tuple(np.asarray(labels[place]).item() for labels, place in places)
        return labels if len(labels) > 1 else labels[0]

    def labels_of(self, indices: np.ndarray, time: Any = 0) -> dict[str, np.ndarray]:
        """The labels of flat indices on each axis, at times that broadcast against them."""
        places = zip(self.axes.items(), np.unravel_index(indices, self.shape), strict=True)
        found = {}
        for (name, labels), place in places:
            table = self.by_time.get(name, np.asarray(labels)[None])
            found[name] = table[np.minimum(time, len(table) - 1), place]
        return found

    def at_time(self, time: int) -> Space:
        """The labels of one stage. A grid that is shorter than another repeats its last point."""
        own = {name: table[min(time, len(table) - 1)] for name, table in self.by_time.items()}
        return replace(self, axes={**self.axes, **own}, by_time={}) if own else self

    def index(self, *labels: Any) -> int:
        """The flat index of one label for each axis.

        Examples:
            >>> envs.corner_grid().states.index(1, 2)
            6
        """
        if len(labels) != len(self.axes):
            raise ValueError(f"give one label for each of the axes {', '.join(self.axes)}")
        self.require_labels()
        places = []
        for (name, known), label in zip(self.axes.items(), labels, strict=True):
            matches = np.flatnonzero(np.asarray(known) == label)
            if not len(matches):
                raise ValueError(f"the axis {name} has no label {label!r}")
            places.append(matches[0])
        return int(np.ravel_multi_index(places, self.shape))

    def around(self, values: Mapping[str, Any]) -> tuple[Int[Any, "... C"], Float[Any, "... C"]]:
        """The flat indices around some points, and their weights in multilinear interpolation.

        Only an axis of rising floats has anything between its labels. Arrays of values broadcast.
        """
        if values.keys() != self.axes.keys():
            raise ValueError(f"give one value for each of the axes {', '.join(self.axes)}")
        if is_traced(values):
            raise TypeError("a state that is given by name needs concrete values, not traced ones")
        self.require_labels()
        indices, weights = np.zeros(1, int), np.ones(1)
        for name, labels in self.axes.items():
            place, share = _locate(name, labels, np.asarray(values[name]))
            indices, share = indices * len(labels) + place[..., None], share[..., None]
            indices, weights, share = np.broadcast_arrays(indices, weights, share)
            if share.any():
                indices = np.concatenate([indices, indices + (share > 0)], -1)
                weights = np.concatenate([weights * (1 - share), weights * share], -1)
        return indices, weights

    def require_labels(self) -> None:
        """Refuse to read an axis by value if it has indices in place of its points."""
        for name in self.by_time:
            raise TypeError(f"the axis {name} changes with time, so pick a `stage` to read first")
        if self.traced:
            raise TypeError(
                f"the points of the axis {self.traced[0]} were traced, so it can't be read by "
                "value; index the arrays, or build the model from concrete points"
            )

    def describe(self, index: int) -> str:
        """An index for a message, with its labels where they add something."""
        label = self.label(index)
        if isinstance(label, tuple):
            named = (f"{name}={_exact(part)}" for name, part in zip(self.axes, label, strict=True))
            return f"{index} ({', '.join(named)})"
        return f"{index}" if label == index else f"{index} ({_exact(label)})"

    @property
    def is_plain(self) -> bool:
        """Whether it is one unnamed axis that is labelled by its own indices."""
        (name, labels), *others = self.axes.items()
        counts = isinstance(labels, range) and labels == range(len(labels))
        return counts and not others and name in ("state", "action")

    def __str__(self) -> str:
        return " × ".join(
            f"{_quoted(name)} {_outline(labels)}" for name, labels in self.axes.items()
        )

    def __repr__(self) -> str:
        return f"Space({self})"

    def __hash__(self) -> int:
        return hash((*self.axes, *self.shape))

    def __eq__(self, other: Any) -> bool:
        return self is other or (
            isinstance(other, Space)
            and list(self.axes) == list(other.axes)
            and all(map(_same, self.axes.values(), other.axes.values()))
            and _same(self.marks, other.marks)
            and (self.traced, self.grids) == (other.traced, other.grids)
            and [*self.by_time] == [*other.by_time]
            and all(map(_same, self.by_time.values(), other.by_time.values()))
        )


def free_names(names: Iterable[str], taken: set[str]) -> list[str]:
    free: list[str] = []
    for name in names:
        while name in taken or name in free:
            name += "_"
        free.append(name)
    return free


def is_continuous(labels: Labels) -> bool:
    floats = not isinstance(labels, range) and labels.dtype.kind == "f" and len(labels) > 1
    return floats and bool(np.all(np.diff(labels) >= 0))


def _locate(name: str, labels: Labels, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label at or before each value, and how far it lies towards the next."""
    if not is_continuous(labels):
        if isinstance(labels, range) and values.dtype.kind == "f":
            raise TypeError(f"the axis {name} is labelled by integers, so give it one, not a float")
        places = np.vectorize(Space({name: labels}).index, [int])(values)
        return places, np.zeros(values.shape)
    low, high, labels = labels[0], labels[-1], np.unique(labels)
    margin = max(1e-9 * (high - low), np.finfo(labels.dtype).eps * max(abs(low), abs(high)))
    if not np.all(inside := abs(values - values.clip(low, high)) <= margin):
        raise ValueError(
            f"{name}={values.flat[np.argmin(inside)]} lies outside its axis, {low:g} to {high:g}"
        )
    share, place = np.modf(np.interp(values, labels, np.arange(len(labels))))
    return place.astype(int), np.asarray(share)


def _quoted(name: Any) -> str:
    return name if isinstance(name, str) and name.isidentifier() else _brief(name)


def _exact(label: Any) -> str:
    return f"{label:.9g}" if isinstance(label, float) else repr(label)


def _brief(label: Any) -> str:
    """Short text that a terminal will show and not obey."""
    label = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    text = f"{label:.6g}" if isinstance(label, float) else reprlib.repr(label)
    return text if text.isprintable() else ascii(text)


def _outline(labels: Labels) -> str:
    if isinstance(labels, range) and labels.step == 1:
        return f"{labels.start}..{labels.stop - 1}"
    if len(labels) <= 6:
        return f"[{', '.join(map(_brief, labels))}]"
    return f"[{_brief(labels[0])}, {_brief(labels[1])}, ..., {_brief(labels[-1])}]"


def _same(a: Any, b: Any) -> bool:
    return a == b if isinstance(a, range) and isinstance(b, range) else np.array_equal(a, b)


def _labels(axis: str, spec: Any) -> Labels:
    labels: Labels
    if isinstance(spec, numbers.Integral):
        labels = range(int(spec))
    elif isinstance(spec, range):
        labels = spec
    else:
        labels = np.array(spec)
        if labels.ndim != 1 or len(set(labels.tolist())) < len(labels):
            raise ValueError(f"the axis {axis} needs a size, or a flat list of distinct labels")
    if not len(labels):
        raise ValueError(f"the axis {axis} is empty")
    return labels
