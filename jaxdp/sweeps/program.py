"""Compile a function of one point, and run it over many on some devices."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdp._internal.arrays import on_cpu
from jaxdp._internal.backends import fetch
from jaxdp._internal.chunks import (
    Indices,
    call_padded,
    chunk_size,
    is_out_of_memory,
    lanes_that_fit,
    padded,
    run_chunks,
    split,
    workers,
)
from jaxdp._internal.compilation import OPTIONS
from jaxdp._internal.devices import SPLIT, in_a_line
from jaxdp._internal.memory import SURELY_FREE
from jaxdp._internal.tracing import Operations, separate
from jaxdp.solvers import SolveError, Status
from jaxdp.solvers.calls import QUICK_AXIS
from jaxdp.solvers.guard import DIAGNOSING_AXIS
from jaxdp.sweeps.footprint import footprint, size_of

MAX_POINTS = 10**9
# On CPU, the points that run in lockstep should fit in a core's cache together.
_CACHE_BYTES = 2**18
# Without loops, a sweep that computes fewer numbers than this is not worth starting threads for.
_THREAD_WORK = 2**20


class Chunk(NamedTuple):
    rows: Indices
    outputs: Any  # NumPy arrays with a leading axis over the rows, or None after a failure
    failure: Status = Status.CONVERGED
    group: int = 0  # chunks of one group have the same shapes and labels


def run_program(
    function: Callable[[dict[str, Any]], Any],
    axes: Mapping[str, np.ndarray],
    batches: Callable[[int], Iterator[Indices]],
    devices: Sequence[Any],
    quick_trace: tuple[Any, Any] | None = None,
) -> Iterator[Chunk]:
    """Run a function of a point at `batches(size)` of rows of the product of some axes.

    `quick_trace` is what `trace(function, quick=True)` gives, if the caller has it already.
    """
    first, mesh = {name: values[0] for name, values in axes.items()}, in_a_line(devices)
    program = _Program(*(quick_trace or trace(function, True)(first)), axes, mesh, quick=True)
    lock = threading.Lock()

    def attempt(rows: Indices, size: int) -> list[Chunk]:
        nonlocal program
        chosen = program
        try:
            return [Chunk(rows, call_padded(chosen, rows, -(-size // mesh.size) * mesh.size))]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
        if chosen.quick:
            with lock:
                if program.quick:
                    program = _Program(*trace(function, False)(first), axes, mesh, quick=False)
            return attempt(rows, size)
        # A solve inside the function raised. Find out where, and keep the rest.
        if len(rows) == 1:
            return [_diagnose(function, chosen.points(rows), rows)]
        size = max(1, size // 256)
        return [chunk for part in split(rows, size) for chunk in attempt(part, size)]

    size = program.chunk_size()
    for finished in run_chunks(attempt, batches(size), size, mesh.size, program.brief):
        yield from finished


def _diagnose(
    function: Callable[[dict[str, Any]], Any], point: dict[str, np.ndarray], rows: Indices
) -> Chunk:
    """Run a point that failed with no `jit` around it, since compiled code keeps only the text.

    Its numbers are still traced, so an invalid model earns a status and not a ValueError.
    """
    call = jax.vmap(function, axis_name=DIAGNOSING_AXIS)
    try:
        try:
            return Chunk(rows, fetch(call(point)))
        except jax.errors.JaxRuntimeError, ValueError:
            with jax.disable_jit():  # the function has one of its own
                return Chunk(rows, fetch(call(point)))
    except SolveError as error:
        return Chunk(rows, None, error.status)


def trace(function: Callable[..., Any], quick: bool) -> Callable[..., tuple[Any, Any]]:
    """Gives a jaxpr and its outputs' shapes. Quick solves leave out what few models need."""
    return jax.make_jaxpr(function, axis_env=[(QUICK_AXIS, 1)] * quick, return_shape=True)


