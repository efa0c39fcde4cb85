"""The variables and labels that hold the outputs of all of a sweep's points."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
lazy import pandas as pd

from jaxdp.model import Space
from jaxdp.solvers import Result
from jaxdp.solvers.datasets import blank, labelled
from jaxdp.solvers.result import ANSWERS
from jaxdp.sweeps.axes import Axis
from jaxdp.sweeps.program import Chunk

# Each point's worst `Status`, or this while it has not run.
OUTCOME, PENDING = "outcome", -1


class Variable(NamedTuple):
    dims: tuple[str, ...]  # after the sweep's own axes
    dtype: np.dtype

    @property
    def blank(self) -> Any:
        return blank(self.dtype)


class Layout:
    """Where points differ in their states or actions, it has room for the labels of all."""

    def __init__(self, axes: Mapping[str, Axis], samples: Iterable[Any]) -> None:
        self.axes, self.shape = axes, tuple(map(len, axes.values()))
        self.count = math.prod(self.shape)
        self.variables: dict[str, Variable] = {}
        self.holds_results = True
        self._labels: dict[str, pd.Index] = {}
        self._actions: dict[Space, pd.Index] = {}
        self._widened: set[str] = set()
        for outputs in samples:
            self._include(outputs)
        if clash := {*axes, OUTCOME} & {*self.variables, *self._labels}:
            raise ValueError(
                f"{clash.pop()!r} names both an axis or the sweep's own record, and part of the "
                "result"
            )
        self.variables[OUTCOME] = Variable((), np.dtype(np.int8))

    def _include(self, outputs: Any) -> None:
        if isinstance(outputs, Result):
            self._add_labels("action", self._action_labels(outputs.actions))
        else:
            self.holds_results = False
        for name, (dims, array) in self._named(outputs).items():
            known = self.variables.get(name, Variable(tuple(dims), array.dtype))
            if known.dims != tuple(dims):
                raise ValueError(f"{name} has axes {known.dims} and {tuple(dims)} at two points")
            self.variables[name] = Variable(known.dims, np.promote_types(known.dtype, array.dtype))
            for dim, labels in dims.items():
                self._add_labels(dim, labels)

    def _add_labels(self, dim: str, labels: pd.Index) -> None:
        known = self._labels.setdefault(dim, labels)
        if known.names != labels.names:
            raise ValueError(f"actions have axes {known.names} and {labels.names} at two points")
        if not known.equals(labels):
            ordered = known.is_monotonic_increasing and labels.is_monotonic_increasing
            self._labels[dim] = known.union(labels, sort=None if ordered else False)

    def _action_labels(self, actions: Space) -> pd.Index:
        if actions not in self._actions:
            axes = actions.axes
            self._actions[actions] = pd.MultiIndex.from_product([*axes.values()], names=[*axes])
        return self._actions[actions]

    def _named(self, outputs: Any) -> dict[str, tuple[dict[str, pd.Index], np.ndarray]]:
        """Name each array, and label its axes after the first."""
        if isinstance(outputs, Result):
            fields, actions = labelled(outputs, 1, {"action"}), self._action_labels(outputs.actions)
            return {
                name: ({d: actions if d == "action" else pd.Index(x) for d, x in dims.items()}, y)
                for name, (dims, y) in fields.items()
            }
        named = {}
        for path, array in jax.tree.leaves_with_path(outputs):
            name = jax.tree_util.keystr(path, simple=True, separator="_") or "result"
            if name in named:
                raise ValueError(f"two of the function's outputs would both be named {name!r}")
            named[name] = array
        return {
            name: ({f"{name}_{i}": pd.RangeIndex(size) for i, size in enumerate(x.shape[1:])}, x)
            for name, x in named.items()
        }

    def make_room_for_nan(self, name: str) -> None:
        """Hold a variable's whole numbers or flags as floats, for points that lack them."""
        self.variables[name] = self.variables[name]._replace(dtype=np.dtype(float))
        self._widened.add(name)

    def point_shape(self, name: str) -> tuple[int, ...]:
        return tuple(len(self._labels[dim]) for dim in self.variables[name].dims)

    def point_bytes(self) -> dict[str, int]:
        return {
            name: math.prod(self.point_shape(name)) * variable.dtype.itemsize
            for name, variable in self.variables.items()
        }

    def blanks(self, name: str, count: int) -> np.ndarray:
        variable = self.variables[name]
        return np.full((count, *self.point_shape(name)), variable.blank, variable.dtype)

    def align(self, chunk: Chunk) -> dict[str, np.ndarray]:
        """Every variable's rows for a chunk, blank where its points lack a label or failed."""
        outputs, count = chunk.outputs, len(chunk.rows)
        given = {OUTCOME: np.full(count, chunk.failure, np.int8)}
        if isinstance(outputs, Result):
            given[OUTCOME][:] = outputs.status.reshape(count, -1).max(1)
            outputs = self._renumbered(_without_failures(outputs))
        if outputs is not None:
            given |= {name: self._placed(name, *x) for name, x in self._named(outputs).items()}
        elif "status" in self.variables:
            given["status"] = np.full_like(self.blanks("status", count), chunk.failure)
        return {
            name: given[name] if name in given else self.blanks(name, count)
            for name in self.variables
        }

    def _renumbered(self, result: Result) -> Result:
        places = self._places("action", self._action_labels(result.actions))
        actions = getattr(result, name := "policy" if result.choices is None else "choices")
        if places is None or actions.dtype.kind == "f":
            return result
        moved: Any = {name: np.append(places, -1).astype(actions.dtype)[actions]}
        return dataclasses.replace(result, **moved)

    def _placed(self, name: str, dims: Mapping[str, pd.Index], array: np.ndarray) -> np.ndarray:
        variable = self.variables.get(name)
        if not (
            variable and variable.dims == tuple(dims) and np.can_cast(array.dtype, variable.dtype)
        ):
            raise _missed_by_survey(name)
        if name in self._widened and not fits_in_floats(array):
            raise ValueError(
                f"a store holds whole numbers as float64, which would round {name}; return it as "
                "a float, or in parts of at most 2**53"
            )
        places = [self._places(dim, labels) for dim, labels in dims.items()]
        if all(place is None for place in places):
            return array.astype(variable.dtype, copy=False)
        padded = self.blanks(name, len(array))
        spans = zip([None, *places], array.shape, strict=True)
        padded[np.ix_(*(np.arange(size) if x is None else x for x, size in spans))] = array
        return padded

    def _places(self, dim: str, labels: pd.Index) -> np.ndarray | None:
        """Where some labels lie among all, or None if they are all, in order."""
        if dim not in self._labels:
            raise _missed_by_survey(dim)
        if self._labels[dim].equals(labels):
            return None
        if (places := self._labels[dim].get_indexer(labels)).min(initial=0) < 0:
            raise _missed_by_survey(dim)
        return places

    def coordinates(self) -> dict[str, Any]:
        coordinates: dict[str, Any] = {}
        for dim, labels in self._labels.items():
            coordinates[dim] = np.arange(len(labels)) if dim == "action" else _array(labels)
        if (actions := self._labels.get("action")) is not None:
            for name in actions.names:
                column = _array(actions.get_level_values(name))
                if name != "action" or not np.array_equal(column, coordinates["action"]):
                    taken = name in self.axes or name in coordinates
                    coordinates[f"{name}_label" if taken else name] = "action", column
        for name, axis in self.axes.items():
            coordinates |= axis.coordinates(name)
        return coordinates


def fits_in_floats(array: np.ndarray) -> bool:
    """Whether float64 holds all of an array's whole numbers exactly."""
    if array.dtype.kind not in "iu":
        return True
    large = array[(array > 2**53) | (array < -(2**53))]
    return all(float(number) == number for number in large.tolist())


def _array(labels: pd.Index) -> np.ndarray:
    return labels.to_numpy() if labels.dtype.kind in "biuf" else np.array(labels.tolist())


def _missed_by_survey(name: str) -> ValueError:
    return ValueError(
        f"{name} has a shape, type or labels at one point that a survey of others missed. A store "
        "or several processes need room for all beforehand: pad it, or put that point first"
    )


def _without_failures(result: Result) -> Result:
    """Blank the answers of solves that failed. Their status, bound and iterations stay."""
    if (converged := np.asarray(result.converged).T).all():
        return result
    answers = {name: getattr(result, name) for name in ANSWERS}
    blanked = jax.tree.map(lambda x: np.where(converged, x.T, blank(x.dtype)).T, answers)
    return dataclasses.replace(result, **blanked)
