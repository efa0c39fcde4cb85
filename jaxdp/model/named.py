"""Call a user's function of the named state in every state of a model that is already built."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from jaxdp._internal.backends import fetch, is_traced, numpy_or_jit, to_device
from jaxdp._internal.faults import Fault, Faults
from jaxdp._internal.functions import Traced
from jaxdp.model.axes import record
from jaxdp.model.space import Space
from jaxdp.transitions.generated import only
from jaxdp.transitions.program import Program


def by_name(given: Any, names: Sequence[str], what: str) -> dict[str, Any]:
    """Read what a function returns: by name, in the order of the axes, or as the only number."""
    given = given._asdict() if hasattr(given, "_asdict") else given
    if isinstance(given, Mapping):
        if given.keys() != set(names):
            raise ValueError(f"{what} must have the names {list(names)}, not {list(given)}")
        return {name: given[name] for name in names}
    if not isinstance(given, tuple | list):
        given = list(given) if getattr(given, "ndim", 0) else [given]
    if len(given) != len(names):
        raise ValueError(f"{what} must hold one number for each of {list(names)}")
    return dict(zip(names, given, strict=True))


def in_every_state(
    name: str, function: Callable[[Any], Sequence[Any]], states: Space, matters: Any = True
) -> tuple[list[Any], Any]:
    """A column [S] for each thing that it returns, and the states where a traced fault spoils them.

    A function that a trace can't stand for, as one with an `if`, is called once for each state.
    """
    states.require_labels()
    indices = np.arange(states.size)
    if not is_traced(matters):
        # It need not be defined in the others, where even a discarded NaN would spoil a gradient.
        indices = np.where(matters, indices, np.argmax(matters))
    labels = states.labels_of(indices)
    named = record("State", tuple(labels))(*labels.values())
    if (traced := _traced(function, named)) is None:
        rows = zip(*(column.tolist() for column in named), strict=True)
        returned = zip(*(function(named._make(row)) for row in rows), strict=True)
        columns: Any = [jnp.stack(x) if is_traced(x) else np.array(x) for x in returned]
        faults: Any = np.zeros(states.size, np.int8)
    else:
        program = Program.trace(traced.checked, jax.tree.map(lambda x: x[0], named))
        if is_traced(matters):
            named = jax.tree.map(lambda x: only(matters, x), named)
        columns, faults = fetch(_each(program, to_device(named)))
    if any(column.ndim > 1 for column in columns):
        raise ValueError(f"{name} must return single values, not arrays")
    spoiled = (faults > 0) & matters
    if not is_traced(spoiled) and (spoiled := np.asarray(spoiled)).any():
        first = int(spoiled.argmax())
        raise ValueError(f"in state {states.describe(first)} {name} {Fault(int(faults[first]))}")
    return columns, spoiled


def _traced(function: Callable[[Any], Sequence[Any]], named: Any) -> Traced | None:
    spans = [(int(x.min()), int(x.max())) if x.dtype.kind == "i" else None for x in named]
    # An error that is the function's own recurs when it is called plainly.
    with contextlib.suppress(Exception):
        first = jax.tree.map(lambda column: column[0], named)
        traced = Traced(lambda x: list(map(jnp.asarray, function(x))), first, intervals=spans)
        if traced.stands_for_calls:
            return traced
    return None


@numpy_or_jit
def _each(program: Program, named: tuple[Shaped[Array, " S"], ...]) -> tuple[list[Array], Faults]:
    return jax.vmap(program)(named)
