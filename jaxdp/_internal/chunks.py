"""Run a batch in chunks of one length, on all cores, and in shorter ones if memory runs out."""

import concurrent.futures
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxdp._internal.arrays import on_cpu
from jaxdp._internal.devices import with_callers_settings
from jaxdp._internal.memory import device_bytes

type Indices = Int[np.ndarray, " _"]


def workers(devices: int = 1) -> int:
    """XLA runs a small kernel on one core, so each core needs a thread or a device to feed it."""
    if not on_cpu():
        return 1
    return max(1, (os.process_cpu_count() or 1) // devices)


def chunk_size(count: int, largest: int, shares: int) -> int:
    """One length, so that one compilation serves, that covers a count in whole rounds of shares."""
    rounds = -(-count // (max(1, largest) * shares))
    return -(-count // (rounds * shares))


def lanes_that_fit(bytes_each: int) -> int:
    """How many elements an accelerator takes at once: a power of 2, which seldom recompiles."""
    return 1 << max(0, (device_bytes() // (4 * bytes_each)).bit_length() - 1)


def is_out_of_memory(error: Exception) -> bool:
    """XLA has no class for it."""
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and (
        "RESOURCE_EXHAUSTED" in str(error)
    )


def split(indices: Indices, size: int) -> list[Indices]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def padded(indices: Indices, size: int) -> Indices:
    """Repeat the last index up to a size."""
    return indices[np.minimum(np.arange(size), len(indices) - 1)]


def call_padded(function: Callable[[Indices], Any], indices: Indices, size: int) -> Any:
    """Call a function that is compiled for `size` indices, and fetch the rows of these."""
    outputs = function(padded(indices, size))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(indices)], outputs)


def run_chunks[T](
    function: Callable[[Indices, int], T],
    chunks: Iterable[Indices],
    size: int,
    devices: int = 1,
    brief: bool = False,
) -> Iterator[T]:
    """Yield `function(chunk, size)` in order. Once memory runs out, chunks and size are halved.

    A `brief` job would end before a thread had started, so it runs in the caller's.
    """
    fitting = size

    def attempt(indices: Indices, size: int = size) -> list[T]:
        nonlocal fitting
        if size <= fitting:
            try:
                return [function(indices, size)]
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if size <= devices:
                    raise MemoryError(f"one point does not fit by itself: {error}") from None
                fitting = min(fitting, -(-size // 2))
        size = fitting
        return [result for part in split(indices, size) for result in attempt(part, size)]

    for results in map(attempt, chunks) if brief else in_parallel(attempt, chunks, devices):
        yield from results


def in_parallel[T, U](
    function: Callable[[T], U], items: Iterable[T], devices: int = 1
) -> Iterator[U]:
    """Map on all cores, in order, with only a few results in memory at a time."""
    threads, function = workers(devices), with_callers_settings(function)
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    pending: deque[concurrent.futures.Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
