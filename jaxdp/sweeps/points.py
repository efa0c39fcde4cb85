"""Run a function at the points of a sweep, traced where it can be and looped where it can't."""

import contextlib
import functools
import inspect
import itertools
import math
from annotationlib import Format
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxdp._internal.backends import is_traced
from jaxdp._internal.chunks import call_padded, chunk_size
from jaxdp._internal.functions import Traced, usual_caches
from jaxdp._internal.progress import progress_line
from jaxdp.model import MDP
from jaxdp.model.sharding import Sharded
from jaxdp.solvers import solve
from jaxdp.sweeps.axes import Axis
from jaxdp.sweeps.calls import run_once, run_traced, trace_points
from jaxdp.sweeps.program import Chunk

_DISCOUNTS_AT_ONCE = 2048
_ROWS_AT_ONCE = 2**16
_GROUPS_TO_SURVEY = 64

type Wanted = Bool[np.ndarray, " points"] | None


@dataclass(frozen=True)
class _Group:
    """Points that differ only along traced axes."""

    places: dict[str, np.ndarray]  # along every axis
    plain: dict[str, Any]  # the values that are not traced
    numbers: dict[str, np.ndarray]  # those that are

    @property
    def count(self) -> int:
        return math.prod(map(len, self.places.values()))


class Points:
    """The product of some axes. A point's row is its place in row-major order."""

    def __init__(
        self,
        fn: Callable[..., Any],
        fixed: Mapping[str, Any],
        axes: Mapping[str, Axis],
        devices: Sequence[Any],
    ) -> None:
        self.fn, self.fixed, self.axes, self._devices = fn, fixed, axes, devices
        self.count = math.prod(map(len, axes.values()))
        self._takes_discount = (
            "discount" in inspect.signature(fn, annotation_format=Format.FORWARDREF).parameters
        )
        self._first: Traced | None = None  # on the traced axes, at the start of the others
        self._checks_loops = False  # whether looped points may look up what is out of range
        self._traced = self._traceable()
        self._parts = [self._split(name) for name in axes]
        self._num_groups = math.prod(map(len, self._parts))

    def run(self, wanted: Wanted = None) -> Generator[Chunk]:
        """Outputs in chunks, whose size does not depend on which rows are wanted."""
        total = self.count if wanted is None else int(np.count_nonzero(wanted))
        with progress_line("sweep", total) as update:
            for number in range(self._num_groups):
                group = self._group(number)
                if next(self._batches(group, wanted, 1), None) is None:
                    continue
                for chunk in self._run_group(group, wanted):
                    yield chunk._replace(rows=self._rows(group, chunk.rows), group=number)
                    update(advance=len(chunk.rows))

    def samples(self) -> Iterator[Any]:
        """Outputs with every shape and label that will occur, found with little or no solving."""
        count = self._num_groups
        numbers = np.unique(np.linspace(0, count - 1, _GROUPS_TO_SURVEY).round().astype(int))
        groups = [self._group(number) for number in numbers]
        try:
            shapes = [self._output_shapes(group) for group in groups]
        except Exception:
            # It has to run, then. Sizes tend to peak at one end.
            for order in groups, groups[:0:-1]:
                outputs = (x.outputs for group in order for x in self._run_group(group, None))
                yield from itertools.islice((x for x in outputs if x is not None), 1)
            return
        vary = any(jax.tree.flatten(x) != jax.tree.flatten(shapes[0]) for x in shapes)
        if vary and count > len(groups):
            shapes = [self._output_shapes(self._group(number)) for number in range(count)]
        for shape in shapes:
            yield jax.tree.map(lambda x: np.broadcast_to(x.dtype.type(), (1, *x.shape)), shape)

    def traces(self) -> Iterator[Any]:
        """Each group's jaxpr over its traced axes. This raises if `fn` can't be traced."""
        for group in map(self._group, range(self._num_groups)):
            yield self._trace_of(group).jaxpr

    def _output_shapes(self, group: _Group) -> Any:
        def call(**point: Any) -> Any:
            if not is_traced(outputs := self._call(**point)):
                raise TypeError("it did all its work on the host, so a trace saves nothing")
            return outputs

        return trace_points(call, group.plain, group.numbers).shapes

    def _trace_of(self, group: _Group) -> Traced:
        starts = all(group.places[name][0] == 0 for name in group.plain)
        if self._first and starts and group.numbers.keys() == self._traced.keys():
            return self._first
        return trace_points(self._call, group.plain, group.numbers)

    def _call(self, /, **point: Any) -> Any:
        point = {**self.fixed, **point}
        discount = point.get("discount") if self._takes_discount else point.pop("discount", None)
        output: Any = self.fn(**point)
        if isinstance(output, MDP | Sharded):
            if discount is None:
                raise TypeError(
                    "the function returns an MDP, so sweep needs a discount to solve it at"
                )
            with usual_caches():
                return solve(output, discount, throw=False)  # type: ignore[arg-type]
        if discount is not None and not self._takes_discount:
            raise TypeError("the function returns no MDP, so it needs a parameter named `discount`")
        return output

    def _traceable(self) -> dict[str, np.ndarray]:
        """The numeric axes that the function can be traced on."""
        found = {name: axis.traceable() for name, axis in self.axes.items()}
        numeric = {name: numbers for name, numbers in found.items() if numbers is not None}
        first = {name: axis.at(0) for name, axis in self.axes.items()}

        def traces(numbers: Mapping[str, np.ndarray]) -> bool:
            # An error that is the function's own recurs when it is looped over.
            with contextlib.suppress(Exception):
                traced = trace_points(self._call, first, numbers)
                if self._shares_one_model(numbers) or traced.stands_for_calls:
                    self._first = traced
                    return True
                self._checks_loops |= traced.risks_remain
            return False

        if not numeric or traces(numeric):
            return numeric
        chosen: dict[str, np.ndarray] = {}
        for name, numbers in numeric.items():
            if len(numeric) > 1 and traces(chosen | {name: numbers}):
                chosen[name] = numbers
        return chosen

    def _split(self, name: str) -> list[tuple[np.ndarray, dict[str, Any]]]:
        """An axis in parts: the places that are traced together, and each one that is looped."""
        axis, numbers = self.axes[name], self._traced.get(name)
        together, alone = np.arange(len(axis)), np.arange(0)
        if numbers is None:
            together, alone = alone, together
        elif name == "discount":
            # Only a plain 1 reaches the total-reward solver. The others go in order, since solves
            # in lockstep wait for the hardest among them.
            together, alone = np.split(np.argsort(numbers), [np.count_nonzero(numbers != 1)])
        looped = [(np.array([i]), {name: axis.at(i)}) for i in alone.tolist()]
        return [(together, {}), *looped] if len(together) else looped

    def _group(self, number: int) -> _Group:
        picks = np.unravel_index(number, tuple(map(len, self._parts)))
        block = [parts[pick] for parts, pick in zip(self._parts, picks, strict=True)]
        places = {name: place for name, (place, _) in zip(self.axes, block, strict=True)}
        plain = {name: value for _, point in block for name, value in point.items()}
        numbers = {name: x[places[name]] for name, x in self._traced.items() if name not in plain}
        return _Group(places, plain, numbers)

    def _rows(self, group: _Group, indices: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        """The rows of a group's points."""
        inner = np.unravel_index(indices, [1, *map(len, group.places.values())])[1:]
        rows = np.zeros_like(indices)
        for axis, place, index in zip(
            self.axes.values(), group.places.values(), inner, strict=True
        ):
            rows = rows * len(axis) + place[index]
        return rows

    def _batches(self, group: _Group, wanted: Wanted, size: int) -> Iterator[np.ndarray]:
        """The wanted indices into a group, `size` at a time."""
        waiting = np.arange(0)
        for first in range(0, group.count, _ROWS_AT_ONCE):
            indices = np.arange(first, min(first + _ROWS_AT_ONCE, group.count))
            indices = indices if wanted is None else indices[wanted[self._rows(group, indices)]]
            waiting = np.concatenate([waiting, indices])
            while len(waiting) >= size:
                yield waiting[:size]
                waiting = waiting[size:]
        if len(waiting):
            yield waiting

    def _run_group(self, group: _Group, wanted: Wanted) -> Iterator[Chunk]:
        call = functools.partial(self._call, **group.plain)
        batches = functools.partial(self._batches, group, wanted)
        if not group.numbers:
            yield run_once(call, self._checks_loops)
        elif self._shares_one_model(group.numbers):
            size = chunk_size(group.count, _DISCOUNTS_AT_ONCE, jax.process_count())
            discounts = group.numbers["discount"]
            for rows in batches(size):
                yield Chunk(rows, call_padded(lambda x: call(discount=discounts[x]), rows, size))
        elif (traced := self._trace_of(group)).stands_for_calls:
            yield from run_traced(traced, group.numbers, batches, self._devices)
        else:
            shape = tuple(map(len, group.places.values()))
            for rows in batches(1):
                at = zip(group.places.items(), np.unravel_index(rows[0], shape), strict=True)
                point = {name: self.axes[name].at(places[i]) for (name, places), i in at}
                at_point = functools.partial(self._call, **point)
                yield run_once(at_point, traced.risks_remain)._replace(rows=rows)

    def _shares_one_model(self, numbers: Mapping[str, np.ndarray]) -> bool:
        """Whether to pass all discounts to one solve, which shares what it can among them."""
        only = [*numbers] == ["discount"] and not self._takes_discount
        return only and not self._checks_loops and len(self._devices) == 1
