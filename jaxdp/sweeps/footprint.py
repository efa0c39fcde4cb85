"""Read from a trace how large the arrays are that it computes, and whether it loops."""

import weakref
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from jaxdp._internal.arrays import on_cpu


class Footprint(NamedTuple):
    largest: int  # a count of numbers
    # The largest array that `vmap` over the inputs would make for each of them.
    per_point: int
    loops: bool


# Each sweep's trace holds the same solver. Weak, since a trace may also hold the user's arrays.
_KNOWN: weakref.WeakKeyDictionary[Jaxpr, dict[frozenset, Footprint]] = weakref.WeakKeyDictionary()


def footprint(jaxpr: Jaxpr, shared: frozenset = frozenset()) -> Footprint:
    """All points share the constants, and the inputs whose types are in `shared`."""
    known = _KNOWN.setdefault(jaxpr, {})
    if shared in known:
        return known[shared]
    varying, largest, per_point = {x for x in jaxpr.invars if x.aval not in shared}, 8, 8
    loops = False
    for equation in jaxpr.eqns:
        inputs = [x for x in equation.invars if isinstance(x, Var)]
        own = [x for x in inputs if x in varying]
        size = max(map(size_of, equation.outvars), default=0)
        found = [Footprint(size, size, equation.primitive.name in ("while", "scan"))]
        # The branches for other platforms hold dense fallbacks that never run here.
        if not (on_cpu() and equation.params.get("branches_platforms")):
            # Inner inputs are matched by type. One that a loop puts out again may come to vary.
            fixed = _types(inputs) - _types(own + equation.outvars)
            inner = [footprint(x, fixed) for x in jaxprs_in_params(equation.params)]
            # Our rules for `vmap` take one point after another.
            apart = equation.primitive.name == "custom_vmap_call" and on_cpu()
            found += [x._replace(per_point=0) if apart else x for x in inner]
        largest = max(largest, *(x.largest for x in found))
        loops = loops or any(x.loops for x in found)
        if own:
            varying.update(equation.outvars)
            per_point = max(per_point, *(x.per_point for x in found))
    known[shared] = Footprint(largest, per_point, loops)
    return known[shared]


def size_of(variable: Any) -> int:
    return getattr(variable.aval, "size", 0)


def _types(variables: list[Var]) -> frozenset:
    return frozenset(x.aval for x in variables)
