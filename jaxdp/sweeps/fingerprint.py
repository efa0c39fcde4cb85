"""A digest of what a sweep computes, which is the same in every process.

Equal digests prove equal results. So whatever a trace does not show in full means no digest.
"""

import contextlib
import copy
import dis
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import jax
from jax.extend import core

from jaxdp._internal.backends import is_traced
from jaxdp.model import MDP
from jaxdp.solvers import Result
from jaxdp.sweeps.points import Points
from jaxdp.sweeps.trace_text import Describer, Opaque

_LIBRARY_PATHS = (
    f"{Path(jax.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[1]}{os.sep}",
    contextlib.__file__,
)


def fingerprint(points: Points) -> str | None:
    """It holds for one environment, since that decides what each operation does."""
    describe = Describer()
    try:
        groups = list(_groups(points, describe))
        # A function with a memory, such as a NumPy generator, is another one by the time it runs.
        if next(_groups(points, describe)) != groups[0]:
            return None
    except Exception:
        # An error that is the function's own recurs when it runs.
        return None
    # This setting changes random numbers, and only after tracing.
    text = describe([groups, jax.config.values.get("jax_threefry_partitionable")])
    return hashlib.sha256(text.encode()).hexdigest()


def _groups(points: Points, describe: Describer) -> Iterator[bytes]:
    """A digest for each group of points that share a trace."""
    names: list[Any] = []

    def call(**point: Any) -> Any:
        """Note what a jaxpr leaves out: which inputs it takes, and the labels of its outputs."""
        output = points.fn(**point)
        if not (isinstance(output, MDP) or is_traced(output)):
            raise Opaque("it works on the host, so to trace every point is to run the sweep")
        names[:] = [name for name in sorted(point) if is_traced(point[name])]
        if isinstance(output, MDP | Result):
            names.append([output.states, output.actions])
        else:
            names.append([jax.tree_util.keystr(x) for x, _ in jax.tree.leaves_with_path(output)])
        return output

    observed = copy.copy(points)
    observed.fn = call
    for jaxpr in observed.traces():
        if any(map(_may_be_caught, jaxpr.eqns)):
            raise Opaque("it handles errors")
        yield hashlib.sha256(describe([jaxpr, names]).encode()).digest()


def _may_be_caught(equation: core.JaxprEqn) -> bool:
    """Whether the swept function would catch an error in an equation.

    A solve raises only when it runs, so a trace never sees what the handler would do.
    """
    if (traceback := equation.source_info.traceback) is None:
        return False
    frames = zip(*traceback.raw_frames(), strict=True)
    inner = itertools.takewhile(lambda frame: frame[0] is not fingerprint.__code__, frames)
    return any(itertools.starmap(_has_handler, inner))


@functools.lru_cache(4096)
def _has_handler(code: CodeType, offset: int) -> bool:
    """Whether an instruction of the user's lies in a `try` or a `with`."""
    if code.co_filename.startswith(_LIBRARY_PATHS):
        return False
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.start <= offset < entry.end:
            # The other entries only clean up, as after a comprehension, and pass the error on.
            handles = dis.opname[code.co_code[entry.target]] == "PUSH_EXC_INFO"
            return handles or (entry.target > offset and _has_handler(code, entry.target))
    return False
