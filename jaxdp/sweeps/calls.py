"""Trace a swept function, and call it so that a point gives what a plain call would, or fails."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdp._internal.backends import is_traced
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


def checked(quick: Traced, numbers: Mapping[str, np.ndarray]) -> Callable[..., Any]:
    """The function to compile. A point fails if a fault, as of an index, reaches its outputs."""

    def call(**point: Any) -> Any:
        reusable = under_axis(QUICK_AXIS)
        if not quick.risks:
            return quick(point) if reusable else quick.afresh(point)
        traced = quick if reusable else Traced(quick.afresh, point, intervals=_intervals(numbers))
        outputs, fault = traced.checked(point)
        if not is_traced(fault) and not fault:
            return outputs
        return guarded(outputs, first_that_holds((fault > 0, Status.INVALID_MODEL)))

    return call


def run_once(call: Callable[[], Any], check: bool) -> Chunk:
    """One looped point. With `check`, it is compiled with its tests if it has a risk of a fault."""
    only, traced = np.zeros(1, int), None
    if check:
        with contextlib.suppress(Exception):  # the call itself shows what is wrong
            traced = trace_points(call, {}, {})
    if traced is not None and traced.risks:
        function = checked(traced, {})
        axes, devices = {"_": only}, [default_device()]
        (chunk,) = run_program(lambda _: function(), axes, lambda _: iter([only]), devices)
        return chunk
    try:
        return Chunk(only, jax.tree.map(lambda leaf: np.array(leaf)[None], call()))
    except SolveError as error:
        return Chunk(only, None, error.status)
