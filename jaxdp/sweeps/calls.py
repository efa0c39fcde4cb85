"""Trace a swept function, and call it so that a point gives what a plain call would, or fails."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdp._internal.backends import is_traced
from jaxdp._internal.chunks import Indices
from jaxdp._internal.compilation import under_axis
from jaxdp._internal.devices import default_device
from jaxdp._internal.functions import Traced
from jaxdp._internal.intervals import Interval, interval_of
from jaxdp.solvers import SolveError, Status
from jaxdp.solvers.calls import QUICK_AXIS
from jaxdp.solvers.guard import first_that_holds, guarded
from jaxdp.sweeps.program import Chunk, run_program, trace


def trace_points(
    call: Callable[..., Any], plain: Mapping[str, Any], numbers: Mapping[str, np.ndarray]
) -> Traced:
    # As the program will be traced, so that it finds the solver's trace in JAX's cache.
    first = {name: values[0] for name, values in numbers.items()}
    return Traced(
        lambda point: call(**{**plain, **point}),
        first,
        intervals=_intervals(numbers),
        make=functools.partial(trace, quick=True),
    )


def _intervals(numbers: Mapping[str, np.ndarray]) -> list[Interval]:
    return list(map(interval_of, jax.tree.leaves(dict(numbers))))


def run_traced(
    quick: Traced,
    numbers: Mapping[str, np.ndarray],
    batches: Callable[[int], Iterator[Indices]],
    devices: Sequence[Any],
) -> Iterator[Chunk]:
    """Compile and run it. A point fails if a fault, as of an index, reaches its outputs."""

    def call(point: dict[str, Any]) -> Any:
        if not quick.risks:
            return quick.afresh(point)
        traced = quick
        if not under_axis(QUICK_AXIS):
            traced = Traced(quick.afresh, point, intervals=_intervals(numbers))
        outputs, fault = traced.checked(point)
        if not is_traced(fault) and not fault:
            return outputs
        return guarded(outputs, first_that_holds((fault > 0, Status.INVALID_MODEL)))

    known = None if quick.risks else (quick.jaxpr, quick.shapes)
    return run_program(call, numbers, batches, devices, known)


def run_once(call: Callable[[], Any], check: bool) -> Chunk:
    """One looped point. With `check`, it is compiled with its tests if it has a risk of a fault."""
    only, traced = np.zeros(1, int), None
    numbers = {"_": only}  # a program needs an axis
    if check:
        with contextlib.suppress(Exception):  # the call itself shows what is wrong
            traced = trace_points(lambda _: call(), {}, numbers)
    if traced is not None and traced.risks:
        (chunk,) = run_traced(traced, numbers, lambda _: iter([only]), [default_device()])
        return chunk
    try:
        return Chunk(only, jax.tree.map(lambda leaf: np.array(leaf)[None], call()))
    except SolveError as error:
        return Chunk(only, None, error.status)