class _Program:
    """A trace, called with indices into the product of its axes.

    Each sweep traces afresh, so it never sees stale globals. The numbers and arrays in the trace
    become arguments, so a sweep that differs only in those reuses the executable.
    """

    def __init__(
        self, jaxpr: Any, shapes: Any, axes: Mapping[str, np.ndarray], mesh: Mesh, quick: bool
    ) -> None:
        self._axes, self.quick, self._devices = axes, quick, mesh.size
        self._count = math.prod(map(len, axes.values()))
        self._structure = jax.tree.structure(shapes)
        operations, numbers = separate(jaxpr, nested=False)
        everywhere = NamedSharding(mesh, PartitionSpec()) if mesh.size > 1 else None
        self._constants = jax.device_put(numbers, everywhere)
        arrays, shared = footprint(jaxpr), max(map(size_of, jaxpr.constvars), default=0)
        self.brief = not arrays.loops and self._count * max(arrays.largest, shared) < _THREAD_WORK
        self._threads = 1 if self.brief else workers(mesh.size)
        # Bytes for a few of the largest array.
        size = 64 * arrays.per_point
        if on_cpu():
            self._most_lanes = min(max(128, 2**24 // size), 2**28 // size)
            # In lockstep, points read what they share only once.
            room = max(_CACHE_BYTES, 8 * shared)
            self._executable = _executable(operations, max(1, room // size), mesh)
        else:
            self._most_lanes = lanes_that_fit(size)
            self._executable = _executable(operations, MAX_POINTS, mesh)

    def points(self, indices: Indices) -> dict[str, np.ndarray]:
        places = np.unravel_index(indices, tuple(map(len, self._axes.values())))
        return {name: x[at] for (name, x), at in zip(self._axes.items(), places, strict=True)}

    def _inputs(self, indices: Indices) -> list[np.ndarray]:
        return jax.tree.leaves(self.points(indices))

    def chunk_size(self) -> int:
        """A guess from the trace, corrected by XLA's figure for a chunk of that size."""
        size = self._size_for(self._most_lanes)
        lanes = size // self._devices
        try:
            needed = self._compile(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return self._size_for(lanes // 2)  # `run_chunks` goes on halving
        if needed < SURELY_FREE and (on_cpu() or size >= self._count):
            return size
        fitting = lanes_that_fit(-(-needed * self._threads // lanes))
        # A larger chunk has to be worth another compilation.
        grows = fitting >= 4 * lanes and size < self._count and not on_cpu()
        return self._size_for(fitting) if grows or 2 * fitting < lanes else size

    def _size_for(self, most_lanes: int) -> int:
        shares = self._threads * self._devices * jax.process_count()
        return self._devices * chunk_size(self._count, most_lanes, shares)

    def _compile(self, size: int) -> int:
        """Also give the bytes that it needs on each device."""
        function, needs, lock = self._executable
        with lock:  # or every thread would compile
            if size not in needs:
                lowered = function.lower(self._constants, self._inputs(np.zeros(size, int)))
                memory = lowered.compile().memory_analysis()
                needs[size] = 1 + memory.temp_size_in_bytes + memory.output_size_in_bytes
            return needs[size]

    def __call__(self, indices: Indices) -> Any:
        self._compile(len(indices))
        outputs = self._executable.function(self._constants, self._inputs(indices))
        return jax.tree.unflatten(self._structure, map(np.asarray, outputs))


class _Executable(NamedTuple):
    function: Any
    needs: dict[int, int]  # bytes on each device, for each size of chunk that is compiled
    lock: threading.Lock


@functools.lru_cache(32)
def _executable(operations: Operations, lanes: int, mesh: Mesh) -> _Executable:
    def run(constants: list[Any], points: list[Any]) -> list[Any]:
        def one(point: list[Any]) -> list[Any]:
            return operations(constants, *point)

        count = len(points[0])
        if lanes >= count:
            return jax.vmap(one)(points)
        if lanes == 1:
            return lax.map(one, points)
        # A remainder would compile the function a second time.
        whole = [x[padded(np.arange(count), -(-count // lanes) * lanes)] for x in points]
        return [output[:count] for output in lax.map(one, whole, batch_size=lanes)]

    if mesh.size > 1:
        # Each device loops on its own, where a sharded `vmap` would confer at every iteration.
        specs = PartitionSpec(), SPLIT
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
    return _Executable(jax.jit(run, compiler_options=dict(OPTIONS)), {}, threading.Lock())
